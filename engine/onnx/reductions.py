"""Lowering sums and maxima: to Conv or pooling for sliding windows, or else to MatMul or Reduce.

The first `result_ndim` axes of each view are the result's axes, and the others are reduced. ONNX
Runtime has no float64 Conv or AveragePool.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..index_maps import IndexMap
from ..ops import Op
from .tensors import (
    Tensor,
    apply_operator,
    as_int64,
    gather_elements,
    make_constant,
    reshape,
    sort_axes,
    transpose,
)
from .views import (
    TensorView,
    as_range,
    compute_indices,
    compute_strides,
    group_view_axes,
    split_axes,
)


class _SlidingAxes(NamedTuple):
    """The two axes of a sliding-window view that step along the same axis of an image."""

    output_axis: int  # indexes the windows, and is an axis of the result
    kernel_axis: int  # indexes the elements of a window, and is reduced


def lower_reduction(op: Op, args: Sequence[TensorView], result_ndim: int) -> Tensor:
    """Lower a SUM or a MAX node."""
    if len(args) == 2:
        a, b = args
        return (
            _lower_convolution(a, b, result_ndim)
            or _lower_convolution(b, a, result_ndim)
            or _lower_product(a, b, result_ndim)
        )
    [arg] = args
    can_pool = op is Op.MAX or arg.tensor.dtype == np.float32
    return (can_pool and _lower_pooling(op, arg, result_ndim)) or _lower_simple_reduction(
        op, arg, result_ndim
    )


def _lower_simple_reduction(op: Op, arg: TensorView, result_ndim: int) -> Tensor:
    """Reduce the axes in storage order, so that only the smaller result is transposed."""
    shape, axes = arg.index_map.shape, _list_axes_in_storage_order(arg.index_map)
    reduced = [index for index, axis in enumerate(axes) if axis >= result_ndim]
    result_axes = [axis for axis in axes if axis < result_ndim]
    name = "ReduceSum" if op is Op.SUM else "ReduceMax"
    inputs = arg.read_merged(*split_axes(axes)), as_int64(reduced)
    result = apply_operator(name, [shape[axis] for axis in result_axes], *inputs, keepdims=0)
    return sort_axes(result, result_axes, shape)


def _lower_product(a: TensorView, b: TensorView, result_ndim: int) -> Tensor:
    """Multiply (batch_axes, rows, inner) by (batch_axes, inner, columns)."""
    shape, result_axes = a.index_map.shape, range(result_ndim)
    batch_axes = [axis for axis in result_axes if a.is_strided(axis) and b.is_strided(axis)]
    rows = [axis for axis in result_axes if not b.is_strided(axis)]
    columns = [axis for axis in result_axes if not a.is_strided(axis)]
    if rows and columns and columns[0] < rows[0]:
        return _lower_product(b, a, result_ndim)
    inner = [axis for axis in _list_axes_in_storage_order(a.index_map) if axis >= result_ndim]
    # Without batch axes, MatMul accepts any number of row axes.
    leading = [*split_axes(batch_axes), rows] if batch_axes or not rows else split_axes(rows)
    left, right = (
        a.read_merged(*leading, inner),
        b.read_merged(*split_axes(batch_axes), inner, columns),
    )
    return sort_axes(_multiply_matrices(left, right), batch_axes + rows + columns, shape)


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    if left.value is not None and right.value is not None:
        return make_constant(left.value @ right.value)
    return apply_operator("MatMul", (*left.shape[:-1], right.shape[-1]), left, right)


def _lower_convolution(image: TensorView, kernels: TensorView, result_ndim: int) -> Tensor | None:
    shape, sliding_axes = image.index_map.shape, _find_sliding_axes(image.index_map, result_ndim)
    output_axes, kernel_axes = (
        [axis_pair.output_axis for axis_pair in sliding_axes],
        [axis_pair.kernel_axis for axis_pair in sliding_axes],
    )
    batch = [
        axis for axis in range(result_ndim) if image.is_strided(axis) and axis not in output_axes
    ]
    if not sliding_axes or any(kernels.is_strided(axis) for axis in batch + output_axes):
        return None
    input_channels = [axis for axis in range(result_ndim, len(shape)) if axis not in kernel_axes]
    output_channels = [axis for axis in range(result_ndim) if not image.is_strided(axis)]
    x = _read_images(image, batch, input_channels, sliding_axes)
    if x.dtype == np.float64:
        patches = _extract_patches(x, image.index_map, sliding_axes)
        result = _multiply_matrices(
            patches, kernels.read_merged(kernel_axes + input_channels, output_channels)
        )
        return sort_axes(result, batch + output_axes + output_channels, shape)
    weight = kernels.read_merged(output_channels, input_channels, *split_axes(kernel_axes))
    strides, dilations = (
        _get_steps(image.index_map, output_axes),
        _get_steps(image.index_map, kernel_axes),
    )
    sizes = [x.shape[0], weight.shape[0], *(shape[axis] for axis in output_axes)]
    result = apply_operator("Conv", sizes, x, weight, strides=strides, dilations=dilations)
    return sort_axes(result, batch + output_channels + output_axes, shape)


def _extract_patches(
    images: Tensor, index_map: IndexMap, sliding_axes: list[_SlidingAxes]
) -> Tensor:
    """Gather (batch, channels, ...) into (batch, outputs, kernel · channels), pixel by pixel."""
    batch, channels, *spans = images.shape
    pixels = transpose(reshape(images, [batch, channels, math.prod(spans)]), [0, 2, 1])
    output_axes, kernel_axes = zip(*sliding_axes, strict=True)
    grid = index_map.select_axes(output_axes + kernel_axes)
    pixel_strides = compute_strides(spans) * 2
    steps = [
        step * pixel_stride
        for (_, step), pixel_stride in zip(grid.strides, pixel_strides, strict=True)
    ]
    patches = gather_elements(pixels, compute_indices(0, grid.shape, steps), axis=1)
    output_size, kernel_size = (
        math.prod(index_map.select_axes(axes).shape) for axes in (output_axes, kernel_axes)
    )
    return reshape(patches, [batch, output_size, kernel_size * channels])


def _lower_pooling(op: Op, image: TensorView, result_ndim: int) -> Tensor | None:
    shape, sliding_axes = image.index_map.shape, _find_sliding_axes(image.index_map, result_ndim)
    output_axes, kernel_axes = (
        [axis_pair.output_axis for axis_pair in sliding_axes],
        [axis_pair.kernel_axis for axis_pair in sliding_axes],
    )
    if len(sliding_axes) < len(shape) - result_ndim or set(
        _get_steps(image.index_map, kernel_axes)
    ) != {1}:
        return None
    others = [
        axis
        for axis in _list_axes_in_storage_order(image.index_map)
        if axis not in output_axes + kernel_axes
    ]
    x = _read_images(image, others[:1], others[1:], sliding_axes)
    size = [shape[axis] for axis in kernel_axes]
    result = apply_operator(
        "MaxPool" if op is Op.MAX else "AveragePool",
        [*x.shape[:2], *(shape[axis] for axis in output_axes)],
        x,
        kernel_shape=size,
        strides=_get_steps(image.index_map, output_axes),
    )
    return sort_axes(
        result if op is Op.MAX else result * math.prod(size), others + output_axes, shape
    )


def _find_sliding_axes(index_map: IndexMap, result_ndim: int) -> list[_SlidingAxes]:
    """Return the sliding axes of `index_map`; none if it only splits one axis, like a reshape."""
    pairs = [sorted(group) for group in group_view_axes(index_map) if len(group) == 2]
    sliding_axes = [
        _SlidingAxes(*pair)
        for pair in pairs
        if pair[0] < result_ndim <= pair[1] and min(_get_steps(index_map, pair)) > 0
    ]
    if len(sliding_axes) == 1:
        axis, _ = index_map.strides[sliding_axes[0].output_axis]
        return [] if as_range(index_map, axis, group_view_axes(index_map)[axis]) else sliding_axes
    return sliding_axes if len(sliding_axes) <= 3 else []


def _read_images(
    arg: TensorView, batch: list[int], channels: list[int], sliding_axes: list[_SlidingAxes]
) -> Tensor:
    """Return the images that the windows slide over, with shape (batch, channels, ...)."""
    index_map, leading = arg.index_map, arg.index_map.select_axes(batch + channels)
    spans = [
        1 + sum((index_map.shape[axis] - 1) * index_map.strides[axis][1] for axis in axis_pair)
        for axis_pair in sliding_axes
    ]
    spatial_strides = [
        (index_map.strides[axis_pair.output_axis][0], 1) for axis_pair in sliding_axes
    ]
    image_map = IndexMap(
        (*leading.shape, *spans), index_map.start, (*leading.strides, *spatial_strides)
    )
    sizes = [math.prod(index_map.select_axes(axes).shape) for axes in (batch, channels)]
    return reshape(TensorView(arg.tensor, image_map).read_expanded(), sizes + spans)


def _get_steps(index_map: IndexMap, axes: Sequence[int]) -> list[int]:
    return [index_map.strides[axis][1] for axis in axes]


def _list_axes_in_storage_order(index_map: IndexMap) -> list[int]:
    """Return the view's axes in the order of the tensor's axes, followed by the broadcast axes."""
    strided_axes = [axis for group in group_view_axes(index_map) for axis in group]
    return strided_axes + [axis for axis in range(len(index_map.shape)) if axis not in strided_axes]
