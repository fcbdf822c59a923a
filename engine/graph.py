"""The IR: an immutable dataflow graph of one step.

A `Node` is an array with no axes of size 1. It reads each operand through a `View`, so transposes,
slices and broadcasts are not operations. A `Trace` lists the nodes of a step in execution order.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from . import index_maps
from .index_maps import IndexMap, Shape
from .ops import BatchParams, Constant, Op, Params

#: The indices of two variables that every step has. The result is summed over each epoch. The error
#: flag becomes nonzero if an index is out of range or an integer is too large for the float dtype.
RESULT, ERROR_FLAG = -1, -2
#: Variables that a pass introduces have indices that descend from this index.
FIRST_INTERNAL_VARIABLE = -3


class Unreplayable(ValueError):
    """The code cannot be compiled, because the compiled form could behave differently from numpy.

    The message gives the reason. A `Trainer` raises this error only with `engine="compiled"`; with
    `engine="auto"` it falls back to numpy.
    """


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An operation and its result. Nodes compare by identity."""

    op: Op
    shape: Shape
    args: tuple[View, ...] = ()
    params: Params = None  # of type `op.properties.params_type`; read it through the properties

    @property
    def value(self) -> Constant:
        """The value of a CONSTANT."""
        assert isinstance(self.params, np.ndarray | float)
        return self.params

    @property
    def index(self) -> int:
        """The index of a VARIABLE or a STALE value, or of the first sample of a RANDOM input."""
        assert isinstance(self.params, int)
        return self.params

    @property
    def batch(self) -> BatchParams:
        """The table index and the row count of a BATCH."""
        assert isinstance(self.params, BatchParams)
        return self.params

    @property
    def region(self) -> IndexMap:
        """The elements that a write updates: the value's axes, followed by any indexed axes."""
        assert isinstance(self.params, IndexMap)
        return self.params

    @property
    def view(self) -> View:
        """The identity view of this node."""
        return View(self, index_maps.make_identity(self.shape))

    @property
    def loop_shape(self) -> Shape:
        """The iteration space: the shape of the value for a write, and otherwise `shape`."""
        return self.args[1].index_map.shape if self.op.is_write else self.shape

    def replace_args(self, args: Iterable[View]) -> Node:
        """Return a node with the same operation on other operands."""
        return Node(self.op, self.shape, tuple(args), self.params)

    def __repr__(self) -> str:
        return f"Node({self.op!r}, {self.shape})"


class View(NamedTuple):
    """A strided view of a node."""

    node: Node
    index_map: IndexMap

    @property
    def shape(self) -> Shape:
        return self.index_map.shape

    @property
    def constant_value(self) -> float | None:
        """The value of every element if this is a broadcast scalar constant, and otherwise None."""
        return self.node.params if isinstance(self.node.params, float) else None

    @property
    def is_identity(self) -> bool:
        return self.index_map == index_maps.make_identity(self.node.shape)

    def compose(self, index_map: IndexMap) -> View:
        return View(self.node, index_maps.compose(self.index_map, index_map))

    def broadcast(self, shape: Shape) -> View:
        if self.index_map.shape == shape:
            return self
        return View(self.node, index_maps.broadcast(self.index_map, shape))

    def select_axes(self, axes: Sequence[int]) -> View:
        return View(self.node, self.index_map.select_axes(axes))

    def squeeze(self) -> View:
        return self.select_axes(index_maps.get_nonunit_axes(self.shape))


class RandomCall(NamedTuple):
    """One call of a method of `numpy.random.Generator`."""

    method: str
    size: int
    dtype: np.dtype


@dataclass(frozen=True)
class Trace:
    """A traced step. A pass returns a new trace, and never modifies its argument."""

    dtype: np.dtype
    updates: dict[Node, View]  # each variable, and its value after the step
    nodes: tuple[Node, ...] = ()  # the variables and the dependencies of `updates`, sorted
    random_calls: tuple[RandomCall, ...] = ()
    finite_variables: frozenset[Node] = frozenset()  # see optimise/rollback.py

    def replace_updates(self, updates: dict[Node, View], order: Iterable[Node]) -> Trace:
        """Return a trace that computes `updates`, in `order` as far as dependencies allow."""
        outputs = [*updates, *(value.node for value in updates.values())]
        return replace(self, updates=updates, nodes=tuple(toposort(outputs, order)))

    def rewrite(self, rule: Callable[[Node, Node], Node]) -> Trace:
        """Return the trace with each node replaced by `rule(node, original)`, in order.

        `node` is `original` with its operands already replaced. The rule returns `node`, or an
        equivalent node of the same shape. Any other new nodes run just before their first user.
        """
        replacements: dict[Node, Node] = {}
        for original in self.nodes:
            node = original
            for operand, _ in original.args:
                if replacements[operand] is not operand:
                    args = [View(replacements[arg], index_map) for arg, index_map in original.args]
                    node = original.replace_args(args)
                    break
            replacements[original] = rule(node, original)
        updates = {
            variable: View(replacements[node], index_map)
            for variable, (node, index_map) in self.updates.items()
        }
        return self.replace_updates(updates, replacements.values())


def toposort(outputs: Sequence[Node], order: Iterable[Node] = ()) -> list[Node]:
    """Return `outputs` and their transitive operands, with every node after its operands.

    The sort is stable with respect to `order`. A node that `order` omits is placed just before its
    first user, or at the end if it is an unused output.
    """
    pending = set(outputs)
    stack = list(pending)
    while stack:
        for operand, _ in stack.pop().args:
            if operand not in pending:
                pending.add(operand)
                stack.append(operand)

    nodes = []
    for root in (*order, *outputs):
        if root in pending:
            stack.append(root)
        while stack:  # an iterative depth-first search, since graphs are deeper than the call stack
            for operand, _ in stack[-1].args:
                if operand in pending:
                    stack.append(operand)
                    break
            else:
                pending.remove(stack[-1])
                nodes.append(stack.pop())
    return nodes
