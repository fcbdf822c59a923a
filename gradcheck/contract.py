"""Check the parts of the fprop and bprop contract that finite differences cannot detect."""

import linecache
import traceback
from collections.abc import Iterator, Sequence

import numpy as np

from .._common.origin import is_builtin
from ..modules import State
from ..modules.state import Array
from .numerical.arrays import compute_mean_magnitude, compute_norm, sample_signed_values
from .numerical.function_under_test import describe_error
from .report import Finding
from .runner import ModuleRunner

SAVED_VALUES_ADVICE = "does bprop modify the values that fprop saved?"


def make_exception_finding(
    runner: ModuleRunner, point: Sequence[Array], error: Exception, context: str
) -> Finding:
    """Return a finding for an exception raised by the module.

    It is attributed to the parameter whose gradient the failing line assigns, or else to the array
    whose shape occurs first in the message.
    """
    cause = error.__cause__ or error
    message = str(cause).strip()
    line = _format_bprop_line(cause) or _format_bprop_line(error)
    assigned_params = [
        name for name in runner.params if f"self.{name}.dx" in line.partition("=")[0]
    ]
    offsets = [message.replace(" ", "").find(str(x.shape).replace(" ", "")) for x in point]
    mentioned = [(offset, -n) for n, offset in enumerate(offsets) if offset >= 0]
    if assigned_params:
        name = assigned_params[0]
    elif mentioned:
        name = runner.names[-min(mentioned)[1]]
    else:
        name = 0
    if message.startswith("matmul:"):
        hint = (
            f"{context} multiplies matrices with incompatible shapes; is a transpose missing or "
            "extra?"
        )
    elif mentioned:
        hint = f"{context} raised: {message}; is an array transposed, or not summed over the batch?"
    else:
        hint = f"{context} raised {type(cause).__name__}: {message}"
        return Finding(name, "raised", hint, pattern=line)
    return Finding(name, "shape", hint, pattern=line)


def _format_bprop_line(error: BaseException) -> str:
    """Format the innermost line of a user-defined bprop in the traceback, or return ""."""
    for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        enclosing_definition = frame.f_globals.get(code.co_qualname.partition(".")[0])
        is_library_code = enclosing_definition is ModuleRunner or is_builtin(enclosing_definition)
        if code.co_name == "bprop" and not is_library_code:
            source = linecache.getline(code.co_filename, line_number).strip()
            return source and f"line {line_number}: {source}"
    return ""


def find_contract_violations(runner: ModuleRunner, point: Sequence[Array]) -> Iterator[Finding]:
    """Run a pass on new states and a pass on reused states, and yield each violation."""
    states = runner.fprop(runner.load_point(point))
    runner.clear_dx(states)
    mutations = _find_mutations(runner, states, point, "fprop")
    yield from mutations
    output = states[-1].x.copy()
    upstream = sample_signed_values(runner.rng, output.shape)
    try:
        clean_gradients = [gradient.copy() for gradient in runner.bprop(states, upstream)]
    except ValueError as error:
        yield make_exception_finding(runner, point, error, "bprop")
        return
    if not mutations:
        mutations = _find_mutations(runner, states, point, "bprop")
        yield from mutations
    if not (_are_close(states[-1].x, output) and _are_close(states[-1].dx, upstream)):
        yield Finding("out", "mutation", "bprop modifies out.x or out.dx, which it may only read")
    elif not mutations:
        yield from _check_second_bprop(runner, states, upstream, clean_gradients)
        yield from _check_wants_dx(runner, point, upstream, clean_gradients)

    # Repeat on states that hold the results of other inputs, as they do in training.
    states = runner.fprop(runner.load_point([np.flip(x) for x in point]))
    runner.bprop(states, sample_signed_values(runner.rng, states[-1].x.shape))
    stale_values = [2 * compute_mean_magnitude(gradient) for gradient in clean_gradients]
    for state, stale_value in zip(runner.get_variables(states), stale_values, strict=True):
        state.dx = stale_value
    runner.fprop(runner.load_point(point, states))
    if not _are_close(states[-1].x, output):
        # A random output is reported by the preconditions.
        if _are_close(runner.compute_output(*point), output):
            hint = (
                "a second fprop into the same state gives a different output; does it accumulate "
                "into out.x?"
            )
            yield Finding("out", "second call", hint)
        return
    repeated_gradients = runner.bprop(states, upstream)
    for name, first, second, stale_value in zip(
        runner.names, clean_gradients, repeated_gradients, stale_values, strict=True
    ):
        if finding := check_accumulation(name, first, second, stale_value, "dx"):
            yield finding


