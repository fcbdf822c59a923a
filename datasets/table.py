"""Read a table as columns of text. The caller infers the column types."""

import gzip
import io
import os
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from .._common.memory import require_memory
from .formats import read_parquet_columns, read_text_rows, read_workbook_rows
from .header import NumberedRow, validate_header
from .lines import FilePath

_TEXT_DTYPE = np.dtypes.StringDType()
_CHUNK_CELLS = 1 << 16
_CHUNK_BYTES = 1 << 24
_BYTES_PER_CELL = 32  # a StringDType cell has 16 bytes, doubled while chunks are concatenated
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls


@dataclass(frozen=True)
class Table:
    """The unparsed cells of a table. `len(table)` is the number of rows.

    Attributes:
        names: The column names.
        columns: One array per name. Cells are strings, except in Parquet's float columns.
        lines: The line number of each row in the file.
    """

    names: list[str]
    columns: list[np.ndarray]
    lines: np.ndarray

    def items(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield `(name, column)` pairs, like `dict.items` and `DataFrame.items`."""
        return zip(self.names, self.columns, strict=True)

    def __len__(self) -> int:
        return len(self.lines)


def read_table(source: FilePath | BinaryIO, expected: Sequence[str] = ()) -> Table:
    """Read a table from delimited text such as CSV, from a workbook, or from a Parquet file.

    Args:
        source: A path or a binary stream. The format is detected from the content, which may be
            gzipped.
        expected: Column names that identify the header. The header is the first line that
            contains the most of them, and earlier lines are skipped.
    """
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            return read_table(file, expected)
    name = str(getattr(source, "name", "<input>"))
    data = _read_bytes(source, name)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = _read_bytes(gzip.GzipFile(fileobj=io.BytesIO(data)), name)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{name} is a corrupt gzip file ({error})") from None

    if data.startswith(b"PAR1") and b"\0" in data[:1000]:
        names, columns = read_parquet_columns(data, name)
        return Table(names, columns, np.arange(1, 1 + max(map(len, columns), default=0)))
    read_rows = read_workbook_rows if data.startswith(_WORKBOOK_SIGNATURES) else read_text_rows
    rows = read_rows(data, name, expected)
    del data
    return _build_table(rows, name, expected)


def _read_bytes(stream: io.BufferedIOBase | BinaryIO, name: str) -> bytes:
    """Read all of `stream`, or raise a MemoryError if its cells would not fit in memory."""
    chunks, required_bytes = [], 0
    while chunk := stream.read(_CHUNK_BYTES):
        chunks.append(chunk)
        required_bytes += 2 * len(chunk) + _BYTES_PER_CELL * sum(map(chunk.count, b",;\t|\n"))
        require_memory(required_bytes, f"reading {name}", "use fewer rows")
    return b"".join(chunks)


def _build_table(rows: Iterator[NumberedRow], name: str, expected: Sequence[str]) -> Table:
    """Build a table from `rows`, the first of which is the header."""
    lines, columns = _transpose_rows(rows)
    if len(columns) > 1:
        header_indices = np.flatnonzero(np.all([cells == cells[0] for cells in columns], axis=0))
    else:
        header_indices = []
    validate_header(columns, name, int(lines[0]), expected, lines[header_indices[1:]])
    end = len(lines)  # spreadsheets export trailing rows that contain only separators
    while end > 1 and not any(cells[end - 1].strip() for cells in columns):
        end -= 1
    names = [cells[0].strip() for cells in columns]
    return Table(names, [cells[1:end] for cells in columns], lines[1:end])


def _transpose_rows(rows: Iterator[NumberedRow]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the line numbers and the columns. Chunking bounds the number of Python strings."""
    lines, chunks, chunk = array("q"), [], []
    for line, cells in rows:
        lines.append(line)
        chunk += cells
        if len(chunk) >= _CHUNK_CELLS:
            chunks.append(np.array(chunk, _TEXT_DTYPE))
            chunk = []
    chunks.append(np.array(chunk, _TEXT_DTYPE))
    width = sum(map(len, chunks)) // len(lines)
    columns = [np.concatenate([chunk[i::width] for chunk in chunks]) for i in range(width)]
    return np.array(lines), columns
