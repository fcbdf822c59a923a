"""The stages of a check: preconditions, probes offset from x, small elements, then x itself."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...modules.state import Array
from ..report import (
    Argument,
    Finding,
    Report,
    format_argument,
    format_arguments,
    format_digit_count,
    merge_reports,
)
from .arrays import compute_mean_magnitude, sample_signed_values, split_flat_array
from .confirmation import confirm_mismatch
from .constraints import detect_constraints
from .coverage import Coverage, classify_inside_domain
from .function_under_test import FunctionUnderTest
from .kinks import find_invalid_subgradient, is_near_kink
from .preconditions import (
    calibrate_function,
    explain_uncheckable_output,
    promote_integers,
    validate_gradients,
)
from .probe import Probe, generate_probes, generate_probes_without_poles
from .step_sizes import EXACT_TOLERANCE, ProbeResult, classify_probe

MAX_SEPARATE_INPUTS = 8  # above this count, inputs are concatenated to bound the call count
MAX_FAILURES = 6  # the check of concatenated inputs stops after this many failures
MAX_ROUNDS = 16  # the maximum number of probe rounds for progressively smaller elements


def check_gradients(
    function: FunctionUnderTest, name: str = "", *, fast_mode: bool = False
) -> Report:
    """Check each analytic gradient. In `fast_mode`, one exactly matching probe is sufficient."""
    if reason := explain_uncheckable_output(function):
        return Report(name, reason=reason, calls=function.call_log.forward_calls)
    upstream = sample_signed_values(function.rng, function.output.shape)
    promote_integers(function, upstream)
    calibrate_function(function, upstream)
    defects = validate_gradients(function, upstream)
    valid_indices = [input_index for input_index, defect in defects.items() if defect is None]
    reports = [defect for defect in defects.values() if defect is not None]
    if len(valid_indices) <= MAX_SEPARATE_INPUTS:
        reports += [_check_input(function, input_index, fast_mode) for input_index in valid_indices]
    else:
        reports += _check_input_groups(function, valid_indices, fast_mode)
    report = merge_reports(name, reports)
    report = replace(report, checked=tuple(function.names[input_index] for input_index in defects))
    if report and not defects:
        reason = "no input is a floating-point array with an analytic gradient"
        report = replace(report, reason=reason)
    if report and not fast_mode and len(valid_indices) <= MAX_SEPARATE_INPUTS:
        report = replace(report, findings=tuple(check_ties_between_inputs(function, valid_indices)))
    return replace(report, calls=function.call_log.forward_calls)


def check_ties_between_inputs(
    function: FunctionUnderTest, input_indices: Sequence[int]
) -> Iterator[Finding]:
    """Check the joint subgradient of inputs that have the same shape.

    In maximum(a, b), each gradient can be valid separately while their sum counts a tie twice.
    """
    by_shape = defaultdict(list)
    for input_index in input_indices:
        by_shape[function.inputs[input_index].shape].append(input_index)
    for same_shape_indices in by_shape.values():
        is_tied = len(same_shape_indices) > 1 and is_near_kink(function, same_shape_indices)
        if is_tied and (finding := find_invalid_subgradient(function, same_shape_indices)):
            yield finding


def _check_input_groups(
    function: FunctionUnderTest, input_indices: list[int], fast_mode: bool
) -> list[Report]:
    """Check the inputs as one concatenated vector, and bisect any group that does not pass."""
    reports = []
    pending_groups = [input_indices]
    failure_count = 0
    while pending_groups and failure_count < MAX_FAILURES:
        # Check the last group first, because a bug also corrupts earlier layers' gradients.
        group = pending_groups.pop()
        if len(group) == 1:
            reports.append(_check_input(function, group[0], fast_mode))
            failure_count += not reports[-1]
            continue
        joint_report, under_resolved_inputs = _check_concatenated(function, group, fast_mode)
        if joint_report and len(under_resolved_inputs) < len(group):
            reports.append(joint_report)
            pending_groups += [under_resolved_inputs] if under_resolved_inputs else []
        else:
            pending_groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    if pending_groups:
        names = [function.names[input_index] for group in pending_groups for input_index in group]
        reports.append(Report("", notes=(f"the check stopped before {format_arguments(names)}",)))
    return reports


def _check_concatenated(
    function: FunctionUnderTest, input_indices: list[int], fast_mode: bool
) -> tuple[Report, list[int]]:
    """Check several inputs as one vector. Return the report and the under-resolved inputs."""
    inputs = [function.inputs[input_index] for input_index in input_indices]
    shapes = [x.shape for x in inputs]
    concatenated = function.reparameterise(
        np.concatenate(inputs, axis=None),
        input_indices,
        to_inputs=lambda z: split_flat_array(z, shapes),
        to_gradient=lambda z, gradients: np.concatenate(gradients, axis=None),
    )
    first_name, last_name = (format_argument(function.names[input_indices[n]]) for n in (0, -1))
    concatenated.names = [f"{first_name} to {last_name}"]
    coverage = Coverage(concatenated, 0)
    report = _check_offset_from_x(coverage, fast_mode, locate=False)
    if fast_mode or not report:
        return report, []
    # With this many elements, some kink is always nearby, so test only kinks exactly at x.
    if finding := find_invalid_subgradient(concatenated, [0], exactly_at_x=True):
        return Report("", (finding,)), []
    masks = split_flat_array(coverage.find_under_resolved(), shapes)
    return report, [n for n, mask in zip(input_indices, masks, strict=True) if mask.mean() > 0.25]


def _check_input(function: FunctionUnderTest, input_index: int, fast_mode: bool) -> Report:
    """Check one input without constraints and, if that fails, under each detected constraint."""
    report = _check_elements(function, input_index, fast_mode)
    if report:
        return report
    name = format_argument(function.names[input_index])
    for constraint in detect_constraints(function, input_index):
        if constrained_report := _check_elements(constraint.function, 0, fast_mode, locate=False):
            remark = (
                f"the gradient of {name} is correct for perturbations that keep it "
                f"{constraint.description}"
            )
            if constraint.is_enforced:
                notes = (f"{remark}, as the forward pass assumes", *constrained_report.notes)
                return replace(constrained_report, notes=notes)
            advice = (
                "if the constraint always holds, compute the input from unconstrained values "
                "inside the function"
            )
            return Report("", reason=f"{remark}, but not for others; {advice}")
    return report


def _check_elements(
    function: FunctionUnderTest, input_index: int, fast_mode: bool, locate: bool = True
) -> Report:
    """Check all elements of one input, first offset from x and then exactly at x."""
    coverage = Coverage(function, input_index)
    report = _check_offset_from_x(coverage, fast_mode, locate)
    is_exact = coverage.is_exact
    del coverage  # free the arrays of the size of x
    if not report or (fast_mode and not report.agreement):
        return report
    finding = _check_at_x(function, input_index, is_exact)
    return Report("", (finding,)) if finding else report


def _check_offset_from_x(coverage: Coverage, fast_mode: bool, locate: bool) -> Report:
    """Probe until every element is covered. Unless `locate`, report a large residual directly."""
    function, input_index = coverage.function, coverage.input_index
    argument = function.names[input_index]
    results = []
    for probe, result in _run_probes(function, input_index):
        if result.kind == "differs" and result.error > 0.03 and not locate:
            hint = "the analytic gradient differs from the numerical gradient"
            return Report("", (Finding(argument, "mismatch", hint),))
        result = confirm_mismatch(probe, result)
        if isinstance(result, Finding):
            return Report("", (result,))
        if fast_mode and result.kind == "agrees" and result.error <= EXACT_TOLERANCE:
            return Report("")
        coverage.record(probe, result)
        results.append(result)
        del probe  # free the arrays of the size of x
    coverage.is_exact = all(
        result.error <= EXACT_TOLERANCE for result in results if result.kind == "agrees"
    )
    if reason := _explain_inconclusive_result(function, argument, results):
        return Report("", reason=reason)

    for probe, result in _run_focused_probes(coverage):
        result = confirm_mismatch(probe, result)
        if isinstance(result, Finding):
            return Report("", (result,))
        coverage.record_focused(probe, result)
        del probe
    return _summarise_coverage(coverage)


def _run_probes(
    function: FunctionUnderTest, input_index: int
) -> Iterator[tuple[Probe, ProbeResult]]:
    """Yield the standard probes with their results, and extra probes if a result is imprecise."""
    x = function.inputs[input_index]
    has_excluded_poles = False
    for probe in generate_probes(function, input_index):
        probe, result = classify_inside_domain(probe)
        # Steps proportional to a tiny x are lost to rounding in a unit-scale function such as exp.
        is_imprecise = result.kind != "agrees" or result.error > 1e-5
        if result.kind != "differs" and is_imprecise and compute_mean_magnitude(x) < 0.01:
            unit_scale_probe = probe.with_direction(sample_signed_values(function.rng, x.shape))
            if (unit_scale_result := classify_probe(unit_scale_probe)).kind != "unclear":
                probe, result = unit_scale_probe, unit_scale_result
        yield probe, result
        if result.kind != "flat" and result.error > EXACT_TOLERANCE and not has_excluded_poles:
            has_excluded_poles = True
            yield from ((p, classify_probe(p)) for p in generate_probes_without_poles(probe))
        del probe


def _run_focused_probes(coverage: Coverage) -> Iterator[tuple[Probe, ProbeResult]]:
    """Yield probes of the under-resolved elements, while their number keeps decreasing."""
    zeros = coverage.find_under_resolved() & ~coverage.has_nonzero_gradient
    if zeros.any():
        probe = coverage.make_probe(zeros)
        if not coverage.accept_if_unused(probe):
            yield classify_inside_domain(probe)

    use_unit_scale = False
    for _ in range(MAX_ROUNDS):
        under_resolved = coverage.find_under_resolved()
        if not under_resolved.any() or (under_resolved.all() and coverage.min_probe_error < np.inf):
            return
        probe, result = classify_inside_domain(coverage.make_probe(under_resolved, use_unit_scale))
        yield probe, result
        # With widely different scales, a precise probe may resolve only a few elements. An
        # imprecise probe must resolve half of them, or its progress may be noise.
        precise_error = max(EXACT_TOLERANCE, 10 * coverage.min_probe_error)
        is_precise = result.kind == "agrees" and result.error <= precise_error
        max_remaining = under_resolved.sum() - 1 if is_precise else under_resolved.sum() / 2
        if coverage.find_under_resolved().sum() > max_remaining:
            if use_unit_scale or not coverage.find_unresolved().any():
                return
            use_unit_scale = True


def _explain_inconclusive_result(
    function: FunctionUnderTest, argument: Argument, results: list[ProbeResult]
) -> str:
    """Return why the probes of an input are inconclusive, or "" if they are conclusive."""
    for result in results:
        if result.reason:
            return f"along {format_argument(argument)}, {result.reason}"
    conclusive = [result for result in results if result.kind in ("agrees", "flat")]
    is_precise = any(result.kind == "agrees" and result.error < 1e-6 for result in conclusive)
    if len(conclusive) > 1 or is_precise:
        return ""
    detail = f" ({function.call_log.last_error})" if function.call_log.last_error else ""
    return (
        f"no step size gives a reliable numerical derivative along {format_argument(argument)}: "
        "the output may be too coarsely rounded, discontinuous, or undefined near these "
        f"inputs{detail}"
    )


def _summarise_coverage(coverage: Coverage) -> Report:
    """Report the error bound that holds for every element, or name the unresolved elements."""
    unresolved: Array = coverage.find_unresolved()
    if not unresolved.any():
        return Report("", agreement=coverage.get_max_error())
    name = format_argument(coverage.function.names[coverage.input_index])
    extent = "all" if unresolved.all() else f"{unresolved.sum()} of {unresolved.size}"
    prefix = f"the derivatives for {extent} elements of {name} are below the rounding error"
    if coverage.agrees_in_aggregate(unresolved):
        return _report_partial_coverage(coverage, f"{prefix}; they are correct in aggregate")
    if coverage.agrees_at_smaller_inputs(unresolved):
        return _report_partial_coverage(coverage, f"{prefix}; they are correct at smaller inputs")
    advice = "compute in float64, or choose inputs with a larger derivative"
    return Report("", reason=f"{prefix}; {advice}")


def _report_partial_coverage(coverage: Coverage, note: str) -> Report:
    if max_error := coverage.get_max_error():
        note += f", and the others to {format_digit_count(max_error)}"
    return Report("", notes=(note,), agreement=1.0)


def _check_at_x(function: FunctionUnderTest, input_index: int, is_exact: bool) -> Finding | None:
    """Check for a kink at x, or a feature narrower than the steps of the offset probes."""
    if not is_near_kink(function, [input_index]):
        return None
    if is_exact:  # otherwise smaller steps would measure only rounding error
        probe = next(generate_probes(function, input_index))
        probe = probe.with_direction(probe.direction / 1024)
        if isinstance(finding := confirm_mismatch(probe, classify_probe(probe)), Finding):
            return finding
    return find_invalid_subgradient(function, [input_index])
