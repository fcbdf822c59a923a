"""scikit-learn's MLPRegressor, on a bprop machine."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import column_or_1d
from sklearn.utils.metaestimators import available_if

from ..machines import Machine, Regressor
from ..machines.export.exporting import Output, check_not_overridden
from ..modules import Cost, Euclidean, Module, State
from ..modules.state import Array
from . import advice
from .base import BaseMLP, has_partial_fit
from .rows import Matrix, Rows, Table

_MIN_IMPROVEMENT = 1e-3  # the minimum relative loss reduction from the best constant prediction


class Poisson(Cost, stateless=True):
    """energy = Σ exp(inp) - target · inp + target · log(target) - target

    Half the Poisson deviance: inp is the logarithm of the expected count.
    """

    def fprop(self, inp: State, target: State, energy: State) -> None:
        log_target = energy.saved.log_target = np.log(np.where(target.x > 0, target.x, 1))
        terms = np.exp(inp.x) + target.x * (log_target - inp.x - 1)
        energy.x = terms.sum(axis=1, keepdims=True)

    def bprop(self, inp: State, target: State, energy: State) -> None:
        inp.dx = energy.dx * (np.exp(inp.x) - target.x)
        target.dx = energy.dx * (energy.saved.log_target - inp.x)


@dataclass(eq=False, repr=False)
class _LossParameter:
    """A base class that makes `loss` the first parameter, as it is in scikit-learn."""

    loss: str = "squared_error"


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP, _LossParameter):
    """A multilayer perceptron with the parameters and attributes of scikit-learn's.

    It also accepts `MLPClassifier`'s `activation` modules, `cost`, `dropout`, `dtype` and `engine`.
    """

    @available_if(has_partial_fit)
    def partial_fit(self, X: Table, y: Table, sample_weight: ArrayLike | None = None) -> Self:
        """Train for one more epoch. The arguments are as for `fit`."""
        return self._partial_fit(X, y, sample_weight, classes=None)

    def predict(self, X: Table) -> Array:
        """Return predictions of shape (rows, outputs), or (rows,) if there is one output."""
        return self._map_outputs(X, self._compute_predictions)

    def _compute_predictions(self, outputs: Array) -> Array:
        outputs = np.exp(outputs) if self.out_activation_ == "exp" else outputs
        return outputs[:, 0] if self.n_outputs_ == 1 else outputs

    def _list_exported_outputs(self) -> list[Output]:
        check_not_overridden(self, MLPRegressor, "predict")
        return [Output("predictions", self._compute_predictions)]

    def _validate_data_pair(self, X: Table, y: Table, reset: bool) -> tuple[Matrix, Array]:
        x, y = super()._validate_data_pair(X, y, reset)
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        return x, np.asarray(y, float)

    def _fit_targets(
        self, y: Array, classes: ArrayLike | None, is_first: bool, is_partial: bool
    ) -> int:
        if self.loss == "poisson" and self.cost is not None:
            raise ValueError(f'cost={self.cost} and loss="poisson" are mutually exclusive')
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(f'loss="poisson" requires y >= 0, but y contains {y.min():g}')
        if is_first:
            self.out_activation_ = "exp" if self.loss == "poisson" else "identity"
        return 1 if y.ndim == 1 else y.shape[1]

    def _infer_outputs(self, n_outputs: int) -> None:
        if not hasattr(self, "out_activation_"):
            self.out_activation_ = "exp" if self.loss == "poisson" else "identity"

    def _create_machine(self, net: Module, dtype: np.dtype) -> Machine:
        default = Poisson() if self.loss == "poisson" else Euclidean()
        cost = default if self.cost is None else copy.deepcopy(self.cost)
        return Regressor(net, cost, dtype=dtype)

    def _get_loss_scale(self) -> float:
        # scikit-learn reports the mean over the outputs, although it minimises their sum.
        return 1 / self.n_outputs_ if self.cost is None and self.loss != "poisson" else 1.0

    def _compute_score(self, rows: Rows) -> float:
        predictions = self.machine_.map_outputs(rows.x, self._compute_predictions)
        return float(r2_score(rows.targets, predictions, sample_weight=rows.weight))

    def _compare_with_baseline(self, rows: Rows) -> str | None:
        y = rows.targets.reshape(len(rows.x), -1)
        if not np.ptp(y, axis=0).any():
            return None  # a constant prediction is exact
        # Compare by the machine's cost: a cost that is robust to outliers may have a low R².
        constants = [np.average(y, axis=0, weights=rows.weight)]
        if self.cost is not None:
            constants.append(np.median(y, axis=0))
        if self.out_activation_ == "exp":
            constants = np.log(np.maximum(constants, np.finfo(float).tiny))
        predictions = (np.broadcast_to(constant, y.shape) for constant in constants)
        baseline = min(rows.compute_loss(self.machine_, outputs) for outputs in predictions)
        loss = rows.compute_loss(self.machine_)
        if loss < baseline - _MIN_IMPROVEMENT * abs(baseline):
            return None
        scale = self._get_loss_scale()
        return f"its loss is {scale * loss:.3g}, and a constant's is {scale * baseline:.3g}"

    def _diagnose_scaling(self, rows: Rows) -> list[str | None]:
        messages = super()._diagnose_scaling(rows)
        if self.loss != "poisson":  # counts must not be rescaled
            messages.append(advice.diagnose_target_scale(rows.targets))
        return messages
