"""Compilation of traces to a program, and the cache of compiled programs."""

import ctypes
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from .generate.driver import DriverOffsets, emit_epoch_driver, emit_runtime, emit_single_step_driver
from .generate.jit import MachineCode, compile_lock, find_target
from .generate.module_builder import ModuleBuilder
from .graph import ERROR_FLAG, RESULT, Node, Trace
from .ops import Constant, Op
from .optimise.allocator import Allocator, BufferSlot
from .optimise.costs import NO_AXIS
from .optimise.kernels import EXTERNAL_BUFFERS, KernelCall
from .optimise.lookahead import BLOCK_LENGTH
from .optimise.pipeline import CompileOptions, OptimisedTraces, Section, run_passes
from .optimise.schedule import Scheduler
from .printer import format_program
from .target import Target

_MAX_CACHED_PROGRAMS = 32
_CALL_OVERHEAD_CYCLES = 10
_DRIVER_OPS = (Op.LEARNING_RATE, Op.BLOCK_STEP, Op.NONFINITE_FLAG)  # scalars that the driver sets
_POINTER, _INTEGER = ctypes.c_void_p, ctypes.c_int64
_programs: OrderedDict[Hashable, Program] = OrderedDict()  # least recently used first


def compile_program(
    traces: Sequence[Trace], options: CompileOptions
) -> tuple[Program, list[Constant]]:
    """Return the program for `traces` and the values of its constants.

    `traces` are for a full batch and, optionally, a short last batch. Constants are
    run-time data, so traces that differ only in their values share a program.
    """
    target = find_target(traces[0].dtype.itemsize)
    constants = [node for trace in traces for node in trace.nodes if node.op is Op.CONSTANT]
    key = target, options, *[_make_cache_key(trace, options) for trace in traces]
    with compile_lock:
        program = _programs.pop(key, None) or Program(traces, constants, target, options)
        _programs[key] = program
        if len(_programs) > _MAX_CACHED_PROGRAMS:
            _programs.popitem(last=False)
    return program, [node.value for node in constants]


def _make_cache_key(trace: Trace, options: CompileOptions) -> Hashable:
    """Return the cache key of `trace`. For a constant, the key records only whether it is 0."""
    indices = {node: index for index, node in enumerate(trace.nodes)}
    operations = [
        (
            node.op,
            node.shape,
            node.view.constant_value == 0 if node.op is Op.CONSTANT else node.params,
            *[(indices[operand], index_map) for operand, index_map in node.args],
        )
        for node in trace.nodes
    ]
    checked = trace.finite_variables if options.is_single_step else ()
    updates = [
        (indices[variable], indices[node], index_map, variable in checked)
        for variable, (node, index_map) in trace.updates.items()
    ]
    return tuple(operations), tuple(updates), trace.random_calls


