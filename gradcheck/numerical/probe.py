"""A probe compares the analytic gradient, integrated along a segment, with the change in f.

For an upstream gradient u and a direction v, the segment runs from a = x + hv/4 to b = x + hv:

    u · (f(b) - f(a))  =  ∫ vjp(u, p) · dp

The identity holds for any segment length, so the step h can be large enough to make rounding error
negligible. The segment does not contain x, so a kink at x does not affect it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ...modules.state import Array
from .arrays import (
    FLOAT64_EPS,
    compute_mean_magnitude,
    compute_norm,
    compute_scales,
    sample_signed_values,
)
from .function_under_test import FunctionUnderTest

#: Three-point Gauss quadrature on [0, 1], exact for polynomials up to degree five.
GAUSS_NODES = (0.5 - math.sqrt(0.15), 0.5, 0.5 + math.sqrt(0.15))
GAUSS_WEIGHTS = (5 / 18, 8 / 18, 5 / 18)
MAX_CACHED_ELEMENTS = 2**20  # the maximum number of output elements that a probe caches


@dataclass(frozen=True)
class Measurement:
    """Both sides of the identity and their errors, each divided by the segment length."""

    step: float
    numerical: float = math.nan
    analytic: float = math.nan
    size: float = math.nan  # norm of the terms before cancellation; the scale of relative errors
    rounding_error: float = math.nan  # the rounding error of `numerical`
    quadrature_error: float = math.nan  # a conservative bound on the error of `analytic`

    @property
    def residual(self) -> float:
        return self.analytic - self.numerical

    @property
    def integrated_residual(self) -> float:
        """The absolute residual multiplied by the step: an error in f, not in its derivative."""
        return abs(self.residual) * self.step

    @property
    def uncertainty(self) -> float:
        return self.rounding_error + self.quadrature_error

    @property
    def error(self) -> float:
        """The relative error bound between the two sides; infinite for an invalid measurement."""
        return self.normalise(max(abs(self.residual), self.rounding_error))

    def normalise(self, value: float) -> float:
        return value / self.size if self.size > 0 and math.isfinite(self.residual) else math.inf


@dataclass(frozen=True, eq=False)
class Probe:
    """An upstream gradient, and a direction in which to perturb one input."""

    function: FunctionUnderTest
    input_index: int
    upstream: Array
    direction: Array
    _measurements: dict[float, Measurement] = field(default_factory=dict, init=False)
    _values: dict[float, Array] = field(default_factory=dict, init=False)  # caches f by distance

    def measure(self, step: float) -> Measurement:
        """Measure on the segment offset from x for this step size. The result is cached."""
        if step not in self._measurements:
            self._measurements[step] = self.measure_segment(step / 4, step)
        return self._measurements[step]

    def estimate_noise(self, step: float, spread: float) -> float:
        """Estimate noise as the deviation of the residual from linearity over three close steps."""
        below, above = self.measure(step * (1 - spread)), self.measure(step * (1 + spread))
        return abs((below.residual + above.residual) / 2 - self.measure(step).residual)

    def measure_segment(self, start: float, end: float) -> Measurement:
        """Measure on the segment from x + start · direction to x + end · direction."""
        before, after = self.evaluate(start), self.evaluate(end)
        differences = self.upstream * (after - before)
        if not np.isfinite(differences).all():
            return Measurement(end)
        # The difference of the rounded endpoints is exact, even if x is much larger than the step.
        span = self.compute_point(end)
        span -= self.compute_point(start)
        span[np.isnan(span)] = 0  # infinite elements are not perturbed
        derivatives = []
        size = compute_norm(differences)
        noise_scale = compute_norm(self.upstream * np.maximum(np.abs(before), np.abs(after)))
        for node in GAUSS_NODES:
            point = self.compute_point(start + node * (end - start))
            gradient = self._compute_gradient(point)
            derivatives.append(float(np.vdot(gradient, span)))
            if node == 0.5:
                size = max(size, compute_norm(gradient * span))
                point[span == 0] = 0
                # f may round its inputs as coarsely as its outputs.
                noise_scale += compute_norm(gradient * point)
        analytic = float(np.dot(GAUSS_WEIGHTS, derivatives))
        length = abs(end - start)
        return Measurement(
            step=end,
            numerical=float(differences.sum()) / length,
            analytic=analytic / length,
            size=size / length,
            rounding_error=self.function.epsilon * noise_scale / length,
            quadrature_error=abs(analytic - derivatives[1]) / length,
        )

    def compute_point(self, distance: float) -> Array:
        point = np.asarray(distance * self.direction)
        point += self.function.inputs[self.input_index]
        return point

    def evaluate(self, distance: float) -> Array:
        if distance in self._values:
            return self._values[distance]
        value = self.function.evaluate({self.input_index: self.compute_point(distance)})
        if (len(self._values) + 1) * value.size <= MAX_CACHED_ELEMENTS:
            self._values[distance] = value
        return value

    def compute_contributions(self, distance: float) -> Array:
        """Return each element's term of the analytic directional derivative at `distance`."""
        return np.asarray(self._compute_gradient(self.compute_point(distance)) * self.direction)

    def with_upstream(self, upstream: Array) -> Probe:
        """Return this probe with another upstream gradient, sharing the cached values of f."""
        probe = replace(self, upstream=upstream)
        object.__setattr__(probe, "_values", self._values)
        return probe

    def with_direction(self, direction: Array) -> Probe:
        return replace(self, direction=direction)

    def restrict_to(self, elements: Array | slice | int) -> Probe:
        """Return this probe restricted to the given flat element indices or mask."""
        direction = np.zeros(self.direction.size)
        direction[elements] = self.direction.ravel()[elements]
        return self.with_direction(direction.reshape(self.direction.shape))

    def _compute_gradient(self, point: Array) -> Array:
        overrides = {self.input_index: point}
        return self.function.compute_gradient(self.input_index, self.upstream, overrides)


