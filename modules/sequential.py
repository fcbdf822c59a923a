"""The sequential container, and the two networks of the Lush assignment."""

import functools

import numpy as np

from .activations import Tanh
from .linear import Linear
from .module import Example, Module
from .protocol import Method
from .state import Seed, State


def validate_children(container: Module, children: tuple[Module, ...]) -> list[Module]:
    """Return `children` as a list. Raise a `TypeError` unless they are one or more modules."""
    if not children or not all(isinstance(child, Module) for child in children):
        name = type(container).__name__
        raise TypeError(f"{name} takes one or more modules, as in {name}(a, b), not {children!r}")
    return list(children)


class Sequential(Module, stateless=True):
    """out = last(... second(first(inputs)))

    The inputs have the shapes that the first layer takes, and there may be several. The
    intermediate states are in the list `out.saved.hidden`. `net[index]` returns a layer.

    >>> net = Sequential(Linear(4, 5, rng=0), Tanh(5), Linear(5, 2, rng=1))
    >>> net(np.ones((3, 4))).shape
    (3, 2)
    """

    _saved_fields = ("layers",)

    def __init__(self, *layers: Module) -> None:
        self.layers = validate_children(self, layers)

    def fprop(self, *states: State) -> None:
        *inputs, out = states
        if len(out.saved.setdefault("hidden", [])) != len(self.layers) - 1:
            out.saved.hidden = [State() for _ in self.layers[1:]]
        for layer, result in zip(self.layers, [*out.saved["hidden"], out], strict=True):
            layer.fprop(*inputs, result)
            inputs = [result]

    def bprop(self, *states: State) -> None:
        *inputs, out = states
        for layer, inp in zip(self.layers[:0:-1], out.saved["hidden"][::-1], strict=True):
            layer.bprop(inp, out)
            out = inp
        self.layers[0].bprop(*inputs, out)

    def bbprop(self, *states: State) -> None:
        *inputs, out = states
        for layer, inp in zip(self.layers[:0:-1], out.saved["hidden"][::-1], strict=True):
            layer.bbprop(inp, out)
            out = inp
        self.layers[0].bbprop(*inputs, out)

    @property
    def n_inputs(self) -> int | None:
        return self.layers[0].n_inputs

    @property
    def output_range(self) -> tuple[float, float] | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.layers[-1].output_range

    def __getitem__(self, index: int) -> Module:
        return self.layers[index]

    @classmethod
    def example(cls) -> Example:
        return cls(Linear(4, 5, rng=0), Tanh(5), Linear(5, 2, rng=1)), (3, 4)


def _specialise_for_two_layers(method: Method) -> Method:
    """Use `method` for two layers and one input, and `Sequential`'s if `layers` was edited."""
    general_method = getattr(Sequential, method.__name__)

    @functools.wraps(method)
    def dispatch(self: Sequential, *states: State) -> None:
        (method if len(self.layers) == len(states) == 2 else general_method)(self, *states)

    return dispatch


class NNLayer(Sequential, stateless=True):
    """out = tanh(weight · inp + bias)

    `inp` is (batch, n_in) and `out` is (batch, n_out). The layers are a `Linear` and a `Tanh`.
    """

    def __init__(self, n_in: int, n_out: int, rng: Seed = None) -> None:
        super().__init__(Linear(n_in, n_out, rng), Tanh(n_out))

    @_specialise_for_two_layers
    def fprop(self, inp: State, out: State) -> None:
        linear, tanh = self.layers
        if "hidden" not in out.saved:
            out.saved.hidden = [State()]  # the state between the layers, which bprop needs
        hidden = out.saved["hidden"][0]
        linear.fprop(inp, hidden)
        tanh.fprop(hidden, out)

    @_specialise_for_two_layers
    def bprop(self, inp: State, out: State) -> None:
        linear, tanh = self.layers
        hidden = out.saved["hidden"][0]
        tanh.bprop(hidden, out)
        linear.bprop(inp, hidden)

    @classmethod
    def example(cls) -> Example:
        return cls(4, 2, rng=0), (3, 4)


class NN2Layer(Sequential, stateless=True):
    """out = tanh(weight₂ · tanh(weight₁ · inp + bias₁) + bias₂)

    `inp` is (batch, n_in) and `out` is (batch, n_out). The layers are two instances of `NNLayer`.
    """

    def __init__(self, n_in: int, n_hidden: int, n_out: int, rng: Seed = None) -> None:
        rng = np.random.default_rng(rng)
        super().__init__(NNLayer(n_in, n_hidden, rng), NNLayer(n_hidden, n_out, rng))

    @_specialise_for_two_layers
    def fprop(self, inp: State, out: State) -> None:
        first, second = self.layers
        if "hidden" not in out.saved:
            out.saved.hidden = [State()]  # the hidden layer's state, which bprop needs
        hidden = out.saved["hidden"][0]
        first.fprop(inp, hidden)
        second.fprop(hidden, out)

    @_specialise_for_two_layers
    def bprop(self, inp: State, out: State) -> None:
        first, second = self.layers
        hidden = out.saved["hidden"][0]
        second.bprop(hidden, out)
        first.bprop(inp, hidden)

    @classmethod
    def example(cls) -> Example:
        return cls(4, 5, 2, rng=0), (3, 4)
