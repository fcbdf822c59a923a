"""Source listings for the reports. They omit `bbprop`, which no assignment asks for."""

import ast
import inspect
import re
import sys
from collections.abc import Callable
from types import ModuleType

from bprop._common.origin import get_module_name, is_builtin
from bprop.modules import Module
from bprop.trainers import epochs, optimisers, step, trainer

from ..exercise.statements import get_line_span

_ASSIGNMENT_METHODS = ("__init__", "fprop", "bprop")


def format_class_source(cls: type[Module]) -> str:
    """Return the docstring, constructor, fprop and bprop of `cls`, without decorators."""
    source = inspect.getsource(cls)
    lines = source.split("\n")
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.ClassDef)
    members = [
        "\n".join(lines[member.lineno - 1 : member.end_lineno])
        for member in definition.body
        if isinstance(member, ast.Expr) or getattr(member, "name", "") in _ASSIGNMENT_METHODS
    ]
    bases = ", ".join(map(ast.unparse, definition.bases))
    return f"class {definition.name}({bases}):\n" + "\n\n".join(members)


def format_file_source(file: ModuleType) -> str:
    """Return the source of `file`, without its `bbprop` methods."""
    source = inspect.getsource(file)
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and node.name == "bbprop":
            span = get_line_span(node)
            lines[span] = [""] * len(lines[span])
    return collapse_blank_lines("\n".join(lines))


def collapse_blank_lines(source: str) -> str:
    """Limit consecutive blank lines to two at the top level, and to one inside a block."""
    return re.sub(r"\n{3,}(?= )", "\n\n", re.sub(r"\n{4,}", "\n\n\n", source)).strip("\n")


def find_library_files(driver: ModuleType) -> list[ModuleType]:
    """Return the files of the modules that `driver` uses, of their helpers, and of the trainer."""
    helper_files = [
        file
        for _, file in inspect.getmembers(driver, inspect.ismodule)
        if file.__name__.startswith("bprop.homeworks.")
    ]
    class_files = _find_defining_files([driver, *helper_files], _is_module_class)
    function_files = _find_defining_files(class_files, inspect.isfunction)
    return [*dict.fromkeys(class_files + function_files), step, optimisers, epochs, trainer]


def _find_defining_files(
    importers: list[ModuleType], predicate: Callable[[object], bool]
) -> list[ModuleType]:
    """Return the files that define the built-in globals of `importers` that match `predicate`."""
    values = (value for file in importers for _, value in inspect.getmembers(file, predicate))
    return [
        sys.modules[name] for name in sorted(set(map(get_module_name, filter(is_builtin, values))))
    ]


def _is_module_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Module) and value is not Module
