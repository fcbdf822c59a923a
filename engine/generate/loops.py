"""Loop nests with constant bounds. Each iteration processes one tile of elements."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..optimise.kernels import Operand
from .function_builder import FunctionBuilder, Pointer
from .parallel import MAX_PARTITIONS

type Extents = dict[int, int]  # a tile's size along each axis
type Cell = dict[int, int]  # an index within a tile, by axis
type Body = Callable[[list[Pointer], Extents], None]


class Axis(NamedTuple):
    axis_index: int
    size: int
    tile: int
    strides: Sequence[int]  # byte stride of each pointer


def choose_parallel_loop(code: FunctionBuilder, axes: Sequence[Axis], vector_axis: int) -> None:
    """If the kernel runs in parallel, choose the loop to partition.

    The vector axis is preferred: where it is a layer's output axis, each thread then reads the same
    block of the weights in every kernel. Otherwise it is the loop with the most iterations.
    """

    def score_axis(axis: Axis) -> tuple[bool, int]:
        count = axis.size // axis.tile
        return axis.axis_index == vector_axis and count >= MAX_PARTITIONS and count % 2 == 0, count

    loop = code.parallel_loop
    if loop and axes and score_axis(best := max(axes, key=score_axis))[1] > 1:
        loop.axis, loop.size, loop.tile = best.axis_index, best.size, best.tile


def emit_nest(
    code: FunctionBuilder,
    axes: Sequence[Axis],
    pointers: list[Pointer],
    body: Body,
    carried: list[str] | None = None,
    extents: Extents | None = None,
) -> None:
    """Emit `body` in a loop over the full tiles, and once more for a partial last tile.

    `body` receives the pointers to the tile's first element. The first of `axes` is the outermost.
    """
    carried, extents = [] if carried is None else carried, extents or {}
    if not axes:
        body(pointers, extents)
        return
    (axis_index, size, tile, strides), *inner_axes = axes
    count, remainder = divmod(size, tile)
    pairs = list(zip(pointers, strides, strict=True))
    loop = code.parallel_loop
    partition = loop if loop and loop.axis == axis_index else None

    def emit_inner_axes(tile_pointers: list[Pointer], extent: int) -> None:
        emit_nest(code, inner_axes, tile_pointers, body, carried, extents | {axis_index: extent})

    def locate_tile(index: str) -> list[Pointer]:
        return [code.advance_pointer(pointer, index, stride * tile) for pointer, stride in pairs]

    if count > 1:
        with code.emit_loop(partition.iteration_count if partition else count, carried) as index:
            emit_inner_axes(locate_tile(index), tile)
    elif count:
        emit_inner_axes(pointers, tile)
    if remainder and partition:
        with code.emit_if(code.emit(f"icmp ne i64 {partition.has_remainder}, 0"), []):
            emit_inner_axes(locate_tile(partition.iteration_count), remainder)
    elif remainder:
        last_tile = [pointer.add_offset(stride * tile * count) for pointer, stride in pairs]
        emit_inner_axes(last_tile, remainder)


def iter_cells(extents: Extents, vector_axis: int, lanes: int) -> Iterator[tuple[Cell, int]]:
    """Yield the index at which each vector of a tile starts, and its number of active lanes."""
    ranges = [range(0, size, lanes if axis == vector_axis else 1) for axis, size in extents.items()]
    for indices in itertools.product(*ranges):
        cell = dict(zip(extents, indices, strict=True))
        remaining = extents[vector_axis] - cell[vector_axis] if vector_axis in cell else 1
        yield cell, min(lanes, remaining)


def locate_cell(pointer: Pointer, strides: Sequence[int], cell: Cell) -> Pointer:
    """Return `pointer` advanced to the element at `cell`."""
    return pointer.add_offset(sum([strides[axis] * index for axis, index in cell.items()]))


def locate_operands(
    pointers: Sequence[Pointer], operands: Sequence[Operand], cell: Cell
) -> list[Pointer]:
    """Return each operand's pointer, advanced to the element at `cell`."""
    pairs = zip(pointers, operands, strict=True)
    return [locate_cell(pointer, operand.strides, cell) for pointer, operand in pairs]


def make_axis(axis_index: int, size: int, tile: int, operands: Sequence[Operand]) -> Axis:
    return Axis(axis_index, size, tile, [operand.strides[axis_index] for operand in operands])


def choose_tile_size(count: int, max_size: int) -> int:
    """Return a divisor of `count` in (`max_size` / 2, `max_size`], or else `max_size`."""
    max_size = max(1, min(count, max_size))
    sizes = range(max_size, max_size // 2, -1)
    return next((size for size in sizes if count % size == 0), max_size)
