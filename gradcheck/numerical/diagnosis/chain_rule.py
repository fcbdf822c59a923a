"""Errors in the chain rule: a missing factor, path or time step."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ....modules.state import Array
from ...report import format_argument
from ..arrays import compute_norm, compute_scales, sample_signed_values
from ..function_under_test import FunctionUnderTest
from ..probe import Probe
from .evidence import Diagnosis, Evidence

OVERWRITE_ADVICE = (
    "where a value is used twice, does one gradient overwrite the other? They must be summed"
)
MISSING_TERM_ADVICE = f"is a term that contains that input missing? Or, {OVERWRITE_ADVICE}"
FACTOR_ADVICE = "is a factor of the chain rule missing?"


def diagnose_resampled_mask(evidence: Evidence) -> Iterator[Diagnosis]:
    """Detect gradients that are zero where they should be non-zero, and the reverse."""
    missing = [element for element in evidence.incorrect_elements if not element.analytic]
    spurious = [element for element in evidence.incorrect_elements if element.matches(0)]
    is_elementwise = evidence.x.size == evidence.function.output.size
    if (
        is_elementwise
        and missing
        and spurious
        and len(missing) + len(spurious) == len(evidence.incorrect_elements)
    ):
        yield (
            "mask",
            "the backward pass uses a different mask from the forward pass; is the mask resampled?",
        )


def diagnose_missing_carry(evidence: Evidence) -> Iterator[Diagnosis]:
    """Detect a recurrence whose gradient is not propagated back through time."""
    function, probe, x = evidence.function, evidence.probe, evidence.x
    hint = "is the gradient from the next time step omitted?"
    for axis, sequence_index in _find_time_axes(function):
        first, last = (
            _make_time_step_mask(function, axis, step) * probe.upstream for step in (0, -1)
        )
        is_first_correct = not evidence.is_incorrect(probe.with_upstream(first))
        if not (is_first_correct and evidence.is_incorrect(probe.with_upstream(last))):
            continue
        if _is_input_gradient_correct(evidence, sequence_index):
            yield (
                "overwritten",
                "only one time step contributes; is the gradient assigned with = instead of +=?",
            )
        yield "carry", f"the gradient is correct only for the output of the first time step; {hint}"

    analytic = evidence.compute_gradient()  # for an output that is only the final state
    for axis in range(min(x.ndim - 1, 2)):
        is_last = np.indices(x.shape, sparse=True)[axis] == x.shape[axis] - 1
        is_last = np.broadcast_to(is_last, x.shape)
        keeps_axis = function.shapes[0][: axis + 1] == x.shape[: axis + 1]
        if keeps_axis or analytic[~is_last].any():
            continue
        if evidence.is_correct(probe.restrict_to(is_last.ravel())):
            yield "carry", f"only the last step along axis {axis} gets a gradient; {hint}"


def _find_time_axes(function: FunctionUnderTest) -> Iterator[tuple[int, int]]:
    """Yield each (axis, input index) on which outputs depend on earlier time steps only."""
    shape = function.shapes[0]
    for input_index, x in enumerate(function.inputs[:3]):
        for axis in range(min(x.ndim, len(shape), 2)):
            if not x.shape[axis] == shape[axis] > 1:
                continue
            dependencies = []
            for start, end in (0, -1), (-1, 0):
                changed = x.copy()
                changed.swapaxes(0, axis)[start] = x.swapaxes(0, axis)[end]
                is_affected = function.evaluate({input_index: changed}) != function.output
                step_mask = _make_time_step_mask(function, axis, end)
                dependencies.append(bool(is_affected[step_mask].any()))
            if dependencies == [True, False]:
                yield axis, input_index


def _make_time_step_mask(function: FunctionUnderTest, axis: int, step: int) -> Array:
    """Return a mask of the flat output that selects one `step` along `axis` of the first output."""
    masks = [np.zeros(shape, bool) for shape in function.shapes]
    masks[0].swapaxes(0, axis)[step] = True
    return np.concatenate(masks, axis=None)


def _is_input_gradient_correct(evidence: Evidence, input_index: int) -> bool:
    """Return whether another input's gradient is correct for the same upstream gradient."""
    function = evidence.function
    if input_index not in function.get_float_indices():
        return False
    x = function.inputs[input_index]
    direction = sample_signed_values(function.rng, x.shape) * compute_scales(x)
    return evidence.is_correct(Probe(function, input_index, evidence.probe.upstream, direction))


