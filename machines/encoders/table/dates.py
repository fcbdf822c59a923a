"""Detect columns of dates, and their sort order."""

import re

import numpy as np

from ....modules.state import Array
from .cells import MISSING_MARKERS, Cells, normalise_text

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*\.?"
_YEAR = r"(?:19|20)\d\d"
_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)?"
_DAY_PATTERNS = (
    r"\d{4}([-/.])\d\d?\1\d\d?",  # 2024-01-31
    r"\d\d?([-/.])\d\d?\2(?:\d\d){1,2}",  # 31.01.2024, 1/31/24
    rf"{_YEAR}[-/][01]\d|[01]?\d/{_YEAR}",  # 2024-01, 1/2024
    rf"(?:\d\d?[a-z.]{{0,2}}[- ])?{_MONTH}[- ](?:\d\d?[a-z]{{0,2}},? )?\d{{2,4}}",  # 31 jan 2024
    rf"\d\d?[- ]{_MONTH}",  # 31-jan
)
_DATE = re.compile(
    rf"(?:[a-z]+,? )?(?:{'|'.join(_DAY_PATTERNS)})(?:,?[ t]{_TIME}.{{0,12}})?|{_TIME}"
)
_COMPACT_DATE = re.compile(rf"{_YEAR}(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])")
_SAMPLE_SIZE = 500  # the number of evenly spaced cells from which a column is classified


def are_dates(cells: Cells) -> bool:
    """Return whether most cells are dates or times, with separators or a month name."""
    texts = _sample_texts(cells)
    return sum(bool(_DATE.fullmatch(text)) for text in texts) > len(texts) / 2


def are_compact_dates(values: Array) -> bool:
    """Return whether all the given integers are dates of the form YYYYMMDD."""
    sample = values[:: 1 + len(values) // _SAMPLE_SIZE]
    return all(_COMPACT_DATE.fullmatch(f"{value:.0f}") for value in sample)


def are_years(values: Array) -> bool:
    """Return whether all `values` are integers from 1800 to 2100."""
    return bool(len(values) and ((values % 1 == 0) & (values >= 1800) & (values <= 2100)).all())


def detect_sort_direction(cells: Cells) -> int:
    """Return 1 if the dates ascend, -1 if they descend, and 0 if they are unsorted.

    The day-first and the month-first interpretation are both tried.
    """
    values = cells.parsed_numbers.by_separator["."][cells.parsed_numbers.present]
    if np.isfinite(values).all():
        key_sequences = [values[:: 1 + len(values) // _SAMPLE_SIZE, None].tolist()]
    else:
        dates = [text for text in _sample_texts(cells) if _DATE.fullmatch(text)]
        key_sequences = [
            [_make_sort_key(date, day_first) for date in dates] for day_first in (True, False)
        ]
    if any(_is_sorted(keys) for keys in key_sequences):
        return 1
    return -1 if any(_is_sorted(keys[::-1]) for keys in key_sequences) else 0


def _is_sorted(keys: list[list[int]]) -> bool:
    """Return whether `keys` vary, and 95% of the keys are close to their sorted index."""
    ordered, key_count = sorted(keys), len(keys)
    if key_count < 10 or ordered[key_count // 10] == ordered[-1 - key_count // 10]:
        return False
    max_displacement = key_count // 20
    is_in_order = [
        ordered[max(i - max_displacement, 0)]
        <= key
        <= ordered[min(i + max_displacement, key_count - 1)]
        for i, key in enumerate(keys)
    ]
    return sum(is_in_order) >= 0.95 * key_count


def _sample_texts(cells: Cells) -> list[str]:
    present_indices = np.flatnonzero(cells.parsed_numbers.present)
    texts = map(
        normalise_text,
        cells.texts[present_indices[:: 1 + len(present_indices) // _SAMPLE_SIZE]].tolist(),
    )
    return [text for text in texts if text not in MISSING_MARKERS]


def _make_sort_key(date: str, day_first: bool) -> list[int]:
    """Return the numeric fields of `date`, from the year down to the second."""
    time_match = re.search(_TIME, date)
    day = date[: time_match.start()] if time_match else date
    numbers = [int(digits) for digits in re.findall(r"\d+", day)]
    if month_match := re.search(_MONTH, day):
        month = _MONTHS.index(month_match[0][:3]) + 1
        if len(numbers) == 1 and day[0].isdigit():  # the date has no year, as in 31-jan
            numbers.append(0)
        numbers = [numbers[-1], month, *numbers[:-1]]
    elif numbers and numbers[0] < 1000:  # the year is the last field
        *rest, year = numbers
        numbers = [year, *(reversed(rest) if day_first else rest)]
    if time_match:
        hour, *rest = (int(digits) for digits in re.findall(r"\d+", time_match[0])[:3])
        if time_match[0].endswith("m"):
            hour = hour % 12 + (12 if time_match[0].endswith("pm") else 0)
        numbers += [hour, *rest]
    return numbers
