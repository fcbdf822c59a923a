"""Check the analytic gradient exactly at x, which the offset probes never evaluate.

Where f is smooth, that gradient is the limit of the gradients around x. At a kink (a
non-differentiable point) there are several limits, and the gradient must be a convex combination of
them: a subgradient. Each output is tested separately, because the chain rule guarantees a
subgradient only for each single output.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...modules.state import Array
from ..report import Finding, format_argument
from .arrays import FLOAT64_EPS, compute_norm, compute_scales, sample_signed_values
from .function_under_test import FunctionUnderTest, InputOverrides

TOLERANCE = 1e-3  # gradients closer than this fraction of their largest element are equal
WIDE_RADIUS = 1e-4  # this radius is large enough to break ties in float32
NARROW_RADIUS = 1e-9  # this radius is small enough to exclude other kinks
MAX_OUTPUTS = 64
MAX_ELEMENTS = 1024
MAX_SAMPLES = 400
MAX_CALLS = 1000  # backward calls after which no further output is examined


@dataclass(frozen=True)
class Neighbourhood:
    """The points within a relative distance `radius` of x.

    `x` is one flattened input, or the concatenation of several inputs of the same shape.
    """

    function: FunctionUnderTest
    input_indices: list[int]
    x: Array
    radius: float

    def make_overrides(self, point: Array) -> InputOverrides:
        shape = self.function.inputs[self.input_indices[0]].shape
        return dict(zip(self.input_indices, point.reshape(-1, *shape), strict=True))

    def compute_gradient(self, upstream: Array, point: Array) -> Array:
        gradients = self.function.compute_gradients(
            self.input_indices, upstream, self.make_overrides(point)
        )
        return np.concatenate(gradients, axis=None)

    def sample_offset(self) -> Array:
        offset = compute_scales(self.x)
        offset *= self.radius * sample_signed_values(self.function.rng, offset.shape)
        return offset

    def sample_gradients(self, upstream: Array) -> Iterator[Array]:
        """Yield the analytic gradients at two opposite random points."""
        offset = self.sample_offset()
        yield self.compute_gradient(upstream, self.x + offset)
        yield self.compute_gradient(upstream, self.x - offset)

    def bisect_to_kink(self, upstream: Array) -> Iterator[Array]:
        """Yield gradients while bisecting towards a kink, which may be two kinks close together."""
        ends = [self.x + self.sample_offset() for _ in range(2)]
        end_gradients = [self.compute_gradient(upstream, end) for end in ends]
        for _ in range(10):
            middle = (ends[0] + ends[1]) / 2
            analytic = self.compute_gradient(upstream, middle)
            yield analytic
            distances = [compute_norm(analytic - gradient) for gradient in end_gradients]
            ends[1 if distances[0] > distances[1] else 0] = middle

    def has_kink(self, outputs: Array) -> bool:
        """Return whether the gradient at x differs from the mean gradient at opposite points."""
        upstream = np.zeros_like(self.function.output)
        upstream[outputs] = sample_signed_values(self.function.rng, outputs.shape)
        excess = self.compute_gradient(upstream, self.x)
        size = np.abs(excess).max()
        for analytic in self.sample_gradients(upstream):
            excess -= analytic / 2
            del analytic
        return bool((np.abs(excess) > TOLERANCE * size).any())

    def find_kinked_outputs(self, outputs: Array) -> Iterator[int]:
        """Yield the indices in `outputs` that are at a kink, found by bisection."""
        if outputs.size == 1:
            yield int(outputs[0])
            return
        for half in np.array_split(outputs, 2):
            if self.has_kink(half):
                yield from self.find_kinked_outputs(half)


def _make_neighbourhood(
    function: FunctionUnderTest, input_indices: list[int], radius: float
) -> Neighbourhood:
    inputs = [function.inputs[input_index].ravel() for input_index in input_indices]
    x = np.concatenate(inputs) if len(inputs) > 1 else inputs[0]
    return Neighbourhood(function, input_indices, x, radius)


def is_near_kink(function: FunctionUnderTest, input_indices: list[int]) -> bool:
    """Return whether the analytic gradient is discontinuous at x or very near it."""
    neighbourhood = _make_neighbourhood(function, input_indices, WIDE_RADIUS)
    return neighbourhood.has_kink(np.arange(function.output.size))


def find_invalid_subgradient(
    function: FunctionUnderTest, input_indices: list[int], exactly_at_x: bool = False
) -> Finding | None:
    """Return a finding if the gradient at x is invalid, assuming nearby gradients are correct."""
    outputs = function.rng.permutation(function.output.size)
    examined = set()
    call_limit = function.call_log.backward_calls + MAX_CALLS
    radii = (NARROW_RADIUS, WIDE_RADIUS) if function.epsilon == FLOAT64_EPS else (WIDE_RADIUS,)
    for radius in radii[:1] if exactly_at_x else radii:
        neighbourhood = _make_neighbourhood(function, input_indices, radius)
        if exactly_at_x and not neighbourhood.has_kink(outputs):
            return None
        for output in itertools.islice(neighbourhood.find_kinked_outputs(outputs), MAX_OUTPUTS):
            if function.call_log.backward_calls > call_limit:
                return None
            if output in examined:
                continue
            examined.add(output)
            upstream = (np.arange(outputs.size) == output).astype(float)
            for direction in _find_candidate_directions(neighbourhood, upstream):
                if finding := _check_one_sided_derivatives(neighbourhood, upstream, direction):
                    return finding
            if finding := _check_gradient_norm(neighbourhood, upstream):
                return finding
    return None


def _find_candidate_directions(neighbourhood: Neighbourhood, upstream: Array) -> Iterator[Array]:
    """Yield directions along which the gradient at x is outside the hull of nearby gradients."""
    gradient_at_x = neighbourhood.compute_gradient(upstream, neighbourhood.x)
    initial_gradients = np.array([*neighbourhood.sample_gradients(upstream)])
    if not np.isfinite(initial_gradients).all():
        return
    tracked = np.argsort(-np.abs(initial_gradients - gradient_at_x).max(axis=0))[:MAX_ELEMENTS]
    scale = np.abs([gradient_at_x[tracked], *initial_gradients[:, tracked]]).max() or 1.0
    offsets = (initial_gradients - gradient_at_x)[:, tracked] / scale

    # A convex combination lies in the affine hull of its points. Sample until the hull contains the
    # gradient at x, or until its rank stops increasing.
    rank = last_growth = 0
    # From a larger radius, rounding would put the midpoint on the kink.
    can_bisect = neighbourhood.radius == NARROW_RADIUS
    while True:
        _, singular_values, axes = np.linalg.svd(offsets - offsets[0], full_matrices=False)
        axes = axes[singular_values > TOLERANCE * np.sqrt(len(offsets))]
        hull_residual = offsets[0] - axes.T @ (axes @ offsets[0])
        if len(axes) > rank:
            rank, last_growth = len(axes), len(offsets)
        is_out_of_range = (offsets.min(axis=0) > TOLERANCE) | (offsets.max(axis=0) < -TOLERANCE)
        if np.abs(hull_residual).max() < TOLERANCE and not is_out_of_range.any():
            return
        if len(offsets) <= min(last_growth + 32 + 8 * rank, MAX_SAMPLES):
            batches = [
                neighbourhood.sample_gradients(upstream) for _ in range(max(len(offsets) // 4, 1))
            ]
        elif can_bisect:
            batches = [neighbourhood.bisect_to_kink(upstream) for _ in range(10)]
            can_bisect = False
        else:
            break
        gradients = itertools.chain.from_iterable(batches)
        new_offsets = np.array([(g - gradient_at_x)[tracked] / scale for g in gradients])
        if not np.isfinite(new_offsets).all():
            return
        offsets = np.vstack([offsets, new_offsets])

    # Where several kinks intersect, the chain rule need not give a convex combination. It must do
    # so at a single kink, which has two sides, and along a direction that crosses no kink.
    side_counts = 1 + (np.diff(np.sort(offsets, axis=0), axis=0) > TOLERANCE).sum(axis=0)
    single_kink_indices = np.flatnonzero(is_out_of_range & (side_counts <= 2))[:3]
    candidates = [(np.arange(tracked.size) == n).astype(float) for n in single_kink_indices]
    if last_growth + 32 + 8 * rank < MAX_SAMPLES and np.abs(hull_residual).max() >= TOLERANCE:
        candidates.append(hull_residual / hull_residual[np.abs(hull_residual).argmax()])
    # There are too many ties to sample; a uniform shift preserves every tie.
    if np.ptp(offsets.sum(axis=1)) < TOLERANCE:
        candidates.append(np.ones(tracked.size))
    for candidate in candidates:
        direction = np.zeros(gradient_at_x.size)
        direction[tracked] = np.where(np.abs(candidate) > TOLERANCE, candidate, 0)
        yield direction


def _check_gradient_norm(neighbourhood: Neighbourhood, upstream: Array) -> Finding | None:
    """Check the gradient at the apex of a cone, such as a norm at zero.

    All gradients around the apex have the same norm, so no subgradient has a larger norm.
    """
    gradient_at_x = neighbourhood.compute_gradient(upstream, neighbourhood.x)
    norm_at_x = compute_norm(gradient_at_x)
    norms = [compute_norm(g) for _ in range(2) for g in neighbourhood.sample_gradients(upstream)]
    if not norm_at_x > 1.01 * max(norms):
        return None
    gradients = [g for _ in range(8) for g in neighbourhood.sample_gradients(upstream)]
    are_distinct = len({tuple(np.round(g / norm_at_x, 6)) for g in gradients}) == len(gradients)
    have_equal_norms = np.allclose([*map(compute_norm, gradients)], norms[0], TOLERANCE, atol=0)
    if not (are_distinct and have_equal_norms):
        return None
    direction = gradient_at_x / np.abs(gradient_at_x).max()
    return _check_one_sided_derivatives(neighbourhood, upstream, direction, may_cross_kinks=True)


def _check_one_sided_derivatives(
    neighbourhood: Neighbourhood, upstream: Array, direction: Array, may_cross_kinks: bool = False
) -> Finding | None:
    """Return a finding if the analytic derivative is outside the one-sided derivatives of f."""
    function, x = neighbourhood.function, neighbourhood.x
    gradient_at_x = neighbourhood.compute_gradient(upstream, x)
    value_at_x = upstream @ function.output
    elements = np.flatnonzero(direction)
    analytic = float(gradient_at_x @ direction)
    scale = float(compute_scales(x)[elements].min())

    def compute_difference_quotient(step: float) -> float:
        output = function.evaluate(neighbourhood.make_overrides(x + step * direction))
        return float(upstream @ output - value_at_x) / step

    estimates = []
    is_linear = False
    for step in scale * 8.0 ** -np.arange(2, 12):
        derivatives = [compute_difference_quotient(step), compute_difference_quotient(-step)]
        nearest = min(max(analytic, min(derivatives)), max(derivatives))
        size = max(abs(analytic), *np.abs(derivatives), np.abs(gradient_at_x * direction).max())
        magnitude = abs(value_at_x) + size * np.abs(x[elements]).max()
        rounding_error = function.epsilon * magnitude / step
        if rounding_error < size / 100 and np.isfinite(derivatives).all():
            estimates.append((nearest, rounding_error, abs(analytic - nearest) / size))
            is_linear |= np.ptp(derivatives) < abs(analytic - nearest) / 10
    if len(estimates) < 2 or any(error < 10 * TOLERANCE for *_, error in estimates):
        return None
    # The direction crosses a kink that was not sampled.
    if elements.size > 1 and not (is_linear or may_cross_kinks):
        return None

    numerical, rounding_error, error = map(float, estimates[len(estimates) // 2])
    locations = []
    for element in sorted(elements, key=lambda element: -abs(gradient_at_x[element]))[:4]:
        group_index, flat_index = divmod(int(element), x.size // len(neighbourhood.input_indices))
        input_index = neighbourhood.input_indices[group_index]
        index = function.unravel_index(input_index, flat_index)
        locations.append((function.names[input_index], index))
    hint = "the gradient is correct near x, but is not a subgradient at x, which is a kink or a tie"
    if elements.size == 1:
        advice = ": it is not between the two one-sided derivatives"
        pattern = "an element at a kink"
    else:
        advice = "; is the upstream gradient counted exactly once among tied elements?"
        advice = ": its norm exceeds that of every gradient near x" if may_cross_kinks else advice
        location_text = ", ".join(
            f"{format_argument(name)} at {list(index)}" for name, index in locations
        )
        pattern = f"the sum over {elements.size} elements, including {location_text}"
    uncertainty = rounding_error + abs(numerical - float(estimates[-1][0]))
    name, index = locations[0]
    return Finding(
        name,
        "subgradient",
        hint + advice,
        index,
        analytic,
        numerical,
        uncertainty,
        pattern,
        error=error,
    )
