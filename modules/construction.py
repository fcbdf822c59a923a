"""A record of the result of a module's constructor, so that `save` need not run it again.

`load` runs the constructor and then assigns the saved attributes. An *opaque* attribute, such as a
function or a helper object, has no representation in a file, so only the constructor can supply
it. `save` accepts one only if its checksum still equals the one in the record.
"""

import builtins
import contextlib
import functools
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .._common.origin import is_builtin
from .._common.savable import Savable, SavedState, get_schema, get_state
from .._common.tree import (
    Attribute,
    Children,
    Path,
    TreeNode,
    format_path,
    iter_leaves,
    map_leaves,
    open_container,
)
from .opaque import PRIMITIVE_TYPES, describe_value, is_numeric, open_opaque
from .state import State
from .variables import Param, Variable

#: The containers that a file stores item by item, by their node key. Named tuples are stored too.
SEQUENCE_TYPES: dict[str, type] = {"list": list, "tuple": tuple, "deque": deque}
MAPPING_TYPES: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "proxy": MappingProxyType}
if hasattr(builtins, "frozendict"):
    MAPPING_TYPES["frozendict"] = vars(builtins)["frozendict"]
_CONTAINER_TYPES = frozenset([*SEQUENCE_TYPES.values(), *MAPPING_TYPES.values()])
_SIMPLE_KEY_TYPES = (*PRIMITIVE_TYPES, Enum, np.generic, np.dtype, tuple, Savable)
ARGUMENTS = Attribute("arguments")

#: By path: the checksum of an opaque value, or the class name and state keys of a module or state.
type ConstructionRecord = dict[str, int | tuple[str, list[str]]]


def install_recorder(cls: type, base: type) -> None:
    """Wrap the user-defined `__init__` of `cls`, a subclass of `base`, to record its result."""
    constructor = cls.__init__
    if is_builtin(constructor):  # a built-in constructor, or the wrapper below
        return

    @functools.wraps(constructor)
    def run_constructor(self: Any, *args: object, **kwargs: object) -> None:
        constructor(self, *args, **kwargs)
        # Only the outermost constructor records, because subclass constructors finish later.
        if type(self).__init__ is run_constructor:
            record_construction(self)

    owner = next(ancestor for ancestor in cls.__mro__ if "__init__" in vars(ancestor))
    (owner if issubclass(owner, base) else cls).__init__ = run_constructor


def record_construction(module: Savable) -> None:
    """Store the current structure of `module` as the result of its constructor."""
    record: ConstructionRecord = {}
    graph = ModuleGraph(module)
    for path, value in graph.values:
        if path[:1] == (ARGUMENTS,):  # the arguments existed before the constructor ran
            continue
        if is_module_or_state(value):
            record[format_path(path)] = type(value).__name__, list(get_saved_attributes(value))
        elif not is_numeric(value) and open_saved(value) is None:
            with contextlib.suppress(Exception):  # `save` rejects a value that has no checksum
                record[format_path(path)] = graph.inspect_opaque(value).checksum
    object.__setattr__(module, "_construction", record)


def copy_containers[Value](value: Value) -> Value:
    """Copy nested lists, tuples and dictionaries, and share every other object."""

    def open_builtin(node: object) -> TreeNode | None:
        return open_container(node) if type(node) in _CONTAINER_TYPES else None

    return map_leaves(lambda leaf: leaf, value, open_builtin)


class OpaqueContents(NamedTuple):
    """The result of inspecting an opaque value."""

    checksum: int
    parts: list[tuple[Path, object]]  # the value's nodes and leaves, with their relative paths
    # The modules and states that the value references, with their paths in the owning module.
    references: list[tuple[Path, object]]


