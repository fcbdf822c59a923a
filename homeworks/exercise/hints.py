"""Hints that describe the symptom of a bug without revealing the correct code."""

from collections.abc import Iterator

import numpy as np

from ...modules import Cost, Module
from ...modules.state import Array
from .questions import Question
from .reference import LARGE_SCALE, SMALL_SCALE, PassSequence, Simplification, generate_sequence
from .tester import PassResult, are_close

#: The cases that are searched for an example to show in a hint, simplest first.
MINIMAL_CASES = [
    Simplification(minimal=True, batch_size=1, zero_initial_gradients=True),
    Simplification(minimal=True, batch_size=2, zero_initial_gradients=True),
    Simplification(minimal=True, batch_size=3, zero_initial_gradients=True),
    Simplification(minimal=True, batch_size=1),
]
# A hint omits the example's inputs if their total size exceeds this limit.
_MAX_INPUT_ELEMENTS = 30
# A hint shows only a slice of a result whose size exceeds this limit.
_MAX_RESULT_ELEMENTS = 6


def iter_simplifications(
    question: Question, cls: type[Module], sequence: PassSequence
) -> Iterator[tuple[Simplification, str]]:
    """Yield special cases for the solution's `cls`, each with the hint for code that passes it."""
    advice = "bprop overwrites an input's dx, and adds to a parameter's."
    hint = f"The gradient is correct only if dx starts at zero. {advice}"
    yield Simplification(zero_initial_gradients=True), hint
    # With an output gradient of ones, a softmax or a batch norm has a zero input gradient, which
    # incorrect code can produce too.
    unit_case = Simplification(unit_output_gradient=True, zero_initial_gradients=True)
    unit_gradients = generate_sequence(cls, 0, unit_case).passes[0].gradients or {}
    if all(np.abs(unit_gradients[name]).max() > 1e-9 for name in question.part_by_state):
        hint = "The gradient is correct only if the output's dx is all ones; see the chain rule."
        yield Simplification(unit_output_gradient=True), hint

    args, kwargs = sequence.arguments or ((), {})
    module = cls(*args, **kwargs)
    initial_constants = {  # for parameters that are initialised to a constant, such as a bias
        f"self.{path}": float(param.x.flat[0])
        for path, param in module.named_params().items()
        if not np.ptp(param.x)
    }
    for name, constant in initial_constants.items():
        condition = f"the {name.rpartition('.')[2]} is {f'{constant:g}' if constant else 'zero'}"
        hint = f"The result is correct only if {condition}. Where does the equation use it?"
        yield Simplification(constants={name: constant}), hint
    bound = module.arguments()
    for name, value in bound.arguments.items():
        default = bound.signature.parameters[name].default
        if isinstance(default, float) and value != default:
            hint = f"The result is correct only if the {name} is {default:g}."
            yield Simplification(omitted_argument=name), hint

    if isinstance(module, Cost):
        hint = "The result is correct only if each target row sums to 1, which is not guaranteed."
        yield Simplification(normalised_target=True), hint
    advice = "Which axis holds the samples, and is any value averaged?"
    yield Simplification(batch_size=1), f"The result is correct only for a batch of one. {advice}"

    reference, input_name = sequence.passes[0], question.input_names[0]
    preserves_shape = reference.output.shape == reference.values[input_name].shape
    if preserves_shape and len(initial_constants) == len(module.params()) and not reference.buffers:
        advice = "Is it the correct function, and is it applied to the correct array?"
        zero_input = Simplification(constants=initial_constants | {input_name: 0.0})
        yield zero_input, f"The result is correct only for an input of 0. {advice}"


def describe_scale_failure(result: PassResult) -> str:
    """Return a hint if `result` is from a pass with very large or very small inputs, or else ""."""
    if result.reference.scale == LARGE_SCALE:
        return (
            f"The result is correct for inputs near 1, but not for an input of ±{LARGE_SCALE:,.0f}."
            " Does an exp overflow, or is the logarithm of 0 taken?"
        )
    if result.reference.scale == SMALL_SCALE:
        return (
            f"The result is correct for inputs near 1, but not for inputs near {SMALL_SCALE:g}. "
            "Is an epsilon missing, or added to the wrong term?"
        )
    return ""


def describe_output_mismatch(question: Question, result: PassResult) -> str:
    """Return a hint about the output's shape, finiteness, distribution or factor, or else ""."""
    name = question.output_name
    actual = result.arrays[name]
    expected = result.reference.output
    if actual.shape != expected.shape:
        return f"{name}.x has shape {actual.shape} instead of {expected.shape}."
    if not np.isfinite(actual).all():
        return f"{name}.x contains NaN or infinity for inputs near 1."
    if result.reference.is_random:
        return f"Over many random samples, {name}.x has the wrong mean or standard deviation."
    factor = float((actual * expected).sum() / (expected * expected).sum()) if expected.any() else 0
    if factor and are_close(actual, factor * expected):
        if np.isclose(factor, -1):
            return f"{name}.x has the correct magnitude but the wrong sign."
        shape = result.reference.values[question.input_names[0]].shape
        return f"{name}.x is {factor:.6g} times the expected value, for an input of shape {shape}."
    return ""


def describe_mutation(method_name: str, result: PassResult) -> str:
    if not result.mutated:
        return ""
    return f"{method_name} changes {result.mutated[0]}, which is read-only. Is it updated in place?"


def format_example(question: Question, result: PassResult, name: str) -> str:
    """Format the expected and actual values of the array `name`, with its inputs if small."""
    reference = result.reference
    inputs = {f"{state_name}.x": x for state_name, x in reference.values.items()}
    if not reference.training:
        inputs |= reference.buffers
    if name == question.output_name:
        label, expected = f"{name}.x", reference.output
    elif reference.gradients is not None:
        label, expected = f"{name}.dx", reference.gradients[name]
        inputs[f"{question.output_name}.dx"] = reference.output_gradient
        if reference.initial_gradients[name].any():
            inputs[f"{name}.dx, before,"] = reference.initial_gradients[name]
    else:
        return ""
    actual = result.arrays[name]
    if actual.shape != expected.shape or reference.is_random:
        return ""

    lines = []
    if sum(x.size for x in inputs.values()) <= _MAX_INPUT_ELEMENTS:
        lines = [f"given    {key} = {_format_array(x)}" for key, x in inputs.items()]
    if expected.size > _MAX_RESULT_ELEMENTS:
        errors = np.nan_to_num(np.abs(actual - expected), nan=np.inf)
        *row, column = map(int, np.unravel_index(errors.argmax(), errors.shape))
        start = max(0, min(column, expected.shape[-1] - _MAX_RESULT_ELEMENTS))
        stop = min(start + _MAX_RESULT_ELEMENTS, expected.shape[-1])
        actual, expected = (x[*row, start:stop] for x in (actual, expected))
        label += f"[{', '.join([*map(str, row), f'{start}:{stop}'])}]"
    precision = 4 if _format_array(actual) != _format_array(expected) else 8
    lines.append(f"expected {label} = {_format_array(expected, precision)}")
    lines.append(f"got      {label} = {_format_array(actual, precision)}")
    return "\n".join(lines)


def _format_array(x: Array, precision: int = 4) -> str:
    if x.ndim == 0:
        return f"{x:z.{precision}g}"
    return f"[{', '.join(_format_array(row, precision) for row in x)}]"
