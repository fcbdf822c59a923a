"""Each attribute of a user-defined module is restored by `load`, or rejected by name by `save`."""

import builtins
import collections
import dataclasses
import datetime
import enum
import functools
import itertools
import logging
import math
import pathlib
import pickle
import random
import re
import subprocess
import sys
import threading
import types
import zoneinfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bprop import modules as m
from bprop.machines import Classifier, Encoder, Regressor, Standardise, load
from bprop.trainers import SGD, Adam, Cosine, EarlyStopping, Trainer

X = np.random.default_rng(0).normal(size=(12, 3))
Stats = collections.namedtuple("Stats", "mean squash")
Kind = enum.Enum("Kind", "SOFT HARD")
Parts = enum.Flag("Parts", "A B")
Shade = enum.Enum("Shade", {"DARK": "dark", "LIGHT": "light"}, type=str)
GLOBAL_SETTINGS = types.SimpleNamespace(gain=1.0)
GLOBAL_RNG = np.random.default_rng(0)
IS_PYTHON_315 = hasattr(builtins, "sentinel")
UNSET = builtins.sentinel("UNSET") if IS_PYTHON_315 else None


@dataclasses.dataclass(frozen=True)
class FrozenSettings:
    gain: float


class Options(dict):
    pass


class CallCounter:
    call_count = 0

    def __call__(self):
        self.call_count += 1


class Apply(m.Module):
    def __init__(self, function=np.tanh):
        self.function = function

    def fprop(self, inp, out):
        out.x = self.function(inp.x)


class TaggedParam(m.Param):
    def __init__(self, tag):
        super().__init__(1.0)
        self.tag = tag


@pytest.fixture
def path(tmp_path):
    return tmp_path / "machine.npz"


def create_module(create_value, base=m.Module):
    """Return a module whose constructor sets `value` to `create_value(self)`."""

    class Custom(base):
        def __init__(self):
            self.value = create_value(self)

        def fprop(self, inp, out):
            out.x = inp.x

    return Custom()


def save_and_load(net, path, *classes):
    Regressor(net).save(path)
    return load(path, [type(net), Apply, *classes]).net


def create_setter(value):
    return lambda net: setattr(net, "value", value)


def create_closure(value):
    return lambda: value


def do_nothing(net):
    pass


def call_and_format(function):
    return repr(function())


