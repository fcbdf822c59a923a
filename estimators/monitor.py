"""The per-epoch logic of scikit-learn: curves, learning-rate schedules and stopping criterion."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .._common.savable import Savable, SavedState
from ..modules.snapshot import Snapshot
from ..modules.state import Array
from ..trainers import History, Optimiser
from ..trainers.best_epoch import BestEpoch
from .network import Network, get_weights
from .rows import Rows
from .settings import resolve_tolerance

_AVERAGED_EPOCHS = 5
_MIN_ADAPTIVE_LEARNING_RATE = 1e-6


@dataclass
class StoppingState(Savable):
    """The state of the stopping criterion and of the schedule, which a warm start continues."""

    _saved_fields = ("best", "plateau_length", "lr_reduction_count", "recent", "last")
    _legacy_fields = (("plateau_length", "stalls"), ("lr_reduction_count", "rate_cuts"))

    #: The lowest training loss or, with early stopping, the lowest validation loss and its weights.
    best: BestEpoch = field(default_factory=BestEpoch)
    plateau_length: int = 0  # the number of epochs since the best loss last decreased by `tol`
    lr_reduction_count: int = 0  # the number of learning-rate reductions by the adaptive schedule
    recent: deque[list[Array]] = field(default_factory=lambda: deque(maxlen=_AVERAGED_EPOCHS))
    last: Snapshot | None = None  # the last epoch's weights, if the fit returned other weights

    def _migrate_state(self, state: SavedState, version: int) -> None:
        state["best"] = BestEpoch(state.pop("best_loss"), state["best"])


class EpochMonitor:
    """The stopping criterion of one fit. It also updates the estimator's fitted attributes.

    `loss_scale` converts the trainer's mean energy to scikit-learn's loss.
    """

    def __init__(
        self,
        model: Network,
        optimiser: Optimiser,
        state: StoppingState,
        rows: tuple[Rows, Rows | None],
        loss_scale: float,
        compute_score: Callable[[Rows], float],
    ) -> None:
        self.model, self.machine = model, model.machine_
        self.params = self.machine.params()
        self.optimiser, self.state = optimiser, state
        self.training, self.validation = rows
        self.tol = resolve_tolerance(model.tol)
        self.loss_scale, self.compute_score = loss_scale, compute_score
        self.schedule = model.learning_rate if model.solver == "sgd" else "constant"
        self.has_converged = False
        self._update_learning_rate()

    def __call__(self, history: History) -> str | None:
        model = self.model
        model.n_iter_ += 1
        model.t_ += len(self.training.x)
        model.loss_ = self.loss_scale * history.train_loss[-1] + self._compute_l2_penalty()
        model.loss_curve_.append(model.loss_)
        if model.verbose:
            print(f"Iteration {model.n_iter_}, loss = {model.loss_:.8f}")
        if self.validation is not None:
            self._record_validation(self.validation, history)
        if model.solver == "lbfgs":
            return None
        if not model.early_stopping:
            self._record_training_loss()
        reason = self._find_stop_reason()
        self._update_learning_rate()
        return reason

    def select_final_weights(self) -> None:
        """Assign the best epoch's weights, or the recent epochs' mean if that lowers the loss."""
        state, machine = self.state, self.machine
        state.last = None
        if state.best.snapshot is None and len(state.recent) < _AVERAGED_EPOCHS:
            return
        state.last = Snapshot(machine.variables(), modules=machine.modules())
        state.last.discard_settings()
        if state.best.snapshot is not None:
            return state.best.restore()
        # With a constant learning rate the weights oscillate about a minimum, so averaging helps.
        last_loss = self.training.compute_loss(machine)
        for index, param in enumerate(self.params):
            param.x = np.mean([weights[index] for weights in state.recent], axis=0)
        if not self.training.compute_loss(machine) < last_loss:
            state.last.restore()
            state.last = None

    def _record_training_loss(self) -> None:
        model = self.model
        self._update_best_epoch(model.loss_, min_delta=self.tol)
        assert model.best_loss_ is not None
        model.best_loss_ = min(model.best_loss_, model.loss_)
        if model.tol == "auto":
            self.state.recent.append([param.x.copy() for param in self.params])

    def _record_validation(self, rows: Rows, history: History) -> None:
        model = self.model
        assert model.validation_loss_curve_ is not None
        assert model.validation_scores_ is not None
        assert model.best_validation_score_ is not None
        # The trainer's validation loss ignores sample weights.
        is_weighted = rows.weight is not None
        energy = rows.compute_loss(self.machine) if is_weighted else history.validation_loss[-1]
        loss, score = self.loss_scale * energy, self.compute_score(rows)
        model.validation_loss_curve_.append(loss)
        model.validation_scores_.append(score)
        if model.verbose:
            print(f"Validation score: {score:f}")
        if not model.early_stopping:
            model.best_validation_score_ = max(model.best_validation_score_, score)
        # The tolerance is relative, so that stopping does not depend on the targets' units.
        elif self._update_best_epoch(loss, min_delta=self.tol * abs(loss)):
            model.best_validation_score_ = score

    def _update_best_epoch(self, loss: float, min_delta: float) -> bool:
        """Return whether `loss` is the lowest. A decrease below `min_delta` is a plateau."""
        state = self.state
        has_improved = state.best.score - loss >= min_delta
        state.plateau_length = 0 if has_improved else state.plateau_length + 1
        return state.best.update(loss, self.machine if self.model.early_stopping else None)

    def _find_stop_reason(self) -> str | None:
        model, state = self.model, self.state
        epoch_count = state.plateau_length
        if epoch_count <= model.n_iter_no_change:
            return None
        if self.schedule == "adaptive" and self._get_adaptive_lr() > _MIN_ADAPTIVE_LEARNING_RATE:
            state.lr_reduction_count += 1
            state.plateau_length = 0
            return None
        self.has_converged = True
        metric = "Validation loss" if model.early_stopping else "Training loss"
        reason = f"{metric} did not improve by tol={self.tol:g} for {epoch_count} epochs."
        if model.verbose:
            print(reason, "Stopping.")
        return reason

    def _update_learning_rate(self) -> None:
        model = self.model
        if self.schedule == "invscaling":
            self.optimiser.lr = model.learning_rate_init / (model.t_ + 1) ** model.power_t
        elif self.schedule == "adaptive":
            self.optimiser.lr = self._get_adaptive_lr()

    def _get_adaptive_lr(self) -> float:
        return self.model.learning_rate_init / 5**self.state.lr_reduction_count

    def _compute_l2_penalty(self) -> float:
        # The transposes of the views are contiguous, so `vdot` makes no copy.
        squares = math.fsum(np.vdot(view.T, view.T) for view in get_weights(self.machine.net))
        return self.optimiser.weight_decay / 2 * squares
