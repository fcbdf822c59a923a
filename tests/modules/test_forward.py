"""Every module's fprop equals a scalar reference implementation for one sample.

A gradient check cannot detect an incorrect fprop that has a matching bprop.
"""

import itertools
import math
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bprop import modules as m

ABSTRACT = {m.Module, m.Layer, m.Cost, m.Elementwise}
CASES = {}
sizes = st.integers(1, 4)
pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


def register_case(*classes):
    """Register a builder, which returns a module, its reference function and the row shapes."""
    return lambda build: CASES.update(dict.fromkeys(classes, build)) or build


def sigmoid(z):
    return (1 + math.tanh(z / 2)) / 2


def apply_weights(weight, row):
    return [math.fsum(w * x for w, x in zip(weights, row, strict=True)) for weights in weight.x]


def apply_tanh(bias, row):
    return [math.tanh(x + b) for x, b in zip(row, bias.x, strict=True)]


def softmax(row):
    return [1 / math.fsum(math.exp(other - x) for other in row) for x in row]


@register_case(m.Identity, m.StdSigmoid, m.ReLU, m.GELU, m.LeakyReLU, m.Dropout, m.GaussianNoise)
def build_elementwise_case(draw, cls):
    setting = draw(st.floats(0.01, 0.9))
    module = cls() if cls in (m.Identity, m.StdSigmoid, m.ReLU, m.GELU) else cls(setting)
    compute_expected_output = {
        m.StdSigmoid: lambda x: 1.7159 * (2 * sigmoid(4 * x / 3) - 1),
        m.ReLU: lambda x: (x + abs(x)) / 2,
        m.GELU: lambda x: x * statistics.NormalDist().cdf(x),
        m.LeakyReLU: lambda x: max(x, setting * x),
    }.get(cls, float)
    return (
        module,
        np.vectorize(compute_expected_output),
        draw(st.lists(sizes, min_size=1, max_size=3)),
    )


@register_case(m.Bias, m.Tanh, m.Sigmoid)
def build_biased_case(draw, cls):
    n, gain = draw(sizes), draw(st.floats(0.1, 4))
    module = cls(n, gain) if cls is m.Sigmoid else cls(n)
    activate = {m.Bias: float, m.Tanh: math.tanh, m.Sigmoid: lambda z: sigmoid(gain * z)}[cls]
    return module, lambda row: [activate(row[i] + module.bias.x[i]) for i in range(n)], [n]


@register_case(m.Linear)
def build_linear_case(draw, cls):
    module = cls(n := draw(sizes), draw(sizes))
    return module, lambda row: apply_weights(module.weight, row), [n]


@register_case(m.ScaledLinear)
def build_scaled_linear_case(draw, cls):
    module = cls(n := draw(sizes), draw(sizes))
    return module, lambda row: apply_weights(module.weight, row * module.scale.x), [n]


@register_case(m.Ensemble)
def build_ensemble_case(draw, cls):
    module = cls(network_count := draw(sizes), [n := draw(sizes), draw(sizes), draw(sizes)], "tanh")

    def run_network(row, index):
        def apply_layer(i, x):
            return np.split(
                apply_weights(module.weights[i], x) + module.biases[i].x, network_count
            )[index]

        return apply_layer(1, np.tanh(apply_layer(0, row)))

    return (
        module,
        lambda row: np.mean([run_network(row, i) for i in range(network_count)], axis=0),
        [n],
    )


@register_case(m.NNLayer, m.NN2Layer)
def build_network_case(draw, cls):
    widths = [draw(sizes) for _ in range(2 if cls is m.NNLayer else 3)]
    module = cls(*widths)

    def compute_expected_output(row):
        params = module.params()
        for weight, bias, width in zip(params[::2], params[1::2], widths[1:], strict=True):
            row = apply_tanh(bias, apply_weights(weight, row))
            assert len(row) == width
        return row

    return module, compute_expected_output, widths[:1]


