import pickle
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from bprop.machines import Regressor
from bprop.modules import (
    RNN,
    BatchNorm,
    Bias,
    Conv2D,
    Dropout,
    Embedding,
    Euclidean,
    Flatten,
    Linear,
    Module,
    NNLayer,
    Parallel,
    Param,
    ReLU,
    Residual,
    Select,
    Sequential,
    Sigmoid,
    SoftmaxCE,
    State,
    Tanh,
)
from bprop.reports import Page, trace
from bprop.trainers import SGD, Trainer

pytestmark = pytest.mark.filterwarnings("error")
X, Y = np.random.default_rng(0).normal(size=(2, 16, 4))


def extract_texts(result):
    return [
        node.text for node in ElementTree.fromstring(result._repr_svg_()).iterfind(".//{*}text")
    ]


def collect_notes(*layers, x=X):
    result = trace(Sequential(*layers), Euclidean(), x, Y[: len(x)])
    messages = [note.partition(": ")[2] for note in result.notes]
    assert all(note in str(result) and note in " ".join(extract_texts(result)) for note in messages)
    return result.notes


def make_scale_layer(factor):
    layer = Linear(4, 4)
    layer.weight.x = factor * np.eye(4)
    return layer


def make_bias_layer(*values):
    layer = Bias(4)
    layer.bias.x = values
    return layer


class Rectifier(Module):
    def fprop(self, inp, out):
        out.x = inp.x * (inp.x > 0)

    def bprop(self, inp, out):
        inp.dx = out.dx * (inp.x > 0)


class SquareRoot(Module):
    """A function with a finite value and an infinite derivative at zero."""

    def fprop(self, inp, out):
        out.x = np.sqrt(inp.x)

    def bprop(self, inp, out):
        inp.dx = out.dx / (2 * out.x)


class Gated(Module):
    """A container that has a direct parameter and stores its intermediate state on self."""

    def __init__(self):
        self.inner, self.middle, self.gain = Tanh(4), State(), Param(np.full(4, 2.0))

    def fprop(self, inp, out):
        self.inner.fprop(inp, self.middle)
        out.x = self.gain.x * self.middle.x

    def bprop(self, inp, out):
        self.gain.dx += (out.dx * self.middle.x).sum(axis=0)
        self.middle.dx = self.gain.x * out.dx
        self.inner.bprop(inp, self.middle)


def test_trace_matches_the_chain_rule():
    net = Sequential(Linear(4, 4, rng=0), Tanh(4))
    result = trace(net, Euclidean(), X, Y)
    h = np.tanh(X @ net[0].weight.x.T)
    dz = (h - Y) * (1 - h**2)
    assert list(result.states) == ["input", "layers[0]", "layers[1]", "target", "energy"]
    np.testing.assert_allclose(result.states["layers[1]"].x, h)
    np.testing.assert_allclose(result.states["layers[0]"].dx, dz)
    np.testing.assert_allclose(result.states["input"].dx, dz @ net[0].weight.x)
    np.testing.assert_allclose(result.params["layers[0].weight"].dx, dz.T @ X)
    assert result.notes == []


def test_trace_modifies_neither_the_network_nor_the_generator():
    net, rng = Sequential(Linear(4, 4, rng=0), BatchNorm(4), Dropout()), np.random.default_rng(0)
    net[0].weight.dx = 7.0
    before = pickle.dumps((net, rng))
    first, second = (str(trace(net, Euclidean(), X, Y, rng=rng)) for _ in range(2))
    assert pickle.dumps((net, rng)) == before and first == second
    assert str(trace(net, Euclidean(), X, Y, training=False)) != first


def test_trace_computes_new_gradients_after_a_compiled_fit():
    net = Linear(4, 4, rng=0)
    Trainer(Regressor(net), SGD(0.01), engine="compiled").fit(X, Y, epochs=1)
    result = trace(net, Euclidean(), X, Y)
    np.testing.assert_allclose(result.params["weight"].dx, (net(X) - Y).T @ X)


def test_gradients_are_summed_at_a_fan_out():
    result = trace(Residual(make_scale_layer(3)), Euclidean(), X, Y)
    np.testing.assert_allclose(result.states["input"].dx, 4 * (4 * X - Y))


def test_each_call_of_a_shared_module_has_separate_states():
    tower = NNLayer(4, 2, rng=0)
    result = trace(Parallel(tower, tower, join=Euclidean()), Euclidean(), (X, Y), np.zeros(16))
    np.testing.assert_allclose(result.states["branches[0].layers[1]"].x, tower(X))
    np.testing.assert_allclose(result.states["branches[1].layers[1]"].x, tower(Y))
    assert len(result.params) == 2 and "shared weights" in extract_texts(result)


