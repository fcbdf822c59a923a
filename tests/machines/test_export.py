"""Tests of ONNX export: graph inputs and outputs, user-defined modules, and export errors."""

import sys
import threading
import types

import numpy as np
import pytest
from onnx_runtime import HAS_ONNX_RUNTIME, create_session, run_session

from bprop import modules as m
from bprop.machines import (
    Chain,
    Classifier,
    Encoder,
    Log,
    MinMax,
    OneHot,
    PiecewiseLinear,
    Regressor,
    RobustScale,
    Standardise,
    TableEncoder,
    load,
)

pytest.importorskip("onnx")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((40, 3))
FLOAT_DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


class UserModule(m.Module):
    def __init__(self, function):
        self.function = function
        self.weight = m.Param(np.random.default_rng(0).standard_normal((3, 3)))

    def fprop(self, inp, out):
        out.x = self.function(self, inp.x)


class Centre(Encoder):
    def learn(self, rows):
        self.mean = rows.mean(axis=0)

    def encode(self, rows):
        return np.tanh(rows - self.mean)


def fit_preprocessing(machine, x, y):
    machine.examples(x, y, fit=True)
    return machine


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def assert_exports(machine, path, x):
    machine.export(path)
    session, tolerance = create_session(str(path)), 100 * np.finfo(machine.dtype).eps
    is_float32 = session.get_inputs()[0].type == "tensor(float)"
    for rows in x[:1], x[:2], x:
        rows = rows.astype(np.float32) if is_float32 else rows
        actual = run_session(session, rows)
        if isinstance(machine, Classifier):
            assert actual.pop(0).tolist() == machine.predict(rows).tolist()
        [values], expected = actual, getattr(machine, "predict_proba", machine.predict)(rows)
        np.testing.assert_allclose(values, expected, rtol=tolerance, atol=tolerance, strict=True)
    return session


ENCODERS = {
    "Standardise": (Standardise(), X * 5 + 3),
    "MinMax": (MinMax(), X),
    "Log": (Log(0.1), abs(X)),
    "Log of large numbers": (Log(-50), 60 + abs(X)),
    "Chain": (Chain(Chain(Log(), RobustScale()), Standardise()), abs(X)),
    "PiecewiseLinear": (PiecewiseLinear(4), X),
    "OneHot": (OneHot(), np.rint(X).astype(int)),
    "OneHot of tenths": (OneHot(), np.resize([1, 2, 3, 4, 5, 6, 9.1], (40, 3))),
    "timestamps": (Standardise(), 1.7e9 + X),
    "user-defined": (Centre(), X),
}


@FLOAT_DTYPES
@pytest.mark.parametrize("name", ENCODERS)
def test_exported_graph_includes_the_encoder(path, name, dtype):
    encoder, x = ENCODERS[name]
    width = Chain(encoder).fit(x).transform(x).shape[1]
    machine = fit_preprocessing(
        Regressor(m.Linear(width, 2, rng=0), encoder=encoder, dtype=dtype), x, X[:, :2]
    )
    [metadata] = assert_exports(machine, path, x).get_inputs()
    needs_double = dtype == np.float64 or "tenths" in name or name == "timestamps"
    assert metadata.type == ("tensor(double)" if needs_double else "tensor(float)")
    assert (metadata.name, metadata.shape) == ("x", ["batch", 3])


@FLOAT_DTYPES
@pytest.mark.parametrize("y", [X[:, 0], X[:, :1], X[:, :2]], ids=["vector", "column", "table"])
def test_regressor_output_has_the_units_and_shape_of_the_target(path, y, dtype):
    net = m.Linear(3, y[0].size, rng=0)
    machine = fit_preprocessing(
        Regressor(net, target_encoder=Standardise(), dtype=dtype), X, 3 * y + 100
    )
    [metadata] = assert_exports(machine, path, X).get_outputs()
    assert (metadata.name, metadata.shape) == ("predictions", ["batch", *y.shape[1:]])


