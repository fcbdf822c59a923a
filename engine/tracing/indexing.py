"""Tracing rules for indexing with slices, integer arrays and boolean masks."""

import math
import operator
from types import EllipsisType

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.mixins import NDArrayOperatorsMixin

from .. import index_maps
from ..builder import IRBuilder
from ..graph import View
from ..index_maps import BROADCAST, IndexMap, Shape
from ..ops import Op
from .arithmetic import trace_where
from .context import Value
from .tracer import Tracer, as_tracer, as_tracers, get_broadcast_shape, make_rejecting_method

_DYNAMIC_SHAPE = "uses a boolean mask to create an array whose shape depends on the data"
_BASIC_INDEX_TYPES = (slice, int, np.integer, EllipsisType, type(None))


def trace_getitem(a: Tracer, index: Value) -> Value:
    if _is_traced_mask(a, index):
        return MaskedSelection(a.wrap_view(a.view), index.view)
    parts = _as_tuple(index)
    if _is_basic_index(parts):
        result = a.make_view(_resolve_basic_index(a.shape, parts))
        return result if result.shape or ... in parts else a.wrap_result(result.view)
    region, indices = _resolve_advanced_index(a, parts)
    view = a.view.compose(region)
    return a.wrap_result(a.context.builder.add_gather(view, *indices) if indices else view)


def trace_setitem(a: Tracer, index: Value, value: Value) -> None:
    if _is_traced_mask(a, index):
        expanded = MaskedSelection(a, index.view).expand_operand(value)
        index, value = ..., trace_where(index, expanded, a)
    _trace_write(Op.WRITE, a, index, value)


def trace_add_at(a: Value, index: Value, value: Value) -> None:
    if not isinstance(a, Tracer):
        np.asarray(index if isinstance(value, np.ndarray) else value)  # `Tracer.__array__` rejects
        raise TypeError
    _trace_write(Op.ADD_AT, a, index, value)


def trace_take(a: Value, indices: Value, axis: int | None = None, mode: str = "raise") -> Value:
    if not isinstance(a, Tracer):
        a = as_tracer(indices.context, a)
    if axis is None:
        a, axis = a.flatten(), 0
    axis = normalize_axis_index(axis, a.ndim)
    if mode != "raise":
        size = a.shape[axis]
        indices = np.mod(indices, size) if mode == "wrap" else np.clip(indices, 0, size - 1)
    result = a[(slice(None),) * axis + (indices,)]
    return result.wrap_result(result.view)


def trace_take_along_axis(a: Value, indices: Value, axis: int = -1) -> Tracer:
    a = a if isinstance(a, Tracer) else as_tracers([a, indices])[0]
    return a[_make_along_axis_index(a, indices, axis)]


def trace_put_along_axis(a: Value, indices: Value, values: Value, axis: int) -> None:
    a[_make_along_axis_index(a, indices, axis)] = values


