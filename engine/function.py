"""Execution of a trace once per call, updating the caller's arrays in place."""

import copy
from collections.abc import Sequence

import numpy as np

from .._common.threads import get_thread_limit
from .graph import Trace, Unreplayable
from .ops import Op
from .optimise.kernels import RANDOM_SAMPLES, ROW_INDICES
from .optimise.pipeline import CompileOptions
from .program import compile_program
from .workspace import Workspace

_MIN_PARALLEL_CYCLES = 2e6  # minimum cost of a call for worker threads to be started
_MAX_COPIED_ELEMENTS = 1 << 12  # for a larger batch, passing the address is faster than copying


class Function:
    """A compiled `trace` that updates `variables`. `shapes` are the input batches' shapes."""

    def __init__(
        self, trace: Trace, shapes: Sequence[tuple[int, ...]], variables: Sequence[np.ndarray]
    ) -> None:
        self._random_calls, self._dtype = trace.random_calls, trace.dtype
        options = CompileOptions(is_single_step=True, table_count=len(shapes))
        self._program, self._constants = compile_program([trace], options)
        self._shapes = shapes
        self._is_parallel = (
            self._program.parallel_call_count > 0 and self._program.cycles > _MIN_PARALLEL_CYCLES
        )
        self._bind(variables)

    def bind(self, variables: Sequence[np.ndarray]) -> Function:
        """Return the same function with a new workspace, working on other `variables`."""
        clone = copy.copy(self)
        clone._bind(variables)
        return clone

    def __call__(
        self,
        rows: Sequence[np.ndarray],
        learning_rate: float = 0,
        rng: np.random.Generator | None = None,
    ) -> float:
        """Run the trace and return its result. A non-finite result leaves variables unchanged.

        `rows` must have the traced shapes, and may have any real dtype.
        """
        workspace = self.workspace
        if self._is_small:
            for index, batch in enumerate(rows):
                self._buffers[index][...] = batch
        else:
            self._bind_batches(rows)
        if learning_rate != self._learning_rate:
            self._learning_rate = self._learning_rate_slot[()] = learning_rate
        if self._random_calls and rng:
            samples = workspace.generate_samples(rng, self._random_calls)
            workspace.frame[RANDOM_SAMPLES] = samples.ctypes.data
        if self._is_parallel:
            return workspace.run_program(get_thread_limit())
        return self._run(*workspace.addresses)

    def _bind(self, variables: Sequence[np.ndarray]) -> None:
        if not all(array.flags.c_contiguous and array.dtype == self._dtype for array in variables):
            raise Unreplayable(f"`variables` must all be C-contiguous with dtype {self._dtype}")
        self.variables, self._learning_rate, self._run = variables, 0.0, self._program.run
        self._buffers = [np.empty(shape, self._dtype) for shape in self._shapes]
        self._is_small = sum(buffer.size for buffer in self._buffers) <= _MAX_COPIED_ELEMENTS
        self.workspace = Workspace(self._program, self._constants, [*self._buffers, *variables])
        self._learning_rate_slot = self.workspace.get_view(
            self._program.driver_slots[Op.LEARNING_RATE]
        )
        indices = np.arange(self._shapes[0][0])
        self.workspace.frame[ROW_INDICES] = self.workspace.store_row_indices(indices)

    def _bind_batches(self, rows: Sequence[np.ndarray]) -> None:
        for index, (buffer, batch) in enumerate(zip(self._buffers, rows, strict=True)):
            if not self.workspace.can_bind(index, batch):
                buffer[...] = batch
                batch = buffer
            self.workspace.bind_buffer(index, batch)
