"""Several multilayer perceptrons with the same layer sizes, as one module."""

import itertools
from collections.abc import Sequence

import numpy as np

from .activations import logistic
from .module import UNBOUNDED, Example, Layer, validate_count
from .state import Array, Seed, State
from .variables import Param

# Each activation f, and its derivative f'(z) in terms of h = f(z).
_ACTIVATIONS = {
    "relu": (lambda z: np.maximum(z, 0), lambda h: h > 0),
    "tanh": (np.tanh, lambda h: 1 - h**2),
    "logistic": (logistic, lambda h: h * (1 - h)),
    "identity": (lambda z: z, lambda h: 1.0),
}


class Ensemble(Layer, stateless=True):
    """out = the mean over the networks of weight · f(... f(weight · inp + bias) ...) + bias

    `inp` is (batch, sizes[0]) and `out` is (batch, sizes[-1]). `networks` is the number of
    networks, and `activation` selects f: "relu", "tanh", "logistic" or "identity". `weights[i]` has
    shape (networks · n_out, n_in) and stacks the matrices of layer i, so that each layer is one
    numpy call.
    """

    output_range = UNBOUNDED
    _saved_fields = ("networks", "activation", "weights", "biases")

    def __init__(
        self, networks: int, sizes: Sequence[int], activation: str = "relu", rng: Seed = None
    ) -> None:
        if activation not in _ACTIVATIONS:
            raise ValueError(
                f"activation must be one of {', '.join(_ACTIVATIONS)}, not {activation!r}"
            )
        if len(sizes) < 2:
            raise ValueError(f"sizes must include the input and output sizes, but is {sizes}")
        sizes = [validate_count("each element of sizes", size) for size in sizes]
        self.networks = validate_count("networks", networks)
        self.n_in = sizes[0]
        self.activation = activation
        shapes = [(networks * n_out, n_in) for n_in, n_out in itertools.pairwise(sizes)]
        self.weights = [Param(np.zeros(shape)) for shape in shapes]
        self.biases = [Param(np.zeros(rows)) for rows, _ in shapes]
        self.forget(rng)

    def fprop(self, inp: State, out: State) -> None:
        activate, _ = _ACTIVATIONS[self.activation]
        inputs = out.saved.inputs = [inp.x]  # later elements are (networks, batch, n_in)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            matrices = self._split_by_network(weight.x).transpose(0, 2, 1)
            z = inputs[-1] @ matrices + bias.x.reshape(self.networks, 1, -1)
            inputs.append(z if weight is self.weights[-1] else activate(z))
        out.x = inputs.pop().sum(axis=0) / self.networks

    def bprop(self, inp: State, out: State) -> None:
        _, derivative = _ACTIVATIONS[self.activation]
        dz = np.stack([out.dx / self.networks] * self.networks)
        for i in reversed(range(len(self.weights))):
            weight, h = self.weights[i], out.saved.inputs[i]
            weight.dx += (dz.transpose(0, 2, 1) @ h).reshape(weight.x.shape)
            self.biases[i].dx += dz.sum(axis=1).reshape(-1)
            dh = dz @ self._split_by_network(weight.x)
            if i > 0:
                dz = dh * derivative(h)
            else:
                inp.dx = dh.sum(axis=0)

    def _split_by_network(self, weight: Array) -> Array:
        """Return `weight` reshaped to (networks, n_out, n_in)."""
        return weight.reshape(self.networks, -1, weight.shape[1])

    @classmethod
    def example(cls) -> Example:
        return cls(2, [4, 5, 2], "tanh", rng=0), (3, 4)
