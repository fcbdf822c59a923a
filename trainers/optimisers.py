"""Update rules. Each is ordinary numpy code, which the engine can trace.

An optimiser stores only its settings. Its state, including step counters, is in the arrays that
`memory` creates and the trainer stores.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from .._common.savable import Savable
from ..modules import Param
from ..modules.module import validate_count
from ..modules.state import Array

type OptimiserState = dict[str, Array]
type LearningRate = float | Callable[[int], float]


def validate_range(owner: object, name: str, minimum: float = 0, limit: float = math.inf) -> None:
    """Raise `ValueError` unless the attribute `name` of `owner` is in [minimum, upper_bound)."""
    value = getattr(owner, name)
    if not (isinstance(value, int | float | np.number) and minimum <= value < limit):
        suffix = "" if limit == math.inf else f" and below {limit}"
        class_name = type(owner).__name__
        raise ValueError(
            f"{class_name}'s {name} must be a number of at least {minimum}{suffix}, not {value!r}"
        )


class Optimiser(Savable):
    """The base class of optimisers. A subclass defines `step`, and `memory` if it has state.

    `lr` is a number, or a schedule: a function of the number of completed epochs. `weight_decay`
    adds ½ · weight_decay · ‖w‖² to the loss; with `decay_biases=False`, only for parameters with
    two or more axes.
    """

    lr: LearningRate = 1.0
    weight_decay: float = 0.0
    decay_biases: bool = True

    #: Whether the trainer calls `minimise` with the full loss, as for L-BFGS, instead of `step`.
    minimises: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Raise `ValueError` if a setting is out of range."""
        validate_range(self, "weight_decay")
        if not callable(self.lr):
            validate_range(self, "lr")

    def memory(self, weight: Array) -> OptimiserState:
        """Return the initial optimiser state for the parameter `weight`, as named arrays."""
        return {}

    def step(self, weight: Array, gradient: Array, memory: OptimiserState, lr: float) -> None:
        """Update `weight` and its state `memory` in place. `gradient` must not be modified."""
        raise NotImplementedError

    def minimise(
        self,
        params: list[Param],
        loss: Callable[[], float],
        iterations: int,
        after: Callable[[float], bool],
    ) -> str:
        """Minimise `loss()`, which also computes the gradients of `params`.

        Call `after(loss)` after each iteration, and stop if it returns True. Return the reason for
        stopping before `iterations`, or else "".
        """
        raise NotImplementedError

    def curvature_rows(self) -> int:
        """Return the number of rows on which to estimate `memory["curvature"]` in each epoch."""
        return 0

    def get_weight_decay(self, weight: Array) -> float:
        """Return the weight decay that applies to the parameter `weight`."""
        return self.weight_decay if self.decay_biases or weight.ndim > 1 else 0.0

    def add_decay_gradient(self, weight: Array, gradient: Array) -> Array:
        """Return `gradient` plus the gradient of the L2 penalty on `weight`."""
        decay = self.get_weight_decay(weight)
        return gradient + decay * weight if decay else gradient


@dataclass(eq=False)
class SGD(Optimiser):
    """velocity = momentum · velocity + gradient;  weight -= lr · velocity

    With `nesterov=True`: weight -= lr · (gradient + momentum · velocity). `Optimiser` describes
    `lr`, `weight_decay` and `decay_biases`.
    """

    _saved_fields = ("lr", "momentum", "weight_decay", "nesterov", "decay_biases")

    lr: LearningRate = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    _: KW_ONLY
    nesterov: bool = False
    decay_biases: bool = True

    def check(self) -> None:
        super().check()
        validate_range(self, "momentum", limit=1)

    def memory(self, weight: Array) -> OptimiserState:
        return {"velocity": np.zeros_like(weight)} if self.momentum else {}

    def step(self, weight: Array, gradient: Array, memory: OptimiserState, lr: float) -> None:
        gradient = self.add_decay_gradient(weight, gradient)
        if self.momentum:
            velocity = memory["velocity"]
            velocity *= self.momentum
            velocity += gradient
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        weight -= lr * gradient


