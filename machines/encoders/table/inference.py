"""Infer whether a column is numeric, categorical or unusable. docs/tables.md has the rules."""

import re
from dataclasses import dataclass, replace

import numpy as np

from ....modules.state import Array
from .cells import MISSING_MARKERS, Cells, find_first_true, format_names, normalise_text
from .dates import are_compact_dates, are_dates
from .fields import MISSING_CODE, UNSEEN_CODE, Category, Number, infer_column_separator

# The column kinds that other modules test for. Only the first two kinds are used as inputs.
NUMBERS, CATEGORIES, DATES, ROW_INDICES = "numbers", "categories", "dates or times", "row numbers"
_CODES = "codes"  # integers that are treated as labels
_IDENTIFIERS = "identifiers or names, which seldom repeat"
_CONSTANT = "the same in every row"

_MAX_LABELS = 200  # the limit per input column; rarer labels are encoded like unseen labels
_LOW_CARDINALITY = 20  # up to this many distinct values may be a rating scale or a set of options
_BOOLEAN_WORDS = {"yes", "no", "true", "false"}

# The words of a column's name that affect inference. Only the head word is compared.
_CODE_WORDS = {"id", "key", "code", "zip", "zipcode", "postcode", "postalcode", "plz"}
_DATE_WORDS = {"date", "timestamp"}
# A column with one of these head words is never a row index.
_COUNT_WORDS = {"year", "month", "week", "day", "hour", "time", "age"}
_CLASS_WORDS = {"class", "label", "category"}


@dataclass(frozen=True)
class ColumnSummary:
    """A description of how a column was read. `field` is None if the column is excluded."""

    name: str
    kind: str
    field: Number | Category | None
    description: str

    def with_role(self, role: str) -> ColumnSummary:
        return replace(self, description=f"{role}; {self.description}")


