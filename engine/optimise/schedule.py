"""Scheduling: a buffer for each array that is live outside its loop, and a kernel call per loop.

An update of a variable, or a write, is done in place if the old value has no later use.
"""

import math

from ..graph import ERROR_FLAG, RESULT, Node, Trace, View
from ..index_maps import Axes, IndexMap, Shape, make_identity, memoise
from ..ops import Op
from .allocator import Allocator, BufferSlot, compute_c_strides
from .costs import NO_AXIS, count_vectors
from .fuse import FusedLoop, fuse_loops, permute_to_loop
from .kernels import (
    ARENA,
    EXTERNAL_BUFFERS,
    RANDOM_SAMPLES,
    ROW_INDICES,
    Instruction,
    Kernel,
    KernelCall,
    KernelKind,
    Operand,
)
from .layout import Layout

type Access = tuple[BufferSlot, IndexMap]

_REDUCTION_KINDS = {Op.SUM: KernelKind.SUM, Op.MAX: KernelKind.MAX}


class Scheduler:
    """Computes `calls`, the kernel calls of `trace`. `source_slots` has the slots of its sources.

    With `defer_writes`, `calls[:commit_index]` compute the result and the error flag, and write no
    other variable.
    """

    def __init__(
        self,
        trace: Trace,
        layout: Layout,
        allocator: Allocator,
        source_slots: dict[Node, BufferSlot],
        defer_writes: bool,
    ) -> None:
        self._layout, self._allocator = layout, allocator
        self.calls: list[KernelCall] = []
        self.commit_index = 0
        self._slots = dict(source_slots)
        self._persistent = {slot.allocation for slot in source_slots.values()}
        #: The node whose value each allocation currently holds.
        self._occupants = {source_slots[node].allocation: node for node in trace.updates}
        loops = fuse_loops(trace, layout)
        self._last_uses = _find_last_uses(trace, loops)
        self._destinations = _find_destinations(trace)

        updates = trace.updates.items()
        status_nodes = {new.node for old, new in updates if old.index in (RESULT, ERROR_FLAG)}
        status_loops = [
            loop for loop in loops if defer_writes and status_nodes & loop.members.keys()
        ]
        for loop in loops:
            if status_loops and loop.order <= status_loops[-1].order:
                for node in loop.members.keys() - status_nodes:
                    self._destinations.pop(node, None)
                self._schedule_loop(loop)
                self.commit_index = len(self.calls)
            else:
                self._schedule_loop(loop)
        for variable, (node, _) in updates:
            if self._slots[node].allocation is not source_slots[variable].allocation:
                self._emit_copy(node.view, source_slots[variable], layout.inner_axis[variable])
        for allocation in self._occupants:
            if allocation not in self._persistent:
                allocator.free(allocation)

    def _schedule_loop(self, loop: FusedLoop) -> None:
        root = loop.root
        stored = [node for node in loop.members if node is root or node in self._last_uses]
        for node in stored:
            self._slots[node] = self._assign_slot(node, loop)
            self._occupants[self._slots[node].allocation] = node
        if root.op.is_input:
            self._emit_input_copy(root)
        elif root.op is Op.TRANSPOSE:
            self._emit_copy(root.args[0], self._slots[root], self._layout.inner_axis[root])
        else:
            self._emit_loop(loop, stored)
        for node in {arg.node: None for member in loop.members for arg in member.args}:
            if self._last_uses.get(node) is loop and node in self._slots:
                allocation = self._slots[node].allocation
                if allocation not in self._persistent and self._occupants[allocation] is node:
                    self._allocator.free(allocation)
                    del self._occupants[allocation]

    def _assign_slot(self, node: Node, loop: FusedLoop) -> BufferSlot:
        """Choose the buffer of `node`. A write that is not in place first copies its array."""
        inner_axis = self._layout.inner_axis[node]
        destination = self._slots[self._destinations[node]] if node in self._destinations else None
        if not node.op.is_write or node.args[0].node.op is Op.EMPTY:
            if destination and self._may_overwrite(
                self._occupants[destination.allocation], node, loop
            ):
                return destination
            return self._allocator.allocate(node.shape, inner_axis)
        array = node.args[0]
        slot = self._slots[array.node]
        is_writable = slot.allocation not in self._persistent or slot == destination
        if array.is_identity and is_writable and self._may_overwrite(array.node, node, loop):
            return slot
        slot = self._allocator.allocate(node.shape, inner_axis)
        self._emit_copy(array, slot, inner_axis)
        return slot

    def _may_overwrite(self, old: Node, node: Node, loop: FusedLoop) -> bool:
        """Return whether no element of `old` is read after `node` would overwrite it."""
        last_use = self._last_uses.get(old, loop)
        if last_use is None or last_use.order > loop.order:
            return False
        region = loop.get_written_region(node)
        for member, axes in loop.members.items():
            for operand_index, (operand, index_map) in enumerate(member.args):
                if operand is not old or (operand_index == 0 and member.op.is_write):
                    continue
                is_indexed_write = len(region.shape) > len(axes)
                if member.op.is_reduction or member.op is Op.TRANSPOSE or is_indexed_write:
                    return False
                if permute_to_loop(index_map, axes) != region:
                    return False
        return True

    def _emit_loop(self, loop: FusedLoop, stored: list[Node]) -> None:
        shape, vector_axis = loop.root.loop_shape, self._layout.vector_axis[loop.root]
        reduction = loop.reduction if loop.reduction in loop.members else None
        body, accesses = _build_body(loop, reduction, stored, self._slots)
        reduction_shape = reduction.args[0].shape[len(shape) :] if reduction else ()
        factor_count = len(reduction.args) if reduction else 0
        is_vector_axis_reduced = vector_axis >= len(shape)
        store_axis = self._layout.inner_axis[loop.root] if is_vector_axis_reduced else vector_axis
        operands = []
        for index, (slot, index_map) in enumerate(accesses):
            loop_count = len(shape + reduction_shape if index < factor_count else shape)
            operands.append(_make_operand(slot, index_map, loop_count, store_axis))
        kind = _REDUCTION_KINDS[reduction.op] if reduction else KernelKind.MAP
        kernel = Kernel(
            kind, shape, vector_axis, tuple(operands), body, reduction_shape, factor_count
        )
        self._emit_call(kernel, accesses, sum([self._layout.cycles[node] for node in loop.members]))

    def _emit_copy(self, source: View, destination: BufferSlot, vector_axis: int) -> None:
        shape = destination.shape
        accesses = [
            (self._slots[source.node], source.index_map),
            (destination, make_identity(shape)),
        ]
        operands = tuple([_make_operand(*access, len(shape), vector_axis) for access in accesses])
        cycles = 3 * count_vectors(shape, vector_axis, self._layout.lanes)
        self._emit_call(Kernel(KernelKind.COPY, shape, vector_axis, operands), accesses, cycles)

    def _emit_input_copy(self, node: Node) -> None:
        """Copy a batch of rows, or random samples, from a C-contiguous external buffer."""
        slot, itemsize = self._slots[node], self._allocator.target.itemsize
        shape, strides, vector_axis = node.shape, slot.strides, self._layout.inner_axis[node]
        if node.op is Op.BATCH and node.batch.row_count == 1:  # loop axis 0 must be the row axis
            shape, strides, vector_axis = (1, *shape), (0, *strides), vector_axis + 1
        c_strides = compute_c_strides(shape, itemsize)
        if node.op is Op.RANDOM:
            source = Operand(c_strides, is_padded=False, base_index=RANDOM_SAMPLES)
            operands = source, Operand(strides)
            offsets = node.index * itemsize, slot.allocation.start
        else:
            base_index = EXTERNAL_BUFFERS + node.batch.table_index
            source = Operand((0, *c_strides[1:]), ((0, c_strides[0]),), False, base_index)
            row_indices = Operand((4, *[0] * (len(shape) - 1)), base_index=ROW_INDICES)
            operands = source, Operand(strides), row_indices
            offsets = 0, slot.allocation.start, 0
        kernel = Kernel(KernelKind.COPY, shape, vector_axis, operands)
        allocations = (None, slot.allocation, None)[: len(operands)]
        self.calls.append(KernelCall(kernel, allocations, offsets, 3 * self._layout.cycles[node]))

    def _emit_call(self, kernel: Kernel, accesses: list[Access], cycles: float) -> None:
        offsets = [
            slot.allocation.start + int(math.sumprod(index_map.start, slot.strides))
            for slot, index_map in accesses
        ]
        allocations = tuple([slot.allocation for slot, _ in accesses])
        self.calls.append(KernelCall(kernel, allocations, tuple(offsets), cycles))