# Each case is (initial value factory, mutation, function that reads the value), keyed by name.
RESTORED_CASES = {
    "state": (lambda _: m.State(), lambda net: setattr(net.value, "x", X), str),
    "random state": (lambda _: m.State(np.random.rand(3)), do_nothing, str),
    "buffer": (lambda _: m.Buffer(0.0), lambda net: setattr(net.value, "x", 3), str),
    "param subclass": (lambda _: TaggedParam(1), lambda net: setattr(net.value, "tag", 2), vars),
    "named tuple": (lambda _: Stats(0, np.tanh), create_setter(Stats(np.ones(2), np.tanh)), repr),
    "mixed dict": (lambda _: {"a": 1, "f": np.tanh}, lambda net: net.value.update(a=3), repr),
    "ordered dict": (lambda _: collections.OrderedDict(a=1), do_nothing, repr),
    "deque": (lambda _: collections.deque(maxlen=2), lambda net: net.value.extend("abc"), repr),
    "mapping proxy": (lambda _: types.MappingProxyType({"f": np.sin}), do_nothing, repr),
    "enum": (lambda _: Kind.SOFT, create_setter(Kind.HARD), repr),
    "enum assigned later": (lambda _: None, create_setter(Parts.A | Parts.B), repr),
    "type": (lambda _: np.float64, create_setter(np.float32), repr),
    "constants": (lambda _: [pathlib.Path("a"), slice(2), FrozenSettings(2), np], do_nothing, repr),
    "pattern": (lambda _: (re.compile("a"), range(3), frozenset("ab"), {1, 2}), do_nothing, repr),
    "index": (lambda _: (..., None, 0), do_nothing, repr),
    "opaque keys": (lambda _: {pathlib.Path("a"): np.tanh, np.sin: 1}, do_nothing, repr),
    "local enum": (lambda _: enum.Enum("Local", "A B").A, do_nothing, repr),
    "repeated tuple": (lambda _: [(np.sin,)] * 2, do_nothing, repr),
    "closure": (lambda _: create_closure(np.ones(2)), do_nothing, call_and_format),
    "random closure": (lambda _: create_closure(np.random.rand(3)), do_nothing, call_and_format),
    "random helper": (lambda _: FrozenSettings(random.random()), do_nothing, repr),
    "random partial": (lambda _: functools.partial(max, 0, random.random()), do_nothing, repr),
    "unseeded generator": (lambda _: random.Random(), do_nothing, random.Random.getstate),
    "hidden layer": (lambda _: create_closure(m.Linear(3, 2)), do_nothing, lambda f: str(f()(X))),
    "global method": (lambda _: np.random.normal, lambda net: net.value(), id),
    "global object": (lambda _: GLOBAL_SETTINGS, do_nothing, id),
    "logger": (lambda _: logging.getLogger("test"), do_nothing, id),
    "lock": (lambda _: threading.Lock(), do_nothing, type),
    "bound method": (lambda self: self.params, do_nothing, call_and_format),
    "cached function": (lambda _: functools.cache(lambda: 3), do_nothing, call_and_format),
    "dict subclass": (lambda _: Options(a=1), do_nothing, lambda value: (type(value), value)),
    "date": (lambda _: None, create_setter(datetime.date(2020, 2, 29)), repr),
    "child's lambda": (lambda _: Apply(lambda x: -x), do_nothing, lambda child: str(child(X))),
    "replaced child": (lambda _: m.Bias(3), create_setter(Apply()), lambda child: str(child(X))),
}


@pytest.mark.parametrize("case", RESTORED_CASES)
def test_attribute_is_preserved_across_two_round_trips(case, path):
    create_value, modify, read = RESTORED_CASES[case]
    net = create_module(create_value)
    modify(net)
    loaded = save_and_load(net, path)
    assert read(loaded.value) == read(net.value)
    assert read(save_and_load(loaded, path).value) == read(net.value)


REJECTED_CASES = {
    "replaced function": (lambda _: np.tanh, create_setter(np.sin)),
    "replaced lambda": (lambda _: [lambda: 1, lambda: 2], lambda net: net.value.reverse()),
    "function assigned later": (lambda _: None, create_setter(np.sin)),
    "function in a list": (lambda _: [np.tanh], lambda net: net.value.append(np.sin)),
    "function of a child": (lambda _: Apply(), lambda net: setattr(net.value, "function", abs)),
    "modified closure": (lambda _: create_closure([]), lambda net: net.value().append(1)),
    "modified array": (lambda _: create_closure(np.ones(2)), lambda net: net.value().fill(0)),
    "partial": (lambda _: functools.partial(max, 0), create_setter(functools.partial(max, 1))),
    "callable object": (lambda _: CallCounter(), lambda net: net.value()),
    "frozen settings": (lambda _: FrozenSettings(1), create_setter(FrozenSettings(2))),
    "dict subclass": (lambda _: Options(a=1), lambda net: net.value.update(a=2)),
    "defaultdict": (lambda _: collections.defaultdict(int), lambda net: net.value["a"]),
    "masked array": (lambda _: None, create_setter(np.ma.masked_less(X, 0))),
    "legacy generator": (lambda _: np.random.RandomState(0), lambda net: net.value.rand()),
    "iterator": (lambda _: itertools.count(), lambda net: next(net.value)),
    "param subclass assigned later": (lambda _: m.Param(1.0), create_setter(TaggedParam(1))),
    "deleted": (lambda _: 1.0, lambda net: delattr(net, "value")),
    "deleted from a child": (lambda _: m.Bias(3), lambda net: delattr(net.value, "bias")),
}


