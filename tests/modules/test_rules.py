"""Tests of the nine rules of docs/modules.md, in the documented order."""

import copy
import pickle

import numpy as np
import pytest

from bprop import modules as m
from bprop.gradcheck import assert_gradients
from bprop.machines import Regressor
from bprop.modules import Module, ModuleError, Param, State

X = np.random.default_rng(0).normal(size=(5, 3))
LAYERS = [m.Linear(3, 2), m.Bias(3), m.Tanh(3), m.Sigmoid(3), m.Softmax(), m.ReLU(), m.Dropout()]
COSTS = [m.Euclidean(), m.Absolute(), m.Huber(), m.SoftmaxCE(), m.BinaryCE(), m.PerceptronCost()]
CLASSES = [getattr(m, name) for name in m.__all__]
EXAMPLES = [
    *((module, (5, 3)) for module in LAYERS),
    *((cost, (5, 3), (5, 3)) for cost in COSTS),
    *(cls.example() for cls in CLASSES if hasattr(cls, "example")),
    (m.Conv2D(2, 2, 2, table=[(0, 0), (1, 0), (1, 1)]), (2, 2, 3, 3)),
]


@pytest.fixture(params=EXAMPLES, ids=lambda example: type(example[0]).__name__)
def example(request):
    """Return a copy of a built-in module, followed by its input states."""
    module, *inputs = copy.deepcopy(request.param)
    rng = np.random.default_rng(1)
    return module, *(State(rng.normal(size=x) if isinstance(x, tuple) else x) for x in inputs)


def run_fprop_and_bprop(module, *inputs, dx=1.0):
    out = State()
    module.fprop(*inputs, out)
    out.dx = dx
    module.bprop(*inputs, out)
    return out


class Product(Module):
    def fprop(self, left, right, out):
        out.x = left.x * right.x

    def bprop(self, left, right, out):
        left.dx = out.dx * right.x
        right.dx = out.dx * left.x


class Square(Module):
    """A module that caches its derivative in an attribute instead of `out.saved`."""

    def fprop(self, inp, out):
        self.slope = 2 * inp.x
        out.x = inp.x**2

    def bprop(self, inp, out):
        inp.dx = out.dx * self.slope


# 1. All modules share one signature; a cost is an ordinary module.


@pytest.mark.parametrize("cost", COSTS, ids=repr)
def test_cost_gradient_is_scaled_by_energy_dx_per_sample(cost):
    unscaled, scaled = ([State(X), State(X[::-1] - 1)] for _ in range(2))
    scales = np.arange(5.0)[:, None] - 2
    assert run_fprop_and_bprop(cost, *unscaled).x.shape == (5, 1)
    run_fprop_and_bprop(cost, *scaled, dx=scales)
    for unscaled_state, scaled_state in zip(unscaled, scaled, strict=True):
        assert unscaled_state.dx.any()
        np.testing.assert_allclose(scaled_state.dx, scales * unscaled_state.dx)


def test_states_may_be_passed_as_keyword_arguments():
    m.ReLU().fprop(out=(out := State()), inp=State(X))
    assert (out.x == np.maximum(X, 0)).all()


def test_fprop_rejects_arrays_instead_of_states():
    with pytest.raises(TypeError, match=r"Tanh\(3\).fprop takes States"):
        m.Tanh(3).fprop(X, State())


# 2. A state owns its buffers.


@pytest.mark.parametrize("name", ["x", "dx", "ddx"])
def test_assignment_copies_into_the_same_buffer(name):
    state, value = State(X), X + 1
    buffer = getattr(state, name)
    setattr(state, name, value)
    assert getattr(state, name) is buffer
    assert (buffer == value).all()
    assert not np.shares_memory(buffer, value)
    assert not np.shares_memory(state.x, X)


def test_new_shape_reallocates_and_resets_the_gradient():
    state = State(X)
    state.dx = 1.0
    state.x = X[:2]
    np.testing.assert_array_equal(state.dx, np.zeros((2, 3)), strict=True)


def test_param_rejects_a_value_of_another_shape():
    param = Param(np.ones(3))
    assert param.x.shape == param.dx.shape == (3,)
    assert not param.dx.any()
    with pytest.raises(ValueError, match=r"\(3,\).*\(1, 3\)"):
        param.x = np.ones((1, 3))


