"""The reader for the standard input of the iris homework's program."""

from array import array
from typing import BinaryIO

import numpy as np

from .lines import FilePath, LineReader, open_lines, quote_fields
from .records import Problem

MAX_ROWS = 10_000_000
MAX_COLUMNS = 100_000
MAX_HIDDEN = 10_000
FORMAT_DESCRIPTION = (
    "the input is: inputs, hidden nodes, rows, columns, training rows, rows, columns, test rows"
)


def read_problem(source: FilePath | BinaryIO) -> Problem:
    """Read the iris program's input from a path, or from a stream such as `sys.stdin.buffer`.

    The input is the number of inputs, the number of hidden nodes, a training matrix and a test
    matrix. A matrix is its row count, its column count and its rows. A training row contains the
    inputs and then the targets; a test row contains only the inputs.
    """
    with open_lines(source) as lines:
        try:
            return _parse_problem(lines)
        except ValueError as error:
            # The header format varies by course year, so the cause often precedes the error.
            raise ValueError(f"{error} ({FORMAT_DESCRIPTION})") from None


def _parse_problem(lines: LineReader) -> Problem:
    n_inputs = lines.take_integer(range(1, MAX_COLUMNS), "the number of inputs")
    n_hidden = lines.take_integer(range(1, MAX_HIDDEN + 1), "the number of hidden nodes")

    n_rows = lines.take_integer(range(1, MAX_ROWS + 1), "the number of training rows")
    n_columns = lines.take_integer(
        range(n_inputs + 1, MAX_COLUMNS + 1), "the number of training columns"
    )
    train, _ = _read_matrix(lines, n_rows, n_columns, "training")

    n_rows = lines.take_integer(range(MAX_ROWS + 1), "the number of test rows")
    n_columns = lines.take_integer(range(1, MAX_COLUMNS + 1), "the number of test columns")
    if n_columns != n_inputs:
        raise lines.make_error(f"{n_inputs} test columns, one for each input", str(n_columns))
    test, test_text = _read_matrix(lines, n_rows, n_columns, "test")

    if extra_fields := lines.read_fields():
        raise lines.make_error(
            f"the end of the input after {n_rows} test rows", quote_fields(*extra_fields)
        )
    return Problem(
        n_hidden, train[:, :n_inputs].copy(), train[:, n_inputs:].copy(), test, test_text
    )


def _read_matrix(
    lines: LineReader, n_rows: int, n_columns: int, split_name: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    values, text = array("d"), []
    for row in range(1, n_rows + 1):
        expected = f"{n_columns} numbers for {split_name} row {row} of {n_rows}"
        # A row that starts a line must end it, or an extra value would shift all later rows.
        if lines.is_at_line_start:
            fields = lines.require_field_count(lines.read_fields(), n_columns, expected)
        else:
            fields = lines.take_fields(n_columns, expected)
        values.fromlist(lines.parse_floats(fields))
        text.append(" ".join(fields))
    return np.asarray(values).reshape(n_rows, n_columns), tuple(text)
