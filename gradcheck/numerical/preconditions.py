"""Checks that precede any measurement: f must be checkable, and its gradients well formed."""

from collections.abc import Iterator

import numpy as np

from ...modules.state import Array
from ..report import Finding, Report, format_argument
from .arrays import FLOAT64_EPS, compute_norm, sample_signed_values
from .function_under_test import FunctionUnderTest


def explain_uncheckable_output(function: FunctionUnderTest) -> str:
    """Return why no derivative can be measured at this point, or "" if it is measurable."""
    output = function.output
    if not output.size:
        return "the output is empty, so there is nothing to differentiate"
    if np.isnan(output).any() or function.infinite_indices.size == output.size:
        return _describe_domain_error("nan" if np.isnan(output).any() else "inf")
    if not compute_norm(function.evaluate({}) - output) <= 1e-6 * compute_norm(output):
        return (
            "two forward calls on the same inputs gave different outputs; if the function is "
            "random, reseed its generator in each call (a module samples from inp.rng)"
        )
    return ""


def _describe_domain_error(value: str) -> str:
    return f"the output contains {value} at these inputs; choose inputs inside the domain"


def promote_integers(function: FunctionUnderTest, upstream: Array) -> None:
    """Convert integer inputs that have a non-zero gradient to floats, as in f([1, 2, 3])."""
    integer_indices = [n for n, x in enumerate(function.inputs) if x.dtype.kind in "iu"]
    if not integer_indices:
        return
    has_gradient = [g is not None and bool(g.any()) for g in function.call_vjp(upstream, {})]
    for input_index in integer_indices:
        floats = function.inputs[input_index].astype(np.float64)
        # If the integers are used as indices, f raises and `evaluate` returns NaN.
        if has_gradient[input_index] and np.allclose(
            function.evaluate({input_index: floats}), function.output
        ):
            function.inputs[input_index] = floats


def calibrate_function(function: FunctionUnderTest, upstream: Array) -> None:
    """Estimate the rounding error of f, and detect whether vjp reads a cache that f writes."""

    def compute_gradient_norms() -> list[float]:
        return [compute_norm(g) for g in function.call_vjp(upstream, {}) if g is not None]

    before = compute_gradient_norms()
    overrides = {
        n: function.inputs[n] * function.rng.uniform(0.99, 1) for n in function.get_float_indices()
    }
    overrides |= {
        n: x + 0.01 * sample_signed_values(function.rng, x.shape)
        for n, x in overrides.items()
        if not x.any()
    }
    perturbed_output = function.evaluate(overrides)
    del overrides
    after = compute_gradient_norms()
    function.vjp_reads_forward_cache = not np.array_equal(before, after, equal_nan=True)

    # A result computed in float32 has 29 trailing zero bits, even if it is returned as float64.
    is_changed = (perturbed_output != function.output) & np.isfinite(perturbed_output)
    changed = perturbed_output[is_changed]
    # An unchanged output may be a round constant, so apply a stricter limit on its zero bits.
    samples, max_lowest_bit = (changed, 2**47) if changed.size else (function.output, 2**36)
    bits = int(np.bitwise_or.reduce(samples.view(np.uint64)))
    lowest_bit = bits & -bits
    if 2**20 <= lowest_bit <= max_lowest_bit:
        function.epsilon = max(function.epsilon, FLOAT64_EPS * lowest_bit)


def validate_gradients(function: FunctionUnderTest, upstream: Array) -> dict[int, Report | None]:
    """Map each input index that has a gradient to a report if malformed, or else to None."""
    gradients = function.call_vjp(upstream, {})
    available = {n: g for n in function.get_float_indices() if (g := gradients[n]) is not None}
    malformed = {
        n: analytic.copy()
        for n, analytic in available.items()
        if analytic.shape != function.inputs[n].shape or not np.isfinite(analytic).all()
    }
    defects: dict[int, Report | None] = dict.fromkeys(available)
    for input_index, analytic in malformed.items():
        finding = describe_malformed_gradient(function, input_index, analytic)
        if finding.kind == "nan" and function.infinite_indices.size:
            defects[input_index] = Report("", reason=_describe_domain_error("inf"))
        elif has_infinite_derivative(function, input_index, analytic):
            name = format_argument(function.names[input_index])
            reason = f"the derivative with respect to {name} is infinite at these inputs"
            defects[input_index] = Report("", reason=reason)
        else:
            defects[input_index] = Report("", (finding,))
    if function.vjp_reads_forward_cache:
        valid_indices = [n for n in available if n not in malformed]
        for n, finding in find_nondeterministic_gradients(function, valid_indices, upstream):
            defects[n] = Report("", (finding,))
    return defects


