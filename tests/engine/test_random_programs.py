"""Random programs of the supported operations, as modules and as optimisers, on both engines.

A program is a list of integer tuples that select each operation and its arguments, so the same
program can run_program on numpy arrays and on tracers.
"""

from functools import partial

import numpy as np
import pytest
from both_engines import assert_engines_agree
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from onnx_runtime import run_as_onnx

from bprop import modules as m
from bprop.engine import Function, TraceBuilder
from bprop.trainers import Optimiser


def resize_like(b, a):
    """Return the elements of `b`, repeated or truncated to the shape of `a`."""
    flat = b.flatten()
    return np.tile(flat, -(-a.size // flat.size))[: a.size].reshape(a.shape).copy()


def make_slice(a, k):
    """Return a non-empty slice of `a`, whose axis, start and step are derived from `k`."""
    axis = k % a.ndim
    step = (1, 1, 2, -1, 3)[k // 3 % 5]
    return (slice(None),) * axis + (slice(k // 7 % a.shape[axis], None, step),)


def make_indices(a, stop):
    return np.floor(abs(np.tanh(a)) * 5.3).astype(int) % stop


def assign_slice(a, b, k):
    a = a.copy()
    view = a.T  # the view must reflect the following write
    a[make_slice(a, k)] = resize_like(b, a[make_slice(a, k)])
    return view


def update_slices(a, b, k):
    original, a = a, a.copy()
    a.T[make_slice(a.T, k)] *= 0.5
    a[make_slice(a, k + 1)] += a[make_slice(a, k + 1)] * original[make_slice(a, k + 1)]
    return a


def shift_rows(a, b, k):
    a = a.copy()
    a[1:] = a[:-1]
    return a


def scatter_rows(a, b, k):
    a = a.copy()
    np.add.at(
        a, make_indices(b.flatten()[:5], len(a)), resize_like(b, a[0] if a.ndim > 1 else a[:1])
    )
    return a


def run_recurrence(a, b, k):
    states = np.zeros_like(a)
    for t in range(min(len(a), 6)):
        states[t] = np.tanh(a[t] + 0.5 * states[t - 1])
    return states


def convolve_last_axis(a, b, k):
    size = 1 + k % min(3, a.shape[-1])
    return sliding_window_view(a, size, axis=-1) @ resize_like(b, np.ones(size))


def multiply_matrices(a, b, k):
    other = resize_like(
        b, np.ones((*a.shape[:-2][: k % 2 * 9], a.shape[-1], (1, 5, 17, 35)[k % 4]))
    )
    return np.tanh(a @ other)


OPERATIONS = [
    lambda a, b, k: a * resize_like(b, a) + 1,
    lambda a, b, k: a - a.mean(axis=k % a.ndim, keepdims=True),
    lambda a, b, k: np.tanh(a) + np.sin(a[make_slice(a, k)]).sum(),
    lambda a, b, k: np.where(a > 0.2, a, np.exp(-a * a)),
    # The next two operations map the zeros in the padding lanes to infinities and NaNs.
    lambda a, b, k: np.log((np.cos(a) + 2) * (a == a)) + a * 0 / (a * a + (a == 0) * (abs(a) + 1)),
    lambda a, b, k: np.tanh(1 / np.maximum(abs(a), 0.5) + 0 * np.log(np.exp(-abs(np.tanh(a))))),
    lambda a, b, k: a[make_slice(a, k)],
    lambda a, b, k: np.moveaxis(a, k % a.ndim, 0),
    lambda a, b, k: np.atleast_1d(a.max(axis=k % a.ndim)),
    lambda a, b, k: np.atleast_1d(np.tanh((a * resize_like(b, a)).sum(axis=k % a.ndim))),
    lambda a, b, k: a[..., None] * b.flatten()[:3] if a.ndim < 4 else a[0],
    lambda a, b, k: a.reshape(-1, a.shape[-1]).copy(),
    lambda a, b, k: np.concatenate([a, resize_like(b, a)[:1], a[:0]]),
    lambda a, b, k: np.stack([a, -a], k % a.ndim) if a.ndim < 4 else a,
    lambda a, b, k: np.take(a, make_indices(b.flatten()[:4], a.shape[k % a.ndim]), k % a.ndim),
    lambda a, b, k: np.tanh(a.cumsum(axis=k % a.ndim)),
    lambda a, b, k: np.tanh(np.einsum("i...,k...->k...i", a[:4], resize_like(b, a)[:3]))[0],
    assign_slice,
    update_slices,
    shift_rows,
    scatter_rows,
    run_recurrence,
    convolve_last_axis,
    multiply_matrices,
]
SELECTORS = st.integers(0, 999)
PROGRAMS = st.lists(st.tuples(SELECTORS, SELECTORS, SELECTORS, SELECTORS), min_size=1, max_size=9)
SIZES = st.sampled_from([1, 2, 3, 7, 8, 17, 33])


def run_program(program, *arrays):
    """Run `program`, and combine its last three values in the shape of `arrays[0]`."""
    values = list(arrays)
    for operation, first, second, k in program:
        a, b = values[-1 - first % 3 % len(values)], values[second % len(values)]
        result = OPERATIONS[operation % len(OPERATIONS)](a, b, k)
        values.append(result if result.size <= 5000 else result[:1])
    return np.tanh(sum(resize_like(value, arrays[0]) + value.mean() for value in values[-3:]))


@pytest.mark.parametrize("target", ["compiled", "onnx"])
@settings(max_examples=100)
@given(
    program=PROGRAMS,
    shapes=st.lists(st.lists(SIZES, min_size=1, max_size=3), min_size=2, max_size=2),
)
def test_random_function_matches_numpy(run_compiled, target, program, shapes):
    rng = np.random.default_rng(0)
    a, b = (
        rng.standard_normal(shape[:2] + [size % 5 + 1 for size in shape[2:]]) for shape in shapes
    )
    actual = (run_compiled if target == "compiled" else run_as_onnx)(
        partial(run_program, program), a, b
    )
    np.testing.assert_allclose(actual, run_program(program, a, b), rtol=1e-9, atol=1e-9)


@settings(max_examples=60)
@given(
    program=PROGRAMS,
    shape=st.lists(SIZES, min_size=1, max_size=2),
    k=SELECTORS,
    update=st.sampled_from(["dense", "slice", "scatter"]),
)
def test_random_single_step_commits_or_rolls_back_all_variables(program, shape, k, update):
    def run_step(weight, state, batch, scale):
        change = run_program(program[:4], weight, state, batch)
        state[...] = weight * 0.5 + change
        if update == "dense":
            weight -= scale * change
        elif update == "slice":
            weight[make_slice(weight, k)] -= scale * change[make_slice(weight, k)]
        else:
            np.add.at(weight, make_indices(batch.flatten()[:3], len(weight)), scale * change[0])

    *variables, batch = np.random.default_rng(0).standard_normal((3, *shape))
    builder = TraceBuilder(float)
    tracers = (
        builder.add_variable(batch.shape, require_finite=True),
        builder.add_variable(batch.shape),
    )
    run_step(*tracers, builder.add_batch(0, batch.shape), builder.add_learning_rate())
    function = Function(builder.build_trace(1.0), [batch.shape], variables)

    expected = np.array(variables)
    assert np.isnan(function([batch], np.inf))
    np.testing.assert_array_equal(variables, expected)
    run_step(*expected, batch, 0.1)
    assert function([batch], 0.1) == 1
    np.testing.assert_allclose(variables, expected, rtol=1e-9, atol=1e-9)


class RandomModule(m.Module):
    """A module for comparing the engines. Its `bprop` is not the derivative of its `fprop`."""

    def __init__(self, forward, backward, size):
        self.programs = forward, backward
        self.weight = m.Param(np.random.default_rng(0).standard_normal((size, 3)))
        self.running = m.Buffer(np.ones(size))

    def fprop(self, inp, out):
        out.x = run_program(self.programs[0], inp.x, self.weight.x, self.running.x)
        if inp.training:
            self.running.x[::2] = out.x[0, ::2]

    def bprop(self, inp, out):
        self.weight.dx += run_program(self.programs[1], self.weight.x, out.dx, inp.x)
        inp.dx = out.dx * resize_like(self.weight.x, out.dx)


class RandomOptimiser(Optimiser):
    lr = 0.01

    def __init__(self, program):
        self.program = program

    def memory(self, weight):
        return {"last": np.ones_like(weight)}

    def step(self, weight, gradient, memory, lr):
        change = run_program(self.program, gradient, memory["last"], weight)
        memory["last"][...] = weight
        weight -= lr * change


@settings(max_examples=25)
@given(
    programs=st.tuples(PROGRAMS, PROGRAMS, PROGRAMS), size=SIZES, batch=st.sampled_from([1, 5, 20])
)
def test_random_module_and_optimiser_match_numpy(programs, size, batch):
    forward, backward, update = (program[:4] for program in programs)

    def build_net():
        module = RandomModule(forward, backward, size)
        return m.Sequential(m.Linear(4, size, rng=0), module, m.Linear(size, 3, rng=1))

    options = {"batch": batch, "epochs": 1, "tolerance": 1e-7}
    assert_engines_agree(build_net, lambda: RandomOptimiser(update), **options)
