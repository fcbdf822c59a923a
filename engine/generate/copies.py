"""Copy kernels, which gather a batch of rows from a table, or change an array's layout."""

import functools

from ..optimise.kernels import Kernel
from . import access, loops
from .function_builder import FunctionBuilder, Pointer
from .loops import Axis, Extents, iter_cells, locate_cell
from .vectors import Vector, shuffle_lanes

_CACHE_LINE = 64
_MAX_PREFETCHED_LINES = 32  # maximum number of cache lines prefetched per row
#: The prefetch may read this many row indices past the end of a batch.
PREFETCH_DISTANCE = 16


def emit_copy(code: FunctionBuilder, kernel: Kernel, pointers: list[Pointer]) -> None:
    source, result, *index_operands = kernel.operands
    if not index_operands:
        _emit_strided_copy(code, kernel, pointers[:1], pointers[1], {})
        return
    row_bytes = source.indexed_axes[0][1]

    def emit_row_pointer(table: Pointer, index_pointer: Pointer) -> Pointer:
        row_index = code.emit(f"load i32, ptr {code.emit_address(index_pointer)}")
        return code.advance_pointer(table, code.emit(f"zext i32 {row_index} to i64"), row_bytes)

    def copy_rows(tile_pointers: list[Pointer], extents: Extents) -> None:
        table, destination, row_indices = tile_pointers
        if kernel.vector_axis != 0:  # the hardware cannot prefetch rows in a random order
            distance = min(max(kernel.shape[0], 2), PREFETCH_DISTANCE)
            prefetched_row = emit_row_pointer(table, row_indices.add_offset(4 * distance))
            line_offsets = range(0, row_bytes + _CACHE_LINE // 2, _CACHE_LINE)
            settings = ("i32", "0"), ("i32", "3"), ("i32", "1")  # read, high locality, data cache
            for offset in line_offsets[:_MAX_PREFETCHED_LINES]:
                address = "ptr", code.emit_address(prefetched_row.add_offset(offset))
                code.emit_call("void", "llvm.prefetch.p0", address, *settings)
        rows = [emit_row_pointer(table, row_indices.add_offset(4 * i)) for i in range(extents[0])]
        _emit_strided_copy(code, kernel, rows, destination, extents)

    strides = 0, result.strides[0], index_operands[0].strides[0]
    tile = code.lanes if kernel.vector_axis == 0 else 1
    axes = [Axis(0, kernel.shape[0], tile, strides)]
    loops.choose_parallel_loop(code, axes, kernel.vector_axis)
    loops.emit_nest(code, axes, pointers, copy_rows)


def _emit_strided_copy(
    code: FunctionBuilder,
    kernel: Kernel,
    sources: list[Pointer],
    destination: Pointer,
    outer_extents: Extents,
) -> None:
    """Copy along the axes that are not in `outer_extents`.

    If the vector axis is in `outer_extents`, `sources` has one pointer per lane.
    """
    (source, result, *_), vector_axis = kernel.operands, kernel.vector_axis
    remaining_axes = [axis for axis in range(len(kernel.shape)) if axis not in outer_extents]
    stride = source.strides[vector_axis] if vector_axis >= 0 else 0
    is_direct = vector_axis not in outer_extents and stride in (0, code.itemsize)
    contiguous = [axis for axis in remaining_axes if source.strides[axis] == code.itemsize]
    contiguous = [] if code.is_cold else contiguous  # scalar loads need less code
    transposed_axis = (
        None if is_direct or not contiguous else max(contiguous, key=kernel.shape.__getitem__)
    )

    def store_vector(value: Vector, pointer: Pointer, count: int) -> None:
        access.store(code, value, pointer, code.itemsize, code.lanes if result.is_padded else count)

    def get_lane_pointers(starts: list[Pointer], count: int) -> list[Pointer]:
        if vector_axis in outer_extents:
            return starts
        return [starts[0].add_offset(i * stride) for i in range(count)]

    def emit_tile(tile_pointers: list[Pointer], extents: Extents) -> None:
        *starts, target = tile_pointers
        if transposed_axis is not None:
            width = extents[transposed_axis]
            rows = get_lane_pointers(starts, (outer_extents | extents)[vector_axis])
            vectors = [access.load(code, row, code.itemsize, width) for row in rows]
            for i, column in enumerate(_transpose_vectors(vectors, width)):
                store_vector(
                    column, target.add_offset(i * result.strides[transposed_axis]), len(rows)
                )
        elif vector_axis in outer_extents:
            store_vector(access.load_lanes(code, starts), target, len(starts))
        else:
            for cell, count in iter_cells(extents, vector_axis, code.lanes):
                value = access.load(
                    code, locate_cell(starts[0], source.strides, cell), stride, count
                )
                store_vector(value, locate_cell(target, result.strides, cell), count)

    axes = []
    for axis in sorted(
        remaining_axes, key=lambda axis: (axis == vector_axis, axis == transposed_axis)
    ):
        tile = code.lanes if axis in (vector_axis, transposed_axis) else 1
        if axis == vector_axis and is_direct and not code.is_cold:
            count = -(-kernel.shape[axis] // code.lanes)
            tile *= count if count <= 8 else loops.choose_tile_size(count, 4)
        strides = [source.strides[axis]] * len(sources) + [result.strides[axis]]
        axes.append(Axis(axis, kernel.shape[axis], tile, strides))
    if not outer_extents:
        loops.choose_parallel_loop(code, axes, vector_axis)
    loops.emit_nest(code, axes, [*sources, destination], emit_tile)


def _transpose_vectors(rows: list[Vector], width: int) -> list[Vector]:
    """Return the first `width` columns of a square matrix of vectors, by recursive block swaps."""
    lanes = rows[0].code.lanes

    @functools.cache
    def swap_blocks(row: int, size: int) -> Vector | None:
        """Return `row` after blocks down to `size` have been swapped; None if it has no data."""
        if size == lanes:
            return rows[row] if row < len(rows) else None
        upper, lower = swap_blocks(row & ~size, 2 * size), swap_blocks(row | size, 2 * size)
        if upper is None or (lower is None and not row & size):
            return upper
        shift = row & size
        lane_indices = [lanes + i - size + shift if i & size else i + shift for i in range(lanes)]
        return shuffle_lanes(upper, lower or upper, lane_indices)

    return [column for i in range(width) if (column := swap_blocks(i, 1))]
