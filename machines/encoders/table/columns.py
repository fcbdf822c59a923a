"""Convert each supported table type to a list of named columns, and find columns by name."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Protocol, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from .cells import Cells, format_names, normalise_text


@runtime_checkable
class Columns(Protocol):
    """A `Table`, a DataFrame or a dictionary of columns. Scalar values represent a single row."""

    def items(self) -> Iterable[tuple[Hashable, ArrayLike]]: ...


type Record = Mapping[str, object]
type NamedRows = Columns | Sequence[Record]


def has_names(x: object) -> TypeGuard[NamedRows]:
    """Return whether the cells of `x` are identified by column name rather than by index."""
    first = x[0] if isinstance(x, list | tuple) and x else x
    return hasattr(first, "items")


def as_columns(table: NamedRows) -> list[Cells]:
    """Return the columns of `table`. Duplicates of a name "size" become "size.1", "size.2", ...

    A column with the same name and the same cells as an earlier column is dropped.
    """
    if not has_names(table):
        raise TypeError(
            "`table` must be a Table, a DataFrame, a dictionary of columns or a list of "
            f"dictionaries, not {type(table).__name__}"
        )
    if isinstance(table, Sequence):
        keys = dict.fromkeys(key for record in table for key in record)
        items = [(key, [record.get(key) for record in table]) for key in keys]
    else:
        items = list(table.items())
    pairs = [(str(key).strip(), _as_column(cells)) for key, cells in items]
    if len(lengths := {len(cells): name for name, cells in pairs}) > 1:
        counts = ", ".join(f"{name!r} has {length}" for length, name in lengths.items())
        raise ValueError(f"all columns must have the same length, but {counts}")
    line_numbers = np.arange(1, 1 + max(lengths, default=0))
    if not hasattr(table, "keys"):  # a DataFrame may have a column named "lines"
        line_numbers = getattr(table, "lines", line_numbers)
    return _deduplicate_names([Cells(name, cells, line_numbers) for name, cells in pairs])


def _as_column(cells: object) -> np.ndarray:
    # With a fixed-width string dtype, every cell would be as large as the longest cell.
    return np.atleast_1d(np.asarray(cells, object if isinstance(cells, list | tuple) else None))


def _deduplicate_names(columns: list[Cells]) -> list[Cells]:
    used_names = {cells.name for cells in columns}
    columns_by_header: dict[str, list[Cells]] = {}
    unique_columns = []
    for cells in columns:
        same_header = columns_by_header.setdefault(cells.header, []) if cells.name else []
        if any(np.array_equal(other.texts, cells.texts) for other in same_header):
            continue
        suffix = 0
        while same_header and cells.name in used_names:
            suffix += 1
            cells.name = f"{cells.header}.{suffix}"
        used_names.add(cells.name)
        same_header.append(cells)
        unique_columns.append(cells)
    return unique_columns


def find_duplicate_headers(columns: list[Cells]) -> list[str]:
    """Return the headers that several distinct columns share."""
    return sorted({cells.header for cells in columns if cells.header != cells.name})


def find_columns(
    columns: list[Cells], names: Sequence[str], may_repeat: Sequence[str] = ()
) -> list[Cells]:
    """Return the columns with these `names`. Letter case matters only to resolve an ambiguity.

    Raise ValueError if a name is missing, or is duplicated in the table and not in `may_repeat`.
    """
    by_name: dict[str, list[Cells]] = {}
    for cells in columns:
        by_name.setdefault(normalise_text(cells.name), []).append(cells)
    ambiguous = {*map(normalise_text, find_duplicate_headers(columns))} - {
        *map(normalise_text, may_repeat)
    }
    request_counts = Counter(map(normalise_text, names))
    found, missing = [], []
    for name in names:
        matches = by_name.get(normalise_text(name), [])
        if len(matches) > 1 or request_counts[normalise_text(name)] > 1:
            matches = [
                cells
                for cells in matches
                if normalise_text(cells.name, True) == normalise_text(name, True)
            ]
        if len(matches) > 1 or normalise_text(name) in ambiguous:
            raise ValueError(f"several columns are named {name!r}; make the column names unique")
        found += matches
        if not matches:
            missing.append(name)
    if missing:
        raise ValueError(
            f"the table has no column {format_names(missing)}; its header row has "
            f"{format_names([cells.name for cells in columns], 20)}"
        )
    return found


def detect_totals_label(columns: list[Cells]) -> str | None:
    """Return a message if the last row has a label such as "Total"; otherwise None."""
    for cells in columns:
        if len(cells.line_numbers) < 3 or cells.typed_numbers is not None:
            continue
        label = normalise_text(cells.texts[-1]).rstrip(":")
        if label in ("total", "totals", "grand total", "sum", "average", "mean"):
            _, codes = cells.normalised_categories
            if np.count_nonzero(codes == codes[-1]) == 1:
                return f"{cells.describe_cell(-1)} seems to mark a row of totals"
    return None


def detect_totals_value(cells: Cells) -> str | None:
    """Return a message if the last value is the sum of the preceding values; otherwise None."""
    for values in cells.parsed_numbers.by_separator.values():
        last = values[-1]
        preceding = values[:-1][np.isfinite(values[:-1])]
        is_outlier = len(preceding) > 2 and abs(last) > 2 * np.abs(preceding).max()
        if is_outlier and np.isclose(last, preceding.sum(), rtol=1e-3, atol=0):
            return f"{cells.describe_cell(-1)} is the sum of the rows above, as in a row of totals"
    return None
