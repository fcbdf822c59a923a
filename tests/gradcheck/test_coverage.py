"""A passing check covers every float that the output depends on, with a per-element error bound."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse

from bprop.gradcheck import check_function

parametrize_seeds = pytest.mark.parametrize("seed", range(3))


@parametrize_seeds
@pytest.mark.parametrize("magnitude", [1e-6, 1e-10, 1e-30])
@pytest.mark.parametrize("factor", [1, 1.01, 0, -1])
def test_element_of_low_relative_magnitude_is_checked(factor, magnitude, seed):
    weights, factors = np.ones(40), np.ones(40)
    weights[7], factors[7] = magnitude, factor
    x = np.random.default_rng(seed).uniform(-1, 1, 40)
    report = check_function(
        lambda x: weights * np.sin(x), lambda dy, x: dy * factors * weights * np.cos(x), x, rng=seed
    )
    if factor == 1:
        assert report and report.agreement < 1e-4
    else:
        assert report.findings[0].index == (7,)


@parametrize_seeds
@pytest.mark.parametrize("power", range(2, 22, 3))
@pytest.mark.parametrize("error", [1e-5, 1e-2, -2])
def test_report_agreement_is_an_upper_bound_on_the_relative_error(error, power, seed):
    weights, x = np.array([1, 1, 10.0**-power]), np.random.default_rng(seed).uniform(0.3, 1, 3)
    factors = np.array([1, 1, 1 + error])
    report = check_function(
        lambda x: weights @ np.sin(x), lambda dy, x: dy * factors * weights * np.cos(x), x, rng=seed
    )
    assert not report or report.agreement >= abs(error), report


@pytest.mark.parametrize(("dtype", "depth"), [(np.float32, 8), (np.float32, 14), (np.float64, 22)])
@pytest.mark.parametrize("factor", [-1, 3])
def test_an_incorrect_vanishing_gradient_does_not_pass(dtype, depth, factor):
    def compute_activations(x):
        values = [x.astype(dtype)]
        for _ in range(depth):
            values.append(1 / (1 + np.exp(-values[-1] / 2)))
        return values[1:]

    def vjp(dy, x):
        return (
            factor
            * dy
            * np.prod([y * (1 - y) / 2 for y in compute_activations(x)], axis=0, dtype=float)
        )

    assert not check_function(
        lambda x: compute_activations(x)[-1].sum(), vjp, np.linspace(-1, 1, 6)
    )


@parametrize_seeds
@pytest.mark.parametrize(("height", "factor"), [(0.05, 1.02), (1e-3, 1.01), (1e-4, 1.001)])
def test_discontinuity_outside_the_input_neighbourhood_does_not_mask_a_gradient_error(
    height, factor, seed
):
    x = np.random.default_rng(seed).uniform(1.1, 5, 12)
    report = check_function(
        lambda x: x**2 + height * (x > 1), lambda dy, x: factor * dy * 2 * x, x, rng=seed
    )
    assert report.verdict == "fail", report


def test_none_gradient_for_an_array_that_affects_the_output_is_inconclusive(rng):
    a, b = rng.normal(size=(2, 5))
    case = np.multiply, lambda dy, a, b: (dy * b, None), a, b
    assert "constants=[1]" in check_function(*case).reason
    assert check_function(*case, constants=[1])
    assert check_function(lambda a, b: 2 * a, lambda dy, a, b: (2 * dy, None), a, b)


def test_targets_and_hyperparameters_are_exempt_and_listed_in_a_note(rng):
    def compute_loss(x, target, power):
        return (np.abs(x - target) ** power).sum()

    def vjp(dy, x, target, power):
        return dy * power * np.abs(x - target) ** power / (x - target), None, None

    report = check_function(compute_loss, vjp, *rng.normal(size=(2, 5)), 1.5)
    assert report and report.notes[0].endswith("input 1, input 2")


Pair = namedtuple("Pair", "w b")


@dataclass(frozen=True)
class Parameters:
    w: np.ndarray
    b: float


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda w, b: (w, b), tuple),
        (lambda w, b: [[w], {"b": b}], lambda p: (p[0][0], p[1]["b"])),
        (Pair, tuple),
        (Parameters, lambda p: (p.w, p.b)),
    ],
)
def test_nested_inputs_outputs_and_gradients_are_checked(rng, pack, unpack, factor):
    def f(params, x, gain):
        w, b = unpack(params)
        return {"y": [gain * w * x], "rest": (b**2, None)}

    def vjp(dy, params, x, gain):
        w, b = unpack(params)
        (first,), (second, _) = dy["y"], dy["rest"]
        return pack(gain * first * x, factor * second * 2 * b), gain * first * w

    report = check_function(f, vjp, pack(rng.normal(size=3), 0.7), rng.normal(size=3), gain=3)
    assert len(report.checked) == 3
    assert len(report.findings) == factor - 1 and bool(report) == (factor == 1)


def test_a_generator_argument_has_the_same_state_in_each_call(rng):
    def sample_mask(x, generator):
        return generator.random(x.shape) < 0.5

    generator = np.random.default_rng(1)
    assert check_function(
        lambda x, g: x * sample_mask(x, g),
        lambda dy, x, g: (dy * sample_mask(x, g), None),
        rng.random(9),
        generator,
    )
    assert generator.random() == np.random.default_rng(1).random()


def test_complex_gradients_are_checked(rng):
    z = rng.normal(size=4) + 1j * rng.normal(size=4)
    assert check_function(np.exp, lambda dy, z: dy * np.exp(z).conj(), z)
    assert check_function(np.abs, lambda dy, z: dy * z / np.abs(z), z)
    assert check_function(np.exp, lambda dy, z: dy * np.exp(z), z).findings[0].kind == "conjugate"


def test_sparse_inputs_and_gradients_are_checked(rng):
    a, x = sparse.csr_array(np.triu(rng.normal(size=(3, 4)))), rng.normal(size=4)

    def vjp(dy, a, x, factor=1):
        return sparse.csr_array(factor * np.outer(dy, x)), a.T @ dy

    assert check_function(lambda a, x: a @ x, vjp, a, x).checked == (0, 1)
    assert check_function(lambda a, x: a @ x, vjp, a, x)
    assert not check_function(lambda a, x: a @ x, lambda *p: vjp(*p, 2), a, x)


@pytest.mark.parametrize("factor", [1, 1.02])
def test_a_float32_only_kernel_is_checked_in_float32(rng, factor):
    def square_float32_only(x):
        assert x.dtype == np.float32
        return x * x

    def square_as_float32_bytes(x):
        return np.frombuffer(x.tobytes(), np.float32)[: x.size] ** 2

    x = rng.normal(size=6).astype(np.float32)
    for f in square_float32_only, square_as_float32_bytes:
        report = check_function(f, lambda dy, x: factor * 2 * dy * x, x)
        assert report.verdict == ("pass" if factor == 1 else "fail"), report


def test_a_derivative_is_accepted_instead_of_a_vjp(rng):
    def logistic(x):
        return 1 / (1 + np.exp(-x))

    x = rng.normal(size=(2, 3))
    assert check_function(np.sin, np.cos, x)
    assert check_function(logistic, lambda y: y * (1 - y), x)
    assert check_function(lambda x: (x**2).sum(), lambda x: 2 * x, x)
    assert check_function(logistic, lambda x: x * (1 - x), x).findings[0].kind == "slope at output"


def test_exceptions_propagate_only_from_unperturbed_inputs():
    def compute_restricted_sqrt(x):
        if (x < 1).any():
            raise LookupError("below the table")
        return np.sqrt(x)

    assert check_function(
        compute_restricted_sqrt, lambda dy, x: dy / 2 / compute_restricted_sqrt(x), [1.0, 1.0, 3.0]
    )
    with pytest.raises(LookupError):
        check_function(
            compute_restricted_sqrt, lambda dy, x: dy / 2 / compute_restricted_sqrt(x), [0.5]
        )


def test_infinite_masked_outputs_are_treated_as_constants(rng):
    is_unmasked = np.array([True, False, True])
    x = rng.normal(size=3)
    assert check_function(
        lambda x: np.where(is_unmasked, x**2, -np.inf), lambda dy, x: 2 * dy * x, x
    )
    assert not check_function(
        lambda x: np.where(is_unmasked, x**2, -np.inf), lambda dy, x: dy * x, x
    )


def test_a_symmetric_input_is_checked_along_symmetric_perturbations(rng):
    a = np.cov(rng.normal(size=(3, 9)))

    def compute_log_det(a):
        return 2 * np.log(np.diag(np.linalg.cholesky(a))).sum()

    report = check_function(compute_log_det, lambda dy, a: dy * np.linalg.inv(a), a)
    assert report and "symmetric" in report.notes[0]
    assert (
        check_function(compute_log_det, lambda dy, a: 2 * dy * np.linalg.inv(a), a).verdict
        == "fail"
    )
    w = rng.normal(size=(3, 3))  # this f reads both triangles, so a transposed gradient is a bug
    assert check_function(lambda a: (w * a).sum(), lambda dy, a: dy * w.T, a).verdict == "fail"


@pytest.mark.parametrize("incorrect_index", [None, 0, 17, 39])
def test_an_incorrect_gradient_is_located_among_concatenated_inputs(rng, incorrect_index):
    scales = 10.0 ** rng.uniform(-8, 0, 40)

    def f(parts):
        return sum(scale * np.sin(part) for scale, part in zip(scales, parts, strict=True))

    def vjp(dy, parts):
        return [
            dy * scales[n] * np.cos(x) * (1.01 if n == incorrect_index else 1)
            for n, x in enumerate(parts)
        ]

    report = check_function(f, vjp, list(rng.normal(size=(40, 3))))
    if incorrect_index is None:
        assert report and len(report.checked) == 40 and report.calls < 150
    else:
        assert [finding.argument for finding in report.findings] == [f"input 0[{incorrect_index}]"]
