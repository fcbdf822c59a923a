"""The base adapter for NumPy code: nested outputs, and the calling conventions of backward."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..._common import tree
from ..._common.tree import Path
from ...modules.state import Array
from ..numerical.function_under_test import Gradients, seed_global_generators
from ..numerical.probe import generate_probes
from ..report import Report
from .arguments import Arguments, as_array, open_node
from .common import Adapter, find_first_difference, is_inexact, promote_to_double, sample_upstream


@dataclass
class ForwardPass:
    """The arguments and results of one call of the forward pass."""

    inputs: list[Any]
    keywords: dict[str, Any]
    output: Any = None
    cache: object = None
    layer: Any = None


class NumpyAdapter(Adapter):
    """A forward and a backward pass whose arguments and results are pytrees of NumPy arrays."""

    #: Whether a loss may ignore its upstream gradient, which is 1 at the end of a network.
    can_be_last_layer = True

    def __init__(self, name: str, arguments: Arguments) -> None:
        super().__init__()
        self.name, self.arguments = name, arguments
        self.leaves = list(arguments.leaves)
        # If false, the user's backward pass returns a derivative, and `backward` applies the chain
        # rule.
        self.takes_upstream = True
        self.reduction: Literal["sum", "mean"] | None = None  # the reduction of a per-sample loss
        self.output: object = None  # the latest output; upstream gradients copy its structure

    @abstractmethod
    def run_forward(self, values: Sequence[Array]) -> ForwardPass:
        """Call the user's forward pass."""

    @abstractmethod
    def run_backward(self, run: ForwardPass, upstream: Any) -> Gradients:
        """Call the user's backward pass. `upstream` has the structure of the output."""

    def prepare_backward(self, values: Sequence[Array]) -> ForwardPass:
        return self.run_forward(values)

    def forward(self, values: Sequence[Array]) -> list[Array]:
        self.output = self.run_forward(values).output
        outputs = self.get_output_arrays()
        if self.reduction:
            return [np.asarray(getattr(outputs[0], self.reduction)())]
        return outputs

    def backward(self, upstream: Sequence[Array], values: Sequence[Array]) -> Gradients:
        run = self.prepare_backward(values)
        if self.takes_upstream:
            return self.run_backward(run, self.unflatten_upstream(upstream))
        gradients = self.run_backward(run, self.unflatten_upstream(self._make_unit_upstream()))
        pairs = zip(gradients, values, strict=True)
        return [
            analytic if analytic is None else _apply_chain_rule(upstream[0], analytic, x)
            for analytic, x in pairs
        ]

    def get_output_arrays(self) -> list[Array]:
        return list(_find_arrays(self.output).values())

    def unflatten_upstream(self, upstream: Sequence[Array]) -> object:
        """Arrange a list of upstream gradients in the structure of the output."""
        changes = {}
        for (path, y), u in zip(_find_arrays(self.output).items(), upstream, strict=True):
            needs_cast = self.use_original_dtype and is_inexact(y.dtype)
            changes[path] = (u.astype(y.dtype) if needs_cast else u)[()]
        return tree.replace_subtrees(self.output, changes, open_node)

    def prepare_check(self) -> None:
        super().prepare_check()
        if not self.can_be_last_layer and self.takes_upstream:
            return
        outputs = self.forward(self.get_values())
        if len(outputs) != 1:
            return
        if self.takes_upstream and outputs[0].size == 1 and self._ignores_upstream():
            self.takes_upstream = False
            self.notes.append(
                "backward ignores its upstream gradient, which is valid only in the last layer"
            )
        if not self.takes_upstream and outputs[0].size > 1:
            self._choose_reduction(outputs[0])

    def run_extra_checks(self, rng: np.random.Generator) -> Report:
        """Note side effects of backward that are safe only in a sequential network."""
        if not self.takes_upstream:
            return Report("")
        upstream = sample_upstream(self.get_output_arrays(), rng)
        upstream_copy = [u.copy() for u in upstream]
        run = self.prepare_backward(self.get_values())
        input_count = len(self.arguments.leaves)  # parameter gradients are allowed to accumulate
        first = _copy_gradients(self.run_backward(run, self.unflatten_upstream(upstream_copy)))[
            :input_count
        ]
        notes = []
        if not all(map(np.array_equal, upstream_copy, upstream, strict=True)):
            notes.append(
                "backward modifies its upstream gradient, so other layers cannot reuse that array"
            )
        if self.can_be_last_layer and self.can_repeat_backward():
            try:
                second = self.run_backward(run, self.unflatten_upstream(upstream))[:input_count]
                is_repeatable = find_first_difference(first, second, 1e-3) is None
            except Exception:
                is_repeatable = False
            if not is_repeatable:
                notes.append(
                    "a second backward pass gives a different gradient; each requires a new "
                    "forward pass"
                )
        return Report("", notes=tuple(notes))

    def can_repeat_backward(self) -> bool:
        return True

    def estimate_gradient_ratio(self, input_index: int) -> float:
        """Return the ratio of the analytic to the numerical derivative for one leaf."""
        tested_function = self.make_tested_function(np.random.default_rng(0))
        probe = next(generate_probes(tested_function, input_index))
        ascent = probe.with_direction(probe.direction * np.sign(probe.compute_contributions(0)))
        best = min(
            (ascent.measure(step) for step in (1e-6, 1e-4, 1e-2)),
            key=lambda measurement: measurement.normalise(measurement.uncertainty),
        )
        return best.analytic / best.numerical if best.numerical else 1.0

    def _make_unit_upstream(self) -> list[Array]:
        return [np.ones_like(promote_to_double(y)) for y in self.get_output_arrays()]

    def _ignores_upstream(self) -> bool:
        gradients = []
        for factor in 1, -3:
            seed_global_generators(0)
            gradients.append(
                _copy_gradients(
                    self.backward([factor * self._make_unit_upstream()[0]], self.get_values())
                )
            )
        has_nonzero_gradient = any(
            analytic is not None and analytic.any() for analytic in gradients[0]
        )
        return has_nonzero_gradient and find_first_difference(*gradients, tolerance=0) is None

    def _choose_reduction(self, output: Array) -> None:
        """Detect whether backward differentiates the sum or the mean of a per-sample loss."""
        gradients = self.run_backward(
            self.prepare_backward(self.get_values()),
            self.unflatten_upstream(self._make_unit_upstream()),
        )
        for input_index, (analytic, leaf) in enumerate(zip(gradients, self.leaves, strict=True)):
            if analytic is not None and analytic.shape == leaf.value.shape != output.shape:
                self.reduction = "sum"
                if abs(self.estimate_gradient_ratio(input_index) * output.size - 1) < 1e-3:
                    self.reduction = "mean"
                self.notes.append(
                    f"backward is assumed to return the gradient of the {self.reduction}"
                )
                return


def _apply_chain_rule(upstream: Array, derivative: Array, x: Array) -> Array:
    """Multiply `upstream` by a gradient, an elementwise derivative, or a full Jacobian."""
    if upstream.size == 1:
        return upstream.item() * derivative
    if derivative.shape == upstream.shape + x.shape:
        return np.tensordot(upstream, derivative, upstream.ndim)
    if derivative.shape in ((), upstream.shape):
        return upstream * derivative.conj()
    return derivative  # the shape mismatch is reported by the preconditions


def _find_arrays(output: object) -> dict[Path, Array]:
    arrays = {path: as_array(leaf) for path, leaf in tree.iter_leaves(output, open_node)}
    return {path: array for path, array in arrays.items() if array is not None}


def _copy_gradients(gradients: Gradients) -> Gradients:
    return [
        None if analytic is None else promote_to_double(analytic).copy() for analytic in gradients
    ]
