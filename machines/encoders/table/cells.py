"""One column of a table, with its cells as text, as normalised text and as parsed numbers."""

import math
import re
import unicodedata
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ....modules.state import Array

MISSING_MARKERS = frozenset(["", "na", "n/a", "nan", "null", "?", "#n/a", "<na>"])
# The additional markers mean "missing" in a numeric column, but may be category labels.
_MISSING_NUMBER_MARKERS = MISSING_MARKERS | {"-", "--", "–", "—", ".", "none", "missing"}
_REAL_TYPES = (float, int, np.floating, np.integer)
_TEXT_DTYPE = np.dtypes.StringDType()
# A number with an optional sign and unit, as in "-$1,234.50", "(12)", "5 %" or "3,5 m2".
_NUMBER_PATTERN = re.compile(
    r"(?P<open>\()?(?P<sign>[-+]?)(?P<currency>[$€£¥₹]?|usd|eur|gbp|chf) ?(?P<inner>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.,])?)(?P<power>e[-+]?\d+)?"
    r"(?:(?<=[.,])--?|(?P<trailing>-)(?![^\W\d_]))?"  # "12,-" and "4-door" are not negative
    r" ?(?P<unit>(?:[%$€£¥₹°]|[^\W\d_])(?:[^\W\d_]|/){0,7}[23]?)?(?(open)\))"
)
# The valid digit strings for each decimal separator. The other separator may group thousands.
_DIGIT_PATTERNS = {
    separator: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}(?:[{thousands}' ]\d{{2,3}})*[{thousands}' ]\d{{3}})"
        rf"(?:[{separator}]\d*)?"
    )
    for separator, thousands in (".,", ",.")
}


def normalise_text(text: str, keep_case: bool = False) -> str:
    """Normalise whitespace, the Unicode form and, unless `keep_case` is true, the letter case."""
    text = " ".join(unicodedata.normalize("NFKC", text).replace("\0", "").split())
    return text if keep_case else text.casefold()


@dataclass(frozen=True)
class ParsedNumbers:
    """A column's values under each decimal separator, "." and ","; NaN for a non-numeric cell.

    `present` marks the cells that are not missing. `unit_codes` are indices into `units`.
    """

    by_separator: dict[str, Array]
    present: Array
    units: list[str]
    unit_codes: Array

    @classmethod
    def from_unitless(cls, with_point: Array, with_comma: Array, present: Array) -> ParsedNumbers:
        """Create parsed numbers that have no unit."""
        return cls({".": with_point, ",": with_comma}, present, [""], np.zeros(len(present), "i1"))

    def is_valid_with(self, separator: str) -> bool:
        """Return whether every cell is a number or missing, given the decimal `separator`."""
        return bool((np.isfinite(self.by_separator[separator]) == self.present).all())


