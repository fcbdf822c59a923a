"""The encoder of a table model, which maps named cells to a network's input."""

import datetime
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from ....modules.state import Array
from ...rows import as_rows
from ..basic import Encoder, Scaler, Standardise
from .cells import (
    Cells,
    factorise,
    find_first_true,
    format_names,
    infer_table_separator,
    normalise_text,
)
from .columns import NamedRows, as_columns, detect_totals_label, find_columns, has_names
from .fields import MISSING_CODE, UNSEEN_CODE, Category, Number

_CELL_TYPES = (str, float, int, type(None), np.generic, datetime.date)


class TableEncoder(Encoder, stateless=True):
    """Encodes the named columns of a table. `train_table` creates and fits one.

    Numeric columns pass through `scaler`, by default `Standardise()`, and categorical columns are
    one-hot encoded. A missing number is replaced by the training median. Each column with missing
    training cells also gets a 0/1 indicator column.

    `fields` describe the input columns, `target` is the name of the target column, and `repeated`
    lists the headers that were duplicated in the training table. Rows may be in any form that
    `parse` accepts or returns, or be sequences of cells in the order of `names`.
    """

    repeated: Sequence[str] = ()
    _saved_fields = (
        "fields",
        "target",
        "scaler",
        "repeated",
        "order",
        "numbers",
        "categories",
        ("gaps", "missing_columns"),
        "medians",
    )

    def __init__(
        self,
        fields: list[Number | Category],
        target: str,
        scaler: Encoder | None = None,
        repeated: Sequence[str] = (),
    ) -> None:
        self.fields = fields
        self.target = target
        self.scaler = scaler or Standardise()
        self.repeated = list(repeated)
        # Columns are sorted by name, so the result is independent of their order in the file.
        self.order = sorted(
            range(len(fields)), key=lambda i: (normalise_text(fields[i].name), fields[i].name)
        )
        self.numbers: list[int] = []
        self.categories: list[tuple[int, int]] = []  # (column index, label count)
        for i in self.order:
            if isinstance(field := fields[i], Category):
                self.categories.append((i, len(field.labels)))
            else:
                self.numbers.append(i)
        self.missing_columns = self.order
        self.medians = np.zeros(len(self.numbers))

    @property
    def names(self) -> list[str]:
        """The names of the input columns."""
        return [field.name for field in self.fields]

    @property
    def width(self) -> int:
        """The number of encoded columns, which is the network's input size. Requires `fit`."""
        return self.encode(_view_as_parsed(np.full((1, len(self.fields)), np.nan))).shape[1]

    def parse(self, table: NamedRows, decimal: str | None = None) -> Array:
        """Parse `table` into rows that the machine accepts, matching its columns by name.

        `table` is a `Table`, a DataFrame, a dictionary of columns or of one row's cells, or a list
        of such rows. `decimal` is the decimal separator of numbers that are given as text; by
        default it is inferred.
        """
        columns = as_columns(table)
        rows = self.parse_cells(find_columns(columns, self.names, self.repeated), decimal)
        if totals_message := detect_totals_label(columns):
            warnings.warn(f"{totals_message}; that row is predicted as a data row", stacklevel=2)
        if len(
            blank_lines := columns[0].line_numbers[np.isnan(get_parsed_values(rows)).all(axis=1)]
        ):
            warnings.warn(
                f"{len(blank_lines)} of {len(rows)} rows have every feature missing; "
                f"the first is row {blank_lines[0]}",
                stacklevel=2,
            )
        return rows

    def parse_cells(self, columns: list[Cells], decimal: str | None = None) -> Array:
        """Parse `columns`, given in the order of `names`. Once fitted, warn of unseen labels."""
        separator = decimal or infer_table_separator(columns[i] for i in self.numbers)
        values = np.empty((len(columns[0].line_numbers), len(columns)))
        for i, (field, cells) in enumerate(zip(self.fields, columns, strict=True)):
            if isinstance(field, Number):
                values[:, i] = field.parse(cells, separator, is_explicit=bool(decimal))
                continue
            codes = field.parse(cells)
            values[:, i] = np.where(codes == MISSING_CODE, np.nan, codes)
            if self.fitted and len(unseen := cells.texts[codes == UNSEEN_CODE].tolist()):
                warnings.warn(
                    f"column {field.name!r} has a category unseen (or too rare) in training in "
                    f"{len(unseen)} of {len(codes)} rows: {format_names(factorise(unseen)[0])}",
                    stacklevel=3,
                )
        for i, limit in self._compute_value_limits().items():
            if (row := find_first_true(np.abs(values[:, i]) > limit)) is not None:
                raise columns[i].make_error(
                    row, f"is too far outside the training range to be encoded (limit {limit:g})"
                )
        return _view_as_parsed(values)

    def as_rows(self, x: object) -> Array:
        if isinstance(x, np.ndarray) and x.dtype.names == ("values",):
            return x
        table = x if has_names(x) else self._name_columns(x)
        simple_row = self._parse_simple_row(table)
        return self.parse(table) if simple_row is None else simple_row

    def learn(self, rows: Array) -> None:
        values = get_parsed_values(self.as_rows(rows))
        has_missing = np.isnan(values.min(axis=0))
        self.missing_columns = [i for i in self.order if has_missing[i]]
        observed = (values[~np.isnan(values[:, i]), i] for i in self.numbers)
        self.medians = np.array([np.median(column) if len(column) else 0.0 for column in observed])
        self.scaler.fit(self._impute_medians(values))

    def transform(self, x: object) -> Array:
        if not self.fitted:
            raise ValueError(f"{self} is not fitted; call fit(x), or train the machine, first")
        return self.encode(self.as_rows(x))

    def encode(self, rows: Array) -> Array:
        values = get_parsed_values(rows)
        parts = [self.scaler.encode(self._impute_medians(values))]
        if self.missing_columns:
            parts.append(np.isnan(values.take(self.missing_columns, axis=1)))
        if self.categories:
            columns, labels = _list_one_hot_columns(tuple(self.categories))
            parts.append(values.take(columns, axis=1) == labels)
        return np.concatenate(parts, axis=1)

    def _impute_medians(self, values: Array) -> Array:
        numbers = values.take(self.numbers, axis=1)
        return np.where(np.isnan(numbers), self.medians, numbers)

    def _compute_value_limits(self) -> dict[int, float]:
        """Return, by column index, the magnitude above which an affine scaler risks overflow."""
        if not (self.fitted and isinstance(self.scaler, Scaler)):
            return {}
        limits = np.abs(self.scaler.offset) + 1e20 * self.scaler.scale
        return dict(zip(self.numbers, limits.tolist(), strict=True))

    def _name_columns(self, x: object) -> dict[str, Array]:
        rows = as_rows(x)
        if rows.shape[1:] != (len(self.fields),):
            raise ValueError(
                f"expected rows of {len(self.fields)} cells ({format_names(self.names)}), "
                f"not of shape {rows.shape[1:]}; pass a DataFrame or a dictionary to match "
                "columns by name"
            )
        if len(rows) == 1 and rows.dtype.kind in "OU":
            return dict(zip(self.names, rows[0].tolist(), strict=True))
        return dict(zip(self.names, rows.T, strict=True))

    def _parse_simple_row(self, table: NamedRows) -> Array | None:
        """Parse a single row without `parse`, which takes about a millisecond per call.

        Return None if the row needs the full parser, or if `parse` would warn or raise.
        """
        record = _extract_single_row(table)
        try:
            values = [field.parse_simple_cell(record[field.name]) for field in self.fields]
        except KeyError:
            return None
        if None in values:
            return None
        numbers = cast(list[float], values)
        is_out_of_range = any(
            abs(numbers[i]) > limit for i, limit in self._compute_value_limits().items()
        )
        if is_out_of_range or all(map(math.isnan, numbers)):
            return None
        return _view_as_parsed(np.array([numbers], float))


