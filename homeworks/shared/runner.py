"""Running a driver and writing its report."""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from bprop.reports import Page

from .experiment import Experiment
from .report import HomeworkReport
from .source import find_library_files, format_file_source


def write_report(driver: ModuleType, experiment: Experiment, directory: Path) -> HomeworkReport:
    """Run `driver`, and write its `report.html` and `results.json` into `directory`."""
    report = driver.solve(experiment)
    path = Path(str(driver.__file__))
    report.section("Source")
    report.code(path.read_text(encoding="utf-8-sig"), f"{path.name}, which wrote this report")
    report.text(
        "The backpropagation itself is in these files of bprop: the modules with their fprop and "
        "bprop, the training step that calls them, the optimisers, and the loops around the step. "
        "The modules' methods for second derivatives are omitted."
    )
    for file in find_library_files(driver):
        report.code(format_file_source(file), file.__name__)
    report.save(directory)
    return report


def write_index(results: Mapping[str, HomeworkReport | Exception], path: Path) -> None:
    """Write a page with a link to each report, or with the error that prevented it."""
    page = Page("The homeworks")
    for name, result in results.items():
        page.section(name)
        if isinstance(result, HomeworkReport):
            page.link(result.title, f"{name}/report.html")
            page.items(result.format_summary())
        else:
            page.text(f"Failed: {result}")
    page.write(path)


def run_as_script(driver: str) -> None:
    """Run `bprop homework DRIVER OPTIONS` for the command `python DRIVER OPTIONS`."""
    sys.argv[1:1] = ["homework", driver]
    runpy.run_module("bprop.cli", run_name="__main__")
