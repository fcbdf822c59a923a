"""Stopping criteria: `trainer.fit(x, y, stop=EarlyStopping(), validation=0.2)`.

A criterion is a function of the history that returns a reason to stop, or None. For every metric,
lower is better.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .history import History
from .optimisers import validate_range

METRICS = ("train_loss", "validation_loss", "validation_error")


@dataclass(frozen=True)
class EarlyStopping:
    """Stop once `metric` has not improved by more than `min_delta` for `patience` epochs.

    `metric` is the name of a curve, or a function of the machine. Unless `restore_best` is false,
    the best epoch's weights are restored, whichever criterion ends the fit.
    """

    patience: int = 10
    metric: str | Callable[[Any], float] = "validation_loss"
    min_delta: float = 0.0
    restore_best: bool = True

    def __post_init__(self) -> None:
        validate_range(self, "patience", minimum=1)
        validate_range(self, "min_delta")

    def __call__(self, history: History) -> str | None:
        if history.best_epoch is None or history.epochs - history.best_epoch < self.patience:
            return None
        name = self.metric if isinstance(self.metric, str) else "the score"
        return f"early stopping: {name} has not improved since epoch {history.best_epoch}"


@dataclass(frozen=True)
class Converged:
    """Stop once `metric` decreases by less than the fraction `tolerance` over `patience` epochs.

    The minimum of the last `patience` epochs is compared with that of the preceding window.
    """

    tolerance: float = 1e-3
    patience: int = 5
    metric: str = "train_loss"

    def __post_init__(self) -> None:
        validate_range(self, "patience", minimum=1)
        validate_range(self, "tolerance")

    def __call__(self, history: History) -> str | None:
        curve = history.curve(self.metric)
        earlier, recent = curve[-2 * self.patience : -self.patience], curve[-self.patience :]
        if not earlier or min(earlier) - min(recent) > self.tolerance * abs(min(earlier)):
            return None
        percentage = f"{100 * self.tolerance:g}%"
        return f"converged: {self.metric} fell by less than {percentage} in {self.patience} epochs"


@dataclass(frozen=True)
class TargetReached:
    """Stop once `metric` is at or below `value`.

    `metric` is "train_loss", "validation_loss" or "validation_error".
    """

    value: float
    metric: str = "train_loss"

    def __call__(self, history: History) -> str | None:
        is_reached = history.curve(self.metric)[-1] <= self.value
        return f"target reached: {self.metric} is at most {self.value:g}" if is_reached else None
