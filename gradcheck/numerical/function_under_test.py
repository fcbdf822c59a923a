"""The function under test, wrapped so that it can be called repeatedly.

The rest of the checker sees float64 inputs, one flat output vector, and deterministic results.
"""

import contextlib
import copy
import math
import random
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...modules.state import Array
from ..report import Argument, Index
from .arrays import FLOAT64_EPS, get_rounding_error, split_flat_array

#: Replacement values for some inputs, by input index. The other inputs keep their values.
type InputOverrides = Mapping[int, Array]
#: The analytic gradient of each input, or None for an input without a gradient.
type Gradients = Sequence[Array | None]
#: `f(inputs)` returns a list of outputs. Neither f nor vjp may modify the inputs.
type Forward = Callable[[Sequence[Array]], Sequence[Array]]
#: `vjp(upstream, inputs)` takes an upstream gradient for each output.
type Backward = Callable[[Sequence[Array], Sequence[Array]], Gradients]


@contextlib.contextmanager
def preserve_global_rng_state() -> Iterator[None]:
    """Restore the global RNG states on exit, and suppress warnings from perturbed inputs."""
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def seed_global_generators(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)


@dataclass
class CallLog:
    """Call statistics, shared by a `FunctionUnderTest` and the instances derived from it."""

    forward_calls: int = 0
    backward_calls: int = 0
    last_error: str = ""  # the last exception raised at a perturbed point