def test_clear_dx_zeroes_every_parameter_gradient():
    net = m.NN2Layer(3, 4, 2, rng=0)
    run_fprop_and_bprop(net, State(X))
    assert all(param.dx.any() for param in net.params())
    net.clear_dx()
    assert not any(param.dx.any() for param in net.params())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copy_is_independent_and_preserves_tied_weights(clone):
    layer = m.NNLayer(3, 3, rng=0)
    net = m.Sequential(layer, layer)
    before, duplicate = net(X), clone(net)
    assert (duplicate(X) == before).all()
    assert repr(duplicate) == repr(net)
    weight, _ = duplicate.params()
    weight.x = 0.0
    assert not duplicate(X).any()
    assert (net(X) == before).all()


def test_call_returns_a_newly_allocated_array():
    net = m.Identity()
    first = net(X)
    net(X + 1)
    assert (first == X).all()
    assert not np.shares_memory(first, X)


# 3. The batch axis comes first, and shapes must match.


@pytest.mark.parametrize(
    ("module", "shapes", "message"),
    [
        (m.Linear(57, 20), [(4, 58)], r"Linear\(57, 20\) got 58 .*\(4, 57\).*label column"),
        (m.Tanh(3), [(4, 1)], r"Tanh\(3\).*\(4, 1\).*\(4, 3\)"),
        (m.Bias(1), [(4, 3)], r"Bias\(1\).*\(4, 3\).*\(4, 1\)"),
        (m.RBF(3, 2), [(4, 1)], r"RBF\(3, 2\).*\(4, 1\).*\(4, 3\)"),
        (m.Linear(3, 2), [(4, 3, 2)], r"\(batch, \.\.\., 3\).*\(4, 3, 2\).*Flatten"),
        (m.RBF(3, 2), [(4, 2, 3)], "Flatten"),
        (m.LayerNorm(3), [(4, 2)], r"LayerNorm\(3\) got 2 features"),
        (m.BatchNorm(3), [(4, 2, 5, 3)], r"BatchNorm\(3\).*\(4, 2, 5, 3\)"),
        (m.LSTM(3, 2), [(4, 3)], r"^LSTM\(3, 2\).*\(batch, time, 3\).*Embedding"),
        (m.GRU(3, 2), [(4, 0, 3)], r"^GRU\(3, 2\).*at least one step"),
        (m.Attention(4), [(4, 4, 3)], r"^Attention\(4\).*\(4, 4, 3\)"),
        (m.Conv1D(3, 2, 5), [(4, 4, 3)], "size=5 exceeds the sequence length"),
        (m.Recurrent(m.Join(), 2), [(4, 5, 3)], r"\(4, 2\).*Join\(\) produced \(4, 5\)"),
        (m.Select(5), [(4, 5, 3)], r"Select\(5\) selects no element"),
        (m.Select(slice(7, 9)), [(4, 5, 3)], r"Select\('7:9'\) selects no element"),
        (m.Select(0, axis=-3), [(4, 5, 3)], "axis=-3 is out of range"),
        (m.Multiply(), [(4, 1), (4, 3)], r"Multiply\(\).*\(4, 1\), \(4, 3\)"),
        (m.Sequential(m.Linear(3, 2), m.Tanh(4)), [(5, 3)], r"^Tanh\(4\)"),
        (m.Euclidean(), [(4, 1), (4,)], r"Euclidean\(\).*\(4, 1\) and \(1, 4\)"),
        (m.Add(), [(4, 1), (4, 3)], r"Add\(\).*\(4, 1\), \(4, 3\)"),
        (m.Join(), [(4, 1), (3, 1)], r"Join\(\).*\(4, 1\) and \(3, 1\)"),
        (m.Parallel(m.ReLU(), m.ReLU()), [(4, 1)], "takes 2 inputs, not 1"),
        (m.Conv2D(1, 6, 5), [(4, 196)], r"Conv2D\(1, 6, 5\).*\(4, 196\).*reshape"),
        (m.Subsample(3), [(4, 1, 2, 2)], r"\(batch, 3, height, width\).*\(4, 1, 2, 2\)"),
        (m.MaxPool2D(3), [(4, 1, 5, 2)], r"size=\(3, 3\) exceeds .* width \(5, 2\)"),
        (Product(), [(4, 2), (4, 3)], r"Product\(\).fprop, on shape \(4, 2\) and \(4, 3\)"),
    ],
)
def test_shape_mismatch_error_contains_the_module_name_and_shapes(module, shapes, message):
    with pytest.raises(ModuleError, match=message):
        module(*map(np.ones, shapes))


