"""Detection of parameters inside helper objects and closures, which `params()` does not find."""

import contextlib
import gc
import warnings
from collections.abc import Iterator, Mapping
from types import FunctionType

from .._common.origin import is_builtin
from .._common.savable import Savable
from .._common.tree import TreeNode, format_path, iter_leaves, open_node, open_object
from .attributes import get_module_attributes
from .module import Module
from .opaque import get_closure
from .protocol import ModuleError
from .snapshot import open_attribute
from .variables import Param


def check_params_registered(roots: Mapping[str, Module]) -> None:
    """Raise if `roots` refer to a trainable parameter that belongs to no module.

    A parameter of a module outside `roots` causes only a warning: it may be trained elsewhere.
    """
    registered = {id(param) for root in roots.values() for param in root.params()}
    hidden = [
        (label, value)
        for name, root in roots.items()
        for label, value in _iter_referenced_values(name, root)
        if any(not (param.frozen or id(param) in registered) for param in _list_params(value))
    ]
    for label, value in hidden:
        message = (
            f"{label} is inside a helper object or a closure, so params() does not find it and "
            "this trainer cannot update it; store it in an attribute, list, tuple or dictionary "
            "of the module, or freeze it"
        )
        if isinstance(value, Param) and not _has_owner(value):
            raise ModuleError(message)
        warnings.warn(message, stacklevel=2)


def _iter_referenced_values(name: str, root: Module) -> Iterator[tuple[str, Param | Module]]:
    """Yield the leaves of each user-defined module's attributes, with their labels."""
    for module_path, module in root.named_modules().items():
        if is_builtin(type(module)):
            continue
        attributes = open_object(module, get_module_attributes(module)).children
        prefix = f"{name}.{module_path}".rstrip(".")
        # A deeply nested helper object can exceed the recursion limit.
        with contextlib.suppress(RecursionError):
            for path, leaf in iter_leaves(attributes, _open_helper, once=True):
                if isinstance(leaf, Param | Module):
                    yield prefix + format_path(path), leaf


def _open_helper(value: object) -> TreeNode | None:
    if isinstance(value, FunctionType):
        return open_object(value, get_closure(value))
    if isinstance(value, list | tuple | dict):
        return open_attribute(value)
    return None if isinstance(value, Savable) else open_node(value)


def _list_params(value: Param | Module) -> list[Param]:
    return value.params() if isinstance(value, Module) else [value]


def _has_owner(param: Param) -> bool:
    """Return whether any module in the process lists `param`. This scans the whole heap."""
    modules = (obj for obj in gc.get_objects() if issubclass(type(obj), Module))
    return any(param is owned for module in modules for owned in module.params())
