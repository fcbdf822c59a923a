"""bprop train TABLE --target COLUMN --out MODEL"""

import argparse
import dataclasses
import functools
import itertools
import re
from pathlib import Path

from ..trainers.history import DivergenceError
from ..trainers.tables.recipe import Recipe
from ..trainers.tables.training import TableFit, train_table
from .tables import (
    add_table_arguments,
    configure_output,
    get_decimal_separator,
    name_options_in_errors,
    read_table_argument,
)

_MAX_LISTED_COLUMNS = 20
# A workbook is also a zip file, so a model's signature includes the name of its first member.
_OUTPUT_SIGNATURES = {
    "--out": ("a saved model", re.compile(rb"PK.{28}header\.npy", re.DOTALL)),
    "--report": ("an HTML page", re.compile(rb"<!DOCTYPE html>")),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_table_arguments(parser)
    parser.add_argument(
        "--target", required=True, action="append", metavar="COLUMN", help="the column to predict"
    )
    parser.add_argument("--out", required=True, metavar="MODEL", help="the model file to write")
    parser.add_argument(
        "--report", nargs="?", const="", metavar="PAGE", help="write an HTML page (MODEL.html)"
    )
    add_option = parser.add_argument_group(
        "reading the table (default: inferred from its cells)"
    ).add_argument
    add_option("--task", choices=["classification", "regression"])
    add_columns_option = functools.partial(add_option, nargs="+", action="extend", metavar="COLUMN")
    add_columns_option("--ignore", help="columns to exclude")
    add_columns_option("--numeric", help="columns to read as numbers")
    add_columns_option("--categorical", help="columns to read as categories")
    add_option("--keep-case", action="store_true", help="treat 'a' and 'A' as different labels")
    add_option = parser.add_argument_group("training (default: chosen for the table)").add_argument
    add_option("--networks", type=int, metavar="N", help="the size of the ensemble (2 to 5)")
    add_option(
        "--hidden",
        nargs="+",
        type=parse_sizes,
        metavar="N",
        help="hidden sizes, as in 64 32 (64 64 64)",
    )
    add_option("--activation", choices=["relu", "tanh", "logistic", "identity"], help="(relu)")
    add_option("--dropout", type=float, metavar="FRACTION", help="the hidden units' dropout rate")
    add_option("--lr", type=float, help="Adam's initial learning rate")
    add_option("--weight-decay", type=float, metavar="DECAY", help="the initial AdamW weight decay")
    add_option("--batch-size", type=int, metavar="N", help="(16 to 256, by the number of rows)")
    add_option(
        "--epochs", type=int, metavar="N", help="the epoch count; with --patience, the maximum"
    )
    add_option("--patience", type=int, metavar="N", help="stop after N epochs without improvement")
    add_option(
        "--holdout",
        type=float,
        metavar="FRACTION",
        help="the fraction of rows excluded from training",
    )
    add_option("--seed", type=int, help="for the split, the weights and the shuffling (0)")


def parse_sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",")]


def run(args: argparse.Namespace) -> int:
    target, *extra_targets = dict.fromkeys(args.target)
    if extra_targets:
        raise ValueError(
            f"--target is given twice ({target!r}, {extra_targets[0]!r}), but a model has one "
            "target; train one model per target, and pass the other target to --ignore"
        )
    report = Path(args.out).with_suffix(".html") if args.report == "" else args.report
    _validate_paths({"TABLE": args.table, "--out": args.out, "--report": report})
    settings = {field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)}
    settings["hidden"] = args.hidden and list(itertools.chain(*args.hidden))
    settings["decimal"] = get_decimal_separator(args)
    recipe = Recipe(**{name: value for name, value in settings.items() if value is not None})
    with configure_output("train"), name_options_in_errors(args):
        try:
            fit = train_table(read_table_argument(args.table, [target]), target, recipe)
        except DivergenceError as error:
            raise ValueError("training diverged; try a lower `lr` or `weight_decay`") from error
        fit.machine.save(args.out)
        if report:
            from ..reports.training import build_training_page

            curves = {"training": fit.history.train_loss, "validation": fit.history.validation_loss}
            page = build_training_page(
                fit.machine, fit.summaries, fit.notes, fit.scores, fit.importances, curves
            )
            page.write(report)
        _print_summary(fit)
        print(f"Wrote {args.out}" + (f" and {report}" if report else ""))
    return 0


def _validate_paths(arguments: dict[str, str | Path | None]) -> None:
    """Check the paths before training. An output may overwrite only a file of the same type."""
    paths = {option: Path(path) for option, path in arguments.items() if path is not None}
    for (option, path), (other_option, other_path) in itertools.combinations(paths.items(), 2):
        is_same = path.samefile(other_path) if path.exists() and other_path.exists() else False
        if is_same or path.resolve() == other_path.resolve():
            raise ValueError(
                f"{option} and {other_option} are the same file, {other_path}; pass distinct paths"
            )
    del paths["TABLE"]
    for option, path in paths.items():
        if path.exists() and not path.is_file():
            raise ValueError(
                f"{option} {path} is a directory, a device or a pipe; pass a file path"
            )
        if not path.resolve().parent.is_dir():
            raise ValueError(f"cannot write {option} {path}: there is no directory {path.parent}")
        file_type, signature = _OUTPUT_SIGNATURES[option]
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                if not signature.match(file.read(64)):
                    raise ValueError(
                        f"{option} {path} exists and is not {file_type}; pass another path"
                    )


def _print_summary(fit: TableFit) -> None:
    width = min(30, max(len(_format_name(summary.name)) for summary in fit.summaries))
    for summary in fit.summaries:
        print(f"{_format_name(summary.name):{width}}  {summary.description}")

    print("\nImportance, as the fraction of the increase in loss when a column is shuffled:")
    ranked = list(fit.importances.items())
    for name, fraction in ranked[:_MAX_LISTED_COLUMNS]:
        print(f"{fraction:7.1%}  {_format_name(name)}")
    if omitted := ranked[_MAX_LISTED_COLUMNS:]:
        print(f"{sum(fraction for _, fraction in omitted):7.1%}  the other {len(omitted)} together")

    print("", *fit.notes, sep="\n")
    if fit.scores:
        print(fit.scores.note)
        for metric in fit.scores.metrics:
            print(f"Held-out {metric.name}: {metric.network:.4g} (baseline {metric.baseline:.4g})")


def _format_name(name: str) -> str:
    return name if name and name.isprintable() else repr(name)
