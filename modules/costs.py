"""Costs: modules that map an output and a target of equal shape to one energy per sample.

Each built-in cost is written for shape (batch, n). On shape (batch, ..., n), the energy of a sample
is the sum over its positions, excluding padding.

The curvature originates in the cost, so `bbprop` applies the full second-order chain rule:
ddx = energy.dx · E'' + energy.ddx · E'².
"""

import functools
from typing import Any

import numpy as np

from .activations import logistic
from .module import Module
from .positions import apply_mask, mask_of
from .protocol import Method, ModuleError
from .state import Shape, State


class Cost(Module):
    """The base class of costs: two inputs of shape (batch, n), and an energy of shape (batch, 1).

    A subclass that is declared with `per_position=True` and reduces only the last axis also
    accepts shape (batch, ..., n). Its energies are then summed over the unpadded positions.
    """

    output_range = (0.0, np.inf)
    #: Whether the cost also accepts shape (batch, ..., n).
    takes_positions = False

    def __init_subclass__(cls, *, per_position: bool = False, **kwargs: Any) -> None:
        if per_position:
            cls.takes_positions = True
            for name in vars(cls).keys() & {"fprop", "bprop", "bbprop"}:
                setattr(cls, name, _extend_to_positions(vars(cls)[name], name))
        super().__init_subclass__(**kwargs)

    def check_shapes(self, *shapes: Shape) -> None:
        has_valid_rank = self.takes_positions or len(shapes[0]) == 2
        if len(shapes) != 2 or shapes[0] != shapes[1] or not has_valid_rank:
            expected = "(batch, ..., n)" if self.takes_positions else "(batch, n)"
            raise ModuleError(
                f"{self} requires an output and a target of equal shape, {expected}, but got "
                f"{' and '.join(map(str, shapes))}"
            )


def _extend_to_positions(method: Method, name: str) -> Method:
    """Wrap a cost's method so that it sees one energy per position, of shape (batch, ..., 1)."""

    @functools.wraps(method)
    def call_per_position(self: Cost, inp: State, target: State, energy: State) -> None:
        if inp.x.ndim == 2:
            return method(self, inp, target, energy)
        mask, terms = mask_of(inp), State()
        terms.mode, terms.saved = energy.mode, energy.saved
        if name != "fprop":
            shape = energy.x.shape + (1,) * (inp.x.ndim - 2)
            terms._dx = apply_mask(energy.dx.reshape(shape), mask)
            if name == "bbprop":
                terms._ddx = apply_mask(energy.ddx.reshape(shape), mask)
        method(self, inp, target, terms)
        if name == "fprop":
            energy.x = apply_mask(terms.x, mask).sum(axis=tuple(range(1, inp.x.ndim)))[:, None]

    return call_per_position


class Euclidean(Cost, stateless=True, per_position=True):
    """energy = ½ ‖inp - target‖²

    `inp` and `target` are (batch, n), and `energy` is (batch, 1).

    >>> Euclidean()([[3.0, 4.0]], [[0.0, 0.0]])
    array([[12.5]])
    """

    def fprop(self, inp: State, target: State, energy: State) -> None:
        energy.x = 0.5 * ((inp.x - target.x) ** 2).sum(axis=-1, keepdims=True)

    def bprop(self, inp: State, target: State, energy: State) -> None:
        inp.dx = energy.dx * (inp.x - target.x)
        target.dx = -inp.dx

    def bbprop(self, inp: State, target: State, energy: State) -> None:
        inp.ddx = target.ddx = energy.dx + energy.ddx * (inp.x - target.x) ** 2


class Absolute(Cost, stateless=True, per_position=True):
    """energy = Σ |inp - target|

    `inp` and `target` are (batch, n), and `energy` is (batch, 1).
    """

    def fprop(self, inp: State, target: State, energy: State) -> None:
        energy.x = np.abs(inp.x - target.x).sum(axis=-1, keepdims=True)

    def bprop(self, inp: State, target: State, energy: State) -> None:
        inp.dx = energy.dx * np.sign(inp.x - target.x)
        target.dx = -inp.dx

    def bbprop(self, inp: State, target: State, energy: State) -> None:
        inp.ddx = target.ddx = energy.ddx * np.sign(inp.x - target.x) ** 2


