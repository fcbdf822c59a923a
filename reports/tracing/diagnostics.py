"""Flag non-finite values, vanishing and exploding gradients, and dead and saturated units."""

import copy
from collections.abc import Iterable

import numpy as np

from ...modules import Module, State
from ...modules.state import Array
from .recorder import ModuleCall, TracedState

MAX_NORM_RATIO = 1000  # between a gradient and the output's gradient, in either direction
# A gradient with a larger element is flagged as exploding, regardless of the norm ratio.
MAX_GRADIENT_ELEMENT = 1e6
SATURATION_THRESHOLD = 0.01  # a unit with a smaller derivative is saturated


def flag_non_finite(states: Iterable[TracedState], attribute: str, marks_origin: bool) -> bool:
    """Flag NaN and infinity in `attribute` ("x" or "dx"), and return whether either was found.

    With `marks_origin`, the note of the first such state marks the origin of the problem.
    """
    is_found = False
    for state in states:
        array = getattr(state, attribute)
        if not np.isfinite(array).all():
            problem = "NaN" if np.isnan(array).any() else "infinity"
            suffix = ": it starts here" if marks_origin and not is_found else ""
            state.notes.append(f"{problem} in {attribute}{suffix}")
            is_found = True
    return is_found


def flag_gradient_scale(state: TracedState, output_gradient: Array, n_samples: int = 1) -> None:
    """Flag a vanishing or exploding gradient. A parameter's gradient sums over `n_samples`."""
    if not np.isfinite(state.dx).all() or not state.dx.size:
        return
    output_norm = compute_norm(output_gradient)
    ratio = compute_norm(state.dx) / output_norm if 0 < output_norm < np.inf else 1.0
    if ratio == 0:
        state.notes.append("gradient vanishes: it is all zero")
    elif ratio < 1 / MAX_NORM_RATIO:
        state.notes.append(f"gradient vanishes: {ratio:.1e} times the output's")
    elif ratio > MAX_NORM_RATIO * np.sqrt(n_samples):
        state.notes.append(f"gradient explodes: {ratio:.1e} times the output's")
    elif (max_element := np.abs(state.dx).max()) > MAX_GRADIENT_ELEMENT * n_samples:
        state.notes.append(f"gradient explodes: an element of {max_element:.1e}")


def flag_inactive_units(call: ModuleCall) -> None:
    """Flag an activation's dead and saturated units, using the derivatives from its `bprop`."""
    x, result = call.first_input, call.result
    if call.children or len(call.inputs) != 1 or x.shape != result.x.shape:
        return
    derivatives = _compute_derivatives(call.module, x)
    if derivatives is None:
        return
    at_other_input = _compute_derivatives(call.module, 2 * x + 1)
    is_linear = at_other_input is not None and np.allclose(derivatives, at_other_input, atol=0)
    if is_linear and derivatives.all():
        return  # a small scale factor is not saturation

    is_zero = _group_by_unit((derivatives == 0) & (result.x == 0))
    is_saturated = _group_by_unit(np.abs(derivatives) < SATURATION_THRESHOLD) & ~is_zero
    n_values, n_units = is_zero.shape
    n_dead = int(is_zero.all(axis=0).sum())
    expected_n_dead = n_units * 0.5**n_values  # a working ReLU outputs zero for half the samples
    if n_dead == n_units or n_dead > 2 * expected_n_dead:
        result.notes.append(f"{n_dead} of {n_units} units dead")
    if n_saturated := int((is_saturated.mean(axis=0) > 0.5).sum()):
        result.notes.append(f"{n_saturated} of {n_units} units saturated")


def compute_norm(array: Array) -> float:
    """Return the Euclidean norm, rescaling so that the squares neither overflow nor underflow."""
    scale = float(np.abs(array).max(initial=0))
    return scale * float(np.linalg.norm(array / scale)) if 0 < scale < np.inf else scale


def _compute_derivatives(module: Module, x: Array) -> Array | None:
    """Return the derivative at each element of `x`, or None if `module` is not elementwise."""
    module = copy.deepcopy(module)
    # The states are in evaluation mode, so that dropout zeroes no units.
    inp, out = State(x, rng=0), State()
    random_dx = np.random.default_rng(0).uniform(1, 2, x.shape)
    gradients = []
    try:
        for dx in 1.0, random_dx:
            module.fprop(inp, out)
            out.dx = dx
            module.bprop(inp, out)
            gradients.append(inp.dx.copy())
    except Exception:  # an error in these extra passes must not fail the trace
        return None
    derivatives, scaled = gradients
    is_elementwise = np.allclose(scaled, derivatives * random_dx, rtol=1e-4, atol=0, equal_nan=True)
    return derivatives if is_elementwise else None


def _group_by_unit(array: Array) -> Array:
    """Reshape to (values, units). Units are an image's channels, or else the last axis."""
    array = np.moveaxis(array, 1, -1) if array.ndim == 4 else array
    return array.reshape(-1, array.shape[-1])