@pytest.mark.parametrize("case", REJECTED_CASES)
def test_unrestorable_attribute_raises_with_its_name(case, path):
    create_value, modify = REJECTED_CASES[case]
    net = create_module(create_value)
    modify(net)
    with pytest.raises(ValueError, match=r"cannot save machine\.net\.value"):
        Regressor(net).save(path)
    assert not path.exists()


LAMBDAS = [lambda x: x + 1, lambda x: x - 1]


def double_input(x):
    return 2 * x


CHOICES = {
    "ufunc": lambda i: [np.abs, np.cos][i],
    "function": lambda i: [double_input, np.cos][i],
    "None": lambda i: [np.abs, None][i],
    "global lambda": lambda i: LAMBDAS[i],
    "partial": lambda i: functools.partial([np.maximum, np.minimum][i], 0),
    "closure": lambda i: (lambda f: lambda x: f(x))([np.abs, np.cos][i]),
    "string": lambda i: (lambda name: lambda x: getattr(np, name)(x))(["abs", "cos"][i]),
    "child": lambda i: Apply([np.abs, np.cos][i]),
    "child class": lambda i: Apply(np.abs) if i == 0 else m.Bias(3),
}


def choose_nested_lambda(index):
    return [lambda x: x + 1, lambda x: x - 1][index]


@pytest.mark.parametrize("choose", [*CHOICES.values(), choose_nested_lambda])
@pytest.mark.parametrize("indices", [(0, 1, 1), (0, 0, 1)])
def test_saved_choice_replaces_the_new_choice_of_the_constructor(choose, indices, path):
    next_index = iter(indices).__next__
    net = create_module(lambda _: choose(next_index()))
    loaded = save_and_load(save_and_load(net, path), path)
    np.testing.assert_array_equal(loaded.value(X), net.value(X))


@pytest.mark.parametrize(
    "values",
    [(np.median, np.mean), (math.tanh, np.tanh), (FrozenSettings(1), CallCounter()), ({1}, {2})],
)
def test_choice_that_load_cannot_find_is_rejected_by_name(values, path):
    remaining = iter(values)
    with pytest.raises(ValueError, match=r"cannot load .* machine\.net\.value was saved with"):
        save_and_load(create_module(lambda _: next(remaining)), path)


def test_long_string_in_a_helper_object_is_not_stored(path):
    Regressor(create_module(lambda _: types.SimpleNamespace(token=20 * "k"))).save(path)
    assert 20 * b"k" not in path.read_bytes()


def test_chosen_function_is_found_in_classes(path):
    remaining = iter([np.median, np.mean])
    net = create_module(lambda _: next(remaining))
    assert save_and_load(net, path, np.median).value is np.median


def test_file_loads_after_functions_are_edited_and_moved(path, monkeypatch):
    def define_class(module_name, body, extra=""):
        monkeypatch.setitem(sys.modules, module_name, module := types.ModuleType(module_name))
        module.Module = m.Identity
        source = (
            f"def scale(x): return {body}\nclass Net(Module):\n def __init__(self):\n"
            f"  self.functions = scale, lambda x: {body}\n  {extra}\n  self.last = lambda x: -x"
        )
        exec(source, vars(module))
        return module.Net

    Regressor(define_class("old_file", "2 * x")()).save(path)
    net = load(path, [define_class("new_file", "x + x + 1", "self.added = lambda: 0")]).net
    assert [function(1) for function in (*net.functions, net.last)] == [3, 3, -1]


