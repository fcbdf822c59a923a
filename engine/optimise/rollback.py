"""Finiteness checks and a rollback log, for single-step programs.

A step must not commit a NaN or an infinity to one of `Trace.finite_variables`. Checking before the
commit would take a second pass over the weights. Instead, the loop that updates a variable in
place also checks each new element and saves the old value to a backup. If a check fails, the driver
runs the rollback trace, which restores every variable from its backup.

For a sparse update, such as that of an embedding table, only the written elements are checked and
saved.
"""

import math
from collections import defaultdict

from ..builder import IRBuilder
from ..graph import FIRST_INTERNAL_VARIABLE, Node, Trace, View
from ..ops import Op


def add_rollback(trace: Trace) -> tuple[Trace, Trace]:
    """Return the simplified `trace` with checks and backups, and the trace that reverts it."""
    log = _RollbackLog()
    modified = [v for v, new in trace.updates.items() if v.index >= 0 and new != v.view]
    sparse = {variable for variable in modified if _find_sparse_writes(trace, variable)}
    dense_checks = {
        trace.updates[variable].node: variable
        for variable in modified
        if variable in trace.finite_variables and variable not in sparse
    }

    def check_dense_update(node: Node, original: Node) -> Node:
        if original not in dense_checks:
            return node
        backup = log.back_up_variable(dense_checks[original])
        return log.add_check(node.view, backup.view).node

    checked = trace.rewrite(check_dense_update)
    for variable in modified:
        new_value = checked.updates[variable].node
        if variable in sparse:
            writes = _find_sparse_writes(checked, variable)
            log.back_up_regions(variable, writes)
            for write in writes if variable in trace.finite_variables else ():
                log.save_node(log.add_check(log.read_region(new_value, write)).node)
        elif variable not in trace.finite_variables:
            log.predecessors[new_value].append(log.back_up_variable(variable))

    order = [new for node in checked.nodes for new in (*log.predecessors[node], node)]
    step = checked.replace_updates(checked.updates | log.backups, order)
    return step, Trace(trace.dtype, {}).replace_updates(log.restored_values, ())


def _find_sparse_writes(trace: Trace, variable: Node) -> list[Node]:
    """Return the chain of writes that updates `variable`, last first, if the update is partial."""
    writes, node = [], trace.updates[variable].node
    while node.op.is_write and node.args[0].is_identity:
        if writes and node.view in trace.updates.values():  # the new value of another variable
            return []
        writes.append(node)
        node = node.args[0].node
    written_count = sum(math.prod(write.loop_shape) for write in writes)
    return writes if node is variable and written_count < math.prod(variable.shape) else []


class _RollbackLog:
    """Collects the backups of a step, and the updates that restore the variables from them."""

    def __init__(self) -> None:
        self._builder = IRBuilder()
        self.backups: dict[Node, View] = {}  # the value saved in each backup variable
        self.restored_values: dict[Node, View] = {}  # the updates of the rollback trace
        #: The backups that must be computed just before a node, which may overwrite their operands.
        self.predecessors: dict[Node, list[Node]] = defaultdict(list)

    def add_check(self, value: View, *fused_operands: View) -> View:
        flag = self._builder.add_source(Op.NONFINITE_FLAG, ()).broadcast(value.shape)
        return self._builder.add_elementwise(Op.CHECK_FINITE, value, flag, *fused_operands)

    def save_node(self, node: Node) -> Node:
        """Return a new internal variable, to which the step assigns `node`."""
        index = FIRST_INTERNAL_VARIABLE - len(self.backups)
        variable = Node(Op.VARIABLE, node.shape, (), index)
        self.backups[variable] = node.view
        return variable

    def back_up_variable(self, variable: Node) -> Node:
        """Save all of `variable`, and return the node that copies it."""
        copy = Node(Op.COPY, variable.shape, (variable.view,))
        self.restored_values[variable] = copy.replace_args([self.save_node(copy).view]).view
        return copy

    def back_up_regions(self, variable: Node, writes: list[Node]) -> None:
        """Save the indices and the overwritten elements of `writes`, listed last first."""
        restored = variable
        for write in writes:
            saved_operands = []
            for operand in self.read_region(write.args[0].node, write), *write.args[2:]:
                copy, index_map = IRBuilder().add_elementwise(Op.COPY, operand)
                self.predecessors[write].append(copy)
                saved_operands.append(View(self.save_node(copy), index_map))
            args = restored.view, *saved_operands
            restored = Node(Op.WRITE, variable.shape, args, write.region)
        self.restored_values[variable] = restored.view

    def read_region(self, array: Node, write: Node) -> View:
        """Return the elements of `array` at the indices that `write` updates."""
        region, indices = View(array, write.region), write.args[2:]
        return IRBuilder().add_gather(region, *indices) if indices else region
