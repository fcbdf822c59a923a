"""Tracing rules that rearrange elements. Most return views; the others write to a new array."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from .. import index_maps
from ..index_maps import Shape
from ..ops import Op
from .context import Rule, Value
from .tracer import Tracer, as_tracer, as_tracers

_ZERO_SIZE_DTYPE = np.dtype([])  # lets numpy validate and infer shapes without allocating memory


def make_view_rule(function: Callable[..., Value], returns_list: bool = False) -> Rule:
    """Return the rule for a numpy function that returns one view, or a list of views."""

    def trace_views(a: Tracer, *args: Value, **kwargs: Value) -> Value:
        maps = index_maps.infer_from_numpy(lambda array: function(array, *args, **kwargs), a.shape)
        views = [a.make_view(index_map) for index_map in maps]
        return views if returns_list else views[0]

    return trace_views


def make_triangle_rule(function: Callable[..., np.ndarray]) -> Rule:
    """Return the rule for `np.tril` or `np.triu`."""

    def trace_triangle(a: Value, k: int = 0) -> Value:
        return np.where(function(np.ones(a.shape[-2:], bool), k), a, np.zeros((), a.dtype))

    return trace_triangle


def trace_transpose(a: Tracer, axes: Sequence[int] | None = None) -> Tracer:
    axes = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return a.make_view(index_maps.make_identity(a.shape).select_axes(axes))


def trace_reshape(a: Tracer, shape: Value, order: str = "C") -> Tracer:
    if order != "C":
        a.context.reject(f"calls reshape with order={order!r}; only order='C' is supported")
    shape = np.empty(a.shape, _ZERO_SIZE_DTYPE).reshape(shape).shape
    if not a.size:
        return trace_full_like(a, 0, shape=shape)
    if index_map := index_maps.reshape(index_maps.make_identity(a.shape), shape):
        return a.make_view(index_map)
    result = a.wrap_view(a.context.builder.reshape(a.view, shape))
    result.storage.aliases = (a.storage, *a.storage.aliases)
    for alias in result.storage.aliases:
        alias.aliases += (result.storage,)
    return result


def _reshape_copy(a: Value, shape: Shape) -> Tracer:
    return trace_reshape(a.wrap_view(a.view), shape)


def trace_full_like(
    a: Tracer,
    fill_value: Value,
    dtype: DTypeLike | None = None,
    order: str = "K",
    *,
    shape: Value = None,
) -> Tracer:
    dtype = a.dtype if dtype is None else dtype
    shape = a.shape if shape is None else np.broadcast_shapes(shape)
    value = fill_value if isinstance(fill_value, Tracer) else np.asarray(fill_value, dtype)
    return a.wrap_view(as_tracer(a.context, value).astype(dtype).view.broadcast(shape), dtype)


def trace_concatenate(arrays: Sequence[Value], axis: int | None = 0) -> Tracer:
    parts = as_tracers(list(arrays))
    if axis is None:
        parts, axis = [part.flatten() for part in parts], 0
    first, axis = parts[0], normalize_axis_index(axis, parts[0].ndim)
    shape = np.concatenate([np.empty(part.shape, _ZERO_SIZE_DTYPE) for part in parts], axis).shape
    dtype = np.result_type(*{part.dtype for part in parts})
    result = first.wrap_view(first.context.builder.add_source(Op.EMPTY, shape), dtype)
    ends = itertools.accumulate(part.shape[axis] for part in parts)
    for part, end in zip(parts, ends, strict=True):
        index = (slice(None),) * axis + (slice(end - part.shape[axis], end),)
        result[index] = part.wrap_view(part.view, dtype)
    return result


def trace_stack(arrays: Sequence[Value], axis: int = 0) -> Tracer:
    parts = as_tracers(list(arrays))
    axis = normalize_axis_index(axis, parts[0].ndim + 1)
    return trace_concatenate([part[(slice(None),) * axis + (None,)] for part in parts], axis)


def trace_hstack(arrays: Sequence[Value]) -> Tracer:
    parts = [np.atleast_1d(part) for part in as_tracers(list(arrays))]
    return trace_concatenate(parts, 1 if parts[0].ndim > 1 else 0)


def trace_column_stack(arrays: Sequence[Value]) -> Tracer:
    parts = as_tracers(list(arrays))
    return trace_concatenate([part if part.ndim > 1 else part.reshape(-1, 1) for part in parts], 1)


def trace_tile(a: Tracer, reps: Value) -> Tracer:
    """Insert a broadcast axis before each axis of `a`, and then merge each pair of axes."""
    reps = tuple(np.atleast_1d(reps).tolist())
    shape = (1,) * (len(reps) - a.ndim) + a.shape
    size_pairs = list(zip((1,) * (len(shape) - len(reps)) + reps, shape, strict=True))
    expanded = a.reshape([n for size in shape for n in (1, size)])
    repeated = np.broadcast_to(expanded, [size for pair in size_pairs for size in pair])
    return _reshape_copy(repeated, tuple(map(math.prod, size_pairs)))


def trace_repeat(a: Value, repeats: Value, axis: int | None = None) -> Value:
    if axis is None:
        a, axis = a.flatten(), 0
    axis = normalize_axis_index(axis, a.ndim)
    if np.ndim(repeats):
        return np.take(a, np.arange(a.shape[axis]).repeat(repeats), axis)
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    repeated = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, size, repeats, *after))
    return _reshape_copy(repeated, (*before, size * repeats, *after))


def trace_roll(a: Value, shift: Value, axis: Value = None) -> Tracer:
    if axis is None:
        return trace_roll(a.flatten(), shift, 0).reshape(a.shape)
    for offset, rolled_axis in np.broadcast(shift, axis):
        head, tail = np.split(a, [-offset % max(1, a.shape[rolled_axis])], rolled_axis)
        a = trace_concatenate([tail, head], rolled_axis)
    return a


def trace_delete(a: Value, obj: Value, axis: int | None = None) -> Value:
    return np.take(a, np.delete(np.arange(np.size(a, axis)), obj), axis)


def trace_pad(
    a: Value, pad_width: Value, mode: str = "constant", constant_values: float = 0
) -> Tracer:
    widths = np.broadcast_to(pad_width, (a.ndim, 2)).tolist()
    if mode in ("edge", "wrap", "reflect", "symmetric"):
        for axis, width in enumerate(widths):
            a = np.take(a, np.pad(np.arange(a.shape[axis]), width, mode), axis)
        return a
    if mode != "constant":
        a.context.reject(f"calls pad with mode={mode!r}, which the compiler does not support")
    if np.ndim(constant_values):
        a.context.reject("calls pad with several constant_values; only a scalar is supported")
    axes = list(zip(a.shape, widths, strict=True))
    result = trace_full_like(a, constant_values, shape=[size + sum(width) for size, width in axes])
    result[tuple(slice(width[0], width[0] + size) for size, width in axes)] = a
    return result


def trace_diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    matrices: Value = np.moveaxis(a, (axis1, axis2), (-2, -1))
    rows, columns = np.eye(matrices.shape[-2], matrices.shape[-1], offset, bool).nonzero()
    result = matrices[..., rows, columns]
    a.storage.aliases += (result.storage,)  # numpy returns a read-only view
    return result


def trace_diag(a: Tracer, k: int = 0) -> Tracer:
    if a.ndim > 1:
        return trace_diagonal(a, k)
    result = trace_full_like(a, 0, shape=[len(a) + abs(k)] * 2)
    result[np.eye(len(result), k=k, dtype=bool).nonzero()] = a
    return result
