"""A padded batch gives the same results as its sequences give separately."""

import copy

import numpy as np
import pytest

from bprop import modules as m
from bprop.gradcheck import check_bbprop

RNG = np.random.default_rng(0)
SEQUENCES = [RNG.normal(size=(length, 4)) for length in (6, 3, 7, 4)]


def reverse_in_time(layer):
    return m.Sequential(m.Select("::-1"), layer, m.Select("::-1"))


ANY_PADDING_LAYERS = {
    "dense": m.Sequential(m.NNLayer(4, 3), m.LayerNorm(3), m.Softmax()),
    "RNN": m.RNN(4, 3),
    "GRU": m.GRU(4, 3),
    "two LSTMs": m.Sequential(m.LSTM(4, 3), m.LSTM(3, 2)),
    "a composed cell": m.Recurrent(m.Sequential(m.Join(), m.NNLayer(7, 3)), 3),
    "bidirectional": m.Concat(m.GRU(4, 2), reverse_in_time(m.GRU(4, 3)), axis=-1),
    "attention": m.Sequential(m.Bias(4), m.Residual(m.Attention(4, 2)), m.Attention(4)),
    "causal attention": m.Attention(4, 2, causal=True),
    "convolutions": m.Sequential(m.Bias(4), m.Conv1D(4, 3, 3), m.Conv1D(3, 2, 2, padding=(2, 1))),
    "a gate": m.Sequential(m.Fork(m.Tanh(4), m.RNN(4, 4), join=m.Multiply()), m.Attention(4)),
}
TRAILING_PADDING_LAYERS = {
    "a stride": m.Sequential(m.Bias(4), m.Conv1D(4, 3, 3, stride=2, padding=1)),
    "a slice": m.Sequential(m.Select(slice(1, None, 2)), m.RNN(4, 2)),
}
CASES = [(name, 0) for name in ANY_PADDING_LAYERS | TRAILING_PADDING_LAYERS] + [
    (name, 2) for name in ANY_PADDING_LAYERS
]


def build_random_network(*layers):
    net = m.Sequential(*copy.deepcopy(layers))
    rng = np.random.default_rng(1)
    for param in net.params():
        param.x = rng.normal(0, 0.7, param.x.shape)
    return net


def compute_energies_and_gradients(net, x, training=False):
    """Return the energies and `inp.dx` for a Euclidean cost with targets of 1."""
    inp, out, energy, cost = m.State(x, training=training), m.State(), m.State(), m.Euclidean()
    net.fprop(inp, out)
    target = m.State(np.ones_like(out.x))
    cost.fprop(out, target, energy)
    energy.dx = 1.0
    cost.bprop(out, target, energy)
    net.bprop(inp, out)
    return energy.x[:, 0], inp.dx


@pytest.mark.parametrize("last", [m.Identity(), m.Select(-1), m.Select(0)], ids=repr)
@pytest.mark.parametrize(("name", "leading_padding"), CASES)
def test_padded_batch_equals_its_unpadded_sequences(name, leading_padding, last):
    unpadded_net = build_random_network((ANY_PADDING_LAYERS | TRAILING_PADDING_LAYERS)[name], last)
    padded_net = m.Sequential(m.Padding(99), copy.deepcopy(unpadded_net))
    x = np.pad(
        m.pad_sequences(SEQUENCES, 99), [(0, 0), (leading_padding, 1), (0, 0)], constant_values=99
    )

    energies, dx = compute_energies_and_gradients(padded_net, x)

    for row, sequence in enumerate(SEQUENCES):
        [energy], [expected_dx] = compute_energies_and_gradients(unpadded_net, sequence[None])
        assert energies[row] == pytest.approx(energy, rel=1e-12)
        np.testing.assert_allclose(
            dx[row, leading_padding:][: len(sequence)], expected_dx, atol=1e-12
        )
    for param, expected in zip(padded_net.params(), unpadded_net.params(), strict=True):
        np.testing.assert_allclose(param.dx, expected.dx, atol=1e-11)


@pytest.mark.parametrize("value", [-1, 0])
def test_padded_ids_propagate_no_gradient_to_unused_embedding_rows(value):
    unpadded_net = build_random_network(m.Embedding(5, 3), m.LSTM(3, 2), m.Select(-1))
    padded_net, ids = m.Sequential(m.Padding(value), unpadded_net), [[1, 2, 1], [3]]
    x = m.pad_sequences(ids, value)
    np.testing.assert_allclose(
        padded_net(x), [unpadded_net([sequence])[0] for sequence in ids], atol=1e-14
    )
    compute_energies_and_gradients(padded_net, x)
    assert unpadded_net[0].weight.dx.any(axis=1).tolist() == [False, True, True, True, False]


