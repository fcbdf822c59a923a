"""The solution of an assignment, from which bprop generates the handout and the marks.

bprop exercise kit --from own_exercise.py
bprop grade submissions/* --against own_exercise.py --csv marks.csv
"""

from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bprop.gradcheck import assert_gradients
from bprop.modules import Buffer, Module, Param, State

MARKS = {"ReLU": 2, "BatchNorm": {"gradient of inp": 6}}
EPSILON = 1e-5


class ReLU(Module):
    """out = max(inp, 0), on any shape"""

    def fprop(self, inp: State, out: State) -> None:
        out.x = np.maximum(inp.x, 0)

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx * (inp.x > 0)


class BatchNorm(Module):
    """out = gain · (inp - mean) / sqrt(variance + EPSILON) + bias

    inp and out are (batch, size). In training, the mean and the (biased) variance are the batch's,
    and each running statistic moves towards them by the fraction `momentum`. In evaluation, the
    running statistics are used instead.
    """

    def __init__(self, size: int, momentum: float = 0.1) -> None:
        self.momentum = momentum
        self.gain = Param(np.ones(size))
        self.bias = Param(np.zeros(size))
        self.mean = Buffer(np.zeros(size))
        self.variance = Buffer(np.ones(size))

    def fprop(self, inp: State, out: State) -> None:
        if inp.training:
            mean, variance = inp.x.mean(axis=0), inp.x.var(axis=0)
            self.mean.x += self.momentum * (mean - self.mean.x)
            self.variance.x += self.momentum * (variance - self.variance.x)
        else:
            mean, variance = self.mean.x, self.variance.x
        out.saved.deviation = np.sqrt(variance + EPSILON)
        out.saved.z = (inp.x - mean) / out.saved.deviation
        out.x = self.gain.x * out.saved.z + self.bias.x

    def bprop(self, inp: State, out: State) -> None:
        z, dz = out.saved.z, out.dx * self.gain.x
        if inp.training:
            dz = dz - dz.mean(axis=0) - z * (dz * z).mean(axis=0)
        inp.dx = dz / out.saved.deviation
        self.gain.dx += (out.dx * z).sum(axis=0)
        self.bias.dx += out.dx.sum(axis=0)


def extract_windows(x: np.ndarray, width: int) -> np.ndarray:
    return sliding_window_view(x, width, axis=2)


class Conv1D(Module):
    """out[o, t] = bias[o] + Σ weight[o, i, k] · inp[i, t + k], summed over i and k

    inp is (batch, n_in, length) and out is (batch, n_out, length - width + 1).
    """

    def __init__(self, n_in: int, n_out: int, width: int, rng: int | None = None) -> None:
        self.width = width
        self.weight = Param(np.zeros((n_out, n_in, width)))
        self.bias = Param(np.zeros(n_out))
        self.forget(rng)

    def fprop(self, inp: State, out: State) -> None:
        sums = np.einsum("bitk,oik->bot", extract_windows(inp.x, self.width), self.weight.x)
        out.x = sums + self.bias.x[:, None]

    def bprop(self, inp: State, out: State) -> None:
        padded = np.pad(out.dx, [(0, 0), (0, 0), (self.width - 1, self.width - 1)])
        flipped = self.weight.x[:, :, ::-1]
        inp.dx = np.einsum("botk,oik->bit", extract_windows(padded, self.width), flipped)
        self.weight.dx += np.einsum("bot,bitk->oik", out.dx, extract_windows(inp.x, self.width))
        self.bias.dx += out.dx.sum(axis=(0, 2))

    @classmethod
    def example(cls) -> tuple[Self, tuple[int, ...]]:
        return cls(2, 4, 3, rng=0), (5, 2, 8)


class Cell(Module):
    """out = tanh(from_input · inp + from_state · state), one step of a recurrent network

    inp is (batch, n_in); state and out are (batch, n_hidden).
    """

    def __init__(self, n_in: int, n_hidden: int, rng: int | None = None) -> None:
        self.from_input = Param(np.zeros((n_hidden, n_in)))
        self.from_state = Param(np.zeros((n_hidden, n_hidden)))
        self.forget(rng)

    def fprop(self, inp: State, state: State, out: State) -> None:
        out.x = np.tanh(inp.x @ self.from_input.x.T + state.x @ self.from_state.x.T)

    def bprop(self, inp: State, state: State, out: State) -> None:
        delta = out.dx * (1 - out.x**2)
        inp.dx = delta @ self.from_input.x
        state.dx = delta @ self.from_state.x
        self.from_input.dx += delta.T @ inp.x
        self.from_state.dx += delta.T @ state.x

    @classmethod
    def example(cls) -> tuple[Self, tuple[int, ...], tuple[int, ...]]:
        return cls(2, 3, rng=0), (4, 2), (4, 3)


if __name__ == "__main__":
    assert_gradients(*Conv1D.example())
    print("The convolution's gradients are correct.")
