"""The estimators' parameters, and their translation to bprop's optimisers and dtypes."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator

from .._common.savable import Savable
from ..modules import Module
from ..modules.module import validate_count
from ..trainers import LBFGS, SGD, Adam, Optimiser
from ..trainers.networks import Activation
from .constraints import validate_parameters

_UNUSED_BY_LBFGS = {"max_fun": 15000, "dropout": 0, "early_stopping": False}  # name -> default
_FLOAT32_MIN_ELEMENTS = 1 << 13  # for a smaller X, float32 saves no time


def resolve_tolerance(tol: float | str) -> float:
    """Return the parameter `tol` as a number."""
    return 1e-4 if isinstance(tol, str) else tol


@dataclass(eq=False, repr=False)
class Settings(Savable, BaseEstimator):
    """scikit-learn's parameters, followed by bprop's. Public attributes are pickled by name."""

    hidden_layer_sizes: Iterable[int] | int = (100,)
    activation: Activation = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    tol: float | str = "auto"
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    cost: Module | None = None
    dropout: float = 0.0
    dtype: DTypeLike = "auto"
    engine: str = "auto"

    def _validate_settings(self) -> None:
        validate_parameters(type(self).__name__, vars(self))
        if self.solver != "lbfgs":
            return
        for name, default in _UNUSED_BY_LBFGS.items():
            if getattr(self, name) != default:
                raise ValueError(
                    f'solver="lbfgs" does not support {name}={getattr(self, name)}; set it to '
                    f"{default} and limit training with max_iter, or use another solver"
                )

    def _get_hidden_sizes(self) -> list[int]:
        sizes = self.hidden_layer_sizes
        sizes = sizes if isinstance(sizes, Iterable) else [sizes]
        return [validate_count("each of hidden_layer_sizes", size) for size in sizes]

    def _get_batch_size(self, n_rows: int) -> int:
        if self.solver == "lbfgs":
            return n_rows
        return min(200 if isinstance(self.batch_size, str) else int(self.batch_size), n_rows)

    def _choose_dtype(self, input_dtype: np.dtype, element_count: int) -> np.dtype:
        """Return the dtype to compute in, for an X of `input_dtype` and `element_count`."""
        if not (isinstance(self.dtype, str) and self.dtype == "auto"):
            return np.dtype(self.dtype)
        # The rounding error of float32 stops a line search prematurely.
        is_faster = element_count > _FLOAT32_MIN_ELEMENTS and self.solver != "lbfgs"
        return np.dtype(np.float32 if is_faster or input_dtype == np.float32 else np.float64)

    def _create_optimiser(self, batch_weight: float) -> Optimiser:
        """Create the optimiser, with weight decay `alpha / batch_weight` to match scikit-learn."""
        decay = self.alpha / batch_weight
        if self.solver == "lbfgs":
            return LBFGS(
                tolerance=resolve_tolerance(self.tol),
                weight_decay=decay,
                decay_biases=False,
                # scikit-learn uses SciPy's default `ftol`; gradients stay large at a ReLU kink.
                least_fall=2.22e-9,
            )
        lr = self.learning_rate_init
        if self.solver == "sgd":
            nesterov = bool(self.nesterovs_momentum)
            return SGD(lr, self.momentum, decay, nesterov=nesterov, decay_biases=False)
        return Adam(lr, (self.beta_1, self.beta_2), self.epsilon, decay, decay_biases=False)
