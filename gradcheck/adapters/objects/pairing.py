"""Pair each parameter of a layer object with its gradient."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ...._common import tree
from ...._common.tree import Path
from ..arguments import as_array, open_node
from ..common import is_inexact
from ..names import find_gradient_path, get_last_name, has_gradient_affix
from .stored_arrays import StoredArray


@dataclass(frozen=True)
class GradientSource:
    """The location of a gradient after a backward pass."""

    kind: Literal["attribute", "returned", "update"]
    path: Path  # the path in the layer, or in the return value of backward
    extra_paths: tuple[Path, ...] = ()  # further terms, from sub-layers that share the parameter


def pair_gradients(
    candidates: Mapping[Path, StoredArray],
    layer: object,
    written: Mapping[Path, StoredArray],
    returned: Mapping[Path, object],
    explicit_pairs: Mapping[str, str] | None,
) -> dict[Path, GradientSource]:
    """Return the gradient source of each candidate parameter that has a gradient.

    `layer` has just run its backward pass, which modified `written` and returned `returned` in
    addition to the input gradients. `explicit_pairs` is the user's `gradients=` argument.
    """
    attributes = dict(tree.iter_leaves(layer, open_node, once=True))
    if explicit_pairs is not None:
        return _resolve_explicit_pairs(candidates, list(attributes), explicit_pairs)
    written_paths = {path for stored in written.values() for path in stored.paths}
    gradient_arrays = {
        path: value
        for path, value in attributes.items()
        if path in written_paths or _is_zero_array(value)
    }
    name_matches = {
        path: _match_by_name(stored, gradient_arrays, returned)
        for path, stored in candidates.items()
    }
    pairs = {path: source for path, source in name_matches.items() if source}

    # Pair the remaining candidates by shape, or derive the gradient from an in-place update.
    paired_paths = {
        path for source in pairs.values() for path in (source.path, *source.extra_paths)
    }
    unpaired = {GradientSource("returned", path): as_array(item) for path, item in returned.items()}
    for path, stored in written.items():
        if any(map(has_gradient_affix, path)) and not paired_paths & set(stored.paths):
            unpaired[GradientSource("attribute", path)] = stored.value
    for path, stored in candidates.items():
        if path in pairs or paired_paths & set(stored.paths) or not is_inexact(stored.value.dtype):
            continue
        if path in written:
            pairs[path] = GradientSource("update", path)
        elif source := _match_by_shape(path, stored, unpaired, paired_paths):
            pairs[path] = source
            paired_paths.add(source.path)
    return {path: source for path, source in pairs.items() if path not in paired_paths}


def _match_by_name(
    stored: StoredArray, gradient_arrays: Mapping[Path, Any], returned: Mapping[Path, object]
) -> GradientSource | None:
    """Find a gradient that is named after any of the parameter's paths."""
    in_dictionaries: dict[Path, Path] = {path[1:]: path for path in returned if len(path) > 1}
    distinct: list[Path] = []
    for alias in stored.paths:
        if match := find_gradient_path(list(in_dictionaries), alias, requires_marker=False):
            return GradientSource("returned", in_dictionaries[match])
        match = find_gradient_path(list(gradient_arrays), alias)
        if match and not any(
            np.array_equal(gradient_arrays[match], gradient_arrays[path]) for path in distinct
        ):
            distinct.append(match)
    return GradientSource("attribute", distinct[0], tuple(distinct[1:])) if distinct else None


def _match_by_shape(
    path: Path,
    stored: StoredArray,
    unpaired: Mapping[GradientSource, np.ndarray | None],
    paired_paths: set[Path],
) -> GradientSource | None:
    """Find an unpaired gradient with the parameter's shape, either returned or stored."""
    initial = get_last_name(path)[:1].lower()
    for source, gradient in unpaired.items():
        if gradient is None or gradient.shape != stored.value.shape or source.path in paired_paths:
            continue
        if source.kind == "returned":
            return source
        same_indices = _get_integer_keys(source.path) == _get_integer_keys(path)
        after_prefix = get_last_name(source.path)[1:].lower()
        if (
            stored.value.ndim
            and same_indices
            and (initial in after_prefix or _get_integer_keys(path))
        ):
            return source
    return None


def _get_integer_keys(path: Path) -> list[int]:
    return [key for key in path if isinstance(key, int)]


def _is_zero_array(value: object) -> bool:
    """Return whether `value` is a zero array, which may be a gradient that was never written."""
    array = as_array(value)
    return array is not None and is_inexact(array.dtype) and not array.any()


def _resolve_explicit_pairs(
    candidates: Mapping[Path, StoredArray],
    attributes: list[Path],
    explicit_pairs: Mapping[str, str],
) -> dict[Path, GradientSource]:
    """Resolve the user's `gradients=`, in which a name denotes an array or a container."""
    pairs = {}
    for name, gradient in explicit_pairs.items():
        gradient_arrays = {_strip_path_prefix(gradient, path): path for path in attributes}
        aliases = ((path, alias) for path, stored in candidates.items() for alias in stored.paths)
        parameters = {
            path: suffix
            for path, alias in aliases
            if (suffix := _strip_path_prefix(name, alias)) is not None
        }
        if not parameters:
            raise ValueError(f"gradients= names {name!r}, but the layer has no such parameter")
        for path, suffix in parameters.items():
            if suffix not in gradient_arrays:
                raise ValueError(
                    f"gradients= names {gradient!r}, but the layer has no such gradient for "
                    f"{candidates[path].name} after its backward pass"
                )
            pairs[path] = GradientSource("attribute", gradient_arrays[suffix])
    return pairs


def _strip_path_prefix(name: str, path: Path) -> Path | None:
    """Return the part of `path` after the prefix that is formatted as `name`, or None."""
    for length in range(1, len(path) + 1):
        if tree.format_path(path[:length]) == f".{name}":
            return path[length:]
    return None
