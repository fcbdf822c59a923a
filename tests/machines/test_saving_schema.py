"""Explicit state: saved files and pickles do not depend on attribute names."""

import copy
import pickle

import numpy as np
import pytest
import saved_fixtures as fixtures

from bprop import modules as m
from bprop._common.savable import Savable, get_schema, set_state
from bprop._common.tree import get_attributes, iter_leaves, open_node
from bprop.machines import Encoder, Regressor, load
from bprop.trainers import Recipe, train_table


def define_encoder(field, attribute):
    """Return one version of a class whose state key "amount" is stored in `attribute`."""

    class Shift(Encoder):
        _saved_fields = (field,)

        def __init__(self, amount=0.0):
            setattr(self, attribute, amount)

    return Shift


class AnnotatedParam(m.Param):
    def __init__(self):
        super().__init__([1.0, 2.0])
        self.initial_x = "an attribute with the name of a state key"


class Counter(Savable):
    _saved_fields = (("total", "_total"),)
    _legacy_fields = (("total", "_sum"),)

    def _migrate_state(self, state, version):
        state["total"] *= 10


def test_every_attribute_of_builtin_modules_and_encoders_is_declared():
    machines = [machine for machine, _ in fixtures.build_machines().values()]
    machines.append(train_table(fixtures.TABLE, "label", Recipe(hidden=[2], epochs=1)).machine)
    undeclared, classes = set(), set()

    def open_and_check(value):
        if isinstance(value, Savable):
            classes.add(type(value))
            names = get_attributes(value).keys() - get_schema(type(value)).attribute_by_key.values()
            undeclared.update(f"{type(value).__name__}.{name}" for name in names)
        return open_node(value)

    roots = [(machine.net, machine.cost, machine.encoder) for machine in machines]
    list(iter_leaves(roots, open_and_check, once=True))
    assert len(classes) > 50
    assert not undeclared


def test_file_and_pickle_state_load_after_an_attribute_is_renamed(tmp_path):
    old_class = define_encoder("amount", "amount")
    new_class = define_encoder(("amount", "_offset"), "_offset")
    Regressor(m.Identity(), encoder=old_class(2.0)).save(tmp_path / "machine.npz")
    assert vars(load(tmp_path / "machine.npz", [new_class]).encoder) == {"_offset": 2.0}
    unpickled = object.__new__(new_class)
    unpickled.__setstate__(old_class(3.0).__getstate__())
    assert vars(unpickled) == {"_offset": 3.0}


def test_legacy_state_is_renamed_and_migrated_exactly_once():
    counter = Counter()
    set_state(counter, {"_sum": 2, "total": "user-defined"}, version=2)
    assert vars(counter) == {"_total": 20, "total": "user-defined"}
    assert vars(pickle.loads(pickle.dumps(counter))) == vars(counter)


def test_subclass_attribute_may_have_the_name_of_a_state_key():
    param = copy.deepcopy(AnnotatedParam())
    assert param.initial_x == AnnotatedParam().initial_x
    param.x = 0.0
    param.forget()
    assert param.x.tolist() == [1.0, 2.0]


@pytest.mark.parametrize("frozen", [False, True])
def test_frozen_buffers_are_saved_independently_of_the_parameters(frozen, tmp_path):
    norm = m.BatchNorm(3).freeze(not frozen)
    norm.mean.frozen = frozen
    Regressor(norm).save(tmp_path / "machine.npz")
    for loaded in load(tmp_path / "machine.npz").net, pickle.loads(pickle.dumps(norm)):
        assert (loaded.mean.frozen, loaded.variance.frozen) == (frozen, not frozen)


def test_param_with_discarded_gradient_can_be_saved_and_pickled(tmp_path):
    net = m.Linear(3, 2, rng=0)
    net.weight.discard_dx()
    Regressor(net).save(tmp_path / "machine.npz")
    np.testing.assert_array_equal(load(tmp_path / "machine.npz").net.weight.x, net.weight.x)
    with pytest.raises(ValueError, match="does not store gradients"):
        _ = pickle.loads(pickle.dumps(net)).weight.dx
