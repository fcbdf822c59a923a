"""Parsers for the table formats: delimited text, workbooks and Parquet."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .._common.memory import require_memory
from .header import HEADER_SEARCH_ROWS, NumberedRow, find_header
from .lines import quote_fields

_SEPARATORS = "\t;|,"  # ordered by preference: the first separators rarely occur inside a cell
_MAX_CELL_LENGTH = 1 << 24


def read_text_rows(data: bytes, name: str, expected: Sequence[str]) -> Iterator[NumberedRow]:
    """Return the header and the data rows of delimited text, all with the same number of cells."""
    text = _decode_lines(data, name)
    head = list(itertools.islice(text, HEADER_SEARCH_ROWS))
    if not any(map(str.strip, head)):
        raise ValueError(f"{name} is empty")
    separator, skip_count = _detect_layout(head, expected)
    rows = _parse_csv(itertools.chain(head[skip_count:], text), separator, name, skip_count)
    line, header = next(rows)
    if len(header) == 1:  # in a one-column table, a blank line is a row with an empty cell
        rows = ((line_number, cells or [""]) for line_number, cells in rows)
    else:
        rows = (row for row in rows if len(row[1]) > 1 or "".join(row[1]).strip())
    first_rows = list(itertools.islice(rows, HEADER_SEARCH_ROWS))
    if first_rows and all(len(cells) == len(header) + 1 for _, cells in first_rows):
        if not any(cells[-1].strip() for _, cells in first_rows):
            header = [*header, ""]
        elif _has_row_names([cells for _, cells in first_rows], head[-1], separator):
            header = ["", *header]
    return _validate_row_lengths(
        itertools.chain([(line, header)], first_rows, rows), len(header), name
    )


def read_workbook_rows(data: bytes, name: str, expected: Sequence[str]) -> Iterator[NumberedRow]:
    """Return the header and the data rows of the first sheet with the most `expected` names."""
    from python_calamine import CalamineError, CalamineWorkbook

    best_score, best_rows = (), None
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for title in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(title, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            head = [[_format_cell(cell) for cell in row] for row in sheet[:HEADER_SEARCH_ROWS]]
            score, skip_count = find_header(head, expected)
            if score > best_score:
                best_score, best_rows = score, enumerate(sheet[skip_count:], skip_count + 1)
    except CalamineError as error:
        raise ValueError(f"{name} cannot be read as a workbook ({error})") from None
    if best_rows is None:
        raise ValueError(f"{name} is empty")
    return ((line, [_format_cell(cell) for cell in row]) for line, row in best_rows)


def read_parquet_columns(data: bytes, name: str) -> tuple[list[str], list[np.ndarray]]:
    """Return the column names and the columns. Non-float columns are converted to text."""
    from arro3.core import DataType
    from arro3.io import read_parquet

    if not data.endswith(b"PAR1"):
        raise ValueError(f"{name} cannot be read as Parquet (the file is truncated)")
    try:
        table = read_parquet(io.BytesIO(data)).read_all()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # arro3's PanicException is not a subclass of Exception
        raise ValueError(f"{name} cannot be read as Parquet ({error})") from None
    require_memory(32 * table.num_rows * table.num_columns, f"reading {name}", "use fewer rows")
    columns = []
    for column in table.columns:
        if DataType.is_floating(column.type):
            columns.append(np.array(column.to_pylist(), float))
            continue
        if not DataType.is_nested(column.type) and not DataType.is_boolean(column.type):
            with contextlib.suppress(Exception):  # fails for non-UTF-8 bytes or a named time zone
                column = column.cast(DataType.large_string())
        columns.append(
            np.array(list(map(_format_cell, column.to_pylist())), np.dtypes.StringDType())
        )
    # pandas stores an unnamed index as a column with a generated name.
    names = [
        "" if column_name.startswith("__index_level_") else column_name.strip()
        for column_name in table.column_names
    ]
    return names, columns


def _decode_lines(data: bytes, name: str) -> io.TextIOWrapper:
    """Decode UTF-8, Windows-1252, or UTF-16 with a byte-order mark, and normalise line endings."""
    from bs4.dammit import UnicodeDammit

    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if text[:1000].count("\0") > 1:
        raise ValueError(f'{name} is neither text nor a known format; save the file as "CSV UTF-8"')
    # A StringIO would use four bytes per character.
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")


def _detect_layout(head: list[str], expected: Sequence[str]) -> tuple[str, int]:
    """Return the separator and the number of lines that precede the header."""
    # R's write.table separates by spaces, and quotes the names.
    separators = _SEPARATORS + (" " if '" "' in head[0] else "")
    candidates = []
    for separator in separators:
        reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
        row_offsets, rows = [0], []
        with _allow_long_cells():
            for cells in reader:
                rows.append(cells)
                row_offsets.append(reader.line_num)
        score, index = find_header(rows, expected)
        candidates.append((score, separator, row_offsets[index]))
    _, separator, skip_count = max(candidates, key=lambda candidate: (candidate[0], -candidate[2]))
    return separator, skip_count


def _parse_csv(
    lines: Iterable[str], separator: str, name: str, skip_count: int
) -> Iterator[NumberedRow]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skip_count + 1
    try:
        with _allow_long_cells():
            for cells in reader:
                yield line, cells
                line = skip_count + reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"{name}, line {line} has a quote that is not closed at the end of its cell; "
            'write " as ""'
        ) from None


@contextlib.contextmanager
def _allow_long_cells() -> Iterator[None]:
    previous_limit = csv.field_size_limit(_MAX_CELL_LENGTH)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _has_row_names(rows: list[list[str]], line: str, separator: str) -> bool:
    """Return whether each row's extra cell is an R row name, not part of a number like "1,5"."""
    are_distinct = len({cells[0] for cells in rows}) == len(rows)
    has_decimal_point = any("." in cell for cells in rows for cell in cells)
    return are_distinct and (separator != "," or line.startswith('"') or has_decimal_point)


def _validate_row_lengths(
    rows: Iterable[NumberedRow], width: int, name: str
) -> Iterator[NumberedRow]:
    for row in rows:
        line, cells = row
        if len(cells) == width:
            yield row
        elif any(map(str.strip, cells)):
            problem = "fewer cells than the header; complete it or delete it"
            if len(cells) > width:
                problem = "more cells than the header; name each column, and quote separators"
            raise ValueError(
                f"{name}, line {line} ({quote_fields(', '.join(cells))}) has {problem}"
            )


def _format_cell(cell: object) -> str:
    """Format a typed cell as in a CSV file. A workbook stores the label 3 as the float 3.0."""
    if cell is None:
        return ""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
