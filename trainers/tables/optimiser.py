"""The optimiser of `train_table`."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from ...modules.state import Array
from ..optimisers import Adam, OptimiserState

_AVERAGING_FACTOR = 7  # the running average covers about the last 1/7 of the steps


@dataclass(eq=False)
class AnnealedAdam(Adam):
    """Adam with decoupled weight decay. The learning rate and the decay shrink geometrically.

    The model is strongly regularised at first and less so later, so one run covers a range of
    weight decays, and early stopping selects among them.

    Each parameter's optimiser state has a "rate", which multiplies `lr`, a "decay", and an
    "average": a running average of the weights, which generalises better than the latest weights.
    """

    _: KW_ONLY
    rate_factor: float = 1.0  # multiplies the learning rate after each step
    decay_factor: float = 1.0  # multiplies the weight decay after each step

    def memory(self, weight: Array) -> OptimiserState:
        return super().memory(weight) | {
            "rate": np.ones((), weight.dtype),
            "decay": np.zeros((), weight.dtype),
            "steps": np.zeros((), weight.dtype),
            "average": weight.copy(),
        }

    def step(self, weight: Array, gradient: Array, memory: OptimiserState, lr: float) -> None:
        learning_rate = lr * memory["rate"]
        weight *= np.exp(-learning_rate * memory["decay"])
        super().step(weight, gradient, memory, learning_rate)  # pyright: ignore[reportArgumentType]
        memory["average"] += (
            _AVERAGING_FACTOR / (memory["steps"] + _AVERAGING_FACTOR) * (weight - memory["average"])
        )
        memory["steps"] += 1
        memory["rate"] *= self.rate_factor
        memory["decay"] *= self.decay_factor
