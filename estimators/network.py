"""An estimator's machine, and its weights in scikit-learn's layout: `coefs_` and `intercepts_`.

These lists are copies, so a later fit or assignment does not modify them. Each access to the
machine first writes the user's assignments and in-place edits into the network.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from .._common.savable import Savable
from ..machines import Machine
from ..modules import Bias, Linear, Module, Sequential
from ..modules.state import Array
from ..trainers import Trainer
from ..trainers.networks import build_mlp
from .settings import Settings


def get_weights(net: Module) -> list[Array]:
    """Return views of each layer's weights, with shape (n_in, n_out)."""
    return [cast(Linear, layer[0]).weight.x.T for layer in _get_layers(net)]


def get_biases(net: Module) -> list[Array]:
    """Return each layer's biases. `Tanh` and `Sigmoid` have a `bias`, as `Bias` does."""
    return [cast(Bias, layer[1]).bias.x for layer in _get_layers(net)]


def get_layer_sizes(net: Module) -> list[int]:
    """Return the number of inputs, followed by the number of units in each layer."""
    return [len(get_weights(net)[0]), *map(len, get_biases(net))]


_VIEW_GETTERS = {"coefs_": get_weights, "intercepts_": get_biases}


@dataclass
class ExposedArrays(Savable):
    """The `arrays` that the user can edit, and their values when last written to the network."""

    _saved_fields = ("arrays", "synchronised")
    _legacy_fields = (("synchronised", "agreed"),)

    arrays: list[Array]
    synchronised: list[Array] | None = None

    def is_edited(self) -> bool:
        return self.synchronised is None or not _are_equal(self.arrays, self.synchronised)


class Network(Settings):
    """The estimator's parameters and fitted attributes."""

    _saved_fields = _legacy_fields = (
        *(("machine", "_machine"), ("trainer", "_trainer")),
        *(("coefs", "_coefs"), ("intercepts", "_intercepts")),
    )

    n_features_in_: int
    n_layers_: int
    n_outputs_: int
    out_activation_: str
    n_iter_: int
    t_: int
    loss_: float
    loss_curve_: list[float]
    best_loss_: float | None
    best_validation_score_: float | None
    validation_scores_: list[float] | None
    validation_loss_curve_: list[float] | None

    _machine: Machine | None = None
    _trainer: Trainer | None = None  # None until this machine has been trained
    _coefs: ExposedArrays | None = None
    _intercepts: ExposedArrays | None = None

    @property
    def machine_(self) -> Machine:
        """The bprop machine, with the current values of `coefs_` and `intercepts_`."""
        for exposed in self._coefs, self._intercepts:
            if exposed is not None and exposed.is_edited():
                self._apply_user_weights()
                break
        if self._machine is None:
            raise AttributeError(
                f"this {type(self).__name__} is not fitted, so machine_ is undefined"
            )
        return self._machine

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights, with shape (n_in, n_out). Edits and assignments take effect."""
        self._coefs = self._refresh_arrays("coefs_", self._coefs)
        return self._coefs.arrays

    @coefs_.setter
    def coefs_(self, arrays: Sequence[ArrayLike]) -> None:
        self._coefs = _wrap_arrays(arrays)

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's biases, with shape (n_out,). Edits and assignments take effect."""
        self._intercepts = self._refresh_arrays("intercepts_", self._intercepts)
        return self._intercepts.arrays

    @intercepts_.setter
    def intercepts_(self, arrays: Sequence[ArrayLike]) -> None:
        self._intercepts = _wrap_arrays(arrays)

    def __sklearn_is_fitted__(self) -> bool:
        return self._machine is not None or None not in (self._coefs, self._intercepts)

    def _create_machine(self, net: Module, dtype: np.dtype) -> Machine:
        """Return a machine around `net`, for this estimator's type of target."""
        raise NotImplementedError

    def _infer_outputs(self, n_outputs: int) -> None:
        """Set the fitted attributes that describe the targets, unless the user assigned them."""
        raise NotImplementedError

    def _build_machine(self, coefs: list[Array], intercepts: list[Array], dtype: np.dtype) -> None:
        """Create an untrained machine with the weights `coefs` and `intercepts`."""
        sizes = _infer_layer_sizes(coefs, intercepts)
        net = build_mlp(sizes, self.activation, self.dropout, rng=0)
        _write_weights(net, coefs, intercepts)
        self._machine = self._create_machine(net, dtype)
        self._trainer = None
        self.n_features_in_ = sizes[0]
        self.n_layers_ = len(sizes)
        self.n_outputs_ = sizes[-1]

    def _sample_initial_weights(
        self, sizes: list[int], random_state: np.random.RandomState
    ) -> tuple[list[Array], list[Array]]:
        """Return the `coefs_` and `intercepts_` that scikit-learn samples from `random_state`."""
        factor = 2 if self.activation == "logistic" else 6
        coefs, intercepts = [], []
        for n_in, n_out in itertools.pairwise(sizes):
            bound = math.sqrt(factor / (n_in + n_out))
            coefs.append(random_state.uniform(-bound, bound, (n_in, n_out)))
            intercepts.append(random_state.uniform(-bound, bound, n_out))
        return coefs, intercepts

    def _refresh_arrays(self, name: str, exposed: ExposedArrays | None) -> ExposedArrays:
        """Return `exposed`, or new copies if it is None or the network's weights have changed."""
        if exposed is not None and exposed.is_edited():
            return exposed
        if self._machine is None:
            raise AttributeError(
                f"this {type(self).__name__} is not fitted, so {name} is undefined"
            )
        views = _VIEW_GETTERS[name](self._machine.net)
        if exposed is not None and _are_equal(exposed.arrays, views):
            return exposed
        return ExposedArrays(_copy_arrays(views), _copy_arrays(views))

    def _apply_user_weights(self) -> None:
        coefs = [np.asarray(array) for array in self.coefs_]
        intercepts = [np.asarray(array) for array in self.intercepts_]
        sizes = _infer_layer_sizes(coefs, intercepts)
        if self._machine is not None and sizes == get_layer_sizes(self._machine.net):
            _write_weights(self._machine.net, coefs, intercepts)
        else:
            self._validate_settings()
            self._infer_outputs(sizes[-1])
            dtype = self._choose_dtype(coefs[0].dtype, element_count=0)
            self._build_machine(coefs, intercepts, dtype)
        self._coefs = ExposedArrays(self.coefs_, _copy_arrays(coefs))
        self._intercepts = ExposedArrays(self.intercepts_, _copy_arrays(intercepts))


