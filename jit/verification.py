"""Comparing a compiled call with the same call in numpy. This needs no analysis of the code.

Each output, and each group of persistent arrays, may differ by a small fraction of how much the
call changed it. A larger difference is accepted only if numpy's own result is that sensitive to
rounding. For example, Adam turns a gradient that is only rounding error into a full step; the
gradients are then still verified, through the optimiser's running mean of them.
"""

import contextlib
import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..modules.snapshot import Snapshot
from ..modules.state import Array
from .invocation import Invocation
from .tracing import FunctionTracer

_PERTURBED_RUN_COUNT = 4
_NOISE_FACTOR = 32  # the tolerance, as a multiple of the measured sensitivity to rounding


def find_mismatch(
    tracer: FunctionTracer,
    call: Invocation,
    start: Sequence[Array],
    expected: Sequence[Array],
    actual: Sequence[Array],
) -> str:
    """Return the label of a result in which `actual` differs from `expected`, or else "".

    Both lists have the layout of `run_on_clone`'s result, for `call` from the values `start`.
    """
    if len(actual) != len(expected):  # a loop of calls does not compute the scratch arrays
        expected = [expected[0], *expected[len(expected) - len(start) :]]
    output_count = len(actual) - len(start)
    labels = [f"output {index}" for index in range(output_count)]
    labels += tracer.function.list_array_groups()
    zeros = [np.zeros(())] * len(labels)
    initial = [*zeros[:output_count], *start]

    def measure(
        left: Sequence[Array], right: Sequence[Array], is_strict: bool = False
    ) -> dict[str, float]:
        squares: dict[str, float] = defaultdict(float)
        for label, first, second in zip(labels, left, right, strict=True):
            squares[label] += _compute_squared_distance(first, second, is_strict)
        return {label: math.sqrt(square) for label, square in squares.items()}

    eps = float(np.finfo(tracer.function.dtype).eps)
    errors, changes = measure(actual, expected, is_strict=True), measure(expected, initial)
    excess = {label: errors[label] - eps**0.25 * changes[label] - 8 * eps for label in errors}
    if any(error > 0 for error in excess.values()):  # a small update to large values is rounded
        sizes = measure(initial, zeros)
        excess = {label: error - 8 * eps * sizes[label] for label, error in excess.items()}
    reruns = _rerun_with_other_rounding(tracer, call, start)
    while excess := {label: error for label, error in excess.items() if not error <= 0}:
        if (rerun := next(reruns, None)) is None:
            return next(iter(excess))
        noise = measure([*rerun[:output_count], *rerun[len(rerun) - len(start) :]], expected)
        for label in [label for label in excess if math.isfinite(noise[label])]:
            excess[label] -= _NOISE_FACTOR * noise[label]
    return ""


def run_on_clone(
    tracer: FunctionTracer, call: Invocation, start: Sequence[Array], dtype: np.dtype
) -> tuple[list[Array], list[str]]:
    """Run the function in numpy, on a clone whose persistent arrays start at `start`.

    Return its outputs, its scratch arrays and its persistent arrays, as one list; and the paths of
    the attributes that it modified although they are not scratch.
    """
    arrays = [array.astype(dtype, order="C") for array in start]
    clone = tracer.clone_function(arrays)
    clone.function.dtype = dtype
    snapshot = Snapshot(modules=map(clone.get_copy, clone.modules))
    inputs = [np.asarray(array, dtype) for array in call.inputs]
    with np.errstate(all="ignore"):
        outputs = clone.function(inputs, call.learning_rate, copy.deepcopy(call.rng))
    modified = [
        f"{type(module).__name__}.{name}"
        for module, name in snapshot.find_changed_attributes()
        if (id(clone.get_original(module)), name) not in tracer.scratch.attributes
    ]
    return [*outputs, *tracer.scratch.read_outputs(clone), *arrays], modified


def _rerun_with_other_rounding(
    tracer: FunctionTracer, call: Invocation, start: Sequence[Array]
) -> Iterator[list[Array]]:
    """Yield numpy's results in the other float type, and then from slightly perturbed values."""
    dtype, rng = tracer.function.dtype, np.random.default_rng(0)

    def perturb(array: Array) -> Array:
        factor = 1 + 4 * np.finfo(dtype).eps * rng.uniform(-1, 1, array.shape)
        return np.where(array == np.rint(array), array, array * factor)  # indices stay exact

    other_dtype = np.dtype(np.float64 if dtype == np.float32 else np.float32)
    with contextlib.suppress(Exception), np.errstate(all="ignore"):  # a value may not fit the type
        yield run_on_clone(tracer, call, start, other_dtype)[0]
    for _ in range(_PERTURBED_RUN_COUNT):
        inputs = [perturb(np.asarray(array, dtype)) for array in call.inputs]
        yield run_on_clone(tracer, replace(call, inputs=inputs), [*map(perturb, start)], dtype)[0]


def _compute_squared_distance(left: Array, right: Array, is_strict: bool) -> float:
    """Return Σ(left - right)². Non-finite pairs add 0; with `is_strict`, infinity if unequal."""
    with np.errstate(all="ignore"):
        flat = np.ravel(np.subtract(left, right, dtype=np.result_type(left, right, "f")), "K")
        if math.isfinite(square := float(np.einsum("i,i", flat, flat, dtype=float))):
            return square
        is_finite = np.isfinite(left) & np.isfinite(right)
        is_equal = (left == right) | (np.isnan(left) & np.isnan(right))
        if is_strict and not np.all(is_finite | is_equal):
            return math.inf
        return float(np.square(flat[np.isfinite(flat)], dtype=float).sum())
