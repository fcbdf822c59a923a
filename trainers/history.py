"""The history of a fit, its resumable state, and `DivergenceError`."""

from dataclasses import dataclass, field, replace

from .._common.savable import Savable, set_state
from ..machines import Machine
from ..modules.snapshot import Snapshot
from .best_epoch import BestEpoch


@dataclass(frozen=True)
class History(Savable):
    """The curves of a fit, with one element per epoch, and how the fit ran and ended.

    `train_loss` is the mean energy during each epoch, without any penalty. The validation curves
    are measured after each epoch. `score` is the curve that `EarlyStopping` monitored, and
    `best_epoch` counts from 1. `engine` is "compiled" or "numpy", and for the latter
    `engine_reason` is the fallback reason.
    """

    _saved_fields = (
        *("train_loss", "validation_loss", "validation_error", "score"),
        *("best_epoch", "stop_reason", "engine", "engine_reason"),
    )

    train_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_error: list[float] = field(default_factory=list)
    score: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    stop_reason: str = ""
    engine: str = "numpy"
    engine_reason: str = ""

    @property
    def epochs(self) -> int:
        """The number of epochs that have been recorded."""
        return len(self.train_loss)

    def curve(self, metric: str) -> list[float]:
        """Return the curve named `metric`."""
        return getattr(self, metric)

    def __repr__(self) -> str:
        last = f", train_loss[-1]={self.train_loss[-1]:.4g}" if self.train_loss else ""
        ending = f"engine={self.engine!r}, stop_reason={self.stop_reason!r}"
        return f"History(epochs={self.epochs}{last}, {ending})"


@dataclass
class FitState(Savable):
    """The part of a fit that a checkpoint must contain for the fit to be resumed."""

    _saved_name = "Run"
    _saved_fields = ("history", "best", "monitored")
    _legacy_fields = (("monitored", "watched"),)

    history: History = field(default_factory=History)
    best: BestEpoch = field(default_factory=BestEpoch)
    #: Whether the fit has validation rows, and the name of the metric that decides the best epoch.
    monitored: tuple[bool, str] = (False, "")

    def record(self, **changes: object) -> None:
        """Replace fields of the history."""
        self.history = replace(self.history, **changes)

    def migrate_best_epoch(self, machine: Machine) -> None:
        """Convert the best weights of versions 1 and 2, which were stored by index in `machine`."""
        values, statistics = vars(self).pop("best_weights"), vars(self).pop("best_statistics", None)
        self.best, epoch = BestEpoch(), self.history.best_epoch
        if epoch is not None:
            self.best.score = self.history.score[epoch - 1]
        if values:
            self.best.snapshot = Snapshot()
            state = {"_variables": machine.variables()[: len(values)], "arrays": values}
            state |= {"_modules": machine.modules(), "statistics": statistics or {}}
            set_state(self.best.snapshot, state, version=2)


Run = FitState  # the name in pickles of version 2


class DivergenceError(FloatingPointError):
    """Training diverged. `history` is the fit's history up to then, or None for a single step.

    The machine has the weights from before the epoch or the step that diverged, or those of the
    best epoch if `EarlyStopping` kept them.
    """

    def __init__(self, message: str, history: History | None = None) -> None:
        super().__init__(message)
        self.history = history
