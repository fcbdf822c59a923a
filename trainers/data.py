"""The encoded rows that a fit trains on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ..machines import Classifier, Machine
from ..machines.base import Examples, Inputs
from ..machines.preprocessing import encode_examples, validate_rows, validate_targets
from ..machines.rows import iter_row_slices
from ..modules.state import Array
from .sampling import ClassWeight, compute_class_weights, holdout, validate_weights

#: Rows (x, y) to validate on, or the fraction of the rows to hold out.
type Validation = tuple[Inputs, ArrayLike] | float | None


@dataclass(frozen=True)
class TrainingData:
    """`arrays` are the encoded inputs, the targets, and optional sample weights with mean 1."""

    arrays: tuple[Array, ...]
    input_count: int
    batch_size: int
    validation: Examples | None

    @property
    def row_count(self) -> int:
        return len(self.arrays[0])

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches, including a short last batch."""
        return math.ceil(self.row_count / self.batch_size)

    @property
    def batch_sizes(self) -> list[int]:
        """The size of a full batch, followed by that of the last batch if it is shorter."""
        remainder = self.row_count % self.batch_size
        return [self.batch_size, remainder] if remainder else [self.batch_size]

    @property
    def cache_key(self) -> tuple[object, ...]:
        """The properties of the data that a compiled epoch depends on."""
        return self.input_count, self.batch_size, *(array.shape for array in self.arrays)

    def get_batch(self, batch_index: int, order: Array | None) -> list[Array]:
        """Return one batch of an epoch whose row indices are `order`, or are consecutive."""
        rows = slice(batch_index * self.batch_size, (batch_index + 1) * self.batch_size)
        return self._take_rows(rows if order is None else order[rows])

    def sample_rows(self, count: int, order: Array | None) -> list[Array]:
        """Return evenly spaced rows, because a prefix of sorted rows is a biased sample."""
        rows = np.linspace(0, self.row_count - 1, min(count, self.row_count)).astype(int)
        return self._take_rows(rows if order is None else order[rows])

    def iter_chunks(self) -> Iterator[list[Array]]:
        """Yield all the rows, in chunks of a bounded size."""
        return map(self._take_rows, iter_row_slices(self.arrays[0], 2048))

    def with_batch_size(self, batch_size: int | None) -> TrainingData:
        """Return the same rows with another batch size. None selects a single full batch."""
        batch_size = min(batch_size or self.row_count, self.row_count)
        return self if batch_size == self.batch_size else replace(self, batch_size=batch_size)

    def _take_rows(self, rows: Array | slice) -> list[Array]:
        if isinstance(rows, slice):
            return [array[rows] for array in self.arrays]
        indices = rows.astype(np.intp, copy=False)
        return [array.take(indices, 0) for array in self.arrays]


def encode_training_data(
    machine: Machine,
    x: Inputs,
    y: ArrayLike,
    validation: Validation,
    split_seed: int,
    sample_weight: ArrayLike | None,
    class_weight: ClassWeight | None,
) -> TrainingData:
    """Validate and encode the arguments of `fit`."""
    y = validate_targets(machine, x, y)
    weights = None if sample_weight is None else validate_weights(sample_weight, len(y))
    if isinstance(validation, float | np.floating):
        try:
            labels = y if isinstance(machine, Classifier) and y.size == len(y) else None
            train_indices, holdout_indices = holdout(len(y), float(validation), split_seed, labels)
            examples = encode_examples(machine, x, y, train_indices, fit=True)
            validation_examples = encode_examples(machine, x, y, holdout_indices)
        except ValueError, TypeError:
            validate_rows(machine, x, y)  # names an invalid row by its index in the caller's x
            raise
        weights = None if weights is None else weights[train_indices]
    elif validation is None or (isinstance(validation, tuple) and len(validation) == 2):
        examples = machine.examples(x, y, fit=True)
        try:
            validation_examples = None if validation is None else machine.examples(*validation)
        except ValueError as error:
            raise ValueError(f"in the validation rows, {error}") from None
    else:
        raise ValueError(
            "validation must be a pair (x, y), or a fraction of the rows, such as 0.2; "
            f"got {validation!r:.60}"
        )

    if class_weight is not None:
        classes = getattr(machine, "classes", None)
        label_weights = compute_class_weights(class_weight, classes, examples.label_indices)
        weights = label_weights if weights is None else weights * label_weights
    arrays = (*examples.inputs, examples.targets)
    if weights is not None:
        if not weights.any():
            raise ValueError(
                "sample_weight * class_weight is all zero; at least one weight must be positive"
            )
        arrays += ((weights / weights.mean()).astype(machine.dtype)[:, None],)
    return TrainingData(arrays, len(examples.inputs), len(examples), validation_examples)
