"""Inference passes, as functions that the JIT can compile."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._common.tree import TreeNode, iter_leaves, open_container
from ..engine import Tracer
from ..jit import Traceable
from ..jit.guards import Guard, guard_item
from ..modules import Module, State
from ..modules.state import Array
from ..modules.variables import Variable
from .base import BaseMachine
from .encoders import Encoder
from .rows import as_floats


class InferencePass(Traceable):
    """Computes the network's outputs from encoded inputs."""

    methods = ("fprop",)
    attribute_names: tuple[str, ...] = ("net",)
    first_row = 0  # the index of the batch's first row, for error messages

    def __init__(self, machine: BaseMachine) -> None:
        self.machine, self.dtype, self.states = machine, machine.dtype, {}
        self.roots: tuple[Any, ...] = tuple(getattr(machine, name) for name in self.attribute_names)

    @functools.cached_property
    def variables(self) -> list[Variable]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.machine.variables()

    def __call__(
        self, inputs: Sequence[Array], learning_rate: float = 0, rng: object = None
    ) -> list[Array]:
        *input_states, out = self._load_states(inputs, extra_count=1)
        self.roots[0].fprop(*input_states, out)
        return [out.x.copy()]

    def list_setup_guards(self) -> Iterable[Guard]:
        return [guard_item(vars(self.machine), name) for name in (*self.attribute_names, "dtype")]

    def _load_states(self, inputs: Sequence[Array], extra_count: int) -> list[State]:
        """Return a state loaded with each of `inputs`, and `extra_count` more states."""
        batch_size = len(inputs[0])
        if batch_size not in self.states:
            self.states.clear()
            count = len(inputs) + extra_count
            self.states[batch_size] = [State(dtype=self.dtype) for _ in range(count)]
        for state, array in zip(self.states[batch_size], inputs, strict=False):
            state.x = array
        return self.states[batch_size]


class EnergyPass(InferencePass):
    """Computes the outputs and each row's energy, from encoded inputs followed by the targets."""

    attribute_names = ("net", "cost")

    def __call__(
        self, inputs: Sequence[Array], learning_rate: float = 0, rng: object = None
    ) -> list[Array]:
        net, cost = self.roots
        *input_states, target, out, energy = self._load_states(inputs, extra_count=2)
        net.fprop(*input_states, out)
        cost.fprop(out, target, energy)
        if energy.x.shape != (len(out.x), 1):
            raise ValueError(
                f"cost={cost:short} must output one energy per sample, of shape {(len(out.x), 1)}, "
                f"not {energy.x.shape}"
            )
        return [out.x.copy(), energy.x.copy()]


class EncoderPass(InferencePass):
    """Encodes raw rows, in float64 whatever the machine's dtype."""

    methods = ("encode",)
    attribute_names = ("encoder",)

    def __init__(self, machine: BaseMachine) -> None:
        super().__init__(machine)
        self.dtype, self.variables = np.dtype(np.float64), []

    def __call__(
        self, inputs: Sequence[Array], learning_rate: float = 0, rng: object = None
    ) -> list[Array]:
        encoder: Encoder = self.roots[0]
        (rows,) = inputs
        if isinstance(rows, Tracer):  # compiled code validates the rows with finiteness checks
            return [encoder.encode(rows)]  # pyright: ignore[reportArgumentType]
        if encoder.takes_numbers:
            rows = as_floats(rows, float, "x", self.first_row)
        encoded = encoder.transform(rows)
        is_numeric = encoded.dtype.kind in "fiub"
        return [encoded if is_numeric else as_floats(encoded, float, "x", self.first_row)]


def run_fprop(net: Module, inputs: Sequence[Array], dtype: np.dtype) -> State:
    """Run `net.fprop` outside training on new states, and return the output state."""
    out = State(dtype=dtype)
    net.fprop(*(State(x, dtype=dtype) for x in inputs), out)
    return out


def find_output_states(net: Module, out: State) -> dict[str, State]:
    """Return, by path, the first output state of each module that took part in an fprop."""
    states = _index_by_usage(out)
    modules = net.named_modules().items()
    return {path: states[module._usage] for path, module in modules if module._usage in states}


def _index_by_usage(out: State) -> dict[object, State]:
    states = {}
    for usage, call in out.calls.items():
        for _, inner in iter_leaves(call.saved, _open_saved):
            if isinstance(inner, State) and inner is not out:
                states = _index_by_usage(inner) | states
        states.setdefault(usage, out)
    return states


def _open_saved(value: object) -> TreeNode | None:
    return None if isinstance(value, State) else open_container(value)
