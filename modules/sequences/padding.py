"""Padding of variable-length sequences to a common length."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from ..module import UNBOUNDED, Example, Module
from ..positions import apply_mask, set_mask
from ..state import Array, State


class Padding(Module, stateless=True):
    """out = inp, with zeros at the positions that contain only `value`, which become padding

    `inp` is (batch, time) for ids, or (batch, time, n), and `out` has the same shape. Use it as the
    first layer. The built-in layers and costs after it then give each sequence the result that it
    would have without padding.
    """

    output_range = UNBOUNDED
    _saved_fields = ("value",)

    def __init__(self, value: float) -> None:
        if not math.isfinite(value):
            raise ValueError(f"Padding's value must be a finite number, such as -1, not {value}")
        self.value = float(value)

    def compute_mask(self, x: Array) -> Array:
        """Return a mask of shape (batch, time, 1, ...) that is false at the padding in `x`."""
        differs = x != self.value
        return differs if x.ndim == 2 else differs.any(axis=tuple(range(2, x.ndim)), keepdims=True)

    def fprop(self, inp: State, out: State) -> None:
        out.saved.mask = self.compute_mask(inp.x)
        out.x = apply_mask(inp.x, out.saved.mask)
        set_mask(out, out.saved.mask)

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = apply_mask(out.dx, out.saved.mask)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = apply_mask(out.ddx, out.saved.mask)

    @classmethod
    def example(cls) -> Example:
        return cls(-1), (3, 5, 4)


def pad_sequences(sequences: Iterable[ArrayLike], value: float | str) -> Array:
    """Stack sequences of shape (length, ...) to (batch, max length, ...), padded with `value`.

    >>> pad_sequences([[5, 6, 7], [8]], -1)
    array([[ 5,  6,  7],
           [ 8, -1, -1]])
    """
    arrays = [np.asarray(sequence) for sequence in sequences]
    if any(array.ndim == 0 for array in arrays) or not any(map(len, arrays)):
        raise ValueError(
            "sequences must be a list of sequences, at least one non-empty, such as [[5, 6, 7], "
            "[8]]"
        )
    nonempty = [array for array in arrays if len(array)]
    step_shapes = {array.shape[1:] for array in nonempty}
    if len(step_shapes) > 1:
        raise ValueError(
            f"the time steps of all sequences must have equal shapes, not {sorted(step_shapes)}"
        )
    dtype = np.result_type(np.asarray(value), *{array.dtype for array in nonempty})
    padded = np.full((len(arrays), max(map(len, arrays)), *step_shapes.pop()), value, dtype)
    for row, array in zip(padded, arrays, strict=True):
        if len(array):
            row[: len(array)] = array
    return padded
