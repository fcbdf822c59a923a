"""Collects guards with their access paths, and guards the contents of arrays and containers."""

import functools
import types
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from .._common.tree import iter_leaves, open_container
from ..engine import Unreplayable
from ..modules import State
from ..modules.variables import Variable
from . import guards, purity
from .guards import ABSENT, Guard, Slot

type Names = tuple[str, ...]

_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # new in Python 3.15
_MAX_ARRAY_BYTES = 1 << 24
_MAX_ITEM_COUNT = 10_000  # maximum number of items in one guarded container
_MAX_GUARD_COUNT = 200_000
_BYTES_PER_ITEM = 100  # the size of an array that takes as long to check as one container item


class AccessPath(NamedTuple):
    """An access path, such as `Dropout.rate`."""

    path: str
    location: str = ""  # the file and line of the user code that reads it
    slot: Slot | None = None  # the module attribute that contains the value
    holder: str = ""  # a description of the first helper object on the path

    def extend(self, suffix: str) -> AccessPath:
        """Return the access path of a component of this value, such as an item."""
        return AccessPath(self.path + suffix, self.location, self.slot, self.holder)

    def restart(self, path: str, location: str = "") -> AccessPath:
        """Return the access path of a separately named value that is reachable from this path."""
        return AccessPath(path, location or self.location, None, self.holder)

    def describe(self, value: object) -> str:
        """Return the path, the type of `value` and the location, for a message."""
        cls = type(value)
        type_name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
        location = self.location and f", read at {self.location}"
        return f"`{self.path}` (type {type_name}{location})"

    def make_error(self, value: object, cause: str = "") -> Unreplayable:
        """Return the error for a `value` that cannot be guarded."""
        subject = self.describe(value)
        cause = f", because {cause}" if cause else " against mutation"
        holder = (
            f"; the value is reached through {self.holder}" if self.holder not in subject else ""
        )
        return Unreplayable(f"cannot guard {subject}{cause}{holder}")


