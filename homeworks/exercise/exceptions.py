"""Converting an exception from a submission into a status and a hint."""

import ast
import linecache
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from ..._common.tree import get_attributes
from ...modules import ModuleError, State
from .marks import GradingError, Status, format_hint
from .questions import SUBMISSION_FILE

_ADVICE_BY_PATTERN = {
    "ValueError.*(shape|dimension)": "Write down each array's shape: is an array transposed, or "
    "summed along the wrong axis?",
    "SyntaxError.*(null bytes|can't decode byte)": "Save the file as plain text in UTF-8.",
}


def to_grading_error(error: BaseException) -> GradingError:
    """Return the status and the hint for `error`, with the submission's line number if known."""
    if isinstance(error, GradingError):
        return error
    if isinstance(error, NotImplementedError):
        return GradingError(Status.BLANK)
    frames = _find_submission_frames(error)
    # The method returned, but violated the module contract.
    if isinstance(error, ModuleError) and not frames:
        return GradingError(Status.WRONG, format_hint(str(error)))
    line_number = frames[-1][1] if frames else None
    if isinstance(error, SyntaxError):
        line_number = error.lineno
    if isinstance(error, ModuleError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, SystemExit):
        return GradingError(Status.CRASHED, format_hint("The code calls exit", line_number))

    message = traceback.format_exception_only(error)[-1].strip()
    hint = format_hint(message.removeprefix(f"{ModuleError.__module__}.ModuleError: "), line_number)
    advice = [text for pattern, text in _ADVICE_BY_PATTERN.items() if re.match(pattern, message)]
    if frames and isinstance(error, TypeError | ValueError | AttributeError):
        advice = list(dict.fromkeys(_diagnose_statement(*frames[-1]))) or advice
    return GradingError(Status.CRASHED, " ".join([hint, *advice[:2]]))


def _find_submission_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return `(frame, line_number)` for each traceback frame in the submission, innermost last."""
    frames = [
        (frame, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if Path(frame.f_code.co_filename).name == SUBMISSION_FILE
    ]
    return frames + (_find_submission_frames(error.__cause__) if error.__cause__ else [])


def _diagnose_statement(frame: FrameType, line_number: int) -> Iterator[str]:
    """Yield advice if the statement at `line_number` uses `^` for a power, or omits a `.x`."""
    linecache.checkcache(frame.f_code.co_filename)
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    statements = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return | ast.Expr)
        if node.lineno <= line_number <= (node.end_lineno or line_number)
    ]
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.BitXor):
            yield "In Python, ^ is exclusive or; a power is written x**2."
        for operand in _get_array_operands(node):
            if isinstance(_resolve_name(operand, frame), State):
                name = ast.unparse(operand)
                yield f"Did you forget .x? {name} is a state: its arrays are {name}.x and .dx."


def _get_array_operands(node: ast.AST) -> list[ast.expr]:
    """Return the operands of `node` that must evaluate to arrays."""
    match node:
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            return [left, right]
        case ast.AugAssign(target, _, value):
            return [target, value]
        case ast.UnaryOp(_, value) | ast.Subscript(value):
            return [value]
        case ast.Assign([ast.Attribute(_, "x" | "dx")], value):
            return [value]
        case ast.Attribute(value, name) if not hasattr(State, name):
            return [value]
        case ast.Call(function, arguments) if re.match(
            r"(np|numpy)\.|(len|abs|sum)$|.*\.dot$", ast.unparse(function)
        ):
            return arguments
    return []


def _resolve_name(node: ast.expr, frame: FrameType) -> object:
    """Return the value in `frame` of a dotted name such as `self.weight`, or else None."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id)
    if isinstance(node, ast.Attribute):
        owner = _resolve_name(node.value, frame)
        if isinstance(owner, State):
            return owner.saved if node.attr == "saved" else None
        return (owner if isinstance(owner, dict) else get_attributes(owner)).get(node.attr)
    return None
