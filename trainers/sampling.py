"""Shuffling, holdout splits and sample weights."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ..modules.state import Array, Seed

type ClassWeight = Literal["balanced"] | Mapping[Any, float]


def sample_permutations(rng: np.random.Generator, epochs: int, n_rows: int) -> Array:
    """Return a row permutation per epoch. The result is independent of how epochs are chunked.

    Sorting random keys whose low bits are the row index is up to four times as fast as
    `rng.permutation`, which would take longer than a small network's epoch.
    """
    key_dtype, keys_per_word = (np.uint32, 2) if n_rows <= 1 << 14 else (np.uint64, 1)
    index_mask = key_dtype((1 << n_rows.bit_length()) - 1)
    random_words = rng.bit_generator.random_raw((epochs, -(-n_rows // keys_per_word)))
    keys = random_words.view(key_dtype)[:, :n_rows]
    keys &= ~index_mask
    keys |= np.arange(n_rows, dtype=key_dtype)
    keys.sort(axis=1)
    keys &= index_mask
    return keys


def holdout(
    n_rows: int, fraction: float, rng: Seed = None, labels: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Split `range(n_rows)` at random, and return the training and the held-out indices.

    `fraction` of the rows are held out. With `labels` the split is stratified, and each class has
    at least one training row.

    >>> train, held_out = holdout(10, 0.2, rng=0)
    >>> train.shape, held_out.shape
    ((8,), (2,))
    """
    if not 0 < fraction < 1:
        raise ValueError(f"the holdout fraction must be between 0 and 1, not {fraction}")
    order = np.random.default_rng(rng).permutation(n_rows)
    groups = np.zeros(n_rows, int) if labels is None else np.unique(labels, return_inverse=True)[1]
    groups = groups.reshape(-1)
    order = order[np.argsort(groups[order], kind="stable")]
    is_holdout = np.diff(np.floor(np.arange(n_rows + 1) * fraction + 0.5)) > 0
    class_sizes = np.bincount(groups)
    is_class_held_out = np.bincount(groups[order], is_holdout) == class_sizes
    is_holdout[(np.cumsum(class_sizes) - 1)[is_class_held_out]] = False
    if not is_holdout.any():
        raise ValueError(
            f"n_rows={n_rows} is too few rows to split with the holdout fraction={fraction}"
        )
    return np.sort(order[~is_holdout]), np.sort(order[is_holdout])


def validate_weights(weights: ArrayLike, n_rows: int, name: str = "sample_weight") -> Array:
    """Return `weights` as a vector. Raise unless each row has a finite, non-negative weight."""
    weights = np.asarray(weights, float)
    if weights.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"{name} has shape {weights.shape}, but there are {n_rows} rows")
    if len(invalid := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(f"{name} must be finite and non-negative, not {weights.flat[invalid[0]]}")
    return weights.reshape(-1)


def compute_class_weights(
    class_weight: ClassWeight, classes: Array | None, labels: Array | None
) -> Array:
    """Return each row's weight, from "balanced" or a mapping from labels to weights (default 1)."""
    if classes is None or labels is None:
        raise ValueError("class_weight requires a Classifier; use sample_weight")
    if labels.ndim > 1:
        raise ValueError(
            f"class_weight requires one label per row, but the labels have shape {labels.shape}; "
            "use sample_weight"
        )
    if isinstance(class_weight, str) and class_weight == "balanced":
        return 1 / np.bincount(labels)[labels]
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            f'class_weight takes "balanced" or {{label: weight}}, not {class_weight!r}'
        )
    if unknown := [label for label in class_weight if label not in classes.tolist()]:
        raise ValueError(
            f"class_weight has the unknown label {unknown[0]!r}; the classes are {classes.tolist()}"
        )
    weights = [class_weight.get(label, 1.0) for label in classes.tolist()]
    return validate_weights(weights, len(classes), "class_weight")[labels]
