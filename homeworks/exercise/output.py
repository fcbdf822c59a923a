"""Formatting grades as a text table, as Gradescope's results.json and as a CSV file."""

import csv
import itertools
import json
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

from ..._common.spreadsheet import escape_cell
from .marks import Grade, Mark, Status, escape_control_characters, format_verdict
from .questions import SUBMISSION_FILE, round_points

_DEFAULT_FILE_NAMES = (SUBMISSION_FILE, Path(SUBMISSION_FILE).with_suffix(".ipynb").name)


def format_table(grade: Grade) -> str:
    """Format a row for each mark. Consecutive marks with the same hint show it once."""
    module_width = max(len(mark.module) for mark in grade.marks) + 2
    part_width = max(len(mark.part) for mark in grade.marks) + 2
    lines = []
    for hint, marks in itertools.groupby(grade.marks, lambda mark: mark.hint):
        for mark in marks:
            names = f"{mark.module:<{module_width}}{mark.part:<{part_width}}"
            lines.append(f"{names}{_format_score(mark)}  {mark.status}")
        description, *example = hint.split("\n")
        lines += textwrap.wrap(description, 80, initial_indent="    -> ", subsequent_indent=" " * 7)
        lines += [" " * 9 + line for line in example]
    return "\n".join([*lines, "", _format_summary(grade)])


def format_class_table(grades: Sequence[Grade]) -> str:
    """Format each student's total, followed by the findings for that submission."""
    lines = []
    for name, grade in zip(_infer_student_names(grades), grades, strict=True):
        lines.append(f"{_format_score(grade, width=2)}  {name}")
        lines += [f"         {_escape_line(finding)}" for finding in grade.findings()]
    full_count = sum(grade.is_full for grade in grades)
    summary = f"Full marks: {full_count} of {len(grades)} (seed {grades[0].seed})"
    return "\n".join([*lines, "", summary])


def write_gradescope_results(grade: Grade, path: Path) -> None:
    marks_by_module = itertools.groupby(grade.marks, lambda mark: mark.module)
    tests = [
        _to_gradescope_test(mark, f"{major}.{minor}")
        for major, (_, marks) in enumerate(marks_by_module, 1)
        for minor, mark in enumerate(marks, 1)
    ]
    # The output contains submitted text, which Gradescope must not render as HTML or Markdown.
    formats = dict.fromkeys(["output_format", "test_output_format", "test_name_format"], "text")
    results = {"score": grade.score, "output": _format_summary(grade), **formats, "tests": tests}
    path.write_text(json.dumps(results, indent=2) + "\n")


def write_csv(grades: Sequence[Grade], path: Path) -> None:
    parts = [mark.name for mark in grades[0].marks]
    # Excel decodes a CSV file as UTF-8 only if it starts with a byte-order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(["student", "file", "score", "max_score", *parts, "seed", "feedback"])
        for name, grade in zip(_infer_student_names(grades), grades, strict=True):
            texts = name, str(grade.path), " | ".join(grade.findings())
            student, file_name, feedback = (escape_cell(_escape_line(text)) for text in texts)
            part_scores = [round_points(mark.score) for mark in grade.marks]
            scores = [grade.score, grade.max_score, *part_scores]
            writer.writerow([student, file_name, *scores, grade.seed, feedback])


def _infer_student_names(grades: Sequence[Grade]) -> list[str]:
    """Name each student after the file, or after its directory if the file has the default name."""
    paths = (Path(os.path.abspath(grade.path)) for grade in grades)
    student_paths = [
        path.parent if path.name in _DEFAULT_FILE_NAMES else path.with_suffix("") for path in paths
    ]
    common_directory = os.path.commonpath([path.parent for path in student_paths])
    return [_escape_line(path.relative_to(common_directory).as_posix()) for path in student_paths]


def _format_summary(grade: Grade) -> str:
    basis = "a self-test, on the handout's examples" if grade.is_self_test else f"seed {grade.seed}"
    total = f"Total: {_format_score(grade)} ({basis})"
    if not grade.printed:
        return total
    return f"Your code printed:\n{textwrap.indent(grade.printed.rstrip(), '  | ')}\n\n{total}"


def _to_gradescope_test(mark: Mark, test_number: str) -> dict[str, object]:
    return {
        "name": mark.name,
        "number": test_number,
        "score": round_points(mark.score),
        "max_score": round_points(mark.max_score),
        "status": "passed" if mark.status is Status.RIGHT else "failed",
        "output": format_verdict(mark),
    }


def _format_score(result: Mark | Grade, width: int = 1) -> str:
    return f"{round(result.score, 2):{width}g}/{round(result.max_score, 2):g}"


def _escape_line(text: str) -> str:
    return escape_control_characters(text).replace("\n", "\\n")
