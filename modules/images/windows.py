"""Sliding windows over feature maps, for convolution and pooling.

`extract_windows` returns a strided view of every window, and `scatter_windows` is its adjoint.
Between the two the batch axis is last, so that numpy operates on contiguous rows.
"""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..module import Module, validate_count
from ..protocol import ModuleError
from ..state import Array, Shape

type Pair = tuple[int, int]


class Windowed(Module):
    """A module that slides a window over an input of shape (batch, maps, height, width)."""

    size: Pair
    stride: Pair
    padding: Pair = (0, 0)
    n_in = 0  # the required number of input maps; 0 accepts any number
    _saved_fields = ("size", "stride", "padding", "n_in")

    def check_shapes(self, *shapes: Shape) -> None:
        shape = shapes[0]
        if len(shape) != 4 or self.n_in not in (0, shape[1]):
            expected = f"{self.n_in or 'maps'}, height, width"
            raise ModuleError(
                f"{self:short} takes shape (batch, {expected}) but got {shape}; match the "
                f"previous layer's channels, or pass x.reshape(-1, {expected})"
            )
        if any(n + 2 * p < k for n, p, k in zip(shape[2:], self.padding, self.size, strict=True)):
            raise ModuleError(
                f"{self:short}: size={self.size} exceeds the input's height or width {shape[2:]} "
                f"with padding={self.padding}; reduce size or enlarge the input"
            )

    def extract_windows(self, maps: Array) -> Array:
        """View (batch, maps, height, width) as (*size, maps, out height, out width, batch)."""
        padded, interior = self._allocate_padded(maps)
        interior[...] = move_batch_last(maps)
        windows = sliding_window_view(padded, self.size, axis=(1, 2))  # pyright: ignore[reportCallIssue, reportArgumentType]
        return windows[:, :: self.stride[0], :: self.stride[1]].transpose(4, 5, 0, 1, 2, 3)

    def list_offsets(self) -> list[Pair]:
        """Return the offsets within a window, in row-major order."""
        return [(v, u) for v in range(self.size[0]) for u in range(self.size[1])]

    def scatter_windows(self, contributions: Iterable[Array], like: Array) -> Array:
        """Return maps shaped as `like`, with each pixel summed over the windows that contain it.

        `contributions` has one array of shape (maps, out height, out width, batch) for each offset.
        """
        padded, interior = self._allocate_padded(like)
        for (v, u), contribution in zip(self.list_offsets(), contributions, strict=True):
            pixels = padded[:, v :: self.stride[0], u :: self.stride[1]]
            pixels[:, : contribution.shape[1], : contribution.shape[2]] += contribution
        return move_batch_first(interior)

    def _allocate_padded(self, maps: Array) -> tuple[Array, Array]:
        """Return padded zeros of shape (maps, height, width, batch), and a view of the interior."""
        batch, n_maps, height, width = maps.shape
        top, left = self.padding
        shape = n_maps, height + 2 * top, width + 2 * left, batch
        padded = np.zeros_like(maps, order="C", shape=shape)
        return padded, padded[:, top : top + height, left : left + width]


def move_batch_first(maps: Array) -> Array:
    return maps.transpose(3, 0, 1, 2)


def move_batch_last(maps: Array) -> Array:
    return maps.transpose(1, 2, 3, 0)


def validate_pair(name: str, value: object, minimum: int = 1) -> Pair:
    """Return `value`, which is one integer or two, as a pair (height, width)."""
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} must be an integer or a pair (height, width), not {value!r}")
    return validate_count(name, pair[0], minimum), validate_count(name, pair[1], minimum)
