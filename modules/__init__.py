"""States, parameters, layers, costs and containers."""

from .activations import (
    GELU,
    Elementwise,
    Identity,
    LeakyReLU,
    ReLU,
    Sigmoid,
    Softmax,
    StdSigmoid,
    Tanh,
)
from .branches import Add, Concat, Fork, Join, Multiply, Parallel, Residual, Sum
from .costs import Absolute, BinaryCE, Cost, Euclidean, Huber, PerceptronCost, SoftmaxCE
from .distances import RBF, LogAdd
from .embedding import Embedding
from .ensemble import Ensemble
from .flatten import Flatten
from .images.convolution import Conv2D
from .images.pooling import MaxPool2D, Subsample
from .linear import Bias, Linear
from .module import Layer, Module
from .noise import Dropout, GaussianNoise
from .normalisation import BatchNorm, LayerNorm
from .positions import mask_of, set_mask
from .protocol import ModuleError
from .pruned import Pruned
from .scaled import ScaledLinear
from .sequences.attention import Attention
from .sequences.cells import GRU, LSTM, RNN
from .sequences.convolution import Conv1D
from .sequences.padding import Padding, pad_sequences
from .sequences.recurrent import Recurrent
from .sequences.select import Select
from .sequential import NN2Layer, NNLayer, Sequential
from .state import State
from .variables import Buffer, Param

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RBF",
    "RNN",
    "Absolute",
    "Add",
    "Attention",
    "BatchNorm",
    "Bias",
    "BinaryCE",
    "Buffer",
    "Concat",
    "Conv1D",
    "Conv2D",
    "Cost",
    "Dropout",
    "Elementwise",
    "Embedding",
    "Ensemble",
    "Euclidean",
    "Flatten",
    "Fork",
    "GaussianNoise",
    "Huber",
    "Identity",
    "Join",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogAdd",
    "MaxPool2D",
    "Module",
    "ModuleError",
    "Multiply",
    "NN2Layer",
    "NNLayer",
    "Padding",
    "Parallel",
    "Param",
    "PerceptronCost",
    "Pruned",
    "ReLU",
    "Recurrent",
    "Residual",
    "ScaledLinear",
    "Select",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "SoftmaxCE",
    "State",
    "StdSigmoid",
    "Subsample",
    "Sum",
    "Tanh",
    "mask_of",
    "pad_sequences",
    "set_mask",
]