def diagnose_overwritten_terms(evidence: Evidence) -> Iterator[Diagnosis]:
    """Detect an element that several outputs use, whose gradient has only one output's term."""
    output_indices = evidence.function.get_output_indices()
    is_single_use = is_single_output = True
    for element in evidence.incorrect_elements[:4]:
        terms = evidence.compute_output_terms(element)
        tolerance = 3 * element.uncertainty + 1e-4 * abs(element.analytic)
        is_single_use &= _is_one_of(element.analytic, terms, tolerance)
        is_single_output &= _is_one_of(
            element.analytic, np.bincount(output_indices, terms), tolerance
        )
    if is_single_output:
        yield "overwritten", f"the gradient comes from only one of the outputs; {OVERWRITE_ADVICE}"
    if is_single_use:
        yield (
            "overwritten",
            "an element that is used several times gets the gradient of only one use; does a "
            "scatter overwrite it, as = and even += do on repeated indices? It must accumulate",
        )


def _is_one_of(value: float, terms: Array, tolerance: float) -> bool:
    terms = terms[terms != 0]
    return terms.size > 1 and bool((np.abs(terms - value) < tolerance).any())


def diagnose_evaluation_point(evidence: Evidence) -> Iterator[Diagnosis]:
    """For an elementwise y = f(x), detect that the derivative confuses x and y."""
    function, probe, x = evidence.function, evidence.probe, evidence.x
    if function.output.size != x.size:
        return
    y = function.output.reshape(x.shape)
    step = function.epsilon ** (1 / 3) * compute_scales(y)
    above, below = (function.evaluate({probe.input_index: y + h}) for h in (step, -step))
    if evidence.matches_analytic(probe.upstream * (above - below) / (2 * step.ravel())):
        yield "slope at output", "the derivative is evaluated at the output instead of the input"
    gradient_at_y = function.compute_gradient(
        probe.input_index, probe.upstream, {probe.input_index: y}
    )
    if evidence.matches_numerical(gradient_at_y):
        hint = "the derivative is evaluated at the input, with a formula that expects the output"
        yield "slope at output", hint


def diagnose_missing_factor(evidence: Evidence) -> Iterator[Diagnosis]:
    """Detect a gradient that lacks the derivative of the first or the last operation."""
    y, upstream = evidence.function.output, evidence.probe.upstream
    for derivative in _compute_outer_derivatives(y):
        if evidence.matches_numerical(evidence.compute_gradient(derivative * upstream)):
            yield (
                "chain factor",
                f"the derivative of the last operation is missing; {FACTOR_ADVICE}",
            )
    ratios = evidence.numerical / evidence.analytic
    for derivative in _compute_inner_derivatives(evidence.x):
        constants = (ratios / evidence.select_sampled(derivative))[evidence.analytic != 0]
        if constants.size > 2 and np.ptp(constants) < evidence.tolerance * np.abs(constants).max():
            yield (
                "chain factor",
                f"the derivative of the first operation is missing; {FACTOR_ADVICE}",
            )
    if _are_rows_scaled(evidence):
        yield (
            "chain factor",
            f"each output's contribution is scaled by a different factor; {FACTOR_ADVICE}",
        )
    if _are_columns_scaled(evidence):
        yield ("chain factor", f"each element is scaled by a different factor; {FACTOR_ADVICE}")


def _compute_outer_derivatives(y: Array) -> list[Array]:
    """Return the derivatives of tanh, logistic, ReLU, exp, log, sqrt and square in terms of y."""
    return [1 - y**2, y * (1 - y), 1.0 * (y > 0), y, np.exp(-y), 0.5 / y, 2 * np.sqrt(y)]


