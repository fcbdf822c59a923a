"""Scratch attributes, such as `self.mask`, which every call writes before reading.

A compiled function may modify only scratch attributes. To prove that an attribute is
scratch, the function is traced without its old value: the attribute is deleted, or its arrays are
replaced by tracers on which nothing may depend.
"""

import contextlib
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._common.tree import (
    Path,
    TreeNode,
    find_difference,
    get_subtree,
    iter_leaves,
    map_leaves,
    open_node,
    replace_subtrees,
)
from ..engine import TraceBuilder, Tracer, Unreplayable
from ..modules import Module, State
from ..modules.snapshot import AttributeKey, are_leaves_equal, open_attribute
from ..modules.state import Array
from .cloning import Clone
from .guard_set import GuardSet
from .guards import ABSENT, Guard, Slot

_ARRAY_TYPES = (np.ndarray, np.generic, Tracer)


@dataclass(frozen=True)
class _Output:
    """An array in a scratch attribute, which a compiled call computes as an extra output."""

    path: Path
    state_field: str  # "x" or "dx" if the leaf at `path` is a State, and otherwise empty
    dtype: np.dtype
    is_in_place: bool

    def read_array(self, tree: object) -> Array:
        leaf = get_subtree(tree, self.path, _open_scratch)
        return getattr(leaf, self.state_field) if self.state_field else leaf

    def write_array(self, leaf: Any, value: Array) -> object:
        """Return a leaf that contains `value`, updating `leaf` in place if possible."""
        if self.state_field:
            state = leaf if isinstance(leaf, State) else State(dtype=self.dtype)
            setattr(state, self.state_field, value)
            return state
        if self.is_in_place and np.shape(leaf) == value.shape:
            leaf[...] = value
            return leaf
        return value.astype(self.dtype)[()]


@dataclass
class _Attribute:
    """One scratch attribute, and the structure of its value after a traced call."""

    slot: Slot
    path: str
    error: Unreplayable  # raised if a call reads the old value
    #: Whether each call assigns the whole attribute, and its class has no default for it.
    is_assigned: bool = False
    #: The value that the call assigned, or `ABSENT` if it modified the existing value in place.
    template: object = ABSENT
    outputs: Sequence[_Output] = ()
    #: The views of variables that the call stored, keyed by path. Each must remain a view.
    views: dict[Path, object] = field(default_factory=dict)

    def get_value(self, clone: Clone | None = None) -> object:
        module = clone.get_copy(self.slot.module) if clone else self.slot.module
        return vars(module).get(self.slot.name, ABSENT)


class Scratch:
    """The attributes that calls of one function are known to modify."""

    def __init__(self, guards: GuardSet) -> None:
        self._guards = guards
        self.attributes: dict[AttributeKey, _Attribute] = {}

    def add(self, failures: Sequence[Guard], clone: Clone | None = None) -> None:
        """Treat the attributes that `failures` guard as scratch, and replace those guards."""
        for guard in failures:
            if guard.slot is None:
                raise make_mutation_error(guard.path, guard.location)
            module = clone.get_original(guard.slot.module) if clone else guard.slot.module
            slot = Slot(module, guard.slot.name)
            error = make_mutation_error(guard.path, guard.location)
            attribute = self.attributes.setdefault(slot.key, _Attribute(slot, guard.path, error))
            attribute.is_assigned |= not guard.by_value and not hasattr(type(module), slot.name)
        retained = [item for item in self.attributes.values() if not item.is_assigned]
        for attribute in retained:
            if not self._guards.is_private(attribute.slot):
                raise attribute.error
        slots = [attribute.slot for attribute in self.attributes.values()]
        self._guards.replace_guards(slots, [_guard_structure(item) for item in retained])

    @contextlib.contextmanager
    def hide_values(
        self, clone: Clone, builder: TraceBuilder, is_single_call: bool
    ) -> Iterator[list[Array]]:
        """Mask the old values while `clone` is traced. Yield a list for the new arrays."""
        hidden = {key: _mask_value(item, clone, builder) for key, item in self.attributes.items()}
        tracers: list[Array] = []
        try:
            yield tracers
        except AttributeError as error:
            attribute = self.attributes.get((id(clone.get_original(error.obj)), str(error.name)))
            if attribute is None:
                raise
            raise attribute.error from None
        for key, attribute in self.attributes.items():
            _find_outputs(attribute, clone, builder, *hidden[key])
            value = attribute.get_value(clone)
            for output in attribute.outputs:
                tracers.append(output.read_array(value))
                reason = str(attribute.error)
                builder.require_fresh(tracers[-1], reason, allow_unwritten=not is_single_call)

    def read_outputs(self, clone: Clone | None = None) -> list[Array]:
        """Return the scratch arrays of the modules, or of `clone`, after an eager call."""
        return [
            np.asarray(output.read_array(attribute.get_value(clone)))
            for attribute in self.attributes.values()
            for output in attribute.outputs
        ]

    def write_outputs(self, arrays: Sequence[Array]) -> None:
        """Assign `arrays`, the extra outputs of a compiled call, to the scratch attributes."""
        remaining = iter(arrays)
        for attribute in self.attributes.values():
            is_in_place = attribute.template is ABSENT
            tree = attribute.get_value() if is_in_place else attribute.template
            changes = dict(attribute.views)
            for output in attribute.outputs:
                leaf = get_subtree(tree, output.path, _open_scratch)
                changes[output.path] = output.write_array(
                    changes.get(output.path, leaf), next(remaining)
                )
            value = replace_subtrees(tree, changes, _open_scratch, in_place=is_in_place)
            if value is not ABSENT:
                vars(attribute.slot.module)[attribute.slot.name] = value


