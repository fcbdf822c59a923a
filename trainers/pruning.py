"""Optimal Brain Damage (LeCun, Denker and Solla, 1990): prune the least salient weights.

At a minimum, setting a weight w to zero raises the energy by about ½ · h · w², its saliency, where
h is the diagonal curvature that `bbprop` computes.
"""

import numpy as np
from numpy.typing import ArrayLike

from .._common.tree import copy_shallow
from ..machines import Machine
from ..machines.base import Inputs
from ..machines.rows import iter_row_slices
from ..modules import Pruned
from ..modules.state import Array
from .step import Backpropagation
from .trainer import Trainer


def saliencies(machine: Machine, x: Inputs, y: ArrayLike) -> dict[str, Array]:
    """Estimate the increase in the mean energy on `x` and `y` if each weight alone were zero.

    The result maps each path in `machine.net.named_params()` to an array of that parameter's shape.
    """
    examples = copy_shallow(machine).examples(x, y, fit=True)  # leaves `machine` unfitted
    arrays = *examples.inputs, examples.targets
    chunks = ([array[rows] for array in arrays] for rows in iter_row_slices(arrays[0], 256))
    backpropagation = Backpropagation(machine, len(examples.inputs))
    backpropagation.compute_curvatures(chunks, 1 / len(examples), None)
    params = machine.net.named_params()
    return {path: 0.5 * np.maximum(p.ddx, 0) * p.x**2 for path, p in params.items()}


def prune(trainer: Trainer, x: Inputs, y: ArrayLike, share: float) -> None:
    """Permanently zero the least salient weights, until the fraction `share` of them is pruned.

    Saliencies are computed on `x` and `y`. Biases and frozen parameters are excluded. The machine's
    network becomes `Pruned(net)`, and the optimiser state is reset.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"trainer must be the machine's Trainer, not of type {type(trainer).__name__}"
        )
    if not 0 <= share <= 1:
        raise ValueError(f"share, the fraction to prune, must be from 0 to 1, not {share}")
    machine = trainer.machine
    net = machine.net if isinstance(machine.net, Pruned) else Pruned(machine.net)
    pairs = [(weight, net.kept[path]) for path, weight in net.weights.items() if not weight.frozen]
    if not pairs:
        raise ValueError(f"{machine.net:short} has no trainable weight matrix to prune")

    saliency = dict(zip(machine.net.params(), saliencies(machine, x, y).values(), strict=True))
    scores = np.concatenate([np.where(mask.x, saliency[w], -1).ravel() for w, mask in pairs])
    is_retained = np.ones(scores.size, bool)
    is_retained[np.argsort(scores, kind="stable")[: round(share * scores.size)]] = False

    offsets = np.cumsum([weight.x.size for weight, _ in pairs])
    for (weight, mask), retained in zip(pairs, np.split(is_retained, offsets[:-1]), strict=True):
        mask.x = mask.x * retained.reshape(mask.x.shape)
        weight.x = np.where(mask.x, weight.x, 0)
    for mask in net.kept.values():
        mask.cast(machine.dtype)
    machine.net = net
    for param, state in trainer.optimiser_state.items():
        initial_state = trainer.optimiser.memory(param.x)
        for name, array in state.items():
            array[...] = initial_state.get(name, 0)
