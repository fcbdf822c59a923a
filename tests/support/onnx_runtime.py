"""Run ONNX models in ONNX Runtime or, where that is not installed, in `onnx.reference`."""

import importlib.util
from types import SimpleNamespace

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from bprop.engine.onnx import trace_to_onnx
from bprop.engine.onnx.model import to_model
from bprop.engine.onnx.tensors import Tensor, make_output

HAS_ONNX_RUNTIME = importlib.util.find_spec("onnxruntime") is not None


class ReferenceSession:
    """The methods of `onnxruntime.InferenceSession` that the tests call, on `onnx.reference`."""

    def __init__(self, model):
        self._graph, self._evaluator = model.graph, ReferenceEvaluator(model)

    def get_inputs(self):
        return [_describe_value(value) for value in self._graph.input]

    def get_outputs(self):
        return [_describe_value(value) for value in self._graph.output]

    def run(self, output_names, inputs):
        with np.errstate(all="ignore"):  # the evaluator computes in numpy, which warns of NaN
            return self._evaluator.run(output_names, inputs)


def _describe_value(value):
    tensor_type = value.type.tensor_type
    type_name = onnx.TensorProto.DataType.Name(tensor_type.elem_type).lower()
    shape = [axis.dim_param or axis.dim_value for axis in tensor_type.shape.dim]
    return SimpleNamespace(name=value.name, type=f"tensor({type_name})", shape=shape)


def create_session(model):
    """Validate `model`, which is a path or a file's bytes, and return an inference session."""
    onnx.checker.check_model(model, full_check=True)
    if not HAS_ONNX_RUNTIME:
        load = onnx.load_from_string if isinstance(model, bytes) else onnx.load
        return ReferenceSession(load(model))

    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_session(session, *arrays):
    """Convert the arrays to the types of the session's inputs, and return its outputs."""
    dtypes = {"tensor(float)": np.float32, "tensor(double)": np.float64}
    pairs = zip(session.get_inputs(), arrays, strict=True)
    return session.run(None, {value.name: np.asarray(x, dtypes[value.type]) for value, x in pairs})


def run_as_onnx(function, *arrays):
    """Trace `function(*arrays)` with each array as a batch of one row, and run it as ONNX."""
    dtype = arrays[0].dtype
    inputs = [Tensor("Input", (1, *x.shape), dtype, name=f"x{i}") for i, x in enumerate(arrays)]
    result = trace_to_onnx(lambda *rows: function(*(row[0] for row in rows))[None], inputs, dtype)
    session = create_session(to_model(inputs, [make_output(result, "y")]).SerializeToString())
    return run_session(session, *(x[None] for x in arrays))[0][0]
