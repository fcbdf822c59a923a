"""The arguments of one function call, and the executable compiled for their shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._common.locks import get_lock
from ..engine import Function, Unreplayable
from ..modules import Buffer
from ..modules.state import Array
from .tracing import FunctionTracer


@dataclass(frozen=True)
class Invocation:
    """The arguments of a single call. A subclass may compile a loop of such calls instead."""

    inputs: Sequence[Array]
    learning_rate: float = 0.0
    rng: np.random.Generator | None = None

    def compile(self, tracer: FunctionTracer) -> Any:
        """Trace the function and return its executable, or raise `Unreplayable`."""
        tracer.guards.require_cheap(len(self.inputs[0]))
        return Executable(tracer, self.inputs)

    def evaluate(self, executable: Any, arrays: Sequence[Array]) -> list[Array] | None:
        """Run `executable` from the values `arrays`, and modify nothing except `rng`.

        Return the outputs, any scratch arrays, and the new values of `arrays`; or None if the
        executable reports an error.
        """
        arrays = [array.copy() for array in arrays]
        function = executable.bind_arrays(arrays)
        result = function(self.inputs, self.learning_rate, self.rng)
        if not math.isfinite(result):
            return None
        scalars = [np.array(result)] if executable.returns_scalar else []
        return [*scalars, *function.variables[len(arrays) :], *arrays]


class Executable:
    """Machine code for single calls on inputs of fixed shapes. Threads may call it concurrently."""

    def __init__(self, tracer: FunctionTracer, inputs: Sequence[Array]) -> None:
        self._function, self._scratch = tracer.function, tracer.scratch
        self._arrays = self._function.list_arrays()
        shapes = [array.shape for array in inputs]
        trace = tracer.trace(shapes, is_single_call=True)
        self.returns_scalar = not tracer.output_shapes[0]
        self._buffer_shapes = tracer.output_shapes[self.returns_scalar :]
        if any(0 in shape for shape in self._buffer_shapes):
            raise Unreplayable(f"an output is empty; the output shapes are {self._buffer_shapes}")
        scratch_start = len(self._arrays) + len(self._buffer_shapes)
        scratch_start -= len(self._scratch.read_outputs())
        self._outputs = slice(len(self._arrays), scratch_start)
        self._scratch_outputs = slice(scratch_start, None)
        has_buffers = any(isinstance(variable, Buffer) for variable in self._function.variables)
        self._needs_lock = bool(self._scratch.attributes) or (
            has_buffers
            and tracer.guards.has_user_code  # user code may write to buffers in any pass
        )
        self.machine_code = Function(trace, shapes, [*self._arrays, *self._allocate_buffers()])
        self._idle = [self.machine_code]  # a pool with one workspace per concurrent call

    def bind_arrays(self, arrays: Sequence[Array]) -> Function:
        """Return the machine code bound to `arrays`, with a new workspace."""
        return self.machine_code.bind([*arrays, *self._allocate_buffers()])

    def __call__(
        self, inputs: Sequence[Array], learning_rate: float, rng: np.random.Generator | None
    ) -> list[Any] | None:
        """Return the outputs; or None, with nothing modified, if a runtime check fails."""
        if not self._needs_lock:
            return self._run_machine_code(inputs, learning_rate, rng)
        with get_lock(self._function.roots[0]):
            return self._run_machine_code(inputs, learning_rate, rng)

    def _run_machine_code(
        self, inputs: Sequence[Array], learning_rate: float, rng: np.random.Generator | None
    ) -> list[Any] | None:
        try:
            machine_code = self._idle.pop()
        except IndexError:
            machine_code = self.bind_arrays(self._arrays)
        outputs: list[Any] | None = None
        if math.isfinite(result := machine_code(inputs, learning_rate, rng)):
            buffers = machine_code.variables
            outputs = [result] if self.returns_scalar else []
            outputs.extend(map(np.ndarray.copy, buffers[self._outputs]))
            self._function.finish_compiled_call()
            if self._scratch.attributes:
                self._scratch.write_outputs(buffers[self._scratch_outputs])
        self._idle.append(machine_code)
        return outputs

    def _allocate_buffers(self) -> list[Array]:
        return [np.zeros(shape, self._function.dtype) for shape in self._buffer_shapes]
