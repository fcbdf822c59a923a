"""Check code in SciPy's convention: a function of a vector, and its Jacobian function."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ...modules.state import Array, Seed
from ..numerical.function_under_test import FunctionUnderTest, preserve_global_rng_state
from ..numerical.pipeline import check_gradients
from ..report import Finding, Report, merge_reports
from .common import Function
from .names import get_callable_name

MAX_GROUPS = 256  # above this row count, rows are checked in groups
MAX_FINDINGS = 5
UNRESOLVED_NOTE = "some elements are too small to measure individually; the others are correct"
MAX_CACHED_ELEMENTS = 2**23  # total size of the cached Jacobians


def check_jacobian(
    fun: Function,
    jac: Function | Literal[True],
    x0: ArrayLike,
    args: Sequence[object] = (),
    *,
    rng: Seed = 0,
    **keywords: object,
) -> Report:
    """Check a gradient, a Jacobian or a Hessian in the form that `scipy.optimize` accepts.

    Args:
        fun: Called as `fun(x, *args)`. It maps n numbers to m numbers. To check a Hessian, pass the
            gradient as `fun`.
        jac: Called as `jac(x, *args)`. It returns an (m, n) array, sparse matrix or linear
            operator, or a vector if m = 1. True means that `fun` returns `(value, jacobian)`.
        x0: The real-valued point at which to check.
        args: Further positional arguments for `fun` and `jac`.
        rng: A seed or a generator for the probes.
        **keywords: Keyword arguments for `fun` and `jac`.

    Returns:
        The report of the check. The `index` of a finding is (row, column).

    Examples:
        >>> def circle(x):
        ...     return [x[0] ** 2 + x[1] ** 2 - 1, x[0] - x[1]]
        >>> report = check_jacobian(circle, lambda x: [[2 * x[0], 2 * x[1]], [1, 1]], [3, 4])
        >>> report.findings[0].index
        (1, 1)
    """
    if not (jac is True or callable(jac)):
        raise TypeError(
            f"jac must be a function, or True if fun returns (value, Jacobian), not {jac!r}"
        )
    if np.iscomplexobj(x0):
        raise ValueError(
            f"x0 must be real, not {np.asarray(x0).dtype}; for complex numbers use check_function"
        )
    args = args if isinstance(args, tuple) else (args,)

    def compute_value(x: Array) -> object:
        result = fun(x, *args, **keywords)
        return result[0] if jac is True else result

    def compute_jacobian(x: Array) -> object:
        return fun(x, *args, **keywords)[1] if jac is True else jac(x, *args, **keywords)

    with preserve_global_rng_state():
        function = VectorFunction(compute_value, compute_jacobian, np.array(x0, float))
        report = _check_matrix(function, int(np.random.default_rng(rng).integers(2**32)))
    return replace(report, name=get_callable_name(fun), calls=function.calls)


class VectorFunction:
    """A function and its Jacobian. Results are cached, since all rows use the same points."""

    def __init__(
        self,
        compute_value: Callable[[Array], object],
        compute_jacobian: Callable[[Array], Any],
        x0: Array,
    ) -> None:
        self.x0 = x0
        self.calls = 0

        @functools.lru_cache(maxsize=64)
        def evaluate_cached(point: bytes) -> Array:
            self.calls += 1
            return np.array(compute_value(self._decode_point(point))).ravel()

        self.evaluate = evaluate_cached
        self.shape = evaluate_cached(x0.tobytes()).size, x0.size

        @functools.lru_cache(
            maxsize=min(64, 1 + MAX_CACHED_ELEMENTS // max(math.prod(self.shape), 1))
        )
        def evaluate_jacobian_cached(point: bytes) -> Any:
            result = compute_jacobian(self._decode_point(point))
            if hasattr(result, "matvec"):
                return result @ np.eye(result.shape[1])
            if hasattr(result, "tocsr"):
                return result.tocsr(copy=True)
            result = np.array(result, float)
            is_vector = result.ndim < 2 and 1 in self.shape
            can_reshape = result.size == math.prod(self.shape) and (is_vector or x0.ndim > 1)
            return result.reshape(self.shape) if can_reshape else result

        self.evaluate_jacobian = evaluate_jacobian_cached

    def select_rows(self, rows: Array, seed: int, transposed: bool = False) -> FunctionUnderTest:
        """Return the outputs at the indices `rows` as a `FunctionUnderTest`."""

        def evaluate_rows(inputs: Sequence[Array]) -> list[Array]:
            return [self.evaluate(inputs[0].tobytes())[rows]]

        def vjp(upstream: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
            matrix = self.evaluate_jacobian(inputs[0].tobytes())
            return [np.asarray((matrix.T if transposed else matrix)[rows].T @ upstream[0])]

        return FunctionUnderTest(
            evaluate_rows, vjp, [self.x0.ravel()], [0], np.random.default_rng(seed)
        )

    def _decode_point(self, point: bytes) -> Array:
        return np.frombuffer(point).reshape(self.x0.shape).copy()[()]


def _check_matrix(function: VectorFunction, seed: int) -> Report:
    """Check each row separately, so that a large row cannot mask an error in a small row."""
    m, n = function.shape
    shape = function.evaluate_jacobian(function.x0.tobytes()).shape
    if shape != (m, n):
        hint = f"jac has shape {shape}, but {m} outputs of {n} inputs need shape {(m, n)}"
        if shape == (n, m):
            return Report("", (Finding(0, "transposed", f"{hint}; it looks transposed"),))
        return Report("", (Finding(0, "shape", hint),))

    # Check the rows with the largest norms first, since errors are most measurable there.
    row_norms = abs(function.evaluate_jacobian(function.x0.tobytes())) @ np.ones(n)
    groups = [np.arange(first, m, MAX_GROUPS) for first in range(min(m, MAX_GROUPS) or 1)]
    groups.sort(key=lambda rows: -np.nan_to_num(row_norms[rows]).sum())
    reports, failure_count = [], 0
    for rows in groups:
        if failure_count == MAX_FINDINGS:
            reports.append(
                Report("", notes=(f"the check stopped after {failure_count} incorrect rows",))
            )
            break
        reports.append(_check_rows(function, rows, seed))
        failure_count += bool(reports[-1].findings)
    report = merge_reports("", reports)
    if (
        failure_count > 1
        and m == n
        and check_gradients(function.select_rows(np.arange(m), seed, transposed=True))
    ):
        hint = "the Jacobian is transposed: rows must correspond to outputs, and columns to inputs"
        return replace(
            report, findings=(replace(report.findings[0], kind="transposed", hint=hint),)
        )
    return report


def _check_rows(function: VectorFunction, rows: Array, seed: int) -> Report:
    report = check_gradients(function.select_rows(rows, seed))
    if len(rows) > 1 and report.findings:
        for half in np.array_split(rows, 2):
            if (half_report := _check_rows(function, half, seed)).findings:
                return half_report
    prefix = f"in row {rows[0]}, " if len(rows) == 1 < function.shape[0] else ""
    findings = [
        replace(
            finding,
            hint=prefix + finding.hint,
            index=(int(rows[0]), *finding.index) if finding.index and len(rows) == 1 else None,
        )
        for finding in report.findings
    ]
    reason = report.reason and prefix + report.reason
    notes = (UNRESOLVED_NOTE,) if report.agreement == 1 and function.shape[0] > 1 else report.notes
    return replace(report, findings=tuple(findings), reason=reason, notes=notes)
