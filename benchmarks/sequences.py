"""Time LSTMs, BatchNorm and an embedding in bprop, JAX and PyTorch.

    python benchmarks/sequences.py [WORD ...]

Prints µs per step of SGD in float32, the best of three runs. Each network ends in a dense layer and
a softmax over two classes. Each WORD is a regex that selects jobs by name. `--lengths` measures
time and memory against sequence length instead. Needs `pip install -e . --group peers`.
"""

import argparse
import functools
import re
import tracemalloc
from dataclasses import dataclass
from typing import Any

import numpy as np
from speed import measure_step_times, time_epochs
from workloads import LR, TrainFunction

from bprop import modules as m
from bprop.machines import Classifier
from bprop.trainers import SGD, Trainer


@dataclass(frozen=True)
class Job:
    """For an embedding, `n_in` is the number of ids, and `length` the ids per sample."""

    layer_type: str
    n_in: int
    size: int
    batch_size: int
    length: int = 1
    steps_per_epoch: int = 100

    @property
    def name(self) -> str:
        length = f", length {self.length}" * (self.length > 1)
        return f"{self.layer_type} {self.n_in} to {self.size}{length}, batch {self.batch_size}"

    @property
    def n_features(self) -> int:
        """The input size of the last layer."""
        return self.size * self.length if self.layer_type == "look-up" else self.size

    def make_data(self) -> tuple[np.ndarray, np.ndarray]:
        rng, rows = np.random.default_rng(0), self.steps_per_epoch * self.batch_size
        if self.layer_type == "look-up":
            ids = rng.integers(self.n_in, size=(rows, self.length))
            return ids, ids[:, 0] % 2
        shape = (rows, self.length, self.n_in) if self.layer_type == "LSTM" else (rows, self.n_in)
        x = rng.standard_normal(shape, np.float32)
        return x, (x.reshape(rows, -1)[:, -1] > 0).astype(int)


JOBS = [
    Job("LSTM", 16, 32, batch_size=1, length=20, steps_per_epoch=1000),
    Job("LSTM", 16, 32, batch_size=16, length=20),
    Job("LSTM", 16, 64, batch_size=32, length=50, steps_per_epoch=25),
    Job("BatchNorm", 20, 64, batch_size=32),
    Job("look-up", 10_000, 32, batch_size=32, length=4),
]


def prepare_bprop(job: Job, engine: str = "compiled") -> TrainFunction:
    """Each call is a `fit`, so the time includes input validation and tracing."""
    if job.layer_type == "LSTM":
        layers = [m.LSTM(job.n_in, job.size, rng=0), m.Select(-1)]
    elif job.layer_type == "BatchNorm":
        layers = [m.Linear(job.n_in, job.size, rng=0), m.BatchNorm(job.size), m.ReLU()]
    else:
        layers = [m.Embedding(job.n_in, job.size, rng=0), m.Flatten()]
    net = m.Sequential(*layers, m.Linear(job.n_features, 2, rng=1), m.Bias(2))
    machine = Classifier(net, m.SoftmaxCE(), dtype=np.float32)
    trainer = Trainer(
        machine, SGD(LR), batch_size=job.batch_size, rng=0, engine=engine, progress=False
    )
    return functools.partial(trainer.fit, *job.make_data())


def prepare_pytorch(job: Job, sparse: bool = False) -> TrainFunction | None:
    """Use PyTorch's built-in layers. With `sparse`, the embedding has sparse gradients."""
    import torch
    from torch import nn

    if job.layer_type == "LSTM":
        body = nn.LSTM(job.n_in, job.size, batch_first=True)
    elif job.layer_type == "BatchNorm":
        dense = nn.Linear(job.n_in, job.size, bias=False)
        body = nn.Sequential(dense, nn.BatchNorm1d(job.size), nn.ReLU())
    else:
        body = nn.Sequential(nn.Embedding(job.n_in, job.size, sparse=sparse), nn.Flatten())
    head = nn.Linear(job.n_features, 2)
    optimiser = torch.optim.SGD([*body.parameters(), *head.parameters()], LR)
    x, y = map(torch.from_numpy, job.make_data())

    def train_epochs(epochs: int) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).split(job.batch_size):
                optimiser.zero_grad()
                features = body(x[rows])[1][0][0] if job.layer_type == "LSTM" else body(x[rows])
                nn.functional.cross_entropy(head(features), y[rows]).backward()
                optimiser.step()

    return None if sparse and job.layer_type != "look-up" else train_epochs


