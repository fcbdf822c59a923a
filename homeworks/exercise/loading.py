"""Importing a submission or a solution."""

import ast
import contextlib
import operator
import os
import types
from collections.abc import Iterable
from pathlib import Path

from ..._common.user_file import run_file
from .notebooks import Notebook, is_notebook
from .statements import find_read_names, find_required_statements

# `types.LazyImportType` was added in Python 3.15.
_LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", ())


def load(path: str | os.PathLike[str]) -> types.ModuleType:
    """Run a script or a notebook in this process, without grading it, and return it as a module.

    In a notebook, only the classes and the statements that they depend on are run. An unchanged
    file gets the same module name in every process, so instances of its classes can be pickled.
    """
    return run_file(path, read_script(Path(path)))


def read_script(path: Path, names: Iterable[str] = ()) -> bytes:
    """Return a script's contents, or the part of a notebook that its classes and `names` need."""
    contents = path.read_bytes()
    return Notebook(contents).extract_script(names) if is_notebook(path) else contents


def resolve_lazy_imports(module: types.ModuleType, source: bytes, names: list[str]) -> None:
    """Run the lazy imports in `source` that `names` depend on, and rebind them in `module`.

    Otherwise `vars(module)` would hold proxies, and an import would count against the timeout of
    the first method that uses it. An import that fails raises again if the code uses its name.
    """
    if not any(isinstance(value, _LAZY_IMPORT_TYPE) for value in vars(module).values()):
        return
    statements = find_required_statements(ast.parse(source).body, names)
    used_names = set(names).union(*map(find_read_names, statements))
    nodes = ast.walk(ast.Module(statements, []))
    for dotted_name in (node.asname or node.name for node in nodes if isinstance(node, ast.alias)):
        if dotted_name.partition(".")[0] in used_names:
            with contextlib.suppress(ImportError, AttributeError):
                operator.attrgetter(dotted_name)(module)
