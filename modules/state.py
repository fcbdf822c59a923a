"""States: the arrays that modules read and write."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._common.savable import Savable
from .._common.tree import TreeNode, open_container, open_object

Array = np.ndarray
type Shape = tuple[int, ...]
type Seed = int | Generator | None
type Generator = np.random.Generator  # evaluated lazily, because `np.random` is slow to import


@dataclass(frozen=True, slots=True)
class Mode:
    """The settings of a pass. `fprop` propagates its first input's mode to its output."""

    training: bool
    rng: Generator | None
    dtype: np.dtype


class Saved(dict[str, Any]):
    """The values that `fprop` stores for `bprop`, as `out.saved.mask` or `out.saved["mask"]`."""

    __setattr__ = dict.__setitem__  # pyright: ignore[reportAssignmentType]

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(
                f"out.saved has no attribute {name!r}; assign it in fprop"
            ) from None


@dataclass(slots=True)
class Call(Savable):
    """The record of one module's `fprop` into a state.

    A container and its last child write the same output state, and each has its own record.
    """

    input_shapes: list[Shape]
    saved: Saved
    fprop_index: int = 0  # the module's `Usage.fprop_count` at the time of the call

    _saved_fields = ("input_shapes", "saved", "fprop_index")
    _legacy_fields = (("input_shapes", "shapes"), ("fprop_index", "number"))


class State(Savable):
    """A value `x`, the energy's gradient `dx` and its diagonal curvature `ddx`, batch axis first.

    Assigning to any of the three copies the value into an array that the state owns, and allocates
    only when the shape changes. A vector becomes a batch of one row. `training`, `rng` (a seed or
    a generator) and `dtype` configure the pass that starts from this state.

    >>> inp = State([1.0, 2.0])
    >>> inp.x.shape
    (1, 2)
    """

    __slots__ = ("_ddx", "_dx", "_x", "calls", "mode", "saved", "wants_dx")
    _legacy_fields = (("x", "_x"), ("dx", "_dx"), ("ddx", "_ddx"))
    _saved_fields = (*_legacy_fields, "calls", "mode", "saved", "wants_dx")

    def __init__(
        self,
        x: ArrayLike | None = None,
        *,
        training: bool = False,
        rng: Seed = None,
        dtype: DTypeLike = np.float64,
    ) -> None:
        self._x: Array | None = None
        self._dx: Array | None = None
        self._ddx: Array | None = None
        generator = None if rng is None else np.random.default_rng(rng)
        self.mode = Mode(training, generator, validate_dtype(dtype))
        self.saved: Any = None  # becomes a `Saved` when an fprop writes this state
        self.calls: dict[object, Call] = {}  # keyed by each module's `Usage`; see protocol.py
        # The flag is False for training data, so that an expensive bprop may skip `dx`.
        self.wants_dx = True
        if x is not None:
            self.x = x

    @property
    def training(self) -> bool:
        """Whether this is a training pass, which enables dropout."""
        return self.mode.training

    @property
    def rng(self) -> np.random.Generator:
        """The random number generator of this pass. Raises a `ValueError` if there is none."""
        if self.mode.rng is None:
            raise ValueError("state.rng is None; start the pass from State(x, rng=seed)")
        return self.mode.rng

    @property
    def x(self) -> Array:
        """The value. Raises a `ValueError` if it has not been assigned."""
        if self._x is None:
            raise ValueError(
                "the state is empty; assign state.x, or pass the state to fprop, first"
            )
        return self._x

    @x.setter
    def x(self, value: ArrayLike) -> None:
        if _try_overwrite(self._x, value):
            return
        array = as_real_array(value)
        if array.ndim < 2:
            array = array.reshape(1, -1)
        if self._x is not None and self._x.shape != array.shape:
            self._x = self._dx = self._ddx = None
        self._x = self._copy_array(array, self._x)

    @property
    def dx(self) -> Array:
        """The gradient of the energy with respect to `x`. It is zero until assigned."""
        if self._dx is None:
            self._dx = self._create_default_dx()
        return self._dx

    @dx.setter
    def dx(self, value: ArrayLike) -> None:
        if type(value) is float and self._dx is not None:
            self._dx[...] = value
        elif not _try_overwrite(self._dx, value):
            destination = np.zeros_like(self.x) if self._dx is None else self._dx
            self._dx = self._copy_array(self._broadcast_to_x(value, "dx"), destination)

    @property
    def ddx(self) -> Array:
        """The diagonal Gauss-Newton curvature of the energy in `x`. It is zero until assigned."""
        if self._ddx is None:
            self._ddx = np.zeros_like(self.x)
        return self._ddx

    @ddx.setter
    def ddx(self, value: ArrayLike) -> None:
        self._ddx = self._copy_array(self._broadcast_to_x(value, "ddx"), self.ddx)

    def enter(self, mode: Mode) -> None:
        """Switch to `mode`, and cast the arrays if its dtype differs."""
        if mode.dtype != self.mode.dtype:
            arrays = self._x, self._dx, self._ddx
            cast = [None if array is None else array.astype(mode.dtype) for array in arrays]
            self._x, self._dx, self._ddx = cast
        self.mode = mode

    def _create_default_dx(self) -> Array:
        """Return the value of a `dx` that is read before it is assigned."""
        return np.zeros_like(self.x)

    def _broadcast_to_x(self, value: ArrayLike, name: str) -> Array:
        """Broadcast a scalar, or a vector for a one-row batch. Reject any other shape mismatch."""
        array, shape = as_real_array(value), self.x.shape
        if array.shape == shape:
            return array
        if array.shape == () or (array.ndim == 1 and shape == (1, array.size)):
            return np.broadcast_to(array, shape)
        raise ValueError(
            f"a {type(self).__name__} of shape {shape} cannot be assigned {name} of shape "
            f"{array.shape}"
        )

    def _copy_array(self, value: Array, destination: Array | None) -> Array:
        """Copy `value` into `destination`, or into a new array if `destination` cannot store it."""
        is_traced = type(value) is not np.ndarray
        if destination is None or (is_traced and type(destination) is np.ndarray):
            return value.astype(self.mode.dtype, order="C")
        destination[...] = value
        return destination

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self._x is None else f'shape={self._x.shape}'})"

    def __str__(self) -> str:
        lines = [repr(self)]
        for name, array in ("x", self._x), ("dx", self._dx), ("ddx", self._ddx):
            if array is not None:
                label = f"{name:>3} = "
                lines.append(label + np.array2string(array, precision=4, prefix=label))
        return "\n".join(lines)


