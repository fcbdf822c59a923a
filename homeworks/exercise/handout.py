"""The handout: the solution without its answers, the instructions and a self-test.

Selection is by allowlist: a part of the solution is included only if a rule here selects it.
"""

import ast
import contextlib
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from .exercise import SELF_TEST_FILE, Exercise
from .questions import CONSTRUCTOR, SUBMISSION_FILE, Question
from .solution import SETTINGS, StrPath, read_exercise
from .statements import (
    Definition,
    Import,
    find_required_statements,
    find_written_names,
    get_line_span,
)

INSTRUCTIONS_FILE = "INSTRUCTIONS.md"

_ANSWER_METHODS = ("fprop", "bprop", "slope", "bbprop")
_SETUP_MEMBERS = ("__init__", "example", "check_shapes", "forget", "n_inputs", "output_range")
_CLASS_ATTRIBUTE_NODES = (ast.Assign, ast.AnnAssign, ast.TypeAlias)
_HEADER = f'''\
"""Backpropagation by hand. Replace each `raise NotImplementedError` with your code.

{INSTRUCTIONS_FILE} has the rules. To test your work, run: bprop grade {SUBMISSION_FILE}
"""'''


def blank_file(solution: StrPath | None = None, *, optional: bool = False) -> str:
    """Return the source code of the file that a student fills in.

    Args:
        solution: A script or a notebook of complete modules. The default is the built-in exercise.
        optional: Whether to include the questions that the solution lists in `OPTIONAL`.
    """
    return Handout(read_exercise(solution, optional=optional)).source


def write_exercise(
    folder: StrPath, solution: StrPath | None = None, *, optional: bool = False
) -> Path:
    """Write a handout into a directory, and return the path of its `modules.py`.

    The handout also has `INSTRUCTIONS.md` and, if `solution` is given, `selftest.json`.

    Args:
        folder: The output directory. It is created if it does not exist.
        solution: A script or a notebook of complete modules. The default is the built-in exercise.
        optional: Whether to include the questions that the solution lists in `OPTIONAL`.

    Raises:
        FileExistsError: If `modules.py` or `selftest.json` exists. No file is ever overwritten.
        ValueError: If `solution` is invalid, for example if a `bprop` fails the gradient checker.
    """
    handout = Handout(read_exercise(solution, optional=optional))
    return handout.write_files(Path(folder), include_self_test=solution is not None)


