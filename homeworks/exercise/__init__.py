"""Fill-in-the-blank exercises, generated from a solution file, and their grader.

`solution` parses the solution into `questions`, and `handout` removes its answers. `runner` starts
a `worker` process for each submission. In the worker, `marking` uses `tester` to compare the
submitted modules with the solution's `reference` passes, and `hints` and `exceptions` to explain
each failure.
"""

from .handout import blank_file, write_exercise
from .loading import load
from .marks import Grade, Mark, Status
from .runner import Limits, grade, grade_all, load_checked

__all__ = [
    "Grade",
    "Limits",
    "Mark",
    "Status",
    "blank_file",
    "grade",
    "grade_all",
    "load",
    "load_checked",
    "write_exercise",
]
