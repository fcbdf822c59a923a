"""Constrained inputs, such as a symmetric matrix.

A backward pass may be valid only for inputs that satisfy a constraint. Before such a gradient is
reported as incorrect, it is checked along the perturbations that preserve the constraint.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...modules.state import Array
from .arrays import compute_norm, compute_scales, sample_signed_values
from .function_under_test import FunctionUnderTest


@dataclass(frozen=True)
class Constraint:
    """A reparameterised function whose perturbations preserve a constraint on one input."""

    function: FunctionUnderTest
    description: str  # an adjective or noun phrase for messages, such as "symmetric"
    is_enforced: bool  # whether the behaviour of f shows that it assumes the constraint


def detect_constraints(function: FunctionUnderTest, input_index: int) -> Iterator[Constraint]:
    """Yield the constraints that an input appears to satisfy."""
    yield from _detect_matrix_constraints(function, input_index)
    yield from _detect_log_probabilities(function, input_index)


def _detect_matrix_constraints(
    function: FunctionUnderTest, input_index: int
) -> Iterator[Constraint]:
    """Detect that f reads one triangle of a square matrix, or rejects an asymmetric change."""
    x = function.inputs[input_index]
    is_complex = input_index in function.complex_inputs
    row_axis, column_axis = (-3, -2) if is_complex else (-2, -1)
    if x.ndim < -row_axis or not x.shape[row_axis] == x.shape[column_axis] > 1:
        return
    lower_mask = np.tri(x.shape[row_axis], k=-1, dtype=bool)
    lower_mask = lower_mask[..., None] if is_complex else lower_mask

    def transpose(matrix: Array) -> Array:
        """Return the transpose, or the conjugate transpose of a complex matrix."""
        return matrix.swapaxes(row_axis, column_axis) * ([1, -1] if is_complex else 1)

    def restrict_function(
        dependent_mask: Array, symmetric: bool, x: Array = x
    ) -> FunctionUnderTest:
        free_mask = dependent_mask.swapaxes(row_axis, column_axis)

        def to_inputs(z: Array) -> list[Array]:
            dependent_values = x + transpose(z - x) if symmetric else x
            return [np.where(dependent_mask, dependent_values, z)]

        def to_gradient(z: Array, gradients: Sequence[Array]) -> Array:
            mirrored_gradient = free_mask * transpose(gradients[0]) if symmetric else 0
            return ~dependent_mask * gradients[0] + mirrored_gradient

        return function.reparameterise(x, [input_index], to_inputs, to_gradient)

    upstream = sample_signed_values(function.rng, function.output.shape)
    gradient = function.compute_gradient(input_index, upstream, {})
    asymmetry = compute_norm(gradient - transpose(gradient))
    is_gradient_symmetric = asymmetry <= 1e-4 * compute_norm(gradient)
    is_input_symmetric = compute_norm(x - transpose(x)) <= 1e-6 * compute_norm(x)
    for dependent_mask in lower_mask.swapaxes(row_axis, column_axis), lower_mask:
        perturbed_x = x + 1e-3 * dependent_mask * compute_scales(x)
        perturbed_output = function.evaluate({input_index: perturbed_x})
        is_ignored = np.array_equal(perturbed_output, function.output)
        is_rejected = is_input_symmetric and np.isnan(perturbed_output).all()
        if (is_ignored and (is_gradient_symmetric or is_input_symmetric)) or is_rejected:
            restricted = restrict_function(dependent_mask, symmetric=True)
            yield Constraint(restricted, "symmetric", is_enforced=True)
            return
        free_mask = dependent_mask.swapaxes(row_axis, column_axis)
        if not (dependent_mask * x).any() and (free_mask * x).any():
            restricted = restrict_function(dependent_mask, symmetric=False)
            yield Constraint(restricted, "triangular", is_enforced=False)
            return
        if is_ignored:  # x may be in the domain of f but not in that of the backward pass
            symmetric_x = np.where(dependent_mask, transpose(x), x)
            restricted = restrict_function(dependent_mask, symmetric=True, x=symmetric_x)
            yield Constraint(restricted, "symmetric", is_enforced=False)


def _detect_log_probabilities(
    function: FunctionUnderTest, input_index: int
) -> Iterator[Constraint]:
    """Detect that exp(x) sums to 1 along the last axis, as in the input of a CTC loss."""
    x = function.inputs[input_index]

    def normalise(z: Array) -> Array:
        return z - np.logaddexp.reduce(z, axis=-1, keepdims=True)

    def to_gradient(z: Array, gradients: Sequence[Array]) -> Array:
        return gradients[0] - np.exp(normalise(z)) * gradients[0].sum(axis=-1, keepdims=True)

    if x.ndim and x.shape[-1] > 1 and np.allclose(normalise(x), x, rtol=0, atol=1e-6):
        restricted = function.reparameterise(
            x, [input_index], lambda z: [normalise(z)], to_gradient
        )
        yield Constraint(restricted, "a set of log-probabilities", is_enforced=False)
