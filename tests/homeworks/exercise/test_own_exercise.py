"""An instructor's custom exercise: its handout, its marks, its self-test and its autograder."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from marking_in_process import find_failed_marks

from bprop.cli.main import main
from bprop.homeworks.exercise import Status, blank_file, grade, write_exercise
from bprop.homeworks.exercise.solution import read_exercise

SOLUTION = Path(__file__).parents[3] / "examples" / "own_exercise.py"
SOLUTION_SOURCE = SOLUTION.read_text("utf-8")
IMPORTS = "import numpy as np\nfrom bprop.modules import *\n"
IN_TRAINING = "if inp.training:\n            "

# Each case lists the old and new code, the failing parts, and a substring of the first hint.
BUGS = {
    "mask omitted": ("out.dx * (inp.x > 0)", "out.dx", ["ReLU gradient of inp"], "expected"),
    "batch statistics in evaluation": (
        "mean, variance = self.mean.x, self.variance.x",
        "mean, variance = inp.x.mean(axis=0), inp.x.var(axis=0)",
        ["BatchNorm fprop in evaluation"],
        "expected",
    ),
    "running mean never updated": (
        "self.mean.x += self.momentum * (mean - self.mean.x)",
        "",
        ["BatchNorm fprop in evaluation"],
        "running statistics",
    ),
    "running mean updated in evaluation": (
        "out.x = self.gain.x * out.saved.z + self.bias.x",
        "out.x = self.gain.x * out.saved.z + self.bias.x\n"
        "        self.mean.x += 0 if inp.training else 0.1 * inp.x.mean(axis=0)",
        ["BatchNorm fprop in evaluation"],
        "running statistics",
    ),
    "statistics treated as constants": (
        "dz = dz - dz.mean(axis=0) - z * (dz * z).mean(axis=0)",
        "pass",
        ["BatchNorm gradient of inp"],
        "expected",
    ),
    "training's gradient in evaluation": (
        f"{IN_TRAINING}dz =",
        "if True:\n            dz =",
        ["BatchNorm gradient of inp"],
        "In evaluation",
    ),
    "gain omitted": (
        "out.dx * self.gain.x",
        "out.dx",
        ["BatchNorm gradient of inp"],
        "the gain is 1",
    ),
    "gain's gradient from the input": (
        "(out.dx * z)",
        "(out.dx * inp.x)",
        ["BatchNorm gradient of gain"],
        "expected self.gain.dx",
    ),
    "kernel not flipped": ("[:, :, ::-1]", "", ["Conv1D gradient of inp"], "expected inp.dx["),
    "kernel overwritten": (
        "self.weight.dx +=",
        "self.weight.dx =",
        ["Conv1D gradient of weight"],
        "adds to a parameter's",
    ),
    "bias averaged": (
        "out.dx.sum(axis=(0, 2))",
        "out.dx.sum(axis=2).mean(axis=0)",
        ["Conv1D gradient of bias"],
        "batch of one",
    ),
    "bias omitted": ("sums + self.bias.x[:, None]", "sums", ["Conv1D fprop"], "bias is zero"),
    "square matrix transposed": (
        "delta @ self.from_state.x",
        "delta @ self.from_state.x.T",
        ["Cell gradient of state"],
        "expected state.dx",
    ),
    "state gets no gradient": (
        "state.dx = delta @ self.from_state.x",
        "",
        ["Cell gradient of state"],
        "unchanged",
    ),
    "output used as previous state": (
        "delta.T @ state.x",
        "delta.T @ out.x",
        ["Cell gradient of from_state"],
        "expected",
    ),
}


@pytest.fixture(scope="module")
def exercise():
    return read_exercise(SOLUTION)


@pytest.fixture(scope="module")
def self_test(tmp_path_factory):
    return read_exercise(
        write_exercise(tmp_path_factory.mktemp("kit"), SOLUTION).parent / "selftest.json"
    )


@pytest.fixture
def write(tmp_path):
    def write_file(text, old="", new="", name="modules.py"):
        assert not old or text.count(old) == 1, old
        (tmp_path / name).write_text(text.replace(old, new), "utf-8")
        return tmp_path / name

    return write_file


def test_solution_receives_the_maximum_score_and_blank_file_scores_zero(tmp_path, capsys):
    assert main(["exercise", str(tmp_path), "--from", str(SOLUTION)]) == 0
    assert "BatchNorm, 14 marks: fprop, fprop in evaluation," in capsys.readouterr().out
    assert main(["grade", str(SOLUTION), "--against", str(SOLUTION)]) == 0
    assert "Total: 34/34" in capsys.readouterr().out
    blank = grade(tmp_path / "modules.py", against=SOLUTION)
    assert blank.score == 0 and blank.findings() == ["Every module: not written yet"]


@pytest.mark.parametrize("name", BUGS)
def test_bug_fails_the_same_part_with_the_solution_and_the_self_test(
    exercise, self_test, write, name
):
    old, new, expected, message = BUGS[name]
    path = write(SOLUTION_SOURCE, old, new)
    for seed in range(2):
        marks = find_failed_marks(path, exercise, seed)
        assert list(marks) == expected and message in marks[expected[0]].hint
    assert next(iter(find_failed_marks(path, self_test))) == expected[0]


def test_correct_bprop_passes_despite_incorrect_values_saved_by_fprop(exercise, write):
    path = write(SOLUTION_SOURCE, "inp.x.var(axis=0)", "inp.x.var(axis=0, ddof=1)")
    assert list(find_failed_marks(path, exercise)) == ["BatchNorm fprop"]


def test_misplaced_epsilon_is_detected_for_every_seed(exercise, write):
    path = write(SOLUTION_SOURCE, "np.sqrt(variance + EPSILON)", "np.sqrt(variance) + EPSILON")
    assert all("BatchNorm fprop" in find_failed_marks(path, exercise, seed) for seed in range(4))


def test_parameters_of_equal_shape_match_by_name(exercise, write):
    gain = "        self.gain = Param(np.ones(size))\n"
    bias = "        self.bias = Param(np.zeros(size))\n"
    assert not find_failed_marks(write(SOLUTION_SOURCE, gain + bias, bias + gain), exercise)
    renamed = find_failed_marks(write(SOLUTION_SOURCE.replace("self.gain", "self.gamma")), exercise)
    assert "self.gain" in renamed["BatchNorm fprop"].hint


@pytest.mark.parametrize(("constructor", "accessor"), [(r"\1", ""), (r"{0: \1}", "[0]")])
def test_running_statistics_may_be_arrays_in_attributes_or_dicts(write, constructor, accessor):
    source = re.sub(r"(self\.(mean|variance))\.x", rf"\1{accessor}", SOLUTION_SOURCE)
    source = re.sub(r"Buffer\((.*)\)", constructor, source)
    exercise = read_exercise(write(source, name="solution.py"))
    assert not find_failed_marks(write(source), exercise)
    update = f"self.mean{accessor} += self.momentum * (mean - self.mean{accessor})"
    marks = find_failed_marks(write(source, update, ""), exercise)
    assert list(marks) == ["BatchNorm fprop in evaluation"]


def test_self_test_depends_only_on_the_handout(write, tmp_path, monkeypatch, capsys):
    write_exercise(tmp_path, SOLUTION)
    monkeypatch.chdir(tmp_path)
    assert main(["grade", "modules.py"]) == 1
    assert "Total: 0/34 (a self-test" in capsys.readouterr().out
    write(SOLUTION_SOURCE)
    assert main(["grade", "modules.py"]) == 0
    assert main(["grade", "modules.py", "--csv", "marks.csv"]) == 1
    assert "--against" in capsys.readouterr().err


def test_handout_contains_no_answers(tmp_path):
    write_exercise(tmp_path, SOLUTION)
    contents = "".join(path.read_text("utf-8") for path in tmp_path.iterdir())
    for answer in (
        "np.maximum",
        "einsum",
        "delta",
        "def extract_windows",
        "assert_gradients",
        "MARKS",
    ):
        assert answer not in contents
    for included in "EPSILON = 1e-5", "out = max(inp, 0)", "def example", "Buffer(np.ones(size))":
        assert included in contents
    stored = json.loads((tmp_path / "selftest.json").read_text())["stored"]
    assert {
        record["gradients"] for sequence in stored.values() for record in sequence["passes"]
    } == {None}


SOURCE_WITH_SECRETS = '''"""SECRET"""
import numpy as np
from bprop.modules import Elementwise, Module, Param, Sequential
# SECRET
NOTE = "SECRET"
GIVEN = ["tool", "Square.hint"]
slope_of = lambda x: 2 * x if "SECRET" else 0
def tool(): return "handed out"
def start(size): return np.ones(size)

class _Base(Module):
  def bprop(self, inp, out):  # SECRET
    """SECRET"""
    inp.dx = out.dx * self._slope(inp.x) * self.gain.x
    self.gain.dx += (out.dx * inp.x**2).sum(axis=0)
  def _slope(self, x): return slope_of(x) if "SECRET" else 0

class Square(_Base):
  derivative = staticmethod(lambda x: "SECRET")
  def __init__(self, size): self.gain = Param(self._start(size))
  def _start(self, size): return start(size)
  def hint(self): return "also handed out"
  def fprop(self, inp, out): out.x = self.gain.x * inp.x**2 if "SECRET" else 0
  def bbprop(self, inp, out): "SECRET"

class Sine(Elementwise):
    def fprop(self, inp, out): out.x = np.sin(inp.x)
    def slope(self, inp, out): return np.cos(inp.x) if "SECRET" else 0
Sine.bbprop = lambda self, inp, out: "SECRET"

class Both(Sequential):
    def __init__(self, size): super().__init__(Square(size), Sine())
assert "SECRET"
'''


def test_answers_in_helpers_and_base_classes_are_removed(write):
    solution = write(SOURCE_WITH_SECRETS, name="solution.py")
    handout = blank_file(solution)
    assert "SECRET" not in handout
    assert handout.count("handed out") == 2 and "class Both" in handout
    exercise = read_exercise(solution)
    assert [question.name for question in exercise.questions] == ["Square", "Sine"]
    assert not find_failed_marks(solution, exercise)
    blank = find_failed_marks(write(handout), exercise)
    assert [mark.status for mark in blank.values()] == [Status.BLANK] * 5


DROPOUT = """
class Drop(Module):
    def __init__(self, rate):
        self.rate = rate
    def fprop(self, inp, out):
        out.saved.mask = 1.0
        if inp.training:
            out.saved.mask = (inp.rng.random(inp.x.shape) >= self.rate) / (1 - self.rate)
        out.x = inp.x * out.saved.mask
    def bprop(self, inp, out):
        inp.dx = out.dx * out.saved.mask
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (">= self.rate", "< 1 - self.rate", {}),
        (" / (1 - self.rate)", "", {"Drop fprop": 0}),
        (">= self.rate) / (1 - self.rate)", "< self.rate) / self.rate", {"Drop fprop": 0}),
        ("if inp.training", "if True", {"Drop fprop in evaluation": 0}),
        ("out.dx * out.saved.mask", "out.dx", {"Drop gradient of inp": 0}),
    ],
)
def test_stochastic_module_is_graded_by_its_output_distribution(write, old, new, expected):
    exercise = read_exercise(write(IMPORTS + DROPOUT, name="solution.py"))
    marks = find_failed_marks(write(IMPORTS + DROPOUT, old, new), exercise)
    assert {name: mark.score for name, mark in marks.items() if not mark.score} == expected


