"""The RNN, GRU and LSTM layers, with their gates in PyTorch's order.

Each is a `Linear` and a `Bias`, which compute the input term of every gate for all time steps in
one product, followed by a `Recurrent` cell, which adds the recurrent term.
"""

import numpy as np

from ..activations import logistic
from ..linear import Bias, Linear
from ..module import Example, Module, validate_count
from ..sequential import Sequential
from ..state import Array, Seed, Shape, State
from ..variables import Param
from .recurrent import Recurrent
from .select import Select
from .shapes import check_sequences


class RNNCell(Module, stateless=True):
    """out = tanh(inp + weight · state)

    `inp`, `state` and `out` are (batch, size).
    """

    output_range = (-1.0, 1.0)
    _saved_fields = ("weight",)

    def __init__(self, size: int, *, rng: Seed = None) -> None:
        self.weight = Param(np.zeros((size, size)))
        self.forget(rng)

    def fprop(self, inp: State, state: State, out: State) -> None:
        out.x = np.tanh(inp.x + state.x @ self.weight.x.T)

    def bprop(self, inp: State, state: State, out: State) -> None:
        inp.dx = out.dx * (1 - out.x**2)
        state.dx = inp.dx @ self.weight.x
        self.weight.dx += np.dot(inp.dx.T, state.x)

    def bbprop(self, inp: State, state: State, out: State) -> None:
        inp.ddx = out.ddx * (1 - out.x**2) ** 2
        state.ddx = inp.ddx @ self.weight.x**2
        self.weight.ddx += np.dot(inp.ddx.T, state.x**2)


class GRUCell(Module, stateless=True):
    """out = n + z · (state - n), where r, z = sigmoid(a + b) and n = tanh(a + r · (b + bias))

    `inp` is (batch, 3 size), and `state` and `out` are (batch, size). Each of r, z and n uses one
    third of a = inp and of b = weight · state.
    """

    output_range = (-1.0, 1.0)
    _saved_fields = ("weight", "bias")

    def __init__(self, size: int, *, rng: Seed = None) -> None:
        self.weight = Param(np.zeros((3 * size, size)))
        self.bias = Param(np.zeros(size))
        self.forget(rng)

    def fprop(self, inp: State, state: State, out: State) -> None:
        a_r, a_z, a_n = np.split(inp.x, 3, axis=1)
        b_r, b_z, b_n = np.split(state.x @ self.weight.x.T, 3, axis=1)
        r, z = logistic(a_r + b_r), logistic(a_z + b_z)
        recurrent = b_n + self.bias.x
        n = np.tanh(a_n + r * recurrent)
        out.x = n + z * (state.x - n)
        out.saved.gates = r, z, n, recurrent

    def bprop(self, inp: State, state: State, out: State) -> None:
        r, z, n, recurrent = out.saved.gates
        d_n = out.dx * (1 - z) * (1 - n * n)  # gradients are with respect to the pre-activations
        d_z = out.dx * (state.x - n) * z * (1 - z)
        d_recurrent = d_n * r
        d_r = d_recurrent * recurrent * (1 - r)
        d_b = np.concatenate([d_r, d_z, d_recurrent], axis=1)
        inp.dx = np.concatenate([d_r, d_z, d_n], axis=1)
        state.dx = out.dx * z + d_b @ self.weight.x
        self.weight.dx += np.dot(d_b.T, state.x)
        self.bias.dx += d_recurrent.sum(axis=0)

    def bbprop(self, inp: State, state: State, out: State) -> None:
        r, z, n, recurrent = out.saved.gates
        by_n = (1 - z) * (1 - n * n)  # each `by_*` variable is a partial derivative of `out`
        by_z = (state.x - n) * z * (1 - z)
        by_recurrent = by_n * r
        by_r = by_recurrent * recurrent * (1 - r)
        by_b = np.concatenate([by_r, by_z, by_recurrent], axis=1)
        by_state = _compute_state_jacobian(by_b, self.weight.x) + z[:, :, None] * np.eye(z.shape[1])
        ddx = np.tile(out.ddx, 3)
        inp.ddx = ddx * np.concatenate([by_r, by_z, by_n], axis=1) ** 2
        state.ddx = np.einsum("bk,bkj->bj", out.ddx, by_state**2)
        self.weight.ddx += np.dot((ddx * by_b**2).T, state.x**2)
        self.bias.ddx += (out.ddx * by_recurrent**2).sum(axis=0)

    @classmethod
    def example(cls) -> Example:
        return cls(2, rng=0), (3, 6), (3, 2)


