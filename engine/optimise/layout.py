"""Layout selection: the inner axis of each array, which is contiguous and therefore vectorised.

A layer of 5 units would fill only 5 of a vector's 16 lanes, so its batch axis should be inner. A
matrix product is fastest when its result and one operand have the same inner axis. Arrays that are
combined elementwise form a group with one layout, and a local search gives each group the layout
with the lowest estimated cost.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..graph import Node, Trace
from ..index_maps import Axes, Stride, match_axes
from ..ops import Op
from .costs import NodeSignature, choose_vector_axis, make_signature

type Membership = tuple[Node, Axes]  # a group's root, and the root's axis for each axis of a node
type Assignment = dict[Node, int]  # the inner axis of each root
# A node's signature, and the group memberships of the node and of each operand.
type CostTerm = tuple[NodeSignature, tuple[Membership, ...]]

_MAX_SEARCH_ROUNDS = 3
# Nodes of rank 0 or 1 have only one layout, so all nodes of each rank share a layout group.
_TRIVIAL_GROUPS: list[Membership] = [(Node(Op.EMPTY, ()), ()), (Node(Op.EMPTY, (2,)), (0,))]


@dataclass(frozen=True)
class Layout:
    """The layout decisions for the nodes of a program."""

    lanes: int
    inner_axis: dict[Node, int]  # the array axis that is contiguous in memory
    vector_axis: dict[Node, int]  # the vectorised loop axis of each non-source node
    cycles: dict[Node, float]  # the estimated cost of each non-source node


def choose_layout(
    weighted_traces: Sequence[tuple[Trace, float]], lanes: int, has_external_variables: bool
) -> Layout:
    """Choose layouts for traces that share their variables, each with its execution frequency.

    With `has_external_variables`, the variables are the caller's arrays, which are in C order.
    """
    traces = [trace for trace, _ in weighted_traces]
    nodes = [node for trace in traces for node in trace.nodes]
    pinned = _find_variable_nodes(traces) if has_external_variables else set()
    groups = _LayoutGroups(traces, pinned)
    memberships = {node: groups.find_group(node) for node in nodes}

    # Nodes with equal signatures and groups share one weighted term of the total cost.
    term_nodes: dict[CostTerm, list[Node]] = defaultdict(list)
    weights: dict[CostTerm, float] = defaultdict(float)
    for trace, frequency in weighted_traces:
        for term, members in _group_by_cost_term(trace, memberships).items():
            term_nodes[term] += members
            weights[term] += frequency * len(members)

    search = _LayoutSearch(weights, pinned, lanes)
    assignment = search.find_best(_make_initial_assignments(nodes, memberships))
    inner_axes = {node: _get_inner_axis(group, assignment) for node, group in memberships.items()}
    layout = Layout(lanes, inner_axes, {}, {})
    for term, members in term_nodes.items():
        cycles, vector_axis = search.evaluate_term(term, assignment)
        layout.cycles.update(dict.fromkeys(members, cycles))
        layout.vector_axis.update(dict.fromkeys(members, vector_axis))
    return layout


class _LayoutGroups:
    """A union-find structure over nodes, which also tracks how their axes correspond."""

    def __init__(self, traces: Sequence[Trace], pinned: set[Node]) -> None:
        self._pinned = pinned
        self._parents: dict[Node, Membership] = {}
        self._order = {node: index for trace in traces for index, node in enumerate(trace.nodes)}
        variables: dict[int, Node] = {}
        for trace in traces:
            for node in trace.nodes:
                if node.op is Op.VARIABLE:
                    first = variables.setdefault(node.index, node)
                    self._merge_groups(node, first, first.view.index_map.strides)
            for variable, (node, index_map) in trace.updates.items():
                self._merge_groups(variable, node, index_map.strides)
        for trace in traces:
            for node in trace.nodes:
                if node.op.is_write:
                    self._merge_write_operands(node)
                elif node.op.is_elementwise:
                    for operand, index_map in node.args:
                        self._merge_groups(node, operand, index_map.strides)

    def find_group(self, node: Node) -> Membership:
        if len(node.shape) < 2:
            return _TRIVIAL_GROUPS[len(node.shape)]
        root, axes = self._parents.get(node) or (node, tuple(range(len(node.shape))))
        while root in self._parents:
            root, parent_axes = self._parents[root]
            axes = tuple([parent_axes[axis] for axis in axes])
        if root is not node:
            self._parents[node] = root, axes
        return root, axes

    def _merge_write_operands(self, write: Node) -> None:
        array, value, *indices = write.args
        if array.node.op is not Op.EMPTY:
            self._merge_groups(write, array.node, array.index_map.strides)
        if not indices and (axes := match_axes(write.region.strides, len(write.shape))):
            strides = [value.index_map.strides[axes.index(axis)] for axis in sorted(axes)]
            self._merge_groups(write, value.node, tuple(strides))

    def _merge_groups(self, node: Node, other: Node, strides: tuple[Stride, ...]) -> None:
        """Merge the groups of `node` and `other`, if `strides` matches their axes one to one."""
        if len(strides) < 2 or not (axes := match_axes(strides, len(other.shape))):
            return
        if node in self._pinned or other in self._pinned:
            return
        (child, child_axes), (root, root_axes) = self.find_group(node), self.find_group(other)
        if child is not root:
            pairs = zip(child_axes, [root_axes[axis] for axis in axes], strict=True)
            if self._order[child] < self._order[root]:  # an early root keeps the paths short
                child, root, pairs = root, child, [pair[::-1] for pair in pairs]
            self._parents[child] = root, tuple([axis for _, axis in sorted(pairs)])


class _LayoutSearch:
    """Coordinate descent on the total cost, over the inner axis of each group."""

    def __init__(self, weights: dict[CostTerm, float], pinned: set[Node], lanes: int) -> None:
        self._weights = weights
        self._pinned_axes = {node: len(node.shape) - 1 for node in pinned}
        self._choose_vector_axis = functools.cache(
            functools.partial(choose_vector_axis, lanes=lanes)
        )
        self._root_terms: dict[Node, list[tuple[CostTerm, float]]] = defaultdict(list)
        for term, weight in weights.items():
            for root in {root: None for root, axes in term[1] if len(axes) > 1}:
                if root not in pinned:
                    self._root_terms[root].append((term, weight))

    def find_best(self, initial_assignments: Sequence[Assignment]) -> Assignment:
        """Descend from each of two initial assignments, and return the cheaper result."""
        first, second = candidates = [start | self._pinned_axes for start in initial_assignments]
        # Groups without a batch axis (e.g. weights) are first: their initial axis is arbitrary.
        roots = sorted(self._root_terms, key=lambda root: first[root] != second[root])
        for assignment in candidates:
            for _ in range(_MAX_SEARCH_ROUNDS):
                if not sum(self._improve_group(root, assignment) for root in roots):
                    break
        all_terms = list(self._weights.items())
        return min(candidates, key=lambda assignment: self._sum_costs(all_terms, assignment))

    def evaluate_term(self, term: CostTerm, assignment: Assignment) -> tuple[float, int]:
        """Return the cycles and the vector axis of `term` under `assignment`."""
        inner_axis, *operand_axes = [_get_inner_axis(group, assignment) for group in term[1]]
        return self._choose_vector_axis(term[0], inner_axis, tuple(operand_axes))

    def _improve_group(self, root: Node, assignment: Assignment) -> bool:
        """Assign `root` its cheapest inner axis, and return whether the assignment changed."""
        previous_axis, candidates = assignment[root], []
        for axis in range(len(root.shape)):
            assignment[root] = axis
            cost = self._sum_costs(self._root_terms[root], assignment)
            candidates.append((cost, axis != previous_axis, axis))
        _, is_changed, assignment[root] = min(candidates)
        return is_changed

    def _sum_costs(self, terms: list[tuple[CostTerm, float]], assignment: Assignment) -> float:
        return sum(weight * self.evaluate_term(term, assignment)[0] for term, weight in terms)


def _group_by_cost_term(
    trace: Trace, memberships: dict[Node, Membership]
) -> dict[CostTerm, list[Node]]:
    reads = Counter(arg.node for node in trace.nodes if node.op.is_reduction for arg in node.args)
    user_counts = {node: max(1, count // 2) for node, count in reads.items()}
    term_nodes = defaultdict(list)
    for node in trace.nodes:
        if not node.op.is_source:
            args = node.args[1:] if node.op.is_write else node.args
            groups = (memberships[node], *[memberships[arg.node] for arg in args])
            term_nodes[make_signature(node, user_counts), groups].append(node)
    return term_nodes


def _find_variable_nodes(traces: Sequence[Trace]) -> set[Node]:
    """Return the variables, and the nodes that may be computed in the variables' buffers."""
    nodes = set()
    for trace in traces:
        for variable, (node, _) in trace.updates.items():
            nodes |= {variable, node}
            while node.op.is_write:
                node = node.args[0].node
                nodes.add(node)
    return nodes


