"""Tracers: arrays with a shape and a dtype but no values, to which numpy dispatches its calls."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from ..graph import View
from ..index_maps import IndexMap, Shape, compose, make_identity, memoise
from ..ops import Op
from .context import Rule, TraceContext, Value

#: The methods of `ndarray` that use the rule of the numpy function of the same name.
_DELEGATED_METHODS = """
all any argmax argmin clip copy cumsum diagonal dot max mean min prod ravel repeat round squeeze std
sum swapaxes take trace var
""".split()  # noqa: SIM905
_SCALAR_DTYPES = {bool: np.dtype(bool), int: np.dtype(int), float: np.dtype(float)}


@dataclass(eq=False, slots=True)
class Storage:
    """The memory that an array shares with its views. A write replaces `contents`."""

    contents: View
    #: A reshape that merges axes is traced as a copy, but may be a view in numpy. The two storages
    #: are each other's aliases, and a write to either storage invalidates the other.
    aliases: tuple[Storage, ...] = ()
    is_invalidated: bool = False
    write_count: int = 0


def make_rejecting_method(problem: str) -> Callable[..., NoReturn]:
    """Return a method that raises `Unreplayable` with the description `problem`."""
    return lambda self, *args, **kwargs: self.context.reject(problem)


class Tracer(NDArrayOperatorsMixin):
    """A symbolic array with the interface of `numpy.ndarray`. Its operations add IR nodes."""

    __slots__ = ("context", "dtype", "index_map", "is_scalar", "shape", "storage")
    __array_priority__ = 1000

    def __init__(
        self, context: TraceContext, view: View, dtype: np.dtype, is_scalar: bool = False
    ) -> None:
        self.context, self.dtype, self.shape = context, dtype, view.index_map.shape
        self.storage = Storage(
            context.builder.add_scalar(0, self.shape) if 0 in self.shape else view
        )
        self.index_map: IndexMap | None = None  # into the storage, if this tracer is a view
        self.is_scalar = is_scalar  # numpy's scalars are immutable, unlike its 0-d arrays

    @property
    def view(self) -> View:
        """The current value of the array."""
        if self.storage.is_invalidated:
            self.context.reject("reads an array that was modified through a reshaped alias")
        contents = self.storage.contents
        return contents if self.index_map is None else contents.compose(self.index_map)

    def wrap_view(self, view: View, dtype: DTypeLike | None = None) -> Tracer:
        """Return a new array with the value `view`, by default with this tracer's dtype."""
        return Tracer(self.context, view, self.dtype if dtype is None else np.dtype(dtype))

    def wrap_result(self, view: View, dtype: DTypeLike | None = None) -> Tracer:
        """Like `wrap_view`, but a 0-d result is a scalar, as the result of a ufunc is."""
        result = self.wrap_view(view, dtype)
        result.is_scalar = not result.shape
        return result

    def make_view(self, index_map: IndexMap) -> Tracer:
        """Return a tracer that shares this tracer's storage."""
        result = Tracer.__new__(Tracer)
        result.context, result.dtype, result.shape = self.context, self.dtype, index_map.shape
        result.storage, result.is_scalar = self.storage, False
        result.index_map = self._map_to_storage(index_map)
        return result

    def write_region(self, op: Op, region: IndexMap, value: View, *indices: View) -> None:
        """Assign (`Op.WRITE`) or add (`Op.ADD_AT`) `value` to `region` of this array."""
        if 0 in value.shape:
            return
        storage, region = self.storage, self._map_to_storage(region)
        if storage.is_invalidated and region != make_identity(storage.contents.shape):
            self.context.reject("writes to an array that was modified through a reshaped alias")
        builder = self.context.builder
        storage.contents = builder.add_write(op, storage.contents, region, value, *indices)
        storage.is_invalidated = False
        storage.write_count += 1
        for alias in storage.aliases:
            alias.is_invalidated = True

    def astype(self, dtype: DTypeLike, order: str = "K", copy: bool = True) -> Tracer:
        if dtype == self.dtype:
            return self.wrap_view(self.view) if copy else self
        return self._get_rule(np.astype)(self, dtype)

    def reshape(self, *shape: Value, order: str = "C") -> Tracer:
        return self._get_rule(np.reshape)(self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Value) -> Tracer:
        return self._get_rule(np.transpose)(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Tracer:
        return self.transpose()

    @property
    def mT(self) -> Tracer:
        return self.swapaxes(-1, -2)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def flatten(self) -> Tracer:
        return self.wrap_view(self.view).reshape(-1)

    def fill(self, value: Value) -> None:
        self[...] = value

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tracer]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Value) -> Value:
        return self._get_rule(operator.getitem)(self, index)

    def __setitem__(self, index: Value, value: Value) -> None:
        self._get_rule(operator.setitem)(self, index, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Value, **kwargs: Value) -> Value:
        for arg in args:
            if type(arg) is not Tracer and hasattr(type(arg), "is_masked_selection"):
                return NotImplemented
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        outputs = kwargs.pop("out", (None,))
        if len(outputs) > 1:
            self.context.reject(f"calls {_format_name(function)} with the unsupported argument out")
        return self._apply_rule(function, args, kwargs, outputs[0])

    def __array_function__(self, function: Value, _: Value, args: Value, kwargs: Value) -> Value:
        return self._apply_rule(function, args, kwargs, kwargs.pop("out", None))

    def __getattr__(self, name: str) -> Value:
        if name in _DELEGATED_METHODS:
            return lambda *args, out=None, **kwargs: self._apply_rule(
                getattr(np, name), (self, *args), kwargs, out
            )
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        self.context.reject(f"uses ndarray.{name}, which the compiler does not support")

    def __copy__(self, memo: object = None) -> Tracer:
        return self.wrap_view(self.view)

    __deepcopy__ = __copy__
    __bool__ = make_rejecting_method("branches on the data: it converts a traced array to bool")
    __array__ = make_rejecting_method(
        "lets a traced value escape into a numpy array, by np.asarray or by assignment to the "
        "result of np.zeros (use np.zeros_like)"
    )
    __float__ = __int__ = __index__ = __round__ = make_rejecting_method(
        "lets a traced value escape as a Python number"
    )
    __repr__ = __format__ = make_rejecting_method("prints or formats a traced value")

    def _map_to_storage(self, index_map: IndexMap) -> IndexMap:
        return index_map if self.index_map is None else compose(self.index_map, index_map)

    def _get_rule(self, function: Rule) -> Rule:
        if rule := self.context.find_rule(function):
            return rule
        self.context.reject(f"calls {_format_name(function)}, which the compiler does not support")

    def _apply_rule(
        self, function: Rule, args: Value, kwargs: dict[str, Value], out: Value
    ) -> Value:
        """Trace the call `function(*args, out=out, **kwargs)`."""
        context = self.context
        context.check_node_count()
        rule = self._get_rule(function)
        if out is not None and not isinstance(out, Tracer):
            context.reject(
                "writes a traced value to a numpy array outside the states (keep a running mean in "
                "a Buffer; use np.zeros_like instead of np.zeros)"
            )
        try:
            result = rule(*args, **kwargs)
        except TypeError:
            context.reject(f"calls {_format_name(function)} with unsupported arguments")
        if out is None or out.is_scalar:
            return result
        out[...] = result
        return out


