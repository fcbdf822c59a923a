"""The training loop, optimisers, stopping criteria, history and sweeps."""

from ..engine import Unreplayable
from .history import DivergenceError, History
from .lbfgs import LBFGS
from .optimisers import SGD, Adam, DiagonalLM, Optimiser, Rprop
from .perceptron import Perceptron
from .pruning import prune, saliencies
from .sampling import holdout
from .schedules import Cosine, InverseTime, StepDecay
from .stopping import Converged, EarlyStopping, TargetReached
from .sweeps import Outcome, Trial, best, local_pool, sweep
from .tables.recipe import Recipe
from .tables.training import train_table
from .trainer import Trainer

__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "Converged",
    "Cosine",
    "DiagonalLM",
    "DivergenceError",
    "EarlyStopping",
    "History",
    "InverseTime",
    "Optimiser",
    "Outcome",
    "Perceptron",
    "Recipe",
    "Rprop",
    "StepDecay",
    "TargetReached",
    "Trainer",
    "Trial",
    "Unreplayable",
    "best",
    "holdout",
    "local_pool",
    "prune",
    "saliencies",
    "sweep",
    "train_table",
]