class LSTMCell(Module, stateless=True):
    """c' = f · c + i · g and h' = o · tanh(c'), where the gates come from inp + weight · h

    `inp` is (batch, 4 size). `state` is [h, c] and `out` is [h', c'], both (batch, 2 size). The
    gates i, f and o are sigmoids, and g is a tanh.
    """

    _saved_fields = ("weight",)

    def __init__(self, size: int, *, rng: Seed = None) -> None:
        self.weight = Param(np.zeros((4 * size, size)))
        self.forget(rng)

    def fprop(self, inp: State, state: State, out: State) -> None:
        h, c = np.split(state.x, 2, axis=1)
        i, f, g, o = np.split(inp.x + h @ self.weight.x.T, 4, axis=1)
        i, f, g, o = logistic(i), logistic(f), np.tanh(g), logistic(o)
        new_c = f * c + i * g
        tanh_c = np.tanh(new_c)
        out.x = np.concatenate([o * tanh_c, new_c], axis=1)
        out.saved.gates = h, c, i, f, g, o, tanh_c

    def bprop(self, inp: State, state: State, out: State) -> None:
        h, c, i, f, g, o, tanh_c = out.saved.gates
        d_h, d_c = np.split(out.dx, 2, axis=1)
        d_c = d_c + d_h * o * (1 - tanh_c * tanh_c)
        d_i = d_c * g * i * (1 - i)  # gradients are with respect to the pre-activations
        d_f = d_c * c * f * (1 - f)
        d_g = d_c * i * (1 - g * g)
        d_o = d_h * tanh_c * o * (1 - o)
        inp.dx = np.concatenate([d_i, d_f, d_g, d_o], axis=1)
        state.dx = np.concatenate([inp.dx @ self.weight.x, d_c * f], axis=1)
        self.weight.dx += np.dot(inp.dx.T, h)

    def bbprop(self, inp: State, state: State, out: State) -> None:
        h, c, i, f, g, o, tanh_c = out.saved.gates
        dd_h, dd_c = np.split(out.ddx, 2, axis=1)
        h_by_c = o * (1 - tanh_c * tanh_c)  # the derivative of h' with respect to c'
        derivatives = [g * i * (1 - i), c * f * (1 - f), i * (1 - g * g)]
        c_by_inp = np.hstack([*derivatives, np.zeros_like(o)])
        h_by_inp = np.hstack([*(h_by_c * by_gate for by_gate in derivatives), tanh_c * o * (1 - o)])
        inp.ddx = np.tile(dd_h, 4) * h_by_inp**2 + np.tile(dd_c, 4) * c_by_inp**2
        h_by_h = _compute_state_jacobian(h_by_inp, self.weight.x)
        by_h = np.hstack([h_by_h, _compute_state_jacobian(c_by_inp, self.weight.x)])
        dd_previous_h = np.einsum("bk,bkj->bj", out.ddx, by_h**2)
        state.ddx = np.hstack([dd_previous_h, (dd_c + dd_h * h_by_c**2) * f**2])
        self.weight.ddx += np.dot(inp.ddx.T, h**2)

    @classmethod
    def example(cls) -> Example:
        return cls(2, rng=0), (3, 8), (3, 4)


def _compute_state_jacobian(derivatives: Array, weight: Array) -> Array:
    """Return ∂out[k] / ∂state[j] for each sample, from the derivatives of out by the gates."""
    size = weight.shape[1]
    by_gate = derivatives.reshape(len(derivatives), -1, size)
    return np.einsum("bgk,gkj->bkj", by_gate, weight.reshape(-1, size, size))


class _RecurrentLayer(Sequential):
    """The base class of `RNN`, `GRU` and `LSTM`."""

    n_in: int
    _saved_fields = ("n_in",)

    def check_shapes(self, *shapes: Shape) -> None:
        check_sequences(self, shapes[0], self.n_in)

    @property
    def output_range(self) -> tuple[float, float]:
        return -1.0, 1.0


class RNN(_RecurrentLayer, stateless=True):
    """h[t] = tanh(W · inp[t] + bias + U · h[t - 1])

    `inp` is (batch, time, n_in), and `out` is (batch, time, n_hidden), with h for every time step.
    The initial h is zero. The parameters are W, bias and U.
    """

    def __init__(self, n_in: int, n_hidden: int, rng: Seed = None) -> None:
        self.n_in, n, rng = n_in, validate_count("n_hidden", n_hidden), np.random.default_rng(rng)
        super().__init__(Linear(n_in, n, rng), Bias(n), Recurrent(RNNCell(n, rng=rng), n))

    @classmethod
    def example(cls) -> Example:
        return cls(4, 2, rng=0), (3, 5, 4)


class GRU(_RecurrentLayer, stateless=True):
    """h[t] = (1 - z) · n + z · h[t - 1], with the gates of `GRUCell`

    `inp` is (batch, time, n_in), and `out` is (batch, time, n_hidden), with h for every time step.
    The initial h is zero. The parameters are the input weights and the bias of the gates r, z and
    n, then the recurrent weights and bias.
    """

    def __init__(self, n_in: int, n_hidden: int, rng: Seed = None) -> None:
        self.n_in, n, rng = n_in, validate_count("n_hidden", n_hidden), np.random.default_rng(rng)
        super().__init__(Linear(n_in, 3 * n, rng), Bias(3 * n), Recurrent(GRUCell(n, rng=rng), n))

    @classmethod
    def example(cls) -> Example:
        return cls(4, 2, rng=0), (3, 5, 4)


class LSTM(_RecurrentLayer, stateless=True):
    """c[t] = f · c[t - 1] + i · g and h[t] = o · tanh(c[t]), with the gates of `LSTMCell`

    `inp` is (batch, time, n_in), and `out` is (batch, time, n_hidden), with h for every time step.
    The initial h and c are zero. The parameters are the input weights and the bias of the gates i,
    f, g and o, then the recurrent weights.
    """

    def __init__(self, n_in: int, n_hidden: int, rng: Seed = None) -> None:
        self.n_in, n, rng = n_in, validate_count("n_hidden", n_hidden), np.random.default_rng(rng)
        bias = Bias(4 * n)
        # The forget gate's bias is initialised to 1.
        bias.bias = Param(np.repeat([0, 1, 0, 0], n))
        super().__init__(
            Linear(n_in, 4 * n, rng),
            bias,
            Recurrent(LSTMCell(n, rng=rng), 2 * n),
            Select(slice(n), axis=2),
        )

    @classmethod
    def example(cls) -> Example:
        return cls(4, 2, rng=0), (3, 5, 4)
