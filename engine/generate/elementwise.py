"""The elementwise operations on vectors. Booleans are represented as 1.0 and 0.0.

The C library's functions are scalar, so the transcendental functions are polynomial approximations.
They are accurate to a few ULPs, and treat NaN, infinity and signed zeros as numpy does. The C
library is called where a polynomial would be inaccurate, or might miss an exact result such as
log10(1000).
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from ..approximations import compute_arctan_ratio, compute_scaled_erfc, fit_coefficients
from ..ops import Op
from .libm import call_libm, patch_with_libm
from .vectors import Mask, Vector, broadcast_constant, call_intrinsic, emit_unfused, select

# Cody-Waite splits: each term but the last is short enough that its product with n is exact.
_LOG2 = (0.693359375, -2.1219444005469058e-4)
_PI_FLOAT32 = (3.140625, 0.0009670257568359375, 6.277114152908325e-07, 1.2154201256553421e-10)
_PI_FLOAT64 = (
    3.1415926218032837,
    3.1786509424591713e-08,
    1.2246467864107189e-16,
    1.2736634327021899e-24,
)

# A minimax fit: tanh x ≈ x · P(x²) / Q(x²), with an error below 2.2e-8 for x up to 9.
_TANH_P = (1, 0.13383980375255344, 3.4989962015992e-3, 2.0661264678888653e-5, 1.3419824944590848e-8)
_TANH_Q = (1, 0.46717301857202176, 0.02589020684639433, 3.291038579514347e-4, 7.804730592795043e-7)


def emit_maximum(a: Vector, b: Vector) -> Vector:
    return select(a.compare_unequal(a), a, select(a > b, a, b))


def _clip(x: Vector, limit: float) -> Vector:
    """Clip `x` to ±`limit`. NaN is preserved."""
    x = select(x > limit, limit, x)
    return select(x < -limit, -limit, x)


def _get_mantissa_bits(x: Vector) -> int:
    """Return the number of explicit mantissa bits of the float type."""
    return 23 if x.code.is_float32 else 52


def _round_small(x: Vector) -> Vector:
    """Round to the nearest integer. |x| must be below 2²² in float32, or 2⁵¹ in float64."""
    magic = 1.5 * 2.0 ** _get_mantissa_bits(x)  # adding `magic` rounds off all fraction bits
    return (x + magic) - magic


def _emit_rint(x: Vector) -> Vector:
    magic = 2.0 ** _get_mantissa_bits(x)
    return select(abs(x) < magic, call_intrinsic("copysign", (abs(x) + magic) - magic, x), x)


def _emit_floor(x: Vector) -> Vector:
    nearest = _emit_rint(x)
    return select(nearest > x, nearest - 1, nearest)


def _emit_fmod(a: Vector, b: Vector) -> Vector:
    """Return the exact remainder, with the sign of `a`. An FMA does not round q · b."""
    if not a.code.target.has_fma:
        return call_libm("fmod", a, b)
    dividend, divisor = abs(a), abs(b)
    quotient = dividend / divisor
    remainder = call_intrinsic("fma", -_emit_rint(quotient), divisor, dividend)
    remainder = select(remainder < 0, remainder + divisor, remainder)
    result = select(dividend < divisor, a, call_intrinsic("copysign", remainder, a))
    # The subtraction's result may be subnormal, which would be flushed, if `divisor` is tiny.
    is_tiny = (divisor < 1e-30) & (quotient > 0.5)
    return patch_with_libm(
        result, (quotient > 2.0 ** _get_mantissa_bits(a)) | is_tiny, "fmod", a, b
    )


def _evaluate_polynomial(coefficients: Sequence[float], x: Vector) -> Vector:
    """Σ coefficients[n] · xⁿ by Estrin's scheme, which has a short dependency chain."""
    terms = [broadcast_constant(x.code, coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [high * x + low for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms = pairs + terms[2 * len(pairs) :]
        x = x * x if len(terms) > 1 else x
    return terms[0]


def _make_power_of_two(n: Vector) -> Vector:
    """Return 2ⁿ for an integer n, by shifting n from the low bits into the exponent field."""
    bias = 127 if n.code.is_float32 else 1023
    return (n + (2.0 ** _get_mantissa_bits(n) + bias)).shift_bits("shl", _get_mantissa_bits(n))


def _extract_exponent(x: Vector) -> Vector:
    """floor(log₂ x) for a positive normal `x`, read from its exponent bits."""
    bias, mantissa_bits = 127 if x.code.is_float32 else 1023, _get_mantissa_bits(x)
    return x.shift_bits("lshr", mantissa_bits).set_bits((bias + mantissa_bits) << mantissa_bits) - (
        2.0**mantissa_bits + bias
    )


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """Return n and a small p such that exp(x) = 2ⁿ · (1 + p)."""
    n = _round_small(x * (1 / math.log(2)))
    r = (x - n * _LOG2[0]) - n * _LOG2[1]
    series = [1 / math.factorial(k + 2) for k in range(6 if x.code.is_float32 else 12)]
    return n, r + r * r * _evaluate_polynomial(series, r)


def _emit_exp(x: Vector) -> Vector:
    n, p = _split_exp(_clip(x, 110 if x.code.is_float32 else 750))
    half = _round_small(n * 0.5)  # 2ⁿ may overflow although the result does not
    return (p + 1) * _make_power_of_two(half) * _make_power_of_two(n - half)


def _emit_bounded_expm1(x: Vector) -> Vector:
    """Return exp(x) - 1, for `x` up to 40."""
    n, p = _split_exp(select(x < -40, -40, x))
    scale = _make_power_of_two(n)
    return scale * p + (scale - 1)


def _emit_tanh(x: Vector) -> Vector:
    if not x.code.is_float32:
        t = _emit_bounded_expm1(abs(x) * -2)
        return call_intrinsic("copysign", t / (t + 2), x)
    x = _clip(x, 10)
    square = x * x
    return _clip(
        x * _evaluate_polynomial(_TANH_P, square) / _evaluate_polynomial(_TANH_Q, square), 1
    )


def _emit_log(x: Vector) -> Vector:
    # x = 2ⁿ · (1 + f), with 1 + f between √½ and √2. The shift avoids subnormal intermediates.
    shift = select(x < 1, 64, -64)
    normal = x * _make_power_of_two(shift)
    n = _extract_exponent(normal * math.sqrt(2))
    f = normal * _make_power_of_two(-n) - 1
    n, s = n - shift, f / (f + 2)
    # log(1 + f) = 2 artanh(s) = 2s + s · tail, and 2s = f - s · f.
    series = [2 / (2 * k + 3) for k in range(4 if x.code.is_float32 else 10)]
    square = s * s
    tail = square * _evaluate_polynomial(series, square)
    result = n * _LOG2[0] + (f - (s * (f - tail) - n * _LOG2[1]))
    return select(
        x > 0, select(x < math.inf, result, x), select(x.compare_equal(0), -math.inf, math.nan)
    )


def _emit_log1p(x: Vector) -> Vector:
    u = x + 1
    correction = (x - (u - 1)) / u  # compensates for the rounding error of 1 + x
    return call_intrinsic(
        "copysign", _emit_log(u) + select(correction.compare_equal(correction), correction, 0), x
    )


def _is_near_integer(x: Vector) -> Mask:
    """Whether `x` differs from an integer by no more than the error of a series."""
    return abs(x - _emit_rint(x)) < abs(x) * (16 * 2.0 ** -_get_mantissa_bits(x))


def _emit_log_in_base(base: int, x: Vector) -> Vector:
    result = _emit_log(x) * (1 / math.log(base))
    return patch_with_libm(result, _is_near_integer(result), f"log{base}", x)


def _emit_power(x: Vector, y: Vector) -> Vector:
    """exp(y · log x), unless the true result may be exact or the exponential amplifies the error.

    The product is not finite for the special cases, such as `x` <= 0, so `pow` handles those too.
    """
    exponent = y * _emit_log(x)
    result = _emit_exp(exponent)
    may_be_exact = y.compare_equal(_emit_rint(y)) | _is_near_integer(result * 256)
    return patch_with_libm(result, may_be_exact | ~(abs(exponent) < 4), "pow", x, y)


def _is_odd(n: Vector) -> Mask:
    return (n * 0.5).compare_unequal(_round_small(n * 0.5))


def _emit_sin_or_cos(x: Vector, is_cosine: bool) -> Vector:
    """With x = n · π/2 + r, the result is ±sin r or ±cos r, depending on the quadrant."""
    n, r = _round_small(x * (2 / math.pi)), x
    for part in _PI_FLOAT32 if x.code.is_float32 else _PI_FLOAT64:
        r = r - n * (part / 2)
    square, terms = r * r, range(1, 5 if x.code.is_float32 else 9)
    sine_series = [(-1) ** k / math.factorial(2 * k + 1) for k in terms]
    cosine_series = [(-1) ** k / math.factorial(2 * k) for k in terms]
    sine = r * (1 + square * _evaluate_polynomial(sine_series, square))
    cosine = 1 + square * _evaluate_polynomial(cosine_series, square)
    quadrant = n + 1 if is_cosine else n
    result = select(_is_odd(quadrant), cosine, sine)
    result = select(_is_odd(_round_small(quadrant * 0.5 - 0.25)), -result, result)
    if not is_cosine:
        result = select(x.compare_equal(0), x, result)  # preserves the sign of zero
    # Above this limit on |x|, the products of n with the Cody-Waite terms of π are inexact.
    is_large = abs(x) > (2.0**12 if x.code.is_float32 else 2.0**22)
    return patch_with_libm(result, is_large, "cos" if is_cosine else "sin", x)


def _evaluate_interpolant(function: Callable[[float], float], degree: int, x: Vector) -> Vector:
    """Evaluate the Chebyshev interpolant of `function`, for `x` in [-1, 1]."""
    return _evaluate_polynomial(fit_coefficients(function, degree), x)


def _emit_arctan(x: Vector) -> Vector:
    is_large = abs(x) > 1
    small = select(is_large, 1 / abs(x), abs(x))
    angle = small * _evaluate_interpolant(
        compute_arctan_ratio, 9 if x.code.is_float32 else 19, 2 * small * small - 1
    )
    return call_intrinsic("copysign", select(is_large, math.pi / 2 - angle, angle), x)


def _emit_nonnegative_erfc(x: Vector) -> Vector:
    x = select(x > 28, 28, x)
    inverse = 1 / (x + 3)
    scaled = _evaluate_interpolant(
        compute_scaled_erfc, 10 if x.code.is_float32 else 24, (x - 3) * inverse
    )
    return _emit_exp(-(x * x)) * (scaled * inverse)


def _emit_erfc(x: Vector) -> Vector:
    tail = _emit_nonnegative_erfc(abs(x))
    tail = select(abs(x) < 2.0 ** -_get_mantissa_bits(x), 1, tail)  # erfc(0) is exactly 1
    return select(x < 0, 2 - tail, tail)


def _emit_erf(x: Vector) -> Vector:
    terms = range(6 if x.code.is_float32 else 12)
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in terms]
    large_result = call_intrinsic("copysign", 1 - _emit_nonnegative_erfc(abs(x)), x)
    return select(abs(x) < 0.5, x * _evaluate_polynomial(series, x * x), large_result)


def _convert_mask(mask: Mask) -> Vector:
    vector = select(mask, 1, 0)
    vector.source_mask = mask
    return vector


ELEMENTWISE_EMITTERS: dict[Op, Callable[..., Vector]] = {
    Op.COPY: lambda a: a,
    # Unfused, as in numpy. With an FMA, x * x - y * y could be nonzero or negative for x == y.
    Op.ADD: functools.partial(emit_unfused, "fadd"),
    Op.SUBTRACT: functools.partial(emit_unfused, "fsub"),
    Op.MULTIPLY: functools.partial(emit_unfused, "fmul"),
    Op.DIVIDE: operator.truediv,
    Op.FMOD: _emit_fmod,
    Op.NEGATIVE: lambda a: -a,
    Op.ABSOLUTE: lambda a: abs(a),
    Op.COPYSIGN: functools.partial(call_intrinsic, "copysign"),
    Op.SQRT: functools.partial(call_intrinsic, "sqrt"),
    Op.MAXIMUM: emit_maximum,
    Op.MINIMUM: lambda a, b: select(a.compare_unequal(a), a, select(a < b, a, b)),
    Op.LESS: lambda a, b: _convert_mask(a < b),
    Op.LESS_EQUAL: lambda a, b: _convert_mask(a <= b),
    Op.EQUAL: lambda a, b: _convert_mask(a.compare_equal(b)),
    Op.NOT_EQUAL: lambda a, b: _convert_mask(a.compare_unequal(b)),
    Op.WHERE: lambda a, b, c: select(a.source_mask or a.compare_unequal(0), b, c),
    Op.SIGN: lambda a: select(a > 0, 1, select(a < 0, -1, abs(a))),
    Op.RINT: _emit_rint,
    Op.FLOOR: _emit_floor,
    Op.EXP: _emit_exp,
    Op.EXPM1: lambda a: select(
        a > 40, _emit_exp(a), call_intrinsic("copysign", _emit_bounded_expm1(a), a)
    ),
    Op.LOG: _emit_log,
    Op.LOG2: functools.partial(_emit_log_in_base, 2),
    Op.LOG10: functools.partial(_emit_log_in_base, 10),
    Op.LOG1P: _emit_log1p,
    Op.POWER: _emit_power,
    Op.TANH: _emit_tanh,
    Op.SIN: lambda a: _emit_sin_or_cos(a, is_cosine=False),
    Op.COS: lambda a: _emit_sin_or_cos(a, is_cosine=True),
    Op.ARCTAN: _emit_arctan,
    Op.ERF: _emit_erf,
    Op.ERFC: _emit_erfc,
}
