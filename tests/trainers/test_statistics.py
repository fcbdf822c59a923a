"""Tests of module state other than weights: buffers and ordinary attributes."""

import collections
import threading

import numpy as np
import pytest
from both_engines import assert_engines_agree, train_network, wrap_layer
from threadpoolctl import threadpool_info, threadpool_limits

from bprop import modules as m
from bprop.machines import Regressor
from bprop.trainers import SGD, Adam, DivergenceError, EarlyStopping, Trainer

pytestmark = pytest.mark.filterwarnings("ignore:training in numpy")
Statistics = collections.namedtuple("Box", "mean")


def write_in_place(self, mean):
    self.stored[...] = mean


# The functions that create, read and write a module's running mean.
ACCESSORS = {
    "Buffer": (m.Buffer, lambda s: s.stored.x, lambda s, v: setattr(s.stored, "x", v)),
    "State": (m.State, lambda s: s.stored.x[0], lambda s, v: setattr(s.stored, "x", v)),
    "array": (np.array, lambda s: s.stored, lambda s, v: setattr(s, "stored", v)),
    "in place": (np.array, lambda s: s.stored, write_in_place),
    "dict": (
        lambda v: {"mean": v},
        lambda s: s.stored["mean"],
        lambda s, v: s.stored.update(mean=v),
    ),
    "tuple": (
        Statistics,
        lambda s: s.stored.mean,
        lambda s, v: setattr(s, "stored", Statistics(v)),
    ),
    "float": (
        lambda v: 0.0,
        lambda s: s.stored,
        lambda s, v: setattr(s, "stored", float(v.mean())),
    ),
}


class Centre(m.Identity):
    def __init__(self, storage):
        factory, self.read, self.write = ACCESSORS[storage]
        self.stored = factory(np.zeros(3))

    def fprop(self, inp, out):
        if inp.training:
            self.write(self, 0.9 * self.read(self) + 0.1 * inp.x.mean(axis=0))
        out.x = inp.x - self.read(self)


class Counting(m.Identity):
    def __init__(self):
        self.mean, self.steps = m.Buffer(np.zeros(3)), m.Buffer(0)

    def fprop(self, inp, out):
        if inp.training:
            self.steps.x += 1
            self.mean.x = self.mean.x + (inp.x.mean(axis=0) - self.mean.x) / self.steps.x
        out.x = inp.x - self.mean.x


def test_buffers_are_updated_by_compiled_steps():
    assert_engines_agree(lambda: wrap_layer(Counting()))
    layer = train_network("compiled", lambda: wrap_layer(Counting()))[2].net[1]
    assert layer.steps.x == 15
    assert list(layer.named_buffers()) == ["mean", "steps"]
    assert layer.params() == []
    layer.forget()
    assert layer.steps.x == 0


@pytest.mark.parametrize("storage", ACCESSORS)
def test_statistics_are_restored_with_the_best_epoch(storage):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 4)) + 2, rng.normal(size=(60, 3))
    machine, validation = Regressor(wrap_layer(Centre(storage))), (x[30:], y[30:])
    history = Trainer(machine, Adam(0.05), batch_size=8, rng=0).fit(
        x[:30], y[:30], 60, validation=validation, stop=EarlyStopping(patience=9)
    )
    assert history.best_epoch < history.epochs
    assert machine.evaluate(*validation).loss == pytest.approx(
        min(history.validation_loss), rel=1e-12
    )


def test_restoring_best_epoch_preserves_settings_and_logs():
    layer = m.Dropout(0.0)
    layer.log = []

    def callback(trainer, history):
        layer.rate = history.epochs / 100
        layer.log.append(np.ones(1))

    stop = EarlyStopping(patience=3, metric=lambda machine: 1.0)
    history = train_network(
        "auto", lambda: wrap_layer(layer), epochs=9, callbacks=callback, stop=stop
    )[0]
    assert (history.best_epoch, layer.rate, len(layer.log)) == (1, 0.04, 4)


@pytest.mark.parametrize("factory", [Counting, *(lambda k=k: Centre(k) for k in ACCESSORS)])
def test_statistics_are_rolled_back_on_divergence(factory):
    x = np.random.default_rng(0).normal(size=(20, 4))
    diverging, stopped = (
        Trainer(Regressor(wrap_layer(factory())), SGD(1.5), rng=0) for _ in range(2)
    )
    with pytest.raises(DivergenceError) as caught:
        diverging.fit(x, x[:, :3], 500)
    stopped.fit(x, x[:, :3], caught.value.history.epochs)
    np.testing.assert_array_equal(diverging.machine.outputs(x), stopped.machine.outputs(x))


def test_concurrent_fits_preserve_blas_thread_count():
    x = np.random.default_rng(0).normal(size=(8, 150))

    def fit():
        for _ in range(5):
            Trainer(Regressor(m.Linear(150, 150))).fit(x, x, 2, validation=(x, x))

    with threadpool_limits(2):
        before = threadpool_info()
        threads = [threading.Thread(target=fit) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert threadpool_info() == before
