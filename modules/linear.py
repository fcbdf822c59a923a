"""The two parts of an affine map. On shape (batch, ..., n), each acts on the last axis."""

import numpy as np

from .module import UNBOUNDED, Layer, validate_count
from .positions import sum_positions
from .state import Seed, State
from .variables import Param


class Linear(Layer, stateless=True):
    """out = weight · inp

    `inp` is (batch, n_in), `weight` is (n_out, n_in) and `out` is (batch, n_out). There is no bias.
    `rng` is a seed or a generator for the initial weights.

    >>> Linear(4, 2, rng=0)(np.ones((3, 4))).shape
    (3, 2)
    """

    output_range = UNBOUNDED
    takes_positions = True
    _saved_fields = ("weight",)

    def __init__(self, n_in: int, n_out: int, rng: Seed = None) -> None:
        self.n_in = validate_count("n_in", n_in)
        self.weight = Param(np.zeros((validate_count("n_out", n_out), n_in)))
        self.forget(rng)  # `forget` samples the initial weights

    def fprop(self, inp: State, out: State) -> None:
        out.x = inp.x @ self.weight.x.T

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx @ self.weight.x
        if inp.x.ndim == 2:
            self.weight.dx += np.dot(out.dx.T, inp.x)
        else:  # for sequences, the same product also sums over the positions
            batch_axes = tuple(range(inp.x.ndim - 1))
            self.weight.dx += np.tensordot(out.dx, inp.x, (batch_axes, batch_axes))

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = out.ddx @ self.weight.x**2
        if inp.x.ndim == 2:
            self.weight.ddx += np.dot(out.ddx.T, inp.x**2)
        else:
            batch_axes = tuple(range(inp.x.ndim - 1))
            self.weight.ddx += np.tensordot(out.ddx, inp.x**2, (batch_axes, batch_axes))


class Bias(Layer, stateless=True):
    """out = inp + bias

    `inp` and `out` are (batch, size), and `bias` is (size,).
    """

    output_range = UNBOUNDED
    takes_positions = True
    _saved_fields = ("bias",)

    def __init__(self, size: int) -> None:
        self.n_in = validate_count("size", size)
        self.bias = Param(np.zeros(size))

    def fprop(self, inp: State, out: State) -> None:
        out.x = inp.x + self.bias.x

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx
        self.bias.dx += sum_positions(out.dx)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = out.ddx
        self.bias.ddx += sum_positions(out.ddx)
