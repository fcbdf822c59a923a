"""Export of a machine's encoder, network and output transforms as one verified ONNX graph.

Tracing and verification run on copies of the machine, so the user's objects are not modified.
"""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Protocol

import numpy as np

from ..._common.origin import is_builtin
from ...engine import Unreplayable
from ...engine.onnx import (
    BatchDependenceError,
    Tensor,
    build_dynamic_batch_graph,
    gather_elements,
    trace_to_onnx,
)
from ...jit.guard_set import GuardSet
from ...modules import Module
from ...modules.state import Array, Shape
from ...modules.variables import Variable
from ..encoders import Encoder
from ..forward import run_fprop
from ..rows import as_floats
from ..saving.storage import replace_atomically, resolve_output_path
from .encoding import check_numeric, encode_traced_rows, is_sensitive_to_rounding, list_stages
from .samples import N_ROWS, infer_row_shape, iter_candidate_batches

_EXAMPLE_ADVICE = "pass a few rows as `predict` takes them: export(path, example=x[:4])"


class Exportable(Protocol):
    """The part of a machine's interface that export uses."""

    net: Module
    encoder: Encoder | None
    dtype: np.dtype
    n_inputs: int | None
    row_shapes: tuple[Shape, ...] | None

    def variables(self) -> list[Variable]: ...

    def outputs(self, x: Array | tuple[Array, ...]) -> Array: ...


@dataclass(frozen=True)
class Output:
    """A named `transform` of the network's outputs. It returns indices into `labels`, if given."""

    name: str
    transform: Callable[[Array], Array]
    labels: Array | None = None


def export(
    machine: Exportable,
    outputs: Sequence[Output],
    path: str | os.PathLike[str],
    example: Sequence[Array] | None = None,
) -> None:
    """Write an ONNX file, or raise and leave `path` unchanged. `example` has an array per input."""
    try:
        from ...engine.onnx.model import evaluate_model, to_model
    except ImportError as error:
        raise ImportError("export needs the package onnx; run pip install onnx") from error
    resolve_output_path(path)
    try:
        for stage in list_stages(machine.encoder):
            check_numeric(stage)
        rows = _make_example_rows(machine, example)
        dtype = _choose_input_dtype(machine, rows)
        rows = [x.astype(dtype) for x in rows]
        names = ["x"] if len(rows) == 1 else [f"x{index}" for index in range(len(rows))]
        shapes = {name: x.shape[1:] for name, x in zip(names, rows, strict=True)}
        dtypes = [result.dtype for result in _run_eagerly(machine, outputs, rows)]
        graph = functools.partial(_trace_graph, machine, outputs, dtypes)
        model = to_model(*build_dynamic_batch_graph(graph, shapes, dtype))
        for batch in [x[:1] for x in rows], rows:
            expected = _run_eagerly(machine, outputs, batch)
            _verify_outputs(expected, evaluate_model(model, batch), machine.dtype)
    except Unreplayable as reason:
        hint = _format_class_hint(machine) if isinstance(reason, BatchDependenceError) else ""
        raise ValueError(f"cannot export this machine: {reason}{hint}") from reason.__cause__
    with replace_atomically(path) as file:
        file.write(model.SerializeToString())


def check_not_overridden(model: object, base: type, *method_names: str) -> None:
    """Raise if `model` overrides a method of `base`: the graph would omit the override."""
    for name in method_names:
        if getattr(type(model), name) is not getattr(base, name):
            raise ValueError(
                f"cannot export this machine: {type(model).__name__} overrides `{name}`; "
                "move that code to a module or an encoder"
            )


def _trace_graph(
    machine: Exportable, outputs: Sequence[Output], dtypes: list[np.dtype], *inputs: Tensor
) -> dict[str, Tensor]:
    """Trace the encoder, the network and each output, in the dtype that the machine uses."""
    if machine.encoder is not None:
        with _clone_machine(machine) as clone:
            encode = functools.partial(encode_traced_rows, clone.encoder)
            inputs = tuple(trace_to_onnx(encode, [x], np.float64) for x in inputs)
    try:
        net_output = _trace_net(machine, inputs, traces_weights=False)
    except Unreplayable:
        net_output = _trace_net(machine, inputs, traces_weights=True)
    tensors = {}
    for output, dtype in zip(outputs, dtypes, strict=True):
        float_dtype = dtype if dtype.kind == "f" else machine.dtype
        result = trace_to_onnx(output.transform, [net_output], float_dtype)
        if output.labels is not None:
            result = gather_elements(_convert_labels(output.labels), result)
        tensors[output.name] = result
    return tensors


def _trace_net(machine: Exportable, inputs: Sequence[Tensor], traces_weights: bool) -> Tensor:
    """Trace the network. `weight[ids]` needs `traces_weights`, which limits the numpy functions."""

    def compute_outputs(*arrays: Array) -> Array:
        for variable in clone.variables() if traces_weights else []:
            variable._x = np.full_like(arrays[0], variable.x, shape=variable.x.shape)
        return run_fprop(clone.net, arrays, clone.dtype).x

    with _clone_machine(machine) as clone:
        return trace_to_onnx(compute_outputs, inputs, clone.dtype)


