"""Find the arrays that a layer object stores, and copy the layer with those arrays replaced."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...._common import tree
from ...._common.tree import Path, TreeNode
from ....modules.state import Array
from ... import copying
from ..arguments import get_leaf_value, open_node


@dataclass(frozen=True)
class StoredArray:
    """An array or a scalar that a layer stores."""

    paths: list[Path]  # all references, such as self.W and self.params[0], shortest first
    original: object  # the object in the layer
    value: Array  # a copy of the elements of `original`, taken during the search

    @property
    def name(self) -> str:
        return tree.format_path(self.paths[0]).removeprefix(".")


def find_stored_arrays(layer: object) -> dict[Path, StoredArray]:
    """Return the numeric leaves of a layer, its containers and its closures, by shortest path."""
    references = defaultdict(list)
    for path, original in tree.iter_leaves(layer, open_node, once=True):
        is_scalar = isinstance(original, int | float | complex | np.generic)
        references[path if is_scalar else id(original)].append((path, original))
    for path, original in tree.iter_leaves(layer, open_with_closures, once=True):
        # Add the arrays that are reachable only through a closure.
        if not np.isscalar(original) and id(original) not in references:
            references[id(original)].append((path, original))
    stored_arrays = {}
    for aliases in references.values():
        paths = sorted((path for path, _ in aliases), key=len)
        original = aliases[0][1]
        if (value := get_leaf_value(original)) is not None:
            stored_arrays[paths[0]] = StoredArray(paths, original, value.copy())
    return stored_arrays


def make_private_copy(layer: object) -> object:
    """Return a deep copy of `layer`, with instance copies of its class-level arrays."""
    clone = copying.copy_deep(layer)
    for name in dir(type(layer)) if hasattr(clone, "__dict__") else ():
        class_attribute = getattr(type(layer), name, None)
        if isinstance(class_attribute, np.ndarray):
            vars(clone).setdefault(name, class_attribute.copy())
    return clone


def copy_with_values(layer: object, changes: Mapping[Path, tuple[StoredArray, object]]) -> Any:
    """Return a deep copy of `layer` in which the stored arrays in `changes` are replaced.

    Each call of the layer runs on such a copy, so it starts from the same state and RNG states.
    """
    replacements = {path: (stored.original, new) for path, (stored, new) in changes.items()}
    return copying.copy_with_replacements(layer, replacements)


def open_with_closures(value: object) -> TreeNode | None:
    return copying.open_captured_values(value) or open_node(value)


def get_value(layer: object, path: Path) -> Any:
    return tree.get_subtree(layer, path, open_with_closures)


def clear_cache_lists(used_layer: object, initial_layer: object, cache_paths: list[Path]) -> object:
    """Empty the initially empty lists to which a forward pass appended, and return the layer."""
    for path in cache_paths:
        for length in range(1, len(path) + 1):
            initial_value = get_value(initial_layer, path[:length])
            if isinstance(initial_value, list) and not initial_value:
                tree.replace_subtrees(used_layer, {path[:length]: []}, open_node, in_place=True)
    return used_layer
