"""Traced random sampling. The compiled step receives the same samples that numpy would generate."""

import math

import numpy as np
from numpy.typing import DTypeLike

from ..graph import RandomCall
from ..ops import Op
from .context import TraceContext, Value
from .tracer import Tracer


class TracedGenerator:
    """A substitute for `numpy.random.Generator` that logs its `calls` and returns tracers."""

    def __init__(self, context: TraceContext) -> None:
        self._context = context
        self.calls: list[RandomCall] = []
        self._sample_count = 0

    def random(self, size: Value = None, dtype: DTypeLike = np.float64) -> Tracer:
        return self._add_samples("random", size, dtype)

    def standard_normal(self, size: Value = None, dtype: DTypeLike = np.float64) -> Tracer:
        return self._add_samples("standard_normal", size, dtype)

    def uniform(self, low: Value = 0.0, high: Value = 1.0, size: Value = None) -> Tracer:
        return low + (high - low) * self.random(_resolve_size(size, low, high))

    def normal(self, loc: Value = 0.0, scale: Value = 1.0, size: Value = None) -> Tracer:
        return loc + scale * self.standard_normal(_resolve_size(size, loc, scale))

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_"):
            raise AttributeError(name)
        self._context.reject(f"uses rng.{name}, which the compiler does not support")

    def _add_samples(self, method: str, size: Value, dtype: DTypeLike) -> Tracer:
        shape = () if size is None else np.broadcast_shapes(size)
        view = self._context.builder.add_source(Op.RANDOM, shape, self._sample_count)
        self._sample_count += math.prod(shape)
        self.calls.append(RandomCall(method, math.prod(shape), np.dtype(dtype)))
        return Tracer(self._context, view, np.dtype(dtype))


def _resolve_size(size: Value, *parameters: Value) -> Value:
    return np.broadcast_shapes(*map(np.shape, parameters)) if size is None else size
