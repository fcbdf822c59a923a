"""Run a private copy of a module as a function of its inputs and parameters."""

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np

from .._common.origin import is_builtin
from ..modules import Module, Param, State
from ..modules.snapshot import Snapshot
from ..modules.state import Array, Shape
from .adapters.common import is_inexact, promote_to_double
from .copying import copy_deep
from .numerical.arrays import perturb_array
from .numerical.function_under_test import FunctionUnderTest
from .report import Argument


class ModuleRunner:
    """Runs a float64 copy of a module. Each run starts from the same buffers and RNG states.

    A *point* is a list of arrays: the module's inputs, then its parameters.
    """

    def __init__(self, module: Module, inputs: Sequence[object], rng: np.random.Generator) -> None:
        if not isinstance(module, Module):
            raise TypeError(
                f"expected an instance of Module, not {module!r}; for a function and its "
                "backward pass, use check_function"
            )
        if not inputs or module.n_inputs not in (None, len(inputs)):
            raise ValueError(
                f"{module:short} takes {module.n_inputs or 'one or more'} input(s), but got "
                f"{len(inputs)}; pass an array or a shape, such as (3, 4), for each"
            )
        copies: dict[int, object] = {}
        self.module = copy_deep(module, copies)
        generators = [value for value in copies.values() if isinstance(value, np.random.Generator)]
        self._rng_snapshot = Snapshot(generators=generators)
        self._legacy_rng_states = {
            value: value.get_state()
            for value in copies.values()
            if isinstance(value, np.random.RandomState)
        }
        self.rng = rng
        self.seed = int(rng.integers(2**32))
        self.training = True
        self.inputs = list(inputs)
        self.params = self.module.named_params()
        self.all_params = [value for value in copies.values() if isinstance(value, Param)]
        self.buffers = list(self.module.named_buffers().values())
        for variable in *self.params.values(), *self.buffers:
            variable.cast(np.float64)
        for param in self.all_params:
            param.dx = 0.0  # after a compiled step, `dx` raises until it is assigned
        self.names: list[Argument] = [*range(len(inputs)), *self.params]
        self.param_values = [param.x for param in module.params()]
        self._buffer_snapshot = Snapshot(self.buffers)
        self.calls = 0

    def make_point(self, *, randomise: bool = False, batch: int | None = None) -> list[Array]:
        """Return the inputs, with `batch` rows if given, and the current or random parameters."""
        for positive in False, True:  # retry with positive values, for domains such as log's
            inputs = [self._make_input(argument, batch, positive) for argument in self.inputs]
            params = [
                perturb_array(x, self.rng, positive) if randomise else x for x in self.param_values
            ]
            point = [*inputs, *params]
            is_random = randomise or any(map(is_shape, self.inputs))
            if not is_random or np.isfinite(self.compute_output(*point)).all():
                break
        return point

    def make_tested_function(self, point: Sequence[Array]) -> FunctionUnderTest:
        return FunctionUnderTest(
            lambda inputs: [self.compute_output(*inputs)],
            lambda upstream, inputs: self.vjp(upstream[0], *inputs),
            [promote_to_double(x) if is_inexact(x.dtype) else x for x in point],
            self.names,
            self.rng,
        )

    def compute_output(self, *point: Array) -> Array:
        return self.fprop(self.load_point(point))[-1].x

    def vjp(self, upstream: Array, *point: Array) -> list[Array]:
        states = self.fprop(self.load_point(point))
        self.clear_dx(states)
        return self.bprop(states, upstream)

    def clear_dx(self, states: list[State]) -> None:
        for state in self.get_variables(states):
            state.dx = 0.0

    def load_point(self, point: Sequence[Array], states: list[State] | None = None) -> list[State]:
        """Set the parameters, and return the input and output states, reusing `states` if given."""
        input_count = len(self.inputs)
        for param, x in zip(self.params.values(), point[input_count:], strict=True):
            param.x = x
        self._buffer_snapshot.restore()
        self._rng_snapshot.restore()
        for generator, rng_state in self._legacy_rng_states.items():
            generator.set_state(rng_state)
        mode = State(training=self.training, rng=self.seed).mode
        states = states or [State() for _ in range(input_count + 1)]
        for state, x in zip(states, point[:input_count], strict=False):
            state.x = x
            state.mode = mode
        return states

    @contextlib.contextmanager
    def use_evaluation_mode(self, point: Sequence[Array]) -> Iterator[None]:
        """Switch to evaluation mode within the context.

        Three training passes run first, because the initial zeros and ones of buffers can mask a
        bug.
        """
        initial_snapshot = self._buffer_snapshot
        for _ in range(3):
            self.compute_output(*point)
            self._buffer_snapshot = Snapshot(self.buffers)
        self.training = False
        try:
            yield
        finally:
            self.training = True
            self._buffer_snapshot = initial_snapshot

    def fprop(self, states: list[State]) -> list[State]:
        self.calls += 1
        self.module.fprop(*states)
        return states

    def bprop(self, states: list[State], upstream: Array) -> list[Array]:
        states[-1].dx = upstream
        self.module.bprop(*states)
        return [state.dx for state in self.get_variables(states)]

    def get_variables(self, states: list[State]) -> list[State]:
        """Return the input states and the parameters, in the order of a point."""
        return [*states[:-1], *self.params.values()]

    def capture_inputs(
        self, submodules: dict[str, Module], point: Sequence[Array]
    ) -> dict[str, list[Array]]:
        """Return, by path, the inputs of the first fprop of each submodule."""
        captured: dict[str, list[Array]] = {}
        paths = {id(submodule): path for path, submodule in submodules.items()}
        has_integers = any(x.dtype.kind != "f" for x in point)

        def restore_dtype(x: Array) -> Array:
            """Convert ids back to integers, since a State stores them as floats."""
            return x.astype(int) if has_integers and not (x % 1).any() else x.copy()

        def record_inputs(submodule: Module, *states: State) -> None:
            inputs = [restore_dtype(state.x) for state in states[:-1]]
            captured.setdefault(paths[id(submodule)], inputs)
            type(submodule).fprop(submodule, *states)

        with self.patch_method("fprop", submodules.values(), record_inputs):
            self.compute_output(*point)
        return captured

    @contextlib.contextmanager
    def patch_method(
        self, method: str, submodules: Collection[Module], replacement: Callable[..., None]
    ) -> Iterator[None]:
        """Temporarily replace `method` of each submodule by `replacement(submodule, *states)`."""
        for submodule in submodules:
            vars(submodule)[method] = functools.partial(replacement, submodule)
        try:
            yield
        finally:
            for submodule in submodules:
                del vars(submodule)[method]

    def _make_input(self, argument: Any, batch: int | None, positive: bool) -> Array:
        if is_shape(argument):
            shape = (1, *argument) if len(argument) < 2 else argument
            shape = (batch or shape[0], *shape[1:])
            return self.rng.uniform(0.1, 0.9, shape) if positive else self.rng.normal(size=shape)
        x = np.atleast_2d(argument.x if isinstance(argument, State) else argument)
        return x if batch is None else x[np.arange(batch) % len(x)]


def is_shape(value: object) -> TypeGuard[Shape]:
    return isinstance(value, tuple) and all(isinstance(n, numbers.Integral) for n in value)


def is_builtin_container(module: Module) -> bool:
    """Return whether `module` has children, and only composes them with built-in methods."""
    methods = type(module).fprop, type(module).bprop
    is_library_code = all(is_builtin(inspect.unwrap(method)) for method in methods)
    return is_library_code and bool(module.named_children())
