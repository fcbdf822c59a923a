"""Pooling, which downsamples feature maps. Pixels beyond the last full window are dropped."""

from collections.abc import Iterator

import numpy as np

from ..module import UNBOUNDED, Example, validate_count
from ..state import Array, State
from ..variables import Param
from .windows import Pair, Windowed, move_batch_first, move_batch_last, validate_pair


class Subsample(Windowed, stateless=True):
    """out = coefficient · Σ window + bias

    `inp` is (batch, n_maps, height, width), and `coefficient` and `bias` are (n_maps,). This is
    Lush's subsampling layer. It initially computes the mean of each window. `stride` defaults to
    `size`.
    """

    output_range = UNBOUNDED
    _saved_fields = ("coefficient", "bias")

    def __init__(self, n_maps: int, size: int | Pair = 2, stride: int | Pair | None = None) -> None:
        self.n_in = validate_count("n_maps", n_maps)
        self.size = validate_pair("size", size)
        self.stride = self.size if stride is None else validate_pair("stride", stride)
        self.coefficient = Param(np.full(n_maps, 1 / (self.size[0] * self.size[1])))
        self.bias = Param(np.zeros(n_maps))

    def fprop(self, inp: State, out: State) -> None:
        sums = out.saved.sums = move_batch_first(self.extract_windows(inp.x).sum(axis=(0, 1)))
        out.x = self.coefficient.x[:, None, None] * sums + self.bias.x[:, None, None]

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = self._broadcast_to_windows(self.coefficient.x[:, None, None] * out.dx, inp)
        self.coefficient.dx += (out.dx * out.saved.sums).sum(axis=(0, 2, 3))
        self.bias.dx += out.dx.sum(axis=(0, 2, 3))

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = self._broadcast_to_windows(self.coefficient.x[:, None, None] ** 2 * out.ddx, inp)
        self.coefficient.ddx += (out.ddx * out.saved.sums**2).sum(axis=(0, 2, 3))
        self.bias.ddx += out.ddx.sum(axis=(0, 2, 3))

    def _broadcast_to_windows(self, maps: Array, inp: State) -> Array:
        """Add each value of `maps` to every pixel of its window."""
        return self.scatter_windows(
            [move_batch_last(maps).copy()] * len(self.list_offsets()), inp.x
        )

    @classmethod
    def example(cls) -> Example:
        return cls(2, (3, 2), stride=2), (2, 2, 5, 5)


class MaxPool2D(Windowed, stateless=True):
    """out = max window

    `inp` is (batch, maps, height, width). `stride` defaults to `size`. If several elements of a
    window are maximal, the first one receives the gradient.
    """

    output_range = UNBOUNDED

    def __init__(self, size: int | Pair = 2, stride: int | Pair | None = None) -> None:
        self.size = validate_pair("size", size)
        self.stride = self.size if stride is None else validate_pair("stride", stride)

    def fprop(self, inp: State, out: State) -> None:
        windows = out.saved.windows = self.extract_windows(inp.x)
        maxima = out.saved.maxima = windows.max(axis=(0, 1))
        out.x = move_batch_first(maxima)

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = self.scatter_windows(self._route_to_maxima(out.dx, out), inp.x)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = self.scatter_windows(self._route_to_maxima(out.ddx, out), inp.x)

    def _route_to_maxima(self, gradient: Array, out: State) -> Iterator[Array]:
        """Yield the gradient for each offset. A window's first maximum receives all of it."""
        remaining = move_batch_last(gradient).copy()
        for offset in self.list_offsets():
            contribution = remaining * (out.saved.windows[offset] == out.saved.maxima)
            remaining = remaining - contribution
            yield contribution

    @classmethod
    def example(cls) -> Example:
        return cls((3, 2), stride=2), (2, 2, 5, 5)
