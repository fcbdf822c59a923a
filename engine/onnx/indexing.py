"""Lowering gathers and writes. A write becomes a Concat or a Pad if possible, or else a scatter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..index_maps import IndexMap, Shape
from ..ops import Op
from .tensors import (
    Tensor,
    apply_operator,
    as_int64,
    cast,
    expand,
    gather_elements,
    reshape,
    slice_tensor,
    sort_axes,
)
from .views import (
    TensorView,
    as_range,
    compute_indices,
    compute_strides,
    flatten_tensor,
    group_view_axes,
    split_axes,
)


class Write(NamedTuple):
    """A WRITE or an ADD_AT node, without the array that it modifies."""

    op: Op
    region: IndexMap
    value: TensorView
    indices: Sequence[TensorView]


class _Block(NamedTuple):
    """A value, and the index range that it fills along each axis of the array."""

    ranges: list[range]
    value: Tensor


def lower_gather(array: TensorView, indices: Sequence[TensorView]) -> Tensor:
    """Lower a GATHER node. The view `array` has the result's axes, and then one axis per index."""
    shape = indices[0].index_map.shape
    axes, indexed = range(len(shape)), range(len(shape), len(array.index_map.shape))
    slice_axes = [axis for axis in axes if not any(index.is_strided(axis) for index in indices)]
    index_axes = [axis for axis in axes if not array.is_strided(axis)]
    batch_axes = [axis for axis in axes if axis not in slice_axes + index_axes]
    if len(indices) == 1 and not batch_axes:
        before = [axis for axis in slice_axes if index_axes and axis < index_axes[0]]
        after = slice_axes[len(before) :]
        table = array.read_merged(*split_axes([*before, *indexed, *after]))
        result = gather_elements(
            table, indices[0].read_merged(*split_axes(index_axes)), axis=len(before)
        )
        return sort_axes(result, before + index_axes + after, shape)
    table = array.read_merged(batch_axes, *split_axes([*indexed, *slice_axes]))
    columns = [cast(index.read_merged(batch_axes, index_axes, []), np.int64) for index in indices]
    index_tuples = _concatenate_tensors(columns, axis=2)
    sizes = (*index_tuples.shape[:2], *(shape[axis] for axis in slice_axes))
    result = apply_operator("GatherND", sizes, table, index_tuples, batch_dims=1)
    return sort_axes(result, batch_axes + index_axes + slice_axes, shape)


def lower_writes(array: TensorView, writes: Sequence[Write]) -> Tensor:
    """Return the contents of `array` after `writes`."""
    result, shape = array.read_expanded(), array.index_map.shape
    blocks = [block for write in writes if (block := _as_block(write))]
    if len(blocks) == len(writes):
        if array.tensor.shape == () and len(blocks) == 1:
            return _pad_block(blocks[0], array.tensor, shape)
        if joined := _join_blocks(result, blocks):
            return joined
    for write in writes:
        block = _as_block(write)
        result = (block and _join_blocks(result, [block])) or _scatter_elements(result, write)
    return result


def _as_block(write: Write) -> _Block | None:
    if write.op is not Op.WRITE or write.indices:
        return None
    groups = group_view_axes(write.region)
    candidates = [as_range(write.region, axis, group) for axis, group in enumerate(groups)]
    ranges = [index_range for index_range in candidates if index_range and index_range.step == 1]
    return _Block(ranges, write.value.read_merged(*groups)) if len(ranges) == len(groups) else None


def _pad_block(block: _Block, fill_value: Tensor, shape: Shape) -> Tensor:
    if block.value.shape == shape:
        return block.value
    before = [index_range.start for index_range in block.ranges]
    after = [size - index_range.stop for size, index_range in zip(shape, block.ranges, strict=True)]
    return apply_operator("Pad", shape, block.value, as_int64(before + after), fill_value)


def _join_blocks(array: Tensor, blocks: list[_Block]) -> Tensor | None:
    """Concatenate `blocks` with the rest of `array`. Return None unless they lie along one axis."""
    partial_axes = {
        axis
        for block in blocks
        for axis, size in enumerate(array.shape)
        if len(block.ranges[axis]) < size
    }
    if len(partial_axes) != 1:
        return None
    axis, parts, end = partial_axes.pop(), [], 0
    for ranges, value in sorted(blocks, key=lambda block: block.ranges[axis].start):
        if ranges[axis].start < end:
            return None
        parts += [slice_tensor(array, {axis: range(end, ranges[axis].start)}), value]
        end = ranges[axis].stop
    parts.append(slice_tensor(array, {axis: range(end, array.shape[axis])}))
    return _concatenate_tensors([part for part in parts if part.shape[axis]], axis)


def _scatter_elements(array: Tensor, write: Write) -> Tensor:
    """Lower any write, by each element's index in the flattened array."""
    shape = write.value.index_map.shape
    strides = compute_strides(array.shape)
    steps = [strides[axis] * step if step else 0 for axis, step in write.region.strides]
    start = int(np.dot(write.region.start, strides))
    flat_indices = compute_indices(start, shape, steps[: len(shape)])
    for index, step in zip(write.indices, steps[len(shape) :], strict=True):
        flat_indices = flat_indices + cast(index.read(), np.int64) * step
    inputs = (
        flatten_tensor(array),
        flatten_tensor(expand(flat_indices, shape)),
        flatten_tensor(write.value.read_expanded()),
    )
    mode = "add" if write.op is Op.ADD_AT else "none"
    result = apply_operator("ScatterElements", inputs[0].shape, *inputs, reduction=mode)
    return reshape(result, array.shape)


def _concatenate_tensors(parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return apply_operator("Concat", shape, *parts, axis=axis)