@register_case(m.Softmax)
def build_softmax_case(draw, cls):
    return cls(), softmax, [draw(sizes)]


@register_case(m.Euclidean, m.Absolute, m.Huber, m.BinaryCE, m.PerceptronCost)
def build_summed_cost_case(draw, cls):
    delta, shape = draw(st.floats(0.1, 3)), [draw(sizes)]
    term = {
        m.Euclidean: lambda y, t: (y - t) ** 2 / 2,
        m.Absolute: lambda y, t: max(y - t, t - y),
        m.Huber: lambda y, t: ((y - t) ** 2 - max(abs(y - t) - delta, 0) ** 2) / 2,
        m.BinaryCE: lambda y, t: (
            t * math.log(1 + math.exp(-y)) + (1 - t) * math.log(1 + math.exp(y))
        ),
        m.PerceptronCost: lambda y, t: abs(y * t) if (y > 0) != (t > 0) else 0,
    }[cls]
    module = cls(delta) if cls is m.Huber else cls()
    return module, lambda y, t: [math.fsum(map(term, y, t, strict=True))], shape, shape


@register_case(m.SoftmaxCE)
def build_cross_entropy_case(draw, cls):
    def compute_expected_output(y, target):
        return [-math.fsum(t * math.log(p) for t, p in zip(target, softmax(y), strict=True))]

    shape = [draw(sizes)]
    return cls(), compute_expected_output, shape, shape


@register_case(m.Add, m.Join)
def build_join_case(draw, cls):
    widths = draw(st.lists(sizes, min_size=1, max_size=3))
    if cls is m.Add:
        return cls(), lambda *rows: list(map(sum, zip(*rows, strict=True))), *[widths] * len(widths)
    return cls(), lambda *rows: list(itertools.chain(*rows)), *([n] for n in widths)


@register_case(m.Sequential, m.Parallel, m.Fork, m.Sum, m.Concat, m.Residual)
def build_container_case(draw, cls):
    n = draw(sizes)
    first, second = m.Linear(n, n), m.Tanh(n)

    def apply_first(row):
        return np.array(apply_weights(first.weight, row))

    def apply_second(row):
        return np.array(apply_tanh(second.bias, row))

    if cls is m.Parallel:
        return cls(first, second), lambda a, b: [*apply_first(a), *apply_second(b)], [n], [n]
    if cls is m.Fork:
        return (
            cls(first, second, join=m.Absolute()),
            lambda a: [sum(abs(apply_first(a) - apply_second(a)))],
            [n],
        )
    compute_expected_output = {
        m.Sequential: lambda row: apply_second(apply_first(row)),
        m.Sum: lambda row: apply_first(row) + apply_second(row),
        m.Concat: lambda row: [*apply_first(row), *apply_second(row)],
        m.Residual: lambda row: row + apply_second(apply_first(row)),
    }[cls]
    return cls(first, second), compute_expected_output, [n]


@register_case(m.Flatten)
def build_flatten_case(draw, cls):
    shape = draw(st.lists(sizes, min_size=1, max_size=3))
    return cls(), lambda sample: [sample[i] for i in np.ndindex(*shape)], shape


@register_case(m.RBF)
def build_rbf_case(draw, cls):
    gain = draw(st.sampled_from([1, -1, 0.3]))
    module = cls(n := draw(sizes), draw(sizes), gain)
    return module, lambda x: [gain / 2 * math.dist(x, c) ** 2 for c in module.centres.x], [n]


@register_case(m.LogAdd)
def build_log_add_case(draw, cls):
    beta, shape = draw(st.sampled_from([1, -1, 2.5])), draw(st.lists(sizes, min_size=1, max_size=3))

    def compute_expected_output(sample):
        groups = [sample] if len(shape) == 1 else sample
        return [math.log(sum(math.exp(beta * x) for x in group.flat)) / beta for group in groups]

    return cls(beta), compute_expected_output, shape


