"""Reduction kernels: sums, maxima, and sums of products, which include all matrix products.

The vector axis is either an axis of the result or a reduced axis. In the second case, each
accumulator ends with a horizontal reduction. Unlike BLAS, the kernels never pack their operands,
because optimise/layout.py has already chosen their layout.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable

from ..optimise.kernels import Kernel, KernelKind, Operand
from . import access, loops
from .elementwise import emit_maximum
from .function_builder import FunctionBuilder, Pointer
from .loops import Cell, Extents, iter_cells, locate_cell
from .maps import can_fill_last_vector, emit_body
from .tiles import choose_register_tile
from .vectors import Vector, broadcast_constant, mask_first_lanes, select, shuffle_lanes

type Combine = Callable[[Vector, Vector], Vector]
_COMBINERS: dict[KernelKind, tuple[Combine, float]] = {
    KernelKind.SUM: (operator.add, -0.0),
    KernelKind.MAX: (emit_maximum, -math.inf),
}
_PIPELINE_DEPTH = 8  # independent additions that the processor can overlap


def emit_reduction(code: FunctionBuilder, kernel: Kernel, pointers: list[Pointer]) -> None:
    n_axes, operands = len(kernel.shape), kernel.operands
    is_horizontal = kernel.vector_axis >= n_axes
    inner_axis = kernel.vector_axis
    if is_horizontal:
        result_strides = operands[-1].strides
        inner_axis = min(range(n_axes), key=result_strides.__getitem__, default=-1)
    registers = code.lanes, code.target.register_count
    tile = list(choose_register_tile(kernel, inner_axis, *registers, code.cycles_per_line))

    # For cache reuse of the factor with the larger tile, the axes along which it is broadcast are
    # innermost.
    def count_tile_elements(factor: Operand) -> int:
        count = math.prod(itertools.compress(tile, factor.strides))
        return count * (code.lanes if factor.strides[kernel.vector_axis] else 1)

    larger_factor = max(operands[: kernel.factor_count], key=count_tile_elements)
    order = sorted(
        range(n_axes), key=lambda axis: (not larger_factor.strides[axis], axis == inner_axis)
    )
    shape = list(kernel.shape)
    if not is_horizontal:
        tile[inner_axis] *= code.lanes
        if can_fill_last_vector(code, kernel):
            shape[inner_axis] += -shape[inner_axis] % code.lanes
    axes = [loops.make_axis(axis, shape[axis], tile[axis], operands) for axis in order]

    def emit_tile(tile_pointers: list[Pointer], extents: Extents) -> None:
        accumulators = _emit_accumulation(
            code, kernel, tile_pointers[: kernel.factor_count], extents
        )
        if is_horizontal:
            _store_horizontal_sums(
                code, kernel, tile_pointers[-1], extents, accumulators, inner_axis
            )
        else:
            _emit_epilogue(code, kernel, tile_pointers, extents, accumulators)

    loops.choose_parallel_loop(code, axes, kernel.vector_axis)
    loops.emit_nest(code, axes, pointers, emit_tile)


def _emit_accumulation(
    code: FunctionBuilder, kernel: Kernel, pointers: list[Pointer], extents: Extents
) -> list[tuple[Cell, Vector]]:
    """Reduce one tile, and return the accumulator for each of its cells."""
    factors, vector_axis = kernel.operands[: kernel.factor_count], kernel.vector_axis
    combine, identity = _COMBINERS[kernel.kind]

    # The factor with fewer loads stays in registers, and the other factor is streamed.
    def count_loads(factor: Operand) -> int:
        strided_extents = {axis: size for axis, size in extents.items() if factor.strides[axis]}
        return len(list(iter_cells(strided_extents, vector_axis, code.lanes)))

    streamed_factor = max(factors, key=count_loads)
    order = sorted(extents, key=lambda axis: not streamed_factor.strides[axis])
    tile = list(iter_cells({axis: extents[axis] for axis in order}, vector_axis, code.lanes))

    n_axes = len(kernel.shape)
    reduced_sizes = dict(enumerate(kernel.reduction_shape, n_axes))

    def rank_axis(axis: int) -> tuple[bool, int]:
        return axis == vector_axis, -max(abs(factor.strides[axis]) for factor in factors)

    *outer_axes, innermost = sorted(reduced_sizes, key=rank_axis)
    unit = code.lanes if innermost == vector_axis else 1
    count = -(-reduced_sizes[innermost] // unit)
    # A small tile uses several partial accumulators, to hide the latency of the additions.
    max_partials = min(
        _PIPELINE_DEPTH // len(tile), math.prod(reduced_sizes.values()) // (2 * unit)
    )
    partial_count = 1 if code.is_cold else max(1, min(max_partials, count))
    unrolled = count if count * len(tile) <= 32 and not code.is_cold else partial_count
    axes = [loops.make_axis(axis, reduced_sizes[axis], 1, factors) for axis in outer_axes]
    axes.append(loops.make_axis(innermost, reduced_sizes[innermost], unrolled * unit, factors))
    carried = [broadcast_constant(code, identity).name] * (partial_count * len(tile))

    def emit_tile(tile_pointers: list[Pointer], reduced_extents: Extents) -> None:
        steps = iter_cells({innermost: reduced_extents[innermost]}, vector_axis, code.lanes)
        for iteration, (step, reduced_lane_count) in enumerate(steps):
            first_index = iteration % partial_count * len(tile)
            for index, (cell, result_lane_count) in enumerate(tile, first_index):
                count = reduced_lane_count if innermost == vector_axis else result_lane_count
                cell_pointers = loops.locate_operands(tile_pointers, factors, cell | step)
                terms = [
                    access.load(code, pointer, factor.strides[vector_axis], count)
                    for pointer, factor in zip(cell_pointers, factors, strict=True)
                ]
                old = Vector(code, carried[index])
                new = combine(old, functools.reduce(operator.mul, terms))
                if innermost == vector_axis and count < code.lanes:
                    new = select(mask_first_lanes(code, count), new, old)
                carried[index] = new.name

    loops.emit_nest(code, axes, pointers, emit_tile, carried)
    accumulators = []
    for index, (cell, _) in enumerate(tile):
        parts = [Vector(code, name) for name in carried[index :: len(tile)]]
        while len(parts) > 1:
            parts = [*parts[2:], combine(parts[0], parts[1])]
        accumulators.append((cell, parts[0]))
    return accumulators


def _emit_epilogue(
    code: FunctionBuilder,
    kernel: Kernel,
    pointers: list[Pointer],
    extents: Extents,
    accumulators: list[tuple[Cell, Vector]],
) -> None:
    """Apply the kernel's elementwise body to each accumulator of a tile."""
    for cell, accumulator in accumulators:
        cell_pointers = loops.locate_operands(pointers, kernel.operands, cell)
        count = min(code.lanes, extents[kernel.vector_axis] - cell[kernel.vector_axis])
        emit_body(code, kernel, cell_pointers, count, accumulator)


