"""Tests of indexed assignment with repeated indices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bprop.engine import Function, TraceBuilder


def assign_elements(table, ids, values):
    table[ids, 0] = values


def assign_rows(table, ids, values):
    table[ids] = values[..., None] + table[0]


def assign_columns(table, ids, values):
    table.T[:, ids] = values


def assign_with_broadcast_indices(table, ids, values):
    table[ids, ids[..., :1] % table.shape[1]] = values[-1]


def assign_with_constant_indices(table, ids, values):
    table[np.arange(ids.size).reshape(ids.shape) % len(table), -1] = values


def assign_to_axis_of_size_one(table, ids, values):
    table[:1][ids * 0] = values[..., None]


def increment_rows(table, ids, values):
    table[ids] += values[..., None]


ASSIGNMENTS = [
    assign_elements,
    assign_rows,
    assign_columns,
    assign_with_broadcast_indices,
    assign_with_constant_indices,
    assign_to_axis_of_size_one,
    increment_rows,
]


@pytest.mark.parametrize("assign", ASSIGNMENTS)
@settings(max_examples=10)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 8, 19]), min_size=1, max_size=3),
    width=st.sampled_from([1, 3, 20]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_assignment_to_a_repeated_index_stores_the_last_value(
    run_compiled, assign, shape, width, dtype
):
    rng = np.random.default_rng(0)
    table = rng.integers(100, size=(7, width)).astype(dtype)
    ids = rng.integers(7, size=shape).astype(dtype)
    values = rng.permutation(ids.size).reshape(shape).astype(dtype)

    def compute_table(table, ids, values):
        table = table.copy()
        assign(table, ids.astype(int), values)
        return table

    expected = compute_table(table, ids, values)
    np.testing.assert_array_equal(run_compiled(compute_table, table, ids, values), expected)

    builder = TraceBuilder(dtype)
    batch = [builder.add_batch(index, ids.shape) for index in range(2)]
    assign(builder.add_variable(table.shape), batch[0].astype(int), batch[1])
    Function(builder.build_trace(0.0), [ids.shape] * 2, [table])([ids, values])
    np.testing.assert_array_equal(table, expected)
