"""Messages that name the likely causes of a poor fit."""

import numpy as np

from ..modules.state import Array
from .network import Network

# The initial weights and the default learning rate assume values of order 1, within these limits.
_MAX_SCALE = 10.0
_MIN_SCALE = 0.05


def diagnose_input_scale(model: Network, x: Array) -> str | None:
    """Return a message if the columns of `x` are badly scaled, and otherwise None."""
    magnitudes = np.maximum(x.max(axis=0), -x.min(axis=0))
    column = int(magnitudes.argmax())
    name = getattr(model, "feature_names_in_", range(len(magnitudes)))[column]
    remedy = "put a StandardScaler before the estimator"
    if magnitudes[column] > _MAX_SCALE:
        return f"X is not scaled (column {name!r} reaches {magnitudes[column]:.3g}): {remedy}"
    max_range = np.ptp(x, axis=0).max()
    if 0 < max_range < _MIN_SCALE:
        return f"X is not scaled (no column spans more than {max_range:.3g}): {remedy}"
    return None


def diagnose_target_scale(y: Array) -> str | None:
    """Return a message if the regression targets `y` are badly scaled, and otherwise None."""
    if np.abs(y).mean(axis=0).max() <= _MAX_SCALE and y.std(axis=0).min() >= _MIN_SCALE:
        return None
    return (
        f"y is not scaled (its range is {y.min():.6g} to {y.max():.6g}): wrap the estimator in "
        "TransformedTargetRegressor(..., transformer=StandardScaler())"
    )


def diagnose_settings(model: Network) -> str:
    """Return the likely cause of a poor fit on well-scaled data."""
    if model.alpha > 1:
        return f"alpha={model.alpha:g} shrinks the weights to nearly zero: lower it"
    if model.solver != "lbfgs" and model.learning_rate_init > 0.1:
        return f"learning_rate_init={model.learning_rate_init:g} is too high: lower it"
    if model.n_iter_ == model.max_iter:
        return f"training was too short: {suggest_longer_training(model)}"
    return (
        "X does not predict y, or training stopped early: lower tol, or raise "
        "n_iter_no_change or learning_rate_init"
    )


def suggest_longer_training(model: Network) -> str:
    """Return advice that names the parameters that extend training."""
    return "raise max_iter" if model.solver == "lbfgs" else "raise max_iter or learning_rate_init"
