"""The adapter interface, and the check that is common to all adapters.

An adapter lists the arrays that the user's code receives or stores, and runs the code at other
values of them. This module selects the precision, ensures that each array is checked or exempt, and
repeats the check at random parameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ...modules.state import Array, Seed
from ..numerical.arrays import FLOAT64_EPS, compute_norm, perturb_array, sample_signed_values
from ..numerical.function_under_test import (
    FunctionUnderTest,
    Gradients,
    preserve_global_rng_state,
    seed_global_generators,
)
from ..numerical.pipeline import check_gradients
from ..report import Argument, Report, format_argument, format_arguments, merge_reports
from .names import is_data_name, is_possible_target_name

#: A user's function, whose argument and return types are known only at run time.
type Function = Callable[..., Any]


#: A "setting" is a scalar hyperparameter, and a "state" is a value that a layer retains from
#: earlier inputs. Neither needs a gradient.
type Role = Literal["input", "parameter", "setting", "state"]


@dataclass(frozen=True)
class Leaf:
    """One array or scalar that the user's code receives or stores."""

    name: Argument
    value: Array  # the dtype is float64 or complex128, unless the leaf contains integers
    role: Role = "input"
    local_name: str = ""  # the name of the parameter or attribute in the user's code
    epsilon: float = FLOAT64_EPS  # the machine epsilon of its original dtype


class Adapter(ABC):
    """The user's code, as a function of a list of arrays: one for each leaf."""

    name: str
    leaves: list[Leaf]

    def __init__(self) -> None:
        self.use_original_dtype = False  # if false, the code receives float64 arrays
        self.notes: list[str] = []
        self.unsupported_reason = ""  # set by `prepare_check` if the code cannot be checked

    @abstractmethod
    def forward(self, values: Sequence[Array]) -> Sequence[Array]:
        """Return the outputs, without modifying `values`."""

    @abstractmethod
    def backward(self, upstream: Sequence[Array], values: Sequence[Array]) -> Gradients:
        """Return a gradient or None for each leaf. For z = a + ib, it is ∂/∂a + i ∂/∂b."""

    def prepare_check(self) -> None:
        """Select the precision: float64, unless the code works only in the original dtypes."""
        if all(leaf.epsilon == FLOAT64_EPS for leaf in self.leaves):
            return
        try:
            double_output = self.run_trial()
        except Exception:
            self.use_original_dtype = True
            return
        self.use_original_dtype = True
        try:
            original_output = self.run_trial(upstream=None)
        except Exception:
            original_output = double_output
        # A compiled kernel may accept float64 data but reinterpret it as pairs of float32.
        is_finite = bool(np.isfinite(original_output).all())
        self.use_original_dtype = is_finite and not _are_close(double_output, original_output)

    def run_extra_checks(self, rng: np.random.Generator) -> Report:
        """Run the checks specific to this adapter, after the gradient check has passed."""
        return Report("")

    def make_tested_function(
        self, rng: np.random.Generator, values: Sequence[Array] = ()
    ) -> FunctionUnderTest:
        """Return a `FunctionUnderTest` at `values`, which default to the leaves' values."""
        values = values or self.get_values()
        complex_inputs = [n for n, x in enumerate(values) if np.iscomplexobj(x)]
        complex_outputs: list[int] = []

        def run_forward(inputs: Sequence[Array]) -> list[Array]:
            outputs = self.forward(_as_complex(inputs, complex_inputs))
            complex_outputs[:] = [n for n, y in enumerate(outputs) if np.iscomplexobj(y)]
            return [_as_real(y, np.iscomplexobj(y)) for y in outputs]

        def vjp(upstream: Sequence[Array], inputs: Sequence[Array]) -> Gradients:
            upstream = _as_complex(upstream, complex_outputs)
            gradients = self.backward(upstream, _as_complex(inputs, complex_inputs))
            return [
                None if g is None else _as_real(promote_to_double(g), n in complex_inputs)
                for n, g in enumerate(gradients)
            ]

        epsilons = [leaf.epsilon for leaf in self.leaves if self.use_original_dtype]
        return FunctionUnderTest(
            run_forward,
            vjp,
            [_as_real(x, np.iscomplexobj(x)) for x in values],
            [leaf.name for leaf in self.leaves],
            rng,
            epsilon=max(epsilons, default=FLOAT64_EPS),
            complex_inputs=complex_inputs,
        )

    def get_values(self) -> list[Array]:
        return [leaf.value for leaf in self.leaves]

    def run_trial(self, upstream: complex | None = 1 + 0.5j) -> Array:
        """Run forward at the original values, and backward with `upstream` unless it is None."""
        seed_global_generators(0)
        outputs = self.forward(self.get_values())
        flat = np.concatenate([np.empty(0), *outputs], axis=None)
        if upstream is not None:
            numbers = [upstream if np.iscomplexobj(y) else upstream.real for y in outputs]
            upstream_arrays = [np.full(y.shape, n) for y, n in zip(outputs, numbers, strict=True)]
            self.backward([promote_to_double(u) for u in upstream_arrays], self.get_values())
        return flat


