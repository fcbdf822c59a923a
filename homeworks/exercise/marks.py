"""The results of grading."""

import enum
from dataclasses import dataclass
from pathlib import Path

from .questions import DEFAULT_POINTS, Question, round_points

_MAX_HINT_LENGTH = 400  # the maximum number of characters in a hint


class Status(enum.StrEnum):
    """The outcome of one part of a question.

    | member | points earned | meaning |
    | --- | --- | --- |
    | `RIGHT` | all | The result matches the solution. |
    | `FOLLOWS` | half | The gradient is the derivative of the submitted `fprop`, which is wrong. |
    | `WRONG` | none | The code returned another result, or modified a read-only array. |
    | `CRASHED` | none | The code raised, exited, or exceeded a limit. |
    | `BLANK` | none | The code is missing or empty, or calls a built-in implementation. |
    | `WAITING` | none | The part cannot be tested until another method runs. |
    """

    RIGHT = "right"
    FOLLOWS = "follows a wrong fprop"
    WRONG = "wrong"
    CRASHED = "crashed"
    BLANK = "not written yet"
    WAITING = "not tested"


class GradingError(Exception):
    """A failure of the submission, with the status and the hint for the affected parts."""

    def __init__(self, status: Status, hint: str = "") -> None:
        super().__init__(status, hint)
        self.status = status
        self.hint = hint


@dataclass(frozen=True)
class Mark:
    """The result for one part of one question.

    Attributes:
        module: The name of the class or the function.
        part: The name of the part, such as `"fprop"` or `"gradient of weight"`.
        status: The outcome.
        hint: The first line describes the mistake. Any further lines compare expected and actual
            values.
        points: The maximum score of the part.
    """

    module: str
    part: str
    status: Status
    hint: str = ""
    points: float = DEFAULT_POINTS

    @property
    def name(self) -> str:
        """The module and the part, such as `"Tanh fprop"`."""
        return f"{self.module} {self.part}"

    @property
    def score(self) -> float:
        """The points earned: all, half or none of `points`, depending on `status`."""
        fraction = {Status.RIGHT: 1, Status.FOLLOWS: 0.5}.get(self.status, 0)
        return fraction * self.points

    @property
    def max_score(self) -> float:
        """The same value as `points`."""
        return self.points


@dataclass(frozen=True)
class Grade:
    """The result for one submission.

    Attributes:
        path: The submitted file.
        seed: The seed that reproduces these marks.
        marks: One `Mark` for each part of each question.
        printed: The first 1,000 bytes that the submission printed.
        is_self_test: Whether the marks come from a handout's self-test instead of the solution.
    """

    path: Path
    seed: int
    marks: tuple[Mark, ...]
    printed: str = ""
    is_self_test: bool = False

    @property
    def score(self) -> float:
        """The total points earned."""
        return round_points(sum(mark.score for mark in self.marks))

    @property
    def max_score(self) -> float:
        """The total points available."""
        return round_points(sum(mark.max_score for mark in self.marks))

    @property
    def is_full(self) -> bool:
        """Whether `score` equals `max_score`."""
        return self.score == self.max_score

    def findings(self) -> list[str]:
        """Return one line for each distinct failure, with the parts that it affects."""
        marks_by_reason: dict[str, list[Mark]] = {}
        for mark in self.marks:
            if mark.status is not Status.RIGHT:
                reason = format_verdict(mark).partition("\n")[0]
                marks_by_reason.setdefault(reason, []).append(mark)
        return [
            f"{self._format_names(marks)}: {reason}" for reason, marks in marks_by_reason.items()
        ]

    def _format_names(self, marks: list[Mark]) -> str:
        """List `marks` by name, abbreviating a complete set of parts to the module name."""
        if len(marks) == len(self.marks):
            return "Every module"
        partial_modules = {mark.module for mark in self.marks if mark not in marks}
        names = (mark.name if mark.module in partial_modules else mark.module for mark in marks)
        return ", ".join(dict.fromkeys(names))


def make_failed_marks(questions: list[Question], error: GradingError) -> list[Mark]:
    """Return a mark with the status and the hint of `error` for every part of `questions`."""
    return [
        Mark(question.name, part, error.status, error.hint, points)
        for question in questions
        for part, points in question.points.items()
    ]


def format_verdict(mark: Mark) -> str:
    return f"{mark.status}. {mark.hint}" if mark.hint else mark.status


def format_hint(text: str, line_number: int | str | None = None) -> str:
    """Truncate and punctuate `text`, and prefix `line_number` if it is given."""
    if len(text) >= _MAX_HINT_LENGTH:
        text = f"{text[:_MAX_HINT_LENGTH]}..."
    prefix = f"Line {line_number}: " if line_number else ""
    return prefix + text + ("" if text.endswith((".", "?", "!")) else ".")


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that submitted text cannot send terminal commands."""
    return "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text
    )
