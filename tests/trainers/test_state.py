"""Training never loses weights, and respects frozen, pruned and replaced parts of a machine."""

import numpy as np
import pytest

from bprop import modules as m
from bprop.machines import Regressor, Standardise
from bprop.trainers import SGD, Adam, DivergenceError, EarlyStopping, Trainer, prune

X = np.random.default_rng(0).normal(size=(40, 3))
Y = X @ np.random.default_rng(1).normal(size=(3, 3))
both_engines = pytest.mark.parametrize("engine", ["numpy", "compiled"])


def copy_values(machine):
    return np.concatenate([variable.x.ravel() for variable in machine.variables()])


class Counter(m.Module):
    def __init__(self, start=0):
        self.count = m.Buffer([start])

    def fprop(self, inp, out):
        out.x = inp.x
        if inp.training:
            self.count.x += 1

    def bprop(self, inp, out):
        inp.dx = out.dx


class Distance(m.Module):
    """A cost whose gradient is NaN where `inp.x` equals `target.x`."""

    def fprop(self, inp, target, out):
        out.x = np.linalg.norm(inp.x - target.x, axis=1, keepdims=True)

    def bprop(self, inp, target, out):
        inp.dx = out.dx * (inp.x - target.x) / out.x
        target.dx = -inp.dx


@both_engines
def test_divergence_restores_the_best_weights(engine):
    machine = Regressor(m.Linear(3, 3, rng=0))
    trainer = Trainer(machine, SGD(lambda epoch: 0.1 if epoch < 20 else 10.0), engine=engine)
    with pytest.raises(DivergenceError, match="best epoch, 20"):
        trainer.fit(X, Y, 100, validation=(X, Y), stop=EarlyStopping(30))
    assert machine.evaluate(X, Y).loss == pytest.approx(min(trainer.history.validation_loss))


@both_engines
@pytest.mark.parametrize(
    ("cost", "x", "y"),
    [(Distance, 0 * X, 0 * Y), (m.Absolute, 1e20 * X, Y)],
    ids=["NaN gradient", "infinite Adam state"],
)
def test_step_with_finite_loss_and_non_finite_update_is_not_committed(engine, cost, x, y):
    machine = Regressor(m.Linear(3, 3, rng=0), cost(), dtype=np.float32)
    trainers = [Trainer(machine, Adam(), engine=engine)]
    for _ in range(3):
        trainers[0].step(X, Y)
    before = copy_values(machine)
    with pytest.raises(DivergenceError, match="rolled back"):
        trainers[0].step(100 * x, y)
    assert (copy_values(machine) == before).all()
    (state,) = trainers[0].optimiser_state.values()
    assert np.isfinite(state["square"]).all()


@pytest.mark.parametrize("train", [Trainer.fit, Trainer.step])
def test_dx_is_unavailable_after_a_compiled_step_until_it_is_cleared(train):
    net = m.Linear(3, 3, rng=0)
    trainer = Trainer(Regressor(net))
    for _ in range(3):
        train(trainer, X, Y)
    with pytest.raises(ValueError, match="unavailable"):
        _ = net.weight.dx
    net.clear_dx()
    assert not net.weight.dx.any()


@both_engines
def test_step_trains_a_replaced_machine(engine):
    old, new = (Regressor(m.Linear(3, 3, rng=0), encoder=Standardise()) for _ in range(2))
    trainer = Trainer(old, SGD(0.3), engine=engine)
    for _ in range(3):
        trainer.step(X, Y - Y.mean(axis=0))
    before, trainer.machine = copy_values(old), new
    for _ in range(100):
        trainer.step(X, Y - Y.mean(axis=0))
    assert (copy_values(old) == before).all()
    assert new.evaluate(X, Y - Y.mean(axis=0)).loss < 1e-6


@both_engines
def test_validation_and_best_epoch_tracking_use_the_machine_assigned_by_a_callback(engine):
    new = Regressor(m.Linear(3, 3, rng=1), encoder=Standardise())

    def replace_machine(trainer, history):
        if history.epochs == 30:
            trainer.machine = new

    trainer = Trainer(Regressor(m.Linear(3, 3, rng=0)), SGD(0.1), engine=engine)
    options = {"validation": (X, Y), "stop": EarlyStopping(), "callbacks": replace_machine}
    history = trainer.fit(X, Y, 33, **options)
    assert history.best_epoch == 33
    assert history.validation_loss[-1] == pytest.approx(new.evaluate(X, Y).loss)


