"""The workloads in other libraries. A function returns None for an unsupported workload."""

import ctypes
import ctypes.util
import functools
import tempfile
import warnings
from itertools import pairwise
from typing import Any

import numpy as np
from workloads import LR, MOMENTUM, TrainFunction, Workload


def _initialise_weights(workload: Workload) -> list[tuple[np.ndarray, np.ndarray]]:
    rng, sizes = np.random.default_rng(0), pairwise(workload.sizes)
    layers = [(rng.standard_normal((a, b)) / a**0.5, np.zeros(b)) for a, b in sizes]
    return [(w.astype(workload.dtype), b.astype(workload.dtype)) for w, b in layers]


def prepare_jax(workload: Workload, gather_first: bool = False) -> TrainFunction:
    """Use `jit`, and `scan` over steps and epochs. Compilation and shuffling are not timed.

    The rows are gathered in each step or, with `gather_first`, once per epoch.
    """
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", workload.variant == "float64")
    x, y = map(jnp.asarray, workload.make_data())
    activation = jax.nn.soft_sign if workload.variant == "own activation" else jnp.tanh
    tree_map = jax.tree.map

    def compute_loss(params: Any, x: Any, y: Any) -> Any:
        for weight, bias in params:
            logits = x @ weight + bias
            x = activation(logits)
        if workload.variant == "softmax":
            return -(y * jax.nn.log_softmax(logits)).sum(axis=1).mean()
        return 0.5 * ((x - y) ** 2).sum(axis=1).mean()

    def train_step(state: Any, batch: Any) -> Any:
        params, mean, square, t = state
        batch = batch if isinstance(batch, tuple) else (x[batch], y[batch])
        value, update = jax.value_and_grad(compute_loss)(params, *batch)
        if workload.variant == "momentum":
            update = mean = tree_map(lambda m, g: MOMENTUM * m + g, mean, update)
        if workload.variant == "Adam":
            mean, t = tree_map(lambda m, g: 0.9 * m + 0.1 * g, mean, update), t + 1
            square = tree_map(lambda s, g: 0.999 * s + 0.001 * g * g, square, update)
            mean_scale, square_scale = 1 / (1 - 0.9**t), 1 / (1 - 0.999**t)
            update = tree_map(
                lambda m, s: m * mean_scale / (jnp.sqrt(s * square_scale) + 1e-8), mean, square
            )
        return (tree_map(lambda p, c: p - LR * c, params, update), mean, square, t), value

    def train_epoch(state: Any, order: Any) -> Any:
        if workload.steps_per_epoch == 1:  # a full batch needs no shuffling
            return train_step(state, (x, y))
        state, values = jax.lax.scan(
            train_step, state, (x[order], y[order]) if gather_first else order
        )
        return state, values.mean()

    @functools.cache
    def make_row_orders(epochs: int) -> Any:
        rows = np.tile(
            np.arange(workload.n_rows if workload.steps_per_epoch > 1 else 1, dtype=np.int32),
            (epochs, 1),
        )
        shuffled = np.random.default_rng(0).permuted(rows, axis=1)
        return jnp.asarray(shuffled.reshape(epochs, workload.steps_per_epoch, -1))

    params = tree_map(jnp.asarray, _initialise_weights(workload))
    zeros = tree_map(jnp.zeros_like, params)
    moments = {"momentum": (zeros, None), "Adam": (zeros, zeros)}.get(
        workload.variant, (None, None)
    )
    train = jax.jit(lambda state, orders: jax.lax.scan(train_epoch, state, orders))
    state = params, *moments, jnp.zeros((), workload.dtype)
    return lambda epochs: jax.block_until_ready(train(state, make_row_orders(epochs)))


def prepare_pytorch(workload: Workload) -> TrainFunction:
    import torch
    from torch import nn

    x, y = map(torch.from_numpy, workload.make_data())
    activation = nn.Softsign if workload.variant == "own activation" else nn.Tanh
    layers = [
        layer for a, b in pairwise(workload.sizes) for layer in (nn.Linear(a, b), activation())
    ]
    net = nn.Sequential(*layers[: -1 if workload.variant == "softmax" else None]).to(x.dtype)
    cost = nn.CrossEntropyLoss() if workload.variant == "softmax" else nn.MSELoss()
    optimiser = torch.optim.SGD(net.parameters(), LR, MOMENTUM * (workload.variant == "momentum"))
    if workload.variant == "Adam":
        optimiser = torch.optim.Adam(net.parameters(), LR, fused=True)

    def train_epochs(epochs: int) -> object:
        total_loss = 0.0
        for _ in range(epochs):
            for rows in torch.randperm(workload.n_rows).split(workload.batch_size):
                optimiser.zero_grad()
                loss = cost(net(x[rows]), y[rows])
                loss.backward()
                optimiser.step()
                total_loss += loss.item()
        return total_loss

    return train_epochs


