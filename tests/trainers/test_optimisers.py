"""Comparison of each optimiser with PyTorch or with its formula."""

import dataclasses

import numpy as np
import pytest

from bprop import modules as m
from bprop.machines import Classifier, Regressor
from bprop.trainers import (
    LBFGS,
    SGD,
    Adam,
    Cosine,
    DiagonalLM,
    InverseTime,
    Optimiser,
    Rprop,
    StepDecay,
)

DECAY = {"weight_decay": 0.1}


@pytest.mark.parametrize(
    ("optimiser", "name", "options", "clip"),
    [
        (SGD(0.1), "SGD", {}, None),
        (SGD(0.1), "SGD", {}, 0.2),
        (SGD(0.1, 0.9, **DECAY), "SGD", {"momentum": 0.9} | DECAY, None),
        (SGD(0.1, 0.9, nesterov=True), "SGD", {"momentum": 0.9, "nesterov": True}, None),
        (Adam(0.01), "Adam", {}, None),
        (
            Adam(0.01, (0.5, 0.9), 1e-3, **DECAY),
            "Adam",
            {"betas": (0.5, 0.9), "eps": 1e-3} | DECAY,
            1,
        ),
        (Adam(0.01, decoupled=True, **DECAY), "AdamW", DECAY, None),
        (Rprop(0.01), "Rprop", {}, None),
    ],
)
def test_fifty_steps_match_pytorch(optimiser, name, options, clip, rows, make_trainer):
    torch = pytest.importorskip("torch")
    net = m.Sequential(m.NNLayer(3, 4, rng=0), m.Linear(4, 2, rng=1))
    first, bias, second = tensors = [torch.tensor(p.x, requires_grad=True) for p in net.params()]
    reference = getattr(torch.optim, name)(tensors, lr=optimiser.lr, **options)
    batches = list(zip(*(torch.tensor(part).split(12) for part in rows), strict=True))
    losses = []
    for x, y in batches * 10:  # per epoch: four batches of 12 rows and one batch of 2 rows
        reference.zero_grad()
        loss = torch.nn.functional.cross_entropy(torch.tanh(x @ first.T + bias) @ second.T, y)
        loss.backward()
        norm = torch.cat([tensor.grad.ravel() for tensor in tensors]).norm()
        for tensor in tensors if clip and norm > clip else []:
            tensor.grad *= clip / norm
        reference.step()
        losses.append(loss.item() * len(x) / 50)

    machine = Classifier(net, m.SoftmaxCE())
    history = make_trainer(optimiser, machine, batch_size=12, shuffle=False, clip=clip).fit(
        *rows, 10
    )

    for param, tensor in zip(net.params(), tensors, strict=True):
        np.testing.assert_allclose(param.x, tensor.detach().numpy(), rtol=0, atol=1e-10)
    np.testing.assert_allclose(history.train_loss, np.reshape(losses, (10, 5)).sum(1), rtol=1e-10)


@pytest.mark.parametrize(
    ("optimiser", "expected"),
    [
        (SGD(0.1), [0.9, 0.81]),
        (SGD(0.1, weight_decay=1), [0.8, 0.64]),
        (SGD(0.1, weight_decay=1, decay_biases=False), [0.9, 0.81]),
        (SGD(0.1, momentum=0.5), [0.9, 0.76]),
        (SGD(0.1, momentum=0.5, nesterov=True), [0.85, 0.6975]),
        (SGD(StepDecay(0.5, 0.1, every=1)), [0.5, 0.475]),
        (Adam(0.1, betas=(0.5, 0), eps=0), [0.9, 0.9 - 0.1 * (0.7 / 0.75) / 0.9]),
        (Adam(0.1, betas=(0, 0), eps=0, weight_decay=1, decoupled=True), [0.8, 0.62]),
        (Rprop(0.5), [0.5, -0.1, -0.1, 0.2]),
        (DiagonalLM(0.5, damping=1), [0.75, 0.5625]),
    ],
    ids=repr,
)
def test_trajectory_on_quadratic_matches_formula(optimiser, expected, make_trainer):
    net, trajectory = m.Bias(1), []
    net.bias.x = 1.0
    make_trainer(optimiser, Regressor(net)).fit(
        [[0]], [0], len(expected), callbacks=lambda *_: trajectory.append(net.bias.x[0])
    )
    assert trajectory == pytest.approx(expected)


def test_diagonal_lm_is_newtons_method_on_uncorrelated_inputs(make_trainer):
    x, net = np.diag([0.01, 1, 100]), m.Linear(3, 1, rng=0)
    make_trainer(DiagonalLM(1, damping=1e-15), Regressor(net)).fit(x, x @ [1, 2, 3], 1)
    np.testing.assert_allclose(net.weight.x, [[1, 2, 3]])


