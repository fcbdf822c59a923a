"""The ONNX backend for traced graphs.

1. lowering.py traces a numpy function and lowers each node to ONNX operators. The result is a
   graph of tensors (tensors.py) for one batch size.
2. batches.py compares the graphs for several batch sizes, and builds one with a dynamic batch axis.
3. model.py serialises that graph. Only model.py needs `onnx`, so it is not imported here.
"""

from .batches import BatchDependenceError, build_dynamic_batch_graph
from .lowering import trace_to_onnx
from .tensors import Tensor, gather_elements

__all__ = [
    "BatchDependenceError",
    "Tensor",
    "build_dynamic_batch_graph",
    "gather_elements",
    "trace_to_onnx",
]
