"""Names for the parts of an opaque value, to detect that a constructor chose different parts.

A name depends neither on the body of a function nor on the file that defines it.
"""

import builtins
import inspect
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..._common.tree import iter_leaves, open_container
from ...modules.opaque import PRIMITIVE_TYPES, describe_value, is_global
from .constructor import list_reachable_values


def is_code(value: object) -> bool:
    """Return whether `value` is a function, a class, a Python module or another named global."""
    return isinstance(value, types.FunctionType | type | types.ModuleType) or is_global(value)


def identify_value(value: Any) -> tuple[str, str]:
    """Return a name, and the Python module of a global or the checksum of another function."""
    if isinstance(value, types.FunctionType) and not is_global(value):
        code = value.__code__
        constants = [item for item in code.co_consts if type(item) in PRIMITIVE_TYPES]
        checksum = zlib.crc32(code.co_code + ascii((code.co_names, constants)).encode())
        return _get_function_name(value), str(checksum)
    if is_code(value):
        return value.__name__, str(getattr(value, "__module__", ""))
    if isinstance(value, set | frozenset) and all(type(item) in PRIMITIVE_TYPES for item in value):
        return f"set with checksum {zlib.crc32(describe_value(value))}", ""
    if type(value) is list:
        return f"list of length {len(value)}", ""
    return f"{type(value).__name__} object", ""


def iter_alternatives(current: object, classes: Iterable[type]) -> Iterator[object]:
    """Yield the code that the constructors of `classes` may have chosen instead of `current`.

    Other loaded code is excluded, so that a file cannot select a function such as `os.system`.
    """
    if isinstance(current, types.FunctionType) and not current.__defaults__:
        own = current.__code__
        for code in _list_sibling_code(current):
            if (code.co_freevars, code.co_argcount) == (own.co_freevars, own.co_argcount):
                yield types.FunctionType(code, current.__globals__, closure=current.__closure__)
    yield from (value for value in vars(np).values() if isinstance(value, np.ufunc))
    for cls in classes:
        for _, leaf in _iter_entries(dict(enumerate(list_reachable_values(cls))), cls.__module__):
            yield leaf


def _iter_entries(namespace: dict[Any, Any], module_name: str) -> Iterator[tuple[str, object]]:
    """Yield, by path, the code in `namespace` that is in a container or is not imported."""

    def open_builtin(value: object) -> Any:
        return open_container(value) if type(value) in (list, tuple, dict) else None

    entries = {key: value for key, value in namespace.items() if value is not vars(builtins)}
    for path, leaf in iter_leaves(entries, open_builtin, once=True):
        if callable(leaf) and is_code(leaf) and (path[1:] or leaf.__module__ == module_name):
            yield ".".join(map(str, path)), leaf


def _get_function_name(function: types.FunctionType) -> str:
    """Name a top-level lambda by its global, and a nested lambda by its index in its function."""
    code, namespace = function.__code__, function.__globals__
    if code.co_qualname == "<lambda>":
        entries = _iter_entries(namespace, function.__module__)
        return next((path for path, leaf in entries if leaf is function), "<lambda>")
    name = ".".join(code.co_qualname.replace(".<locals>", "").split(".")[-2:])
    siblings = _list_sibling_code(function)
    return f"{name} {siblings.index(code)}" if code in siblings[1:] else name


def _list_sibling_code(function: types.FunctionType) -> list[types.CodeType]:
    """Return the nested code objects that have the qualified name of `function`, in order."""
    qualified_name = function.__code__.co_qualname
    first, *rest = qualified_name.partition(".<locals>")[0].split(".")
    outer = function.__globals__.get(first)
    for name in rest:
        outer = getattr(outer, name, None)
    codes = [getattr(inspect.unwrap(outer), "__code__", None)] if callable(outer) else []
    for code in codes:  # a breadth-first search, which extends the list
        codes += filter(inspect.iscode, code.co_consts if code else ())
    return [code for code in codes if code and code.co_qualname == qualified_name]