def generate_probes(function: FunctionUnderTest, input_index: int) -> Iterator[Probe]:
    """Yield random probes of an input, scaled differently so that each detects different bugs."""
    x, y, rng = function.inputs[input_index], function.output, function.rng

    # Perturb each element in proportion to its value, which suits log(x) on mixed scales. A scalar
    # output gets an upstream gradient of 1, so that a report shows the derivative itself.
    direction = sample_signed_values(rng, x.shape)
    direction *= compute_scales(x)
    upstream = sample_signed_values(rng, y.shape) if y.size > 1 else np.ones(1)
    first = Probe(function, input_index, upstream, direction)
    yield first

    # Weight outputs by their inverse magnitude, up to a limit set by rounding in the backward pass.
    max_output = np.abs(y).max() or 1.0
    largest_weight = 1e6 if function.epsilon == FLOAT64_EPS else 10
    if y.size > 1:
        magnitudes = np.maximum(np.abs(y) / max_output, 1 / largest_weight)
        yield first.with_upstream(sample_signed_values(rng, y.shape) / magnitudes)

    # An output below `max_output / largest_weight` is under-resolved even with inverse-magnitude
    # weights. Add a probe whose upstream gradient is nonzero only for that output.
    output_indices = function.get_output_indices()
    for output_index in np.unique(output_indices):
        if 0 < np.abs(y[output_indices == output_index]).max() < max_output / largest_weight:
            yield first.with_upstream(
                (output_indices == output_index) * sample_signed_values(rng, y.shape)
            )

    # Perturb all elements equally in the opposite direction, to reach the other side of each kink.
    # The upstream gradient is large and of the opposite sign, to detect clipping.
    upstream = -1000 * np.copysign(sample_signed_values(rng, y.shape), first.upstream)
    was_positive = ~np.signbit(direction)
    del first, direction  # free the arrays of the size of x
    direction = np.asarray(np.abs(sample_signed_values(rng, x.shape)) * compute_mean_magnitude(x))
    np.negative(direction, out=direction, where=was_positive)
    yield Probe(function, input_index, upstream, direction)


def generate_probes_without_poles(probe: Probe) -> Iterator[Probe]:
    """Yield a probe without the elements whose large derivatives force tiny steps, if any exist."""
    function, x = probe.function, probe.function.inputs[probe.input_index]
    upstream = sample_signed_values(function.rng, function.output.shape)
    gradient = function.compute_gradient(probe.input_index, upstream, {})
    contributions = np.abs(gradient) * compute_scales(x)
    is_moderate = contributions < 100 * max(np.median(np.abs(function.output)), contributions.min())
    if is_moderate.any() and contributions.max() > 100 * contributions[is_moderate].max():
        yield isolate_elements(probe, is_moderate)


def isolate_elements(probe: Probe, elements: Array) -> Probe:
    """Return a probe that perturbs only `elements` and weights only the outputs they affect."""
    probe = probe.restrict_to(np.ravel(elements))
    y = probe.function.output
    is_affected = probe.evaluate(1 / 64) != y
    if not is_affected.any():
        return probe
    return probe.with_upstream(is_affected * sample_signed_values(probe.function.rng, y.shape))


def generate_inward_probes(probe: Probe) -> Iterator[Probe]:
    """Yield variants of a probe that may stay inside the domain when x is on its boundary."""
    x, sizes = probe.function.inputs[probe.input_index], np.abs(probe.direction)
    for signs in (x.min() + x.max()) / 2 - x, 1, -1:
        yield probe.with_direction(np.copysign(sizes, signs))
