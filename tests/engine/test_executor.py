from types import SimpleNamespace

import numpy as np
from compiled_loop import run_traces

from bprop.engine import TraceBuilder


def test_partial_batch_combines_variables_with_different_layouts():
    rng = np.random.default_rng(0)
    table, start = rng.standard_normal((3, 33)), rng.standard_normal((2, 33, 33))

    def step(rows, first, second):
        first += second.T if len(rows) == 1 else second
        return (rows @ first).sum()

    traces = []
    for size in 2, 1:
        builder = TraceBuilder(float)
        weights = [builder.add_variable((33, 33)) for _ in start]
        traces.append(builder.build_trace(step(builder.add_batch(0, (size, 33)), *weights)))
    expected, run_compiled = start.copy(), start.copy()
    step(table[:2], *expected)
    step(table[2:], *expected)
    run_traces(traces, list(run_compiled), table, batch_size=2)
    np.testing.assert_allclose(run_compiled, expected, atol=1e-12)


def test_uniform_sample_is_not_rounded_up_to_one():
    builder, complements = TraceBuilder(np.float32), np.zeros(3, np.float32)
    builder.add_variable((3,))[...] = 1 - builder.generator.random(3)
    rng = SimpleNamespace(random=lambda size, dtype: np.full(size, 1 - 1e-9))
    run_traces([builder.build_trace(0.0)], [complements], np.zeros((1, 1)), rng=rng)
    assert (complements > 0).all()
