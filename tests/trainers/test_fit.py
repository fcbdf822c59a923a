"""Tests of batching, weights, validation, stopping and callbacks in `Trainer.fit`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bprop import modules as m
from bprop.machines import Classifier, Regressor, Standardise
from bprop.trainers import (
    LBFGS,
    SGD,
    Adam,
    Converged,
    EarlyStopping,
    History,
    TargetReached,
    holdout,
)


@pytest.mark.parametrize("size", [1, 7, 50, 1000, None])
def test_step_uses_mean_gradient_of_batch(size, rows, make_trainer):
    x, y = rows
    net = m.Linear(3, 1, rng=0)
    weight = net.weight.x[0].copy()
    for start in range(0, 50, size or 50):
        batch = slice(start, start + (size or 50))
        weight -= 0.1 * (x[batch] @ weight - y[batch]) @ x[batch] / len(y[batch])
    make_trainer(SGD(0.1), Regressor(net), batch_size=size, shuffle=False).fit(x, y, 1)
    np.testing.assert_allclose(net.weight.x[0], weight)


@pytest.mark.parametrize("n_rows", [101, 20_000])
def test_each_epoch_uses_new_permutation_of_rows(n_rows, make_trainer):
    recorded = []

    class RecordsInput(m.Identity):
        def fprop(self, inp, out):
            out.x = inp.x
            if inp.training:
                recorded.append(inp.x[:, 0].copy())

    x = np.arange(n_rows)[:, None]
    machine = Regressor(m.Sequential(RecordsInput(), m.Bias(1)))
    history = make_trainer(SGD(), machine, batch_size=n_rows // 3).fit(x, x, 2)
    first, second = np.concatenate(recorded).reshape(2, n_rows)
    assert (np.sort([first, second]) == x.T).all()
    assert np.abs(np.corrcoef([x[:, 0], first, second]) - np.eye(3)).max() < 0.3
    assert history.train_loss == [0, 0]  # each row was paired with its target


def test_seed_determines_result(rows, make_trainer):
    first, repeated, other = (make_trainer(rng=seed).fit(*rows, 3).train_loss for seed in (1, 1, 2))
    assert first == repeated != other


def test_input_arrays_are_not_modified(make_trainer):
    class OverwritesInput(m.Identity):
        def fprop(self, inp, out):
            out.x = inp.x
            inp.x[...] = 0

    x, y, counts = np.ones((8, 2)), np.ones((8, 2)), np.full(8, 3.0)
    machine = Regressor(m.Sequential(OverwritesInput(), m.Bias(2)))
    make_trainer(None, machine, shuffle=False).fit(x, y, 2, validation=(x, y), sample_weight=counts)
    machine.predict(x)
    assert (x.min(), y.min(), counts.min()) == (1, 1, 3)


def test_integer_sample_weight_equals_repeated_rows(rows, make_trainer):
    counts = np.arange(50) % 3
    weighted = make_trainer(batch_size=None).fit(*rows, 5, sample_weight=counts)
    copied = make_trainer(batch_size=None).fit(*(part.repeat(counts, 0) for part in rows), 5)
    assert weighted.train_loss == pytest.approx(copied.train_loss)


def test_class_weight_is_equivalent_to_per_label_sample_weight(rows, make_trainer):
    x, labels = rows[0], np.array(["rare"] * 10 + ["common"] * 40)
    counts = np.arange(50) % 3
    expected = make_trainer().fit(x, labels, 3, sample_weight=counts * np.repeat([4, 1], [10, 40]))
    for class_weight in "balanced", {"rare": 4}:
        history = make_trainer().fit(x, labels, 3, sample_weight=counts, class_weight=class_weight)
        assert history.train_loss == pytest.approx(expected.train_loss)


def test_clip_limits_global_gradient_norm(rows, make_trainer, weights):
    steps = []
    for clip in None, 1e3, 0.01:
        trainer = make_trainer(SGD(1), batch_size=None, clip=clip)
        before = weights(trainer)
        trainer.fit(*rows, 1)
        steps.append(weights(trainer) - before)
    unclipped, below_limit, clipped = steps
    np.testing.assert_allclose(below_limit, unclipped)
    np.testing.assert_allclose(clipped, 0.01 * unclipped / np.linalg.norm(unclipped))


def test_unfrozen_layer_is_updated(rows, make_trainer):
    trainer = make_trainer(Adam())
    bias = trainer.machine.net[0].freeze()[1].bias
    trainer.fit(*rows, 1)
    assert not bias.x.any()
    trainer.machine.net.freeze(False)
    trainer.fit(*rows, 1)
    assert bias.x.all()


def test_validation_is_measured_after_each_epoch_without_dropout(rows, make_trainer):
    machine, scores = Classifier(m.Sequential(m.Dropout(), m.NNLayer(3, 2, rng=0))), []
    validation = rows[0][:9] + 1, rows[1][:9]
    history = make_trainer(None, machine).fit(
        *rows,
        3,
        validation=validation,
        callbacks=lambda *_: scores.append(machine.evaluate(*validation)),
    )
    assert history.validation_loss == [score.loss for score in scores]
    assert history.validation_error == [score.error_rate for score in scores]
    assert (history.epochs, history.stop_reason) == (3, "ran all 3 epochs")


def test_validation_rows_do_not_affect_encoder_or_weights(make_trainer):
    machine = Regressor(m.Linear(10, 1, rng=0), encoder=Standardise())
    before, trainer = machine.net.weight.x[0].copy(), make_trainer(None, machine)
    for _ in range(2):  # a later fit holds out the same rows
        trainer.fit(np.eye(10), np.arange(10), 1, validation=0.3)
    is_held_out = machine.encoder.offset == 0
    assert is_held_out.sum() == 3
    assert ((machine.net.weight.x[0] == before) == is_held_out).all()


@given(st.lists(st.integers(0, 3), min_size=10, max_size=60), st.floats(0.3, 0.9))
def test_holdout_is_stratified(labels, fraction):
    labels = np.array(labels)
    train_indices, holdout_indices = holdout(len(labels), fraction, 0, labels)
    assert sorted([*train_indices, *holdout_indices]) == list(range(len(labels)))
    assert set(labels[train_indices]) == set(labels)
    count_errors = np.bincount(labels[holdout_indices], minlength=4) - fraction * np.bincount(
        labels, minlength=4
    )
    assert np.abs(count_errors).max() <= 1


@pytest.mark.parametrize("optimiser", [Adam(0.1), LBFGS()], ids=repr)
@pytest.mark.parametrize("metric", ["validation_loss", "validation_error"])
def test_early_stopping_restores_the_best_weights(metric, optimiser, rows, make_trainer, weights):
    trainer, recorded = make_trainer(optimiser), []
    history = trainer.fit(
        *rows,
        200,
        validation=0.4,
        stop=EarlyStopping(4, metric),
        callbacks=lambda *_: recorded.append(weights(trainer)),
    )
    assert history.best_epoch == np.argmin(history.curve(metric)) + 1 == history.epochs - 4
    assert history.stop_reason.startswith(f"early stopping: {metric}")
    assert (weights(trainer) == recorded[history.best_epoch - 1]).all()


@pytest.mark.parametrize(
    ("options", "epochs", "best", "restored"),
    [
        ({"patience": 2}, 5, 3, 3),
        ({"patience": 2, "restore_best": False}, 5, 3, 5),
        ({"patience": 2, "min_delta": 0.5}, 4, 2, 2),
        ({"patience": 9}, 6, 3, 3),
    ],
)
def test_early_stopping_accepts_callable_metric(
    options, epochs, best, restored, rows, make_trainer, weights
):
    scores, trainer, reference = iter([9, 5, 4.9, np.nan, 4.9, 7]), make_trainer(), make_trainer()
    history = trainer.fit(*rows, 6, stop=EarlyStopping(metric=lambda _: next(scores), **options))
    reference.fit(*rows, restored)
    assert (history.epochs, history.best_epoch) == (epochs, best)
    assert (weights(trainer) == weights(reference)).all()


@pytest.mark.parametrize(
    ("criterion", "curve", "expected_stop"),
    [
        (Converged(0.1, patience=2), [1, 1], False),
        (Converged(0.1, patience=2), [9, 1, 0.8, 5], False),
        (Converged(0.1, patience=2), [9, 1, 0.95, 0.99], True),
        (Converged(0.1, patience=1), [0, 0], True),
        (TargetReached(0.5), [0.6], False),
        (TargetReached(0.5), [0.6, 0.5], True),
    ],
)
def test_stopping_criterion_returns_the_expected_result_for_a_loss_curve(
    criterion, curve, expected_stop
):
    assert bool(criterion(History(train_loss=curve))) == expected_stop


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("enough", "enough"),
        (np.True_, "stopped by a callback"),
        (None, "ran all 3 epochs"),
        (np.ones(2), "ran all 3 epochs"),
    ],
)
def test_a_callback_may_stop_the_fit(result, reason, rows, make_trainer):
    history = make_trainer().fit(*rows, 3, callbacks=[lambda *_: None, lambda *_: result])
    assert (history.stop_reason, history.epochs) == (reason, 3 if reason.startswith("ran") else 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer: setattr(trainer.optimiser, "lr", 0.2),
        lambda trainer: setattr(trainer.optimiser, "momentum", 0.5),
        lambda trainer: setattr(trainer, "optimiser", Adam()),
        lambda trainer: setattr(trainer, "optimiser", LBFGS()),
        lambda trainer: setattr(trainer, "batch_size", 5),
        lambda trainer: setattr(trainer, "shuffle", False),
        lambda trainer: setattr(trainer, "clip", 0.01),
        lambda trainer: setattr(trainer.machine, "cost", m.Absolute()),
        lambda trainer: trainer.machine.net[0].freeze(),
    ],
)
def test_mutation_in_callback_is_equivalent_to_mutation_between_fits(
    change, rows, make_trainer, weights
):
    during, between, unchanged = (make_trainer() for _ in range(3))
    during.fit(*rows, 4, callbacks=lambda t, history: change(t) if history.epochs == 2 else None)
    between.fit(*rows, 2)
    change(between)
    between.fit(*rows, 2)
    unchanged.fit(*rows, 4)
    assert (weights(during) == weights(between)).all()
    assert (weights(during) != weights(unchanged)).any()
