"""`fit`, `step` and `predict` share one JIT, and follow the same rules."""

import contextlib
import dataclasses
import functools
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bprop import modules as m
from bprop.jit.guard_set import GuardSet
from bprop.machines import Classifier, OneHot, Regressor
from bprop.trainers import SGD, Adam, Trainer

X = np.random.default_rng(0).normal(size=(22, 3))


class Base(m.Module):
    def bprop(self, inp, out):
        inp.dx = out.dx


class AssignsMask(m.Module):
    def fprop(self, inp, out):
        self.mask = inp.x > 0
        out.x = inp.x * 2 * self.mask

    def bprop(self, inp, out):
        inp.dx = out.dx * 2 * self.mask

    def read(self):
        return self.mask


@dataclasses.dataclass
class Cache:
    values: tuple
    size: int


class AssignsObject(Base):
    def fprop(self, inp, out):
        self.cache = Cache((inp.x.sum(), inp.x.argmax(axis=1)), len(inp.x))
        out.x = inp.x

    def read(self):
        return np.append(self.cache.values[1], self.cache.size) * self.cache.values[0]


class UpdatesDictionary(Base):
    def __init__(self):
        self.cache = {"square": np.zeros(3), "gain": 2.0}

    def fprop(self, inp, out):
        self.cache["square"] = inp.x**2 * self.cache["gain"]
        out.x = inp.x

    def read(self):
        return self.cache["square"]


class ReusesState(m.Module):
    def __init__(self):
        self.inner, self.hidden = m.NNLayer(3, 3, rng=0), m.State()

    def fprop(self, inp, out):
        self.inner.fprop(inp, self.hidden)
        out.x = self.hidden.x

    def bprop(self, inp, out):
        self.hidden.dx = out.dx
        self.inner.bprop(inp, self.hidden)

    def read(self):
        return self.hidden.x


class WritesInPlace(Base):
    def __init__(self):
        self.mean = np.zeros(3)

    def fprop(self, inp, out):
        self.mean[...] = inp.x.mean(axis=0)
        out.x = inp.x

    def read(self):
        return self.mean


class RunningMean(Base):
    def __init__(self, container):
        self.statistics = container

    def fprop(self, inp, out):
        self.statistics[0] = 0.9 * self.statistics[0] + 0.1 * inp.x.mean(axis=0)
        out.x = inp.x

    def read(self):
        return self.statistics[0]


def call_fit(trainer):
    trainer.fit(X, X, 3)
    return trainer.history.engine_reason


def call_step(trainer):
    for index in range(12):
        rows = X[index : index + 4 + index % 2]
        trainer.step(rows, rows)
    return trainer.history.engine_reason


def call_predict(trainer):
    for index in range(40):
        rows = X[index % 9 :][: 4 + index % 2]
        if trainer.engine == "numpy":
            trainer.machine.net(rows)
        else:
            trainer.machine.predict(rows)
    return trainer.machine.engine_reason


def create_trainer(layer, engine="auto"):
    machine = Regressor(m.Sequential(m.Linear(3, 3, rng=0), layer))
    return Trainer(machine, SGD(0.05), batch_size=5, rng=0, engine=engine)


CALLERS = [call_fit, call_step, call_predict]


@pytest.mark.parametrize("call", CALLERS)
@pytest.mark.parametrize(
    "cls", [AssignsMask, AssignsObject, UpdatesDictionary, ReusesState, WritesInPlace]
)
def test_scratch_attributes_compile_and_their_final_values_match_numpy(cls, call):
    expected, actual = cls(), cls()
    call(create_trainer(expected, "numpy"))
    assert call(create_trainer(actual)) == ""
    np.testing.assert_allclose(actual.read(), expected.read(), atol=1e-12, strict=True)


@pytest.mark.filterwarnings("ignore:training in numpy")
@pytest.mark.parametrize("call", CALLERS)
@pytest.mark.parametrize(
    "create_container", [lambda: {0: np.zeros(3)}, lambda: [np.zeros(3)], lambda: np.zeros((1, 3))]
)
def test_a_running_mean_outside_a_buffer_falls_back_with_the_reason(create_container, call):
    expected, actual = RunningMean(create_container()), RunningMean(create_container())
    call(create_trainer(expected, "numpy"))
    assert "RunningMean.statistics" in call(create_trainer(actual))
    np.testing.assert_allclose(actual.read(), expected.read(), atol=1e-12)


class Gain(m.Module):
    def __init__(self, get_gain):
        self.get_gain = get_gain

    def fprop(self, inp, out):
        out.x = inp.x * self.get_gain()

    def bprop(self, inp, out):
        inp.dx = out.dx * self.get_gain()


def tie_through_a_global(bias):
    namespace = {"Gain": Gain, "bias": bias, "__name__": "script"}
    exec(
        "class Tied(Gain):\n def __init__(s): pass\n def get_gain(s): return 1 + bias.x", namespace
    )
    return namespace["Tied"]()


@pytest.mark.parametrize("call", CALLERS)
@pytest.mark.parametrize(
    "tie",
    [
        lambda bias: Gain(lambda: 1 + bias.x),
        lambda bias: Gain(
            functools.partial(lambda box: 1 + box.b.x, types.SimpleNamespace(b=bias))
        ),
        tie_through_a_global,
    ],
    ids=["closure", "partial", "global"],
)
def test_indirectly_referenced_variable_is_traced_on_a_copy(tie, call):
    layers = []
    for engine in "numpy", "auto":
        bias = m.Bias(3)
        trainer = create_trainer(m.Sequential(bias, tie(bias.bias)), engine)
        reason = call(trainer)
        bias.bias.x += 1
        layers.append(trainer.machine.predict(X[:4]))
    assert reason == ""
    np.testing.assert_allclose(*layers, atol=1e-12)