def _compute_inner_derivatives(x: Array) -> list[Array]:
    """Return the derivatives of common inner functions at x, up to a constant factor."""
    powers = [x, x**2, 1 / x, 1 / x**2, 1 / np.sqrt(x), np.sign(x)]
    return [*powers, np.cos(x), np.sin(x), np.exp(x), np.exp(-x), 1 / np.cosh(x) ** 2]


def _are_rows_scaled(evidence: Evidence) -> bool:
    """Return whether one output has the same analytic-to-numerical ratio in every direction."""
    probe, rng = evidence.probe, evidence.function.rng
    output = np.abs(evidence.compute_output_terms(evidence.incorrect_elements[0])).argmax()
    isolated = probe.with_upstream(1.0 * (np.arange(probe.upstream.size) == output))
    if np.count_nonzero(evidence.compute_gradient(isolated.upstream)) < 2:
        return False
    directions = [probe.direction * sample_signed_values(rng, evidence.x.shape) for _ in range(3)]
    return _has_constant_ratio(
        evidence, [isolated.with_direction(direction) for direction in directions]
    )


def _are_columns_scaled(evidence: Evidence) -> bool:
    """Return whether one element has the same analytic-to-numerical ratio for every upstream."""
    element, function = evidence.incorrect_elements[0], evidence.function
    if np.count_nonzero(evidence.compute_output_terms(element)) < 2:
        return False
    isolated = evidence.probe.restrict_to(element.flat_index)
    upstreams = [sample_signed_values(function.rng, function.output.shape) for _ in range(3)]
    return _has_constant_ratio(
        evidence, [isolated.with_upstream(upstream) for upstream in upstreams]
    )


def _has_constant_ratio(evidence: Evidence, probes: list[Probe]) -> bool:
    measurements = [probe.measure(evidence.step) for probe in probes]
    analytic, numerical = np.array([(m.analytic, m.numerical) for m in measurements]).T
    ratio = analytic @ numerical / (analytic @ analytic)
    residual = compute_norm(numerical - ratio * analytic)
    return abs(ratio - 1) > 0.01 and residual < 1e-3 * compute_norm(numerical)


def diagnose_missing_input(evidence: Evidence) -> Iterator[Diagnosis]:
    """Detect a gradient that is correct only if another input is all ones or all zeros."""
    function, probe = evidence.function, evidence.probe
    other_indices = [n for n in function.get_float_indices() if n != probe.input_index]
    nearest = sorted(other_indices, key=lambda n: abs(n - probe.input_index))[:8]
    for value, kind, advice in (
        (1, "chain factor", FACTOR_ADVICE),
        (0, "missing term", MISSING_TERM_ADVICE),
    ):
        for other_index in nearest:
            modified_function = function.with_inputs(
                {other_index: np.full_like(function.inputs[other_index], value)}
            )
            if evidence.is_correct(replace(probe, function=modified_function)):
                name = format_argument(function.names[other_index])
                yield kind, f"the gradient is correct only if {name} is all {value}s; {advice}"


def diagnose_missing_path(evidence: Evidence) -> Iterator[Diagnosis]:
    """Detect that one of the two paths in x + g(x) or x * g(x) is missing from the gradient."""
    function, x = evidence.function, evidence.x
    if function.output.size != x.size:
        return
    additive_path = evidence.probe.upstream.reshape(x.shape)
    multiplicative_path = additive_path * function.output.reshape(x.shape) / x
    for direct in additive_path, multiplicative_path:
        if evidence.matches_numerical(evidence.compute_gradient() + direct):
            yield (
                "overwritten",
                f"the input's direct path to the output is missing; {OVERWRITE_ADVICE}",
            )
    if evidence.matches_analytic(additive_path):
        yield ("chain factor", f"the upstream gradient is passed on unchanged; {FACTOR_ADVICE}")
    if evidence.matches_analytic(multiplicative_path):
        yield "overwritten", f"one term of the product rule is missing; {OVERWRITE_ADVICE}"
