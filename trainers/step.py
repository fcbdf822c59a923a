"""One training step. The numpy engine executes this code, which the compiled engine traces."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from ..engine import Unreplayable
from ..jit import Traceable
from ..jit.guards import Guard, guard_item, guard_members
from ..machines import Machine
from ..modules import Buffer, Module, Param, State
from ..modules.snapshot import Snapshot
from ..modules.state import Array, Mode
from .divergence import FLOAT32_INTEGER_LIMIT, LOSS_LIMIT, find_counters
from .optimisers import Optimiser, OptimiserState


class StepSettings(Protocol):
    """The attributes of a trainer that define its step."""

    machine: Machine
    optimiser: Optimiser
    optimiser_state: dict[Param, OptimiserState]
    clip: float | None


class Backpropagation:
    """Computes gradients and curvatures of `machine`, for batches with `input_count` inputs.

    A batch is the inputs, the targets, and an optional column of weights.
    """

    def __init__(self, machine: Machine, input_count: int) -> None:
        self.net, self.cost, self.dtype = machine.net, machine.cost, machine.dtype
        self.input_count = input_count
        self.variables = machine.variables()
        self.params = [variable for variable in self.variables if isinstance(variable, Param)]
        self._frozen_buffers = [v for v in self.variables if isinstance(v, Buffer) and v.frozen]
        # A short last batch has separate states, so that no array is ever reallocated.
        self.states: dict[int, list[State]] = {}

    def add_gradients(
        self, batch: Sequence[Array], scale: float, rng: np.random.Generator | None
    ) -> Array:
        """Add `scale` times the batch's summed gradient to each `dx`, and return its summed energy.

        Without `rng`, the pass runs in inference mode, so dropout and noise are disabled.
        """
        *inputs, target, out, energy = self._load_states(batch, rng)
        weights = batch[-1] if len(batch) > self.input_count + 1 else None
        frozen_values = [buffer.x.copy() for buffer in self._frozen_buffers]

        self.net.fprop(*inputs, out)
        self.cost.fprop(out, target, energy)
        energy.dx[...] = scale if weights is None else scale * weights
        self.cost.bprop(out, target, energy)
        self.net.bprop(*inputs, out)

        for buffer, value in zip(self._frozen_buffers, frozen_values, strict=True):
            buffer.x = value
        return (energy.x if weights is None else energy.x * weights).sum()

    def compute_curvatures(
        self, batches: Iterable[Sequence[Array]], scale: float, rng: np.random.Generator | None
    ) -> None:
        """Set each parameter's `ddx` to `scale` times its summed diagonal curvature."""
        for param in self.params:
            param.dx = param.ddx = 0.0
        for batch in batches:
            self.add_gradients(batch, scale, rng)
            *inputs, target, out, energy = self.states[len(batch[0])]
            self.cost.bbprop(out, target, energy)
            self.net.bbprop(*inputs, out)

    def _load_states(self, batch: Sequence[Array], rng: np.random.Generator | None) -> list[State]:
        """Return the states for the inputs, the target, the output and the energy."""
        batch_size, data_count = len(batch[0]), self.input_count + 1
        if len(self.states.get(batch_size, ())) != data_count + 2:
            self.states[batch_size] = [State() for _ in range(data_count + 2)]
        states = self.states[batch_size]
        if states[0].mode.rng is not rng or states[0].wants_dx:
            mode = Mode(rng is not None, rng, self.dtype)
            for state in states[:data_count]:
                state.enter(mode)
                state.wants_dx = False
        for index in range(data_count):
            states[index].x = batch[index]
        return states


