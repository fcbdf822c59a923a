"""Errors in the values of a gradient: zeros, signs, constant factors and small deviations."""

from collections.abc import Iterator

import numpy as np

from ..arrays import compute_norm
from .evidence import Diagnosis, Evidence

MAX_SMALL_ERROR = 0.02  # a smaller relative error suggests a mismatched epsilon
EPSILON_ADVICE = "is there an epsilon or a rounded constant in one pass that the other lacks?"


def diagnose_zero_gradient(evidence: Evidence) -> Iterator[Diagnosis]:
    if not evidence.analytic.any() and not evidence.compute_gradient().any():
        hint = (
            "the gradient is all zero, but the output depends on this argument; is the gradient "
            "never written?"
        )
        yield "zero", hint


def diagnose_upstream_use(evidence: Evidence) -> Iterator[Diagnosis]:
    unscaled = evidence.compute_gradient()
    scaled = evidence.compute_gradient(-evidence.probe.upstream / 128)
    if np.array_equal(unscaled, scaled):
        hint = "the gradient ignores the upstream gradient; is the multiplication by it missing?"
        yield "upstream ignored", hint
    if compute_norm(unscaled + 128 * scaled) > 1e-2 * compute_norm(unscaled):
        yield (
            "upstream not linear",
            "the gradient is not linear in the upstream gradient; is the upstream gradient "
            "clipped, squared, or omitted from one term?",
        )


def diagnose_conjugate(evidence: Evidence) -> Iterator[Diagnosis]:
    """Detect a complex gradient that is correct if conjugated, alone or with its upstream."""
    function, upstream = evidence.function, evidence.probe.upstream
    if evidence.probe.input_index not in function.complex_inputs:
        return
    parts = [
        u * [1, -1] if u.shape[-1:] == (2,) else u for u in function.unflatten_upstream(upstream)
    ]
    for candidate in upstream, np.concatenate(parts, axis=None):
        if evidence.matches_numerical(evidence.compute_gradient(candidate) * [1, -1]):
            yield "conjugate", "the gradient has a missing or an extra complex conjugate"


def diagnose_sparsity(evidence: Evidence) -> Iterator[Diagnosis]:
    if not any(element.analytic for element in evidence.incorrect_elements):
        yield (
            "missing",
            "some gradient elements are zero but should not be; are they skipped or masked out?",
        )
    if all(element.matches(0) for element in evidence.incorrect_elements):
        yield (
            "spurious",
            "the output does not depend on some elements that have a non-zero gradient",
        )


def diagnose_constant_factor(evidence: Evidence) -> Iterator[Diagnosis]:
    incorrect = evidence.incorrect_elements
    best = max(
        incorrect, key=lambda element: abs(element.numerical) / (element.uncertainty or 1e-300)
    )
    if best.matches(0) or not best.analytic:
        return
    factor = best.analytic / best.numerical
    relative_uncertainty = 3 * best.uncertainty / abs(best.numerical) + 1e-9
    for element in incorrect:
        tolerance = 3 * element.uncertainty + relative_uncertainty * abs(element.numerical)
        if abs(element.analytic / factor - element.numerical) > tolerance:
            return
    if relative_uncertainty > min(abs(factor - 1) / 4, 0.05):
        return
    if abs(factor + 1) <= relative_uncertainty:
        yield "sign", "the gradient has the correct magnitude but the wrong sign"
    digit_count = int(np.clip(-np.log10(relative_uncertainty), 2, 7))
    # Print enough digits to distinguish the factor from 1.
    digit_count = max(digit_count, 2 - int(np.log10(abs(factor - 1))))
    prefix = f"the analytic gradient is {factor:.{digit_count}g} times the numerical gradient"
    for value, advice in _generate_common_factors(evidence):
        if abs(factor / value - 1) <= relative_uncertainty:
            yield "factor", f"{prefix}; {advice}"
    if len(incorrect) > 2 and abs(factor - 1) < MAX_SMALL_ERROR:
        yield "factor", f"{prefix}; {EPSILON_ADVICE}"
    if len(incorrect) > 2:
        yield "factor", f"{prefix}; is a constant factor of the chain rule missing or mistyped?"


def _generate_common_factors(evidence: Evidence) -> Iterator[tuple[float, str]]:
    yield 2, "is there an extra factor of 2, or a term counted twice?"
    yield 1 / 2, "is a factor of 2 missing, or one of two equal terms?"
    first_input = evidence.function.inputs[0]
    sizes = {len(first_input): "the batch size"} if first_input.ndim > 1 else {}
    for size in (*evidence.x.shape, evidence.x.size, *first_input.shape):
        sizes.setdefault(size, "a dimension of the input")
    for n, name in sizes.items():
        if n > 1:
            yield n, f"{n} is {name}: a sum where the forward pass takes a mean?"
            yield 1 / n, f"{n} is {name}: a mean where the forward pass takes a sum?"
            yield (n - 1) / n, f"that is {n - 1}/{n}: is n used instead of n - 1?"
            yield n / (n - 1), f"that is {n}/{n - 1}: is n - 1 used instead of n?"


def diagnose_small_error(evidence: Evidence) -> Iterator[Diagnosis]:
    residual = compute_norm(evidence.analytic - evidence.numerical)
    relative_error = residual / (compute_norm(evidence.numerical) or 1e-300)
    median_error = np.median([element.error for element in evidence.incorrect_elements])
    if relative_error < MAX_SMALL_ERROR and median_error < MAX_SMALL_ERROR:
        yield (
            "tiny gap",
            f"the gradient has a relative error of only {relative_error:.1g}; {EPSILON_ADVICE}",
        )
