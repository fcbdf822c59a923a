"""Check bbprop, the diagonal Gauss-Newton pass: ddx = Σ out.ddx · (∂out / ∂x)².

The rows of the Jacobian come from bprop, which is checked first. The bbprop of a network omits the
cross terms between layers by design, so each leaf module is checked, and then their composition.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..modules import Cost, Module, State
from ..modules.state import Array, Seed
from .contract import check_accumulation, make_exception_finding
from .networks import check, check_submodules
from .numerical.arrays import compute_mean_magnitude
from .numerical.function_under_test import preserve_global_rng_state
from .report import Finding, Report, merge_reports
from .runner import ModuleRunner, is_builtin_container

MAX_ROWS = 256  # sample size for the rows of a Jacobian and the diagonal of a Hessian
TOLERANCE = 1e-5


def check_bbprop(module: Module, *inputs: object, rng: Seed = 0) -> Report:
    """Check a module's `bbprop` against its squared Jacobian.

    `bprop` is checked first. Each `ddx` must then equal the sum of `out.ddx` times the squared
    derivatives, and a cost must add `out.dx` times its second derivative. In a network, each leaf
    module is checked separately, and then their composition. Above 256 outputs, a random sample of
    the outputs is used.

    Args:
        module: The module to check. It is not modified.
        *inputs: An array, or a shape to fill with random numbers, for each input.
        rng: A seed or a generator for the random inputs and probes.

    Returns:
        The combined report for `bprop` and `bbprop`.

    Raises:
        NotImplementedError: If the module or one of its submodules has no `bbprop`.
    """
    rng = np.random.default_rng(rng)
    report = check(module, *inputs, rng=rng)
    if not report:
        return replace(report, notes=(*report.notes, "bbprop is not checked until bprop passes"))
    with preserve_global_rng_state():
        runner = ModuleRunner(module, inputs, rng)
        for is_random in False, True:
            curvature_report = _check_at_point(runner, runner.make_point(randomise=is_random))
            if not curvature_report:
                break
    curvature_report = replace(curvature_report, agreement=TOLERANCE, calls=runner.calls)
    return merge_reports(f"bbprop of {report.name}", [report, curvature_report])


def _check_at_point(runner: ModuleRunner, point: list[Array]) -> Report:
    weights = np.zeros_like(runner.compute_output(*point))
    rows = runner.rng.permutation(weights.size)[:MAX_ROWS]
    weights.flat[rows] = runner.rng.uniform(0.5, 1, rows.size)
    leaves = {
        path: submodule
        for path, submodule in runner.module.named_modules().items()
        if path and not submodule.named_children()
    }
    if not (leaves_report := check_submodules(runner, point, leaves, check_bbprop)):
        return leaves_report
    try:
        curvatures = _run_bbprop(runner, point, np.zeros_like(weights), weights)
    except ValueError as error:
        return Report("", (make_exception_finding(runner, point, error, "bbprop"),))

    references = _compute_squared_jacobian(runner, point, weights)
    findings = list(_compare_curvatures(runner, curvatures, references))
    if findings and leaves:
        references = _compose_leaf_bbprops(runner, point, weights, leaves)
        findings = list(_compare_curvatures(runner, curvatures, references))
        if findings and not is_builtin_container(runner.module):
            reason = (
                "bbprop matches neither the squared Jacobian nor the composition of the "
                "submodules' bbprop methods"
            )
            return Report("", reason=reason)
    if not findings:
        stale_value = max(map(compute_mean_magnitude, curvatures))
        repeated = _run_bbprop(runner, point, np.zeros_like(weights), weights, stale_value)
        violations = (
            check_accumulation(*row, stale_value, "ddx")
            for row in zip(runner.names, curvatures, repeated, strict=True)
        )
        findings = [finding for finding in violations if finding]
    if not findings and not leaves:
        findings = list(_check_second_derivative(runner, point, weights))
    return Report("", tuple(findings))


def _run_bbprop(
    runner: ModuleRunner, point: list[Array], dx: Array, ddx: Array, stale_value: float = 0.0
) -> list[Array]:
    states = runner.fprop(runner.load_point(point))
    runner.bprop(states, dx)
    states[-1].ddx = ddx
    for state in runner.get_variables(states):
        state.ddx = stale_value
    runner.module.bbprop(*states)
    return [state.ddx.copy() for state in runner.get_variables(states)]


def _compute_squared_jacobian(
    runner: ModuleRunner, point: list[Array], weights: Array
) -> list[Array]:
    totals = [np.zeros(x.shape) for x in point]
    for row in np.flatnonzero(weights):
        one_hot = (np.arange(weights.size) == row).reshape(weights.shape)
        for total, derivatives in zip(totals, runner.vjp(one_hot, *point), strict=True):
            total += weights.flat[row] * derivatives**2
    return totals


def _compose_leaf_bbprops(
    runner: ModuleRunner, point: list[Array], weights: Array, leaves: dict[str, Module]
) -> list[Array]:
    """Run the network's bprop, with the bprop of each leaf module replaced by its bbprop."""

    def run_leaf_bbprop(leaf: Module, *states: State) -> None:
        *inputs, out = states
        out.ddx, out.dx = out.dx, 0.0
        leaf.bbprop(*states)
        out.dx = out.ddx
        for inp in inputs:
            inp.dx = inp.ddx

    runner.module.clear_ddx()
    with runner.patch_method("bprop", leaves.values(), run_leaf_bbprop):
        inputs = runner.vjp(weights, *point)[: len(runner.inputs)]
    return [*inputs, *(param.ddx for param in runner.params.values())]


