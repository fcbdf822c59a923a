"""A trainer's compiled code, and single steps for loops that the user writes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..engine import Unreplayable
from ..jit import Invocation, Jit
from ..machines import Machine
from ..machines.base import Inputs
from ..machines.forward import find_output_states, run_fprop
from ..machines.preprocessing import isolate_modules, split_inputs, validate_targets
from ..machines.rows import as_floats
from ..modules import Module
from ..modules.state import Array
from ..modules.unregistered import check_params_registered
from .divergence import format_advice, has_diverged, warn_of_saturated_counters
from .history import DivergenceError
from .step import Step, StepSettings

# The first `_IMMEDIATE_COMPILE_COUNT` variants of a step are compiled immediately. Each further
# variant first runs `_WARM_UP_STEP_COUNT` steps in numpy, about the duration of a compilation.
_IMMEDIATE_COMPILE_COUNT, _WARM_UP_STEP_COUNT = 4, 300
_get_shape = operator.attrgetter("shape")


class SingleStepSettings(StepSettings, Protocol):
    """The trainer attributes that `Engine.take_step` reads."""

    engine: str
    module_rng: np.random.Generator

    def check(self) -> None: ...


class Engine:
    """A trainer's JIT caches and current step, which are neither saved nor pickled."""

    def __init__(self) -> None:
        self.epoch_jit = Jit(threshold=0)
        self.step_jit = Jit(_WARM_UP_STEP_COUNT, _IMMEDIATE_COMPILE_COUNT)
        #: Returns the listing of the latest compiled program.
        self.describe_program: Callable[[], str] | None = None
        self._latest_step: Step | None = None
        self._stepped_machine: Machine | None = None

    def create_step(self, settings: StepSettings, input_count: int, *encode_batch: Any) -> Step:
        """Return a step for the current settings, which reuses the previous step's states."""
        self._latest_step = Step(settings, input_count, self._latest_step, *encode_batch)
        return self._latest_step

    def require_compiled(self, engine: str, fallback_reason: str) -> None:
        """Raise if the step has fallen back to numpy although `engine` is "compiled"."""
        if fallback_reason and engine == "compiled":
            self.step_jit.clear_fallbacks()
            raise Unreplayable(
                f'this step cannot be compiled: {fallback_reason}; use engine="auto"'
            )

    def take_step(
        self,
        settings: SingleStepSettings,
        x: Inputs,
        y: ArrayLike,
        weights: ArrayLike | None,
        learning_rate: float,
    ) -> float:
        """Take one step, and return the batch's mean energy before the update."""
        machine, jit, rng = settings.machine, self.step_jit, settings.module_rng
        is_new_machine = machine is not self._stepped_machine
        # Numeric arrays go directly to the compiled step, which validates their values.
        raw: list[Any] = [y] if weights is None else [y, weights]
        is_raw = type(y) is np.ndarray and type(raw[-1]) is np.ndarray
        if is_raw and not is_new_machine:
            batch = [*machine._encode_batch(x), *raw]
            if outputs := jit.run_compiled(_make_key(batch, True), batch, learning_rate, rng):
                return outputs[0] / len(batch[0])

        if is_new_machine:
            examples = machine.examples(x, y, fit=True)
            check_training_batch(machine, examples.inputs, len(examples))
            self._stepped_machine, jit.immediate_count = machine, _IMMEDIATE_COMPILE_COUNT
            jit.clear_fallbacks()
        else:
            arrays = split_inputs(machine, x)
            inputs = machine._create_runner(arrays[0]).encode_inputs(arrays, slice(0, None))
            examples = machine._make_examples(inputs, validate_targets(machine, x, y), 0)
        batch, input_count = [*examples.inputs, examples.targets], len(examples.inputs)
        if weights is not None:
            batch.append(_to_weight_column(weights, len(examples), machine.dtype))
        key, encode_batch = _make_key(batch, False), tuple
        if outputs := jit.run_compiled(key, batch, learning_rate, rng):
            return outputs[0] / len(examples)
        if is_raw and (encode_targets := machine._make_target_encoder(raw[0])):
            batch = [*examples.inputs, *raw]
            key = _make_key(batch, True)
            encode_batch = functools.partial(_encode_raw_batch, encode_targets, input_count)

        settings.check()
        if settings.optimiser.minimises or settings.optimiser.curvature_rows():
            raise ValueError(
                f"optimiser={settings.optimiser} requires the full training set; use fit"
            )
        step = self.create_step(settings, input_count, encode_batch)
        batch = [np.asarray(array, machine.dtype) for array in batch]
        return self._take_eager_step(settings, step, key, Invocation(batch, learning_rate, rng))

    def _take_eager_step(
        self, settings: SingleStepSettings, step: Step, key: tuple[object, ...], call: Invocation
    ) -> float:
        """Take the step in numpy, as a transaction, and compile the step once it is hot."""
        jit, start = self.step_jit, step.take_snapshot(settings.module_rng)
        weight = {"numpy": 0, "auto": 1, "compiled": math.inf}[settings.engine]
        with start.rollback_on_error(), np.errstate(all="ignore"):
            loss = float(jit.run_eager(key, step, call, weight, start)[0]) / len(call.inputs[0])
            if has_diverged(loss, step.list_finite_arrays(), [call.inputs]):
                raise DivergenceError(
                    "the step was rolled back, because the loss or the weights diverged; "
                    f"{format_advice(call.learning_rate)}"
                )
            self.require_compiled(settings.engine, jit.fallback_reason if jit.is_fallback else "")
        if warn_of_saturated_counters(step.counters):
            jit.clear_cache()  # the compiled steps check these counters, and would always fail
        if not jit.fallback_reason and (entry := jit.get_entry(key)):
            self.record_program(entry.executable.machine_code.workspace, step)
        return loss

    def record_program(self, workspace: Any, step: Step) -> None:
        """Store the latest compiled program, for `Trainer.program`."""
        describe = workspace.format_listing
        self.describe_program = lambda: describe(step.list_array_names())


