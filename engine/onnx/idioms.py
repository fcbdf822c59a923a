"""Idiom recognition: subgraphs for which ONNX has a single operator.

The graph builder deduplicates nodes. A node is therefore the softmax of an array exactly if tracing
that softmax returns the same node.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..graph import Node, View
from ..ops import Op
from ..tracing.context import TraceContext, Value
from ..tracing.tracer import Tracer
from .tensors import Tensor, apply_operator


class Idiom(NamedTuple):
    path: str  # the operations from the result back to the input, following first arguments
    function: Callable[[Value, int], Value]  # takes the input and an axis
    lower: Callable[[Tensor, int], Tensor]


def _compute_softmax(x: Value, axis: int) -> Value:
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def _compute_softmax_via_log(x: Value, axis: int) -> Value:
    shifted = x - x.max(axis, keepdims=True)
    return np.exp(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def _lower_softmax(x: Tensor, axis: int) -> Tensor:
    return apply_operator("Softmax", x.shape, x, axis=axis)


def _lower_argmax(x: Tensor, axis: int) -> Tensor:
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return Tensor("ArgMax", shape, np.dtype(np.int64), (x,), {"axis": axis, "keepdims": 0})


IDIOMS = [
    Idiom("divide exp subtract", _compute_softmax, _lower_softmax),
    Idiom("exp subtract subtract", _compute_softmax_via_log, _lower_softmax),
    Idiom("negative max negative where maximum equal", np.argmax, _lower_argmax),
]


def find_idiom(node: Node, context: TraceContext) -> tuple[Idiom, View, int] | None:
    """Return the idiom whose result is `node`, with its input and its axis; or None."""
    for idiom in IDIOMS:
        view = node.view
        for op in idiom.path.split():
            if view.node.op is not Op[op.upper()]:
                break
            view = view.node.args[0]
        else:
            for axis in range(len(view.shape)):
                if idiom.function(Tracer(context, view, context.dtype), axis).view == node.view:
                    return idiom, view, axis
    return None
