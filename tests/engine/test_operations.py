"""Compiled numpy expressions match numpy, on random shapes and on special values."""

import numpy as np
import pytest
from compiled_loop import run_traces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from bprop.engine import TraceBuilder, Unreplayable


def assign_by_mask_and_slice(a, b):
    a = a.copy()
    a[b < 0] = 0
    a[:, :1] = b[:, -1:]
    a *= 2
    return a


def increment_aliased_scalar(a, b):
    total = first = a.sum()
    total += b.sum()
    return total * first


# In each expression, the arrays `a` and `b` have the same shape.
EXPRESSIONS = [
    lambda a, b: a + b * 2 - 3 / (1 + b**2) - (a * b - a) + (a * a + b * b),
    lambda a, b: -a + (+b) * np.float32(2) + np.square(a) + np.reciprocal(2 + np.fabs(b)),
    lambda a, b: a**3 + abs(b) ** 0.5 + (1 + abs(a)) ** -1.5 + abs(a) ** 1.3 + 2**b + np.exp2(a),
    lambda a, b: np.exp(a) + np.expm1(b) + np.log(abs(a)) + np.log1p(abs(b)) + np.tanh(a),
    lambda a, b: np.log2(abs(a)) + np.log10(abs(b)) + np.sqrt(abs(a)) + np.logaddexp(0, b),
    lambda a, b: np.sin(a) + 2 * np.cos(b) + np.tan(np.tanh(a)) + np.arctan(b) + np.sinh(a),
    lambda a, b: np.cosh(a) + np.arcsinh(b) + np.arctanh(np.tanh(a) / 2) + special.expit(b),
    lambda a, b: special.erf(a) + 2 * special.erfc(b),
    lambda a, b: np.maximum(a, b) + 2 * np.minimum(a, 0) + np.clip(b, -0.5, 1) + a.clip(min=0),
    lambda a, b: np.sign(a) + np.floor(b) + 2 * np.ceil(a) + np.heaviside(b, 0.5),
    lambda a, b: (a > b) + 2 * (a <= 0) + 4 * (a == a) + 8 * (a != b) + 16.0 * (b >= 1),
    lambda a, b: ((a > 0) & (b > 0) | ~(a < -1)) ^ np.logical_not(b < 0.5),
    lambda a, b: ((a > 0) + (b > 0)) * a + (a > 0).astype(float) + np.isfinite(a) - np.isnan(b),
    lambda a, b: np.where(a > 0, a, 0.1 * b) + np.where(b > 0, 1, 0.01),
    lambda a, b: a + b[0] - a[:, :1] * b.sum(axis=0) + b[0, 0],
    lambda a, b: a.sum(axis=1) + np.sum(b * a, -1) + (a > 0).sum(axis=1) + b.sum(),
    lambda a, b: a.max(axis=1, keepdims=True) - b.min(axis=0) + a.max() + np.amin(b),
    lambda a, b: a.T.max(axis=1) + (a + b).T.min(axis=0).sum(),
    lambda a, b: a.mean(axis=0) + b.var(axis=0) + np.std(a) + np.linalg.norm(b, axis=0),
    lambda a, b: (a > 1).any(axis=1) + 2.0 * (b < 1).all(axis=1) + np.tanh(a[:, :3]).prod(axis=1),
    lambda a, b: a @ b.T,
    lambda a, b: a.T @ b + 2 * np.dot(b.T, a) + a[0],
    lambda a, b: (a @ b.T + (a @ b.T).T) @ a - 0.5 * b,
    lambda a, b: a @ b[0] + b[:, 0] @ (a @ a.T) + np.vdot(a, b) + a[0] @ b[0],
    lambda a, b: np.outer(a[0], b[:, 0]) + a.T,
    lambda a, b: np.einsum("bi,bj->ji", a, b) + np.einsum("bi,bi->i", a, b) + np.tensordot(a, b),
    lambda a, b: ((a[:, None, :] - b[None, :5]) ** 2).sum(axis=2),
    lambda a, b: (
        (a[:, :, None] * b[:, None, :3]).max(axis=1) + (a[None] * b[:2, None]).sum((0, 2))[:, None]
    ),
    lambda a, b: (a[:, None, :] @ b[:, :, None])[:, 0],
    lambda a, b: a.reshape(-1) + b.T.ravel() + a.flatten()[::-1],
    lambda a, b: a.reshape(a.shape[::-1]) + b.transpose(1, 0) + np.swapaxes(a, 0, 1),
    lambda a, b: np.concatenate([a, np.ones((len(a), 1)), b], axis=1),
    lambda a, b: np.stack([a, b]).mean(axis=0) + np.split(np.hstack([a, b]), 2, axis=1)[1],
    lambda a, b: np.pad(a, 1)[1:-1, 2:] + np.roll(b, 1, axis=0) + np.tile(a[:1], (len(a), 1)),
    lambda a, b: np.ones_like(a) * b + np.zeros_like(a) + np.broadcast_to(b[0], a.shape),
    lambda a, b: a * np.arange(a.shape[1]) + np.arange(b.size).reshape(b.shape) / b.size,
    lambda a, b: np.full_like(a, 3),
    lambda a, b: b.T,
    assign_by_mask_and_slice,
    increment_aliased_scalar,
]
SIZES = st.sampled_from([1, 2, 3, 5, 8, 15, 16, 17, 33, 70])


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=lambda f: f.__code__.co_firstlineno)
@settings(max_examples=6)
@given(row_count=SIZES, column_count=SIZES, dtype=st.sampled_from([np.float32, np.float64]))
def test_expression_matches_numpy(run_compiled, expression, row_count, column_count, dtype):
    a, b = (
        np.random.default_rng([row_count, column_count])
        .standard_normal((2, row_count, column_count))
        .astype(dtype)
    )
    expected = np.asarray(expression(a, b), float)
    tolerance = 200 * np.finfo(dtype).eps * (1 + np.abs(expected).max())
    np.testing.assert_allclose(run_compiled(expression, a, b), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(203, 601, 131), (64, 2100, 70), (700, 9, 300), (1, 3000, 257)])