def test_diagonal_lm_reduces_loss_when_distance_is_below_target(make_trainer):
    net = m.Parallel(m.Bias(1), m.Identity(), join=m.Euclidean())
    x = [[0.5]], [[0.0]]
    losses = make_trainer(DiagonalLM(), Regressor(net)).fit(x, [2], 2).train_loss
    assert losses[1] < losses[0]


def test_diagonal_lm_rejects_module_without_bbprop(rows, make_trainer, weights):
    trainer = make_trainer(DiagonalLM(), Classifier(m.Linear(3, 1), m.PerceptronCost()))
    before = weights(trainer)
    with pytest.raises(NotImplementedError, match=r"PerceptronCost\(\) has no bbprop"):
        trainer.fit(*rows)
    assert (weights(trainer) == before).all()


def test_lbfgs_solves_weighted_ridge_regression(make_trainer):
    rng = np.random.default_rng(0)
    x, y, sample_weight = rng.normal(size=(5000, 3)), rng.normal(size=5000), rng.random(5000)
    machine = Regressor(m.Sequential(m.Dropout(), m.Linear(3, 1, rng=0)))
    history = make_trainer(LBFGS(**DECAY), machine).fit(x, y, 100, sample_weight=sample_weight)
    weighted = x.T * sample_weight / sample_weight.sum()
    ridge = np.linalg.solve(weighted @ x + 0.1 * np.eye(3), weighted @ y)
    np.testing.assert_allclose(machine.net[1].weight.x[0], ridge, atol=1e-6)
    assert history.stop_reason.startswith("converged")
    assert history.train_loss[-1] == pytest.approx(
        np.average((x @ ridge - y) ** 2 / 2, 0, sample_weight)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("optimiser", [SGD(0.1), Adam(0.05), Rprop(), DiagonalLM(0.1), LBFGS()])
def test_optimiser_reduces_loss_and_skips_frozen_weights(optimiser, dtype, rows, make_trainer):
    optimiser.weight_decay = 0.01
    machine = Classifier(m.NN2Layer(3, 4, 2, rng=0), dtype=dtype)
    frozen = machine.net[0].freeze().params()[0]
    before, loss = frozen.x.copy(), machine.evaluate(*rows).loss
    make_trainer(optimiser, machine, batch_size=None).fit(*rows, 20)
    assert machine.evaluate(*rows).loss < 0.7 * loss
    np.testing.assert_array_equal(frozen.x, before, strict=True)


def test_user_defined_optimiser_state_persists_between_fits(make_trainer):
    class Counting(Optimiser):
        def memory(self, weight):
            return {"steps": np.zeros(())}

        def step(self, weight, gradient, memory, lr):
            memory["steps"] += 1
            weight += memory["steps"]

    trainer = make_trainer(Counting(), Regressor(m.Bias(1)))
    for _ in range(2):
        trainer.fit([[0]], [0], 2)
    assert trainer.machine.net.bias.x == 1 + 2 + 3 + 4


def test_subnormal_momentum_is_flushed_to_zero(make_trainer):
    trainer = make_trainer(SGD(0.01, 0.9), Regressor(m.Linear(1, 1, rng=0), dtype=np.float32))
    trainer.fit([[1]], [5], 1)
    trainer.fit([[0]], [0], 1200)  # 0.9 times a small subnormal number rounds back to that number
    (memory,) = trainer.optimiser_state.values()
    assert memory["velocity"] == 0


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (InverseTime(6, half_life=2), [6, 4, 3, 2.4]),
        (StepDecay(4, every=2), [4, 4, 2, 2]),
        (Cosine(3, epochs=2, end=1), [3, 2, 1, 1]),
    ],
)
def test_schedule_matches_formula(schedule, rates):
    assert list(map(schedule, range(4))) == pytest.approx(rates)


@pytest.mark.parametrize(
    "cls", [SGD, Adam, Rprop, DiagonalLM, LBFGS, InverseTime, StepDecay, Cosine]
)
def test_every_hyperparameter_is_a_serialised_field(cls):
    assert cls._saved_fields == tuple(field.name for field in dataclasses.fields(cls))


@pytest.mark.parametrize(
    ("cls", "setting", "value"),
    [
        (SGD, "lr", -1),
        (SGD, "lr", np.nan),
        (SGD, "lr", "0.1"),
        (SGD, "momentum", 1),
        (SGD, "weight_decay", -1),
        (Adam, "betas", (0.9, 1)),
        (Rprop, "sizes", (1, 0.1)),
        (Rprop, "grow", 0.5),
        (DiagonalLM, "damping", 0),
        (DiagonalLM, "samples", 2.5),
        (LBFGS, "corrections", 0),
    ],
)
def test_invalid_hyperparameter_raises_with_its_name(cls, setting, value):
    with pytest.raises(ValueError, match=f"{cls.__name__}'s {setting}"):
        cls(**{setting: value})
