import json
import subprocess
import sys

import pytest

from bprop.cli.main import main

LAYERS = """
import numpy as np
from bprop.modules import Module, Param, Tanh
print("loading")

class Affine(Module):
    def __init__(self, n_out, n_in: int, gain: float, rng=None):
        self.weight = Param(gain * rng.normal(size=(n_out, n_in)))
    def fprop(self, inp, out):
        out.x = inp.x @ self.weight.x.T
    def bprop(self, inp, out):
        inp.dx = out.dx @ self.weight.x
        self.weight.dx += out.dx.T @ inp.x

class Flipped(Tanh):
    def bprop(self, inp, out):
        super().bprop(inp, out)
        inp.dx = -inp.dx

class Unsquared(Tanh):
    def bbprop(self, inp, out):
        inp.ddx = out.ddx * (1 - out.x**2)

class Named(Tanh):
    def __init__(self, name):
        super().__init__(len(name))

class Given(Named):
    @classmethod
    def example(cls):
        return cls("abc"), (np.ones((2, 3)),)

class Typo(Tanh):
    def bprop(self, inp, out):
        inp.dx = undefined

class Drop(Module):
    def __init__(self, p):
        self.keep = 1 - p
    def fprop(self, inp, out):
        self.mask = inp.rng.random(inp.x.shape) < self.keep
        out.x = inp.x * self.mask / self.keep
    def bprop(self, inp, out):
        inp.dx = out.dx * self.mask / self.keep

class Unscaled(Drop):
    def bprop(self, inp, out):
        inp.dx = out.dx * self.mask

class HalfClipped(Module):
    def __init__(self, low: float, high: float):
        self.low, self.high = low, high
    def fprop(self, inp, out):
        out.x = inp.x.clip(self.low, self.high)
    def bprop(self, inp, out):
        inp.dx = out.dx * (inp.x < self.high)

class SwitchedOff(HalfClipped):
    def __init__(self, a, b):
        super().__init__(a + 10, b + 10)

class Wrapper(Drop):
    def fprop(self, inp, out):
        self.keep.fprop(inp, out)

if __name__ == "__main__":
    raise SystemExit("not to be run")
"""


@pytest.fixture
def source_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "my layers.py"
    path.write_text(LAYERS)
    return path


def test_all_builtin_modules_pass_the_gradient_check(capsys):
    assert main(["check"]) == 0
    assert "PASS: Tanh(4)" in capsys.readouterr().out


def test_json_output_has_a_verdict_for_each_class_in_the_file(source_file, capsys):
    assert main(["check", str(source_file), "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    reports = {record["class"]: record for record in result["modules"]}
    assert not result["passed"]
    assert {name: record["verdict"] for name, record in reports.items()} == {
        "Affine": "pass",
        "Flipped": "fail",
        "Unsquared": "fail",
        "Named": "inconclusive",
        "Given": "pass",
        "Typo": "inconclusive",
        "Drop": "pass",
        "Unscaled": "fail",
        "HalfClipped": "fail",
        "SwitchedOff": "inconclusive",
        "Wrapper": "inconclusive",
    }
    assert reports["HalfClipped"]["name"] == "HalfClipped(0.3, 0.7)"
    assert "the same output for all" in reports["SwitchedOff"]["reason"]
    assert all(
        expected_text in reports["Wrapper"]["reason"] for expected_text in ("line 64", "example()")
    )
    assert "example()" in reports["Named"]["reason"]
    assert "NameError at line 35" in reports["Typo"]["reason"]


@pytest.mark.parametrize(
    ("name", "status", "expected_text"), [("Affine", 0, "1 pass"), ("Flipped", 1, "wrong sign")]
)
def test_a_single_class_can_be_selected(source_file, capsys, name, status, expected_text):
    assert main(["check", f"{source_file}:{name}"]) == status
    assert expected_text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "suffix", "expected_text"),
    [
        (LAYERS, ":Afine", "has no Afine; the file defines Affine"),
        (LAYERS, "x", "is not a Python file"),
        ("import numpy", "", "defines no subclass of Module"),
        ("def f(:", "", "SyntaxError"),
        ("raise SystemExit(0)", "", "SystemExit at line 1"),
    ],
)
def test_invalid_file_prints_a_one_line_error(source_file, capsys, source, suffix, expected_text):
    source_file.write_text(source)
    assert main(["check", f"{source_file}{suffix}"]) == 1
    assert expected_text in capsys.readouterr().err.splitlines()[-1]


WIDTHS = """
import numpy as np
from bprop.modules import Module

class Area(Module):  # requires two columns, though fprop accepts more
    def fprop(self, inp, out):
        out.x = inp.x[:, :1] * inp.x[:, 1:2]
    def bprop(self, inp, out):
        inp.dx = out.dx * inp.x[:, ::-1]

class Gate(Module):  # requires 2 * size columns
    def __init__(self, size):
        self.size = size
    def fprop(self, inp, out):
        out.x = inp.x[:, : self.size] * inp.x[:, self.size :]
    def bprop(self, inp, out):
        inp.dx = np.hstack([out.dx * inp.x[:, self.size :], out.dx * inp.x[:, : self.size]])

class Grey(Module):  # correct only for three columns
    def fprop(self, inp, out):
        out.x = inp.x.mean(axis=1, keepdims=True)
    def bprop(self, inp, out):
        inp.dx = out.dx / 3 + 0 * inp.x

class Diagonal(Module):  # correct only for one column
    def fprop(self, inp, out):
        out.x = inp.x * inp.x.sum(axis=1, keepdims=True)
    def bprop(self, inp, out):
        inp.dx = out.dx * (inp.x + inp.x.sum(axis=1, keepdims=True))
"""


def test_an_inferred_width_causes_no_false_positive_or_false_negative(source_file, capsys):
    source_file.write_text(WIDTHS)
    main(["check", str(source_file), "--json"])
    verdicts = [record["verdict"] for record in json.loads(capsys.readouterr().out)["modules"]]
    assert verdicts == ["pass", "pass", "inconclusive", "fail"]


requires_lazy_imports = pytest.mark.skipif(
    sys.version_info < (3, 15), reason="requires Python 3.15"
)


@requires_lazy_imports
def test_built_in_modules_are_found_when_all_imports_are_lazy():
    command = [sys.executable, "-X", "lazy_imports=all", "-m", "bprop.cli", "check"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert "PASS: Tanh(4)" in process.stdout


@requires_lazy_imports
def test_a_file_with_lazy_imports_is_checked(source_file, capsys):
    imports = "lazy import numpy as np\nlazy from bprop.modules import Linear, Module\n"
    classes = WIDTHS[WIDTHS.index("class Gate") : WIDTHS.index("class Grey")]
    source_file.write_text(f"{imports}lazy from not_installed import Absent\n{classes}")
    assert main(["check", str(source_file)]) == 0
    assert capsys.readouterr().out.endswith("1 pass\n")
    assert main(["check", f"{source_file}:Linear"]) == 0
    assert main(["check", f"{source_file}:Absent"]) == 1
    assert "cannot run" in capsys.readouterr().err
