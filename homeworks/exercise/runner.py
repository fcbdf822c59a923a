"""Grading a submission in a subprocess. This isolates crashes, but is not a security sandbox."""

import dataclasses
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import types
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..._common.threads import get_cpu_count
from .exercise import Exercise
from .loading import load
from .marks import (
    Grade,
    GradingError,
    Mark,
    Status,
    escape_control_characters,
    format_hint,
    make_failed_marks,
)
from .notebooks import Notebook, is_notebook
from .questions import SUBMISSION_FILE
from .solution import StrPath, read_exercise

# The files in the worker's directory through which the runner and the worker communicate.
JOB_FILE = "job.json"
STEP_LOG_FILE = "steps.txt"
TRACEBACK_FILE = "traceback.txt"
MARKS_FILE = "marks.json"
OUT_OF_MEMORY_EXIT_CODE = 77

_MAX_SCRIPT_MEGABYTES = 1
_MAX_NOTEBOOK_MEGABYTES = 100  # a notebook includes its output images
# BLAS threads only add memory and CPU time for small arrays, and `plt.show()` must not block.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MPLBACKEND": "Agg"}


@dataclass(frozen=True)
class Limits:
    """The resource limits for grading one submission.

    Attributes:
        seconds: The CPU time for all passes of one method, from 0.1 to 3600. The wall-clock timeout
            is three times this value, and importing the file may take three times as long as a
            method. Windows enforces only the wall-clock timeout.
        megabytes: The address space of the grading process, at least 256. Only Linux enforces it.
    """

    seconds: float = 2.0
    megabytes: int = 1024

    def __post_init__(self) -> None:
        if not 0.1 <= self.seconds <= 3600:
            raise ValueError(f"time limit seconds={self.seconds} must be from 0.1 to 3600")
        if not 256 <= self.megabytes <= 1 << 20:
            raise ValueError(
                f"memory limit megabytes={self.megabytes} must be from 256 to {1 << 20}"
            )


def grade(
    path: StrPath,
    *,
    against: StrPath | None = None,
    seed: int | None = None,
    extras: bool = True,
    optional: bool = False,
    limits: Limits | None = None,
) -> Grade:
    """Grade one script or notebook in a subprocess.

    A missing or invalid submission scores 0, and does not raise. The subprocess has the caller's
    permissions: it is not a security sandbox.

    Args:
        path: The submission.
        against: The instructor's solution, or a handout's `selftest.json`. The default is the
            built-in exercise.
        seed: Determines the random sizes and values. The default is a new seed for each call.
        extras: Whether to mark the questions that the solution lists in `EXTRAS`.
        optional: Whether to mark the questions that the solution lists in `OPTIONAL`.
        limits: The time and memory limits. The default is `Limits()`.

    Examples:
        >>> from bprop.homeworks.exercise import write_exercise
        >>> result = grade(write_exercise("work"))
        >>> result.score, result.max_score
        (0, 46)
    """
    exercise = read_exercise(against, extras, optional)
    return _grade_file(Path(path), exercise, _resolve_seed(seed), limits or Limits())


def grade_all(
    paths: Iterable[StrPath],
    *,
    against: StrPath | None = None,
    seed: int | None = None,
    extras: bool = True,
    optional: bool = False,
    limits: Limits | None = None,
) -> Iterator[Grade]:
    """Grade several submissions in parallel, and yield their grades in the order of `paths`.

    All submissions use the same seed, and one runs on each CPU. The keyword arguments are those of
    `grade`.
    """
    seed = _resolve_seed(seed)
    exercise = read_exercise(against, extras, optional)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        yield from pool.map(
            lambda path: _grade_file(Path(path), exercise, seed, limits or Limits()), paths
        )


def load_checked(path: StrPath) -> types.ModuleType:
    """Grade a submission of the built-in exercise, and then `load` it.

    Raises:
        ValueError: Unless `Euclidean`, `Linear`, `Tanh`, `NNLayer` and `NN2Layer` all get full
            marks. The message lists the findings.
    """
    result = grade(path, extras=False)
    if not result.is_full:
        findings = "".join(f"\n  {line}" for line in result.findings())
        raise ValueError(f"{path} must pass the grader before training; fix these parts:{findings}")
    return load(path)


def _resolve_seed(seed: int | None) -> int:
    if seed is not None and seed < 0:
        raise ValueError(f"seed must be non-negative, not {seed}")
    return secrets.randbelow(10**9) if seed is None else seed


