"""The `trace` function and its result."""

import copy
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ...modules import Module, SoftmaxCE, State
from ...modules.state import Array, Seed
from ..picture import Picture
from . import diagnostics
from .drawing import draw_trace
from .recorder import ModuleCall, Recorder, TracedState, assign_result_names
from .table import format_trace


class PassTrace:
    """The values and gradients that `trace` recorded.

    It prints as a table, and a notebook displays its `picture`.

    Attributes:
        states: A `TracedState` by name for "input" (or "input 0", "input 1" and so on), for each
            module's output under the module's path, such as "layers[0]", and for "target" and
            "energy".
        params: A `TracedState` for each parameter, by path.
    """

    def __init__(
        self, inputs: Sequence[TracedState], net: ModuleCall, target: TracedState, cost: ModuleCall
    ) -> None:
        self._graph = inputs, net, target, cost
        net_states, cost_states = (
            [call.result for call in root.iter_calls()] for root in (net, cost)
        )
        self.states = {state.name: state for state in [*inputs, *net_states, target, *cost_states]}

        named_params = net.module.named_params()
        named_params |= {
            f"cost.{path}": param for path, param in cost.module.named_params().items()
        }
        self._traced_by_param = {
            param: TracedState(path, param.x, param.dx) for path, param in named_params.items()
        }
        self.params = {traced.name: traced for traced in self._traced_by_param.values()}

    @property
    def notes(self) -> list[str]:
        """One line per numerical problem, such as `input: NaN in dx`. Empty if there is none."""
        states = [*self.states.values(), *self.params.values()]
        return [f"{state.name}: {note}" for state in states for note in state.notes]

    @functools.cached_property
    def picture(self) -> Picture:
        """The graph with its values and gradients. `picture.save("pass.svg")` saves it."""
        return draw_trace(*self._graph, self._traced_by_param)

    def __repr__(self) -> str:
        return format_trace(*self._graph, self.params.values())

    def _repr_svg_(self) -> str:
        return self.picture.svg


def trace(
    net: Module,
    cost: Module,
    x: ArrayLike | tuple[ArrayLike, ...],
    target: ArrayLike,
    *,
    training: bool = True,
    rng: Seed = 0,
) -> PassTrace:
    """Run one `fprop` and one `bprop` on a copy of a network, and record every value and gradient.

    The gradients are those of the energy summed over the batch.

    Args:
        net: The network, which is not modified.
        cost: The cost module, such as `Euclidean()`.
        x: An array of shape (batch, ...), or a tuple of such arrays if `net` has several inputs.
        target: An array with the shape of the output, or class indices for `SoftmaxCE`.
        training: Whether the pass runs in training mode, which affects dropout and `BatchNorm`.
        rng: The seed or generator for the pass's random numbers. A generator is not advanced.

    Examples:
        >>> from bprop.modules import Euclidean, Linear
        >>> neuron = Linear(2, 1)
        >>> neuron.weight.x = [[0.5, -1.0]]
        >>> result = trace(neuron, Euclidean(), [2.0, 3.0], [1.0])
        >>> result.states["output"].x, result.params["weight"].dx
        (array([[-2.]]), array([[-6., -9.]]))
    """
    for name, module in ("net", net), ("cost", cost):
        if not isinstance(module, Module):
            raise TypeError(f"{name} must be a module, such as Euclidean(), not {module!r}")
    arrays = list(x) if isinstance(x, tuple) and net.n_inputs != 1 else [x]
    if net.n_inputs not in (None, len(arrays)):
        raise ValueError(
            f"{net:short} takes {net.n_inputs} inputs, so x must be a tuple of that length"
        )
    net, cost = copy.deepcopy((net, cost))
    net.clear_dx()
    cost.clear_dx()
    dtype = next((param.x.dtype for param in net.params()), np.float64)
    rng = np.random.default_rng(copy.deepcopy(rng))
    inputs = [State(np.asarray(array), training=training, rng=rng, dtype=dtype) for array in arrays]
    if not all(state.x.size for state in inputs):
        raise ValueError("x is empty; a trace needs at least one sample")

    modules = [*net.named_modules().values(), *cost.named_modules().values()]
    recorder = Recorder({id(module): module for module in modules}.values())
    out, energy = State(), State()
    with np.errstate(all="ignore"):  # the diagnostics report NaN and infinity
        net.fprop(*inputs, out)
        target_state = State(_reshape_target(np.asarray(target), out.x, cost), dtype=dtype)
        cost.fprop(out, target_state, energy)
        energy.dx = 1.0
        cost.bprop(out, target_state, energy)
        net.bprop(*inputs, out)
        recorder.remove_hooks()
        return _build_trace(recorder, inputs, target_state)


def _reshape_target(target: Array, output: Array, cost: Module) -> Array:
    """Convert a vector of per-sample targets to a column, or to one-hot rows for a softmax."""
    if target.ndim > 1 or target.size != len(output) or output.ndim != 2:
        return target
    n_outputs = output.shape[1]
    if n_outputs == 1:
        return target.reshape(-1, 1)
    if isinstance(cost, SoftmaxCE) and np.isin(target, range(n_outputs)).all():
        return np.eye(n_outputs)[target.astype(int).ravel()]
    raise ValueError(
        f"target has shape {target.shape}, but the output has shape {output.shape}; pass "
        "a row for each sample, such as np.eye(n_classes)[labels]"
    )


def _build_trace(recorder: Recorder, inputs: list[State], target_state: State) -> PassTrace:
    net, cost = recorder.root_calls
    assign_result_names(net, "")
    assign_result_names(cost, "cost")
    cost.result.name = "energy"
    names = [f"input {index}" for index in range(len(inputs))] if len(inputs) > 1 else ["input"]
    input_states = [
        TracedState(name, state.x, state.dx) for name, state in zip(names, inputs, strict=True)
    ]
    target = TracedState("target", target_state.x, target_state.dx)
    result = PassTrace(input_states, net, target, cost)

    params = list(result.params.values())
    backward_order = [*dict.fromkeys(recorder.backward_order), *input_states, *params]
    has_non_finite_value = diagnostics.flag_non_finite(
        [*params, *result.states.values()], "x", marks_origin=True
    )
    diagnostics.flag_non_finite(backward_order, "dx", marks_origin=not has_non_finite_value)
    for state in dict.fromkeys([*input_states, *(call.result for call in net.iter_calls())]):
        is_index_input = state in input_states and not state.dx.any() and not np.any(state.x % 1)
        if not is_index_input:
            diagnostics.flag_gradient_scale(state, net.result.dx)
    for param in params:
        diagnostics.flag_gradient_scale(param, net.result.dx, n_samples=len(net.result.dx))
    for call in net.iter_calls():
        diagnostics.flag_inactive_units(call)
    return result
