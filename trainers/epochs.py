"""Running the steps of a fit, compiled where possible and otherwise in numpy.

Epochs run in segments of a fraction of a second. A segment either completes or is rolled back, so
an error or Ctrl-C always leaves the weights of a completed step.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .._common.locks import get_lock
from .._common.threads import limit_blas_threads
from ..engine import CompiledStep, OutOfRangeError, StepExecutor, compile_step
from ..jit import CacheEntry, Invocation
from ..jit.tracing import FunctionTracer
from ..modules.snapshot import AttributeKey, Snapshot
from ..modules.state import Array
from .data import TrainingData
from .divergence import has_diverged, warn_of_saturated_counters
from .engines import Engine
from .sampling import sample_permutations
from .step import Backpropagation, Step, StepSettings

_SEGMENT_SECONDS = 0.25
_SEGMENT_SECONDS_PER_WEIGHT = 1e-6  # keeps the copies between segments below 1% of the time
_MAX_SHUFFLED_ROWS = 1 << 17  # limit on the row indices that are shuffled in advance
_FLUSH_INTERVAL = 64


class EpochSettings(StepSettings, Protocol):
    """The attributes of a trainer that define its epochs."""

    batch_size: int | None
    shuffle: bool
    engine: str
    steps: int
    order_rng: np.random.Generator
    module_rng: np.random.Generator


@dataclass
class _Epochs:
    """Consecutive epochs, and the current step index. Steps are numbered across the epochs."""

    learning_rates: Sequence[float]
    orders: Array | None
    totals: Array  # each epoch's summed energy so far
    step_index: int = 0

    @property
    def last_order(self) -> Array | None:
        return None if self.orders is None else self.orders[-1]


class EpochRunner:
    """Runs the epochs of one fit on `data`, with the trainer's current `settings`."""

    step: Step

    def __init__(self, settings: EpochSettings, engine: Engine, data: TrainingData) -> None:
        self._settings, self._engine, self._jit = settings, engine, engine.epoch_jit
        self._entry: CacheEntry | None = None
        self._executor: tuple[CompiledStep, StepExecutor] | None = None
        #: The fallback reason. Once it is set, the rest of the fit runs in numpy.
        self.fallback_reason = ""
        #: The attributes that steps have modified, such as a running mean in a float.
        self.changed_attributes: set[AttributeKey] = set()
        self.data = data
        self._jit.clear_fallbacks()
        self.update(data)

    @property
    def is_compiled(self) -> bool:
        return self._entry is not None

    def update(self, data: TrainingData) -> None:
        """Synchronise the runner with `data` and the settings, which a callback may modify."""
        data = data.with_batch_size(self._settings.batch_size)
        if data is not self.data:
            self.data, self._executor = data, None
        self._entry = self._jit.get_entry(data.cache_key) if self._may_compile() else None
        if self._entry:
            assert isinstance(self._entry.tracer.function, Step)
            self.step = self._entry.tracer.function
        else:
            self.step = self._engine.create_step(self._settings, data.input_count)
        self.weight_count = sum(param.x.size for param in self.step.params)

    def choose_epoch_count(self) -> int:
        """Return how many epochs may run in one call. A compiled epoch may take microseconds."""
        entry, settings = self._entry, self._settings
        if not entry or entry.guards.can_reach(settings) or settings.optimiser.curvature_rows():
            return 1
        by_time = _SEGMENT_SECONDS / self.get_executor(entry.executable).seconds_per_epoch
        by_memory = _MAX_SHUFFLED_ROWS // (self.data.row_count if self._is_shuffled() else 1)
        return max(1, int(min(by_time, by_memory)))

    def run(self, learning_rates: Sequence[float], is_observed: bool) -> list[float] | None:
        """Run an epoch for each learning rate, and return the epochs' mean losses.

        On divergence, roll back all these epochs and return None. With `is_observed`,
        scratch attributes end with the values that numpy would leave.
        """
        settings, data, epoch_count = self._settings, self.data, len(learning_rates)
        if self._entry and time.monotonic() >= self._entry.audit_time:
            self.audit(learning_rates[0])
            self._engine.require_compiled(settings.engine, self.fallback_reason)
            if epoch_count > 1 and not self._entry:
                return None
        order_start = Snapshot(generators=[settings.order_rng])
        start = self.step.take_snapshot(settings.module_rng, with_attributes=not self._entry)
        orders = None
        if self._is_shuffled():
            orders = sample_permutations(settings.order_rng, epoch_count, data.row_count)
        epochs = _Epochs(learning_rates, orders, np.zeros(epoch_count))
        with np.errstate(all="ignore"):
            is_complete = self._run_segments(epochs, start, is_observed)
        if not is_complete or (self.fallback_reason and settings.engine == "compiled"):
            start.restore()
            order_start.restore()
            self._engine.require_compiled(settings.engine, self.fallback_reason)
            return None
        self.changed_attributes |= {(id(m), name) for m, name in start.find_changed_attributes()}
        warn_of_saturated_counters(self.step.counters)
        return (epochs.totals / data.row_count).tolist()

    def audit(self, learning_rate: float) -> None:
        """Compare one compiled step with numpy, without committing it; fall back on a mismatch."""
        invocation = self._create_invocation(0, None, learning_rate)
        with limit_blas_threads(self.weight_count):
            if self._entry and not self._jit.audit(self._entry, invocation):
                self._fall_back(self._jit.fallback_reason)

    def audit_at_end(self, learning_rate: float) -> None:
        """Audit user-defined code. Built-in modules are audited only when an audit is due."""
        entry = self._entry
        if entry is None or not entry.guards.is_valid():  # the last callback may change a setting
            return
        if entry.guards.has_user_code or time.monotonic() >= entry.audit_time:
            self.audit(learning_rate)

    def compute_full_loss(self) -> float:
        """Return the mean energy of all rows in inference mode, with its gradient in `dx`."""
        step, scale = self.step, 1 / self.data.row_count
        with get_lock(step.net), np.errstate(all="ignore"):
            for param in step.params:
                param.dx = 0.0
            energies = [step.add_gradients(rows, scale, None) for rows in self.data.iter_chunks()]
        return sum(map(float, energies)) / self.data.row_count

    def get_executor(self, code: CompiledStep) -> StepExecutor:
        """Return the workspace in which `code` runs on this fit's rows."""
        if self._executor is None or self._executor[0] is not code:
            shapes = [array.shape for array in self.step.list_arrays()]
            self._executor = (
                code,
                StepExecutor(code, shapes, self.data.arrays, self.data.batch_size),
            )
            self._engine.record_program(self._executor[1].workspace, self.step)
        return self._executor[1]

    def _run_segments(self, epochs: _Epochs, start: Snapshot, is_observed: bool) -> bool:
        """Run all the steps, and return whether they completed without diverging."""
        rng, checkpoint = self._settings.module_rng, start
        end = len(epochs.learning_rates) * self.data.steps_per_epoch
        seconds = _SEGMENT_SECONDS + _SEGMENT_SECONDS_PER_WEIGHT * self.weight_count
        if row_count := self._settings.optimiser.curvature_rows():
            with start.rollback_on_error(attributes=False):
                self._measure_curvature(self.data.sample_rows(row_count, epochs.last_order))
            checkpoint = self.step.take_snapshot(rng, with_attributes=False)
        while True:
            with checkpoint.rollback_on_error(attributes=False):
                deadline = time.monotonic() + seconds
                if self._entry is None and self._may_compile():
                    is_finite = self._run_first_step(epochs, checkpoint)
                elif self._entry is None:
                    is_finite = self._run_eager(epochs, end, deadline)
                else:
                    is_finite = self._run_compiled(epochs, checkpoint, deadline, is_observed)
            if not is_finite or epochs.step_index == end:
                return is_finite
            if epochs.step_index:
                checkpoint = self.step.take_snapshot(rng, with_attributes=False)

    def _run_first_step(self, epochs: _Epochs, checkpoint: Snapshot) -> bool:
        """Run and compile one eager step, which is rolled back if compilation succeeds."""
        key, index = self.data.cache_key, epochs.step_index
        invocation = self._create_invocation(index, epochs.last_order, epochs.learning_rates[0])
        with limit_blas_threads(self.weight_count):
            (energy,) = self._jit.run_eager(key, self.step, invocation, math.inf, checkpoint)
        if entry := self._jit.get_entry(key):
            self._entry = entry
            checkpoint.restore(attributes=False)
            return True
        if self._jit.is_fallback:
            self.fallback_reason = self._jit.fallback_reason
            self._engine.require_compiled(self._settings.engine, self.fallback_reason)
        epochs.totals[0] += energy
        epochs.step_index += 1
        return not self._has_diverged(epochs, self.step.list_finite_arrays())

    def _run_eager(self, epochs: _Epochs, end: int, deadline: float) -> bool:
        """Take steps of one epoch in numpy, until the step `end` or until `deadline`."""
        step, order, learning_rate = self.step, epochs.last_order, epochs.learning_rates[-1]
        rng, lock, total = self._settings.module_rng, get_lock(step.net), float(epochs.totals[-1])
        for index in range(epochs.step_index, end):
            batch = self.data.get_batch(index % self.data.steps_per_epoch, order)
            with lock:
                total += float(step(batch, learning_rate, rng)[0])
            epochs.step_index = index + 1
            if (self._settings.steps + index + 1) % _FLUSH_INTERVAL == 0:
                _flush_subnormals(step.list_arrays())
            if not math.isfinite(total) or time.monotonic() > deadline:
                break
        epochs.totals[-1] = total
        return not self._has_diverged(epochs, step.list_finite_arrays())

    def _run_compiled(
        self, epochs: _Epochs, checkpoint: Snapshot, deadline: float, is_observed: bool
    ) -> bool:
        """Take compiled steps until `deadline`, and commit the result if it is finite."""
        assert self._entry is not None
        executor, data = self.get_executor(self._entry.executable), self.data
        stop = end = len(epochs.learning_rates) * data.steps_per_epoch
        first_index, first_totals = epochs.step_index, epochs.totals.copy()
        try:
            if is_observed and self._entry.tracer.scratch.attributes:
                tail_start = max(first_index, end - len(data.batch_sizes))
                stop = max(first_index, executor.get_block_start(tail_start))
                if stop == first_index:
                    self._update_scratch(executor, epochs, tail_start, end)
                    checkpoint.restore(attributes=False)
                    stop, deadline = end, math.inf
            return self._run_executor(executor, epochs, stop, deadline)
        except OutOfRangeError as error:
            checkpoint.restore(attributes=False)
            if len(epochs.learning_rates) > 1:
                return False  # the trainer then runs these epochs one at a time
            # numpy raises its own error for an invalid index, but not for a large number.
            epochs.step_index, epochs.totals = first_index, first_totals
            is_finite = self._run_eager(epochs, end, math.inf)
            self._fall_back(str(error))
            return is_finite

    def _run_executor(
        self, executor: StepExecutor, epochs: _Epochs, stop: int, deadline: float
    ) -> bool:
        arrays, rng = self.step.list_arrays(), self._settings.module_rng
        executor.load(arrays)
        steps = range(epochs.step_index, stop)
        epochs.step_index = executor.run(
            epochs.orders, epochs.learning_rates, rng, steps, epochs.totals, deadline
        )
        buffers = slice(len(self.step.params), len(self.step.variables))
        if self._has_diverged(
            epochs, executor.values[: buffers.start] + executor.values[buffers.stop :]
        ):
            return False
        self.step.finish_compiled_call()
        for array, value in zip(arrays, executor.values, strict=True):
            array[...] = value
        return True

    def _update_scratch(
        self, executor: StepExecutor, epochs: _Epochs, tail_start: int, end: int
    ) -> None:
        """Take the steps from `tail_start` in numpy, as compiled epochs write no attributes."""
        trial = _Epochs(epochs.learning_rates, epochs.orders, epochs.totals * 0, epochs.step_index)
        if self._run_executor(executor, trial, tail_start, math.inf):
            with limit_blas_threads(self.weight_count):
                self._run_eager(trial, end, math.inf)
            self.step.states.clear()

    def _measure_curvature(self, batch: Sequence[Array]) -> None:
        """Store the batch's mean diagonal curvature in each parameter's optimiser state."""
        backpropagation = Backpropagation(self._settings.machine, self.data.input_count)
        with get_lock(self.step.net):
            backpropagation.compute_curvatures(
                [batch], 1 / len(batch[0]), self._settings.module_rng
            )
        for param, memory in zip(self.step.trained, self.step.memories, strict=True):
            # A cost inside the network, as in a Siamese network, can have negative curvature.
            memory["curvature"][...] = np.maximum(param.ddx, 0)
        self.update(self.data)

    def _has_diverged(self, epochs: _Epochs, arrays: Sequence[Array]) -> bool:
        loss = float(np.abs(epochs.totals).max()) / self.data.row_count
        return has_diverged(loss, arrays, self.data.iter_chunks())

    def _create_invocation(
        self, index: int, order: Array | None, learning_rate: float
    ) -> Invocation:
        batch, rng = self.data.get_batch(index, order), self._settings.module_rng
        return _EpochInvocation(batch, learning_rate, rng, runner=self, index=index, order=order)

    def _fall_back(self, reason: str) -> None:
        self._entry, self.fallback_reason = None, reason

    def _may_compile(self) -> bool:
        is_requested = self._settings.engine != "numpy" and not self._settings.optimiser.minimises
        return is_requested and not self.fallback_reason

    def _is_shuffled(self) -> bool:
        return self._settings.shuffle and self.data.steps_per_epoch > 1


