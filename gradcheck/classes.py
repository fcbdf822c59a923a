"""Check a module class, inferring its constructor arguments and input shapes if necessary."""

import contextlib
from dataclasses import replace

from ..modules import Module
from ..modules.module import Example
from .curvature import check_bbprop
from .examples import (
    BATCH_SIZE,
    generate_sized_examples,
    has_own_example,
    ignores_last_column,
    is_method_current,
    make_example,
)
from .networks import check
from .report import Report


def check_class(cls: type[Module], seed: int) -> Report:
    """Check bprop on a small instance of `cls`, and bbprop unless bprop overrides it."""
    case = make_example(cls)
    report = _check_case(case, seed)
    if report or has_own_example(cls):
        return report
    with contextlib.suppress(ValueError):  # the class cannot be built from sizes
        for alternative in generate_sized_examples(cls):
            if alternative[1:] != case[1:] and (
                alternative_report := _try_check_case(alternative, seed)
            ):
                return _reconcile_reports(case, report, alternative, alternative_report)
    return report


def _check_case(case: Example, seed: int) -> Report:
    report = check(*case, rng=seed)
    if report and is_method_current(type(case[0]), "bbprop", "bprop"):
        with contextlib.suppress(NotImplementedError):  # a submodule has no bbprop
            curvature_report = check_bbprop(*case, rng=seed)
            return report if curvature_report else curvature_report
    return report


def _try_check_case(case: Example, seed: int) -> Report | None:
    with contextlib.suppress(Exception):
        return _check_case(case, seed)
    return None


def _reconcile_reports(
    inferred: Example, failed_report: Report, alternative: Example, passed_report: Report
) -> Report:
    """Return the report for a module that passes at an alternative input width only.

    Either the module is written for that width, or its bug has no effect at that width.
    """
    is_shape_error = all(finding.kind in ("shape", "raised") for finding in failed_report.findings)
    is_one_column = (BATCH_SIZE, 1) in alternative[1:2]  # a missing sum has no effect on one column
    shapes = " and ".join(map(str, alternative[1:]))
    if ignores_last_column(*inferred) or (is_shape_error and not is_one_column):
        return replace(
            passed_report,
            notes=(*passed_report.notes, f"the module appears to require input shape {shapes}"),
        )
    has_params = bool(inferred[0].params())  # parameters are sized for the inferred width
    if not is_shape_error and (has_params or is_one_column):
        return failed_report
    failure_summary = (
        "; ".join(finding.hint for finding in failed_report.findings[:1]) or failed_report.reason
    )
    reason = (
        f"the gradient is correct for shape {shapes}, but not for the inferred shape "
        f"{inferred[1]}: {failure_summary}. If the module supports only one width, define a class "
        "method example() that returns (instance, *inputs)"
    )
    return Report(failed_report.name, reason=reason)
