"""`bprop check [FILE.py[:Name]]`: check the built-in modules, or those that a file defines."""

import argparse
import contextlib
import json
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from .._common.user_file import run_file

if TYPE_CHECKING:
    from ..gradcheck import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        metavar="FILE.py[:Name]",
        help="a Python file to run, and optionally one class in it (default: the built-in modules)",
    )
    parser.add_argument("--json", action="store_true", help="print the reports as JSON")
    parser.add_argument("--seed", type=int, default=0, help="for inputs and probes (default: 0)")


def run(args: argparse.Namespace) -> int:
    from .. import modules
    from ..gradcheck.examples import find_module_classes

    if args.seed < 0:
        raise ValueError(f"--seed must be a non-negative integer, not {args.seed}")
    with contextlib.redirect_stdout(sys.stderr):  # keep the file's output out of the JSON
        # getattr resolves a lazy import, and vars() does not
        built_in = (getattr(modules, name) for name in modules.__all__)
        candidates = _load_definitions(args.target) if args.target else built_in
        classes = find_module_classes(candidates)
        if not classes:
            raise ValueError(f"{args.target} defines no subclass of Module that has an fprop")
        reports = [(cls.__name__, _check_class(cls, args.seed)) for cls in classes]
    all_passed = all(report for _, report in reports)
    if args.json:
        records = [{"class": name, **report.as_dict()} for name, report in reports]
        print(json.dumps({"passed": all_passed, "modules": records}, indent=2))
    else:
        for _, report in reports:
            print(f"PASS: {report.name}" if report and not report.notes else report)
        counts = Counter(report.verdict for _, report in reports)
        print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return 0 if all_passed else 1


def _check_class(cls: type, seed: int) -> Report:
    """Check one class. An exception gives an inconclusive report instead of ending the run."""
    from ..gradcheck import Report
    from ..gradcheck.classes import check_class

    try:
        return check_class(cls, seed)
    except Exception as error:
        return Report(
            cls.__name__, reason=_describe_error(error, sys.modules[cls.__module__].__file__)
        )


def _load_definitions(target: str) -> list[object]:
    """Run the file in `target`, and return the named object or all objects that it defines."""
    filename, colon, name = target.rpartition(":")
    path, name = (Path(filename), name) if colon and name.isidentifier() else (Path(target), "")
    if not path.is_file():
        raise ValueError(f"{path} is not a Python file; pass FILE.py or FILE.py:Name")
    # The checked file may import modules from its own directory.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        namespace = run_file(path)
        requested = getattr(namespace, name, None)  # resolves a lazy import, which may raise
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"cannot run {path}: {_describe_error(error, str(path.resolve()))}"
        ) from error
    definitions = {
        key: value
        for key, value in vars(namespace).items()
        if getattr(value, "__module__", "") == namespace.__name__
    }
    if name and name not in vars(namespace):
        raise ValueError(
            f"{path} has no {name}; the file defines {', '.join(definitions) or 'nothing'}"
        )
    return [requested] if name else list(definitions.values())


def _describe_error(error: BaseException, filename: str | None) -> str:
    """Format an exception, with the last line number of `filename` in its traceback."""
    line_numbers, cause = [], error
    while cause:
        frames = traceback.walk_tb(cause.__traceback__)
        line_numbers += [
            line_number for frame, line_number in frames if frame.f_code.co_filename == filename
        ]
        cause = cause.__cause__
    return (
        f"{type(error).__name__}{f' at line {line_numbers[-1]}' if line_numbers else ''}: {error}"
    )