@pytest.mark.skipif(not IS_PYTHON_315, reason="needs -X lazy_imports")
@pytest.mark.parametrize(
    "statement",
    [
        "from bprop.machines import load; machine = load(path)",
        "from bprop.trainers import Trainer; machine = Trainer.load(path).machine",
    ],
)
def test_file_loads_in_a_new_process_with_lazy_imports(statement, path):
    machine = Regressor(m.Sequential(m.LayerNorm(3), m.Linear(3, 1)), encoder=Standardise())
    trainer = Trainer(machine, Adam(Cosine(0.1, 5)), engine="numpy")
    trainer.fit(X, X[:, 0], 2, validation=0.25, stop=EarlyStopping(), checkpoint=path)
    code = f"import sys; path = sys.argv[1]; {statement}; print(machine.net)"
    command = [sys.executable, "-X", "lazy_imports=all", "-c", code, path]
    assert subprocess.check_output(command, text=True).strip() == str(machine.net)


def test_replaced_method_of_a_builtin_module_is_rejected(path):
    net = m.Sequential(m.Tanh(3))
    net[0].fprop = types.MethodType(m.Identity.fprop, net[0])
    with pytest.raises(ValueError, match=r"layers\[0\]\.fprop"):
        Regressor(net).save(path)


@pytest.mark.parametrize("function", [functools.partial(np.clip, min=0), CallCounter(), X.sum])
def test_unnamed_callable_argument_is_rejected(function, path):
    with pytest.raises(ValueError, match=r"cannot save the arguments of machine\.net"):
        Regressor(Apply(function)).save(path)


def test_cycle_through_a_constructor_argument_is_rejected(path):
    net = m.Sequential(m.Bias(3))
    net[0].parent = net
    with pytest.raises(ValueError, match="its own constructor's argument"):
        Regressor(net).save(path)


def test_child_with_a_reference_to_the_parent_that_constructed_it_is_restored(path):
    loaded = save_and_load(create_module(Apply), path)
    assert loaded.value.function is loaded


def test_slots_are_restored(path):
    class Slotted(m.Module):
        __slots__ = ("value",)

    net = create_module(lambda _: 1.0, Slotted)
    net.value = 2.0
    assert save_and_load(net, path).value == 2.0


def test_dataclass_module_is_restored_from_a_pickled_copy(path):
    net = pickle.loads(pickle.dumps(Activation(2.0)))
    np.testing.assert_array_equal(save_and_load(net, path)(X), 2 * np.tanh(X))


@dataclasses.dataclass(eq=False)
class Activation(m.Module):
    gain: float

    def __post_init__(self):
        self.function = np.tanh

    def fprop(self, inp, out):
        out.x = self.gain * self.function(inp.x)


def test_shared_lists_and_array_views_remain_shared(path):
    def create_value(self):
        self.weight, self.log, self.base = m.Param(X), [], np.zeros(6)
        return [self.weight.x.T, self.log, self.base, self.base[1::2]]

    net = create_module(create_value)
    net.base += np.arange(6)
    loaded = save_and_load(net, path)
    loaded.weight.x = 2 * X
    loaded.base += 1
    assert (loaded.value[0] == 2 * X.T).all()
    assert loaded.value[1] is loaded.log
    assert loaded.value[2] is loaded.base
    assert loaded.value[3].tolist() == [2, 4, 6]


def create_closure_over_attributes(self):
    gain, table, options = m.Param(1.0), np.ones(2), {"shift": 0}
    self.gain, self.table, self.options, self.extra = gain, table, options, 0
    return lambda: gain.x + table.sum() + options["shift"] + self.extra


def test_closure_refers_to_the_loaded_attributes(path):
    net = create_module(create_closure_over_attributes)
    net.gain.x, net.extra = 10, 100
    loaded = save_and_load(net, path)
    loaded.table += 1
    loaded.options["shift"] = 1000
    assert loaded.value() == 1114


def test_closure_over_a_replaced_or_tied_parameter_is_rejected(path):
    replaced, tied = (create_module(create_closure_over_attributes) for _ in range(2))
    replaced.gain, earlier = m.Param(1.0), m.Bias(1)
    earlier.bias = tied.gain
    for net in m.Sequential(replaced), m.Sequential(earlier, tied):
        with pytest.raises(ValueError, match=r"layers\[\d\]\.value, which is a function"):
            Regressor(net).save(path)