def test_the_best_epoch_is_restored_by_identity_after_a_layer_is_inserted():
    layer, weights = m.Linear(3, 3, rng=0), {}
    machine = Regressor(m.Sequential(layer))

    def insert_layer(trainer, history):
        weights[history.epochs] = layer.weight.x.copy()
        if history.epochs == 4:
            machine.net.layers.insert(0, m.Linear(3, 3, rng=7))

    scores = iter([2, 1, 3, 4])
    stop = EarlyStopping(metric=lambda machine: next(scores))
    assert Trainer(machine).fit(X, Y, 4, stop=stop, callbacks=insert_layer).best_epoch == 2
    assert (layer.weight.x == weights[2]).all()
    assert (machine.net[0].weight.x == m.Linear(3, 3, rng=7).weight.x).all()


@both_engines
@pytest.mark.parametrize("train", [Trainer.fit, Trainer.step])
def test_training_leaves_the_buffers_of_a_frozen_module_unchanged(engine, train):
    body = m.Sequential(m.BatchNorm(3), Counter())
    trainer = Trainer(Regressor(m.Sequential(body, m.Linear(3, 3, rng=0))), engine=engine)
    for is_frozen in False, True, False:
        body.freeze(is_frozen)
        before = copy_values(Regressor(body))
        for _ in range(2):
            train(trainer, X + 5, Y)
        assert (copy_values(Regressor(body)) == before).tolist() == [is_frozen] * 13


@both_engines
def test_pruned_weights_remain_zero_despite_another_trainers_momentum(engine):
    machine = Regressor(m.NN2Layer(3, 8, 3, rng=0))
    trainer = Trainer(machine, Adam(0.01), rng=0, engine=engine)
    trainer.fit(X, Y, 5)
    prune(Trainer(machine), X, Y, 0.5)
    trainer.fit(X, Y, 2)
    for _ in range(3):
        trainer.step(X, Y)
    assert sum((param.x == 0).sum() for param in machine.params()) == 24


@both_engines
@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e10), (np.float64, 1e80)])
def test_clip_scales_a_gradient_whose_squared_norm_overflows(engine, dtype, scale):
    machine = Regressor(m.Linear(3, 3, rng=0), dtype=dtype)
    before = copy_values(machine)
    Trainer(machine, SGD(0.1), batch_size=None, clip=1, engine=engine).fit(scale * X, scale * Y, 1)
    assert np.linalg.norm(copy_values(machine) - before) == pytest.approx(0.1, rel=1e-4)


@both_engines
@pytest.mark.parametrize("train", [Trainer.fit, Trainer.step])
def test_a_float32_counter_warns_once_when_it_reaches_the_integer_limit(engine, train):
    net = m.Sequential(m.Linear(3, 3, rng=0), Counter(2**24 - 5))
    trainer = Trainer(Regressor(net, dtype=np.float32), engine=engine)
    with pytest.warns(UserWarning, match="Counter.count has reached 16,777,216") as caught:
        for _ in range(8):
            train(trainer, X, Y)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("train", [Trainer.fit, Trainer.step])
def test_batch_norm_warns_only_if_full_batches_have_one_row(train):
    def create_trainer(batch_size):
        net = m.Sequential(m.BatchNorm(3), m.Linear(3, 3))
        return Trainer(Regressor(net), batch_size=batch_size)

    train(create_trainer(39), X, Y)
    with pytest.warns(UserWarning, match="one value per feature"):
        train(create_trainer(1), X[:1], Y[:1])


@pytest.mark.parametrize("total", [6, 50], ids=["all epochs", "early stopping"])
def test_resuming_a_completed_fit_returns_its_result_without_training(total, tmp_path):
    trainer = Trainer(Regressor(m.Linear(3, 3, rng=0)), SGD(0.1), rng=0)
    options = {"validation": (X, -Y), "stop": EarlyStopping(8)}
    history = trainer.fit(X, Y, total, checkpoint=tmp_path / "run.npz", **options)
    resumed = Trainer.load(tmp_path / "run.npz")
    assert resumed.fit(X, Y, total - resumed.epoch, **options).train_loss == history.train_loss
    assert (copy_values(resumed.machine) == copy_values(trainer.machine)).all()
