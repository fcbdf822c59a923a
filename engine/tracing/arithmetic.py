"""Tracing rules for elementwise functions. Booleans and integers are stored as floats."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ..graph import View
from ..ops import Op
from .context import Rule, Value
from .promotion import get_common_dtype, get_operand_type
from .tracer import Tracer, as_tracers, get_broadcast_shape

_OVERFLOWING_OPS = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY)
_SELECTING_OPS = (Op.MAXIMUM, Op.MINIMUM, Op.MAX, Op.WHERE)
#: Operations on integers that may give -0.0, because the integers are stored as floats.
_ZERO_NEGATING_OPS = (Op.MULTIPLY, Op.DIVIDE, Op.NEGATIVE, Op.FMOD, Op.COPYSIGN, Op.RINT)
#: For each comparison, the direction in which either operand may be rounded without changing it.
_SAFE_ROUNDING = {
    Op.LESS: (-math.inf, math.inf),
    Op.LESS_EQUAL: (math.inf, -math.inf),
    Op.EQUAL: (math.nan, math.nan),
    Op.NOT_EQUAL: (math.nan, math.nan),
}


def trace_elementwise(op: Op, *operands: Value, dtype: DTypeLike | None = None) -> Tracer:
    """Add the operation `op`, with numpy's broadcasting and, by default, numpy's result dtype."""
    arrays = as_tracers(operands)
    context, shape = arrays[0].context, get_broadcast_shape(arrays)
    if op in _SAFE_ROUNDING and context.dtype == np.float32:
        arrays = as_tracers(_narrow_compared_constant(op, operands))
    dtype = (
        _resolve_dtype(op, *map(get_operand_type, operands)) if dtype is None else np.dtype(dtype)
    )
    if dtype != context.dtype:
        context.check_dtype(dtype)
        op = Op.MAXIMUM if op is Op.ADD and dtype.kind == "b" else op
    views = [array.view.broadcast(shape) for array in arrays]
    view = context.builder.fold_elementwise(op, *views)
    if dtype.kind == "i":
        needs_positive_zero = op in _ZERO_NEGATING_OPS and view not in views
    else:  # `fold_elementwise` drops an added zero, but -0.0 + 0 is 0.0
        needs_positive_zero = op is Op.ADD and any(map(_is_positive_zero, operands))
    if needs_positive_zero and view.constant_value is None:
        view = context.builder.add_elementwise(Op.ADD, view, context.builder.add_scalar(0, shape))
    result = Tracer(context, view, dtype, is_scalar=not shape)
    can_overflow = dtype.kind == "i" and (op in _OVERFLOWING_OPS or dtype.itemsize < 4)
    return check_integer_range(result) if can_overflow else result


@functools.cache
def _resolve_dtype(op: Op, *operand_types: type | np.dtype) -> np.dtype:
    ufunc: Value = getattr(np, op.name.lower(), np.exp)  # numpy has no erf or erfc
    return ufunc.resolve_dtypes((*operand_types, None))[-1]


def _is_positive_zero(value: Value) -> bool:
    return type(value) in (int, float) and value == 0 and math.copysign(1, value) > 0


def _narrow_compared_constant(op: Op, values: Sequence[Value]) -> list[Value]:
    """Round a constant to float32 so that the comparison `op` gives numpy's float64 result.

    In numpy, `np.float32(0.1) > np.float64(0.1)` is true.
    """
    operands = list(values)
    for index, direction in enumerate(_SAFE_ROUNDING[op]):
        constant, other = values[index], values[1 - index]
        if type(constant) is Tracer or other.dtype == np.float64:
            continue
        if get_common_dtype(constant, other) == np.float64:
            wide = np.asarray(constant, np.float64)
            with np.errstate(all="ignore"):
                narrow = wide.astype(np.float32)
                is_safe = (narrow == wide) | ((narrow - wide) * direction > 0)
                operands[index] = np.where(is_safe, narrow, np.nextafter(narrow, direction))
    return operands


def check_integer_range(result: Tracer) -> Tracer:
    """Return the integer array `result`, with a runtime check that it is represented exactly."""
    context = result.context
    limit = min(context.max_exact_integer, np.iinfo(result.dtype).max)
    if result.size and not _compute_magnitude_bound(result.view, max_depth=6) < limit:
        context.add_runtime_check((abs(result.wrap_view(result.view, context.dtype)) < limit).view)
    return result


def _compute_magnitude_bound(view: View, max_depth: int) -> float:
    """Return an upper bound on `abs(view)`, from the last `max_depth` operations."""
    node, op = view.node, view.node.op
    if op is Op.CONSTANT:
        return float(np.abs(node.value).max())
    if op.properties.is_comparison:
        return 1
    if max_depth == 0 or op not in (*_OVERFLOWING_OPS, *_SELECTING_OPS, Op.SUM):
        return math.inf
    bounds = [_compute_magnitude_bound(arg, max_depth - 1) for arg in node.args]
    if op is Op.SUM:
        return math.prod(bounds) * math.prod(node.args[0].shape[len(node.shape) :])
    return math.prod(bounds) if op is Op.MULTIPLY else sum(bounds)


def trace_astype(a: Tracer, dtype: DTypeLike, copy: bool = True) -> Tracer:
    dtype = np.dtype(dtype)
    if dtype.kind == "b" and a.dtype.kind != "b":
        return a != 0
    if dtype in (np.int32, np.int64) and a.dtype.kind == "f":
        return check_integer_range(a.wrap_view((trace_trunc(a) + 0).view, dtype))
    preserves_values = a.dtype.kind in "bi" and (dtype.kind == "f" or dtype in (np.int32, np.int64))
    if not (preserves_values or dtype in (a.dtype, a.context.dtype)):
        a.context.reject(f"converts {a.dtype} to {dtype}, which the compiler does not support")
    return a.wrap_view(a.view, dtype)


def trace_where(condition: Value, x: Value, y: Value) -> Tracer:
    result = trace_elementwise(Op.WHERE, condition, x, y, dtype=get_common_dtype(x, y))
    return result.wrap_view(result.view)


def trace_power(base: Value, exponent: Value) -> Tracer:
    """Trace a power. A small constant multiple of 1/2 as `exponent` uses products and sqrt."""
    halves = 2 * float(exponent) if isinstance(exponent, int | float | np.number) else 0
    has_integer_base = halves and base.dtype.kind != "f"
    is_small_constant = halves != 0 and halves in range(-16, 17)
    if not is_small_constant or (has_integer_base and type(exponent) is not int):
        result = trace_elementwise(Op.POWER, base, exponent)
        if result.dtype.kind != "i":
            return result
        if type(exponent) is Tracer and exponent.size:  # numpy raises for a negative exponent
            result.context.add_runtime_check((exponent >= 0).view)
        return check_integer_range(trace_rint(result))
    if halves % 2 and halves != 1:  # unlike sqrt, pow gives -0.0 and -inf a positive result
        base = trace_where(base == -math.inf, math.inf, base + 0)
    factors = [base] * int(abs(halves) // 2) + [np.sqrt(base) for _ in range(int(halves % 2))]
    result = functools.reduce(np.multiply, factors[1:], factors[0] * 1)
    return result if halves > 0 else 1 / result


def trace_clip(
    a: Value, a_min: Value = None, a_max: Value = None, *, min: Value = None, max: Value = None
) -> Tracer:
    lower = min if a_min is None else a_min
    upper = max if a_max is None else a_max
    if type(a) is Tracer:  # all three operands are promoted together
        a = a.wrap_view(a.view, get_common_dtype(*[x for x in (a, lower, upper) if x is not None]))
    a = np.copy(a) if lower is None else np.maximum(a, lower)
    return a if upper is None else np.minimum(a, upper)


def make_logical_rule(function: Callable[..., Value], is_bitwise: bool = False) -> Rule:
    """Return a rule that converts its operands to booleans, and then calls `function`."""

    def trace_logical(*operands: Value) -> Tracer:
        arrays = as_tracers(operands)
        if is_bitwise and any(array.dtype != bool for array in arrays):
            arrays[0].context.reject(
                "applies a bitwise operator to integers; only bool is supported"
            )
        return function(*(array.astype(bool, copy=False) for array in arrays))

    return trace_logical


def trace_rint(a: Tracer) -> Tracer:
    return trace_elementwise(Op.RINT, a, dtype=a.dtype)


def trace_trunc(a: Tracer) -> Tracer:
    return trace_elementwise(Op.COPYSIGN, np.floor(abs(a)), a, dtype=a.dtype)


def trace_fmod(a: Value, b: Value) -> Tracer:
    """Trace the exact remainder of a / b, which has the sign of `a`."""
    result = trace_elementwise(Op.FMOD, a, b)
    if result.dtype.kind == "i" and result.size:  # for integers, numpy makes n % 0 zero, not NaN
        result.context.add_runtime_check((result == result).view)
    return result


def trace_divmod(a: Value, b: Value) -> tuple[Tracer, Tracer]:
    """Trace `a // b` and `a % b` by the steps of numpy's `npy_divmod`, for equal rounding."""
    truncated = trace_fmod(a, b)
    # The remainder must have the sign of `b`.
    is_adjusted = (truncated != 0) & ((truncated < 0) != np.less(b, 0))
    remainder: Value = trace_where(is_adjusted, truncated + b, truncated)
    quotient = trace_elementwise(Op.DIVIDE, a - truncated, b, dtype=truncated.dtype) - is_adjusted
    if truncated.dtype.kind != "i":
        ratio, floor = np.divide(a, b), np.floor(quotient)
        rounded = np.copysign(floor + (quotient - floor > 0.5), ratio)
        quotient, remainder = trace_where(np.equal(b, 0), ratio, rounded), np.copysign(remainder, b)
    return truncated.wrap_result(quotient.view), truncated.wrap_result(remainder.view)


