"""Extracting the class definitions of a Jupyter notebook as a script, without its experiments."""

import ast
import json
import re
from collections.abc import Iterable
from pathlib import Path

from .statements import find_required_statements, get_line_span, is_future_import

_PYTHON_CELL_MAGICS = ("%%time", "%%capture", "%%writefile", "%%file", "%%prun")
# This pattern matches `%magic`, `!command`, `files = !ls`, `name?` and `?name`.
_IPYTHON_LINE = re.compile(r"^([ \t]*)(?:(?:\w+ *= *)?[%!](?!=)\S.*|[!?].*|[\w.]+\?+ *)$", re.M)


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


class Notebook:
    """The concatenated code cells. An invalid cell is omitted, and listed in `syntax_errors`."""

    def __init__(self, contents: bytes) -> None:
        self.lines: list[str] = []
        self.locations: list[str] = []  # the cell number and the line number of each of `lines`
        self.syntax_errors: list[str] = []
        for cell_number, cell in enumerate(_parse_code_cells(contents), 1):
            prefix = f"Code cell {cell_number}, line"
            try:
                lines = _strip_ipython_syntax(cell).split("\n")
            except (SyntaxError, ValueError) as error:
                location = f"{prefix} {getattr(error, 'lineno', None) or 1}"
                self.syntax_errors.append(f"{location}: {type(error).__name__}: {error.args[0]}.")
                continue
            self.lines += lines
            self.locations += [f"{prefix} {index + 1}" for index in range(len(lines))]

    def extract_script(self, names: Iterable[str] = ()) -> bytes:
        """Return the statements that the classes and `names` need, at unchanged line numbers."""
        statements = ast.parse("\n".join(self.lines)).body
        class_names = [node.name for node in statements if isinstance(node, ast.ClassDef)]
        lines = [""] * len(self.lines)
        for statement in find_required_statements(statements, [*class_names, *names]):
            # A `__future__` import is valid in any cell, but only at the top of a script.
            # Annotations are deferred even without that import.
            if not is_future_import(statement):
                span = get_line_span(statement)
                lines[span] = self.lines[span]
        return "\n".join(lines).encode()

    def translate_line_numbers(self, hint: str) -> str:
        """Replace each script line number in `hint` with the location in the notebook."""

        def get_location(match: re.Match[str]) -> str:
            index = int(match[1]) - 1
            return self.locations[index] if 0 <= index < len(self.locations) else match[0]

        return re.sub(r"\bLine (\d+)(?=: )", get_location, hint)


def _parse_code_cells(contents: bytes) -> list[str]:
    try:
        cells = json.loads(contents)["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except ValueError, KeyError, TypeError, RecursionError:
        raise ValueError(
            "the content is not a Jupyter notebook; save the file again as .ipynb"
        ) from None


def _strip_ipython_syntax(cell: str) -> str:
    """Return `cell` as valid Python with unchanged line numbers, or raise SyntaxError."""
    cell = re.sub(r"\r\n?", "\n", cell)
    if cell.lstrip().startswith("%%"):
        if not cell.lstrip().startswith(_PYTHON_CELL_MAGICS):
            return ""
        cell = cell.replace("%%", "# ", 1)
    try:
        compile(cell, "cell", "exec")
    except SyntaxError:
        cell = _IPYTHON_LINE.sub(r"\1pass", cell)
        compile(cell, "cell", "exec")
    return cell
