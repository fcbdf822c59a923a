"""Time user-defined layers in bprop, JAX and PyTorch: python benchmarks/own_layers.py

The models are a GRU with a Python loop over time, and an embedding followed by attention, in
float32 at batch size 32. bprop's time is that of `Trainer.fit`, with tracing but not compilation.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from speed import measure_step_times
from workloads import LR, TrainFunction

from bprop.gradcheck import assert_gradients
from bprop.machines import Regressor
from bprop.modules import Flatten, Linear, Module, Param, Sequential, State
from bprop.trainers import Adam, Trainer

BATCH_SIZE, N_ROWS = 32, 1280
N_IDS, N_TOKENS, SIZE = 100, 16, 32


def make_weights(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape) / shape[0] ** 0.5


def sigmoid(z: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-z))


class CustomGRU(Module):
    """A GRU that maps (batch, time, n_in) to the last hidden state, with two matrices per gate."""

    def __init__(self, n_in: int, n: int) -> None:
        self.w = [Param(make_weights(i, n_in, n)) for i in range(3)]
        self.u = [Param(make_weights(3 + i, n, n)) for i in range(3)]
        self.b = [Param(np.zeros(n)) for _ in range(3)]

    def fprop(self, inp: State, out: State) -> None:
        w, u, b = ([param.x for param in group] for group in (self.w, self.u, self.b))
        h = np.zeros_like(inp.x, shape=(len(inp.x), len(b[0])))
        out.saved.steps = []
        for t in range(inp.x.shape[1]):
            x = inp.x[:, t]
            z = sigmoid(x @ w[0] + h @ u[0] + b[0])
            r = sigmoid(x @ w[1] + h @ u[1] + b[1])
            n = np.tanh(x @ w[2] + (r * h) @ u[2] + b[2])
            out.saved.steps.append((h, z, r, n))
            h = (1 - z) * n + z * h
        out.x = h

    def bprop(self, inp: State, out: State) -> None:
        dh, dx = out.dx, np.zeros_like(inp.x)
        for t, (h, z, r, n) in reversed(list(enumerate(out.saved.steps))):
            dn = dh * (1 - z) * (1 - n**2)
            drh = dn @ self.u[2].x.T
            dz = dh * (h - n) * z * (1 - z)
            dr = drh * h * r * (1 - r)
            for i, (d, state) in enumerate([(dz, h), (dr, h), (dn, r * h)]):
                self.w[i].dx += inp.x[:, t].T @ d
                self.u[i].dx += state.T @ d
                self.b[i].dx += d.sum(axis=0)
                dx[:, t] += d @ self.w[i].x.T
            dh = dh * z + drh * r + dz @ self.u[0].x.T + dr @ self.u[1].x.T
        inp.dx = dx


class CustomEmbedding(Module):
    def __init__(self, n_ids: int, size: int) -> None:
        self.table = Param(make_weights(0, n_ids, size))

    def fprop(self, inp: State, out: State) -> None:
        out.x = self.table.x[inp.x.astype(int)]

    def bprop(self, inp: State, out: State) -> None:
        np.add.at(self.table.dx, inp.x.astype(int), out.dx)
        inp.dx = 0


class CustomAttention(Module):
    """out = inp + softmax(q · kᵀ / √size) · v"""

    def __init__(self, size: int) -> None:
        self.w = [Param(make_weights(1 + i, size, size)) for i in range(3)]

    def fprop(self, inp: State, out: State) -> None:
        q, k, v = (inp.x @ w.x for w in self.w)
        scores = q @ k.transpose(0, 2, 1) / q.shape[2] ** 0.5
        exponentials = np.exp(scores - scores.max(axis=2, keepdims=True))
        p = exponentials / exponentials.sum(axis=2, keepdims=True)
        out.saved.intermediates = q, k, v, p
        out.x = inp.x + p @ v

    def bprop(self, inp: State, out: State) -> None:
        q, k, v, p = out.saved.intermediates
        dp = out.dx @ v.transpose(0, 2, 1)
        ds = p * (dp - (dp * p).sum(axis=2, keepdims=True)) / q.shape[2] ** 0.5
        dx, rows = out.dx, inp.x.reshape(-1, q.shape[2])
        gradients = ds @ k, ds.transpose(0, 2, 1) @ q, p.transpose(0, 2, 1) @ out.dx
        for w, d in zip(self.w, gradients, strict=True):
            w.dx += rows.T @ d.reshape(rows.shape)
            dx = dx + d @ w.x.T
        inp.dx = dx


def build_gru_net() -> Module:
    return Sequential(CustomGRU(4, SIZE), Linear(SIZE, 1, rng=0))


def build_attention_net() -> Module:
    head = Linear(N_TOKENS * SIZE, 1, rng=0)
    return Sequential(CustomEmbedding(N_IDS, SIZE), CustomAttention(SIZE), Flatten(), head)


def apply_gru(lib: Any, params: list[Any], x: Any) -> Any:
    """The same GRU for JAX, with the input projections of all time steps computed in advance."""
    w, u, b, head = params[:3], params[3:6], params[6:9], params[9]
    projections = [(x @ w[i] + b[i]).swapaxes(0, 1) for i in range(3)]

    def apply_cell(h: Any, projection: Any) -> tuple[Any, None]:
        z, r = (lib.sigmoid(projection[i] + h @ u[i]) for i in range(2))
        return (1 - z) * lib.tanh(projection[2] + (r * h) @ u[2]) + z * h, None

    return lib.scan(apply_cell, 0 * projections[0][0], projections)[0] @ head.T


def apply_attention(lib: Any, params: list[Any], ids: Any) -> Any:
    x = params[0][ids]
    q, k, v = (x @ w for w in params[1:4])
    x = x + lib.softmax(q @ k.swapaxes(1, 2) / SIZE**0.5, -1) @ v
    return x.reshape(len(x), -1) @ params[4].T


def prepare_bprop(net: Callable[[], Module], x: np.ndarray, y: np.ndarray) -> TrainFunction:
    def train_epochs(epochs: int) -> object:
        machine = Regressor(net(), dtype=np.float32)
        return Trainer(machine, Adam(LR), engine="compiled", progress=False).fit(x, y, epochs)

    return train_epochs


def prepare_jax(
    model: Callable[..., Any], net: Module, x: np.ndarray, y: np.ndarray
) -> TrainFunction:
    """Use `jit`, and `scan` over time, steps and epochs. The rows are not shuffled."""
    import types

    import jax
    import jax.numpy as jnp

    lib = types.SimpleNamespace(**vars(jax.nn), scan=jax.lax.scan)
    batches = [jnp.asarray(a.reshape(-1, BATCH_SIZE, *a.shape[1:])) for a in (x, y)]
    params, tree_map = [jnp.asarray(param.x, jnp.float32) for param in net.params()], jax.tree.map

    def compute_loss(params: Any, x: Any, y: Any) -> Any:
        return 0.5 * ((model(lib, params, x) - y) ** 2).mean()

    def train_step(state: Any, batch: Any) -> Any:
        params, mean, square, t = state
        value, gradient = jax.value_and_grad(compute_loss)(params, *batch)
        mean = tree_map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
        square = tree_map(lambda s, g: 0.999 * s + 0.001 * g * g, square, gradient)
        step_size, square_scale = LR / (1 - 0.9**t), 1 / (1 - 0.999**t)
        new_params = tree_map(
            lambda p, m, s: p - step_size * m / (jnp.sqrt(s * square_scale) + 1e-8),
            params,
            mean,
            square,
        )
        return (new_params, mean, square, t + 1), value

    def train(state: Any, epochs: Any) -> Any:
        return jax.lax.fori_loop(
            0, epochs, lambda _, s: jax.lax.scan(train_step, s, batches)[0], state
        )

    zeros, compiled = tree_map(jnp.zeros_like, params), jax.jit(train)
    return lambda epochs: jax.block_until_ready(compiled((params, zeros, zeros, 1.0), epochs))


def prepare_pytorch(
    model: Callable[..., Any], net: Module, x: np.ndarray, y: np.ndarray
) -> TrainFunction:
    """The GRU is `torch.nn.GRU`, which is faster than a Python loop."""
    import torch

    params = [
        torch.tensor(param.x, dtype=torch.float32, requires_grad=True) for param in net.params()
    ]
    built_in = torch.nn.GRU(4, SIZE, batch_first=True)
    optimiser = torch.optim.Adam([*params, *built_in.parameters()], LR, fused=True)
    batches = list(
        zip(torch.tensor(x).split(BATCH_SIZE), torch.tensor(y).split(BATCH_SIZE), strict=True)
    )

    def train_epochs(epochs: int) -> object:
        for rows, targets in batches * epochs:
            optimiser.zero_grad()
            out = (
                built_in(rows)[1][0] @ params[-1].T
                if model is apply_gru
                else model(torch, params, rows)
            )
            torch.nn.functional.mse_loss(out, targets).backward()
            optimiser.step()
        return params

    return train_epochs


def main() -> None:
    assert_gradients(CustomGRU(2, 3), (2, 4, 2))
    assert_gradients(CustomAttention(3), (2, 4, 3))
    rng = np.random.default_rng(0)
    y = rng.standard_normal((N_ROWS, 1), np.float32)
    workloads = {
        "own GRU, 4 to 32, 50 steps": (
            build_gru_net,
            apply_gru,
            rng.standard_normal((N_ROWS, 50, 4), np.float32),
        ),
        "own attention, 16 tokens of 32": (
            build_attention_net,
            apply_attention,
            rng.integers(N_IDS, size=(N_ROWS, N_TOKENS)),
        ),
    }
    print("| work | bprop | JAX | PyTorch | ratio |\n" + "| --- " * 5 + "|")
    for name, (net, model, x) in workloads.items():
        runs = [("bprop", prepare_bprop(net, x, y)), ("JAX", prepare_jax(model, net(), x, y))]
        runs.append(("PyTorch", prepare_pytorch(model, net(), x, y)))
        bprop_time, *peers = measure_step_times(
            runs, N_ROWS // BATCH_SIZE, min_seconds=1.0
        ).values()
        times = " | ".join(f"{time:.0f}" for time in (bprop_time, *peers))
        print(
            f"| {name}, batch 32, Adam | {times} | **{min(peers) / bprop_time:.1f}×** |", flush=True
        )


if __name__ == "__main__":
    main()
