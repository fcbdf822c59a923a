"""Marking a file without a worker process, which is faster, for tests of the marks themselves."""

import numpy as np

from bprop.homeworks.exercise import Status
from bprop.homeworks.exercise.exceptions import to_grading_error
from bprop.homeworks.exercise.marking import mark_submission


def run_step(name, action):
    try:
        return action()
    except Exception as error:
        raise to_grading_error(error) from None


def find_failed_marks(path, exercise, seed=0):
    """Return the marks of the submission at `path` whose status is not RIGHT, keyed by name."""
    namespace = {"__name__": "submission"}
    exec(compile(path.read_bytes(), path, "exec"), namespace)
    with np.errstate(all="ignore"):
        marks = mark_submission(exercise, namespace, seed, run_step)
    return {mark.name: mark for mark in marks if mark.status is not Status.RIGHT}