@FLOAT_DTYPES
@pytest.mark.parametrize(
    ("cost", "n_outputs", "classes"),
    [
        (m.SoftmaxCE, 3, ["cat", "Käfer", "犬"]),
        (m.SoftmaxCE, 2, np.array(["no", "yes"], object)),
        (m.BinaryCE, 1, [False, True]),
        (m.BinaryCE, 3, [0.5, 1.5, 7.0]),
        (m.Euclidean, 1, [-1, 2**60 + 1]),
        (m.Euclidean, 3, np.array([9, 3, 5], np.uint8)),
    ],
)
def test_classifier_outputs_labels_and_probabilities(path, cost, n_outputs, classes, dtype):
    machine = Classifier(m.Linear(3, n_outputs, rng=0), cost(), classes=classes, dtype=dtype)
    session = assert_exports(fit_preprocessing(machine, X, np.resize(classes, 40)), path, X)
    assert [output.name for output in session.get_outputs()] == ["labels", "probabilities"]


def test_sequence_classifier_outputs_one_label_per_time_step(path):
    x = RNG.integers(0, 5, (20, 6))
    net = m.Sequential(m.Embedding(5, 4, rng=0), m.RNN(4, 5, rng=1))
    assert_exports(
        fit_preprocessing(Classifier(net, m.SoftmaxCE()), x, np.array([*"abcde"])[x]), path, x
    )


def test_loaded_convolution_exports_without_example(path, tmp_path):
    x, net = RNG.random((9, 1, 5, 4)), m.Sequential(m.Conv2D(1, 2, 3, rng=0), m.Flatten())
    with pytest.raises(ValueError, match=r"input shape is unknown.*example="):
        Regressor(net).export(path)
    fit_preprocessing(Regressor(net), x, np.ones((9, 12))).save(tmp_path / "saved.npz")
    assert_exports(load(tmp_path / "saved.npz"), path, x)


def test_untrained_perceptron_exports_without_example(path):
    assert_exports(Classifier(m.Sequential(m.Dropout(), m.NNLayer(3, 4, rng=0))), path, X)


@pytest.mark.parametrize("invalid_id", [9, -1, 1.5, np.nan])
def test_invalid_embedding_id_raises_in_the_runtime(path, invalid_id):
    Regressor(m.Embedding(9, 2, rng=0)).export(path, example=[[0, 8]])
    with pytest.raises(
        Exception, match="out of data bounds" if HAS_ONNX_RUNTIME else "out of bounds"
    ):
        run_session(create_session(str(path)), [[0, invalid_id]])


def test_integer_too_large_for_float32_raises_in_the_runtime(path):
    hashing = UserModule(lambda self, x: (x.astype(int) * 1001) % 7)
    Regressor(hashing, dtype=np.float32).export(path, example=[[1, 2]])
    session = create_session(str(path))
    assert run_session(session, [[3, 100]])[0].tolist() == [[0, 0]]
    # Only ONNX Runtime names the node that failed.
    message = "integer_too_large" if HAS_ONNX_RUNTIME else "out of bounds"
    with pytest.raises(Exception, match=message):
        run_session(session, [[3, 100_001]])


def write_columns(self, x):
    result = np.zeros_like(x, shape=(len(x), 6))
    result[:, ::2] = x
    np.add.at(result, (np.arange(len(x)), x.argmin(axis=1)), 5)
    return result


FUNCTIONS = {
    "any numpy on the weights": lambda self, x: x @ np.linalg.inv(self.weight.x),
    "a look-up in the weights": lambda self, x: self.weight.x[x.argmax(axis=1)],
    "one element per row": lambda self, x: x[np.arange(len(x)), x.argmax(axis=1)][:, None],
    "a column of ones": lambda self, x: np.hstack([x, np.ones((len(x), 1))]),
    "a tiled weight": lambda self, x: x * np.tile(self.weight.x[0], (len(x), 1)),
    "rows merged": lambda self, x: np.tanh(x.reshape(-1, 1) * [1, 2]).reshape(len(x), 3, 2)[:, 1:],
    "columns merged": lambda self, x: np.tanh(x.T.ravel()).reshape(3, -1).T @ self.weight.x,
    "outer products": lambda self, x: np.einsum("bi,bj,jk->bik", x, x, self.weight.x),
    "a scaled product": lambda self, x: (x / 3) @ self.weight.x * 0.1,
    "swish": lambda self, x: x / (1 + np.exp(-1.702 * x)),
    "writes": write_columns,
    "the mean of the batch": lambda self, x: x - x.mean(axis=0),
    "independent of the input": lambda self, x: np.ones((len(x), 2)),
}


