import json
import random

import numpy as np
import pytest

from bprop.gradcheck import assert_gradients, check_function


def vjp_sine(dy, x):
    return dy * np.cos(x)


def apply_dense(x, w, b):
    return np.tanh(x @ w.T + b)


def vjp_dense(dy, x, w, b):
    dz = dy * (1 - apply_dense(x, w, b) ** 2)
    return dz @ w, dz.T @ x, dz.sum(0)


@pytest.fixture
def wide_layer_inputs(rng):
    return rng.normal(size=(8, 617)), rng.normal(size=(80, 617)) / 25, rng.normal(size=80)


def count_calls(function, log):
    return lambda *arguments: (log.append(1), function(*arguments))[1]


def test_a_wide_layer_passes_within_100_calls(wide_layer_inputs):
    log = []
    assert check_function(
        count_calls(apply_dense, log), count_calls(vjp_dense, log), *wide_layer_inputs
    )
    assert len(log) <= 100


@pytest.mark.parametrize("index", [(0, 0), (41, 300), (79, 616)])
def test_one_incorrect_element_is_located_within_300_calls(wide_layer_inputs, index):
    def vjp(*arguments):
        dx, dw, db = vjp_dense(*arguments)
        dw[index] *= 1.1
        return dx, dw, db

    log = []
    (finding,) = check_function(
        count_calls(apply_dense, log), count_calls(vjp, log), *wide_layer_inputs
    ).findings
    assert (finding.argument, finding.index, finding.pattern) == (1, index, "one element of 49360")
    assert finding.claimed / finding.measured == pytest.approx(1.1, rel=1e-4)
    assert len(log) <= 300


def test_a_scalar_function_is_reported_with_unit_upstream_gradient():
    (finding,) = check_function(lambda x: x**3, lambda dy, x: dy * x**2, 2.0).findings
    assert (finding.claimed, finding.measured) == pytest.approx((4, 12), rel=1e-4)


def test_multiple_outputs_are_checked(rng):
    def f(x):
        return {"top": x.max(), "where": x.argmax(), "squares": x**2}

    def vjp(dy, x, factor=2):
        return dy["top"] * (x == x.max()) + dy["squares"] * factor * x

    x = rng.normal(size=5)
    assert check_function(f, vjp, x)
    assert check_function(f, lambda dy, x: vjp(dy, x, 1), x).verdict == "fail"
    assert check_function(lambda x: (x, x.sum()), lambda dy, x: dy[0] + dy[1], x)


@pytest.mark.parametrize("factor", [1, 2])
def test_output_of_low_relative_magnitude_is_checked(rng, factor):
    def f(x):
        return 1e8 * np.sin(x), 1e-8 * x**2, (x - x.mean()).sum()

    def vjp(dy, x):
        return 1e8 * dy[0] * np.cos(x) + 1e-8 * dy[1] * factor * x

    assert check_function(f, vjp, rng.normal(size=5)).verdict == ("pass" if factor == 2 else "fail")


def test_integer_inputs_are_checked_only_if_they_have_a_gradient():
    assert check_function(np.square, lambda dy, x: dy * x, [1, 2, 3]).verdict == "fail"

    def vjp_gather(dy, x, ids):
        return np.bincount(ids, dy, 3), np.ones(2)

    assert check_function(lambda x, ids: x[ids], vjp_gather, np.ones(3), [0, 2]).checked == (0,)


def test_backward_pass_may_read_the_forward_cache(rng):
    cache = {}

    def f(x):
        cache["y"] = np.exp(x)
        return cache["y"]

    assert check_function(f, lambda dy, x: dy * cache["y"], rng.normal(size=4)).agreement < 1e-8


def test_gradient_buffer_that_is_never_zeroed_fails_the_check(rng):
    total = np.zeros(4)

    def vjp(dy, x):
        total[:] += dy
        return total

    assert check_function(np.copy, vjp, rng.normal(size=4)).findings[0].kind == "second call"


