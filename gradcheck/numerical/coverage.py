"""Error bounds for the individual elements of a gradient.

A probe compares sums over all elements. If the sums agree to within d, an element that contributes
e has a relative error of at most d / e. A probe therefore gives a weak bound for elements with
small contributions, and those elements get separate probes.
"""

import numpy as np

from ...modules.state import Array
from .arrays import FLOAT64_EPS, compute_mean_magnitude, compute_scales, sample_signed_values
from .false_positives import find_noise_elements
from .function_under_test import FunctionUnderTest
from .probe import Probe, generate_inward_probes, isolate_elements
from .step_sizes import EXACT_TOLERANCE, FIRST_STEP, ProbeResult, classify_probe

TARGET_ERROR = 1e-4  # an element with a larger error bound gets another probe
# Larger inputs have tiny elements by chance, so their target error is 10 times larger.
LARGE_INPUT_SIZE = 4096
MAX_RESOLVED_ERROR = 0.1  # an element with a larger error bound is unresolved
ZERO_DERIVATIVE_TOLERANCE = 1e-9  # a zero gradient must be confirmed to this fraction of the output


class Coverage:
    """The relative error bound of the gradient for each element of one input."""

    def __init__(self, function: FunctionUnderTest, input_index: int) -> None:
        self.function, self.input_index = function, input_index
        self.x = function.inputs[input_index]
        self.errors = np.full(self.x.shape, np.inf, np.float32)
        self.errors[~np.isfinite(self.x)] = 0  # non-finite elements are not perturbed
        self.has_nonzero_gradient = np.zeros(self.x.shape, bool)  # accumulated over all probes
        self.min_probe_error = np.inf  # the minimum over all probes that agreed
        self.is_exact = False  # whether all full-input probes agreed within EXACT_TOLERANCE

    def record(self, probe: Probe, result: ProbeResult) -> None:
        if self.errors.max() < 1e-8:
            return
        contributions = probe.compute_contributions(0.625 * min(result.step, FIRST_STEP))
        np.abs(contributions, out=contributions)
        self.has_nonzero_gradient |= contributions > 0
        if result.kind == "agrees":
            self.min_probe_error = min(self.min_probe_error, result.error)
            # The factor 2 allows for partial cancellation.
            bound = 2 * result.error * probe.measure(result.step).size
            np.divide(bound, contributions, out=contributions)
            np.fmin(self.errors, contributions, out=self.errors, casting="same_kind")

    def find_under_resolved(self) -> Array:
        """Return a mask of the elements whose error bound a separate probe could reduce."""
        target_error = TARGET_ERROR if self.x.size <= LARGE_INPUT_SIZE else 10 * TARGET_ERROR
        threshold = np.clip(100 * self.min_probe_error, target_error, MAX_RESOLVED_ERROR)
        return np.asarray(self.errors > threshold)

    def find_unresolved(self) -> Array:
        return np.asarray(self.errors > MAX_RESOLVED_ERROR)

    def get_max_error(self) -> float:
        """Return the largest error bound among the resolved elements."""
        return float(self.errors.max(initial=0, where=self.errors <= MAX_RESOLVED_ERROR))

    def make_probe(self, elements: Array, use_unit_scale: bool = False) -> Probe:
        """Return a probe of `elements` only. `use_unit_scale` gives tiny elements larger steps."""
        magnitudes = compute_scales(self.x)
        if use_unit_scale:
            min_magnitude = max(compute_mean_magnitude(self.x), 1)
            np.maximum(magnitudes, min_magnitude, out=magnitudes, where=np.isfinite(self.x))
        return _make_isolated_probe(self.function, self.input_index, elements, magnitudes)

    def accept_if_unused(self, probe: Probe) -> bool:
        """Accept the zero gradients of a probe's elements if perturbing them leaves f unchanged."""
        is_unchanged = np.array_equal(probe.evaluate(1 / 64), self.function.output)
        if is_unchanged and self.function.epsilon == FLOAT64_EPS:
            self.errors[probe.direction != 0] = 0
            return True
        return False

    def record_focused(self, probe: Probe, result: ProbeResult) -> None:
        """Record a probe of under-resolved elements, which may also confirm zero derivatives."""
        is_perturbed = probe.direction != 0
        were_all_zero = not self.has_nonzero_gradient[is_perturbed].any()
        self.record(probe, result)
        # Zero gradients that become non-zero when perturbed separately are at a tie, as in max.
        is_tie = were_all_zero and result.kind == "agrees" and result.error <= EXACT_TOLERANCE
        if is_tie:
            self.errors[is_perturbed & ~self.has_nonzero_gradient] = 0
        if result.kind == "flat" and result.error < ZERO_DERIVATIVE_TOLERANCE:
            zeros = (
                probe.compute_contributions(0) == 0
                if self.has_nonzero_gradient[is_perturbed].any()
                else is_perturbed
            )
            self.errors[is_perturbed & zeros] = 0
        if (
            result.kind == "flat"
            and (self.has_nonzero_gradient & self.find_unresolved())[is_perturbed].any()
        ):
            self.errors[is_perturbed & find_noise_elements(self.function, self.input_index)] = 0

    def agrees_in_aggregate(self, elements: Array) -> bool:
        """Return whether the summed derivative of individually unresolved elements is correct."""
        base_probe = self.make_probe(elements)
        signs = np.sign(base_probe.compute_contributions(0))
        ascent = base_probe.with_direction(base_probe.direction * signs)
        for probe in ascent, ascent.with_direction(-ascent.direction):
            for step in 1 / 64, 1 / 16, 1 / 4, 1, 4:
                total = probe.measure(step)
                bound = abs(total.residual) + total.rounding_error + total.quadrature_error / 10
                if bound < abs(total.analytic) / 4:
                    return True
        return False

    def agrees_at_smaller_inputs(self, elements: Array) -> bool:
        """Return whether `elements` are correct at smaller inputs, where f is not saturated."""
        function = self.function
        for factor in 0.3, 0.03, 1e-3:
            scaled_function = function.with_inputs(
                {n: factor * function.inputs[n] for n in function.get_float_indices()}
            )
            if not np.isfinite(scaled_function.output).all():
                continue
            magnitudes = compute_scales(scaled_function.inputs[self.input_index])
            probe = _make_isolated_probe(scaled_function, self.input_index, elements, magnitudes)
            _, result = classify_inside_domain(probe)
            if result.kind in ("agrees", "differs"):
                return result.kind == "agrees"
        return False


def classify_inside_domain(probe: Probe) -> tuple[Probe, ProbeResult]:
    """Classify a probe or, if it is unclear, a variant that may stay inside the domain."""
    result = classify_probe(probe)
    for variation in generate_inward_probes(probe):
        if result.kind != "unclear":
            break
        probe, result = variation, classify_probe(variation)
    return probe, result


def _make_isolated_probe(
    function: FunctionUnderTest, input_index: int, elements: Array, magnitudes: Array
) -> Probe:
    upstream = sample_signed_values(function.rng, function.output.shape)
    magnitudes *= sample_signed_values(function.rng, magnitudes.shape)
    return isolate_elements(Probe(function, input_index, upstream, magnitudes), elements)
