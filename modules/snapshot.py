"""Snapshots: copies of what training modifies, from which it can be restored.

A snapshot reaches no further than the modules' own attributes, and the containers and states in
them. An attribute is restored by assignment, so no array that belongs to the user is written to.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from .._common.savable import Savable, SavedState
from .._common.tree import (
    TreeNode,
    find_difference,
    iter_leaves,
    map_leaves,
    open_container,
    replace_subtrees,
    set_attribute,
)
from .attributes import get_module_attributes
from .module import Module
from .state import Array
from .variables import Variable

# A larger array or container in an attribute is treated as data, and is not copied.
_MAX_ARRAY_BYTES = 1 << 24
_MAX_CONTAINER_LENGTH = 10_000
_MISSING = object()

#: The id of a module, and the name of one of its attributes.
type AttributeKey = tuple[int, str]


class Snapshot(Savable):
    """The current values of `variables`, `arrays`, `generators` and the attributes of `modules`.

    Each value is stored with the object that it belongs to, so a snapshot remains correct after
    layers have been inserted or removed.
    """

    _saved_fields = (
        "variables",
        "values",
        ("arrays", "_arrays"),
        ("generator_states", "_generator_states"),
        ("attributes", "_attributes"),
        ("statistics", "_statistics"),
    )
    _legacy_fields = (("variables", "_variables"), ("values", "arrays"))

    def __init__(
        self,
        variables: Iterable[Variable] = (),
        *,
        arrays: Iterable[Array] = (),
        modules: Iterable[Module] = (),
        generators: Iterable[np.random.Generator] = (),
    ) -> None:
        self.variables = list(variables)
        self._arrays = list(arrays)
        #: Copies of the variables' values, followed by copies of the arrays.
        self.values = [array.copy() for array in self._list_targets()]
        self._generator_states = [(rng, rng.bit_generator.state) for rng in generators]
        self._attributes = [
            (module, copy_attribute(get_module_attributes(module)))
            for module in modules
            if not module.is_stateless
        ]
        self._statistics: list[tuple[Module, str, list[object]]] = []

    def restore(self, *, attributes: bool = True) -> None:
        """Restore every value. An interrupt takes effect only after the last one is restored."""
        try:
            self._restore(attributes)
        except KeyboardInterrupt:
            self._restore(attributes)
            raise

    @contextlib.contextmanager
    def rollback_on_error(self, *, attributes: bool = True) -> Iterator[None]:
        """Restore the snapshot if the block raises any exception, `KeyboardInterrupt` included."""
        try:
            yield
        except BaseException:
            self.restore(attributes=attributes)
            raise

    @contextlib.contextmanager
    def rollback_on_exit(self) -> Iterator[None]:
        """Restore the snapshot when the block ends, whether or not it raises."""
        with self.rollback_on_error():
            yield
            self.restore()

    def find_changed_attributes(self) -> list[tuple[Module, str]]:
        """Return the attributes that have been added or modified since the snapshot was taken."""
        return [
            (module, name)
            for module, copies in self._attributes
            for name, value in get_module_attributes(module).items()
            if not are_trees_equal(copies.get(name, _MISSING), value)
        ]

    def discard_settings(self, changed_by_steps: Collection[AttributeKey] = ()) -> None:
        """Keep only the attributes that are statistics, so that `restore` leaves settings alone.

        A statistic is an attribute that contains an array, or is listed in `changed_by_steps`.
        """
        for module, copies in self._attributes:
            for name, value in copies.items():
                leaves = [leaf for _, leaf in iter_leaves(value, open_attribute)]
                has_array = any(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
                if has_array or (id(module), name) in changed_by_steps:
                    numbers: list[object] = [x if _is_numeric(x) else None for x in leaves]
                    self._statistics.append((module, name, numbers))
        self._attributes = []

    def _migrate_state(self, state: SavedState, version: int) -> None:
        """Earlier versions stored statistics by a module's index in a list of all the modules."""
        modules, statistics = state.pop("_modules"), state["statistics"].items()
        state["statistics"] = [(modules[i], name, numbers) for (i, name), numbers in statistics]
        state |= {"arrays": [], "generator_states": [], "attributes": []}

    def _list_targets(self) -> list[Array]:
        return [variable.x for variable in self.variables] + self._arrays

    def _restore(self, with_attributes: bool) -> None:
        for target, value in zip(self._list_targets(), self.values, strict=True):
            target[...] = value
        for generator, state in self._generator_states:
            generator.bit_generator.state = state
        if not with_attributes:
            return
        copies = {id(module): attributes for module, attributes in self._attributes}
        for module, name in self.find_changed_attributes():
            if name in copies[id(module)]:
                set_attribute(module, name, copy_attribute(copies[id(module)][name]))
            else:
                object.__delattr__(module, name)
        for statistic in self._statistics:
            _restore_statistic(*statistic)


def _restore_statistic(module: Module, name: str, numbers: list[object]) -> None:
    """Restore the numbers in an attribute, unless its length has changed, as a log's does."""
    value = get_module_attributes(module).get(name, ())
    leaves = list(iter_leaves(value, open_attribute))
    if len(leaves) != len(numbers):
        return
    changes = {
        path: copy_attribute(number)
        for (path, leaf), number in zip(leaves, numbers, strict=True)
        if number is not None and not are_leaves_equal(number, leaf)
    }
    if changes:
        set_attribute(module, name, replace_subtrees(value, changes, open_attribute))


def open_attribute(value: object) -> TreeNode | None:
    """Open a state, or a container that is not too long to be copied."""
    is_too_long = isinstance(value, list | tuple | dict) and len(value) > _MAX_CONTAINER_LENGTH
    return None if is_too_long else open_container(value)


def copy_attribute(value: object) -> Any:
    """Return a copy of the containers, states and arrays in `value`. Other objects are shared."""
    return map_leaves(copy_small_array, value, open_attribute)


def copy_small_array(value: Any) -> Any:
    """Return a copy of `value` if it is an array of at most `_MAX_ARRAY_BYTES`, else `value`."""
    return value.copy() if _is_small_array(value) else value


def are_trees_equal(left: object, right: object) -> bool:
    """Return whether two attribute values have the same structure and equal leaves."""
    return find_difference(left, right, are_leaves_equal, open_attribute) is None


def are_leaves_equal(left: Any, right: Any) -> bool:
    """Return whether two objects are identical, or are equal numbers, strings or small arrays."""
    if left is right or type(left) is not type(right):
        return left is right
    if isinstance(left, int | float | str | np.generic):
        return repr(left) == repr(right)  # unlike ==, this holds for NaN
    if not (_is_small_array(left) and _is_small_array(right)):
        return False
    return (left.shape, left.dtype, left.tobytes()) == (right.shape, right.dtype, right.tobytes())


def _is_numeric(value: object) -> bool:
    return type(value) in (int, float) or isinstance(value, np.number) or _is_small_array(value)


def _is_small_array(value: object) -> bool:
    return type(value) is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES
