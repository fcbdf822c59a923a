"""The default engine matches numpy wherever a script stores a setting or a counter."""

import argparse
import collections
import dataclasses
import enum
import functools
import os
import threading
import tracemalloc
import types
import warnings

import numpy as np
import pandas as pd
import pytest
from both_engines import assert_engines_agree, train_network, wrap_layer
from hypothesis import given, settings
from hypothesis import strategies as st

from bprop import modules as m
from bprop.gradcheck import assert_gradients
from bprop.machines import Regressor
from bprop.trainers import SGD, Trainer

SETTING = 1.0


class Scaled(m.Module):
    """out = factor() · inp"""

    def __init__(self, factor):
        self.factor = factor

    def fprop(self, inp, out):
        out.saved.factor = self.factor() if inp.training else 1.0
        out.x = inp.x * out.saved.factor

    def bprop(self, inp, out):
        inp.dx = out.dx * out.saved.factor


@dataclasses.dataclass
class Settings:
    value: float = 1.0


class Slotted:
    __slots__ = ("value",)


class WithProperty:
    @property
    def value(self):
        return self._value

    @value.setter
    def value(self, new):
        self._value = new


class DictWithAttributes(dict):
    pass


class KeysAsAttributes(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


def store_in_attribute(factory):
    def create_accessors():
        container = factory()

        def set_value(value):
            container.value = value

        return lambda: container.value, set_value

    return create_accessors


def store_in_item(factory, key):
    def create_accessors():
        container = factory()

        def set_value(value):
            container[key] = value

        return lambda: float(container[key]), set_value

    return create_accessors


def store_in_global():
    def set_value(value):
        global SETTING
        SETTING = value

    return lambda: SETTING, set_value


def store_in_closure():
    stored = None

    def set_value(value):
        nonlocal stored
        stored = value

    return lambda: stored, set_value


def store_in_default_argument():
    def get_value(container=[None]):  # noqa: B006
        return container[0]

    return get_value, functools.partial(get_value.__defaults__[0].__setitem__, 0)


def store_in_cache():
    container = functools.cache(dict)
    return lambda: container()["value"], lambda value: container().update(value=value)


def store_in_environment():
    name = "BPROP_TEST_SETTING"
    return lambda: float(os.environ[name]), lambda value: os.environ.update({name: str(value)})


def read_with_getattr():
    container, name = Settings(), "value"
    return lambda: getattr(container, name), functools.partial(setattr, container, name)


def read_with_vars():
    container = Settings()
    return lambda: container.__dict__["value"], functools.partial(setattr, container, "value")


def store_in_set():
    container = set()
    return lambda: max(container), lambda value: (container.clear(), container.add(value))


def store_in_enum():
    enum_type = enum.Enum("Kind", {"ONLY": [0.0]})
    return lambda: enum_type.ONLY.value[0], functools.partial(enum_type.ONLY.value.__setitem__, 0)


def store_in_partial():
    get_value = functools.partial(lambda value: value, value=None)
    return get_value, lambda value: get_value.keywords.update(value=value)


def read_with_bound_method():
    container = {}
    get_value = container.get
    return lambda: get_value("value"), functools.partial(container.__setitem__, "value")


def store_in_base_class():
    base = type("Base", (), {})
    container = type("Child", (base,), {})()

    def set_value(value):
        base.value = value

    return lambda: container.value, set_value


STORAGE_FACTORIES = {
    "global": store_in_global,
    "closure": store_in_closure,
    "default": store_in_default_argument,
    "cache": store_in_cache,
    "environment": store_in_environment,
    "getattr": read_with_getattr,
    "vars": read_with_vars,
    "set": store_in_set,
    "enum": store_in_enum,
    "partial": store_in_partial,
    "bound method": read_with_bound_method,
    "base class": store_in_base_class,
    "dataclass": store_in_attribute(Settings),
    "slots": store_in_attribute(Slotted),
    "property": store_in_attribute(WithProperty),
    "namespace": store_in_attribute(types.SimpleNamespace),
    "arguments": store_in_attribute(argparse.Namespace),
    "class": store_in_attribute(lambda: type("Config", (), {})),
    "Python module": store_in_attribute(lambda: types.ModuleType("config")),
    "function": store_in_attribute(lambda: lambda: None),
    "dict subclass": store_in_attribute(DictWithAttributes),
    "keys as attributes": store_in_attribute(KeysAsAttributes),
    "thread": store_in_attribute(threading.local),
    "another module": store_in_attribute(m.Identity),
    "dict": store_in_item(dict, "value"),
    "defaultdict": store_in_item(lambda: collections.defaultdict(float), "value"),
    "ChainMap": store_in_item(collections.ChainMap, "value"),
    "list": store_in_item(lambda: [None], 0),
    "deque": store_in_item(lambda: collections.deque([None]), 0),
    "array": store_in_item(lambda: np.zeros(9), 4),
    "strided array": store_in_item(lambda: np.zeros(9)[::2], 4),
    "array of objects": store_in_item(lambda: np.zeros(1, object), 0),
    "Series": store_in_item(lambda: pd.Series({"value": 0.0}), "value"),
}
# The cases in `OPAQUE` cannot be guarded and fall back to numpy. All other cases must compile.
OPAQUE = {"cache", "environment", "getattr", "vars", "thread", "defaultdict", "ChainMap"}
OPAQUE |= {"array of objects", "Series"}


def train(engine, storage, mutator, change_epoch):
    get_value, set_value = STORAGE_FACTORIES[storage]()
    set_value(1.0)

    def increment_counter():
        set_value(get_value() + 1)
        return 2.0 if get_value() > 10 * change_epoch else 1.0

    def change(epoch):
        if epoch >= change_epoch:
            set_value(2.0)

    optimiser = SGD((lambda epoch: change(epoch) or 0.05) if mutator == "schedule" else 0.05)
    options = {
        "callback": {"callbacks": lambda trainer, history: change(history.epochs)},
        "criterion": {"stop": lambda history: change(history.epochs)},
    }.get(mutator, {})
    layer = Scaled(increment_counter if mutator == "step" else get_value)
    with warnings.catch_warnings(action="ignore"):
        return train_network(
            engine, lambda: wrap_layer(layer), lambda: optimiser, epochs=14, **options
        )[:2]


@pytest.mark.parametrize("mutator", ["step", "callback", "criterion", "schedule"])
@pytest.mark.parametrize("storage", STORAGE_FACTORIES)
@settings(max_examples=2)
@given(change_epoch=st.integers(2, 6))
def test_mid_training_mutation_matches_numpy_for_every_storage_location(
    storage, mutator, change_epoch
):
    _, expected = train("numpy", storage, mutator, change_epoch)
    history, weights = train("auto", storage, mutator, change_epoch)
    np.testing.assert_allclose(weights, expected, atol=1e-12)
    assert not np.allclose(weights, train("numpy", storage, mutator, 100)[1])
    is_compiled = mutator != "step" and storage not in OPAQUE
    assert history.engine == ("compiled" if is_compiled else "numpy"), history.engine_reason


SLOPE = 0.1


def compute_leaky_relu(z):
    return np.where(z > 0, z, SLOPE * z)


@dataclasses.dataclass(frozen=True)
class Frozen:
    gain: float = 1.5


class Ordinary(m.Module):
    """A global constant, a helper function, a settings object, and scratch of several kinds."""

    mask = None

    def __init__(self):
        self.settings, self.scratch, self.buffer = Frozen(), {}, np.zeros((5, 3))
        self.unused = pd.DataFrame({"a": [1]})
        self.rng = np.random.default_rng(0)

    def fprop(self, inp, out):
        self.mask = inp.x > 0
        self.shape = inp.x.shape
        self.scratch["ones"] = np.ones_like(inp.x)
        self.cache = (inp.x, len(inp.x))
        self.buffer[: len(inp.x)] = inp.x
        out.x = self.settings.gain * compute_leaky_relu(self.buffer[: len(inp.x)])

    def bprop(self, inp, out):
        slope = np.where(self.mask, self.scratch["ones"], SLOPE).reshape(self.shape)
        inp.dx = self.settings.gain * out.dx * slope * (self.cache[0] == inp.x)


@pytest.mark.parametrize("options", [{}, {"callbacks": lambda *_: None}])
def test_module_with_constants_helper_functions_and_scratch_attributes_compiles(options):
    assert assert_engines_agree(lambda: wrap_layer(Ordinary()), **options).engine == "compiled"
    layers = [
        train_network(e, lambda: wrap_layer(Ordinary()), **options)[2].net[1]
        for e in ("numpy", "auto")
    ]
    np.testing.assert_allclose(layers[1].cache[0], layers[0].cache[0])


def test_module_reads_current_trainer_epoch():
    def compute_losses(engine, **options):
        layer = Scaled(lambda: min(1, trainer.epoch / 5))
        x = np.random.default_rng(0).normal(size=(20, 4))
        trainer = Trainer(Regressor(wrap_layer(layer)), rng=0, engine=engine)
        return trainer.fit(x, x[:, :3], 9, **options).train_loss

    expected = compute_losses("numpy", callbacks=lambda *_: None)
    assert compute_losses("numpy") == expected
    np.testing.assert_allclose(compute_losses("compiled"), expected)


class Unwritable(list):
    """A list that raises if it is cleared or refilled."""

    def clear(self):
        raise AssertionError("written to")

    extend = __setitem__ = clear


SCRIPT = """
class Square(Module):
    def fprop(self, inp, out):
        out.x = inp.x**2 * {factor}
    def bprop(self, inp, out):
        inp.dx = 2 * inp.x * out.dx * {factor}
"""


@pytest.mark.filterwarnings("ignore:training in numpy")
@pytest.mark.parametrize("factor", ["1.0", "x[0]"], ids=["named alike", "read"])
@pytest.mark.parametrize("data_type", ["array", "mapped", "list", "Series"])
@pytest.mark.parametrize("engine", ["numpy", "auto"])
def test_global_data_is_neither_copied_nor_modified(engine, data_type, factor, tmp_path):
    large = np.ones(8_000_000)
    if data_type == "mapped":
        np.save(tmp_path / "x.npy", large)
        large = np.load(tmp_path / "x.npy", mmap_mode="r")
    large.flags.writeable = False  # any write to `large` raises ValueError
    x = {"list": lambda: Unwritable([1.0] * 4_000_000), "Series": lambda: pd.Series(large)}
    script = {"Module": m.Module, "x": x.get(data_type, lambda: large)(), "__name__": "script"}
    exec(SCRIPT.format(factor=factor), script)

    def check_and_train():
        layer = script["Square"]()
        assert_gradients(layer, (2, 3))
        return train_network(engine, lambda: wrap_layer(layer), callbacks=lambda *_: None)[0]

    check_and_train()  # the warm-up call excludes imports from the measurement
    tracemalloc.start()
    history = check_and_train()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    assert (history.engine == "compiled") == (engine == "auto" and factor == "1.0")


def test_tracer_does_not_leak_into_user_object():
    log = types.SimpleNamespace(has_nan=np.False_)

    class LogsNan(m.Identity):
        def fprop(self, inp, out):
            log.has_nan = np.isnan(inp.x).any()  # in eager mode, this reassigns the same singleton
            out.x = inp.x

    with pytest.warns(UserWarning, match="log.has_nan"):
        train_network("auto", lambda: wrap_layer(LogsNan()))
    assert log.has_nan is np.False_
