"""Run traces as a compiled loop over real arrays."""

import numpy as np

from bprop.engine import StepExecutor, compile_step


def run_traces(traces, variables, table, batch_size=1, rng=None):
    """Run one epoch over `table`, update `variables`, and return the summed result."""
    executor = StepExecutor(
        compile_step(traces), [array.shape for array in variables], [table], batch_size
    )
    totals = np.zeros(1)
    executor.load(variables)
    executor.run(None, [1], rng, range(executor.steps_per_epoch), totals)
    for array, value in zip(variables, executor.values, strict=True):
        array[...] = value
    return totals[0]
