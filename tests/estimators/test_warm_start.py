"""Assigned weights, warm starts, early stopping, and the warnings about a poor fit."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import neural_network
from sklearn.base import clone
from sklearn.datasets import load_wine, make_classification
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import log_loss

from bprop import estimators
from bprop.estimators import MLPClassifier, MLPRegressor
from bprop.estimators.monitor import EpochMonitor
from bprop.modules import Absolute

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(120, 4))
Y = 2 * X[:, 0] + np.sin(X[:, 1])
NOISY = X[:, 0] + np.random.default_rng(1).normal(size=120) > 0


def create_model(cls=MLPRegressor, **settings):
    defaults = {"hidden_layer_sizes": (8,), "random_state": 0, "max_iter": 8, "engine": "numpy"}
    return cls(**defaults | {"batch_size": 16} | settings)


def flatten_weights(model):
    return np.concatenate(model.coefs_ + model.intercepts_, axis=None)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "coefs_", [0 * w for w in model.coefs_]),
        lambda model: setattr(model, "intercepts_", [b + 1 for b in model.intercepts_]),
        lambda model: model.partial_fit(X, Y),
        lambda model: model.set_params(warm_start=True).fit(X, Y),
        lambda model: model.fit(X, -Y),
    ],
)
def test_saved_weights_can_be_reassigned(change, dtype):
    model = create_model(dtype=dtype).fit(X, Y)
    before, saved = model.predict(X), (model.coefs_, model.intercepts_)
    change(model)
    assert (model.predict(X) != before).any()
    model.coefs_, model.intercepts_ = saved
    np.testing.assert_array_equal(model.predict(X), before)


def test_weight_edits_synchronise_in_both_directions():
    model = pickle.loads(pickle.dumps(create_model(hidden_layer_sizes=()).fit(X, Y)))
    assigned = np.ones((4, 1))
    model.coefs_[0], model.intercepts_ = assigned, [np.array([2.0])]
    np.testing.assert_allclose(model.predict(X), X.sum(axis=1) + 2)
    assigned[3] = 0
    model.intercepts_[0] += 1
    np.testing.assert_allclose(model.machine_.predict(X), X[:, :3].sum(axis=1) + 3)
    model.machine_.params()[0].x = 5.0
    assert (model.coefs_[0] == 5).all()
    model.coefs_[0] = np.ones(4)
    with pytest.raises(ValueError, match="shapes"):
        model.predict(X)


def test_assigned_weights_may_remove_hidden_units():
    model = create_model().fit(X, Y)
    model.coefs_[1][5:] = 0
    expected = model.predict(X)
    model.coefs_ = [model.coefs_[0][:, :5], model.coefs_[1][:5]]
    model.intercepts_[0] = model.intercepts_[0][:5]
    np.testing.assert_allclose(model.predict(X), expected)


@pytest.mark.parametrize(
    ("cls", "y"),
    [
        ("MLPRegressor", Y),
        ("MLPRegressor", X[:, :2]),
        ("MLPClassifier", np.where(NOISY, "yes", "no")),
        ("MLPClassifier", X.argmax(axis=1)),
        ("MLPClassifier", (X > 0).astype(int)),
    ],
)
def test_assigned_scikit_learn_weights_predict_without_fit(cls, y):
    reference = getattr(neural_network, cls)(hidden_layer_sizes=(8,), max_iter=3).fit(X, y)
    actual = create_model(getattr(estimators, cls), warm_start=True, learning_rate_init=1e-9)
    actual.coefs_ = reference.coefs_
    with pytest.raises(NotFittedError):
        actual.predict(X)
    for name in "intercepts_", "out_activation_", "classes_":
        if hasattr(reference, name):
            setattr(actual, name, getattr(reference, name))
    assert actual.score(X, y) == pytest.approx(reference.score(X, y))
    np.testing.assert_allclose(
        flatten_weights(actual.fit(X, y)), flatten_weights(reference), atol=1e-6
    )


@pytest.mark.parametrize(("cls", "y"), [(MLPRegressor, Y), (MLPClassifier, NOISY)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dropout": 0.3, "dtype": "float32"},
        {"learning_rate_init": 0.3, "n_iter_no_change": 50},
        {"solver": "sgd", "learning_rate": "invscaling"},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 1, "n_iter_no_change": 3},
        {"early_stopping": True, "learning_rate_init": 0.2, "n_iter_no_change": 50},
    ],
    ids=str,
)
def test_warm_starts_match_one_uninterrupted_fit(settings, cls, y):
    uninterrupted = create_model(cls, max_iter=18, **settings).fit(X, y)
    resumed = create_model(cls, warm_start=True, **settings)
    for epochs in 9, 7, 2:
        resumed = pickle.loads(pickle.dumps(resumed.set_params(max_iter=epochs).fit(X, y)))
    np.testing.assert_array_equal(flatten_weights(resumed), flatten_weights(uninterrupted))
    assert resumed.loss_curve_ == uninterrupted.loss_curve_
    assert resumed.best_validation_score_ == uninterrupted.best_validation_score_


def test_warm_start_stops_at_the_same_epoch_as_an_uninterrupted_fit():
    uninterrupted = create_model(max_iter=40, tol=10).fit(X, Y)
    resumed = create_model(max_iter=8, tol=10, warm_start=True).fit(X, Y).fit(X, Y)
    assert 8 < len(resumed.loss_curve_) == uninterrupted.n_iter_ < 16


def test_warm_start_with_changed_data_or_weights_resets_best_epoch():
    model = create_model(early_stopping=True, warm_start=True, learning_rate_init=0.05).fit(X, Y)
    assert model.fit(X, Y + 5).score(X, Y + 5) > 0.5
    model.coefs_ = [0 * w for w in model.coefs_]
    assert model.set_params(max_iter=1).fit(X, Y + 5).score(X, Y + 5) < 0


def test_a_warm_start_may_change_the_solver():
    model = create_model(warm_start=True).fit(X, Y)
    for settings in {"solver": "sgd", "momentum": 0}, {"momentum": 0.9}, {"solver": "lbfgs"}:
        before = model.loss_
        assert model.set_params(**settings).fit(X, Y).loss_ < before


def test_early_stopping_continues_while_imbalanced_loss_decreases():
    x, y = make_classification(400, 6, weights=[0.9], flip_y=0, random_state=3)
    model = MLPClassifier(early_stopping=True, max_iter=40, random_state=0).fit(x, y)
    assert (np.diff(model.validation_loss_curve_) < 0).all()
    assert model.n_iter_ == 40


def test_early_stopping_restores_minimum_validation_loss():
    model = create_model(MLPClassifier, early_stopping=True, learning_rate_init=0.05, max_iter=200)
    model.fit(X[:40], NOISY[:40], X_val=X[40:], y_val=NOISY[40:])
    assert model.n_iter_ < 200
    loss = log_loss(NOISY[40:], model.predict_proba(X[40:]))
    assert loss == pytest.approx(min(model.validation_loss_curve_))


@pytest.mark.parametrize("engine", ["numpy", "compiled"])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_divergence_or_interrupt_restores_best_epoch(error, engine, monkeypatch):
    def fail_in_epoch_six(monitor):
        if monitor.model.n_iter_ == 4:
            monitor.optimiser.lr = 1.0  # this learning rate increases the loss without overflow
        if monitor.model.n_iter_ == 5:
            monitor.optimiser.lr = 1e200
            if error is KeyboardInterrupt:
                raise KeyboardInterrupt

    monkeypatch.setattr(EpochMonitor, "_update_learning_rate", fail_in_epoch_six)
    model = create_model(early_stopping=True, engine=engine)
    with pytest.raises(error):
        model.fit(X[:80], Y[:80], X_val=X[80:], y_val=Y[80:])
    curve = model.validation_loss_curve_
    assert len(curve) == 5
    assert np.mean((model.predict(X[80:]) - Y[80:]) ** 2) / 2 == pytest.approx(min(curve))
    assert min(curve) < curve[-1]
    assert model.score(X[80:], Y[80:]) == pytest.approx(model.best_validation_score_)


@pytest.mark.parametrize("learning_rate", [0.5, 1e100])
def test_diverging_warm_start_restores_previous_best_epoch(learning_rate):
    settings = {"solver": "sgd", "activation": "identity", "batch_size": 60, "max_iter": 30}
    model = create_model(early_stopping=True, warm_start=True, learning_rate_init=0.02, **settings)
    expected, expected_score = flatten_weights(model.fit(X, Y)), model.best_validation_score_
    with pytest.raises(ValueError, match="diverged"):
        model.set_params(learning_rate_init=10 * learning_rate).fit(X, Y)
    assert (model.n_iter_ > 0) == (learning_rate == 0.5)
    np.testing.assert_array_equal(flatten_weights(model), expected)
    assert model.best_validation_score_ == expected_score


def test_pickled_state_has_no_private_attribute_names():
    model = create_model(MLPClassifier, early_stopping=True).fit(X, NOISY)
    assert [key for key in model.__getstate__() if key.startswith("_")] == []


def collect_warnings(model, x, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        clone(model).fit(x, y)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("model", "x", "y", "cause"),
    [
        (MLPClassifier((50,), random_state=0), *load_wine(return_X_y=True), "column 12"),
        (create_model(), pd.DataFrame(X * [1, 1e5, 1, 1], columns=list("abcd")), Y, "column 'b'"),
        (create_model(), X * 1e-6, Y, "no column spans"),
        (create_model(), X, 3e5 + 5e4 * Y, "y is not scaled"),
        (create_model(), X, 1e-4 * Y, "y is not scaled"),
        (create_model(alpha=1e5, solver="lbfgs", max_iter=50), X, Y, "alpha"),
        (
            create_model(MLPClassifier, max_iter=200),
            np.ones((120, 1)),
            NOISY,
            "X does not predict y",
        ),
    ],
)
def test_warning_reports_the_cause_if_fit_does_not_outperform_a_constant_predictor(
    model, x, y, cause
):
    assert cause in collect_warnings(model, x, y).partition("no better than a constant")[2]


def test_fit_above_baseline_warns_only_about_max_iter():
    outliers = np.where(np.arange(120) % 10, Y, 1000)
    robust = create_model(learning_rate_init=0.03, cost=Absolute())
    for model, y in (
        (robust, outliers),
        (create_model(MLPClassifier, learning_rate_init=0.03), NOISY),
    ):
        message = collect_warnings(model, X, y)
        assert "raise max_iter" in message
        assert "constant" not in message


@pytest.mark.parametrize(
    ("name", "value"),
    [("alpha", -1), ("solver", "newton"), ("max_iter", 2.5), ("dtype", int), ("tol", np.nan)],
)
def test_out_of_range_parameter_raises_with_its_name(name, value):
    with pytest.raises(ValueError, match=f"'{name}' parameter of MLPRegressor must be"):
        MLPRegressor(**{name: value}).fit(X, Y)
