"""Running a submitted module on reference passes, and comparing the results."""

import copy
from dataclasses import dataclass

import numpy as np

from ...gradcheck.examples import call_example
from ...modules import Module, Param, State
from ...modules.state import Array
from .builtin_usage import GRADIENT_CHECKER, restrict_builtin_calls
from .marks import GradingError, Status
from .questions import CONSTRUCTOR, Question
from .reference import (
    SAMPLE_COUNT,
    Arrays,
    PassSequence,
    ReferencePass,
    estimate_output_statistics,
    find_buffers,
)

# The tolerance is relative to the largest element, and allows for float32 rounding error.
_TOLERANCE = 1e-5
# This lower bound gives an expected value of zero a non-zero tolerance.
_MIN_MAGNITUDE = 1e-3


@dataclass(frozen=True)
class PassResult:
    """The result of one submitted method on one reference pass."""

    reference: ReferencePass
    arrays: Arrays  # the output of fprop, or each dx after bprop
    mismatched: list[str]  # the keys of `arrays` whose values differ from the solution's
    mutated: list[str]  # the read-only arrays that the method modified
    error: BaseException | None = None


class ModuleTester:
    """An instance of a submitted class, with states that are reused across passes as in a fit."""

    def __init__(self, question: Question, cls: type[Module], sequence: PassSequence) -> None:
        self.question = question
        self.module = build_module(question, cls, sequence)
        self.inputs = [State() for _ in question.input_names]
        self.out = State()
        self.states: dict[str, State] = dict(zip(question.input_names, self.inputs, strict=True))
        self.states |= self._match_params(sequence.passes[0].values)
        self.set_buffers(sequence.passes[0])

    def run_fprop(self, reference: ReferencePass) -> PassResult:
        self.set_values(reference)
        with restrict_builtin_calls(self.question.allowed_builtins):
            self.module.fprop(*self.inputs, self.out)
            output = self.out.x.copy()
            if reference.output_std is None:
                is_correct = are_close(output, reference.output)
            else:
                output, std = estimate_output_statistics(self.module, self.inputs)
                is_correct = _are_moments_close(output, std, reference.output, reference.output_std)
        name = self.question.output_name
        mismatched = [] if is_correct else [name]
        return PassResult(reference, {name: output}, mismatched, self._find_mutations(reference))

    def run_bprop(self, reference: ReferencePass) -> PassResult:
        """Run fprop, replace its output and inputs with the reference values, and run bprop."""
        self.set_buffers(reference)
        self.set_values(reference)
        error = None
        with restrict_builtin_calls(self.question.allowed_builtins):
            self.module.fprop(*self.inputs, self.out)
            self.set_values(reference)
            if not reference.is_random or self.out.x.shape != reference.output.shape:
                self.out.x = reference.output
            output = self.out.x.copy()
            self.out.dx = reference.output_gradient
            for name, state in self.states.items():
                state.dx = reference.initial_gradients[name]
            try:
                self.module.bprop(*self.inputs, self.out)
            except MemoryError:
                raise
            # Gradients written before the exception are still marked.
            except BaseException as bprop_error:
                error = bprop_error

        mutated = self._find_mutations(reference)
        if not np.array_equal(self.out.x, output, equal_nan=True):
            mutated.append(f"{self.question.output_name}.x")
        if not np.array_equal(self.out.dx, reference.output_gradient):
            mutated.append(f"{self.question.output_name}.dx")
        gradients = {name: self.states[name].dx.copy() for name in self.question.part_by_state}
        mismatched = [
            name for name, dx in gradients.items() if not _is_gradient_correct(reference, name, dx)
        ]
        return PassResult(reference, gradients, mismatched, mutated, error)

    def set_values(self, reference: ReferencePass) -> None:
        """Set the mode, the inputs and the parameters to those of `reference`."""
        mode = State(training=reference.training, rng=0).mode
        for state in self.inputs:
            state.enter(mode)
        for name, state in self.states.items():
            state.x = reference.values[name]

    def set_buffers(self, reference: ReferencePass) -> None:
        """Overwrite the module's running statistics with those of `reference`."""
        for name, array in find_buffers(self.module).items():
            expected = reference.buffers.get(name)
            if expected is not None and expected.shape == array.shape and array.flags.writeable:
                array[...] = expected

    def _match_params(self, values: Arrays) -> dict[str, Param]:
        """Map the solution's parameter names to the submitted `Param`s, by name or else by shape.

        Parameters of equal shape match in order of definition, and only if the student wrote the
        constructor.
        """
        input_names = self.question.input_names
        expected = {name: x.shape for name, x in values.items() if name not in input_names}
        params = {f"self.{path}": param for path, param in self.module.named_params().items()}
        actual = {name: param.x.shape for name, param in params.items()}
        if actual == expected:
            return {name: params[name] for name in expected}
        has_blank_constructor = CONSTRUCTOR in self.question.points
        are_shapes_unique = len(set(expected.values())) == len(expected)
        if sorted(actual.values()) == sorted(expected.values()) and (
            has_blank_constructor or are_shapes_unique
        ):
            sorted_params = [params[name] for name in sorted(actual, key=actual.__getitem__)]
            return dict(zip(sorted(expected, key=expected.__getitem__), sorted_params, strict=True))
        expected_shapes, actual_shapes = (
            list(shapes.values()) if has_blank_constructor else shapes
            for shapes in (expected, actual)
        )
        raise GradingError(
            Status.WRONG,
            f"{self.module:short} needs parameters of shapes {expected_shapes}, but the "
            f"constructor assigned {actual_shapes or 'none'} to self.",
        )

    def _find_mutations(self, reference: ReferencePass) -> list[str]:
        return [
            f"{name}.x"
            for name, state in self.states.items()
            if not np.array_equal(state.x, reference.values[name])
        ]


