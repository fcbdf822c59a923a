"""Traversal of nested objects. A node gives its children and a function that rebuilds it.

An *opener* decides which values are nodes. `open_container` opens lists, tuples, mappings and the
types that register themselves with it, and `open_node` also opens plain objects. A caller that
needs other leaves passes a custom opener that wraps these functions.
"""

import copy
import enum
import functools
import logging
import random
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple


class Attribute(str):
    """An element of a path that is an attribute name, as opposed to a key or an index."""

    __slots__ = ()


type Path = tuple[Hashable, ...]
type Children = dict[Hashable, Any]
type Opener = Callable[[Any], TreeNode | None]


class TreeNode(NamedTuple):
    """The children of a value, and a function that builds a similar value from other children.

    A mutable node also has `assign(target, children)`, which sets children in place. With it,
    `map_leaves` can copy a structure that contains cycles.
    """

    children: Children
    rebuild: Callable[[Children], Any]
    assign: Callable[[Any, Children], None] | None = None


_CODE_TYPES = (type, types.ModuleType, types.FunctionType, types.MethodType)
_OPAQUE_TYPES = (*_CODE_TYPES, enum.Enum, logging.Logger, random.Random)


@functools.singledispatch
def open_container(value: object) -> TreeNode | None:
    """Open a list, a tuple, a mapping or a registered type. Return None for any other value."""
    return None


@open_container.register(list)
@open_container.register(deque)
def _open_list(value: list[object]) -> TreeNode:
    return _make_mutable_node(value, dict(enumerate(value)), _assign_items)


@open_container.register(tuple)
def _open_tuple(value: tuple[object, ...]) -> TreeNode:
    def rebuild(children: Children) -> object:
        if hasattr(value, "_fields"):  # the constructor of a named tuple takes separate arguments
            return tuple.__new__(type(value), children.values())
        return type(value)(children.values())

    return TreeNode(dict(enumerate(value)), rebuild)


@open_container.register(Mapping)
def _open_mapping(value: Mapping[Hashable, object]) -> TreeNode:
    if isinstance(value, MutableMapping):
        return _make_mutable_node(value, dict(value), _assign_items)
    is_builtin = type(value).__module__ == "builtins"  # frozendict or MappingProxyType
    return TreeNode(dict(value), type(value) if is_builtin else dict)


def open_object(value: object, attributes: Mapping[str, object] | None = None) -> TreeNode:
    """Open an object as its `attributes`, which default to all of its instance attributes."""
    attributes = get_attributes(value) if attributes is None else attributes
    children: Children = {Attribute(name): child for name, child in attributes.items()}
    return _make_mutable_node(value, children, _assign_attributes)


def open_node(value: object) -> TreeNode | None:
    """Open a container, or any object that has attributes and is neither an array nor code."""
    if (node := open_container(value)) is not None:
        return node
    is_array = hasattr(value, "__array__") or hasattr(value, "tocoo")
    if is_array or isinstance(value, _OPAQUE_TYPES) or not (attributes := get_attributes(value)):
        return None
    return open_object(value, attributes)


def get_attributes(value: object) -> dict[str, Any]:
    """Return the instance attributes of `value`, from its `__slots__` and then its `__dict__`."""
    names = get_slot_names(type(value))
    slots = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return slots | dict(getattr(value, "__dict__", {}))


@functools.lru_cache(maxsize=1024)
def get_slot_names(cls: type) -> tuple[str, ...]:
    """Return the names of the slots that `cls` and its bases declare."""
    return tuple(
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )


def iter_leaves(
    tree: object, opener: Opener = open_node, *, once: bool = False
) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with its path.

    Reference cycles in `tree` are skipped. With `once`, a shared node is traversed only once.
    """
    opened: dict[int, object] = {}

    def visit(path: Path, value: object) -> Iterator[tuple[Path, Any]]:
        node = opener(value)
        if node is None:
            yield path, value
        elif id(value) not in opened:
            opened[id(value)] = value
            for key, child in node.children.items():
                yield from visit((*path, key), child)
            if not once:
                del opened[id(value)]

    return visit((), tree)


def map_leaves(
    function: Callable[[Any], object],
    tree: object,
    opener: Opener = open_node,
    memo: dict[int, Any] | None = None,
) -> Any:
    """Return a copy of `tree` in which each leaf is replaced by `function(leaf)`.

    Objects that are shared within `tree`, cycles included, are shared within the copy. `memo` maps
    the id of an object to its replacement; it may be filled in advance, and is extended.
    """
    memo = {} if memo is None else memo
    visited: list[object] = []  # keeps temporary children alive, so that no id is reused

    def visit(value: object) -> object:
        if id(value) in memo:
            return memo[id(value)]
        visited.append(value)
        node = opener(value)
        if node is None:
            return memo.setdefault(id(value), function(value))
        if node.assign is None:
            children = {key: visit(child) for key, child in node.children.items()}
            return memo.setdefault(id(value), node.rebuild(children))
        result = memo[id(value)] = node.rebuild({})
        node.assign(result, {key: visit(child) for key, child in node.children.items()})
        return result

    return visit(tree)


def replace_subtrees(
    tree: object,
    changes: Mapping[Path, object],
    opener: Opener = open_node,
    *,
    in_place: bool = False,
) -> Any:
    """Return `tree` with new values at some paths.

    Only the nodes on those paths are rebuilt. With `in_place`, the mutable ones are modified.
    """
    if () in changes:
        return changes[()]
    node = opener(tree) if changes else None
    if node is None:
        return tree
    changes_by_key: dict[Hashable, dict[Path, object]] = {}
    for path, value in changes.items():
        changes_by_key.setdefault(path[0], {})[path[1:]] = value
    replaced = {
        key: replace_subtrees(node.children[key], child_changes, opener, in_place=in_place)
        for key, child_changes in changes_by_key.items()
        if key in node.children
    }
    if in_place and node.assign:
        node.assign(tree, replaced)
        return tree
    return node.rebuild(node.children | replaced)


def get_subtree(tree: object, path: Path, opener: Opener = open_node) -> Any:
    """Return the value at `path`, or None if there is no such path."""
    for key in path:
        node = opener(tree)
        tree = node.children.get(key) if node else None
    return tree


def find_difference(
    left: object,
    right: object,
    are_leaves_equal: Callable[[Any, Any], bool],
    opener: Opener = open_node,
) -> Path | None:
    """Return the first path at which two trees differ in structure or in a leaf, or else None."""
    compared: dict[tuple[int, int], object] = {}

    def visit(path: Path, left: object, right: object) -> Path | None:
        if left is right or (id(left), id(right)) in compared:
            return None
        left_node = opener(left) if type(left) is type(right) else None
        right_node = opener(right) if left_node else None
        if left_node is None or right_node is None:
            return None if are_leaves_equal(left, right) else path
        compared[id(left), id(right)] = left, right
        if list(left_node.children) != list(right_node.children):
            return path
        for key, child in left_node.children.items():
            if (difference := visit((*path, key), child, right_node.children[key])) is not None:
                return difference
        return None

    return visit((), left, right)


def format_path(path: Path) -> str:
    """Format a path as a Python expression suffix, such as `.layers[0]['W']`."""
    return "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path)


def _make_mutable_node(
    value: object, children: Children, assign: Callable[[Any, Children], None]
) -> TreeNode:
    def rebuild(new_children: Children) -> object:
        result = copy_shallow(value)
        assign(result, new_children)
        return result

    return TreeNode(children, rebuild, assign)


def copy_shallow[Value](value: Value) -> Value:
    """Return a shallow copy. For a plain Python class, no user-defined or pickling hook runs."""
    cls = type(value)
    if isinstance(value, Mapping) or not _is_pure_python(cls):
        return copy.copy(value)
    result = object.__new__(cls)
    for name, attribute in get_attributes(value).items():
        set_attribute(result, name, attribute)
    return result


def set_attribute(owner: object, name: str, value: object) -> None:
    """Set an instance attribute directly, bypassing `__setattr__` and properties."""
    if name in get_slot_names(type(owner)):
        object.__setattr__(owner, name, value)
    else:
        vars(owner)[name] = value


@functools.lru_cache(maxsize=1024)
def _is_pure_python(cls: type) -> bool:
    """Return whether instances of `cls` keep all their state in attributes."""
    constructors = (vars(base).get("__new__") for base in cls.__mro__[:-1])
    return not any(isinstance(new, types.BuiltinFunctionType) for new in constructors)


def _assign_items(target: Any, children: Children) -> None:
    for key, child in children.items():
        target[key] = child


def _assign_attributes(target: object, children: Children) -> None:
    for name, child in children.items():
        set_attribute(target, str(name), child)