def test_batch_norm_statistics_exclude_padding():
    rows = build_random_network(m.Bias(4), m.BatchNorm(4))
    padded = m.Sequential(m.Padding(0), copy.deepcopy(rows))
    x = m.pad_sequences(SEQUENCES, 0)
    energies, dx = compute_energies_and_gradients(padded, x, training=True)
    expected, expected_dx = compute_energies_and_gradients(
        rows, np.concatenate(SEQUENCES), training=True
    )
    assert energies.sum() == pytest.approx(expected.sum(), rel=1e-12)
    np.testing.assert_allclose(dx[x.any(axis=2)], expected_dx, atol=1e-12)
    np.testing.assert_allclose(padded[1][1].variance.x, rows[1].variance.x, rtol=1e-12)
    np.testing.assert_allclose(padded[1][1].weight.dx, rows[1].weight.dx, rtol=1e-12)


def test_flatten_outputs_zeros_at_padded_time_steps():
    net = build_random_network(m.Padding(0), m.Bias(1), m.Flatten())
    assert (net([[[1], [0]]]) == [[1 + net[1].bias.x[0], 0]]).all()


def test_fully_padded_sequence_outputs_zeros():
    layers = m.LSTM(4, 4), m.Attention(4), m.BatchNorm(4), m.Select(-1)
    net = build_random_network(m.Padding(0), *layers)
    assert not net(np.zeros((2, 3, 4))).any()
    compute_energies_and_gradients(net, np.zeros((2, 3, 4)), training=True)
    assert not any(param.dx.any() for param in net.params())
    assert (net[3].variance.x == 1).all()


@pytest.mark.parametrize("join", [m.Add(), m.Multiply(), m.Join(-1)], ids=repr)
def test_mask_of_the_second_input_propagates_through_a_join(join):
    net = m.Sequential(m.Parallel(m.Identity(), m.Padding(0), join=join), m.Select(-1))
    first, second = np.ones((1, 3, 1)), np.array([[[2.0], [3.0], [0.0]]])
    assert (net(first, second) == join(first, second)[:, 1]).all()


class MaskAfterTwoSteps(m.Identity):
    """A module that sets a constant mask, because the checker perturbs the input values."""

    def fprop(self, inp, out):
        out.x = inp.x
        m.set_mask(out, np.broadcast_to(np.arange(inp.x.shape[1]) < 2, inp.x.shape[:2]))


@pytest.mark.parametrize(
    "layer", [m.RNN(4, 2), m.BatchNorm(4), m.Conv1D(4, 2, 2), m.Select(-1), m.Flatten()], ids=repr
)
def test_masked_gradients_and_curvature_pass_the_checker(layer):
    report = check_bbprop(build_random_network(MaskAfterTwoSteps(), layer), (3, 4, 4))
    assert report, report


class DropFirst(m.Module):
    def fprop(self, inp, out):
        out.x = inp.x[:, 1:]


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ([m.Select(slice(-2, None))], (2, 3, 4), "from the end of the padding"),
        ([m.Select(0, axis=2)], (2, 3, 4), "keep the axis"),
        ([m.Select(-1)], (2, 3), "after the Embedding"),
        ([m.Concat(m.Identity(), m.Identity())], (2, 3, 4), "axis=-1"),
        ([DropFirst(), m.RNN(4, 2)], (2, 3, 4), "3 positions.*have 2.*set_mask"),
    ],
)
def test_operations_that_would_include_padding_raise(layers, shape, message):
    with pytest.raises(m.ModuleError, match=message):
        m.Sequential(m.Padding(0), *layers)(np.ones(shape))


def test_pad_sequences_pads_promotes_dtypes_and_validates_shapes():
    assert m.pad_sequences([[5, 6], [], [7]], -1).tolist() == [[5, 6], [-1, -1], [7, -1]]
    assert m.pad_sequences([np.uint8([200]), np.uint8([1, 2])], -1).tolist() == [[200, -1], [1, 2]]
    assert m.pad_sequences([["noun", "v"], ["v"]], "").tolist() == [["noun", "v"], ["v", ""]]
    with pytest.raises(ValueError, match="list of sequences"):
        m.pad_sequences([1, 2], 0)
    with pytest.raises(ValueError, match=r"\(2,\), \(3,\)"):
        m.pad_sequences([np.ones((1, 2)), np.ones((1, 3))], 0)
