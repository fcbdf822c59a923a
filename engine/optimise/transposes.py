"""Inserts a transposed copy wherever an operand's layout does not match its user's vector axis."""

import math

from ..graph import Node, Trace, View
from ..index_maps import BROADCAST, make_broadcast
from ..ops import Op
from .costs import NO_AXIS
from .layout import Layout


def insert_transposes(trace: Trace, layout: Layout) -> Trace:
    """Return `trace` with TRANSPOSE nodes. Entries for all new nodes are added to `layout`."""
    transposes: dict[tuple[View, int], Node] = {}

    def align_operand(operand: View, vector_axis: int) -> View:
        """Return an equal view of an array whose inner axis is traversed by `vector_axis`."""
        node, index_map = operand
        axis, step = BROADCAST if vector_axis == NO_AXIS else index_map.strides[vector_axis]
        if not step or axis == layout.inner_axis[node] or node.op is Op.EMPTY:
            return operand
        source = node.view
        strided_axes = tuple([a for a, (_, step) in enumerate(index_map.strides) if step])
        accessed = operand.select_axes(strided_axes)
        if 2 * math.prod(accessed.shape) <= math.prod(node.shape):  # copy only the accessed part
            source, index_map = accessed, make_broadcast(operand.shape, strided_axes)
            axis = strided_axes.index(vector_axis)
        if (source, axis) not in transposes:
            transposes[source, axis] = transpose = Node(Op.TRANSPOSE, source.shape, (source,))
            layout.inner_axis[transpose] = layout.vector_axis[transpose] = axis
            layout.cycles[transpose] = 15 + math.prod(transpose.shape) / 4
        return View(transposes[source, axis], index_map)

    def align_operands(node: Node, original: Node) -> Node:
        if not node.args:
            return node
        inner_axis, vector_axis = layout.inner_axis[original], layout.vector_axis[original]
        first, *others = node.args
        args = (
            align_operand(first, inner_axis if node.op.is_write else vector_axis),
            *[align_operand(operand, vector_axis) for operand in others],
        )
        if args != node.args:
            node = node.replace_args(args)
        layout.inner_axis[node], layout.vector_axis[node] = inner_axis, vector_axis
        layout.cycles[node] = layout.cycles[original]
        return node

    return trace.rewrite(align_operands)