def map_windows(image, size, stride, function):
    tops, lefts = (
        range(0, n - k + 1, s) for n, k, s in zip(image.shape, size, stride, strict=True)
    )
    return np.array([[function(image[y:, x:][: size[0], : size[1]]) for x in lefts] for y in tops])


@register_case(m.Conv2D)
def build_conv2d_case(draw, cls):
    n_in, n_out, size, stride = draw(sizes), draw(sizes), draw(pairs), draw(pairs)
    padding = draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    full = [(i, o) for o in range(n_out) for i in range(n_in)]
    table = draw(st.none() | st.lists(st.sampled_from(full), min_size=1, unique=True))
    module = cls(n_in, n_out, size, stride, padding, table)

    def compute_expected_output(sample):
        padded = np.pad(sample, [(0, 0), *((p, p) for p in padding)])
        maps = [map_windows(padded[0], size, stride, lambda _, b=bias: b) for bias in module.bias.x]
        for (i, o), kernel in zip(table or full, module.weight.x.reshape(-1, *size), strict=True):
            maps[o] += map_windows(
                padded[i], size, stride, lambda window, k=kernel: np.vdot(window, k)
            )
        return maps

    extent = [
        max(1, k - 2 * p) + draw(st.integers(0, 4)) for k, p in zip(size, padding, strict=True)
    ]
    return module, compute_expected_output, [n_in, *extent]


@register_case(m.Subsample, m.MaxPool2D)
def build_pooling_case(draw, cls):
    n, size, stride = draw(sizes), draw(pairs), draw(st.none() | pairs)
    module = cls(n, size, stride) if cls is m.Subsample else cls(size, stride)

    def compute_expected_output(sample):
        if cls is m.MaxPool2D:
            return [map_windows(image, size, stride or size, np.max) for image in sample]
        parts = zip(sample, module.coefficient.x, module.bias.x, strict=True)
        return [c * map_windows(image, size, stride or size, np.sum) + b for image, c, b in parts]

    return module, compute_expected_output, [n, *(k + draw(st.integers(0, 4)) for k in size)]


@register_case(m.Multiply)
def build_multiply_case(draw, cls):
    shapes = [[draw(sizes)]] * draw(sizes)
    return cls(), lambda *rows: list(map(math.prod, zip(*rows, strict=True))), *shapes


@register_case(m.Pruned)
def build_pruned_case(draw, cls):
    module, compute_expected_output, shape = build_linear_case(draw, m.Linear)
    return cls(module), compute_expected_output, shape


@register_case(m.LayerNorm, m.BatchNorm)
def build_normalisation_case(draw, cls):
    module = cls(n := draw(sizes), eps=0.1)
    if cls is m.BatchNorm:
        module.mean.x, module.variance.x = 0.5, 3.0

    def compute_expected_output(row):
        row_statistics = statistics.fmean(row), statistics.pvariance(row)
        mean, variance = row_statistics if cls is m.LayerNorm else (0.5, 3.0)
        parts = zip(row, module.weight.x, module.bias.x, strict=True)
        return [w * (x - mean) / math.sqrt(variance + 0.1) + b for x, w, b in parts]

    return module, compute_expected_output, [n]


@register_case(m.Embedding)
def build_embedding_case(draw, cls):
    """Precede the embedding with a layer that converts the random inputs to ids."""

    class Ids(m.Module):
        def fprop(self, inp, out):
            out.x = np.floor(inp.x) % n_ids

    module = cls(n_ids := draw(sizes), draw(sizes))
    net = m.Sequential(Ids(), module)
    return net, lambda row: [module.weight.x[math.floor(x) % n_ids] for x in row], [draw(sizes)]


@register_case(m.Select, m.Padding)
def build_selection_case(draw, cls):
    shape, index = [draw(sizes) + 1, draw(sizes) + 1], draw(st.sampled_from([1, -1, slice(1, 3)]))
    if cls is m.Padding:
        return cls(0), list, shape
    if draw(st.booleans()):
        return cls(index), lambda steps: list(steps)[index], shape
    return cls(index, axis=2), lambda steps: [list(step)[index] for step in steps], shape


