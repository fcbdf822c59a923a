"""The two types of column that a network can use. Both are saved with the machine."""

import functools
import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ...._common.savable import Savable
from ....modules.state import Array
from .cells import MISSING_MARKERS, Cells, find_first_true, is_real, normalise_text, parse_number

MISSING_CODE, UNSEEN_CODE = -1, -2  # category codes for a missing cell and an unknown label
_SIMPLE_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
type _LabelKey = tuple[float, str]


@dataclass(frozen=True)
class Number(Savable):
    """A numeric column. `separators` lists which of "." and "," its training cells contain."""

    name: str
    decimal: str = "."
    unit: str = ""
    separators: str = ""
    _saved_fields = ("name", "decimal", "unit", ("marks", "separators"))

    def parse(self, cells: Cells, decimal: str | None, is_explicit: bool = False) -> Array:
        """Return each row's value, or NaN. `decimal` is the separator of the cells' table."""
        numbers = cells.parsed_numbers
        if not is_explicit:
            decimal = infer_column_separator(cells, decimal, self)
        values = numbers.by_separator[decimal or "."]
        if (row := find_first_true(numbers.present & ~np.isfinite(values))) is not None:
            raise cells.make_error(
                row, "is not a number; correct the value, or leave the cell empty"
            )
        is_valid_unit = np.array([self._accepts_unit(unit) for unit in numbers.units])
        if (
            row := find_first_true(numbers.present & ~is_valid_unit[numbers.unit_codes])
        ) is not None:
            expected = f"in {self.unit!r}" if self.unit else "a number without a unit"
            raise cells.make_error(row, f"is not {expected}, the format of the training data")
        return values

    def parse_simple_cell(self, cell: object) -> float | None:
        """Return the result of `parse` for one cell, or None if the cell needs the full parser."""
        if isinstance(cell, str):
            match = _SIMPLE_NUMBER.fullmatch(cell)
            if not match:
                return math.nan if cell.lower() in MISSING_MARKERS else None
            may_be_grouped = len(match[1] or "") == len(".000")
            if may_be_grouped and not (self.decimal == "." and "." in self.separators):
                return None
        elif not is_real(cell):
            return math.nan if cell is None else None
        value = float(cell)  # pyright: ignore[reportArgumentType]
        return None if self.unit == "%" or math.isinf(value) else value

    def _accepts_unit(self, unit: str) -> bool:
        # In a column of percentages, a unitless 0.5 could mean 0.5% or 50%.
        return unit == self.unit or (not unit and self.unit != "%")


def infer_column_separator(
    cells: Cells, table_separator: str | None, trained_field: Number | None = None
) -> str:
    """Return the separator that parses the most cells. Raise if it is ambiguous, as in 1,234."""
    point, comma = cells.parsed_numbers.by_separator.values()
    point_margin = int(np.isfinite(point).sum()) - int(np.isfinite(comma).sum())
    if point_margin:
        return "." if point_margin > 0 else ","
    differs = np.isfinite(point) & np.isfinite(comma) & (point != comma)
    row = find_first_true(differs)
    if table_separator or row is None:
        return table_separator or "."
    separator = "," if "," in normalise_text(cells.texts.item(row)) else "."
    if trained_field is not None and separator in trained_field.separators:
        return trained_field.decimal
    # If trailing zeros are omitted, as in 950, 1.2 is not padded, so 1.200 may mean 1200.
    has_integers = trained_field is not None or ((point == comma) & (point != 0)).any()
    is_grouped = has_integers and (comma[differs] % 10 == 0).any()
    if (
        separator == "."
        and not is_grouped
        and (trained_field is None or trained_field.decimal == ".")
    ):
        return "."
    raise cells.make_error(
        row,
        f"may be {point[row]:g} or {comma[row]:g}; set `decimal` to specify the decimal separator",
    )


@dataclass(frozen=True)
class Category(Savable):
    """A categorical column. Each of `labels` is the most frequent variant of its text."""

    name: str
    labels: list[str]
    keep_case: bool = False
    _saved_fields = ("name", "labels", "keep_case")

    @classmethod
    def learn(
        cls, cells: Cells, keep_case: bool, max_labels: int | None = None, keep_na: bool = False
    ) -> Category:
        """Create a field from the `max_labels` most frequent labels. `keep_na` makes NA a label."""
        missing = MISSING_MARKERS - {"na"} if keep_na else MISSING_MARKERS
        raw_values, codes = cells.raw_categories
        groups: dict[_LabelKey, Counter[str]] = {}
        for raw_value, count in zip(raw_values, np.bincount(codes).tolist(), strict=True):
            if normalise_text(raw_value) not in missing:
                group = groups.setdefault(_make_label_key(raw_value, keep_case), Counter())
                group[unicodedata.normalize("NFC", raw_value.strip())] += count
        frequent_keys = sorted(groups, key=lambda key: (-groups[key].total(), key))[:max_labels]
        labels = [groups[key].most_common(1)[0][0] for key in sorted(frequent_keys)]
        return cls(cells.name, labels, keep_case)

    def parse(self, cells: Cells) -> Array:
        """Return each row's index in `labels`, or MISSING_CODE, or UNSEEN_CODE."""
        index_by_label = _build_label_index(tuple(self.labels), self.keep_case)
        raw_values, codes = cells.raw_categories
        return np.array(
            [self._look_up_index(raw_value, index_by_label) for raw_value in raw_values], int
        )[codes]

    def parse_simple_cell(self, cell: object) -> float | None:
        """Return one cell's index in `labels`; NaN if it is missing, and None if it is unseen."""
        index_by_label = _build_label_index(tuple(self.labels), self.keep_case)
        index = self._look_up_index("" if cell is None else str(cell), index_by_label)
        if index >= 0:
            return index
        return math.nan if index == MISSING_CODE else None

    def _look_up_index(self, raw_value: str, index_by_label: dict[str | _LabelKey, int]) -> int:
        if raw_value in index_by_label:
            return index_by_label[raw_value]
        default_code = MISSING_CODE if normalise_text(raw_value) in MISSING_MARKERS else UNSEEN_CODE
        return index_by_label.get(_make_label_key(raw_value, self.keep_case), default_code)


@functools.lru_cache(1024)
def _build_label_index(labels: tuple[str, ...], keep_case: bool) -> dict[str | _LabelKey, int]:
    """Map each label, and its normalised key, to its index."""
    index_by_label: dict[str | _LabelKey, int] = {}
    for index, label in enumerate(labels):
        index_by_label[label] = index_by_label[_make_label_key(label, keep_case)] = index
    return index_by_label


def _make_label_key(raw_value: str, keep_case: bool) -> _LabelKey:
    """Return a key under which variants of a label are equal, such as `Yes.` and `yes`."""
    text = normalise_text(raw_value, keep_case)
    integer_part, _, fraction = text.removeprefix("+").partition(".")
    if integer_part.removeprefix("-").isdecimal() and not fraction.strip("0"):
        return float(integer_part), integer_part
    value, _, unit = parse_number(text)
    if unit or math.isnan(value):
        value = math.inf
    return value, text.removesuffix(".") or text
