"""`bprop grade FILE...`"""

import argparse
import glob
import io
import os
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a submitted script or notebook, or its directory")
    help_text = "the solution (default: selftest.json beside FILE, or else the Lush homework's)"
    add("--against", type=Path, metavar="FILE", help=help_text)
    add("--gradescope", type=Path, metavar="PATH", help="write results.json for one submission")
    add("--csv", type=Path, metavar="PATH", help="write a row of marks for each submission")
    add("--no-extras", action="store_true", help="exclude the extra questions, such as Sigmoid")
    add("--optional", action="store_true", help="also mark the optional questions")
    add("--seed", type=int, metavar="N", help="reproduce an earlier run (default: a new seed)")
    add("--seconds", type=float, metavar="S", help="CPU time limit per method (default: 2)")
    add("--megabytes", type=int, metavar="MB", help="memory limit per submission (default: 1024)")


def run(args: argparse.Namespace) -> int:
    from ..homeworks.exercise import Limits, grade_all, output

    matches = (path for pattern in args.files for path in _expand_pattern(pattern))
    paths = list(dict.fromkeys(map(_find_submission, matches)))
    if args.gradescope and len(paths) > 1:
        raise ValueError(
            f"--gradescope takes one file, not {len(paths)}; for multiple submissions, use --csv"
        )
    # Gradescope needs a results file even for a misnamed submission, to report it to the student.
    if not args.gradescope and not any(map(os.path.exists, paths)):
        raise ValueError(
            f"file {paths[0]} does not exist; `bprop exercise DIR` writes a blank file"
        )
    limit_options = {name: getattr(args, name) for name in ("seconds", "megabytes")}
    limits = Limits(**{name: value for name, value in limit_options.items() if value is not None})
    against = args.against or _find_self_test(args, paths)
    for output_path in filter(None, (args.gradescope, args.csv)):
        _validate_output_path(output_path, [*paths, against] if against else paths)
        output_path.parent.mkdir(parents=True, exist_ok=True)

    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may be unable to encode a name
        sys.stdout.reconfigure(errors="backslashreplace")
    selection = {"extras": not args.no_extras, "optional": args.optional}
    grades = list(grade_all(paths, against=against, seed=args.seed, limits=limits, **selection))
    if args.gradescope:
        output.write_gradescope_results(grades[0], args.gradescope)
    if args.csv:
        output.write_csv(grades, args.csv)
    print(output.format_table(grades[0]) if len(grades) == 1 else output.format_class_table(grades))
    return 0 if all(grade.is_full for grade in grades) else 1


def _expand_pattern(pattern: str) -> list[Path]:
    """Expand a glob pattern, which Windows shells pass to the program unexpanded."""
    matches = [] if os.path.lexists(pattern) else sorted(glob.glob(pattern))
    return [Path(name) for name in matches or [pattern]]


def _find_submission(path: Path) -> Path:
    """For a directory, return its modules.py, its modules.ipynb, or else its only notebook."""
    from ..homeworks.exercise.questions import SUBMISSION_FILE

    if not path.is_dir():
        return path
    script = path / SUBMISSION_FILE
    notebooks = list(path.glob("*.ipynb"))
    candidates = [script, script.with_suffix(".ipynb"), *(notebooks if len(notebooks) == 1 else [])]
    return next(filter(Path.exists, candidates), script)


def _find_self_test(args: argparse.Namespace, paths: list[Path]) -> Path | None:
    """Return the self-test beside a single submission. Recorded marks never use it by default."""
    from ..homeworks.exercise.exercise import SELF_TEST_FILE

    self_test = paths[0].parent / SELF_TEST_FILE
    if not self_test.is_file():
        return None
    if len(paths) > 1 or args.csv or args.gradescope:
        raise ValueError(
            f"the self-test {self_test} indicates a custom exercise; pass its solution with "
            "--against"
        )
    return self_test


def _validate_output_path(path: Path, input_paths: list[Path]) -> None:
    is_input = path.exists() and any(map(path.samefile, filter(os.path.exists, input_paths)))
    if path.suffix.lower() == ".py" or path.is_dir() or is_input:
        raise ValueError(f"cannot overwrite {path} with marks; choose a .json or .csv output path")