@register_case(m.Recurrent, m.RNN, m.GRU, m.LSTM)
def build_recurrent_case(draw, cls):
    n_in, n = draw(sizes), draw(sizes)
    composed = m.Sequential(m.Join(), m.NNLayer(n_in + n, n))
    module = cls(composed, n) if cls is m.Recurrent else cls(n_in, n)
    activate = np.vectorize(sigmoid)

    def run_time_step(x, h, c):
        weight, bias, *rest = module.params()
        if cls is m.Recurrent:
            return apply_tanh(bias, apply_weights(weight, [*x, *h])), c
        a, b = (
            np.reshape(z, (-1, n))
            for z in (apply_weights(weight, x) + bias.x, apply_weights(rest[0], h))
        )
        if cls is m.RNN:
            return np.tanh(a + b)[0], c
        gates = activate(a + b)
        if cls is m.GRU:
            return gates[1] * h + (1 - gates[1]) * np.tanh(a[2] + gates[0] * (b[2] + rest[1].x)), c
        c = gates[1] * c + gates[0] * np.tanh(a[2] + b[2])
        return gates[3] * np.tanh(c), c

    def compute_expected_output(steps):
        start = np.zeros(n), np.zeros(n)
        states = itertools.accumulate(
            steps, lambda state, x: run_time_step(x, *state), initial=start
        )
        return [h for h, _ in states][1:]

    return module, compute_expected_output, [draw(sizes), n_in]


@register_case(m.Conv1D)
def build_conv1d_case(draw, cls):
    n_in, size, stride, (before, after) = draw(sizes), draw(sizes), draw(sizes), draw(pairs)
    module = cls(n_in, draw(sizes), size, stride, (before - 1, after - 1))

    def compute_expected_output(steps):
        steps = np.pad(steps, [(before - 1, after - 1), (0, 0)])
        kernels = list(zip(module.weight.x, module.bias.x, strict=True))
        starts = range(0, len(steps) - size + 1, stride)
        return [[np.vdot(steps[t : t + size].T, w) + b for w, b in kernels] for t in starts]

    return module, compute_expected_output, [size + draw(st.integers(0, 4)), n_in]


@register_case(m.Attention)
def build_attention_case(draw, cls):
    heads, d, causal = draw(sizes), draw(sizes), draw(st.booleans())
    module = cls(heads * d, heads, causal)

    def compute_expected_output(steps):
        w_in, b_in, w_out, b_out = module.params()
        parts = [np.reshape(apply_weights(w_in, x) + b_in.x, (3, heads, d)) for x in steps]
        for t, (q, _, _) in enumerate(parts):
            visible, mixed = parts[: t + 1] if causal else parts, []
            for head in range(heads):
                scores = np.array([q[head] @ k[head] / math.sqrt(d) for _, k, _ in visible])
                probabilities = np.exp(scores - np.logaddexp.reduce(scores))
                mixed += list(probabilities @ [v[head] for _, _, v in visible])
            yield apply_weights(w_out, mixed) + b_out.x

    return module, lambda steps: list(compute_expected_output(steps)), [draw(sizes), heads * d]


def test_every_module_has_a_reference_implementation():
    exported = (getattr(m, name) for name in m.__all__ if name[0].isupper())
    assert {cls for cls in exported if issubclass(cls, m.Module)} - ABSTRACT == set(CASES)


