"""The solution of the built-in exercise: the modules of the Lush backpropagation homework.

The handout and the marks are generated from this file, as from any instructor's solution.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from bprop.modules import Cost, Layer, Module, Param, State
from bprop.modules.module import UNBOUNDED, validate_count
from bprop.modules.state import Array, Seed


class Euclidean(Cost):
    """energy = ½ ‖inp - target‖²

    inp and target are (batch, n); energy is (batch, 1).
    """

    def fprop(self, inp: State, target: State, energy: State) -> None:
        energy.x = 0.5 * np.sum((inp.x - target.x) ** 2, axis=1, keepdims=True)

    def bprop(self, inp: State, target: State, energy: State) -> None:
        inp.dx = energy.dx * (inp.x - target.x)
        target.dx = energy.dx * (target.x - inp.x)


class Linear(Layer):
    """out = weight · inp

    inp is (batch, n_in), weight is (n_out, n_in) and out is (batch, n_out). There is no bias.
    """

    output_range = UNBOUNDED

    def __init__(self, n_in: int, n_out: int, rng: Seed = None) -> None:
        self.n_in = validate_count("n_in", n_in)
        self.weight = Param(np.zeros((validate_count("n_out", n_out), n_in)))
        self.forget(rng)  # initialises the weights at random

    def fprop(self, inp: State, out: State) -> None:
        out.x = inp.x @ self.weight.x.T

    def bprop(self, inp: State, out: State) -> None:
        self.weight.dx += out.dx.T @ inp.x
        inp.dx = out.dx @ self.weight.x


class Tanh(Layer):
    """out = tanh(inp + bias)

    inp and out are (batch, size); bias is (size,).
    """

    output_range = (-1.0, 1.0)

    def __init__(self, size: int) -> None:
        self.n_in = validate_count("size", size)
        self.bias = Param(np.zeros(size))

    def fprop(self, inp: State, out: State) -> None:
        out.x = np.tanh(inp.x + self.bias.x)

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx * (1 - out.x**2)
        self.bias.dx += inp.dx.sum(axis=0)


class NNLayer(Module):
    """out = tanh(weight · inp + bias)

    A Linear, then a Tanh. inp is (batch, n_in) and out is (batch, n_out). Build it from your own
    classes: bprop's built-in modules, including Sequential, earn no marks.
    """

    output_range = (-1.0, 1.0)

    def __init__(self, n_in: int, n_out: int, rng: Seed = None) -> None:
        """Store the two child modules on self, and pass rng to Linear."""
        self.linear = Linear(n_in, n_out, rng)
        self.tanh = Tanh(n_out)

    def fprop(self, inp: State, out: State) -> None:
        """Store the intermediate State in out.saved, because bprop needs it."""
        out.saved.hidden = State()
        self.linear.fprop(inp, out.saved.hidden)
        self.tanh.fprop(out.saved.hidden, out)

    def bprop(self, inp: State, out: State) -> None:
        self.tanh.bprop(out.saved.hidden, out)
        self.linear.bprop(inp, out.saved.hidden)


class NN2Layer(Module):
    """out = tanh(weight₂ · tanh(weight₁ · inp + bias₁) + bias₂)

    Two of your NNLayers. inp is (batch, n_in) and out is (batch, n_out).
    """

    output_range = (-1.0, 1.0)

    def __init__(self, n_in: int, n_hidden: int, n_out: int, rng: Seed = None) -> None:
        """Store the two layers on self, and pass rng to both."""
        rng = np.random.default_rng(rng)
        self.first = NNLayer(n_in, n_hidden, rng)
        self.second = NNLayer(n_hidden, n_out, rng)

    def fprop(self, inp: State, out: State) -> None:
        out.saved.hidden = State()
        self.first.fprop(inp, out.saved.hidden)
        self.second.fprop(out.saved.hidden, out)

    def bprop(self, inp: State, out: State) -> None:
        self.second.bprop(out.saved.hidden, out)
        self.first.bprop(inp, out.saved.hidden)


class Sigmoid(Layer):
    """out = 1 / (1 + exp(-gain · (inp + bias)))

    inp and out are (batch, size); bias is (size,).
    """

    output_range = (0.0, 1.0)

    def __init__(self, size: int, gain: float = 1.0) -> None:
        self.n_in = validate_count("size", size)
        self.gain = gain
        self.bias = Param(np.zeros(size))

    def fprop(self, inp: State, out: State) -> None:
        out.x = 0.5 + 0.5 * np.tanh(0.5 * self.gain * (inp.x + self.bias.x))

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.dx * self.gain * out.x * (1 - out.x)
        self.bias.dx += inp.dx.sum(axis=0)

    @classmethod
    def example(cls) -> tuple[Self, tuple[int, int]]:
        """Return an instance and an input shape, for the checker and the grader."""
        return cls(2, gain=1.5), (3, 2)


class SoftmaxCE(Cost):
    """energy = -Σ target · log softmax(logits)

    logits and target are (batch, classes); energy is (batch, 1). The target is usually a
    distribution, but need not sum to 1. The energy must be correct even for a logit of 1,000.
    """

    def fprop(self, logits: State, target: State, energy: State) -> None:
        energy.saved.log_p = logits.x - np.logaddexp.reduce(logits.x, axis=1, keepdims=True)
        energy.x = -np.sum(target.x * energy.saved.log_p, axis=1, keepdims=True)

    def bprop(self, logits: State, target: State, energy: State) -> None:
        p = np.exp(energy.saved.log_p)
        logits.dx = energy.dx * (p * target.x.sum(axis=1, keepdims=True) - target.x)
        target.dx = -energy.dx * energy.saved.log_p


def gradient_test(module: Module, *inputs: Array) -> bool:
    """Return whether bprop is the derivative of fprop, for every input and parameter of module.

    There is an array of shape (batch, n) for each input. `module.params()` lists the parameters,
    and `module(*arrays)` returns the output of fprop. A correct module must pass, and a gradient
    with an error of 1% must fail. bprop's built-in checker earns no marks.
    """
    states = [State(x) for x in inputs]
    out = State()
    module.fprop(*states, out)
    out.dx = np.random.default_rng(0).normal(size=out.x.shape)
    module.clear_dx()
    module.bprop(*states, out)

    step = 1e-6
    for state in [*states, *module.params()]:
        for index in np.ndindex(state.x.shape):
            energies = []
            for offset in step, -2 * step:
                state.x[index] += offset
                energies.append(np.sum(out.dx * module(*(inp.x for inp in states))))
            state.x[index] += step
            derivative = (energies[0] - energies[1]) / (2 * step)
            if not np.isclose(state.dx[index], derivative, rtol=1e-4, atol=1e-6):
                return False
    return True


def train_step(net: Module, cost: Module, x: Array, target: Array, lr: float) -> float:
    """Take one step of gradient descent, of size lr, on the mean energy of a batch.

    x is (batch, n_in) and target is (batch, n_out). `net.params()` lists the parameters to update.
    Return the mean energy from before the step.
    """
    inp, out, target_state, energy = State(x), State(), State(target), State()
    net.fprop(inp, out)
    cost.fprop(out, target_state, energy)
    net.clear_dx()
    energy.dx = 1 / len(x)
    cost.bprop(out, target_state, energy)
    net.bprop(inp, out)
    for param in net.params():
        param.x -= lr * param.dx
    return float(energy.x.mean())


# The code below marks those two functions, and is not part of the handout. The name of each
# function in TESTS is the name of the part that it marks.

type GradientTest = Callable[..., bool]
type Bug = tuple[Module, int | None, float]  # the arguments of `_InjectedBug`
type TrainStep = Callable[[Module, Module, Array, Array, float], float]


class _InjectedBug(Module):
    """A wrapper whose bprop multiplies one gradient by `factor`.

    `index` selects the gradient among the inputs, followed by the parameters. With None, bprop
    ignores the output's dx instead.
    """

    def __init__(self, inner: Module, index: int | None = 0, factor: float = 1) -> None:
        self.inner = inner
        self.index = index
        self.factor = factor

    def fprop(self, *states: State) -> None:
        self.inner.fprop(*states)

    def bprop(self, *states: State) -> None:
        *inputs, out = states
        output_gradient = out.dx.copy()
        out.dx = 1.0 if self.index is None else output_gradient
        self.inner.bprop(*states)
        out.dx = output_gradient
        if self.index is not None:
            [*inputs, *self.params()][self.index].dx *= self.factor


def _is_accepted(
    test: GradientTest, rng: np.random.Generator, inner: Module, index: int | None, factor: float
) -> bool:
    """Return whether `test` accepts `_InjectedBug(inner, index, factor)` at random values."""
    for param in inner.params():
        param.x = rng.normal(0, 0.5, param.x.shape)
    inputs = rng.normal(size=(inner.n_inputs or 1, 3, 4))
    return bool(test(_InjectedBug(inner, index, factor), *inputs))


def _assert_detects_bugs(
    test: GradientTest, rng: np.random.Generator, bugs: Mapping[str, Bug]
) -> None:
    """Assert that `test` accepts correct modules, and rejects each of `bugs`."""
    for inner in Euclidean(), Linear(4, 2), Tanh(4), NN2Layer(4, 5, 2):
        hint = f"gradient_test rejects a correct {type(inner).__name__}"
        assert _is_accepted(test, rng, inner, 0, 1), hint
    for description, bug in bugs.items():
        assert not _is_accepted(test, rng, *bug), f"gradient_test accepts {description}"


def wrong_input_gradients(test: GradientTest, rng: np.random.Generator) -> None:
    bugs = {
        "an input gradient of the wrong sign": (Tanh(4), 0, -1),
        "a gradient with an error of 1%": (Linear(4, 2), 0, 1.01),
        "a wrong gradient of the second input": (Euclidean(), 1, -1),
    }
    _assert_detects_bugs(test, rng, bugs)


def wrong_parameter_gradients(test: GradientTest, rng: np.random.Generator) -> None:
    bugs = {
        "a bias that gets no gradient": (Tanh(4), 1, 0),
        "a gradient with an error of 1%": (Linear(4, 2), 1, 1.01),
        "a wrong gradient in the second layer": (NN2Layer(4, 5, 2), 3, 2),
    }
    _assert_detects_bugs(test, rng, bugs)


def broken_chain_rule(test: GradientTest, rng: np.random.Generator) -> None:
    description = "a bprop that assumes the output's dx is all ones"
    _assert_detects_bugs(test, rng, {description: (Tanh(4), None, 1)})


def _run_step(
    step: TrainStep, rng: np.random.Generator, initial_gradient: float = 0
) -> tuple[float, Array]:
    """Return the result of `step` and the change in the parameters, without advancing `rng`."""
    rng = copy.deepcopy(rng)
    net = NN2Layer(4, 5, 2, rng)
    initial_values = np.concatenate([param.x.ravel() for param in net.params()])
    for param in net.params():
        param.dx = initial_gradient
    energy = step(net, Euclidean(), rng.normal(size=(3, 4)), rng.normal(size=(3, 2)), 0.3)
    return energy, np.concatenate([param.x.ravel() for param in net.params()]) - initial_values


def energy_returned(step: TrainStep, rng: np.random.Generator) -> None:
    actual, expected = _run_step(step, rng)[0], _run_step(train_step, rng)[0]
    hint = f"Expected the mean energy from before the step, {expected:.4g}, but got {actual}"
    assert actual is not None and np.size(actual) == 1 and np.allclose(actual, expected), hint


def update(step: TrainStep, rng: np.random.Generator) -> None:
    actual, expected = _run_step(step, rng)[1], _run_step(train_step, rng)[1]
    index = np.abs(actual - expected).argmax()
    hint = f"Expected a weight to change by {expected[index]:.4g}, but got {actual[index]:.4g}"
    assert np.allclose(actual, expected, atol=1e-6), hint


def old_gradients_cleared(step: TrainStep, rng: np.random.Generator) -> None:
    from_zero, from_one = _run_step(step, rng)[1], _run_step(step, rng, initial_gradient=1)[1]
    assert from_zero.any(), "train_step changes no weight"
    assert np.allclose(from_zero, from_one), "The update depends on the parameters' previous dx"


BLANK_CONSTRUCTORS = ["NNLayer", "NN2Layer"]
EXTRAS = ["Sigmoid", "SoftmaxCE"]
OPTIONAL = ["gradient_test", "train_step"]
TESTS = {
    "gradient_test": [wrong_input_gradients, wrong_parameter_gradients, broken_chain_rule],
    "train_step": [energy_returned, update, old_gradients_cleared],
}
