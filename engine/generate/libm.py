"""The slow path of the vector formulas: one call of the C math library per lane."""

from .vectors import Mask, Vector, select

#: The functions that generated code may call, each also with the suffix "f" for float32.
LIBM_FUNCTIONS = ("pow", "fmod", "log2", "log10", "sin", "cos")
#: Prefix of the `LIBM_FUNCTIONS` symbols in LLVM's process-wide symbol table.
SYMBOL_PREFIX = "bprop.libm."


def call_libm(function_name: str, *args: Vector) -> Vector:
    """Call one of `LIBM_FUNCTIONS` for each lane of `args`."""
    code, result = args[0].code, "poison"
    symbol = SYMBOL_PREFIX + function_name + ("f" if code.is_float32 else "")
    for lane in range(code.lanes):
        scalars = [code.emit(f"extractelement {x.typed}, i32 {lane}") for x in args]
        scalar = code.emit_call(
            code.scalar_type, symbol, *((code.scalar_type, name) for name in scalars)
        )
        result = code.emit(
            f"insertelement {code.vector_type} {result}, {code.scalar_type} {scalar}, i32 {lane}"
        )
    return Vector(code, result, all(x.is_uniform for x in args))


def patch_with_libm(fast: Vector, mask: Mask, function_name: str, *args: Vector) -> Vector:
    """Return `fast`, with the C library's result in the lanes of `mask`.

    The calls are skipped if `mask` is all false. A lane's result never depends on other lanes.
    """
    code = fast.code
    values = [fast.name]
    with code.emit_if(mask.reduce_any(), values, is_unlikely=True):
        patched = select(mask, call_libm(function_name, *args), fast)
        values[0] = patched.name
    return Vector(code, values[0], patched.is_uniform)