def _get_layers(net: Module) -> list[Sequential]:
    return cast(list[Sequential], cast(Sequential, net).layers)


def _wrap_arrays(arrays: Sequence[ArrayLike]) -> ExposedArrays:
    """Copy the list, so that a later `coefs_[0] = ...` does not modify the caller's list."""
    return ExposedArrays([np.asarray(array) for array in arrays])


def _copy_arrays(arrays: list[Array]) -> list[Array]:
    return [array.copy(order="K") for array in arrays]


def _are_equal(actual: list[Array], expected: list[Array]) -> bool:
    """Return whether `actual`, rounded to the dtypes of `expected`, equals `expected`."""
    if len(actual) != len(expected):
        return False
    pairs = zip(actual, expected, strict=True)
    return all(np.array_equal(np.asarray(left, right.dtype), right) for left, right in pairs)


def _write_weights(net: Module, coefs: list[Array], intercepts: list[Array]) -> None:
    for view, array in zip(get_weights(net) + get_biases(net), coefs + intercepts, strict=True):
        view[...] = array


def _infer_layer_sizes(coefs: list[Array], intercepts: list[Array]) -> list[int]:
    """Return the layer sizes. Raise `ValueError` if the shapes are inconsistent."""
    coef_shapes = [array.shape for array in coefs]
    intercept_shapes = [array.shape for array in intercepts]
    if coefs and all(array.ndim == 2 for array in coefs):
        sizes = [len(coefs[0]), *(shape[1] for shape in coef_shapes)]
        are_compatible = coef_shapes == list(itertools.pairwise(sizes))
        if are_compatible and intercept_shapes == [(size,) for size in sizes[1:]]:
            return sizes
    raise ValueError(
        f"coefs_ has shapes {coef_shapes} and intercepts_ has {intercept_shapes}; each layer needs "
        "(n_in, n_out) and (n_out,), where n_in is the n_out of the previous layer"
    )
