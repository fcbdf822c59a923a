"""The workloads that speed.py times, and their implementation in bprop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from bprop.machines import Regressor
from bprop.modules import Bias, Euclidean, Linear, Module, Param, Sequential, SoftmaxCE, State, Tanh
from bprop.trainers import SGD, Adam, Trainer

type TrainFunction = Callable[[int], object]  # trains for the given number of epochs
LR, MOMENTUM = 0.001, 0.9


@dataclass(frozen=True)
class Workload:
    """A multilayer perceptron. The default variant has tanh, a squared error, SGD and float32."""

    sizes: tuple[int, ...]
    batch_size: int
    n_rows: int
    variant: str = ""

    @property
    def name(self) -> str:
        return f"{'-'.join(map(str, self.sizes))}, batch {self.batch_size} {self.variant}".strip()

    @property
    def dtype(self) -> type:
        return np.float64 if self.variant == "float64" else np.float32

    @property
    def steps_per_epoch(self) -> int:
        return self.n_rows // self.batch_size

    @property
    def flops(self) -> int:
        """The operation count of one step's matrix products, without the input's gradient."""
        weight_counts = [a * b for a, b in pairwise(self.sizes)]
        return 2 * self.batch_size * (3 * sum(weight_counts) - weight_counts[0])

    def make_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Return normal inputs, and one-hot targets from a random linear function."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.n_rows, self.sizes[0]))
        scores = x @ rng.standard_normal((self.sizes[0], self.sizes[-1]))
        targets = scores == scores.max(axis=1, keepdims=True) if self.sizes[-1] > 1 else scores > 0
        return x.astype(self.dtype), targets.astype(self.dtype)


_SMALL = [
    Workload((57, 20, 2), 1, 2000),
    Workload((116, 10, 2), 1, 6000),
    Workload((617, 80, 26), 1, 4000),
]
_SMALL += [
    Workload((196, 15, 10), 10, 2500),
    Workload((5, 5, 1), 100, 8100),
    Workload((4, 5, 3), 120, 120),
]
_LARGE = [Workload((617, 80, 26), 32, 4000), Workload((784, 256, 10), 128, 6400)]
_OTHER = [
    Workload((30, 64, 7), 4, 3000),
    Workload((12, 33, 5), 48, 4800),
    Workload((300, 130, 60, 9), 64, 6400),
]
_OTHER += [Workload((1024, 1024, 100), 256, 2560)]

WORKLOADS = _SMALL + _LARGE + _OTHER
for _variant in "float64", "momentum", "Adam", "softmax", "own activation":
    WORKLOADS += [replace(workload, variant=_variant) for workload in _SMALL]
WORKLOADS += [replace(w, sizes=(w.sizes[0], *[w.sizes[1]] * 3, w.sizes[2])) for w in _SMALL]


class Softsign(Module):
    """out = z / (1 + |z|), with z = inp + bias. An example of a user-defined module."""

    def __init__(self, size: int) -> None:
        self.bias = Param(np.zeros(size))

    def fprop(self, inp: State, out: State) -> None:
        z = inp.x + self.bias.x
        out.x = z / (1 + np.abs(z))

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx * (1 - np.abs(out.x)) ** 2
        self.bias.dx += inp.dx.sum(axis=0)


def prepare_bprop(workload: Workload, engine: str = "auto") -> TrainFunction:
    """Each call builds a new machine and trainer, so the time includes validation and tracing."""
    x, y = workload.make_data()

    def train_epochs(epochs: int) -> object:
        activation = Softsign if workload.variant == "own activation" else Tanh
        layers = []
        for seed, (n_in, n_out) in enumerate(pairwise(workload.sizes)):
            layers += [Linear(n_in, n_out, rng=seed), activation(n_out)]
        cost = Euclidean()
        if workload.variant == "softmax":
            layers[-1], cost = Bias(workload.sizes[-1]), SoftmaxCE()
        optimiser = SGD(LR, momentum=MOMENTUM if workload.variant == "momentum" else 0)
        trainer = Trainer(
            Regressor(Sequential(*layers), cost, dtype=workload.dtype),
            Adam(LR) if workload.variant == "Adam" else optimiser,
            batch_size=workload.batch_size,
            rng=0,
            engine=engine,
            progress=False,
        )
        return trainer.fit(x, y, epochs).train_loss

    return train_epochs
