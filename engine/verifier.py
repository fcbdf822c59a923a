"""A check of the IR's invariants. With `BPROP_VERIFY_IR=1` it runs after every pass."""

from collections.abc import Container, Iterator

from .graph import Node, Trace, toposort
from .index_maps import IndexMap, Shape
from .ops import Op, OpCategory


class InvalidTraceError(AssertionError):
    """A trace violates an invariant of the IR, which indicates a bug in the compiler."""


def verify_trace(trace: Trace, pass_name: str) -> None:
    """Raise `InvalidTraceError`, naming `pass_name`, if `trace` violates an invariant."""
    for violation in _find_trace_violations(trace):
        raise InvalidTraceError(f"invalid IR after {pass_name}: {violation}")


def _find_trace_violations(trace: Trace) -> Iterator[str]:
    defined: set[Node] = set()
    for index, node in enumerate(trace.nodes):
        for violation in _find_node_violations(node, defined):
            yield f"node {index}, {node}, {violation}"
        defined.add(node)
    for variable, value in trace.updates.items():
        if variable.op is not Op.VARIABLE:
            yield f"{variable} is updated but is not a variable"
        if value.shape != variable.shape or not _is_in_bounds(value.index_map, value.node.shape):
            yield f"{variable} is updated with {value}, which has a wrong shape or is out of bounds"
    if defined != set(toposort([*trace.updates, *(new.node for new in trace.updates.values())])):
        yield "`nodes` is not the set of nodes that `updates` depends on"


def _find_node_violations(node: Node, defined: Container[Node]) -> Iterator[str]:
    properties, arity = node.op.properties, len(node.args)
    if node in defined:
        yield "is listed twice"
    if node.op is Op.STALE or properties.category is OpCategory.INSTRUCTION:
        yield "has an operation that must not occur in a trace"
    if any(size < 2 for size in node.shape):
        yield "has an axis of size 0 or 1"
    if not isinstance(node.params, properties.params_type):
        yield f"has params of type {type(node.params).__name__}, not {properties.params_type}"
    if arity < properties.arity or (arity > properties.arity and not properties.is_variadic):
        yield f"has {arity} operands, not {properties.arity}"
    for operand, index_map in node.args:
        if operand not in defined:
            yield f"precedes its operand {operand}"
        if not _is_in_bounds(index_map, operand.shape):
            yield f"reads {operand} out of bounds, by {index_map}"
    if node.op.is_write and not _is_in_bounds(node.region, node.shape):
        yield f"writes out of bounds, to {node.region}"
    if not _has_valid_shapes(node):
        yield f"has operands of incompatible shapes {[arg.shape for arg in node.args]}"


def _has_valid_shapes(node: Node) -> bool:
    shapes, ndim = [arg.shape for arg in node.args], len(node.shape)
    match node.op.properties.category:
        case OpCategory.REDUCTION:
            has_reduced_axes = shapes[0][:ndim] == node.shape and len(shapes[0]) > ndim
            return has_reduced_axes and shapes[1:] in ([], shapes[:1])
        case OpCategory.GATHER:
            return _is_indexed_by(shapes[0], node.shape, shapes[1:])
        case OpCategory.WRITE:
            is_region_valid = _is_indexed_by(node.region.shape, shapes[1], shapes[2:])
            return shapes[0] == node.shape and is_region_valid
        case _:
            return all(shape == node.shape for shape in shapes)


def _is_indexed_by(shape: Shape, loop_shape: Shape, index_shapes: list[Shape]) -> bool:
    """Return whether `shape` is `loop_shape` plus one axis per index, each of `loop_shape`."""
    has_loop_axes = shape[: len(shape) - len(index_shapes)] == loop_shape
    return has_loop_axes and all(index_shape == loop_shape for index_shape in index_shapes)


def _is_in_bounds(index_map: IndexMap, array_shape: Shape) -> bool:
    if len(index_map.start) != len(array_shape) or len(index_map.strides) != len(index_map.shape):
        return False
    lower, upper = list(index_map.start), list(index_map.start)
    for size, (axis, step) in zip(index_map.shape, index_map.strides, strict=True):
        if step and axis >= len(array_shape):
            return False
        if step:
            (upper if step > 0 else lower)[axis] += step * (size - 1)
    bounds = zip(lower, upper, array_shape, strict=True)
    return all(low >= 0 and high < size for low, high, size in bounds)
