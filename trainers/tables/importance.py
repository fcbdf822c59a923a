"""Permutation importance: the increase in a machine's loss when one column is shuffled."""

import numpy as np

from ...machines import Classifier, Regressor
from ...machines.encoders.table.encoder import get_parsed_values
from ...modules.state import Array, Seed

_PREDICTION_BUDGET = 12_000  # approximate number of rows predicted, over all columns
_MIN_ROWS, _MAX_ROWS = 50, 1000


def compute_importances(
    machine: Classifier | Regressor, names: list[str], x: Array, y: Array, rng: Seed
) -> dict[str, float]:
    """Return each column's fraction of the total loss increase, in descending order.

    `x` holds rows from `TableEncoder.parse`, and `names` are the names of its columns.
    """
    rng = np.random.default_rng(rng)
    n_rows = min(max(_MIN_ROWS, _PREDICTION_BUDGET // len(names)), _MAX_ROWS)
    row_indices = np.resize(rng.permutation(len(y)), n_rows)  # a short table's rows are repeated
    x, y = x[row_indices], y[row_indices]
    base_loss, permutation = machine.evaluate(x, y).loss, rng.permutation(n_rows)
    increases = []
    for column in get_parsed_values(x).T:
        original = column.copy()
        column[:] = original[permutation]
        increases.append(max(0.0, machine.evaluate(x, y).loss - base_loss))
        column[:] = original
    fractions = {
        name: increase / (sum(increases) or 1)
        for name, increase in zip(names, increases, strict=True)
    }
    return dict(sorted(fractions.items(), key=lambda pair: -pair[1]))
