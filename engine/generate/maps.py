"""Map kernels, which apply a body of elementwise operations to each element."""

import math

from ..ops import Op
from ..optimise.costs import NO_AXIS
from ..optimise.kernels import ARENA, Instruction, Kernel, Operand
from . import access, loops
from .elementwise import ELEMENTWISE_EMITTERS
from .function_builder import FunctionBuilder, Pointer
from .loops import Axis, Extents, iter_cells, locate_cell
from .parallel import list_stores
from .vectors import Vector, mask_first_lanes

# Instruction limits for a fully unrolled kernel and for an unrolled loop body, respectively.
_MAX_UNROLLED_INSTRUCTIONS, _MAX_ITERATION_INSTRUCTIONS = 100, 32


def _estimate_instruction_count(kernel: Kernel) -> float:
    """Return the approximate number of machine instructions of the body, for one vector."""
    return sum(2 * instruction.op.properties.cycles for instruction in kernel.body)


def emit_map(code: FunctionBuilder, kernel: Kernel, pointers: list[Pointer]) -> None:
    shape, vector_axis, operands = list(kernel.shape), kernel.vector_axis, kernel.operands
    units = [code.lanes if axis == vector_axis else 1 for axis in range(len(shape))]
    counts = [-(-size // unit) for size, unit in zip(shape, units, strict=True)]
    has_full_vectors = can_fill_last_vector(code, kernel)
    if has_full_vectors:
        shape[vector_axis] = counts[vector_axis] * code.lanes

    # The vector axis is innermost, and the other axes follow the result's memory order.
    result_strides = operands[kernel.body[-1].operand_index].strides
    order = sorted(
        range(len(shape)), key=lambda axis: (axis == vector_axis, -abs(result_strides[axis]))
    )
    body_size = _estimate_instruction_count(kernel) * (
        1 if has_full_vectors or _is_contiguous(code, kernel) else code.lanes
    )
    unroll_budget = 1 if code.is_cold else int(_MAX_ITERATION_INSTRUCTIONS / body_size)
    if math.prod(counts) * body_size <= _MAX_UNROLLED_INSTRUCTIONS and not code.is_cold:
        unroll_budget = math.prod(counts)
    axes = []
    for axis in reversed(order):
        tile = counts[axis]
        if tile > 1.5 * unroll_budget:
            tile = loops.choose_tile_size(tile, min(unroll_budget, 4))
        unroll_budget = unroll_budget // tile if tile == counts[axis] else 0
        axes.insert(0, loops.make_axis(axis, shape[axis], tile * units[axis], operands))

    def emit_tile(tile_pointers: list[Pointer], extents: Extents) -> None:
        for cell, count in iter_cells(extents, vector_axis, code.lanes):
            emit_body(code, kernel, loops.locate_operands(tile_pointers, operands, cell), count)

    _load_invariants(code, kernel, pointers, axes)
    loops.choose_parallel_loop(code, axes, vector_axis)
    loops.emit_nest(code, axes, pointers, emit_tile)


def _is_contiguous(code: FunctionBuilder, kernel: Kernel) -> bool:
    if kernel.vector_axis == NO_AXIS:
        return True
    return all(
        operand.strides[kernel.vector_axis] in (0, code.itemsize) for operand in kernel.operands
    )


def can_fill_last_vector(code: FunctionBuilder, kernel: Kernel) -> bool:
    """Whether the kernel may process a partial last vector as a full one, using the padding."""
    is_padded = all(store.is_padded and not store.indexed_axes for store in list_stores(kernel))
    if any(instruction.op is Op.CHECK_FINITE for instruction in kernel.body):
        return False  # the padding may hold NaNs
    if kernel.vector_axis == NO_AXIS or not is_padded or not _is_contiguous(code, kernel):
        return False
    return all(
        operand.base_index == ARENA or not operand.strides[kernel.vector_axis]
        for operand in kernel.operands
    )


def _load_invariants(
    code: FunctionBuilder, kernel: Kernel, pointers: list[Pointer], axes: list[Axis]
) -> None:
    """Hoist the loop-invariant loads out of the loops."""
    looped = [axis.axis_index for axis in axes if axis.tile < axis.size]
    unrolled = {axis.axis_index: axis.size for axis in axes if axis.tile >= axis.size}
    for instruction in kernel.body:
        if looped and instruction.op is Op.LOAD and not instruction.args:
            operand = kernel.operands[instruction.operand_index]
            if not any(operand.strides[axis] for axis in looped):
                start = pointers[instruction.operand_index]
                stride = _get_lane_stride(operand, kernel.vector_axis)
                for cell, count in iter_cells(unrolled, kernel.vector_axis, code.lanes):
                    access.load(code, locate_cell(start, operand.strides, cell), stride, count)


def emit_body(
    code: FunctionBuilder,
    kernel: Kernel,
    pointers: list[Pointer],
    count: int,
    accumulator: Vector | None = None,
) -> None:
    """Emit the kernel's body for one vector with `count` active lanes."""
    values: list[Vector] = []
    for instruction in kernel.body:
        args = [values[index] for index in instruction.args]
        if instruction.op in ELEMENTWISE_EMITTERS:
            values.append(ELEMENTWISE_EMITTERS[instruction.op](*args))
        elif instruction.op is Op.CHECK_FINITE:
            _emit_finite_check(code, args[0], pointers[instruction.operand_index], count)
            values.append(args[0])
        elif accumulator and instruction.op is Op.ACCUMULATOR:
            values.append(accumulator)
        else:
            start = pointers[instruction.operand_index]
            values.append(_emit_access(code, kernel, instruction, start, args, count))


def _emit_finite_check(
    code: FunctionBuilder, value: Vector, flag: Pointer, lane_count: int
) -> None:
    """Set `flag` to 1 if any of the first `lane_count` lanes of `value` is NaN or infinite."""
    mask = ~(abs(value) < math.inf)
    if lane_count < code.lanes:
        mask &= mask_first_lanes(code, lane_count)
    with code.emit_if(mask.reduce_any(), [], is_unlikely=True):  # threads may race to set the flag
        address = code.emit_address(flag)
        code.lines.append(f"store atomic {code.scalar_type} 1.0, ptr {address} monotonic, align 8")


def _emit_access(
    code: FunctionBuilder,
    kernel: Kernel,
    instruction: Instruction,
    start: Pointer,
    args: list[Vector],
    count: int,
) -> Vector:
    """Emit a load, or a store of the first of `args`. The remaining arguments are indices."""
    operand = kernel.operands[instruction.operand_index]
    stride, is_store = _get_lane_stride(operand, kernel.vector_axis), instruction.op.is_write
    indices = args[1:] if is_store else args
    is_vector = all(index.is_uniform for index in indices)
    if instruction.op is Op.ADD_AT and stride != code.itemsize:
        is_vector = False
    lane_pointers = [start.add_offset(lane * stride) for lane in range(1 if is_vector else count)]
    for index, (size, step) in zip(indices, operand.indexed_axes, strict=True):
        lane_pointers = access.apply_index(code, lane_pointers, index, size, step)

    if not is_store and is_vector:
        return access.load(code, lane_pointers[0], stride, count)
    if not is_store:
        return access.load_lanes(code, lane_pointers)
    value = args[0]
    if not is_vector:
        access.store_lanes(code, value, lane_pointers, accumulate=instruction.op is Op.ADD_AT)
        return value
    if instruction.op is Op.ADD_AT:
        value = access.load(code, lane_pointers[0], stride, count) + value
    if operand.is_padded:
        stride, count = code.itemsize, code.lanes
    access.store(code, value, lane_pointers[0], stride, count)
    return value


def _get_lane_stride(operand: Operand, vector_axis: int) -> int:
    return 0 if vector_axis == NO_AXIS else operand.strides[vector_axis]
