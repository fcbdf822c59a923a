"""Conversion between a classifier's labels, of any type, and indices into its classes.

With a label per time step, `mask` is false at the padding, whose labels are ignored.
"""

from enum import Enum

import numpy as np

from ..modules.state import Array, Shape
from .rows import as_floats, is_missing

_SUM_TOLERANCE = 0.02  # a soft label's probabilities may have been rounded


def encode_labels(classes: Array, labels: Array, mask: Array | None, first_row: int) -> Array:
    """Return each label's index in `classes`, or -1 where `mask` is false."""
    unmasked = labels.ravel() if mask is None else labels[mask]
    try:
        indices = _search_classes(classes, unmasked)
        unknown = np.flatnonzero(classes[indices] != unmasked)
    except TypeError:
        indices = unknown = np.zeros(1, int)
    if len(unknown):
        raise ValueError(
            f"row {first_row + _get_row_index(unknown[0], labels.shape, mask)} has the label "
            f"{format_labels(unmasked[unknown[:1]])}, which is not among this machine's classes "
            f"({format_labels(classes)})"
        )
    if mask is None:
        return indices.reshape(labels.shape)
    padded_indices = np.full(labels.shape, -1)
    padded_indices[mask] = indices
    return padded_indices


def validate_soft_labels(y: Array, mask: Array | None, first_row: int) -> Array:
    """Return soft labels of shape (batch, ..., classes) as floats, zero where `mask` is false."""
    p = as_floats(y if mask is None else np.where(mask[..., None], y, 0), float, "y", first_row)
    is_invalid = (p < 0).any(axis=-1) | (np.abs(p.sum(axis=-1) - 1) > _SUM_TOLERANCE)
    invalid = np.argwhere(is_invalid if mask is None else is_invalid & mask)
    if len(invalid):
        label = format_labels(p[tuple(invalid[0])])
        raise ValueError(
            f"row {first_row + invalid[0, 0]} has the soft label [{label}], but a soft label must "
            "be a probability per class, summing to 1; for other targets, such as multiple labels "
            "per row, use a Regressor"
        )
    return p


def find_classes(labels: Array, mask: Array | None = None) -> Array:
    """Return the sorted unique labels where `mask` is true. Raise if a label is missing."""
    shape = labels.shape
    labels = labels.ravel() if mask is None else labels[mask]
    missing = []
    if labels.dtype.kind == "f":
        missing = np.flatnonzero(~np.isfinite(labels))
    elif labels.dtype == object:
        missing = [i for i, label in enumerate(labels) if is_missing(label)]
    if len(missing):
        row = _get_row_index(missing[0], shape, mask)
        raise ValueError(
            f"row {row} has no label ({labels[missing[0]]}); drop rows whose label is "
            "missing, NaN or infinite"
        )
    if _are_unordered_enums(labels):
        return np.array(sorted(set(labels), key=_get_enum_sort_key), object)
    try:
        return np.unique(labels)
    except TypeError:
        raise ValueError(
            "y has labels of mixed types "
            f"{sorted({type(label).__name__ for label in labels.flat})}; convert y to a single type"
        ) from None


def _search_classes(classes: Array, labels: Array) -> Array:
    """Return each label's index in `classes`. The index of an unknown label is arbitrary."""
    if _are_unordered_enums(classes):
        index_by_label = {label: index for index, label in enumerate(classes)}
        return np.array([index_by_label.get(label, 0) for label in labels], np.intp)
    order = np.argsort(classes)
    return order.take(np.searchsorted(classes, labels, sorter=order), mode="clip")


def _are_unordered_enums(labels: Array) -> bool:
    """Return whether all labels belong to one enum without `<`, and so sort in definition order."""
    if not len(labels) or not isinstance(labels[0], Enum):
        return False
    enum_type = type(labels[0])
    is_ordered = any("__lt__" in vars(base) for base in enum_type.__mro__[:-1])
    return not is_ordered and all(type(label) is enum_type for label in labels)


def _get_enum_sort_key(member: Enum) -> tuple[int, str]:
    members = list(type(member))  # excludes unions of flags
    return members.index(member) if member in members else len(members), str(member)


def format_labels(labels: Array) -> str:
    """Return the first six labels as text, for an error message."""
    return ", ".join(map(repr, labels[:6].tolist())) + (", ..." if len(labels) > 6 else "")


def _get_row_index(index: int | np.integer, shape: Shape, mask: Array | None) -> int:
    """Return the row of the unmasked label with the flat `index`."""
    return int(np.argwhere(np.ones(shape, bool) if mask is None else mask)[index, 0])
