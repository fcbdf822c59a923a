"""Memory-mapped rows, which are selected and encoded one batch at a time."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from ..modules.state import Array

_MIN_MAPPED_BYTES = 1 << 23  # a smaller file is read into memory
_SAMPLE_BYTES = 1 << 24


def is_memory_mapped(x: object) -> bool:
    """Return whether `x` is a large memory-mapped array, or a view of such an array."""
    if not isinstance(x, np.ndarray) or x.nbytes < _MIN_MAPPED_BYTES:
        return False
    while isinstance(x, np.ndarray) and not isinstance(x, np.memmap):
        x = x.base
    return isinstance(x, np.memmap) and x.filename is not None


class LazyRows:
    """A lazy `convert(array[indices])`, which supports indexing by row."""

    def __init__(
        self, array: Array, indices: Array | None, convert: Callable[[Array], Array] = np.asarray
    ) -> None:
        self._array, self._indices, self._convert = array, indices, convert
        first_row = self[:1]
        self.shape = (len(array if indices is None else indices), *first_row.shape[1:])
        self.dtype, self.ndim, self._row_bytes = first_row.dtype, first_row.ndim, first_row.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array | slice) -> Array:
        return self._convert(self._array[rows if self._indices is None else self._indices[rows]])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def take(self, rows: Array, axis: int = 0) -> Array:
        return self[rows]

    def sample_rows(self) -> Array:
        """Return evenly spaced rows whose total size is at most about `_SAMPLE_BYTES`."""
        return self[:: -(-len(self) * self._row_bytes // _SAMPLE_BYTES)]
