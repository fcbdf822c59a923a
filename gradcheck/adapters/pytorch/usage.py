"""Check that a backward pass gives the same gradient in each way that autograd may call it."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch.autograd import forward_ad

from ....modules.state import Array
from ...numerical.arrays import FLOAT64_EPS
from ...numerical.function_under_test import (
    FunctionUnderTest,
    Gradients,
    describe_error,
    seed_global_generators,
)
from ...numerical.pipeline import check_gradients
from ...report import Finding, Report, format_argument
from ..common import Leaf, are_modes_consistent, find_first_difference, sample_upstream
from .graph import AutogradGraph
from .tensors import Tensor, make_strided, to_numpy

MAX_ISOLATED = 12  # maximum number of inputs or outputs that are tested individually

type TensorGradients = Sequence[Tensor | None]


class GraphBuilder(Protocol):
    """The part of the adapter's interface that these checks use."""

    leaves: list[Leaf]
    parameters: list[Tensor]
    is_strided: bool
    tangents: Sequence[Array]
    has_jvp: bool
    uses_grad_attribute: bool

    def get_values(self) -> list[Array]: ...
    def forward(self, values: Sequence[Array]) -> list[Array]: ...
    def record_graph(
        self, values: Sequence[Array], grad_indices: Collection[int] | None = None
    ) -> AutogradGraph: ...
    def convert_gradients(self, gradients: TensorGradients) -> Gradients: ...
    def make_tested_function(self, rng: np.random.Generator) -> FunctionUnderTest: ...


