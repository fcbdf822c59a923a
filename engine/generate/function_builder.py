"""Emitting the body of one LLVM function, instruction by instruction."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..target import Target
from .parallel import ParallelLoop


class Pointer(NamedTuple):
    """An address: the LLVM value `base` plus `offset` bytes. `array` identifies its alias class.

    An external array, which is outside the arena, has no padding and must not be read past its end.
    """

    base: str
    offset: int
    array: object
    is_external: bool = False

    def add_offset(self, offset: int) -> Pointer:
        return Pointer(self.base, self.offset + offset, self.array, self.is_external)


class FunctionBuilder:
    """Collects one function's `lines`, and adds the functions that it calls to `declarations`."""

    def __init__(
        self, target: Target, declarations: dict[str, None], cycles_per_line: float, is_cold: bool
    ) -> None:
        self.target, self.lanes, self.itemsize = target, target.lanes, target.itemsize
        # The cycles per step that one more line of IR must save to justify its compile time.
        self.cycles_per_line = cycles_per_line
        # A cold function takes so little of the run time that it is optimised for compile time.
        self.is_cold = is_cold
        self.lines: list[str] = []
        self.is_float32 = target.itemsize == 4
        self.scalar_type = "float" if self.is_float32 else "double"
        self.vector_type = f"<{self.lanes} x {self.scalar_type}>"
        self.integer_type = f"<{self.lanes} x i{8 * target.itemsize}>"
        self.mask_type = f"<{self.lanes} x i1>"
        self.intrinsic_suffix = f"v{self.lanes}f{8 * target.itemsize}"
        #: The values already loaded or stored, keyed by array and then by (base, offset, stride).
        #: These values are reused instead of reloaded, so a small array stays in registers.
        self.cached_values: dict[object, dict[tuple[str, int, int], object]] = {}
        self.written_arrays: set[object] = set()  # arrays that the current kernel writes
        self.parallel_loop: ParallelLoop | None = None  # None if the current kernel is serial
        self._declarations = declarations
        self._name_counter = itertools.count()
        self._block = "entry"

    def emit(self, text: str) -> str:
        """Append an instruction, and return the name of its result."""
        name = f"%v{next(self._name_counter)}"
        self.lines.append(f"{name} = {text}")
        return name

    def emit_call(self, return_type: str, name: str, *args: tuple[str, str]) -> str:
        """Call an intrinsic or an external function. Each of `args` is a pair (type, value)."""
        arg_types = ", ".join([arg_type for arg_type, _ in args])
        self._declarations[f"declare {return_type} @{name}({arg_types})"] = None
        text = f"call {return_type} @{name}({', '.join(map(' '.join, args))})"
        if return_type != "void":
            return self.emit(text)
        self.lines.append(text)
        return ""

    def emit_address(self, pointer: Pointer) -> str:
        if not pointer.offset:
            return pointer.base
        return self.emit(f"getelementptr i8, ptr {pointer.base}, i64 {pointer.offset}")

    def advance_pointer(self, pointer: Pointer, count: str, stride: int) -> Pointer:
        """Return `pointer` advanced by `count` · `stride` bytes. `count` names an i64 value."""
        if not stride:
            return pointer
        offset = self.emit(f"mul i64 {count}, {stride}")
        base = self.emit(f"getelementptr i8, ptr {pointer.base}, i64 {offset}")
        return pointer._replace(base=base)

    @contextlib.contextmanager
    def emit_loop(self, count: int | str, carried: list[str]) -> Iterator[str]:
        """Emit a loop of `count` iterations around the block, and yield the induction variable.

        `carried` names the loop-carried vectors. Inside the block it holds their values from the
        previous iteration, and the block replaces them with the new values.
        """
        label = f"loop{next(self._name_counter)}"
        predecessor, initial = self._block, list(carried)
        for array in self.written_arrays:
            self.cached_values.pop(array, None)
        outer_cache = {array: dict(values) for array, values in self.cached_values.items()}
        self.lines += [f"br label %{label}", f"{label}:"]
        self._block, header_index = label, len(self.lines)
        carried[:] = names = [f"%{label}.{i}" for i in range(len(carried))]
        yield f"%{label}.i"
        self.lines[header_index:header_index] = [
            f"%{label}.i = phi i64 [0, %{predecessor}], [%{label}.next, %{self._block}]",
            *(
                f"{name} = phi {self.vector_type} [{old}, %{predecessor}], [{new}, %{self._block}]"
                for name, old, new in zip(names, initial, carried, strict=True)
            ),
        ]
        self.lines += [
            f"%{label}.next = add i64 %{label}.i, 1",
            f"%{label}.done = icmp eq i64 %{label}.next, {count}",
            f"br i1 %{label}.done, label %{label}.end, label %{label}",
            f"{label}.end:",
        ]
        self._block, self.cached_values = f"{label}.end", outer_cache

    @contextlib.contextmanager
    def emit_if(
        self, condition: str, carried: list[str], is_unlikely: bool = False
    ) -> Iterator[None]:
        """Run the block if the i1 value `condition` is true.

        `carried` names vectors, which the block may replace. Afterwards it names their phi nodes.
        """
        label = f"if{next(self._name_counter)}"
        predecessor, initial = self._block, list(carried)
        outer_cache = {array: dict(values) for array, values in self.cached_values.items()}
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if is_unlikely else ""
        self.lines += [
            f"br i1 {condition}, label %{label}, label %{label}.end{weights}",
            f"{label}:",
        ]
        self._block = label
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]
        carried[:] = [
            self.emit(f"phi {self.vector_type} [{old}, %{predecessor}], [{new}, %{self._block}]")
            for old, new in zip(initial, carried, strict=True)
        ]
        self._block, self.cached_values = f"{label}.end", outer_cache