def build_module(question: Question, cls: type[Module], sequence: PassSequence) -> Module:
    """Instantiate the submitted class `cls` with the constructor arguments of `sequence`."""
    with restrict_builtin_calls([*question.allowed_builtins, GRADIENT_CHECKER]):
        if sequence.arguments is None:
            return call_example(cls)[0]
        args, kwargs = copy.deepcopy(sequence.arguments)
        return cls(*args, **kwargs)


def are_close(actual: Array, expected: Array) -> bool:
    """Return whether the shapes are equal and the values agree to five significant digits."""
    if actual.shape != expected.shape:
        return False
    magnitude = np.abs(expected).max(initial=_MIN_MAGNITUDE)
    return bool(np.abs(actual - expected).max() <= _TOLERANCE * magnitude)


def _is_gradient_correct(reference: ReferencePass, name: str, actual: Array) -> bool:
    if reference.gradients is None:  # without an expected value, check only that bprop wrote dx
        return bool(actual.any()) and not np.array_equal(actual, reference.initial_gradients[name])
    expected = reference.gradients[name]
    # At LARGE_SCALE, equivalent formulas have very different rounding errors.
    if reference.scale > 1:
        return bool(np.isfinite(actual).all() or not np.isfinite(expected).all())
    return are_close(actual, expected)


def _are_moments_close(mean: Array, std: Array, expected_mean: Array, expected_std: Array) -> bool:
    """Return whether each mean is within 7 standard errors, and the norm of `std` within 15%."""
    if mean.shape != expected_mean.shape:
        return False
    standard_error = np.hypot(std, expected_std) / np.sqrt(SAMPLE_COUNT)
    tolerance = 7 * standard_error + _TOLERANCE * np.abs(expected_mean).max()
    std_norm, expected_norm = np.linalg.norm(std), np.linalg.norm(expected_std)
    are_means_close = (np.abs(mean - expected_mean) <= tolerance).all()
    return bool(are_means_close and abs(std_norm - expected_norm) <= 0.15 * expected_norm)
