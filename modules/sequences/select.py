"""Indexing and slicing along one axis."""

import numbers
import re

import numpy as np

from ..module import UNBOUNDED, Example, Module
from ..positions import MaskedMode, apply_mask, make_subscript, mask_of, set_mask, validate_axis
from ..protocol import ModuleError
from ..state import Array, Shape, State

_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(?::(-?[1-9]\d*)?)?")


class Select(Module, stateless=True):
    """out = inp[:, index], or the same along another `axis`

    `inp` is (batch, ...). `index` is an integer, which removes the axis, or a slice such as
    `slice(2, 5)` or "2:5". Integer indices skip padding, so `Select(-1)` takes the last unpadded
    step of each sequence. A sequence that is too short for the index gives zeros.
    """

    output_range = UNBOUNDED
    _saved_fields = ("axis", "position", "bounds")

    def __init__(self, index: int | slice | str, axis: int = 1) -> None:
        self.axis = validate_axis(self, axis)
        if isinstance(index, slice):  # a string can be saved, unlike a slice
            bounds = index.start, index.stop, index.step
            index = ":".join("" if n is None else str(n) for n in bounds).removesuffix(":")
            self._arguments = (index,), {} if axis == 1 else {"axis": self.axis}
        self.position, self.bounds = None, (None, None, None)
        if isinstance(index, numbers.Integral):
            self.position = int(index)
        elif isinstance(index, str) and (match := _SLICE.fullmatch(index)):
            self.bounds = tuple(None if n is None else int(n) for n in match.groups())
        else:
            raise ValueError(f"Select's index must be an integer or a slice, not {index!r}")

    def fprop(self, inp: State, out: State) -> None:
        self._check_padding(inp)
        mask = mask_of(inp) if self.axis % inp.x.ndim == 1 else None
        out.saved.selection_mask = None
        if mask is not None and self.position is not None:
            out.saved.selection_mask = _mask_nth_unpadded(mask, self.position)
            out.x = apply_mask(inp.x, out.saved.selection_mask).sum(axis=1)
            set_mask(out, None)
            return
        out.x = inp.x[self._get_subscript(inp)]
        if mask is not None:
            set_mask(out, mask[:, slice(*self.bounds)])

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = self._scatter_gradient(out.dx, inp, out.saved.selection_mask)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = self._scatter_gradient(out.ddx, inp, out.saved.selection_mask)

    def _scatter_gradient(self, gradient: Array, inp: State, selection_mask: Array | None) -> Array:
        if selection_mask is not None:
            return apply_mask(gradient[:, None], selection_mask)
        result = np.zeros_like(inp.x)
        result[self._get_subscript(inp)] = gradient
        return result

    def _get_subscript(self, inp: State) -> tuple[int | slice, ...]:
        index = slice(*self.bounds) if self.position is None else self.position
        if isinstance(index, int) and inp.x.ndim == 2:  # the output must keep two axes
            index = slice(index, index + 1 or None)
        return make_subscript(self.axis % inp.x.ndim, index)

    def _check_padding(self, inp: State) -> None:
        """Reject the selections whose result would include padding."""
        if not isinstance(inp.mode, MaskedMode):
            return
        if inp.x.shape == inp.mode.mask.shape:
            raise ModuleError(
                f"{self} does not support padded ids; move the module after the Embedding"
            )
        if inp.x.ndim == 3 and self.axis in (2, -1) and self.position is not None:
            raise ModuleError(
                f"{self} would invalidate the padding mask; keep the axis with a slice, such as "
                "slice(0, 1)"
            )
        is_time_axis = inp.x.ndim > 2 and self.axis % inp.x.ndim == 1
        is_from_end = any(n is not None and n < 0 for n in self.bounds)
        if is_time_axis and is_from_end and self.bounds != (None, None, -1):
            raise ModuleError(
                f"{self} would index from the end of the padding; for padded sequences, use an "
                'integer, a slice that counts from the start, or "::-1"'
            )

    def check_shapes(self, *shapes: Shape) -> None:
        shape = shapes[0]
        if abs(self.axis) >= len(shape):
            raise ModuleError(
                f"{self}: axis={self.axis} is out of range or is the batch axis for shape {shape}"
            )
        n = shape[self.axis]
        if self.position is None:
            is_in_range = len(range(n)[slice(*self.bounds)]) > 0
        else:
            is_in_range = -n <= self.position < n
        if not is_in_range:
            raise ModuleError(
                f"{self} selects no element of the axis of length {n} in shape {shape}"
            )

    @classmethod
    def example(cls) -> Example:
        return cls(-1), (3, 5, 4)


def _mask_nth_unpadded(mask: Array, index: int) -> Array:
    """Return a mask that is true only at the unpadded step `index` of each sequence."""
    ordinals = np.cumsum(mask.astype(int), axis=1)  # the ordinal of the first unpadded step is 1
    target_ordinal = index + 1 if index >= 0 else ordinals[:, -1:] + (index + 1)
    return mask & (ordinals == target_ordinal)
