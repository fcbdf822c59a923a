"""The checker perturbs a weight that a closure captures, and checks its gradient."""

import functools
import threading

import numpy as np
import pytest
from hypothesis import find

from bprop.gradcheck import check, check_function, check_object
from bprop.gradcheck.strategies import filled
from bprop.modules import Module, Param

X = np.random.default_rng(0).normal(size=(3, 4))
WEIGHT = np.random.default_rng(1).normal(size=(4, 2))


def capture_array(layer):
    weight = layer.W
    return lambda x: x @ weight


def capture_closure(layer):
    inner = capture_array(layer)
    return lambda x: inner(x) + 0


def capture_lock(layer):
    resources = {"lock": threading.Lock()}

    def multiply(x):
        with resources["lock"]:
            return x @ layer.W

    return multiply


CLOSURE_FACTORIES = {
    "owner": lambda layer: lambda x: x @ layer.W,
    "array": capture_array,
    "nested closure": capture_closure,
    "default argument": lambda layer: lambda x, weight=layer.W: x @ weight,
    "keyword-only default": lambda layer: lambda x, *, owner=layer: x @ owner.W,
    "partial": lambda layer: functools.partial(lambda scale, x: scale * x @ layer.W, 1),
    "built-in method": lambda layer: layer.W.__rmatmul__,
    "object that cannot be copied": capture_lock,
}


class Dense:
    def __init__(self, make_closure, factor):
        self.W, self.factor = WEIGHT.copy(), factor
        self.operations = (make_closure(self),)

    def forward(self, x):
        self.x = x
        return self.operations[0](x)

    def backward(self, dy):
        self.dW = self.factor * self.x.T @ dy
        return dy @ self.W.T


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0, "fail")])
@pytest.mark.parametrize("name", CLOSURE_FACTORIES)
def test_check_object_checks_a_captured_weight(name, factor, verdict):
    layer = Dense(CLOSURE_FACTORIES[name], factor)
    operations = layer.operations
    report = check_object(layer, X)
    assert (report.verdict, report.checked) == (verdict, (0, "W")), report
    assert layer.operations is operations and np.array_equal(layer.W, WEIGHT)


def test_check_object_reports_a_weight_referenced_only_by_a_closure():
    class Private:
        def __init__(self):
            weight = WEIGHT.copy()
            self.forward = lambda x: x @ weight
            self.backward = lambda dy: dy @ weight.T

    report = check_object(Private(), X)
    assert report.verdict == "inconclusive" and "forward.weight" in report.reason


def test_closures_that_share_a_variable_share_it_in_the_copy():
    class Exponential:
        def __init__(self):
            output = None

            def forward(x):
                nonlocal output
                output = np.exp(x)
                return output

            self.forward, self.backward = forward, lambda dy: dy * output

    assert check_object(Exponential(), X)


def test_an_object_that_deepcopy_shares_is_not_modified():
    layer = Dense(capture_array, 1)
    layer.cached = functools.cache(function := lambda: layer.W.shape)
    assert check_object(layer, X)
    assert layer.cached.__wrapped__ is function


def test_check_object_finds_the_array_inside_a_param():
    class Scale:
        def __init__(self):
            self.gain = Param(np.full(4, 2.0))

        def forward(self, x):
            return x * self.gain.x

        def backward(self, dy):
            return dy * self.gain.x

    assert "depends on gain" in check_object(Scale(), X).reason


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0, "fail")])
def test_check_function_checks_a_weight_captured_inside_an_argument(factor, verdict):
    def vjp(dy, layer, x):
        return {"W": factor * x.T @ dy}, dy @ layer.W.T

    layer = Dense(CLOSURE_FACTORIES["owner"], 1)
    assert check_function(lambda layer, x: layer.forward(x), vjp, layer, X).verdict == verdict


class LambdaLinear(Module):
    def __init__(self, factor):
        self.weight, self.factor = Param(WEIGHT), factor
        self.multiply = lambda x: x @ self.weight.x

    def fprop(self, inp, out):
        out.x = self.multiply(inp.x)

    def bprop(self, inp, out):
        inp.dx = out.dx @ self.weight.x.T
        self.weight.dx += self.factor * inp.x.T @ out.dx


def test_check_checks_a_param_captured_by_a_lambda():
    assert check(LambdaLinear(1), X)
    assert [finding.argument for finding in check(LambdaLinear(0), X).findings] == ["weight"]


def test_lambda_in_a_generated_module_references_the_generated_weights():
    module, x = find(filled(LambdaLinear(1), X), lambda case: True)
    assert np.allclose(module(x), x @ module.weight.x)