@dataclass(frozen=True)
class ColumnReader:
    """Reads columns with one table's conventions. `decimal` is inferred unless `is_explicit`."""

    decimal: str | None
    is_explicit: bool = False
    keep_case: bool = False

    def read(
        self, cells: Cells, kind: str | None = None, training_mask: Array | None = None
    ) -> ColumnSummary:
        """Read an input column, as `kind` if given. Labels come from rows in `training_mask`."""
        kind = kind or self.infer_kind(cells)
        if kind == NUMBERS:
            advice = "correct or empty it, or name the column in `categorical` or `ignore`"
            return self.read_numbers(cells, advice)
        if kind == CATEGORIES:
            keep_na = is_na_abbreviation(cells)
            source = cells if training_mask is None else cells.take(training_mask)
            field = Category.learn(source, self.keep_case, _MAX_LABELS, keep_na)
            return self.summarise_categories(cells, field)
        return ColumnSummary(cells.name, kind, None, f"left out: {kind}")

    def infer_kind(self, cells: Cells, is_target: bool = False) -> str:
        """Return NUMBERS, CATEGORIES, or a description of why the column is unusable."""
        if not cells.name or re.fullmatch(r"Unnamed: \d+", cells.name):  # pandas's default name
            return "it has no name"
        if (
            not cells.parsed_numbers.present.any()
            and set(cells.normalised_categories[0]) <= MISSING_MARKERS
        ):
            return "empty"
        values, is_invalid = self._parse_values(cells)
        if cells.parsed_numbers.present.any() and not is_invalid.any():
            kind = NUMBERS if is_target else _infer_numeric_kind(cells.name, values)
            if kind != _CODES:
                return kind
        elif are_dates(cells):
            return DATES
        elif _is_numeric_with_invalid_cells(cells, values, is_invalid):
            return NUMBERS  # `read_numbers` then reports the first invalid cell
        return _infer_label_kind(cells, is_target)

    def read_numbers(self, cells: Cells, advice: str) -> ColumnSummary:
        """Read a column as numbers. Raise ValueError, with `advice`, at the first invalid cell."""
        parsed = cells.parsed_numbers
        values, is_invalid = self._parse_values(cells)
        if (row := find_first_true(is_invalid)) is not None:
            problem = "is not a number like the rest of its column"
            if is_invalid.sum() > 1:
                problem += f" (nor are {is_invalid.sum() - 1} more cells)"
            elif row == 0:
                advice = f"if this is a row of units, delete it; else {advice}"
            raise cells.make_error(row, f"{problem}; {advice}")
        if cells.typed_numbers is not None:
            separator, separators = ".", "." if (values[parsed.present] % 1).any() else ""
        else:
            separator = (
                self.decimal if self.is_explicit else infer_column_separator(cells, self.decimal)
            )
            separators = "".join(
                character
                for character in ".,"
                if (np.strings.find(cells.texts, character) >= 0).any()
            )
        unit = parsed.units[parsed.unit_codes[parsed.present.argmax()]]
        field = Number(cells.name, separator or ".", unit, separators)

        observed = parsed.by_separator[field.decimal][parsed.present]
        text = (
            f"numbers from {observed.min():.6g} to {observed.max():.6g}"
            if len(observed)
            else "numbers"
        )
        if unit:
            text += f", in {unit!r}"
        if separator == "," and separators:
            text += ", with a decimal comma"
        if len(observed) < len(values):
            text += f"; {len(values) - len(observed)} missing"
        return ColumnSummary(cells.name, NUMBERS, field, text)

    def summarise_categories(self, cells: Cells, field: Category) -> ColumnSummary:
        """Describe the labels of `field`, and the cells that it merges or treats as missing."""
        codes = field.parse(cells)
        raw_values, raw_codes = cells.raw_categories
        label_codes = np.zeros(len(raw_values), int)
        label_codes[raw_codes] = codes
        merged, missing_markers = [], []
        for raw_value, code in zip(raw_values, label_codes.tolist(), strict=True):
            if code >= 0 and normalise_text(raw_value, True) != normalise_text(
                field.labels[code], True
            ):
                merged.append(f"{raw_value!r} read as {field.labels[code]!r}")
            elif code == MISSING_CODE and normalise_text(raw_value):
                missing_markers.append(raw_value)

        text = f"{len(field.labels)} categories: {format_names(field.labels, 4)}"
        if merged:
            text += f"; {merged[0]}"
        if len(merged) > 1:
            text += f" (and {len(merged) - 1} more like it)"
        if rare_count := (codes == UNSEEN_CODE).sum():
            text += f"; {rare_count} rows have rarer ones"
        if missing_count := (codes == MISSING_CODE).sum():
            text += f"; {missing_count} missing"
        if missing_markers:
            text += f", counting {format_names(missing_markers, 3)}"
        return ColumnSummary(cells.name, CATEGORIES, field, text)

    def _parse_values(self, cells: Cells) -> tuple[Array, Array]:
        """Return the values under the most likely separator, and a mask of the invalid cells."""
        parsed = cells.parsed_numbers
        separator = (
            self.decimal if self.is_explicit else infer_column_separator(cells, self.decimal or ".")
        )
        values = parsed.by_separator[separator or "."]
        unit = np.bincount(parsed.unit_codes[np.isfinite(values)], minlength=1).argmax()
        return values, parsed.present & ~(np.isfinite(values) & (parsed.unit_codes == unit))


