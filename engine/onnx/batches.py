"""Building a graph with a dynamic batch axis from the graphs for three batch sizes.

The graphs must be equal except for constants, such as the shape of a Reshape. Each such constant
must equal slope · batch + intercept, which the dynamic graph computes from its input's shape.
"""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from ..graph import Unreplayable
from ..index_maps import Shape
from .tensors import (
    Tensor,
    as_int64,
    cast,
    gather_elements,
    make_constant,
    make_output,
    toposort_tensors,
)

#: The batch sizes are primes, so that no reshape confuses them with a factor of another axis.
_PROBE_BATCH_SIZES = (211, 223, 4099)


class BatchDependenceError(Unreplayable):
    """A function depends on the batch size in a way that an ONNX graph cannot express."""


def build_dynamic_batch_graph(
    function: Callable[..., dict[str, Tensor]], row_shapes: dict[str, Shape], dtype: np.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the dynamic graph's inputs and outputs. `function` maps tensors to named tensors."""
    graphs: list[list[Tensor]] = []
    output_row_shapes: set[tuple[Shape, ...]] = set()
    for batch in _PROBE_BATCH_SIZES:
        inputs = [
            Tensor("Input", (batch, *shape), dtype, name=name) for name, shape in row_shapes.items()
        ]
        outputs = [make_output(x, name) for name, x in function(*inputs).items()]
        graphs.append(toposort_tensors(inputs + outputs))
        output_row_shapes.add(tuple(x.shape[1:] for x in outputs))
        if _get_structure(graphs[-1]) != _get_structure(graphs[0]):
            raise BatchDependenceError(
                "the traced operations depend on the batch size; a Python loop over the rows "
                "cannot be exported"
            )
    if len(output_row_shapes) > 1:
        raise BatchDependenceError(
            f"an output's shape[1:] depends on the batch size: got {sorted(output_row_shapes)}"
        )
    dynamic_tensors = _merge_graphs(graphs)
    return [x for x in dynamic_tensors if x.op == "Input"], [
        x for x in dynamic_tensors if x.op == "Identity"
    ]


def _get_structure(graph: list[Tensor]) -> list[object]:
    """Return the graph's operators and edges, without the shapes and the constants' values."""
    index_by_tensor = {tensor: index for index, tensor in enumerate(graph)}
    return [
        (x.op, x.dtype, x.attributes, [index_by_tensor[source] for source in x.inputs])
        for x in graph
    ]


def _merge_graphs(graphs: list[list[Tensor]]) -> list[Tensor]:
    """Return the dynamic form of each tensor, with common subexpressions merged."""
    first_input = graphs[0][0]
    shape = Tensor("Shape", (len(first_input.shape),), np.dtype(np.int64), (first_input,))
    batch = gather_elements(shape, as_int64(0))
    dynamic_tensors: dict[Tensor, Tensor] = {}
    tensor_by_key: dict[object, Tensor] = {}

    def deduplicate(tensor: Tensor) -> Tensor:
        key = (
            tensor.op,
            tensor.name,
            tensor.inputs,
            str(tensor.attributes),
            _hash_array(tensor.value),
        )
        return tensor_by_key.setdefault(key, tensor)

    for versions in zip(*graphs, strict=True):
        tensor = versions[0]
        if tensor.value is not None:
            slope, intercept = _fit_affine([np.asarray(version.value) for version in versions])
            new = deduplicate(make_constant(intercept))
            if slope.any():
                new = deduplicate(
                    deduplicate(
                        deduplicate(cast(batch, slope.dtype)) * deduplicate(make_constant(slope))
                    )
                    + new
                )
        else:
            inputs = tuple(dynamic_tensors[source] for source in tensor.inputs)
            is_fixed = np.equal(tensor.shape, versions[1].shape)
            if tensor.op == "Reshape" and np.sum(~is_fixed) == 1:  # Reshape can infer one size
                inputs = (inputs[0], deduplicate(as_int64(np.where(is_fixed, tensor.shape, -1))))
            new = deduplicate(tensor.with_inputs(inputs)) if inputs else tensor
        dynamic_tensors[tensor] = new
    return list(dynamic_tensors.values())


def _fit_affine(values: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the slope and the intercept of a constant, as a function of the batch size."""
    first, second, _ = values
    if len({_hash_array(value) for value in values}) == 1:
        return np.zeros(()), first
    if len({value.shape for value in values}) == 1 and first.dtype.kind in "if":
        with np.errstate(invalid="ignore"):
            slope = np.asarray((second - first) // (_PROBE_BATCH_SIZES[1] - _PROBE_BATCH_SIZES[0]))
            intercept = first - slope * _PROBE_BATCH_SIZES[0]
            if all(
                map(
                    np.array_equal,
                    values,
                    [slope * size + intercept for size in _PROBE_BATCH_SIZES],
                    strict=True,
                )
            ):
                return slope, intercept
    raise BatchDependenceError(
        "a traced constant is not an affine function of the batch size; row indices and random "
        "samples cannot be exported"
    )


def _hash_array(array: np.ndarray | None) -> object:
    if array is None:
        return None
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
