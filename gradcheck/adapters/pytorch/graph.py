"""One recorded forward pass, and the gradients that autograd computes from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ....modules.state import Array
from .tensors import Tensor


@dataclass(frozen=True)
class AutogradGraph:
    """The leaf tensors of a forward pass, and the outputs computed from them."""

    leaves: list[Tensor]
    outputs: list[Tensor]
    #: Whether to call backward() and read `.grad`. A reentrant checkpoint requires that, as does a
    #: backward pass that assigns `.grad` directly.
    uses_grad_attribute: bool = False

    def convert_upstream(self, arrays: Sequence[Array]) -> list[Tensor]:
        pairs = zip(arrays, self.outputs, strict=True)
        return [torch.from_numpy(np.array(u, order="C")).to(y.dtype) for u, y in pairs]

    def compute_gradients(
        self, upstream: Sequence[Tensor | None], create_graph: bool = False
    ) -> list[Tensor | None]:
        """Return a gradient or None for each leaf. An output whose upstream is None is unused."""
        pairs = zip(self.outputs, upstream, strict=True)
        used = [(y, u) for y, u in pairs if u is not None and y.requires_grad]
        grad_leaves = [leaf for leaf in self.leaves if leaf.requires_grad]
        if not (used and grad_leaves):
            return [None] * len(self.leaves)
        outputs = [y for y, _ in used]
        grad_outputs = [u for _, u in used]
        if self.uses_grad_attribute and not create_graph:
            for leaf in grad_leaves:
                leaf.grad = None
            torch.autograd.backward(outputs, grad_outputs, retain_graph=True)
            return [leaf.grad for leaf in self.leaves]
        gradients = torch.autograd.grad(
            outputs,
            grad_leaves,
            grad_outputs,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
        by_leaf = dict(zip(grad_leaves, gradients, strict=True))
        return [by_leaf.get(leaf) for leaf in self.leaves]