class Handout:
    """The blank file's `source`, and the `helper_names` of the functions included in full."""

    def __init__(self, exercise: Exercise) -> None:
        if exercise.is_self_test:
            raise ValueError("exercise.is_self_test is True, but a handout needs the solution file")
        self.exercise = exercise
        self._questions = {question.name: question for question in exercise.questions}
        self._provided_names = exercise.namespace.get("GIVEN", [])
        self._lines = exercise.source.split("\n")
        self.helper_names: list[str] = []

        statements = ast.parse(exercise.source).body
        source_by_node = {ast.parse(text).body[0]: text for text in self._strip_answers(statements)}
        names = [*self._questions, *self._provided_names, *self._find_complete_classes(statements)]
        # The imports and the numeric constants that the answers use are part of the assignment.
        for node in find_required_statements(statements, names):
            if isinstance(node, Import) or _is_numeric_constant(node):
                names += find_written_names(node)
        included = find_required_statements(list(source_by_node), names)

        function_names = (node.name for node in included if isinstance(node, ast.FunctionDef))
        self.helper_names += [name for name in function_names if name not in self._questions]
        self.source = _HEADER
        for previous, node in zip([None, *included], included, strict=False):
            self.source += "\n" * _count_line_breaks(previous, node) + source_by_node[node]
        self.source += "\n"

    def write_files(self, directory: Path, include_self_test: bool) -> Path:
        """Write the handout into `directory`, and return the path of the blank file."""
        files = {directory / SUBMISSION_FILE: self.source}
        if include_self_test:
            files[directory / SELF_TEST_FILE] = self.exercise.make_self_test().to_json()
        for path in files:
            if path.exists():
                raise FileExistsError(
                    f"{path} already exists, and was not overwritten; for a new copy, choose "
                    "another directory"
                )
        directory.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            _create_file(path, text)
        instructions = self._render_instructions(include_self_test)
        with contextlib.suppress(FileExistsError):
            _create_file(directory / INSTRUCTIONS_FILE, instructions)
        return directory / SUBMISSION_FILE

    def _render_instructions(self, include_self_test: bool) -> str:
        questions = self.exercise.questions
        rows = [
            f"| `{question.name}` | {', '.join(question.parts)} | {question.total_points:g} |"
            for question in questions
        ]
        if include_self_test:
            method = (
                f"The command compares each `fprop` with the examples in `{SELF_TEST_FILE}`, which "
                "must stay in the same directory as your file, and runs the gradient checker on "
                "each `bprop`. Your instructor's grader uses other values, and only that grader "
                "marks functions outside the classes."
            )
        else:
            method = "The command samples new sizes and values on every run."
        page = Path(__file__).with_name(INSTRUCTIONS_FILE).read_text("utf-8")
        if include_self_test or not any(question.is_function for question in questions):
            page = re.sub(r"To test the two functions.*\n\n", "", page)
        return page.replace("METHOD", textwrap.fill(method, 100)).replace("ROWS", "\n".join(rows))

    def _find_complete_classes(self, statements: list[ast.stmt]) -> list[str]:
        """Return the public module classes, including those with no blank, like a `Sequential`."""
        optional_names = self.exercise.namespace.get("OPTIONAL", [])
        return [
            node.name
            for node in statements
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
            if node.name not in optional_names
            if hasattr(self.exercise.namespace.get(node.name), "fprop")
        ]

    def _strip_answers(self, statements: list[ast.stmt]) -> Iterator[str]:
        """Yield the source, without answers, of each statement that the handout may include."""
        for node in statements:
            name = node.name if isinstance(node, Definition) else None
            if name in self._provided_names:
                yield self._get_source(node)
            elif isinstance(node, ast.ClassDef):
                yield self._render_class(node)
            elif isinstance(node, ast.FunctionDef) and name in self._questions:
                yield self._render_stub(node, "", "")
            elif not (find_written_names(node) & set(SETTINGS) or _may_define_answer(node)):
                yield self._get_source(node)

    def _render_class(self, node: ast.ClassDef) -> str:
        question = self._questions.get(node.name)
        indent = "    "
        if node.body[0].lineno > node.lineno:
            indent = self._lines[node.body[0].lineno - 1][: node.body[0].col_offset]
        prefix = f"{node.name}."
        provided_names = {
            name.removeprefix(prefix) for name in self._provided_names if name.startswith(prefix)
        }
        stub_names = {"fprop", "bprop", "slope"}
        if question and CONSTRUCTOR in question.parts:
            stub_names.add("__init__")
        stub_names -= provided_names
        included = self._select_members(node, {*_SETUP_MEMBERS, *provided_names}, stub_names)

        members = []
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and member.name in stub_names:
                comment = _describe_task(question, member.name)
                members.append(self._render_stub(member, indent, comment))
            elif member in included:
                members.append(self._get_source(member, indent))
        bases = ", ".join(map(ast.unparse, [*node.bases, *node.keywords]))
        header = [f"@{ast.unparse(decorator)}" for decorator in node.decorator_list]
        if node.name in self.exercise.namespace.get("EXTRAS", []):
            header.insert(0, "# Extra")
        name = node.name + _format_type_params(node)
        header.append(f"class {name}({bases}):" if bases else f"class {name}:")
        return "\n".join([*header, "\n\n".join(members) or f"{indent}pass"])

    def _select_members(
        self, node: ast.ClassDef, names: set[str], stub_names: set[str]
    ) -> set[ast.stmt]:
        """Return the docstring, the class attributes, the members in `names` and their callees."""
        included: set[ast.stmt] = {node.body[0]} if ast.get_docstring(node) else set()
        writes = {member: find_written_names(member) for member in node.body}
        candidates = {member for member in node.body if not writes[member] & stub_names}
        required_names = set(names)
        for member in candidates:
            if isinstance(member, _CLASS_ATTRIBUTE_NODES) and not _may_define_answer(member):
                required_names |= writes[member]
        while added := [
            member for member in candidates - included if writes[member] & required_names
        ]:
            included.update(added)
            children = ast.walk(ast.Module(added, []))
            required_names |= {child.attr for child in children if isinstance(child, ast.Attribute)}
            required_names -= set(_ANSWER_METHODS)
        self.helper_names += [
            f"{node.name}.{member.name}"
            for member in node.body
            if member in included and isinstance(member, ast.FunctionDef)
            if member.name not in _SETUP_MEMBERS
        ]
        return included

    def _render_stub(self, node: ast.FunctionDef, indent: str, comment: str) -> str:
        """Return the signature, the docstring, `comment` and `raise NotImplementedError`."""
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        arguments = re.sub(r"(: [^,=]+)=", r"\1 = ", ast.unparse(node.args))
        lines = [f"{indent}@{ast.unparse(decorator)}" for decorator in node.decorator_list]
        lines.append(f"{indent}def {node.name}{_format_type_params(node)}({arguments}){returns}:")
        body_indent = indent * 2 or "    "
        # The docstring of bprop or slope may contain the derivative, so it is omitted.
        if ast.get_docstring(node) and node.name not in ("bprop", "slope"):
            lines.append(self._get_source(node.body[0], body_indent))
        prefix = f"{body_indent}# "
        lines += textwrap.wrap(comment, 100, initial_indent=prefix, subsequent_indent=prefix)
        return "\n".join([*lines, f"{body_indent}raise NotImplementedError"])

    def _get_source(self, statement: ast.stmt, indent: str = "") -> str:
        if isinstance(statement, Definition):
            return "\n".join(self._lines[get_line_span(statement)])
        return f"{indent}{ast.get_source_segment(self.exercise.source, statement)}"