class FunctionUnderTest:
    """A function `f` and its hand-written backward pass `vjp`, at one input point.

    It seeds the global generators before each call, so create and use it inside
    `preserve_global_rng_state()`. A complex input has a last axis of length 2, which holds its real
    and imaginary parts.
    """

    def __init__(
        self,
        f: Forward,
        vjp: Backward,
        inputs: Sequence[Array],
        names: Sequence[Argument],
        rng: np.random.Generator,
        *,
        epsilon: float = FLOAT64_EPS,
        complex_inputs: Collection[int] = (),
    ) -> None:
        self.f, self.vjp = f, vjp
        self.inputs = list(inputs)
        self.names: list[Argument] = list(names)
        self.complex_inputs = complex_inputs
        self.rng = rng
        self.seed = int(rng.integers(2**32))
        self.call_log = CallLog()
        self.vjp_reads_forward_cache = False  # if true, f must run before each vjp call

        outputs = self._call_forward({})
        self.shapes = [output.shape for output in outputs]
        # The relative rounding error of f.
        self.epsilon = max([epsilon, *map(get_rounding_error, outputs)])
        self.output = _flatten_outputs(outputs)
        # An infinite output, as in a masked log-softmax, has no derivative and is treated as 0.
        self.infinite_indices = np.flatnonzero(np.isinf(self.output))
        self.output[self.infinite_indices] = 0

    def get_float_indices(self) -> list[int]:
        """Return the indices of the non-empty floating-point inputs."""
        return [n for n, x in enumerate(self.inputs) if x.dtype.kind == "f" and x.size]

    def unravel_index(self, input_index: int, flat_index: int) -> Index:
        """Convert a flat element index of an input to a multidimensional index."""
        return tuple(map(int, np.unravel_index(flat_index, self.inputs[input_index].shape)))

    def evaluate(self, overrides: InputOverrides) -> Array:
        """Return the outputs of f as one vector, which is NaN outside the domain of f."""
        with self._suppress_domain_errors():
            output = _flatten_outputs(self._call_forward(overrides))
            if output.shape == self.output.shape and np.isinf(output[self.infinite_indices]).all():
                output[self.infinite_indices] = 0
                return output
        return np.full_like(self.output, np.nan)

    def call_vjp(self, upstream: Array, overrides: InputOverrides) -> Gradients:
        """Return the result of vjp. The next call may overwrite the returned arrays."""
        if self.vjp_reads_forward_cache:
            self._call_forward(overrides)
        self.call_log.backward_calls += 1
        seed_global_generators(self.seed)
        return self.vjp(self.unflatten_upstream(upstream), self._apply_overrides(overrides))

    def compute_gradients(
        self, input_indices: Sequence[int], upstream: Array, overrides: InputOverrides
    ) -> list[Array]:
        """Return the analytic gradients of the given inputs, with NaN where unavailable."""
        gradients: Gradients = [None] * len(self.inputs)
        with self._suppress_domain_errors():
            gradients = self.call_vjp(upstream, overrides)
        return [self._fill_missing_with_nan(gradients[n], n) for n in input_indices]

    def compute_gradient(
        self, input_index: int, upstream: Array, overrides: InputOverrides
    ) -> Array:
        return self.compute_gradients([input_index], upstream, overrides)[0]

    def get_output_indices(self) -> Array:
        """Return, for each element of the flat output, the index of the output that contains it."""
        sizes = [math.prod(shape) for shape in self.shapes]
        return np.repeat(np.arange(len(sizes)), sizes)

    def unflatten_upstream(self, upstream: Array) -> list[Array]:
        """Return a copy of a flat upstream gradient, split into the shapes of the outputs."""
        upstream = upstream.astype(np.float64)
        upstream[self.infinite_indices] = 0
        return split_flat_array(upstream, self.shapes)

    def with_inputs(self, overrides: InputOverrides) -> FunctionUnderTest:
        """Return the same function with `overrides` applied to its input point."""
        relocated = copy.copy(self)
        relocated.inputs = self._apply_overrides(overrides)
        relocated.output = self.evaluate(overrides)
        return relocated

    def reparameterise(
        self,
        z: Array,
        input_indices: Sequence[int],
        to_inputs: Callable[[Array], Sequence[Array]],
        to_gradient: Callable[[Array, Sequence[Array]], Array],
    ) -> FunctionUnderTest:
        """Return the same function at the same point, as a function of the single input `z`.

        `to_inputs(z)` computes the inputs at `input_indices`, and `to_gradient(z, gradients)` is
        the backward pass of `to_inputs`.
        """

        def make_inputs(inputs: Sequence[Array]) -> list[Array]:
            overrides = dict(zip(input_indices, to_inputs(inputs[0]), strict=True))
            return self._apply_overrides(overrides)

        def vjp(upstream: Sequence[Array], inputs: Sequence[Array]) -> Gradients:
            gradients = self.vjp(upstream, make_inputs(inputs))
            selected = [self._fill_missing_with_nan(gradients[n], n) for n in input_indices]
            return [to_gradient(inputs[0], selected)]

        derived = copy.copy(self)
        derived.f = lambda inputs: self.f(make_inputs(inputs))
        derived.vjp = vjp
        derived.inputs = [z]
        derived.names = [self.names[input_indices[0]]]
        derived.complex_inputs = ()
        return derived

    def _call_forward(self, overrides: InputOverrides) -> Sequence[Array]:
        self.call_log.forward_calls += 1
        seed_global_generators(self.seed)
        return self.f(self._apply_overrides(overrides))

    def _apply_overrides(self, overrides: InputOverrides) -> list[Array]:
        return [overrides.get(input_index, x) for input_index, x in enumerate(self.inputs)]

    def _fill_missing_with_nan(self, analytic: Array | None, input_index: int) -> Array:
        shape = self.inputs[input_index].shape
        if analytic is None or analytic.shape != shape:
            return np.full(shape, np.nan)
        return analytic

    @contextlib.contextmanager
    def _suppress_domain_errors(self) -> Iterator[None]:
        """Log and suppress any exception, because libraries differ in their domain error types."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            self.call_log.last_error = describe_error(error)


def describe_error(error: BaseException) -> str:
    """Format an exception as its type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _flatten_outputs(outputs: Sequence[Array]) -> Array:
    return np.concatenate([np.empty(0), *outputs], axis=None, dtype=np.float64)
