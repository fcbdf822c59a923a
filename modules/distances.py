"""The output layers of an energy-based network: distances to prototypes, and a soft minimum."""

import math

import numpy as np

from .module import UNBOUNDED, Example, Layer, Module, validate_count
from .state import Array, Seed, State
from .variables import Param


class RBF(Layer, stateless=True):
    """out[j] = gain · ½ ‖inp - centres[j]‖²

    `inp` is (batch, n_in), `centres` is (n_out, n_in) and `out` is (batch, n_out). A classifier
    predicts the class with the largest output, so use `gain=-1` for its last layer.
    """

    _saved_fields = ("gain", "output_range", "centres")

    def __init__(self, n_in: int, n_out: int, gain: float = 1.0, rng: Seed = None) -> None:
        self.n_in, self.gain = validate_count("n_in", n_in), gain
        self.output_range = (0.0, np.inf) if gain > 0 else (-np.inf, 0.0)
        self.centres = Param(np.zeros((validate_count("n_out", n_out), n_in)))
        self.forget(rng)

    def fprop(self, inp: State, out: State) -> None:
        x, c = self._centre_operands(inp)
        squares = (x**2).sum(axis=1, keepdims=True) - 2 * (x @ c.T) + (c**2).sum(axis=1)
        # Rounding error can make a squared distance negative.
        out.x = self.gain / 2 * np.maximum(squares, 0)

    def bprop(self, inp: State, out: State) -> None:
        (x, c), dx = self._centre_operands(inp), self.gain * out.dx
        inp.dx = x * dx.sum(axis=1, keepdims=True) - dx @ c
        self.centres.dx += c * dx.sum(axis=0)[:, None] - dx.T @ x

    def bbprop(self, inp: State, out: State) -> None:
        (x, c), ddx = self._centre_operands(inp), self.gain**2 * out.ddx
        inp.ddx = x**2 * ddx.sum(axis=1, keepdims=True) - 2 * x * (ddx @ c) + ddx @ c**2
        self.centres.ddx += c**2 * ddx.sum(axis=0)[:, None] - 2 * c * (ddx.T @ x) + ddx.T @ x**2

    def _centre_operands(self, inp: State) -> tuple[Array, Array]:
        """Return the inputs and the centres, relative to the mean of the centres.

        Expanding the square avoids an array of shape (batch, n_out, n_in), but its terms would
        suffer catastrophic cancellation far from the origin.
        """
        origin = self.centres.x.mean(axis=0)
        return inp.x - origin, self.centres.x - origin

    @classmethod
    def example(cls) -> Example:
        return cls(4, 3, rng=0), (2, 4)


class LogAdd(Module, stateless=True):
    """out = log Σ exp(beta · inp) / beta

    `inp` of shape (batch, n) gives (batch, 1). For shape (batch, maps, height, width), each map is
    reduced separately, which gives (batch, maps). The result is a soft maximum if `beta` is
    positive, and a soft minimum if it is negative.
    """

    output_range = UNBOUNDED
    _saved_fields = ("beta",)

    def __init__(self, beta: float = 1.0) -> None:
        if not 0 < abs(beta) < math.inf:
            raise ValueError(f"LogAdd's beta must be a finite, nonzero number, not {beta}")
        self.beta = beta

    def fprop(self, inp: State, out: State) -> None:
        batch, *others = inp.x.shape
        groups = others.pop(0) if len(others) > 1 else 1
        z = self.beta * inp.x.reshape(batch, groups, math.prod(others))
        maximum = z.max(axis=2, keepdims=True)  # subtracting the maximum prevents overflow
        exponentials = np.exp(z - maximum)
        total = exponentials.sum(axis=2, keepdims=True)
        out.x = (maximum + np.log(total))[:, :, 0] / self.beta
        out.saved.probabilities = exponentials / total

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = (out.dx[:, :, None] * out.saved.probabilities).reshape(inp.x.shape)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = (out.ddx[:, :, None] * out.saved.probabilities**2).reshape(inp.x.shape)

    @classmethod
    def example(cls) -> Example:
        return cls(), (3, 4)
