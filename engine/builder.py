"""Construction of IR nodes, with common subexpression elimination and constant folding."""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import index_maps
from .graph import Node, View
from .index_maps import BROADCAST, IndexMap, Shape, get_nonunit_axes, make_broadcast, memoise
from .ops import Op, Params


class IRBuilder:
    """Creates nodes. A repeated operation returns the existing node."""

    def __init__(self, dtype: DTypeLike = float) -> None:
        self._float_type: Any = np.dtype(dtype).type  # the precision of constant folding
        self._nodes: dict[tuple[object, ...], Node] = {}

    @property
    def nodes(self) -> Collection[Node]:
        """All nodes, in the order of their creation."""
        return self._nodes.values()

    def add_source(self, op: Op, shape: Shape, params: Params = None) -> View:
        """Add a node without operands, and return a view of `shape`, which may have unit axes."""
        axes = get_nonunit_axes(shape)
        node = self._intern_node(op, tuple([shape[axis] for axis in axes]), (), params)
        return View(node, make_broadcast(shape, axes))

    def add_scalar(self, value: float, shape: Shape = ()) -> View:
        """Add a scalar constant, broadcast to `shape`."""
        return View(self._intern_node(Op.CONSTANT, (), (), float(value)), make_broadcast(shape, ()))

    def add_constant(self, array: np.ndarray) -> View:
        """Add a copy of `array`, without its broadcast axes."""
        compact = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        first = compact.flat[0] if array.size else 0
        is_uniform = (compact == first).all() and (np.signbit(compact) == np.signbit(first)).all()
        if is_uniform or compact.size == 1:
            return self.add_scalar(first, array.shape)
        view = self.add_source(Op.CONSTANT, compact.shape, compact.squeeze().copy())
        return view.broadcast(array.shape)

    def fold_elementwise(self, op: Op, *args: View) -> View:
        """Like `add_elementwise`, but fold scalar constants and drop identity operands."""
        properties = op.properties
        if properties.identity is not None:
            left, right = args[0].constant_value, args[1].constant_value
            if left is not None and right is not None and properties.fold:
                with np.errstate(all="ignore"):
                    value = properties.fold(self._float_type(left), self._float_type(right))
                return self.add_scalar(value, args[0].shape)
            if right == properties.identity:
                return args[0]
            if left == properties.identity and properties.is_commutative:
                return args[1]
        return self.add_elementwise(op, *args)

    def add_elementwise(self, op: Op, *args: View) -> View:
        """Add an elementwise operation on views of one shape.

        Passes must use this method instead of `fold_elementwise`, because a compiled program is
        reused with other values of its constants.
        """
        return self._add_loop(op, args, len(args[0].index_map.shape))

    def add_reduction(self, op: Op, ndim: int, *args: View) -> View:
        """Reduce all but the first `ndim` axes. Two operands are multiplied before the sum."""
        if not get_nonunit_axes(args[0].shape[ndim:]):
            factors = [arg.select_axes(range(ndim)) for arg in args]
            return self.fold_elementwise(Op.MULTIPLY, *factors) if len(args) > 1 else factors[0]
        return self._add_loop(op, args, ndim)

    def add_gather(self, array: View, *indices: View) -> View:
        """Index `array`, which has the shape of the `indices` followed by the indexed axes."""
        return self._add_loop(Op.GATHER, (array, *indices), len(indices[0].shape))

    def add_write(self, op: Op, array: View, region: IndexMap, value: View, *indices: View) -> View:
        """Return `array` with `value` assigned or added to `region`. See `Node.region`."""
        if op is Op.WRITE and region == index_maps.make_identity(array.shape) and not indices:
            return value
        array_axes, loop_axes = get_nonunit_axes(array.shape), get_nonunit_axes(value.shape)
        result_map = make_broadcast(array.shape, array_axes)
        indexed_axes = range(len(value.shape), len(region.shape))
        region = index_maps.compose(result_map, region).select_axes([*loop_axes, *indexed_axes])
        base = array.select_axes(array_axes)
        args = (base, *(arg.select_axes(loop_axes) for arg in (value, *indices)))
        return View(self._intern_node(op, base.shape, args, region), result_map)

    def reshape(self, array: View, shape: Shape) -> View:
        """Return a view of `array` if one has `shape`. Otherwise copy it, to merge axes."""
        if index_map := index_maps.reshape(array.index_map, shape):
            return View(array.node, index_map)
        merged_shape = _find_common_shape(array.shape, shape)
        region = index_maps.reshape(index_maps.make_identity(merged_shape), array.shape)
        assert region is not None
        merged = self.add_write(Op.WRITE, self.add_source(Op.EMPTY, merged_shape), region, array)
        return self.reshape(merged, shape)

    def _add_loop(self, op: Op, args: tuple[View, ...], ndim: int) -> View:
        operand_maps = tuple([arg.index_map for arg in args])
        shape, new_maps, result_map = _hoist_broadcasts(operand_maps, ndim)
        if new_maps:
            args = tuple([View(arg.node, new) for arg, new in zip(args, new_maps, strict=True)])
        return View(self._intern_node(op, shape, args), result_map)

    def _intern_node(
        self, op: Op, shape: Shape, args: tuple[View, ...], params: Params = None
    ) -> Node:
        params_key = params
        if op is Op.CONSTANT:  # `repr` distinguishes -0.0 from 0.0, and makes NaNs equal
            params_key = params.tobytes() if isinstance(params, np.ndarray) else repr(params)
        return self._nodes.setdefault((op, shape, args, params_key), Node(op, shape, args, params))


@memoise
def _hoist_broadcasts(
    operand_maps: tuple[IndexMap, ...], ndim: int
) -> tuple[Shape, list[IndexMap] | None, IndexMap]:
    """Drop the axes below `ndim` that every operand broadcasts, and broadcast the result.

    Return the node's shape, the operands' new maps (None if unchanged), and the result's map.
    """
    shape = operand_maps[0].shape[:ndim]
    axes = tuple(
        [a for a in range(ndim) if any(operand.strides[a] != BROADCAST for operand in operand_maps)]
    )
    new_maps = [
        operand.select_axes([*axes, *(ndim + a for a in get_nonunit_axes(operand.shape[ndim:]))])
        for operand in operand_maps
    ]
    node_shape = tuple([shape[axis] for axis in axes])
    is_unchanged = tuple(new_maps) == operand_maps
    return node_shape, None if is_unchanged else new_maps, make_broadcast(shape, axes)


def _find_common_shape(first: Shape, second: Shape) -> Shape:
    """Return the finest shape that splits into either shape: (6, 4) for (2, 3, 4), (3, 2, 4)."""
    first_products, second_products = (set(np.cumprod(shape).tolist()) for shape in (first, second))
    boundaries = sorted({1} | (first_products & second_products))
    return tuple([end // start for start, end in itertools.pairwise(boundaries)])
