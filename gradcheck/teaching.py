"""The textbook element-by-element gradient check, and two plots of it.

Each function takes `(module, *inputs)` like `check`, or `(f, vjp, *inputs)` like `check_function`.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..modules import Module
from ..modules.state import Array, Seed
from .adapters.functions import FunctionAdapter
from .numerical.arrays import compute_norm
from .numerical.function_under_test import FunctionUnderTest, preserve_global_rng_state
from .numerical.probe import generate_probes
from .report import Argument, format_argument
from .runner import ModuleRunner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class Jacobian:
    """∂output / ∂argument, with a row per output element and a column per argument element.

    Attributes:
        claimed: The analytic Jacobian. Each row comes from one backward pass.
        measured: The numerical Jacobian. Each column comes from one central difference.
    """

    claimed: Array
    measured: Array

    @property
    def error(self) -> Array:
        """The analytic Jacobian minus the numerical Jacobian."""
        return self.claimed - self.measured


def jacobian(*case: Any, argument: Argument = 0, step: float = 1e-6, rng: Seed = 0) -> Jacobian:
    """Compute the analytic and the numerical Jacobian with respect to one argument.

    Args:
        *case: `(module, *inputs)` as for `check`, or `(f, vjp, *inputs)` as for `check_function`.
        argument: The index of an input, or the path of a parameter.
        step: The step size of the central differences.
        rng: A seed or a generator for the random inputs.

    Raises:
        ValueError: If `argument` is not a floating-point array, or the Jacobian would have more
            than 4,000,000 elements.
    """
    with _prepare_function(case, argument, rng) as (tested_function, input_index):
        x, output_count = tested_function.inputs[input_index], tested_function.output.size
        if x.size * output_count > MAX_ELEMENTS:
            raise ValueError(
                f"a Jacobian of shape {(output_count, x.size)} exceeds the limit of "
                f"{MAX_ELEMENTS:,} elements; use smaller inputs, or check(), which needs no "
                "Jacobian"
            )
        analytic, numerical = np.empty((output_count, x.size)), np.empty((output_count, x.size))
        for row in range(output_count):
            analytic[row] = tested_function.compute_gradient(
                input_index, 1.0 * (np.arange(output_count) == row), {}
            ).ravel()
        for column in range(x.size):
            perturbation = step * (np.arange(x.size) == column).reshape(x.shape)
            difference = tested_function.evaluate(
                {input_index: x + perturbation}
            ) - tested_function.evaluate({input_index: x - perturbation})
            numerical[:, column] = difference / (2 * step)
    return Jacobian(analytic, numerical)


def plot_jacobian(*case: Any, argument: Argument = 0, rng: Seed = 0) -> Figure:
    """Plot the analytic Jacobian, the numerical Jacobian and their difference as heat maps.

    Args:
        *case: `(module, *inputs)` as for `check`, or `(f, vjp, *inputs)` as for `check_function`.
        argument: The index of an input, or the path of a parameter.
        rng: A seed or a generator for the random inputs.

    Returns:
        A Matplotlib figure.
    """
    result = jacobian(*case, argument=argument, rng=rng)
    figure = _create_figure(10, 3.2)
    max_magnitude = float(np.abs(np.nan_to_num(result.measured)).max()) or 1.0
    panels = {"analytic": result.claimed, "numerical": result.measured, "error": result.error}
    for axes, (name, matrix) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        limit = max(
            float(np.abs(np.nan_to_num(matrix)).max()),
            max_magnitude * (1e-4 if name == "error" else 1),
        )
        image = axes.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
        axes.set(title=name, xlabel=f"element of {format_argument(argument)}", ylabel="output")
        axes.locator_params(integer=True)
        figure.colorbar(image)
    return figure


def plot_steps(*case: Any, argument: Argument = 0, rng: Seed = 0) -> Figure:
    """Plot the error of three finite-difference methods against the step size.

    The error is measured along one random direction. For a correct gradient the curves are
    V-shaped, and for an incorrect gradient they plateau at the size of the error.

    Args:
        *case: `(module, *inputs)` as for `check`, or `(f, vjp, *inputs)` as for `check_function`.
        argument: The index of an input, or the path of a parameter.
        rng: A seed or a generator for the random inputs and the direction.

    Returns:
        A Matplotlib figure.
    """
    steps = np.logspace(-14, 0, 43)
    with _prepare_function(case, argument, rng) as (tested_function, input_index):
        probe = next(generate_probes(tested_function, input_index))
        gradient = tested_function.compute_gradient(input_index, probe.upstream, {}).copy()
        analytic, size = (
            np.vdot(gradient, probe.direction),
            compute_norm(gradient * probe.direction) or 1.0,
        )

        def compute_error(start: float, end: float) -> float:
            numerical = (
                probe.upstream @ (probe.evaluate(end) - probe.evaluate(start)) / (end - start)
            )
            return float(abs(numerical - analytic) / size)

        curves = {
            "forward difference": [compute_error(0, step) for step in steps],
            "central difference": [compute_error(-step, step) for step in steps],
            "the checker's segment": [abs(probe.measure(step).residual) / size for step in steps],
        }
    figure = _create_figure(6, 4)
    axes = figure.subplots()
    for name, errors in curves.items():
        axes.loglog(steps, np.maximum(errors, 1e-17), marker=".", label=name)
    axes.set(xlabel=f"step, relative to {format_argument(argument)}", ylabel="relative error")
    axes.legend()
    return figure


@contextlib.contextmanager
def _prepare_function(
    case: tuple[Any, ...], argument: Argument, rng: Seed
) -> Iterator[tuple[FunctionUnderTest, int]]:
    rng = np.random.default_rng(rng)
    with preserve_global_rng_state():
        if isinstance(case[0], Module):
            runner = ModuleRunner(case[0], case[1:], rng)
            tested_function = runner.make_tested_function(runner.make_point())
        else:
            adapter = FunctionAdapter(case[0], case[1], case[2:], {})
            adapter.prepare_check()
            tested_function = adapter.make_tested_function(rng)
        choices = [
            tested_function.names[input_index]
            for input_index in tested_function.get_float_indices()
        ]
        if argument not in choices:
            raise ValueError(
                f"argument={argument!r} is not a floating-point array; choose from {choices}"
            )
        yield tested_function, tested_function.names.index(argument)


def _create_figure(width: float, height: float) -> Figure:
    from matplotlib import pyplot  # notebooks display figures only once pyplot is imported

    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(figure)  # unregister it, so that it is displayed once and can be freed
    return figure
