"""Each tracing rule has a test case in `CASES`, which must call the rule and match numpy."""

import itertools
import operator
import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx_runtime import run_as_onnx
from scipy import special

from bprop.engine import TraceBuilder, Unreplayable
from bprop.engine.tracing.rules import EXTERNAL_RULES, RULES


def make_indices(a, stop):
    """Return data-dependent integers in `range(stop)`."""
    return (abs(a) * 37).astype(int) % stop


def apply_to_copy(mutate):
    def compute_result(a, b):
        a = a.copy()
        mutate(a, b)
        return a

    return compute_result


def set_items(a, b):
    a[1:, ::2] = b[:-1, :1]
    a.T[3] += 1
    a[np.arange(4), make_indices(b[:, 0], 18)] -= 1
    a[[2, 0], 5:] = b[:2, 5:]
    a[:, 3:3] = 7
    a[b > 1] = 0


def add_at(a, b):
    np.add.at(a, make_indices(b.T[:, :3], 4), b[0] * b.T[:, :3, None])
    np.add.at(a, (make_indices(b, 4), make_indices(a, 18)), b)
    np.add.at(a, [1, 1, 3], 2.0)


UNARY_FUNCTIONS = """
absolute fabs sign floor ceil trunc rint round exp expm1 exp2 tanh sin cos tan arctan sinh cosh
arcsinh negative positive square reciprocal isnan isinf isfinite logical_not copy ravel transpose
fliplr flipud flip tril triu diagonal trace sum mean var std max amax min amin argmax argmin cumsum
prod any all ones_like zeros_like
""".split()  # noqa: SIM905
BINARY_FUNCTIONS = """
add subtract multiply divide maximum minimum less less_equal greater greater_equal equal not_equal
copysign hypot logaddexp heaviside fmod remainder floor_divide vdot outer append
""".split()  # noqa: SIM905

