"""Parsing and validating an instructor's solution, to derive the questions and their points.

Each public module class in the file is a question. The optional constants in `SETTINGS` configure
the exercise; `lush_solution.py` is an example.
"""

import ast
import copy
import importlib.util
import inspect
import json
import math
import numbers
import os
import traceback
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from ..._common.origin import get_module_name
from ...gradcheck import check
from ...gradcheck.examples import make_example
from ...modules import Module
from .builtin_usage import record_builtin_calls
from .exercise import Exercise, run_solution
from .gradient_check import check_pass
from .loading import read_script
from .questions import CONSTRUCTOR, DEFAULT_POINTS, EVALUATION, FPROP, Question
from .reference import (
    PassSequence,
    ReferencePass,
    generate_sequence,
    get_state_names,
    run_all_methods,
)
from .statements import Definition
from .tester import ModuleTester

type StrPath = str | os.PathLike[str]

BUILT_IN_SOLUTION = Path(__file__).with_name("lush_solution.py")
SETTINGS = {
    "MARKS": dict,  # by question: its total points, or the points of some of its parts
    "TESTS": dict,  # by function name: the tests that mark the function
    "GIVEN": list,  # classes, functions and methods that the handout includes unchanged
    "BLANK_CONSTRUCTORS": list,  # classes whose constructor the student also writes
    "EXTRAS": list,  # questions that `extras=False` excludes
    "OPTIONAL": list,  # questions that only `optional=True` includes
}


def read_exercise(path: StrPath | None, extras: bool = True, optional: bool = False) -> Exercise:
    """Read the solution or the self-test at `path`. With None, read the built-in solution."""
    path = BUILT_IN_SOLUTION if path is None else Path(path)
    if not path.is_file():
        raise ValueError(f"solution file {path} does not exist")
    try:
        if path.suffix.lower() == ".json":
            return _read_self_test(path)
        with np.errstate(all="ignore"):
            return _read_solution(path, extras, optional)
    except ValueError as error:
        raise ValueError(f"{path} is not a valid exercise: {error}") from error


def _read_self_test(path: Path) -> Exercise:
    try:
        return Exercise.from_json(path.read_bytes(), allow_source=False)
    except (KeyError, TypeError, SyntaxError, json.JSONDecodeError) as error:
        raise ValueError("the JSON file is not a handout's self-test") from error


def _read_solution(path: Path, extras: bool, optional: bool) -> Exercise:
    try:
        source = importlib.util.decode_source(read_script(path, SETTINGS))
        exercise = Exercise([], source, run_solution(source))
    except (Exception, SystemExit) as error:
        raise ValueError(_format_error(error)) from error
    namespace = exercise.namespace
    definitions = [node for node in ast.parse(source).body if isinstance(node, Definition)]
    _validate_settings(namespace, definitions)

    excluded_names = [*namespace.get("GIVEN", [])]
    excluded_names += [] if extras else namespace.get("EXTRAS", [])
    excluded_names += [] if optional else namespace.get("OPTIONAL", [])
    questions = []
    for name in dict.fromkeys(definition.name for definition in definitions):
        if name in excluded_names or not _is_question(name, namespace):
            continue
        is_function = name in namespace.get("TESTS", {})
        make_question = _make_function_question if is_function else _make_module_question
        try:
            question = make_question(exercise, name)
        except Exception as error:
            raise ValueError(f"{name}: {_format_error(error)}") from error
        questions.append(_assign_points(question, namespace.get("MARKS", {}).get(name, {})))
    if not questions:
        raise ValueError("the file defines no subclass of Module with an fprop or a bprop")
    return replace(exercise, questions=questions)


def _validate_settings(namespace: Mapping[str, object], definitions: list[Definition]) -> None:
    defined_names = [definition.name for definition in definitions]
    method_names = [
        f"{definition.name}.{member.name}"
        for definition in definitions
        for member in definition.body
        if isinstance(member, Definition)
    ]
    for setting, setting_type in SETTINGS.items():
        value = namespace.get(setting, setting_type())
        if not isinstance(value, Mapping if setting_type is dict else list | tuple | Set):
            raise ValueError(f"{setting} must be a {setting_type.__name__}, not {value!r}")
        for name in value:
            if name not in defined_names and not (setting == "GIVEN" and name in method_names):
                raise ValueError(
                    f"{setting} names {name!r}, but the file defines {', '.join(defined_names)}"
                )


def _is_question(name: str, namespace: Mapping[str, object]) -> bool:
    cls = namespace.get(name)
    if name in _get_setting(namespace, "TESTS"):
        return True
    if name.startswith("_") or not (isinstance(cls, type) and issubclass(cls, Module)):
        return False
    if cls.fprop is Module.fprop:  # an abstract base class
        return False
    has_blank_constructor = name in _get_setting(namespace, "BLANK_CONSTRUCTORS")
    return has_blank_constructor or bool(_find_blank_methods(cls, namespace))


def _get_setting(namespace: Mapping[str, object], setting: str) -> Collection[str]:
    names = namespace.get(setting)
    return names if isinstance(names, Collection) else ()


def _find_blank_methods(cls: type[Module], namespace: Mapping[str, object]) -> set[str]:
    """Return which of fprop, bprop and slope the student writes, in `cls` or in a base class."""
    provided_names = _get_setting(namespace, "GIVEN")
    blank_methods = set()
    for name in "fprop", "bprop", "slope":
        method = inspect.unwrap(getattr(cls, name, object))
        owner = getattr(method, "__qualname__", "").partition(".")[0]
        is_provided = owner in provided_names or f"{owner}.{name}" in provided_names
        if get_module_name(method) == namespace["__name__"] and not is_provided:
            blank_methods.add(name)
    return blank_methods