def _make_along_axis_index(a: Value, indices: Value, axis: int) -> tuple[Value, ...]:
    index: list[Value] = list(np.indices(a.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _trace_write(op: Op, a: Tracer, index: Value, value: Value) -> None:
    source = as_tracer(a.context, value).astype(a.dtype, copy=False).view
    if index is ...:
        region, indices = index_maps.make_identity(a.shape), []
    elif _is_basic_index(parts := _as_tuple(index)):
        region, indices = _resolve_basic_index(a.shape, parts), []
    else:
        region, indices = _resolve_advanced_index(a, parts)
    shape = indices[0].shape if indices else region.shape
    if len(source.shape) > len(shape):  # numpy drops leading axes of size 1
        source = source.select_axes(range(len(source.shape) - len(shape), len(source.shape)))
    source = source.broadcast(shape)
    if op is Op.WRITE and 0 not in shape:
        region, (source, *indices) = _serialise_collisions(
            a.context.builder, region, [source, *indices]
        )
    # `a[1:] += b` ends by assigning the slice to itself, which needs no node.
    may_be_self_assignment = op is Op.WRITE and not indices and not a.storage.is_invalidated
    if not (may_be_self_assignment and a.view.compose(region) == source):
        a.write_region(op, region, source, *indices)


def _serialise_collisions(
    builder: IRBuilder, region: IndexMap, operands: list[View]
) -> tuple[IndexMap, list[View]]:
    """Merge, in C order, the axes along which an indexed assignment may write an element twice.

    The last write takes effect. Kernels iterate over each axis in ascending order, but may nest and
    tile their loops in any way. `operands` are the value, and then the indices.
    """
    shape = operands[0].shape
    colliding = [a for a in index_maps.get_nonunit_axes(shape) if region.strides[a] == BROADCAST]
    if len(colliding) < 2:
        return region, operands
    other_axes = [axis for axis in range(len(shape)) if axis not in colliding]
    merged_size = math.prod(shape[axis] for axis in colliding)

    def merge_axes(view: View) -> View:
        sizes = [1 if view.index_map.strides[a] == BROADCAST else shape[a] for a in other_axes]
        reordered = view.index_map.select_axes([*colliding, *other_axes])
        compact = reordered._replace(shape=(*reordered.shape[: len(colliding)], *sizes))
        merged = builder.reshape(View(view.node, compact), (merged_size, *sizes))
        return merged.broadcast((merged_size, *(shape[axis] for axis in other_axes)))

    rest = region.select_axes([*other_axes, *range(len(shape), len(region.shape))])
    merged_region = IndexMap((merged_size, *rest.shape), rest.start, (BROADCAST, *rest.strides))
    return merged_region, [merge_axes(view) for view in operands]


def _as_tuple(index: Value) -> tuple[Value, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_basic_index(parts: tuple[Value, ...]) -> bool:
    return all(isinstance(part, _BASIC_INDEX_TYPES) and type(part) is not bool for part in parts)


def _is_traced_mask(a: Tracer, index: Value) -> bool:
    return isinstance(index, Tracer) and index.dtype == bool and index.shape == a.shape


def _resolve_basic_index(shape: Shape, parts: tuple[Value, ...]) -> IndexMap:
    def normalise_slice(part: slice) -> slice:
        bounds = part.start, part.stop, part.step
        return slice(*[None if bound is None else operator.index(bound) for bound in bounds])

    index = [normalise_slice(part) if isinstance(part, slice) else part for part in parts]
    # With an ellipsis, numpy returns a view even if the result has no axes.
    return _infer_slice(shape, tuple(index if ... in index else [*index, ...]))


@index_maps.memoise
def _infer_slice(shape: Shape, index: Value) -> IndexMap:
    return index_maps.infer_from_numpy(operator.itemgetter(index), shape)[0]


def _resolve_advanced_index(a: Tracer, parts: tuple[Value, ...]) -> tuple[IndexMap, list[View]]:
    """Return an index map with one trailing axis per index array, and the index arrays."""
    parts = tuple(converted for part in parts for converted in _convert_to_integer_indices(a, part))
    is_array = [not isinstance(part, slice | EllipsisType | None) for part in parts]
    slices = [slice(None) if flag else part for part, flag in zip(parts, is_array, strict=True)]
    sliced = _resolve_basic_index(a.shape, tuple(slices))
    indices, part_indices, axis = {}, [], 0  # `indices` is keyed by the indexed axis of `sliced`
    for part_index, part in enumerate(parts):
        if is_array[part_index]:
            indices[axis] = as_tracer(a.context, part)
            part_indices.append(part_index)
        axis += len(sliced.shape) - len(parts) + 1 if part is ... else 1

    # The indices' broadcast shape replaces the indexed axes if adjacent, and otherwise is first.
    index_shape = get_broadcast_shape(list(indices.values()))
    sliced_axes = [axis for axis in range(len(sliced.shape)) if axis not in indices]
    are_adjacent = part_indices[-1] - part_indices[0] < len(part_indices)
    split = min(indices) if are_adjacent else 0
    outer = sliced.select_axes(sliced_axes)
    shape = (*outer.shape[:split], *index_shape, *outer.shape[split:])
    strides = [*outer.strides[:split], *[BROADCAST] * len(index_shape), *outer.strides[split:]]
    start, index_views, indexed_axes = list(sliced.start), [], []
    for axis, index in indices.items():
        index = index[(..., *[None] * (len(sliced_axes) - split))]
        size, (array_axis, step) = sliced.shape[axis], sliced.strides[axis]
        view = _normalise_index(index, size).broadcast(shape)
        if size == 1 or 0 in shape:
            continue
        match _match_arange(view):  # an index such as np.arange(len(a)) becomes a stride
            case loop_axis, first, increment if strides[loop_axis] == BROADCAST:
                start[array_axis] += step * first
                strides[loop_axis] = array_axis, step * increment
            case _:
                index_views.append(view)
                indexed_axes.append(axis)
    trailing = sliced.select_axes(indexed_axes)
    region = IndexMap(shape + trailing.shape, tuple(start), (*strides, *trailing.strides))
    return region, index_views


def _convert_to_integer_indices(a: Tracer, part: Value) -> list[Value]:
    if isinstance(part, slice | EllipsisType | None):
        return [part]
    if isinstance(part, Tracer):
        return a.context.reject(_DYNAMIC_SHAPE) if part.dtype == bool else [part]
    array = np.asarray(part)
    return list(array.nonzero()) if array.dtype == bool else [array.astype(int)]


def _normalise_index(index: Tracer, size: int) -> View:
    """Return `index` with negative values wrapped, and add a bounds check if one is needed."""
    context, node = index.context, index.view.node
    if size > context.max_exact_integer:
        context.reject(f"indexes an axis of size {size:,}, too large for {context.dtype} indices")
    if node.op is Op.CONSTANT and np.min(node.value) >= 0 and np.max(node.value) < size:
        return index.view
    context.add_runtime_check(((index >= -size) & (index < size)).view)
    return trace_where(index < 0, index.astype(context.dtype) + size, index).view


def _match_arange(index: View) -> tuple[int, int, int] | None:
    """Return the axis, start and step of `index`, if it is a constant arithmetic progression."""
    axes = [axis for axis, stride in enumerate(index.index_map.strides) if stride != BROADCAST]
    if index.node.op is not Op.CONSTANT or len(axes) != 1:
        return None
    constant = np.asarray(index.node.value)
    values = index_maps.apply_to_array(index.index_map.select_axes(axes), constant).astype(int)
    steps = set(np.diff(values).tolist())
    return (axes[0], int(values[0]), steps.pop()) if len(steps) == 1 and 0 not in steps else None


class MaskedSelection(NDArrayOperatorsMixin):
    """The result of `a[mask]`. Its length depends on the data, so it is computed for all of `a`.

    It supports elementwise arithmetic, `sum`, and assignment to an array under the same mask.
    """

    is_masked_selection = True

    def __init__(self, full_array: Tracer, mask: View) -> None:
        self.context, self._full_array, self._mask = full_array.context, full_array, mask

    def expand_operand(self, value: Value) -> Value:
        """Convert a scalar, or a selection by the same mask, to an operand for the full array."""
        if isinstance(value, MaskedSelection):
            if value._mask == self._mask:
                return value._full_array
        elif np.shape(value) in ((), (1,)):
            return np.reshape(value, ()) if np.ndim(value) else value
        self.context.reject(_DYNAMIC_SHAPE)

    def sum(self, axis: None = None, out: None = None) -> Tracer:
        mask = self._full_array.wrap_view(self._mask, bool)
        return trace_where(mask, self._full_array, 0).sum()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Value, **kwargs: Value) -> Value:
        out = kwargs.pop("out", (None,))[0]
        is_elementwise = method == "__call__" and not ufunc.signature and ufunc.nout == 1
        if not is_elementwise or not isinstance(out, MaskedSelection | None):
            self.context.reject(_DYNAMIC_SHAPE)
        result = ufunc(*map(self.expand_operand, args), **kwargs)
        if out is None:
            return MaskedSelection(result, self._mask)
        self.expand_operand(out)[...] = result
        return out

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_"):
            raise AttributeError(name)
        self.context.reject(_DYNAMIC_SHAPE)

    __array__ = __bool__ = __len__ = __getitem__ = __repr__ = make_rejecting_method(_DYNAMIC_SHAPE)
