"""The arguments of NumPy code, and the gradients that its backward pass returns for them."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._common import tree
from ..._common.tree import Path, TreeNode
from ...modules.state import Array
from .. import copying
from .common import Leaf, Role, get_epsilon, is_inexact, promote_to_double
from .names import (
    find_gradient_path,
    format_leaf_name,
    get_local_name,
    is_data_name,
    is_possible_target_name,
    resolve_parameter_name,
)


def open_node(value: object) -> TreeNode | None:
    """Open a value as `copying.open_node` does, but treat a list of numbers as an array leaf."""
    if isinstance(value, np.ndarray) or is_list_of_numbers(value):
        return None
    return copying.open_node(value)


def is_list_of_numbers(value: object) -> bool:
    """Return whether `value` is a rectangular, possibly nested, list of numbers."""
    if not isinstance(value, list) or not value:
        return False
    if all(isinstance(item, int | float | complex | np.number) for item in value):
        return True
    return all(map(is_list_of_numbers, value)) and len({np.shape(item) for item in value}) == 1


def as_array(value: Any) -> Array | None:
    """Convert a number or a dense or sparse numeric array to an ndarray, or else return None."""
    if hasattr(value, "tocoo"):
        return value.toarray()
    if isinstance(value, int | float | complex | list) or hasattr(value, "__array__"):
        with contextlib.suppress(TypeError, ValueError):  # a PRNG key or a ragged list raises
            array = np.asarray(value)
            if array.dtype.kind in "iub" or is_inexact(array.dtype):
                return array
    return None


def get_leaf_value(original: Any) -> Array | None:
    """Return the elements to perturb (stored elements only, if sparse) in their original dtype."""
    array = original.tocoo().data if hasattr(original, "tocoo") else as_array(original)
    return None if array is None or array.dtype.kind == "b" else array


def make_leaf(name: int | str, array: Array, role: Role, local_name: str) -> Leaf:
    value = promote_to_double(array) if is_inexact(array.dtype) else array
    return Leaf(name, value, role, local_name, get_epsilon(array.dtype))


def convert_like(original: Any, value: Array, use_original_dtype: bool) -> object:
    """Return a copy of `value` with the type and memory layout of `original`."""
    if hasattr(original, "tocoo"):
        matrix = original.tocoo(copy=True)
        matrix.data = value.astype(original.dtype if use_original_dtype else value.dtype)
        return matrix.asformat(original.format)
    if isinstance(original, int) and value.dtype.kind != "f":
        return original
    dtype = getattr(original, "dtype", None)
    if not (use_original_dtype and isinstance(dtype, np.dtype) and is_inexact(dtype)):
        dtype = value.dtype
    if not isinstance(original, np.ndarray):
        return value.astype(dtype)[()]
    array = np.empty_like(original, dtype)  # some bugs occur only in the original memory order
    array[...] = value
    return array


def convert_gradient(original: Any, gradient: object) -> Array | None:
    """Convert the gradient that a backward pass returned for `original` to an array."""
    if gradient is None:
        return None
    array = as_array(list(gradient) if isinstance(gradient, tuple) else gradient)
    if array is None:
        raise ValueError(
            f"the gradient of an array must be an array or None, not {type(gradient).__name__}"
        )
    if hasattr(original, "tocoo") and array.shape == original.shape:
        pattern = original.tocoo()
        return array[pattern.row, pattern.col]
    return array


def _copy_if_possible(value: object) -> object:
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


class Arguments:
    """Positional and keyword arguments, which may be nested, flattened to a list of leaves."""

    def __init__(
        self, inputs: Sequence[object], keywords: Mapping[str, object], names: list[str]
    ) -> None:
        self.inputs, self.keywords, self.names = inputs, keywords, names
        pytree = {**dict(enumerate(inputs)), **keywords}
        self.originals: dict[Path, object] = {}
        self.leaves: list[Leaf] = []
        for path, original in tree.iter_leaves(pytree, open_node):
            array = get_leaf_value(original)
            if array is not None:
                role = "setting" if isinstance(original, int | float | np.generic) else "input"
                self.originals[path] = original
                local_name = get_local_name(path, names)
                self.leaves.append(make_leaf(format_leaf_name(path), array, role, local_name))
        if all(leaf.role == "setting" for leaf in self.leaves):  # every argument is a scalar
            self.leaves = [replace(leaf, role="input") for leaf in self.leaves]
        self._skeleton = tree.replace_subtrees(pytree, dict.fromkeys(self.originals), open_node)
        # A closure may refer to its owner's arrays, so such an argument is copied as a whole.
        keys = {path[0] for path in self.originals}
        self._with_closures = {k: pytree[k] for k in keys if copying.find_closures(pytree[k])}

    def build(
        self, values: Sequence[Array], use_original_dtype: bool
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return new arguments that contain `values`, since the user's code may modify them."""
        pairs = zip(self.originals.items(), values, strict=False)
        changes = {
            path: convert_like(original, value, use_original_dtype)
            for (path, original), value in pairs
        }
        skeleton = {key: _copy_if_possible(value) for key, value in self._skeleton.items()}
        pytree = tree.replace_subtrees(skeleton, changes, open_node)
        for key, argument in self._with_closures.items():
            replacements = {
                p[1:]: (self.originals[p], x) for p, x in changes.items() if p[0] == key
            }
            with contextlib.suppress(TypeError):  # a file or a lock cannot be copied
                pytree[key] = copying.copy_with_replacements(argument, replacements)
        return [pytree[n] for n in range(len(self.inputs))], {k: pytree[k] for k in self.keywords}

    def split_gradients(self, returned: object) -> list[object]:
        """Convert the result of a backward pass to a list with at most one item per argument."""
        if not isinstance(returned, tuple | list):
            return [returned]
        if len(self.inputs) == 1 and is_list_of_numbers(returned) and len(returned) > 1:
            return [returned]
        only_input = self.inputs[0] if len(self.inputs) == 1 else None
        if isinstance(only_input, tuple | list) and open_node(only_input):
            is_wrapped = len(returned) == 1 and open_node(returned[0])
            return list(returned) if is_wrapped else [returned]
        return list(returned)

    def match(self, returned: object) -> tuple[list[Array | None], dict[Path, object]]:
        """Return the gradient of each leaf, and the remaining returned values by path."""
        items = self.split_gradients(returned)
        mappings = [item for item in items if isinstance(item, Mapping)]
        by_argument: dict[object, object] = {}
        keys = [*range(len(self.inputs)), *self.keywords]
        for n, key in enumerate(keys):
            later_keys = keys[n + 1 :]
            can_skip = len(items) <= len(later_keys)
            if items and self._matches_argument(key, items[0], later_keys, can_skip):
                by_argument[key] = items.pop(0)

        by_name = dict(
            pair for mapping in mappings for pair in tree.iter_leaves(mapping, open_node)
        )
        gradients = []
        for path, original in self.originals.items():
            gradient = tree.get_subtree(by_argument, path, copying.open_node)
            if gradient is None and by_name:
                gradient = by_name.get(self._find_named_gradient(path, list(by_name)))
            gradients.append(convert_gradient(original, gradient))
        return gradients, dict(tree.iter_leaves(tuple(items), open_node))

    def _find_named_gradient(self, path: Path, gradients: list[Path]) -> Path:
        """Return the path of a leaf's gradient in a dictionary such as {"dx": ..., "dW": ...}."""
        full_path = resolve_parameter_name(path, self.names)
        for candidate in (full_path, full_path[1:]) if len(full_path) > 1 else (full_path,):
            if candidate in gradients:
                return candidate
            if match := find_gradient_path(gradients, candidate):
                return match
        return ()

    def _matches_argument(
        self, key: object, item: object, later_keys: Sequence[object], can_skip: bool
    ) -> bool:
        """Return whether the next returned gradient, `item`, belongs to the argument `key`.

        If there are fewer gradients than arguments, ids, targets and flags are skipped.
        """
        original = self.originals.get((key,))
        if original is not None and isinstance(item, Mapping):
            return False
        if item is None or not self._is_gradient_optional(key):
            return True
        array, gradient = as_array(original), as_array(item)
        if array is None or gradient is None or array.shape != gradient.shape:
            return bool(later_keys) and not can_skip
        is_integer = not is_inexact(array.dtype)  # an input may be integer, as in f([1, 2, 3], w)
        return is_integer or not can_skip or all(map(self._is_gradient_optional, later_keys))

    def _is_gradient_optional(self, key: object) -> bool:
        leaves = [
            leaf for path, leaf in zip(self.originals, self.leaves, strict=True) if path[0] == key
        ]
        return all(
            leaf.value.dtype.kind in "iu"
            or is_data_name(leaf.local_name)
            or is_possible_target_name(leaf.local_name)
            for leaf in leaves
        )
