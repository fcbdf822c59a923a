"""Norms, scales and random samples of arrays."""

import math
from collections.abc import Sequence

import numpy as np

from ...modules.state import Array

FLOAT64_EPS = float(np.finfo(np.float64).eps)


def get_rounding_error(x: Array) -> float:
    """Return the machine epsilon of the dtype of `x`, but at least that of float64."""
    return max(FLOAT64_EPS, float(np.finfo(x.dtype).eps)) if x.dtype.kind == "f" else FLOAT64_EPS


def split_flat_array(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Split a vector into consecutive arrays of the given shapes."""
    arrays, start = [], 0
    for shape in shapes:
        end = start + math.prod(shape)
        arrays.append(flat[start:end].reshape(shape))
        start = end
    return arrays


def compute_mean_magnitude(x: Array) -> float:
    """Return the mean absolute value of the finite elements, or 1 if the mean is zero."""
    finite = np.isfinite(x)
    if not finite.any():
        return 1.0
    return float(np.mean(np.abs(x), where=finite)) or 1.0


def compute_scales(x: Array) -> Array:
    """Return |x|, with the mean magnitude for zeros and 0 for non-finite elements."""
    sizes = np.array(np.abs(x), order="C")
    sizes[x == 0] = compute_mean_magnitude(x)
    sizes[~np.isfinite(x)] = 0
    return sizes


def sample_signed_values(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Sample values of random sign and magnitude in [½, 1], so that none is negligible."""
    samples = np.asarray(rng.uniform(-0.5, 0.5, shape))
    samples += np.copysign(0.5, samples)
    return samples


def compute_norm(x: Array) -> float:
    """Return the Euclidean norm, rescaling if the squares would overflow or underflow."""
    norm = float(np.linalg.norm(x))
    if 1e-140 < norm < 1e140:
        return norm
    largest = float(np.abs(x).max(initial=0))
    if 0 < largest < np.inf:
        return largest * float(np.linalg.norm(x / largest))
    return norm


def perturb_array(x: Array, rng: np.random.Generator, positive: bool = False) -> Array:
    """Return random values with the signs and magnitudes of `x`.

    Zeros can mask a bug, so they are replaced by non-zero values, which are positive if `positive`.
    """
    values = np.asarray(x * rng.uniform(0.5, 1.5, x.shape))
    fill = 0.5 * compute_mean_magnitude(x) * sample_signed_values(rng, values[x == 0].shape)
    values[x == 0] = np.abs(fill) if positive else fill
    return values
