"""Activation functions. `Tanh` and `Sigmoid` include a bias; the others have no parameters.

On shape (batch, ..., n), each acts on the last axis.
"""

import math

import numpy as np

from .module import UNBOUNDED, Layer, Module, validate_count
from .state import Array, State
from .variables import Param


@np.errstate(over="ignore")  # if exp overflows, 1 / inf = 0 is the correct result
def logistic(z: Array) -> Array:
    """Return 1 / (1 + exp(-z))."""
    return 1 / (1 + np.exp(-z))


def log_softmax(z: Array) -> Array:
    """Return z - log Σ exp(z) along the last axis, computed with a shift that prevents overflow."""
    shifted = z - z.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Tanh(Layer, stateless=True):
    """out = tanh(inp + bias)

    `inp` and `out` are (batch, size), and `bias` is (size,).
    """

    output_range = (-1.0, 1.0)
    takes_positions = True
    _saved_fields = ("bias",)

    def __init__(self, size: int) -> None:
        self.n_in = validate_count("size", size)
        self.bias = Param(np.zeros(size))

    def fprop(self, inp: State, out: State) -> None:
        out.x = np.tanh(inp.x + self.bias.x)

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx * (1 - out.x**2)
        batch_axes = tuple(range(inp.x.ndim - 1))  # all axes except the last axis
        self.bias.dx += inp.dx.sum(axis=batch_axes)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = out.ddx * (1 - out.x**2) ** 2
        self.bias.ddx += inp.ddx.sum(axis=tuple(range(inp.x.ndim - 1)))


class Sigmoid(Layer, stateless=True):
    """out = 1 / (1 + exp(-gain · (inp + bias)))

    `inp` and `out` are (batch, size), and `bias` is (size,).
    """

    output_range = (0.0, 1.0)
    takes_positions = True
    _saved_fields = ("gain", "bias")

    def __init__(self, size: int, gain: float = 1.0) -> None:
        self.n_in = validate_count("size", size)
        self.gain = gain
        self.bias = Param(np.zeros(size))

    @np.errstate(over="ignore")  # if exp overflows, 1 / inf = 0 is the correct result
    def fprop(self, inp: State, out: State) -> None:
        z = self.gain * (inp.x + self.bias.x)
        out.x = 1 / (1 + np.exp(-z))

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx * self.gain * out.x * (1 - out.x)
        batch_axes = tuple(range(inp.x.ndim - 1))  # all axes except the last axis
        self.bias.dx += inp.dx.sum(axis=batch_axes)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = out.ddx * (self.gain * out.x * (1 - out.x)) ** 2
        self.bias.ddx += inp.ddx.sum(axis=tuple(range(inp.x.ndim - 1)))


class Softmax(Module, stateless=True):
    """out = exp(inp) / Σ exp(inp)

    `inp` and `out` are (batch, ..., classes), and `out` sums to 1 along the last axis.
    """

    output_range = (0.0, 1.0)

    def fprop(self, inp: State, out: State) -> None:
        exponentials = np.exp(inp.x - inp.x.max(axis=-1, keepdims=True))
        out.x = exponentials / exponentials.sum(axis=-1, keepdims=True)

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.x * (out.dx - (out.dx * out.x).sum(axis=-1, keepdims=True))

    def bbprop(self, inp: State, out: State) -> None:
        weighted = out.ddx * out.x**2
        inp.ddx = weighted * (1 - 2 * out.x) + out.x**2 * weighted.sum(axis=-1, keepdims=True)


class Elementwise(Module):
    """out = f(inp), for each element

    `inp` and `out` have the same shape, (batch, ...). A subclass defines `fprop` and `slope`, and
    inherits `bprop` and `bbprop`.
    """

    def slope(self, inp: State, out: State) -> Array | float:
        """Return the derivative f'(inp), as an array of the shape of `inp.x` or as a scalar."""
        raise NotImplementedError(f"{self:short} has no slope; define slope(self, inp, out)")

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx * self.slope(inp, out)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = out.ddx * self.slope(inp, out) ** 2


class Identity(Elementwise, stateless=True):
    """out = inp

    `inp` and `out` have the same shape, (batch, ...).
    """

    output_range = UNBOUNDED

    def fprop(self, inp: State, out: State) -> None:
        out.x = inp.x

    def slope(self, inp: State, out: State) -> float:
        return 1.0


class StdSigmoid(Elementwise, stateless=True):
    """out = 1.7159 · tanh(2 inp / 3)

    `inp` and `out` have the same shape, (batch, ...). This is Lush's standard sigmoid. It maps ±1
    to ±1, so targets of ±1 do not saturate it.
    """

    output_range = (-1.7159, 1.7159)

    def fprop(self, inp: State, out: State) -> None:
        out.x = 1.7159 * np.tanh(2 / 3 * inp.x)

    def slope(self, inp: State, out: State) -> Array:
        return 2 / 3 * 1.7159 - 2 / 3 / 1.7159 * out.x**2


class ReLU(Elementwise, stateless=True):
    """out = max(inp, 0)

    `inp` and `out` have the same shape, (batch, ...).
    """

    output_range = (0.0, np.inf)

    def fprop(self, inp: State, out: State) -> None:
        out.x = np.maximum(inp.x, 0)

    def slope(self, inp: State, out: State) -> Array:
        return inp.x > 0


class LeakyReLU(Elementwise, stateless=True):
    """out = inp where inp > 0, and leak · inp elsewhere

    `inp` and `out` have the same shape, (batch, ...).
    """

    output_range = UNBOUNDED
    _saved_fields = ("leak",)

    def __init__(self, leak: float = 0.01) -> None:
        self.leak = leak

    def fprop(self, inp: State, out: State) -> None:
        out.x = np.where(inp.x > 0, inp.x, self.leak * inp.x)

    def slope(self, inp: State, out: State) -> Array:
        return np.where(inp.x > 0, 1, self.leak)


class GELU(Elementwise, stateless=True):
    """out = inp · Φ(inp), where Φ is the standard normal distribution function

    `inp` and `out` have the same shape, (batch, ...).
    """

    output_range = (-0.17, np.inf)

    def fprop(self, inp: State, out: State) -> None:
        # The import is local because scipy is slow to import. numpy has no `erf`.
        from scipy.special import erf

        out.saved.phi = 0.5 + 0.5 * erf(inp.x * math.sqrt(0.5))
        out.x = inp.x * out.saved.phi

    def slope(self, inp: State, out: State) -> Array:
        density = np.exp(-0.5 * inp.x**2) / math.sqrt(2 * math.pi)
        return out.saved.phi + inp.x * density
