"""Read text as lines of fields, with errors that give the line number.

The data set readers share this handling of line endings, byte-order marks, blank lines and white
space. They never allocate from a size in a file's header: arrays grow as rows are read.
"""

import gzip
import io
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, TextIO

FilePath = str | os.PathLike[str]


class LineReader:
    """Iterates over the fields of each non-blank line."""

    def __init__(self, text: TextIO, name: str, separators: str) -> None:
        self.name = name
        self.line_number = 0
        self._text = text
        self._separators = separators
        self._remaining_fields: list[str] = []

    def __iter__(self) -> Iterator[list[str]]:
        while fields := self.read_fields():
            yield fields

    def read_fields(self) -> list[str]:
        """Return the current line's unread fields, or else the next line's fields, or [] at EOF."""
        fields, self._remaining_fields = self._remaining_fields, []
        while not fields and (line := self._text.readline()):
            self.line_number += 1
            if "\ufffd" in line or "\0" in line:
                raise self.make_error("UTF-8 text", "other bytes; save the file as UTF-8 text")
            for separator in self._separators:
                line = line.replace(separator, " ")
            fields = line.split()
        return fields

    def take_fields(self, count: int, expected: str) -> list[str]:
        """Consume and return the next `count` fields, which must be on one line."""
        fields = self.read_fields()
        self.require_field_count(fields[:count], count, expected)
        self._remaining_fields = fields[count:]
        return fields[:count]

    @property
    def is_at_line_start(self) -> bool:
        return not self._remaining_fields

    def require_field_count(self, fields: list[str], count: int, expected: str) -> list[str]:
        """Return `fields`, or raise a ValueError if their number is not `count`."""
        if not fields:
            raise self.make_error(expected, "the end of the file")
        if len(fields) != count:
            value_count = "1 value" if len(fields) == 1 else f"{len(fields)} values"
            hint = "; look for a title, an empty cell or a comma inside a number"
            raise self.make_error(
                expected,
                f"{value_count}: {quote_fields(*fields)}{hint if self._separators else ''}",
            )
        return fields

    def require_min_rows(self, row_count: int, min_rows: int) -> None:
        """Raise a ValueError if `row_count < min_rows`, as in a file truncated between rows."""
        if row_count < min_rows:
            expected = "at least one row" if min_rows == 1 else f"{min_rows} rows"
            raise self.make_error(
                expected, f"the end of the file after {row_count}; is the file truncated?"
            )

    def parse_floats(self, fields: Sequence[str], *, finite_only: bool = True) -> list[float]:
        """Convert `fields` to floats, or raise a ValueError that quotes the first invalid field."""
        try:
            values = list(map(float, fields))
            # Checking the sum of the row is much faster than checking each field.
            if math.isfinite(sum(values)) and "_" not in "".join(fields):
                return values
        except ValueError:
            pass
        for field in fields:
            if not is_number(field) or (finite_only and not math.isfinite(float(field))):
                raise self.make_error("a finite number such as 0.5", quote_fields(field))
        return list(map(float, fields))

    def parse_integer(self, field: str, allowed: range, description: str) -> int:
        """Convert a field such as `26`, or ISOLET's `26.`, to an integer in `allowed`."""
        value = float(field) if is_number(field) else math.nan
        if not (value.is_integer() and int(value) in allowed):
            raise self.make_error(
                f"{description} ({allowed[0]} to {allowed[-1]})", quote_fields(field)
            )
        return int(value)

    def take_integer(self, allowed: range, description: str) -> int:
        return self.parse_integer(self.take_fields(1, description)[0], allowed, description)

    def make_error(self, expected: str, found: str) -> ValueError:
        line = max(self.line_number, 1)
        return ValueError(f"{self.name}, line {line}: expected {expected}, found {found}")


@contextmanager
def open_lines(source: FilePath | BinaryIO, separators: str = "") -> Iterator[LineReader]:
    """Open a path (gzipped if it ends in .gz), or read a binary stream without closing it.

    Fields are separated by white space and by any character in `separators`.
    """
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        stream = gzip.GzipFile(name) if name.endswith(".gz") else open(name, "rb")  # noqa: SIM115
    else:
        name = str(getattr(source, "name", "<input>"))
        stream = io.BytesIO(source.read())
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
        lines = LineReader(text, name, separators)
        try:
            yield lines
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise lines.make_error("an intact gzip file", f"a corrupt one ({error})") from None


def is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return "_" not in field  # float() accepts digit separators, as in 1_0


def quote_fields(*fields: str) -> str:
    """Quote `fields` for an error message, truncated and with control characters escaped."""
    text = " ".join(fields[:40])
    return repr(text if len(text) <= 40 else text[:37] + "...")
