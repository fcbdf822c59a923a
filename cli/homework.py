"""bprop homework NAME"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import cloudpickle

from bprop._common.user_file import run_file
from bprop.homeworks.shared.experiment import Experiment
from bprop.homeworks.shared.report import HomeworkReport
from bprop.homeworks.shared.runner import write_index, write_report
from bprop.trainers import local_pool

HOMEWORKS = ("spambase", "isolet", "occupancy", "mushroom", "digits", "iris")
SEED_COUNT = 5
MAX_WORKERS = 8  # more workers use more memory, and do not speed up these short sweeps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "name", metavar="NAME", help=f"{', '.join(HOMEWORKS)}, all, or your copy of a driver (*.py)"
    )
    add("--data", type=Path, metavar="DIR", help="data directory (default: $BPROP_DATA, if set)")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="for reports (default: out)")
    add("--seed", type=int, default=0, metavar="N", help="the first of five seeds (default: 0)")
    add("--modules", type=Path, metavar="FILE", help="your own modules, for spambase or isolet")


def run(args: argparse.Namespace) -> int:
    drivers = [_load_driver(name) for name in (HOMEWORKS if args.name == "all" else [args.name])]
    if args.modules and not all(getattr(driver, "TAKES_MODULES", False) for driver in drivers):
        raise ValueError(f"--modules applies only to spambase and isolet, not to {args.name}")
    if args.seed < 0:
        raise ValueError(f"--seed must be non-negative, not {args.seed}")
    _require_writable(args.out)

    results: dict[str, HomeworkReport | Exception] = {}
    seeds = range(args.seed, args.seed + SEED_COUNT)
    with local_pool(MAX_WORKERS) as pool:
        experiment = Experiment(args.data, args.modules, seeds, pool)
        for driver in drivers:
            try:
                results[driver.NAME] = _run_driver(driver, experiment, args.out / driver.NAME)
            except (ValueError, OSError, ArithmeticError) as error:
                if args.name != "all":
                    raise
                print(f"bprop homework {driver.NAME}: {error}", file=sys.stderr)
                results[driver.NAME] = error
    if args.name == "all":
        write_index(results, args.out / "index.html")
        print(f"index: {args.out / 'index.html'}")
    return 1 if any(isinstance(result, Exception) for result in results.values()) else 0


def _load_driver(name: str) -> ModuleType:
    if name in HOMEWORKS:
        return importlib.import_module(f"bprop.homeworks.{name}")
    if not name.endswith(".py"):
        raise ValueError(f"unknown homework {name!r}; choose {', '.join(HOMEWORKS)} or all")
    driver = run_file(name)
    if not (hasattr(driver, "NAME") and hasattr(driver, "solve")):
        raise ValueError(f"{name} is not a driver: the file must define NAME and solve(experiment)")
    cloudpickle.register_pickle_by_value(driver)  # the workers cannot import the file by name
    return driver


def _require_writable(directory: Path) -> None:
    """Raise an `OSError` before training starts if `directory` is not writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        message = (
            f"cannot write into {directory} ({error.strerror}); choose another path with --out"
        )
        raise OSError(message) from None


def _run_driver(driver: ModuleType, experiment: Experiment, directory: Path) -> HomeworkReport:
    report = write_report(driver, experiment, directory)
    lines = [
        *report.format_summary(),
        f"data: {report.source}",
        f"report: {directory / 'report.html'}",
    ]
    print(driver.NAME, *lines, sep="\n  ", flush=True)
    return report
