"""In-process tests of which parts each bug fails. test_runner.py tests the worker process."""

import functools
import re

import marking_in_process
import numpy as np
import pytest

from bprop.homeworks.exercise import Status, blank_file
from bprop.homeworks.exercise.solution import BUILT_IN_SOLUTION, read_exercise


@functools.cache
def read_built_in_exercise(optional=False):
    return read_exercise(None, optional=optional)


QUESTIONS = read_built_in_exercise().questions
WRONG, CRASHED, BLANK = Status.WRONG, Status.CRASHED, Status.BLANK
TANH = "out.x = np.tanh(inp.x + self.bias.x)"
DERIVATIVE = "out.dx * (1 - out.x**2)"
TANH_GRADIENTS = ["Tanh gradient of inp", "Tanh gradient of bias"]
COST_GRADIENTS = ["Euclidean gradient of inp", "Euclidean gradient of target"]
LAYER_GRADIENTS = ["NNLayer gradient of inp", "NNLayer gradient of parameters"]
WEIGHT = ["Linear gradient of weight"]


def find_failed_marks(path, seed=0, optional=False):
    return marking_in_process.find_failed_marks(path, read_built_in_exercise(optional), seed)


def list_parts(*modules):
    return [
        f"{question.name} {part}"
        for question in QUESTIONS
        if question.name in modules
        for part in question.parts
    ]


# Each case lists the edits, the failing parts, their status, and a substring of each hint.
BUGS = {
    "factor 0.5 omitted": ({"0.5 * np.sum": "np.sum"}, ["Euclidean fprop"], WRONG, "2 times"),
    "no keepdims": (
        {"** 2, axis=1, keepdims=True)": "** 2, axis=1)"},
        ["Euclidean fprop"],
        WRONG,
        "one row per sample",
    ),
    "target gradient negated": (
        {"(target.x - inp.x)": "(inp.x - target.x)"},
        COST_GRADIENTS[1:],
        WRONG,
        "wrong sign",
    ),
    "target gradient omitted": (
        {"target.dx = energy.dx * (target.x - inp.x)": ""},
        COST_GRADIENTS[1:],
        WRONG,
        "unchanged",
    ),
    "output gradient ignored": (
        {"inp.dx = energy.dx * (": "inp.dx = ("},
        COST_GRADIENTS[:1],
        WRONG,
        "chain rule",
    ),
    "weight overwritten": ({"self.weight.dx +=": "self.weight.dx ="}, WEIGHT, WRONG, "adds to"),
    "weight transposed": ({"out.dx.T @ inp.x": "inp.x.T @ out.dx"}, WEIGHT, CRASHED, "transposed"),
    "weight averaged": (
        {"out.dx.T @ inp.x": "out.dx.T @ inp.x / len(inp.x)"},
        WEIGHT,
        WRONG,
        "batch of one",
    ),
    "weight updated": (
        {"out.dx.T @ inp.x": "out.dx.T @ inp.x\nself.weight.x -= 0.01 * self.weight.dx"},
        WEIGHT,
        WRONG,
        "changes self.weight.x",
    ),
    "input accumulated": (
        {"inp.dx = out.dx @": "inp.dx += out.dx @"},
        ["Linear gradient of inp"],
        WRONG,
        "overwrites",
    ),
    "fprop untransposed": (
        {"@ self.weight.x.T": "@ self.weight.x"},
        ["Linear fprop"],
        CRASHED,
        "matmul",
    ),
    "fprop returns": ({TANH: "return np.tanh(inp.x)"}, ["Tanh fprop"], WRONG, "not assign out.x"),
    "bias omitted": ({TANH: "out.x = np.tanh(inp.x)"}, ["Tanh fprop"], WRONG, "bias is zero"),
    "input changed": (
        {TANH: "inp.x += self.bias.x\nout.x = np.tanh(inp.x)"},
        ["Tanh fprop"],
        WRONG,
        "changes inp.x",
    ),
    "derivative without bias": (
        {DERIVATIVE: "out.dx * (1 - np.tanh(inp.x) ** 2)"},
        TANH_GRADIENTS,
        WRONG,
        "bias is zero",
    ),
    "derivative not squared": (
        {DERIVATIVE: "out.dx * (1 - out.x)"},
        TANH_GRADIENTS,
        WRONG,
        "checker reports",
    ),
    "derivative evaluated at the input": (
        {DERIVATIVE: "out.dx * (1 - inp.x**2)"},
        TANH_GRADIENTS,
        WRONG,
        "correct array",
    ),
    "bias from one row": ({"local.sum(axis=0)": "local[0]"}, TANH_GRADIENTS[1:], WRONG, "batch"),
    "bias gradient blank": (
        {"self.bias.dx += local.sum(axis=0)": "raise NotImplementedError"},
        TANH_GRADIENTS[1:],
        BLANK,
        "",
    ),
    "pass": ({TANH: "pass"}, ["Tanh fprop"], BLANK, ""),
    "constant returned": ({TANH: "return 0"}, ["Tanh fprop"], BLANK, ""),
    "typo": ({"np.tanh(": "tanh("}, ["Tanh fprop"], CRASHED, "NameError"),
    "bprop in fprop's order": (
        {
            "self.tanh.bprop(out.saved.hidden, out)\nself.linear.bprop(inp, out.saved.hidden)": (
                "self.linear.bprop(inp, out.saved.hidden)\nself.tanh.bprop(out.saved.hidden, out)"
            )
        },
        LAYER_GRADIENTS,
        CRASHED,
        "the next module",
    ),
    "rng dropped": (
        {"Linear(n_in, n_out, rng)": "Linear(n_in, n_out)"},
        ["NNLayer constructor"],
        WRONG,
        "rng",
    ),
    "wrong size": ({"Tanh(n_out)": "Tanh(n_in)"}, list_parts("NNLayer"), WRONG, "shapes"),
    "softmax that overflows": (
        {" - logits.x.max(axis=1, keepdims=True)": ""},
        ["SoftmaxCE fprop"],
        WRONG,
        "1,000",
    ),
    "gain omitted": (
        {"inp.dx = self.gain * ": "inp.dx = "},
        ["Sigmoid gradient of inp", "Sigmoid gradient of bias"],
        WRONG,
        "gain is 1",
    ),
    "target assumed normalised": (
        {"self.p * target.x.sum(axis=1, keepdims=True)": "self.p"},
        ["SoftmaxCE gradient of logits"],
        WRONG,
        "sums to 1",
    ),
}


