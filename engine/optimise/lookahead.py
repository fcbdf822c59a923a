"""Lookahead: processes a wide first layer at batch size 1 in blocks of several steps.

Each step reads all of a matrix W for x @ W, and rewrites all of it to add xᵀ @ d, so it is bound by
cache bandwidth. However, the rows X of the following steps are known. If the update is linear, as
under SGD, then throughout a block of steps

    W = c · W₀ + Xᵀ @ D

for a scalar c and a matrix D with one row per step. A block is therefore computed as:

    before:     H = X @ W₀     G = X @ Xᵀ     c = 1     D = 0
    in step t:  x @ W is c · H[t] + G[t] @ D;  the update is applied to c and D instead of W
    after:      W = c · W₀ + Xᵀ @ D

This only reorders the sum, and W is accessed twice per block, in compute-bound matrix products. A
momentum buffer is a second such matrix; each matrix then has a coefficient c for each initial one.
"""

import functools
import itertools
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from ..builder import IRBuilder
from ..graph import FIRST_INTERNAL_VARIABLE, Node, Trace, View
from ..index_maps import BROADCAST, get_permutation, make_broadcast
from ..ops import BatchParams, Op

BLOCK_LENGTH = 8  # steps per block; in a longer block, X @ Xᵀ costs more than lookahead saves
_MIN_INPUTS, _MIN_VECTORS = 32, 96  # minimum size of the weight matrix for lookahead to be faster


@dataclass(frozen=True)
class _LinearLayer:
    """A subgraph that matches the pattern of the module docstring."""

    row: Node  # the input row x
    forward: Node  # the forward product x @ W
    outer_product: Node  # the weight update x ⊗ d
    delta: View  # the vector d of the outer product
    matrices: list[Node]  # the linearly updated variables, with W first
    input_axes: dict[Node, int]  # the axis that x indexes, for each node of the linear update


def apply_lookahead(trace: Trace, lanes: int) -> tuple[Trace, Trace, Trace] | None:
    """Return the new step, and the prologue and epilogue of a block; None if no layer matches."""
    for node in trace.nodes:
        if node.op is Op.SUM and (layer := _match_layer(node, trace, lanes)):
            builder = _BlockBuilder(layer, trace)
            return builder.build_step(), builder.build_prologue(), builder.build_epilogue()
    return None


def _match_layer(forward: Node, trace: Trace, lanes: int) -> _LinearLayer | None:
    if len(forward.args) != 2 or len(forward.args[0].shape) != 2 or len(forward.shape) != 1:
        return None
    row, weight = sorted(forward.args, key=lambda arg: arg.node.op is not Op.BATCH)
    n_out, n_in = weight.shape
    weight_axes = get_permutation(weight.index_map, weight.node.shape)
    is_single_row = row.node.op is Op.BATCH and row.node.batch.row_count == 1
    is_row_read_fully = row.node.shape == (n_in,) and row.index_map.strides == (BROADCAST, (0, 1))
    if not (is_single_row and is_row_read_fully and weight_axes):
        return None
    is_wide = n_in >= _MIN_INPUTS and n_in * math.ceil(n_out / lanes) >= _MIN_VECTORS
    if weight.node not in trace.updates or not is_wide:
        return None

    # The new value of W must be a linear combination of variables and of one outer product.
    input_axes: dict[Node, int] = {}
    outer_products, matrices, stack = {}, [], [(weight.node.view, weight_axes[1])]
    while stack:
        (node, index_map), axis = stack.pop()
        axes = get_permutation(index_map, node.shape)
        if not axes or input_axes.get(node, axes[axis]) != axes[axis]:
            return None
        if node in input_axes:
            continue
        input_axes[node] = axis = axes[axis]
        if node.op is Op.VARIABLE:
            matrices.append(node)
            stack.append((trace.updates[node], axis))
        elif delta := _match_outer_product(node, row.node, axis):
            outer_products[node] = delta
        elif terms := _get_linear_terms(node):
            stack += [(term, axis) for term in terms]
        else:
            return None
    users = {node for node in trace.nodes if any(arg.node in input_axes for arg in node.args)}
    updated = {variable for variable, value in trace.updates.items() if value.node in input_axes}
    has_other_uses = users - input_axes.keys() != {forward} or updated != set(matrices)
    if len(outer_products) != 1 or has_other_uses:
        return None
    if not all(_depends_on(trace.updates[matrix].node, matrix, input_axes) for matrix in matrices):
        return None
    return _LinearLayer(row.node, forward, *outer_products.popitem(), matrices, input_axes)