class Program:
    """Machine code, and the slots of its variables and constants in the memory arena."""

    def __init__(
        self,
        traces: Sequence[Trace],
        constants: list[Node],
        target: Target,
        options: CompileOptions,
    ) -> None:
        self.target, self.options, self.dtype = target, options, traces[0].dtype
        optimised = run_passes(traces, options, target.lanes)
        #: The number of consecutive steps that form one block of optimise/lookahead.py.
        self.block_length = BLOCK_LENGTH if "before" in optimised.traces else 1

        allocator = Allocator(target)
        self.driver_slots = {op: allocator.allocate((), NO_AXIS, True) for op in _DRIVER_OPS}
        self.variable_slots: dict[int, BufferSlot] = {}  # by variable index
        source_slots = self._allocate_sources(optimised, allocator)
        #: The slot of each of `constants`, or None if the passes have eliminated it.
        self.constant_slots = [source_slots.get(node) for node in constants]
        traced_constants = set(constants)
        #: The constants that the passes have introduced.
        self.internal_constants = [
            (slot, node.value)
            for node, slot in source_slots.items()
            if node.op is Op.CONSTANT and node not in traced_constants
        ]

        self.calls: dict[Section, list[KernelCall]] = {}
        self.cycles = float(_CALL_OVERHEAD_CYCLES)  # estimated cost of one step
        for section, trace in optimised.traces.items():
            defer_writes = options.is_single_step and section == "full"
            scheduler = Scheduler(trace, optimised.layout, allocator, source_slots, defer_writes)
            self.calls[section] = calls = scheduler.calls
            if defer_writes:
                self.calls["full"] = calls[: scheduler.commit_index]
                self.calls["after"] = calls[scheduler.commit_index :]
            cycles = sum(call.cycles + _CALL_OVERHEAD_CYCLES for call in calls)
            self.cycles += optimised.frequencies[section] * cycles
        # A vector load may extend past the end of the last array.
        self.arena_size = allocator.arena_size + 4 * target.vector_bytes
        self._generate_code(traces, optimised.frequencies)

    def format_listing(self, constants: Sequence[Constant], variable_names: Sequence[str]) -> str:
        """Return the optimised program as pseudocode."""
        index_names = dict(enumerate(variable_names)) | {RESULT: "result", ERROR_FLAG: "error_flag"}
        names = {
            slot.allocation: index_names.get(index, f"internal{-index}")
            for index, slot in self.variable_slots.items()
        }
        names |= {slot.allocation: op.name.lower() for op, slot in self.driver_slots.items()}
        names[self.driver_slots[Op.LEARNING_RATE].allocation] = "rate"
        traced_constants = zip(self.constant_slots, constants, strict=True)
        for slot, value in (*traced_constants, *self.internal_constants):
            if slot is not None:
                names[slot.allocation] = "constant" if slot.shape else f"{value:.6g}"
        return format_program(self.calls, names, self.target)

    @functools.cached_property
    def run_worker(self) -> Callable[..., int]:
        """The entry point of worker threads, which exists only in programs with a call table."""
        return ctypes.CFUNCTYPE(_INTEGER, _POINTER, _POINTER, _INTEGER)(
            self._code.get_address("run_worker")
        )

    def _allocate_sources(
        self, optimised: OptimisedTraces, allocator: Allocator
    ) -> dict[Node, BufferSlot]:
        """Allocate the persistent arrays. Variables with the same index share a slot."""
        slots = {}
        sources = [n for trace in optimised.traces.values() for n in trace.nodes if n.op.is_source]
        for node in dict.fromkeys(sources):
            inner_axis = optimised.layout.inner_axis[node]
            if node.op in self.driver_slots:
                slots[node] = self.driver_slots[node.op]
            elif node.op is Op.CONSTANT:
                slots[node] = allocator.allocate(node.shape, inner_axis, is_persistent=True)
            elif node.op is Op.VARIABLE:
                if self.options.is_single_step and node.index >= 0:
                    base_index = EXTERNAL_BUFFERS + self.options.table_count + node.index
                    self.variable_slots[node.index] = allocator.bind_external(
                        node.shape, base_index
                    )
                elif node.index not in self.variable_slots:
                    slot = allocator.allocate(node.shape, inner_axis, is_persistent=True)
                    self.variable_slots[node.index] = slot
                slots[node] = self.variable_slots[node.index]
        return slots

    def _generate_code(self, traces: Sequence[Trace], frequencies: dict[Section, float]) -> None:
        module_builder = ModuleBuilder(self.target, self.cycles)
        for section in "full", "before", "after":
            module_builder.add_function(
                section, self.calls.get(section, []), frequencies.get(section, 1)
            )
        self.parallel_call_count = module_builder.parallel_call_count
        status_slots = self.variable_slots[RESULT], self.variable_slots[ERROR_FLAG]
        slots = *self.driver_slots.values(), *status_slots
        offsets = DriverOffsets(*(slot.allocation.start for slot in slots))
        if self.options.is_single_step:
            module_builder.add_function(
                "rollback", self.calls.get("rollback", []), frequencies.get("rollback", 1)
            )
            run_function = emit_single_step_driver(self.target, offsets)
            signature = ctypes.CFUNCTYPE(ctypes.c_double, _POINTER, _POINTER)
        else:
            if "last" in self.calls:
                module_builder.add_function("last", self.calls["last"], frequencies["last"])
            else:
                module_builder.functions.append("@last = internal alias void (ptr, ptr), ptr @full")
            sample_counts = [sum(call.size for call in trace.random_calls) for trace in traces]
            sample_bytes = [count * self.target.itemsize for count in sample_counts]
            run_function = emit_epoch_driver(
                self.target, offsets, self.block_length, (sample_bytes[0], sample_bytes[-1])
            )
            signature = ctypes.CFUNCTYPE(None, *[_POINTER] * 5, *[_INTEGER] * 5)
        runtime = emit_runtime(self.target, run_function, has_table=bool(module_builder.table))
        self.text = "\n".join(
            [*module_builder.declarations, *module_builder.functions, runtime]
        )  # the LLVM IR
        self._code = code = MachineCode(self.text, self.target)

        # Replace the kernel index at the start of each entry with the kernel's address.
        self.call_table = np.array(module_builder.table, np.int64)
        names = [f"kernel{index}" for index in range(len(module_builder.kernels))]
        addresses = np.array([code.get_address(name) for name in names], np.int64)
        self.call_table[module_builder.entry_offsets] = addresses[
            self.call_table[module_builder.entry_offsets]
        ]
        self.run = signature(code.get_address("run"))
