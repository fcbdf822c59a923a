"""Replacements for scikit-learn's multilayer perceptrons. No other package needs scikit-learn."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError("bprop.estimators needs scikit-learn; run pip install scikit-learn")

from .classifier import MLPClassifier
from .legacy import register_legacy_paths
from .regressor import MLPRegressor

register_legacy_paths()

__all__ = ["MLPClassifier", "MLPRegressor"]
