"""bprop predict MODEL TABLE"""

import argparse
import csv
import math
import sys
from collections.abc import Iterable

from .._common.spreadsheet import escape_cell
from ..machines import Classifier, Regressor, TableEncoder, load
from ..modules.state import Array
from .tables import (
    add_table_arguments,
    configure_output,
    get_decimal_separator,
    name_options_in_errors,
    read_table_argument,
)

_CHUNK_ROWS = 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file from bprop train")
    add_table_arguments(parser)
    parser.add_argument(
        "--probabilities", action="store_true", help="add a column for each class's probability"
    )


def run(args: argparse.Namespace) -> int:
    machine = load(args.model)
    encoder = machine.encoder
    if not isinstance(encoder, TableEncoder):
        raise ValueError(
            f"MODEL {args.model} has no column names; create the model with bprop train"
        )
    if args.probabilities and isinstance(machine, Regressor):
        raise ValueError(f"--probabilities needs a classifier, but {args.model} is a regressor")
    with configure_output("predict"), name_options_in_errors(args):
        rows = encoder.parse(
            read_table_argument(args.table, encoder.names), get_decimal_separator(args)
        )
        header = [encoder.target]
        if args.probabilities:
            header += [f"P({label})" for label in machine.classes]
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(escape_cell, header))
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows[start : start + _CHUNK_ROWS]
            columns = [_format_predictions(machine, machine.predict(chunk))]
            if args.probabilities:
                columns += [
                    map("{:.7g}".format, p) for p in machine.predict_proba(chunk).T.tolist()
                ]
            writer.writerows(zip(*columns, strict=True))
    return 0


def _format_predictions(machine: Classifier | Regressor, predictions: Array) -> Iterable[str]:
    if isinstance(machine, Classifier):
        return map(escape_cell, predictions)
    assert machine.target_encoder is not None
    # float32 gives seven significant digits, relative to the scale of the targets.
    decimals = 6 - math.floor(math.log10(machine.target_encoder.scale[0]))
    return (repr(round(value, decimals)) for value in predictions.tolist())