@pytest.mark.parametrize("cls", CASES, ids=lambda cls: cls.__name__)
@given(data=st.data(), batch=sizes, seed=st.integers(0, 999))
def test_fprop_equals_the_reference_implementation(cls, data, batch, seed):
    rng = np.random.default_rng(seed)
    module, compute_expected_output, *shapes = CASES[cls](data.draw, cls)
    for param in module.params():
        param.x = rng.normal(size=param.x.shape)
    inputs = [rng.normal(0, 2, (batch, *shape)) for shape in shapes]

    outputs = module(*inputs)

    expected = np.array(
        [compute_expected_output(*sample) for sample in zip(*inputs, strict=True)], float
    )
    np.testing.assert_allclose(outputs, expected, rtol=1e-10, atol=1e-11, strict=True)
    if cls is not m.SoftmaxCE and cls is not m.BinaryCE:  # these two ranges assume valid targets
        low, high = module.output_range
        assert low <= outputs.min() <= outputs.max() <= high


def compute_training_output(module, seed):
    inp, out = m.State(np.full((200, 100), 3.0), training=True, rng=seed), m.State()
    module.fprop(inp, out)
    return out.x


def test_dropout_in_training_zeroes_the_specified_fraction_and_preserves_the_mean():
    out = compute_training_output(m.Dropout(0.25), 0)
    assert set(out.flat) == {0, 4}
    assert (out == 0).mean() == pytest.approx(0.25, abs=0.01)


def test_gaussian_noise_in_training_has_the_specified_standard_deviation():
    out = compute_training_output(m.GaussianNoise(0.5), 0)
    assert (out.mean(), out.std()) == pytest.approx((3, 0.5), abs=0.01)


LARGE_INPUT, TARGET = [[1e4, -1e4]], [[0, 1]]
EXTREMES = [  # each case is (module, inputs, out.x, first input's dx when out.dx is 1)
    (m.Tanh(2), [LARGE_INPUT], [1, -1], [0, 0]),
    (m.Sigmoid(2, gain=4), [LARGE_INPUT], [1, 0], [0, 0]),
    (m.StdSigmoid(), [LARGE_INPUT], [1.7159, -1.7159], [0, 0]),
    (m.Softmax(), [LARGE_INPUT], [1, 0], [0, 0]),
    (m.LogAdd(), [LARGE_INPUT], [1e4], [1, 0]),
    (m.LogAdd(-2), [LARGE_INPUT], [-1e4], [0, 1]),
    (m.SoftmaxCE(), [LARGE_INPUT, TARGET], [2e4], [1, -1]),
    (m.SoftmaxCE(), [LARGE_INPUT, [[1, 0]]], [0], [0, 0]),
    (m.BinaryCE(), [LARGE_INPUT, TARGET], [2e4], [1, -1]),
    (m.BinaryCE(), [LARGE_INPUT, [[1, 0]]], [0], [0, 0]),
    (m.Euclidean(), [LARGE_INPUT, [[0, 0]]], [1e8], [1e4, -1e4]),
    (m.Absolute(), [LARGE_INPUT, TARGET], [20001], [1, -1]),
    (m.Huber(), [LARGE_INPUT, TARGET], [20000], [1, -1]),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("module", "inputs", "x", "dx"), EXTREMES, ids=repr)
def test_large_magnitude_inputs_produce_finite_and_correct_outputs(module, inputs, x, dx, dtype):
    *states, out = *(m.State(rows, dtype=dtype) for rows in inputs), m.State()
    module.fprop(*states, out)
    out.dx = out.ddx = 1.0
    module.bprop(*states, out)
    module.bbprop(*states, out)
    np.testing.assert_allclose(out.x, [x], rtol=1e-6)
    np.testing.assert_allclose(states[0].dx, [dx], atol=1e-6)
    assert all(np.isfinite([state.dx, state.ddx]).all() for state in states)


def test_rbf_is_accurate_for_inputs_with_a_large_offset():
    rbf = m.RBF(2, 2)
    rbf.centres.cast(np.float32)
    rbf.centres.x = [[1e4, 1e4], [1e4 + 1, 1e4]]
    np.testing.assert_allclose(rbf([1e4, 1e4 + 0.5]), [[0.125, 0.625]], rtol=1e-6)
