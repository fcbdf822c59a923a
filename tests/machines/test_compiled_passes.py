"""Predictions and scores are compiled for frequently used shapes, and match numpy."""

import pickle
import threading

import numpy as np
import pytest
from both_engines import wrap_layer

from bprop import modules as m
from bprop.engine import Function
from bprop.machines import Chain, Classifier, Log, Regressor, Standardise, load
from bprop.trainers import Trainer

X = np.random.default_rng(0).normal(size=(37, 4))
GAIN = {"value": 1.0}


class UserDefinedSine(m.Identity):
    def fprop(self, inp, out):
        out.x = GAIN["value"] * np.sin(inp.x)


@pytest.fixture
def calls(monkeypatch):
    """A list with one element per call of compiled code."""
    recorded, call = [], Function.__call__
    monkeypatch.setattr(Function, "__call__", lambda *args: recorded.append(1) or call(*args))
    return recorded


def warm_up(operation):
    first = operation()
    for _ in range(20):
        operation()
    return first


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("encoder", [None, Standardise(), Chain(Log(9), Standardise())], ids=repr)
def test_compiled_passes_match_numpy(calls, encoder, rows, dtype):
    machine, y = (
        Classifier(wrap_layer(UserDefinedSine()), encoder=encoder, dtype=dtype),
        np.arange(37) % 3,
    )
    machine.examples(X, y, fit=True)
    operations = [
        lambda: machine.outputs(X[:rows]),
        lambda: machine.predict(X[:rows].tolist()),
        lambda: machine.predict_proba(X[:rows]),
        lambda: machine.evaluate(X[:rows], y[:rows]).loss,
    ]
    expected = [operation() for operation in operations]
    assert not calls  # the first prediction runs in numpy, without compiling
    for operation, first in zip(operations, expected, strict=True):
        warm_up(operation)
        calls.clear()
        np.testing.assert_allclose(operation(), first, rtol=0, atol=100 * np.finfo(dtype).eps)
        assert calls


def test_large_offsets_are_subtracted_before_cast_to_float32(calls):
    machine = Regressor(m.Linear(4, 1, rng=0), encoder=Standardise().fit(X + 1e9), dtype="f")
    expected = warm_up(lambda: machine.predict(X + 1e9))
    np.testing.assert_allclose(machine.predict(X + 1e9), expected, atol=1e-5)
    assert calls


@pytest.mark.parametrize(
    "change",
    [
        lambda machine, patch: patch.setitem(GAIN, "value", 2.0),
        lambda machine, patch: patch.setattr(UserDefinedSine, "fprop", m.ReLU.fprop),
        lambda machine, patch: machine.net.forget(3),
        lambda machine, patch: machine.net.layers.append(m.ReLU()),
        lambda machine, patch: machine.encoder.scale.fill(3),
        lambda machine, patch: setattr(machine, "encoder", None),
        lambda machine, patch: setattr(machine, "net", wrap_layer(m.ReLU())),
        lambda machine, patch: Trainer(machine, rng=0).fit(X, X[:, :3], 2),
    ],
)
def test_mutation_affects_next_prediction(change, monkeypatch):
    machine = Regressor(wrap_layer(UserDefinedSine()), encoder=Standardise().fit(X))
    before = warm_up(lambda: machine.outputs(X))
    change(machine, monkeypatch)
    expected = machine.net(X if machine.encoder is None else machine.encoder.transform(X))
    assert not np.allclose(expected, before)
    np.testing.assert_allclose(machine.outputs(X), expected, atol=1e-12)


def test_compiled_predict_error_identifies_the_invalid_row():
    machine = Classifier(wrap_layer(m.Tanh(3)), encoder=Standardise().fit(X))
    warm_up(lambda: machine.predict(X))
    with pytest.raises(ValueError, match="inf in row 0, column 2"):
        machine.predict(np.where(X[0, 2] == X, np.inf, X))
    machine.net[0].weight.x = np.nan
    with pytest.raises(FloatingPointError, match="row 0"):
        machine.predict(X)


def test_a_compiled_pass_updates_buffers_and_scratch_attributes(calls):
    class Counts(m.Identity):
        def __init__(self):
            self.count = m.Buffer(0)

        def fprop(self, inp, out):
            self.count.x += 1
            out.x = inp.x

    class StoresOutput(m.Identity):
        def fprop(self, inp, out):
            self.last = out.x = inp.x * 1

    counting, storing = Regressor(Counts()), Regressor(StoresOutput())
    warm_up(lambda: (counting.predict(X), storing.predict(X)))
    storing.predict(-X)
    assert counting.net.count.x == 21
    assert (storing.net.last == -X).all()
    assert counting.engine_reason == storing.engine_reason == ""


def test_concurrent_predictions_are_correct_during_compilation():
    machine, mismatches = Regressor(wrap_layer(UserDefinedSine())), []

    def predict(x):
        expected = machine.net(x)
        mismatches.extend(not np.allclose(machine.predict(x), expected) for _ in range(200))

    threads = [threading.Thread(target=predict, args=[X * scale]) for scale in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert mismatches == [False] * 800


def test_large_input_is_compiled_by_third_call(calls):
    x = np.random.default_rng(0).normal(size=(100_001, 4))
    machine = Regressor(
        m.Sequential(m.NN2Layer(4, 200, 60, rng=0), UserDefinedSine(), m.Linear(60, 1))
    )
    outputs = [machine.outputs(x) for _ in range(3)]
    assert len(calls) > 20
    np.testing.assert_allclose(outputs[2], outputs[0], atol=1e-12)


def test_a_compiled_machine_can_be_saved_and_pickled(tmp_path):
    machine = Regressor(wrap_layer(m.Tanh(3)))
    expected = warm_up(lambda: machine.predict(X))
    machine.save(tmp_path / "machine.npz")
    for clone in load(tmp_path / "machine.npz"), pickle.loads(pickle.dumps(machine)):
        assert (clone.predict(X) == expected).all()


@pytest.mark.parametrize("engine", ["numpy", "auto"])
def test_validation_is_compiled_in_a_long_compiled_fit(calls, engine):
    trainer = Trainer(Regressor(wrap_layer(m.Tanh(3))), engine=engine, rng=0)
    history = trainer.fit(X, X[:, :3], 250, validation=(X, X[:, :3]))
    assert bool(calls) == (engine == "auto")
    assert history.validation_loss[-1] == pytest.approx(trainer.machine.evaluate(X, X[:, :3]).loss)