def make_mutation_error(path: str, location: str = "") -> Unreplayable:
    """Return the error for a function that modifies `path`, which a later call may read."""
    return Unreplayable(
        f"`{path}` changes from call to call, as a counter, a running mean or a random generator "
        f"does{location and f' ({location})'}; store such values in a Buffer, and sample from "
        "inp.rng"
    )


def are_arrays_or_equal(left: object, right: object) -> bool:
    """Return whether two leaves are both arrays, states or modules, or are equal settings."""
    classes = _ARRAY_TYPES, State, Module
    is_same_kind = any(isinstance(left, cls) and isinstance(right, cls) for cls in classes)
    return is_same_kind or are_leaves_equal(left, right)


def _mask_value(
    attribute: _Attribute, clone: Clone, builder: TraceBuilder
) -> tuple[object, set[int]]:
    """Mask `attribute` in `clone`. Return the placeholder value and its tracers' ids."""
    namespace, name = vars(clone.get_copy(attribute.slot.module)), attribute.slot.name
    value = namespace.pop(name, ABSENT)
    if attribute.is_assigned or value is ABSENT:
        return ABSENT, set()
    reason, tracers = str(attribute.error), []

    def replace_array(leaf: object) -> object:
        if isinstance(leaf, np.ndarray | np.generic):
            tracers.append(builder.add_stale_value(leaf, reason, assume_constant_zeros=False))
            return tracers[-1]
        return leaf

    namespace[name] = map_leaves(replace_array, value, open_attribute)
    return namespace[name], {id(tracer) for tracer in tracers if tracer.ndim}


def _find_outputs(
    attribute: _Attribute, clone: Clone, builder: TraceBuilder, hidden: object, tracer_ids: set[int]
) -> None:
    """Set `attribute.outputs` and `attribute.template` from the value after the traced call."""
    value, old_value = attribute.get_value(clone), attribute.get_value()
    if not attribute.is_assigned and (
        find_difference(old_value, value, are_arrays_or_equal, open_attribute) is not None
    ):
        raise attribute.error
    outputs = []
    for path, leaf in iter_leaves(value, _open_scratch):
        if isinstance(leaf, types.FunctionType) and leaf.__closure__ and attribute.is_assigned:
            raise Unreplayable(f"`{attribute.path}` is assigned a closure; use out.saved instead")
        arrays = {"": leaf}
        eager_leaf = get_subtree(old_value, path, _open_scratch)
        if isinstance(leaf, State) and clone.get_original(leaf) is leaf:
            arrays = {"x": leaf._x, "dx": leaf._dx}
        elif isinstance(eager_leaf, np.ndarray) and any(
            np.may_share_memory(eager_leaf, clone.get_original(variable).x)
            for variable in clone.function.variables
        ):
            attribute.views[path], arrays = eager_leaf, {}
        for state_field, array in arrays.items():
            if isinstance(array, Tracer) and not builder.is_stale(array):
                is_in_place = id(array) in tracer_ids
                outputs.append(_Output(path, state_field, array.dtype, is_in_place))
    attribute.outputs = outputs

    def convert_leaf(leaf: object) -> object:
        original = clone.get_original(leaf)
        return None if original is leaf and isinstance(leaf, Tracer | State) else original

    is_in_place = value is hidden
    attribute.template = ABSENT if is_in_place else map_leaves(convert_leaf, value, _open_scratch)


def _guard_structure(attribute: _Attribute) -> Guard:
    """Return a guard on everything in a scratch attribute except the contents of its arrays."""

    def drop_contents(leaf: object) -> object:
        if isinstance(leaf, State):
            return State()
        return np.empty(0) if isinstance(leaf, _ARRAY_TYPES) else leaf

    structure = map_leaves(drop_contents, attribute.get_value(), _open_scratch)

    def has_same_structure() -> bool:
        value = attribute.get_value()
        return find_difference(structure, value, are_arrays_or_equal, _open_scratch) is None

    guard = Guard(has_same_structure)
    guard.path, guard.slot = attribute.path, attribute.slot
    return guard


def _open_scratch(value: object) -> TreeNode | None:
    return None if isinstance(value, (*_ARRAY_TYPES, State, Module)) else open_node(value)
