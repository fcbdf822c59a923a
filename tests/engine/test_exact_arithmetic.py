"""Differential tests of the elementwise operations against numpy, on special and exact values."""

import itertools

import numpy as np
import pytest
from llvmlite import binding
from onnx_runtime import run_as_onnx
from scipy import special

from bprop.engine import OutOfRangeError, program
from bprop.engine.generate import jit
from bprop.engine.target import Target

pytestmark = [
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

EXACT_UNARY = [
    *(np.negative, np.positive, np.absolute, np.fabs, np.sign, np.square, np.sqrt, np.reciprocal),
    *(np.floor, np.ceil, np.trunc, np.rint, np.isnan, np.isinf, np.isfinite, np.logical_not),
]
EXACT_BINARY = [
    *(np.add, np.subtract, np.multiply, np.divide, np.fmod, np.remainder, np.floor_divide),
    *(np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal),
    *(np.copysign, np.heaviside, np.logical_and, np.logical_or, np.logical_xor),
]
ROUNDED_UNARY = [
    *(np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sin, np.cos, np.tan),
    *(np.arctan, np.sinh, np.cosh, np.tanh, np.arcsinh, np.arctanh),
    *(special.erf, special.expit, special.log_expit),
]


def get_name(function):
    return function.__name__


def make_special_values(dtype):
    info = np.finfo(dtype)
    magnitudes = [0, 0.1, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 7, 10, 1000, 1e10, 1e-20, 1e30, np.inf]
    magnitudes += [
        np.pi,
        np.pi / 2,
        89,
        710,
        1 - info.epsneg,
        1 / info.eps + 1,
        info.max,
        info.tiny,
    ]
    return np.array([np.nan, *magnitudes, *np.negative(magnitudes)], dtype)


def sample_values(dtype, seed):
    """Return random values of both signs: over the whole range, near 1, and multiples of 1/8."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    wide = np.exp2(rng.uniform(info.minexp, info.maxexp - 1, 2000))
    moderate = np.exp2(rng.uniform(-10, 30, 4000))
    values = np.concatenate(
        [wide, moderate, rng.normal(size=2000), rng.integers(80, size=2000) / 8]
    )
    return (values * rng.choice([-1, 1], values.size)).astype(dtype)


def make_arguments(dtype, argument_count):
    combinations = np.array(
        list(itertools.product(make_special_values(dtype), repeat=argument_count))
    )
    return [
        np.append(column, sample_values(dtype, seed)) for seed, column in enumerate(combinations.T)
    ]


def assert_matches(actual, expected, max_ulps=0):
    """Compare values and signs of zero. A subnormal result may have been flushed to zero."""
    expected, tiny = np.asarray(expected, actual.dtype), np.finfo(actual.dtype).tiny
    actual = np.where(
        (abs(expected) < 4 * tiny) & (expected != 0) & (abs(actual) < 4 * tiny), expected, actual
    )
    np.testing.assert_allclose(actual, expected, rtol=max_ulps * np.finfo(actual.dtype).eps, atol=0)
    is_zero = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(expected[is_zero]))


@pytest.mark.parametrize("ufunc", EXACT_UNARY + EXACT_BINARY, ids=get_name)
def test_exact_ufunc_equals_numpy(run_compiled, ufunc, dtype):
    args = make_arguments(dtype, ufunc.nin)
    assert_matches(run_compiled(ufunc, *args), ufunc(*args))


@pytest.mark.parametrize("ufunc", [*ROUNDED_UNARY, np.power, np.hypot], ids=get_name)
def test_rounded_ufunc_is_within_a_few_ulps_of_numpy(run_compiled, ufunc, dtype):
    args = make_arguments(dtype, ufunc.nin)
    assert_matches(
        run_compiled(ufunc, *args), ufunc(*args), max_ulps=16 if ufunc is special.erf else 8
    )


@pytest.mark.parametrize("ufunc", [*ROUNDED_UNARY, special.erfc, special.ndtr], ids=get_name)
def test_rounded_ufunc_is_exact_at_zero_and_infinity(run_compiled, ufunc, dtype):
    x = np.array([0, -0.0, np.inf, -np.inf, np.nan], dtype)
    assert_matches(run_compiled(ufunc, x), ufunc(x), max_ulps=ufunc is special.log_expit)


@pytest.mark.parametrize("ufunc", [np.maximum, np.minimum, np.logaddexp], ids=get_name)
def test_maximum_and_logaddexp_propagate_nan_and_infinity(run_compiled, ufunc, dtype):
    args = make_arguments(dtype, 2)
    tolerance = 4 * np.finfo(dtype).eps * (ufunc is np.logaddexp)
    np.testing.assert_allclose(run_compiled(ufunc, *args), ufunc(*args), tolerance, tolerance)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 8, 9, -1, -2, 0.5, -0.5, 1.5, 2.5, -1.5, 0.75])
def test_constant_exponent_matches_numpy(run_compiled, exponent, dtype):
    x = make_special_values(dtype)
    assert_matches(run_compiled(lambda x: x**exponent, x), x**exponent, max_ulps=4)


EXACT_CASES = {
    "log2": (np.log2, 2.0 ** np.arange(-126, 128)),
    "log10": (np.log10, 10.0 ** np.arange(-30, 31)),
    "floor of log10": (lambda x: np.floor(np.log10(x)), [999, 1000, 1001, 999_999, 9_999_999]),
    "exp2": (np.exp2, np.arange(-126, 128)),
    "power of 2 as int": (lambda k: (2.0**k).astype(int), np.arange(24)),
    "power of 10": (lambda k: 10.0**k, np.arange(11)),
    "integer power": (lambda k: 3 ** k.astype(int) + k.astype(int) ** 5, np.arange(15)),
    "cube": (lambda x: x**3, np.arange(-200, 200)),
    "fourth root": (lambda x: x**0.25, (np.arange(1, 64) / 2) ** 4),
    "traced square root": (lambda x: x ** (x[0] / 2), np.arange(1, 300) ** 2),
    "hypot": (lambda m: np.hypot(m * m - 49, 14 * m), np.arange(60)),
    "sine at its extremes": (np.sin, (np.arange(-50, 50) + 0.5) * np.pi),
    "cosine at its extremes": (np.cos, np.arange(-50, 50) * np.pi),
    "tiny negative remainder": (lambda x: np.stack(divmod(x, 1)), [-1e-30, -1e-10, -1e-7, -0.0]),
    "large quotient": (lambda x: np.stack([x % 0.1, x // 0.1, 7 % x]), 10.0 ** np.arange(30)),
    "difference of products": (lambda x: np.sqrt(x * x - abs(x) * abs(x)), np.arange(50) / 7),
    "rounded product": (lambda x: np.floor(x * 10 + 0.5), np.arange(200) / 20),
    "added zero": (lambda x: 1 / (x + 0), [-0.0, 0.0]),
    "integer zero": (
        lambda x: np.stack(
            [1 / (k := x.astype(int)), 1 / -k, 1 / (k * -2), 1 / (k % -2), 1 / (k // -3)]
        ),
        [-0.5, 0.5, -2, -1],
    ),
    "integer division": (
        lambda x: np.stack(divmod(x.astype(int), -7)),
        [-(2**24) + 1, -8, 0, 7, 2**24 - 1],
    ),
}


@pytest.mark.parametrize("name", EXACT_CASES)
def test_exact_result_equals_numpy(run_compiled, name, dtype):
    function, values = EXACT_CASES[name]
    x = np.array(values, dtype)
    assert_matches(run_compiled(function, x), function(x))


@pytest.mark.parametrize("name", ["log2", "exp2", "power of 2 as int", "hypot", "large quotient"])
def test_exported_exact_result_equals_numpy(name, dtype):
    function, values = EXACT_CASES[name]
    x = np.array(values, dtype)
    np.testing.assert_array_equal(run_as_onnx(function, x), function(x))


@pytest.mark.parametrize("ufunc", EXACT_BINARY[7:13], ids=get_name)
def test_comparison_with_float64_constant_equals_numpy(run_compiled, ufunc, dtype):
    thresholds = np.arange(-10, 11) / 10

    def compare(x):
        return np.stack([ufunc(x, thresholds), ufunc(thresholds, x), ufunc(x, thresholds[11])])

    x = thresholds.astype(dtype)
    assert_matches(run_compiled(compare, x), compare(x))


def test_negative_integer_exponent_sets_the_error_flag(run_compiled, dtype):
    with pytest.raises(OutOfRangeError):
        run_compiled(lambda x: 2 ** x.astype(int), np.array([3, -1], dtype))


def test_slow_paths_compile_for_arm(run_compiled, monkeypatch, dtype):
    target = Target(False, "generic", "+neon", np.dtype(dtype).itemsize)
    jit.find_target(target.itemsize)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()

    class Compiled(Exception):
        """An exception that returns the assembly and aborts a cross-compilation."""

    def emit_assembly(ir_text, target):
        machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(opt=1)
        raise Compiled(machine.emit_assembly(binding.parse_assembly(ir_text)))

    monkeypatch.setattr(program, "find_target", lambda itemsize: target)
    monkeypatch.setattr(program, "MachineCode", emit_assembly)
    with pytest.raises(Compiled) as compiled:
        run_compiled(lambda x: np.tan(x) ** np.log2(x) % np.log10(x), np.ones(50, dtype))
    for name in "pow", "fmod", "log2", "log10", "sin", "cos":
        assert f"bprop.libm.{name}" in str(compiled.value)
