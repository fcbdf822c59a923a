"""Tests of how a trainer handles invalid input, divergence and SIGINT."""

import signal

import numpy as np
import pytest

from bprop import modules as m
from bprop.machines import Classifier, Regressor, Standardise
from bprop.trainers import LBFGS, SGD, Adam, DivergenceError, EarlyStopping, TargetReached

X, Y = np.random.default_rng(0).normal(size=(50, 3)), np.arange(50) % 2


def replace_element(array, index, value):
    changed = array.astype(float if isinstance(value, float) else object)
    changed[index] = value
    return changed


INVALID_INPUTS = [
    ({"x": X[:, :2]}, r"Linear\(3, 4\) got 2 features"),
    ({"x": np.c_[X, Y]}, "label column"),
    ({"x": X[:, 0]}, r"reshape\(-1, 1\)"),
    ({"x": [[1, 2, 3], [1, 2]], "y": [0, 1]}, "differ in length"),
    ({"x": replace_element(X, (41, 2), np.nan)}, "NaN in row 41, column 2"),
    (
        {"x": replace_element(X, (41, 2), np.nan), "validation": 0.5},
        "^x has NaN in row 41, column 2",
    ),
    ({"x": replace_element(X, (7, 0), -np.inf)}, "-inf in row 7, column 0"),
    ({"x": replace_element(X, (7, 0), None)}, "row 7, column 0"),
    ({"x": replace_element(X, (7, 1), "n/a")}, "'n/a' in row 7, column 1"),
    ({"x": np.ma.masked_equal(X, X[3, 1])}, "row 3, column 1"),
    ({"x": X + 1j}, "real numbers"),
    ({"x": X[:0], "y": Y[:0]}, "no rows"),
    ({"x": [], "y": []}, "no rows"),
    ({"y": Y[1:]}, "50 rows but y has 49"),
    ({"y": 0 * Y}, "only one class"),
    ({"y": np.arange(50) % 3}, "3 classes .* 2 outputs"),
    ({"y": 2 * np.eye(2)[Y]}, "summing to 1"),
    ({"y": replace_element(Y, 9, np.nan)}, "row 9 has no label"),
    ({"y": ["a", np.nan] * 25}, "row 1 has no label"),
    ({"y": ["a", 1] * 25}, "mixed types"),
    ({"y": np.ma.masked_equal(Y, 1)}, "row 1 has no label"),
    ({"epochs": 0}, "epochs"),
    ({"validation": 20}, "fraction of the rows"),
    ({"validation": 1.0}, "between 0 and 1"),
    ({"validation": 0.001}, "too few"),
    (
        {"validation": (replace_element(X, (4, 1), np.inf), Y)},
        "validation rows, .* row 4, column 1",
    ),
    ({"validation": (X, Y + 1)}, "validation rows, .* label 2"),
    ({"validation": (X[:, :2], Y)}, "validation rows"),
    ({"sample_weight": Y[1:]}, r"\(49,\).* 50 rows"),
    ({"sample_weight": -Y}, "non-negative"),
    ({"sample_weight": 0 * Y}, "all zero"),
    ({"class_weight": {"1": 2}}, "unknown label '1'"),
    ({"stop": EarlyStopping()}, "pass validation="),
    ({"stop": EarlyStopping}, r"EarlyStopping\(\)"),
    ({"stop": TargetReached(0, "accuracy")}, "unknown metric 'accuracy'"),
    ({"callbacks": EarlyStopping()}, "stop="),
    ({"checkpoint": "missing/run.npz"}, "no directory"),
]


