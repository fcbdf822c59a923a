"""A linear map with a trainable scale for each input."""

import numpy as np

from .module import UNBOUNDED, Layer, validate_count
from .state import Seed, State
from .variables import Param


class ScaledLinear(Layer, stateless=True):
    """out = weight · (scale * inp)

    `inp` is (batch, n_in), `scale` is (n_in,), `weight` is (n_out, n_in) and `out` is (batch,
    n_out). Weight decay on both factors drives irrelevant inputs to zero, as a group lasso does.
    The scale is applied to the weights, which avoids a product with the whole batch.
    """

    output_range = UNBOUNDED
    _saved_fields = ("scale", "weight")

    def __init__(self, n_in: int, n_out: int, rng: Seed = None) -> None:
        self.n_in = validate_count("n_in", n_in)
        self.scale = Param(np.ones(n_in))
        self.weight = Param(np.zeros((validate_count("n_out", n_out), n_in)))
        self.forget(rng)

    def fprop(self, inp: State, out: State) -> None:
        out.x = inp.x @ (self.weight.x * self.scale.x).T

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx @ (self.weight.x * self.scale.x)
        d_product = out.dx.T @ inp.x
        self.weight.dx += d_product * self.scale.x
        self.scale.dx += (d_product * self.weight.x).sum(axis=0)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = out.ddx @ (self.weight.x * self.scale.x) ** 2
        dd_product = out.ddx.T @ inp.x**2
        self.weight.ddx += dd_product * self.scale.x**2
        self.scale.ddx += (dd_product * self.weight.x**2).sum(axis=0)