class Huber(Cost, stateless=True, per_position=True):
    """energy = Σ ½ r² where |r| ≤ delta, and delta (|r| - ½ delta) beyond, with r = inp - target

    `inp` and `target` are (batch, n), and `energy` is (batch, 1).
    """

    _saved_fields = ("delta",)

    def __init__(self, delta: float = 1.0) -> None:
        if not delta > 0:
            raise ValueError(f"Huber's delta must be above 0, not {delta}")
        self.delta = delta

    def fprop(self, inp: State, target: State, energy: State) -> None:
        clipped = np.clip(inp.x - target.x, -self.delta, self.delta)
        energy.x = (clipped * (inp.x - target.x - 0.5 * clipped)).sum(axis=-1, keepdims=True)

    def bprop(self, inp: State, target: State, energy: State) -> None:
        inp.dx = energy.dx * np.clip(inp.x - target.x, -self.delta, self.delta)
        target.dx = -inp.dx

    def bbprop(self, inp: State, target: State, energy: State) -> None:
        clipped = np.clip(inp.x - target.x, -self.delta, self.delta)
        inp.ddx = target.ddx = energy.dx * (np.abs(clipped) < self.delta) + energy.ddx * clipped**2


class SoftmaxCE(Cost, stateless=True, per_position=True):
    """energy = -Σ target · log softmax(logits)

    `logits` and `target` are (batch, classes), and `energy` is (batch, 1). The target is usually a
    probability distribution, but need not sum to 1.
    """

    def fprop(self, logits: State, target: State, energy: State) -> None:
        z = logits.x - logits.x.max(axis=-1, keepdims=True)  # the shift prevents overflow in exp
        log_p = energy.saved.log_p = z - np.log(np.exp(z).sum(axis=-1, keepdims=True))
        energy.x = -(target.x * log_p).sum(axis=-1, keepdims=True)

    def bprop(self, logits: State, target: State, energy: State) -> None:
        log_p = energy.saved.log_p
        logits.dx = energy.dx * (np.exp(log_p) * target.x.sum(axis=-1, keepdims=True) - target.x)
        target.dx = energy.dx * -log_p

    def bbprop(self, logits: State, target: State, energy: State) -> None:
        p, total = np.exp(energy.saved.log_p), target.x.sum(axis=-1, keepdims=True)
        logits.ddx = energy.dx * total * p * (1 - p) + energy.ddx * (p * total - target.x) ** 2
        target.ddx = energy.ddx * energy.saved.log_p**2


class BinaryCE(Cost, stateless=True, per_position=True):
    """energy = -Σ target · log p + (1 - target) · log(1 - p), with p = sigmoid(logits)

    `logits` and `target` are (batch, n), and `energy` is (batch, 1).
    """

    def fprop(self, logits: State, target: State, energy: State) -> None:
        z = logits.x  # the formula below is equivalent to the definition, and cannot overflow
        terms = np.maximum(z, 0) - target.x * z + np.log1p(np.exp(-np.abs(z)))
        energy.x = terms.sum(axis=-1, keepdims=True)

    def bprop(self, logits: State, target: State, energy: State) -> None:
        logits.dx = energy.dx * (logistic(logits.x) - target.x)
        target.dx = energy.dx * -logits.x

    def bbprop(self, logits: State, target: State, energy: State) -> None:
        p = logistic(logits.x)
        logits.ddx = energy.dx * p * (1 - p) + energy.ddx * (p - target.x) ** 2
        target.ddx = energy.ddx * logits.x**2


class PerceptronCost(Cost, stateless=True, per_position=True):
    """energy = Σ max(0, -target · inp), for targets of ±1

    `inp` and `target` are (batch, n), and `energy` is (batch, 1). The gradient is the perceptron
    update rule. An output of exactly zero counts as a misclassification.
    """

    def fprop(self, inp: State, target: State, energy: State) -> None:
        energy.x = np.maximum(-target.x * inp.x, 0).sum(axis=-1, keepdims=True)

    def bprop(self, inp: State, target: State, energy: State) -> None:
        d_margin = -energy.dx * (target.x * inp.x <= 0)
        inp.dx = d_margin * target.x
        target.dx = d_margin * inp.x