def _make_function_question(exercise: Exercise, name: str) -> Question:
    builtin_names: set[str] = set()

    def call_solution(*args: object, **kwargs: object) -> object:
        with record_builtin_calls() as names:
            result = exercise.namespace[name](*args, **kwargs)
        builtin_names.update(names)
        return result

    tests = exercise.get_function_tests(name)
    for test in tests.values():
        test(call_solution, np.random.default_rng(0))
    points: dict[str, float] = dict.fromkeys(tests, DEFAULT_POINTS)
    return Question(name, points, is_function=True, allowed_builtins=sorted(builtin_names))


def _make_module_question(exercise: Exercise, name: str) -> Question:
    cls = exercise.get_solution_class(name)
    module, *inputs = make_example(cls)
    if not isinstance(module, cls):
        raise ValueError(f"example() must return an instance of {name}, not {module:short}")
    *input_names, output_name = get_state_names(module, len(inputs))
    sequence = generate_sequence(cls, 0)
    if not (sequence.passes and sequence.passes[0].training):
        _raise_example_error(module, inputs)
    first_pass = sequence.passes[0]

    # Run the solution as a submission, to record its built-in calls and to check its gradients.
    with record_builtin_calls() as builtin_names:
        args, kwargs = copy.deepcopy(sequence.arguments) or ((), {})
        run_all_methods(cls(*args, **kwargs), [first_pass.values[name] for name in input_names])
    question = Question(
        name, {}, input_names=input_names, output_name=output_name, allowed_builtins=builtin_names
    )
    tester = ModuleTester(question, cls, sequence)
    if (report := check_pass(tester, first_pass)).verdict == "fail":
        raise ValueError(f"bprop fails the gradient checker\n{report}")
    evaluation = next((reference for reference in sequence.passes if not reference.training), None)

    blank_methods = _find_blank_methods(cls, exercise.namespace)
    parts = []
    if name in _get_setting(exercise.namespace, "BLANK_CONSTRUCTORS"):
        parts.append(CONSTRUCTOR)
        blank_methods = {"fprop", "bprop"}  # inherited methods also test what the constructor built
    depends_on_mode = evaluation is not None and _is_mode_dependent(tester, evaluation)
    if "fprop" in blank_methods:
        parts += [FPROP, EVALUATION] if depends_on_mode else [FPROP]
    has_blank_bprop = blank_methods - {"fprop"}
    part_by_state = _map_gradient_parts(sequence, CONSTRUCTOR in parts) if has_blank_bprop else {}
    return replace(
        question,
        points=dict.fromkeys([*parts, *part_by_state.values()], DEFAULT_POINTS),
        part_by_state=part_by_state,
        bprop_in_evaluation=not depends_on_mode or _is_bprop_correct(tester, evaluation),
    )


def _raise_example_error(module: Module, inputs: Sequence[object]) -> NoReturn:
    report = check(module, *inputs)  # propagates any exception from the module
    raise ValueError(f"the output or the gradient is not finite on the example inputs\n{report}")


def _is_mode_dependent(tester: ModuleTester, evaluation: ReferencePass) -> bool:
    """Return whether the values of `evaluation` give a different output in training mode."""
    tester.set_buffers(evaluation)
    return bool(tester.run_fprop(replace(evaluation, training=True)).mismatched)


def _is_bprop_correct(tester: ModuleTester, evaluation: ReferencePass | None) -> bool:
    if evaluation is None or evaluation.gradients is None:
        return False
    return bool(check_pass(tester, evaluation))


def _map_gradient_parts(sequence: PassSequence, has_blank_constructor: bool) -> dict[str, str]:
    """Map each input and parameter to a part. The parameters of child modules share one part."""
    part_by_state = {}
    for name in sequence.passes[0].values:
        path = name.removeprefix("self.")
        is_param = path != name
        if is_param or _has_gradient(sequence, name):
            is_shared = is_param and (has_blank_constructor or "." in path)
            part_by_state[name] = f"gradient of {'parameters' if is_shared else path}"
    return part_by_state


def _has_gradient(sequence: PassSequence, name: str) -> bool:
    """Return whether bprop writes a gradient for the input `name`. Ids have no gradient."""
    for reference in sequence.passes:
        if reference.gradients is None:
            if reference.training:
                return True
            continue
        gradient = reference.gradients[name]
        if gradient.any() and not np.array_equal(gradient, reference.initial_gradients[name]):
            return True
    return False


def _assign_points(question: Question, marks: object) -> Question:
    """Apply a value of MARKS: a total to divide equally, or a mapping from part to points."""
    is_by_part = isinstance(marks, Mapping)
    points = dict(question.points)
    for part, value in (marks if is_by_part else dict.fromkeys(question.parts, marks)).items():
        if part not in points:
            parts = ", ".join(map(repr, points))
            raise ValueError(
                f"MARKS[{question.name!r}] has the unknown part {part!r}; the valid parts are "
                f"{parts}"
            )
        if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
            raise ValueError(
                f"MARKS[{question.name!r}] must be a non-negative number, not {value!r}"
            )
        points[part] = float(value) if is_by_part else float(value) / len(points)
    return replace(question, points=points)


def _format_error(error: BaseException) -> str:
    """Format `error` with the innermost line number of the solution in its traceback."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError at line {error.lineno}: {error.msg}"
    line_numbers = [
        line_number
        for frame, line_number in traceback.walk_tb((error.__cause__ or error).__traceback__)
        if frame.f_code.co_filename.endswith("<solution>")
    ]
    if isinstance(error, ValueError) and not line_numbers:
        return str(error)
    location = f" at line {line_numbers[-1]}" if line_numbers else ""
    return f"{type(error).__name__}{location}: {error}"
