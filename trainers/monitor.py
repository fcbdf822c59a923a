"""Tracking of a fit's loss curves, best epoch and stopping criteria."""

from collections.abc import Callable, Collection, Iterable, Sequence

from ..machines import Classifier, Machine
from ..machines.base import Examples
from ..modules.snapshot import AttributeKey
from .history import FitState, History
from .stopping import METRICS, EarlyStopping

type StoppingCriterion = Callable[[History], object]


class Monitor:
    """Records one fit. It resumes the `unfinished` fit if both monitor the same curves."""

    def __init__(
        self,
        machine: Machine,
        criteria: Sequence[StoppingCriterion],
        has_validation: bool,
        unfinished: FitState | None,
    ) -> None:
        self.criteria = criteria
        early_stoppings = [item for item in criteria if isinstance(item, EarlyStopping)]
        if len(early_stoppings) > 1:
            raise ValueError(f"stop takes at most one EarlyStopping, not {len(early_stoppings)}")
        self._early_stopping = early_stoppings[0] if early_stoppings else None
        for criterion in criteria:
            _validate_criterion(criterion, machine, has_validation)
        metric = "" if self._early_stopping is None else self._early_stopping.metric
        monitored = has_validation, metric if isinstance(metric, str) else "a function"
        is_resumed = unfinished is not None and unfinished.monitored == monitored
        self.state = unfinished if unfinished and is_resumed else FitState(monitored=monitored)
        # A checkpoint may be from the last epoch of a fit that a criterion ended.
        was_stopped = bool(self.state.history.stop_reason)
        self.state.record(stop_reason=self.find_stop_reason() if was_stopped else "")

    def record_epochs(
        self,
        losses: Sequence[float],
        machine: Machine,
        validation: Examples | None,
        call_count: int,
        changed_attributes: Collection[AttributeKey],
    ) -> None:
        """Record the losses of consecutive epochs, and evaluate `machine` after the last epoch."""
        history = self.state.history
        history.train_loss.extend(losses)
        if validation is not None:
            score = machine.score(validation, call_count)
            history.validation_loss.append(score.loss)
            if isinstance(machine, Classifier):
                history.validation_error.append(score.error_rate)
        if (stopping := self._early_stopping) is not None:
            metric = stopping.metric
            value = float(history.curve(metric)[-1] if isinstance(metric, str) else metric(machine))
            history.score.append(value)
            restored = machine if stopping.restore_best else None
            if self.state.best.update(value, restored, stopping.min_delta, changed_attributes):
                self.state.record(best_epoch=history.epochs)

    def find_stop_reason(self) -> str:
        """Call every criterion, and return the first reason to stop, or else ""."""
        results = [criterion(self.state.history) for criterion in self.criteria]
        return find_first_reason(results, "a rule")


def find_first_reason(results: Iterable[object], source: str) -> str:
    """Return the first of `results` that requests a stop: a reason as text, or True."""
    for result in results:
        if isinstance(result, str) and result:
            return result
        if str(result) == "True":
            return f"stopped by {source}"
    return ""


def _validate_criterion(criterion: object, machine: Machine, has_validation: bool) -> None:
    if not callable(criterion) or isinstance(criterion, type):
        raise TypeError(f"stop takes criteria, such as EarlyStopping(), not {criterion!r}")
    metric = getattr(criterion, "metric", None)
    if not isinstance(metric, str):
        return
    if metric not in METRICS:
        raise ValueError(f"unknown metric {metric!r}; choose from {', '.join(METRICS)}")
    if metric != "train_loss" and not has_validation:
        raise ValueError(
            f"{type(criterion).__name__} monitors {metric}; pass validation=0.2 to fit"
        )
    if metric == "validation_error" and not isinstance(machine, Classifier):
        raise ValueError("metric='validation_error' needs a Classifier; use 'validation_loss'")
