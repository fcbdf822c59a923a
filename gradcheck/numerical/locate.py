"""Locate the incorrect elements of a gradient by perturbing subsets of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...modules.state import Array
from .probe import Measurement, Probe

SAMPLE_SIZE = 32  # arrays up to this size are measured element by element


@dataclass(frozen=True)
class MeasuredElement:
    """The analytic and the numerical value of one gradient element."""

    flat_index: int
    analytic: float
    numerical: float
    uncertainty: float
    is_incorrect: bool

    def matches(self, value: float) -> bool:
        """Return whether `value` is within the uncertainty of the numerical derivative."""
        return abs(value - self.numerical) <= 3 * self.uncertainty + 1e-4 * abs(self.numerical)

    @property
    def residual(self) -> float:
        return abs(self.analytic - self.numerical)

    @property
    def error(self) -> float:
        return self.residual / max(abs(self.analytic), abs(self.numerical), 1e-300)


class ElementSearch:
    """Measures subsets of a probe's elements, at the step where the full probe mismatched."""

    def __init__(self, probe: Probe, step: float) -> None:
        self.probe, self.full_measurement = probe, probe.measure(step)
        excess_noise = probe.estimate_noise(step, 0.01) - self.full_measurement.rounding_error
        self.noise = min(max(excess_noise, 0), abs(self.full_measurement.residual) / 20)

    def measure(self, elements: Array | slice | int) -> Measurement:
        return self.probe.restrict_to(elements).measure(self.full_measurement.step)

    def is_incorrect(self, measurement: Measurement) -> bool:
        return (
            abs(measurement.residual)
            > 3 * (measurement.uncertainty + self.noise) + 1e-9 * measurement.size
        )

    def is_correct(self, elements: Array, error: float) -> bool:
        """Return whether both gradients match at `elements`, resolving a relative `error`."""
        measurement = self.measure(elements)
        is_precise = (
            measurement.size == 0
            or measurement.normalise(measurement.uncertainty + self.noise) < error / 10
        )
        return is_precise and not self.is_incorrect(measurement)

    def measure_element(self, flat_index: int) -> MeasuredElement:
        measurement = self.measure(flat_index)
        perturbation = float(self.probe.direction.flat[flat_index])
        if perturbation == 0:
            return MeasuredElement(flat_index, math.nan, math.nan, math.nan, is_incorrect=False)
        return MeasuredElement(
            flat_index,
            analytic=measurement.analytic / perturbation + 0.0,  # adding zero turns -0 into 0
            numerical=measurement.numerical / perturbation + 0.0,
            uncertainty=(measurement.uncertainty + self.noise) / abs(perturbation),
            is_incorrect=self.is_incorrect(measurement),
        )

    def bisect(self) -> int:
        """Return the flat index of an incorrect element, by bisecting on the larger residual."""
        elements = np.flatnonzero(self.probe.direction)
        residual = self.full_measurement.residual
        while elements.size > 1:
            left, right = np.array_split(elements, 2)
            left_residual = self.measure(left).residual
            if abs(left_residual) >= abs(residual - left_residual):
                elements, residual = left, left_residual
            else:
                elements, residual = right, residual - left_residual
        return int(elements[0])

    def sample_elements(self, first: MeasuredElement) -> tuple[list[MeasuredElement], str]:
        """Return a sample of elements that starts with `first`, and the pattern of the errors."""
        x, rng = self.probe.function.inputs[self.probe.input_index], self.probe.function.rng
        if x.size == 1:
            return [first], ""
        other_mask = self.probe.direction.ravel() != 0
        other_mask[first.flat_index] = False
        # The probe excludes some elements, so no region can be tested.
        if other_mask.sum() < x.size - 1:
            sampled_indices = rng.permutation(np.flatnonzero(other_mask))[:7]
            elements = [first, *map(self.measure_element, sampled_indices.tolist())]
            incorrect_count = sum(element.is_incorrect for element in elements)
            return elements, f"{incorrect_count} of {len(elements)} sampled low-magnitude elements"
        if first.is_incorrect and self.is_correct(other_mask, first.error):
            return [first], f"one element of {x.size}"

        region, region_mask = "", np.ones(x.size, bool)
        index = self.probe.function.unravel_index(self.probe.input_index, first.flat_index)
        for name, mask in _generate_regions(x, index):
            mask = mask.ravel()
            is_narrower = mask[first.flat_index] and 1 < mask.sum() < region_mask.sum()
            if is_narrower and self.is_correct(~mask, first.error):
                region, region_mask = name, mask
        candidates = np.flatnonzero(region_mask & other_mask)
        sample_size = min(SAMPLE_SIZE - 1, candidates.size)
        sampled_indices = rng.choice(candidates, sample_size, replace=False)
        elements = [first, *map(self.measure_element, sampled_indices.tolist())]
        elements = [element for element in elements if math.isfinite(element.numerical)] or [first]

        incorrect_count = sum(element.is_incorrect for element in elements)
        # Scattered errors, as from dropout, may all lie inside the region by chance.
        p_value = (1 - incorrect_count / len(elements)) ** int(x.size - region_mask.sum())
        if region and incorrect_count > len(elements) / 2 and p_value < 0.005:
            return elements, region
        if len(elements) == region_mask.sum():
            count_text = f"{incorrect_count} of {x.size} elements"
            return elements, "every element" if incorrect_count == x.size else count_text
        return elements, f"{incorrect_count} of {len(elements)} sampled elements"


def _generate_regions(x: Array, index: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    """Yield the name and mask of each region that a single bug typically affects."""
    yield "only where x < 0", x < 0
    yield "only where x > 0", x > 0
    yield "only where x = 0", x == 0
    grid = [np.broadcast_to(axis, x.shape) for axis in np.indices(x.shape, sparse=True)]
    for axis, (coordinate, size) in enumerate(zip(index, x.shape, strict=True)):
        noun = ("row", "column")[axis] if x.ndim == 2 else f"slice of axis {axis}"
        names = {0: f"the first {noun}", size - 1: f"the last {noun}"}
        default_name = f"{noun} {coordinate}" if x.ndim == 2 else f"{noun} at {coordinate}"
        yield names.get(coordinate, default_name), grid[axis] == coordinate
    edges = [(g == 0) | (g == size - 1) for g, size in zip(grid, x.shape, strict=True)]
    yield "the border", np.logical_or.reduce(edges[-2:])
    if x.ndim == 2 and x.shape[0] == x.shape[1]:
        yield "the diagonal", grid[0] == grid[1]
        yield "off the diagonal", grid[0] != grid[1]
