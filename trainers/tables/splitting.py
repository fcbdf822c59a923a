"""Splitting rows into a holdout set and cross-validation folds.

A duplicate of a training row would inflate the score, so duplicates form a group, and each split
assigns whole groups.
"""

import numpy as np

from ...modules.state import Array, Seed
from ..sampling import holdout

# Expected repeat count, under independent columns, from which equal rows are not duplicates.
_MAX_EXPECTED_REPEATS = 10
_MAX_GROUP_FRACTION = 0.1  # maximum size of a group, as a fraction of all rows


def group_duplicates(values: Array) -> Array:
    """Return a group index for each row of `values` (n, columns). Duplicates share an index.

    If the columns allow few combinations, equal rows are not duplicates and are not grouped:
    holding out every row of a combination would test on inputs that training never covers.
    """
    n_rows = len(values)
    groups = np.zeros(n_rows, np.int64)
    probability = np.ones(n_rows)  # each row's probability under independent columns
    for column in values.T:
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        probability *= counts[codes] / n_rows
        groups = np.unique(groups * len(counts) + codes, return_inverse=True)[1]
        if groups.max() == n_rows - 1:
            return np.arange(n_rows)
    is_large = np.bincount(groups)[groups] > _MAX_GROUP_FRACTION * n_rows
    is_singleton = is_large | (probability * n_rows >= _MAX_EXPECTED_REPEATS)
    # Groups are ordered by their first row, so the result is independent of the column order.
    first_indices = np.unique(groups, return_index=True)[1][groups]
    return np.unique(np.where(is_singleton, np.arange(n_rows), first_indices), return_inverse=True)[
        1
    ]


def select_random_holdout(groups: Array, fraction: float, labels: Array | None, rng: Seed) -> Array:
    """Return a mask of the rows in a random `fraction` of the groups, stratified by `labels`."""
    first_indices = np.unique(groups, return_index=True)[1]
    _, holdout_groups = holdout(
        len(first_indices), fraction, rng, None if labels is None else labels[first_indices]
    )
    return np.isin(groups, holdout_groups)


def select_latest_holdout(groups: Array, fraction: float, direction: int) -> Array:
    """Return a mask of about the last `fraction` of the rows, or the first if `direction` is -1."""
    latest_first = groups[::-direction]
    groups_by_age = latest_first[np.sort(np.unique(latest_first, return_index=True)[1])]
    cumulative_rows = np.cumsum(np.bincount(groups)[groups_by_age])
    n_holdout_groups = np.searchsorted(cumulative_rows, round(fraction * len(groups))) + 1
    return np.isin(groups, groups_by_age[: min(n_holdout_groups, len(groups_by_age) - 1)])


def assign_folds(groups: Array, n_folds: int, labels: Array | None, rng: Seed) -> Array:
    """Return each row's fold index. Groups are assigned round-robin, stratified by `labels`.

    A class's only group gets the index -1, so that every network trains on that class.
    """
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    classes = np.zeros(len(first_indices), int) if labels is None else labels[first_indices]
    order = np.random.default_rng(rng).permutation(len(first_indices))
    order = order[np.argsort(classes[order], kind="stable")]
    group_folds = np.empty(len(order), int)
    group_folds[order] = np.arange(len(order)) % n_folds
    group_folds[np.bincount(classes)[classes] == 1] = -1
    return group_folds[group_indices]
