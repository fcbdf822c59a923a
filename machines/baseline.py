"""Comparison of a machine's scores with those of a constant prediction."""

from dataclasses import dataclass

import numpy as np

from ..modules.state import Array
from .classifier import Classifier
from .regressor import Regressor


@dataclass(frozen=True)
class Metric:
    name: str
    network: float
    baseline: float


@dataclass(frozen=True)
class Comparison:
    """The metrics of a machine and of the constant baseline, and whether the machine is better."""

    metrics: list[Metric]
    confusion: Array | None
    baseline_description: str
    is_better: bool

    @property
    def note(self) -> str:
        verdict = "" if self.is_better else " The model does no better than that."
        return f"The baseline always answers {self.baseline_description}.{verdict}"


def compare_with_baseline(
    machine: Classifier | Regressor,
    x: Array,
    y: Array,
    training_targets: Array,
    labels: list[str] | None,
) -> Comparison:
    """Score `machine` and the best constant prediction for `training_targets` on `x` and `y`.

    A classifier's targets are indices into `labels`.
    """
    if isinstance(machine, Classifier):
        assert labels is not None
        score = machine.evaluate(x, y)
        majority_class = np.bincount(training_targets).argmax()
        metrics = [Metric("accuracy", score.accuracy, float(np.mean(y == majority_class)))]
        baseline_description = f"{labels[majority_class]!r}, the commonest training label"
        is_better = bool(np.trace(score.confusion) > np.sum(y == majority_class))
        return Comparison(metrics, score.confusion, baseline_description, is_better)
    score = machine.evaluate(x, y)
    errors = y - training_targets.mean()
    rmse = Metric("RMSE", score.rmse, float(np.sqrt(np.mean(errors**2))))
    mae = Metric("MAE", score.mae, float(np.abs(errors).mean()))
    baseline_description = f"{training_targets.mean():.6g}, the training mean"
    return Comparison([rmse, mae], None, baseline_description, rmse.network < rmse.baseline)