@open_container.register(State)
def _open_state(state: State) -> TreeNode:
    names = "_x", "_dx", "_ddx", "saved", "calls"
    return open_object(state, {name: getattr(state, name) for name in names})


@open_container.register(Call)
def _open_call(call: Call) -> TreeNode:
    return open_object(call, {"saved": call.saved})


def _try_overwrite(destination: Array | None, value: object) -> bool:
    """Copy `value` if it is an ndarray of the same shape and dtype, and return whether it was."""
    if type(value) is not np.ndarray or type(destination) is not np.ndarray:
        return False
    if value is not destination:  # `value` is `destination` after `state.dx += ...`
        if value.shape != destination.shape or value.dtype is not destination.dtype:
            return False
        destination[...] = value
    return True


def validate_dtype(dtype: DTypeLike) -> np.dtype:
    """Return `dtype` as a numpy dtype. Raise a `ValueError` unless it is float32 or float64."""
    dtype = np.dtype(dtype)
    if dtype.char not in "fd":
        raise ValueError(f"dtype must be float32 or float64, not {dtype}")
    return dtype


def as_real_array(value: Any) -> Array:
    """Convert `value` to an array of real numbers. A duck array, such as a tracer, is unchanged."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__array_function__"):
        value = np.asarray(value)
    if value.dtype.kind not in "fiub":
        raise ValueError(f"a state requires real numbers, not values of dtype {value.dtype}")
    return value