def describe_malformed_gradient(
    function: FunctionUnderTest, input_index: int, analytic: Array
) -> Finding:
    """Return the finding for a gradient that has the wrong shape or is not finite."""
    name, shape = function.names[input_index], function.inputs[input_index].shape
    if analytic.shape != shape:
        kind, advice = _diagnose_shape(function, input_index, analytic)
        hint = f"the gradient has shape {analytic.shape}, but {format_argument(name)} has shape"
        return Finding(name, kind, f"{hint} {shape}{advice}")
    nonfinite_indices = np.flatnonzero(~np.isfinite(analytic))
    value = float(analytic.flat[nonfinite_indices[0]])
    return Finding(
        name,
        "nan",
        f"the gradient is {'NaN' if np.isnan(value) else 'infinite'} where the output is finite; "
        "look for 0/0, inf/inf or an overflow in the backward pass",
        function.unravel_index(input_index, int(nonfinite_indices[0])),
        claimed=value,
        pattern=f"{nonfinite_indices.size} of {analytic.size} elements",
    )


def find_nondeterministic_gradients(
    function: FunctionUnderTest, input_indices: list[int], upstream: Array
) -> Iterator[tuple[int, Finding]]:
    """Yield the gradients that differ between two calls, although the output does not."""
    first_gradients = [g.copy() for g in function.compute_gradients(input_indices, upstream, {})]
    second_gradients = function.compute_gradients(input_indices, upstream, {})
    hint = "the gradient changes between calls; is a buffer not cleared, or a mask resampled?"
    for n, first, second in zip(input_indices, first_gradients, second_gradients, strict=True):
        if compute_norm(second - first) > 1e-3 * compute_norm(first):
            yield n, Finding(function.names[n], "second call", hint)


def has_infinite_derivative(function: FunctionUnderTest, input_index: int, analytic: Array) -> bool:
    """Return whether an infinite gradient may be correct, as for a square root at zero."""
    x = function.inputs[input_index]
    if analytic.shape != x.shape or np.isnan(analytic).any():
        return False
    direction = np.where(np.isinf(analytic), np.abs(x) + (x == 0), 0)

    def estimate_derivative(step: float) -> float:
        output = function.evaluate({input_index: x + step * direction})
        return compute_norm(output - function.output) / abs(step)

    return any(
        1.5 * estimate_derivative(side * 1e-3) < estimate_derivative(side * 1e-6)
        for side in (1, -1)
    )


def _diagnose_shape(
    function: FunctionUnderTest, input_index: int, analytic: Array
) -> tuple[str, str]:
    x = function.inputs[input_index]
    if analytic.shape == x.shape[::-1]:
        return "transposed", "; it looks transposed"
    gradients = function.call_vjp(np.ones_like(function.output), {})
    for other_index, other_gradient in enumerate(gradients):
        has_expected_shape = other_gradient is not None and other_gradient.shape == x.shape
        if has_expected_shape and analytic.shape == function.inputs[other_index].shape:
            other_name = format_argument(function.names[other_index])
            return "swapped", f"; it looks swapped with that of {other_name}"
    if analytic.size > x.size and analytic.ndim >= x.ndim:
        sizes = zip(x.shape[::-1], analytic.shape[::-1], strict=False)
        if all(size in (1, gradient_size) for size, gradient_size in sizes):
            return "broadcast", "; the input is broadcast, but its gradient is not summed"
    return "shape", ""
