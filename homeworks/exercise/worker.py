"""The process that grades one submission. It communicates with `runner` through files.

The worker logs the name of each step before running it. If a step terminates the process, the
runner starts a new worker, which records that step as crashed and continues with the next step.
"""

import contextlib
import dataclasses
import faulthandler
import io
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .exceptions import to_grading_error
from .exercise import Exercise
from .loading import load, resolve_lazy_imports
from .marking import mark_submission
from .marks import GradingError, Status, make_failed_marks
from .questions import SUBMISSION_FILE
from .runner import (
    JOB_FILE,
    MARKS_FILE,
    OUT_OF_MEMORY_EXIT_CODE,
    STEP_LOG_FILE,
    TRACEBACK_FILE,
    Limits,
)

_MAX_OUTPUT_BYTES = 1000
_WALL_TIMEOUT_FACTOR = 3  # the wall-clock timeout of a step, as a multiple of its CPU timeout
_IMPORT_TIMEOUT_FACTOR = 3  # the timeout for importing the file, as a multiple of Limits.seconds


class _OutputCapture(io.RawIOBase):
    """A stream that stores its first `_MAX_OUTPUT_BYTES` bytes, and discards the rest."""

    captured = b""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.captured += bytes(data[: _MAX_OUTPUT_BYTES + 1 - len(self.captured)])
        return len(data)

    def get_text(self) -> str:
        suffix = "\n[truncated]" if len(self.captured) > _MAX_OUTPUT_BYTES else ""
        return self.captured[:_MAX_OUTPUT_BYTES].decode(errors="replace") + suffix


class _TimedStepRunner:
    """A step runner whose timeout terminates the process."""

    def __init__(self, directory: Path, timeout: float, fatal_steps: dict[str, str]) -> None:
        self.timeout = timeout
        self.fatal_steps = fatal_steps
        self.step_log = (directory / STEP_LOG_FILE).open("wb", buffering=0)
        self.traceback_file = (directory / TRACEBACK_FILE).open("wb", buffering=0)
        if sys.platform != "win32":  # dump the traceback, and then let SIGPROF end the process
            faulthandler.register(signal.SIGPROF, self.traceback_file, chain=True)

    def __call__[Result](
        self, name: str, action: Callable[[], Result], timeout_factor: float = 1
    ) -> Result:
        if name in self.fatal_steps:
            raise GradingError(Status.CRASHED, self.fatal_steps[name])
        self.step_log.write(f"{name}\n".encode())
        # Both timers terminate the process instead of raising, so they also stop a bare `except`
        # and a loop in C. ITIMER_PROF measures CPU time, which is independent of the system load.
        timeout = self.timeout * timeout_factor
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, timeout)
        wall_timeout = timeout * _WALL_TIMEOUT_FACTOR
        faulthandler.dump_traceback_later(wall_timeout, file=self.traceback_file, exit=True)
        try:
            return action()
        except MemoryError:
            os._exit(OUT_OF_MEMORY_EXIT_CODE)  # leaked memory would make the later steps fail too
        except BaseException as error:
            raise to_grading_error(error) from None


def _set_resource_limits(megabytes: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    size = megabytes << 20
    limits = {resource.RLIMIT_AS: size, resource.RLIMIT_FSIZE: size, resource.RLIMIT_CORE: 0}
    for resource_id, limit in limits.items():
        # setrlimit can fail on macOS, and fails wherever the hard limit is already lower.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource_id, (limit, limit))


def _import_submission(exercise: Exercise) -> ModuleType:
    source = Path(SUBMISSION_FILE).read_bytes()
    submission = load(SUBMISSION_FILE)
    resolve_lazy_imports(submission, source, [question.name for question in exercise.questions])
    return submission


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C must not be marked as a crash
    directory = Path.cwd()
    job = json.loads((directory / JOB_FILE).read_bytes())
    limits = Limits(**job["limits"])
    exercise = Exercise.from_json(job["exercise"], allow_source=True)
    (directory / JOB_FILE).unlink()  # the file contains the solution
    capture = _OutputCapture()
    run_step = _TimedStepRunner(directory, limits.seconds, job["fatal_steps"])
    os.dup2(1, 2)  # the runner reads stderr only for start-up errors
    _set_resource_limits(limits.megabytes)
    stream = io.TextIOWrapper(io.BufferedWriter(capture), "utf-8", "backslashreplace")
    sys.stdout = sys.stderr = stream
    np.seterr(all="ignore")  # passes with LARGE_SCALE are expected to overflow
    try:
        submission = run_step(
            "import", lambda: _import_submission(exercise), _IMPORT_TIMEOUT_FACTOR
        )
    except GradingError as error:
        hint = error.hint or "Top-level code calls a method that is not written yet."
        import_error = GradingError(Status.CRASHED, f"The file does not load. {hint}")
        marks = make_failed_marks(exercise.questions, import_error)
    else:
        marks = mark_submission(exercise, vars(submission), job["seed"], run_step)
    with contextlib.suppress(ValueError):  # the submission may have closed the stream
        stream.flush()
    result = {"marks": [dataclasses.asdict(mark) for mark in marks], "printed": capture.get_text()}
    (directory / MARKS_FILE).write_text(json.dumps(result))
    os._exit(0)  # `os._exit` does not join threads that the submission started


if __name__ == "__main__":
    main()