def _get_inner_axis(membership: Membership, assignment: Assignment) -> int:
    root, axes = membership
    return axes.index(assignment[root]) if len(axes) > 1 else len(axes) - 1


def _find_batch_axes(nodes: list[Node]) -> dict[Node, int]:
    """Propagate the batch axis from the inputs to the dependent nodes."""
    batch_axes: dict[Node, int] = {}
    for node in nodes:
        if node.op is Op.BATCH and node.batch.row_count > 1:
            batch_axes[node] = 0
        for operand_index, (operand, index_map) in enumerate(node.args):
            if operand not in batch_axes:
                continue
            for loop_axis, (axis, step) in enumerate(index_map.strides):
                if step and axis == batch_axes[operand]:
                    if node.op.is_write and operand_index and loop_axis < len(node.loop_shape):
                        batch_axes[node] = node.region.strides[loop_axis][0]
                    elif loop_axis < len(node.shape):
                        batch_axes[node] = loop_axis
    return batch_axes


def _make_initial_assignments(
    nodes: list[Node], memberships: dict[Node, Membership]
) -> tuple[Assignment, Assignment]:
    """Return assignments with the last non-batch axes inner, and with the batch axes inner."""
    batch_axes = _find_batch_axes(nodes)
    feature_inner: Assignment = {}
    batch_inner: Assignment = {}
    for node, (root, axes) in memberships.items():
        batch_axis = batch_axes.get(node)
        if len(axes) > 1 and (root not in feature_inner or batch_axis is not None):
            feature_inner[root] = axes[-2] if batch_axis == len(axes) - 1 else axes[-1]
            batch_inner[root] = feature_inner[root] if batch_axis is None else axes[batch_axis]
    return feature_inner, batch_inner