SPECIAL_CASES = """
class Lookup(Module):
    def __init__(self, n_ids, size):
        self.table = Param(np.ones((n_ids, size)))
    def fprop(self, ids, out):
        out.x = self.table.x[ids.x.astype(int)]
    def bprop(self, ids, out):
        np.add.at(self.table.dx, ids.x.astype(int), out.dx)
    @classmethod
    def example(cls):
        return cls(4, 2), np.array([[0, 3, 3], [1, 0, 2]])

class Log(Module):
    def fprop(self, inp, out):
        out.x = np.log(inp.x)
    def bprop(self, inp, out):
        inp.dx = out.dx / inp.x

class Twice(Module):
    def __init__(self, inner):
        self.inner = inner
    def fprop(self, inp, out):
        out.saved.middle = State()
        self.inner.fprop(inp, out.saved.middle)
        self.inner.fprop(out.saved.middle, out)
    def bprop(self, inp, out):
        self.inner.bprop(out.saved.middle, out)
        self.inner.bprop(inp, out.saved.middle)
    @classmethod
    def example(cls):
        return cls(Linear(3, 3, rng=0)), (2, 3)
"""


def test_id_inputs_restricted_domains_and_built_in_children_are_supported(write, tmp_path):
    solution = write(IMPORTS + SPECIAL_CASES, name="solution.py")
    exercise = read_exercise(solution)
    assert exercise.questions[0].parts == ["fprop", "gradient of table"]
    assert not find_failed_marks(solution, exercise)
    assert not find_failed_marks(
        solution,
        read_exercise(write_exercise(tmp_path / "kit", solution).with_name("selftest.json")),
    )
    scatter = "np.add.at(self.table.dx, ids.x.astype(int), out.dx)"
    without_accumulation = write(
        IMPORTS + SPECIAL_CASES, scatter, "self.table.dx[ids.x.astype(int)] += out.dx"
    )
    assert list(find_failed_marks(without_accumulation, exercise)) == ["Lookup gradient of table"]