def prepare_jax(job: Job, project_first: bool = False, unroll: int = 1) -> TrainFunction | None:
    """Use `jit`, and `scan` over time and steps. Compilation and shuffling are not timed.

    `project_first` moves the LSTM's input projection out of the loop, and `unroll` unrolls the
    loop. The embedding updates only the rows that it read.
    """
    import jax
    import jax.numpy as jnp

    if job.layer_type != "LSTM" and (project_first or unroll > 1):
        return None
    x, y = map(jnp.asarray, job.make_data())
    rng, n = np.random.default_rng(0), job.size

    def make_weights(n_in: int, n_out: int) -> Any:
        return jnp.asarray(rng.standard_normal((n_in, n_out), np.float32) / n_in**0.5)

    def apply_lstm(params: Any, x: Any, buffers: Any) -> Any:
        def apply_cell(state: Any, inp: Any) -> Any:
            h, c = state
            if project_first:
                z = inp + h @ params["weight"][job.n_in :]
            else:
                z = jnp.concatenate([inp, h], axis=1) @ params["weight"] + params["bias"]
            i, f, g, o = jnp.split(z, 4, axis=1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        x, zeros = x.swapaxes(0, 1), jnp.zeros((job.batch_size, n))
        x = x @ params["weight"][: job.n_in] + params["bias"] if project_first else x
        return jax.lax.scan(apply_cell, (zeros, zeros), x, unroll=unroll)[0][0], buffers

    def apply_batch_norm(params: Any, x: Any, buffers: Any) -> Any:
        z = x @ params["weight"]
        mean, variance = z.mean(axis=0), z.var(axis=0)
        z = (z - mean) * jax.lax.rsqrt(variance + 1e-5)
        buffers = 0.9 * buffers + 0.1 * jnp.stack(
            [mean, variance * job.batch_size / (job.batch_size - 1)]
        )
        return jax.nn.relu(z * params["gain"] + params["bias"]), buffers

    def apply_embedding(params: Any, vectors: Any, buffers: Any) -> Any:
        return vectors.reshape(job.batch_size, -1), buffers

    if job.layer_type == "LSTM":
        body, buffers = apply_lstm, None
        params = {"weight": make_weights(job.n_in + n, 4 * n), "bias": jnp.zeros(4 * n)}
    elif job.layer_type == "BatchNorm":
        body, buffers = apply_batch_norm, jnp.ones((2, n))
        params = {"weight": make_weights(job.n_in, n), "gain": jnp.ones(n), "bias": jnp.zeros(n)}
    else:
        body, buffers, params = apply_embedding, make_weights(job.n_in, n) * job.n_in**0.5, {}
    params |= {"head": make_weights(job.n_features, 2), "offset": jnp.zeros(2)}

    def compute_loss(params: Any, x: Any, labels: Any, buffers: Any) -> Any:
        features, buffers = body(params, x, buffers)
        log_p = jax.nn.log_softmax(features @ params["head"] + params["offset"])
        return -(jax.nn.one_hot(labels, 2) * log_p).sum(axis=1).mean(), buffers

    def train_step(state: Any, rows: Any) -> Any:
        params, buffers = state
        inp = buffers[x[rows]] if body is apply_embedding else x[rows]
        gradients = jax.value_and_grad(compute_loss, (0, 1), has_aux=True)
        (value, buffers), (param_gradients, d_inp) = gradients(params, inp, y[rows], buffers)
        if body is apply_embedding:  # otherwise d_inp is unused, and XLA eliminates it
            buffers = buffers.at[x[rows]].add(-LR * d_inp)
        return (jax.tree.map(lambda w, g: w - LR * g, params, param_gradients), buffers), value

    @functools.cache
    def make_row_orders(epochs: int) -> Any:
        rows = np.tile(np.arange(len(x), dtype=np.int32), (epochs, 1))
        return jnp.asarray(rng.permuted(rows, axis=1).reshape(-1, job.batch_size))

    train = jax.jit(lambda state, orders: jax.lax.scan(train_step, state, orders))
    return lambda epochs: jax.block_until_ready(train((params, buffers), make_row_orders(epochs)))


IMPLEMENTATIONS = {
    "bprop": [prepare_bprop],
    "JAX": [
        functools.partial(prepare_jax, project_first=project_first, unroll=unroll)
        for project_first in (False, True)
        for unroll in (1, 5)
    ],
    "PyTorch": [prepare_pytorch, functools.partial(prepare_pytorch, sparse=True)],
    "numpy engine": [functools.partial(prepare_bprop, engine="numpy")],
}


def compare_libraries(jobs: list[Job], min_seconds: float) -> None:
    print(
        "| job | "
        + " | ".join(IMPLEMENTATIONS)
        + " | ratio |\n|"
        + " --- |" * (len(IMPLEMENTATIONS) + 2)
    )
    for job in jobs:
        runs = [
            (name, factory(job))
            for name, factories in IMPLEMENTATIONS.items()
            for factory in factories
        ]
        times = measure_step_times(
            [(name, run) for name, run in runs if run], job.steps_per_epoch, min_seconds
        )
        cells = " | ".join(f"{value:.1f}" for value in times.values())
        ratio = min(times["JAX"], times["PyTorch"]) / times["bprop"]
        print(f"| {job.name} | {cells} | **{ratio:.1f}×** |", flush=True)


def measure_length_scaling() -> None:
    """The memory figure is the peak of Python's and numpy's allocations during a fit."""
    print("| length | a first fit, s | µs per step and position | MB |\n|" + " --- |" * 4)
    for length in 20, 200, 500, 1000, 2000:
        job = Job("LSTM", 16, 32, batch_size=16, length=length, steps_per_epoch=10)
        run, epochs = prepare_bprop(job), 40_000 // length
        first_fit_seconds = time_epochs(run, 1)
        step = (time_epochs(run, 1 + epochs) - time_epochs(run, 1)) / (epochs * job.steps_per_epoch)
        run = prepare_bprop(job)
        tracemalloc.start()
        run(1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"| {length} | {first_fit_seconds:.2f} | {step / length * 1e6:.2f} | {peak / 1e6:.0f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--seconds", type=float, default=1.0, help="the minimum duration of a run")
    parser.add_argument("--lengths", action="store_true")
    args = parser.parse_args()
    if args.lengths:
        measure_length_scaling()
    else:
        selected_jobs = [
            job for job in JOBS if any(re.search(pattern, job.name) for pattern in args.words)
        ]
        compare_libraries(selected_jobs, args.seconds)


if __name__ == "__main__":
    main()
