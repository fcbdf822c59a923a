"""A compiler from numpy functions to machine code. It operates on arrays, not on modules.

1. tracing/ runs the function on tracers, which builds a graph (graph.py) of operations (ops.py).
2. optimise/ simplifies the graph, chooses memory layouts, and fuses operations into kernels.
3. generate/ emits each kernel as LLVM IR, which llvmlite compiles to machine code.

program.py runs stages 2 and 3 and caches the result. executor.py executes a program for entire
epochs, and function.py for one step per call. Only generate/jit.py needs llvmlite, so this package
can be imported without it.
"""

from .executor import CompiledStep, OutOfRangeError, StepExecutor, compile_step
from .function import Function
from .graph import Trace, Unreplayable
from .tracing.trace_builder import TraceBuilder
from .tracing.tracer import Tracer

__all__ = [
    "CompiledStep",
    "Function",
    "OutOfRangeError",
    "StepExecutor",
    "Trace",
    "TraceBuilder",
    "Tracer",
    "Unreplayable",
    "compile_step",
]
