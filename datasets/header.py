"""Find the header row of a table, and reject a table without a header."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from .lines import is_number, quote_fields

type NumberedRow = tuple[int, list[str]]  # a line number, and the cells on that line
HEADER_SEARCH_ROWS = 100
_SAMPLE_ROWS = 2000


def find_header(rows: list[list[str]], expected: Sequence[str]) -> tuple[tuple[int, ...], int]:
    """Return the score and the index of the row that is most likely to be the header."""
    expected_names = [_normalise_name(name) for name in expected]

    def score_row(index: int) -> tuple[int, ...]:
        row = rows[index]
        names = {_normalise_name(cell) for cell in row} - {""}
        following_widths = [
            len(following) for following in rows[index + 1 : index + 10] if following
        ]
        n_matching = sum(len(row) <= width <= len(row) + 1 for width in following_widths)
        # The second criterion ranks a header above a one-cell title equal to an expected name.
        return (
            sum(name in names for name in expected_names),
            min(len(names), 2),
            2 * n_matching >= len(following_widths),
        )

    scores = [score_row(index) for index in range(len(rows))]
    best_score = max(scores, default=())
    return best_score, scores.index(best_score) if scores else 0


def validate_header(
    columns: list[np.ndarray],
    name: str,
    line: int,
    expected: Sequence[str],
    duplicate_lines: np.ndarray,
) -> None:
    """Raise a ValueError if the first row resembles data, or recurs at `duplicate_lines`."""
    header = [cells[0].strip() for cells in columns]
    if _is_data_row(header, columns, expected) and not (
        len(duplicate_lines) and _is_non_numeric(header)
    ):
        raise ValueError(
            f"{name} has no header row: line {line} ({quote_fields(', '.join(header))}) resembles "
            "a data row; add a first line that names the columns"
        )
    if len(duplicate_lines) and _is_non_numeric(header):  # concatenated files repeat the header
        raise ValueError(f"{name}, line {duplicate_lines[0]} repeats the header; delete that line")


def _is_data_row(header: list[str], columns: list[np.ndarray], expected: Sequence[str]) -> bool:
    """Return whether most header cells, and all `expected` names, resemble their columns' data."""
    numbers = [float(name) for name in header if is_number(name)]
    if len(numbers) > 1 and (np.diff(numbers) == 1).all() and len(numbers) >= len(header) - 1:
        return False  # the columns are numbered, or named by year
    expected_names = set(map(_normalise_name, expected))
    cell_matches = []
    for name, cells in zip(header, columns, strict=True):
        is_cell = bool(name) and _resembles_cells(name, cells[1 : 1 + _SAMPLE_ROWS])
        if _normalise_name(name) in expected_names and not is_cell:
            return False
        cell_matches.append(is_cell)
    return 2 * sum(cell_matches) > len(cell_matches)


def _resembles_cells(name: str, cells: np.ndarray) -> bool:
    """Return whether `name` occurs in `cells`, or is a number close to their range."""
    if not is_number(name.replace(",", ".")):
        return bool((np.strings.strip(cells) == name).any())
    texts = (cell.replace(",", ".") for cell in cells.tolist())
    values = [float(text) for text in texts if is_number(text)]
    values = [value for value in values if np.isfinite(value)]
    if not values:
        return False
    span = max(values) - min(values)
    return min(values) - span <= float(name.replace(",", ".")) <= max(values) + span


def _is_non_numeric(header: list[str]) -> bool:
    return not any(map(is_number, header))


def _normalise_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