def check_adapter(adapter: Adapter, rng: Seed, constants: Collection[Argument] = ()) -> Report:
    """Check the code at its original values, and at random values if a bug could be masked."""
    rng = np.random.default_rng(rng)
    with preserve_global_rng_state():
        adapter.prepare_check()
        if adapter.unsupported_reason:
            return Report(adapter.name, reason=adapter.unsupported_reason)
        function = adapter.make_tested_function(rng)
        report = check_gradients(function)
        functions = [function]
        if report:
            report = merge_reports("", [report, adapter.run_extra_checks(rng)])
        if report and (randomised := _randomise_parameters(adapter, report, rng)):
            functions.append(randomised)
            remark = "correct for the given values only, whose ones or zeros may mask the bug"
            findings = check_gradients(randomised, fast_mode=True).findings
            report = replace(report, findings=tuple(f.with_remark(remark) for f in findings))
        unchecked_report = _report_unchecked_leaves(adapter, functions, report, constants)
    notes_report = Report("", notes=tuple(adapter.notes))
    report = merge_reports(adapter.name, [report, unchecked_report, notes_report])
    return replace(report, calls=sum(f.call_log.forward_calls for f in functions))


def make_upstream_leaves(upstream: Sequence[Array]) -> list[Leaf]:
    """Return the upstream gradients as leaves, since they are inputs of a second derivative."""
    names = ["dy"] if len(upstream) == 1 else [f"dy[{n}]" for n in range(len(upstream))]
    return [Leaf(name, u) for name, u in zip(names, upstream, strict=True)]


def merge_second_order(first: Report, second: Report) -> Report:
    """Merge the report for a function with the report for its backward pass."""
    remark = "in the double backward; the first derivative is correct"
    findings = tuple(finding.with_remark(remark) for finding in second.findings)
    reason = second.reason and f"{second.reason} ({remark})"
    second = replace(second, findings=findings, reason=reason, checked=())
    return merge_reports(first.name, [first, second])


def _randomise_parameters(
    adapter: Adapter, report: Report, rng: np.random.Generator
) -> FunctionUnderTest | None:
    """Return the code at random parameters, also randomising inputs that have initial values."""

    def should_randomise(leaf: Leaf) -> bool:
        if leaf.role == "state":  # a zero state masks the weights that multiply it
            return leaf.value.ndim > 0 and not leaf.value.any()
        return leaf.name in checked and (leaf.role == "parameter" or _is_initial_value(leaf.value))

    checked = set(report.checked)
    randomise_flags = list(map(should_randomise, adapter.leaves))
    if not any(randomise_flags):
        return None
    for positive in False, True:  # retry with positive values, for domains such as log's
        values = [
            perturb_array(leaf.value, rng, positive) if randomise else leaf.value
            for leaf, randomise in zip(adapter.leaves, randomise_flags, strict=True)
        ]
        try:
            function = adapter.make_tested_function(rng, values)
            function.call_vjp(np.ones_like(function.output), {})
        except Exception:  # these values are outside the domain
            continue
        if not np.isnan(function.output).any():
            return function
    return None


def _is_initial_value(x: Array) -> bool:
    """Return whether `x` resembles an initial parameter: zeros, ones, an identity or a constant."""
    return bool(((x == 0) | (x == 1)).all() or (x.size > 1 and (x == x.flat[0]).all()))


def _report_unchecked_leaves(
    adapter: Adapter,
    functions: list[FunctionUnderTest],
    report: Report,
    constants: Collection[Argument],
) -> Report:
    """Report the floating-point leaves that affect the output but have no gradient.

    The report is inconclusive unless each is a setting, a state, data, or one of `constants`.
    """
    primary, checked = functions[0], set(report.checked)
    if not checked and report.reason and not report.reason.startswith("no input"):
        return Report("")  # no derivative can be measured at this point
    unchecked = [n for n in primary.get_float_indices() if primary.names[n] not in checked]
    is_loss = primary.output.size == 1
    missing, exempt = [], []
    for input_index in _find_influential_inputs(functions, unchecked):
        leaf = adapter.leaves[input_index]
        is_constant = is_within_arguments(leaf.name, constants)
        is_exempt = is_constant or leaf.role in ("setting", "state") or _is_data(leaf, is_loss)
        (exempt if is_exempt else missing).append(leaf.name)
    note = f"not checked, assumed to be settings or data: {format_arguments(exempt)}"
    notes = (note,) if exempt else ()
    if not missing:
        return Report("", notes=notes)
    reason = (
        f"not checked: the output depends on {format_arguments(missing)}, but no gradient was "
        f"found for {'it' if len(missing) == 1 else 'them'}; if none is required, pass "
        f"constants={missing}"
    )
    return Report("", reason=reason, notes=notes)


