"""The training loop. A batch goes from `Trainer.fit` through `EpochRunner` to `Step`."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from .._common.savable import Savable, SavedState
from .._common.threads import limit_blas_threads
from .._common.warning import warn_caller
from ..machines import Machine
from ..machines.base import Inputs
from ..machines.preprocessing import rollback_fitting_on_error
from ..machines.saving.storage import read_objects, resolve_output_path, write_objects
from ..modules import Param
from ..modules.module import validate_count
from ..modules.state import Seed
from .best_epoch import BestEpoch
from .data import TrainingData, Validation, encode_training_data
from .divergence import format_advice
from .engines import Engine, check_training_batch
from .epochs import EpochRunner
from .history import DivergenceError, FitState, History
from .monitor import Monitor, StoppingCriterion, find_first_reason
from .optimisers import SGD, Optimiser, OptimiserState
from .progress import Progress
from .sampling import ClassWeight
from .schedules import compute_learning_rates, is_pure_schedule
from .stopping import EarlyStopping

type Callback = Callable[[Trainer, History], object]
_NUMPY_REQUESTED = 'engine="numpy" was requested'


@dataclass
class _Fit:
    """The objects whose lifetime is one call of `fit`."""

    runner: EpochRunner
    monitor: Monitor
    callbacks: Sequence[Callback]
    checkpoint: str | os.PathLike[str] | None
    progress: Progress
    encode_data: Callable[[Machine], TrainingData]
    machine: Machine  # the machine that encoded the runner's data
    first_epoch: int

    @property
    def has_epoch_hooks(self) -> bool:
        """Whether a per-epoch hook reads the machine."""
        has_validation = self.runner.data.validation is not None
        return bool(self.monitor.criteria or self.callbacks or self.checkpoint or has_validation)


class Trainer(Savable):
    """Trains `machine` in place. A second `fit` resumes from the current weights and epoch.

    `batch_size=None` puts all the rows in one batch. `rng` seeds the shuffling, dropout and the
    choice of validation rows. `clip` limits the norm of the whole gradient. `engine` is "numpy",
    "compiled", or "auto", which compiles the step if that gives numpy's results. `progress` shows a
    progress bar on a terminal.

    >>> from bprop.machines import Regressor
    >>> from bprop.modules import Linear
    >>> from bprop.trainers import SGD
    >>> machine = Regressor(Linear(1, 1, rng=0))
    >>> history = Trainer(machine, SGD(lr=0.1), rng=0).fit([[1], [2]], [3, 6], epochs=50)
    >>> machine.predict([[10]]).round(2)
    array([30.])
    """

    __slots__ = ("__dict__", "__weakref__", "_engine")  # compiled code is not saved or pickled
    _saved_fields = (
        *("machine", "optimiser", "batch_size", "shuffle", "engine", "clip", "progress"),
        *("split_seed", "order_rng", "module_rng", "optimiser_state", "epoch", "steps"),
        ("fit_state", "_fit_state"),
        ("is_fitting", "_is_fitting"),
    )
    _legacy_fields = (
        ("module_rng", "draw_rng"),
        ("optimiser_state", "memory"),
        ("fit_state", "run"),
        ("is_fitting", "mid_run"),
    )

    def __init__(
        self,
        machine: Machine,
        optimiser: Optimiser | None = None,
        *,
        batch_size: int | None = 32,
        shuffle: bool = True,
        rng: Seed = None,
        engine: str = "auto",
        clip: float | None = None,
        progress: bool = True,
    ) -> None:
        self.machine, self.optimiser = machine, SGD() if optimiser is None else optimiser
        self.batch_size, self.shuffle, self.engine = batch_size, shuffle, engine
        self.clip, self.progress = clip, progress
        self.check()
        # Separate generators, so that no stream depends on how far ahead another has been sampled.
        self.split_seed, *seeds = np.random.default_rng(rng).integers(2**63, size=3).tolist()
        self.order_rng, self.module_rng = (np.random.default_rng(seed) for seed in seeds)
        self.optimiser_state: dict[Param, OptimiserState] = {}
        self.epoch = self.steps = 0  # completed epochs and steps, over all fits
        self._fit_state, self._is_fitting = FitState(), False

    @property
    def history(self) -> History:
        """The history of the latest fit, also after an error or Ctrl-C."""
        return self._fit_state.history

    def check(self) -> None:
        """Raise if a setting is invalid."""
        if not isinstance(self.machine, Machine):
            raise TypeError(f"machine must be a Classifier or a Regressor, not {self.machine!r}")
        if not isinstance(self.optimiser, Optimiser):
            raise TypeError(
                f"optimiser must be an Optimiser, such as SGD(), not {self.optimiser!r}"
            )
        if self.engine not in ("auto", "compiled", "numpy"):
            raise ValueError(f'engine must be "auto", "compiled" or "numpy", not {self.engine!r}')
        if self.clip is not None and not 0 < self.clip < math.inf:
            raise ValueError(f"clip must be a positive, finite gradient norm, not {self.clip}")
        if self.clip is not None and self.optimiser.minimises:
            raise ValueError(
                "clip must be None with L-BFGS, which requires the unclipped gradient; got "
                f"clip={self.clip}"
            )
        if self.batch_size is not None:
            self.batch_size = validate_count("batch_size", self.batch_size)
        self.optimiser.check()

    def fit(
        self,
        x: Inputs,
        y: ArrayLike,
        epochs: int = 30,
        *,
        validation: Validation = None,
        stop: StoppingCriterion | Sequence[StoppingCriterion] = (),
        callbacks: Callback | Sequence[Callback] = (),
        sample_weight: ArrayLike | None = None,
        class_weight: ClassWeight | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> History:
        """Train for at most `epochs` more epochs, and return the history.

        `x` has shape (n, ...), and `y` has a label or a row of targets for each row. `validation`
        is a pair (x, y), or the fraction of the rows to hold out. `sample_weight` has a weight for
        each row, and `class_weight` is "balanced" or a mapping from labels to weights.

        After each epoch, the `stop` criteria are called with the history, the `callbacks` are
        called with (trainer, history), and a `checkpoint` is written to that path. A callback may
        change any setting, and may return True or a reason to stop.
        """
        self.check()
        epochs = validate_count(
            "epochs", epochs, 0 if self.epoch else 1
        )  # a resumed run may be complete
        if epochs == 0 and not self._is_fitting:
            return self.history
        callbacks = _validate_callbacks(callbacks)
        if checkpoint is not None:
            resolve_output_path(checkpoint)

        def encode_data(machine: Machine) -> TrainingData:
            arguments = validation, self.split_seed, sample_weight, class_weight
            return encode_training_data(machine, x, y, *arguments).with_batch_size(self.batch_size)

        machine, unfinished = self.machine, self._fit_state if self._is_fitting else None
        with rollback_fitting_on_error(machine), limit_blas_threads(machine.n_weights):
            data = encode_data(machine)
            monitor = Monitor(machine, as_list(stop), data.validation is not None, unfinished)
            runner = EpochRunner(self, self._get_engine(), data)
            check_training_batch(machine, data.arrays[: data.input_count], data.batch_size)
        progress = Progress(epochs, self.progress)
        fit = _Fit(
            runner, monitor, callbacks, checkpoint, progress, encode_data, machine, self.epoch
        )

        state = monitor.state
        try:
            self._fit_state, self._is_fitting = state, True
            with progress:
                self._run_epochs(fit, self.epoch + epochs)
            state.record(stop_reason=state.history.stop_reason or f"ran all {epochs} epochs")
            state.best.restore()
        except DivergenceError:
            state.best.restore()
            raise
        except KeyboardInterrupt:
            state.record(stop_reason="interrupted")
            raise
        finally:
            self._is_fitting, state.best = False, BestEpoch()
            runner.step.states.clear()
        return state.history

    def step(self, x: Inputs, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Take one step on this batch, and return its mean energy before the update.

        This is for streams, reinforcement learning and custom training loops. Each row's energy is
        multiplied by its `sample_weight`, which is not normalised and may be negative. A step that
        diverges is not taken, and raises `DivergenceError`.
        """
        engine, learning_rate = self._get_engine(), self.optimiser.lr
        if not isinstance(learning_rate, float) or not 0 <= learning_rate < math.inf:
            self.optimiser.check()
            (learning_rate,) = compute_learning_rates(learning_rate, self.epoch, 1)
        loss = engine.take_step(self, x, y, sample_weight, learning_rate)
        self.steps += 1
        jit = engine.step_jit
        if jit.fallback_reason or self._fit_state.history.engine != "compiled":
            self._record_engine(jit.fallback_reason, jit.is_fallback)
        return loss

    def program(self) -> str:
        """Return the optimised program of the latest compiled step, as text."""
        describe_program = self._get_engine().describe_program
        if describe_program is None:
            reason = self.history.engine_reason or "call fit or step first"
            raise ValueError(f"this trainer has no compiled program: {reason}")
        return describe_program()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint: the machine, the optimiser's state and the random state."""
        write_objects(path, machine=self.machine, trainer=self)

    @staticmethod
    def load(path: str | os.PathLike[str], classes: Iterable[object] = ()) -> Trainer:
        """Read a checkpoint. `classes` are user-defined modules, optimisers and schedules."""
        return read_objects(path, ["machine", "trainer"], classes)[1]

    def _migrate_state(self, state: SavedState, version: int) -> None:
        state["fit_state"].migrate_best_epoch(state["machine"])

    def _run_epochs(self, fit: _Fit, end: int) -> None:
        """Train until epoch `end`, or until a criterion or a callback stops the fit."""
        runner, learning_rates = fit.runner, []
        is_observed = fit.has_epoch_hooks or not is_pure_schedule(self.optimiser.lr)
        max_epoch_count = 1 if is_observed else math.inf
        while self.epoch < end and not self.history.stop_reason:
            if self.optimiser.minimises:
                return self._minimise(fit, end - self.epoch)
            epoch_count = int(min(end - self.epoch, max_epoch_count, runner.choose_epoch_count()))
            learning_rates = compute_learning_rates(self.optimiser.lr, self.epoch, epoch_count)
            # A schedule, a criterion or a callback may have changed any setting, and a module may
            # read `self.epoch`.
            if is_observed or (runner.is_compiled and epoch_count == 1):
                self._apply_settings(fit)
            losses = runner.run(learning_rates, is_observed or self.epoch + epoch_count == end)
            self._record_engine(runner.fallback_reason, bool(runner.fallback_reason))
            if losses is None and epoch_count == 1:
                raise self._make_divergence_error(learning_rates[0])
            if losses is None:
                max_epoch_count = 1  # single epochs locate the last epoch that does not diverge
                continue
            self.steps += epoch_count * runner.data.steps_per_epoch
            self._finish_epochs(fit, losses)
        if learning_rates and runner.is_compiled:
            runner.audit_at_end(learning_rates[-1])
            self._record_engine(runner.fallback_reason, is_fallback=False)

    def _finish_epochs(self, fit: _Fit, losses: Sequence[float]) -> None:
        """Record the epochs, call the criteria and the callbacks, and write the checkpoint."""
        runner, monitor = fit.runner, fit.monitor
        self.epoch += len(losses)
        call_count = self.epoch if runner.is_compiled else 0
        with limit_blas_threads(runner.weight_count if runner.is_compiled else 0):
            monitor.record_epochs(
                losses, fit.machine, runner.data.validation, call_count, runner.changed_attributes
            )
        reason = monitor.find_stop_reason()
        fit.progress.update(self.epoch - fit.first_epoch, self.history)
        results = [callback(self, self.history) for callback in fit.callbacks]
        if reason := reason or find_first_reason(results, "a callback"):
            monitor.state.record(stop_reason=reason)
        if fit.checkpoint is not None:
            self.save(fit.checkpoint)

    def _apply_settings(self, fit: _Fit) -> None:
        self.check()
        data = fit.runner.data
        if self.machine is not fit.machine:
            data, fit.machine = fit.encode_data(self.machine), self.machine
        fit.runner.update(data)

    def _minimise(self, fit: _Fit, iteration_count: int) -> None:
        """Pass the whole loss to an optimiser such as L-BFGS. An iteration counts as an epoch."""
        self._get_engine().require_compiled(self.engine, "L-BFGS runs in SciPy")
        self._record_engine("L-BFGS runs in SciPy", is_fallback=False)
        self._apply_settings(fit)

        def finish_iteration(loss: float) -> bool:
            if not math.isfinite(loss):
                raise self._make_divergence_error(None)
            self._finish_epochs(fit, [loss])
            return bool(self.history.stop_reason)

        params, compute_loss = fit.runner.step.trained, fit.runner.compute_full_loss
        reason = self.optimiser.minimise(params, compute_loss, iteration_count, finish_iteration)
        self._fit_state.record(stop_reason=self.history.stop_reason or reason)

    def _record_engine(self, fallback_reason: str, is_fallback: bool) -> None:
        """Record the engine in use. An empty `fallback_reason` means that steps are compiled."""
        reason = _NUMPY_REQUESTED if self.engine == "numpy" else fallback_reason
        engine = "numpy" if reason else "compiled"
        if (engine, reason) != (self.history.engine, self.history.engine_reason):
            self._fit_state.record(engine=engine, engine_reason=reason)
            if is_fallback and self.engine != "numpy":
                warn_caller(
                    f"training in numpy, which is slower than the compiled engine: {reason}"
                )

    def _make_divergence_error(self, learning_rate: float | None) -> DivergenceError:
        """Record that the next epoch diverged, and return the error to raise."""
        state, epoch = self._fit_state, self.history.epochs + 1
        state.record(stop_reason=f"diverged in epoch {epoch}")
        weights = "the weights from before that epoch, which may be huge"
        if state.best.snapshot is not None:
            weights = f"the weights of its best epoch, {self.history.best_epoch}"
        return DivergenceError(
            f"training diverged in epoch {epoch}: the loss or the weights overflowed. The machine "
            f"has {weights}; start again from new weights, and {format_advice(learning_rate)}",
            self.history,
        )

    def _get_engine(self) -> Engine:
        try:
            return self._engine
        except AttributeError:
            self._engine = Engine()
            return self._engine


def as_list[Item](items: Item | Sequence[Item] | None) -> list[Item]:
    """Convert `items`, which is a single item, a sequence or None, to a list."""
    if isinstance(items, list | tuple):
        return list(items)
    return [] if items is None else [items]  # pyright: ignore[reportReturnType]


def _validate_callbacks(callbacks: Callback | Sequence[Callback]) -> list[Callback]:
    for callback in as_list(callbacks):
        if not callable(callback) or isinstance(callback, EarlyStopping):
            raise TypeError(
                f"a callback must be a function of (trainer, history), not {callback!r}; pass "
                "stopping criteria as stop="
            )
    return as_list(callbacks)
