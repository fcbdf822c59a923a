"""Deep copies that include what a function captures.

`copy.deepcopy` returns a function unchanged, so in a copied layer `lambda x: x @ self.W` would
still read the original's weights, and the output would not depend on the weights being checked.
"""

import contextlib
import copy
import functools
from collections.abc import Mapping
from types import BuiltinMethodType, CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from .._common import tree
from .._common.tree import Attribute, Path, TreeNode
from ..modules import State

type Memo = dict[int, Any]  # maps the id of an original to its copy, as in `copy.deepcopy`


def open_node(value: object) -> TreeNode | None:
    """Extend `tree.open_node` to open a State or a Param with all of its attributes."""
    return tree.open_object(value) if isinstance(value, State) else tree.open_node(value)


def get_captured_values(value: object) -> dict[str, object]:
    """Return, by name, the objects that a closure, partial or bound built-in method captures."""
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, BuiltinMethodType):
        is_bound = not isinstance(value.__self__, ModuleType | type | None)
        return {"__self__": value.__self__} if is_bound else {}
    if not isinstance(value, FunctionType):
        return {}
    code = value.__code__
    parameter_names = code.co_varnames[: code.co_argcount]
    captured = dict(zip(parameter_names[::-1], (value.__defaults__ or ())[::-1], strict=False))
    for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            captured[name] = cell.cell_contents
    return captured | (value.__kwdefaults__ or {})


def open_captured_values(value: object) -> TreeNode | None:
    """Open a callable as the values that it captures. The node is for reading only."""
    children: tree.Children = {Attribute(k): v for k, v in get_captured_values(value).items()}
    return TreeNode(children, lambda _: value) if children else None


def find_closures(root: object) -> dict[Path, Any]:
    """Return by path the callables inside `root` that capture values."""

    def open_unless_closure(value: object) -> TreeNode | None:
        return None if get_captured_values(value) else open_node(value)

    leaves = tree.iter_leaves(root, open_unless_closure, once=True)
    return {path: leaf for path, leaf in leaves if get_captured_values(leaf)}


def copy_deep(root: object, memo: Memo | None = None) -> Any:
    """Return a deep copy of `root` whose closures refer to the copied objects."""
    memo = {} if memo is None else memo
    if id(root) in memo:
        return memo[id(root)]
    if get_captured_values(root):
        return _copy_closure(root, memo)
    clone = copy.deepcopy(root, memo)
    copies = {path: _copy_closure(closure, memo) for path, closure in find_closures(root).items()}
    memo[id(root)] = _replace_in_copy(clone, copies, memo)
    return memo[id(root)]


def copy_with_replacements(root: object, replacements: Mapping[Path, tuple[object, object]]) -> Any:
    """Return a deep copy of `root` with some leaves replaced, given as (original, new) by path.

    An array is replaced wherever `root` refers to it, and a scalar at its path only.
    """
    memo = {id(old): new for old, new in replacements.values() if not np.isscalar(old)}
    scalars = {path: new for path, (old, new) in replacements.items() if np.isscalar(old)}
    return _replace_in_copy(copy_deep(root, memo), scalars, memo)


def _replace_in_copy(clone: object, changes: Mapping[Path, object], memo: Memo) -> Any:
    """Apply `changes` in place, except inside objects that `clone` shares with its original."""
    copy_ids = set(map(id, memo.values())) if changes else set()

    def open_unless_shared(value: object) -> TreeNode | None:
        node = open_node(value)
        return None if node and node.assign and id(value) not in copy_ids else node

    return tree.replace_subtrees(clone, changes, open_unless_shared, in_place=True)


def _copy_closure(closure: Any, memo: Memo) -> object:
    if isinstance(closure, BuiltinMethodType):
        return getattr(_copy_or_share(closure.__self__, memo), closure.__name__)
    if isinstance(closure, functools.partial):
        function, args, keywords = (
            _copy_or_share(value, memo) for value in get_captured_values(closure).values()
        )
        result = type(closure)(function, *args, **keywords)
        vars(result).update(vars(closure))
        return result
    return memo.get(id(closure)) or _copy_function(closure, memo)


def _copy_function(function: FunctionType, memo: Memo) -> FunctionType:
    """Copy a function with its cells and defaults. Functions that share a cell share its copy."""
    old_cells = function.__closure__ or ()
    unvisited_cells = [cell for cell in old_cells if id(cell) not in memo]
    cells = tuple(memo.setdefault(id(cell), CellType()) for cell in old_cells)
    result = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    result.__qualname__ = function.__qualname__
    vars(result).update(vars(function))
    memo[id(function)] = result
    for cell in unvisited_cells:
        with contextlib.suppress(ValueError):  # the cell is empty
            memo[id(cell)].cell_contents = _copy_or_share(cell.cell_contents, memo)
    result.__defaults__ = tuple(_copy_or_share(v, memo) for v in function.__defaults__ or ())
    keyword_defaults = function.__kwdefaults__ or {}
    result.__kwdefaults__ = {k: _copy_or_share(v, memo) for k, v in keyword_defaults.items()}
    return result


def _copy_or_share(value: object, memo: Memo) -> Any:
    """Return a copy of a captured value, or the value itself if uncopyable, like an open file."""
    if type(value) is object:  # a sentinel, which is compared by identity
        return memo.get(id(value), value)
    memo_size = len(memo)
    try:
        return copy_deep(value, memo)
    except Exception:
        while len(memo) > memo_size:  # discard the incomplete copies
            memo.popitem()
        return value
