"""Strided and indexed vector loads and stores.

Arrays in the arena are padded, so a load may read past the last element, which fills only inactive
lanes. An external array is never read past its end.
"""

from collections.abc import Sequence

from .function_builder import FunctionBuilder, Pointer
from .vectors import Vector, broadcast_constant, mask_first_lanes, select, shuffle_lanes

# Maximum size of an array whose elements are broadcast from a register instead of reloaded.
_MAX_SHUFFLED_BYTES = 128


def load(code: FunctionBuilder, pointer: Pointer, stride: int, count: int) -> Vector:
    """Load `count` lanes that are `stride` bytes apart. A stride of 0 broadcasts one element."""
    cache = code.cached_values.setdefault(pointer.array, {})
    key = pointer.base, pointer.offset, stride
    needs_exact_bounds = pointer.is_external or stride != code.itemsize
    is_partial = count < code.lanes and stride != 0 and needs_exact_bounds
    if isinstance(value := cache.get(key), Vector):
        return value
    if stride == 0:
        value = _broadcast_cached_lane(code, pointer, cache) or _load_broadcast(code, pointer)
    elif stride == code.itemsize and is_partial:
        address, mask = ("ptr", code.emit_address(pointer)), _make_mask_argument(code, count)
        args = address, ("i32", "4"), mask, (code.vector_type, "poison")
        intrinsic = f"llvm.masked.load.{code.intrinsic_suffix}.p0"
        value = Vector(code, code.emit_call(code.vector_type, intrinsic, *args))
    elif stride == code.itemsize:
        value = Vector(
            code, code.emit(f"load {code.vector_type}, ptr {code.emit_address(pointer)}, align 4")
        )
    elif stride == 2 * code.itemsize and not pointer.is_external:
        starts = pointer, pointer.add_offset(code.lanes * code.itemsize)
        first, second = (load(code, start, code.itemsize, code.lanes) for start in starts)
        value = shuffle_lanes(first, second, range(0, 2 * code.lanes, 2))
    else:
        value = load_lanes(code, [pointer.add_offset(lane * stride) for lane in range(count)])
    if not is_partial:
        cache[key] = value
    return value


def store(code: FunctionBuilder, value: Vector, pointer: Pointer, stride: int, count: int) -> None:
    """Store the first `count` lanes of `value`, `stride` bytes apart."""
    if stride == code.itemsize and count == code.lanes:
        code.lines.append(f"store {value.typed}, ptr {code.emit_address(pointer)}, align 4")
        cache_value(code, value, pointer)
        return
    if stride == code.itemsize and count > 1:
        args = (code.vector_type, value.name), ("ptr", code.emit_address(pointer)), ("i32", "4")
        code.emit_call(
            "void",
            f"llvm.masked.store.{code.intrinsic_suffix}.p0",
            *args,
            _make_mask_argument(code, count),
        )
    else:
        store_lanes(code, value, [pointer.add_offset(lane * stride) for lane in range(count)])
    code.cached_values.pop(pointer.array, None)


def cache_value(code: FunctionBuilder, value: Vector, pointer: Pointer) -> None:
    """Cache `value` as the contents of `pointer`, and invalidate the values that it may overlap."""
    size = code.lanes * code.itemsize
    unaffected = {
        (base, offset, stride): old
        for (base, offset, stride), old in code.cached_values.get(pointer.array, {}).items()
        if base == pointer.base and stride == code.itemsize and abs(offset - pointer.offset) >= size
    }
    code.cached_values[pointer.array] = unaffected | {
        (pointer.base, pointer.offset, code.itemsize): value
    }


def load_lanes(code: FunctionBuilder, pointers: Sequence[Pointer]) -> Vector:
    """Load one lane from each of `pointers`."""
    name = broadcast_constant(code, 0).name
    for lane, pointer in enumerate(pointers):
        scalar = f"{code.scalar_type} {_load_scalar(code, pointer)}"
        name = code.emit(f"insertelement {code.vector_type} {name}, {scalar}, i32 {lane}")
    return Vector(code, name)


def store_lanes(
    code: FunctionBuilder, value: Vector, pointers: Sequence[Pointer], accumulate: bool = False
) -> None:
    """Store one lane to each of `pointers` in order, or add it there if `accumulate` is true."""
    for lane, pointer in enumerate(pointers):
        scalar = code.emit(f"extractelement {value.typed}, i32 {lane}")
        if accumulate:
            scalar = code.emit(f"fadd {code.scalar_type} {_load_scalar(code, pointer)}, {scalar}")
        code.lines.append(f"store {code.scalar_type} {scalar}, ptr {code.emit_address(pointer)}")
        code.cached_values.pop(pointer.array, None)


def apply_index(
    code: FunctionBuilder, pointers: Sequence[Pointer], index: Vector, size: int, stride: int
) -> list[Pointer]:
    """Advance each lane's pointer by that lane's `index` times `stride`.

    The index is clamped to [0, `size`), so that no access is out of bounds.
    """
    index = select(index > 0, select(index < size - 1, index, size - 1), 0)
    advanced = []
    for lane, pointer in enumerate(pointers):
        scalar = code.emit(f"extractelement {index.typed}, i32 {lane}")
        integer = code.emit(f"fptosi {code.scalar_type} {scalar} to i64")
        advanced.append(code.advance_pointer(pointer, integer, stride))
    return advanced


def _broadcast_cached_lane(
    code: FunctionBuilder, pointer: Pointer, cache: dict[tuple[str, int, int], object]
) -> Vector | None:
    """Broadcast an array element from a cached vector. Return None on a cache miss."""
    size = code.lanes * code.itemsize
    for (base, offset, stride), value in cache.items():
        if base == pointer.base and stride == code.itemsize and 0 <= pointer.offset - offset < size:
            assert isinstance(value, Vector)
            if value.is_uniform:
                return value
            if getattr(pointer.array, "size", _MAX_SHUFFLED_BYTES + 1) <= _MAX_SHUFFLED_BYTES:
                lane = (pointer.offset - offset) // code.itemsize
                return shuffle_lanes(value, value, [lane] * code.lanes)
    return None


def _load_scalar(code: FunctionBuilder, pointer: Pointer) -> str:
    return code.emit(f"load {code.scalar_type}, ptr {code.emit_address(pointer)}")


def _load_broadcast(code: FunctionBuilder, pointer: Pointer) -> Vector:
    scalar = _load_scalar(code, pointer)
    first = code.emit(
        f"insertelement {code.vector_type} poison, {code.scalar_type} {scalar}, i32 0"
    )
    zeros = f"<{code.lanes} x i32> zeroinitializer"
    text = f"shufflevector {code.vector_type} {first}, {code.vector_type} poison, {zeros}"
    return Vector(code, code.emit(text), is_uniform=True)


def _make_mask_argument(code: FunctionBuilder, count: int) -> tuple[str, str]:
    return code.mask_type, mask_first_lanes(code, count).name
