"""2-D convolution, as one matrix product with the windows of the input."""

import numpy as np
from numpy.typing import ArrayLike

from ..module import UNBOUNDED, Example, validate_count
from ..state import Array, Seed, State
from ..variables import Param
from .windows import Pair, Windowed, move_batch_first, move_batch_last, validate_pair


class Conv2D(Windowed, stateless=True):
    """out[o, y, x] = bias[o] + Σ weight[o, i, v, u] · inp[i, stride · y + v, stride · x + u]

    `inp` is (batch, n_in, height, width), and `out` is (batch, n_out, out height, out width).
    `weight` is (n_out, n_in, *size), and `bias` is (n_out,). `size`, `stride` and `padding` (the
    number of zeros on each side) are integers or pairs (height, width).

    `table` lists the (input map, output map) pairs to connect, as in Lush. `weight` then has one
    kernel per pair, and the shape (len(table), *size).
    """

    output_range = UNBOUNDED
    _saved_fields = ("n_out", "links", "weight", "bias")

    def __init__(
        self,
        n_in: int,
        n_out: int,
        size: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair = 0,
        table: ArrayLike | None = None,
        rng: Seed = None,
    ) -> None:
        self.n_in, self.n_out = validate_count("n_in", n_in), validate_count("n_out", n_out)
        self.size, self.stride = validate_pair("size", size), validate_pair("stride", stride)
        self.padding = validate_pair("padding", padding, minimum=0)
        self.links = None if table is None else _compute_link_indices(table, n_in, n_out)
        kernels = (n_out, n_in) if self.links is None else self.links.shape
        self.weight = Param(np.zeros((*kernels, *self.size)))
        self.bias = Param(np.zeros(n_out))
        self.forget(rng)

    def fprop(self, inp: State, out: State) -> None:
        windows = out.saved.windows = self.extract_windows(inp.x)
        maps = np.tensordot(self._expand_kernels(), windows, ([2, 3, 1], [0, 1, 2]))
        out.x = move_batch_first(maps) + self.bias.x[:, None, None]

    def bprop(self, inp: State, out: State) -> None:
        if inp.wants_dx:
            inp.dx = self._compute_input_gradient(self._expand_kernels(), out.dx, inp)
        self.weight.dx += self._compute_weight_gradient(out.saved.windows, out.dx)
        self.bias.dx += out.dx.sum(axis=(0, 2, 3))

    def bbprop(self, inp: State, out: State) -> None:
        if inp.wants_dx:
            inp.ddx = self._compute_input_gradient(self._expand_kernels() ** 2, out.ddx, inp)
        self.weight.ddx += self._compute_weight_gradient(out.saved.windows**2, out.ddx)
        self.bias.ddx += out.ddx.sum(axis=(0, 2, 3))

    def forget(self, rng: Seed = None) -> None:
        super().forget(rng)
        if self.links is not None and not self.weight.frozen:
            # Each kernel was scaled for a fan-in of one input map.
            outputs = self.links // self.n_in
            self.weight.x /= np.sqrt(np.bincount(outputs)[outputs])[:, None, None]

    def _expand_kernels(self) -> Array:
        """Return the weights as (n_out, n_in, *size), with zeros for unconnected maps."""
        if self.links is None:
            return self.weight.x
        kernels = np.zeros_like(self.weight.x, shape=(self.n_out, self.n_in, *self.size))
        kernels[self.links // self.n_in, self.links % self.n_in] = self.weight.x
        return kernels

    def _compute_input_gradient(self, kernels: Array, gradient: Array, inp: State) -> Array:
        maps = move_batch_last(gradient).copy()
        contributions = (
            np.tensordot(kernels[:, :, v, u], maps, (0, 0)) for v, u in self.list_offsets()
        )
        return self.scatter_windows(contributions, inp.x)

    def _compute_weight_gradient(self, windows: Array, gradient: Array) -> Array:
        sums = np.tensordot(windows, move_batch_last(gradient), ([3, 4, 5], [1, 2, 3]))
        kernels = sums.transpose(3, 2, 0, 1)
        if self.links is None:
            return kernels
        return kernels[self.links // self.n_in, self.links % self.n_in]

    @classmethod
    def example(cls) -> Example:
        return cls(2, 3, (3, 2), stride=(2, 1), padding=1, rng=0), (2, 2, 5, 4)


def _compute_link_indices(table: ArrayLike, n_in: int, n_out: int) -> Array:
    """Validate `table`, and return each pair's flat index in an (n_out, n_in) grid of kernels."""
    pairs = np.asarray(table)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iu" or not len(pairs):
        raise ValueError(
            "table must list (input map, output map) pairs of integers, not values of shape "
            f"{pairs.shape} and dtype {pairs.dtype}"
        )
    if len(invalid := pairs[((pairs < 0) | (pairs >= (n_in, n_out))).any(axis=1)]):
        raise ValueError(
            f"table has the pair {invalid[0].tolist()}, but there are {n_in} input maps and "
            f"{n_out} output maps; a pair is (input map, output map), counting from 0"
        )
    links = pairs.astype(np.intp) @ (1, n_in)
    if (repeated := np.bincount(links)[links] > 1).any():
        raise ValueError(
            f"table contains the pair {pairs[repeated][0].tolist()} twice; remove the duplicate"
        )
    return links
