"""Emitting a trace's kernel calls as an LLVM function `void (ptr %memory, ptr %frame)`.

In a small step the kernels are inlined, so that values stay in registers between them. In a larger
step each distinct kernel is a function, and a call table lists the calls. An unrolled Python loop
therefore lengthens the table but not the code.
"""

from collections import Counter
from collections.abc import Iterable

from ..optimise.kernels import ARENA, Kernel, KernelCall, KernelKind
from ..target import Target
from .copies import emit_copy
from .driver import DEFAULT_ATTRIBUTES, OPTNONE_ATTRIBUTES
from .function_builder import FunctionBuilder, Pointer
from .maps import emit_map
from .parallel import ParallelLoop, should_parallelise
from .reductions import emit_reduction

_MAX_INLINED_CALLS, _MAX_INLINED_CYCLES = 60, 8000  # the limits for inlining a step's kernels
# A function is cold if it runs in less than `_RARE_FREQUENCY` of the steps,
# or takes less than `_MINOR_FRACTION` of the step time.
_RARE_FREQUENCY, _MINOR_FRACTION = 0.11, 0.005
# The cycles per step that one more line of IR must save to justify its compile time.
_CYCLES_PER_LINE = 1.5
_MAX_CACHE_BYTES = 256  # an array up to this size may stay in registers after its kernel
_KERNEL_EMITTERS = {
    KernelKind.MAP: emit_map,
    KernelKind.COPY: emit_copy,
    KernelKind.SUM: emit_reduction,
    KernelKind.MAX: emit_reduction,
}


class ModuleBuilder:
    """Collects a program's functions and its call table.

    A table entry holds the kernel index, the entry's length, the call's number of partitions, and
    each operand's offset. Each partition has its own entry, which also holds its iteration count
    and whether it runs the partial last tile.
    """

    def __init__(self, target: Target, cycles: float) -> None:
        self.target, self._step_cycles = target, cycles
        self.declarations: dict[str, None] = {}
        self.functions: list[str] = []
        self.kernels: dict[tuple[Kernel, bool], tuple[int, ParallelLoop | None]] = {}
        self.table: list[int] = []
        self.entry_offsets: list[int] = []  # the table index at which each entry starts
        self.parallel_call_count = 0

    def add_function(self, name: str, calls: list[KernelCall], frequency: float) -> None:
        """Define the function `name`, which makes `calls` and runs in `frequency` of the steps."""
        code = self._create_builder(frequency, is_cold=frequency < _RARE_FREQUENCY)
        total_cycles = sum(call.cycles for call in calls)
        if len(calls) <= _MAX_INLINED_CALLS and total_cycles <= _MAX_INLINED_CYCLES:
            for call in calls:
                self._inline_call(code, call)
        else:
            first_index = len(self.table)
            cycles = Counter[Kernel]()
            for call in calls:
                cycles[call.kernel] += call.cycles  # pyright: ignore[reportArgumentType]
            for call in calls:
                is_minor = frequency * cycles[call.kernel] < _MINOR_FRACTION * self._step_cycles
                self._add_table_entries(call, frequency, is_cold=code.is_cold or is_minor)
            span = f"i64 {first_index}, i64 {len(self.table)}"
            code.lines.append(f"call void @run_calls(ptr %memory, ptr %frame, {span})")
        self._define_function(f"internal void @{name}(ptr %memory, ptr %frame)", code)

    def _inline_call(self, code: FunctionBuilder, call: KernelCall) -> None:
        is_external = [operand.base_index != ARENA for operand in call.kernel.operands]
        base_pointers = _load_base_pointers(code, call.kernel)
        pointers = map(
            Pointer, base_pointers, call.offsets, call.allocations, is_external, strict=True
        )
        _emit_kernel(code, call.kernel, pointers)
        for allocation in call.allocations:
            if (
                not allocation
                or allocation.base_index != ARENA
                or allocation.size > _MAX_CACHE_BYTES
            ):
                code.cached_values.pop(allocation, None)

    def _add_table_entries(self, call: KernelCall, frequency: float, is_cold: bool) -> None:
        key = call.kernel, should_parallelise(call)
        if key not in self.kernels:
            code = self._create_builder(frequency, is_cold)
            self.kernels[key] = len(self.kernels), self._define_kernel(*key, code)
        kernel_index, parallel_loop = self.kernels[key]
        argument_lists = [call.offsets]
        if parallel_loop:
            self.parallel_call_count += 1
            strides = [operand.strides[parallel_loop.axis] for operand in call.kernel.operands]
            argument_lists = []
            for start, *loop_arguments in parallel_loop.list_partitions():
                pairs = zip(call.offsets, strides, strict=True)
                offsets = [offset + start * stride for offset, stride in pairs]
                argument_lists.append((*offsets, *loop_arguments))
        for arguments in argument_lists:
            self.entry_offsets.append(len(self.table))
            self.table += [kernel_index, 3 + len(arguments), len(argument_lists), *arguments]

    def _define_kernel(
        self, kernel: Kernel, is_parallel: bool, code: FunctionBuilder
    ) -> ParallelLoop | None:
        pointers = []

        def load_argument(index: int) -> str:
            return code.emit(
                f"load i64, ptr {code.emit_address(Pointer('%offsets', 8 * index, None))}"
            )

        for index, base_pointer in enumerate(_load_base_pointers(code, kernel)):
            base = code.emit(f"getelementptr i8, ptr {base_pointer}, i64 {load_argument(index)}")
            pointers.append(Pointer(base, 0, index, kernel.operands[index].base_index != ARENA))
        if is_parallel:
            code.parallel_loop = ParallelLoop(
                load_argument(len(pointers)), load_argument(len(pointers) + 1)
            )
        _emit_kernel(code, kernel, pointers)
        self._define_function(
            f"void @kernel{len(self.kernels)}(ptr %memory, ptr %frame, ptr %offsets)", code
        )
        return code.parallel_loop if code.parallel_loop and code.parallel_loop.axis >= 0 else None

    def _create_builder(self, frequency: float, is_cold: bool) -> FunctionBuilder:
        cycles_per_line = _CYCLES_PER_LINE * (30 if is_cold else 1 / frequency)
        return FunctionBuilder(self.target, self.declarations, cycles_per_line, is_cold)

    def _define_function(self, signature: str, code: FunctionBuilder) -> None:
        attributes = OPTNONE_ATTRIBUTES if code.is_cold else DEFAULT_ATTRIBUTES
        lines = [f"define {signature} {attributes} {{", "entry:", *code.lines, "ret void", "}"]
        self.functions.append("\n".join(lines))


def _load_base_pointers(code: FunctionBuilder, kernel: Kernel) -> list[str]:
    """Return the base pointer of each operand, to which its offset is relative."""
    return [
        "%memory"
        if operand.base_index == ARENA
        else code.emit(
            f"load ptr, ptr {code.emit_address(Pointer('%frame', 8 * operand.base_index, None))}"
        )
        for operand in kernel.operands
    ]


def _emit_kernel(code: FunctionBuilder, kernel: Kernel, pointers: Iterable[Pointer]) -> None:
    pointers = list(pointers)
    stores = [
        instruction.operand_index for instruction in kernel.body if instruction.op.is_write
    ] or [1]
    code.written_arrays = {pointers[operand].array for operand in stores}
    _KERNEL_EMITTERS[kernel.kind](code, kernel, pointers)