def _find_influential_inputs(
    functions: list[FunctionUnderTest], input_indices: list[int]
) -> Iterator[int]:
    """Yield the `input_indices` that the output depends on, found by bisection."""
    if not input_indices or not any(_affects_output(f, input_indices) for f in functions):
        return
    if len(input_indices) == 1:
        yield input_indices[0]
        return
    yield from _find_influential_inputs(functions, input_indices[: len(input_indices) // 2])
    yield from _find_influential_inputs(functions, input_indices[len(input_indices) // 2 :])


def _affects_output(function: FunctionUnderTest, input_indices: list[int]) -> bool:
    overrides = {n: perturb_array(function.inputs[n], function.rng) for n in input_indices}
    return not np.array_equal(function.evaluate(overrides), function.output)


def _is_data(leaf: Leaf, is_loss: bool) -> bool:
    """Return whether a leaf's name or values indicate a target, a mask or a running statistic."""
    is_target = is_loss and leaf.value.size > 1 and is_possible_target_name(leaf.local_name)
    if is_target or is_data_name(leaf.local_name):
        return True
    values = set(np.unique(leaf.value)[:3].tolist())
    return leaf.role == "input" and is_loss and values in ({0, 1}, {-1, 1})


def is_within_arguments(name: Argument, arguments: Collection[Argument]) -> bool:
    """Return whether the leaf `name` is in `arguments`, or is nested inside such an argument."""
    prefixes = tuple(
        format_argument(argument) + opening for argument in arguments for opening in ".["
    )
    return f"{format_argument(name)}.".startswith(prefixes)


def is_inexact(dtype: np.dtype) -> bool:
    """Return whether `dtype` is a real or complex float type, including bfloat16 and float8."""
    return dtype.kind in "fc" or dtype.name.startswith(("bfloat", "float8"))


def get_epsilon(dtype: np.dtype) -> float:
    """Return the machine epsilon of `dtype`, but at least that of float64."""
    if not is_inexact(dtype):
        return FLOAT64_EPS
    return float(max(np.finfo(dtype).eps, FLOAT64_EPS)) if dtype.kind in "fc" else 2.0**-7


def promote_to_double(x: Array) -> Array:
    """Convert `x` to float64 or complex128."""
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64, copy=False)


def sample_upstream(outputs: Sequence[Array], rng: np.random.Generator) -> list[Array]:
    """Sample a random upstream gradient for each output."""
    upstream = [sample_signed_values(rng, y.shape) for y in outputs]
    return [
        np.asarray(u + 1j * sample_signed_values(rng, y.shape)) if np.iscomplexobj(y) else u
        for u, y in zip(upstream, outputs, strict=True)
    ]


def find_first_difference(first: Gradients, second: Gradients, tolerance: float) -> int | None:
    """Return the first index at which two lists of gradients differ. None counts as zero."""
    sizes = [compute_norm(np.abs(gradient)) for gradient in first if gradient is not None]
    min_scale = 1e-3 * max([1e-3, *sizes])  # a true gradient of zero contains only rounding error
    for index, pair in enumerate(zip(first, second, strict=True)):
        a, b = (np.zeros(()) if gradient is None else gradient for gradient in pair)
        if not compute_norm(np.abs(a - b)) <= tolerance * max(compute_norm(np.abs(a)), min_scale):
            return index
    return None


def are_modes_consistent(
    upstream: Sequence[Array],
    derivatives: Gradients,
    gradients: Gradients,
    tangents: Sequence[Array],
) -> bool:
    """Return whether the forward-mode u · (J t) equals the reverse-mode (Jᵀ u) · t."""

    def compute_products(vectors: Sequence[Array], results: Gradients) -> Array:
        pairs = zip(vectors, results, strict=True)
        products = [np.real(a.conj() * b) for a, b in pairs if b is not None]
        return np.concatenate([np.empty(0), *products], axis=None)

    forward = compute_products(upstream, derivatives)
    reverse = compute_products(tangents, gradients)
    epsilons = [get_epsilon(d.dtype) for d in derivatives if d is not None]
    relative_tolerance = 2e-2 if max(epsilons, default=0) > FLOAT64_EPS else 1e-5
    tolerance = relative_tolerance * (compute_norm(forward) + compute_norm(reverse) + 1e-4)
    return not abs(forward.sum() - reverse.sum()) > tolerance


def _are_close(a: Array, b: Array) -> bool:
    tolerance = 0.1 * compute_norm(np.abs(b)) + 1e-3
    return a.shape == b.shape and compute_norm(np.abs(a - b)) <= tolerance


def _as_real(x: Array, is_complex: bool) -> Array:
    return np.stack([np.real(x), np.imag(x)], axis=-1) if is_complex else np.real(x)


def _as_complex(arrays: Sequence[Array], input_indices: Collection[int]) -> list[Array]:
    return [
        np.asarray(x[..., 0] + 1j * x[..., 1]) if n in input_indices else x
        for n, x in enumerate(arrays)
    ]
