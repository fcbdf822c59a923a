"""Classify a probe from measurements at several step sizes.

As the step decreases, quadrature error decreases and rounding error increases. Only a bug produces
a residual that is independent of the step.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from .arrays import FLOAT64_EPS, compute_norm
from .probe import Measurement, Probe

EXACT_TOLERANCE = 4e-9  # a relative error this small is conclusive after one measurement
MAX_CONCLUSIVE_ERROR = 1e-2  # a probe with a larger relative error bound is inconclusive
MAX_FLAT_DERIVATIVE = 1e-4  # a derivative below this limit and the rounding error counts as zero
FIRST_STEP = 4.0**-8
LAST_STEP = 4.0**-25  # this step is close to the resolution of float64


@dataclass(frozen=True)
class ProbeResult:
    """The classification of a probe. "flat" means that both derivatives are negligible."""

    kind: Literal["agrees", "flat", "differs", "unclear"]
    # The error relative to the derivative; if flat, the derivative's bound relative to f.
    error: float = 0.0
    step: float = FIRST_STEP  # the step with the most precise measurement
    reason: str = ""  # the cause of an unclear result, if known


def classify_probe(probe: Probe) -> ProbeResult:
    """Decide whether the analytic and numerical derivatives agree along a probe."""
    if _is_constant(probe):
        return ProbeResult("flat")
    first = probe.measure(FIRST_STEP)
    if first.error > EXACT_TOLERANCE and abs(first.residual) < 10 * first.rounding_error:
        first = probe.measure(64 * FIRST_STEP)
    if first.error <= EXACT_TOLERANCE:
        return ProbeResult("agrees", first.error, first.step)

    measurements = sweep_steps(probe)
    min_bug_error = math.sqrt(probe.function.epsilon) / 4
    # Among runs of three steps with little rounding error, try the smallest steps first.
    starts = range(len(measurements) - 2)
    for start in sorted(starts, key=lambda n: _get_rounding_fraction(measurements[n + 1])):
        if _indicates_bug(probe, measurements, start, min_bug_error):
            best = min(measurements[start : start + 3], key=_get_rounding_fraction)
            return ProbeResult("differs", best.error, best.step)
    error = _find_min_confirmed_error(measurements)
    if error <= max(MAX_CONCLUSIVE_ERROR, 8 * min_bug_error):
        return ProbeResult("agrees", error, min(measurements, key=lambda m: m.error).step)
    bound = _bound_undetected_derivative(probe, measurements)
    if bound < MAX_FLAT_DERIVATIVE:
        return ProbeResult("flat", bound)
    return ProbeResult("unclear", error)


def _is_constant(probe: Probe) -> bool:
    """Return whether the analytic gradient is zero and f is constant, as for an inactive ReLU."""
    if probe.measure(FIRST_STEP).size != 0:
        return False
    # At low precision, a small derivative is measurable only with a large step.
    for step in (1 / 16,) if probe.function.epsilon == FLOAT64_EPS else (1 / 16, 1, 16):
        large_step = probe.measure(step)
        # A change in f is acceptable if the step crossed a kink and the gradient matches it.
        if large_step.size != 0:
            is_finite = math.isfinite(large_step.residual)
            return is_finite and bool(
                large_step.analytic or probe.compute_contributions(step).any()
            )
    return True


def sweep_steps(probe: Probe) -> list[Measurement]:
    """Measure at decreasing steps from the scale of x, until smaller steps add no information."""
    # Low precision leaves a narrow range of usable steps, so space them more closely.
    ratio = 4 if probe.function.epsilon < 1e-5 else 2
    unit_step = probe.measure(1)
    step = 16.0 if unit_step.normalise(unit_step.rounding_error) > 1e-5 else 1.0
    measurements = []
    while step >= LAST_STEP:
        measurements.append(probe.measure(step))
        if step <= FIRST_STEP and _is_sweep_complete(measurements):
            break
        step /= ratio
    return measurements


def _is_sweep_complete(measurements: list[Measurement]) -> bool:
    """Return whether a step smaller than the last measured step would add no information."""
    last = measurements[-1]
    if (
        last.size <= last.rounding_error
        or last.error <= EXACT_TOLERANCE
        or _is_step_independent(measurements[-4:])
    ):
        return True
    min_error = _find_min_confirmed_error(measurements)
    # Noise gives the same integrated residual at every step; a bug confined near x does not.
    noise_levels = [m.integrated_residual for m in measurements if m.error <= 16 * min_error]
    max_noise = max([*noise_levels, last.rounding_error * last.step])
    is_noise = last.integrated_residual <= 100 * max_noise
    return is_noise and last.error > 16 * min_error and min_error < 1e-3


def _get_rounding_fraction(measurement: Measurement) -> tuple[float, float]:
    """Return a sort key: the fraction of the residual that may be rounding, then the step."""
    residual = abs(measurement.residual)
    fraction = measurement.rounding_error / residual if residual > 0 else math.inf
    return max(fraction, 1e-3), measurement.step


def _indicates_bug(
    probe: Probe, measurements: list[Measurement], start: int, min_bug_error: float
) -> bool:
    """Return whether three steps from `start` have an unexplained, step-independent residual."""
    coarser = measurements[:start]
    run = measurements[start : start + 3]
    finer = measurements[start + 3 :]
    error = min(measurement.error for measurement in run)
    # If the gradient agrees at smaller steps, these steps left the region in which it is valid.
    if (
        error < min_bug_error
        or not _is_step_independent(run)
        or _find_min_confirmed_error(finer) < error / 8
    ):
        return False
    # Noise can appear step-independent by chance, but rarely at the intermediate steps too.
    intermediate = [probe.measure(1.07 * math.sqrt(a.step * b.step)) for a, b in pairwise(run)]
    is_confirmed = _is_step_independent([run[0], *intermediate, run[-1]])
    return is_confirmed and not _is_staircase(probe, run, coarser)


def _is_step_independent(run: list[Measurement]) -> bool:
    """Return whether the absolute or the relative residual is constant and significant."""
    if not all(abs(measurement.residual) > 2 * measurement.uncertainty for measurement in run):
        return False
    residuals, sizes = np.array([(measurement.residual, measurement.size) for measurement in run]).T
    # Pure noise also has a constant relative residual, because the residual equals the numerical
    # derivative. Unlike a real derivative, however, noise grows as the step decreases.
    is_smooth = sizes[0] / 1000 < sizes.min() and sizes.max() < 1.5 * sizes[0]
    return _are_nearly_equal(residuals) or (is_smooth and _are_nearly_equal(residuals / sizes))


def _are_nearly_equal(values: np.ndarray) -> bool:
    return bool(np.ptp(values) < 0.25 * np.abs(values).max())


def _is_staircase(probe: Probe, run: list[Measurement], coarser: list[Measurement]) -> bool:
    """Return whether the steps of `run` are too small to change a quantised output.

    In that case the `coarser` steps agree much better, with enough noise to explain the residual.
    """
    is_output_constant = not any(m.numerical for m in run)
    integrated_residual = run[0].integrated_residual
    # A large step can also activate a ReLU, so it counts only if the analytic gradient is tiny.
    max_step = 1 if integrated_residual < 1e-5 * compute_norm(probe.upstream) else 1 / 16
    if is_output_constant and any(m.numerical for m in coarser if m.step <= max_step):
        return True
    error = 2.0 if is_output_constant else min(m.error for m in run)
    better = [m for m in coarser if m.normalise(abs(m.residual) + m.quadrature_error) < error / 4]
    if len(better) < 2:
        return False
    low_noise = sorted(better, key=lambda m: m.integrated_residual)[:3]
    threshold = integrated_residual / 50
    return any(probe.estimate_noise(m.step, 0.04) * m.step > threshold for m in low_noise)


def _find_min_confirmed_error(measurements: list[Measurement]) -> float:
    """Return the smallest error that is exact, or that an adjacent step size confirms."""
    exact = [m.error for m in measurements if m.error <= EXACT_TOLERANCE]
    errors = [max(m.error, m.normalise(m.quadrature_error) / 10) for m in measurements]
    confirmed = [max(min(pair), max(pair) / 4) for pair in pairwise(errors)]
    return min(exact + confirmed, default=math.inf)


def _bound_undetected_derivative(probe: Probe, measurements: list[Measurement]) -> float:
    """Bound the derivative that noise may conceal, as in a saturated tanh, relative to f."""
    upstream_norm = compute_norm(probe.upstream)
    # A zero output may result from cancellation of large terms.
    max_perturbation = max(np.abs(probe.direction).max(), 1)
    output_norm = max(
        compute_norm(probe.upstream * probe.function.output),
        1e-6 * upstream_norm * max_perturbation,
    )
    bounds = [
        max(abs(m.residual), m.rounding_error) / output_norm
        if abs(m.analytic) < MAX_FLAT_DERIVATIVE * upstream_norm
        else math.inf
        for m in measurements
        if m.step <= 1 and math.isfinite(m.residual)
    ]
    return min(map(max, pairwise(bounds)), default=math.inf)