class Cells:
    """A named column. `line_numbers` identify its rows in error messages.

    `header` is the name in the source table. It differs from `name` if the header is duplicated.
    """

    def __init__(self, name: str, cells: ArrayLike, line_numbers: Array, header: str = "") -> None:
        self.name = name
        self.header = header or name
        self.line_numbers = line_numbers
        self.raw = np.asarray(cells, object if isinstance(cells, list | tuple) else None)

    def take(self, rows: Array) -> Cells:
        """Return the column restricted to `rows`, which is a mask or an array of indices."""
        return Cells(self.name, self.raw[rows], self.line_numbers[rows], self.header)

    @cached_property
    def texts(self) -> Array:
        """Every cell as text."""
        cells = self.raw
        if cells.dtype == object:
            cells = np.where([cell is None or str(cell) == "NaT" for cell in cells], "", cells)
        elif cells.dtype.kind == "M":
            cells = np.where(np.isnat(cells), "", cells.astype(str))
        return cells if cells.dtype.kind == "T" else cells.astype(_TEXT_DTYPE)

    @cached_property
    def typed_numbers(self) -> Array | None:
        """The values, with NaN where missing, if the cells have a numeric type; otherwise None."""
        cells = self.raw
        if cells.dtype == object and all(cell is None or is_real(cell) for cell in cells):
            return cells.astype(float)
        return cells.astype(float, copy=False) if cells.dtype.kind in "fiu" else None

    def describe_cell(self, row: int | np.integer) -> str:
        """Return the line number, column name and text of a cell, for a message."""
        return f"row {self.line_numbers[row]}, column {self.name!r}: {self.texts[row][:60]!r}"

    def make_error(self, row: int | np.integer, problem: str) -> ValueError:
        return ValueError(f"{self.describe_cell(row)} {problem}")

    @cached_property
    def raw_categories(self) -> tuple[list[str], Array]:
        """The distinct cell texts, and each row's index into them."""
        return factorise(self.texts.tolist())

    @cached_property
    def normalised_categories(self) -> tuple[list[str], Array]:
        """The distinct normalised cell texts, and each row's index into them."""
        raw_values, codes = self.raw_categories
        normalised, merged_codes = factorise(map(normalise_text, raw_values))
        return normalised, merged_codes[codes]

    @cached_property
    def parsed_numbers(self) -> ParsedNumbers:
        """The cells parsed as numbers."""
        if (values := self.typed_numbers) is not None:
            return ParsedNumbers.from_unitless(values, values, ~np.isnan(values))
        if (simple_numbers := self._parse_simple_numbers()) is not None:
            return simple_numbers
        normalised, codes = self.normalised_categories
        point, comma, units = zip(*map(parse_number, normalised), strict=True)
        units, unit_codes = factorise(units)
        present = np.array([text not in _MISSING_NUMBER_MARKERS for text in normalised])
        by_separator = {".": np.array(point)[codes], ",": np.array(comma)[codes]}
        return ParsedNumbers(by_separator, present[codes], units, unit_codes[codes])

    def _parse_simple_numbers(self) -> ParsedNumbers | None:
        """Parse literals such as -1.5e3 directly. Return None if a cell needs the regex."""
        is_simple = (np.strings.lstrip(self.texts, "0123456789.+-eE ") == "") & (self.texts != "")
        if not all(
            normalise_text(cell) in _MISSING_NUMBER_MARKERS
            for cell in set(self.texts[~is_simple].tolist())
        ):
            return None
        values = np.full(len(is_simple), np.nan)
        try:
            values[is_simple] = self.texts[is_simple].astype(float)
        except ValueError:
            return None
        has_point = is_simple & (np.strings.find(self.texts, ".") >= 0)
        if not has_point.any():
            return ParsedNumbers.from_unitless(values, values, is_simple)
        with_comma = (
            parse_number(normalise_text(self.texts[row]))[1] for row in np.flatnonzero(has_point)
        )
        if all(map(math.isfinite, with_comma)):
            return None  # every "." may be a thousands separator
        return ParsedNumbers.from_unitless(values, np.where(has_point, np.nan, values), is_simple)


def is_real(cell: object) -> bool:
    """Return whether `cell` has a real numeric type. Booleans count as labels."""
    return isinstance(cell, _REAL_TYPES) and not isinstance(cell, bool)


def parse_number(text: str) -> tuple[float, float, str]:
    """Return the value of a normalised `text` with "." and with "," as separator, and its unit."""
    match = _NUMBER_PATTERN.fullmatch(text.replace("−", "-").replace("’", "'"))
    if not match:
        return math.nan, math.nan, ""
    digits = match["digits"]
    is_negative = match["open"] or "-" in (match["sign"], match["inner"], match["trailing"])

    def parse_digits(separator: str, thousands: str) -> float:
        if not _DIGIT_PATTERNS[separator].fullmatch(digits):
            return math.nan
        canonical = (
            digits.replace(thousands, "").replace("'", "").replace(" ", "").replace(separator, ".")
        )
        return float(canonical + (match["power"] or "")) * (-1 if is_negative else 1)

    return parse_digits(".", ","), parse_digits(",", "."), match["currency"] + (match["unit"] or "")


def infer_table_separator(columns: Iterable[Cells]) -> str | None:
    """Return the decimal separator that the columns require, unless their requirements conflict."""
    valid_separators = (
        [separator for separator in ".," if cells.parsed_numbers.is_valid_with(separator)]
        for cells in columns
    )
    unambiguous = {separators[0] for separators in valid_separators if len(separators) == 1}
    return unambiguous.pop() if len(unambiguous) == 1 else None


def factorise[Item: Hashable](items: Iterable[Item]) -> tuple[list[Item], Array]:
    """Return the distinct items in order of appearance, and each item's index into them."""
    index_by_item: dict[Item, int] = {}
    codes = np.fromiter(
        (index_by_item.setdefault(item, len(index_by_item)) for item in items), np.int32
    )
    return list(index_by_item), codes


def find_first_true(mask: Array) -> int | None:
    """Return the index of the first true element of `mask`, or None."""
    return int(mask.argmax()) if mask.any() else None


def format_names(texts: list[str], max_count: int = 6) -> str:
    """Quote and join the first `max_count` of `texts`, and count the remainder."""
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(repr(text[:60]) for text in texts[:max_count]) + suffix
