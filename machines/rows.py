"""Validation of input arrays, and iteration over their rows in bounded memory."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from ..modules.state import Array, Shape
from .lazy import LazyRows

# The size amortises Python's overhead, but lets the states stay in the CPU cache.
MAX_CHUNK_ROWS = 4096
_MAX_CHUNK_ELEMENTS = 1 << 18


def as_array(x: Any, name: str) -> Array:
    """Return `x` as an array, without converting its elements to numbers."""
    if hasattr(x, "toarray"):
        raise ValueError(f"{name} is a sparse matrix; pass {name}.toarray()")
    if hasattr(type(x), "filled") and x.mask.any():  # numpy would use the values under the mask
        x = x.astype(float if x.dtype.kind in "fiub" else object).filled(np.nan)
    try:
        array = np.asarray(x)
    except ValueError:
        raise ValueError(
            f"the rows of {name} differ in length; pad variable-length sequences "
            "with pad_sequences, and begin the network with Padding"
        ) from None
    if array.dtype.kind == "U" and isinstance(x, list | tuple):
        cells = np.asarray(x, object)  # in a string array, numpy converts 1 to "1" and NaN to "nan"
        return array if all(type(cell) in (str, np.str_) for cell in cells.flat) else cells
    return array


def as_rows(x: object, name: str = "x") -> Array:
    """Return `x` as an array with one row per sample. A vector is a single row."""
    if isinstance(x, LazyRows):
        return cast(Array, x)
    rows = as_array(x, name)
    if rows.size == 0 and rows.ndim < 2:
        raise ValueError(f"{name} has no rows")
    return rows if rows.ndim > 1 else rows.reshape(1, -1)


def as_floats(rows: Array, dtype: DTypeLike, name: str = "x", first_row: int = 0) -> Array:
    """Return `rows` as contiguous floats, copying only if necessary. Reject non-finite values."""
    if rows.dtype.kind in "cMm":
        raise ValueError(f"{name} must contain real numbers, not values of type {rows.dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        try:
            floats = np.ascontiguousarray(rows, dtype)
        except ValueError, TypeError:
            index = next(i for i, cell in np.ndenumerate(rows) if _try_float(cell) is None)
            raise _make_cell_error(rows, index, dtype, name, first_row) from None
    for chunk in iter_row_slices(floats, max_rows=_MAX_CHUNK_ELEMENTS):
        if not np.isfinite(floats[chunk]).all():
            index = tuple(np.argwhere(~np.isfinite(floats[chunk]))[0].tolist())
            raise _make_cell_error(rows[chunk], index, dtype, name, first_row + chunk.start)
    return floats


def is_missing(cell: object) -> bool:
    """Return whether `cell` is None, NaN or pandas's NA. NaN and NA do not equal themselves."""
    return cell is None or str(cell == cell) != "True"


def _try_float(cell: Any) -> float | None:
    try:
        return float(cell)
    except ValueError, TypeError:
        return None


def _make_cell_error(
    rows: Array, index: Shape, dtype: DTypeLike, name: str, first_row: int
) -> ValueError:
    cell, number = rows[index], _try_float(rows[index])
    cell_text, advice = cell, "values must be finite and not missing, so drop the row or impute it"
    if number is None and isinstance(cell, str):
        text_remedy = "an encoder, such as OneHot()" if name == "x" else "a Classifier"
        cell_text, advice = repr(str(cell)), f"{name} must hold numbers; text needs {text_remedy}"
    elif number is not None and math.isnan(number):
        cell_text = "NaN"
    elif number is not None and math.isfinite(number):
        advice = f"that is too large for {np.dtype(dtype)}"
    return ValueError(
        f"{name} has {cell_text} in row {first_row + index[0]}, column "
        f"{', '.join(map(str, index[1:]))} (counting from 0); {advice}"
    )


def iter_row_slices(rows: Array, max_rows: int = MAX_CHUNK_ROWS) -> Iterator[slice]:
    """Return slices of `max_rows` rows each, or of fewer rows if `rows` has many columns."""
    size = min(max_rows, max(16, _MAX_CHUNK_ELEMENTS // max(1, math.prod(rows.shape[1:]))))
    return (slice(start, start + size) for start in range(0, max(1, rows.shape[0]), size))


def concatenate_chunks(chunks: Iterable[Array], n_rows: int) -> Array:
    """Concatenate `chunks` into `n_rows` rows, with only one chunk in memory at a time."""
    chunks = iter(chunks)
    first = next(chunks)
    if len(first) == n_rows:
        return first
    result, end = np.empty((n_rows, *first.shape[1:]), first.dtype), 0
    for chunk in itertools.chain([first], chunks):
        result[end : end + len(chunk)] = chunk
        end += len(chunk)
    return result


def to_dense(rows: Any) -> Array:
    """Return `rows`, an array or a sparse matrix, as a dense array."""
    return rows if isinstance(rows, np.ndarray) else rows.toarray()
