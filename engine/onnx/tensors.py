"""`Tensor`, the result of one ONNX operator, and the operators that rearrange or convert tensors.

Each function omits a no-op, merges consecutive operators of the same type, and folds constants.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..index_maps import Shape

type Attribute = int | str | list[int] | np.dtype
_COUNTER = itertools.count()
_REVERSE_SLICE_END = -(2**63)  # in a Slice, an end of -1 would mean the last element


@dataclass(eq=False, repr=False)
class Tensor:
    op: str  # an ONNX operator, or "Input"
    shape: Shape
    dtype: np.dtype
    inputs: tuple[Tensor, ...] = ()
    attributes: dict[str, Attribute] = field(default_factory=dict)
    value: np.ndarray | None = None  # set if `op` is "Constant"
    name: str = ""
    order: int = field(default_factory=_COUNTER.__next__)  # topological sort key

    def with_inputs(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return replace(self, inputs=inputs, order=next(_COUNTER))

    def __add__(self, other: Operand) -> Tensor:
        return apply_elementwise("Add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return apply_elementwise("Sub", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return apply_elementwise("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return apply_elementwise("Mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return apply_elementwise("Div", self, other)

    def __neg__(self) -> Tensor:
        return apply_elementwise("Neg", self)

    def __abs__(self) -> Tensor:
        return apply_elementwise("Abs", self)

    def __lt__(self, other: Operand) -> Tensor:
        return apply_elementwise("Less", self, other, dtype=bool)


type Operand = Tensor | float


def make_constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    array = np.asarray(value, dtype)
    return Tensor("Constant", array.shape, array.dtype, value=array)


def as_int64(values: ArrayLike) -> Tensor:
    """Return an int64 constant, for the sizes, axes or indices that operators take as inputs."""
    return make_constant(values, np.int64)


def apply_operator(
    op: str, shape: Sequence[int], *inputs: Tensor, **attributes: Attribute
) -> Tensor:
    """Apply the operator `op`. The result has the dtype of the first input."""
    return Tensor(op, tuple(shape), inputs[0].dtype, inputs, attributes)


def apply_elementwise(op: str, *operands: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Apply a broadcasting operator. A Python scalar takes the dtype of the last tensor operand."""
    operand_dtype = [x.dtype for x in operands if isinstance(x, Tensor)][-1]
    inputs = tuple(
        x if isinstance(x, Tensor) else make_constant(x, operand_dtype) for x in operands
    )
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    return Tensor(op, shape, operand_dtype if dtype is None else np.dtype(dtype), inputs)


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if x.value is not None:
        return make_constant(x.value.astype(dtype))
    if x.op == "Cast" and x.inputs[0].dtype.kind in "bi" and x.dtype.kind == "f":
        return cast(x.inputs[0], dtype)
    return Tensor("Cast", x.shape, dtype, (x,), {"to": dtype})


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    if x.value is not None:
        return make_constant(x.value.reshape(shape))
    if x.op == "Reshape":
        return reshape(x.inputs[0], shape)
    return apply_operator("Reshape", shape, x, as_int64(shape))


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    shape = [x.shape[axis] for axis in axes]
    if list(axes) == sorted(axes):
        return x
    if x.value is not None:
        return make_constant(x.value.transpose(axes))
    if x.op == "Transpose":
        inner_permutation = np.asarray(x.attributes["perm"])
        return transpose(x.inputs[0], inner_permutation[list(axes)].tolist())
    return apply_operator("Transpose", shape, x, perm=list(axes))


def sort_axes(x: Tensor, axes: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Unmerge the `axes` that `x` holds, in that order, and transpose them into ascending order."""
    return transpose(reshape(x, [sizes[axis] for axis in axes]), np.argsort(axes).tolist())


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else apply_operator("Expand", shape, x, as_int64(shape))


def slice_tensor(x: Tensor, ranges: dict[int, range]) -> Tensor:
    """Return the elements of `x` in `ranges`, which maps axes to index ranges."""
    ranges = {
        axis: index_range
        for axis, index_range in ranges.items()
        if index_range != range(x.shape[axis])
    }
    if not ranges:
        return x
    if x.op == "Concat":  # e.g. a recurrent state that one step joins and the next splits
        axis, end = int(np.asarray(x.attributes["axis"])), 0
        for part in x.inputs:
            start, end = end, end + part.shape[axis]
            if ranges.get(axis) == range(start, end):
                return slice_tensor(part, ranges | {axis: range(part.shape[axis])})
    shape = [len(ranges.get(axis, range(size))) for axis, size in enumerate(x.shape)]
    starts = [index_range.start for index_range in ranges.values()]
    stops = [
        index_range.stop if index_range.stop >= 0 else _REVERSE_SLICE_END
        for index_range in ranges.values()
    ]
    steps = [index_range.step for index_range in ranges.values()]
    return apply_operator("Slice", shape, x, *map(as_int64, (starts, stops, list(ranges), steps)))


def gather_elements(table: Tensor | np.ndarray, indices: Tensor, axis: int = 0) -> Tensor:
    """The equivalent of `np.take`, as a Gather operator."""
    table = table if isinstance(table, Tensor) else make_constant(table)
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    return apply_operator("Gather", shape, table, cast(indices, np.int64), axis=axis)


def make_output(x: Tensor, name: str) -> Tensor:
    """Return `x` as a graph output called `name`."""
    return Tensor("Identity", x.shape, x.dtype, (x,), name=name)


def toposort_tensors(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Return `outputs` and all tensors that they depend on, in topological order."""
    reachable = set(outputs)
    frontier = reachable
    while frontier := {source for tensor in frontier for source in tensor.inputs} - reachable:
        reachable |= frontier
    return sorted(reachable, key=lambda tensor: tensor.order)
