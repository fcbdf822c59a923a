"""Detecting calls from a submission to bprop's built-in implementations."""

import contextlib
import inspect
import sys
from collections.abc import Collection, Iterator
from types import FrameType

from ... import modules
from ...modules import Cost, Elementwise, Layer, Module
from .marks import GradingError, Status

GRADIENT_CHECKER = "gradient checker"

_CLASS_NAME_BY_CODE_ID = {
    id(inspect.unwrap(method).__code__): cls.__name__
    for _, cls in inspect.getmembers(modules, inspect.isclass)
    if issubclass(cls, Module) and cls not in (Module, Layer, Cost, Elementwise)
    for name, method in vars(cls).items()
    if name in ("__init__", "fprop", "bprop", "slope")
}
_LABEL_BY_PACKAGE = {
    "bprop.gradcheck.": GRADIENT_CHECKER,
    "bprop.trainers.": "trainer",
    "bprop.homeworks.exercise.lush_solution.": "solution",
}


@contextlib.contextmanager
def record_builtin_calls() -> Iterator[list[str]]:
    """Yield a list that collects the names of the built-in classes and tools that the block calls.

    A trace function detects the call whether it is made through an import, a subclass, an alias or
    a wrapper.
    """
    names: list[str] = []
    packages = tuple(_LABEL_BY_PACKAGE)

    def record_call(frame: FrameType, event: str, value: object) -> None:
        name = _CLASS_NAME_BY_CODE_ID.get(id(frame.f_code))
        module_name = f"{frame.f_globals.get('__name__')}."
        if module_name.startswith(packages):
            name = _LABEL_BY_PACKAGE[next(filter(module_name.startswith, packages))]
        if name and name not in names:
            names.append(name)

    previous_trace_function = sys.gettrace()
    sys.settrace(record_call)
    try:
        yield names
    finally:
        sys.settrace(previous_trace_function)


@contextlib.contextmanager
def restrict_builtin_calls(allowed_names: Collection[str]) -> Iterator[None]:
    """Raise a `GradingError` if the block calls built-in code that is not in `allowed_names`."""
    with record_builtin_calls() as names:
        try:
            yield
        finally:
            if forbidden_names := [name for name in names if name not in allowed_names]:
                hint = f"The code calls bprop's built-in {forbidden_names[0]}; write your own."
                raise GradingError(Status.BLANK, hint)
