"""Programs and handouts of each release still work. Never edit the fixtures.

Each release has a directory: `v0.1.0` is commit 3ca24ff, and `v0.2.0` is commit b924a50.

- `docs/` holds the Python blocks of each page of its manual.
- `modules_blank.txt` is its built-in exercise, and `modules_filled.txt` adds correct answers.
- `own_exercise/` holds the same two files, and the self-test, for `examples/own_exercise.py`.
- `drivers/` holds copies of its homework drivers.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bprop.cli.main import main
from bprop.homeworks.exercise import Status, grade, load_checked
from bprop.machines import Classifier
from bprop.trainers import SGD, Trainer

ROOT = Path(__file__).parent
PAGES = sorted(ROOT.glob("*/docs/*.txt"))
# The release, whether its handout has the optional questions, and the maximum score.
HANDOUTS = [("v0.1.0", False, 46), ("v0.2.0", True, 58)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parts[-3]}-{page.stem}")
def test_documented_examples_run(page, tmp_path):
    if "import onnxruntime" in page.read_text("utf-8"):
        pytest.importorskip("onnxruntime", reason="the example itself imports ONNX Runtime")
    script = shutil.copy(page, tmp_path / "page.py")
    process = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(("release", "optional", "max_score"), HANDOUTS)
def test_blank_handout_loads_and_scores_zero(release, optional, max_score, tmp_path):
    path = shutil.copy(ROOT / release / "modules_blank.txt", tmp_path / "modules.py")
    result = grade(path, seed=0, optional=optional)
    assert (result.score, result.max_score) == (0, max_score)
    assert {mark.status for mark in result.marks} == {Status.BLANK}


@pytest.mark.parametrize(("release", "optional", "max_score"), HANDOUTS)
def test_filled_handout_gets_full_marks_and_trains(release, optional, max_score, tmp_path):
    path = shutil.copy(ROOT / release / "modules_filled.txt", tmp_path / "modules.py")
    assert grade(path, seed=0, optional=optional).score == max_score

    submission = load_checked(path)
    x = np.random.default_rng(0).standard_normal((100, 4))
    machine = Classifier(submission.NN2Layer(4, 3, 1, rng=0), submission.Euclidean())
    Trainer(machine, SGD(lr=0.1), batch_size=1, rng=0).fit(x, x[:, 0] > 0, epochs=10)
    assert machine.evaluate(x, x[:, 0] > 0).error_rate < 0.1


@pytest.mark.parametrize(("name", "score"), [("modules_blank.txt", 0), ("modules_filled.txt", 34)])
def test_released_self_test_grades_its_handout(name, score, tmp_path):
    directory = ROOT / "v0.2.0" / "own_exercise"
    path = shutil.copy(directory / name, tmp_path / "modules.py")
    result = grade(path, against=directory / "selftest.json", seed=0)
    assert (result.score, result.max_score) == (score, 34)
    assert {mark.status for mark in result.marks} == {Status.RIGHT if score else Status.BLANK}


# Together these three import every name that the six drivers take from `bprop.homeworks`.
@pytest.mark.parametrize(
    ("name", "key", "max_error"),
    [
        ("iris", "nn_train_error", 0.02),
        ("mushroom", "nn_test_error", 0.001),
        ("spambase", "nn_test_error", 0.07),
    ],
)
def test_copied_driver_writes_its_report(name, key, max_error, tmp_path):
    driver = shutil.copy(ROOT / "v0.2.0" / "drivers" / f"{name}.txt", tmp_path / "driver.py")
    assert main(["homework", str(driver), "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / name / "results.json").read_bytes())
    assert results["headline"][key] <= max_error
