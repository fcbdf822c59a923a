"""The results of a check, and their text, HTML and JSON formats."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

type Argument = int | str
type Index = tuple[int, ...]

MAX_LISTED = 12


@dataclass(frozen=True)
class Finding:
    """One error in a backward pass.

    Attributes:
        argument: The index of an input, or the path of a parameter or nested array.
        kind: A short, stable name for the diagnosis, such as `"sign"`, or `"mismatch"` if no
            diagnosis applies.
        hint: The symptom and its likely cause. It never contains the correct formula.
        index: The index of an incorrect gradient element.
        claimed: The analytic gradient at `index`, for one random upstream gradient.
        measured: The numerical gradient at `index`, for the same upstream gradient.
        uncertainty: The error bound of `measured`.
        pattern: Which elements are incorrect, such as `"the last row"`. After an exception, the
            source line that raised it.
        module: In a network, the path of the innermost incorrect module. An input index in
            `argument` then refers to that module's inputs.
        culprit: The short representation of that module.
        error: The relative error of the gradient, by which findings are sorted.
    """

    argument: Argument
    kind: str
    hint: str
    index: Index | None = None
    claimed: float | None = None
    measured: float | None = None
    uncertainty: float | None = None
    pattern: str = ""
    module: str | None = None
    culprit: str = ""
    error: float = math.inf

    def with_remark(self, remark: str) -> Finding:
        """Return a copy of this finding with `remark` appended to its hint in parentheses."""
        return dataclasses.replace(self, hint=f"{self.hint} ({remark})")

    def __str__(self) -> str:
        location = f", in {self.module} = {self.culprit}" if self.module else ""
        lines = [f"{format_argument(self.argument)}{location}: {self.hint}"]
        if self.pattern:
            lines.append(f"incorrect in: {self.pattern}")
        if self.claimed is not None:
            prefix = f"at {list(self.index)}: " if self.index else ""
            precision = _count_distinguishing_digits(self.claimed, self.measured)
            lines.append(f"{prefix}analytic {self.claimed:.{precision}g}")
            if self.measured is not None:
                lines[-1] += (
                    f", numerical {self.measured:.{precision}g} ± {self.uncertainty or 0:.1g}"
                )
        return "\n".join(_wrap_text(line, "    " if n else "  ") for n, line in enumerate(lines))


@dataclass(frozen=True, repr=False)
class Report:
    """The result of a check. It is truthy only if the check passed, and prints as a summary.

    Attributes:
        name: The name of the checked module or function.
        findings: The errors found, in decreasing order of relative error.
        reason: Why the check is inconclusive, or an empty string.
        checked: The input indices and parameter paths whose gradients were checked.
        notes: What was excluded from the check or assumed by it.
        agreement: For a pass, a bound on the relative error of every gradient element. It is 1 if
            some elements could be measured only in aggregate or at smaller inputs.
        calls: The number of calls of the forward pass.
    """

    name: str
    findings: tuple[Finding, ...] = ()
    reason: str = ""
    checked: tuple[Argument, ...] = ()
    notes: tuple[str, ...] = ()
    agreement: float = 0.0
    calls: int = 0

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        """`"fail"` if there are findings, `"inconclusive"` if there is a reason, else `"pass"`."""
        return "fail" if self.findings else "inconclusive" if self.reason else "pass"

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        lines = [f"{self.verdict.upper()}: {self.name}", *map(str, self.findings)]
        remarks = [self.reason, *self.notes]
        if self:
            extent = "within the measurable precision"
            if 0 < self.agreement < 1:
                extent = f"to {format_digit_count(self.agreement)}"
            summary = (
                f"{format_arguments(self.checked)}: correct {extent} ({self.calls} forward calls)"
            )
            remarks.insert(0, summary)
        return "\n".join(lines + [_wrap_text(remark, "  ") for remark in remarks if remark])

    def _repr_html_(self) -> str:
        colour = {"pass": "#2e8b57", "fail": "#d1495b", "inconclusive": "#d98e04"}[self.verdict]
        head, _, body = html.escape(repr(self)).partition("\n")
        style = f"border-left: 4px solid {colour}; padding-left: 0.8em"
        return f'<pre style="{style}"><b>{head}</b>\n{body}</pre>'

    def as_dict(self) -> dict[str, object]:
        """Return the verdict and all fields for `json.dumps`, with None for NaN and infinity."""

        def replace_nonfinite(fields: list[tuple[str, object]]) -> dict[str, object]:
            return {
                k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields
            }

        return {"verdict": self.verdict, **dataclasses.asdict(self, dict_factory=replace_nonfinite)}


def merge_reports(name: str, reports: Iterable[Report]) -> Report:
    """Combine several reports into one, with the findings sorted by decreasing error."""
    reports = list(reports)
    findings = [finding for report in reports for finding in report.findings]
    return Report(
        name,
        findings=tuple(sorted(findings, key=lambda finding: -finding.error)),
        reason="; ".join(dict.fromkeys(report.reason for report in reports if report.reason)),
        checked=tuple(dict.fromkeys(name for report in reports for name in report.checked)),
        notes=tuple(dict.fromkeys(note for report in reports for note in report.notes)),
        agreement=max((report.agreement for report in reports), default=0.0),
        calls=sum(report.calls for report in reports),
    )


def format_argument(argument: Argument) -> str:
    """Format an input index or a parameter path for a message."""
    return argument if isinstance(argument, str) else f"input {argument}"


def format_arguments(arguments: Sequence[Argument]) -> str:
    """Format a comma-separated list of at most MAX_LISTED arguments."""
    names = ", ".join(map(format_argument, arguments[:MAX_LISTED]))
    omitted_count = len(arguments) - MAX_LISTED
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names


def format_digit_count(error: float) -> str:
    """Format the number of correct decimal digits that a relative `error` implies."""
    digit_count = int(-math.log10(max(error, 1e-15)))
    return "1 digit" if digit_count == 1 else f"{digit_count} digits"


def _count_distinguishing_digits(a: float, b: float | None) -> int:
    if b is None:
        return 7
    return next((n for n in range(7, 17) if f"{a:.{n - 1}g}" != f"{b:.{n - 1}g}"), 17)


def _wrap_text(text: str, indent: str) -> str:
    return textwrap.fill(text, 96, initial_indent=indent, subsequent_indent=indent + "    ")