def test_user_defined_container_is_traced():
    result = trace(Gated(), Euclidean(), X, Y)
    np.testing.assert_allclose(result.states["inner"].dx, 2 * (2 * np.tanh(X) - Y))
    assert {"Gated", "gain.dx", "bias.dx"} <= set(extract_texts(result))


def test_long_loop_is_elided_and_index_inputs_are_not_flagged():
    net = Sequential(Embedding(5, 2, rng=0), RNN(2, 4, rng=0), Select(-1))
    result = trace(net, Euclidean(), np.arange(60).reshape(1, 60) % 5, Y[:1])
    steps = [state for name, state in result.states.items() if "#" in name]
    assert len(steps) == 60 and "56 more calls" in str(result)
    assert "vanishes" in steps[0].notes[0] and not steps[-1].notes
    assert not result.states["input"].notes


def test_small_arrays_render_as_numbers_and_large_arrays_as_heat_maps():
    small = trace(make_scale_layer(2), Euclidean(), [1.5, 2, 3, 4], np.zeros(4))
    assert "[3 4 6 8]" in str(small) and "1.5" in extract_texts(small)
    assert "<image" not in small.picture.svg
    net = Sequential(Conv2D(1, 3, 3, rng=0), Flatten(), Linear(3 * 98 * 98, 4, rng=0))
    images = np.random.default_rng(0).normal(size=(16, 1, 100, 100))
    large = trace(net, SoftmaxCE(), images, np.arange(16) % 4)
    assert len(str(large)) < 2000 and "rms 1," in str(large)
    assert "<image" in large.picture.svg and len(large.picture.svg) < 300_000
    page = Page("")
    page.picture(large)
    assert "image/svg+xml" in page.html()


def test_vanishing_and_exploding_gradients_are_flagged():
    assert collect_notes(make_scale_layer(1), make_scale_layer(1e-5))[0].startswith(
        "input: gradient vanishes: 1.0e-05 times"
    )
    assert collect_notes(make_scale_layer(1e-5), make_scale_layer(1e5))[0].startswith(
        "layers[0]: gradient explodes: 1.0e+05"
    )
    assert "explodes" in collect_notes(make_scale_layer(1), x=1e9 * X)[0]


def test_first_non_finite_state_is_flagged_as_the_origin():
    assert "layers[1]: NaN in x: it starts here" in collect_notes(
        make_scale_layer(1), SquareRoot(), make_scale_layer(1)
    )
    backward = collect_notes(
        make_scale_layer(1), SquareRoot(), make_scale_layer(1), x=np.maximum(X, 0)
    )
    assert [note for note in backward if "starts" in note] == [
        "layers[0]: infinity in dx: it starts here"
    ]


@pytest.mark.parametrize("rectifier", [ReLU(), Rectifier()])
def test_dead_units_are_flagged(rectifier):
    assert collect_notes(make_bias_layer(0, -50, 0, 0), rectifier) == [
        "layers[1]: 1 of 4 units dead"
    ]
    assert (
        collect_notes(rectifier, x=np.array([[1.0, -1, 1, -1]])) == []
    )  # a single sample cannot show that a unit is dead


@pytest.mark.parametrize("activation", [Tanh(4), Sigmoid(4)])
def test_saturated_units_are_flagged(activation):
    assert collect_notes(make_bias_layer(9, 0, -9, 0), activation) == [
        "layers[1]: 2 of 4 units saturated"
    ]


def test_dropout_and_a_small_gain_are_not_flagged_as_inactive_units():
    norm = BatchNorm(4)
    norm.params()[0].x = 0.005
    assert not [note for note in collect_notes(Dropout(0.9), norm) if "units" in note]


@pytest.mark.parametrize(
    ("net", "x", "target", "message"),
    [
        (Tanh(4), X, np.arange(16), "a row for each sample"),
        (Tanh(4), X[:0], Y[:0], "x is empty"),
        (Tanh(3), X, Y, "4 features"),
        (Parallel(Tanh(4), Tanh(4)), X, Y, "tuple"),
    ],
)
def test_incompatible_shapes_raise(net, x, target, message):
    with pytest.raises(ValueError, match=message):
        trace(net, Euclidean(), x, target)


@pytest.mark.parametrize("page", ["README.md", "docs/trace.md"])
def test_documented_output_matches_the_printed_trace(page, capsys):
    text = (Path(__file__).parents[2] / page).read_text("utf-8")
    code, expected = re.search(
        r"```python\n([^`]*trace[^`]*)```\s+```text\n([^`]*)```", text
    ).groups()
    exec(code, {})
    assert capsys.readouterr().out == expected
