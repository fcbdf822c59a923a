"""A PyTorch function or module, as a function of NumPy arrays."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.forward_ad import make_dual

from ...._common import tree
from ...._common.tree import Path
from ....modules.state import Array, Seed
from ...numerical.function_under_test import Gradients, describe_error
from ...report import Argument, Report, format_arguments
from ..common import (
    Adapter,
    Leaf,
    check_adapter,
    is_within_arguments,
    make_upstream_leaves,
    merge_second_order,
    sample_upstream,
)
from ..names import format_leaf_name, get_callable_name, get_local_name, get_parameter_names
from . import tensors
from .captured import CapturedState, get_sequence_number, make_private_copy
from .graph import AutogradGraph
from .tensors import Tensor
from .usage import UsageChecks


def check(
    function: object,
    inputs: Sequence[object],
    keywords: Mapping[str, object],
    order: int,
    rng: Seed,
    constants: Collection[Argument],
) -> Report:
    adapter = TorchAdapter(function, inputs, keywords, constants)
    with adapter.preserve_torch_state():
        report = check_adapter(adapter, rng, constants)
        if order == 1 or not report:
            return report
        return merge_second_order(report, check_adapter(DoubleBackward(adapter), rng, constants))


class TorchAdapter(Adapter):
    """Adapts PyTorch code. The leaves are the argument tensors, followed by the parameters."""

    def __init__(
        self,
        function: Any,
        inputs: Sequence[object],
        keywords: Mapping[str, object],
        constants: Collection[Argument],
    ) -> None:
        super().__init__()
        self.name = get_callable_name(function)
        self.is_module = isinstance(function, torch.nn.Module)
        self.function = make_private_copy(function) if self.is_module else function
        is_function = isinstance(function, type) and issubclass(function, torch.autograd.Function)
        self.call = function.apply if is_function else self.function
        self.parameter_names = get_parameter_names(getattr(function, "forward", function))
        if is_function and self.parameter_names[:1] == ["ctx"]:
            del self.parameter_names[0]

        self.input_count, self.keywords = len(inputs), list(keywords)
        self.pytree = _convert_to_tensors({**dict(enumerate(inputs)), **keywords}, self.is_module)
        found = tree.iter_leaves(self.pytree, tensors.open_node)
        self.originals = {path: x for path, x in found if isinstance(x, Tensor)}
        float_paths = [path for path, x in self.originals.items() if tensors.is_float(x)]
        grad_paths = [path for path in float_paths if self.originals[path].requires_grad]
        self.has_explicit_inputs = bool(grad_paths)  # the user set requires_grad
        self.checked_paths = grad_paths or [
            p for p in float_paths if not is_within_arguments(format_leaf_name(p), constants)
        ]
        self.captured = CapturedState()
        self.parameters: list[Tensor] = []
        self.output_indices: list[int] | None = None
        self.uses_grad_attribute = False
        self.is_strided = False
        self.tangents: Sequence[Array] = ()  # input tangents, during the forward-mode check
        self.has_jvp = is_function and function.jvp is not torch.autograd.Function.jvp
        self.leaves = [self._make_leaf(path) for path in self.checked_paths]

    @contextlib.contextmanager
    def preserve_torch_state(self) -> Iterator[None]:
        default_dtype = torch.get_default_dtype()
        try:
            with (
                torch.random.fork_rng(devices=[]),
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                yield
        finally:
            self.captured.restore()
            torch.set_default_dtype(default_dtype)

    def record_graph(
        self, values: Sequence[Array], grad_indices: Collection[int] | None = None
    ) -> AutogradGraph:
        """Run the function at `values`. `grad_indices` limits the inputs that require grad."""
        torch.set_default_dtype(torch.float32 if self.use_original_dtype else torch.float64)
        torch.default_generator.manual_seed(int(np.random.randint(2**31)))
        self.captured.reset(use_double=not self.use_original_dtype)
        parameter_values = values[len(self.checked_paths) :]
        for parameter, value in zip(self.parameters, parameter_values, strict=True):
            parameter.data.copy_(torch.from_numpy(np.array(value)))

        leaves = {}
        for n, path in enumerate(self.checked_paths):
            original = self.originals[path]
            leaf = tensors.make_leaf_like(original, values[n], self._select_dtype(original))
            leaves[path] = leaf.requires_grad_(grad_indices is None or n in grad_indices)
        for path, tangent in zip(self.checked_paths, self.tangents, strict=False):
            leaves[path] = make_dual(leaves[path], torch.tensor(tangent).to(leaves[path].dtype))
        changes = {}
        for path, original in self.originals.items():
            if path not in leaves:
                constant = original.detach().to("cpu", self._select_dtype(original))
                changes[path] = tensors.copy_with_layout(original, constant)
            elif self.is_strided:
                changes[path] = tensors.make_strided(leaves[path])
            else:
                changes[path] = tensors.copy_with_layout(original, leaves[path])
        pytree = tree.replace_subtrees(self.pytree, changes, tensors.open_node)
        inputs = [pytree[n] for n in range(self.input_count)]
        result = self.call(*inputs, **{name: pytree[name] for name in self.keywords})

        found = (y for _, y in tree.iter_leaves(result, tensors.open_node) if isinstance(y, Tensor))
        outputs = [tensors.to_dense(y) for y in found if tensors.is_float(y)]
        if self.output_indices is not None:
            outputs = [outputs[n] for n in self.output_indices]
        return AutogradGraph(
            [*leaves.values(), *self.parameters], outputs, self.uses_grad_attribute
        )

    def forward(self, values: Sequence[Array]) -> list[Array]:
        return [tensors.to_numpy(y).copy() for y in self.record_graph(values).outputs]

    def backward(self, upstream: Sequence[Array], values: Sequence[Array]) -> Gradients:
        graph = self.record_graph(values)
        return self.convert_gradients(graph.compute_gradients(graph.convert_upstream(upstream)))

    def convert_gradients(self, gradients: Sequence[Tensor | None]) -> Gradients:
        """Convert gradients to arrays. None means zero for a selected input or a parameter."""
        owners = [*(self.originals[path] for path in self.checked_paths), *self.parameters]
        arrays = []
        for n, (owner, gradient) in enumerate(zip(owners, gradients, strict=True)):
            if gradient is not None:
                arrays.append(tensors.get_elements(owner, gradient))
            elif self.has_explicit_inputs or n >= len(self.checked_paths):
                arrays.append(np.zeros_like(self.leaves[n].value))
            else:
                arrays.append(None)
        return arrays

    def prepare_check(self) -> None:
        self._find_parameters()
        try:
            self.run_trial(upstream=0)
        except Exception:  # a kernel may support float32 only
            self.use_original_dtype = True
            self.run_trial(upstream=0)
        try:
            self.run_trial()
        except RuntimeError as error:  # complex eigenvectors, for example, have an arbitrary phase
            self.unsupported_reason = (
                f"backward rejects a general upstream gradient ({describe_error(error)})"
            )
        outputs = self.record_graph(self.get_values()).outputs
        differentiable_indices = [n for n, y in enumerate(outputs) if y.requires_grad]
        if 0 < len(differentiable_indices) < len(outputs):
            self.output_indices = differentiable_indices
            names = [f"output {n}" for n, y in enumerate(outputs) if not y.requires_grad]
            self.notes.append(
                f"not checked, because requires_grad is False: {format_arguments(names)}"
            )

        float_paths = [path for path, x in self.originals.items() if tensors.is_float(x)]
        constant_names = [
            format_leaf_name(path) for path in float_paths if path not in self.checked_paths
        ]
        constant_names += [name for x, name in self.captured.names.items() if not x.requires_grad]
        if constant_names:
            self.notes.append(
                f"not checked, because requires_grad is False: {format_arguments(constant_names)}"
            )

    def run_extra_checks(self, rng: np.random.Generator) -> Report:
        return UsageChecks(self, rng).run()

    def _find_parameters(self) -> None:
        """Run the function once, to find the modules that it calls and the tensors that it uses."""
        if self.is_module:
            self._initialise_lazy_parameters()
            self.captured.add_module(self.function)
        elif isinstance(owner := getattr(self.function, "__self__", None), torch.nn.Module):
            self.captured.add_module(owner)
        start = get_sequence_number()
        with self.captured.capture_called_modules():
            graph = self._record_first_graph()
        if self.captured.add_reachable_leaves(graph, start):
            self.notes.append("not checked: a captured tensor that was computed before the call")
        else:
            self.uses_grad_attribute = self._has_nested_backward(graph)
        for tensor, name in self.captured.names.items():
            if tensor.requires_grad:
                original = self.captured.get_original(tensor)
                value = tensors.get_elements(original, original)
                self.parameters.append(tensor)
                self.leaves.append(
                    Leaf(name, value, "parameter", "", tensors.get_epsilon(original))
                )

    def _has_nested_backward(self, graph: AutogradGraph) -> bool:
        """Return whether some parameter receives its gradient only through `.grad`."""
        parameters = [tensor for tensor in self.captured.names if tensor.requires_grad]
        full_graph = AutogradGraph([*graph.leaves, *parameters], graph.outputs)
        try:
            gradients = full_graph.compute_gradients(
                [torch.zeros_like(y) for y in full_graph.outputs]
            )
        except Exception:
            return True
        return any(gradient is None for gradient in gradients[len(graph.leaves) :])

    def _record_first_graph(self) -> AutogradGraph:
        """Record the graph in float64 or, if that fails, in the original dtypes."""
        # The first attempt may discover a module, then fail on its dtype.
        for use_original_dtype in False, False, True:
            self.use_original_dtype = use_original_dtype
            with contextlib.suppress(Exception):
                return self._record_and_reset_dtype()
        if not self.has_explicit_inputs:
            self._exclude_nondifferentiable_inputs()
        return self._record_and_reset_dtype()

    def _record_and_reset_dtype(self) -> AutogradGraph:
        graph = self.record_graph(self.get_values())
        self.use_original_dtype = False
        return graph

    def _exclude_nondifferentiable_inputs(self) -> None:
        """Exclude the arguments that must not require a gradient, such as class weights."""
        rejected_paths = []
        # An exception here is the user's error.
        self.record_graph(self.get_values(), grad_indices=())
        for n, path in enumerate(self.checked_paths):
            try:
                self.record_graph(self.get_values(), grad_indices=[n])
            except RuntimeError:
                rejected_paths.append(path)
        self.checked_paths = [path for path in self.checked_paths if path not in rejected_paths]
        self.leaves = [self._make_leaf(path) for path in self.checked_paths]

    def _initialise_lazy_parameters(self) -> None:
        module_tensors = (*self.function.parameters(), *self.function.buffers())
        if any(map(torch.nn.parameter.is_lazy, module_tensors)):
            self.use_original_dtype = True
            self.record_graph(self.get_values())

    def _make_leaf(self, path: Path) -> Leaf:
        original = self.originals[path]
        value = tensors.get_elements(original, original)
        local_name = get_local_name(path, self.parameter_names)
        epsilon = tensors.get_epsilon(original)
        return Leaf(format_leaf_name(path), value, "input", local_name, epsilon)

    def _select_dtype(self, original: Tensor) -> torch.dtype:
        is_promoted = tensors.is_float(original) and not self.use_original_dtype
        return tensors.get_double_dtype(original) if is_promoted else original.dtype


class DoubleBackward(Adapter):
    """The backward pass, as a function of the leaves and of the upstream gradient."""

    def __init__(self, first_order: TorchAdapter) -> None:
        super().__init__()
        self.first_order, self.name = first_order, first_order.name
        self.use_original_dtype = first_order.use_original_dtype
        outputs = first_order.forward(first_order.get_values())
        upstream = sample_upstream(outputs, np.random.default_rng(0))
        self.leaves = [*first_order.leaves, *make_upstream_leaves(upstream)]

    def prepare_check(self) -> None:
        """Do nothing, since the first-order adapter has already selected the precision."""

    def forward(self, values: Sequence[Array]) -> list[Array]:
        return [tensors.to_numpy(y).copy() for y in self._record_graph(values).outputs]

    def backward(self, upstream: Sequence[Array], values: Sequence[Array]) -> Gradients:
        graph = self._record_graph(values)
        gradients = graph.compute_gradients(graph.convert_upstream(upstream))
        return [
            np.zeros_like(value) if gradient is None else tensors.get_elements(leaf, gradient)
            for value, leaf, gradient in zip(values, graph.leaves, gradients, strict=True)
        ]

    def _record_graph(self, values: Sequence[Array]) -> AutogradGraph:
        leaf_count = len(self.first_order.leaves)
        forward_graph = self.first_order.record_graph(values[:leaf_count])
        upstream = [u.requires_grad_() for u in forward_graph.convert_upstream(values[leaf_count:])]
        gradients = forward_graph.compute_gradients(
            [u.clone() for u in upstream], create_graph=True
        )
        outputs = [tensors.to_dense(gradient) for gradient in gradients if gradient is not None]
        return AutogradGraph([*forward_graph.leaves, *upstream], outputs)


def _convert_to_tensors(pytree: object, is_module: bool) -> object:
    """Convert arrays to tensors, and Python floats too if there is no other input to check."""
    found = dict(tree.iter_leaves(pytree, tensors.open_node))
    changes = {p: torch.tensor(x.copy()) for p, x in found.items() if isinstance(x, np.ndarray)}
    if not (is_module or changes or any(isinstance(x, Tensor) for x in found.values())):
        numbers = {p: x for p, x in found.items() if isinstance(x, float | complex)}
        changes = {
            p: torch.tensor(np.array(x)) for p, x in numbers.items() if isinstance(p[0], int)
        }
    return tree.replace_subtrees(pytree, changes, tensors.open_node)
