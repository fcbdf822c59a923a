"""Measurements of an incorrect gradient, and methods that test a hypothesis against them."""

import numpy as np

from ....modules.state import Array
from ..arrays import compute_norm
from ..locate import ElementSearch, MeasuredElement
from ..probe import Probe

type Diagnosis = tuple[str, str]  # a finding's kind and hint


class Evidence:
    """A mismatching probe, and a sample of individually measured elements."""

    def __init__(self, search: ElementSearch, elements: list[MeasuredElement]) -> None:
        self.search = search
        self.probe = search.probe
        self.function = search.probe.function
        self.step = search.full_measurement.step
        self.x = self.function.inputs[self.probe.input_index]
        self.elements = elements
        self.incorrect_elements = [element for element in elements if element.is_incorrect]
        self.analytic = np.array([element.analytic for element in elements])
        self.numerical = np.array([element.numerical for element in elements])
        #: The elements were measured one step from x, which limits the accuracy of predictions at
        #: x.
        self.tolerance = 0.01 + min(self.step, 0.1)

    def compute_gradient(
        self, upstream: Array | None = None, input_index: int | None = None
    ) -> Array:
        """Return a copy of an analytic gradient at x, by default for the mismatching probe."""
        upstream = self.probe.upstream if upstream is None else upstream
        input_index = self.probe.input_index if input_index is None else input_index
        return self.function.compute_gradient(input_index, upstream, {}).copy()

    def select_sampled(self, values: Array) -> Array:
        """Return the sampled elements of an array that has the shape of x."""
        return values.ravel()[[element.flat_index for element in self.elements]]

    def matches_numerical(self, values: Array) -> bool:
        """Return whether `values` matches the numerical gradient at the sampled elements."""
        return self._matches(values, self.numerical)

    def matches_analytic(self, values: Array) -> bool:
        """Return whether `values` matches the analytic gradient at the sampled elements."""
        return self._matches(values, self.analytic)

    def is_correct(self, probe: Probe) -> bool:
        """Return whether the error along `probe` is under 1% of the mismatching probe's error."""
        measurement = probe.measure(self.step)
        return measurement.error < self.search.full_measurement.error / 100

    def is_incorrect(self, probe: Probe) -> bool:
        return self.search.is_incorrect(probe.measure(self.step))

    def compute_output_terms(self, element: MeasuredElement) -> Array:
        """Return the numerical contribution of each output to one gradient element."""
        element_probe = self.probe.restrict_to(element.flat_index)
        difference = element_probe.evaluate(self.step) - element_probe.evaluate(self.step / 4)
        return (
            self.probe.upstream
            * difference
            / (0.75 * self.step * element_probe.direction.flat[element.flat_index])
        )

    def _matches(self, values: Array, expected: Array) -> bool:
        residual = compute_norm(self.analytic - self.numerical)
        return (
            len(expected) > 1
            and compute_norm(self.select_sampled(values) - expected) < self.tolerance * residual
        )
