"""A network in which some weights are fixed at zero."""

import numpy as np

from .linear import Linear
from .module import Example, Module
from .state import Seed, State
from .variables import Buffer


class Pruned(Module, stateless=True):
    """out = net(inputs), with the pruned weights fixed at zero

    The inputs and `out` have the shapes of `net`. `prune` wraps a machine's network in this module.
    `kept` maps the path of each weight matrix in `net` to a buffer that is 0 for pruned weights and
    1 for the others.
    """

    _saved_fields = ("net", "output_range", "weights", "kept")

    def __init__(self, net: Module) -> None:
        self.net = net
        self.output_range = net.output_range
        self.weights = {
            path: param for path, param in net.named_params().items() if param.x.ndim > 1
        }
        self.kept = {path: Buffer(np.ones(weight.x.shape)) for path, weight in self.weights.items()}

    def fprop(self, *states: State) -> None:
        self.net.fprop(*states)

    def bprop(self, *states: State) -> None:
        self.net.bprop(*states)
        for path, weight in self.weights.items():
            weight.dx *= self.kept[path].x

    def bbprop(self, *states: State) -> None:
        self.net.bbprop(*states)

    def constrain_params(self) -> None:
        """Zero the pruned weights, which an optimiser's momentum can move without a gradient."""
        for path, weight in self.weights.items():
            if not weight.frozen:
                weight.x = np.where(self.kept[path].x != 0, weight.x, 0)

    def forget(self, rng: Seed = None) -> None:
        """Reinitialise `net`, and undo the pruning of every weight that is not frozen."""
        self.net.forget(rng)
        for path, weight in self.weights.items():
            if not weight.frozen:
                self.kept[path].forget()

    @property
    def n_inputs(self) -> int | None:
        return self.net.n_inputs

    @classmethod
    def example(cls) -> Example:
        return cls(Linear(4, 2, rng=0)), (3, 4)
