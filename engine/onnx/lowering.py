"""Tracing a numpy function, and lowering its graph to ONNX tensors node by node."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from .. import index_maps
from ..graph import Node, Unreplayable, View, toposort
from ..ops import BatchParams, Op
from ..tracing.context import TraceContext, Value
from ..tracing.rules import find_rule
from ..tracing.tracer import Tracer, as_tracer
from .elementwise import lower_elementwise
from .idioms import find_idiom
from .indexing import Write, lower_gather, lower_writes
from .reductions import lower_reduction
from .tensors import Tensor, cast, expand, gather_elements, make_constant, reshape
from .views import TensorView


def trace_to_onnx(
    function: Callable[..., Value], inputs: Sequence[Tensor], dtype: DTypeLike
) -> Tensor:
    """Return `function(*inputs)`, computed in `dtype`. Raise `Unreplayable` if tracing fails."""
    context = TraceContext(dtype, find_rule)
    views = [
        context.builder.add_source(Op.BATCH, x.shape, BatchParams(index, x.shape[0]))
        for index, x in enumerate(inputs)
    ]
    try:
        result = as_tracer(
            context, function(*(Tracer(context, view, context.dtype) for view in views))
        )
    except Exception as error:
        reason = context.fallback_reason or f"tracing raised {type(error).__name__}: {error}"
        raise Unreplayable(reason) from error
    if context.fallback_reason:  # `function` caught the exception
        raise Unreplayable(context.fallback_reason)
    lowering = _Lowering(context, inputs, [result.view, context.error_flag])
    tensor = lowering.get_view(result.view).read_expanded()
    if context.error_flag.node.args:  # the trace has runtime checks
        tensor = cast(tensor, dtype) + _lower_error_check(
            lowering.get_float_view(context.error_flag).read()
        )
    return cast(tensor, result.dtype)


class _Lowering:
    """Builds a tensor for each node that `outputs` depend on."""

    def __init__(
        self, context: TraceContext, inputs: Sequence[Tensor], outputs: list[View]
    ) -> None:
        self._context, self._inputs = context, inputs
        self._tensors: dict[Node, Tensor] = {}
        nodes = toposort([output.node for output in outputs], context.builder.nodes)
        user_counts = Counter(arg.node for node in nodes for arg in node.args)
        user_counts.update(output.node for output in outputs)
        # A write whose only user is the next write is lowered together with that write.
        overwritten = [node.args[0] for node in nodes if node.op.is_write]
        self._chained_writes = {
            view.node
            for view in overwritten
            if view.node.op.is_write and view.is_identity and user_counts[view.node] == 1
        }
        for node in nodes:
            if node not in self._chained_writes and node.op is not Op.EMPTY:
                self._tensors[node] = expand(self._lower_node(node), node.shape)

    def get_view(self, view: View) -> TensorView:
        """Return the lowered `view`, whose tensor may have a boolean or an integer dtype."""
        if view.node.op is Op.EMPTY:
            return TensorView(
                make_constant(0, self._context.dtype), index_maps.make_broadcast(view.shape, ())
            )
        return TensorView(self._tensors[view.node], view.index_map)

    def get_float_view(self, view: View) -> TensorView:
        tensor, index_map = self.get_view(view)
        return TensorView(cast(tensor, self._context.dtype), index_map)

    def _lower_node(self, node: Node) -> Tensor:
        dtype = self._context.dtype
        if node.op is Op.BATCH:
            return reshape(cast(self._inputs[node.batch.table_index], dtype), node.shape)
        if node.op is Op.VARIABLE:  # the initial value of the error flag
            return make_constant(0, dtype)
        if node.op is Op.CONSTANT:
            return make_constant(_collapse_repeated_axes(np.asarray(node.value)), dtype)
        if node.op.is_write:
            return self._lower_write_chain(node)
        if match := find_idiom(node, self._context):
            idiom, view, axis = match
            return idiom.lower(self.get_float_view(view).read_expanded(), axis)
        if node.op.is_reduction:
            return lower_reduction(
                node.op, [self.get_float_view(arg) for arg in node.args], len(node.shape)
            )
        if node.op is Op.GATHER:
            array, *indices = map(self.get_float_view, node.args)
            return lower_gather(array, indices)
        args = [_strip_leading_unit_axes(self.get_view(arg).read()) for arg in node.args]
        return lower_elementwise(node.op, args, dtype)

    def _lower_write_chain(self, last: Node) -> Tensor:
        chain = [last]
        while chain[-1].args[0].node in self._chained_writes:
            chain.append(chain[-1].args[0].node)
        writes = []
        for node in reversed(chain):
            value, *indices = map(self.get_float_view, node.args[1:])
            writes.append(Write(node.op, node.region, value, indices))
        return lower_writes(self.get_float_view(chain[-1].args[0]), writes)


def _collapse_repeated_axes(array: np.ndarray) -> np.ndarray:
    """Reduce to size 1 each axis whose slices are equal, as in `np.tile(row, (batch, 1))`."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array


def _strip_leading_unit_axes(x: Tensor) -> Tensor:
    """Drop leading axes of size 1. Broadcasting restores them, which saves a Reshape."""
    return reshape(x, x.shape[min(index_maps.get_nonunit_axes(x.shape), default=len(x.shape)) :])


def _lower_error_check(error_flag: Tensor) -> Tensor:
    """Return 0 by a Gather at `error_flag`. If it is set, the runtime raises a bounds error."""
    zero = gather_elements(np.zeros(1, error_flag.dtype), error_flag)
    zero.name = "index_out_of_range_or_integer_too_large"
    return zero
