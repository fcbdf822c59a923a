"""The rows that an estimator trains or validates on."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ..machines import Machine
from ..machines.rows import as_floats
from ..modules.state import Array

type Table = ArrayLike | sparse.sparray | sparse.spmatrix  # a DataFrame is array-like
type Matrix = Array | sparse.csr_array  # a table that scikit-learn has validated


@dataclass(frozen=True)
class Rows:
    """Dense inputs, targets in the machine's encoding, and optional sample weights."""

    x: Array
    targets: Array
    weight: Array | None = None

    def take(self, indices: Array) -> Rows:
        weight = None if self.weight is None else self.weight[indices]
        return Rows(self.x[indices], self.targets[indices], weight)

    def compute_loss(self, machine: Machine, outputs: Array | None = None) -> float:
        """Return the weighted mean energy of `outputs`, which default to those of `machine`."""
        outputs = machine.outputs(self.x) if outputs is None else outputs
        energies = machine.cost(outputs, machine.examples(self.x, self.targets).targets)
        return float(np.average(energies[:, 0], weights=self.weight))

    def compute_checksum(self) -> int:
        """Return a checksum that identifies these rows at a warm start."""
        targets = self.targets.astype(str) if self.targets.dtype == object else self.targets
        return compute_checksum(
            array for array in (self.x, targets, self.weight) if array is not None
        )


def compute_checksum(arrays: Iterable[Array]) -> int:
    """Return the CRC-32 of the arrays' bytes."""
    total = 0
    for array in arrays:
        total = zlib.crc32(array.ravel().view(np.uint8).data, total)
    return total


def are_valid_targets(y: Table, n_rows: int) -> bool:
    """Return whether scikit-learn's validation would return `y` unchanged."""
    if type(y) is not np.ndarray or y.ndim not in (1, 2) or len(y) != n_rows or not y.size:
        return False
    return bool(np.isfinite(y).all()) if y.dtype.kind == "f" else y.dtype.kind in "iubU"


def to_dense_floats(x: Matrix, dtype: np.dtype) -> Array:
    """Return `x` as a dense array of `dtype`. Raise `ValueError` if it is not finite."""
    return as_floats(x if isinstance(x, np.ndarray) else x.astype(dtype).toarray(), dtype, "X")
