"""Tests of `TraceBuilder`: finite variables, and stale values from the previous step."""

import contextlib
import math
import re

import numpy as np
import pytest

from bprop.engine import Function, TraceBuilder, Unreplayable, compile_step
from bprop.engine.optimise.pipeline import CompileOptions
from bprop.engine.program import compile_program


def update_dense(weight, batch):
    weight -= 0.5 * (batch.T @ batch)[: len(weight)]


def update_elementwise(weight, batch):
    weight *= batch[0]


def update_slices(weight, batch):
    weight[1:3] += batch[:2]
    weight[2] *= batch[0]


def update_sparse(weight, batch):
    gradient = np.zeros_like(weight)
    np.add.at(gradient, np.array([1, 3, 1]), batch[:3])
    weight -= 0.5 * gradient


def update_scatter(weight, batch):
    weight[(batch[:3, 0] > 0).astype(int)] = batch[:3]


UPDATES = [update_dense, update_elementwise, update_slices, update_sparse, update_scatter]


def trace_step(step, arrays, batch, require_finite=True):
    """Trace `step` on `arrays[0]`, with an unchecked step counter in `arrays[1]`."""
    builder = TraceBuilder(batch.dtype)
    weight = builder.add_variable(arrays[0].shape, require_finite=require_finite)
    counter = builder.add_variable(())
    counter += 1
    step(weight, builder.add_batch(0, batch.shape))
    return builder.build_trace(1.0)


def make_arrays(width, dtype):
    rng = np.random.default_rng(0)
    weight, batch = rng.uniform(1, 2, (2, 5, width)).astype(dtype)
    return [weight.copy(), np.zeros((), dtype)], batch.copy()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [5, 16, 203])
@pytest.mark.parametrize("step", UPDATES)
def test_function_commits_only_finite_updates(step, width, dtype):
    arrays, batch = make_arrays(width, dtype)
    function = Function(trace_step(step, arrays, batch), [batch.shape], arrays)
    expected = arrays[0].copy()
    step(expected, batch)
    assert function([batch]) == 1
    np.testing.assert_allclose(arrays[0], expected, rtol=1e-5, atol=1e-6)

    committed = arrays[0].copy()
    for value in np.nan, np.inf, -np.inf:
        for column in 0, width // 2, width - 1:
            invalid_batch = batch.copy()
            invalid_batch[:3, column] = value
            assert math.isnan(function([invalid_batch]))
            np.testing.assert_array_equal(arrays[0], committed)
    assert arrays[1] == 1
    assert function([batch]) == 1
    assert arrays[1] == 2


def test_overflow_from_repeated_sparse_updates_is_not_committed():
    arrays, batch = make_arrays(5, np.float32)
    arrays[0][1], batch[:] = -2e38, 2e38
    original = arrays[0].copy()
    function = Function(trace_step(update_sparse, arrays, batch), [batch.shape], arrays)
    assert math.isnan(function([batch]))
    np.testing.assert_array_equal(arrays[0], original)


def test_sparse_update_checks_only_the_written_rows():
    arrays, batch = make_arrays(16, float)
    arrays[0][4] = np.nan
    function = Function(trace_step(update_sparse, arrays, batch), [batch.shape], arrays)
    assert function([batch]) == 1
    assert arrays[1] == 1


def test_finiteness_check_is_fused_with_the_matmul_and_the_update():
    builder = TraceBuilder(np.float32)
    weight, batch = (
        builder.add_variable((16, 64), require_finite=True),
        builder.add_batch(0, (8, 64)),
    )
    delta = batch @ weight.T
    loss = delta.sum()
    weight -= 0.5 * (delta.T @ batch)
    options = CompileOptions(is_single_step=True, table_count=1)
    program, constants = compile_program([builder.build_trace(loss)], options)
    listing = program.format_listing(constants, ["weight"])
    assert re.search(r"weight\[.*\] = check_finite\(\(weight\[.*\] - \(0.5 \* sum\(", listing)


def test_large_finite_values_are_committed():
    arrays, batch = make_arrays(16, np.float32)
    batch[:] = 1e38
    function = Function(trace_step(update_elementwise, arrays, batch), [batch.shape], arrays)
    assert function([batch]) == 1
    assert (arrays[0] >= 1e38).all()


def test_unchecked_variable_may_become_nan():
    arrays, batch = make_arrays(5, float)
    Function(trace_step(update_elementwise, arrays, batch), [batch.shape], arrays)
    trace = trace_step(update_elementwise, arrays, batch, require_finite=False)
    assert Function(trace, [batch.shape], arrays)([batch * np.nan]) == 1
    assert np.isnan(arrays[0]).all()


def test_epoch_program_ignores_require_finite():
    arrays, batch = make_arrays(5, float)
    codes = [compile_step([trace_step(update_dense, arrays, batch, flag)]) for flag in (0, 1)]
    assert codes[0].program is codes[1].program


def test_is_stale_returns_true_until_the_value_is_written():
    builder = TraceBuilder(float)
    stale = builder.add_stale_value(np.ones((2, 3)), "stale", assume_constant_zeros=False)
    assert builder.is_stale(stale)
    assert builder.is_stale(stale[0])
    assert not builder.is_stale(stale.copy())
    assert not builder.is_stale(builder.add_variable((2,)))
    assert not builder.is_stale(np.ones(3))
    stale[0] = 1
    assert not builder.is_stale(stale)


@pytest.mark.parametrize("overwritten_rows", [0, 1])
def test_require_fresh_rejects_dependency_on_stale_value(overwritten_rows):
    builder = TraceBuilder(float)
    stale = builder.add_stale_value(np.ones((2, 3)), "read", assume_constant_zeros=False)
    stale[:overwritten_rows] = 1
    builder.require_fresh(stale * 2, "accumulates")
    with pytest.raises(Unreplayable, match="accumulates"):
        builder.build_trace(0.0)


def test_require_fresh_does_not_add_the_value_to_the_trace():
    traces = []
    for is_required in False, True:
        builder = TraceBuilder(float)
        stale = builder.add_stale_value(np.ones((2, 3)), "read", assume_constant_zeros=False)
        stale[0], stale[1] = 1, np.exp(builder.add_variable((3,)))
        if is_required:
            builder.require_fresh(stale, "accumulates")
        traces.append(builder.build_trace(0.0))
    assert compile_step(traces[:1]).program is compile_step(traces[1:]).program


@pytest.mark.parametrize(
    ("get_index", "get_value", "is_accepted"),
    [
        (lambda fresh: slice(3), lambda stale, fresh: fresh, True),
        (lambda fresh: [0, 3, 1], lambda stale, fresh: fresh, True),
        (lambda fresh: slice(3), lambda stale, fresh: stale[:3] + fresh, False),
        (lambda fresh: slice(3), lambda stale, fresh: stale[1:], False),
        (lambda fresh: ..., lambda stale, fresh: stale[::-1], False),
        (lambda fresh: fresh.astype(int), lambda stale, fresh: fresh, False),
    ],
)
def test_allow_unwritten_checks_only_values_at_constant_indices(get_index, get_value, is_accepted):
    builder = TraceBuilder(float)
    stale, fresh = builder.add_stale_value(np.ones(4), "read", False), builder.add_variable((3,))
    stale[get_index(fresh)] = get_value(stale, fresh)
    builder.require_fresh(stale, "accumulates", allow_unwritten=True)
    with contextlib.nullcontext() if is_accepted else pytest.raises(Unreplayable, match="accum"):
        builder.build_trace(0.0)