def test_total_points_are_divided_among_the_parts(write):
    solution = write(SOLUTION_SOURCE + "MARKS = {'Cell': 1, 'BatchNorm': 10 / 3}")
    result = grade(solution, against=solution)
    assert result.is_full and result.score == pytest.approx(4 + 10 / 3 + 8 + 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (IMPORTS, "no subclass of Module"),
        ("def broken(:", "SyntaxError at line 1"),
        ("\nimport nowhere", "ModuleNotFoundError at line 2"),
        (SOLUTION_SOURCE + "MARKS = {'Relu': 1}", "MARKS names 'Relu'"),
        (
            SOLUTION_SOURCE + "MARKS = {'ReLU': {'bprop': 1}}",
            "the valid parts are 'fprop', 'gradient of inp'",
        ),
        (SOLUTION_SOURCE + "MARKS = {'ReLU': -1}", "a non-negative number, not -1"),
        (SOLUTION_SOURCE + "GIVEN = 'ReLU'", "GIVEN must be a list"),
        (
            SOLUTION_SOURCE.replace("(inp.x > 0)", "(inp.x < 0)"),
            "ReLU: bprop fails the gradient checker",
        ),
        (SOLUTION_SOURCE.replace("def example", "def other", 1), "example()"),
        (SOLUTION_SOURCE.replace("np.maximum", "np.biggest"), "biggest"),
    ],
)
def test_invalid_solution_is_rejected_before_any_file_is_written(
    write, tmp_path, capsys, text, message
):
    assert main(["exercise", str(tmp_path / "kit"), "--from", str(write(text))]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "kit").exists()


