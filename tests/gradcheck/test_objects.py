"""Textbook-style layer objects: correct layers pass for every weight, and incorrect layers fail."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

from bprop.gradcheck import check_object, check_pair

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 4))
ONE_HOT = np.eye(4)[[0, 2, 2]]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


class Base:
    """A dense layer whose weight gradient is multiplied by `factor`."""

    def __init__(self, factor=1):
        self.factor = factor
        self.initialise_parameters(RNG.normal(size=(4, 2)), np.zeros(2))

    def initialise_parameters(self, w, b):
        self.W, self.b = w, b

    def forward(self, x):
        self.x = x
        return x @ self.W + self.b

    def compute_gradients(self, dy, w):
        return dy @ w.T, self.factor * self.x.T @ dy, dy.sum(0)


class InLists(Base):
    def initialise_parameters(self, w, b):
        self.W, self.b = self.params = [w, b]
        self.grads = [np.ones_like(w), np.ones_like(b)]  # stale gradients from training

    def backward(self, dy):
        dx, dw, db = self.compute_gradients(dy, self.params[0])
        self.grads[0] += dw
        self.grads[1][...] = db
        return dx


class InDictionaries(Base):
    def initialise_parameters(self, w, b):
        self.parameters, self.gradients = {"W": w, "b": b}, {}

    def forward(self, x):
        self.x = x
        return x @ self.parameters["W"] + self.parameters["b"]

    def backward(self, dy):
        dx, self.gradients["dW"], self.gradients["db"] = self.compute_gradients(
            dy, self.parameters["W"]
        )
        return dx


@dataclass(slots=True)
class Tensor:
    data: np.ndarray
    grad: np.ndarray | None = None


class InWrapperObjects(Base):
    def initialise_parameters(self, w, b):
        self.W, self.b = Tensor(w), Tensor(b)

    def __call__(self, x):
        self.x = x
        return x @ self.W.data + self.b.data

    forward = None

    def backprop(self, dy):
        dx, self.W.grad, self.b.grad = self.compute_gradients(dy, self.W.data)
        return dx


class ReturnsGradients(Base):
    def backward(self, dy):
        return self.compute_gradients(dy, self.W)


class ReturnsGradientsByName(Base):
    def backward(self, dy):
        dx, dw, db = self.compute_gradients(dy, self.W)
        return dx, {"b": db, "W": dw}


class StoresResults(Base):
    def initialise_parameters(self, w, b):
        self.weights, self.biases = w, b

    def forward(self, inputs):
        self.x = inputs
        self.output = inputs @ self.weights + self.biases

    def backward(self, dvalues):
        self.dinputs, self.dW, self.db = self.compute_gradients(dvalues, self.weights)


class UpdatesInBackward(Base):
    def backward_propagation(self, output_error, learning_rate):
        dx, dw, db = self.compute_gradients(output_error, self.W)
        self.W -= learning_rate * dw
        self.b = self.b - learning_rate * db
        return dx


class TakesInputInBackward(Base):
    def backward(self, x, grad_output):
        dx, self.grad_W, self.grad_b = self.compute_gradients(grad_output, self.W)
        return dx


class Lazy(Base):
    def initialise_parameters(self, w, b):
        self.W, self.b, self.seen = None, b, []

    def forward(self, x):
        if self.W is None:
            self.W = np.random.randn(x.shape[1], 2)
        self.seen.append(x)
        return x @ self.W + self.b

    def backward(self, dy):
        self.x = self.seen[0]
        dx, self.dW, self.db = self.compute_gradients(dy, self.W)
        return dx


class Nested(Base):
    def initialise_parameters(self, w, b):
        self.layers = [Activation(), InLists(self.factor)]

    def forward(self, x):
        return self.layers[1].forward(self.layers[0].forward(x))

    def backward(self, dy):
        return self.layers[0].backward(self.layers[1].backward(dy))


class Activation:
    def forward(self, x):
        self.y = np.tanh(x)
        return self.y

    def backward(self, x):  # the parameter `x` is the upstream gradient
        return x * (1 - self.y**2)


DENSE = [
    InLists,
    InDictionaries,
    InWrapperObjects,
    ReturnsGradients,
    ReturnsGradientsByName,
    StoresResults,
    UpdatesInBackward,
]


@pytest.mark.parametrize("cls", [*DENSE, TakesInputInBackward, Lazy, Nested])
def test_parameters_are_found_under_each_storage_convention(cls):
    layer = cls()
    before = pickle.dumps(layer)
    report = check_object(layer, X)
    assert report and len(report.checked) == 3, report
    assert pickle.dumps(layer) == before
    (finding,) = check_object(cls(factor=-1), X).findings
    assert finding.kind == "sign" and finding.argument != 0


def test_a_weight_without_a_gradient_is_inconclusive_unless_in_constants():
    class MissingBiasGradient(Base):
        def backward(self, dy):
            dx, self.dW, _ = self.compute_gradients(dy, self.W)
            return dx

    report = check_object(MissingBiasGradient(), X)
    assert report.verdict == "inconclusive" and "constants=['b']" in report.reason
    report = check_object(MissingBiasGradient(), X, constants=["b"])
    assert report and report.notes[0].endswith(": b")


def test_method_and_gradient_names_can_be_specified():
    class UnconventionalNames(Base):
        def pull_back(self, dy):
            dx, self.first, self.second = self.compute_gradients(dy, self.W)
            return dx

    with pytest.raises(TypeError, match="methods="):
        check_object(UnconventionalNames(), X)
    methods = "forward", "pull_back"
    assert check_object(
        UnconventionalNames(), X, methods=methods, gradients={"W": "first", "b": "second"}
    )
    with pytest.raises(ValueError, match="no such parameter"):
        check_object(UnconventionalNames(), X, methods=methods, gradients={"V": "first"})


@pytest.mark.parametrize("has_learning_rate", [False, True])
def test_a_weight_update_before_the_gradient_computation_fails(has_learning_rate):
    class UpdatesWeights(Base):
        def backward(self, dy):
            old, (_, dw, db) = self.W.copy(), self.compute_gradients(dy, self.W)
            self.W -= 0.003 * dw
            self.b -= 0.003 * db
            return dy @ (self.W if self.updates_first else old).T

    layer = UpdatesWeights()
    vars(layer).update({"lr": 0.003} if has_learning_rate else {}, updates_first=False)
    assert check_object(layer, X).checked == (0, "W", "b") and check_object(layer, X)
    layer.updates_first = True
    assert [(f.argument, f.kind) for f in check_object(layer, X).findings] == [(0, "early update")]


class Derivative:
    def __call__(self, x):
        return np.tanh(x)

    def gradient(self, x):
        return self.factor * (1 - np.tanh(x) ** 2)


class DerivativeCalledBackward(Derivative):
    backward = Derivative.gradient


class WithLoss:
    def forward(self, x, t):
        self.y, self.t = softmax(x), t
        return -(t * np.log(self.y)).sum() / len(x)

    def backward(self, dout=1):
        return self.factor * (self.y - self.t) / len(self.y)


class TargetFirst:
    def loss(self, y, y_pred):
        return (y - y_pred) ** 2 / 2

    def gradient(self, y, y_pred):
        return self.factor * (y_pred - y)


class PerSample:
    def forward(self, y_pred, y_true):
        return ((y_pred - y_true) ** 2).sum(axis=1)

    def backward(self, dvalues, y_true):
        self.dinputs = self.factor * 2 * (dvalues - y_true) / len(dvalues)


@pytest.mark.parametrize(
    ("cls", "inputs"),
    [
        (Derivative, [X]),
        (DerivativeCalledBackward, [X]),
        (WithLoss, [X, ONE_HOT]),
        (TargetFirst, [X / 2, X]),
        (PerSample, [X, X / 2]),
    ],
)
def test_a_backward_pass_without_an_upstream_gradient_is_checked(cls, inputs):
    layer = cls()
    for layer.factor, verdict in (1, "pass"), (1.1, "fail"):
        report = check_object(layer, *inputs)
        assert report.verdict == verdict, report


def test_only_a_loss_may_ignore_its_upstream_gradient():
    report = check_pair(lambda x: (np.sin(x), x), lambda dout, x: np.cos(x), X)
    assert report.findings[0].kind == "upstream ignored"


def test_state_and_running_statistics_are_reset_before_each_call():
    class Smoothing:
        def __init__(self):
            self.h, self.running_mean = np.ones((3, 4)), np.zeros(4)
            self.noise = np.random.default_rng(1)

        def forward(self, x, training=True):
            self.mask = self.noise.random(x.shape) < 0.7
            if training:
                self.running_mean += x.mean(0)
            self.h = np.tanh(self.h / 2 + x * self.mask - (0 if training else self.running_mean))
            return self.h

        def backward(self, dy):
            return dy * (1 - self.h**2) * self.mask

    layer = Smoothing()
    assert check_object(layer, X) and check_object(layer, X, training=False)
    assert layer.h.all() and not layer.running_mean.any()


def test_backward_that_mutates_its_arguments_passes_with_notes():
    def backward(dout, cache):
        dout *= 2
        cache["y"] *= dout
        return cache["y"]

    report = check_pair(lambda x: (2 * np.exp(x), {"y": np.exp(x)}), backward, X)
    assert report and len(report.notes) == 2


def test_check_pair_supports_multiple_outputs_and_gradients_keyed_by_name():
    def forward(xt, a_prev, parameters):
        a = np.tanh(parameters["Wax"] @ xt + a_prev)
        return a, softmax(a), (a, xt, parameters)

    def backward(da_next, cache, factor=1):
        a, xt, parameters = cache
        dz = da_next * (1 - a**2)
        return {"dxt": parameters["Wax"].T @ dz, "da_prev": dz, "dWax": factor * dz @ xt.T}

    inputs = X, X[:2], {"Wax": X[:2, :3] / 2}
    assert check_pair(forward, backward, *inputs).checked == (0, 1, "input 2['Wax']")
    (finding,) = check_pair(forward, lambda d, c: backward(d, c, 2), *inputs).findings
    assert finding.argument == "input 2['Wax']"


def test_backward_may_accept_all_upstream_gradients_as_one_tuple():
    def backward(douts, cache):
        first, second = douts
        return 2 * first + 3 * second

    report = check_pair(lambda x: (2 * x, 3 * x, None), backward, X)
    assert report and not report.notes


def test_check_pair_is_inconclusive_if_backward_omits_the_last_gradient():
    report = check_pair(lambda x, b: (x + b, None), lambda dout, _: dout, X, np.zeros(4))
    assert report.verdict == "inconclusive" and "input 1" in report.reason


def test_weight_shared_by_two_sublayers_accumulates_both_gradients():
    class SharedWeight:
        def __init__(self):
            self.first, self.second = InLists(), InLists()
            self.second.W = self.second.params[0] = self.first.W

        def forward(self, x):
            return self.first.forward(x) + self.second.forward(x**2)

        def backward(self, dy):
            return self.first.backward(dy) + 2 * self.first.x * self.second.backward(dy)

    report = check_object(SharedWeight(), X)
    assert report and len(report.checked) == 4


class MissingWeightGradient:
    """A layer with a correct input gradient and no gradient for W."""

    def __init__(self, location):
        self.location, self.h = location, np.zeros((3, 4))
        self.W = 0.5 if location == "a scalar" else np.eye(4) / 2
        self.product = lambda x: np.dot(x, self.W)

    def forward(self, x):
        if self.location == "times a zero state":
            self.h = x / 2 + self.h @ self.W
            return self.h
        return self.product(x) if self.location == "in a lambda" else x * self.W

    def backward(self, dy):
        return dy / 2


@pytest.mark.parametrize("location", ["a scalar", "times a zero state", "in a lambda"])
def test_an_indirectly_used_weight_without_a_gradient_is_reported(location):
    assert "depends on W," in check_object(MissingWeightGradient(location), X).reason
