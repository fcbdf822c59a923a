"""Vector values whose Python operators each emit one LLVM instruction."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .function_builder import FunctionBuilder


@dataclass(slots=True, eq=False)
class Mask:
    """A vector of booleans, one per lane."""

    code: FunctionBuilder
    name: str
    is_uniform: bool = False

    def __and__(self, other: Mask) -> Mask:
        return self._emit_logical("and", other)

    def __or__(self, other: Mask) -> Mask:
        return self._emit_logical("or", other)

    def __invert__(self) -> Mask:
        return self._emit_logical("xor", Mask(self.code, "splat (i1 true)", True))

    def reduce_any(self) -> str:
        """Return the name of an i1 value that is true if any lane is true."""
        intrinsic = f"llvm.vector.reduce.or.v{self.code.lanes}i1"
        return self.code.emit_call("i1", intrinsic, (self.code.mask_type, self.name))

    def _emit_logical(self, op: str, other: Mask) -> Mask:
        name = self.code.emit(f"{op} {self.code.mask_type} {self.name}, {other.name}")
        return Mask(self.code, name, self.is_uniform and other.is_uniform)


@dataclass(slots=True, eq=False)
class Vector:
    """One register of floats. LLVM may contract its operators into fused multiply-adds."""

    code: FunctionBuilder
    name: str
    is_uniform: bool = False  # whether all lanes are known to be equal
    source_mask: Mask | None = None  # set if this vector is that mask converted to 1.0 and 0.0

    @property
    def typed(self) -> str:
        """The type and the name, as an operand of an instruction."""
        return f"{self.code.vector_type} {self.name}"

    def __add__(self, other: Vector | float) -> Vector:
        return Vector(self.code, *self._emit_binary("fadd contract", other))

    def __sub__(self, other: Vector | float) -> Vector:
        return Vector(self.code, *self._emit_binary("fsub contract", other))

    def __mul__(self, other: Vector | float) -> Vector:
        return Vector(self.code, *self._emit_binary("fmul contract", other))

    def __truediv__(self, other: Vector | float) -> Vector:
        return Vector(self.code, *self._emit_binary("fdiv", other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Vector:
        return broadcast_constant(self.code, other) - self

    def __rtruediv__(self, other: float) -> Vector:
        return broadcast_constant(self.code, other) / self

    def __neg__(self) -> Vector:
        return self._emit_unary(f"fneg {self.typed}")

    def __abs__(self) -> Vector:
        return call_intrinsic("fabs", self)

    def __lt__(self, other: Vector | float) -> Mask:
        return Mask(self.code, *self._emit_binary("fcmp olt", other))

    def __le__(self, other: Vector | float) -> Mask:
        return Mask(self.code, *self._emit_binary("fcmp ole", other))

    def __gt__(self, other: Vector | float) -> Mask:
        return Mask(self.code, *self._emit_binary("fcmp ogt", other))

    def compare_equal(self, other: Vector | float) -> Mask:
        return Mask(self.code, *self._emit_binary("fcmp oeq", other))

    def compare_unequal(self, other: Vector | float) -> Mask:
        """The unordered comparison, which is true if either operand is NaN."""
        return Mask(self.code, *self._emit_binary("fcmp une", other))

    def shift_bits(self, op: str, bit_count: int) -> Vector:
        """Shift the bit pattern of each lane. `op` is "shl" or "lshr"."""
        return self._emit_bitwise(op, bit_count)

    def set_bits(self, bits: int) -> Vector:
        return self._emit_bitwise("or", bits)

    def _emit_bitwise(self, op: str, immediate: int) -> Vector:
        code = self.code
        bits = code.emit(f"bitcast {self.typed} to {code.integer_type}")
        bits = code.emit(
            f"{op} {code.integer_type} {bits}, splat (i{8 * code.itemsize} {immediate})"
        )
        return self._emit_unary(f"bitcast {code.integer_type} {bits} to {code.vector_type}")

    def _emit_unary(self, text: str) -> Vector:
        return Vector(self.code, self.code.emit(text), self.is_uniform)

    def _emit_binary(self, op: str, other: Vector | float) -> tuple[str, bool]:
        other = other if isinstance(other, Vector) else broadcast_constant(self.code, other)
        name = self.code.emit(f"{op} {self.typed}, {other.name}")
        return name, self.is_uniform and other.is_uniform


def broadcast_constant(code: FunctionBuilder, value: float) -> Vector:
    """Return a constant in every lane. LLVM's literal is the bit pattern of a double."""
    rounded = float(np.float32(value)) if code.is_float32 else value
    return Vector(code, f"splat ({code.scalar_type} 0x{struct.pack('>d', rounded).hex()})", True)


def emit_unfused(op: str, a: Vector, b: Vector) -> Vector:
    """Emit "fadd", "fsub" or "fmul" with its own rounding: never part of a fused multiply-add."""
    return Vector(a.code, *a._emit_binary(op, b))


def call_intrinsic(name: str, *args: Vector) -> Vector:
    code = args[0].code
    pairs = [(code.vector_type, arg.name) for arg in args]
    result = code.emit_call(code.vector_type, f"llvm.{name}.{code.intrinsic_suffix}", *pairs)
    return Vector(code, result, all(arg.is_uniform for arg in args))


def select(mask: Mask, if_true: Vector | float, if_false: Vector | float) -> Vector:
    code = mask.code
    if_true, if_false = (
        operand if isinstance(operand, Vector) else broadcast_constant(code, operand)
        for operand in (if_true, if_false)
    )
    name = code.emit(f"select {code.mask_type} {mask.name}, {if_true.typed}, {if_false.typed}")
    return Vector(code, name, mask.is_uniform and if_true.is_uniform and if_false.is_uniform)


def mask_first_lanes(code: FunctionBuilder, count: int) -> Mask:
    """Return a mask of the first `count` lanes."""
    flags = ["i1 true"] * count + ["i1 false"] * (code.lanes - count)
    return Mask(code, f"<{', '.join(flags)}>")


def shuffle_lanes(first: Vector, second: Vector, lane_indices: Iterable[int]) -> Vector:
    """Select lanes by index from the concatenation of `first` and `second`."""
    code, lane_indices = first.code, list(lane_indices)
    shuffle_mask = f"<{code.lanes} x i32> <{', '.join([f'i32 {index}' for index in lane_indices])}>"
    text = f"shufflevector {first.typed}, {second.typed}, {shuffle_mask}"
    return Vector(code, code.emit(text), len(set(lane_indices)) == 1)