def test_tiled_parallel_matmul_matches_numpy(run_compiled, shape, dtype):
    rng, (m, k, n) = np.random.default_rng(0), shape
    a, b, c = (rng.standard_normal(s).astype(dtype) for s in [(m, k), (k, n), (m, n)])

    def compute_layer(a, b, c):
        return a.T @ np.tanh(0.01 * (a @ b) + c) - 2 * b

    tolerance = 2000 * np.finfo(dtype).eps
    np.testing.assert_allclose(
        run_compiled(compute_layer, a, b, c), compute_layer(a, b, c), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [np.exp, np.expm1, np.log, np.log1p, np.tanh])
def test_transcendental_error_is_within_a_few_ulps(run_compiled, function, dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    full_range = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 1e-3, 40_000))
    moderate = np.exp2(rng.uniform(-30, 10, 40_000))
    x = np.concatenate(
        [full_range, -full_range, moderate, -moderate, 1 + moderate, 1 - moderate]
    ).astype(dtype)
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.longdouble))
        rounded, actual = exact.astype(dtype), run_compiled(function, x)
    is_normal = np.isfinite(rounded) & (np.abs(rounded) > 4 * info.smallest_normal)
    ulps = np.abs(actual[is_normal] - exact[is_normal]) / np.spacing(np.abs(rounded[is_normal]))
    assert ulps.max() <= (5 if function is np.tanh and dtype is np.float32 else 3.5)
    non_normal = actual[~is_normal], rounded[~is_normal]  # subnormal results are flushed to zero
    np.testing.assert_allclose(*non_normal, rtol=0, atol=4 * info.smallest_normal)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [
        *(np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sqrt, np.sign, np.isnan, np.isinf),
        lambda x: np.maximum(x, x[::-1]),
        lambda x: np.minimum(x, 0),
        lambda x: np.clip(x, -1, 1),
        lambda x: np.stack([x, x[::-1]]).max(axis=0),
        lambda x: np.stack([x, np.ones_like(x)], axis=1).max(axis=1),
        lambda x: 0 * x,
    ],
)
def test_nan_and_infinity_propagate_as_in_numpy(run_compiled, function, dtype):
    x = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 1e4, -1e4, np.finfo(dtype).max], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run_compiled(function, x), function(x), rtol=1e-6)


