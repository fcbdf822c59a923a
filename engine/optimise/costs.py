"""The cost model: estimates in processor cycles, for layout selection and parallelisation."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..graph import Node
from ..index_maps import Shape, Stride
from ..ops import Op

NO_AXIS = -1  # the inner axis, and the vector axis, of a scalar


class OperandAccess(NamedTuple):
    """The properties of an operand that affect the cost."""

    array_shape: Shape
    strides: tuple[Stride, ...]
    user_count: int  # the number of users over which a transposed copy is amortised


class NodeSignature(NamedTuple):
    """The properties of a node that affect the cost, equal across unrolled loop iterations."""

    op: Op
    shape: Shape
    loop_shape: Shape  # includes the reduced axes
    write_strides: tuple[Stride, ...]
    reads: tuple[OperandAccess, ...]


def make_signature(node: Node, user_counts: Mapping[Node, int]) -> NodeSignature:
    op = node.op
    loop_shape = node.args[0].shape if op.is_reduction else node.loop_shape
    reads = [
        OperandAccess(operand.shape, index_map.strides, user_counts.get(operand, 1))
        for operand, index_map in (node.args[1:] if op.is_write else node.args)
    ]
    write_strides = node.region.strides[: len(loop_shape)] if op.is_write else ()
    return NodeSignature(op, node.shape, loop_shape, write_strides, tuple(reads))


def count_vectors(shape: Shape, axis: int, lanes: int) -> int:
    """Return the number of vectors that cover an array, when it is vectorised along `axis`."""
    if axis == NO_AXIS:
        return 1
    return math.prod(shape) // shape[axis] * -(-shape[axis] // lanes)


def choose_vector_axis(
    node: NodeSignature, inner_axis: int, operand_inner_axes: tuple[int, ...], lanes: int
) -> tuple[float, int]:
    """Return the lowest cost of `node` under the given layouts, and the loop axis to vectorise."""
    if node.op.is_input:
        last_axis = len(node.shape) - 1
        if inner_axis == last_axis:
            return count_vectors(node.shape, inner_axis, lanes), inner_axis
        return _estimate_transpose_cycles(node.shape, inner_axis, last_axis, lanes), inner_axis
    if node.op.is_reduction:
        candidates = [inner_axis] if node.shape else []
        candidates += range(len(node.shape), len(node.loop_shape))
    elif node.op.is_write and node.loop_shape:
        contiguous = [a for a, stride in enumerate(node.write_strides) if stride == (inner_axis, 1)]
        candidates = contiguous[-1:] or range(len(node.loop_shape))
    else:
        candidates = [inner_axis if node.loop_shape else NO_AXIS]
    return min(
        (_estimate_cycles(node, axis, inner_axis, operand_inner_axes, lanes), axis)
        for axis in candidates
    )


def _estimate_transpose_cycles(shape: Shape, from_axis: int, to_axis: int, lanes: int) -> float:
    return 15 + 1.5 * sum(count_vectors(shape, axis, lanes) for axis in (from_axis, to_axis))


def _estimate_cycles(
    node: NodeSignature,
    vector_axis: int,
    inner_axis: int,
    operand_inner_axes: tuple[int, ...],
    lanes: int,
) -> float:
    if vector_axis == NO_AXIS:
        return node.op.properties.cycles
    vector_count = count_vectors(node.loop_shape, vector_axis, lanes)
    element_count = math.prod(node.loop_shape)
    if node.op.is_reduction:
        # An operand that is broadcast along an axis of the result is loaded once per register tile.
        ndim, is_contraction = len(node.shape), len(node.reads) == 2
        is_reused = all(not all(step for _, step in read.strides[:ndim]) for read in node.reads)
        cycles = vector_count * (0.5 if is_reused or not is_contraction else 0.75)
        cycles += count_vectors(node.shape, inner_axis, lanes)
        if vector_axis >= ndim:  # each element of the result needs a horizontal reduction
            cycles += 20 + 1.5 * math.prod(node.shape)
    elif node.op.is_write:
        is_contiguous = node.write_strides[vector_axis] == (inner_axis, 1)
        cycles = vector_count if is_contiguous else 1.5 * element_count
    else:
        cycles = vector_count * node.op.properties.cycles
    for read, operand_inner_axis in zip(node.reads, operand_inner_axes, strict=True):
        axis, step = read.strides[vector_axis]
        if step and axis != operand_inner_axis:  # transpose the accessed part, or the whole array
            axes = zip(node.loop_shape, read.strides, strict=False)
            part = tuple([size if axis_step else 1 for size, (_, axis_step) in axes])
            part_cycles = 15 + 1.5 * (math.prod(part) / 4 + count_vectors(part, vector_axis, lanes))
            full = _estimate_transpose_cycles(read.array_shape, axis, operand_inner_axis, lanes)
            cycles += min(part_cycles, full / read.user_count)
        if step not in (0, 1):
            cycles += vector_count * (1.5 if step == 2 else lanes)
        if step and (node.op is Op.GATHER or node.op.is_write) and read is not node.reads[0]:
            cycles += 3 * element_count  # an index that differs between lanes is scalarised
    return cycles
