"""The questions of an exercise, as JSON-serialisable data for a worker or a self-test."""

from dataclasses import dataclass, field

SUBMISSION_FILE = "modules.py"
DEFAULT_POINTS = 2  # the points per part, unless the solution's `MARKS` overrides them

# The names of the parts that are not gradients.
CONSTRUCTOR = "constructor"
FPROP = "fprop"
EVALUATION = "fprop in evaluation"


@dataclass(frozen=True)
class Question:
    """One class or one function that the student implements.

    Inputs and parameters have the names that the student's code uses: "inp", "self.weight".
    """

    name: str
    points: dict[str, float]  # the points for each part, keyed by part name
    is_function: bool = False
    input_names: list[str] = field(default_factory=list)
    output_name: str = "out"
    #: For each input or parameter, the part that marks its gradient.
    part_by_state: dict[str, str] = field(default_factory=dict)
    #: Whether the solution's bprop is correct in evaluation mode, and so can be marked there.
    bprop_in_evaluation: bool = True
    #: The built-in code that the solution calls, which a submission may call too.
    allowed_builtins: list[str] = field(default_factory=list)

    @property
    def parts(self) -> list[str]:
        return list(self.points)

    @property
    def gradient_parts(self) -> list[str]:
        return list(dict.fromkeys(self.part_by_state.values()))

    @property
    def total_points(self) -> float:
        return round_points(sum(self.points.values()))


def round_points(points: float) -> float:
    """Round `points` to six decimals, and return an int if the result is an integer."""
    points = round(points, 6)
    return int(points) if points == int(points) else points
