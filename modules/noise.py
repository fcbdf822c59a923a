"""Modules that are random in training, and the identity otherwise."""

from .activations import Elementwise
from .module import UNBOUNDED
from .state import Array, State


class Dropout(Elementwise, stateless=True):
    """out = inp / (1 - rate) with probability 1 - rate, and 0 otherwise

    `inp` and `out` have the same shape, (batch, ...). Outside training, out = inp.
    """

    output_range = UNBOUNDED
    _saved_fields = ("rate",)

    def __init__(self, rate: float = 0.5) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"Dropout's rate must be at least 0 and below 1, not {rate}")
        self.rate = rate

    def fprop(self, inp: State, out: State) -> None:
        out.saved.scale = 1.0
        if inp.training:
            keep_mask = inp.rng.random(inp.x.shape, dtype=inp.x.dtype) >= self.rate
            out.saved.scale = keep_mask.astype(inp.x.dtype) * (1 / (1 - self.rate))
        out.x = inp.x * out.saved.scale

    def slope(self, inp: State, out: State) -> Array | float:
        return out.saved.scale


class GaussianNoise(Elementwise, stateless=True):
    """out = inp + deviation · n, where n is standard normal

    `inp` and `out` have the same shape, (batch, ...). Outside training, out = inp.
    """

    output_range = UNBOUNDED
    _saved_fields = ("deviation",)

    def __init__(self, deviation: float = 0.1) -> None:
        self.deviation = deviation

    def fprop(self, inp: State, out: State) -> None:
        if inp.training:
            out.x = inp.x + self.deviation * inp.rng.standard_normal(inp.x.shape, inp.x.dtype)
        else:
            out.x = inp.x

    def slope(self, inp: State, out: State) -> float:
        return 1.0