@pytest.mark.parametrize("seed", range(3))
def test_correct_submission_receives_the_maximum_score(submit, seed):
    assert not find_failed_marks(submit(), seed)


def test_blank_file_has_blank_status_for_every_part(tmp_path):
    (tmp_path / "modules.py").write_text(blank_file(), encoding="utf-8")
    marks = find_failed_marks(tmp_path / "modules.py")
    assert list(marks) == list_parts(*(question.name for question in QUESTIONS))
    assert {(mark.status, mark.score) for mark in marks.values()} == {(BLANK, 0)}


@pytest.mark.parametrize("name", BUGS)
def test_bug_fails_only_the_affected_parts(submit, name):
    edits, expected, status, expected_hint = BUGS[name]
    marks = find_failed_marks(submit(edits))
    assert list(marks) == expected
    for mark in marks.values():
        assert (mark.status, mark.score) == (status, 0)
        assert expected_hint in mark.hint
        assert "@" not in mark.hint and "**" not in mark.hint


def test_incorrect_fprop_with_consistent_bprop_receives_half_the_gradient_score(submit):
    edits = {
        TANH: "out.x = np.sin(inp.x + self.bias.x)",
        DERIVATIVE: "out.dx * np.cos(inp.x + self.bias.x)",
    }
    scores = {name: mark.score for name, mark in find_failed_marks(submit(edits)).items()}
    assert scores == {"Tanh fprop": 0} | dict.fromkeys(TANH_GRADIENTS, 1)


def test_constant_output_with_zero_gradients_scores_zero(submit):
    marks = find_failed_marks(submit({TANH: "out.x = 0 * inp.x", DERIVATIVE: "0 * out.dx"}))
    assert [mark.score for mark in marks.values()] == [0, 0, 0]


def test_output_cached_from_the_previous_pass_fails(submit):
    caching_fprop = (
        f"if getattr(self, 'shape', None) != inp.x.shape:\n    {TANH}\nself.shape = inp.x.shape"
    )
    assert "Tanh fprop" in find_failed_marks(submit({TANH: caching_fprop}))


def test_sizes_vary_with_the_seed(submit):
    path = submit({"Tanh(n_out)": "Tanh(1)"})
    assert len({find_failed_marks(path, seed)["NNLayer constructor"].hint for seed in range(3)}) > 1


def test_bprop_that_depends_on_a_crashed_fprop_is_not_tested(submit):
    marks = find_failed_marks(submit({"out.saved.hidden = State()": "out.saved.hidden = state()"}))
    statuses = {name: mark.status for name, mark in marks.items()}
    assert statuses == {"NNLayer fprop": CRASHED} | dict.fromkeys(LAYER_GRADIENTS, Status.WAITING)


def test_parameters_match_regardless_of_name_and_order(submit):
    old = "self.linear = Linear(n_in, n_out, rng)\nself.tanh = Tanh(n_out)"
    new = (
        "self.parts = [Tanh(n_out), Linear(n_in, n_out, rng)]\nself.tanh, self.linear = self.parts"
    )
    assert not find_failed_marks(submit({old: new}))


SEQUENTIAL = """
class NNLayer(builtin.Sequential):
    def __init__(self, n_in, n_out, rng=None):
        super().__init__(Linear(n_in, n_out, rng), Tanh(n_out))
"""


