"""Static allocation of buffers in a program's memory arena, with reuse of freed buffers."""

import math
from collections import defaultdict
from typing import NamedTuple

from ..index_maps import Shape, memoise
from ..target import Target
from .costs import NO_AXIS
from .kernels import Allocation

_CACHE_LINE_BYTES = 64
_MAX_OVERSIZE_FACTOR = 4  # maximum ratio of a reused buffer's size to the requested size


class BufferSlot(NamedTuple):
    """The memory and the layout of an array."""

    allocation: Allocation
    shape: Shape
    strides: tuple[int, ...]  # byte stride of each axis


class Allocator:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.arena_size = 0  # in bytes
        self._free_lists: dict[int, list[int]] = defaultdict(list)  # start offsets, by size

    def allocate(self, shape: Shape, inner_axis: int, is_persistent: bool = False) -> BufferSlot:
        """Allocate an array. A persistent array never reuses the memory of a temporary."""
        target = self.target
        strides, size = _compute_strides(shape, inner_axis, target.itemsize, target.vector_bytes)
        if not is_persistent and (free_size := self._find_free_size(size)):
            allocation = Allocation(self._free_lists[free_size].pop(), free_size)
        else:
            allocation = Allocation(self.arena_size, size)
            self.arena_size += size
        return BufferSlot(allocation, shape, strides)

    def bind_external(self, shape: Shape, base_index: int) -> BufferSlot:
        """Return the slot of a C-contiguous array whose address is at `base_index` in the frame."""
        itemsize = self.target.itemsize
        allocation = Allocation(0, itemsize * math.prod(shape), base_index)
        return BufferSlot(allocation, shape, compute_c_strides(shape, itemsize))

    def free(self, allocation: Allocation) -> None:
        self._free_lists[allocation.size].append(allocation.start)

    def _find_free_size(self, size: int) -> int | None:
        """Return the size of the smallest free buffer that is suitable for `size` bytes."""
        if self._free_lists[size]:
            return size
        free_sizes = [free_size for free_size, starts in self._free_lists.items() if starts]
        return min((n for n in free_sizes if size < n <= _MAX_OVERSIZE_FACTOR * size), default=None)


def compute_c_strides(shape: Shape, itemsize: int) -> tuple[int, ...]:
    """Return the strides, in bytes, of a C-contiguous array."""
    return tuple([itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


@memoise
def _compute_strides(
    shape: Shape, inner_axis: int, itemsize: int, vector_bytes: int
) -> tuple[tuple[int, ...], int]:
    """Return the strides and the size in bytes, with `inner_axis` padded to a vector multiple."""
    if inner_axis == NO_AXIS:
        return (), _CACHE_LINE_BYTES
    strides = [itemsize] * len(shape)
    size = -(-shape[inner_axis] * itemsize // vector_bytes) * vector_bytes
    for axis in reversed(range(len(shape))):
        if axis != inner_axis:
            # A stride that is a multiple of 512 bytes would map all rows to a few cache sets.
            strides[axis] = size if size % 512 else size + _CACHE_LINE_BYTES
            size = strides[axis] * shape[axis]
    return tuple(strides), -(-size // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
