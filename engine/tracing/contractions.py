"""Tracing rules for tensor contractions. Each contraction becomes a SUM of two operands."""

import collections
import math
import string
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..index_maps import BROADCAST, IndexMap, Shape, make_identity, memoise
from ..ops import Op
from .arithmetic import check_integer_range
from .context import Value
from .reductions import trace_sum
from .tracer import Tracer, as_tracers

type Labels = Sequence[Hashable]  # one label per axis, as in einsum


def trace_matmul(left: Value, right: Value) -> Tracer:
    a, b = as_tracers([left, right])
    row, column = ["i"] if a.ndim > 1 else [], ["j"] if b.ndim > 1 else []
    a_labels, b_labels = [*range(2 - a.ndim, 0), *row, "k"], [*range(2 - b.ndim, 0), "k", *column]
    result_labels = [*range(2 - max(a.ndim, b.ndim), 0), *row, *column]
    return _contract_pair(a, a_labels, b, b_labels, result_labels)


def trace_tensordot(left: Value, right: Value, axes: Value = 2) -> Tracer:
    a, b = as_tracers([left, right])
    axes = (tuple(range(-axes, 0)), tuple(range(axes))) if isinstance(axes, int) else axes
    a_axes, b_axes = normalize_axis_tuple(axes[0], a.ndim), normalize_axis_tuple(axes[1], b.ndim)
    contracted_labels = dict(zip(b_axes, a_axes, strict=True))
    a_labels = range(a.ndim)
    b_labels = [contracted_labels.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    result_labels = [label for label in (*a_labels, *b_labels) if label not in a_axes]
    return _contract_pair(a, a_labels, b, b_labels, result_labels)


def trace_dot(a: Value, b: Value) -> Tracer:
    if not np.ndim(a) or not np.ndim(b):
        return a * b
    return trace_matmul(a, b) if np.ndim(b) <= 2 else trace_tensordot(a, b, (-1, -2))


def trace_einsum(subscripts: str, *operands: Value, optimize: Value = False) -> Tracer:
    """Contract the operands pairwise, greedily choosing the pair with the smallest result."""
    arrays = as_tracers(operands)
    input_labels, output_labels = _parse_subscripts(subscripts, [array.ndim for array in arrays])
    terms = [_extract_diagonals(*term) for term in zip(arrays, input_labels, strict=True)]
    sizes = collections.defaultdict[Hashable, int](int)
    for array, labels in terms:
        for label, size in zip(labels, array.shape, strict=True):
            sizes[label] = max(sizes[label], size)

    def get_result_labels(pair: tuple[int, int]) -> Labels:
        if len(terms) == 2:
            return output_labels
        used_later = {x for i, (_, labels) in enumerate(terms) if i not in pair for x in labels}
        pair_labels = dict.fromkeys([*terms[pair[0]][1], *terms[pair[1]][1]])
        return [label for label in pair_labels if label in used_later or label in output_labels]

    while len(terms) > 1:
        pairs = [(i, j) for j in range(len(terms)) for i in range(j)]
        i, j = min(pairs, key=lambda pair: math.prod(sizes[x] for x in get_result_labels(pair)))
        labels = get_result_labels((i, j))
        terms[i] = _contract_pair(*terms[i], *terms[j], labels), labels
        del terms[j]
    array, labels = terms[0]
    summed_labels = [label for label in labels if label not in output_labels]
    array = array.transpose([labels.index(label) for label in (*output_labels, *summed_labels)])
    if not summed_labels:  # for a single operand, numpy returns a view
        return array if array.shape else array.wrap_result(array.view)
    total = trace_sum(array, tuple(range(len(output_labels), array.ndim)))
    return total.astype(array.dtype, copy=False)


def _contract_pair(
    a: Tracer, a_labels: Labels, b: Tracer, b_labels: Labels, result_labels: Labels
) -> Tracer:
    """Multiply `a` and `b`, and sum over the labels that are not in `result_labels`."""
    a_map, b_map = _align_operands(
        a.shape, tuple(a_labels), b.shape, tuple(b_labels), tuple(result_labels)
    )
    builder, dtype, ndim = a.context.builder, np.result_type(a.dtype, b.dtype), len(result_labels)
    if 0 in a_map.shape:
        view = builder.add_scalar(0, a_map.shape[:ndim])
    else:
        view = builder.add_reduction(Op.SUM, ndim, a.view.compose(a_map), b.view.compose(b_map))
    if dtype.kind == "b":
        return a.wrap_result(view, a.context.dtype) != 0
    result = a.wrap_result(view, dtype)
    return check_integer_range(result) if dtype.kind == "i" else result


@memoise
def _align_operands(
    a_shape: Shape, a_labels: Labels, b_shape: Shape, b_labels: Labels, result_labels: Labels
) -> tuple[IndexMap, IndexMap]:
    """Return maps that give both operands the result's axes, followed by the contracted axes."""
    sizes = dict.fromkeys(result_labels, 1)
    for label, size in zip([*a_labels, *b_labels], a_shape + b_shape, strict=True):
        sizes[label] = np.broadcast_shapes(sizes.get(label, 1), size)[0]

    def make_index_map(shape: Shape, labels: Labels) -> IndexMap:
        label_strides = dict(zip(labels, make_identity(shape).strides, strict=True))
        strides = tuple(label_strides.get(label, BROADCAST) for label in sizes)
        return IndexMap(tuple(sizes.values()), (0,) * len(shape), strides)

    return make_index_map(a_shape, a_labels), make_index_map(b_shape, b_labels)


def _parse_subscripts(subscripts: str, ndims: list[int]) -> tuple[list[Labels], Labels]:
    """Return the labels of each operand and of the result. An ellipsis gives negative integers."""

    def parse_term(term: str, ndim: int) -> Labels:
        before, ellipsis, after = term.partition("...")
        return [*before, *range(len(before + after) - ndim if ellipsis else 0, 0), *after]

    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = [parse_term(term, ndim) for term, ndim in zip(inputs.split(","), ndims, strict=True)]
    ellipsis_ndim = len({label for term in terms for label in term if isinstance(label, int)})
    if not arrow:
        output = "..." + "".join(sorted(x for x in string.ascii_letters if inputs.count(x) == 1))
    return terms, parse_term(output, len(output.replace("...", "")) + ellipsis_ndim)


def _extract_diagonals(array: Value, labels: Labels) -> tuple[Tracer, Labels]:
    """Replace each pair of axes that have the same label with their diagonal."""
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            other_labels = [x for axis, x in enumerate(labels) if axis not in (first, second)]
            return _extract_diagonals(np.diagonal(array, 0, first, second), [*other_labels, label])
    return array, labels