@pytest.mark.parametrize(
    ("edits", "suffix", "expected"),
    [
        ({}, "from bprop.modules import *", list_parts(*(question.name for question in QUESTIONS))),
        ({}, "from bprop.homeworks.exercise.lush_solution import Tanh", list_parts("Tanh")),
        ({}, "class Euclidean(builtin.Euclidean): pass", list_parts("Euclidean")),
        ({}, "class Tanh(builtin.Tanh): pass", list_parts("Tanh")),
        ({}, "Tanh.bprop = builtin.Tanh.bprop", TANH_GRADIENTS),
        ({}, SEQUENTIAL, list_parts("NNLayer")),
        ({TANH: "builtin.Tanh.fprop(self, inp, out)"}, "", ["Tanh fprop"]),
        ({"= Tanh(n_out)": "= builtin.Tanh(n_out)"}, "", list_parts("NNLayer")),
    ],
)
def test_calls_to_built_in_modules_score_zero(submit, edits, suffix, expected):
    marks = find_failed_marks(submit(edits, suffix=f"import bprop.modules as builtin\n{suffix}"))
    assert list(marks) == expected
    assert all(mark.score == 0 and "built-in" in mark.hint for mark in marks.values())


def test_hint_reports_a_missing_class_and_an_incorrect_base_class(submit):
    marks = find_failed_marks(submit(suffix="del Linear\nclass Tanh: pass"))
    assert list(marks) == list_parts("Linear", "Tanh")
    assert "no class Linear" in marks["Linear fprop"].hint
    assert "subclass of Module" in marks["Tanh fprop"].hint


@pytest.mark.parametrize(
    ("old", "new", "expected_hint"),
    [
        ("out.x**2", "out.x^2", "a power is written x**2"),
        ("np.tanh(inp.x + self.bias.x)", "np.tanh(inp + self.bias.x)", "forget .x? inp is"),
        ("np.tanh(inp.x + self.bias.x)", "np.tanh(inp.x + self.bias)", "forget .x? self.bias is"),
        ("np.tanh(inp.x + self.bias.x)", "np.tanh(inp)", "forget .x? inp is"),
        ("self.weight.x.T", "self.weight.T", "forget .x? self.weight is"),
        ("out.dx @ self.weight.x", "out.dx @ self.weight", "forget .x? self.weight is"),
        ("self.weight.dx +=", "self.weight +=", "forget .x? self.weight is"),
    ],
)
def test_hint_diagnoses_xor_and_a_missing_x_attribute(submit, old, new, expected_hint):
    marks = find_failed_marks(submit({old: new}))
    assert marks and all(expected_hint in mark.hint for mark in marks.values())


def test_example_in_hint_is_minimal_and_numerically_correct(submit):
    hint = find_failed_marks(submit({TANH: "out.x = np.tanh(inp.x)"}))["Tanh fprop"].hint
    x, bias, expected, actual = (np.array(eval(text)) for text in re.findall(r" = (.*)", hint))
    assert x.shape == (1, 2)
    np.testing.assert_allclose([expected, actual], np.tanh([x + bias, x]), atol=1e-4)


FUNCTIONS = re.search(
    "def gradient_test.*?(?=# The code below)", BUILT_IN_SOLUTION.read_text("utf-8"), re.S
)
FUNCTIONS = "Array = np.ndarray\n" + FUNCTIONS[0]
TEST_PARTS = ["wrong input gradients", "wrong parameter gradients", "broken chain rule"]
FIRST_STATEMENT = "states = [State(x) for x in inputs]"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (FIRST_STATEMENT, FIRST_STATEMENT, []),
        (FIRST_STATEMENT, "return True", TEST_PARTS),
        (FIRST_STATEMENT, "return False", TEST_PARTS),
        (
            FIRST_STATEMENT,
            "from bprop.gradcheck import check; return check(module, *inputs)",
            TEST_PARTS,
        ),
        ("[*states, *module.params()]", "states", TEST_PARTS[1:2]),
        ("[*states, *module.params()]", "[states[0], *module.params()]", TEST_PARTS[:1]),
        ("np.random.default_rng(0).normal(size=out.x.shape)", "1", TEST_PARTS[2:]),
        ("rtol=1e-4", "rtol=0.1", TEST_PARTS[:2]),
        ("net.clear_dx()", "pass", ["old gradients cleared"]),
        ("1 / len(x)", "1", ["update"]),
        ("param.x -= lr", "param.x += lr", ["update"]),
        ("energy.x.mean()", "energy.x.sum()", ["energy returned"]),
    ],
)
def test_optional_functions_are_graded_by_their_behaviour(submit, old, new, expected):
    assert FUNCTIONS.count(old) == 1
    marks = find_failed_marks(submit(suffix=FUNCTIONS.replace(old, new)), optional=True)
    assert [mark.part for mark in marks.values()] == expected


def test_optional_questions_are_excluded_by_default_and_score_zero_if_blank(tmp_path):
    assert "gradient_test" not in blank_file()
    (tmp_path / "modules.py").write_text(blank_file(optional=True), encoding="utf-8")
    marks = find_failed_marks(tmp_path / "modules.py", optional=True)
    assert [mark.status for mark in marks.values()] == [BLANK] * 29