# In each case, the arrays `a` and `b` have the shape (4, 18).
CASES = {
    **{name: lambda a, b, name=name: getattr(np, name)(a) for name in UNARY_FUNCTIONS},
    **{name: getattr(np, name) for name in BINARY_FUNCTIONS},
    **{
        name: lambda a, b, name=name: getattr(np, name)(abs(a))
        for name in ("sqrt", "log", "log1p", "log2", "log10")
    },
    **{
        f"scipy.special.{name}": lambda a, b, name=name: getattr(special, name)(2 * a)
        for name in ("erf", "erfc", "expit", "log_expit", "ndtr", "exp2", "expm1", "round")
    },
    **{
        f"{kind}_{name}": lambda a, b, name=f"{kind}_{name}": getattr(np, name)(a > 0, b > 0)
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor")
    },
    **{
        name: lambda a, b, name=name: getattr(np, name)([a, b[::-1], np.ones((4, 18), a.dtype)])
        for name in ("concatenate", "stack", "hstack", "vstack")
    },
    "invert": lambda a, b: ~(a > 0),
    "astype": lambda a, b: (a * 3).astype(int) + (b > 0).astype(a.dtype) + a.astype(bool),
    "where": lambda a, b: np.where(a > 0, b, 2),
    "clip": lambda a, b: np.clip(a, -0.5, b * b),
    "power": lambda a, b: abs(a) ** b + a**3 + a ** np.floor(b) + make_indices(a, 9) ** 2,
    "divmod": lambda a, b: np.stack(divmod(a, b)),
    "arctanh": lambda a, b: np.arctanh(a / 5),
    "add.reduce": lambda a, b: np.add.reduce(a),
    "scipy.special.log1p": lambda a, b: special.log1p(abs(a)),
    "numpy._core.umath.clip": lambda a, b: np.ones(18, a.dtype).clip(a, b),
    "linalg.trace": lambda a, b: np.linalg.trace(a.reshape(4, 3, 6), offset=1),
    "linalg.diagonal": lambda a, b: np.linalg.diagonal(a.reshape(4, 3, 6), offset=-1),
    "linalg.matmul": lambda a, b: np.linalg.matmul(a, b.T),
    "linalg.outer": lambda a, b: np.linalg.outer(a[0], b[:, 0]),
    "linalg.tensordot": lambda a, b: np.linalg.tensordot(a, b.T, axes=1),
    "linalg.norm": lambda a, b: np.linalg.norm(a, axis=1),
    "matmul": lambda a, b: a.reshape(2, 2, 3, 6) @ b.reshape(2, 1, 6, 6),
    "dot": lambda a, b: np.dot(a[0], b.reshape(2, 18, 2)) + np.dot(a[:2], b[:2].T),
    "tensordot": lambda a, b: np.tensordot(
        a.reshape(4, 3, 6), b.reshape(6, 3, 4), ([0, 2], [2, 0])
    ),
    "einsum": lambda a, b: (
        np.einsum("bij,bkj,k->bi", a.reshape(4, 3, 6), b.reshape(4, 3, 6), b[0, :3])
        + np.einsum("ij,ij->ij", a[:, :1], b[:, :3])
        + np.einsum("...ii", a.reshape(4, 2, 3, 3))[:, :1]
        + np.einsum("ik,jk", a[:, :1], b[:3])
    ),
    "operator.getitem": lambda a, b: (
        a[make_indices(b, 4), -1 - make_indices(a, 18)]
        + a[make_indices(b[:, 0], 4)]
        + a[::-1, make_indices(b[0], 18)]
    ),
    "operator.setitem": apply_to_copy(set_items),
    "copyto": apply_to_copy(lambda a, b: np.copyto(a, b[0])),
    "add.at": apply_to_copy(add_at),
    "take": lambda a, b: np.take(a, make_indices(b[:2, :3], 18), axis=1) + a.take([[5], [70]]),
    "take_along_axis": lambda a, b: np.take_along_axis(a, b.argmax(axis=1, keepdims=True), 1),
    "put_along_axis": apply_to_copy(lambda a, b: np.put_along_axis(a, b.argmin(0)[None], 9, 0)),
    "squeeze": lambda a, b: a[:1].squeeze(),
    "expand_dims": lambda a, b: np.expand_dims(a, 1),
    "swapaxes": lambda a, b: a.reshape(4, 3, 6).swapaxes(0, 2),
    "moveaxis": lambda a, b: np.moveaxis(a.reshape(4, 3, 6), 0, -1),
    "atleast_1d": lambda a, b: np.atleast_1d(a.sum()),
    "atleast_2d": lambda a, b: np.atleast_2d(a[0]),
    "broadcast_to": lambda a, b: np.broadcast_to(a[:, :1], (2, 4, 5)),
    "split": lambda a, b: np.split(a, 3, axis=1)[1],
    "array_split": lambda a, b: np.array_split(a, 4, axis=1)[2],
    "hsplit": lambda a, b: np.hsplit(a, [1, 7])[1],
    "vsplit": lambda a, b: np.vsplit(a, 2)[1],
    "lib.stride_tricks.sliding_window_view": lambda a, b: sliding_window_view(a, (2, 3))[
        :, ::2
    ].max(axis=(2, 3)),
    "reshape": lambda a, b: a.T.reshape(4, 18) + b.reshape(2, 6, 6).reshape(4, -1),
    "column_stack": lambda a, b: np.column_stack([a[:, 0], b]),
    "tile": lambda a, b: np.tile(a, (2, 1, 3)),
    "repeat": lambda a, b: a.repeat(2, axis=1).repeat([1, 0, 3, 2], axis=0),
    "roll": lambda a, b: np.roll(a, (1, -20), (0, 1)) + np.roll(b, 5),
    "delete": lambda a, b: np.delete(a, [1, 5], axis=1),
    "pad": lambda a, b: (
        np.pad(a, ((1, 0), (2, 3)), constant_values=2) * np.pad(b, ((0, 1), (4, 1)), "reflect")
    ),
    "diag": lambda a, b: np.diag(a[0, :3], 1) + np.diag(b, 2),
    "diagflat": lambda a, b: np.diagflat(a[:2, :2]),
    "full_like": lambda a, b: np.full_like(a, b[0, 0], shape=(2, 3)),
    "empty_like": lambda a, b: np.add(a, b, out=np.empty_like(a)),
    "shape": lambda a, b: a * np.shape(a)[1],
    "ndim": lambda a, b: a * np.ndim(a),
    "size": lambda a, b: a * np.size(a) + np.size(a, 0),
}