def is_class_target(name: str, values: Array) -> bool:
    """Return whether the numeric target `values` are class labels rather than measurements."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= 2:
        return True
    if (distinct % 1).any() or len(distinct) > len(values) / 3:
        return False
    is_consecutive = (
        distinct[0] in (0, 1) and (np.diff(distinct) == 1).all() and len(distinct) <= 50
    )
    is_balanced = counts.min() >= counts.max() / 3
    has_class_name = _get_head_word(name) in _CLASS_WORDS | _CODE_WORDS
    return len(distinct) <= 10 or has_class_name or bool(is_consecutive and is_balanced)


def is_na_abbreviation(cells: Cells) -> bool:
    """Return whether NA resembles the other labels, such as EU and APAC, or K and Cl."""
    labels = {raw_value.strip() for raw_value in cells.raw_categories[0]}
    others = [label for label in labels if normalise_text(label) not in MISSING_MARKERS]
    if "NA" in labels:
        pattern = "[A-Z]{2,5}"
    elif "Na" in labels:
        pattern = "[A-Z][a-z]?"
    else:
        return False
    similar = [label for label in others if re.fullmatch(pattern, label)]
    return len(similar) > len(others) / 2 and not _BOOLEAN_WORDS & set(map(normalise_text, others))


def is_na_class(cells: Cells) -> bool:
    """Return whether NA is a target class, because it is an abbreviation or a frequent label."""
    texts, codes = cells.normalised_categories
    if "na" not in texts:
        return False
    is_common = np.mean(codes == texts.index("na")) >= 0.1
    others = set(texts) - {"na"}
    are_names = all(len(text) > 1 and text[0].isalpha() for text in others)
    return is_na_abbreviation(cells) or bool(
        is_common and are_names and not others & _BOOLEAN_WORDS
    )


def _infer_numeric_kind(name: str, values: Array) -> str:
    observed = values[~np.isnan(values)]
    if observed.min() == observed.max() and len(observed) == len(values):
        return _CONSTANT
    if _get_head_word(name) in _DATE_WORDS and observed.min() > 10_000:
        return DATES  # the values are days or seconds since an epoch
    if (observed % 1).any():
        return NUMBERS
    if are_compact_dates(observed):
        return DATES
    n_distinct = len(np.unique(observed))
    if _get_head_word(name) in _CODE_WORDS:
        return _IDENTIFIERS if _is_mostly_unique(n_distinct, len(observed)) else _CODES
    if _get_head_word(name) in _COUNT_WORDS:
        return NUMBERS
    is_dense = n_distinct == len(values) >= _LOW_CARDINALITY and np.ptp(observed) < 1.5 * len(
        values
    )
    is_row_index = is_dense or (len(values) > 4 and (np.diff(values) == 1).all())
    return ROW_INDICES if is_row_index else NUMBERS


def _infer_label_kind(cells: Cells, is_target: bool) -> str:
    texts, counts = _count_values(cells)
    n_distinct, n_rows = np.count_nonzero(counts), counts.sum()
    is_multiword = np.average([text.count(" ") for text in texts], weights=counts) >= 2
    if _is_mostly_unique(int(n_distinct), n_rows):
        return "free text" if is_multiword else _IDENTIFIERS
    if is_target:
        return CATEGORIES
    if is_multiword and n_distinct > _MAX_LABELS:
        return "free text"
    return CATEGORIES if n_distinct > 1 or n_rows < len(cells.line_numbers) else _CONSTANT


def _is_mostly_unique(n_distinct: int, n_rows: int) -> bool:
    return n_distinct == n_rows > 4 or n_distinct > max(_LOW_CARDINALITY / 2, n_rows / 2)


def _is_numeric_with_invalid_cells(cells: Cells, values: Array, is_invalid: Array) -> bool:
    """Return whether a column is numeric with some invalid cells, not labels with digits."""
    parsed = cells.parsed_numbers
    _, codes = cells.normalised_categories
    _, counts = _count_values(cells)
    is_number = np.isfinite(np.stack(list(parsed.by_separator.values()))).any(axis=0)
    # A suffix is a unit only if it follows several distinct numbers; "2. Married" has no unit.
    first_indices = np.flatnonzero(is_number)[np.unique(codes[is_number], return_index=True)[1]]
    unit_counts = np.bincount(parsed.unit_codes[first_indices], minlength=len(parsed.units))
    is_unit = (unit_counts > 1) | [not unit for unit in parsed.units]
    is_number &= is_unit[parsed.unit_codes]

    n_distinct_numbers = len(np.unique(codes[is_number]))
    if is_number.sum() <= counts.sum() / 2 and n_distinct_numbers <= np.count_nonzero(counts) / 2:
        return False
    if (values[np.isfinite(values)] % 1).any():
        return True
    invalid_counts = counts[np.unique(codes[is_invalid])]
    is_frequent = invalid_counts.min() >= max(3, counts.sum() / 100)
    is_rating_scale = n_distinct_numbers <= _LOW_CARDINALITY and is_frequent  # as in 1, 2, 3+
    is_varied = (
        len(invalid_counts) > _LOW_CARDINALITY
        and (is_invalid & ~is_number).sum() > counts.sum() / 10
    )
    return not (is_rating_scale or is_varied or _get_head_word(cells.name) in _CODE_WORDS)


def _count_values(cells: Cells) -> tuple[list[str], Array]:
    """Return the distinct normalised texts and their counts. A missing marker has the count 0."""
    texts, codes = cells.normalised_categories
    return texts, np.where([text in MISSING_MARKERS for text in texts], 0, np.bincount(codes))


def _get_head_word(name: str) -> str:
    """Return "id" for "CustomerID" and for "store_id", and "lines" for "lines of code"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = re.findall(r"[^\W\d_]+", normalise_text(spaced))
    if "of" in words:
        words = words[: words.index("of")]
    return words[-1] if words else ""
