"""Check a module, and locate the incorrect submodule of a network."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..modules import Module
from ..modules.state import Array, Seed
from .adapters.common import Function
from .adapters.functions import check_function
from .contract import find_contract_violations, make_exception_finding
from .numerical.function_under_test import describe_error, preserve_global_rng_state
from .numerical.kinks import find_invalid_subgradient, is_near_kink
from .numerical.pipeline import check_gradients, check_ties_between_inputs
from .report import Finding, Report, format_arguments, merge_reports
from .runner import ModuleRunner, is_builtin_container, is_shape


def check(module: Module, *inputs: object, rng: Seed = 0) -> Report:
    """Check a module's `bprop` for its inputs and parameters, and check the module contract.

    The check runs on a float64 copy in training mode, at the module's parameters and again at
    random parameters and another batch size. A module with buffers is also checked in evaluation
    mode. The contract requires that a parameter's `dx` accumulates, that an input's `dx` is
    overwritten, and that nothing else is modified.

    Args:
        module: The module to check. It is not modified.
        *inputs: An array, or a shape to fill with random numbers, for each input. An integer array,
            such as ids, needs no gradient.
        rng: A seed or a generator for the random inputs and probes.

    Returns:
        A report. For a network, each finding names the innermost incorrect module.

    Raises:
        TypeError: If `module` is not an instance of `Module`.
        ValueError: If the number of inputs does not match the module's `fprop`.

    Examples:
        >>> from bprop.modules import Linear
        >>> check(Linear(4, 2), (3, 4)).checked
        (0, 'weight')
    """
    with preserve_global_rng_state():
        runner = ModuleRunner(module, inputs, np.random.default_rng(rng))
        point = runner.make_point()
        report = replace(_check_module(runner, point), name=f"{module:short}", calls=runner.calls)
        if not report:
            report = _localise_to_children(runner, point, report)
    if unregistered_count := len(runner.all_params) - len(runner.params):
        reason = (
            f"not checked, and never trained: {unregistered_count} Param(s) that named_params() "
            "does not find; store each in an attribute, list, tuple or dictionary of a module"
        )
        return merge_reports(report.name, [report, Report("", reason=reason)])
    return report


def _localise_to_children(
    runner: ModuleRunner, point: list[Array], network_report: Report
) -> Report:
    """Refine a network's failed or inconclusive report by checking each child separately."""
    is_container = is_builtin_container(runner.module)
    if not (network_report.findings or is_container):
        return network_report
    children_report = check_submodules(runner, point, runner.module.named_children(), check)
    if children_report.findings:
        affected = list(dict.fromkeys(finding.argument for finding in network_report.findings))
        notes = (f"in the network: {format_arguments(affected)}",) if affected else ()
        return replace(network_report, findings=children_report.findings, reason="", notes=notes)
    if not is_container:
        return network_report
    # A composition of valid subgradients need not be a subgradient, so it is not reported.
    findings = tuple(f for f in network_report.findings if f.kind != "subgradient")
    if findings or not children_report or not network_report.checked:
        reason = network_report.reason or children_report.reason
        return replace(network_report, findings=findings, reason=reason)
    notes = (
        "each submodule was checked separately, because the network has no reliable numerical "
        "derivative at this point",
    )
    return replace(
        network_report, findings=(), reason="", notes=notes, agreement=children_report.agreement
    )


def assert_gradients(subject: Module | Function, *arguments: Any, rng: Seed = 0) -> None:
    """Assert that a module or a function has correct gradients.

    Args:
        subject: A module, which is passed to `check`, or a function, which is passed to
            `check_function`.
        *arguments: The inputs of the module, or the backward pass and then the inputs of the
            function.
        rng: A seed or a generator for the random inputs and probes.

    Raises:
        AssertionError: If the check fails or is inconclusive. The message is the report.
    """
    __tracebackhide__ = True  # pytest then reports the caller's line
    if isinstance(subject, Module) or not (arguments and callable(arguments[0])):
        report = check(subject, *arguments, rng=rng)  # pyright: ignore[reportArgumentType]
    else:
        report = check_function(subject, *arguments, rng=rng)
    if not report:
        raise AssertionError(str(report))


