import numpy as np
import pytest
from compiled_loop import run_traces

from bprop.engine import TraceBuilder


@pytest.fixture(scope="session")
def run_compiled():
    """A function that traces, compiles and runs `function(*arrays)`, and returns the result."""

    def run_function(function, *arrays):
        dtype = arrays[0].dtype
        builder = TraceBuilder(dtype)
        result = function(*[builder.add_variable(array.shape) for array in arrays])
        out = np.full(result.shape, np.nan, dtype)
        builder.add_variable(out.shape)[...] = result
        trace = builder.build_trace(0.0)
        variables = [*(array.copy() for array in arrays), out]
        run_traces([trace], variables, np.zeros((1, 1), dtype))
        return out

    return run_function
