"""Sequence, embedding and normalisation layers compile, and train as they do in numpy."""

import copy

import numpy as np
import pytest

from bprop import modules as m
from bprop.machines import Classifier, Regressor
from bprop.trainers import SGD, Adam, Trainer, prune

RNG = np.random.default_rng(0)
X = RNG.normal(size=(11, 6, 4))
LENGTHS = RNG.integers(3, 7, size=11)
PADDED = np.where((np.arange(6) < LENGTHS[:, None])[..., None], X, 0)
IDS = m.pad_sequences([RNG.integers(5, size=n) for n in LENGTHS], -1)

LAYERS = {
    "dense": m.Sequential(m.NNLayer(4, 3), m.Sigmoid(3), m.Softmax()),
    "GELU": m.GELU(),
    "LayerNorm": m.LayerNorm(4),
    "BatchNorm": m.BatchNorm(4),
    "Multiply": m.Fork(m.Tanh(4), m.Linear(4, 4), m.Identity(), join=m.Multiply()),
    "last": m.Select(-1),
    "second": m.Select(1),
    "slice": m.Select(slice(1, None, 2)),
    "Flatten": m.Flatten(),
    "Conv1D": m.Conv1D(4, 3, 3),
    "strided Conv1D": m.Conv1D(4, 3, 3, stride=2, padding=(2, 1)),
    "Attention": m.Attention(4),
    "causal Attention": m.Attention(4, heads=2, causal=True),
    "RNN": m.RNN(4, 3),
    "GRU": m.GRU(4, 3),
    "LSTM": m.LSTM(4, 3),
    "bidirectional": m.Concat(m.RNN(4, 2), m.Sequential(m.Select("::-1"), m.RNN(4, 3)), axis=-1),
    "a composed cell": m.Recurrent(m.Sequential(m.Join(), m.NNLayer(7, 3), m.Dropout(0.2)), 3),
}


def assert_engines_agree(machine, x, y=None, optimiser=None, batch_size=5):
    """Train with both engines and compare. With 11 rows, the last batch has one row."""
    machine.net.forget(0)
    y = RNG.normal(size=machine.outputs(x).shape) if y is None else y
    results = []
    for engine in "numpy", "compiled":
        clone = copy.deepcopy(machine)
        trainer = Trainer(clone, optimiser, batch_size=batch_size, rng=0, engine=engine)
        history = trainer.fit(x, y, 2)
        assert history.engine == engine
        results.append(np.hstack([history.train_loss, *(v.x.ravel() for v in clone.variables())]))
    tolerance = 1e-10 if machine.dtype == np.float64 else 1e-4
    np.testing.assert_allclose(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_compiled_sequence_layer_matches_numpy(name, is_padded):
    first = m.Padding(0) if is_padded else m.Identity()
    net = m.Sequential(first, m.Linear(4, 4), LAYERS[name])
    assert_engines_agree(Regressor(net), PADDED if is_padded else X)


@pytest.mark.parametrize("shape", [(11, 2), (11, 2, 3, 4)])
def test_compiled_batch_norm_matches_numpy_on_vectors_and_feature_maps(shape):
    net = m.Sequential(m.BatchNorm(2), m.GELU(), m.BatchNorm(2))
    assert_engines_agree(Regressor(net), RNG.normal(size=shape))


@pytest.mark.parametrize(
    "cost", [m.Absolute(), m.Huber(), m.SoftmaxCE(), m.BinaryCE(), m.PerceptronCost()], ids=repr
)
def test_compiled_cost_matches_numpy_on_padded_sequences(cost):
    assert_engines_agree(Regressor(m.Sequential(m.Padding(0), m.Linear(4, 3)), cost), PADDED)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("optimiser", [SGD(0.1), SGD(0.1, 0.9), Adam(0.01)], ids=repr)
def test_compiled_tagger_matches_numpy_on_padded_ids(optimiser, dtype):
    net = m.Sequential(m.Padding(-1), m.Embedding(5, 4), m.LSTM(4, 3), m.Linear(3, 2))
    assert_engines_agree(Classifier(net, m.SoftmaxCE(), dtype=dtype), IDS, IDS % 2, optimiser)


@pytest.mark.parametrize("invalid_id", [-1, 2.5, 5, 1e30])
def test_invalid_id_in_a_later_batch_of_a_compiled_epoch_raises_with_the_module_name(invalid_id):
    x = np.append(np.ones(40), invalid_id)[:, None]
    machine = Regressor(m.Sequential(m.Embedding(5, 1), m.Flatten()))
    with pytest.raises(m.ModuleError, match=r"Embedding\(5, 1\) got the id"):
        Trainer(machine, batch_size=4, shuffle=False).fit(x, np.ones(41))


def test_compiled_steps_match_numpy_on_padded_ids_of_varying_length():
    net = m.Sequential(m.Padding(-1), m.Embedding(5, 4), m.BatchNorm(4), m.GRU(4, 2))
    results = []
    for engine in "numpy", "compiled":
        machine = Classifier(copy.deepcopy(net), m.SoftmaxCE())
        trainer = Trainer(machine, Adam(0.01), engine=engine)
        batches = [IDS[:5], IDS[5:10], IDS[:5, :4]] * 3
        losses = [trainer.step(x, np.where(x < 0, -1, x % 2)) for x in batches]
        results.append([*losses, machine.evaluate(IDS, IDS % 2).loss])
    np.testing.assert_allclose(*results, rtol=1e-10)


def test_weights_pruned_between_compiled_steps_remain_zero():
    net, x, y = m.Linear(4, 3, rng=0), X[:, 0], X[:, 1, :3]
    trainer = Trainer(Regressor(net), SGD(0.1, 0.9), engine="compiled")
    for fraction in 0.25, 0.5:
        for _ in range(3):
            trainer.step(x, y)
        prune(trainer, x, y, fraction)
        for _ in range(3):
            trainer.step(x, y)
        assert (net.weight.x == 0).mean() == fraction


@pytest.mark.parametrize("is_padded", [False, True])
def test_compiled_step_rejects_an_unknown_label_at_any_position(is_padded):
    first = m.Padding(-1) if is_padded else m.Identity()
    machine = Classifier(m.Sequential(first, m.Embedding(5, 2)), m.SoftmaxCE())
    trainer, x, y = Trainer(machine), np.abs(IDS), IDS % 2
    for _ in range(3):
        trainer.step(x, y)
    y[4, 1] = 2
    with pytest.raises(ValueError, match="row 4 has the label 2"):
        trainer.step(x, y)


@pytest.mark.parametrize("name", ["x", "y"])
def test_compiled_step_rejects_a_nan_that_does_not_affect_the_loss(name):
    layers = [m.Linear(4, 4), m.Select(-1)] if name == "x" else [m.Padding(0), m.Linear(4, 4)]
    machine = Regressor(m.Sequential(*layers))
    trainer, x, y = Trainer(machine), PADDED.copy(), np.ones_like(machine.outputs(PADDED))
    for _ in range(3):
        trainer.step(x, y)
    if name == "x":
        x[0, 0] = np.nan
    else:
        y[LENGTHS.argmin(), -1] = np.nan
    with pytest.raises(ValueError, match=f"{name} has NaN"):
        trainer.step(x, y)
    assert all(np.isfinite(param.x).all() for param in machine.params())