def test_step_reports_the_fallback_reason_for_a_repeatedly_mutated_attribute():
    layer = m.Sigmoid(3)
    trainer = create_trainer(layer)
    for index in range(10):
        layer.gain = 1.0 + index
        trainer.step(X, X)
    assert trainer.history.engine == "numpy"
    assert "Sigmoid.gain" in trainer.history.engine_reason


@pytest.mark.filterwarnings("ignore:training in numpy")
@pytest.mark.parametrize("call", CALLERS)
@pytest.mark.parametrize("change", ["result", "attribute"])
def test_audit_detects_an_unguarded_mutation(call, change, monkeypatch):
    settings = types.SimpleNamespace(gain=1.0, is_counting=False)

    class Configurable(Gain):
        call_count = 0

        def fprop(self, inp, out):
            if settings.is_counting:
                self.call_count += 1
            out.x = inp.x * self.get_gain()

    trainer = create_trainer(Configurable(lambda: settings.gain))
    assert call(trainer) == ""
    monkeypatch.setattr(GuardSet, "is_valid", lambda self: True)
    vars(settings).update({"gain": 1.5} if change == "result" else {"is_counting": True})
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(100_000):  # the first audit is due within a few seconds
            if reason := call(trainer):
                break
    assert "audit" in reason
    assert any("no longer agrees with numpy" in str(warning.message) for warning in caught)
    assert "audit" in call(trainer)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_zero_gradient_under_adam_passes_verification(dtype):
    x = np.random.default_rng(0).normal(size=(32, 1, 6, 6))
    layers = m.Conv2D(1, 3, 3, rng=0), m.BatchNorm(3), m.ReLU(), m.Flatten(), m.Linear(48, 2, rng=0)
    machine = Classifier(m.Sequential(*layers), m.SoftmaxCE(), dtype=dtype)
    assert Trainer(machine, Adam(0.01), rng=0).fit(x, x[:, 0, 0, 0] > 0, 2).engine == "compiled"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("cost", [m.Euclidean, m.SoftmaxCE])
def test_the_audit_accepts_a_converged_and_saturated_network(cost, dtype):
    net = m.Sequential(m.NNLayer(3, 8, rng=0), AssignsMask(), m.Linear(8, 2, rng=0), m.Bias(2))
    machine = Classifier(
        m.Sequential(net, m.Tanh(2)) if cost is m.Euclidean else net, cost(), dtype=dtype
    )
    trainer = Trainer(machine, Adam(0.05), batch_size=None, rng=0)
    assert {trainer.fit(X, X[:, 0] > 0, 3000).engine for _ in range(10)} == {"compiled"}


def test_concurrent_predictions_do_not_share_scratch_attributes():
    machine = Regressor(AssignsMask())

    def count_mismatches(seed):
        x = np.random.default_rng(seed).normal(size=(16 + seed % 2, 512))
        return sum(not np.array_equal(machine.predict(x), np.maximum(2 * x, 0)) for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(count_mismatches, range(4))) == 0


@pytest.mark.parametrize("engine", ["numpy", "compiled"])
def test_predict_concurrent_with_fit_neither_raises_nor_affects_the_fit(engine):
    def train(trainer):
        for _ in range(4):
            Trainer(trainer.machine, batch_size=5, rng=0, engine=engine).fit(X, X, 5)
        return trainer.machine.net[0].weight.x

    def predict_until_stopped():
        while not stop.wait(1e-4):
            trainer.machine.predict(X[:5])

    trainer, stop = create_trainer(AssignsMask()), threading.Event()
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        predictions = pool.submit(predict_until_stopped)
        stack.callback(stop.set)
        weights = train(trainer)
    predictions.result()
    np.testing.assert_array_equal(weights, train(create_trainer(AssignsMask())))


@pytest.mark.parametrize("call", [call_fit, call_step])
def test_a_scratch_view_of_a_weight_remains_a_view(call):
    class StoresView(m.Bias):
        def fprop(self, inp, out):
            self.view = self.bias.x[:]
            out.x = inp.x + self.view

    layer = StoresView(3)
    assert call(create_trainer(layer)) == ""
    layer.bias.x = 5.0
    assert layer.view.tolist() == [5, 5, 5]


@pytest.mark.parametrize("call", [call_fit, call_step])
def test_weight_decay_applies_to_a_replaced_parameter_that_fprop_never_reads(call):
    layer = AssignsMask()
    layer.spare = [m.Param(np.ones(2))]
    trainer = create_trainer(layer)
    trainer.optimiser.weight_decay = 0.5
    call(trainer)
    expected, layer.spare[0] = layer.spare[0].x, m.Param(np.ones(2))
    call(trainer)
    np.testing.assert_allclose(layer.spare[0].x, expected)


@pytest.mark.filterwarnings("ignore:training in numpy")
def test_verification_rejects_a_scalar_buffer_that_is_nan_only_when_compiled():
    class DiffersWhenTraced(AssignsMask):
        def __init__(self):
            self.total = m.Buffer(0)

        def fprop(self, inp, out):
            super().fprop(inp, out)
            self.total.x = inp.x.sum() * (1 if type(inp.x) is np.ndarray else np.nan)

    assert "buffer 0" in call_fit(create_trainer(DiffersWhenTraced()))


def test_predict_reports_an_encoder_that_runs_in_numpy():
    machine = Regressor(m.Linear(3, 1), encoder=OneHot().fit(np.ones((1, 3))))
    for _ in range(20):
        machine.predict(np.ones((1, 3)))
    assert machine.engine_reason.startswith("the encoder runs in numpy")
