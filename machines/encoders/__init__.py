"""Encoders, which transform raw rows into a network's input."""

from .basic import Chain, Encoder, Log, MinMax, OneHot, Scaler, Standardise
from .quantiles import PiecewiseLinear, RobustScale
from .table.encoder import TableEncoder

__all__ = [
    "Chain",
    "Encoder",
    "Log",
    "MinMax",
    "OneHot",
    "PiecewiseLinear",
    "RobustScale",
    "Scaler",
    "Standardise",
    "TableEncoder",
]