def as_tracer(context: TraceContext, value: Value) -> Tracer:
    """Return `value` if it is a tracer of `context`, and otherwise convert it to a constant."""
    if type(value) is Tracer:
        if value.context is not context:
            context.reject("reads a traced value that was stored by a previous step")
        return value
    if type(value) in _SCALAR_DTYPES:
        return Tracer(context, context.builder.add_scalar(value), _SCALAR_DTYPES[type(value)])
    array = np.asarray(value)
    return Tracer(context, context.add_constant(array), array.dtype)


def as_tracers(values: Sequence[Value]) -> list[Tracer]:
    """Convert `values`, of which at least one must be a tracer, to tracers."""
    for value in values:
        if type(value) is Tracer:
            return [as_tracer(value.context, other) for other in values]
    raise TypeError("the operands contain no Tracer")


def get_broadcast_shape(arrays: Sequence[Tracer]) -> Shape:
    return _broadcast_shapes(*[array.shape for array in arrays])


_broadcast_shapes = memoise(np.broadcast_shapes)


def _format_name(function: Rule) -> str:
    """Return a name such as `sort`, `add.accumulate` or `numpy.linalg.inv`."""
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        return f"{ufunc.__name__}.{function.__name__}"
    module_name = getattr(function, "__module__", "numpy")
    return function.__name__ if module_name == "numpy" else f"{module_name}.{function.__name__}"
