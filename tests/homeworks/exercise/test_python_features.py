"""Handouts and grading for code that uses the syntax and built-ins of Python 3.12 to 3.15."""

import ast
import sys

import pytest

from bprop.homeworks.exercise import blank_file, grade, write_exercise
from bprop.homeworks.exercise.statements import find_required_statements

requires_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="uses Python 3.15 features")

TANH = "out.x = np.tanh(inp.x + self.bias.x)"


def is_name_required(source, name):
    """Return whether `Target`, defined in `source`, depends on an earlier assignment to `name`."""
    statements = ast.parse(f"{name} = 0\n{source}").body
    return statements[0] in find_required_statements(statements, ["Target"])


@pytest.mark.parametrize(
    "source",
    [
        "Target = [2**i for i in range(3)]",
        "Target = {i: j for i in range(3) for j in range(i)}",
        "Target = sum(i for i in range(3))",
        "Target = lambda i: i",
        "class Target:\n    sizes = [i for i in range(3)]",
        "class Target:\n    i = 2\n    j = i + 1",
        "class Target:\n    i = int\n    def convert(self, x: i): pass",
        "class Target[i](list[i]):\n    def get(self) -> i: return i",
        "def Target[i](x: i) -> i: return x",
        "def Target():\n    i = 1\n    return [i + j for j in range(3)]",
        "type Target[i] = list[i]",
        "for i in range(3):\n    Target = i",
        "with open('sizes') as i:\n    Target = i.read()",
    ],
)
def test_locally_bound_name_is_not_a_dependency(source):
    assert not is_name_required(source, "i")


@pytest.mark.parametrize(
    "source",
    [
        "Target = [i for i in range(i)]",
        "Target = [i for i in range(3)] + [i]",
        "Target = [i + j for j in range(3)]",
        "def Target():\n    return [i for i in range(3)], i",
        "async def Target(): return i",
        "class Target:\n    i = i",
        "class Target:\n    i = 1\n    def get(self): return i",
        "class Target:\n    i = 1\n    sizes = [i for j in range(3)]",
        "class Target:\n    size: i",
        "class Target:\n    def convert(self, x: i): pass",
        "class Target[T: i]: pass",
        "def Target[T = i](): pass",
        "type Target = list[i]",
        "if flag:\n    i = 1\nelse:\n    Target = i",
    ],
)
def test_global_read_is_a_dependency(source):
    assert is_name_required(source, "i")


ANNOTATED_SOLUTION = """
from typing import TYPE_CHECKING
import numpy as np
from bprop.modules import Module, Param
if TYPE_CHECKING:
    from bprop.modules import State
type Size = int

class Gain[T: float](Module):
    def __init__(self, size: Size, offset: T = 0.5):
        self.gain, self.offset = Param(np.ones(size)), offset
    def fprop[S: State](self, inp: S, out: S) -> None:
        out.x = self.gain.x * np.sin(inp.x) + self.offset
    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx * self.gain.x * np.cos(inp.x)
        self.gain.dx += (out.dx * np.sin(inp.x)).sum(axis=0)

def double[T](x: T) -> T:
    return 2 * x

def result(function, rng):
    assert function(3) == 6

TESTS = {"double": [result]}
MARKS = {"Gain": {"fprop": 4}}
"""
LAZY_SOLUTION = """
lazy import numpy as np
lazy import not_installed
lazy from bprop.modules import Module, Param, State
DEFAULT = sentinel("DEFAULT")
SETTINGS = frozendict(offset=0.5)

class Gain(Module):
    def __init__(self, size, offset=DEFAULT, options=frozendict()):
        self.gain = Param(np.ones(size))
        self.shift = (SETTINGS["offset"] if offset is DEFAULT else offset) + options["extra"]
    def fprop(self, inp: State, out: State) -> None:
        out.x = self.gain.x * np.sin(inp.x) + self.shift
    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx * self.gain.x * np.cos(inp.x)
        self.gain.dx += (out.dx * np.sin(inp.x)).sum(axis=0)
    @classmethod
    def example(cls):
        return cls(3, options=frozendict(extra=1.0)), (2, 3)

def double(x):
    return 2 * x

def result(function, rng):
    assert function(3) == 6

TESTS = frozendict(double=[result])
MARKS = frozendict(Gain=frozendict(fprop=4))
"""


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(ANNOTATED_SOLUTION, id="annotations"),
        pytest.param(LAZY_SOLUTION, id="lazy", marks=requires_315),
    ],
)
def test_solution_supports_handout_generation_and_grading(source, tmp_path):
    solution, incorrect = tmp_path / "solution.py", tmp_path / "incorrect.py"
    solution.write_text(source)
    incorrect.write_text(source.replace("np.cos", "np.sin"))
    handout = write_exercise(tmp_path / "handout", solution)

    assert grade(handout, against=solution).findings() == ["Every module: not written yet"]
    assert grade(solution, against=solution).score == 10
    assert grade(solution, against=handout.with_name("selftest.json")).score == 8
    (finding,) = grade(incorrect, against=solution).findings()
    assert finding.startswith("Gain gradient of inp: wrong")


def test_handout_preserves_type_parameters_and_aliases(tmp_path):
    (tmp_path / "solution.py").write_text(ANNOTATED_SOLUTION)
    handout = blank_file(tmp_path / "solution.py")
    for text in "type Size = int", "class Gain[T: float](", "def fprop[S: State](", "double[T](":
        assert text in handout


@requires_315
def test_lazy_import_of_a_builtin_class_scores_zero(submit):
    (finding,) = grade(submit(suffix="lazy from bprop.modules import Euclidean")).findings()
    assert finding.startswith("Euclidean: not written yet")


@requires_315
def test_lazy_import_runs_at_load_time_and_only_if_used(submit, tmp_path):
    (tmp_path / "used.py").write_text("print('imported')\nfrom numpy import tanh")
    (tmp_path / "unused.py").write_text("print('unused')")
    path = submit(
        {TANH: "print('fprop'); out.x = used.tanh(inp.x + self.bias.x)"},
        suffix=f"import sys; sys.path.append({str(tmp_path)!r})\nlazy import used, unused",
    )
    result = grade(path)
    assert result.is_full
    assert result.printed.startswith("imported\nfprop\n")