def test_user_defined_layer_and_cost_require_2d_input_unless_takes_positions():
    class Double(m.Layer):
        n_in = 3

        def fprop(self, inp, out):
            out.x = 2 * inp.x

    class UserCost(m.Cost):
        fprop = Product.fprop

    sequences = np.ones((4, 2, 3))
    with pytest.raises(ModuleError, match=r"\(batch, 3\)"):
        Double()(sequences)
    with pytest.raises(ModuleError, match=r"\(batch, n\)"):
        UserCost()(sequences, sequences)
    Double.takes_positions = True
    assert (Double()(sequences) == 2).all()


def test_gradient_of_another_shape_is_not_broadcast():
    with pytest.raises(ValueError, match=r"\(5, 3\).*\(5, 1\)"):
        State(X).dx = np.ones((5, 1))


def test_output_without_a_batch_axis_raises():
    class Total(Module):
        def fprop(self, inp, out):
            out.x = inp.x.sum(axis=1)

    with pytest.raises(ModuleError, match="keepdims"):
        Total()(X)


# 4. fprop and bprop write only to the specified arrays.


def test_fprop_does_not_modify_inputs_or_parameters(example):
    module, *inputs = example
    states = inputs + module.params()
    before = [state.x.copy() for state in states]
    module.fprop(*inputs, State())
    assert all((s.x == x).all() and not s.dx.any() for s, x in zip(states, before, strict=True))


def test_bprop_overwrites_input_gradients_and_accumulates_param_gradients(example):
    module, *inputs = example
    out = run_fprop_and_bprop(module, *inputs)
    first_dx = [state.dx.copy() for state in inputs + module.params()]
    module.bprop(*inputs, out)
    for state, dx in zip(inputs + module.params(), first_dx, strict=True):
        np.testing.assert_allclose(state.dx, 2 * dx if isinstance(state, Param) else dx)
    assert (out.dx == 1).all()


def test_state_passed_twice_receives_the_sum_of_gradients():
    inp = State(X)
    run_fprop_and_bprop(Product(), inp, inp)
    np.testing.assert_allclose(inp.dx, 2 * X)


def test_fan_out_sums_the_branch_gradients():
    inp = State(X)
    run_fprop_and_bprop(m.Sum(m.Identity(), Square(), m.Identity()), inp)
    np.testing.assert_allclose(inp.dx, 2 + 2 * X)


def test_fprop_rejects_an_output_that_is_also_an_input():
    state = State(X)
    with pytest.raises(ModuleError, match="its own input"):
        m.ReLU().fprop(state, state)


def test_bprop_requires_a_previous_fprop_and_out_dx(example):
    module, *inputs = example
    out = State(X)
    with pytest.raises(ModuleError, match="before fprop"):
        module.bprop(*inputs, out)
    module.fprop(*inputs, out)
    with pytest.raises(ModuleError, match=r"needs out\.dx"):
        module.bprop(*inputs, out)
    assert not any(param.dx.any() for param in module.params())


def test_convolution_skips_the_input_gradient_if_wants_dx_is_false():
    convolution, shape = m.Conv2D.example()
    with_dx, without_dx = State(np.ones(shape)), State(np.ones(shape))
    without_dx.wants_dx = False
    run_fprop_and_bprop(convolution, with_dx)
    first_dx = convolution.weight.dx.copy()
    run_fprop_and_bprop(convolution, without_dx)
    assert with_dx.dx.any()
    assert not without_dx.dx.any()
    assert (convolution.weight.dx == 2 * first_dx).all()


# 5. One instance can be used twice.


def test_intervening_fprop_does_not_change_the_input_gradients_of_a_previous_call(example):
    module, *inputs = example
    out = run_fprop_and_bprop(module, *inputs)
    expected = [state.dx.copy() for state in inputs]
    module(*(np.flip(state.x) for state in inputs))
    module.bprop(*inputs, out)
    assert all((state.dx == dx).all() for state, dx in zip(inputs, expected, strict=True))


def test_shared_weights_are_listed_once_and_accumulate_both_gradients():
    layer = m.NN2Layer(3, 4, 3, rng=0)
    untied = m.Sequential(copy.deepcopy(layer), copy.deepcopy(layer))
    tied = m.Sequential(layer, layer)
    run_fprop_and_bprop(tied, State(X))
    run_fprop_and_bprop(untied, State(X))
    for param, *uses in zip(tied.params(), untied[0].params(), untied[1].params(), strict=True):
        np.testing.assert_allclose(param.dx, uses[0].dx + uses[1].dx)


