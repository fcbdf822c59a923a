"""Inspection of a module's attributes: its children, its variables and what `fprop` assigns."""

import functools
import itertools
from collections import deque
from collections.abc import Mapping
from types import ModuleType, NoneType
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from .._common.tree import Attribute, get_slot_names, open_container
from .state import State
from .variables import Variable

_SAMPLE_SIZE = 32  # the number of elements of an array or a container that a summary covers
_MAX_SUMMARY_DEPTH = 3
# `Module` declares these slots.
_INTERNAL_SLOTS = frozenset({"_arguments", "_construction", "_usage"})
_COMMON_LEAF_TYPES = frozenset({NoneType, bool, int, float, str, np.ndarray})
_UNSUMMARISED_TYPES = (Variable, ModuleType, NpzFile)
_NUMBER_TYPES = (int, float, np.generic)

# An `NpzFile` is a leaf, because accessing its items reads from disk.
open_container.register(NpzFile, lambda archive: None)


def get_module_attributes(module: object) -> dict[str, Any]:
    """Return the attributes of `module`, without the internal slots. Do not modify the result."""
    attributes = getattr(module, "__dict__", {})
    if not (names := _get_subclass_slot_names(type(module))):
        return attributes
    return {name: getattr(module, name) for name in names if hasattr(module, name)} | attributes


@functools.lru_cache(maxsize=1024)
def _get_subclass_slot_names(cls: type) -> tuple[str, ...]:
    return tuple(name for name in get_slot_names(cls) if name not in _INTERNAL_SLOTS)


def find_members[Member](
    module: object, classes: tuple[type[Member], ...]
) -> list[tuple[str, Member]]:
    """Return `(path, value)` for each instance of `classes` in the attributes of `module`.

    The search includes nested containers, but not states or the attributes of other objects.
    """
    found: list[tuple[str, Member]] = []
    for name, value in get_module_attributes(module).items():
        if isinstance(value, classes):
            found.append((name, value))
        elif type(value) not in _COMMON_LEAF_TYPES:
            _search_container(name, value, classes, found, ())
    return found


def _search_container(
    path: str, container: object, classes: tuple[type, ...], found: list, ancestors: tuple[int, ...]
) -> None:
    """Append the matches in `container` to `found`. `ancestors` has the enclosing objects' ids."""
    if isinstance(container, State) or id(container) in ancestors:
        return
    if (node := open_container(container)) is None:
        return
    for key, child in node.children.items():
        if type(child) in _COMMON_LEAF_TYPES:
            continue
        child_path = f"{path}.{key}" if type(key) is Attribute else f"{path}[{key!r}]"
        if isinstance(child, classes):
            found.append((child_path, child))
        else:
            _search_container(child_path, child, classes, found, (*ancestors, id(container)))


def summarise_attributes(module: object) -> dict[str, object]:
    """Return, for each attribute, a small value that changes if `fprop` overwrites it."""
    if getattr(module, "is_stateless", False):
        return {}
    attributes = get_module_attributes(module)
    return {name: _summarise_value(value, _MAX_SUMMARY_DEPTH) for name, value in attributes.items()}


def _summarise_value(value: Any, depth: int) -> object:
    """Sample `value`. This runs before every first `fprop`, so it never copies a container."""
    if value is None or type(value) is str:
        return 0, []  # the summary of any object without elements or attributes
    if isinstance(value, _UNSUMMARISED_TYPES) or callable(value) or not depth:
        return None
    if isinstance(value, _NUMBER_TYPES):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.flat[:: value.size // _SAMPLE_SIZE + 1].tobytes()
    if isinstance(value, State):
        return _summarise_value(value._x, depth)
    if hasattr(value, "__array_function__"):
        return id(value)
    if not isinstance(value, list | tuple | deque):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    sample = itertools.islice(value, _SAMPLE_SIZE)
    return len(value), [_summarise_value(element, depth - 1) for element in sample]
