"""Convert a mismatching probe to a finding: locate, reproduce and diagnose the error."""

from collections.abc import Iterator
from dataclasses import replace

from ..report import Finding
from .diagnosis import diagnose
from .false_positives import classify_false_positive
from .locate import ElementSearch, MeasuredElement
from .probe import Probe
from .step_sizes import ProbeResult, classify_probe


def confirm_mismatch(probe: Probe, result: ProbeResult) -> Finding | ProbeResult:
    """Convert a mismatch to a finding, unless it is a false positive or is not reproducible."""
    if result.kind != "differs":
        return result
    search = ElementSearch(probe, result.step)
    first = search.measure_element(search.bisect())
    if false_positive := classify_false_positive(probe, result, first):
        return false_positive
    retries = _generate_confirmation_probes(probe, first.flat_index)
    if not any(classify_probe(retry).kind == "differs" for retry in retries):
        return ProbeResult("unclear", result.error)
    finding = _make_element_finding(search, first) or _make_offset_finding(probe, result.step)
    return replace(finding or _make_aggregate_finding(search), error=result.error)


def _generate_confirmation_probes(probe: Probe, element: int) -> Iterator[Probe]:
    """Yield a probe of `element` only, then rescaled probes on the same side of x."""
    yield probe.with_direction(0.77 * probe.direction).restrict_to(element)
    for _ in range(2):
        factors = probe.function.rng.uniform(0.5, 1, probe.direction.shape)
        yield probe.with_direction(factors * probe.direction)


def _make_element_finding(search: ElementSearch, first: MeasuredElement) -> Finding | None:
    """Return a finding for the element with the largest error, if it also fails in isolation."""
    function, input_index = search.probe.function, search.probe.input_index
    elements, pattern = search.sample_elements(first)
    worst = max(elements, key=lambda element: (element.is_incorrect, element.residual))
    if not worst.is_incorrect:
        return None
    kind, hint = diagnose(search, elements)
    index = function.unravel_index(input_index, worst.flat_index)
    values = worst.analytic, worst.numerical, worst.uncertainty
    return Finding(function.names[input_index], kind, hint, index, *values, pattern)


def _make_offset_finding(probe: Probe, step: float) -> Finding | None:
    """Search at a point offset from x, since a zero element of x can cancel an incorrect term."""
    offset_function = probe.function.with_inputs({probe.input_index: probe.compute_point(step)})
    offset_probe = replace(probe, function=offset_function)
    result = classify_probe(offset_probe)
    if result.kind != "differs":
        return None
    search = ElementSearch(offset_probe, result.step)
    finding = _make_element_finding(search, search.measure_element(search.bisect()))
    return finding and finding.with_remark("measured at a small offset from x")


def _make_aggregate_finding(search: ElementSearch) -> Finding:
    probe, measurement = search.probe, search.full_measurement
    return Finding(
        probe.function.names[probe.input_index],
        "mismatch",
        "the analytic gradient differs from the numerical gradient along a random direction",
        claimed=measurement.analytic,
        measured=measurement.numerical,
        uncertainty=measurement.uncertainty,
        pattern="the sum over all elements; the individual errors are too small to measure",
    )