def _store_horizontal_sums(
    code: FunctionBuilder,
    kernel: Kernel,
    tile_pointer: Pointer,
    extents: Extents,
    accumulators: list[tuple[Cell, Vector]],
    inner_axis: int,
) -> None:
    """Reduce the accumulators horizontally, several tile rows at a time, and store each row."""
    result, width = kernel.operands[-1], extents.get(inner_axis, 1)
    accumulators.sort(
        key=lambda pair: [pair[0][axis] for axis in sorted(extents, key=inner_axis.__eq__)]
    )
    may_overrun = result.is_padded and (inner_axis < 0 or width == kernel.shape[inner_axis])
    chunk_size = code.lanes // width * width
    for first in range(0, len(accumulators), chunk_size):
        chunk = accumulators[first : first + chunk_size]
        reduced = _reduce_horizontally([vector for _, vector in chunk], _COMBINERS[kernel.kind][0])
        for start in range(0, len(chunk), width):
            lane_indices = [(start + lane) % code.lanes for lane in range(code.lanes)]
            row = shuffle_lanes(reduced, reduced, lane_indices) if start else reduced
            pointer = locate_cell(tile_pointer, result.strides, chunk[start][0])
            access.store(code, row, pointer, code.itemsize, code.lanes if may_overrun else width)


def _reduce_horizontally(vectors: list[Vector], combine: Combine) -> Vector:
    """Return a vector whose lane i is the reduction of all lanes of `vectors[i]`.

    Each round combines adjacent lanes and halves the number of vectors: first within each 16-byte
    group, where shuffles are cheapest, and then between the groups.
    """
    code, is_single_vector = vectors[0].code, len(vectors) == 1
    lanes, group = code.lanes, 16 // code.itemsize
    within = [
        start + side * lanes + 2 * pair
        for start in range(0, lanes, group)
        for side in (0, 1)
        for pair in range(group // 2)
    ]
    between = [2 * start + lane for start in range(0, lanes, group) for lane in range(group)]
    rounds = [(within, 1)] * (group.bit_length() - 1)
    rounds += [(between, group)] * ((lanes // group).bit_length() - 1)
    for evens, distance in rounds:
        odds = [index + distance for index in evens]
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[-1])
        vectors = [combine(shuffle_lanes(a, b, evens), shuffle_lanes(a, b, odds)) for a, b in pairs]
    vectors[0].is_uniform = is_single_vector
    return vectors[0]
