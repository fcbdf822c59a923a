"""Each built-in module's exported graph reproduces the machine's outputs."""

import numpy as np
import pytest
from onnx_runtime import create_session, run_session

from bprop import modules as m
from bprop.gradcheck.examples import find_module_classes, make_example
from bprop.machines import Regressor

onnx = pytest.importorskip("onnx")
BATCH_SIZES = (1, 6, 35)
FLOAT_DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def make_normal_sampler(*shape):
    return lambda rng, batch: rng.standard_normal((batch, *shape))


def make_id_sampler(*shape, min_id=0):
    return lambda rng, batch: rng.integers(min_id, 9, (batch, *shape))


def sample_padded_ids(rng, batch):
    return np.where(
        np.arange(7) < rng.integers(1, 8, (batch, 1)), make_id_sampler(7)(rng, batch), -1
    )


def make_example_sampler(example):
    """Return a sampler of normal rows if `example` is a shape, or else of the rows of `example`."""
    if isinstance(example, tuple):
        return make_normal_sampler(*example[1:])
    return lambda rng, batch: rng.choice(example, batch)


def check_export(path, net, samplers, dtype):
    """Export with perturbed weights, compare at each batch size, and return the operator names."""
    rng, machine = np.random.default_rng(0), Regressor(net, dtype=dtype)
    for param in machine.params():
        param.x = param.x + 0.2 * rng.standard_normal(param.x.shape)
    for buffer in machine.buffers():
        buffer.x = buffer.x * rng.uniform(0.5, 2, buffer.x.shape)

    def sample_rows(batch):
        return tuple(sampler(rng, batch).astype(dtype) for sampler in samplers)

    example = sample_rows(2)
    machine.export(path, example if len(samplers) > 1 else example[0])
    session, tolerance = create_session(str(path)), 200 * np.finfo(dtype).eps
    for batch in BATCH_SIZES:
        x = sample_rows(batch)
        [actual], expected = run_session(session, *x), machine.predict(x if len(x) > 1 else x[0])
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
    return [node.op_type for node in onnx.load(path).graph.node]


@FLOAT_DTYPES
@pytest.mark.parametrize("cls", find_module_classes(vars(m).values()), ids=lambda cls: cls.__name__)
def test_builtin_module_export_matches_predict(tmp_path, cls, dtype):
    module, *inputs = make_example(cls)
    check_export(tmp_path / "m.onnx", module, [make_example_sampler(x) for x in inputs], dtype)


def build_lenet():
    table = [(0, 0), (1, 0), (1, 1), (2, 2), (0, 3), (2, 3)]
    return m.Sequential(
        m.Conv2D(1, 3, 3, padding=1, rng=0),
        m.BatchNorm(3),
        m.ReLU(),
        m.MaxPool2D(),
        m.Conv2D(3, 4, (3, 2), table=table, rng=1),
        m.Subsample(4),
        m.Flatten(),
        m.Linear(16, 3, rng=2),
        m.Softmax(),
    )


def build_padded_network(*layers):
    return m.Sequential(m.Padding(-1), m.Embedding(9, 4, rng=0), *layers, m.Select(-1))


NETWORKS = {
    "lenet": (build_lenet, make_normal_sampler(1, 12, 10)),
    "one pixel out": (lambda: m.Conv2D(2, 1, 4, rng=0), make_normal_sampler(2, 4, 4)),
    "one pixel kernels": (lambda: m.Conv2D(2, 3, 1, stride=2, rng=0), make_normal_sampler(2, 5, 5)),
    "a column kernel": (
        lambda: m.Conv2D(2, 3, (3, 1), padding=(2, 0), rng=0),
        make_normal_sampler(2, 5, 4),
    ),
    "strides with gaps": (lambda: m.Conv2D(1, 1, 2, stride=3, rng=0), make_normal_sampler(1, 9, 8)),
    "pooling to one pixel": (lambda: m.MaxPool2D(3), make_normal_sampler(1, 3, 4)),
    "one column": (lambda: m.NN2Layer(1, 1, 1, rng=0), make_normal_sampler(1)),
    "one step": (lambda: m.LSTM(1, 1, rng=0), make_normal_sampler(1, 1)),
    "one id": (lambda: m.Embedding(9, 1, rng=0), make_id_sampler(1)),
    "reversed": (
        lambda: m.Sequential(m.Select("::-2"), m.GRU(3, 2, rng=0)),
        make_normal_sampler(6, 3),
    ),
    "padded LSTM": (lambda: build_padded_network(m.LSTM(4, 3, rng=1)), sample_padded_ids),
    "padded Conv1D": (
        lambda: build_padded_network(m.Conv1D(4, 3, 3, 2, (2, 1), rng=1)),
        sample_padded_ids,
    ),
    "padded transformer": (
        lambda: build_padded_network(
            m.Residual(m.Attention(4, heads=2, causal=True, rng=1)), m.LayerNorm(4), m.GELU()
        ),
        sample_padded_ids,
    ),
    "ids beside numbers": (
        lambda: m.Sequential(
            m.Parallel(m.Sequential(m.Embedding(9, 2, rng=0), m.Flatten()), m.Identity()),
            m.Linear(7, 2, rng=1),
        ),
        make_id_sampler(2),
        make_normal_sampler(3),
    ),
}


@FLOAT_DTYPES
@pytest.mark.parametrize("name", NETWORKS)
def test_network_export_matches_predict(tmp_path, name, dtype):
    build, *samplers = NETWORKS[name]
    check_export(tmp_path / "m.onnx", build(), samplers, dtype)


def test_convolutional_network_uses_native_onnx_operators(tmp_path):
    operators = check_export(
        tmp_path / "m.onnx", build_lenet(), [make_normal_sampler(1, 12, 10)], np.float32
    )
    assert operators.count("Conv") == 2
    assert {"Relu", "MaxPool", "AveragePool", "MatMul", "Softmax"} <= set(operators)
    assert not {"Gather", "ScatterElements", "Expand", "Exp"} & set(operators)


def test_perceptron_exports_without_redundant_operators(tmp_path):
    net = m.Sequential(m.Linear(5, 4, rng=0), m.Tanh(4), m.Dropout(0.5), m.Linear(4, 2, rng=1))
    operators = check_export(tmp_path / "m.onnx", net, [make_normal_sampler(5)], np.float64)
    assert operators == ["MatMul", "Add", "Tanh", "MatMul", "Identity"]


def test_recurrent_layer_stores_its_weights_once(tmp_path):
    net = m.LSTM(64, 64, rng=0)
    check_export(tmp_path / "m.onnx", net, [make_normal_sampler(12, 64)], np.float64)
    assert (tmp_path / "m.onnx").stat().st_size < 1.2 * sum(
        param.x.nbytes for param in net.params()
    )
