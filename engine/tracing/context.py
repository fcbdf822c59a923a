"""The state that all tracers of one trace share."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from ..builder import IRBuilder
from ..graph import ERROR_FLAG, Unreplayable, View
from ..ops import Op

#: An argument or a result of a rule: a tracer, an array, a scalar, or a sequence of such values.
type Value = Any
type Rule = Callable[..., Value]

_MAX_NODES = 400_000  # a Python loop over rows or pixels would take minutes to trace
_LIBRARY_PREFIXES = (__name__.rpartition(".tracing.")[0], "numpy.", "scipy.")


class TraceContext:
    """The graph under construction, its float dtype, and the lookup function for tracing rules."""

    def __init__(self, dtype: DTypeLike, find_rule: Callable[[Rule], Rule | None]) -> None:
        self.dtype, self.find_rule, self.builder = np.dtype(dtype), find_rule, IRBuilder(dtype)
        self.fallback_reason = ""  # also stored, because traced code may catch the exception
        self.error_flag = self.builder.add_source(Op.VARIABLE, (), ERROR_FLAG)
        #: Integers are stored as floats, which represent all integers up to this limit exactly.
        self.max_exact_integer = 2**24 if self.dtype == np.float32 else 2**53

    def add_runtime_check(self, condition: View) -> None:
        """Make the compiled step set its error flag unless all elements of `condition` are true."""
        builder, elements = self.builder, condition.node.view
        is_false = builder.add_elementwise(
            Op.EQUAL, elements, builder.add_scalar(0, elements.shape)
        )
        has_failed = builder.add_reduction(Op.MAX, 0, is_false)
        self.error_flag = builder.add_elementwise(Op.MAXIMUM, self.error_flag, has_failed)

    def add_constant(self, array: np.ndarray) -> View:
        """Add a numpy array to the graph, or reject it if the trace's dtype cannot represent it."""
        if array.dtype.kind not in "fiub":
            self.reject(f"uses an array of the unsupported dtype {array.dtype}")
        if array.dtype.itemsize >= self.dtype.itemsize and array.dtype != self.dtype:
            # numpy would compute in the wider dtype. Narrowing is only a rounding error, unless it
            # changes an integer or creates one, as it does for 1 - 1e-15.
            narrowed: Value = array.astype(self.dtype)
            is_lossy = (narrowed != array) & (narrowed == np.floor(narrowed))
            if array.dtype.kind == "f":  # every sufficiently large float is an integer
                is_lossy &= ~(np.isfinite(narrowed) & (np.abs(narrowed) > self.max_exact_integer))
            if is_lossy.any():
                value = array[is_lossy][0]
                self.reject(f"uses the constant {value}, which {self.dtype} cannot represent")
        return self.builder.add_constant(array)

    def check_node_count(self) -> None:
        if len(self.builder.nodes) > _MAX_NODES:
            self.reject(f"traced more than {_MAX_NODES:,} operations; vectorise the Python loops")

    def check_dtype(self, dtype: np.dtype) -> None:
        """Reject a result dtype that is unsigned, or is less precise than the trace's."""
        if dtype.kind == "u" or (dtype.kind == "f" and dtype.itemsize < self.dtype.itemsize):
            self.reject(f"computes in {dtype}, which is not supported with dtype={self.dtype}")

    def reject(self, problem: str) -> NoReturn:
        """Raise `Unreplayable`, with the name and line of the traced function before `problem`."""
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARY_PREFIXES):
            frame = frame.f_back
        name = frame.f_code.co_qualname.rpartition("<locals>.")[2]
        self.fallback_reason = self.fallback_reason or f"{name} (line {frame.f_lineno}) {problem}"
        raise Unreplayable(self.fallback_reason)
