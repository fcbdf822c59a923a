"""Every script in examples/ runs, and the results that it prints meet their thresholds."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
# The limits are percentages. The digits homework's best MLP has a test error of 13 to 14%.
MAX_TEST_ERROR = {"lenet": 12.5, "compose": 7.0, "siamese": 15.0}
EXPECTED_LINES = {"own_module": ["Snake: pass", "WrongSnake: fail"]}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_example_runs_and_produces_its_expected_result(script, tmp_path):
    environment = dict(os.environ)
    if data := os.environ.get("BPROP_DATA"):
        environment["BPROP_DATA"] = os.path.abspath(data)
    if script.stem == "lenet" and not (data and any(Path(data).rglob("digits_train.txt*"))):
        pytest.skip("BPROP_DATA does not name a directory with the digits")

    process = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )

    assert process.returncode == 0, process.stderr
    assert process.stdout.strip()
    assert set(EXPECTED_LINES.get(script.stem, [])) <= set(process.stdout.splitlines())
    if script.stem == "language_model":
        bits = [float(n) for n in re.findall(r"([\d.]+) bits", process.stdout)]
        assert bits[-1] < bits[1] < 0.75 * bits[0]
    if script.stem == "policy_gradient":
        episode_lengths = [int(n) for n in re.findall(r"up for (\d+)", process.stdout)]
        assert episode_lengths[-1] > 4 * episode_lengths[0]
    if script.stem in MAX_TEST_ERROR:
        error = re.search(r"test error ([\d.]+)%", process.stdout)[1]
        assert float(error) < MAX_TEST_ERROR[script.stem]