def _format_type_params(node: Definition) -> str:
    return f"[{', '.join(map(ast.unparse, node.type_params))}]" if node.type_params else ""


def _describe_task(question: Question | None, method_name: str) -> str:
    """Return the comment that tells the student what a blank method must do."""
    if question is None or method_name == "__init__":
        return ""
    if method_name == "slope":
        return "Return the elementwise derivative of the function that fprop computes."
    if method_name == "fprop":
        return f"Set {question.output_name}.x."
    inputs = [f"{name}.dx" for name in question.part_by_state if name in question.input_names]
    params = [f"{name}.dx" for name in question.part_by_state if name not in question.input_names]
    tasks = [f"set {' and '.join(inputs)}"] if inputs else []
    if "gradient of parameters" in question.parts:
        tasks.append("accumulate the gradient in each parameter's dx")
    elif params:
        tasks.append(f"add to {' and '.join(params)}")
    return f"From {question.output_name}.dx, {', and '.join(tasks)}."


def _may_define_answer(statement: ast.stmt) -> bool:
    """Return whether `statement` defines a method indirectly: by assignment or as a lambda."""
    if isinstance(statement, Definition):
        return False
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef) and node.name in _ANSWER_METHODS:
            return True
        name = getattr(node, "attr", None) or getattr(node, "id", None)
        if name in _ANSWER_METHODS and isinstance(getattr(node, "ctx", None), ast.Store):
            return True
        if isinstance(node, ast.Lambda) and statement.col_offset:
            return True
    return False


def _is_numeric_constant(statement: ast.stmt) -> bool:
    value = getattr(statement, "value", None)
    return isinstance(value, ast.Constant) and isinstance(value.value, int | float)


def _count_line_breaks(previous: ast.stmt | None, statement: ast.stmt) -> int:
    if isinstance(previous, Definition) or isinstance(statement, Definition):
        return 3
    are_imports = isinstance(previous, Import) and isinstance(statement, Import)
    return 1 if are_imports or type(previous) is type(statement) else 2


def _create_file(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