def trace_arcsinh(a: Tracer) -> Value:
    magnitude = abs(a)
    square = magnitude * magnitude
    near_zero = np.log1p(magnitude + square / (1 + np.sqrt(1 + square)))
    return np.copysign(trace_where(magnitude > 1e9, np.log(magnitude) + math.log(2), near_zero), a)


def trace_sinh(a: Tracer) -> Value:
    half = np.expm1(abs(a) / 2)  # with half the argument, no intermediate overflows early
    ratio = trace_where(half == math.inf, 1, half / (half + 1))
    return np.copysign((half + ratio) / 2 * (half + 1 + 1 / (half + 1)), a)


def trace_hypot(a: Value, b: Value) -> Tracer:
    """Trace `np.hypot`. Exact scaling by a power of two prevents overflow and underflow."""
    larger = np.maximum(abs(a), abs(b)) * 1.0
    limit = 2.0 ** (np.finfo(larger.context.dtype).maxexp * 3 // 8)
    scale = trace_where(larger > limit, limit**-2, trace_where(larger < 1 / limit, limit**2, 1))
    scale = larger.wrap_result(scale.view)
    length = np.sqrt((a * scale) ** 2 + (b * scale) ** 2) / scale
    return larger.wrap_result(trace_where(np.isinf(a) | np.isinf(b), math.inf, length).view)


def trace_logaddexp(a: Value, b: Value) -> Tracer:
    return np.maximum(a, b) + np.log1p(np.exp(trace_where(a == b, 0, -abs(a - b))))
