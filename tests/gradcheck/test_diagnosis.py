import numpy as np
import pytest

from bprop.gradcheck import check_function

W = np.random.default_rng(1).normal(size=(4, 4))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


GRADIENT_BUGS = {
    "wrong sign": (np.sin, lambda dy, x: -dy * np.cos(x), "sign"),
    "extra factor of 2": (np.sin, lambda dy, x: 2 * dy * np.cos(x), "factor"),
    "2 missing": (np.square, lambda dy, x: dy * x, "factor"),
    "5 is the batch size": (lambda x: x.mean(0), lambda dy, x: dy + 0 * x, "factor"),
    "instead of n - 1": (
        lambda x: x.var(0, ddof=1),
        lambda dy, x: dy * 2 * (x - x.mean(0)) / 5,
        "factor",
    ),
    "1.7 times": (np.exp, lambda dy, x: 1.7 * dy * np.exp(x), "factor"),
    "applied transposed": (lambda x: x @ W, lambda dy, x: dy @ W, "transposed"),
    "looks transposed": (np.transpose, lambda dy, x: dy, "transposed"),
    "reshaped to the shape": (np.transpose, lambda dy, x: dy.reshape(x.shape), "transposed"),
    "ignores": (np.sin, lambda dy, x: np.cos(x), "upstream ignored"),
    "not linear": (np.sin, lambda dy, x: dy.clip(-5, 5) * np.cos(x), "upstream not linear"),
    "diagonal": (softmax, lambda dy, x: dy * softmax(x) * (1 - softmax(x)), "diagonal"),
    "all zero": (np.sin, lambda dy, x: 0 * x, "zero"),
    "NaN": (np.abs, lambda dy, x: dy * np.sqrt(x) ** 2 / x, "nan"),
    "skipped": (np.abs, lambda dy, x: dy * (x > 0), "missing"),
    "does not depend": (lambda x: x.clip(0), lambda dy, x: dy, "spurious"),
    "differs": (np.sin, lambda dy, x: dy * np.sin(x), "mismatch"),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("expected_text", GRADIENT_BUGS)
def test_a_common_bug_is_diagnosed(expected_text, seed):
    f, vjp, kind = GRADIENT_BUGS[expected_text]
    x = np.random.default_rng(seed).normal(size=(5, 4))
    (finding,) = check_function(f, vjp, x, rng=seed).findings
    assert finding.kind == kind
    assert expected_text in finding.hint


def test_a_transposed_square_gradient_is_diagnosed(rng):
    x = rng.normal(size=(3, 4))
    (finding,) = check_function(lambda w: x @ w, lambda dy, w: dy.T @ x, W).findings
    assert finding.kind == "transposed"


@pytest.mark.parametrize("shape", [(4, 4), (4, 3)])
def test_swapped_gradients_are_diagnosed(rng, shape):
    a, b = rng.normal(size=(4, 4)), rng.normal(size=shape)
    report = check_function(np.matmul, lambda dy, a, b: (a.T @ dy, dy @ b.T), a, b)
    assert [finding.kind for finding in report.findings] == ["swapped"] * 2


@pytest.mark.parametrize(
    "compute_bias_gradient", [lambda dy: dy, lambda dy: dy[0], lambda dy: dy[-1]]
)
def test_a_missing_batch_sum_is_diagnosed(rng, compute_bias_gradient):
    x, bias = rng.normal(size=(5, 4)), rng.normal(size=4)
    (finding,) = check_function(
        np.add, lambda dy, x, b: (dy, compute_bias_gradient(dy)), x, bias
    ).findings
    assert (finding.argument, finding.kind) == (1, "broadcast")


def make_border_mask(x):
    return np.pad(np.zeros(np.subtract(x.shape, 2), bool), 1, constant_values=True)


@pytest.mark.parametrize("shape", [(5, 6), (60, 70)])
@pytest.mark.parametrize(
    ("pattern", "mask"),
    [
        ("the last row", lambda x: np.indices(x.shape)[0] == len(x) - 1),
        ("column 2", lambda x: np.indices(x.shape)[1] == 2),
        ("the border", make_border_mask),
        ("only where x < 0", lambda x: x < 0),
    ],
)
def test_the_region_of_incorrect_elements_is_reported(rng, shape, pattern, mask):
    x = rng.normal(size=shape)
    (finding,) = check_function(np.exp, lambda dy, x: dy * (np.exp(x) + mask(x)), x).findings
    assert finding.pattern == pattern
    assert mask(x)[finding.index]


def test_two_isolated_elements_are_reported_as_a_count(rng):
    x, is_incorrect = -rng.random(20), np.isin(np.arange(20), [3, 11])
    x[:2] = 1
    (finding,) = check_function(np.copy, lambda dy, x: dy * (1 + is_incorrect), x).findings
    assert finding.pattern == "2 of 20 elements"


def test_noncontiguous_incorrect_elements_are_not_diagnosed_as_a_border_error(rng):
    is_incorrect = np.array([[1, 0, 1, 1], [1, 0, 0, 1], [1, 1, 0, 1]])
    (finding,) = check_function(
        np.copy, lambda dy, x: dy * (1 + is_incorrect), rng.random((3, 4))
    ).findings
    assert finding.pattern == "8 of 12 elements"


@pytest.mark.parametrize(("reduction", "kind"), [(np.sum, "broadcast"), (np.mean, "mismatch")])
def test_a_sum_over_all_axes_is_distinguished_from_a_mean(rng, reduction, kind):
    x, bias = rng.normal(size=(5, 4)), rng.normal(size=4)
    (finding,) = check_function(
        np.add, lambda dy, x, b: (dy, reduction(dy) + 0 * b), x, bias
    ).findings
    assert (finding.argument, finding.kind) == (1, kind)


def logistic(x):
    return 1 / (1 + np.exp(-x))


def scatter_by_assignment(dy, x):
    dx = np.zeros_like(x)
    dx[[0, 2, 2, 4, 0]] = dy
    return dx


def compute_hidden_states(x):
    hs = [np.zeros(4)]
    for row in x:
        hs.append(np.tanh(row + hs[-1] @ W / 2))
    return np.array(hs[1:])


def backpropagate_last_step(dy, x):
    return np.outer(np.arange(5) == 4, dy * (1 - compute_hidden_states(x)[-1] ** 2))


MASK, RESAMPLED_MASK = np.random.default_rng(2).random((2, 5, 4)) < 0.5
CHAIN_RULE_BUGS = {
    "at the output": (np.tanh, lambda dy, x: dy / np.cosh(np.tanh(x)) ** 2, "slope at output"),
    "expects the output": (np.tanh, lambda dy, x: dy * (1 - x**2), "slope at output"),
    "the first operation": (
        lambda x: np.sin(x**2),
        lambda dy, x: dy * np.cos(x**2),
        "chain factor",
    ),
    "the last operation": (lambda x: logistic(x @ W), lambda dy, x: dy @ W.T, "chain factor"),
    "each output's contribution": (lambda x: np.sin(x @ W), lambda dy, x: dy @ W.T, "chain factor"),
    "each element is scaled": (lambda x: np.arctan(x) @ W, lambda dy, x: dy @ W.T, "chain factor"),
    "scatter": (lambda x: x[[0, 2, 2, 4, 0]], scatter_by_assignment, "overwritten"),
    "direct path": (lambda x: x + x @ W, lambda dy, x: dy @ W.T, "overwritten"),
    "one of the outputs": (lambda x: (x @ W, x @ W.T), lambda dy, x: dy[1] @ W, "overwritten"),
    "product rule": (lambda x: x * logistic(x), lambda dy, x: dy * logistic(x), "overwritten"),
    "resampled": (lambda x: x * MASK, lambda dy, x: dy * RESAMPLED_MASK, "mask"),
    "first time step": (
        compute_hidden_states,
        lambda dy, x: dy * (1 - compute_hidden_states(x) ** 2),
        "carry",
    ),
    "only the last step": (
        lambda x: compute_hidden_states(x)[-1],
        backpropagate_last_step,
        "carry",
    ),
    "epsilon": (lambda x: np.sqrt(x**2 + 1e-5), lambda dy, x: dy * np.sign(x), "tiny gap"),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("expected_text", CHAIN_RULE_BUGS)
def test_a_chain_rule_bug_is_diagnosed(expected_text, seed):
    f, vjp, kind = CHAIN_RULE_BUGS[expected_text]
    x = np.random.default_rng(seed).normal(size=(5, 4))
    (finding,) = check_function(f, vjp, x, rng=seed).findings
    assert (finding.kind, expected_text in finding.hint) == (kind, True), finding


def test_an_overwritten_branch_is_diagnosed_as_a_missing_term(rng):
    def vjp(dy, x, a, b):
        return dy @ b.T, x.T @ dy, x.T @ dy

    x, a, b = rng.normal(size=(3, 4)), rng.normal(size=(4, 2)), rng.normal(size=(4, 2))
    (finding,) = check_function(lambda x, a, b: x @ a + x @ b, vjp, x, a, b).findings
    assert finding.kind == "missing term" and "input 1 is all 0s" in finding.hint


def test_small_error_is_printed_with_sufficient_precision():
    report = check_function(np.exp, lambda dy, x: dy * np.exp(x) * (1 + 3e-6), [0.1, 0.5, 0.9])
    assert "1.000003" in str(report) and "epsilon" in str(report)


@pytest.mark.parametrize("seed", range(6))
def test_float16_rounding_causes_no_false_diagnosis(seed):
    x = np.random.default_rng(seed).normal(size=6).astype(np.float16)
    report = check_function(
        lambda x: np.exp(x.astype("f2")), lambda dy, x: 2 * dy * np.exp(x), x, rng=seed
    )
    assert report.findings[0].kind in ("factor", "mismatch")
