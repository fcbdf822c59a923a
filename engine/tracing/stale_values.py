"""Taint analysis for stale values: the contents that the previous step left in an array.

A compiled step does not preserve stale values, so it may overwrite them but must not read them.
"""

from dataclasses import dataclass

import numpy as np

from ..graph import Node, View, toposort
from ..index_maps import apply_to_array
from ..ops import Op
from .tracer import Storage

type Taint = np.ndarray | bool  # which elements depend on a stale value


@dataclass(frozen=True, eq=False)
class StaleValue:
    reason: str  # the fallback reason if the step reads the value
    storage: Storage
    #: If not None, elements that are zero in this array and are never written may be read.
    array: np.ndarray | None


def find_stale_dependency(
    outputs: list[View], stale_values: dict[Node, StaleValue]
) -> StaleValue | None:
    """Return the first of `stale_values` on which any element of `outputs` depends."""
    nodes = toposort([output.node for output in outputs]) if stale_values else []
    live_sources = {node for node in nodes if node.op is Op.STALE}
    for source, stale_value in stale_values.items():
        if source not in live_sources:
            continue
        taints: dict[Node, Taint] = {source: _get_initial_taint(source, stale_value)}
        for node in nodes:
            has_tainted_operand = any(arg.node in taints for arg in node.args)
            if has_tainted_operand and np.any(taint := _propagate_taint(node, taints)):
                taints[node] = taint
        if any(np.any(_get_view_taint(output, taints)) for output in outputs):
            return stale_value
    return None


def _get_initial_taint(source: Node, stale_value: StaleValue) -> Taint:
    if stale_value.array is None:
        return True
    taint = np.array(stale_value.array.reshape(source.shape) != 0)
    node = stale_value.storage.contents.node
    for _ in range(stale_value.storage.write_count):
        if not _is_slice_assignment(node) or node.shape != source.shape:
            return True
        apply_to_array(node.region, taint)[...] = True
        node = node.args[0].node
    return taint if node is source else True


def _propagate_taint(node: Node, taints: dict[Node, Taint]) -> Taint:
    """Track a slice assignment per element. Any other operation taints its entire result."""
    operand_taints = [_get_view_taint(arg, taints) for arg in node.args]
    if not _is_slice_assignment(node):
        return any(np.any(taint) for taint in operand_taints)
    result = np.array(np.broadcast_to(operand_taints[0], node.shape))
    apply_to_array(node.region, result)[...] = operand_taints[1]
    return result


def _is_slice_assignment(node: Node) -> bool:
    return node.op is Op.WRITE and len(node.args) == 2


def _get_view_taint(view: View, taints: dict[Node, Taint]) -> Taint:
    taint = taints.get(view.node, False)
    return apply_to_array(view.index_map, taint) if isinstance(taint, np.ndarray) else taint
