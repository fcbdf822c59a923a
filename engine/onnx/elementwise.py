"""Lowering elementwise operations to the operators that ONNX Runtime supports for each dtype.

A comparison returns booleans, which are cast to floats only where an operation needs floats.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..approximations import compute_arctan_ratio, compute_scaled_erfc, fit_coefficients
from ..ops import Op
from .tensors import Operand, Tensor, apply_elementwise, apply_operator, cast


def lower_elementwise(op: Op, args: Sequence[Tensor], dtype: np.dtype) -> Tensor:
    """Lower the elementwise operation `op`, computed in `dtype`."""
    if op in _BOOLEAN_OPERATORS and all(arg.dtype == bool for arg in args):
        return apply_elementwise(_BOOLEAN_OPERATORS[op], *args)
    if op is Op.WHERE:
        return _where(cast(args[0], bool), cast(args[1], dtype), cast(args[2], dtype))
    return ELEMENTWISE_LOWERINGS[op](*(cast(arg, dtype) for arg in args))


def _bind_operator(op: str, dtype: type | None = None) -> Callable[..., Tensor]:
    return functools.partial(apply_elementwise, op, dtype=dtype)


_where, _exp, _log, _tanh = map(_bind_operator, ("Where", "Exp", "Log", "Tanh"))
_equal, _reciprocal = _bind_operator("Equal", bool), _bind_operator("Reciprocal")


def _is_constant(x: Tensor, value: float) -> bool:
    return x.value is not None and x.shape == () and x.value.item() == value


def _lower_maximum(a: Tensor, b: Tensor) -> Tensor:
    return apply_elementwise("Relu", a) if _is_constant(b, 0) else apply_elementwise("Max", a, b)


def _lower_copysign(a: Tensor, b: Tensor) -> Tensor:
    is_negative = b + _reciprocal(b) < 0  # the reciprocal distinguishes -0.0 from 0.0
    return _where(is_negative, -abs(a), abs(a))


def _lower_fmod(a: Tensor, b: Tensor) -> Tensor:
    return apply_operator("Mod", np.broadcast_shapes(a.shape, b.shape), a, b, fmod=1)


def _lower_log_in_base(base: int, x: Tensor) -> Tensor:
    """Return the logarithm of `x`, which is an exact integer if `x` is a power of `base`."""
    result = _log(x) / math.log(base)
    nearest = apply_elementwise("Round", result)
    return _where(_equal(apply_elementwise("Pow", base, nearest), x), nearest, result)


def _lower_expm1(x: Tensor) -> Tensor:
    t = _tanh(x * 0.5)
    return _where(abs(x) < 0.5, (t + t) / (1 - t), _exp(x) - 1)


def _lower_log1p(x: Tensor) -> Tensor:
    """Return log(1 + x). The factor x / (u - 1) corrects for the rounding of u = 1 + x."""
    u = x + 1
    small_result = _where(_equal(u, 1), x, _log(u) * (x / (u - 1)))
    return _where(x < 1, small_result, _log(u))


def _evaluate_polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """Return the polynomial Σ coefficients[n] · xⁿ."""
    total: Operand = coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = x * total + coefficient
    return x * total + coefficients[0]


def _lower_arctan(x: Tensor) -> Tensor:
    if x.dtype == np.float32:
        return apply_elementwise("Atan", x)
    is_small = abs(x) < 1
    small = _where(is_small, abs(x), _reciprocal(abs(x)))
    angle = small * _evaluate_polynomial(
        fit_coefficients(compute_arctan_ratio, 19), small * small * 2 - 1
    )
    return apply_elementwise("Sign", x) * _where(is_small, angle, math.pi / 2 - angle)


def _lower_absolute_erfc(x: Tensor) -> Tensor:
    """Return erfc(|x|)."""
    magnitude = apply_elementwise("Min", abs(x), 28)
    coefficients = fit_coefficients(compute_scaled_erfc, 10 if x.dtype == np.float32 else 24)
    return (
        _exp(-(magnitude * magnitude))
        * _evaluate_polynomial(coefficients, (magnitude - 3) / (magnitude + 3))
        / (magnitude + 3)
    )


def _lower_erfc(x: Tensor) -> Tensor:
    tail = _lower_absolute_erfc(x)
    return _where(x < 0, 2 - tail, tail)


def _lower_erf(x: Tensor) -> Tensor:
    if x.dtype == np.float32:
        return apply_elementwise("Erf", x)
    series = [2 / math.sqrt(math.pi) / divisor for divisor in (1, -3, 10, -42)]
    large_result = apply_elementwise("Sign", x) * (1 - _lower_absolute_erfc(x))
    return _where(abs(x) < 0.02, x * _evaluate_polynomial(series, x * x), large_result)


_BOOLEAN_OPERATORS = {Op.MINIMUM: "And", Op.MULTIPLY: "And", Op.MAXIMUM: "Or", Op.NOT_EQUAL: "Xor"}

ELEMENTWISE_LOWERINGS: dict[Op, Callable[..., Tensor]] = {
    Op.COPY: lambda a: a,
    Op.ADD: _bind_operator("Add"),
    Op.SUBTRACT: _bind_operator("Sub"),
    Op.MULTIPLY: _bind_operator("Mul"),
    Op.DIVIDE: lambda a, b: _reciprocal(b) if _is_constant(a, 1) else a / b,
    Op.FMOD: _lower_fmod,
    Op.NEGATIVE: _bind_operator("Neg"),
    Op.ABSOLUTE: _bind_operator("Abs"),
    Op.COPYSIGN: _lower_copysign,
    Op.SQRT: _bind_operator("Sqrt"),
    Op.MAXIMUM: _lower_maximum,
    Op.MINIMUM: _bind_operator("Min"),
    Op.LESS: _bind_operator("Less", bool),
    Op.LESS_EQUAL: _bind_operator("LessOrEqual", bool),
    Op.EQUAL: _equal,
    Op.NOT_EQUAL: lambda a, b: apply_elementwise("Not", _equal(a, b)),
    Op.WHERE: _where,
    Op.SIGN: _bind_operator("Sign"),
    Op.RINT: _bind_operator("Round"),
    Op.FLOOR: _bind_operator("Floor"),
    Op.EXP: _exp,
    Op.EXPM1: _lower_expm1,
    Op.LOG: _log,
    Op.LOG2: functools.partial(_lower_log_in_base, 2),
    Op.LOG10: functools.partial(_lower_log_in_base, 10),
    Op.LOG1P: _lower_log1p,
    Op.POWER: _bind_operator("Pow"),
    Op.TANH: _tanh,
    Op.SIN: _bind_operator("Sin"),
    Op.COS: _bind_operator("Cos"),
    Op.ARCTAN: _lower_arctan,
    Op.ERF: _lower_erf,
    Op.ERFC: _lower_erfc,
}