def test_module_that_caches_in_an_attribute_raises_only_when_reused():
    square, inp = Square(), State(X)
    run_fprop_and_bprop(square, inp)
    assert (inp.dx == 2 * X).all()
    for twice in m.Sequential(square, square), m.Sequential(*[Square()] * 2):
        with pytest.raises(ModuleError, match=r"used twice.*slope.*out\.saved"):
            run_fprop_and_bprop(twice, inp)


# 6. bprop is exact (see test_gradients.py), and the biases follow the Lush assignment.


def test_tanh_and_sigmoid_have_a_bias_parameter_and_linear_does_not():
    shapes = [[param.x.shape for param in module.params()] for module in LAYERS[:4]]
    assert shapes == [[(2, 3)], [(3,)], [(3,)], [(3,)]]


def test_missing_bbprop_raises_with_the_module_name():
    square, inp = Square(), State(X)
    with pytest.raises(NotImplementedError, match=r"Square\(\) has no bbprop"):
        square.bbprop(inp, run_fprop_and_bprop(square, inp))


# 7. There is no global mode and no global random state.


def test_training_flag_and_generator_propagate_through_states():
    net = m.Sequential(m.NNLayer(3, 50, rng=0), m.Residual(m.Dropout()))
    global_state = np.random.get_state()[1].copy()
    first, repeated, other = (
        run_fprop_and_bprop(net, State(X, training=True, rng=s)).x for s in (0, 0, 1)
    )
    assert (first == repeated).all()
    assert (first != other).any()
    assert (net(X) == 2 * net[0](X)).all()
    assert (np.random.get_state()[1] == global_state).all()


def test_dropout_in_training_without_a_generator_raises():
    with pytest.raises(ValueError, match="rng=seed"):
        m.Dropout().fprop(State(X, training=True), State())


def test_rng_argument_accepts_a_seed_or_a_generator():
    seeded, from_generator = (
        m.NN2Layer(3, 3, 3, rng=7),
        m.NN2Layer(3, 3, 3, rng=np.random.default_rng(7)),
    )
    assert (seeded(X) == from_generator(X)).all()
    assert (seeded[0][0].weight.x != seeded[1][0].weight.x).all()


@pytest.mark.parametrize(
    ("module", "fan_in"),
    [
        (m.NNLayer(400, 30), 400),
        (m.Conv2D(4, 100, 5), 100),
        (m.Conv2D(50, 200, 5, table=[(i, o) for i in (3, 9) for o in range(200)]), 50),
    ],
)
def test_forget_scales_by_fan_in_and_resets_biases(module, fan_in):
    weight, bias = module.params()
    weight.x, bias.x = 5.0, 5.0
    module.forget(0)
    assert weight.x.var() == pytest.approx(1 / fan_in, rel=0.05)
    assert not bias.x.any()
    frozen_weight = weight.x.copy()
    module.freeze().forget(1)
    assert (weight.x == frozen_weight).all()


# 8. The dtypes of states and parameters.


def test_integer_vector_is_converted_to_one_row_of_floats():
    energy = m.Absolute()(np.uint8([1, 5]), np.uint8([3, 5]))
    np.testing.assert_array_equal(energy, [[2.0]], strict=True)


def test_states_preserve_the_machine_dtype_despite_type_promotion():
    class Promoting(m.Identity):
        def fprop(self, inp, out):
            out.x = inp.x * np.ones(3, np.float64)

    machine = Regressor(m.Sequential(Promoting(), m.NNLayer(3, 2)), dtype=np.float32)
    arrays = [*machine.activations(X).values(), *(param.x for param in machine.params())]
    assert {array.dtype.name for array in arrays} == {"float32"}


@pytest.mark.parametrize("value", [[1j], ["1"], [None]])
def test_state_rejects_values_that_are_not_real_numbers(value):
    with pytest.raises(ValueError, match="real numbers"):
        State(value)


# 9. Parameters, children and arguments are found without registration.


def test_parameters_in_nested_containers_are_listed_in_definition_order():
    class Nested(Module):
        def __init__(self):
            self.gain = Param(1.0)
            self.parts = [m.Bias(2), {"deep": (m.Linear(2, 2), self.gain)}]

    paths = ["gain", "parts[0].bias", "parts[1]['deep'][0].weight"]
    assert list(Nested().named_params()) == paths