@FLOAT_DTYPES
@pytest.mark.parametrize("name", FUNCTIONS)
def test_user_defined_module_exports(path, name, dtype):
    machine = Regressor(UserModule(FUNCTIONS[name]), dtype=dtype)
    machine.row_shapes = ((3,),)
    assert_exports(machine, path, X)


def count_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


def catch_trace_error(self, x):
    try:
        return np.sort(x)
    except ValueError:
        return x


UNSUPPORTED_FUNCTIONS = {
    r"<lambda> \(line \d+\) calls sort": lambda self, x: np.sort(x),
    r"catch_trace_error \(line \d+\) calls sort": catch_trace_error,
    "branches on the data": lambda self, x: x if x.sum() > 0 else -x,
    "loop over the rows.*inspect UserModule": lambda self, x: np.stack([row * 2 for row in x]),
    "operations depend on.*inspect UserModule": lambda self, x: x if len(x) < 1000 else -x,
    "not an affine.*inspect UserModule": lambda self, x: x + np.arange(len(x))[:, None],
    "batch size 1,.*inspect UserModule": lambda self, x: x if len(x) > 1 else -x,
    "depends on the batch size.*inspect UserModule": lambda self, x: x @ x.T,
    "between calls; inspect UserModule": count_calls,
    "same rows differ.*inspect UserModule": lambda self, x: x + np.random.default_rng().random(),
}


@pytest.mark.parametrize("message", UNSUPPORTED_FUNCTIONS)
def test_failed_export_reports_the_cause_and_preserves_the_existing_file(path, message):
    machine = Regressor(
        m.Sequential(m.Linear(3, 3, rng=0), UserModule(UNSUPPORTED_FUNCTIONS[message]))
    )
    path.write_bytes(b"the old model")
    for target in path, path.with_name("new.onnx"):
        with pytest.raises(ValueError, match=f"cannot export this machine: .*{message}"):
            machine.export(target)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"the old model"


def test_unsupported_machines_and_arguments_are_rejected(path):
    class CustomClassifier(Classifier):
        def predict(self, x):
            return self.predict_proba(x)[:, 1] > 0.9

    def make_linear():
        return m.Linear(3, 2, rng=0)

    text, days = np.array([["a", "b", "c"]] * 40), np.array(["2020", "2021"], "datetime64[D]")
    diverged, locked = make_linear(), make_linear()
    diverged.weight.x, locked.lock = np.nan, threading.Lock()
    machines = {
        "OneHot has the symbol 'a'": fit_preprocessing(
            Regressor(make_linear(), encoder=OneHot()), text, X[:, :2]
        ),
        "a TableEncoder": Regressor(make_linear(), encoder=TableEncoder([], None)),
        r"Standardise\(\) is not fitted": Regressor(make_linear(), encoder=Standardise()),
        "all numbers or all strings": Classifier(make_linear(), classes=days),
        "CustomClassifier overrides `predict`": CustomClassifier(make_linear()),
        "the weights are finite": Regressor(diverged),
        "deepcopy.*lock": Regressor(locked),
    }
    for message, machine in machines.items():
        with pytest.raises(ValueError, match=message):
            machine.export(path)
    with pytest.raises(ValueError, match="got 2 features"):
        Regressor(make_linear()).export(path, example=X[:, :2])
    with pytest.raises(FileNotFoundError, match="there is no directory"):
        Regressor(make_linear()).export(path / "model.onnx")
    assert not list(path.parent.iterdir())


def test_export_does_not_modify_user_objects(path):
    inputs_seen = []

    def store_input(self, x):
        self.last = self.notes.last = x
        inputs_seen.append(x)
        return self.numpy.tanh(x)

    module = UserModule(store_input)
    module.notes, module.numpy = types.SimpleNamespace(), np
    before = dict(vars(module))
    Regressor(module).export(path, example=X)
    assert vars(module) == before
    assert (vars(module.notes), inputs_seen) == ({}, [])


def test_missing_onnx_package_raises_import_error(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "bprop.engine.onnx.model", raising=False)
    with pytest.raises(ImportError, match="pip install onnx"):
        Regressor(m.Linear(3, 1)).export(path)
