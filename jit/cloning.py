"""Clones of a function and its modules, for tracing and auditing.

Tracers are never stored in an original module, variable or state, so tracing is thread-safe.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from .._common.tree import (
    Children,
    TreeNode,
    copy_shallow,
    map_leaves,
    open_node,
    open_object,
)
from ..modules import Module
from ..modules.attributes import get_module_attributes
from ..modules.snapshot import open_attribute
from ..modules.variables import Variable
from .guard_set import GuardSet
from .traceable import Traceable


class Clone:
    """A copy of `function` and its modules. The persistent arrays are shared, not copied.

    `copy_leaf` is applied to every other value in the modules' attributes. With `guards`, all the
    functions and helper objects under guard are copied too, which is slower and is needed only
    for code that reaches a variable through a closure, a global or a helper object.
    """

    def __init__(
        self,
        function: Traceable,
        copy_leaf: Callable[[Any], object] = lambda leaf: leaf,
        guards: GuardSet | None = None,
    ) -> None:
        self._guards = guards
        self._copies: dict[int, Any] = {id(function.states): {}}
        self._copies |= {id(array): array for array in function.list_arrays()}
        for variable in function.variables:
            clone = self._copies[id(variable)] = copy_shallow(variable)
            clone._dx = clone._ddx = None
        #: The original modules, in the order in which they were found.
        self.modules: list[Module] = []
        self.function: Traceable = map_leaves(copy_leaf, function, self._open, self._copies)
        if guards:
            self._override_methods(copy_leaf)
        originals = *self.modules, *function.variables
        self._originals = {id(self.get_copy(original)): original for original in originals}

    def get_copy[Value](self, original: Value) -> Value:
        """Return the copy of a module or a variable, or `original` if no copy exists."""
        return self._copies.get(id(original), original)

    def get_original[Value](self, clone: Value) -> Value:
        """Return the original of a copied module or variable, or `clone` if it is not a copy."""
        return self._originals.get(id(clone), clone)  # pyright: ignore[reportReturnType]

    def _open(self, value: object) -> TreeNode | None:
        if isinstance(value, Module):
            self.modules.append(value)
            return open_object(value, get_module_attributes(value))
        if isinstance(value, Traceable):
            return open_object(value)
        if (node := open_attribute(value)) or isinstance(value, Variable):
            return node
        if self._guards and self._guards.can_reach(value):
            return _open_callable(value) or open_node(value)
        return None

    def _override_methods(self, copy_leaf: Callable[[Any], object]) -> None:
        """Override each cloned module's methods, rebinding closures and globals to the clones."""
        for module in self.modules:
            clone = self.get_copy(module)
            for name in dir(type(module)):
                method = getattr(type(module), name, None)
                is_method = isinstance(method, types.FunctionType) and not name.startswith("__")
                if is_method and getattr(getattr(clone, name), "__self__", None) is clone:
                    function = map_leaves(copy_leaf, method, self._open, self._copies)
                    vars(clone)[name] = types.MethodType(function, clone)


def _open_callable(value: object) -> TreeNode | None:
    """Open a function, a bound method or a partial function as the objects that it refers to."""
    match value:
        case types.FunctionType():
            return _open_function(value)
        case types.MethodType():
            children: Children = {0: value.__func__, 1: value.__self__}
            return TreeNode(children, lambda new: types.MethodType(*new.values()))
        case functools.partial():
            children = {0: value.func, 1: value.args, 2: value.keywords}
            return TreeNode(children, lambda new: functools.partial(new[0], *new[1], **new[2]))
    return None


def _open_function(function: types.FunctionType) -> TreeNode:
    """The children are the globals by name, the closure cells by index, and the defaults."""
    cells = function.__closure__ or ()
    children: Children = {None: (function.__defaults__, function.__kwdefaults__, vars(function))}
    children |= {index: cell.cell_contents for index, cell in enumerate(cells) if cell != _EMPTY}
    names = _list_names(function.__code__)
    children |= {name: function.__globals__[name] for name in names & function.__globals__.keys()}

    def assign(target: types.FunctionType, new_children: Children) -> None:
        for key, child in new_children.items():
            if key is None:
                target.__defaults__, target.__kwdefaults__, target.__dict__ = child
            elif isinstance(key, int):
                (target.__closure__ or ())[key].cell_contents = child
            else:
                target.__globals__[str(key)] = child

    def rebuild(new_children: Children) -> types.FunctionType:
        closure = tuple(types.CellType() for _ in cells)
        result = types.FunctionType(function.__code__, dict(function.__globals__), closure=closure)
        assign(result, children | new_children)
        return result

    return TreeNode(children, rebuild, assign)


def _list_names(code: types.CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_list_names, nested))


_EMPTY = types.CellType()
