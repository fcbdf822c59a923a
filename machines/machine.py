"""The public methods that `Classifier` and `Regressor` share."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._common.locks import get_lock
from .._common.tree import copy_shallow
from ..modules.state import Array
from .base import BaseMachine, Examples, Inputs
from .export.exporting import Output, export
from .forward import find_output_states, run_fprop
from .prediction import BatchRunner, Jits
from .preprocessing import encode_examples, fit_encoders, split_inputs, validate_targets
from .rows import concatenate_chunks, iter_row_slices
from .saving.storage import read_objects, write_objects

_COMPILE_SECONDS = 0.02  # repeated scoring is compiled after this much time in numpy


class Machine(BaseMachine):
    """A network, a cost and an encoder. `Classifier` and `Regressor` add a decision rule.

    `net` maps rows of shape (n, ...) to outputs, and `cost`, by default `Euclidean()`, compares
    those with the targets. `encoder` is fitted to the first training rows, and is applied to all
    rows. `dtype` is float32 or float64.

    For a network with several inputs, `x` is a tuple of arrays, and the encoder is applied to each.
    """

    __slots__ = ("_jits",)  # compiled code, which is neither saved nor pickled

    def predict(self, x: Inputs) -> Array:
        """Return the decision for each row of `x`."""
        raise NotImplementedError

    def outputs(self, x: Inputs) -> Array:
        """Return the network's raw outputs for the rows of `x`."""
        outputs = self._try_compiled_outputs(x)
        return self.map_outputs(x, lambda outputs: outputs) if outputs is None else outputs

    def map_outputs(self, x: Inputs, function: Callable[[Array], Array]) -> Array:
        """Return `function(outputs(x))`, computed batch by batch so that memory stays bounded."""
        return self._map_batches(x, lambda outputs, first_row: function(outputs))

    def activations(self, x: Inputs) -> dict[str, Array]:
        """Return the output of each module in the network, by path, such as "layers[0]".

        For a module used twice, the first output is returned. For a custom container, the result
        covers the states that it stores in `out.saved`.
        """
        arrays, runner, parts = split_inputs(self, x), BatchRunner(self), []
        for rows in iter_row_slices(arrays[0]):
            inputs = runner.encode_inputs(arrays, rows)
            with get_lock(self.net):
                states = find_output_states(self.net, run_fprop(self.net, inputs, self.dtype))
                parts.append({path: state.x.copy() for path, state in states.items() if path})
        return {path: np.concatenate([part[path] for part in parts]) for path in parts[0]}

    def evaluate(self, x: Inputs, y: ArrayLike) -> Any:
        """Return the mean energy and the errors on these rows."""
        y, machine = validate_targets(self, x, y), self
        if not self._has_fitted_targets():  # fit a copy, so that nothing is learnt from test rows
            machine = copy_shallow(self)
            machine._jits = Jits(self.n_weights)
            fit_encoders(machine, x, y)
        arrays = split_inputs(machine, x)
        runner = machine._create_runner(arrays[0])

        def encode_batch(rows: slice) -> Examples:
            return machine._make_examples(runner.encode_inputs(arrays, rows), y[rows], rows.start)

        return machine._score_batches(runner, encode_batch, arrays[0])

    def examples(self, x: Inputs, y: ArrayLike, *, fit: bool = False) -> Examples:
        """Validate and encode rows. With `fit`, learn the encoder and the classes if necessary."""
        return encode_examples(self, x, y, fit=fit)

    def score(self, examples: Examples, call_count: int = 0) -> Any:
        """Return what `evaluate` does, for rows that `examples` has encoded.

        The pass is compiled if `call_count` calls would amortise the compilation time.
        """
        first, runner = examples.inputs[0], BatchRunner(self)
        if call_count and call_count * self._get_jits().estimate_seconds(first) > _COMPILE_SECONDS:
            runner = BatchRunner(self, self._get_jits(), math.inf)
        return self._score_batches(runner, examples.__getitem__, first)

    @property
    def engine_reason(self) -> str:
        """Why the latest prediction ran in numpy, wholly or in part; "" if it was compiled."""
        jits = self._get_jits()
        reason = jits.encoding.fallback_reason if self.encoder and jits.encoding.is_fallback else ""
        return jits.outputs.fallback_reason or (reason and f"the encoder runs in numpy: {reason}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole machine to one `.npz` file, atomically. `load` reads it back."""
        write_objects(path, machine=self)

    def export(self, path: str | os.PathLike[str], example: Inputs | None = None) -> None:
        """Write an ONNX file that does what `predict` does, for any number of rows.

        `example` is a few rows as `predict` takes them. It sets the input shape of an unfitted
        machine, or overrides the fitted shape. A machine that cannot be exported raises
        `ValueError`.
        """
        arrays = None if example is None else split_inputs(self, example)
        export(self, self._list_exported_outputs(), path, arrays)

    def __repr__(self) -> str:
        encoder = "" if self.encoder is None else f", encoder={self.encoder}"
        return f"{type(self).__name__}({self.net}, {self.cost}{encoder}, dtype={self.dtype})"

    def _list_exported_outputs(self) -> list[Output]:
        raise NotImplementedError

    def _get_jits(self) -> Jits:
        try:
            return self._jits
        except AttributeError:
            self._jits = Jits(self.n_weights)
            return self._jits

    def _create_runner(self, x: Array) -> BatchRunner:
        jits = self._get_jits()
        return BatchRunner(self, jits, jits.compute_call_weight(x))

    def _encode_batch(self, x: Inputs) -> Sequence[Array]:
        """Encode one small batch for compiled code, which must check that the values are finite."""
        if type(x) is np.ndarray and x.ndim > 1 and x.dtype.kind in "fiub":
            if self.encoder is None:
                return [x]
            if encoded := self._get_jits().encoding.run_compiled((x.shape,), [x]):
                return encoded
        arrays = split_inputs(self, x)
        return self._create_runner(arrays[0]).encode_inputs(arrays, slice(0, None))

    def _try_compiled_outputs(self, x: Inputs) -> Array | None:
        """Return the outputs, all finite, if `x` is a numeric array whose shape is compiled."""
        if type(x) is not np.ndarray or x.dtype.kind not in "fiub":
            return None
        jits = self._get_jits()
        inputs = [x] if self.encoder is None else jits.encoding.run_compiled((x.shape,), [x])
        outputs = inputs and jits.outputs.run_compiled((inputs[0].shape,), inputs)
        return outputs[0] if outputs else None

    def _map_batches(self, x: Inputs, function: Callable[[Array, int], Array]) -> Array:
        """Concatenate `function(outputs, first_row)` over the batches of `x`."""
        arrays = split_inputs(self, x, allow_sparse=True)
        runner = self._create_runner(arrays[0])

        def process_batch(rows: slice) -> Array:
            return function(runner.compute_outputs(runner.encode_inputs(arrays, rows)), rows.start)

        return concatenate_chunks(runner.map_batches(process_batch, arrays[0]), arrays[0].shape[0])

    def _score_batches(
        self, runner: BatchRunner, get_batch: Callable[[slice], Examples], x: Array
    ) -> Any:
        def score_batch(rows: slice) -> tuple[Examples, Array, float]:
            examples = get_batch(rows)
            outputs, energies = runner.compute_energies(examples.inputs, examples.targets)
            return examples, outputs, float(energies.sum(dtype=np.float64))

        return self._combine_scores(runner.map_batches(score_batch, x), len(x))


def load(path: str | os.PathLike[str], classes: Iterable[object] = ()) -> Any:
    """Read the machine in a saved file or a checkpoint.

    `classes` are your own modules and encoders, and any functions that their constructors took.
    """
    return read_objects(path, ["machine"], classes)[0]