@contextlib.contextmanager
def _clone_machine(machine: Exportable) -> Iterator[Exportable]:
    """Yield a deep copy, and then restore the globals and closure cells that its code assigned."""
    shared = {
        id(module): module
        for module in list(sys.modules.values())
        if isinstance(module, ModuleType)
    }
    try:
        clone = copy.deepcopy(machine, shared)
    except Exception as error:
        raise Unreplayable(
            f"copy.deepcopy(machine) failed ({error}){_format_class_hint(machine)}"
        ) from error
    guards = None
    with contextlib.suppress(Unreplayable):  # code that cannot be guarded may still be traced
        roots = clone.net, *list_stages(clone.encoder)
        guards = GuardSet(roots, ["fprop", "encode"], clone.variables())
    try:
        with np.errstate(all="ignore"):
            yield clone
    finally:
        if guards:
            guards.restore_values()


def _make_example_rows(machine: Exportable, example: Sequence[Array] | None) -> list[Array]:
    """Return a few valid input rows, as an array per input."""
    if machine.encoder is not None and not machine.encoder.fitted:
        raise Unreplayable(f"encoder={machine.encoder} is not fitted; train the machine first")
    if example is not None:
        if not len(example[0]):
            raise Unreplayable(f"the example has no rows; {_EXAMPLE_ADVICE}")
        first_rows = [as_floats(x[:N_ROWS], float, "example") for x in example]
        return [np.resize(x, (N_ROWS, *x.shape[1:])) for x in first_rows]
    shapes = machine.row_shapes
    if shapes is None and (shape := infer_row_shape(machine.net, machine.encoder)):
        shapes = (shape,) if machine.n_inputs == 1 else None
    if shapes is None:
        raise Unreplayable(f"the input shape is unknown; train the machine, or {_EXAMPLE_ADVICE}")
    failure = None
    for rows in iter_candidate_batches(shapes, machine.encoder):
        try:
            if np.isfinite(_run_eagerly(machine, [Output("", np.copy)], rows)[0]).all():
                return rows
        except Unreplayable:
            raise
        except (ValueError, IndexError) as error:
            failure = error
    raise Unreplayable(
        "synthetic rows produce no finite outputs "
        f"({failure or 'check that the weights are finite'}); {_EXAMPLE_ADVICE}"
    )


def _choose_input_dtype(machine: Exportable, rows: list[Array]) -> np.dtype:
    """Return the machine's dtype, or float64 if rounding would affect the encoder's output."""
    with _clone_machine(machine) as clone:
        is_rounded = clone.encoder is not None and is_sensitive_to_rounding(
            clone.encoder, rows, clone.dtype
        )
    return np.dtype(np.float64) if is_rounded else machine.dtype


def _run_eagerly(machine: Exportable, outputs: Sequence[Output], rows: list[Array]) -> list[Array]:
    """Return the outputs as numpy computes them. Raise if they are not deterministic."""
    x = rows[0] if len(rows) == 1 else tuple(rows)
    with _clone_machine(machine) as clone:
        raw_outputs = clone.outputs(x)
        if not np.array_equal(raw_outputs, clone.outputs(x), equal_nan=True):
            raise BatchDependenceError(
                "machine.outputs is nondeterministic: the outputs for the same rows differ "
                "between calls"
            )
        return [output.transform(raw_outputs) for output in outputs]


def _verify_outputs(references: list[Array], results: list[Array], dtype: np.dtype) -> None:
    """Compare the shapes and the float outputs. Labels may differ where rounding breaks a tie."""
    tolerance = float(np.finfo(dtype).eps) ** 0.4
    for expected, actual in zip(references, results, strict=True):
        is_close = expected.shape == actual.shape
        if is_close and expected.dtype.kind == "f":
            atol = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            is_close = np.allclose(actual, expected, rtol=0, atol=atol, equal_nan=True)
        if not is_close:
            raise BatchDependenceError(
                f"at batch size {len(expected)}, the traced graph's output differs from numpy's"
            )


def _convert_labels(labels: Array) -> Array:
    """Return `labels` with a dtype that ONNX supports."""
    items = labels.tolist()
    if labels.dtype.kind in "OT" and len({isinstance(item, str) for item in items}) == 1:
        labels = np.array(items)
    if labels.dtype.kind not in "biufU":
        raise Unreplayable(f"the class labels must be all numbers or all strings, not {items[:5]}")
    return labels


def _format_class_hint(machine: Exportable) -> str:
    """Return a hint that names the user-defined classes, for an error without a source line."""
    items = machine, *machine.net.named_modules().values(), *list_stages(machine.encoder)
    names = dict.fromkeys(type(item).__name__ for item in items if not is_builtin(type(item)))
    return f"; inspect {' and '.join(names)}" if names else ""
