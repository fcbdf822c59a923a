"""The results of training: one run, the runs for all seeds, and statistics over those runs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bprop.datasets import Samples
from bprop.machines import ClassifierScore, Machine
from bprop.modules import Module
from bprop.reports import Curve
from bprop.trainers import History, holdout

type Settings = Mapping[str, Any]  # keyword arguments for a driver's training function


@dataclass(frozen=True)
class Split:
    """The training rows, and the held-out rows for testing or validation."""

    train: Samples
    held_out: Samples

    @classmethod
    def of(cls, rows: Samples, train: np.ndarray | slice, held_out: np.ndarray | slice) -> Split:
        """Split `rows` by the indices or slices `train` and `held_out`."""
        return cls(*(Samples(rows.x[index], rows.labels[index]) for index in (train, held_out)))

    def validation(self, seed: int) -> Split:
        """Return a split of the training rows that holds out a random, stratified 20%."""
        labels = self.train.labels
        return Split.of(self.train, *holdout(len(labels), 0.2, seed, labels))


@dataclass(frozen=True)
class Fit:
    """One training run. A driver may add the trained `net`, or `other` scores by name."""

    history: History
    train: ClassifierScore
    held_out: ClassifierScore
    net: Module | None = None
    other: Mapping[str, ClassifierScore] = field(default_factory=dict)

    @classmethod
    def of(cls, machine: Machine, history: History, split: Split) -> Fit:
        """Evaluate the trained `machine` on the training and the held-out rows of `split`."""
        train, held_out = (
            machine.evaluate(rows.x, rows.labels) for rows in (split.train, split.held_out)
        )
        return cls(history, train, held_out)


@dataclass(frozen=True)
class Estimate:
    """A metric with one value per seed. It prints as mean ± standard deviation."""

    values: tuple[float, ...]
    form: str = ".2%"  # the format specification

    @property
    def mean(self) -> float:
        return float(np.mean(self.values))

    @property
    def spread(self) -> float:
        return float(np.std(self.values, ddof=1))

    def is_below(self, other: Estimate) -> bool:
        """Return whether the mean is lower by over 2 standard errors and 0.1 percentage points."""
        standard_errors = (
            estimate.spread / math.sqrt(len(estimate.values)) for estimate in (self, other)
        )
        min_difference = 0.001 if "%" in self.form else 0
        return other.mean - self.mean > max(2 * math.hypot(*standard_errors), min_difference)

    def versus(self, other: Estimate) -> str:
        """Return "lower than", "about the same as" or "higher than", relative to `other`."""
        return self.choose(other, "lower than", "about the same as", "higher than")

    def choose(self, other: Estimate, if_lower: str, if_same: str, if_higher: str) -> str:
        """Return the argument that matches the comparison of this estimate with `other`."""
        if self.is_below(other):
            return if_lower
        return if_higher if other.is_below(self) else if_same

    def __str__(self) -> str:
        if self.form == ".0f" and not self.spread:
            return f"{self.mean:.0f}"
        form = ".6f" if self.form == ".4f" and self.mean < 0.01 else self.form
        return f"{self.mean:{form}} ± {self.spread:{form}}".replace("% ±", " ±")


@dataclass(frozen=True)
class Runs:
    """One `Fit` per seed. `loss`, `error` and `accuracy` are measured on the held-out rows."""

    settings: Settings
    fits: list[Fit]

    def estimate(self, figure: Callable[[Fit], float], form: str = ".2%") -> Estimate:
        """Return `figure(fit)` for each seed, as an estimate with the format `form`."""
        return Estimate(tuple(float(figure(fit)) for fit in self.fits), form)

    def curve(self, name: str) -> Curve:
        """Return the history curve `name`, averaged over seeds and cut to the shortest run."""
        epochs = min(fit.history.epochs for fit in self.fits)
        curves = np.array([fit.history.curve(name)[:epochs] for fit in self.fits])
        return Curve(curves.mean(axis=0), spread=curves.std(axis=0, ddof=1))

    @property
    def n_converged(self) -> int:
        """The number of runs that met their stopping criterion before the epoch limit."""
        return sum(not fit.history.stop_reason.startswith("ran all") for fit in self.fits)

    def convergence(self) -> str:
        """Return a verb phrase such as "converges in 12 ± 3 epochs"."""
        limit = f"the cap of {max(fit.history.epochs for fit in self.fits)} epochs"
        if self.n_converged == len(self.fits):
            return f"converges in {self.epochs} epoch{'' if self.epochs.mean == 1 else 's'}"
        if self.n_converged == 0:
            return f"does not converge within {limit}"
        return f"converges for only {self.n_converged} of {len(self.fits)} seeds within {limit}"

    @property
    def epochs(self) -> Estimate:
        return self.estimate(lambda fit: fit.history.epochs, ".0f")

    @property
    def train_loss(self) -> Estimate:
        return self.estimate(lambda fit: fit.train.loss, ".4f")

    @property
    def train_error(self) -> Estimate:
        return self.estimate(lambda fit: fit.train.error_rate)

    @property
    def train_accuracy(self) -> Estimate:
        return self.estimate(lambda fit: fit.train.accuracy)

    @property
    def loss(self) -> Estimate:
        return self.estimate(lambda fit: fit.held_out.loss, ".4f")

    @property
    def error(self) -> Estimate:
        return self.estimate(lambda fit: fit.held_out.error_rate)

    @property
    def accuracy(self) -> Estimate:
        return self.estimate(lambda fit: fit.held_out.accuracy)


def best_of(candidates: Iterable[Runs]) -> Runs:
    """Return the runs with the lowest mean held-out loss, which is less noisy than the error."""
    return min(candidates, key=lambda runs: runs.loss.mean)


def curve_over(x: Iterable[float], estimates: Iterable[Estimate], scale: float = 100) -> Curve:
    """Return a curve of `estimates` against `x`, multiplied by `scale` (per cent by default)."""
    means, spreads = (
        scale * np.array([(estimate.mean, estimate.spread) for estimate in estimates]).T
    )
    return Curve(means, list(x), spreads)
