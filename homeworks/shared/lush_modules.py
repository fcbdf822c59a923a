"""Part 1 of the Lush homework: the five modules, either built in or from a student's file."""

import functools
import inspect
import sys
from pathlib import Path
from types import ModuleType

import bprop.modules
from bprop.gradcheck import check
from bprop.modules import Euclidean, Module, State, Tanh

from ..exercise import load_checked
from ..exercise.loading import read_script
from .report import HomeworkReport
from .source import collapse_blank_lines, format_class_source

BATCH_SIZE = 3
# The item number, the class name, its constructor arguments, each input's width, and the answer.
ITEMS = (
    (
        "1.1",
        "Euclidean",
        (),
        (4, 4),
        "The energy is ½‖a - b‖². Its gradient is a - b for the first input and b - a for the "
        "second, each times the gradient that arrives at the energy.",
    ),
    (
        "1.2",
        "Linear",
        (4, 2),
        (4,),
        "The output is y = Wx. Given dE/dy, the input gets Wᵀ · dE/dy, and the weights get the "
        "outer product of dE/dy and x, summed over the batch.",
    ),
    (
        "1.3a",
        "Tanh",
        (4,),
        (4,),
        "The output is y = tanh(x + b), whose derivative is 1 - y². The input gets dE/dy · (1 - "
        "y²), and the bias gets the same, summed over the batch.",
    ),
    (
        "1.3b",
        "NNLayer",
        (4, 2),
        (4,),
        "The constructor builds a Linear and a Tanh. fprop runs them in that order and keeps the "
        "state between them; bprop runs them in reverse, on the same states.",
    ),
    (
        "1.4",
        "NN2Layer",
        (4, 5, 2),
        (4,),
        "Two NNLayers, chained in the same way. The state between them is the hidden layer.",
    ),
)


def namespace(path: Path | None) -> ModuleType:
    """Return `bprop.modules`, or the student's file at `path` if it passes the grader."""
    return bprop.modules if path is None else _load_cached(path, path.read_bytes())


@functools.cache  # `contents` is part of the key, so a worker grades each version of a file once
def _load_cached(path: Path, contents: bytes) -> ModuleType:
    return load_checked(path)


def describe(report: HomeworkReport, path: Path | None) -> None:
    """Add the name and the source of the student's file at `path`, if any, to `report`."""
    if path is not None:
        report.text(f"The modules are those in {path.name}, which passed the grader.")
        source = read_script(path).decode("utf-8-sig", errors="replace")
        report.code(collapse_blank_lines(source), path.name)


def part_1(report: HomeworkReport, path: Path | None, seed: int) -> None:
    """Add the answers to items 1.1 to 1.6 to `report`."""
    report.section("Part 1: the modules")
    report.text(
        "The text has two items numbered 1.3; here they are 1.3a and 1.3b. A state holds a value "
        "x and the energy's gradient dx, with a row per sample. Each module is followed by the "
        "verdict of the checker that 1.5 describes."
    )
    describe(report, path)
    for item_number, name, sizes, widths, answer in ITEMS:
        report.question(item_number, name)
        report.text(answer)
        module = getattr(namespace(path), name)(*sizes)
        if path is None:
            report.code(format_class_source(type(module)))
        _report_gradient_check(report, module, widths, seed)
    answer_1_5(report)
    answer_1_6(report, seed)


def answer_1_5(report: HomeworkReport) -> None:
    report.question("1.5", "A scheme to test the bprop of any module")
    report.text(
        "fprop defines a function f of the inputs and the parameters, and bprop computes its "
        "analytic gradient. Finite differences of f measure that gradient without using bprop, and "
        "they need nothing of the module but its fprop:"
    )
    report.items(
        [
            "Work on a float64 copy, with random inputs, and with random parameters too: zero "
            "biases would hide a bprop that forgets the bias.",
            "Draw a random u as the output's gradient. Then E = u · f is a single number, and "
            "bprop, given u, computes its analytic gradient g.",
            "For each input and each parameter, draw a direction v and take a small step h along "
            "it. E must change by h g · v, up to a term in h². A random direction tests all the "
            "elements at once.",
            "To remove that term, integrate the analytic gradient along the step by Gauss's "
            "rule. The step can then be long enough for rounding not to matter.",
            "Pass if the two sides agree to within rounding error. If not, vary h: the errors of "
            "truncation and of rounding change with it, but a bug leaves the relative error "
            "unchanged.",
            "After a failure, perturb ever smaller subsets of the elements to find the wrong ones.",
        ]
    )


class TanhWithWrongDerivative(Tanh):
    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx * (1 - out.x)  # bug: out.x must be squared
        self.bias.dx += inp.dx.sum(axis=0)


class EuclideanWithWrongSign(Euclidean):
    def bprop(self, inp: State, target: State, energy: State) -> None:
        inp.dx = energy.dx * (inp.x - target.x)
        target.dx = inp.dx  # bug: the sign must be negative


def answer_1_6(report: HomeworkReport, seed: int) -> None:
    report.question("1.6", "The scheme, implemented")
    report.text(
        "It is bprop.gradcheck.check(module, *inputs), which gave the verdicts above. A test is "
        "worth little unless it can fail, so here it is on two injected bugs. Training would never "
        "reveal the second, since nothing reads a target's gradient."
    )
    report.code(inspect.getsource(sys.modules[check.__module__]), "check, and how it proceeds")
    for module, widths in (TanhWithWrongDerivative(4), (4,)), (EuclideanWithWrongSign(), (4, 4)):
        report.code(format_class_source(type(module)))
        _report_gradient_check(report, module, widths, seed)


def _report_gradient_check(
    report: HomeworkReport, module: Module, widths: tuple[int, ...], seed: int
) -> None:
    module.forget(seed)
    result = check(module, *[(BATCH_SIZE, width) for width in widths], rng=seed)
    report.keep(type(module).__name__, result.verdict)
    report.code(str(result))
