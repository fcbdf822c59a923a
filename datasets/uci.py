"""Readers for five data sets of the UCI Machine Learning Repository."""

from array import array
from collections.abc import Callable, Sequence
from datetime import datetime

import numpy as np

from . import names
from .lines import FilePath, LineReader, is_number, open_lines, quote_fields
from .records import Readings, Samples

# No valid field contains one of these characters, so all of them can act as separators. An empty
# cell or a decimal comma then changes the number of fields, and the row is rejected.
SEPARATORS = ',;"'


def read_spambase(path: FilePath, min_rows: int = 1) -> Samples:
    """Read a spambase file: rows of 57 numbers and a label, which is 1 for spam.

    A malformed file, or one with fewer than `min_rows` rows, raises a ValueError.
    """

    def parse_label(lines: LineReader, field: str) -> int:
        return lines.parse_integer(field, range(2), "a label")

    return _read_numbers_and_label(path, len(names.SPAMBASE_COLUMNS), parse_label, min_rows)


def read_isolet(path: FilePath, min_rows: int = 1) -> Samples:
    """Read an ISOLET file: rows of 617 numbers and a class from 1 to 26, returned as 0 to 25.

    A malformed file, or one with fewer than `min_rows` rows, raises a ValueError.
    """
    has_full_stop = False

    def parse_label(lines: LineReader, field: str) -> int:
        # Only the full stop distinguishes the last label "2." from a truncated "26.".
        nonlocal has_full_stop
        if has_full_stop and "." not in field:
            raise lines.make_error(
                "a full stop after the label, as in earlier rows", quote_fields(field)
            )
        has_full_stop = field.endswith(".")
        return lines.parse_integer(field, range(1, 27), "a letter's number") - 1

    return _read_numbers_and_label(path, len(names.ISOLET_COLUMNS), parse_label, min_rows)


def read_iris(path: FilePath, min_rows: int = 1) -> Samples:
    """Read an iris file: rows of four lengths and the name of a species.

    A malformed file, or one with fewer than `min_rows` rows, raises a ValueError.
    """

    def parse_label(lines: LineReader, field: str) -> int:
        return _parse_category(lines, field, names.IRIS_CLASSES, "a species")

    return _read_numbers_and_label(path, len(names.IRIS_COLUMNS), parse_label, min_rows)


def read_mushroom(path: FilePath, min_rows: int = 1) -> Samples:
    """Read a mushroom file: rows of a class (e or p) and 22 letters, which `x` holds as strings.

    A malformed file, or one with fewer than `min_rows` rows, raises a ValueError.
    """
    allowed = {
        column: (*symbols, names.MUSHROOM_MISSING)
        for column, symbols in names.MUSHROOM_SYMBOLS.items()
    }
    rows, labels = [], []
    with open_lines(path, SEPARATORS) as lines:
        for fields in lines:
            label, *row = lines.require_field_count(
                fields, 1 + len(allowed), "23 letters, the class first"
            )
            labels.append(_parse_category(lines, label, ("e", "p"), "a class"))
            for field, (column, symbols) in zip(row, allowed.items(), strict=True):
                _parse_category(lines, field, symbols, column)
            rows.append(row)
        lines.require_min_rows(len(rows), min_rows)
    return Samples(np.array(rows, "U1").reshape(-1, len(allowed)), np.array(labels, np.int64))


def read_occupancy(path: FilePath, min_rows: int = 1) -> Readings:
    """Read an occupancy file: a header, then rows of index, timestamp, 5 readings and label.

    A malformed file, or one with fewer than `min_rows` rows, raises a ValueError.
    """
    header = ["date", *names.OCCUPANCY_COLUMNS, "Occupancy"]
    values, labels, times = array("d"), [], []
    with open_lines(path, SEPARATORS) as lines:
        # The header has no name for the row-number column, unless a spreadsheet added a name.
        found = lines.read_fields()[-len(header) :]
        if [name.lower() for name in found] != [name.lower() for name in header]:
            raise lines.make_error(f"the header {','.join(header)}", quote_fields(*found))
        for fields in lines:
            row = fields[1:] if len(fields) > 1 and is_number(fields[0]) else fields
            row[:1] = row[0].split("T", 1)  # ISO 8601 may join the date and the time with a T.
            date, time, *readings, label = lines.require_field_count(
                row, 8, "8 values after the row number (date, time, 5 readings, label)"
            )
            times.append(_parse_timestamp(lines, f"{date} {time}"))
            values.fromlist(lines.parse_floats(readings))
            labels.append(lines.parse_integer(label, range(2), "a label"))
        lines.require_min_rows(len(labels), min_rows)
    x = np.asarray(values).reshape(-1, len(names.OCCUPANCY_COLUMNS))
    return Readings(x, np.array(labels, np.int64), np.array(times, "datetime64[s]"))


def _read_numbers_and_label(
    path: FilePath, n_features: int, parse_label: Callable[[LineReader, str], int], min_rows: int
) -> Samples:
    values, labels = array("d"), []
    expected = f"{n_features + 1} values ({n_features} numbers and a label)"
    with open_lines(path, SEPARATORS) as lines:
        for fields in lines:
            lines.require_field_count(fields, n_features + 1, expected)
            values.fromlist(lines.parse_floats(fields[:-1]))
            labels.append(parse_label(lines, fields[-1]))
        lines.require_min_rows(len(labels), min_rows)
    return Samples(np.asarray(values).reshape(-1, n_features), np.array(labels, np.int64))


def _parse_category(lines: LineReader, field: str, choices: Sequence[str], description: str) -> int:
    if field not in choices:
        raise lines.make_error(f"{description} (one of {', '.join(choices)})", quote_fields(field))
    return choices.index(field)


def _parse_timestamp(lines: LineReader, text: str) -> datetime:
    try:
        # Occupancy depends on local time, so a UTC offset is discarded instead of applied.
        return datetime.fromisoformat(text).replace(tzinfo=None)
    except ValueError:
        raise lines.make_error(
            "a timestamp such as 2015-02-04 17:51:00", quote_fields(text)
        ) from None
