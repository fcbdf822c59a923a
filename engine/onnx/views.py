"""Lowering a strided view of a tensor, one tensor axis at a time.

An axis whose indices are evenly spaced becomes a Slice. A sliding window needs a Gather. A Reshape
then splits the axes, and a Transpose puts them in the view's order.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .. import index_maps
from ..index_maps import BROADCAST, IndexMap
from .tensors import (
    Tensor,
    apply_operator,
    as_int64,
    expand,
    gather_elements,
    make_constant,
    reshape,
    slice_tensor,
    sort_axes,
)


class TensorView(NamedTuple):
    """A tensor and an index map on it: the ONNX counterpart of the traced graph's `View`."""

    tensor: Tensor
    index_map: IndexMap

    def is_strided(self, axis: int) -> bool:
        return self.index_map.strides[axis] != BROADCAST

    def read(self) -> Tensor:
        """Return the view's elements, with size 1 along each broadcast axis."""
        x, index_map = self
        shape = tuple(n if self.is_strided(axis) else 1 for axis, n in enumerate(index_map.shape))
        if x.value is not None:
            return make_constant(
                index_maps.apply_to_array(index_map._replace(shape=shape), x.value)
            )
        groups = group_view_axes(index_map)
        ranges = [as_range(index_map, axis, group) for axis, group in enumerate(groups)]
        x = slice_tensor(
            x, {axis: index_range for axis, index_range in enumerate(ranges) if index_range}
        )
        for axis, group in enumerate(groups):
            if ranges[axis] is None:
                steps = [index_map.strides[view_axis][1] for view_axis in group]
                grid = compute_indices(
                    index_map.start[axis], [shape[view_axis] for view_axis in group], steps
                )
                x = gather_elements(x, flatten_tensor(grid), axis)
        return reshape(
            sort_axes(x, [view_axis for group in groups for view_axis in group], shape), shape
        )

    def read_merged(self, *groups: Sequence[int]) -> Tensor:
        """Return the elements with one axis per group of view axes. Other axes are fixed at 0."""
        selected = self.index_map.select_axes([axis for group in groups for axis in group])
        elements = expand(TensorView(self.tensor, selected).read(), selected.shape)
        sizes = [math.prod(self.index_map.shape[axis] for axis in group) for group in groups]
        return reshape(elements, sizes)

    def read_expanded(self) -> Tensor:
        """Return the elements, expanded to the view's full shape."""
        return expand(self.read(), self.index_map.shape)


def split_axes(axes: Sequence[int]) -> list[list[int]]:
    """Return one group per axis, for axes that must not be merged."""
    return [[axis] for axis in axes]


def group_view_axes(index_map: IndexMap) -> list[list[int]]:
    """For each tensor axis, return the view axes that step along it, by descending step size."""
    groups: list[list[int]] = [[] for _ in index_map.start]
    for view_axis in sorted(
        range(len(index_map.shape)), key=lambda view_axis: -abs(index_map.strides[view_axis][1])
    ):
        axis, step = index_map.strides[view_axis]
        if step:
            groups[axis].append(view_axis)
    return groups


def as_range(index_map: IndexMap, axis: int, group: list[int]) -> range | None:
    """Return the indices that the view axes in `group` visit, or None if unevenly spaced."""
    for outer, inner in itertools.pairwise(group):
        if index_map.strides[outer][1] != index_map.strides[inner][1] * index_map.shape[inner]:
            return None
    start, step = index_map.start[axis], index_map.strides[group[-1]][1] if group else 1
    return range(
        start, start + step * math.prod(index_map.shape[view_axis] for view_axis in group), step
    )


def compute_indices(start: int, sizes: Sequence[int], steps: Sequence[int]) -> Tensor:
    """Return start + Σ i[axis] · steps[axis] as operators, so that the file stores no table."""
    total = as_int64(start)
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True)):
        if step:
            offsets = apply_operator("Range", [size], *map(as_int64, (0, size * step, step)))
            total = total + reshape(offsets, [size] + [1] * (len(sizes) - axis - 1))
    return total


def compute_strides(shape: Sequence[int]) -> list[int]:
    """Return the strides, in elements, of a C-contiguous array of `shape`."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flatten_tensor(x: Tensor) -> Tensor:
    return reshape(x, [math.prod(x.shape)])