def test_constructor_mutation_of_arguments_is_not_reapplied_on_load(path):
    class Modifying(m.Identity):
        def __init__(self, table, sizes, options, child):
            table *= 2
            sizes.append(options.pop("size"))
            child.bias.x += 1
            child.gain *= 3
            self.table, self.sizes, self.child = table, sizes, child

    net = Modifying(np.ones(2), [3], {"size": 1}, m.Sigmoid(1))
    for module in save_and_load(net, path), net:
        assert (module.table.tolist(), module.sizes) == ([2, 2], [3, 1])
        assert (module.child.bias.x.tolist(), module.child.gain) == ([1], 3)


def test_save_runs_no_constructor(path, tmp_path):
    log_path = tmp_path / "log.csv"
    net = create_module(lambda _: log_path.open("w"))
    with net.value:
        net.value.write("1,0.5\n")
        Regressor(net).save(path)
    assert log_path.read_text() == "1,0.5\n"


def test_load_preserves_random_states_and_class_counters(path):
    class Counted(m.Module):
        instance_count = 0

        def __init__(self):
            Counted.instance_count += 1
            self.samples = np.random.rand(), random.random(), GLOBAL_RNG.random()

    def get_random_states():
        legacy = np.random.get_state()
        return legacy[1].tolist(), legacy[2], random.getstate(), GLOBAL_RNG.bit_generator.state

    net = Counted()
    expected = get_random_states()
    assert save_and_load(net, path).samples == net.samples
    assert get_random_states() == expected
    assert Counted.instance_count == 1


@pytest.mark.skipif(not IS_PYTHON_315, reason="needs frozendict and sentinel")
def test_frozendict_and_sentinel_print_and_save_as_arguments_and_attributes(path):
    class Configured(m.Module):
        def __init__(self, options, default=None):
            self.options, self.default, self.local = options, default, builtins.sentinel("LOCAL")
            self.children = builtins.frozendict(linear=m.Linear(3, 2), function=np.tanh)

    net = Configured(builtins.frozendict(size=1), UNSET)
    loaded = save_and_load(net, path)
    assert repr(loaded) == "Configured(frozendict({'size': 1}), default=UNSET)"
    assert type(loaded.options) is type(loaded.children) is builtins.frozendict
    assert (loaded.default, repr(loaded.local)) == (UNSET, "LOCAL")
    np.testing.assert_array_equal(loaded.children["linear"](X), net.children["linear"](X))


def test_user_defined_encoders_and_optimisers_are_saved_and_validated(path):
    class Shift(Encoder):
        __slots__ = ("stats",)

        def learn(self, rows):
            self.stats = Stats(rows.mean(axis=0), Kind.HARD)

        def encode(self, rows):
            return rows - self.stats.mean

    trainer = Trainer(Regressor(m.Linear(3, 1), encoder=Shift()), SGD(), engine="numpy")
    trainer.fit(X, X[:, 0], 1, checkpoint=path)
    assert (load(path, [Shift]).predict(X) == trainer.machine.predict(X)).all()
    trainer.optimiser.sample = GLOBAL_RNG.random
    with pytest.raises(ValueError, match=r"trainer\.optimiser\.sample"):
        trainer.save(path)