def test_repr_contains_current_hyperparameters_and_layers():
    net = m.Sequential(m.NN2Layer(57, 20, 2, rng=0), m.Dropout(0.5), m.Tanh(2))
    net[1].rate = 0.25
    net.layers[2] = m.Sigmoid(2, gain=4)
    assert repr(net) == "Sequential(NN2Layer(57, 20, 2), Dropout(rate=0.25), Sigmoid(2, gain=4))"
    assert repr(m.Sequential(net, net)).count("\n    Sequential(NN2Layer") == 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: m.Linear(0, 2), "n_in .* not 0"),
        (lambda: m.Tanh(2.5), "size .* not 2.5"),
        (lambda: m.Dropout(1), "rate"),
        (lambda: m.Attention(6, heads=4), "size=6 is not divisible by heads=4"),
        (lambda: m.Recurrent(m.Tanh(3), 3), "two inputs.*Join"),
        (lambda: m.Recurrent(m.Add, 3), "modules"),
        (lambda: m.LSTM(3, 0), "n_hidden .* not 0"),
        (lambda: m.Select([0, 2]), "integer or a slice"),
        (lambda: m.Select(slice(0, 4, 0)), "integer or a slice"),
        (lambda: m.Select(1, axis=0), "batch"),
        (lambda: m.BatchNorm(3, momentum=9), "momentum"),
        (lambda: m.LayerNorm(3, eps=0), "eps"),
        (lambda: m.Conv1D(1, 1, 3, padding="same"), "padding .* not 'same'"),
        (lambda: m.Padding(np.nan), "finite"),
        (lambda: m.Huber(0), "delta"),
        (lambda: m.LogAdd(0), "beta"),
        (lambda: m.Sequential([m.ReLU()]), r"Sequential\(a, b\)"),
        (lambda: m.Residual(m.ReLU), "modules"),
        (lambda: m.MaxPool2D((2, 2, 2)), "pair"),
        (lambda: m.Conv2D(1, 1, 3, stride=0), "stride"),
        (lambda: m.Conv2D(1, 1, 3, padding="same"), "padding .* not 'same'"),
        (lambda: m.Conv2D(2, 3, 3, table=[(2, 0)]), r"\[2, 0\].*2 input maps"),
        (lambda: m.Conv2D(2, 3, 3, table=[(0, 1), (0, 1)]), "twice"),
        (lambda: m.Conv2D(2, 2, 3, table=np.eye(2, dtype=bool)), "pairs of integers"),
    ],
)
def test_invalid_constructor_arguments_raise_with_the_parameter_name(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


# `forget` resamples random initial values, and restores non-random initial values.


@pytest.mark.parametrize(
    "initial_x",
    [np.eye(3), np.ones((2, 3)), np.linspace(-1, 1, 7), [0.5, -2.25], np.log(2), np.tri(4)],
)
def test_forget_restores_a_deterministic_initial_value(initial_x):
    param = Param(initial_x)
    param.x = 9.0
    param.forget(0)
    assert (param.x == initial_x).all()


def test_forget_resamples_a_random_vector_with_the_same_mean_and_standard_deviation():
    initial_x = np.random.default_rng(0).normal(1, 0.1, 500)
    param = Param(initial_x)
    param.forget(1)
    assert abs(np.corrcoef(param.x, initial_x)[0, 1]) < 0.2
    assert (param.x.mean(), param.x.std()) == pytest.approx((1, 0.1), rel=0.15)


def test_str_of_a_state_contains_its_arrays():
    state = State([1, 2.5])
    state.dx = 3.0
    assert str(state) == "State(shape=(1, 2))\n  x = [[1.  2.5]]\n dx = [[3. 3.]]"


def test_nn_layer_runs_layers_that_were_appended_after_construction():
    net, x = m.NNLayer(3, 2, rng=0), np.ones((4, 3))
    expected = np.maximum(net(x), 0)
    net.layers.append(m.ReLU())
    np.testing.assert_array_equal(net(x), expected)
    assert_gradients(net, (4, 3), rng=0)


def test_fprop_that_calls_super_preserves_the_base_class_saved_values():
    class Doubled(m.Dropout):
        def fprop(self, inp, out):
            super().fprop(inp, out)
            out.x = 2 * out.x

        def slope(self, inp, out):
            return 2 * super().slope(inp, out)

    assert_gradients(Doubled(), (4, 3), rng=0)
