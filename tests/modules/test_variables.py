"""Tests of the discovery, freezing and constraints of a module's parameters and buffers."""

import builtins
import collections
import types
import warnings
from typing import TYPE_CHECKING

import numpy as np
import pytest

from bprop import modules as m
from bprop.gradcheck import assert_gradients

if TYPE_CHECKING:
    from numbers import Real

X = np.random.default_rng(0).normal(5, 3, size=(6, 3))
MAPPING_TYPES = [collections.UserDict, collections.ChainMap, types.MappingProxyType]
MAPPING_TYPES += [builtins.frozendict] if hasattr(builtins, "frozendict") else []


class Container(m.Module):
    def __init__(self, children):
        self.children = children


@pytest.mark.parametrize("mapping_type", MAPPING_TYPES)
def test_children_are_found_in_any_mapping_and_in_deques(mapping_type):
    children = mapping_type({"first": collections.deque([m.Linear(3, 2)])})
    assert list(Container(children).named_params()) == ["children['first'][0].weight"]


def test_variables_are_found_in_slots():
    class Slotted(m.Module):
        __slots__ = ("gain", "unassigned")

        def __init__(self):
            self.gain = m.Param(1.0)

    assert list(Slotted().named_params()) == ["gain"]


def test_variable_traversal_skips_cyclic_lists_and_closed_archives(tmp_path):
    np.savez(tmp_path / "data.npz", x=X)
    with np.load(tmp_path / "data.npz") as archive:
        net = Container(None)
        net.children = [archive, m.Bias(3)]
    net.children.append(net.children)
    assert list(net.named_params()) == ["children[1].bias"]


def test_annotations_may_refer_to_undefined_names():
    class Scale(m.Module):
        def __init__(self, factor: Real = 2.0):
            self.factor = factor

        def fprop(self, inp: Real, out: Real):
            out.x = self.factor * inp.x

    module, out = Scale(3.0), m.State()
    module.fprop(inp=m.State(X), out=out)
    assert (repr(module), module.n_inputs) == ("Scale(factor=3.0)", 1)
    np.testing.assert_array_equal(out.x, 3 * X)


def test_discarded_gradient_raises_until_it_is_assigned_or_cleared():
    net = m.Bias(2)
    net.bias.discard_dx()
    net.bias.cast(np.float32)
    assert "dx" not in str(net.bias)
    with pytest.raises(ValueError, match=r'compiled step.*engine="numpy".*clear_dx'):
        _ = net.bias.dx
    net.bias.dx = [1, 2]
    np.testing.assert_array_equal(net.bias.dx, np.float32([1, 2]), strict=True)
    net.bias.discard_dx()
    net.clear_dx()
    assert net.bias.dx.tolist() == [0, 0]


def test_frozen_batch_norm_uses_its_running_statistics_without_updating_them():
    norm, inp, out = m.BatchNorm(3), m.State(X, training=True), m.State()
    norm.mean.x, norm.variance.x = 4.0, 9.0
    norm.freeze().forget()
    norm.fprop(inp, out)
    out.dx = X
    norm.bprop(inp, out)
    np.testing.assert_allclose(out.x, (X - 4) / 3, rtol=1e-5)
    np.testing.assert_allclose(inp.dx, X / 3, rtol=1e-5)
    assert_gradients(norm, X.shape, rng=0)
    assert norm.mean.x.tolist() == [4, 4, 4]
    norm.freeze(False).fprop(inp, out)
    np.testing.assert_allclose(norm.mean.x, 0.9 * 4 + 0.1 * X.mean(axis=0))


def test_batch_norm_warns_only_if_it_cannot_estimate_a_variance():
    with pytest.warns(UserWarning, match=r"BatchNorm\(3\).*\(1, 3\).*batch_size"):
        m.BatchNorm(3).check_training_batch((1, 3))
    with warnings.catch_warnings(action="error"):
        for shape in (2, 3), (1, 5, 3), (1, 3, 2, 2):
            m.BatchNorm(3).check_training_batch(shape)
        m.BatchNorm(3).freeze().check_training_batch((1, 3))


@pytest.mark.parametrize(("frozen", "expected"), [(False, [[0, 3]]), (True, [[2, 3]])])
def test_pruned_zeroes_pruned_weights_unless_they_are_frozen(frozen, expected):
    net = m.Pruned(m.Linear(2, 1))
    net.kept["weight"].x, net.net.weight.x = [[0, 1]], [[2, 3]]
    net.freeze(frozen).constrain_params()
    assert net.net.weight.x.tolist() == expected


def test_is_stateless_is_declared_per_class_and_not_inherited():
    class Undeclared(m.Linear):
        pass

    class Declared(Undeclared, stateless=True):
        pass

    assert [cls.is_stateless for cls in (m.Linear, Undeclared, Declared)] == [True, False, True]
