"""The compiled engine never changes a result beyond rounding."""

import gc
import signal
import threading

import numpy as np
import pytest
from both_engines import assert_engines_agree, train_network, wrap_layer
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

from bprop import modules as m
from bprop._common.threads import get_thread_limit
from bprop.engine import autotuner
from bprop.engine.workspace import Workspace
from bprop.machines import Regressor
from bprop.trainers import (
    SGD,
    Adam,
    Cosine,
    DiagonalLM,
    DivergenceError,
    Rprop,
    Trainer,
)

BLOCKS = [
    lambda n, rng: m.Tanh(n),
    lambda n, rng: m.Sigmoid(n, gain=1.5),
    lambda n, rng: m.Sequential(m.Bias(n), m.StdSigmoid()),
    lambda n, rng: m.Sequential(m.Bias(n), m.LeakyReLU(0.1)),
    lambda n, rng: m.ReLU(),
    lambda n, rng: m.Softmax(),
    lambda n, rng: m.Dropout(0.3),
    lambda n, rng: m.Residual(m.NNLayer(n, n, rng)),
    lambda n, rng: m.Sequential(tied := m.NNLayer(n, n, rng), tied),
    lambda n, rng: m.Sum(tied := m.Linear(n, n, rng), m.Sequential(m.Tanh(n), tied)),
    lambda n, rng: m.Sequential(m.Concat(m.Identity(), m.Tanh(n)), m.Linear(2 * n, n, rng)),
    lambda n, rng: m.Sequential(m.RBF(n, n, rng=rng), m.Flatten(), m.Sigmoid(n, gain=0.1)),
    lambda n, rng: m.Sequential(m.LogAdd(), m.Linear(1, n, rng)),
    lambda n, rng: m.NNLayer(n, n, rng).freeze(),
]
OPTIMISERS = [
    lambda: SGD(0.003),
    lambda: SGD(Cosine(0.001, 3), momentum=0.9, weight_decay=0.01),
    lambda: SGD(0.002, momentum=0.5, nesterov=True),
    lambda: Adam(0.003, eps=1e-4, weight_decay=0.01),
    lambda: Adam(0.003, eps=1e-4, weight_decay=0.1, decoupled=True),
    lambda: DiagonalLM(0.001, damping=0.5),
]
COSTS = [m.Euclidean, m.SoftmaxCE, m.BinaryCE, m.Absolute, m.Huber]
SIZES = st.sampled_from([1, 2, 3, 7, 16, 21, 40])


@settings(max_examples=120)
@given(
    sizes=st.tuples(SIZES, SIZES, SIZES),
    blocks=st.lists(st.sampled_from(BLOCKS), max_size=3),
    cost=st.sampled_from(COSTS),
    optimiser=st.sampled_from(OPTIMISERS),
    batch=st.sampled_from([1, 2, 10, 17, 36, None]),
    shuffle=st.booleans(),
    clip=st.sampled_from([None, 0.5]),
    is_weighted=st.booleans(),
)
def test_random_networks_match_numpy(
    sizes, blocks, cost, optimiser, is_weighted, batch, shuffle, clip
):
    n_in, n, n_out = sizes

    def build_network():
        rng = np.random.default_rng(0)
        middle = [block(n, rng) for block in blocks]
        return m.Sequential(m.Linear(n_in, n, rng), *middle, m.Linear(n, n_out, rng)), cost()

    options = {
        "rows": 37,
        "n_out": n_out,
        "batch": batch,
        "shuffle": shuffle,
        "clip": clip,
        "epochs": 2,
    }
    weights = np.linspace(0, 2, 37) if is_weighted else None
    history = assert_engines_agree(
        build_network, optimiser, sample_weight=weights, tolerance=1e-7, **options
    )
    assert history.engine == "compiled"


@given(sizes=st.tuples(SIZES, SIZES, SIZES), batch=SIZES, optimiser=st.sampled_from(OPTIMISERS))
def test_float32_matches_numpy(sizes, batch, optimiser):
    options = {"n_out": sizes[2], "batch": batch, "dtype": np.float32, "tolerance": 2e-4}
    assert_engines_agree(lambda: m.NN2Layer(*sizes, rng=0), optimiser, **options)


def test_rprop_and_noise_match_numpy():
    assert_engines_agree(lambda: wrap_layer(m.Tanh(3)), Rprop, batch=None, epochs=20)
    assert_engines_agree(lambda: wrap_layer(m.GaussianNoise(0.3)))
    assert_engines_agree(lambda: wrap_layer(m.Sequential(m.GaussianNoise(0.3), m.Dropout(0.2))))


class TransposedLinear(m.Module):
    """A linear layer that stores its weights as (inputs, outputs)."""

    def __init__(self, n_in, n_out):
        self.weight = m.Param(m.Linear(n_in, n_out, rng=0).weight.x.T)

    def fprop(self, inp, out):
        out.x = inp.x @ self.weight.x

    def bprop(self, inp, out):
        inp.dx = out.dx @ self.weight.x.T
        self.weight.dx += inp.x.T @ out.dx