def _grade_file(path: Path, exercise: Exercise, seed: int, limits: Limits) -> Grade:
    names = [question.name for question in exercise.questions]
    try:
        source, notebook = _read_submission(path, names)
    except GradingError as error:
        marks, printed = make_failed_marks(exercise.questions, error), ""
    else:
        marks, printed = _mark_in_worker(path, source, exercise, seed, limits)
        if notebook:
            marks = [_add_notebook_locations(mark, notebook) for mark in marks]
    marks = [dataclasses.replace(mark, hint=escape_control_characters(mark.hint)) for mark in marks]
    printed = escape_control_characters(printed)
    return Grade(path, seed, tuple(marks), printed, exercise.is_self_test)


def _read_submission(path: Path, names: list[str]) -> tuple[bytes, Notebook | None]:
    """Return the script that defines `names`, and the notebook if `path` is a notebook."""
    try:
        if not path.is_file():
            raise GradingError(Status.BLANK, f"File {path} does not exist.")
        max_megabytes = _MAX_NOTEBOOK_MEGABYTES if is_notebook(path) else _MAX_SCRIPT_MEGABYTES
        if path.stat().st_size > max_megabytes << 20:
            hint = f"The file is over {max_megabytes} MB; submit only the code."
            raise GradingError(Status.CRASHED, hint)
        if not is_notebook(path):
            return path.read_bytes(), None
        notebook = Notebook(path.read_bytes())
        return notebook.extract_script(names), notebook
    except (OSError, ValueError, SyntaxError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        hint = format_hint(f"The file cannot be read: {reason}")
        raise GradingError(Status.CRASHED, hint) from None


def _add_notebook_locations(mark: Mark, notebook: Notebook) -> Mark:
    if notebook.syntax_errors and mark.hint.startswith("The file defines no "):
        hint = f"{mark.hint} Is it in a cell that is not valid Python? {notebook.syntax_errors[0]}"
        return dataclasses.replace(mark, hint=hint)
    return dataclasses.replace(mark, hint=notebook.translate_line_numbers(mark.hint))


def _mark_in_worker(
    path: Path, source: bytes, exercise: Exercise, seed: int, limits: Limits
) -> tuple[list[Mark], str]:
    """Return the marks and the captured output. Restart the worker after each fatal step."""
    fatal_steps: dict[str, str] = {}  # the hint for each step that has terminated a worker
    job = {"exercise": exercise.to_json(), "seed": seed, "limits": dataclasses.asdict(limits)}
    while True:
        with tempfile.TemporaryDirectory(prefix="bprop-", ignore_cleanup_errors=True) as name:
            directory = Path(name)
            (directory / SUBMISSION_FILE).write_bytes(source)
            (directory / JOB_FILE).write_text(json.dumps(job | {"fatal_steps": fatal_steps}))
            exit_code = _run_worker(directory)
            if exit_code == 0 and (directory / MARKS_FILE).exists():
                result = json.loads((directory / MARKS_FILE).read_bytes())
                records = result["marks"]
                marks = [
                    Mark(**record | {"status": Status(record["status"])}) for record in records
                ]
                return marks, result["printed"]
            step_names = _read_if_exists(directory / STEP_LOG_FILE).splitlines()
            traceback = _read_if_exists(directory / TRACEBACK_FILE)
            if not step_names:
                reason = traceback.strip().rpartition("\n")[2] or f"exit code {exit_code}"
                raise OSError(f"the grader's worker failed before it loaded {path}: {reason}")
            fatal_steps[step_names[-1]] = _explain_termination(exit_code, traceback, limits)


def _run_worker(directory: Path) -> int:
    """Run a worker, which enforces its own timeouts and captures its own output, until it exits."""
    command = [sys.executable, "-P", "-m", f"{__package__}.worker"]  # -P: no cwd in sys.path
    environment = os.environ | _ENVIRONMENT
    if "PYTHONPATH" in environment:  # relative paths would resolve against the worker's directory
        paths = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, paths)))
    with (directory / TRACEBACK_FILE).open("wb") as stderr:
        exit_code = subprocess.call(
            command,
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
        )
    if exit_code == -signal.SIGINT:
        raise KeyboardInterrupt
    return exit_code


def _explain_termination(exit_code: int, traceback: str, limits: Limits) -> str:
    """Return the hint for a dead worker. Only a timeout writes `traceback`, innermost first."""
    if traceback:
        match = re.search(rf'[/\\]{re.escape(SUBMISSION_FILE)}", line (\d+)', traceback)
        hint = "The code was still running at the time limit; is there an infinite loop?"
        return format_hint(hint, match and match[1])
    if exit_code == OUT_OF_MEMORY_EXIT_CODE:
        return f"The code exceeded the memory limit of {limits.megabytes} MB."
    return f"The code ended the process, with exit code {exit_code}."


def _read_if_exists(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""