class Step(Backpropagation, Traceable):
    """One optimiser update on a batch's mean energy, with the current `settings`.

    `previous` is the step being replaced. `encode_batch` is applied to each batch first.
    """

    methods = ("fprop", "bprop", "step", "constrain_params")

    def __init__(
        self,
        settings: StepSettings,
        input_count: int,
        previous: Step | None = None,
        encode_batch: Callable[[Sequence[Array]], Sequence[Array]] = tuple,
    ) -> None:
        super().__init__(settings.machine, input_count)
        self.settings, self.machine, self.encode_batch = settings, settings.machine, encode_batch
        self.optimiser, self.clip = settings.optimiser, settings.clip
        self.trained = [param for param in self.params if not param.frozen]
        if not self.trained:
            raise ValueError(
                f"{self.net:short} has no trainable parameter; all are frozen or absent"
            )
        for variable in self.variables:
            if variable.x.dtype != self.dtype:  # a layer that was added since the machine was built
                variable.cast(self.dtype)
        self.modules = self.machine.modules()
        self._constrained = [
            module
            for module in self.modules
            if type(module).constrain_params is not Module.constrain_params
        ]
        self.counters = find_counters(self.modules, self.dtype)
        is_same_optimiser = previous is not None and previous.optimiser is self.optimiser
        self.memories = [
            self._prepare_optimiser_state(param, is_same_optimiser) for param in self.trained
        ]
        if previous and previous.machine is self.machine and previous.dtype == self.dtype:
            self.states = dict(list(previous.states.items())[-2:])
        self.roots = self.net, self.cost, self.optimiser, *self.variables, *self._constrained
        self._initial_arrays = self.list_arrays()

    def __call__(
        self, inputs: Sequence[Array], learning_rate: float, rng: np.random.Generator | None
    ) -> list[Array]:
        """Take the step. The only output is the batch's summed energy before the update."""
        for param in self.params:
            param.dx = 0.0
        batch = self.encode_batch(inputs)
        energy = self.add_gradients(batch, 1 / len(batch[0]), rng)
        if self.require_finite:  # on a failure, numpy repeats the step and examines the cause
            limits = [(buffer.x, FLOAT32_INTEGER_LIMIT) for _, buffer in self.counters]
            for value, limit in (energy, LOSS_LIMIT), *limits:
                self.require_finite(np.where(abs(value) >= limit, np.inf, 0))
            self.require_finite(batch[self.input_count])
        gradients = [param.dx for param in self.trained]
        if self.clip is not None:
            gradients = _clip_gradients(gradients, self.clip)
        for param, gradient, memory in zip(self.trained, gradients, self.memories, strict=True):
            arrays = memory.copy()
            self.optimiser.step(param.x, gradient, memory, learning_rate)
            if arrays:
                _undo_rebinding(memory, arrays)
        for module in self._constrained:
            module.constrain_params()
        return [energy]

    def take_snapshot(self, rng: np.random.Generator, with_attributes: bool = True) -> Snapshot:
        """Return a snapshot of the step's mutable state, with `values` in `list_arrays` order."""
        arrays, modules = self._list_memory_arrays(), self.modules if with_attributes else ()
        return Snapshot(self.variables, arrays=arrays, modules=modules, generators=[rng])

    def list_array_names(self) -> list[str]:
        """Return a name for each of `list_arrays()`."""
        paths = {}
        for prefix, module in ("cost.", self.cost), ("", self.net):
            variables = module.named_params() | module.named_buffers()
            paths |= {variable: prefix + path for path, variable in variables.items()}
        pairs = zip(self.trained, self.memories, strict=True)
        state_names = [f"{paths.get(param)}.{name}" for param, memory in pairs for name in memory]
        return [paths.get(variable, "variable") for variable in self.variables] + state_names

    def list_arrays(self) -> list[Array]:
        return [variable.x for variable in self.variables] + self._list_memory_arrays()

    def replace_arrays(self, arrays: Sequence[Array]) -> None:
        super().replace_arrays(arrays)
        remaining = iter(arrays[len(self.variables) :])
        self.memories = [{name: next(remaining) for name in memory} for memory in self.memories]

    def list_array_groups(self) -> list[str]:
        buffer_labels = [f"buffer {i}" for i in range(len(self.variables) - len(self.params))]
        state_labels = [f"the optimiser's {name!r}" for memory in self.memories for name in memory]
        return ["the weights"] * len(self.params) + buffer_labels + state_labels

    def list_finite_arrays(self) -> list[Array]:
        # A buffer may validly contain infinity, such as the initial value of a running minimum.
        return [param.x for param in self.params] + self._list_memory_arrays()

    def list_setup_guards(self) -> Iterable[Guard]:
        names = "machine", "optimiser", "optimiser_state", "clip", "engine"
        yield from (guard_item(vars(self.settings), name) for name in names)
        names = "net", "cost", "dtype", "encoder", "target_encoder", "classes", "targets"
        yield from (guard_item(vars(self.machine), name) for name in names)
        for param, memory in zip(self.trained, self.memories, strict=True):
            yield guard_item(self.settings.optimiser_state, param)
            yield from (guard_item(memory, name) for name in memory)
        for module in self.modules:  # the optimiser also updates parameters that fprop never reads
            yield from guard_members(module)

    def validate_eager_call(self) -> None:
        if [*map(id, self.list_arrays())] != [*map(id, self._initial_arrays)]:
            raise Unreplayable(
                "the optimiser's step adds or reshapes an array in `memory`; create each "
                "array, at its full shape, in `memory`"
            )

    def finish_compiled_call(self) -> None:
        for param in self.params:
            param.discard_dx()

    def _list_memory_arrays(self) -> list[Array]:
        return [array for memory in self.memories for array in memory.values()]

    def _prepare_optimiser_state(self, param: Param, is_same_optimiser: bool) -> OptimiserState:
        """Return the optimiser's state for `param`, with any missing arrays created."""
        old = self.settings.optimiser_state.get(param, {})
        initial = self.optimiser.memory(param.x)
        if is_same_optimiser:
            initial |= old  # keep the arrays that earlier steps added
        new = {k: np.asarray(old.get(k, array), self.dtype, "C") for k, array in initial.items()}
        is_unchanged = new.keys() == old.keys() and all(new[name] is old[name] for name in new)
        if not is_unchanged:
            self.settings.optimiser_state[param] = new
        return self.settings.optimiser_state.setdefault(param, new)


def _clip_gradients(gradients: list[Array], max_norm: float) -> list[Array]:
    """Scale the gradients so that their joint norm is at most `max_norm`."""

    def sum_squares(arrays: list[Array]) -> Array:
        return sum((array * array).sum() for array in arrays)  # pyright: ignore[reportReturnType]

    # If the squares overflow, the norm is computed from gradients that are scaled down first.
    dtype = gradients[0].dtype
    small_factor = dtype.type(2.0 ** -(np.finfo(dtype).maxexp // 2 + 16))
    factor = np.where(np.isinf(sum_squares(gradients)), small_factor, dtype.type(1))
    gradients = [factor * gradient for gradient in gradients]
    scale = max_norm / np.maximum(np.sqrt(sum_squares(gradients)), factor * max_norm)
    return [scale * gradient for gradient in gradients]


def _undo_rebinding(memory: OptimiserState, arrays: OptimiserState) -> None:
    """After `memory[name] = new`, move the new values into the original `arrays`.

    Snapshots and compiled code refer to those arrays.
    """
    values = {}  # copy before writing, because two arrays may have been swapped
    for name, array in arrays.items():
        if memory[name] is not array and np.shape(memory[name]) == array.shape:
            values[name] = np.copy(memory[name])
    for name, value in values.items():
        memory[name] = arrays[name]
        memory[name][...] = value