def find_rule_entry(name):
    """Return the table that holds the rule for a case of `CASES`, and the rule's key."""
    module_name, _, attribute = name.rpartition(".")
    if (module_name, attribute) in EXTERNAL_RULES:
        return EXTERNAL_RULES, (module_name, attribute)
    if module_name == "operator":
        return RULES, getattr(operator, attribute)
    return RULES, operator.attrgetter(name)(np)


def test_every_rule_has_a_test_case():
    assert {find_rule_entry(name)[1] for name in CASES} == {*RULES, *EXTERNAL_RULES}


@pytest.mark.parametrize(
    "function",
    [np.emath.sqrt, np.emath.log, np.emath.log2, np.emath.log10, np.emath.arctanh],
)
def test_unsupported_function_with_a_supported_name_is_rejected(function):
    with pytest.raises(Unreplayable, match=rf"calls numpy\..*\.{function.__name__}"):
        function(TraceBuilder(float).add_variable((3,)))


@pytest.mark.parametrize("trace_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_result_dtype_matches_numpy(name, trace_dtype):
    arrays = np.random.default_rng(0).uniform(1, 4, (2, 4, 18)).astype(trace_dtype)
    for dtypes in itertools.product([bool, np.int32, np.int64, trace_dtype], repeat=2):

        def compute_result(a, b, dtypes=dtypes):
            return CASES[name](a.astype(dtypes[0]), b.astype(dtypes[1]))

        try:
            with np.errstate(all="ignore"):
                expected = compute_result(*arrays)
        except TypeError:  # numpy has no loop for these dtypes
            assert dtypes != (trace_dtype, trace_dtype)
            continue
        builder = TraceBuilder(trace_dtype)
        try:
            actual = compute_result(*[builder.add_variable(array.shape) for array in arrays])
        except Unreplayable:  # some ufuncs promote booleans to a dtype that is too narrow
            assert bool in dtypes, dtypes
            assert re.search("(in|to) (float16|float32|int8)", builder.fallback_reason), dtypes
        else:
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), dtypes


@pytest.mark.parametrize("name", CASES)
def test_rule_matches_numpy_on_integers(run_compiled, name):
    def compute_result(a, b):
        return CASES[name](a.astype(int), b.astype(int))

    a, b = np.random.default_rng(0).choice([-3.0, -2, -1, 1, 2, 3, 4], (2, 4, 18))
    if name == "power":  # numpy rejects negative integer exponents
        b = abs(b)
    if name == "prod":  # the product of 72 factors must stay below 2**53
        a[1:] = np.sign(a[1:])
    with np.errstate(all="ignore"):
        expected = compute_result(a, b)
    np.testing.assert_allclose(run_compiled(compute_result, a, b), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_rule_matches_numpy(run_compiled, monkeypatch, name, dtype):
    rules, key = find_rule_entry(name)
    calls, rule = [], rules[key]
    monkeypatch.setitem(
        rules, key, lambda *args, **kwargs: calls.append(1) or rule(*args, **kwargs)
    )
    a, b = np.random.default_rng(0).standard_normal((2, 4, 18)).astype(dtype)
    expected, actual = np.asarray(CASES[name](a, b)), run_compiled(CASES[name], a, b)
    assert calls
    assert actual.shape == expected.shape
    tolerance = 50 * np.finfo(dtype).eps
    np.testing.assert_allclose(actual, expected.astype(float), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_onnx_export_of_rule_matches_numpy(name, dtype):
    def compute_batch(a, b):
        return np.expand_dims(CASES[name](a, b), 0)

    a, b = np.random.default_rng(0).standard_normal((2, 4, 18)).astype(dtype)
    expected, actual = compute_batch(a, b), run_as_onnx(compute_batch, a, b)
    assert actual.shape == expected.shape
    tolerance = 50 * np.finfo(dtype).eps
    np.testing.assert_allclose(actual, expected.astype(float), rtol=tolerance, atol=tolerance)
