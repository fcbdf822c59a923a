"""Errors in the layout of a gradient: permuted elements, or sums over the wrong axes."""

from collections.abc import Iterator

import numpy as np

from ...report import format_argument
from ..arrays import compute_norm
from .evidence import Diagnosis, Evidence


def diagnose_permuted_elements(evidence: Evidence) -> Iterator[Diagnosis]:
    function, analytic = evidence.function, evidence.compute_gradient()
    if analytic.ndim > 1 and evidence.matches_numerical(analytic.swapaxes(-1, -2)):
        yield "transposed", "the gradient is transposed"
    if analytic.ndim == 2 and evidence.matches_numerical(analytic.reshape(analytic.shape[::-1]).T):
        yield "transposed", "the gradient is transposed, and reshaped to the shape of the input"
    same_shape_indices = [
        n for n in function.get_float_indices() if function.inputs[n].shape == analytic.shape
    ]
    same_shape_indices.remove(evidence.probe.input_index)
    same_shape_indices.sort(key=lambda n: abs(n - evidence.probe.input_index))
    for other_index in same_shape_indices[:8]:
        if evidence.matches_numerical(evidence.compute_gradient(input_index=other_index)):
            other_name = format_argument(function.names[other_index])
            yield "swapped", f"the gradient is swapped with that of {other_name}"


def diagnose_missing_batch_sum(evidence: Evidence) -> Iterator[Diagnosis]:
    """Detect an input that is broadcast over the batch, whose gradient uses only one row."""
    shape, *other_shapes = evidence.function.shapes
    if other_shapes or len(shape) < 2 or shape[0] < 2 or not evidence.elements[0].analytic:
        return
    for row in 0, -1:
        isolated = np.zeros(shape)
        isolated[row] = evidence.probe.upstream.reshape(shape)[row]
        isolated = isolated.ravel()
        is_entire_gradient = np.array_equal(
            evidence.compute_gradient(isolated), evidence.compute_gradient()
        )
        if is_entire_gradient and not evidence.is_incorrect(evidence.probe.with_upstream(isolated)):
            yield "broadcast", "the gradient comes from one sample; is it summed over the batch?"


def diagnose_sum_over_all_axes(evidence: Evidence) -> Iterator[Diagnosis]:
    """Detect that every element contains the total, as after sum() without an axis."""
    probe, analytic = evidence.probe, evidence.compute_gradient()
    if analytic.size > 1 and np.ptp(analytic) == 0:
        scale = np.abs(probe.direction).mean()
        total = probe.with_direction(np.full(analytic.shape, scale)).measure(evidence.step)
        if abs(total.numerical * analytic.size - total.analytic) < 1e-3 * abs(total.analytic):
            yield (
                "broadcast",
                "every element contains the sum of all elements; is axis= missing from a sum?",
            )


def diagnose_jacobian_structure(evidence: Evidence) -> Iterator[Diagnosis]:
    """For a square Jacobian J, detect a gradient of diag(J) u or J u instead of Jᵀu."""
    probe, step = evidence.probe, evidence.step
    incorrect = evidence.incorrect_elements[:6]
    if probe.upstream.size != probe.direction.size or len(incorrect) < 2:
        return
    terms = [evidence.compute_output_terms(element) for element in incorrect]
    if all(np.count_nonzero(column) < 2 for column in terms):
        return  # J has at most one non-zero per column, so no off-diagonal term can be missing
    analytic = np.array([element.analytic for element in incorrect])
    residuals = np.array([element.residual for element in incorrect])
    tolerance = evidence.tolerance * compute_norm(residuals)

    diagonal = [
        column[element.flat_index] for column, element in zip(terms, incorrect, strict=True)
    ]
    if compute_norm(analytic - diagonal) < tolerance:
        hint = (
            "only the diagonal of the Jacobian is used; each input element also affects other "
            "outputs"
        )
        yield "diagonal", hint

    scale = np.abs(probe.direction).mean() / np.abs(probe.upstream).max()
    upstream_probe = probe.with_direction(scale * probe.upstream.reshape(probe.direction.shape))
    product = (upstream_probe.evaluate(step) - upstream_probe.evaluate(-step)) / (2 * step * scale)
    if compute_norm(analytic - product[[element.flat_index for element in incorrect]]) < tolerance:
        yield (
            "transposed",
            "the Jacobian is applied transposed; is a matrix transpose missing or extra?",
        )
