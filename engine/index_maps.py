"""Affine index maps, which describe strided views of an array.

A transpose, a slice, a broadcast and a sliding window each start at one element and take steps of
a constant size along the array's axes. The composition of two such maps is also affine.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

type Shape = tuple[int, ...]
type Axes = tuple[int, ...]
type Stride = tuple[int, int]  # an axis of the underlying array, and the step along it in elements

BROADCAST: Stride = (0, 0)  # the stride of a broadcast axis, or of an axis of size 1

memoise = functools.lru_cache(maxsize=1024)


class IndexMap(NamedTuple):
    """Maps index i of a view to index `start + Σ i[axis] · strides[axis]` of the array."""

    shape: Shape
    start: tuple[int, ...]
    strides: tuple[Stride, ...]

    def select_axes(self, axes: Sequence[int]) -> IndexMap:
        """Return the map with only `axes`, in that order. Omitted axes are fixed at index 0."""
        shape = tuple([self.shape[axis] for axis in axes])
        return IndexMap(shape, self.start, tuple([self.strides[axis] for axis in axes]))


@memoise
def make_identity(shape: Shape) -> IndexMap:
    """Return the map that views an array of `shape` unchanged."""
    strides = [(axis, 1) if size > 1 else BROADCAST for axis, size in enumerate(shape)]
    return IndexMap(shape, (0,) * len(shape), tuple(strides))


@memoise
def make_broadcast(shape: Shape, axes: Axes) -> IndexMap:
    """Return the map of `shape` that takes `axes` from the array and broadcasts the other axes."""
    strides = [(axes.index(axis), 1) if axis in axes else BROADCAST for axis in range(len(shape))]
    return IndexMap(shape, (0,) * len(axes), tuple(strides))


def get_nonunit_axes(shape: Shape) -> Axes:
    """Return the axes whose size is greater than 1."""
    return tuple([axis for axis, size in enumerate(shape) if size > 1])


@memoise
def compose(inner: IndexMap, outer: IndexMap) -> IndexMap:
    """Return the single map that is equivalent to viewing an array by `inner`, then by `outer`."""
    start = list(inner.start)
    for index, (axis, step) in zip(outer.start, inner.strides, strict=True):
        if step:
            start[axis] += index * step
    strides = []
    for axis, step in outer.strides:
        inner_axis, inner_step = inner.strides[axis] if step else BROADCAST
        strides.append((inner_axis, inner_step * step) if inner_step else BROADCAST)
    return IndexMap(outer.shape, tuple(start), tuple(strides))


@memoise
def broadcast(index_map: IndexMap, shape: Shape) -> IndexMap:
    """Broadcast `index_map` to `shape` by numpy's rules."""
    new_axis_count = len(shape) - len(index_map.shape)
    if new_axis_count < 0 or np.broadcast_shapes(index_map.shape, shape) != shape:
        raise ValueError(f"could not broadcast shape {index_map.shape} into shape {shape}")
    return IndexMap(shape, index_map.start, (BROADCAST,) * new_axis_count + index_map.strides)


@memoise
def reshape(index_map: IndexMap, shape: Shape) -> IndexMap | None:
    """Reshape `index_map` in C order. Return None if the result is not an affine map."""
    runs: list[tuple[int, Stride]] = []  # (size, stride), with contiguous axes merged
    for size, stride in zip(index_map.shape, index_map.strides, strict=True):
        if runs and size > 1 and runs[-1][1] == (stride[0], stride[1] * size):
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    strides, remaining, (axis, step) = [], 1, BROADCAST
    for size in shape:
        if size > 1 and remaining == 1:
            remaining, (axis, step) = runs.pop(0)
        if remaining % size:
            return None
        remaining //= size
        strides.append((axis, step * remaining) if size > 1 else BROADCAST)
    return IndexMap(shape, index_map.start, tuple(strides))


@memoise
def match_axes(strides: tuple[Stride, ...], ndim: int) -> Axes | None:
    """Return the array axis of each stride, if there is exactly one unit stride per array axis."""
    is_bijective = sorted(strides) == [(axis, 1) for axis in range(ndim)]
    return tuple([axis for axis, _ in strides]) if is_bijective else None


@memoise
def get_permutation(index_map: IndexMap, array_shape: Shape) -> Axes | None:
    """Return the array axis of each view axis, if the view is a transpose of the entire array."""
    axes = match_axes(index_map.strides, len(array_shape))
    if axes is None or index_map.shape != tuple([array_shape[axis] for axis in axes]):
        return None
    return axes


def infer_from_numpy(function: Callable[[np.ndarray], object], shape: Shape) -> list[IndexMap]:
    """Return the index map of each view that `function` returns for an array of `shape`.

    `function` runs on a dummy array with zero-byte elements. The dummy's strides are so far apart
    that each stride of a resulting view identifies one axis and one step.
    """
    units = [math.prod(2 * size + 1 for size in shape[axis + 1 :]) for axis in range(len(shape))]
    dummy = as_strided(np.empty(1, np.dtype([])), shape, units)

    def decode_view(view: np.ndarray) -> IndexMap:
        offset, start = view.ctypes.data - dummy.ctypes.data, []
        for unit in units:
            index, offset = divmod(offset, unit)
            start.append(index if view.size else 0)
        strides = [
            decode_stride(stride) if size > 1 and stride and view.size else BROADCAST
            for size, stride in zip(view.shape, view.strides, strict=True)
        ]
        return IndexMap(view.shape, tuple(start), tuple(strides))

    def decode_stride(stride: int) -> Stride:
        axis = next(axis for axis, unit in enumerate(units) if abs(stride) >= unit)
        return axis, stride // units[axis]

    result = function(dummy)
    views = result if isinstance(result, list | tuple) else [result]
    return [decode_view(view) for view in views]  # pyright: ignore[reportArgumentType]


def apply_to_array(index_map: IndexMap, array: np.ndarray) -> np.ndarray:
    """Return the numpy view of `array` that `index_map` describes."""
    strides = [array.strides[axis] * step if step else 0 for axis, step in index_map.strides]
    origin = array[(*(slice(index, None) for index in index_map.start), ...)]
    return as_strided(origin, index_map.shape, strides)
