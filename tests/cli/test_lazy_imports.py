"""The commands give the same output when Python 3.15 makes every import lazy."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs -X lazy_imports")

TABLE = "size,city,label\n" + "".join(f"{i / 3},{'ab'[i % 2]},{'xy'[i > 20]}\n" for i in range(40))
XOR_PROBLEM = "2 3 4 3\n0 0 0\n0 1 1\n1 0 1\n1 1 0\n1 2\n0 1\n"
COMMANDS = [
    "--version",
    "tutorial",
    "train table.csv --target label --out model.npz --report --epochs 2 --networks 2",
    "predict model.npz table.csv",
    "nn --threshold",
]


def run_commands(directory, *interpreter_options):
    directory.mkdir()
    (directory / "table.csv").write_text(TABLE)
    outputs = []
    for command in COMMANDS:
        arguments = [sys.executable, *interpreter_options, "-m", "bprop.cli", *command.split()]
        process = subprocess.run(
            arguments, cwd=directory, input=XOR_PROBLEM, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        outputs.append((process.stdout, process.stderr))
    return outputs


def test_lazy_imports_do_not_change_the_output(tmp_path):
    lazy_outputs = run_commands(tmp_path / "lazy", "-X", "lazy_imports=all")
    assert lazy_outputs == run_commands(tmp_path / "eager")


def test_reports_and_sweep_support_lazy_imports():
    code = """
import sys
from bprop.modules import Euclidean, Linear
from bprop.reports import curve_plot, diagram, trace, unit_diagram
from bprop.trainers import sweep

net = Linear(9, 1)
pictures = [unit_diagram(net), diagram(net), curve_plot({"loss": [2, 1]})]
pictures.append(trace(net, Euclidean(), [0.0] * 9, [1.0]).picture)
print(all("<svg" in picture.svg for picture in pictures), sys.get_lazy_imports())
print(sweep(lambda seed: seed + 1, seeds=2)[0].values)
"""
    arguments = [sys.executable, "-X", "lazy_imports=all", "-c", code]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert process.stdout == "True all\n[1, 2]\n", process.stderr
