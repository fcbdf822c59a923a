"""Tracing: running a clone of a function on tracers, which records its graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._common.tree import TreeNode, find_difference, iter_leaves, map_leaves, open_node
from ..engine import Trace, TraceBuilder, Tracer, Unreplayable
from ..modules import Module
from ..modules.snapshot import copy_small_array
from ..modules.state import Array, Shape
from ..modules.variables import Variable
from .cloning import Clone
from .guard_set import GuardSet
from .purity import CONSTANTS
from .scratch import Scratch, are_arrays_or_equal, make_mutation_error
from .traceable import Traceable

_STALE_STATE_REASON = (
    "the code reads a state's value from the previous call, as `inp.dx += ...` or a running mean "
    "in `out.saved` does"
)


def build_guards(function: Traceable) -> GuardSet:
    """Return guards on everything that `function` reads, or raise `Unreplayable`."""
    return GuardSet(function.roots, function.methods, function.variables)


class FunctionTracer:
    """Traces `function`, which has just run eagerly under `guards`.

    The attributes that the eager call modified become `scratch`. Any other modification raises
    `Unreplayable`.
    """

    def __init__(self, function: Traceable, guards: GuardSet) -> None:
        self.function, self.guards = function, guards
        self.scratch = Scratch(guards)
        self.scratch.add(guards.find_failures())
        #: The shapes of the outputs of the latest trace, followed by those of its scratch arrays.
        self.output_shapes: list[Shape] = []
        self._clones_functions = False

    def clone_function(self, arrays: Sequence[Array]) -> Clone:
        """Return a clone bound to `arrays`, which shares no writable array with the original."""
        guards = self.guards if self._clones_functions else None
        clone = Clone(self.function, copy_small_array, guards)
        clone.function.replace_arrays(arrays)
        return clone

    def trace(self, input_shapes: Sequence[Shape], is_single_call: bool) -> Trace:
        """Trace a call on inputs of these shapes.

        The trace of a single call has its array outputs and its scratch arrays as extra variables,
        and reports an error unless its inputs and outputs are finite.
        """
        clone, clone_guards = self._clone_with_guards()
        originals = [variable._x for variable in clone.function.variables]
        builder = TraceBuilder(self.function.dtype)
        try:
            trace = self._trace_clone(clone, builder, input_shapes, is_single_call)
        except Unreplayable:
            raise
        except Exception as error:  # the eager call succeeded, so the tracers are the cause
            reason = builder.fallback_reason or f"tracing raised {type(error).__name__}: {error}"
            raise Unreplayable(reason) from None
        finally:
            for variable, array in zip(clone.function.variables, originals, strict=True):
                variable._x = array
            failures = clone_guards.restore_values() if clone_guards else []
        # The eager call may have reassigned an identical value, which no guard detects.
        new_failures = [
            guard
            for guard in failures
            if not guard.slot
            or (id(clone.get_original(guard.slot.module)), guard.slot.name)
            not in self.scratch.attributes
        ]
        if not new_failures:
            return trace
        self.scratch.add(new_failures, clone)
        return self.trace(input_shapes, is_single_call)

    def _clone_with_guards(self) -> tuple[Clone, GuardSet | None]:
        """Return a clone, and guards that prove that the clone references no live variable."""
        guards = self.guards if self._clones_functions else None
        clone = Clone(self.function, guards=guards)
        try:
            return clone, build_guards(clone.function) if self.guards.has_user_code else None
        except Unreplayable:
            if self._clones_functions:
                raise
        self._clones_functions = True
        return self._clone_with_guards()

    def _trace_clone(
        self, clone: Clone, builder: TraceBuilder, shapes: Sequence[Shape], is_single_call: bool
    ) -> Trace:
        function = clone.function
        finite_ids = set(map(id, function.list_finite_arrays()))
        function.replace_arrays(
            [builder.add_variable(a.shape, id(a) in finite_ids) for a in function.list_arrays()]
        )
        batch_size = shapes[0][0]
        used_states = self.function.states.get(batch_size) if self.guards.has_user_code else None
        if used_states is not None:
            function.states[batch_size] = _replace_with_stale_tracers(used_states, clone, builder)
        inputs = [builder.add_batch(index, shape) for index, shape in enumerate(shapes)]
        if is_single_call:
            function.require_finite = builder.require_finite
            for array in inputs:
                builder.require_finite(array)
        with self.scratch.hide_values(clone, builder, is_single_call) as scratch_arrays:
            outputs = function(inputs, builder.add_learning_rate(), builder.generator)
        if used_states is not None:
            states = function.states[batch_size]
            if find_difference(used_states, states, are_arrays_or_equal, _open_states) is not None:
                raise make_mutation_error("out.saved")

        self.output_shapes = [np.shape(output) for output in outputs + scratch_arrays]
        result, *others = outputs if not self.output_shapes[0] else [0.0, *outputs]
        if is_single_call:
            for array in others:
                builder.require_finite(array)
            for array in others + scratch_arrays:
                builder.add_variable(array.shape)[...] = array
        return builder.build_trace(result)


def _replace_with_stale_tracers(states: object, clone: Clone, builder: TraceBuilder) -> Any:
    """Copy `states`, replacing arrays by stale tracers that the next call must not read."""
    gradient_ids = {
        id(leaf) for path, leaf in iter_leaves(states, _open_states, once=True) if path[-1] == "_dx"
    }

    def replace_leaf(leaf: object) -> object:
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "fiub":
            # A bprop may write part of a gradient, and leave the rest at its initial zeros.
            return builder.add_stale_value(leaf, _STALE_STATE_REASON, id(leaf) in gradient_ids)
        if not isinstance(leaf, (*CONSTANTS, slice, Module, Variable)):
            raise Unreplayable(
                f"fprop stores a {type(leaf).__name__} in `out.saved`, which may retain state "
                "between calls; store only arrays, or lists and dictionaries of arrays"
            )
        return clone.get_copy(leaf)

    return map_leaves(replace_leaf, states, _open_states)


def _open_states(value: object) -> TreeNode | None:
    is_leaf = isinstance(value, (*CONSTANTS, Module, Variable, Tracer))
    return None if is_leaf else open_node(value)
