import numpy as np
import pytest

from bprop.modules import Buffer, Module, Param
from bprop.modules.snapshot import Snapshot


class Stateful(Module):
    __slots__ = ("__dict__", "slotted")

    def __init__(self):
        self.weight, self.count = Param(np.ones(2)), Buffer(0)
        self.statistics, self.gain, self.slotted, self.log = {"mean": np.zeros(2)}, 1.0, 1, []

    def modify(self):
        self.weight.x, self.count.x = 5, 5
        self.statistics["mean"] += 5
        self.gain = self.slotted = self.added = 5
        self.log.append(np.ones(1))


def take_snapshot(module, **options):
    return Snapshot([module.weight, module.count], modules=[module], **options)


def test_rollback_on_error_restores_variables_arrays_attributes_and_generators():
    module, array, rng = Stateful(), np.zeros(2), np.random.default_rng(0)
    snapshot = take_snapshot(module, arrays=[array], generators=[rng])
    with pytest.raises(KeyboardInterrupt), snapshot.rollback_on_error():
        module.modify()
        array += rng.random(2)
        raise KeyboardInterrupt
    assert (module.weight.x.tolist(), module.count.x, array.tolist()) == ([1, 1], 0, [0, 0])
    assert (module.gain, module.slotted, module.log) == (1, 1, [])
    assert not module.statistics["mean"].any()
    assert not hasattr(module, "added")
    assert rng.random() == np.random.default_rng(0).random()


def test_find_changed_attributes_lists_modified_and_added_attributes():
    module = Stateful()
    snapshot = take_snapshot(module)
    assert snapshot.find_changed_attributes() == []
    module.modify()
    names = {name for _, name in snapshot.find_changed_attributes()}
    assert names == {"statistics", "gain", "slotted", "added", "log"}


def test_after_discard_settings_only_variables_and_statistics_are_restored():
    module = Stateful()
    snapshot = take_snapshot(module)
    snapshot.discard_settings({(id(module), "slotted")})
    module.modify()
    snapshot.restore()
    assert (module.weight.x[0], module.statistics["mean"][0], module.slotted) == (1, 0, 1)
    assert (module.gain, len(module.log)) == (5, 1)