KEYS = st.integers() | st.text(max_size=3) | st.dates() | st.sampled_from(Kind)
LEAVES = st.one_of(
    KEYS,
    st.none() | st.floats() | st.complex_numbers() | st.binary(max_size=3) | st.decimals(),
    st.lists(st.floats(), max_size=3).map(np.array),
    st.integers(1, 3).map(m.Bias),
    st.sampled_from([np.sin, abs, slice(1), range(2), np.float32, np.dtype("i2"), {1}, 2**31 - 1]),
)
VALUES = st.recursive(
    LEAVES,
    lambda children: st.one_of(
        st.lists(children, max_size=3).flatmap(
            lambda items: st.sampled_from([items, tuple(items), collections.deque(items)])
        ),
        st.dictionaries(KEYS, children, max_size=3),
        children.map(Apply),
        children.map(lambda child: functools.partial(max, child)),
    ),
    max_leaves=6,
)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(VALUES, VALUES, st.sampled_from(["argument", "constructor", "assignment"]))
def test_every_file_that_save_writes_loads_with_equal_values(
    tmp_path_factory, initial, later, source
):
    path = tmp_path_factory.getbasetemp() / "property.npz"
    net = Apply(initial) if source == "argument" else create_module(lambda _: initial)
    if source == "assignment":
        net.value = later
    expected = repr(vars(net))
    try:
        Regressor(net).save(path)
    except ValueError as error:
        assert "cannot save" in str(error)
        assert re.search(r"slice|range|\{1\}|partial|sin|abs", repr((initial, later)))
    else:
        assert repr(vars(load(path, [type(net), Apply, np.sin, abs]).net)) == expected


DAYS = pd.to_datetime(["2024-03-01", "2024-08-01"] * 6)
PARIS = zoneinfo.ZoneInfo("Europe/Paris")
LABELS = {
    "cut": pd.cut(X[:, 0], 2),
    "cut dates": pd.cut(DAYS, 2),
    "dates": DAYS.date,
    "datetimes": DAYS.to_pydatetime(),
    "zoned datetimes": [day.replace(tzinfo=PARIS) for day in DAYS.to_pydatetime()],
    "timestamps": [day + pd.Timedelta(1) for day in DAYS],
    "zoned timestamps": pd.Series(DAYS.tz_localize(PARIS)),
    "datetime64": DAYS.to_numpy(),
    "months": DAYS.to_period("M"),
    "durations": list(DAYS - DAYS[0]),
    "enums": [Kind.HARD, Kind.SOFT] * 6,
    "string enums": [Shade.LIGHT, Shade.DARK] * 6,
}


@pytest.mark.parametrize("label_type", LABELS)
def test_loaded_labels_equal_the_saved_labels(label_type, path):
    machine, labels = Classifier(m.NNLayer(3, 2, rng=0)), LABELS[label_type]
    Trainer(machine, engine="numpy").fit(X, labels, 1)
    machine.save(path)
    loaded = load(path)
    assert all(any(label == loaded_label for loaded_label in loaded.classes) for label in labels)
    assert repr(loaded.classes) == repr(machine.classes)
    assert loaded.evaluate(X, labels).loss == machine.evaluate(X, labels).loss


class Everything(m.Module):
    """A module that contains each node type that format version 2 added."""

    def __init__(self):
        self.mean, self.shift = m.Buffer(np.zeros(3)), m.State(np.zeros(3))
        self.stats = Stats(np.zeros(3), np.tanh)
        self.first = self.stats.mean[:1]
        self.options = self.same = collections.OrderedDict(kind=Kind.SOFT, type=np.float32)

    def fprop(self, inp, out):
        out.x = self.stats.squash(inp.x - self.mean.x - self.shift.x - self.stats.mean)


def test_version_2_file_with_a_user_defined_module_loads():
    # The fixture represents files that users have, so it must not be regenerated.
    machine = load(pathlib.Path(__file__).with_name("format2") / "machine.npz", [Everything])
    net = machine.net
    np.testing.assert_allclose(machine.outputs(X), np.tanh(X - [7, 3, 3]))
    assert machine.classes.tolist() == [datetime.date(2024, 1, day) for day in (1, 2, 3)]
    assert net.same is net.options
    assert net.options == {"kind": Kind.HARD, "type": np.float32}
    assert np.shares_memory(net.first, net.stats.mean)
