"""scikit-learn's MLPClassifier, on a bprop machine."""

import copy
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, column_or_1d, compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import is_multilabel, unique_labels

from ..machines import Classifier, Machine, Regressor
from ..machines.export.exporting import Output, check_not_overridden
from ..modules import BinaryCE, Module, SoftmaxCE
from ..modules.activations import logistic
from ..modules.state import Array
from .base import BaseMLP, has_partial_fit
from .rows import Matrix, Rows, Table


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """A multilayer perceptron with the parameters and attributes of scikit-learn's.

    In addition, `activation` may be a module, a module class or a function of the layer's size;
    `cost` is a module that replaces the cross entropy; `dropout` is the fraction of hidden units to
    drop; `class_weight` is "balanced" or `{label: weight}`; `dtype` and `engine` are passed to the
    machine and its trainer. `validation_loss_curve_` has the validation loss of each epoch.
    """

    _saved_fields = _legacy_fields = (("is_multilabel", "_is_multilabel"),)

    _: KW_ONLY
    class_weight: str | dict[Hashable, float] | None = None

    @available_if(has_partial_fit)
    def partial_fit(
        self,
        X: Table,
        y: Table,
        sample_weight: ArrayLike | None = None,
        classes: ArrayLike | None = None,
    ) -> Self:
        """Train for one more epoch on `X` and `y`. The first call must list all the `classes`."""
        if self.class_weight == "balanced":
            raise ValueError(
                'partial_fit does not support class_weight="balanced"; pass {label: weight}'
            )
        if classes is None and self._trainer is None:
            # The caller may have set `classes_` together with `coefs_`.
            classes = getattr(self, "classes_", None)
        return self._partial_fit(X, y, sample_weight, classes)

    def predict(self, X: Table) -> Array:
        """Return labels of shape (rows,), or multilabel indicators of shape (rows, labels)."""
        return self._map_outputs(X, self._compute_labels)

    def predict_proba(self, X: Table) -> Array:
        """Return the probability of each of `classes_`, with shape (rows, classes)."""
        return self._map_outputs(X, self._compute_probabilities)

    def predict_log_proba(self, X: Table) -> Array:
        """Return the logarithm of `predict_proba(X)`."""
        probabilities = self.predict_proba(X)
        return np.log(probabilities, out=probabilities)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.classifier_tags is not None
        tags.classifier_tags.multi_label = True
        return tags

    def _compute_labels(self, outputs: Array) -> Array:
        if self._is_multilabel:
            return (outputs > 0).astype(int)
        indices = cast(Classifier, self._machine).compute_class_indices(outputs)
        return np.asarray(self.classes_)[indices]

    def _compute_probabilities(self, outputs: Array) -> Array:
        if self._is_multilabel:
            return logistic(outputs)
        return cast(Classifier, self._machine).compute_probabilities(outputs)

    def _list_exported_outputs(self) -> list[Output]:
        check_not_overridden(self, MLPClassifier, "predict", "predict_proba")
        if self._is_multilabel:
            labels = Output("labels", self._compute_labels)
        else:
            select_classes = cast(Classifier, self._machine).compute_class_indices
            labels = Output("labels", select_classes, np.asarray(self.classes_))
        return [labels, Output("probabilities", self._compute_probabilities)]

    def _validate_data_pair(self, X: Table, y: Table, reset: bool) -> tuple[Matrix, Array]:
        x, labels = super()._validate_data_pair(X, y, reset)
        if labels.ndim > 1 and not is_multilabel(labels):
            return x, np.asarray(column_or_1d(labels, warn=True))
        return x, labels

    def _fit_targets(
        self, y: Array, classes: ArrayLike | None, is_first: bool, is_partial: bool
    ) -> int:
        if is_first and is_partial and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        are_classes_known = is_partial and not is_first
        if are_classes_known and classes is not None:
            are_classes_known = y.ndim == 1 and np.array_equal(classes, self.classes_)
        if not are_classes_known:
            new_classes = unique_labels(y if classes is None or y.ndim == 2 else classes)
            if is_first:
                self.classes_ = new_classes
                self._is_multilabel = y.ndim == 2
            elif not np.array_equal(new_classes, self.classes_):
                raise ValueError(
                    f"{'partial_fit' if is_partial else 'warm_start'} requires the same classes as "
                    f"the fitted classes_={self.classes_}, but got {new_classes}"
                )
        is_binary = len(self.classes_) == 2 and self.cost is None and not self._is_multilabel
        n_outputs = 1 if is_binary else len(self.classes_)
        self.out_activation_ = self._choose_out_activation(n_outputs)
        return n_outputs

    def _infer_outputs(self, n_outputs: int) -> None:
        if self._machine is None:
            is_logistic = getattr(self, "out_activation_", None) == "logistic"
            self._is_multilabel = is_logistic and n_outputs > 1 and self.cost is None
        n_classes = n_outputs if self._is_multilabel else max(2, n_outputs)
        if not hasattr(self, "classes_"):
            self.classes_ = np.arange(n_classes)
        if len(self.classes_) != n_classes:
            raise ValueError(
                f"coefs_ has outputs for {n_classes} classes, but classes_ is {self.classes_}"
            )
        self.out_activation_ = self._choose_out_activation(n_outputs)

    def _choose_out_activation(self, n_outputs: int) -> str:
        if n_outputs == 1 or self._is_multilabel or isinstance(self.cost, BinaryCE):
            return "logistic"
        if self.cost is None or isinstance(self.cost, SoftmaxCE):
            return "softmax"
        return "identity"

    def _encode_targets(self, y: Array) -> Array:
        if self._is_multilabel and self.cost is not None and not isinstance(self.cost, BinaryCE):
            return np.where(y > 0, 1.0, -1.0)  # the threshold is zero, as for logits
        return y > 0 if self._is_multilabel else y

    def _create_machine(self, net: Module, dtype: np.dtype) -> Machine:
        default = SoftmaxCE() if self.out_activation_ == "softmax" else BinaryCE()
        cost = default if self.cost is None else copy.deepcopy(self.cost)
        if self._is_multilabel:
            return Regressor(net, cost, dtype=dtype)
        return Classifier(net, cost, dtype=dtype, classes=self.classes_)

    def _compute_sample_weights(self, y: Array, sample_weights: Array | None) -> Array | None:
        if self.class_weight is None:
            return sample_weights
        if self._is_multilabel:
            raise ValueError(
                "class_weight requires one label per row, but y is multilabel; use sample_weight"
            )
        class_weights = compute_class_weight(
            self.class_weight, classes=self.classes_, y=y, sample_weight=sample_weights
        )
        row_weights = class_weights[np.searchsorted(self.classes_, y)]
        return row_weights if sample_weights is None else row_weights * sample_weights

    def _get_strata(self, targets: Array) -> Array | None:
        return None if self._is_multilabel else targets

    def _compute_score(self, rows: Rows) -> float:
        is_correct = self._find_correct_labels(rows).all(axis=1)
        return float(np.average(is_correct, weights=rows.weight))

    def _find_correct_labels(self, rows: Rows) -> Array:
        """Return a mask of the correctly predicted labels, with shape (rows, labels per row)."""
        expected = rows.targets > 0 if self._is_multilabel else rows.targets
        is_correct = self.machine_.map_outputs(rows.x, self._compute_labels) == expected
        return is_correct.reshape(len(rows.x), -1)

    def _compare_with_baseline(self, rows: Rows) -> str | None:
        if self._is_multilabel:
            frequencies = np.average(rows.targets > 0, axis=0, weights=rows.weight)
            baseline = np.maximum(frequencies, 1 - frequencies).mean()
        else:
            totals = np.bincount(np.searchsorted(self.classes_, rows.targets), rows.weight)
            baseline = totals.max() / totals.sum()
        accuracy = np.average(self._find_correct_labels(rows), axis=0, weights=rows.weight).mean()
        if baseline == 1 or accuracy > baseline + 1e-12:  # the 1e-12 margin allows for rounding
            return None
        return f"its accuracy is {accuracy:.3f}, and the majority class's is {baseline:.3f}"