def check_submodules(
    runner: ModuleRunner,
    point: list[np.ndarray],
    submodules: dict[str, Module],
    checker: Callable[..., Report],
) -> Report:
    """Check each submodule separately, on the inputs that it receives in the network."""
    reports = []
    for path, inputs in runner.capture_inputs(submodules, point).items():
        report = checker(submodules[path], *inputs, rng=runner.rng)
        paths = {name: f"{path}.{name}" for name in submodules[path].named_params()}
        findings = [
            replace(
                finding,
                argument=paths.get(str(finding.argument), finding.argument),
                module=f"{path}.{finding.module}" if finding.module else path,
                culprit=finding.culprit or report.name,
            )
            for finding in report.findings
        ]
        reports.append(replace(report, findings=tuple(findings), checked=()))
    return merge_reports("", reports)


def _check_module(runner: ModuleRunner, point: list[Array]) -> Report:
    contract_report = Report("", tuple(find_contract_violations(runner, point)))
    if any(finding.kind in ("shape", "raised") for finding in contract_report.findings):
        return contract_report
    gradient_report = check_gradients(runner.make_tested_function(point))
    report = merge_reports("", [gradient_report, contract_report])
    for check_further in _check_other_sizes_and_values, _check_ties, _check_evaluation_mode:
        if report:
            report = merge_reports("", [report, check_further(runner, point)])
    integer_inputs = [n for n in range(len(runner.inputs)) if n not in report.checked]
    if report and integer_inputs:
        note = f"not checked, because integers need no gradient: {format_arguments(integer_inputs)}"
        return replace(report, notes=(*report.notes, note))
    return report


def _check_other_sizes_and_values(runner: ModuleRunner, point: list[Array]) -> Report:
    """Recheck with random parameters and a larger batch: zero biases or a single row mask bugs."""
    sizes = {len(x) for x in point[: len(runner.inputs)]}
    batch = max(*sizes, 2) + 1 if len(sizes) == 1 else None
    findings = _check_at_random_parameters(runner, batch)
    remark = (
        f"correct for the given inputs, but not for a batch of {batch}: is the batch axis "
        "mishandled?"
    )
    if (
        findings
        and runner.param_values
        and (at_same_batch := _check_at_random_parameters(runner, None))
    ):
        findings = at_same_batch
        remark = "correct for the current parameter values only: does bprop omit a parameter?"
    return Report("", tuple(finding.with_remark(remark) for finding in findings))


def _check_at_random_parameters(runner: ModuleRunner, batch: int | None) -> tuple[Finding, ...]:
    """Check at random parameters, and at batch size `batch` unless that is None."""
    try:
        point = runner.make_point(randomise=True, batch=batch)
        return check_gradients(runner.make_tested_function(point), fast_mode=True).findings
    except (ValueError, IndexError, AssertionError) as error:
        return (make_exception_finding(runner, [], error, "the module"),)


def _check_ties(runner: ModuleRunner, point: list[Array]) -> Report:
    """Check the generated inputs at tied values, which real data has but random data lacks."""
    random_indices = [n for n, argument in enumerate(runner.inputs) if is_shape(argument)]
    for values in ([0.625], [0.375, 0.625]) if random_indices else ():
        tied_point = [
            runner.rng.choice(values, x.shape) if n in random_indices else x
            for n, x in enumerate(point)
        ]
        for finding in _find_invalid_subgradients(runner, tied_point, random_indices):
            return Report("", (finding.with_remark(f"with inputs sampled from {values}"),))
    return Report("")


def _find_invalid_subgradients(
    runner: ModuleRunner, point: list[Array], input_indices: list[int]
) -> Iterator[Finding]:
    try:
        tested_function = runner.make_tested_function(point)
    except Exception:  # these values are outside the domain
        return
    if not np.isfinite(tested_function.output).all():
        return
    for input_index in input_indices:
        has_kink = is_near_kink(tested_function, [input_index])
        if has_kink and (finding := find_invalid_subgradient(tested_function, [input_index])):
            yield finding
    yield from check_ties_between_inputs(tested_function, input_indices)


def _check_evaluation_mode(runner: ModuleRunner, point: list[Array]) -> Report:
    """Check a module with buffers, such as BatchNorm, in evaluation mode too."""
    if not runner.buffers:
        return Report("")
    with runner.use_evaluation_mode(point):
        try:
            tested_function = runner.make_tested_function(runner.make_point(randomise=True))
            findings = check_gradients(tested_function, fast_mode=True).findings
        except Exception as error:
            reason = f"in evaluation mode, the module raised {describe_error(error)}"
            return Report("", reason=reason)
    return Report("", tuple(finding.with_remark("in evaluation mode") for finding in findings))