@pytest.mark.parametrize(
    "first", [lambda: m.Linear(75, 75, rng=0), lambda: TransposedLinear(75, 75)]
)
@pytest.mark.parametrize("settings", [{}, {"momentum": 0.9}, {"weight_decay": 0.1}])
@pytest.mark.parametrize("rows", [1, 16, 37])
def test_lookahead_on_wide_first_layer_matches_numpy(first, settings, rows, monkeypatch):
    def build_network():
        return m.Sequential(first(), m.Tanh(75), m.Dropout(0.1), m.Linear(75, 3, rng=1))

    args, options = (
        (build_network, lambda: SGD(Cosine(0.003, 4), **settings)),
        {"rows": rows, "batch": 1},
    )
    assert_engines_agree(*args, **options)
    assert_engines_agree(*args, **options, shuffle=False, dtype=np.float32, tolerance=1e-4)
    batched_weights = train_network("compiled", *args, **options)[1]
    monkeypatch.setattr(autotuner, "_CYCLES_PER_CALL", 1)
    per_epoch_weights = train_network("compiled", *args, **options, callbacks=lambda *_: None)[1]
    np.testing.assert_array_equal(per_epoch_weights, batched_weights)


@pytest.mark.parametrize("batch", [1, 5, 32])
@pytest.mark.parametrize("pool", [lambda: m.Subsample(3), m.MaxPool2D])
def test_convolution_and_pooling_match_numpy(pool, batch):
    x, results = np.random.default_rng(0).standard_normal((37, 2, 7, 6)), []
    for engine in "numpy", "compiled":
        first = m.Conv2D(2, 3, 3, padding=1, table=[(0, 0), (1, 0), (0, 1), (1, 2)], rng=0)
        last = m.Conv2D(3, 2, 2, padding=(1, 0), stride=(2, 1), rng=1)
        machine = Regressor(m.Sequential(first, m.StdSigmoid(), pool(), last, m.Flatten()))
        Trainer(machine, batch_size=batch, rng=0, engine=engine).fit(x, x.reshape(37, -1)[:, :8], 2)
        results.append(machine.predict(x))
    np.testing.assert_allclose(*results, atol=1e-12)


def test_large_network_matches_numpy_for_any_thread_count():
    args = lambda: m.NN2Layer(300, 210, 3, rng=0), lambda: Adam(eps=1e-4)
    options = {"rows": 300, "batch": 128}
    assert_engines_agree(*args, **options)
    with threadpool_limits(1):
        single_thread_weights = train_network("compiled", *args, **options)[1]
    with threadpool_limits(2):
        np.testing.assert_array_equal(
            train_network("compiled", *args, **options)[1], single_thread_weights
        )


@pytest.mark.parametrize(
    "change",
    [
        lambda t: setattr(t.optimiser, "lr", 0.1),
        lambda t: setattr(t.optimiser, "momentum", 0.5),
        lambda t: setattr(t.machine.net[1], "gain", 3.0),
        lambda t: setattr(t, "batch_size", 2),
        lambda t: setattr(t, "optimiser", Adam()),
        lambda t: t.machine.net[0].freeze(),
        lambda t: t.machine.net.forget(5),
    ],
)
def test_mutation_between_epochs_affects_training_as_in_numpy(change):
    def build_network():
        return wrap_layer(m.Sigmoid(3))

    def callback(trainer, history):
        if history.epochs == 1:
            change(trainer)

    assert_engines_agree(build_network, callbacks=callback)
    changed = train_network("compiled", build_network, callbacks=callback)[1]
    assert not np.allclose(changed, train_network("compiled", build_network)[1])


def test_results_are_independent_of_epochs_per_call():
    def build_network():
        return wrap_layer(m.Dropout(0.2))

    batched_weights = train_network("compiled", build_network, Adam, epochs=7)[1]
    per_epoch_weights = train_network(
        "compiled", build_network, Adam, epochs=7, callbacks=lambda *_: None
    )[1]
    np.testing.assert_array_equal(per_epoch_weights, batched_weights)


def test_consecutive_fits_equal_one_uninterrupted_fit():
    x, weights = np.random.default_rng(0).standard_normal((23, 4)), []
    for lengths in [40], [1, 2, 37]:
        trainer = Trainer(Regressor(wrap_layer(m.Dropout(0.2))), Adam(), batch_size=5, rng=0)
        assert {trainer.fit(x, x[:, :3], epochs).engine for epochs in lengths} == {"compiled"}
        weights.append(trainer.machine.net[0].weight.x)
    np.testing.assert_array_equal(*weights)


def test_engines_detect_divergence_in_same_epoch():
    messages = []
    for engine in "numpy", "compiled":
        with pytest.raises(DivergenceError) as caught:
            train_network(
                engine, lambda: m.Linear(4, 3, rng=0), lambda: SGD(2.5), batch=None, epochs=500
            )
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert "epoch 1:" not in messages[0]


@pytest.mark.usefixtures("ctrl_c")
def test_sigint_stops_compiled_fit_and_training_can_resume():
    x = np.random.default_rng(0).standard_normal((500, 40))
    trainer = Trainer(Regressor(m.NN2Layer(40, 300, 40, rng=0)), batch_size=100, engine="compiled")
    first = trainer.fit(x, np.tanh(x), 1).train_loss[0]
    gc.collect()  # Python ignores an interrupt that is raised in a finaliser
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(x, np.tanh(x), 10**6)
    assert trainer.history.stop_reason == "interrupted"
    assert trainer.fit(x, np.tanh(x), 1).train_loss[0] < first


def test_a_large_network_trains_on_threads_although_it_is_verified_on_one(monkeypatch):
    thread_counts, run_program = set(), Workspace.run_program

    def record_thread_count(workspace, thread_count, *arguments):
        thread_counts.add(thread_count)
        return run_program(workspace, thread_count, *arguments)

    monkeypatch.setattr(Workspace, "run_program", record_thread_count)
    x = np.random.default_rng(0).standard_normal((256, 300))
    Trainer(Regressor(m.NN2Layer(300, 210, 3, rng=0)), batch_size=128).fit(x, x[:, :3], 1)
    assert max(thread_counts) == get_thread_limit()