def test_padding_lanes_do_not_affect_reductions(run_compiled):
    a = np.random.default_rng(0).uniform(1, 2, (3, 5))

    def reduce_logarithms(a):  # log maps the zeros in the padding lanes to non-finite values
        values = np.log(a) + 1 / a
        return values @ values.T + values.max(axis=1) + values.sum()

    np.testing.assert_allclose(run_compiled(reduce_logarithms, a), reduce_logarithms(a), rtol=1e-13)


def update_through_views(a):
    total = np.zeros_like(a)
    left, middle = total[:, :2], total[:, 1:3]
    left += a[:, 2:]
    middle[1:] *= 2
    total[0, 0] += a[1, 1]
    copied = total[[0, 1]]
    copied += 1
    return total + left.sum() + copied.sum()


def update_masked_selections(a):
    result, is_negative = a.copy(), a < 0
    result[is_negative] *= a.max()
    result[~is_negative] = a.min() * np.log(a[~is_negative]) + np.sum(a[is_negative] ** 2)
    return result


@pytest.mark.parametrize(
    "function",
    [
        update_through_views,
        update_masked_selections,
        lambda a: np.square(a > 0) + np.square(a > 0),
        lambda a: np.einsum("ij,ij->i", a > 0, a > -1),
        lambda a: np.add(a, 1, dtype=np.float32),
        lambda a: a + np.triu(np.full((4, 4), -1e30)),
        lambda a: np.round(np.floor(a * 4) / 2) + np.rint(a),
        lambda a: np.linalg.norm(a, 1, 0) + np.linalg.norm(a, 2, 1) + np.linalg.norm(a, "fro"),
        lambda a: np.diag(a[0]) + np.diag(a) + np.diagflat(a[:2, :2]) + a.trace(),
        lambda a: np.tril(a, -1) + np.triu(a.mT) + np.fliplr(a),
        lambda a: np.append(np.atleast_2d(a[0]), np.ones((1, 1)), axis=1),
        lambda a: special.ndtr(a) + special.log_expit(a),
        lambda a: np.tile(a, (2, 1, 2, 3)) @ np.tile(a, (3, 2)).reshape(1, 12, 8).repeat(3, 0),
    ],
)
def test_common_idioms_match_numpy(run_compiled, function):
    a = np.random.default_rng(0).standard_normal((4, 4)).astype(np.float32)
    np.testing.assert_allclose(run_compiled(function, a), function(a), rtol=1e-5, atol=1e-5)


def test_result_reads_variable_before_its_update():
    builder, value = TraceBuilder(float), np.array(3.0)
    variable = builder.add_variable(())
    result = variable.copy()
    variable *= 2
    assert run_traces([builder.build_trace(result)], [value], np.zeros((1, 1))) == 3
    assert value == 6


def read_invalidated_alias(a):
    view = a.reshape(-1)
    a += 1
    return view


def suppress_tracing_error(a):
    try:
        return a * float(a.sum())
    except Exception:
        return a


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda a: a if a.sum() > 0 else -a, "branches on the data"),
        (lambda a: a * float(a[0, 0]), "escape"),
        (np.asarray, "escape"),
        (np.sort, "calls sort"),
        (lambda a: a[a > 0], "depends on the data"),
        (lambda a: a.astype(np.float64), "converts float32 to float64"),
        (lambda a: np.add(a, 1, out=np.zeros((2, 3))), "outside the states"),
        (lambda a: np.add(a, 1, where=a > 0, out=a), "arguments"),
        (lambda a: a.ravel().__iadd__(1) + a[0, 0], "reshaped alias"),
        (lambda a: a[a > 0].mean(), "depends on the data"),
        (lambda a: a[a > 0] + a[a > 1], "depends on the data"),
        (lambda a: a.__setitem__(a > 0, a[a > 1]), "depends on the data"),
        (lambda a: a.__setitem__(a > 0, a[0]), "depends on the data"),
        (lambda a: (a > 0) * np.uint8(1) - np.uint8(1), "uint8"),
        (lambda a: np.linalg.norm(a, 2), "ord=2"),
        (lambda a: np.minimum(a, np.float64(1 - 1e-15)), "cannot represent"),
        (read_invalidated_alias, "reshaped alias"),
        (suppress_tracing_error, "escape"),
    ],
)
def test_unsupported_operation_raises_unreplayable(run_compiled, function, reason):
    with pytest.raises(Unreplayable, match=reason):
        run_compiled(function, np.ones((2, 3), np.float32))
