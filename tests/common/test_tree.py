import builtins
import collections
import dataclasses
import operator
import types

import pytest

from bprop._common import tree

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    first: object
    second: object


CONSTRUCTORS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: collections.deque([a, b]),
    lambda a, b: {"a": a, "b": b},
    lambda a, b: collections.UserDict(a=a, b=b),
    lambda a, b: types.MappingProxyType({"a": a, "b": b}),
    lambda a, b: getattr(builtins, "frozendict", dict)(a=a, b=b),
    lambda a, b: types.SimpleNamespace(a=a, b=b),
    Pair,
    Slotted,
]


@pytest.mark.parametrize("construct", CONSTRUCTORS)
def test_map_leaves_rebuilds_each_node_type_and_preserves_the_original(construct):
    original = construct(1, construct(2, 3))
    result = tree.map_leaves(operator.neg, original)
    assert type(result) is type(original)
    assert [leaf for _, leaf in tree.iter_leaves(result)] == [-1, -2, -3]
    assert [leaf for _, leaf in tree.iter_leaves(original)] == [1, 2, 3]


@pytest.mark.parametrize("construct", CONSTRUCTORS)
def test_find_difference_returns_the_path_of_a_replaced_leaf(construct):
    original = construct(1, construct(2, 3))
    path, _ = list(tree.iter_leaves(original))[-1]
    changed = tree.replace_subtrees(original, {path: 4})
    assert tree.get_subtree(changed, path) == 4
    assert tree.find_difference(original, changed, operator.eq) == path
    assert tree.find_difference(original, construct(1, construct(2, 3)), operator.eq) is None


def test_map_leaves_preserves_sharing_and_cycles():
    shared = [1]
    original = types.SimpleNamespace(left=shared, right=(shared,))
    original.parent = original
    result = tree.map_leaves(operator.neg, original)
    assert result.left == [-1]
    assert result.right[0] is result.left
    assert result.parent is result


def test_iter_leaves_visits_a_shared_node_once_on_request():
    shared = [1]
    assert len(list(tree.iter_leaves([shared, shared]))) == 2
    assert list(tree.iter_leaves([shared, shared], once=True)) == [((0, 0), 1)]


def test_format_path_distinguishes_attributes_from_keys():
    ((path, _),) = tree.iter_leaves(types.SimpleNamespace(layers=[{"W": 1}]))
    assert tree.format_path(path) == ".layers[0]['W']"


def test_replace_subtrees_in_place_rebuilds_only_immutable_nodes():
    original = {"pair": (1, 2)}
    assert tree.replace_subtrees(original, {("pair", 0): 3}, in_place=True) is original
    assert original == {"pair": (3, 2)}
