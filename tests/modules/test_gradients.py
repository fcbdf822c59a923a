"""Every built-in bprop and bbprop passes the gradient checker, and fails with an injected bug."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bprop import modules as m
from bprop.gradcheck import assert_gradients, check, check_bbprop
from bprop.gradcheck.examples import find_module_classes, make_example
from bprop.gradcheck.strategies import batches, cases, filled, sizes
from bprop.modules.sequences.attention import DotProductAttention
from bprop.modules.sequences.cells import GRUCell, LSTMCell, RNNCell

widths = st.integers(1, 4)
gains = st.sampled_from([1.0, 0.3, 2.5, -1.5])
pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
any_batch = batches | st.just(1)
any_shape = st.tuples(any_batch, widths) | st.tuples(any_batch, widths, widths, widths)


def generate_width_preserving_layers(width):
    """Return a strategy for layers whose output width equals their input width."""
    return st.one_of(
        *map(st.builds, (m.Identity, m.StdSigmoid, m.ReLU, m.LeakyReLU, m.Softmax, m.Dropout)),
        *(st.builds(cls, st.just(width)) for cls in (m.Tanh, m.Sigmoid, m.Bias)),
    )


@st.composite
def generate_networks(draw, n_in, n_out, depth=2):
    """Generate a network from `n_in` to `n_out` features, with branches and shared weights."""
    hidden, linear = draw(widths), m.Linear(n_in, n_out, rng=0)
    if not depth:
        return draw(st.sampled_from([linear, m.RBF(n_in, n_out, 0.2, rng=0)]))

    def draw_subnetwork(n_in, n_out):
        return draw(generate_networks(n_in, n_out, draw(st.integers(0, depth - 1))))

    def combine_with_itself(container, module):
        return container(module, module)

    builders = {
        "activated": lambda: m.Sequential(
            draw_subnetwork(n_in, n_out), draw(generate_width_preserving_layers(n_out))
        ),
        "chain": lambda: m.Sequential(
            draw_subnetwork(n_in, hidden), m.Tanh(hidden), draw_subnetwork(hidden, n_out)
        ),
        "sum": lambda: m.Sum(draw_subnetwork(n_in, n_out), linear),
        "concat": lambda: m.Sequential(
            m.Concat(draw_subnetwork(n_in, hidden), draw(generate_width_preserving_layers(n_in))),
            draw_subnetwork(hidden + n_in, n_out),
        ),
        "residual": lambda: m.Sequential(m.Residual(draw_subnetwork(n_in, n_in)), linear),
        "shared in depth": lambda: m.Sequential(
            combine_with_itself(m.Sequential, draw_subnetwork(n_in, n_in)), linear
        ),
        "shared in width": lambda: combine_with_itself(m.Sum, draw_subnetwork(n_in, n_out)),
    }
    return builders[draw(st.sampled_from(list(builders)))]()


@st.composite
def generate_containers(draw, container, n_inputs=1):
    """Generate a `container` of two networks with equal shapes."""
    width, batch = draw(widths), draw(any_batch)
    first = draw(generate_networks(width, width, 1))
    second = draw(st.just(first) | generate_networks(width, width, 1))
    return draw(filled(container(first, second), *[(batch, width)] * n_inputs))


@st.composite
def generate_shape_cases(draw, modules, max_input_count=1):
    return draw(filled(draw(modules), *[draw(any_shape)] * draw(st.integers(1, max_input_count))))


@st.composite
def generate_map_cases(draw, build):
    """Generate a windowed module, and maps whose size need not be a multiple of its stride."""
    (n_in, n_out), size, stride, extra = draw(sizes(2, 3)), draw(pairs), draw(pairs), draw(pairs)
    module = build(draw, n_in, n_out, size, stride)
    return draw(filled(module, (draw(any_batch), n_in, *np.add(size, extra) - 1)))


def build_convolution(draw, n_in, n_out, size, stride):
    link = st.tuples(st.integers(0, n_in - 1), st.integers(0, n_out - 1))
    table = draw(st.none() | st.lists(link, min_size=1, unique=True))
    return m.Conv2D(n_in, n_out, size, stride, draw(st.integers(0, 2)), table, rng=0)


@st.composite
def generate_sequence_cases(draw, build, n_inputs=1, times=(1, 4)):
    """Generate `build(width, other)`, with inputs of shape (batch, time, width)."""
    width, other = draw(sizes(2, 4))
    shape = draw(any_batch), draw(st.integers(*times)), width
    return draw(filled(build(width, other), *[shape] * n_inputs))


@st.composite
def generate_embedding_cases(draw):
    n_ids, size = draw(sizes(2))
    ids = np.random.default_rng(draw(widths)).integers(n_ids, size=draw(any_shape))
    return draw(filled(m.Embedding(n_ids, size), ids))


@st.composite
def generate_cell_cases(draw, cls, gates, states=1):
    size, batch = draw(widths), draw(any_batch)
    return draw(filled(cls(size), (batch, gates * size), (batch, states * size)))


@st.composite
def generate_attention_cases(draw, cls):
    heads, causal = draw(st.integers(1, 2)), draw(st.booleans())
    size = heads * draw(st.integers(1, 3))
    module = cls(size, heads, causal) if cls is m.Attention else cls(heads, causal)
    width = size if cls is m.Attention else 3 * size
    return draw(filled(module, (draw(any_batch), draw(widths), width), low=-1, high=1))


@st.composite
def generate_batch_norm_cases(draw):
    shape = draw(any_shape | st.tuples(any_batch, widths, widths))
    return draw(filled(m.BatchNorm(shape[1 if len(shape) == 4 else -1], eps=0.01), shape))


def build_composed_recurrent(n_in, n_hidden):
    return m.Recurrent(m.Sequential(m.Join(), m.NNLayer(n_in + n_hidden, n_hidden)), n_hidden)


selections = st.tuples(
    st.sampled_from([0, -1, slice(1), slice(None, None, -2)]), st.sampled_from([1, -1])
)
windows = st.tuples(st.integers(1, 3), st.integers(1, 3), st.tuples(*[st.integers(0, 2)] * 2))
INTERNAL_MODULES = {RNNCell, GRUCell, LSTMCell, DotProductAttention}  # children of exported modules
DENSE_LAYERS = [m.Linear, m.ScaledLinear, m.Bias, m.Tanh, m.Softmax, m.NNLayer, m.NN2Layer]
COSTS = [m.Euclidean, m.Absolute, m.SoftmaxCE, m.BinaryCE, m.PerceptronCost]
SHAPELESS = [m.Identity, m.StdSigmoid, m.ReLU, m.GELU, m.GaussianNoise, m.Flatten]
STRATEGIES = {
    **{cls: cases(cls) for cls in DENSE_LAYERS + COSTS},
    **{cls: generate_shape_cases(st.builds(cls)) for cls in SHAPELESS},
    **{cls: generate_shape_cases(st.builds(cls), max_input_count=3) for cls in (m.Add, m.Multiply)},
    **{cls: generate_sequence_cases(cls) for cls in (m.RNN, m.GRU, m.LSTM)},
    **{cls: generate_attention_cases(cls) for cls in (m.Attention, DotProductAttention)},
    **{cls: generate_containers(cls) for cls in (m.Sequential, m.Sum, m.Concat, m.Residual)},
    m.Sigmoid: gains.flatmap(lambda gain: cases(lambda size: m.Sigmoid(size, gain))),
    m.RBF: gains.flatmap(lambda gain: cases(lambda n_in, n_out: m.RBF(n_in, n_out, gain))),
    m.Ensemble: st.tuples(
        widths,
        st.lists(widths, max_size=2),
        st.sampled_from(["relu", "tanh", "logistic", "identity"]),
    ).flatmap(lambda a: cases(lambda n_in, n_out: m.Ensemble(a[0], [n_in, *a[1], n_out], a[2]))),
    m.Huber: gains.flatmap(lambda delta: cases(lambda: m.Huber(abs(delta)))),
    m.LeakyReLU: generate_shape_cases(st.builds(m.LeakyReLU, gains)),
    m.LogAdd: generate_shape_cases(st.builds(m.LogAdd, gains)),
    m.Dropout: generate_shape_cases(st.builds(m.Dropout, st.floats(0, 0.9))),
    m.Fork: generate_containers(lambda a, b: m.Fork(a, b, join=m.Euclidean())),
    m.Parallel: generate_containers(lambda a, b: m.Parallel(a, b, join=m.Euclidean()), n_inputs=2),
    m.Join: generate_shape_cases(st.builds(m.Join, st.sampled_from([1, -1])), max_input_count=3),
    m.Select: generate_shape_cases(selections.map(lambda settings: m.Select(*settings))),
    m.Padding: generate_sequence_cases(lambda *_: m.Padding(9)),
    m.Pruned: cases(lambda n_in, n_out: m.Pruned(m.NNLayer(n_in, n_out))),
    m.Embedding: generate_embedding_cases(),
    m.LayerNorm: generate_sequence_cases(lambda size, _: m.LayerNorm(size, eps=0.01)),
    m.BatchNorm: generate_batch_norm_cases(),
    m.Recurrent: generate_sequence_cases(build_composed_recurrent),
    RNNCell: generate_cell_cases(RNNCell, 1),
    GRUCell: generate_cell_cases(GRUCell, 3),
    LSTMCell: generate_cell_cases(LSTMCell, 4, states=2),
    m.Conv1D: windows.flatmap(
        lambda w: generate_sequence_cases(lambda *n: m.Conv1D(*n, *w), times=(3, 6))
    ),
    m.Conv2D: generate_map_cases(build_convolution),
    m.Subsample: generate_map_cases(lambda draw, n_in, _, *window: m.Subsample(n_in, *window)),
    m.MaxPool2D: generate_map_cases(lambda draw, n_in, _, *window: m.MaxPool2D(*window)),
}


def list_subclasses(cls):
    return [found for child in cls.__subclasses__() for found in (child, *list_subclasses(child))]


BUILT_IN = [
    c for c in find_module_classes(list_subclasses(m.Module)) if c.__module__.startswith("bprop.m")
]
BUILT_IN = [
    cls for cls in BUILT_IN if not cls.__name__.startswith("_")
]  # the excluded private classes are abstract
every_module = pytest.mark.parametrize("cls", BUILT_IN, ids=lambda cls: cls.__name__)


def has_bbprop(cls):
    return cls.bbprop is not m.Module.bbprop


def test_every_module_has_a_strategy_and_is_exported():
    assert (
        set(BUILT_IN)
        == set(STRATEGIES)
        == set(find_module_classes(vars(m).values())) | INTERNAL_MODULES
    )


@every_module
@settings(max_examples=10)
@given(data=st.data())
def test_bprop_and_bbprop_pass_the_checker(cls, data):
    case = data.draw(STRATEGIES[cls])
    assert type(case[0]) is cls
    report = (check_bbprop if has_bbprop(cls) else check)(*case)
    assert report, report


@pytest.mark.parametrize("cls", [m.Linear, m.Bias, m.Tanh, m.Sigmoid, m.Softmax, m.Huber, *COSTS])
@settings(max_examples=4)
@given(data=st.data())
def test_bprop_and_bbprop_pass_the_checker_on_sequences(cls, data):
    n_sizes = {m.Linear: 2, m.Bias: 1, m.Tanh: 1, m.Sigmoid: 1}.get(cls, 0)
    n_inputs = 2 if issubclass(cls, m.Cost) else 1
    case = data.draw(generate_sequence_cases(lambda *n: cls(*n[:n_sizes]), n_inputs))
    report = (check_bbprop if has_bbprop(cls) else check)(*case)
    assert report, report


@settings(max_examples=40)
@given(st.data(), widths, widths, any_batch)
def test_random_compositions_pass_the_checker(data, n_in, n_out, batch):
    assert_gradients(*data.draw(filled(data.draw(generate_networks(n_in, n_out)), (batch, n_in))))


def perturb_largest_element(gradient):
    corrupted = gradient.copy()
    corrupted.flat[np.abs(gradient).argmax()] *= 1.01
    return corrupted


def inject_bug(cls, method, buffer, target, bug):
    """Return an example whose `method` corrupts the gradient of one input or parameter."""
    module, *inputs = make_example(cls)

    def run_with_bug(self, *states):
        state = states[target] if isinstance(target, int) else self.named_params()[target]
        before = 0 if isinstance(target, int) else getattr(state, buffer).copy()
        getattr(cls, method)(self, *states)
        setattr(state, buffer, before + bug(getattr(state, buffer) - before))

    module.__class__ = type("Corrupted", (cls,), {method: run_with_bug})
    return module, *inputs


def list_bug_targets(cls):
    module, *inputs = make_example(cls)
    float_inputs = [i for i, x in enumerate(inputs) if isinstance(x, tuple)]  # ids have no gradient
    return [*float_inputs, *module.named_params()]


@every_module
@pytest.mark.parametrize("bug", [np.negative, np.zeros_like, perturb_largest_element])
def test_bug_injected_into_bprop_is_detected(cls, bug):
    for target in list_bug_targets(cls):
        report = check(*inject_bug(cls, "bprop", "dx", target, bug))
        assert {finding.argument for finding in report.findings} == {target}, report


@pytest.mark.parametrize("cls", [cls for cls in BUILT_IN if has_bbprop(cls)])
def test_bug_injected_into_bbprop_is_detected(cls):
    for target in list_bug_targets(cls):
        assert not check_bbprop(*inject_bug(cls, "bbprop", "ddx", target, perturb_largest_element))


def test_bprop_that_omits_a_zero_initialised_bias_is_detected():
    class MissingBias(m.Tanh):
        def bprop(self, inp, out):
            inp.dx = out.dx * (1 - np.tanh(inp.x) ** 2)
            self.bias.dx += inp.dx.sum(axis=0)

    with pytest.raises(AssertionError, match="FAIL: MissingBias"):
        assert_gradients(MissingBias(4), (3, 4))