def check_training_batch(machine: Machine, inputs: Sequence[Array], batch_size: int) -> None:
    """Pass the training batch's input shapes to each module that validates them."""
    check_params_registered({"net": machine.net, "cost": machine.cost})
    modules = machine.net.named_modules()
    if all(type(m).check_training_batch is Module.check_training_batch for m in modules.values()):
        return
    with isolate_modules(machine):
        out = run_fprop(machine.net, [array[:1] for array in inputs], machine.dtype)
        calls = {
            path: state.calls[modules[path]._usage]
            for path, state in find_output_states(machine.net, out).items()
        }
    for path, call in calls.items():
        shapes = [(batch_size * shape[0], *shape[1:]) for shape in call.input_shapes]
        modules[path].check_training_batch(*shapes)


def _make_key(batch: list[Array], is_raw: bool) -> tuple[object, ...]:
    """Return the cache key of a compiled step. y and the weights may have any numeric type."""
    are_numeric = batch[-1].dtype.kind in "fiub" and batch[-2].dtype.kind in "fiub"
    return is_raw, are_numeric, *map(_get_shape, batch)


def _encode_raw_batch(
    encode_targets: Callable[[Array], Array], input_count: int, batch: Sequence[Array]
) -> list[Array]:
    """Encode a batch whose y and weights are not yet encoded."""
    y, *weights = batch[input_count:]
    return [*batch[:input_count], encode_targets(y), *(array.reshape(-1, 1) for array in weights)]


def _to_weight_column(weights: ArrayLike, row_count: int, dtype: np.dtype) -> Array:
    column = np.asarray(weights)
    if column.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"sample_weight has shape {column.shape}, but there are {row_count} rows")
    return as_floats(column.reshape(-1, 1), dtype, "sample_weight")
