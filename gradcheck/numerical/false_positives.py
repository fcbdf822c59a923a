"""Step-independent residuals that are not bugs: backward-pass rounding and solver truncation."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...modules.state import Array
from .arrays import FLOAT64_EPS, compute_norm, compute_scales, sample_signed_values
from .function_under_test import FunctionUnderTest
from .locate import MeasuredElement
from .probe import Probe
from .step_sizes import MAX_CONCLUSIVE_ERROR, ProbeResult

FLOAT32_EPS = float(np.finfo(np.float32).eps)
MAX_SOLVER_ERROR = 3e-3  # a larger truncation error cannot be distinguished from a bug


def classify_false_positive(
    probe: Probe, result: ProbeResult, worst: MeasuredElement
) -> ProbeResult | None:
    """Return the result to record instead of a mismatch, or None if it may be a real bug."""
    agreement = ProbeResult("agrees", result.error, result.step)
    measurement = probe.measure(result.step)
    worst_contribution = worst.residual * abs(probe.direction.flat[worst.flat_index])
    max_error = max(result.error, 2 * measurement.normalise(worst_contribution))
    if max_error < 1e-6 and worst.error < 1e-3:
        return agreement  # the code may use a constant that was rounded to float32
    is_dominant = worst_contribution > abs(measurement.residual) / (10 * probe.direction.size)
    if is_dominant and (_is_cancellation_error(probe, worst) or _is_saturation_error(probe, worst)):
        return ProbeResult("flat") if result.error > MAX_CONCLUSIVE_ERROR else agreement
    if _is_staircase(probe, result):
        reason = (
            "the output is piecewise constant with small discontinuities, and the analytic "
            "gradient is zero"
        )
        return ProbeResult("unclear", result.error, reason=reason)

    output_norm = compute_norm(probe.upstream * probe.function.output)
    # The true gradient may be zero.
    is_only_drift = result.error > 0.03 and abs(measurement.residual) < 1e-6 * output_norm
    if not ((worst.error <= 0.03 or is_only_drift) and _is_solver_truncation(probe, result, worst)):
        return None
    if is_only_drift:
        return ProbeResult("flat")
    if result.error <= MAX_SOLVER_ERROR:
        return agreement
    reason = (
        f"the gradient has a relative error of {result.error:.1%}, and the output has small "
        "discontinuities, like that of an iterative solver that stops early; reduce the solver's "
        "tolerance for the check"
    )
    return ProbeResult("unclear", result.error, reason=reason)


def _is_cancellation_error(probe: Probe, worst: MeasuredElement) -> bool:
    """Return whether a tiny residual is the rounding error of terms that cancel.

    Such an error is not linear in the upstream gradient, so a small change in the upstream gradient
    changes it completely.
    """
    function, max_upstream = probe.function, np.abs(probe.upstream).max()
    if worst.residual > 1e-4 * max_upstream:
        return False
    is_negligible = worst.matches(0) and worst.residual < 1e5 * function.epsilon * max_upstream
    if is_negligible and find_noise_elements(function, probe.input_index).flat[worst.flat_index]:
        return True  # the cancellation precedes the multiplication by the upstream gradient
    factors = 1 + 1e-4 * np.arange(6)
    gradients = (
        function.compute_gradient(probe.input_index, k * probe.upstream, {}) for k in factors
    )
    values = [g.flat[worst.flat_index] / k for g, k in zip(gradients, factors, strict=True)]
    return bool(np.ptp(values) > worst.residual / 5)


def find_noise_elements(function: FunctionUnderTest, input_index: int) -> Array:
    """Return a mask of the analytic gradient elements that are only cancellation error.

    Unlike a small true derivative, such an element changes completely when the inputs change
    slightly.
    """
    rng, inputs = function.rng, function.inputs
    upstream = sample_signed_values(rng, function.output.shape)
    relative_step = max(1e-7, 30 * function.epsilon)
    minimum, maximum = np.inf, -np.inf
    for _ in range(5):
        factor = 1 + relative_step * rng.random()
        overrides = {
            n: inputs[n] * (1 - relative_step * rng.random(inputs[n].shape))
            for n in function.get_float_indices()
        }
        overrides = {n: np.asarray(x) for n, x in overrides.items()}
        analytic = function.compute_gradient(input_index, factor * upstream, overrides) / factor
        minimum, maximum = np.fmin(minimum, analytic), np.fmax(maximum, analytic)
    return np.asarray(maximum - minimum > 0.2 * np.maximum(np.abs(minimum), np.abs(maximum)))


def _is_saturation_error(probe: Probe, worst: MeasuredElement) -> bool:
    """Return whether the residual is rounding error, as in 1 - sigmoid(40) or 1 - cos(1e-9).

    Such a residual is below the resolution of numbers near 1, and vanishes at inputs where the
    derivative is larger.
    """
    length = abs(probe.direction.flat[worst.flat_index])
    max_upstream = np.abs(probe.upstream).max()

    def is_within_rounding(epsilon: float) -> bool:
        is_output_constant = (
            worst.numerical == 0 and worst.residual * length < 1000 * epsilon * max_upstream
        )
        return worst.residual <= 4 * epsilon * max_upstream or is_output_constant

    if not is_within_rounding(max(probe.function.epsilon, FLOAT32_EPS)):
        return False
    x, element_probe = probe.function.inputs[probe.input_index], probe.restrict_to(worst.flat_index)
    scaled_function = probe.function.with_inputs({probe.input_index: x / 10})
    candidates = [(replace(element_probe, function=scaled_function), 0.0)]
    for target in 0.5, -0.5:
        distance = (target - x.flat[worst.flat_index]) / probe.direction.flat[worst.flat_index]
        candidates.append((element_probe, distance))
    for line, distance in candidates:
        measurement = line.measure_segment(distance, distance + 1e-3 * (distance or 0.1))
        if (
            measurement.error < min(worst.error, 1) / 100
            and measurement.size > 100 * worst.residual * length
        ):
            # If only the backward pass uses float32, it has float32 precision at this point too.
            excess = measurement.normalise(abs(measurement.residual) - measurement.rounding_error)
            is_float32 = 1e-9 < excess < 10 * FLOAT32_EPS
            if is_float32 or is_within_rounding(probe.function.epsilon):
                return True
    return False


def _is_staircase(probe: Probe, result: ProbeResult) -> bool:
    """Return whether f quantises deliberately, like round(x, 3), with a true gradient of zero."""
    measurement = probe.measure(result.step)
    if measurement.analytic:
        return False
    if probe.function.epsilon != FLOAT64_EPS:  # integer outputs are detected as low precision
        return not (probe.function.output % 1).any() and probe.measure(1e-12).size == 0
    # `step` is 1e4 times the step at which the change in f equals the rounding error.
    step = 1e4 * measurement.rounding_error * measurement.step / abs(measurement.numerical)
    return step < 1e-9 and probe.measure(1e-9).size == 0


@dataclass(frozen=True)
class Jump:
    """A discontinuity between two close distances along a line."""

    start: float
    end: float
    height: float


def _is_solver_truncation(probe: Probe, result: ProbeResult, worst: MeasuredElement) -> bool:
    """Return whether the residual is the truncation error of an iterative solver.

    Such a solver returns the exact function plus a sawtooth: the error drifts smoothly, then jumps
    where the iteration count changes. The drift resembles a small bug, but a bug has no jumps.
    """
    x = probe.function.inputs[probe.input_index]
    residual = abs(probe.measure(result.step).residual)
    if not probe.direction.all():  # changing the iteration count may require all elements
        probe = probe.with_direction(
            sample_signed_values(probe.function.rng, x.shape) * compute_scales(x)
        )
    measurement = probe.measure(result.step)
    output_norm = compute_norm(probe.upstream * probe.function.output)
    residual = max(residual, abs(measurement.residual))

    def compute_integrated_residuals(line: Probe, edges: Array) -> Array:
        return np.array(
            [line.measure_segment(a, b).residual * (b - a) for a, b in itertools.pairwise(edges)]
        )

    def compute_residual_changes(line: Probe, edges: Array) -> Array:
        return np.diff([line.measure_segment(edge, edge + result.step).residual for edge in edges])

    min_height = max(residual / 1000, 100 * measurement.rounding_error * measurement.step)
    max_height = min(100 * residual, max(measurement.size / 100, 1e-6 * output_norm))
    # A random direction may preserve the iteration count; scaling the input down rarely does.
    shrinking = probe.with_direction(np.where(probe.direction, -x, 0))
    for line, end in (probe, 0.25), (probe, -0.25), (probe, 1), (probe, -1), (shrinking, 0.95):
        jump = _find_largest_jump(compute_integrated_residuals, line, end)
        if min_height < jump.height < max_height and _changes_residual(line, jump):
            return True
        if worst.error < 1e-4:  # the solver may be in the backward pass
            jump = _find_largest_jump(compute_residual_changes, line, end)
            if residual / 10 < jump.height < max_height:
                return True
    return False


def _changes_residual(line: Probe, jump: Jump) -> bool:
    """Return whether the residual changes across `jump`, which indicates solver truncation."""
    width = 20 * (jump.end - jump.start)
    earlier = line.measure_segment(jump.start - 2 * width, jump.start - width)
    before = line.measure_segment(jump.start - width, jump.start)
    after = line.measure_segment(jump.end, jump.end + width)
    trend = abs(before.residual - earlier.residual)
    return abs(after.residual - before.residual) > 5 * trend + before.rounding_error


def _find_largest_jump(
    compute_changes: Callable[[Probe, Array], Array], line: Probe, end: float
) -> Jump:
    """Repeatedly subdivide the cell that differs most from its neighbours, to isolate a jump."""
    jump = Jump(0.0, end, height=0.0)
    for cell_count in 24, 5, 5, 5, 5, 5:
        edges = np.linspace(jump.start, jump.end, cell_count + 1)
        values = compute_changes(line, edges)
        neighbours = np.lib.stride_tricks.sliding_window_view(np.pad(values, 2, "reflect"), 5)
        excess = np.nan_to_num(np.abs(values - np.median(neighbours, axis=1)))
        cell = int(excess.argmax())
        if excess[cell] <= jump.height / 3:
            return Jump(0.0, end, height=0.0)
        jump = Jump(edges[cell], edges[cell + 1], float(excess[cell]))
    return jump
