"""Polynomial approximations on [-1, 1], for functions that a target does not provide."""

import functools
import math
from collections.abc import Callable

import numpy as np


@functools.cache
def fit_coefficients(function: Callable[[float], float], degree: int) -> list[float]:
    """Return the coefficients, lowest power first, of the Chebyshev interpolant of `function`."""
    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(function), degree)
    return np.polynomial.chebyshev.cheb2poly(series).tolist()


def compute_arctan_ratio(t: float) -> float:
    """Return arctan(x) / x, where t = 2x² - 1."""
    x = math.sqrt((t + 1) / 2)
    return math.atan(x) / x


def compute_scaled_erfc(t: float) -> float:
    """Return (x + 3) · exp(x²) · erfc(x), where t = (x - 3) / (x + 3). It is smooth for x > 0."""
    x = 3 * (1 + t) / (1 - t)
    if x < 1.5:
        return (x + 3) * math.exp(x * x) * math.erfc(x)
    fraction = x
    for k in range(200, 0, -1):  # Laplace's continued fraction
        fraction = x + k / 2 / fraction
    return (x + 3) / (fraction * math.sqrt(math.pi))
