"""User-defined code is compiled, or falls back to numpy with a reason."""

import itertools
import random
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from both_engines import assert_engines_agree, train_network, wrap_layer

from bprop import modules as m
from bprop.trainers import (
    SGD,
    Optimiser,
    Unreplayable,
)


class Scaled(m.Module):
    """out = factor(self, inp) · inp"""

    def __init__(self, factor, **attributes):
        self.factor = factor
        vars(self).update(attributes)

    def fprop(self, inp, out):
        out.saved.factor = self.factor(self, inp)
        out.x = inp.x * out.saved.factor

    def bprop(self, inp, out):
        inp.dx = out.dx * out.saved.factor


CALLS = 0


def count_in_attribute(self, inp):
    self.container.steps += 1
    return 2.0 if self.container.steps % 7 == 0 else 1.0


def count_in_a_global(self, inp):
    global CALLS
    CALLS += 1
    return 2.0 if CALLS % 7 == 0 else 1.0


def count_in_a_closure():
    steps = 0

    def factor(self, inp):
        nonlocal steps
        steps += 1
        return 2.0 if steps % 7 == 0 else 1.0

    return Scaled(factor)


def rebind_running_mean(self, inp):
    self.mean = 0.9 * self.mean + 0.1 * np.abs(inp.x).mean()
    return self.mean


def update_running_mean_in_place(self, inp):
    self.mean *= 0.9
    self.mean += 0.1 * np.abs(inp.x).mean(axis=0)
    return self.mean.copy()


def create_layer_with_param_view():
    layer = Scaled(lambda self, inp: 1 + 10 * self.view)
    layer.inner = m.Bias(3)
    layer.view = layer.inner.bias.x[:]
    return m.Sequential(layer.inner, layer)


class CountsInSlope(m.Identity):
    slopes = 0

    def slope(self, inp, out):
        self.slopes += 1
        return 2.0 if self.slopes % 7 == 0 else 1.0


class AddsToDx(m.Identity):
    def bprop(self, inp, out):
        inp.dx += 1e-3 * out.dx


class CountsInSaved(m.Identity):
    def fprop(self, inp, out):
        out.saved.calls = out.saved.get("calls", 0) + 1
        out.x = inp.x * (2.0 if out.saved.calls % 7 == 0 else 1.0)


class AccumulatesCurvature(m.Bias):
    def bprop(self, inp, out):
        super().bprop(inp, out)
        self.bias.ddx += (out.dx**2).sum(axis=0)
        inp.dx = out.dx / float(1 + self.bias.ddx.sum())


def count_in_a_module():
    container = ModuleType("settings")
    container.steps = 0
    return Scaled(count_in_attribute, container=container)


def select_scale_factor(sample):
    return 2.0 if sample < 0.1 else 1.0


UNREPLAYABLE = {
    "branches on the data": lambda: Scaled(lambda _, inp: 2.0 if inp.x.sum() > 0 else 1.0),
    "escape": lambda: Scaled(lambda _, inp: float(np.abs(inp.x).max())),
    "calls median": lambda: Scaled(lambda _, inp: np.median(inp.x)),
    "container.steps": lambda: Scaled(count_in_attribute, container=SimpleNamespace(steps=0)),
    ".steps` changes": count_in_a_module,
    "state's value from the previous call": AddsToDx,
    "saved": CountsInSaved,
    "`ddx`": lambda: AccumulatesCurvature(3),
    "CALLS": lambda: Scaled(count_in_a_global),
    "slopes": CountsInSlope,
    "`steps`": count_in_a_closure,
    "Scaled.mean` changes": lambda: Scaled(rebind_running_mean, mean=1.0),
    "running mean": lambda: Scaled(update_running_mean_in_place, mean=np.ones(3)),
    "Scaled.rng` changes": lambda: Scaled(
        lambda s, _: select_scale_factor(s.rng.random()), rng=np.random.default_rng(0)
    ),
    "np.random.rand": lambda: Scaled(lambda *_: select_scale_factor(np.random.rand())),
    "random.random": lambda: Scaled(lambda *_: select_scale_factor(random.random())),
    "view of a parameter": create_layer_with_param_view,
    "rng.binomial": lambda: Scaled(lambda _, inp: inp.rng.binomial(1, 0.5) if inp.training else 1),
    "itertools.cycle": lambda: Scaled(
        lambda s, i: next(s.cycle) if i.training else 1, cycle=itertools.cycle([1, 1, 1, 2])
    ),
}


