import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bprop import estimators
from bprop.datasets import load_iris
from bprop.estimators import MLPClassifier, MLPRegressor
from bprop.estimators.regressor import Poisson
from bprop.gradcheck import check_function
from bprop.modules import Absolute, Elementwise, Euclidean, LeakyReLU, Sigmoid, State

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(120, 4))
TARGETS = {
    "binary": ("MLPClassifier", np.where(X[:, 0] + X[:, 1] > 0, "yes", "no")),
    "multiclass": ("MLPClassifier", X[:, :3].argmax(axis=1) * 10),
    "multilabel": ("MLPClassifier", (X[:, :3] > 0).astype(int)),
    "real": ("MLPRegressor", X[:, 0] * X[:, 1]),
    "several reals": ("MLPRegressor", X[:, :2] ** 2),
}
LABELS, REALS = TARGETS["binary"][1], TARGETS["real"][1]


def create_estimator_pair(class_name, **settings):
    """Return scikit-learn's estimator and bprop's, configured to take identical steps."""
    defaults = {"random_state": 3, "shuffle": False, "batch_size": 40, "tol": 1e-4, "max_iter": 15}
    defaults |= {"hidden_layer_sizes": (6, 5), "alpha": 0.1, "learning_rate_init": 0.01}
    return [
        getattr(library, class_name)(**defaults | settings)
        for library in (neural_network, estimators)
    ]


def assert_same_weights(reference, actual, tolerance=1e-5):
    arrays = (model.coefs_ + model.intercepts_ for model in (reference, actual))
    for expected, actual_array in zip(*arrays, strict=True):
        np.testing.assert_allclose(actual_array, expected, atol=tolerance)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("target", TARGETS)
def test_training_matches_scikit_learn(target, solver):
    class_name, y = TARGETS[target]
    reference, actual = (
        model.fit(X, y)
        for model in create_estimator_pair(class_name, solver=solver, activation="tanh")
    )
    # scikit-learn adds Adam's epsilon before the bias correction, and bprop after it.
    assert_same_weights(reference, actual, 1e-3 if solver == "adam" else 1e-10)
    assert {name for name in vars(reference) if name.endswith("_")} <= set(dir(actual))
    for name in "n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_":
        assert getattr(actual, name) == getattr(reference, name)
    np.testing.assert_allclose(actual.loss_curve_, reference.loss_curve_, rtol=0.01)
    if class_name == "MLPClassifier":
        np.testing.assert_allclose(actual.predict_proba(X), reference.predict_proba(X), atol=1e-3)
        np.testing.assert_array_equal(actual.predict(X), reference.predict(X), strict=True)
    else:
        np.testing.assert_allclose(actual.predict(X), reference.predict(X), atol=1e-3, strict=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "logistic"},
        {"activation": "identity", "nesterovs_momentum": False},
        {"hidden_layer_sizes": ()},
        {"loss": "poisson"},
        {"learning_rate": "invscaling", "momentum": 0, "power_t": 0.3},
        {"learning_rate": "adaptive", "momentum": 0, "tol": 1, "n_iter_no_change": 1},
        {"tol": 0.02, "n_iter_no_change": 2},
        {"solver": "lbfgs", "max_iter": 4},
    ],
    ids=str,
)
def test_each_parameter_matches_scikit_learn(settings):
    models = create_estimator_pair("MLPRegressor", **{"solver": "sgd"} | settings)
    reference, actual = (model.fit(X, np.abs(REALS)) for model in models)
    assert actual.n_iter_ == reference.n_iter_
    assert_same_weights(reference, actual, 1e-8)


@pytest.mark.parametrize("class_name", ["MLPClassifier", "MLPRegressor"])
def test_defaults_match_scikit_learn_except_tol(class_name):
    reference, actual = (
        getattr(library, class_name)().get_params() for library in (neural_network, estimators)
    )
    assert {name for name in reference if actual[name] != reference[name]} == {"tol"}


def test_partial_fit_matches_scikit_learn_across_pickling():
    reference, actual = create_estimator_pair("MLPClassifier", solver="sgd")
    for model in reference, actual:
        model.partial_fit(X[LABELS == "no"][:40], ["no"] * 40, classes=["yes", "no"])
        model.partial_fit(X, LABELS)
    actual = pickle.loads(pickle.dumps(actual))
    for model in reference, actual:
        model.partial_fit(X, LABELS)
    assert_same_weights(reference, actual, 1e-10)
    actual.set_params(warm_start=True, max_iter=3).fit(X, LABELS)
    assert len(actual.loss_curve_) == 6


def test_rejected_input_leaves_fitted_model_unchanged():
    model = MLPClassifier(max_iter=3).fit(X, LABELS)
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match="maybe"):
        model.partial_fit(X[:2], ["maybe", "no"])
    with pytest.raises(ValueError, match="one class"):
        model.fit(X[:, :2], ["no"] * len(X))
    np.testing.assert_array_equal(model.predict_proba(X), before)


@pytest.mark.parametrize("name", ["max_fun", "dropout", "early_stopping"])
def test_lbfgs_rejects_unsupported_parameters(name):
    value = {"max_fun": 5, "dropout": 0.5, "early_stopping": True}[name]
    with pytest.raises(ValueError, match=name):
        MLPClassifier(solver="lbfgs", **{name: value}).fit(X, LABELS)


class Softsign(Elementwise):
    def fprop(self, inp, out):
        out.x = inp.x / (1 + np.abs(inp.x))

    def slope(self, inp, out):
        return 1 / (1 + np.abs(inp.x)) ** 2