def _check_second_derivative(
    runner: ModuleRunner, point: list[Array], weights: Array
) -> Iterator[Finding]:
    """Check the term out.dx · ∂²out/∂x², which is required of a cost and optional otherwise."""
    curvatures = _run_bbprop(runner, point, weights, np.zeros_like(weights))
    if not (isinstance(runner.module, Cost) or any(curvature.any() for curvature in curvatures)):
        return
    references = [curvature.copy() for curvature in curvatures]
    for input_index, (x, reference) in enumerate(zip(point, references, strict=True)):
        for element in runner.rng.permutation(x.size)[:MAX_ROWS] if x.dtype.kind == "f" else ():
            step = 1e-7 * (abs(x.flat[element]) + compute_mean_magnitude(x))
            derivatives = []
            for distance in -2 * step, -step, step, 2 * step:
                perturbed_x = x.astype(float)
                perturbed_x.flat[element] += distance
                gradients = runner.vjp(
                    weights, *point[:input_index], perturbed_x, *point[input_index + 1 :]
                )
                derivatives.append(gradients[input_index].flat[element])
            # At a kink, any value between the one-sided derivatives is valid.
            one_sided = np.diff(derivatives)[::2] / step
            reference.flat[element] = np.clip(
                reference.flat[element], one_sided.min(), one_sided.max()
            )
    yield from _compare_curvatures(
        runner, curvatures, references, "out.dx times the second derivative", min_scale=1.0
    )


def _compare_curvatures(
    runner: ModuleRunner,
    curvatures: list[Array],
    references: list[Array],
    description: str = "out.ddx times the squared derivatives",
    min_scale: float = 1e-7,
) -> Iterator[Finding]:
    """Yield a finding for each curvature whose relative error exceeds TOLERANCE."""
    for name, curvature, reference in zip(runner.names, curvatures, references, strict=True):
        residuals = np.abs(curvature - reference)
        size = max(np.abs(reference).max(initial=0), min_scale)
        if not (is_incorrect := ~(residuals <= TOLERANCE * size)).any():
            continue
        worst_index = tuple(map(int, np.unravel_index(residuals.argmax(), residuals.shape)))
        advice = "; it is negative: is a derivative not squared?" if (curvature < 0).any() else ""
        yield Finding(
            name,
            "curvature",
            f"ddx differs from {description}{advice}",
            worst_index,
            float(curvature[worst_index]),
            float(reference[worst_index]),
            TOLERANCE * size,
            f"{is_incorrect.sum()} of {is_incorrect.size} elements",
            error=float(np.nan_to_num(residuals.max() / size, nan=np.inf)),
        )