class ModuleGraph:
    """Every object that a file stores, or leaves to the constructor, below one module."""

    def __init__(self, module: object) -> None:
        self.values = list(iter_values(module, open_saved))
        # `load` restores these objects in place, so a closure may refer to them while they change.
        self._restored: dict[int, tuple[Path, object]] = {}
        for path, value in self.values:
            is_argument = path[:1] == (ARGUMENTS,)
            if is_module_or_state(value) or (is_argument and _is_array_or_generator(value)):
                self._restored.setdefault(id(value), (path, value))
            if isinstance(value, Variable):
                self._restored.setdefault(id(value.x), (path, value))

    def inspect_opaque(self, root: object) -> OpaqueContents:
        """Traverse an opaque value. Raises if it contains an object that cannot be inspected."""
        checksum, parts, references = 0, [], []
        for path, value in iter_values(root, self._open_unless_restored):
            if reference := self._find_reference(value):
                references.append(reference)
                description = format_path(reference[0]).encode()
            else:
                description = describe_value(value)
                parts.append((path, value))
            checksum = zlib.crc32(description, zlib.crc32(repr(path).encode(), checksum))
        return OpaqueContents(checksum, parts, references)

    def _find_reference(self, value: object) -> tuple[Path, object] | None:
        base = value.base if isinstance(value, np.ndarray) else None
        return self._restored.get(id(value)) or self._restored.get(id(base))

    def _open_unless_restored(self, value: object) -> TreeNode | None:
        return None if self._find_reference(value) else open_opaque(value)


def get_saved_attributes(obj: Savable) -> SavedState:
    """Return the state of `obj`, without the fields that `Module` or a built-in state declares."""
    excluded = ()
    if isinstance(obj, State):
        excluded = get_schema(Param).attribute_by_key
    elif is_module_or_state(obj):
        excluded = "arguments", "usage", "construction"
    return {key: value for key, value in get_state(obj).items() if key not in excluded}


def is_module_or_state(value: object) -> bool:
    """Return whether `value` is a `Module`, which this file cannot import, or a `State`."""
    return isinstance(value, State) or (isinstance(value, Savable) and hasattr(value, "_usage"))


def open_saved(value: Any) -> TreeNode | None:
    """Open a value that a file stores part by part. The node omits primitives and is read-only."""
    if is_module_or_state(value):
        children = {} if isinstance(value, State) else {ARGUMENTS: value._arguments}
        children |= {Attribute(key): child for key, child in get_saved_attributes(value).items()}
    elif isinstance(value, np.ndarray) and value.dtype == object:
        children = dict(enumerate(value.flat))
    elif type(value) in _CONTAINER_TYPES or is_named_tuple(value):
        children = value if isinstance(value, Mapping) else dict(enumerate(value))
        if children is value and not all(isinstance(key, _SIMPLE_KEY_TYPES) for key in value):
            return None
    else:
        return None
    objects: Children = {
        key: child for key, child in children.items() if type(child) not in PRIMITIVE_TYPES
    }
    return TreeNode(objects, lambda children: value)


def is_named_tuple(value: object) -> bool:
    """Return whether `value` is a named tuple with no additional attributes."""
    has_fields = isinstance(value, tuple) and hasattr(value, "_fields")
    return has_fields and not getattr(value, "__dict__", None)


class _NodeLeaf(NamedTuple):
    """A leaf that represents an inner node."""

    node: object


def iter_values(
    root: object, opener: Callable[[Any], TreeNode | None]
) -> Iterator[tuple[Path, Any]]:
    """Yield the inner nodes and the leaves of `root` in preorder, each node at its first path."""

    def open_with_self(value: object) -> TreeNode | None:
        node = None if isinstance(value, _NodeLeaf) else opener(value)
        return node and node._replace(children={_NodeLeaf: _NodeLeaf(value)} | node.children)

    for path, leaf in iter_leaves(root, open_with_self, once=True):
        yield (path[:-1], leaf.node) if isinstance(leaf, _NodeLeaf) else (path, leaf)


def _is_array_or_generator(value: object) -> bool:
    return isinstance(value, np.ndarray | np.random.Generator)
