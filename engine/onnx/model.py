"""Converting tensors to an ONNX model, and running it with the reference evaluator of `onnx`."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ..graph import Unreplayable
from .tensors import Tensor, toposort_tensors

OPSET = 18
_MAX_CONSTANT_BYTES = 2**31 - 2**24  # the protobuf limit, less a margin for the operators


def to_model(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> onnx.ModelProto:
    """Return the ONNX model that computes `outputs` from `inputs`, with a dynamic batch axis."""
    tensors = toposort_tensors([*inputs, *outputs])
    if sum(x.value.nbytes for x in tensors if x.value is not None) > _MAX_CONSTANT_BYTES:
        raise Unreplayable("the weights exceed the 2 GB size limit of an ONNX file")
    names = {x: f"{x.name or x.op}_{index}" for index, x in enumerate(tensors)}
    names |= {x: x.name for x in (*inputs, *outputs)}
    constants = [numpy_helper.from_array(x.value, names[x]) for x in tensors if x.value is not None]
    graph = helper.make_graph(
        [_make_node(x, names) for x in tensors if x.inputs],
        "bprop",
        [_make_value_info(x) for x in inputs],
        [_make_value_info(x) for x in outputs],
        constants,
    )
    # This selects the oldest IR version that supports the opset, for the widest compatibility.
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="bprop")


def evaluate_model(model: onnx.ModelProto, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the model's outputs. The evaluator is slow, and is used only for verification."""
    feeds = {value_info.name: x for value_info, x in zip(model.graph.input, inputs, strict=True)}
    with np.errstate(all="ignore"):
        return [np.asarray(result) for result in ReferenceEvaluator(model).run(None, feeds)]


def _make_node(x: Tensor, names: dict[Tensor, str]) -> onnx.NodeProto:
    node = helper.make_node(x.op, [names[source] for source in x.inputs], [names[x]], names[x])
    for name, value in x.attributes.items():
        value = helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
        node.attribute.append(helper.make_attribute(name, value))
    return node


def _make_value_info(x: Tensor) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    return helper.make_tensor_value_info(x.name, element_type, ["batch", *x.shape[1:]])