class GuardCollector:
    """The base class of `GuardBuilder`, which guards data and does not analyse code."""

    def __init__(self, variables: Collection[Variable]) -> None:
        self.guards: list[Guard] = []
        self.visited: dict[int, tuple[object, AccessPath]] = {}
        # Slots whose contents have a second access path.
        self.aliased_slots: set[tuple[int, str]] = set()
        self.costs: list[tuple[int, AccessPath, object]] = []  # the bytes to check in each value
        # Errors that are discarded if their slot is a scratch attribute.
        self.deferred_errors: list[tuple[Slot | None, Exception]] = []
        self.is_arithmetic = True
        self._variables = set(variables)
        self._state_generators: list[Guard] = []
        self._view_errors: list[tuple[Slot | None, Exception]] = []
        self._guarded_items: set[tuple[int, str]] = set()
        # Values to visit, each with the chain of attributes that code loads from it.
        self._queue: deque[tuple[object, AccessPath, Names]] = deque()

    def _add_guard(self, guard: Guard, source: AccessPath) -> Any:
        guard.path, guard.location, guard.slot = source.path, source.location, source.slot
        self.guards.append(guard)
        if len(self.guards) > _MAX_GUARD_COUNT:
            raise source.make_error(guard.expected, f"the guard count exceeds {_MAX_GUARD_COUNT:,}")
        return guard.expected

    def _read_item(
        self, namespace: Any, name: str, source: AccessPath, cls: type | None = None
    ) -> Any:
        """Guard `namespace[name]`, and return its value or ABSENT. `cls` owns the namespace."""
        if type(value := namespace.get(name, ABSENT)) is _LAZY_IMPORT:
            try:
                namespace[name] = value.resolve()
            except ImportError as error:
                raise source.make_error(value, f"the import raises {error!r}") from error
        if (id(namespace), name) not in self._guarded_items:
            self._guarded_items.add((id(namespace), name))
            if cls and type(value) is types.FunctionType:  # faster than a lookup in `vars(cls)`
                self._add_guard(guards.guard_attribute(cls, name), source)
            else:
                self._add_guard(guards.guard_item(namespace, name), source)
        return namespace.get(name, ABSENT)

    def _mark_visited(self, value: object, source: AccessPath) -> bool:
        """Record an access path to `value`, and return whether `value` had no earlier path."""
        if id(value) not in self.visited:
            self.visited[id(value)] = value, source
            return True
        keys = [slot and slot.key for slot in (source.slot, self.visited[id(value)][1].slot)]
        if keys[0] != keys[1] and isinstance(
            value, (np.ndarray, State, *guards.MUTABLE_CONTAINERS)
        ):
            self.aliased_slots.update(filter(None, keys))
        return False

    def _visit_contents(self, value: Any, source: AccessPath) -> None:
        """Guard the state that `value` has besides its attributes."""
        if isinstance(value, Variable):
            if value not in self._variables:
                raise source.make_error(value, "the variable is not among the machine's variables")
            source = source.restart(source.path)
            self._add_guard(guards.guard_attribute(value, "_x"), source)
            self._add_guard(guards.guard_attribute(value, "frozen"), source.extend(".frozen"))
        elif isinstance(value, State):
            self._visit_members(functools.partial(_list_state_leaves, value), source)
            if value.mode.rng and not value.calls:  # an output state has the generator of the pass
                self._state_generators.append(guards.guard_generator(value.mode.rng))
                self._add_guard(self._state_generators[-1], source.extend(".rng"))
        elif isinstance(value, guards.CONTAINERS):
            self._visit_container(value, source)
        elif type(value) in guards.ARRAYS:
            self._visit_array(value, source)
        elif type(value) in guards.GENERATORS:
            self.is_arithmetic = False
            self._add_guard(guards.guard_generator(value), source.restart(source.path))

    def _visit_members(self, list_members: Callable[[], list[object]], source: AccessPath) -> None:
        self._add_guard(guards.guard_identities(list_members), source)
        self._queue += [(member, source, ()) for member in list_members()]

    def _visit_array(self, array: np.ndarray, source: AccessPath) -> None:
        self.is_arithmetic = False
        buffers = (buffer for v in self._variables for buffer in (v._x, v._dx))
        if array.dtype.hasobject:
            raise source.make_error(array, "the array's dtype is object")
        if any(type(b) is np.ndarray and np.may_share_memory(array, b) for b in buffers):
            error = source.make_error(array, "the array is a view of a parameter's array")
            self._view_errors.append((source.slot, error))
        elif array.nbytes > _MAX_ARRAY_BYTES:
            cause = f"the array is too large ({array.nbytes:,} bytes); store it in a Buffer"
            self.deferred_errors.append((source.slot, source.make_error(array, cause)))
        else:
            self.costs.append((array.nbytes, source, array))
            self._add_guard(guards.guard_array(array), source)

    def _visit_array_bases(self) -> None:
        for value, source in self.visited.values():
            base = value.base if isinstance(value, np.ndarray) else None
            if id(base) not in self.visited and not purity.is_constant(base):
                self._queue.append((base, source.extend(".base"), ()))

    def _visit_container(self, container: Any, source: AccessPath) -> None:
        base: Any = next(cls for cls in guards.CONTAINERS if isinstance(container, cls))
        if (length := base.__len__(container)) > _MAX_ITEM_COUNT:
            raise source.make_error(
                container,
                f"the container has too many items ({length:,}); the limit is {_MAX_ITEM_COUNT:,}",
            )
        if base in guards.MUTABLE_CONTAINERS:
            self.is_arithmetic = False
            self.costs.append((_BYTES_PER_ITEM * length, source, container))
            self._add_guard(guards.guard_container(container, base), source)
        items = (
            base.items(container) if hasattr(base, "items") else enumerate(base.__iter__(container))
        )
        for key, item in items:
            suffix = f"[{key!r}]" if purity.is_constant(key) else "[...]"
            self._queue += [(key, source, ()), (item, source.extend(suffix), ())]


def _list_state_leaves(state: State) -> list[object]:
    return [state.training, *(leaf for _, leaf in iter_leaves(state, open_container))]