class UsageChecks:
    """Each check compares the gradient of an ordinary backward pass with that of a variant."""

    def __init__(self, adapter: GraphBuilder, rng: np.random.Generator) -> None:
        self.adapter, self.rng = adapter, rng
        epsilon = adapter.make_tested_function(rng).epsilon
        self.tolerance = 1e-6 if epsilon == FLOAT64_EPS else max(1e-3, 30 * epsilon)
        seed_global_generators(0)
        self.outputs = adapter.forward(adapter.get_values())
        self.upstream = sample_upstream(self.outputs, rng)
        for u, y in zip(self.upstream, self.outputs, strict=True):
            u[np.isinf(y)] = 0
        self.reference = adapter.convert_gradients(self._compute_gradients(self.upstream))

    def run(self) -> Report:
        checks = (
            self._check_upstream_mutation,
            self._check_second_pass,
            self._check_strided_upstream,
            self._check_unused_outputs,
            self._check_needs_input_grad,
            self._check_strided_inputs,
            self._check_forward_mode,
        )
        for check in checks:
            for finding in check():
                return Report("", (finding,))
        return Report("")

    def _check_upstream_mutation(self) -> Iterator[Finding]:
        graph = self._record_graph()
        upstream = graph.convert_upstream(self.upstream)
        before = [to_numpy(u).copy() for u in upstream]
        graph.compute_gradients(upstream)
        if not all(map(np.array_equal, map(to_numpy, upstream), before, strict=True)):
            hint = "backward modifies its upstream gradient, which other nodes may still need"
            yield Finding("out", "mutation", hint)

    def _check_second_pass(self) -> Iterator[Finding]:
        def run_backward_twice() -> TensorGradients:
            graph = self._record_graph()
            graph.compute_gradients(graph.convert_upstream([-2 * u for u in self.upstream]))
            return graph.compute_gradients(graph.convert_upstream(self.upstream))

        advice = "does backward modify the values that forward saved?"
        condition = "in a second backward pass"
        for finding in self._compare_gradients(
            run_backward_twice, "second call", condition, advice
        ):
            # A Function with this flag declares that it supports one backward pass only.
            if "clear_saved_tensors_on_access=True" not in finding.hint:
                yield finding

    def _check_strided_upstream(self) -> Iterator[Finding]:
        def expand_scalar(u: Tensor) -> Tensor:
            return u.new_ones(()).expand(u.shape)

        advice = "does backward assume that the upstream gradient is contiguous?"
        condition = "when the upstream gradient is a strided view"
        run = partial(self._compute_gradients, self.upstream, make_strided)
        yield from self._compare_gradients(run, "strides", condition, advice)

        ones = [np.ones_like(u) for u in self.upstream]
        expected = self.adapter.convert_gradients(self._compute_gradients(ones))
        condition = "when the upstream gradient is an expanded scalar, as it is after sum()"
        run = partial(self._compute_gradients, self.upstream, expand_scalar)
        yield from self._compare_gradients(run, "strides", condition, advice, expected)

    def _check_unused_outputs(self) -> Iterator[Finding]:
        def backpropagate_output(output_index: int) -> TensorGradients:
            graph = self._record_graph()
            upstream = graph.convert_upstream(self.upstream)
            return graph.compute_gradients(
                [u if n == output_index else None for n, u in enumerate(upstream)]
            )

        output_count = len(self.upstream)
        advice = "the gradient of an unused output may be None"
        for output_index in range(min(output_count, MAX_ISOLATED)) if output_count > 1 else ():
            with_zeros = [u if n == output_index else 0 * u for n, u in enumerate(self.upstream)]
            expected = self.adapter.convert_gradients(self._compute_gradients(with_zeros))
            condition = f"when only output {output_index} is used"
            run = partial(backpropagate_output, output_index)
            yield from self._compare_gradients(run, "unused output", condition, advice, expected)

    def _check_needs_input_grad(self) -> Iterator[Finding]:
        """Require a gradient for one leaf at a time, which varies `ctx.needs_input_grad`."""
        leaves, parameters = self.adapter.leaves, self.adapter.parameters
        input_count = len(leaves) - len(parameters)

        def compute_leaf_gradients(grad_indices: list[int]) -> TensorGradients:
            frozen = [p for n, p in enumerate(parameters, input_count) if n not in grad_indices]
            with _freeze_parameters(frozen):
                graph = self._record_graph(grad_indices)
                return graph.compute_gradients(graph.convert_upstream(self.upstream))

        choices = {format_argument(leaf.name): [n] for n, leaf in enumerate(leaves[:MAX_ISOLATED])}
        if input_count and len(parameters) > 1:
            # In training, only the parameters require a gradient.
            choices["the parameters"] = list(range(input_count, len(leaves)))
        advice = "is ctx.needs_input_grad read at the correct index?"
        for name, grad_indices in choices.items() if len(leaves) > 1 else ():
            if self.adapter.uses_grad_attribute and grad_indices[0] >= input_count:
                grad_indices += range(input_count)  # a reentrant checkpoint needs an input gradient
            expected = [g if n in grad_indices else None for n, g in enumerate(self.reference)]
            condition = f"when a gradient is required for {name} only"
            run = partial(compute_leaf_gradients, grad_indices)
            yield from self._compare_gradients(
                run, "needs_input_grad", condition, advice, expected, grad_indices[0]
            )

    def _check_strided_inputs(self) -> Iterator[Finding]:
        """Check with strided inputs.

        Strides may change random samples and tie-breaking, so a full check confirms any difference.
        """
        self.adapter.is_strided = True
        try:
            finding = self._find_stride_error()
        finally:
            self.adapter.is_strided = False
        if finding:
            yield finding

    def _find_stride_error(self) -> Finding | None:
        try:
            outputs = [to_numpy(y) for y in self._record_graph().outputs]
        except Exception:  # a forward pass may reject strided inputs
            return None
        condition = "when the inputs are strided views"
        advice = "does backward assume that the inputs are contiguous?"
        run = partial(self._compute_gradients, self.upstream)
        difference = next(self._compare_gradients(run, "strides", condition, advice), None)
        if difference and difference.kind == "raised":
            return difference
        if difference or find_first_difference(self.outputs, outputs, self.tolerance) is not None:
            function = self.adapter.make_tested_function(self.rng)
            for finding in check_gradients(function, fast_mode=True).findings:
                hint = f"the gradient is incorrect {condition}; {advice}"
                return Finding(finding.argument, "strides", hint)
        return None

    def _check_forward_mode(self) -> Iterator[Finding]:
        if not self.adapter.has_jvp:
            return
        tangents = self.adapter.tangents = sample_upstream(self.adapter.get_values(), self.rng)
        try:
            with forward_ad.dual_level():
                dual_tangents = [
                    forward_ad.unpack_dual(y).tangent for y in self._record_graph().outputs
                ]
        finally:
            self.adapter.tangents = ()
        output_tangents = [
            None if tangent is None else to_numpy(tangent) for tangent in dual_tangents
        ]
        if not are_modes_consistent(self.upstream, output_tangents, self.reference, tangents):
            hint = "jvp disagrees with backward, whose gradient is correct"
            yield Finding(self.adapter.leaves[0].name, "forward mode", hint)

    def _compare_gradients(
        self,
        compute_gradients: Callable[[], TensorGradients],
        kind: str,
        condition: str,
        advice: str,
        expected: Gradients | None = None,
        leaf_index: int = 0,
    ) -> Iterator[Finding]:
        leaves = self.adapter.leaves
        try:
            gradients = self.adapter.convert_gradients(compute_gradients())
        except Exception as error:
            hint = f"{condition}, the function raised {describe_error(error)}; {advice}"
            yield Finding(leaves[leaf_index].name, "raised", hint)
            return
        input_index = find_first_difference(expected or self.reference, gradients, self.tolerance)
        if input_index is not None:
            hint = f"the gradient changes {condition}; {advice}"
            yield Finding(leaves[input_index].name, kind, hint)

    def _record_graph(self, grad_indices: Collection[int] | None = None) -> AutogradGraph:
        seed_global_generators(0)
        return self.adapter.record_graph(self.adapter.get_values(), grad_indices)

    def _compute_gradients(
        self, upstream: Sequence[Array], layout: Callable[[Tensor], Tensor] = torch.clone
    ) -> TensorGradients:
        graph = self._record_graph()
        return graph.compute_gradients([layout(u) for u in graph.convert_upstream(upstream)])


@contextlib.contextmanager
def _freeze_parameters(parameters: list[Tensor]) -> Iterator[None]:
    try:
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)
