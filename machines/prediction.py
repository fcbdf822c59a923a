"""Batched inference, which starts in numpy and compiles frequently called passes."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from .._common.locks import get_lock
from .._common.threads import map_on_threads
from ..jit import Invocation, Jit
from ..modules import Embedding
from ..modules.state import Array
from .base import BaseMachine
from .export.encoding import list_stages
from .forward import EncoderPass, EnergyPass, InferencePass
from .rows import MAX_CHUNK_ROWS, as_floats, iter_row_slices, to_dense

# Compile thresholds per input shape: a call count, and an estimated time in numpy. A first call
# is compiled only if its estimated time exceeds a higher threshold.
_WARM_UP_CALL_COUNT, _WARM_UP_SECONDS, _FIRST_CALL_SECONDS = 16, 0.05, 0.3
_MAX_STATE_ELEMENTS = 1 << 22
_MIN_BATCHES_FOR_THREADS = 3


def _create_jit() -> Jit:
    return Jit(threshold=_WARM_UP_CALL_COUNT)


@dataclass
class Jits:
    """The compiled passes of one machine, whose initial number of weights is `weight_count`."""

    weight_count: int
    encoding: Jit = field(default_factory=_create_jit)
    outputs: Jit = field(default_factory=_create_jit)
    energies: Jit = field(default_factory=_create_jit)

    def estimate_seconds(self, x: Array) -> float:
        """Estimate the time of a pass in numpy. Measuring it would be nondeterministic."""
        uses_per_weight = 20 if x.ndim > 2 else 1  # a convolution reuses each weight
        return 1e-4 + x.shape[0] * (uses_per_weight * self.weight_count + 1000) * 3e-11

    def compute_call_weight(self, x: Array) -> float:
        """Return how many calls a pass over `x` counts as, towards the compile threshold."""
        seconds = self.estimate_seconds(x)
        if seconds >= _FIRST_CALL_SECONDS:
            return math.inf
        return 1 + _WARM_UP_CALL_COUNT * seconds / _WARM_UP_SECONDS


class BatchRunner:
    """Runs the passes of one call, such as `predict`.

    Without `jits`, all passes run in numpy. The first batch counts as `call_weight` calls.
    """

    def __init__(
        self, machine: BaseMachine, jits: Jits | None = None, call_weight: float = 0
    ) -> None:
        self.machine, self._jits, self._call_weight = machine, jits, call_weight
        self._passes: dict[tuple[type, int], InferencePass] = {}  # keyed by class and thread
        self._has_used_numpy = self._is_stateless = False

    def encode_inputs(self, arrays: Sequence[Array], rows: slice) -> tuple[Array, ...]:
        """Validate and encode the slice `rows` of each of `arrays`."""
        return tuple([self.encode_rows(to_dense(array[rows]), rows.start) for array in arrays])

    def encode_rows(self, rows: Array, first_row: int) -> Array:
        """Validate and encode the rows of one input. Errors count the rows from `first_row`."""
        if self.machine.encoder is not None:
            jit = self._jits.encoding if self._jits and rows.dtype.kind in "fiub" else None
            (rows,) = self._run_pass(jit, EncoderPass, [rows], first_row)
        return as_floats(rows, self.machine.dtype, "x", first_row)

    def compute_outputs(self, inputs: Sequence[Array]) -> Array:
        """Return the network's outputs for encoded inputs."""
        return self._run_pass(self._jits and self._jits.outputs, InferencePass, inputs)[0]

    def compute_energies(self, inputs: Sequence[Array], targets: Array) -> list[Array]:
        """Return the network's outputs, and each row's energy."""
        return self._run_pass(self._jits and self._jits.energies, EnergyPass, [*inputs, targets])

    def map_batches[Result](
        self, function: Callable[[slice], Result], x: Array
    ) -> Iterator[Result]:
        """Apply `function` to slices that cover the rows of `x`, in bounded memory."""
        first, *others = (
            iter_row_slices(x)
            if x.shape[0] <= 64
            else iter_row_slices(x, self._choose_batch_size(x))
        )
        yield function(first)
        self._call_weight = 0  # only the first batch may be compiled
        if len(others) >= _MIN_BATCHES_FOR_THREADS:
            parts = *self.machine.modules(), *list_stages(self.machine.encoder)
            self._is_stateless = all(part.is_stateless for part in parts)
            if self._is_stateless or not self._has_used_numpy:
                yield from map_on_threads(function, others)
                return
        yield from map(function, others)

    def _choose_batch_size(self, x: Array) -> int:
        """Return a batch size that bounds state memory, which grows with sequence length."""
        reads_ids = any(isinstance(module, Embedding) for module in self.machine.modules())
        position_count = x.shape[1] if len(x.shape) == 3 or reads_ids else 1
        unit_count = sum(min(len(v.x), 2048) for v in self.machine.variables() if v.x.ndim)
        return max(
            16, min(MAX_CHUNK_ROWS, _MAX_STATE_ELEMENTS // (position_count * unit_count + 1))
        )

    def _run_pass(
        self, jit: Jit | None, cls: type[InferencePass], inputs: Sequence[Array], first_row: int = 0
    ) -> list[Array]:
        key = tuple([array.shape for array in inputs])
        if jit and (outputs := jit.run_compiled(key, inputs)):
            return outputs
        if jit and self._call_weight:
            function = cls(self.machine)
            function.first_row = first_row
            outputs = jit.run_eager(key, function, Invocation(inputs), self._call_weight)
            self._has_used_numpy |= bool(jit.fallback_reason)
            return outputs
        self._has_used_numpy = True
        pass_key = cls, threading.get_ident()
        if pass_key not in self._passes:
            self._passes[pass_key] = cls(self.machine)
        function = self._passes[pass_key]
        function.first_row = first_row
        if self._is_stateless:
            return function(inputs)
        with get_lock(function.roots[0]):
            return function(inputs)