@pytest.mark.parametrize("name", ["kit/grader.zip", "grader.txt", "old.zip"])
def test_invalid_autograder_path_is_rejected(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.zip").write_text("old")
    assert main(["exercise", "kit", "--gradescope", name]) == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(sys.platform == "win32", reason="the scripts are for Gradescope's Linux")
def test_autograder_grades_a_submission_with_its_bundled_bprop(tmp_path):
    """setup.sh needs the network, so the test's interpreter replaces the venv that it creates."""
    zip_path, root = tmp_path / "grader.zip", tmp_path / "auto grader"
    main(
        ["exercise", str(tmp_path / "kit"), "--from", str(SOLUTION), "--gradescope", str(zip_path)]
    )
    with zipfile.ZipFile(zip_path) as archive:
        archive.extractall(root / "source")
        assert archive.getinfo("setup.sh").external_attr >> 16 & 0o111
        assert not [name for name in archive.namelist() if "/tests/" in name]
    package = root / "source" / "bprop"
    assert (package / "docs" / "tutorial.md").is_file() and (package / "jit" / "py.typed").is_file()
    assert "numpy" in (root / "source" / "requirements.txt").read_text()
    subprocess.run(["bash", "-n", root / "source" / "setup.sh"], check=True)

    for directory in "venv/bin", "submission":
        (root / directory).mkdir(parents=True)
    (root / "venv/bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (root / "venv/bin/python").chmod(0o755)
    submission = (
        SOLUTION_SOURCE.replace("[:, :, ::-1]", "") + "import bprop.modules as m; print(m.__file__)"
    )
    (root / "submission" / "modules.py").write_text(submission, "utf-8")
    environment = os.environ | {"AUTOGRADER": str(root), "PYTHONPATH": str(root / "source")}
    subprocess.run(["bash", root / "source" / "run_autograder"], env=environment, check=True)
    results = json.loads((root / "results" / "results.json").read_text())
    assert results["score"] == 32 and str(root / "source" / "bprop") in results["output"]