@dataclass(eq=False)
class Adam(Optimiser):
    """weight -= lr · mean / (√square + eps), from running means of the gradient and of its square

    `betas` are the decay rates of the two means. With `decoupled=True`, weight decay scales the
    weights directly instead of entering the gradient (AdamW). `Optimiser` describes `lr`,
    `weight_decay` and `decay_biases`.
    """

    _saved_fields = ("lr", "betas", "eps", "weight_decay", "decoupled", "decay_biases")

    lr: LearningRate = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    decoupled: bool = False
    decay_biases: bool = True

    def check(self) -> None:
        super().check()
        validate_range(self, "eps")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"Adam's betas must be two numbers in [0, 1), not {self.betas}")

    def memory(self, weight: Array) -> OptimiserState:
        moments = {name: np.zeros_like(weight) for name in ("mean", "square")}
        return moments | {name: np.zeros((), weight.dtype) for name in ("mean_one", "square_one")}

    def step(self, weight: Array, gradient: Array, memory: OptimiserState, lr: float) -> None:
        if not self.decoupled:
            gradient = self.add_decay_gradient(weight, gradient)
        elif self.get_weight_decay(weight):
            weight *= 1 - lr * self.get_weight_decay(weight)
        mean = _update_average(memory["mean"], gradient, self.betas[0])
        square = _update_average(memory["square"], gradient * gradient, self.betas[1])
        # Bias correction: the running mean of the constant 1 equals 1 - βᵗ.
        mean_correction = _update_average(memory["mean_one"], 1, self.betas[0])
        root_correction = np.sqrt(_update_average(memory["square_one"], 1, self.betas[1]))
        step_size = lr * root_correction / mean_correction
        weight -= step_size * (mean / (np.sqrt(square) + self.eps * root_correction))


@dataclass(eq=False)
class Rprop(Optimiser):
    """weight -= size · sign(gradient), for full batches

    Each weight's step size starts at `lr`, and stays within `sizes`. It is multiplied by `grow`
    while the gradient's sign is unchanged, and by `shrink` when the sign changes, in which case
    that update is skipped (iRprop⁻).
    """

    _saved_fields = ("lr", "shrink", "grow", "sizes", "weight_decay", "decay_biases")

    lr: LearningRate = 0.01
    shrink: float = 0.5
    grow: float = 1.2
    sizes: tuple[float, float] = (1e-6, 50.0)
    weight_decay: float = 0.0
    _: KW_ONLY
    decay_biases: bool = True

    def check(self) -> None:
        super().check()
        validate_range(self, "lr")
        validate_range(self, "shrink", limit=1)
        validate_range(self, "grow", minimum=1)
        if len(self.sizes) != 2 or not 0 <= self.sizes[0] <= self.sizes[1]:
            raise ValueError(f"Rprop's sizes must be (minimum, maximum), not {self.sizes}")

    def memory(self, weight: Array) -> OptimiserState:
        return {"sign": np.zeros_like(weight), "size": np.full_like(weight, self.lr)}

    def step(self, weight: Array, gradient: Array, memory: OptimiserState, lr: float) -> None:
        sign = np.sign(self.add_decay_gradient(weight, gradient))
        sign_product = sign * memory["sign"]
        factor = np.where(sign_product > 0, self.grow, np.where(sign_product < 0, self.shrink, 1))
        memory["size"][...] = np.clip(memory["size"] * factor, *self.sizes)
        memory["sign"][...] = np.where(sign_product < 0, 0, sign)
        weight -= memory["size"] * memory["sign"]


@dataclass(eq=False)
class DiagonalLM(Optimiser):
    """weight -= lr · gradient / (curvature + damping): Lush's stochastic Levenberg-Marquardt

    Before each epoch the trainer measures `curvature` with `bbprop`, on `samples` rows.
    """

    _saved_fields = ("lr", "damping", "samples", "weight_decay", "decay_biases")

    lr: LearningRate = 0.001
    damping: float = 0.02
    samples: int = 200
    weight_decay: float = 0.0
    _: KW_ONLY
    decay_biases: bool = True

    def check(self) -> None:
        super().check()
        validate_range(self, "damping", minimum=1e-30)
        validate_count("DiagonalLM's samples", self.samples)

    def memory(self, weight: Array) -> OptimiserState:
        return {"curvature": np.zeros_like(weight)}

    def curvature_rows(self) -> int:
        return self.samples

    def step(self, weight: Array, gradient: Array, memory: OptimiserState, lr: float) -> None:
        gradient = self.add_decay_gradient(weight, gradient)
        weight -= lr * (gradient / (memory["curvature"] + self.damping))


def _update_average(average: Array, value: Array | float, beta: float) -> Array:
    average *= beta
    average += (1 - beta) * value
    return average