def _depends_on(node: Node, matrix: Node, linear_nodes: Container[Node]) -> bool:
    terms = [arg.node for arg in node.args if arg.node in linear_nodes]
    return node is matrix or any(_depends_on(term, matrix, linear_nodes) for term in terms)


def _match_outer_product(node: Node, row: Node, input_axis: int) -> View | None:
    """Return d if `node` is the outer product of `row` and a vector d."""
    if node.op is Op.MULTIPLY:
        for first, second in node.args, node.args[::-1]:
            is_row = first == View(row, make_broadcast(node.shape, (input_axis,)))
            if is_row and second.index_map.strides[input_axis] == BROADCAST:
                return second.select_axes([1 - input_axis])
    return None


def _get_linear_terms(node: Node) -> list[View]:
    """Return the matrices that `node` sums or scales, or an empty list if it is not linear."""
    terms = [arg for arg in node.args if arg.node.shape]
    if node.op is Op.MULTIPLY or (node.op is Op.DIVIDE and node.args[0] in terms):
        return terms if len(terms) == 1 else []
    return terms if node.op.properties.is_additive and len(terms) == len(node.args) else []


class _BlockBuilder:
    """Builds the three traces, which share X, G, H, D and c as internal variables."""

    def __init__(self, layer: _LinearLayer, trace: Trace) -> None:
        self._layer, self._trace, self._builder = layer, trace, IRBuilder()
        self._variable_indices = itertools.count(FIRST_INTERNAL_VARIABLE, -1)
        n_out, n_in = layer.forward.args[0].shape
        self._zero, self._one = self._builder.add_scalar(0), self._builder.add_scalar(1)
        self._x = self._add_variable(BLOCK_LENGTH, n_in)
        self._g = self._add_variable(BLOCK_LENGTH, BLOCK_LENGTH)
        self._h = {matrix: self._add_variable(BLOCK_LENGTH, n_out) for matrix in layer.matrices}
        self._d = {matrix: self._add_variable(BLOCK_LENGTH, n_out) for matrix in layer.matrices}
        # _c[j][i] is the coefficient, in matrix i, of the initial value of matrix j. It is absent
        # if it is always 0, and a constant if it is always 1. The loop iterates to a fixed point.
        self._c = {j: {j: self._one} for j in layer.matrices}
        for _, coefficients in itertools.product(layer.matrices, self._c.values()):
            for i, new in self._apply_update(coefficients).items():
                if new != coefficients.get(i) and coefficients.get(i, self._one) == self._one:
                    coefficients[i] = self._add_variable()

    def build_prologue(self) -> Trace:
        params = BatchParams(self._layer.row.batch.table_index, BLOCK_LENGTH)
        rows = self._builder.add_source(Op.BATCH, self._x.shape, params)
        updates = {self._x.node: rows, self._g.node: self._matmul(rows, rows.select_axes([1, 0]))}
        for j, coefficients in self._c.items():
            updates[self._h[j].node] = self._matmul(rows, self._move_input_axis_first(j.view, j))
            updates[self._d[j].node] = self._zero.broadcast(self._d[j].shape)
            for i, coefficient in coefficients.items():
                if coefficient != self._one:
                    updates[coefficient.node] = self._one if i is j else self._zero
        return self._build_trace(Trace(self._trace.dtype, {}), updates)

    def build_step(self) -> Trace:
        layer, builder = self._layer, self._builder
        shape = self._d[layer.matrices[0]].shape
        step_index = builder.add_source(Op.BLOCK_STEP, ())
        row_indices = builder.add_constant(np.arange(BLOCK_LENGTH, dtype=float)[:, None])
        is_current_row = builder.add_elementwise(
            Op.EQUAL, row_indices.broadcast(shape), step_index.broadcast(shape)
        )
        delta = builder.add_elementwise(Op.MULTIPLY, is_current_row, layer.delta.broadcast(shape))
        updates = {old: new for old, new in self._trace.updates.items() if old not in self._d}
        for matrix, new in self._apply_update({**self._d, layer.outer_product: delta}).items():
            updates[self._d[matrix].node] = new
        for coefficients in self._c.values():
            for i, new in self._apply_update(coefficients).items():
                if coefficients[i] != self._one:
                    updates[coefficients[i].node] = new
        step = self._build_trace(self._trace, updates)
        forward = Node(Op.COPY, layer.forward.shape, (self._build_forward(step_index),))
        return step.rewrite(lambda node, original: forward if original is layer.forward else node)

    def build_epilogue(self) -> Trace:
        updates = {}
        for i in self._layer.matrices:
            total = self._matmul(self._x.select_axes([1, 0]), self._d[i])
            for j, coefficients in self._c.items():
                if i in coefficients:
                    initial = self._move_input_axis_first(j.view, j)
                    total = self._add_scaled(total, coefficients[i], initial)
            updates[i] = self._move_input_axis_first(total, i)
        return self._build_trace(Trace(self._trace.dtype, {}), updates)

    def _build_forward(self, step_index: View) -> View:
        """Return c · H[t] + G[t] @ D, which replaces x @ W."""

        def gather_row(matrix: View) -> View:
            index = step_index.broadcast(matrix.shape[1:])
            return self._builder.add_gather(matrix.select_axes([1, 0]), index)

        weight = self._layer.matrices[0]
        d_transposed = self._d[weight].select_axes([1, 0])
        g_row = gather_row(self._g).broadcast(d_transposed.shape)
        total = self._builder.add_reduction(Op.SUM, 1, g_row, d_transposed)
        for j, coefficients in self._c.items():
            if weight in coefficients:
                total = self._add_scaled(total, coefficients[weight], gather_row(self._h[j]))
        return total

    def _build_trace(self, base: Trace, updates: dict[Node, View]) -> Trace:
        return base.replace_updates(updates, [*self._trace.nodes, *self._builder.nodes])

    def _apply_update(self, inputs: Mapping[Node, View]) -> dict[Node, View]:
        """Apply the step's linear update to `inputs` instead of the matrices. Absent means zero."""

        @functools.cache
        def evaluate_node(node: Node) -> View | None:
            if node.op is Op.VARIABLE or node is self._layer.outer_product:
                return inputs.get(node)
            terms = [evaluate_node(arg) if arg.shape else arg.view for arg, _ in node.args]
            nonzero = [term for term in terms if term is not None]
            if len(nonzero) == len(terms):
                shape = max(term.shape for term in nonzero)
                args = [term.broadcast(shape) for term in nonzero]
                return self._builder.add_elementwise(node.op, *args)
            if not nonzero or not node.op.properties.is_additive:
                return None
            if node.op is Op.SUBTRACT and terms[0] is None:
                return self._builder.add_elementwise(Op.NEGATIVE, nonzero[0])
            return nonzero[0]

        updates = self._trace.updates
        values = {matrix: evaluate_node(updates[matrix].node) for matrix in self._layer.matrices}
        return {matrix: value for matrix, value in values.items() if value is not None}

    def _move_input_axis_first(self, view: View, matrix: Node) -> View:
        return view.select_axes([1, 0]) if self._layer.input_axes[matrix] else view

    def _add_scaled(self, total: View, coefficient: View, term: View) -> View:
        if coefficient != self._one:
            scale = coefficient.broadcast(term.shape)
            term = self._builder.add_elementwise(Op.MULTIPLY, scale, term)
        return self._builder.add_elementwise(Op.ADD, total, term)

    def _matmul(self, left: View, right: View) -> View:
        shape = (left.shape[0], right.shape[1], left.shape[1])
        factors = (
            left.compose(make_broadcast(shape, (0, 2))),
            right.compose(make_broadcast(shape, (2, 1))),
        )
        return self._builder.add_reduction(Op.SUM, 2, *factors)

    def _add_variable(self, *shape: int) -> View:
        return self._builder.add_source(Op.VARIABLE, shape, next(self._variable_indices))
