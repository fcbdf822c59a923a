"""A network, a cost and a decision rule; encoders; save and load."""

from .classifier import Classifier, ClassifierScore
from .encoders import (
    Chain,
    Encoder,
    Log,
    MinMax,
    OneHot,
    PiecewiseLinear,
    RobustScale,
    Scaler,
    Standardise,
    TableEncoder,
)
from .machine import Machine, load
from .regressor import Regressor, RegressorScore

__all__ = [
    "Chain",
    "Classifier",
    "ClassifierScore",
    "Encoder",
    "Log",
    "Machine",
    "MinMax",
    "OneHot",
    "PiecewiseLinear",
    "Regressor",
    "RegressorScore",
    "RobustScale",
    "Scaler",
    "Standardise",
    "TableEncoder",
    "load",
]
