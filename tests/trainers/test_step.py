"""Tests of `Trainer.step`, which runs one compiled step on one batch."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from both_engines import wrap_layer

from bprop import modules as m
from bprop.machines import Classifier, Regressor, Standardise
from bprop.trainers import LBFGS, SGD, Adam, DivergenceError, Trainer

X = np.random.default_rng(0).normal(size=(60, 4))
LABELS = np.arange(60) % 3 * 5
MACHINES = {
    "numbers as labels": (lambda: Classifier(wrap_layer(m.Dropout(0.2)), m.SoftmaxCE()), LABELS),
    "text as labels": (lambda: Classifier(wrap_layer(m.BatchNorm(3))), LABELS.astype(str)),
    "encoder": (lambda: Classifier(wrap_layer(m.Tanh(3)), encoder=Standardise()), LABELS),
    "one output": (lambda: Classifier(m.NN2Layer(4, 19, 1, rng=0)), LABELS > 0),
    "vector": (lambda: Regressor(m.NN2Layer(4, 33, 1, rng=0)), X[:, 0]),
    "scaled targets": (
        lambda: Regressor(wrap_layer(m.ReLU()), target_encoder=Standardise()),
        X[:, :3],
    ),
}


def flatten_variables(trainer):
    return np.concatenate([variable.x.ravel() for variable in trainer.machine.variables()])


def create_trainer_pair(factory, optimiser=SGD, **options):
    engines = "numpy", "compiled"
    return [Trainer(factory(), optimiser(), rng=0, engine=engine, **options) for engine in engines]


@pytest.mark.parametrize("optimiser", [SGD, Adam])
@pytest.mark.parametrize("name", MACHINES)
def test_steps_equal_a_fit_over_the_same_batches(name, optimiser):
    factory, y = MACHINES[name]
    fitted, stepped = create_trainer_pair(
        factory, optimiser, batch_size=18, shuffle=False, clip=0.5
    )
    stepped.machine.examples(X, y, fit=True)
    loss = fitted.fit(X, y, 2).train_loss[-1]
    batches = [slice(start, start + 18) for start in range(0, 60, 18)]
    sums = [stepped.step(X[rows], y[rows]) * len(X[rows]) for rows in batches * 2]
    assert (stepped.history.engine, stepped.steps) == ("compiled", 8)
    assert sum(sums[4:]) / 60 == pytest.approx(loss, rel=1e-9)
    np.testing.assert_allclose(flatten_variables(stepped), flatten_variables(fitted), atol=1e-9)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: setattr(t.optimiser, "lr", 0.3),
        lambda t: setattr(t.optimiser, "momentum", 0.5),
        lambda t: setattr(t, "optimiser", Adam()),
        lambda t: setattr(t, "clip", 0.01),
        lambda t: setattr(t.machine.net[1], "gain", 3.0),
        lambda t: setattr(t.machine, "cost", m.Absolute()),
        lambda t: t.machine.net[0].freeze(),
        lambda t: t.machine.net.forget(5),
        lambda t: t.machine.net.layers.insert(1, m.Bias(3)),
        lambda t: t.optimiser_state.clear(),
        lambda t: t.fit(X, X[:, :3], 1),
    ],
)
def test_mutation_between_steps_affects_subsequent_steps(change):
    trainers = create_trainer_pair(
        lambda: Regressor(wrap_layer(m.Sigmoid(3))), lambda: SGD(0.1, 0.9)
    )
    for trainer in trainers:
        for index in range(6):
            trainer.step(X[:7], X[:7, :3], sample_weight=X[:7, 3])
            if index == 2:
                change(trainer)
    np.testing.assert_allclose(*map(flatten_variables, trainers), atol=1e-12)


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (np.where(X[:6] > 1, np.inf, X[:6]), LABELS[:6], ValueError, "inf in row"),
        (X[:6], LABELS[:6] + 1, ValueError, "label 1"),
        (X[:6], LABELS[:5], ValueError, "6 rows but y has 5"),
        (X[:6] * 1e200, LABELS[:6], DivergenceError, "rolled back"),
    ],
)
def test_invalid_batch_raises_without_side_effects(x, y, error, message):
    trainer = Trainer(Classifier(wrap_layer(m.ReLU())), Adam())
    for _ in range(2):
        trainer.step(X[:6], LABELS[:6])
    before = flatten_variables(trainer)
    with pytest.raises(error, match=message):
        trainer.step(x, y)
    assert (flatten_variables(trainer) == before).all()
    assert trainer.steps == 2


def test_out_of_range_id_raises_without_side_effects():
    net = m.Sequential(m.Embedding(9, 3, rng=0), m.Flatten(), m.Linear(6, 1, rng=0))
    trainer, ids = Trainer(Regressor(net), engine="compiled"), np.array([[1, 2], [2, 8]])
    for _ in range(2):
        trainer.step(ids, np.ones(2))
    before = flatten_variables(trainer)
    with pytest.raises(ValueError, match="Embedding"):
        trainer.step(ids + 1, np.ones(2))
    assert (flatten_variables(trainer) == before).all()
    assert "weight[t" in trainer.program()  # only the indexed rows are updated
    assert "for i < 9" not in trainer.program()


def test_only_first_four_shapes_compile_immediately():
    trainer, engines = Trainer(Regressor(wrap_layer(m.Tanh(3)))), []
    with warnings.catch_warnings(action="error"):
        for size in range(1, 20):
            trainer.step(X[:size], X[:size, :3])
            engines.append(trainer.history.engine)
    assert engines == ["compiled"] * 4 + ["numpy"] * 15


def test_trainer_with_compiled_step_can_be_saved_and_copied(tmp_path):
    trainer = Trainer(Regressor(wrap_layer(m.Tanh(3))), Adam(), rng=0)
    trainer.step(X, X[:, :3])
    trainer.save(tmp_path / "run.npz")
    clones = [Trainer.load(tmp_path / "run.npz"), copy.deepcopy(trainer)]
    clones.append(pickle.loads(pickle.dumps(trainer)))
    loss = trainer.step(X, X[:, :3])
    assert [clone.step(X, X[:, :3]) for clone in clones] == pytest.approx([loss] * 3)


def test_step_rejects_full_batch_optimiser():
    with pytest.raises(ValueError, match="use fit"):
        Trainer(Regressor(wrap_layer(m.Tanh(3))), LBFGS()).step(X, X[:, :3])