@pytest.mark.parametrize("encoder", [None, Standardise()], ids=repr)
@pytest.mark.parametrize(
    ("changes", "message"), INVALID_INPUTS, ids=[text for _, text in INVALID_INPUTS]
)
def test_invalid_input_raises_without_side_effects(
    changes, message, encoder, make_trainer, weights
):
    rejected, fresh = (
        make_trainer(None, Classifier(m.NN2Layer(3, 4, 2, rng=0), encoder=encoder))
        for _ in range(2)
    )
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        rejected.fit(**({"x": X, "y": Y} | changes))
    for trainer in rejected, fresh:
        trainer.fit(2 * X, np.array(["other", "labels"])[Y], 1)
    assert (weights(rejected) == weights(fresh)).all()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, replace_element(Y, 9, np.nan), "y has NaN in row 9"),
        (X, X, r"\(\d+, 1\) and \(\d+, 3\)"),
        (X, ["a"] * 50, "needs a Classifier"),
        (replace_element(X, (2, 1), 1e50), Y, "row 2, column 1.*too large for float32"),
    ],
)
def test_invalid_regression_input_raises_specific_error(x, y, message, make_trainer):
    with pytest.raises(ValueError, match=message):
        make_trainer(None, Regressor(m.Linear(3, 1), dtype=np.float32)).fit(x, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"engine": "fast"}, "'fast'"),
        ({"clip": 0}, "clip"),
        ({"clip": 1, "optimiser": LBFGS()}, "unclipped gradient"),
        ({"optimiser": SGD}, r"SGD\(\)"),
        ({"machine": m.Linear(3, 2)}, "Classifier or a Regressor"),
        ({"machine": Classifier(m.Linear(3, 2).freeze())}, "frozen"),
    ],
)
def test_invalid_trainer_argument_raises_specific_error(options, message, make_trainer):
    with pytest.raises((ValueError, TypeError), match=message):
        make_trainer(**options).fit(X, Y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("lr", [5, 1e30])
def test_divergence_rolls_back_to_last_finite_epoch(lr, dtype, make_trainer, weights):
    diverging, stopped = (
        make_trainer(SGD(lr, 0.5), Regressor(m.Linear(3, 1, rng=0), dtype=dtype)) for _ in range(2)
    )
    with pytest.raises(DivergenceError, match="lower learning rate") as caught:
        diverging.fit(X, Y, 500)
    history = caught.value.history
    assert f"diverged in epoch {history.epochs + 1}" in str(caught.value)
    assert history.stop_reason == f"diverged in epoch {history.epochs + 1}"
    assert (history.epochs > 0) == (lr == 5)

    if history.epochs:
        stopped.fit(X, Y, history.epochs)
    assert (weights(diverging) == weights(stopped)).all()


@pytest.mark.parametrize("optimiser", [SGD(), Adam(), LBFGS()], ids=repr)
def test_nan_gradient_raises_divergence_error(optimiser, make_trainer, weights):
    class NanGradient(m.Identity):
        def slope(self, inp, out):
            return np.nan

    trainer = make_trainer(optimiser, Regressor(m.Sequential(m.Linear(3, 1, rng=0), NanGradient())))
    before = weights(trainer)
    with pytest.raises(DivergenceError, match="epoch 1"):
        trainer.fit(X, Y)
    assert (weights(trainer) == before).all()


def test_large_targets_do_not_trigger_divergence(make_trainer):
    history = make_trainer(SGD(0.1), Regressor(m.Linear(3, 1, rng=0))).fit(X, 1e15 * X[:, 0])
    assert history.train_loss[-1] < 1e-3 * history.train_loss[0]


@pytest.mark.parametrize("optimiser", [Adam(0.01), LBFGS()], ids=repr)
@pytest.mark.usefixtures("ctrl_c")
def test_training_can_resume_after_sigint(optimiser, make_trainer):
    class InterruptsAtStepTen(m.Identity):
        steps = 0

        def slope(self, inp, out):
            self.steps += 1
            if self.steps == 10:
                signal.raise_signal(signal.SIGINT)
            return 1.0

    machine = Classifier(
        m.Sequential(m.NNLayer(3, 4, 0), InterruptsAtStepTen(), m.NNLayer(4, 2, 1))
    )
    trainer, untrained = make_trainer(optimiser, machine), machine.evaluate(X, Y).loss
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(X, Y, 1000)

    interrupted = machine.evaluate(X, Y).loss
    assert trainer.history.stop_reason == "interrupted"
    assert trainer.fit(X, Y, 20).epochs == 20
    assert machine.evaluate(X, Y).loss < interrupted < untrained
