"""The entry point for tracing: creates the input tracers of a step, and returns its `Trace`."""

import numpy as np
from numpy.typing import DTypeLike

from ..graph import ERROR_FLAG, RESULT, Node, Trace, Unreplayable, View
from ..index_maps import Shape
from ..ops import BatchParams, Op, Params
from .context import TraceContext, Value
from .generator import TracedGenerator
from .rules import find_rule
from .stale_values import StaleValue, find_stale_dependency
from .tracer import Tracer, as_tracer


class TraceBuilder:
    """Traces one step: create its input tracers, run the step on them, and then call `build_trace`.

    The step uses the tracers in place of numpy arrays, and `generator` in place of a
    `numpy.random.Generator`. All computation is in the float type `dtype`.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self._context = TraceContext(dtype, find_rule)
        self.generator: Value = TracedGenerator(self._context)
        self._variables: dict[Node, Tracer] = {}
        self._finite_variables: set[Node] = set()
        self._stale_values: dict[Node, StaleValue] = {}
        self._fresh_values: dict[str, list[View]] = {}  # keyed by fallback reason

    @property
    def fallback_reason(self) -> str:
        """The description of the step's first unsupported operation, or an empty string."""
        return self._context.fallback_reason

    def add_variable(self, shape: Shape, require_finite: bool = False) -> Value:
        """Return an array that persists between steps, and that the step may update in place.

        With `require_finite`, a `Function` commits nothing and returns NaN if the step writes a
        NaN or an infinity to this variable. A `StepExecutor` ignores the flag.
        """
        if 0 in shape:
            raise Unreplayable(f"a parameter or buffer is empty, with shape {shape}")
        tracer = self._add_source(Op.VARIABLE, shape, len(self._variables))
        self._variables[tracer.view.node] = tracer
        if require_finite:
            self._finite_variables.add(tracer.view.node)
        return tracer

    def add_batch(self, table_index: int, shape: Shape) -> Value:
        """Return the step's batch of rows from the data table at `table_index`."""
        return self._add_source(Op.BATCH, shape, BatchParams(table_index, shape[0]))

    def add_learning_rate(self) -> Value:
        """Return the learning rate, a scalar that is passed at run time for each epoch or call."""
        tracer = self._add_source(Op.LEARNING_RATE, ())
        return tracer.wrap_result(tracer.view)

    def add_stale_value(
        self, array: np.ndarray | np.generic, reason: str, assume_constant_zeros: bool
    ) -> Value:
        """Return a tracer for the stale `array` that the previous step left.

        If the step's outputs depend on it, `build_trace` raises `Unreplayable(reason)`. With
        `assume_constant_zeros`, a zero element that the step never writes is a constant.
        """
        view = self._context.builder.add_source(Op.STALE, array.shape, len(self._stale_values))
        tracer = Tracer(self._context, view, array.dtype, isinstance(array, np.generic))
        contents = np.asarray(array) if assume_constant_zeros else None
        self._stale_values[view.node] = StaleValue(reason, tracer.storage, contents)
        return tracer

    def is_stale(self, tracer: Value) -> bool:
        """Return whether `tracer` came from `add_stale_value` and has not been written since."""
        if not isinstance(tracer, Tracer):
            return False
        storage = tracer.storage
        is_written = storage.write_count > 0 or storage.is_invalidated
        return not is_written and self._is_stale_source(storage.contents.node, tracer)

    def require_fresh(self, tracer: Value, reason: str, allow_unwritten: bool = False) -> None:
        """Make `build_trace` raise with `reason` if the value of `tracer` depends on a stale value.

        This does not make the compiled program compute the value. With `allow_unwritten`, a stale
        array that was only assigned at constant indices may keep its other elements.
        """
        if not isinstance(tracer, Tracer):
            return
        views = [as_tracer(self._context, tracer).view]
        if allow_unwritten:
            base, written_values = _split_writes(tracer.storage.contents)
            if base.is_identity and self._is_stale_source(base.node, tracer):
                views = written_values
        self._fresh_values.setdefault(reason, []).extend(views)

    def require_finite(self, array: Value) -> None:
        """Make the compiled step set its error flag if `array` contains a NaN or an infinity."""
        builder, view = self._context.builder, as_tracer(self._context, array).view
        total = builder.add_reduction(Op.SUM, 0, view, builder.add_scalar(0, view.shape))
        self._context.add_runtime_check(
            builder.add_elementwise(Op.EQUAL, total, total)
        )  # 0·∞ is NaN

    def build_trace(self, result: Value) -> Trace:
        """Return the trace of the step, whose scalar `result` is summed over each epoch."""
        context, builder = self._context, self._context.builder
        updates = {variable: tracer.view.squeeze() for variable, tracer in self._variables.items()}
        result_view = as_tracer(context, result).view.squeeze()
        for index, value in (RESULT, result_view), (ERROR_FLAG, context.error_flag):
            updates[builder.add_source(Op.VARIABLE, (), index).node] = value
        if context.fallback_reason:
            raise Unreplayable(context.fallback_reason)
        if stale_value := find_stale_dependency(list(updates.values()), self._stale_values):
            raise Unreplayable(stale_value.reason)
        for reason, views in self._fresh_values.items():
            if find_stale_dependency(views, self._stale_values):
                raise Unreplayable(reason)

        def replace_stale_with_zeros(node: Node, _: Node) -> Node:
            if node.op is not Op.STALE:
                return node
            return Node(Op.COPY, node.shape, (builder.add_scalar(0, node.shape),))

        trace = Trace(
            context.dtype,
            {},
            random_calls=tuple(self.generator.calls),
            finite_variables=frozenset(self._finite_variables),
        ).replace_updates(updates, builder.nodes)
        has_stale_nodes = not self._stale_values.keys().isdisjoint(trace.nodes)
        return trace.rewrite(replace_stale_with_zeros) if has_stale_nodes else trace

    def _add_source(self, op: Op, shape: Shape, params: Params = None) -> Tracer:
        view = self._context.builder.add_source(op, shape, params)
        return Tracer(self._context, view, self._context.dtype)

    def _is_stale_source(self, node: Node, tracer: Tracer) -> bool:
        """Return whether `node` is the stale value with which the storage of `tracer` started."""
        return node in self._stale_values and self._stale_values[node].storage is tracer.storage


def _split_writes(view: View) -> tuple[View, list[View]]:
    """Return the array under a chain of assignments at constant indices, and the values written."""
    view, values = view.squeeze(), []
    while view.is_identity and view.node.op is Op.WRITE:
        base, value, *indices = view.node.args
        if any(index.node.op is not Op.CONSTANT for index in indices):
            break
        view = base
        values.append(value)
    return view, values
