"""The arguments, input and output that `bprop train` and `bprop predict` share."""

import argparse
import contextlib
import io
import re
import sys
import warnings
from collections.abc import Iterator

from ..datasets.table import Table, read_table


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "table",
        metavar="TABLE",
        help="a CSV, .xlsx or Parquet file with a header row, or - for standard input",
    )
    parser.add_argument(
        "--decimal", choices=["point", "comma"], help="the decimal separator, if it is ambiguous"
    )


def get_decimal_separator(args: argparse.Namespace) -> str | None:
    return {"point": ".", "comma": ","}.get(args.decimal)


def read_table_argument(path: str, expected: list[str]) -> Table:
    return read_table(sys.stdin.buffer if path == "-" else path, expected)


@contextlib.contextmanager
def name_options_in_errors(args: argparse.Namespace) -> Iterator[None]:
    """Replace a parameter name in a ValueError, such as `keep_case`, by its option, --keep-case."""

    def format_option(match: re.Match[str]) -> str:
        return "--" + match[1].replace("_", "-") if match[1] in args else match[0]

    try:
        yield
    except ValueError as error:
        raise ValueError(re.sub(r"`(\w+)`", format_option, str(error))) from error


@contextlib.contextmanager
def configure_output(command: str) -> Iterator[None]:
    """Write standard output as UTF-8 in every locale, and print each warning as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_: print(
            f"bprop {command}: warning: {message}", file=sys.stderr
        )
        yield
