"""Tests of exporting the estimators to ONNX files."""

import numpy as np
import pandas as pd
import pytest
from onnx_runtime import create_session, run_session
from sklearn.exceptions import NotFittedError

from bprop.estimators import MLPClassifier, MLPRegressor

pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).standard_normal((50, 3))
SETTINGS = {"hidden_layer_sizes": (5,), "max_iter": 3, "random_state": 0, "engine": "numpy"}


def export_and_run(model, tmp_path, x):
    model.export(tmp_path / "model.onnx")
    return run_session(create_session(str(tmp_path / "model.onnx")), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("y", [X[:, 0] > 0, np.array([*"abc"])[X.argmax(axis=1)], X > 0])
def test_exported_classifier_matches_predictions(tmp_path, y, dtype):
    x = pd.DataFrame(X.astype(dtype), columns=[*"uvw"])
    model = MLPClassifier(**SETTINGS).fit(x, y)
    labels, probabilities = export_and_run(model, tmp_path, x)
    assert labels.tolist() == model.predict(x).tolist()
    tolerance = 50 * np.finfo(dtype).eps
    np.testing.assert_allclose(probabilities, model.predict_proba(x), tolerance, strict=True)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.parametrize("y", [abs(X[:, 0]), abs(X)])
def test_exported_regressor_uses_edited_weights(tmp_path, y, loss):
    model = MLPRegressor(loss, dropout=0.2, **SETTINGS).fit(X, y)
    model.coefs_[0] *= 2
    [predictions] = export_and_run(model, tmp_path, X)
    np.testing.assert_allclose(predictions, model.predict(X), 1e-12, strict=True)


def test_export_rejects_unfitted_estimator(tmp_path):
    with pytest.raises(NotFittedError):
        MLPRegressor().export(tmp_path / "model.onnx")
