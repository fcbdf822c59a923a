"""Marking each question, so that one bug loses the points of only the parts that contain it."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from ...modules import Module, State
from . import hints
from .builtin_usage import restrict_builtin_calls
from .exceptions import to_grading_error
from .exercise import Exercise
from .gradient_check import collect_checker_hints
from .marks import GradingError, Mark, Status, format_hint
from .questions import CONSTRUCTOR, EVALUATION, FPROP, Question
from .reference import PassSequence, ReferencePass, Simplification, generate_sequence
from .tester import ModuleTester, PassResult, build_module

#: A function that runs one part's method on sequences, and returns the first failure.
type FindFailure = Callable[[list[PassSequence]], PassResult | None]
type ErrorsByPart = dict[str, GradingError]

_EMPTY_BODY_OPCODES = {
    "RESUME",
    "NOP",
    "LOAD_CONST",
    "LOAD_COMMON_CONSTANT",
    "LOAD_SMALL_INT",
    "RETURN_VALUE",
}
_FOLLOWS_FPROP = GradingError(
    Status.FOLLOWS, "The gradient is the derivative of your fprop. Fix fprop, and grade again."
)
_BLOCKED_BY_FPROP = GradingError(Status.WAITING, "fprop must run without an error first.")
_BLOCKED_BY_BPROP = GradingError(Status.WAITING, "bprop must run without an error first.")


class StepRunner(Protocol):
    """A callable that runs `action` as step `name` with a timeout, or raises `GradingError`."""

    def __call__[Result](self, name: str, action: Callable[[], Result]) -> Result: ...


def mark_submission(
    exercise: Exercise, namespace: dict[str, object], seed: int, run_step: StepRunner
) -> list[Mark]:
    """Mark the definitions in `namespace`, in the order of the questions.

    A definition that fails is replaced by the solution's, so that its dependents are unaffected.
    """
    marks: list[Mark] = []
    for question in exercise.questions:
        marker_class = _FunctionMarker if question.is_function else _ModuleMarker
        marker = marker_class(exercise, question, seed, run_step)
        marker.mark_definition(namespace.get(question.name))
        for part, points in question.points.items():
            outcome = marker.errors.get(part, GradingError(Status.RIGHT))
            marks.append(Mark(question.name, part, outcome.status, outcome.hint, points))
        if marker.errors and question.name in exercise.namespace:
            namespace[question.name] = exercise.namespace[question.name]
    return marks


class _Marker:
    """A collector of the errors of one question."""

    def __init__(
        self, exercise: Exercise, question: Question, seed: int, run_step: StepRunner
    ) -> None:
        self.exercise = exercise
        self.question = question
        self.run_step = run_step
        rng = np.random.default_rng([seed, *question.name.encode()])
        self.seeds: list[int] = rng.integers(2**32, size=3).tolist()
        self.errors: ErrorsByPart = {}

    def _run_graded_step[Result](
        self, parts: list[str], name: str, action: Callable[[], Result]
    ) -> Result | None:
        """Return `action()`. If it fails, record the error for `parts` and return None."""
        try:
            return self.run_step(f"{self.question.name}: {name}", action)
        except GradingError as error:
            self.errors |= dict.fromkeys(parts, error)


class _FunctionMarker(_Marker):
    """The marker of a function. Each part is a solution test that may raise AssertionError."""

    def mark_definition(self, function: object) -> None:
        for part in self.question.parts:
            self._run_graded_step([part], part, functools.partial(self._run_test, part, function))

    def _run_test(self, part: str, function: object) -> None:
        if not callable(function):
            raise GradingError(Status.BLANK, f"The file defines no function {self.question.name}.")
        _require_body(function)

        def call_submission(*args: object, **kwargs: object) -> object:
            try:
                with restrict_builtin_calls(self.question.allowed_builtins):
                    return function(*args, **kwargs)
            # The submission raised this error; the test did not.
            except AssertionError as error:
                raise to_grading_error(error) from None

        try:
            test = self.exercise.get_function_tests(self.question.name)[part]
            test(call_submission, np.random.default_rng(self.seeds[0]))
        except AssertionError as error:
            hint = format_hint(str(error)) if error.args else ""
            raise GradingError(Status.WRONG, hint) from None


class _ModuleMarker(_Marker):
    """The marker of a module class: its constructor, fprop in each mode, and each gradient."""

    cls: type[Module]  # the submitted class
    sequences: list[PassSequence]

    def mark_definition(self, cls: object) -> None:
        parts = self.question.parts
        self._run_graded_step(parts, "build", lambda: self._validate_class(cls))
        if self.errors:
            return
        if CONSTRUCTOR in parts and self.sequences[0].is_seeded:
            self._run_graded_step([CONSTRUCTOR], CONSTRUCTOR, self._check_seeding)
        fprop_returns = self._mark_fprop(FPROP) if FPROP in parts else True
        if EVALUATION in parts:
            self._mark_fprop(EVALUATION)
        if self.question.part_by_state:
            self._mark_bprop(fprop_returns)

    @property
    def _solution_class(self) -> type[Module]:
        return self.exercise.get_solution_class(self.question.name)

    @property
    def _has_reference_gradients(self) -> bool:
        """False for a self-test and for a module with a random output."""
        return self.sequences[0].passes[0].gradients is not None

    def _validate_class(self, cls: object) -> None:
        """Set `self.cls` and `self.sequences`, and check that `cls` builds matching parameters."""
        name = self.question.name
        if cls is None:
            raise GradingError(Status.BLANK, f"The file defines no class {name}.")
        if not (isinstance(cls, type) and issubclass(cls, Module)):
            hint = f"{name} must be a subclass of Module, as in the blank file."
            raise GradingError(Status.WRONG, hint)
        if CONSTRUCTOR in self.question.parts:
            _require_body(cls.__init__)
        self.cls = cls
        self.sequences = self.exercise.make_sequences(name, self.seeds)
        for sequence in self.sequences:
            ModuleTester(self.question, cls, sequence)

    def _check_seeding(self) -> None:
        first, second = (build_module(self.question, self.cls, self.sequences[0]) for _ in range(2))
        pairs = zip(first.params(), second.params(), strict=True)
        if not all(np.array_equal(left.x, right.x) for left, right in pairs):
            hint = "The same rng gave different weights. Is rng passed to every child module?"
            raise GradingError(Status.WRONG, hint)

    def _mark_fprop(self, part: str) -> bool:
        """Mark the fprop part `part`, and return whether fprop returned without an error."""
        find_failure = functools.partial(self._find_fprop_failure, part)
        failure = self._run_graded_step([part], part, lambda: find_failure(self.sequences))
        if failure is None:
            return part not in self.errors
        self.errors[part] = GradingError(Status.WRONG)
        hint = self._run_graded_step(
            [], f"hint for {part}", lambda: self._explain_fprop_failure(part, failure, find_failure)
        )
        self.errors[part] = GradingError(Status.WRONG, hint or "")
        return True

    def _find_fprop_failure(self, part: str, sequences: list[PassSequence]) -> PassResult | None:
        """Return the first failing pass of `part`, preferring passes with a scale of 1."""
        _require_body(self.cls.fprop)
        # An incorrect training fprop corrupts the running statistics. It has already lost its
        # points, so evaluation mode is then marked with the solution's statistics.
        uses_reference_buffers = part == EVALUATION and FPROP in self.errors
        failures = []
        for sequence in sequences:
            tester = ModuleTester(self.question, self.cls, sequence)
            for reference in sequence.passes:
                is_marked = self._get_fprop_part(reference) == part
                if uses_reference_buffers:
                    tester.set_buffers(reference)
                if is_marked or (part == EVALUATION and not uses_reference_buffers):
                    result = tester.run_fprop(reference)
                    if is_marked and (result.mismatched or result.mutated):
                        failures.append(result)
        return min(failures, key=_has_extreme_scale, default=None)

    def _get_fprop_part(self, reference: ReferencePass) -> str:
        return FPROP if reference.training or EVALUATION not in self.question.parts else EVALUATION

    def _explain_fprop_failure(
        self, part: str, failure: PassResult, find_failure: FindFailure
    ) -> str:
        if failure.mutated:
            return hints.describe_mutation("fprop", failure)
        if part == EVALUATION and self._is_correct_with_reference_buffers(failure.reference):
            return (
                "The output is correct with the solution's running statistics, so the bug is in "
                "their update: fprop must update them in training mode, and only in that mode."
            )
        hint = (
            hints.describe_scale_failure(failure)
            or hints.describe_output_mismatch(self.question, failure)
            or self._describe_passing_case(find_failure)
            or f"{self.question.output_name}.x does not follow the equation."
        )
        return self._append_example(hint, find_failure, failure)

    def _is_correct_with_reference_buffers(self, reference: ReferencePass) -> bool:
        sequence = next(
            sequence
            for sequence in self.sequences
            if any(candidate is reference for candidate in sequence.passes)
        )
        tester = ModuleTester(self.question, self.cls, sequence)
        tester.set_buffers(reference)
        return bool(reference.buffers) and not tester.run_fprop(reference).mismatched

    def _mark_bprop(self, fprop_returns: bool) -> None:
        parts = self.question.gradient_parts
        if not fprop_returns:
            self.cls = _override_fprop(self.cls, _run_placeholder_fprop)
        outcome = self._run_graded_step(parts, "bprop", lambda: self._find_bprop_failures(self.cls))
        errors, failures = outcome or ({}, {})
        if failures and fprop_returns and FPROP in self.errors:
            for part in self._run_graded_step([], "bprop alone", self._retest_bprop) or []:
                failures.pop(part, None)
        self.errors |= errors | dict.fromkeys(failures, GradingError(Status.WRONG))
        if not self._has_reference_gradients:
            self._mark_with_checker(fprop_returns)
        for part in parts:
            has_crashed = part in self.errors and self.errors[part].status is Status.CRASHED
            if has_crashed and not fprop_returns:
                self.errors[part] = _BLOCKED_BY_FPROP
        if failures:
            self._run_graded_step(
                [], "hints for bprop", lambda: self._explain_bprop_failures(failures, fprop_returns)
            )

    def _retest_bprop(self) -> list[str]:
        """Return the gradient parts that are correct after the solution's fprop.

        A correct bprop gives incorrect gradients if an incorrect fprop has saved its inputs.
        """
        if self.exercise.is_self_test or not self._has_reference_gradients:
            return []
        fprop = inspect.unwrap(self._solution_class.fprop)
        errors, failures = self._find_bprop_failures(_override_fprop(self.cls, fprop))
        return [part for part in self.question.gradient_parts if part not in errors | failures]

    def _find_bprop_failures(self, cls: type[Module]) -> tuple[ErrorsByPart, dict[str, PassResult]]:
        """Return, by part, the exceptions and mutations, and the first mismatch of other parts."""
        _require_body(cls.bprop)
        errors: ErrorsByPart = {}
        failures: dict[str, PassResult] = {}
        for result in self._run_bprop_passes(cls, self.sequences):
            parts = [self.question.part_by_state[name] for name in result.mismatched]
            if result.error is not None or result.mutated:
                error = GradingError(Status.WRONG, hints.describe_mutation("bprop", result))
                error = error if result.error is None else to_grading_error(result.error)
                error = GradingError(error.status, _add_mode_prefix(error.hint, result.reference))
                # If every gradient is correct, the error is recorded for the last part.
                errors = dict.fromkeys(parts or self.question.gradient_parts[-1:], error) | errors
            failures = dict.fromkeys(parts, result) | failures
        return errors, {part: result for part, result in failures.items() if part not in errors}

    def _run_bprop_passes(
        self, cls: type[Module], sequences: list[PassSequence]
    ) -> list[PassResult]:
        """Return the results of bprop, starting with the passes that have a scale of 1."""
        results = []
        for sequence in sequences:
            tester = ModuleTester(self.question, cls, sequence)
            results += map(tester.run_bprop, self._select_bprop_passes(sequence))
        return sorted(results, key=_has_extreme_scale)

    def _select_bprop_passes(self, sequence: PassSequence) -> list[ReferencePass]:
        """Return the passes that mark bprop, without those that would repeat an fprop failure."""
        passes = sequence.passes
        if EVALUATION in self.errors or not self.question.bprop_in_evaluation:
            passes = [reference for reference in passes if reference.training]
        if FPROP in self.errors:
            passes = [reference for reference in passes if reference.scale == 1]
        if passes and passes[0].gradients is None:  # the checker perturbs the values itself
            return _select_pass_per_mode(passes)
        return passes

    def _mark_with_checker(self, fprop_returns: bool) -> None:
        """Mark the remaining gradient parts with the checker, in place of reference gradients."""
        all_parts = self.question.gradient_parts
        parts = [part for part in all_parts if part not in self.errors]
        statuses = {self.errors[part].status for part in all_parts if part in self.errors}
        if not fprop_returns:
            self.errors |= dict.fromkeys(parts, _BLOCKED_BY_FPROP)
        elif statuses - {Status.WRONG}:
            self.errors |= dict.fromkeys(parts, _BLOCKED_BY_BPROP)
        elif parts:
            checker_hints = self._run_graded_step(parts, "checker", self._run_checker) or {}
            for part in parts:
                if part in checker_hints:
                    self.errors[part] = GradingError(Status.WRONG, checker_hints[part])
                elif FPROP in self.errors:
                    self.errors.setdefault(part, _FOLLOWS_FPROP)

    def _run_checker(self) -> dict[str, str]:
        """Return a hint for each part that is not the derivative of the submitted fprop."""
        tester = ModuleTester(self.question, self.cls, self.sequences[0])
        checker_hints: dict[str, str] = {}
        for reference in _select_pass_per_mode(self._select_bprop_passes(self.sequences[0])):
            for part, hint in collect_checker_hints(tester, reference).items():
                checker_hints.setdefault(part, _add_mode_prefix(hint, reference))
        return checker_hints

    def _explain_bprop_failures(self, failures: dict[str, PassResult], fprop_returns: bool) -> None:
        checker_hints = self._run_checker() if fprop_returns else {}
        for part, result in failures.items():
            find_failure = functools.partial(self._find_gradient_failure, part)
            failure = next(self._iter_gradient_failures(part, [result]))
            name, reference = failure.mismatched[0], failure.reference
            actual = failure.arrays[name]
            if not actual.any() or np.array_equal(actual, reference.initial_gradients[name]):
                hint = "bprop leaves this dx unchanged, or sets it to zero."
            elif FPROP in self.errors and fprop_returns and part not in checker_hints:
                self.errors[part] = _FOLLOWS_FPROP
                continue
            else:
                # The checker differentiates the submitted fprop, so it needs a correct fprop.
                diagnosis = "" if FPROP in self.errors else checker_hints.get(part, "")
                symptom = hints.describe_scale_failure(failure)
                symptom = symptom or self._describe_passing_case(find_failure)
                hint = f"{symptom} {diagnosis}".strip() or "dx is not the equation's derivative."
            hint = self._append_example(_add_mode_prefix(hint, reference), find_failure, failure)
            self.errors[part] = GradingError(Status.WRONG, hint)

    def _find_gradient_failure(self, part: str, sequences: list[PassSequence]) -> PassResult | None:
        results = self._run_bprop_passes(self.cls, sequences)
        return next(self._iter_gradient_failures(part, results), None)

    def _iter_gradient_failures(self, part: str, results: list[PassResult]) -> Iterator[PassResult]:
        """Yield the `results` that fail `part`, with `mismatched` restricted to that part."""
        part_by_state = self.question.part_by_state
        for result in results:
            if names := [name for name in result.mismatched if part_by_state[name] == part]:
                yield replace(result, mismatched=names)

    def _describe_passing_case(self, find_failure: FindFailure) -> str:
        """Return the hint of the first simplification that the submission passes, or else ""."""
        sequence = self.sequences[0]
        if self.exercise.is_self_test or sequence.passes[0].is_random:
            return ""
        for case, hint in hints.iter_simplifications(self.question, self._solution_class, sequence):
            sequences = self._generate_simplified_sequences(case)
            if sequences and find_failure(sequences) is None:
                return hint
        return ""

    def _append_example(self, hint: str, find_failure: FindFailure, failure: PassResult) -> str:
        """Append the expected and actual values for the smallest case that reproduces `failure`."""
        if not self.exercise.is_self_test and not failure.reference.is_random:
            results = map(
                find_failure, map(self._generate_simplified_sequences, hints.MINIMAL_CASES)
            )
            failure = next((result for result in results if result and result.mismatched), failure)
        example = hints.format_example(self.question, failure, failure.mismatched[0])
        return f"{hint}\n{example}".strip()

    def _generate_simplified_sequences(self, case: Simplification) -> list[PassSequence]:
        """Return up to two sequences for `case`, each with at least one training pass."""
        sequences = (generate_sequence(self._solution_class, seed, case) for seed in self.seeds[:2])
        return [
            sequence
            for sequence in sequences
            if any(reference.training for reference in sequence.passes)
        ]


def _has_extreme_scale(result: PassResult) -> bool:
    return result.reference.scale != 1


def _select_pass_per_mode(passes: list[ReferencePass]) -> list[ReferencePass]:
    """Return the first element of `passes`, and the first pass in evaluation mode."""
    return passes[:1] + [reference for reference in passes if not reference.training][:1]


def _add_mode_prefix(hint: str, reference: ReferencePass) -> str:
    needs_prefix = hint and not reference.training and "In evaluation: " not in hint
    return f"In evaluation: {hint}" if needs_prefix else hint


def _require_body(function: Callable[..., object]) -> None:
    """Raise a `GradingError` with status BLANK if the body of `function` is empty, like `pass`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and all(
        instruction.opname in _EMPTY_BODY_OPCODES for instruction in dis.get_instructions(code)
    ):
        raise GradingError(Status.BLANK)


def _override_fprop(cls: type[Module], fprop: Callable[..., None]) -> type[Module]:
    return type(cls.__name__, (cls,), {"fprop": fprop})


def _run_placeholder_fprop(self: Module, *states: State) -> None:
    """Replace an fprop that raises. `ModuleTester.run_bprop` then assigns the reference output."""
    states[-1].x = states[0].x
