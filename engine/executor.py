"""Execution of a compiled training step over the batches of in-memory or memory-mapped arrays."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._common.threads import get_thread_limit
from .autotuner import ThreadAutotuner
from .graph import ERROR_FLAG, RandomCall, Trace
from .ops import Constant
from .optimise.kernels import RANDOM_SAMPLES
from .optimise.pipeline import CompileOptions
from .program import Program, compile_program
from .workspace import Workspace

_MAX_SAMPLES_PER_CALL = 1 << 16
_MAX_STAGED_ELEMENTS = 1 << 18
_CYCLES_PER_SECOND = 3e9
_RARE_LAST_BATCH_STEPS = 8  # minimum steps per epoch for a short last batch to count as rare


class OutOfRangeError(ArithmeticError):
    """An index was out of range, or an integer was too large to represent."""


class CompiledStep(NamedTuple):
    """The compiled step for a full batch and for an epoch's short last batch, if any."""

    program: Program
    constants: list[Constant]
    random_calls: tuple[tuple[RandomCall, ...], tuple[RandomCall, ...]]


def compile_step(traces: Sequence[Trace], steps_per_epoch: int = 1) -> CompiledStep:
    """Compile `traces`: the trace of a full batch and, optionally, of a short last batch."""
    is_rare = len(traces) > 1 and steps_per_epoch >= _RARE_LAST_BATCH_STEPS
    program, constants = compile_program(traces, CompileOptions(is_last_batch_rare=is_rare))
    return CompiledStep(program, constants, (traces[0].random_calls, traces[-1].random_calls))


