"""Outputs and gradients equal PyTorch's, within 1e-10 in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bprop import modules as m

torch = pytest.importorskip("torch")
functional = torch.nn.functional

seeds, sizes = st.integers(0, 999), st.integers(1, 4)
pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
extents = st.tuples(st.integers(3, 8), st.integers(3, 8))


def assert_matches_pytorch(module, function, *inputs, training=False):
    """Compare `module` with `function`, which takes the inputs and then the parameters."""
    rng, out = np.random.default_rng(0), m.State()
    states = [m.State(x, training=training) for x in inputs]
    for param in module.params():
        param.x = rng.normal(size=param.x.shape)
    module.clear_dx()
    module.fprop(*states, out)
    out.dx = rng.normal(size=out.x.shape)
    module.bprop(*states, out)

    tensors = [torch.tensor(state.x, requires_grad=True) for state in states + module.params()]
    expected = function(*tensors)
    expected.backward(torch.tensor(out.dx))
    np.testing.assert_allclose(out.x, expected.detach().numpy(), rtol=0, atol=1e-10, strict=True)
    for state, tensor in zip(states + module.params(), tensors, strict=True):
        gradient = 0 if tensor.grad is None else tensor.grad.numpy()
        np.testing.assert_allclose(state.dx, gradient, rtol=0, atol=1e-10)


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(0, 2, shape)


@given(seeds, sizes, sizes, sizes, pairs, pairs, st.tuples(*[st.integers(0, 3)] * 2), extents)
def test_conv2d_matches_pytorch(seed, batch, n_in, n_out, size, stride, padding, extent):
    assert_matches_pytorch(
        m.Conv2D(n_in, n_out, size, stride, padding),
        lambda x, weight, bias: functional.conv2d(x, weight, bias, stride, padding),
        sample_normal(seed, batch, n_in, *extent),
    )


def test_connection_table_matches_a_grouped_convolution():
    table = [(2 * (o // 3) + i, o) for o in range(6) for i in range(2)]
    assert_matches_pytorch(
        m.Conv2D(4, 6, 3, table=table),
        lambda x, weight, bias: functional.conv2d(x, weight.reshape(6, 2, 3, 3), bias, groups=2),
        sample_normal(0, 2, 4, 5, 6),
    )


@given(seeds, sizes, sizes, pairs, st.none() | pairs, extents, st.booleans())
def test_max_pooling_matches_pytorch(seed, batch, n_maps, size, stride, extent, with_ties):
    x = sample_normal(seed, batch, n_maps, *extent)
    assert_matches_pytorch(
        m.MaxPool2D(size, stride),
        lambda x: functional.max_pool2d(x, size, stride),
        np.sign(x) if with_ties else x,
    )


@given(seeds, sizes, sizes, pairs, st.none() | pairs, extents)
def test_subsample_matches_scaled_average_pooling(seed, batch, n_maps, size, stride, extent):
    def subsample(x, coefficient, bias):
        sums = functional.avg_pool2d(x, size, stride, divisor_override=1)
        return coefficient[:, None, None] * sums + bias[:, None, None]

    assert_matches_pytorch(
        m.Subsample(n_maps, size, stride), subsample, sample_normal(seed, batch, n_maps, *extent)
    )


@pytest.mark.parametrize(
    ("cost", "loss", "options", "scale"),
    [
        (m.Euclidean(), "mse_loss", {}, 0.5),
        (m.Absolute(), "l1_loss", {}, 1),
        (m.Huber(0.7), "huber_loss", {"delta": 0.7}, 1),
        (m.SoftmaxCE(), "cross_entropy", {}, 1),
        (m.BinaryCE(), "binary_cross_entropy_with_logits", {}, 1),
    ],
    ids=repr,
)
@given(seeds, sizes, sizes)
def test_costs_match_pytorch_losses(cost, loss, options, scale, seed, batch, n):
    def compute_energy(y, target):
        terms = getattr(functional, loss)(y, target, reduction="none", **options)
        return scale * terms.reshape(batch, -1).sum(1, keepdim=True)

    target = np.random.default_rng(seed + 1).random((batch, n))
    assert_matches_pytorch(cost, compute_energy, sample_normal(seed, batch, n), target)


modes = st.booleans()


@given(seeds, sizes, sizes, sizes)
def test_dense_layers_and_cost_match_pytorch_on_sequences(seed, batch, time, n):
    def compute_energy(x, target, weight, bias):
        logits = functional.gelu(functional.linear(x, weight, bias))
        terms = functional.cross_entropy(logits.mT, target.mT, reduction="none")
        return terms.sum(1, keepdim=True)

    net = m.Sequential(m.Linear(n, 3), m.Bias(3), m.GELU())
    target = np.random.default_rng(seed).random((batch, time, 3))
    net_with_cost = m.Parallel(net, m.Identity(), join=m.SoftmaxCE())
    assert_matches_pytorch(
        net_with_cost, compute_energy, sample_normal(seed, batch, time, n), target
    )


@given(seeds, sizes, sizes, st.lists(sizes, min_size=2, max_size=3), modes)
def test_embedding_matches_pytorch(seed, n_ids, size, shape, training):
    assert_matches_pytorch(
        m.Embedding(n_ids, size),
        lambda ids, weight: functional.embedding(ids.long(), weight),
        np.random.default_rng(seed).integers(n_ids, size=shape),
        training=training,
    )


@given(seeds, st.lists(sizes, min_size=2, max_size=4), modes)
def test_layer_norm_matches_pytorch(seed, shape, training):
    assert_matches_pytorch(
        m.LayerNorm(shape[-1]),
        lambda x, weight, bias: functional.layer_norm(x, shape[-1:], weight, bias),
        sample_normal(seed, *shape),
        training=training,
    )


@given(seeds, st.integers(2, 5), st.lists(sizes, min_size=1, max_size=3))
def test_batch_norm_and_its_running_statistics_match_pytorch(seed, batch, shape):
    axis = 2 if len(shape) == 2 else 1  # PyTorch puts the feature axis before the time axis
    module = m.BatchNorm(shape[axis - 1])
    reference = torch.nn.BatchNorm1d(module.size).double()
    running = reference.running_mean, reference.running_var
    for step, training in enumerate([True, True, False, True, False]):

        def apply_batch_norm(x, weight, bias, training=training):
            y = functional.batch_norm(x.movedim(axis, 1), *running, weight, bias, training)
            return y.movedim(1, axis)

        assert_matches_pytorch(
            module, apply_batch_norm, sample_normal(seed + step, batch, *shape), training=training
        )
        np.testing.assert_allclose([module.mean.x, module.variance.x], running, rtol=0, atol=1e-10)


@given(seeds, sizes, sizes, sizes, pairs, st.integers(0, 3), st.integers(3, 8), modes)
def test_conv1d_matches_pytorch(seed, batch, n_in, n_out, window, padding, time, training):
    size, stride = window
    assert_matches_pytorch(
        m.Conv1D(n_in, n_out, size, stride, padding),
        lambda x, weight, bias: functional.conv1d(x.mT, weight, bias, stride, padding).mT,
        sample_normal(seed, batch, time, n_in),
        training=training,
    )


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@given(seeds, sizes, sizes, sizes, sizes, modes)
def test_recurrent_layers_match_pytorch(name, seed, batch, time, n_in, n, training):
    reference = getattr(torch.nn, name)(n_in, n, batch_first=True).double().train(training)

    def run_reference(x, weight_ih, bias_ih, weight_hh, bias_n=None):
        bias_hh = 0 * bias_ih if bias_n is None else functional.pad(bias_n, (2 * n, 0))
        values = weight_ih, weight_hh, bias_ih, bias_hh
        params = dict(zip(reference.state_dict(), values, strict=True))
        return torch.func.functional_call(reference, params, x)[0]

    x = sample_normal(seed, batch, time, n_in)
    assert_matches_pytorch(getattr(m, name)(n_in, n), run_reference, x, training=training)


@given(seeds, sizes, sizes, pairs, st.booleans(), st.booleans(), modes)
def test_attention_matches_pytorch(seed, batch, time, split, causal, is_padded, training):
    heads, size = split[0], split[0] * split[1]
    reference = torch.nn.MultiheadAttention(size, heads, batch_first=True).double().train(training)
    x = sample_normal(seed, batch, time, size) / 2
    lengths = np.random.default_rng(seed).integers(1, time + 1, batch) if is_padded else [time]
    is_padding = np.broadcast_to(np.arange(time) >= np.c_[lengths], (batch, time)).copy()
    x[is_padding] = 0
    masks = {"key_padding_mask": torch.tensor(is_padding)}
    masks["attn_mask"] = torch.tensor(~np.tri(time, dtype=bool)) if causal else None

    def run_reference(x, *values):
        params = dict(zip(reference.state_dict(), values, strict=True))
        y = torch.func.functional_call(reference, params, (x, x, x), masks)[0]
        return (y * ~masks["key_padding_mask"][..., None]).flatten(1)

    first = m.Padding(0) if is_padded else m.Identity()
    net = m.Sequential(first, m.Attention(size, heads, causal), m.Flatten())
    assert_matches_pytorch(net, run_reference, x, training=training)
