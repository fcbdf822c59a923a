"""Validation and encoding of x and y, and fitting of the encoders."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from .._common.locks import get_lock
from .._common.tree import copy_shallow
from ..modules.snapshot import Snapshot
from ..modules.state import Array
from .base import BaseMachine, Examples, Inputs
from .encoders import MinMax, Standardise
from .lazy import LazyRows, is_memory_mapped
from .prediction import BatchRunner
from .rows import as_array, as_floats, as_rows, concatenate_chunks, iter_row_slices

_PROBE_ROWS = slice(0, 2)


def split_inputs(machine: BaseMachine, x: Any, allow_sparse: bool = False) -> list[Array]:
    """Return one array of rows for each input of the network."""
    input_count = machine.n_inputs
    if allow_sparse and hasattr(x, "tocsr"):
        return [x.tocsr()]
    if input_count == 1 or (input_count is None and not isinstance(x, tuple)):
        return [as_rows(x) if machine.encoder is None else machine.encoder.as_rows(x)]
    if not isinstance(x, tuple | list) or len(x) != (input_count or len(x)):
        raise ValueError(f"{machine.net:short} takes {input_count} inputs; pass x as a tuple")
    arrays = [as_rows(element) for element in x]
    row_counts = [len(array) for array in arrays]
    if len(set(row_counts)) > 1:
        raise ValueError(f"the inputs in x have {row_counts} rows; the counts must be equal")
    return arrays


def validate_targets(machine: BaseMachine, x: Inputs, y: ArrayLike) -> Array:
    """Return `y` as an array, which must have as many rows as `x`."""
    row_count, y = len(split_inputs(machine, x)[0]), np.atleast_1d(as_array(y, "y"))
    if row_count == 0:
        raise ValueError("x has no rows")
    if len(y) != row_count:
        hint = "; for one feature per row, pass x.reshape(-1, 1)" if row_count == 1 else ""
        raise ValueError(f"x has {row_count} rows but y has {len(y)}{hint}")
    return y


def encode_examples(
    machine: BaseMachine,
    x: Inputs,
    y: ArrayLike,
    row_indices: Array | None = None,
    *,
    fit: bool = False,
) -> Examples:
    """Validate and encode all the rows, or only the rows at `row_indices`.

    With `fit`, an untrained machine fits its encoder and classes to these rows. If any row is
    invalid, the machine is left unchanged.
    """
    with rollback_fitting_on_error(machine):
        y = validate_targets(machine, x, y)
        y = y if row_indices is None else y[row_indices]
        arrays = split_inputs(machine, x)
        if fit:
            for variable in machine.variables():
                variable.cast(machine.dtype)
            fit_encoders(machine, _select_rows(arrays, row_indices), y)
        inputs = tuple(_encode_input(machine, array, row_indices) for array in arrays)
        examples = machine._make_examples(inputs, y, 0)
        probe = examples[_PROBE_ROWS]
        with isolate_modules(machine):  # raises any shape error before training starts
            BatchRunner(machine).compute_energies(probe.inputs, probe.targets)
        if fit and machine.row_shapes is None:
            machine.row_shapes = tuple(array.shape[1:] for array in arrays)
    return examples


def validate_rows(machine: BaseMachine, x: Inputs, y: Array) -> None:
    """Raise the error that training on all these rows would raise, and modify nothing."""
    clone = copy_shallow(machine)
    fit_encoders(clone, x, y)
    arrays, runner = split_inputs(clone, x), BatchRunner(clone)
    for rows in iter_row_slices(arrays[0]):
        clone._make_examples(runner.encode_inputs(arrays, rows), y[rows], rows.start)


def fit_encoders(machine: BaseMachine, x: Inputs, y: Array) -> None:
    """Fit the encoder and the encoding of the targets, where they are not fitted yet."""
    encoder = machine.encoder
    if encoder is not None and not encoder.fitted:
        first, *others = split_inputs(machine, x)
        if any(other.shape != first.shape for other in others):
            raise ValueError(
                f"all inputs share one encoder, but their shapes differ: {first.shape} and "
                f"{[other.shape for other in others]}; encode each input in advance"
            )
        rows = np.concatenate([first, *others]) if others else first
        learns_in_batches = type(encoder).learn in (MinMax.learn, Standardise.learn)
        if not learns_in_batches and (isinstance(rows, LazyRows) or is_memory_mapped(rows)):
            for part in iter_row_slices(rows) if encoder.takes_numbers else ():
                as_floats(rows[part], float, "x", part.start)  # names an invalid cell by its row
            rows = LazyRows(rows, None).sample_rows()
        machine.encoder = copy.deepcopy(encoder).fit(rows)
    machine._fit_targets(x, y)


def probe_outputs(machine: BaseMachine, x: Inputs) -> Array:
    """Return the network's outputs for the first two rows, and modify no module."""
    runner = BatchRunner(machine)
    inputs = runner.encode_inputs(split_inputs(machine, x), _PROBE_ROWS)
    with isolate_modules(machine):
        return runner.compute_outputs(inputs)


@contextlib.contextmanager
def isolate_modules(machine: BaseMachine) -> Iterator[None]:
    """Restore the buffers and the modules' attributes after the block."""
    with get_lock(machine.net), np.errstate(all="ignore"):
        snapshot = Snapshot(machine.buffers(), modules=machine.modules())
        with snapshot.rollback_on_exit():
            yield


@contextlib.contextmanager
def rollback_fitting_on_error(machine: BaseMachine) -> Iterator[None]:
    """If the block raises, discard the encoder state and the classes fitted in the block."""
    attributes = dict(vars(machine))
    try:
        yield
    except BaseException:
        vars(machine).update(attributes)
        raise


def _select_rows(arrays: Sequence[Array], row_indices: Array | None) -> Inputs:
    """Select rows of each input, lazily if the input is memory-mapped."""
    if row_indices is not None:
        arrays = [
            _make_lazy_rows(a, row_indices) if is_memory_mapped(a) else a[row_indices]
            for a in arrays
        ]
    return tuple(arrays) if len(arrays) > 1 else arrays[0]


def _encode_input(machine: BaseMachine, array: Array, row_indices: Array | None) -> Array:
    """Encode one input. A memory-mapped array is only validated, and is encoded on access."""
    is_ready = array.dtype == machine.dtype and array.flags.c_contiguous
    if (
        machine.encoder is None
        and row_indices is None
        and (is_ready or not is_memory_mapped(array))
    ):
        return as_floats(array, machine.dtype)
    row_count, runner = len(array if row_indices is None else row_indices), BatchRunner(machine)
    parts = (
        runner.encode_rows(array[rows if row_indices is None else row_indices[rows]], rows.start)
        for rows in iter_row_slices(array[:row_count])
    )
    if not is_memory_mapped(array):
        return concatenate_chunks(parts, row_count)
    deque(parts, maxlen=0)
    return _make_lazy_rows(array, row_indices, lambda rows: runner.encode_rows(rows, 0))


def _make_lazy_rows(
    array: Array, row_indices: Array | None, *encode: Callable[[Array], Array]
) -> Array:
    return cast(Array, LazyRows(array, row_indices, *encode))
