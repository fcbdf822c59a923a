"""Helpers that train the same network on the numpy engine and on the compiled one."""

import numpy as np

from bprop import modules as m
from bprop.machines import Regressor
from bprop.trainers import (
    SGD,
    Trainer,
)


def train_network(
    engine, build, optimiser=SGD, *, rows=23, batch=5, epochs=3, dtype=float, **options
):
    """Return the history, flat weights and machine. `build` returns a net, or (net, cost)."""
    machine = Regressor(*np.atleast_1d(np.array(build(), object)), dtype=dtype)
    rng, n_in = np.random.default_rng(1), machine.params()[0].x.shape[1]
    x = rng.standard_normal((rows, n_in))
    y = rng.uniform(0, 1, (rows, options.pop("n_out", 3)))
    clip, shuffle = options.pop("clip", None), options.pop("shuffle", True)
    trainer = Trainer(
        machine, optimiser(), batch_size=batch, rng=0, engine=engine, clip=clip, shuffle=shuffle
    )
    history = trainer.fit(x, y, epochs, **options)
    return history, np.concatenate([param.x.ravel() for param in machine.params()]), machine


def assert_engines_agree(*args, engine="compiled", tolerance=1e-9, **options):
    expected, weights, _ = train_network("numpy", *args, **options)
    history, actual_weights, _ = train_network(engine, *args, **options)
    np.testing.assert_allclose(actual_weights, weights, rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(
        history.train_loss, expected.train_loss, rtol=tolerance, atol=tolerance
    )
    return history


def wrap_layer(layer):
    return m.Sequential(m.Linear(4, 3, rng=0), layer, m.Linear(3, 3, rng=1))
