"""Encoders that are based on each column's quantiles, and so are robust to outliers."""

import itertools

import numpy as np

from ...modules.module import validate_count
from ...modules.state import Array
from ..rows import as_floats
from .basic import Encoder


class RobustScale(Encoder, stateless=True):
    """z / √(1 + (z / limit)²), where z = (x - median) / spread

    The spread is the interquartile range, or half the full range if the quartiles coincide. The
    result is about z for small z, and is bounded by ±`limit`. The input and the output have shape
    (n, columns).
    """

    takes_numbers = True
    median: Array
    spread: Array
    _saved_fields = ("limit", "median", "spread")

    def __init__(self, limit: float = 3.0) -> None:
        if not 0 < limit < np.inf:
            raise ValueError(f"RobustScale's limit must be a number above 0, not {limit}")
        self.limit = limit

    def learn(self, rows: Array) -> None:
        quantiles = np.quantile(as_floats(rows, float), [0, 0.25, 0.5, 0.75, 1], axis=0)
        minimum, lower, self.median, upper, maximum = quantiles
        spread = np.where(upper > lower, upper - lower, maximum / 2 - minimum / 2)
        self.spread = np.where(spread > 0, spread, 1.0)

    def encode(self, rows: Array) -> Array:
        offsets = rows.astype(float, copy=False) - self.median
        return offsets / np.hypot(self.spread, offsets / self.limit)  # hypot cannot overflow

    def __repr__(self) -> str:
        return f"RobustScale({self.limit})"


class PiecewiseLinear(Encoder, stateless=True):
    """The input columns, followed by up to `bins` piecewise-linear features for each.

    A feature increases linearly by 1 between two consecutive quantiles of its column, is constant
    outside them, and has mean 0 on the training rows. A weighted sum of these features is a
    piecewise-linear function, so one linear layer can represent a threshold. A column with at most
    two distinct values gets no features.

    An input of shape (n, columns) gives an output of shape (n, columns + features).
    """

    takes_numbers = True
    sources: Array  # each feature's input column index
    starts: Array
    lengths: Array
    means: Array
    _saved_fields = ("bins", "sources", "starts", "lengths", "means")

    def __init__(self, bins: int = 16) -> None:
        self.bins = validate_count("bins", bins)

    def learn(self, rows: Array) -> None:
        if rows.ndim != 2:
            raise ValueError(f"{self} takes rows of shape (n, columns), not {rows.shape}")
        levels = np.linspace(0, 1, self.bins + 1)
        sources, starts, ends, means = [], [], [], []
        for column_index, column in enumerate(as_floats(rows, float).T):
            column = np.sort(column)
            edges = np.unique(np.quantile(column, levels, method="nearest"))
            if len(edges) < 3:
                continue
            for start, end in itertools.pairwise(edges):
                first, last = np.searchsorted(column, [start, end])
                interior_sum = (column[first:last] - start).sum() / (end - start)
                means.append((interior_sum + len(column) - last) / len(column))
                sources.append(column_index)
                starts.append(start)
                ends.append(end)
        self.sources = np.array(sources, int)
        self.starts = np.array(starts)
        self.lengths = np.array(ends) - self.starts
        self.means = np.array(means)

    def encode(self, rows: Array) -> Array:
        rows = rows.astype(float, copy=False)
        features = rows.take(self.sources, axis=1)
        features -= self.starts
        np.maximum(features, 0, out=features)
        np.minimum(features, self.lengths, out=features)
        features /= self.lengths
        features -= self.means
        return np.concatenate([rows, features], axis=1)

    def __repr__(self) -> str:
        return f"PiecewiseLinear({self.bins})"