def get_parsed_values(rows: Array) -> Array:
    """Return a view (n, columns) of the values and label indices in `rows`. NaN means missing."""
    return rows["values"][:, 0]


def _view_as_parsed(values: Array) -> Array:
    """View `values` with a structured dtype, so that they are not parsed a second time."""
    return values.view(_make_parsed_dtype(values.shape[1]))


@functools.lru_cache(64)
def _make_parsed_dtype(n_columns: int) -> np.dtype:
    return np.dtype([("values", float, (n_columns,))])


@functools.lru_cache(64)
def _list_one_hot_columns(categories: tuple[tuple[int, int], ...]) -> tuple[Array, Array]:
    """Return the input column index and the label index of each one-hot column."""
    columns = [column for column, size in categories for _ in range(size)]
    labels = [label for _, size in categories for label in range(size)]
    return np.array(columns, int), np.array(labels, float)


def _extract_single_row(table: object) -> Mapping[object, object]:
    """Return the cells by name if `table` is one row in a common form; otherwise an empty dict."""
    if isinstance(table, list | tuple):
        table = table[0] if len(table) == 1 else {}
    if isinstance(table, dict):
        value_types = set(map(type, table.values()))
        if all(issubclass(value_type, _CELL_TYPES) for value_type in value_types):
            return table
        if value_types == {list} and set(map(len, table.values())) == {1}:
            return {name: column[0] for name, column in table.items()}
    elif hasattr(table, "iloc") and np.shape(table)[:-1] == (1,):  # pyright: ignore
        names, cells = table.columns.tolist(), table.to_numpy(object)[0].tolist()  # pyright: ignore
        if len(set(names)) == len(names):
            return dict(zip(names, cells, strict=True))
    return {}
