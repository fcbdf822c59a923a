"""Static dependency analysis of the top-level statements of a Python file."""

import ast
import dis
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType

Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
Import = ast.Import | ast.ImportFrom

#: LOAD_FROM_DICT_OR_GLOBALS occurs in the annotations and type parameters of a class's members.
_GLOBAL_LOAD_OPCODES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


def find_required_statements(
    statements: Sequence[ast.stmt], names: Iterable[str]
) -> list[ast.stmt]:
    """Return the statements that write `names`, and their transitive dependencies, in order."""
    definitions = (node for node in statements if isinstance(node, Definition | Import))
    defined_names = {name for node in definitions for name in find_written_names(node)}
    writes = {
        node: find_written_names(node) | (_find_call_receiver(node) - defined_names)
        for node in statements
    }
    required_names = {*names, "*"}
    required: set[ast.stmt] = set()
    while added := [node for node in writes.keys() - required if writes[node] & required_names]:
        required.update(added)
        required_names.update(*map(find_read_names, added))
    return [statement for statement in statements if statement in required]


def find_read_names(statement: ast.stmt) -> set[str]:
    """Return the global names that `statement`, or any function that it defines, may read."""
    code = compile(ast.Module([statement], []), "<statement>", "exec", optimize=0)
    return set(_iter_global_reads(code))


def find_written_names(node: ast.AST) -> set[str]:
    """Return the names that `node` defines, imports, assigns, or mutates by assignment.

    A wildcard import or a `__future__` import can affect any name, and returns `{"*"}`.
    """
    if isinstance(node, Definition):
        return {node.name}
    if is_future_import(node):
        return {"*"}
    if isinstance(node, Import):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) and _find_root_name(node):
        return _find_root_name(node)
    if isinstance(node, ast.comprehension | ast.Lambda):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in find_written_names(child)}


def is_future_import(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def get_line_span(statement: ast.stmt) -> slice:
    """Return the zero-based line indices of `statement`, including its decorators."""
    decorators = getattr(statement, "decorator_list", [])
    first_line = min(node.lineno for node in [statement, *decorators])
    return slice(first_line - 1, statement.end_lineno)


def _find_call_receiver(statement: ast.stmt) -> set[str]:
    """Return `{"table"}` for `table.append(row)`, since a method may mutate its receiver."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(receiver))):
            return _find_root_name(receiver)
    return set()


def _find_root_name(node: ast.AST) -> set[str]:
    """Return `{"a"}` for `a.b[0].c`, or an empty set if the expression starts with no name."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _iter_global_reads(code: CodeType, class_names: Iterable[str] = ()) -> Iterator[str]:
    """Yield the global names that `code` or its nested code may read before it binds them.

    In bytecode the compiler has already resolved every scope, including inlined comprehensions,
    annotations and type parameters. `class_names` are bound by the enclosing class body.
    """
    bound_names = set(class_names)
    bound_at_offset: dict[int, set[str]] = {}  # the names bound on every jump to an offset
    for instruction in dis.get_instructions(code):
        bound_names &= bound_at_offset.get(instruction.offset, bound_names)
        if (target := instruction.jump_target) is not None:
            bound_at_offset[target] = bound_names & bound_at_offset.get(target, bound_names)
        if instruction.opname == "STORE_NAME":
            bound_names.add(instruction.argval)
        elif instruction.opname in _GLOBAL_LOAD_OPCODES:
            if instruction.opname == "LOAD_GLOBAL" or instruction.argval not in bound_names:
                yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            is_annotation_scope = "__classdict__" in instruction.argval.co_freevars
            yield from _iter_global_reads(
                instruction.argval, bound_names if is_annotation_scope else ()
            )
