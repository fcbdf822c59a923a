"""`partial_fit` on one batch takes a single compiled step, with the same result as a fit."""

import pickle

import numpy as np
import pytest

from bprop.estimators import MLPClassifier, MLPRegressor, base

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 10, 3))
WEIGHTS = RNG.random((6, 10))


def fit_incrementally(cls, y, weights, **settings):
    model = cls(hidden_layer_sizes=(4,), random_state=0, alpha=0.1, **settings)
    options = {"classes": np.unique(y)} if cls is MLPClassifier else {}
    for index in range(len(X)):
        model.partial_fit(X[index], y[index], weights[index], **options)
        if index == 2:
            model = pickle.loads(pickle.dumps(model))
        if index == 3:
            model.set_params(learning_rate_init=0.01).coefs_[0] *= 0.5
    return model


@pytest.mark.parametrize(
    ("cls", "y", "weights", "settings"),
    [
        (MLPClassifier, X.argmax(axis=2), [None] * 6, {"dropout": 0.3}),
        (MLPClassifier, np.where(X[..., 0] > 0, "a", "b"), WEIGHTS, {}),
        (MLPClassifier, X > 0, [None] * 6, {"solver": "sgd"}),
        (MLPRegressor, X[..., 0], [None] * 6, {"solver": "sgd", "learning_rate": "invscaling"}),
    ],
)
def test_single_steps_match_one_epoch_fits(monkeypatch, cls, y, weights, settings):
    stepped = fit_incrementally(cls, y, weights, **settings)
    monkeypatch.setattr(base, "run_epoch_as_step", lambda *args: None)
    fitted = fit_incrementally(cls, y, weights, engine="numpy", **settings)
    assert (stepped.history_.engine, stepped.history_.epochs, stepped.t_) == ("compiled", 1, 60)
    np.testing.assert_allclose(stepped.loss_curve_, fitted.loss_curve_, rtol=1e-10)
    for actual, expected in zip(stepped.coefs_, fitted.coefs_, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("x", "y", "weights", "message"),
    [
        (X[0] * np.nan, X[0, :, 0], None, "NaN"),
        (X[0], X[0, :, 0] * np.inf, None, "infinity"),
        (X[0], X[0, 1:, 0], None, "inconsistent numbers of samples"),
        (X[0], X[0, :, 0], np.zeros(10), "all zero"),
        (X[0] * 1e200, X[0, :, 0], None, "diverged"),
    ],
)
def test_rejected_batch_leaves_weights_unchanged(x, y, weights, message):
    model = fit_incrementally(MLPRegressor, X[..., 0], [None] * 6)
    before = model.predict(X[1])
    with pytest.raises(ValueError, match=message):
        model.partial_fit(x, y, weights)
    np.testing.assert_allclose(model.predict(X[1]), before, rtol=1e-14)
