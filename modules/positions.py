"""States of shape (batch, ..., n): sums over their positions, and the padding mask.

The mask is part of a pass's mode, so every module propagates it implicitly. Only a module that
mixes or moves positions reads it, with `mask_of`, or replaces it, with `set_mask`.
"""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .state import Array, Mode, State


def sum_positions(values: Array) -> Array:
    """Sum shape (batch, ..., n) to shape (n,), as the gradient of a shared bias requires."""
    return values.sum(axis=tuple(range(values.ndim - 1)))


def make_subscript(axis: int, index: int | slice) -> tuple[int | slice, ...]:
    """Return the subscript that applies `index` to the non-negative `axis`."""
    return (*[slice(None)] * axis, index)


def validate_axis(owner: object, axis: object) -> int:
    """Return a module's `axis` argument as an `int`. Raise unless it is a nonzero integer."""
    if not isinstance(axis, numbers.Integral) or axis == 0:
        raise ValueError(
            f"{type(owner).__name__}'s axis must be an integer other than 0 (the batch axis), "
            f"not {axis!r}"
        )
    return int(axis)


@dataclass(frozen=True, slots=True)
class MaskedMode(Mode):
    """The mode of padded sequences. `mask` is (batch, time), and is false at the padding."""

    mask: Array


def mask_of(state: State) -> Array | None:
    """Return the padding mask of `state`, or None if it is not a padded sequence.

    For a state of shape (batch, time, n), the mask is a boolean array of shape (batch, time, 1)
    that is false at the padding.
    """
    if not isinstance(state.mode, MaskedMode) or state.x.ndim < 3:
        return None
    mask, shape = state.mode.mask, state.x.shape
    if mask.shape != shape[:2]:
        raise ValueError(
            f"the padding mask covers {mask.shape[1]} positions, but the sequences have "
            f"{shape[1]}; a module that changes their length must call set_mask(out, mask)"
        )
    return mask.reshape(mask.shape + (1,) * (len(shape) - 2))


def set_mask(state: State, mask: Array | None) -> None:
    """Set the padding mask of `state`, or remove it if `mask` is None.

    `mask` has shape (batch, time) or (batch, time, 1), and is false at the padding. A module that
    changes the length of its sequences must call this on its output.
    """
    mode = state.mode
    if mask is not None:
        state.mode = MaskedMode(mode.training, mode.rng, mode.dtype, mask.reshape(mask.shape[:2]))
    elif isinstance(mode, MaskedMode):
        state.mode = Mode(mode.training, mode.rng, mode.dtype)


def merge_masks(inputs: Sequence[State], out: State) -> None:
    """Mark a position of `out` as padding if it is padding in any of the `inputs`."""
    masks = [mask for inp in inputs if (mask := mask_of(inp)) is not None]
    if masks:
        set_mask(out, functools.reduce(np.logical_and, masks))


def apply_mask(values: Array, mask: Array | None) -> Array:
    """Return `values` with zeros where `mask` is false."""
    return values if mask is None else np.where(mask, values, 0)