def test_the_memory_order_of_an_input_is_preserved(rng):
    def vjp(dy, x):
        dx = np.zeros_like(x)
        dx.reshape(-1)[:] = dy  # `reshape` returns a copy unless `x` is C-contiguous
        return dx

    assert check_function(np.ravel, vjp, rng.normal(size=(3, 4)))
    assert not check_function(np.ravel, vjp, rng.normal(size=(3, 4)).T)


def test_gradient_propagated_to_both_tied_inputs_is_an_invalid_subgradient():
    a, b = np.array([1.0, 2, 3]), np.array([2.0, 2, 2])
    assert check_function(np.maximum, lambda dy, a, b: (dy * (a >= b), dy * (a < b)), a, b)
    report = check_function(np.maximum, lambda dy, a, b: (dy * (a >= b), dy * (a <= b)), a, b)
    assert (report.findings[0].kind, report.findings[0].index) == ("subgradient", (1,))


@pytest.mark.parametrize("interrupt_at", [None, 1, 6])
def test_arguments_and_global_rng_states_are_unchanged(interrupt_at):
    x, settings, calls = np.arange(4.0), {"seen": []}, []
    x.flags.writeable = False

    def f(x, settings):
        calls.append(1)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        settings["seen"].append(1)
        x *= np.random.rand() + random.random()
        return x

    def vjp(dy, x, settings):
        dy *= np.random.rand() + random.random()
        return dy, None

    def sample_global_generators():
        return np.random.normal(), np.random.rand(), random.random()

    def seed_global_generators():
        np.random.seed(1)
        random.seed(1)
        np.random.normal()  # this call caches the second value of a Gaussian pair

    seed_global_generators()
    expected = sample_global_generators()
    seed_global_generators()
    if interrupt_at:
        with pytest.raises(KeyboardInterrupt):
            check_function(f, vjp, x, settings)
    else:
        assert check_function(f, vjp, x, settings)
    assert (sample_global_generators(), x.tolist(), settings) == (
        expected,
        [0, 1, 2, 3],
        {"seen": []},
    )


@pytest.mark.parametrize(
    ("f", "vjp", "x", "reason"),
    [
        (np.log, lambda dy, x: dy / x, [-1.0, 1], "contains nan"),
        (np.sqrt, lambda dy, x: dy / 2 / np.sqrt(x), [0.0, 1], "infinite"),
        (lambda x: x * np.random.default_rng().random(), vjp_sine, [1.0], "different outputs"),
        (lambda x: 1e20 + np.sin(x), vjp_sine, [0.3, 1], "no step size"),
        (np.sin, lambda dy, x: None, [1.0], "no input"),
        (np.sin, vjp_sine, np.zeros(0), "empty"),
    ],
)
def test_an_uncheckable_function_is_inconclusive(f, vjp, x, reason):
    report = check_function(f, vjp, x)
    assert (report.verdict, bool(report)) == ("inconclusive", False)
    assert reason in report.reason
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        assert_gradients(f, vjp, x)


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(ValueError, match="returned 1 gradients for 2 inputs"):
        check_function(np.add, lambda dy, a, b: dy, [1.0], [2.0])
    with pytest.raises(ValueError, match="must be an array or None, not str"):
        check_function(np.sin, lambda dy, x: "slope", [1.0])


def test_a_report_renders_as_text_html_and_json():
    report = check_function(lambda x: x, lambda dy, x: dy * np.nan, [1.0])
    assert str(report).startswith("FAIL: <lambda>\n  input 0: the gradient is NaN")
    assert "&lt;lambda&gt;" in report._repr_html_()
    parsed = json.loads(json.dumps(report.as_dict(), allow_nan=False))
    assert (parsed["verdict"], parsed["findings"][0]["index"]) == ("fail", [0])


def test_findings_are_sorted_by_decreasing_error(rng):
    a, b = rng.normal(size=(2, 9))
    report = check_function(np.add, lambda dy, a, b: (1.001 * dy, -dy), a, b)
    assert [finding.argument for finding in report.findings] == [1, 0]
