"""The tensors and modules that a function uses without receiving them as arguments.

The check modifies their values temporarily, and then restores their values, dtypes, gradients,
buffers and attributes.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn import Module

from ...._common import tree
from ...copying import copy_deep
from .graph import AutogradGraph
from .tensors import Tensor, get_double_dtype, is_float


class CapturedState:
    """A snapshot of the user's modules and tensors, each taken when it is first encountered."""

    def __init__(self) -> None:
        self.names: dict[Tensor, str] = {}  # the parameters, in order
        self._data: dict[Tensor, Tensor] = {}  # the saved parameters, buffers and tensor attributes
        self._gradients: dict[Tensor, Tensor | None] = {}
        self._attributes: dict[Module, dict[str, object]] = {}
        self._buffers: dict[Module, dict[str, Tensor | None]] = {}

    def add_module(self, module: Module, prefix: str = "") -> None:
        for submodule in module.modules():
            if submodule not in self._attributes:
                self._attributes[submodule] = dict(vars(submodule))
                self._buffers[submodule] = dict(submodule._buffers.items())
                for tensor in (*submodule.buffers(recurse=False), *vars(submodule).values()):
                    if isinstance(tensor, Tensor) and tensor.is_leaf and not _is_lazy(tensor):
                        self._data.setdefault(tensor, tensor.data)
        for name, parameter in module.named_parameters():
            if not _is_lazy(parameter):
                self.add_tensor(parameter, prefix + name)

    def add_tensor(self, tensor: Tensor, name: str) -> None:
        if tensor not in self.names:
            while name in self.names.values():
                name += "'"
            self.names[tensor] = name
            self._gradients[tensor] = tensor.grad
            self._data.setdefault(tensor, tensor.data)

    def get_original(self, tensor: Tensor) -> Tensor:
        return self._data[tensor]

    def reset(self, use_double: bool) -> None:
        """Reset each tensor to a copy of its saved value, in float64 if `use_double`."""
        self._restore_modules()
        for tensor in self._gradients:
            tensor.grad = None
        for tensor, data in self._data.items():
            dtype = get_double_dtype(data) if use_double and is_float(data) else data.dtype
            tensor.data = data.to(dtype, copy=True)

    def restore(self) -> None:
        self._restore_modules()
        for tensor, data in self._data.items():
            tensor.data = data
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient

    def _restore_modules(self) -> None:
        for module, attributes in self._attributes.items():
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in self._buffers[module].items():
                module._buffers[name] = buffer

    @contextlib.contextmanager
    def capture_called_modules(self) -> Iterator[None]:
        """Add each module that is called within the context, before it can modify a buffer."""

        def capture_module(module: Module, inputs: object) -> None:
            if module not in self._attributes:
                self.add_module(module, f"{type(module).__name__}.")
                for buffer in module.buffers():
                    if buffer in self._data:
                        buffer.data = buffer.data.clone()

        with torch.nn.modules.module.register_module_forward_pre_hook(capture_module):
            yield

    def add_reachable_leaves(self, graph: AutogradGraph, start: int) -> bool:
        """Add the other leaf tensors that are reachable from the outputs of `graph`.

        Return whether the graph also reaches nodes created before sequence number `start`, whose
        values no longer depend on any leaf.
        """
        pending = [output.grad_fn for output in graph.outputs]
        known_leaves = set(graph.leaves)
        visited = set()
        reaches_earlier_graph = False
        while pending:
            node = pending.pop()
            if node is None or node in visited:
                continue
            visited.add(node)
            tensor = getattr(node, "variable", None)
            if tensor is not None and tensor not in known_leaves:
                self.add_tensor(tensor, f"a captured tensor of shape {tuple(tensor.shape)}")
            elif node._sequence_nr() < start:
                reaches_earlier_graph = True
            else:
                pending += [input_node for input_node, _ in node.next_functions]
        return reaches_earlier_graph


def get_sequence_number() -> int:
    """Return the sequence number that autograd assigns to a newly created node."""
    node = torch.zeros((), requires_grad=True).clone().grad_fn
    assert node is not None
    return node._sequence_nr()


def make_private_copy(module: Module) -> Module:
    """Return a deep copy on the CPU, detaching any results stored by earlier calls."""
    if isinstance(module, torch.jit.ScriptModule):  # a copy would have non-leaf parameters
        return module
    detached_tensors = {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for _, value in tree.iter_leaves(vars(submodule), tree.open_container)
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy_deep(module, detached_tensors).cpu()


def _is_lazy(tensor: Tensor) -> bool:
    return torch.nn.parameter.is_lazy(tensor)
