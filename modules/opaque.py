"""Inspection of functions and helper objects, through their closures or their pickling protocol."""

import _thread
import contextlib
import copy
import copyreg
import io
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._common.tree import Children, TreeNode, open_container
from .protocol import Usage
from .state import State

PRIMITIVE_TYPES = (types.NoneType, bool, int, float, str)
# Files and locks contain no model state.
_RESOURCE_TYPES = (io.IOBase, _thread.LockType, _thread.RLock)
_LEAF_TYPES = (*_RESOURCE_TYPES, bytes, set, frozenset, type, types.ModuleType, Usage)
_CONTAINER_TYPES = (list, tuple, dict, types.MappingProxyType)
_MAX_OPTION_LENGTH = 16
#: The key of an object's reconstruction function, which is a library's implementation detail.
REDUCER_KEY = "reducer"


def is_stored(value: object) -> bool:
    """Return whether a file stores this leaf of an opaque value.

    A short string may select behaviour. A long one is omitted, because it may be a credential.
    """
    return is_numeric(value) or (type(value) is str and len(value) <= _MAX_OPTION_LENGTH)


def is_numeric(value: object) -> bool:
    """Return whether `value` is a number or an array of a numeric dtype."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biufc"
    return type(value) in (bool, int, float, complex)


def open_opaque(value: Any) -> TreeNode | None:
    """Open any object. Its keys are strings or integers, and `rebuild` returns a modified copy.

    Raises if the object supports neither introspection nor pickling.
    """
    if type(value) in PRIMITIVE_TYPES or is_numeric(value) or isinstance(value, _LEAF_TYPES):
        return None
    if is_global(value):
        return None
    if isinstance(value, types.FunctionType):
        return _open_function(value)
    if isinstance(value, types.MethodType):
        parts: Children = {"function": value.__func__, "self": value.__self__}
        return TreeNode(parts, lambda children: types.MethodType(*children.values()))
    if type(value) in _CONTAINER_TYPES and (node := open_container(value)):
        labels = [
            repr(key) if type(key) in PRIMITIVE_TYPES else index
            for index, key in enumerate(node.children)
        ]
        return TreeNode(
            dict(zip(labels, node.children.values(), strict=True)),
            lambda children: node.rebuild(dict(zip(node.children, children.values(), strict=True))),
        )
    return _open_reduce_tuple(value)


def describe_value(value: Any) -> bytes:
    """Return bytes that identify `value`, apart from its children, in any process."""
    if isinstance(value, np.ndarray) and is_numeric(value):
        return repr((value.shape, value.dtype)).encode() + value.tobytes()
    description: object = type(value).__name__
    if type(value) in (*PRIMITIVE_TYPES, bytes) or is_numeric(value):
        description = value
    elif isinstance(value, set | frozenset):
        description = sorted(map(repr, value))
    elif isinstance(value, type | types.ModuleType) or is_global(value):
        description = [getattr(value, name, None) for name in ("__module__", "__name__")]
    elif isinstance(value, types.FunctionType):  # the positions distinguish lambdas on one line
        description = value.__code__.co_qualname, list(value.__code__.co_positions())
    return ascii(description).encode()


def get_closure(function: types.FunctionType) -> dict[str, object]:
    """Return the assigned variables that `function` has captured, by name."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty closure cell raises ValueError
            variables[name] = cell.cell_contents
    return variables


def is_global(value: object) -> bool:
    """Return whether `value` is a global of its Python module, under its own name."""
    name, module_name = getattr(value, "__name__", None), getattr(value, "__module__", None)
    if not (isinstance(name, str) and isinstance(module_name, str)):
        return False
    return getattr(sys.modules.get(module_name), name, None) is value


def _open_function(function: types.FunctionType) -> TreeNode:
    def rebuild(children: Children) -> object:
        closure = children["closure"]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        result = types.FunctionType(
            function.__code__,
            function.__globals__,
            argdefs=children["defaults"],
            closure=tuple(
                types.CellType(closure[name]) if name in closure else cell for name, cell in cells
            ),
            kwdefaults=children["keywords"],
        )
        vars(result).update(children["attributes"])
        return result

    children: Children = {"closure": get_closure(function), "attributes": vars(function)}
    children |= {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
    return TreeNode(children, rebuild)


def _open_reduce_tuple(value: Any) -> TreeNode:
    """Open an object as the tuple that its `__reduce_ex__` returns."""
    # A state's value excludes its gradients and call records.
    if isinstance(value, State):
        value = copy.copy(value)
        value._dx, value._ddx, value.saved, value.calls = None, None, None, {}
    reducer = copyreg.dispatch_table.get(type(value))
    reduction = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduction, str):  # an object that pickles by name, such as a cached function
        children: Children = {"name": reduction, "wrapped": getattr(value, "__wrapped__", None)}
        return TreeNode(children, lambda children: value)
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduction]
    children = {index or REDUCER_KEY: part for index, part in enumerate(parts)}
    return TreeNode(children, lambda children: copy.copy(_Reduction(children)))


class _Reduction:
    """`copy.copy` of this object builds the object that `parts` describe."""

    def __init__(self, parts: Children) -> None:
        self._parts = tuple(parts.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return self._parts