@dataclass(frozen=True, kw_only=True)
class _EpochInvocation(Invocation):
    """The step `index` of an epoch. It is compiled into a loop over whole epochs."""

    runner: EpochRunner
    index: int
    order: Array | None

    def compile(self, tracer: FunctionTracer) -> CompiledStep:
        data = self.runner.data
        traces = [
            tracer.trace([(size, *array.shape[1:]) for array in data.arrays], is_single_call=False)
            for size in data.batch_sizes
        ]
        return compile_step(traces, data.steps_per_epoch)

    def evaluate(self, executable: CompiledStep, arrays: Sequence[Array]) -> list[Array] | None:
        executor, total = self.runner.get_executor(executable), np.zeros(1)
        orders = None if self.order is None else self.order[None]
        executor.load(arrays)
        try:
            executor.run(
                orders, [self.learning_rate], self.rng, range(self.index, self.index + 1), total
            )
        except OutOfRangeError:
            return None
        return [total, *executor.values] if np.isfinite(total[0]) else None


def _flush_subnormals(arrays: list[Array]) -> None:
    """Zero the subnormal values in `arrays`, such as decayed momentum, which slow every step."""
    for array in arrays:
        np.copyto(array, 0, where=np.abs(array) < np.finfo(array.dtype).smallest_normal)