def _find_last_uses(trace: Trace, loops: list[FusedLoop]) -> dict[Node, FusedLoop | None]:
    """Return the last loop that loads each array from memory; None for outputs of the trace."""
    last_uses: dict[Node, FusedLoop | None] = {
        operand: loop
        for loop in loops
        for member in loop.members
        for operand, _ in member.args
        if operand not in loop.members
    }
    return last_uses | {value.node: None for value in trace.updates.values()}


def _find_destinations(trace: Trace) -> dict[Node, Node]:
    """Map each new value, and the chain of writes that produces it, to its variable."""
    destinations = {value.node: variable for variable, value in trace.updates.items()}
    for variable, (node, _) in trace.updates.items():
        while node.op.is_write and node.args[0].node.op.is_write:
            node = node.args[0].node
            destinations.setdefault(node, variable)
    return destinations


def _build_body(
    loop: FusedLoop, reduction: Node | None, stored: list[Node], slots: dict[Node, BufferSlot]
) -> tuple[tuple[Instruction, ...], list[Access]]:
    """Return the instructions of `loop`, with all stores last, and the access of each operand."""
    body: list[Instruction] = []
    accesses: list[Access] = []
    values: dict[Node | tuple[Node, IndexMap], int] = {}  # instruction indices

    def emit_instruction(op: Op, args: list[int], access: Access | None = None) -> int:
        body.append(Instruction(op, tuple(args), len(accesses) if access else -1))
        if access:
            accesses.append(access)
        return len(body) - 1

    def get_access(view: View, axes: Axes) -> Access:
        return slots[view.node], permute_to_loop(view.index_map, axes)

    def read_operand(view: View, axes: Axes) -> int:
        if view.node in loop.members:
            return values[view.node]
        key = view.node, permute_to_loop(view.index_map, axes)
        if key not in values:
            values[key] = emit_instruction(Op.LOAD, [], (slots[view.node], key[1]))
        return values[key]

    if reduction:
        accesses += [get_access(factor, loop.members[reduction]) for factor in reduction.args]
    stores = []
    for node, axes in reversed(loop.members.items()):
        op, args = node.op, node.args
        if node is reduction:
            values[node] = emit_instruction(Op.ACCUMULATOR, [])
        elif op is Op.GATHER:
            indices = [read_operand(index, axes) for index in args[1:]]
            values[node] = emit_instruction(Op.LOAD, indices, get_access(args[0], axes))
        elif op is Op.CHECK_FINITE:
            value = read_operand(args[0], axes)
            values[node] = emit_instruction(op, [value], get_access(args[1], axes))
        elif op.is_write:
            stores.append((op, [read_operand(arg, axes) for arg in args[1:]], node))
        else:
            values[node] = emit_instruction(op, [read_operand(arg, axes) for arg in args])
        if node in stored and not op.is_write:
            stores.append((Op.WRITE, [values[node]], node))
    for op, args, node in stores:
        emit_instruction(op, args, (slots[node], loop.get_written_region(node)))
    return tuple(body), accesses


def _make_operand(
    slot: BufferSlot, index_map: IndexMap, loop_count: int, vector_axis: int
) -> Operand:
    operand = _make_arena_operand(slot.shape, slot.strides, index_map, loop_count, vector_axis)
    if slot.allocation.base_index == ARENA:
        return operand
    return operand._replace(is_padded=False, base_index=slot.allocation.base_index)


@memoise
def _make_arena_operand(
    shape: Shape, strides: tuple[int, ...], index_map: IndexMap, loop_count: int, vector_axis: int
) -> Operand:
    byte_strides = [strides[axis] * step if step else 0 for axis, step in index_map.strides]
    indexed_axes = tuple(zip(index_map.shape[loop_count:], byte_strides[loop_count:], strict=True))
    is_padded = not shape and not loop_count
    if NO_AXIS < vector_axis < loop_count and index_map.strides[vector_axis][1] == 1:
        axis = index_map.strides[vector_axis][0]
        is_padded = index_map.shape[vector_axis] == shape[axis] and strides[axis] == min(strides)
    return Operand(tuple(byte_strides[:loop_count]), indexed_axes, is_padded)
