"""Loaders for the homeworks' data sets, and readers for their file formats and for tables."""

from .digits import read_digits
from .loaders import (
    load_digits,
    load_iris,
    load_isolet,
    load_mushroom,
    load_occupancy,
    load_spambase,
)
from .lush import read_matrix, write_matrix
from .problem import read_problem
from .records import Dataset, Mushrooms, Occupancy, Problem, Readings, Samples, SplitDataset
from .table import Table, read_table
from .uci import read_iris, read_isolet, read_mushroom, read_occupancy, read_spambase

__all__ = [
    "Dataset",
    "Mushrooms",
    "Occupancy",
    "Problem",
    "Readings",
    "Samples",
    "SplitDataset",
    "Table",
    "load_digits",
    "load_iris",
    "load_isolet",
    "load_mushroom",
    "load_occupancy",
    "load_spambase",
    "read_digits",
    "read_iris",
    "read_isolet",
    "read_matrix",
    "read_mushroom",
    "read_occupancy",
    "read_problem",
    "read_spambase",
    "read_table",
    "write_matrix",
]
