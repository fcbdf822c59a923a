"""Learning-rate schedules, which are functions of the epoch: `SGD(lr=Cosine(0.1, epochs=30))`."""

import math
from dataclasses import dataclass

from .._common.savable import Savable
from ..engine import Unreplayable
from ..jit.guard_set import GuardSet
from .optimisers import LearningRate, validate_range


def compute_learning_rates(lr: LearningRate, first_epoch: int, epoch_count: int) -> list[float]:
    """Return the learning rates of `epoch_count` epochs, starting at `first_epoch`."""
    if not callable(lr):
        return [float(lr)] * epoch_count
    learning_rates = [float(lr(epoch)) for epoch in range(first_epoch, first_epoch + epoch_count)]
    for epoch, learning_rate in enumerate(learning_rates, first_epoch):
        if not 0 <= learning_rate < math.inf:
            raise ValueError(f"the schedule gives an invalid {learning_rate=} for {epoch=}")
    return learning_rates


def is_pure_schedule(lr: LearningRate) -> bool:
    """Return whether `lr` is a number or a pure function, which may be evaluated in advance."""
    try:
        return not callable(lr) or GuardSet([lr], ["__call__"]).is_arithmetic
    except Unreplayable:
        return False


@dataclass(frozen=True)
class InverseTime(Savable):
    """start / (1 + epoch / half_life)^power

    A schedule for an optimiser's `lr`. `epoch` is the number of completed epochs.
    """

    _saved_fields = ("start", "half_life", "power")

    start: float
    half_life: float = 10.0
    power: float = 1.0

    def __post_init__(self) -> None:
        validate_range(self, "half_life", minimum=1e-9)

    def __call__(self, epoch: int) -> float:
        return self.start / (1 + epoch / self.half_life) ** self.power


@dataclass(frozen=True)
class StepDecay(Savable):
    """start · factor^(epoch // every)

    A schedule for an optimiser's `lr`. `epoch` is the number of completed epochs.
    """

    _saved_fields = ("start", "factor", "every")

    start: float
    factor: float = 0.5
    every: int = 10

    def __post_init__(self) -> None:
        validate_range(self, "every", minimum=1)

    def __call__(self, epoch: int) -> float:
        return self.start * self.factor ** (epoch // self.every)


@dataclass(frozen=True)
class Cosine(Savable):
    """Cosine annealing from `start` to `end` over `epochs`, and `end` thereafter.

    A schedule for an optimiser's `lr`, called with the number of completed epochs.
    """

    _saved_fields = ("start", "epochs", "end")

    start: float
    epochs: int
    end: float = 0.0

    def __post_init__(self) -> None:
        validate_range(self, "epochs", minimum=1)

    def __call__(self, epoch: int) -> float:
        fraction = (1 + math.cos(math.pi * min(1, epoch / self.epochs))) / 2
        return self.end + (self.start - self.end) * fraction
