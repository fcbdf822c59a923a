"""A machine that predicts one of several labels."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..modules import BinaryCE, Module, SoftmaxCE
from ..modules.activations import log_softmax, logistic
from ..modules.state import Array
from .base import Examples, Inputs
from .encoders import Encoder
from .export.exporting import Output, check_not_overridden
from .labels import encode_labels, find_classes, format_labels, validate_soft_labels
from .machine import Machine
from .padded import check_no_encoder_with_padding, compute_padding_mask, has_padding
from .preprocessing import probe_outputs, split_inputs
from .rows import as_array


@dataclass(frozen=True)
class ClassifierScore:
    """The mean energy `loss`, the `error_rate` and the confusion matrix of a classifier.

    `confusion[i, j]` counts the labels of `classes[i]` that were predicted as `classes[j]`.
    """

    loss: float
    error_rate: float
    confusion: Array
    classes: Array

    @property
    def accuracy(self) -> float:
        """The fraction of labels that were predicted correctly."""
        return 1 - self.error_rate


class Classifier(Machine):
    """Predicts the class with the largest output. A single output is thresholded at the midpoint.

    `x` has shape (n, features), and `y` has shape (n,) and labels of any type. `classes` gives
    their order among the outputs; the default is the sorted labels of the first training rows.
    Targets are 0 and 1 for the cross entropies and after a `Sigmoid` or a `Softmax`, and otherwise
    -1 and 1; `targets=(low, high)` overrides that. `Machine` describes the other arguments.

    If the output has shape (batch, time, classes), `y` has shape (batch, time). With one more axis,
    `y` contains soft labels, a probability per class, and the most probable class is the correct
    one.

    >>> from bprop.modules import Linear
    >>> net = Linear(2, 2)
    >>> net.weight.x = [[1, 0], [0, 1]]
    >>> Classifier(net, classes=["left", "right"]).predict([[3, 1], [0, 2]]).tolist()
    ['left', 'right']
    """

    _saved_fields = (
        *("takes_logits", "range_is_known", "targets"),
        *("classes", "n_outputs", "label_axes"),
    )

    #: The number of axes of `y`: above 1 with a label per time step. Version 1 files lack it.
    label_axes = 1

    def __init__(
        self,
        net: Module,
        cost: Module | None = None,
        *,
        encoder: Encoder | None = None,
        dtype: DTypeLike = np.float64,
        targets: tuple[float, float] | None = None,
        classes: ArrayLike | None = None,
    ) -> None:
        super().__init__(net, cost, encoder=encoder, dtype=dtype)
        check_no_encoder_with_padding(net, encoder, "encoder")
        if targets is not None:
            if np.shape(targets) != (2,) or not -np.inf < targets[0] < targets[1] < np.inf:
                raise ValueError(f"targets must be (low, high) with low < high, not {targets}")
            targets = float(targets[0]), float(targets[1])
        self.takes_logits = isinstance(self.cost, SoftmaxCE | BinaryCE)
        is_unit_range = net.output_range == (0, 1)
        if self.takes_logits and is_unit_range:
            message = f"{self.cost} takes logits; end the network before its Sigmoid or Softmax"
            warnings.warn(message, stacklevel=2)
        self.range_is_known = bool(targets or self.takes_logits or net.output_range)
        self.targets = targets or (0.0 if self.takes_logits or is_unit_range else -1.0, 1.0)
        self.classes: Array | None = None if classes is None else _validate_classes(classes)
        self.n_outputs: int | None = None
        self.label_axes = 1

    def predict(self, x: Inputs) -> Array:
        """Return each row's label. Before `classes` is known, the labels are 0, 1, ..."""
        indices = self._transform_outputs(x, self.compute_class_indices)
        return indices if self.classes is None else self.classes[indices]

    def predict_proba(self, x: Inputs) -> Array:
        """Return a probability per class. For a squared error, these are just rescaled outputs."""
        return self._transform_outputs(x, self.compute_probabilities)

    def evaluate(self, x: Inputs, y: ArrayLike) -> ClassifierScore:
        """Return the mean energy, the error rate and the confusion matrix on `x` and `y`."""
        return super().evaluate(x, y)

    def _transform_outputs(self, x: Inputs, transform: Callable[[Array], Array]) -> Array:
        """Apply `transform` to each batch of outputs. Reject NaN, which argmax would select."""
        if (outputs := self._try_compiled_outputs(x)) is not None:
            return transform(outputs)

        def check_and_transform(outputs: Array, first_row: int) -> Array:
            if np.isnan(outputs).any():
                row = first_row + np.argwhere(np.isnan(outputs))[0, 0]
                raise FloatingPointError(
                    f"the network outputs NaN for row {row}, so no class can be predicted; check "
                    "the weights and the input scale"
                )
            return transform(outputs)

        return self._map_batches(x, check_and_transform)

    def _make_target_encoder(self, y: Array) -> Callable[[Array], Array] | None:
        classes, (low, high) = self.classes, self.targets
        if classes is None or not {y.dtype.kind, classes.dtype.kind} <= {*"iub"}:
            return None
        if y.ndim != self.label_axes or (y.ndim > 1 and has_padding(self.net)):
            return None
        class_values = classes.astype(self.dtype)
        first_output = len(classes) - (self.n_outputs or 0)
        if np.abs(class_values).max() >= 2**24:  # float32 cannot distinguish such labels
            return None

        def encode_targets(labels: Array) -> Array:
            is_class = labels[..., None] == class_values
            targets = np.where(is_class[..., first_output:], high, low)
            return np.where(is_class.any(axis=-1, keepdims=True), targets, np.nan)

        return encode_targets

    def compute_class_indices(self, outputs: Array) -> Array:
        """Return the index in `classes` of the prediction for each row of `outputs`."""
        if outputs.shape[-1] == 2:  # argmax is slow over an axis of length 2
            return (outputs[..., 1] > outputs[..., 0]).astype(np.intp)
        if outputs.shape[-1] > 2:
            return outputs.argmax(axis=-1)
        if not self.range_is_known:
            raise ValueError(
                "the output range of the network's last module is unknown, so the decision "
                "threshold of its single output is undefined; pass targets=(low, high) to the "
                "Classifier"
            )
        midpoint = 0 if self.takes_logits else sum(self.targets) / 2
        return (outputs[..., 0] > midpoint).astype(np.intp)

    def compute_probabilities(self, outputs: Array) -> Array:
        """Return a probability per class for each row of the network's `outputs`."""
        if isinstance(self.cost, SoftmaxCE):
            return np.exp(log_softmax(outputs))
        low, high = self.targets
        if self.takes_logits:
            p = logistic(outputs)
        else:
            p = np.clip((outputs - low) / (high - low), 0, 1)
        if p.shape[-1] == 1:
            return np.concatenate([1 - p, p], axis=-1)
        p = np.maximum(p, np.finfo(p.dtype).tiny)
        return p / p.sum(axis=-1, keepdims=True)

    def _list_exported_outputs(self) -> list[Output]:
        check_not_overridden(self, Classifier, "predict", "predict_proba")
        labels = Output("labels", self.compute_class_indices, self.classes)
        return [labels, Output("probabilities", self.compute_probabilities)]

    def _has_fitted_targets(self) -> bool:
        return self.n_outputs is not None

    def _fit_targets(self, x: Inputs, y: Array) -> None:
        if self._has_fitted_targets():
            return
        outputs = probe_outputs(self, x)
        n_outputs, n_axes = outputs.shape[-1], outputs.ndim - 1
        y = _reshape_labels(y, n_axes)
        if y.shape[1:n_axes] != outputs.shape[1:-1]:
            raise ValueError(
                f"the network has outputs at {outputs.shape[1:-1]} positions per row, but y "
                f"has labels for {y.shape[1:n_axes]}"
            )
        classes = self.classes
        if classes is None and y.ndim > n_axes:
            classes = np.arange(max(2, n_outputs))
        elif classes is None:
            first_input = split_inputs(self, x)[0]
            mask = compute_padding_mask(self.net, first_input, y.shape) if n_axes > 1 else None
            classes = find_classes(y, mask)
        if len(classes) < 2:
            raise ValueError(
                f"y contains only one class, {format_labels(classes)}, but a classifier requires "
                "at least 2; if later batches contain other classes, pass classes= to the "
                "Classifier"
            )
        can_be_single = len(classes) == 2 and not isinstance(self.cost, SoftmaxCE)
        if n_outputs != len(classes) and not (n_outputs == 1 and can_be_single):
            raise ValueError(
                f"y contains {len(classes)} classes ({format_labels(classes)}) but the network has "
                f"{n_outputs} outputs; use one output per class, or pass classes= if some "
                "classes are absent from y"
            )
        self.compute_class_indices(outputs)
        self.classes, self.n_outputs = classes, n_outputs
        self.label_axes = n_axes

    def _make_examples(self, inputs: tuple[Array, ...], y: Array, first_row: int) -> Examples:
        assert self.classes is not None and self.n_outputs is not None
        y, n_classes, mask = _reshape_labels(y, self.label_axes), len(self.classes), None
        if self.label_axes > 1:
            mask = compute_padding_mask(self.net, inputs[0], y.shape[: self.label_axes])
        low, high = self.targets
        if y.ndim == self.label_axes:
            labels = encode_labels(self.classes, y, mask, first_row)
            targets = np.full((*labels.shape, n_classes), low, self.dtype)
            targets.reshape(-1, n_classes)[np.arange(labels.size), labels.ravel()] = high
        elif y.shape[-1] == n_classes:
            p = validate_soft_labels(y, mask, first_row)
            labels = p.argmax(axis=-1) if mask is None else np.where(mask, p.argmax(-1), -1)
            targets = low + (high - low) * p
        else:
            raise ValueError(
                f"y has shape {y.shape}, but this network takes labels of shape {y.shape[:-1]}, or "
                f"soft labels with a probability for each of its {n_classes} classes"
            )
        targets = np.ascontiguousarray(targets[..., -self.n_outputs :], self.dtype)
        return Examples(inputs, targets, labels)

    def _combine_scores(
        self, batches: Iterator[tuple[Examples, Array, float]], row_count: int
    ) -> ClassifierScore:
        assert self.classes is not None
        n, loss = len(self.classes), 0.0
        confusion = np.zeros((n, n), int)
        for examples, outputs, energy in batches:
            assert examples.label_indices is not None
            indices = examples.label_indices * n + self.compute_class_indices(outputs)
            indices = indices if indices.ndim == 1 else indices[indices >= 0]  # excludes padding
            np.add.at(confusion.reshape(-1), indices, 1)
            loss += energy
        n_labels = int(confusion.sum())
        error_rate = float(n_labels - confusion.trace()) / max(1, n_labels)
        return ClassifierScore(loss / row_count, error_rate, confusion, self.classes)


def _reshape_labels(y: Array, n_axes: int) -> Array:
    """Return labels with `n_axes` axes, or soft labels with `n_axes + 1`."""
    if y.ndim > n_axes and math.prod(y.shape[n_axes:]) == 1:  # `y` is a column vector
        return y.reshape(y.shape[:n_axes])
    if y.ndim in (n_axes, n_axes + 1):
        return y
    if n_axes == 1:
        raise ValueError(
            f"y must have a label, or a probability per class, for each row, not shape "
            f"{y.shape}; for real targets use a Regressor"
        )
    raise ValueError(
        f"y must have a label for each position of the network's output, but has shape {y.shape}; "
        "for one label per row, insert a Select(-1) or a Flatten before the last layer"
    )


def _validate_classes(labels: ArrayLike) -> Array:
    classes = as_array(labels, "classes")
    if classes.ndim == 0 or classes.size != len(classes):
        raise ValueError(f"classes must be a list of labels, not of shape {classes.shape}")
    classes = classes.reshape(-1).copy()
    if len(find_classes(classes)) < len(classes):
        raise ValueError(f"classes contains a duplicate label: {format_labels(classes)}")
    return classes