def prepare_sklearn(workload: Workload) -> TrainFunction | None:
    """scikit-learn's output layer has no tanh, so it computes slightly less than the others."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    if workload.variant == "own activation":
        return None
    x, y = workload.make_data()
    y = y[:, 0] if y.shape[1] == 1 else y.argmax(axis=1) if workload.variant == "softmax" else y

    def train_epochs(epochs: int) -> object:
        model = (MLPClassifier if workload.variant == "softmax" else MLPRegressor)(
            hidden_layer_sizes=workload.sizes[1:-1],
            activation="tanh",
            solver="adam" if workload.variant == "Adam" else "sgd",
            alpha=0,
            batch_size=workload.batch_size,
            learning_rate_init=LR,
            momentum=MOMENTUM * (workload.variant == "momentum"),
            nesterovs_momentum=False,
            max_iter=epochs,
            n_iter_no_change=epochs,
        )
        with warnings.catch_warnings(action="ignore"):
            return model.fit(x, y)

    return train_epochs


def prepare_fann(workload: Workload) -> TrainFunction | None:
    """Call FANN (Debian's libfann-dev). It has batch size 1 or full batch, and no shuffling."""
    path = ctypes.util.find_library("doublefann" if workload.variant == "float64" else "floatfann")
    is_supported = workload.batch_size == 1 or (
        workload.steps_per_epoch == 1 and workload.variant != "momentum"
    )
    if not path or not is_supported or workload.variant in ("Adam", "softmax"):
        return None
    lib, pointer = ctypes.CDLL(path), ctypes.c_void_p
    lib.fann_create_standard_array.restype = lib.fann_read_train_from_file.restype = pointer
    sizes = (ctypes.c_uint * len(workload.sizes))(*workload.sizes)
    net = pointer(lib.fann_create_standard_array(len(sizes), sizes))
    with tempfile.NamedTemporaryFile("w") as file:
        header = f"{workload.n_rows} {workload.sizes[0]} {workload.sizes[-1]}"
        np.savetxt(file.name, np.hstack(workload.make_data()), "%.6f", header=header, comments="")
        data = pointer(lib.fann_read_train_from_file(file.name.encode()))
    activation = 11 if workload.variant == "own activation" else 5  # symmetric Elliott, or tanh
    lib.fann_set_activation_function_hidden(net, activation)
    lib.fann_set_activation_function_output(net, activation)
    lib.fann_set_training_algorithm(net, int(workload.batch_size > 1))
    lib.fann_set_train_error_function(
        net, 0
    )  # selects the linear error function, which gives a squared error
    lib.fann_set_learning_rate(net, ctypes.c_float(LR))
    lib.fann_set_learning_momentum(net, ctypes.c_float(MOMENTUM * (workload.variant == "momentum")))
    return lambda epochs: [lib.fann_train_epoch(net, data) for _ in range(epochs)]


def prepare_numpy(workload: Workload) -> TrainFunction | None:
    """A hand-written numpy training loop, with no framework."""
    if workload.variant:
        return None
    (x, y), layers, rng = (
        workload.make_data(),
        _initialise_weights(workload),
        np.random.default_rng(0),
    )

    def train_epochs(epochs: int) -> object:
        total_loss = 0.0
        for _ in range(epochs):
            for rows in rng.permutation(workload.n_rows).reshape(-1, workload.batch_size):
                activations = [x[rows]]
                for weight, bias in layers:
                    activations.append(np.tanh(activations[-1] @ weight + bias))
                error = activations[-1] - y[rows]
                total_loss += 0.5 * (error**2).sum()
                error = error / workload.batch_size
                for i, (weight, bias) in reversed(list(enumerate(layers))):
                    delta = error * (1 - activations[i + 1] ** 2)
                    if i:
                        error = delta @ weight.T
                    weight -= LR * np.dot(activations[i].T, delta)
                    bias -= LR * delta.sum(axis=0)
        return total_loss

    return train_epochs
