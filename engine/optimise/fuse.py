"""Loop fusion: one loop for a chain of elementwise operations, or for a reduction and its epilogue.

The nodes are visited in reverse order. Each node joins the loop of its earliest user, if that
loop reads it elementwise.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass, field

from ..graph import Node, Trace
from ..index_maps import Axes, IndexMap, get_permutation, make_identity, memoise
from ..ops import Op
from .costs import NO_AXIS, count_vectors
from .layout import Layout

_MAX_LOOP_NODES = 32
# An epilogue is fused with its reduction if it is within the cycle limit or the vector limit.
_MAX_EPILOGUE_CYCLES, _MAX_EPILOGUE_VECTORS = 4, 6
_get_order = operator.attrgetter("order")


@dataclass(eq=False)
class FusedLoop:
    """Nodes that one kernel computes. The loop has the iteration space of `root`, its last node."""

    root: Node
    order: int  # the index of `root` in the trace
    #: The nodes in reverse order, each with the loop axis for each of its own axes.
    members: dict[Node, Axes] = field(default_factory=dict)
    reduction: Node | None = None  # the single reduction that is, or may become, a member

    def get_written_region(self, member: Node) -> IndexMap:
        """Return the elements of its own array that `member` writes, in the loop's axis order."""
        region = member.region if member.op.is_write else make_identity(member.shape)
        return permute_to_loop(region, self.members[member])


def fuse_loops(trace: Trace, layout: Layout) -> list[FusedLoop]:
    """Partition the computed nodes of `trace` into loops, returned in execution order."""
    users: dict[Node, list[tuple[Node, int]]] = defaultdict(list)  # (user, operand index)
    overwriters = {old: new.node for old, new in trace.updates.items() if new.node is not old}
    for node in trace.nodes:
        for operand_index, (operand, _) in enumerate(node.args):
            users[operand].append((node, operand_index))
        if node.op.is_write:
            overwriters[node.args[0].node] = node
    node_loops: dict[Node, FusedLoop] = {}

    def map_axes_to_loop(node: Node, loop: FusedLoop) -> Axes | None:
        """Return the loop axis for each axis of `node`, or None unless it is read elementwise."""
        mappings = set()
        for user, operand_index in users[node]:
            if node_loops[user] is not loop:
                continue
            axes = get_permutation(user.args[operand_index].index_map, node.shape)
            is_value_or_index = operand_index > 0 and not user.op.is_reduction
            if axes is None or not (user.op.is_elementwise or is_value_or_index):
                return None
            mappings.add(tuple([loop.members[user][axes.index(a)] for a in range(len(axes))]))
        axes, vector_axis = mappings.pop(), layout.vector_axis[node]
        is_aligned = vector_axis == NO_AXIS or (
            vector_axis < len(axes) and axes[vector_axis] == layout.vector_axis[loop.root]
        )
        return axes if is_aligned and not mappings else None

    def prevents_in_place_update(node: Node, loop: FusedLoop, axes: Axes) -> bool:
        """Return whether `node`, in `loop`, would read an operand after it could be overwritten."""
        for operand_index, (operand, index_map) in enumerate(node.args):
            writer = overwriters.get(operand)
            if writer is None or writer is node or writer not in node_loops or not operand.shape:
                continue
            if node_loops[writer] is loop:
                if node.op.is_reduction or (node.op is Op.GATHER and operand_index == 0):
                    return True
                if permute_to_loop(index_map, axes) != loop.get_written_region(writer):
                    return True
            elif node_loops[writer].order < loop.order and operand.op is not Op.CONSTANT:
                return True
        return False

    def find_fusable_reduction(node: Node) -> Node | None:
        """Return `node` if it is a reduction, or else the last operand whose epilogue it can be."""
        if node.op.is_reduction:
            return node
        candidates = [
            operand
            for operand, _ in node.args
            if operand.op.is_reduction
            and len(users[operand]) == 1
            and layout.vector_axis[operand] < len(operand.shape)
        ]
        return max(candidates, key=node_indices.__getitem__) if candidates else None

    loops, node_indices = [], {node: index for index, node in enumerate(trace.nodes)}
    for node, order in reversed(node_indices.items()):
        op = node.op
        if op.is_source:
            continue
        loop = min([node_loops[user] for user, _ in users[node]], key=_get_order, default=None)
        reduction, axes = find_fusable_reduction(node), None
        is_fusable = op.is_elementwise or op.is_reduction or op is Op.GATHER
        if loop and is_fusable and len(loop.members) < _MAX_LOOP_NODES:
            can_join = reduction is None or loop.reduction in (None, reduction)
            if can_join and (not op.is_reduction or _is_cheap_epilogue(loop, layout)):
                axes = map_axes_to_loop(node, loop)
        if loop is None or axes is None or prevents_in_place_update(node, loop, axes):
            loop, axes = FusedLoop(node, order), tuple(range(len(node.loop_shape)))
            loops.append(loop)
        node_loops[node] = loop
        loop.members[node] = axes
        loop.reduction = loop.reduction or reduction
    return loops[::-1]


def _is_cheap_epilogue(loop: FusedLoop, layout: Layout) -> bool:
    """Return whether the members of `loop` are cheap enough to be the epilogue of a reduction.

    An epilogue is emitted once per accumulator register, and its constants occupy registers too.
    """
    cycles = sum(node.op.properties.cycles for node in loop.members)
    vector_count = count_vectors(loop.root.loop_shape, layout.vector_axis[loop.root], layout.lanes)
    return cycles <= _MAX_EPILOGUE_CYCLES or vector_count <= _MAX_EPILOGUE_VECTORS


@memoise
def permute_to_loop(index_map: IndexMap, loop_axes: Axes) -> IndexMap:
    """Reorder the leading axes of a member's `index_map` into the axis order of its loop."""
    leading_axes = [loop_axes.index(axis) for axis in range(len(loop_axes))]
    return index_map.select_axes([*leading_axes, *range(len(loop_axes), len(index_map.shape))])
