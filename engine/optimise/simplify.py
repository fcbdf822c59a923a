"""Algebraic simplification: peephole rules that merge a node with a single-use operand."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from ..builder import IRBuilder
from ..graph import Node, Trace, View
from ..ops import Op


def simplify_trace(trace: Trace) -> Trace:
    """Apply `_RULES`, and assign each updated variable a distinct node."""
    use_counts = Counter([arg.node for node in trace.nodes for arg in node.args])
    use_counts.update(value.node for value in trace.updates.values())

    def apply_rules(node: Node, original: Node) -> Node:
        if rule := _RULES.get(node.op):
            for operand_index, (operand, _) in enumerate(original.args):
                if use_counts[operand] == 1 and (replacement := rule(node, operand_index)):
                    return replacement
        elif node.op.is_write and node.args[1].node is node.args[0].node:
            # The value overlaps the destination. Copying it first allows an in-place write.
            array, value, *indices = node.args
            return node.replace_args([array, _make_elementwise(Op.COPY, value), *indices])
        return node

    return _isolate_updates(trace.rewrite(apply_rules))


def _fuse_contraction(node: Node, operand_index: int) -> Node | None:
    """Rewrite sum(a · b) as a two-operand sum, which does not materialise a · b."""
    product = node.args[operand_index]
    if len(node.args) > 1 or product.node.op is not Op.MULTIPLY:
        return None
    return node.replace_args(_get_factors(product))


def _push_scale_inward(node: Node, operand_index: int) -> Node | None:
    """Rewrite c · (x ⊗ d) as x ⊗ (c · d), and likewise scale only the values of a sparse array."""
    operand, scale = node.args[operand_index], node.args[1 - operand_index]
    if scale.node.shape:
        return None
    if _is_sparse(operand):
        zeros, value, *indices = operand.node.args
        scaled = _make_elementwise(Op.MULTIPLY, scale.node.view.broadcast(value.shape), value)
        return operand.node.replace_args([zeros, scaled, *indices])
    if operand.node.op is not Op.MULTIPLY:
        return None
    smaller, larger = sorted(_get_factors(operand), key=_count_distinct_elements)
    if not 1 < _count_distinct_elements(smaller) < math.prod(node.shape):
        return None
    return node.replace_args([_make_elementwise(Op.MULTIPLY, scale, smaller), larger])


def _scatter_sparse_operand(node: Node, operand_index: int) -> Node | None:
    """Rewrite dense ± sparse as an ADD_AT on the dense array, which visits only indexed rows."""
    sparse, dense = node.args[operand_index], node.args[1 - operand_index]
    if not _is_sparse(sparse) or (node.op is Op.SUBTRACT and operand_index == 0):
        return None
    _, value, *indices = sparse.node.args
    if node.op is Op.SUBTRACT:
        value = _make_elementwise(Op.NEGATIVE, value)
    return sparse.node.replace_args([dense, value, *indices])


#: A rule takes a node and the index of a single-use operand. It returns a replacement, or None.
_RULES: dict[Op, Callable[[Node, int], Node | None]] = {
    Op.SUM: _fuse_contraction,
    Op.MULTIPLY: _push_scale_inward,
    Op.ADD: _scatter_sparse_operand,
    Op.SUBTRACT: _scatter_sparse_operand,
}


def _make_elementwise(op: Op, *args: View) -> View:
    return IRBuilder().add_elementwise(op, *args)


def _get_factors(product: View) -> list[View]:
    return [factor.compose(product.index_map) for factor in product.node.args]


def _is_sparse(view: View) -> bool:
    """Return whether `view` is an array of zeros to which an ADD_AT was applied."""
    return view.node.op is Op.ADD_AT and view.is_identity and view.node.args[0].constant_value == 0


def _count_distinct_elements(view: View) -> int:
    axes = zip(view.shape, view.index_map.strides, strict=True)
    return math.prod(size for size, (_, step) in axes if step)


def _isolate_updates(trace: Trace) -> Trace:
    """Make each new value a computed node that no other variable shares, by inserting copies.

    The scheduler can then compute each new value directly into the buffer of its variable.
    """
    updates, claimed = dict(trace.updates), set()
    copies_after: dict[Node, list[Node]] = defaultdict(list)
    for variable, value in trace.updates.items():
        if value == variable.view:
            continue
        is_computed = bool(value.node.args)
        if not value.is_identity or not is_computed or value.node in claimed:
            copy = Node(Op.COPY, variable.shape, (value,))
            updates[variable] = copy.view
            copies_after[value.node if is_computed else trace.nodes[-1]].append(copy)
        claimed.add(value.node)
    nodes = [new for node in trace.nodes for new in (node, *copies_after.get(node, ()))]
    nodes.sort(key=lambda node: not node.op.is_source)  # variables then lead their layout groups
    return replace(trace, updates=updates, nodes=tuple(nodes))
