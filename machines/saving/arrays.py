"""The arrays of a saved file. Arrays that share memory when saved also share it when loaded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ...modules.state import Array, Shape

type Node = dict[str, Any]  # a JSON object

_MAX_DTYPE_DESCRIPTION_LENGTH = 9000  # `np.load` rejects an array header above 10,000 bytes


def get_allocation_limit(byte_count: int) -> int:
    """Return the allocation limit, in bytes, for loading `byte_count` bytes of stored data."""
    return (1 << 28) + 32 * byte_count


def is_storable(dtype: np.dtype) -> bool:
    """Return whether an `.npy` entry without a pickle can represent arrays of `dtype`."""
    is_third_party = dtype.isbuiltin == 2
    if dtype.hasobject or is_third_party or not dtype.itemsize:
        return False
    return dtype.names is None or len(ascii(dtype_to_descr(dtype))) < _MAX_DTYPE_DESCRIPTION_LENGTH


def are_identical(left: Any, right: Any) -> bool:
    """Return whether two arrays or numbers have the same shape, dtype and bytes."""
    left, right = np.asarray(left), np.asarray(right)
    return (left.shape, left.dtype) == (
        right.shape,
        right.dtype,
    ) and left.tobytes() == right.tobytes()


class ArrayWriter:
    """Assigns a node to each array, and then builds the entries of the archive."""

    def __init__(self) -> None:
        self._nodes: dict[int, tuple[Array, Node]] = {}

    def get_node(self, array: Array) -> Node:
        """Return the node that represents `array`. `build_entries` may add a "view" key to it."""
        new_node = {"array": f"array{len(self._nodes)}"}
        return self._nodes.setdefault(id(array), (array, new_node))[1]

    def build_entries(self) -> dict[str, Array]:
        """Return the arrays by name. Overlapping arrays become views of one block of bytes."""
        entries = {node["array"]: array for array, node in self._nodes.values()}
        for index, group in enumerate(_group_overlapping(list(entries.values()))):
            start = min(byte_bounds(array)[0] for array in group)
            end = max(byte_bounds(array)[1] for array in group)
            name = f"block{index}"
            entries[name] = np.zeros(end - start, np.uint8)  # bytes outside the views stay zero
            for array in group:
                if array.size > get_allocation_limit(end - start):
                    raise ValueError(f"cannot save a broadcast view of shape {array.shape}")
                node = self.get_node(array)
                node["view"] = {
                    "of": name,
                    "offset": array.ctypes.data - start,
                    "shape": array.shape,
                    "strides": array.strides,
                    "dtype": dtype_to_descr(array.dtype),
                }
                _create_view(entries[name], node["view"])[...] = array
                del entries[node["array"]]
        return entries


@dataclass(frozen=True)
class ArraySource:
    """An archive's entries: a function that reads an entry, their shapes and their total size."""

    read_entry: Callable[[str], Array]
    shapes: list[Shape]
    byte_count: int

    def load_array(self, node: Node, blocks: dict[str, Array]) -> Array:
        """Return the array of `node`. The block of a view is read once, and cached in `blocks`."""
        if "view" not in node:
            return self.read_entry(node["array"])
        view = node["view"]
        if math.prod(view["shape"]) > get_allocation_limit(self.byte_count):
            raise ValueError(
                f"a view of shape {view['shape']} exceeds the allocation limit of "
                f"{get_allocation_limit(self.byte_count):,} bytes"
            )
        if view["of"] not in blocks:
            blocks[view["of"]] = self.read_entry(view["of"])
        return _create_view(blocks[view["of"]], view)


def _create_view(block: Array, view: Node) -> Array:
    dtype = descr_to_dtype(view["dtype"])
    if dtype.hasobject:
        raise ValueError(f"a view has the object dtype {dtype}")
    return np.ndarray(view["shape"], dtype, block, view["offset"], view["strides"])


def _group_overlapping(arrays: list[Array]) -> list[list[Array]]:
    """Return the groups of arrays that share memory."""
    clusters: list[list[Array]] = []  # arrays whose address ranges intersect
    end = 0
    for array in sorted((array for array in arrays if array.size), key=byte_bounds):
        low, high = byte_bounds(array)
        if low >= end:
            clusters.append([])
        clusters[-1].append(array)
        end = max(end, high)
    groups = [[array for array in cluster if _overlaps_any(array, cluster)] for cluster in clusters]
    return [group for group in groups if group]


def _overlaps_any(array: Array, others: list[Array]) -> bool:
    return any(other is not array and np.shares_memory(array, other) for other in others)
