"""The states that persist between training steps: parameters and buffers."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._common.savable import SavedState
from .._common.tree import open_container
from .state import Array, Mode, Seed, State, as_real_array, validate_dtype


class Variable(State):
    """A state with a fixed shape and no batch axis. Training does not change it while `frozen`."""

    __slots__ = ("_initial_x", "frozen")
    _saved_fields = (("initial_x", "_initial_x"), "frozen")
    _legacy_fields = (("initial_x", "_start"),)
    _x: Array

    def __init__(self, x: ArrayLike, *, frozen: bool = False) -> None:
        super().__init__()
        self.frozen = frozen
        self._x = as_real_array(x).astype(self.mode.dtype, order="C")  # pyright: ignore[reportIncompatibleVariableOverride]
        self._initial_x: Array | None = self._x.copy()

    @property
    def x(self) -> Array:
        """The value. Assignment copies into the existing array, so the shape cannot change."""
        return self._x

    @x.setter
    def x(self, value: ArrayLike) -> None:
        if value is not self._x:
            self._x[...] = self._broadcast_to_x(value, "x")

    def forget(self, rng: Seed = None) -> None:
        """Reset `x` to its initial value."""
        if self._initial_x is not None:
            self.x = self._initial_x

    def cast(self, dtype: DTypeLike) -> None:
        """Convert the arrays to `dtype`, which is float32 or float64."""
        self.enter(Mode(False, None, validate_dtype(dtype)))

    def _migrate_state(self, state: SavedState, version: int) -> None:
        if not hasattr(self, "frozen"):  # before version 3, only parameters had this field
            state.setdefault("frozen", False)


# Unlike other states, a `Variable` is a leaf of the traversal.
open_container.register(Variable, lambda variable: None)


class Buffer(Variable):
    """A persistent array that is not trained, such as a running mean or a counter.

    `fprop` may assign to its `x`. It is saved, compiled and restored together with the weights.
    Training does not change it while `frozen` is true.

    >>> mean = Buffer(np.zeros(2))
    >>> mean.x = 0.9 * mean.x + 0.1 * np.array([1.0, 2.0])
    >>> mean.x
    array([0.1, 0.2])
    """

    __slots__ = ()


class Param(Variable):
    """A trainable array with the initial value `x`. `bprop` accumulates the gradient in `dx`.

    Trainers do not update it while `frozen` is true.

    >>> Param(np.ones(3)).dx
    array([0., 0., 0.])
    """

    __slots__ = ("_is_dx_discarded",)
    _saved_fields = (("is_dx_discarded", "_is_dx_discarded"),)

    def __init__(self, x: ArrayLike, *, frozen: bool = False) -> None:
        super().__init__(x, frozen=frozen)
        self._is_dx_discarded = False  # this flag has an effect only while `_dx` is None
        if self._x.ndim > 1 and (not self._x.any() or _is_likely_random(self._x)):
            self._initial_x = None  # `forget` samples new weights

    def forget(self, rng: Seed = None) -> None:
        """Reinitialise `x`: resample it if its initial value was random, and otherwise reset it.

        Weights of shape (n_out, ...) that were random or all zero get the variance 1 / fan-in. A
        random vector has no fan-in, and gets the mean and the deviation of its initial value.
        """
        initial_x, shape = self._initial_x, self._x.shape
        if initial_x is None:
            bound = np.sqrt(3 / max(1, np.prod(shape[1:])))
            self.x = np.random.default_rng(rng).uniform(-bound, bound, shape)
        elif _is_likely_random(initial_x):
            self.x = np.random.default_rng(rng).normal(initial_x.mean(), initial_x.std(), shape)
        else:
            self.x = initial_x

    def discard_dx(self) -> None:
        """Drop the gradient, so that reading `dx` raises until it is assigned or cleared."""
        self._dx, self._is_dx_discarded = None, True

    def _create_default_dx(self) -> Array:
        if self._is_dx_discarded:
            raise ValueError(
                "param.dx is unavailable, because a compiled step does not store gradients; train "
                'with engine="numpy", or call clear_dx() and then fprop and bprop'
            )
        return super()._create_default_dx()

    def _migrate_state(self, state: SavedState, version: int) -> None:
        super()._migrate_state(state, version)
        state.setdefault("is_dx_discarded", False)


def _is_likely_random(array: Array) -> bool:
    """Return whether the elements are neither repeated, round, sorted nor in a progression."""
    sample = array.ravel()[:1000]
    nonzero = sample[sample != 0]
    if len(nonzero) < 2 or len(set(nonzero.tolist())) < 0.9 * len(nonzero):
        return False
    if all(float(f"{value:.4g}") == value for value in nonzero[:20]):
        return False
    # Test for an arithmetic progression, and then for a geometric progression.
    for steps in np.diff(sample), nonzero[1:] / nonzero[:-1]:
        if len(steps) > 1 and np.allclose(steps, steps[0], rtol=1e-4, atol=0):
            return False
    is_sorted = len(set(np.sign(np.diff(nonzero)).tolist())) == 1
    return not (is_sorted and len(nonzero) > 7)