class StepExecutor:
    """Executes a compiled step on successive batches of `tables`, the arrays of training data.

    `shapes` are the variables' shapes, in tracing order. A table that is not an `ndarray` needs
    only `shape` and indexing by rows, and is copied into memory in chunks.
    """

    def __init__(
        self,
        code: CompiledStep,
        shapes: Sequence[tuple[int, ...]],
        tables: Sequence[np.ndarray],
        batch_size: int,
    ) -> None:
        self._batch_size, self._n_rows = batch_size, len(tables[0])
        self.steps_per_epoch = -(-self._n_rows // batch_size)  # per epoch
        program, constants, self._random_calls = code
        self._tables, dtype = tables, program.dtype
        self._is_staged = not all(isinstance(table, np.ndarray) for table in tables)
        samples_per_step = sum(call.size for call in self._random_calls[0])
        self._max_steps = _MAX_SAMPLES_PER_CALL / (samples_per_step or 1e-9)
        if self._is_staged:
            staged_steps = _MAX_STAGED_ELEMENTS // (batch_size * math.prod(tables[0].shape[1:]))
            self._max_steps = max(program.block_length, min(self._max_steps, staged_steps))
            rows = int(self._max_steps) * batch_size
            self._in_memory = [np.zeros((rows, *table.shape[1:]), dtype) for table in tables]
        else:
            self._in_memory = [np.require(table, dtype, ["C", "A"]) for table in tables]
        self.workspace = Workspace(program, constants, self._in_memory)
        self._block_length = program.block_length
        #: The workspace's copy of each variable.
        self.values = [
            self.workspace.get_view(program.variable_slots[index]).reshape(shape)
            for index, shape in enumerate(shapes)
        ]
        self._error_flag = self.workspace.get_view(program.variable_slots[ERROR_FLAG])
        #: The duration of an epoch, as estimated by the cost model.
        self.seconds_per_epoch = self.steps_per_epoch * program.cycles / _CYCLES_PER_SECOND
        self._autotuners: dict[int, ThreadAutotuner] = {}  # keyed by the call's thread limit

    def load(self, arrays: Sequence[np.ndarray]) -> None:
        """Copy the variables' values into the workspace."""
        self._error_flag[...] = 0
        for value, array in zip(self.values, arrays, strict=True):
            _copy_array(array, value)

    def run(
        self,
        orders: np.ndarray | None,
        learning_rates: Sequence[float],
        rng: np.random.Generator | None,
        steps: range,
        totals: np.ndarray,
        deadline: float = math.inf,
    ) -> int:
        """Run `steps`, which are numbered across epochs, and return the index of the next step.

        Only `values` change, and each step's result is added to its epoch's element of `totals`.
        `orders` has the row indices of each epoch, or is None for sequential order. The run
        ends early once a total is not finite, or `time.monotonic()` has passed `deadline`.
        """
        rows = np.arange(self._n_rows)[None] if orders is None else orders
        order_address = 0 if self._is_staged else self.workspace.store_row_indices(rows)
        strides = 0 if orders is None else 4 * orders.shape[-1], 4 * self._batch_size
        rate_array = np.array(learning_rates, float)
        addresses = rate_array.ctypes.data, totals.ctypes.data

        program = self.workspace.program
        thread_limit = get_thread_limit() if program.parallel_call_count else 1
        if thread_limit not in self._autotuners:
            arguments = program.cycles, program.parallel_call_count, thread_limit
            self._autotuners[thread_limit] = ThreadAutotuner(*arguments)
        autotuner, first_step = self._autotuners[thread_limit], steps.start
        while first_step < steps.stop and math.isfinite(totals.sum()):
            step_count = int(min(autotuner.plan_next_call(), self._max_steps))
            step_count = max(self._block_length, step_count)
            step_count = min(self.get_block_start(first_step + step_count), steps.stop) - first_step
            if self._is_staged:
                epoch, step = divmod(first_step, self.steps_per_epoch)
                step_count = min(step_count, self.steps_per_epoch - step)
                order_address = self._stage_rows(rows[epoch % len(rows)], step, step_count)
                order_address -= epoch * strides[0]
            if rng and any(self._random_calls):
                samples = self._generate_samples(rng, first_step, step_count)
                self.workspace.frame[RANDOM_SAMPLES] = samples.ctypes.data
            arguments = (
                order_address,
                *addresses,
                first_step,
                step_count,
                self.steps_per_epoch,
                *strides,
            )
            start_time = time.perf_counter()
            self.workspace.run_program(autotuner.thread_count, *arguments)
            autotuner.record_call(step_count, time.perf_counter() - start_time)
            if self._error_flag:
                raise OutOfRangeError(
                    "an index is out of range, or an integer exceeds the exact range of "
                    f"{self.workspace.dtype}"
                )
            first_step += step_count
            if time.monotonic() > deadline:
                break
        return first_step

    def get_block_start(self, step: int) -> int:
        """Return the last index, at most `step`, where splitting a run does not affect rounding."""
        return step - step % self.steps_per_epoch % self._block_length

    def _stage_rows(self, rows: np.ndarray, step: int, step_count: int) -> int:
        """Copy the steps' rows into memory, and return the base address of the epoch's indices."""
        start = step * self._batch_size
        indices = rows[start : start + step_count * self._batch_size].astype(np.intp)
        for table, copy in zip(self._tables, self._in_memory, strict=True):
            copy[: len(indices)] = table[indices]
        return self.workspace.store_row_indices(np.arange(len(indices))) - 4 * start

    def _generate_samples(
        self, rng: np.random.Generator, first_step: int, step_count: int
    ) -> np.ndarray:
        """Return the random samples of these steps, in the order that eager execution uses."""
        full, last = self._random_calls
        epoch_end_count = (
            first_step + step_count
        ) // self.steps_per_epoch - first_step // self.steps_per_epoch
        if len({(call.method, call.dtype) for call in full + last}) == 1:
            sizes = [sum(call.size for call in step_calls) for step_calls in (full, last)]
            size = (step_count - epoch_end_count) * sizes[0] + epoch_end_count * sizes[1]
            calls = [(full + last)[0]._replace(size=size)]  # one call gives the same stream
        else:
            steps = range(first_step + 1, first_step + step_count + 1)
            calls = [call for n in steps for call in (full if n % self.steps_per_epoch else last)]
        return self.workspace.generate_samples(rng, calls)


def _copy_array(source: np.ndarray, target: np.ndarray) -> None:
    """Copy `source` to `target`, in strips if it is large, since numpy transposes those slowly."""
    if source.size < 1 << 16 or target.strides[-1] == target.itemsize:
        target[...] = source
        return
    inner = target.strides.index(min(target.strides))
    for start in range(0, target.shape[inner], 16):
        strip = (slice(None),) * inner + (slice(start, start + 16),)
        target[strip] = source[strip]
