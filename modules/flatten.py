"""Conversion of feature maps or sequences to the rows that a dense layer takes."""

import math

from .module import UNBOUNDED, Example, Module
from .positions import apply_mask, mask_of, set_mask
from .state import State


class Flatten(Module, stateless=True):
    """out = inp, with each sample reshaped to one row

    `inp` is (batch, a, b, ...) and `out` is (batch, a · b · ...). Padding becomes zeros.
    """

    output_range = UNBOUNDED

    def fprop(self, inp: State, out: State) -> None:
        batch, *others = inp.x.shape
        out.x = apply_mask(inp.x, mask_of(inp)).reshape(batch, math.prod(others))
        set_mask(out, None)

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = apply_mask(out.dx.reshape(inp.x.shape), mask_of(inp))

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = apply_mask(out.ddx.reshape(inp.x.shape), mask_of(inp))

    @classmethod
    def example(cls) -> Example:
        return cls(), (3, 2, 4)
