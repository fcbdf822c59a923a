"""Tracing rules for reductions and scans along axes."""

import functools

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from ..index_maps import make_broadcast
from ..ops import Op
from .arithmetic import check_integer_range, trace_where
from .context import Value
from .tracer import Tracer


def _trace_reduction(
    op: Op, a: Value, axis: Value = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tracer:
    a = a if dtype is None else a.astype(dtype)
    reduced_axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    result_axes = tuple([i for i in range(a.ndim) if i not in reduced_axes])
    if a.size:
        operand = a.view.select_axes([*result_axes, *sorted(reduced_axes)])
        view = a.context.builder.add_reduction(op, len(result_axes), operand)
    else:
        view = a.context.builder.add_scalar(0, tuple([a.shape[i] for i in result_axes]))
    if keepdims:
        shape = tuple([1 if i in reduced_axes else size for i, size in enumerate(a.shape)])
        view = view.compose(make_broadcast(shape, result_axes))
    if op is Op.SUM and a.dtype.kind in "bi":
        return check_integer_range(
            a.wrap_result(view, a.dtype if dtype in (np.int32, np.int64) else int)
        )
    return a.wrap_result(view)


trace_sum = functools.partial(_trace_reduction, Op.SUM)
trace_max = functools.partial(_trace_reduction, Op.MAX)


def trace_min(a: Tracer, axis: Value = None, *, keepdims: bool = False) -> Tracer:
    minimum = -trace_max(-a.astype(a.context.dtype), axis, keepdims=keepdims)
    return a.wrap_result(minimum.view)


def trace_mean(
    a: Tracer, axis: Value = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tracer:
    total = trace_sum(a, axis, dtype, keepdims=keepdims)
    return total / (a.size // max(1, total.size))


def trace_var(a: Tracer, axis: Value = None, *, ddof: int = 0, keepdims: bool = False) -> Tracer:
    total = trace_sum((a - trace_mean(a, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    return total / (a.size // max(1, total.size) - ddof)


def trace_prod(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """Trace a pairwise tree reduction, which halves the number of factors in each round."""
    shape = np.empty(a.shape, bool).any(axis, keepdims=keepdims).shape
    a = _promote_to_accumulator(a)
    factors = a.flatten() if axis is None else np.moveaxis(a, axis, 0)
    while len(factors) > 1:
        half = len(factors) // 2
        factors = np.concatenate([factors[:half] * factors[half : 2 * half], factors[2 * half :]])
    return factors.reshape(shape) * 1


def trace_cumsum(a: Value, axis: int | None = None) -> Value:
    """Trace a Hillis-Steele scan, which adds the element at offset -1, then -2, -4 and so on."""
    a, axis = (a.flatten(), 0) if axis is None else (a, axis)
    sums, offset = np.moveaxis(_promote_to_accumulator(a), axis, 0), 1
    while offset < len(sums):
        sums = np.concatenate([sums[:offset], sums[offset:] + sums[:-offset]])
        offset *= 2
    return np.moveaxis(sums, 0, axis)


def _promote_to_accumulator(a: Tracer) -> Value:
    """Return a copy of `a`. Booleans and integers become int64, as in numpy's sums and products."""
    return a.wrap_view(a.view, a.dtype if a.dtype.kind == "f" else int)


def trace_argmax(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
    """Trace the lowest index of an element that is the maximum or is NaN."""
    if axis is None:
        return trace_argmax(a.flatten(), 0).reshape((1,) * a.ndim if keepdims else ())
    axis = normalize_axis_index(axis, a.ndim)
    indices = np.arange(a.shape[axis]).reshape(-1, *[1] * (a.ndim - axis - 1))
    is_maximum = (a == trace_max(a, axis, keepdims=True)) | (a != a)
    return trace_min(trace_where(is_maximum, indices, a.shape[axis]), axis, keepdims=keepdims)


def trace_norm(x: Tracer, ord: Value = None, axis: Value = None, keepdims: bool = False) -> Tracer:
    is_vector_norm = isinstance(axis, int) or x.ndim == 1
    if ord not in ((None, 1, 2) if is_vector_norm else (None, "fro")):
        x.context.reject(f"calls norm with ord={ord!r}, which the compiler does not support")
    x = x if x.dtype.kind == "f" else x.astype(float)
    total = trace_sum(abs(x) if ord == 1 else x * x, axis, keepdims=keepdims)
    return total if ord == 1 else total**0.5