@pytest.mark.parametrize("reason", UNREPLAYABLE)
def test_untraceable_module_falls_back_to_numpy_with_reason(reason):
    def build_network():
        global CALLS
        CALLS = 0
        np.random.seed(0)
        random.seed(0)
        return wrap_layer(UNREPLAYABLE[reason]())

    with pytest.warns(UserWarning, match=reason) as caught:
        options = {"rows": 2100, "batch": 1, "epochs": 1, "tolerance": 0}
        history = assert_engines_agree(build_network, lambda: SGD(1e-3), engine="auto", **options)
    assert len(caught) == 1
    assert caught[0].filename == train_network.__code__.co_filename
    assert history.engine == "numpy"
    assert reason in history.engine_reason
    with pytest.raises(Unreplayable, match=reason):
        train_network("compiled", build_network)


def test_verification_detects_a_mismatch_undetected_by_tracing():
    def build_network():
        def factor(self, inp):
            return np.ones_like(inp.x) * (1 if isinstance(inp.x, np.ndarray) else 3)

        return wrap_layer(Scaled(factor))

    with pytest.warns(UserWarning, match="differed"):
        assert_engines_agree(
            build_network, engine="auto", rows=2100, batch=1, epochs=1, tolerance=0
        )


class StoresScratch(m.Module):
    """A layer in the homework's style, with its hidden state and a mask in attributes."""

    def __init__(self):
        self.inner, self.hidden, self.last_mean = m.NN2Layer(3, 5, 3, rng=0), m.State(), 0.0

    def fprop(self, inp, out):
        self.inner.fprop(inp, self.hidden)
        self.mask = self.hidden.x > 0
        if inp.training:
            self.last_mean = inp.x.mean()
        out.x = self.hidden.x * self.mask

    def bprop(self, inp, out):
        self.hidden.dx = out.dx * self.mask
        self.inner.bprop(inp, self.hidden)


def test_scratch_attributes_compile_and_match_numpy():
    assert assert_engines_agree(lambda: wrap_layer(StoresScratch())).engine == "compiled"
    layers = [
        train_network(e, lambda: wrap_layer(StoresScratch()))[2].net[1]
        for e in ("numpy", "compiled")
    ]
    assert layers[1].last_mean == pytest.approx(layers[0].last_mean)
    assert type(layers[1].mask) is type(layers[1].hidden.x) is np.ndarray


class FillsBySlices(m.Identity):
    def bprop(self, inp, out):
        inp.dx[:, :1] = out.dx[:, :1]
        inp.dx[:, 1:] = out.dx[:, 1:]
        inp.dx[:, 2] *= 2


def test_gradient_assigned_by_slices_compiles():
    assert_engines_agree(lambda: wrap_layer(FillsBySlices()))


def test_attribute_initialised_in_first_step_persists():
    def factor(self, inp):
        if inp.training and self.sampled is None:
            self.sampled = self.rng.random(3)
        return 1 if self.sampled is None else self.sampled

    def build_network():
        return wrap_layer(Scaled(factor, sampled=None, rng=np.random.default_rng(0)))

    layers = [train_network(engine, build_network)[2].net[1] for engine in ("numpy", "compiled")]
    np.testing.assert_array_equal(layers[1].sampled, layers[0].sampled)


class RebindsState(Optimiser):
    """An optimiser that rebinds its state arrays; the built-in optimisers update in place."""

    lr = 0.01

    def memory(self, weight):
        return {"last": np.zeros_like(weight), "older": np.zeros_like(weight), "t": np.zeros(())}

    def step(self, weight, gradient, memory, lr):
        weight -= lr * (gradient + 0.9 ** memory["t"] * memory["older"])
        memory["older"], memory["last"], memory["t"] = memory["last"], gradient, memory["t"] + 1


class AddsStateKey(Optimiser):
    def step(self, weight, gradient, memory, lr):
        memory["velocity"] = 0.9 * memory.get("velocity", 0) + gradient
        weight -= 0.01 * memory["velocity"]


def test_compiled_optimiser_may_rebind_state_but_not_add_keys():
    assert_engines_agree(lambda: wrap_layer(m.Tanh(3)), RebindsState, epochs=15)
    with pytest.raises(Unreplayable, match="adds or reshapes an array in `memory`"):
        train_network("compiled", lambda: wrap_layer(m.Tanh(3)), AddsStateKey)


@pytest.mark.parametrize(
    ("first", "second"), [(np.max, np.min), (np.float32, np.int32), ([2.0], [3.0])]
)
def test_callback_may_replace_function_class_or_guarded_object(first, second):
    def factor(self, inp):
        return self.selected[0] if isinstance(self.selected, list) else self.selected([0.5, 1.5, 1])

    def callback(trainer, history):
        trainer.machine.net[1].selected = second

    def build_network():
        return wrap_layer(Scaled(factor, one=first, other=second, selected=first))

    assert_engines_agree(build_network, callbacks=callback)
