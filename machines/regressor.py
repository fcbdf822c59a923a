"""A machine whose outputs are its predictions."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..modules import Module
from ..modules.state import Array
from .base import Examples, Inputs
from .encoders import Encoder, Scaler
from .export.exporting import Output, check_not_overridden
from .machine import Machine
from .padded import check_no_encoder_with_padding, compute_padding_mask
from .preprocessing import probe_outputs
from .rows import as_floats


@dataclass(frozen=True)
class RegressorScore:
    """The mean energy, and the root-mean-square and mean absolute errors in the targets' units."""

    loss: float
    rmse: float
    mae: float


class Regressor(Machine):
    """Predicts real targets, scaled for training by `target_encoder`, such as `Standardise()`.

    `x` has shape (n, features), and `y` has shape (n, outputs) or (n,). Predictions have the units
    of `y`, and its number of axes: for an output of shape (batch, time, 1), `y` may have shape
    (batch, time). `Machine` describes the other arguments.

    >>> from bprop.modules import Linear
    >>> net = Linear(2, 1)
    >>> net.weight.x = [[1, 10]]
    >>> Regressor(net).evaluate([[3, 1], [0, 2]], [13, 20]).rmse
    0.0
    """

    _saved_fields = ("target_encoder", "gives_vector", "vector_axes")

    #: The number of axes of a `y` without the outputs' last axis. Version 1 files lack it.
    vector_axes = 1

    def __init__(
        self,
        net: Module,
        cost: Module | None = None,
        *,
        encoder: Encoder | None = None,
        dtype: DTypeLike = np.float64,
        target_encoder: Scaler | None = None,
    ) -> None:
        super().__init__(net, cost, encoder=encoder, dtype=dtype)
        if not isinstance(target_encoder, Scaler | None):
            raise TypeError(
                f"target_encoder must be a Scaler, such as Standardise(), not {target_encoder!r}"
            )
        check_no_encoder_with_padding(net, encoder, "encoder")
        self.target_encoder = target_encoder
        self.gives_vector: bool | None = None
        self.vector_axes = 1

    def predict(self, x: Inputs) -> Array:
        """Return the predicted targets for each row of `x`."""
        return self.compute_predictions(self.outputs(x))

    def compute_predictions(self, outputs: Array) -> Array:
        """Convert the network's `outputs` to the units and the shape of the targets."""
        predictions = self._unscale_outputs(outputs)
        is_column = predictions.shape[self.vector_axes :] == (1,)
        return predictions[..., 0] if self.gives_vector and is_column else predictions

    def _make_target_encoder(self, y: Array) -> Callable[[Array], Array] | None:
        if self.target_encoder is not None or y.dtype.kind not in "fiub" or not y.ndim:
            return None
        return lambda y: y[..., None] if y.ndim == self.vector_axes else y

    def evaluate(self, x: Inputs, y: ArrayLike) -> RegressorScore:
        """Return the mean energy and the errors on `x` and `y`."""
        return super().evaluate(x, y)

    def _unscale_outputs(self, outputs: Array) -> Array:
        scaler = self.target_encoder
        return scaler.inverse(outputs) if scaler is not None and scaler.fitted else outputs

    def _list_exported_outputs(self) -> list[Output]:
        check_not_overridden(self, Regressor, "predict")
        return [Output("predictions", self.compute_predictions)]

    def _has_fitted_targets(self) -> bool:
        return self.gives_vector is not None

    def _fit_targets(self, x: Inputs, y: Array) -> None:
        if self.gives_vector is None:
            if y.ndim > 1 and probe_outputs(self, x).shape[1:] == (*y.shape[1:], 1):
                self.vector_axes = y.ndim
            self.gives_vector = y.ndim == self.vector_axes
        if self.target_encoder is not None and not self.target_encoder.fitted:
            targets = self._convert_targets(y, float, 0)
            if targets.ndim > 2:
                check_no_encoder_with_padding(self.net, self.target_encoder, "target_encoder")
            self.target_encoder = copy.deepcopy(self.target_encoder).fit(targets)

    def _make_examples(self, inputs: tuple[Array, ...], y: Array, first_row: int) -> Examples:
        if self.target_encoder is not None:
            y = self.target_encoder.transform(self._convert_targets(y, float, first_row))
        return Examples(inputs, self._convert_targets(y, self.dtype, first_row))

    def _combine_scores(
        self, batches: Iterator[tuple[Examples, Array, float]], row_count: int
    ) -> RegressorScore:
        loss = squared_sum = absolute_sum = 0.0
        n_errors = 0
        for examples, outputs, energy in batches:
            loss += energy
            if outputs.shape != examples.targets.shape:  # a user-defined cost may allow this
                squared_sum = absolute_sum = np.nan
                continue
            targets = self._unscale_outputs(examples.targets)
            errors = np.abs(self._unscale_outputs(outputs) - targets, dtype=float)
            if errors.ndim > 2:
                mask = compute_padding_mask(self.net, examples.inputs[0], errors.shape[:2])
                errors = errors if mask is None else errors[mask]
            squared_sum += float((errors**2).sum())
            absolute_sum += float(errors.sum())
            n_errors += errors.size
        n_errors = max(1, n_errors)
        rmse, mae = (squared_sum / n_errors) ** 0.5, absolute_sum / n_errors
        return RegressorScore(loss / row_count, rmse, mae)

    def _convert_targets(self, y: Array, dtype: DTypeLike, first_row: int) -> Array:
        return as_floats(y[..., None] if y.ndim == self.vector_axes else y, dtype, "y", first_row)