def _check_second_bprop(
    runner: ModuleRunner, states: list[State], upstream: Array, first: list[Array]
) -> Iterator[Finding]:
    """Check that bprop can run twice after one fprop, as it does for the rows of a Jacobian."""
    runner.clear_dx(states)
    try:
        second = runner.bprop(states, upstream)
    except Exception as error:
        hint = (
            f"a second bprop after one fprop raised {describe_error(error)}; {SAVED_VALUES_ADVICE}"
        )
        yield Finding(0, "second call", hint, error=1.0)
        return
    if (input_index := _find_first_difference(first, second)) is not None:
        hint = f"a second bprop after one fprop gives a different gradient; {SAVED_VALUES_ADVICE}"
        yield Finding(runner.names[input_index], "second call", hint, error=1.0)


def _check_wants_dx(
    runner: ModuleRunner, point: Sequence[Array], upstream: Array, expected: list[Array]
) -> Iterator[Finding]:
    """Check that `wants_dx=False` on one input leaves all other gradients unchanged."""
    input_count = len(runner.inputs)
    for skipped_index in range(input_count) if len(point) > 1 else ():
        states = runner.load_point(point)
        states[skipped_index].wants_dx = False
        runner.clear_dx(runner.fprop(states))
        gradients = runner.bprop(states, upstream)
        gradients[skipped_index] = expected[skipped_index]
        if (input_index := _find_first_difference(expected, gradients)) is not None:
            hint = (
                f"the gradient changes when input {skipped_index} has wants_dx=False, as training "
                "data does"
            )
            yield Finding(runner.names[input_index], "wants_dx", hint, error=1.0)
            return


def _find_first_difference(before: list[Array], after: list[Array]) -> int | None:
    pairs = enumerate(zip(before, after, strict=True))
    return next((input_index for input_index, (a, b) in pairs if not _are_close(b, a)), None)


def check_accumulation(
    name: int | str, first: Array, second: Array, stale_value: float, attribute: str
) -> Finding | None:
    """Compare `first`, computed in a zeroed buffer, with `second`, computed over `stale_value`."""
    is_param = isinstance(name, str)
    expected_offset = stale_value if is_param else 0.0
    if _are_close(second - expected_offset, first, stale_value):
        return None
    if is_param and _are_close(second, first, stale_value):
        hint = f"a parameter's {attribute} is overwritten, but must accumulate: use +="
        return Finding(name, "overwrites", hint, error=1.0)
    if not is_param and _are_close(second, np.full_like(second, stale_value)):
        return None  # the buffer was never written; the gradient check reports any resulting error
    if not is_param and _are_close(second - stale_value, first, stale_value):
        hint = f"an input's {attribute} is accumulated, but must be overwritten: use ="
        return Finding(name, "accumulates", hint, error=1.0)
    hint = (
        f"{attribute} depends on earlier calls; is a cached value or buffer not cleared between "
        "calls?"
    )
    return Finding(name, "second call", hint, error=1.0)


def _find_mutations(
    runner: ModuleRunner, states: list[State], point: Sequence[Array], method: str
) -> list[Finding]:
    hint = f"{method} modifies its value; look for an in-place operation such as *= or [...] ="
    return [
        Finding(name, "mutation", hint)
        for name, state, x in zip(runner.names, runner.get_variables(states), point, strict=True)
        if not np.array_equal(state.x, x, equal_nan=True)
    ]


def _are_close(a: Array, b: Array, scale: float = 0.0) -> bool:
    """Return whether two arrays are equal up to rounding. NaNs are reported separately."""
    return a.shape == b.shape and not compute_norm(a - b) > 1e-6 * max(compute_norm(b), scale)
