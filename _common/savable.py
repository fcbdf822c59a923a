"""Explicit, versioned object state, which saved files and pickles both use."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from .origin import is_builtin
from .tree import get_slot_names, set_attribute

#: The version of saved files and pickles. Versions 1 and 2 stored raw attribute names.
STATE_VERSION = 3
_LAST_RAW_VERSION = 2
_VERSION_KEY = "<version>"
_ESCAPE = "."  # prefixes an undeclared attribute whose name is also a declared key

type SavedState = dict[str, Any]


class Savable:
    """The base class of objects that are saved and pickled through a dictionary of state.

    The declarations of a class add to those of its bases. An undeclared attribute, such as one of
    a user-defined subclass, is saved under its own name. An undeclared slot of a built-in class is
    not saved. A subclass that declares `__slots__` must list `"__dict__"` if it needs one.
    """

    __slots__ = ()

    #: Each element is an attribute name, or a pair `(state key, attribute name)`.
    _saved_fields: ClassVar[tuple[str | tuple[str, str], ...]] = ()
    #: Pairs `(state key, attribute name in versions 1 and 2)`, where the two differ.
    _legacy_fields: ClassVar[tuple[tuple[str, str], ...]] = ()
    #: The class name in saved files, if the class has been renamed. It is not inherited.
    _saved_name: ClassVar[str]

    def _migrate_state(self, state: SavedState, version: int) -> None:
        """Update, in place, a `state` from an earlier `version`. Call the base method first."""

    def __getstate__(self) -> SavedState:
        return get_state(self) | {_VERSION_KEY: STATE_VERSION}

    def __setstate__(self, state: SavedState | tuple[SavedState | None, SavedState]) -> None:
        if isinstance(state, tuple):  # Python's default state: the `__dict__`, then the slots
            state = (state[0] or {}) | state[1]
        state = dict(state)
        set_state(self, state, state.pop(_VERSION_KEY, _LAST_RAW_VERSION))


class Schema(NamedTuple):
    """The merged declarations of a class and its bases."""

    attribute_by_key: dict[str, str]
    key_by_attribute: dict[str, str]
    key_by_legacy_name: dict[str, str]
    saved_slots: tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def get_schema(cls: type) -> Schema:
    """Return the schema of a subclass of `Savable`."""
    attribute_by_key, key_by_legacy_name, builtin_slots = {}, {}, set()
    for base in reversed(cls.__mro__):
        for field in vars(base).get("_saved_fields", ()):
            key, attribute = (field, field) if isinstance(field, str) else field
            attribute_by_key[key] = attribute
        for key, name in vars(base).get("_legacy_fields", ()):
            key_by_legacy_name |= {name: key}
            key_by_legacy_name.setdefault(key, _ESCAPE + key)
        if is_builtin(base):
            builtin_slots.update(vars(base).get("__slots__", ()))
    transient_slots = builtin_slots - set(attribute_by_key.values())
    escaped_keys = {key: _ESCAPE + key for key in attribute_by_key}
    return Schema(
        attribute_by_key,
        escaped_keys | {attribute: key for key, attribute in attribute_by_key.items()},
        key_by_legacy_name,
        tuple(name for name in get_slot_names(cls) if name not in transient_slots),
    )


def get_state(obj: Savable) -> SavedState:
    """Return the state of `obj`, in attribute order, which is the order of a module's params."""
    schema = get_schema(type(obj))
    slots = {name: getattr(obj, name) for name in schema.saved_slots if hasattr(obj, name)}
    attributes = slots | getattr(obj, "__dict__", {})
    return {schema.key_by_attribute.get(name, name): value for name, value in attributes.items()}


def set_state(obj: Savable, state: Mapping[str, Any], version: int = STATE_VERSION) -> None:
    """Migrate `state` from `version`, and assign it to `obj` in order, bypassing `__setattr__`."""
    attribute_by_key = get_schema(type(obj)).attribute_by_key
    if version < STATE_VERSION:
        state = {get_current_key(type(obj), key, version): value for key, value in state.items()}
        obj._migrate_state(state, version)
    attributes = getattr(obj, "__dict__", {})
    for key, value in state.items():
        name = attribute_by_key.get(key) or key.removeprefix(_ESCAPE)
        attributes.pop(name, None)
        set_attribute(obj, name, value)


def get_current_key(cls: type, key: str, version: int) -> str:
    """Return the state key that corresponds to `key` of an instance saved in `version`."""
    return get_schema(cls).key_by_legacy_name.get(key, key) if version <= _LAST_RAW_VERSION else key