@pytest.mark.parametrize("activation", [Softsign(), Softsign, LeakyReLU, lambda n: Sigmoid(n, 2)])
def test_activation_accepts_module_class_or_factory(activation):
    model = MLPClassifier((7, 5), activation, learning_rate_init=0.05, max_iter=40, random_state=0)
    assert model.set_params(cost=Euclidean()).fit(X, LABELS).score(X, LABELS) > 0.95
    assert "ReLU()" not in repr(model.machine_.net).replace("LeakyReLU", "")


def test_absolute_cost_converges_to_median():
    y = np.where(np.arange(120) % 4, 1.0, 9.0)
    model = MLPRegressor(cost=Absolute(), learning_rate_init=0.01, random_state=0)
    assert model.fit(np.ones((120, 1)), y).predict([[1]]) == pytest.approx(1, abs=0.2)


def test_poisson_passes_gradient_check():
    def run_poisson(log_mean, target, upstream=None):
        states, cost = (State(log_mean), State(target), State()), Poisson()
        cost.fprop(*states)
        if upstream is None:
            return states[2].x
        states[2].dx = upstream
        cost.bprop(*states)
        return states[0].dx, states[1].dx

    assert check_function(
        run_poisson, lambda dy, a, b: run_poisson(a, b, dy), X[:3], 1 + X[3:6] ** 2, rng=0
    )


def test_class_weight_shifts_predicted_probability():
    x, y = np.ones((100, 1)), np.arange(100) < 10
    for class_weight, expected in (None, 0.1), ("balanced", 0.5), ({True: 36}, 0.8):
        model = MLPClassifier(solver="lbfgs", class_weight=class_weight, random_state=0).fit(x, y)
        assert model.predict_proba(x[:1])[0, 1] == pytest.approx(expected, abs=0.01)


def test_dropout_applies_only_in_training():
    without_dropout, with_dropout = (
        MLPRegressor(dropout=d, max_iter=4, random_state=0) for d in (0, 0.5)
    )
    assert with_dropout.fit(X, REALS).loss_curve_ != without_dropout.fit(X, REALS).loss_curve_
    np.testing.assert_array_equal(with_dropout.predict(X), with_dropout.predict(X))


def test_early_stopping_restores_best_epoch_on_explicit_validation_set():
    model = MLPRegressor(early_stopping=True, learning_rate_init=0.02, random_state=0)
    model.fit(X[:20], REALS[:20], X_val=X[20:], y_val=REALS[20:])
    best = np.argmax(model.validation_scores_)
    assert best < model.n_iter_ - 1 < 199
    assert model.score(X[20:], REALS[20:]) == pytest.approx(model.best_validation_score_)
    errors = model.predict(X[20:]) - REALS[20:]
    assert model.validation_loss_curve_[best] == pytest.approx(np.mean(errors**2) / 2)


def test_averaged_weights_are_used_only_if_loss_is_lower():
    def compute_losses(**settings):
        models = (MLPClassifier(tol=tol, random_state=0, **settings) for tol in ("auto", 1e-4))
        return [log_loss(noisy, model.fit(X, noisy).predict_proba(X)) for model in models]

    noisy = np.random.default_rng(1).random(120) < 0.5
    averaged, last = compute_losses(hidden_layer_sizes=(), learning_rate_init=0.5, batch_size=10)
    assert averaged < last
    averaged, last = compute_losses(max_iter=10)
    assert averaged == last


def test_estimator_supports_pipeline_grid_search_and_dataframe():
    frame = pd.DataFrame(X * 1000, columns=list("abcd"))
    model = MLPClassifier(learning_rate_init=0.05, max_iter=20, random_state=0)
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), model)
    assert cross_val_score(pipeline, frame, LABELS, cv=2).min() > 0.85
    grid = {"mlpclassifier__activation": ["relu", Softsign()], "mlpclassifier__alpha": [1e4, 0]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(frame, LABELS)
    assert search.best_params_["mlpclassifier__alpha"] == 0
    with pytest.raises(ValueError, match="same order"):
        search.best_estimator_[-1].predict(frame[list("dcba")])


def test_large_input_is_predicted_in_chunks():
    wide_x = np.tile(X, 25)
    model = MLPClassifier(max_iter=2, random_state=0).fit(wide_x, LABELS)
    assert model.coefs_[0].dtype == np.float32
    large_x = np.tile(wide_x, (1000, 1))
    tracemalloc.start()
    probabilities = model.predict_proba(large_x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large_x.nbytes / 5
    np.testing.assert_allclose(probabilities[-120:], model.predict_proba(wide_x), atol=1e-5)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-12)
    assert (
        model.predict(sparse.csr_array(large_x[:24000])) == model.predict(large_x[:24000])
    ).all()
    large_x[100_000, 7] = np.nan
    with pytest.raises(ValueError, match="NaN in row 100000, column 7"):
        model.predict(large_x)


def test_memory_divergence_and_convergence_failures_are_reported():
    with pytest.raises(MemoryError, match=r"4-1000000-1000000-1 network .* [\d,.]+ GB"):
        MLPClassifier((10**6, 10**6)).fit(X, LABELS)
    with pytest.raises(ValueError, match="diverged"):
        MLPRegressor(solver="sgd", learning_rate_init=10).fit(X * 100, REALS)
    with pytest.warns(ConvergenceWarning):
        MLPClassifier(max_iter=2).fit(X, LABELS)


def test_lbfgs_stops_when_loss_stops_decreasing():
    iris = load_iris()
    x = (iris.x - iris.x.mean(0)) / iris.x.std(0)
    for seed in range(6):
        model = MLPClassifier(solver="lbfgs", alpha=10, max_iter=1000, random_state=seed)
        assert model.fit(x[seed % 2 :: 2], iris.labels[seed % 2 :: 2]).n_iter_ < 600
