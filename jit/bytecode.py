"""Static analysis of bytecode: the variables and attributes that a function can access.

The reader simulates the operand stack within each basic block. It clears the stack at an opcode
that it does not model, so that the next attribute has an unknown receiver.
"""

import dis
import enum
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

#: The last name of an access whose result is only compared, formatted or used in a type test.
INSPECTED = "<inspected>"
FORMAT_METHODS = ("__format__", "__repr__", "__str__")

_NONLOCAL_STORES = """
DELETE_ATTR DELETE_DEREF DELETE_GLOBAL DELETE_SUBSCR STORE_ATTR STORE_DEREF STORE_GLOBAL STORE_SLICE
STORE_SUBSCR
""".split()  # noqa: SIM905
#: An opcode that is not listed here, such as IMPORT_NAME or MATCH_CLASS, causes a fallback.
SUPPORTED_OPCODES = frozenset(_NONLOCAL_STORES).union(
    """
BINARY_OP BINARY_SLICE BUILD_INTERPOLATION BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE BUILD_STRING
BUILD_TEMPLATE BUILD_TUPLE CALL CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_INTRINSIC_2 CALL_KW
CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY
COPY_FREE_VARS DELETE_FAST DICT_MERGE DICT_UPDATE END_FOR END_SEND EXTENDED_ARG FORMAT_SIMPLE
FORMAT_WITH_SPEC FOR_ITER GET_ITER GET_LEN GET_YIELD_FROM_ITER IS_OP JUMP_BACKWARD
JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD LIST_APPEND LIST_EXTEND LOAD_ATTR LOAD_COMMON_CONSTANT
LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_GLOBAL LOAD_SMALL_INT
LOAD_SPECIAL LOAD_SUPER_ATTR MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE
NOP NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
POP_JUMP_IF_TRUE POP_TOP PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_GENERATOR
RETURN_VALUE SEND SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_FAST STORE_FAST_LOAD_FAST
STORE_FAST_STORE_FAST SWAP TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNPACK_EX UNPACK_SEQUENCE
WITH_EXCEPT_START YIELD_VALUE
""".split()  # noqa: SIM905
)


class Scope(enum.Enum):
    """The origin of an access."""

    GLOBAL = enum.auto()  # the first name is a global variable or a builtin
    CLOSURE = enum.auto()  # the first name is a variable of an enclosing function
    RECEIVER = enum.auto()  # the function's first argument
    UNKNOWN = enum.auto()  # any other value
    IMPLICIT = enum.auto()  # any value; the names are special methods that an operator calls


@dataclass(eq=False, slots=True)
class Access:
    """A chain of names, such as ("np", "linalg", "norm"), and the line that loads it."""

    scope: Scope
    names: tuple[str, ...]
    line: int | None


#: A simulated stack element: an access, an instruction that loads a constant, or a tuple's items.
type _Operand = Access | dis.Instruction | list[_Operand] | None


class CodeSummary:
    """The accesses of a code object, including those of the functions defined in it."""

    def __init__(self, code: CodeType) -> None:
        self.accesses: list[Access] = []
        self.stored_attributes: set[str] = set()
        self.has_nonlocal_stores = False
        self.unsupported: list[tuple[str, int | None]] = []  # constructs, with their lines
        self._stack: list[_Operand] = []
        self._line: int | None = code.co_firstlineno
        self._statement_start = 0  # an index into `accesses`

        bodies = {body: list(dis.get_instructions(body)) for body in _iter_code_objects(code)}
        self._scopes = dict.fromkeys(code.co_freevars, Scope.CLOSURE)
        self._scopes[code.co_varnames[0] if code.co_argcount else ""] = Scope.RECEIVER
        for name in sorted(self._scopes.keys() & {"", *_iter_rebound_names(bodies)}):
            self._load_variable(name)  # the initial value may end up in any variable
            del self._scopes[name]
        for body, instructions in bodies.items():
            for instruction in instructions:
                self._line = instruction.line_number or self._line
                if instruction.is_jump_target:
                    self._stack.clear()
                self._simulate(instruction, body)
        pairs = itertools.pairwise(i.opname for body in bodies.values() for i in body)
        has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in pairs
        names = {name for access in self.accesses for name in access.names}
        may_catch = has_bare_except or names & {"AttributeError", "BaseException", "Exception"}
        #: The attributes whose absence the code may detect, by catching AttributeError.
        self.probed_attributes = names if may_catch else set()
        unique = {(access.scope, access.names): access for access in reversed(self.accesses)}
        self.accesses = list(reversed(unique.values()))

    def _simulate(self, instruction: dis.Instruction, body: CodeType) -> None:
        opname, value, argument = instruction.opname, instruction.argval, instruction.arg or 0
        if opname not in SUPPORTED_OPCODES:
            construct = f"`import {value}`" if opname == "IMPORT_NAME" else f"the opcode {opname}"
            self.unsupported.append((construct, self._line))
        self.has_nonlocal_stores |= opname in _NONLOCAL_STORES
        match opname:
            case "LOAD_CONST" | "LOAD_SMALL_INT" | "LOAD_COMMON_CONSTANT":
                self._stack.append(instruction)
            case "LOAD_DEREF" | "STORE_DEREF" | "DELETE_DEREF":
                self._stack.append(self._load_variable(value))
            case "STORE_FAST_LOAD_FAST":
                self._stack = [self._load_variable(value[1])]
            case _ if opname.startswith("LOAD_FAST"):
                for name in value if isinstance(value, tuple) else [value]:
                    is_cell = name in body.co_cellvars or name in body.co_freevars
                    self._stack.append(None if is_cell else self._load_variable(name))
            case "LOAD_GLOBAL" | "STORE_GLOBAL" | "DELETE_GLOBAL":
                self._stack += [self._record(Scope.GLOBAL, value)] + [None] * (argument & 1)
            case "LOAD_ATTR" | "LOAD_SUPER_ATTR":
                *super_arguments, receiver = self._pop(1 if opname == "LOAD_ATTR" else 3)
                _mark_inspected(super_arguments)
                is_call = bool(argument & 1)
                self._stack += [self._load_attribute(receiver, value, is_call)] + [None] * is_call
            case "STORE_ATTR" | "DELETE_ATTR":
                self._load_attribute(self._pop(1)[0], value)
                self.stored_attributes.add(value)
            case "PUSH_NULL":
                self._stack.append(None)
            case "BUILD_TUPLE":
                self._stack.append(self._pop(argument))
            case "CALL" | "CALL_KW":
                callee, _, *arguments = self._pop(argument + 2 + (opname == "CALL_KW"))
                self._stack.append(self._call(callee, arguments))
            case "BINARY_OP" | "COMPARE_OP" | "CONTAINS_OP" | "IS_OP":
                self._stack.append(self._apply_operator(instruction, self._pop(2)))
            case "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC" | "CONVERT_VALUE":
                _mark_inspected(self._pop(1 + (opname == "FORMAT_WITH_SPEC")))
                self._record(Scope.IMPLICIT, *FORMAT_METHODS)
                self._stack.append(None)
            case "RAISE_VARARGS":
                self._ignore_error_message()
            case _ if opname != "EXTENDED_ARG":
                self._stack.clear()
        if opname.startswith(("STORE", "DELETE", "POP", "RAISE", "RETURN", "YIELD", "JUMP")):
            self._stack = self._stack if opname == "STORE_FAST_LOAD_FAST" else []
            self._statement_start = len(self.accesses)

    def _pop(self, count: int) -> list[_Operand]:
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _record(self, scope: Scope, *names: str) -> Access:
        self.accesses.append(Access(scope, names, self._line))
        return self.accesses[-1]

    def _load_variable(self, name: str) -> Access | None:
        if (scope := self._scopes.get(name)) is Scope.CLOSURE:
            return self._record(scope, name)
        return scope and self._record(scope)

    def _load_attribute(self, receiver: _Operand, name: str, is_call: bool = False) -> _Operand:
        if name in ("format", "format_map") and isinstance(receiver, dis.Instruction):
            self._record(Scope.IMPLICIT, *FORMAT_METHODS)
            for attribute in re.findall(r"\.([^\W\d]\w*)(?=[^{}]*[{}])", str(receiver.argval)):
                self._record(Scope.UNKNOWN, attribute)  # a replacement field such as {0.scale}
            return None
        if not isinstance(receiver, Access):
            return self._record(Scope.UNKNOWN, name)
        if not is_call:
            _remove_class_lookup(receiver)
        receiver.names += (name,)
        return receiver

    def _call(self, callee: _Operand, arguments: list[_Operand]) -> _Operand:
        if not isinstance(callee, Access):
            return None
        builtin = callee.names if callee.scope is Scope.GLOBAL else None
        if builtin == ("type",) and len(arguments) == 1:
            _mark_inspected(callee)
            return self._load_attribute(arguments[0], "__class__")
        if builtin in (("isinstance",), ("issubclass",)):
            _mark_inspected(arguments)
        elif builtin == ("super",):
            self._record(Scope.RECEIVER)
        elif callee.names[-1:] == ("errstate",):
            modes = [getattr(argument, "argval", "raise") for argument in arguments]
            if "raise" in modes or "call" in modes:
                self.unsupported.append(("an `errstate` that may raise or call", self._line))
        return None

    def _apply_operator(self, instruction: dis.Instruction, operands: list[_Operand]) -> _Operand:
        symbol = instruction.argrepr
        has_no_constant = not any(isinstance(operand, dis.Instruction) for operand in operands)
        if instruction.opname != "BINARY_OP":
            _mark_inspected(operands)
            if has_no_constant and ("==" in symbol or "!=" in symbol or "in" in symbol):
                self._record(Scope.IMPLICIT, "__eq__")
        elif "%" in symbol and not isinstance(operands[1], dis.Instruction):
            self._record(Scope.IMPLICIT, *FORMAT_METHODS)
        return operands if symbol == "|" else None

    def _ignore_error_message(self) -> None:
        """Drop the implicit accesses of a `raise` statement, which only build its message."""
        for access in self.accesses[self._statement_start :]:
            if access.scope is Scope.IMPLICIT:
                access.names = ()
            elif access.names[-1:] in (("str",), ("repr",), ("format",), ("__class__",)):
                _mark_inspected(access)


@functools.lru_cache(maxsize=1024)
def summarise_code(code: CodeType) -> CodeSummary:
    """Return the cached summary of `code`."""
    return CodeSummary(code)


def _mark_inspected(operand: _Operand) -> None:
    if isinstance(operand, list):
        for item in operand:
            _mark_inspected(item)
    elif isinstance(operand, Access):
        _remove_class_lookup(operand)
        operand.names += (INSPECTED,)


def _remove_class_lookup(access: Access) -> None:
    """Treat `type(x).name` as `x.name`, whose guards cover every class of `x`."""
    if access.names[-1:] == ("__class__",) and (access.scope, len(access.names)) != _CLASS_CELL:
        access.names = access.names[:-1]


_CLASS_CELL = Scope.CLOSURE, 1  # the variable `__class__`, which `super()` reads


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        # A deferred annotation is evaluated only if something reads `__annotations__`.
        if isinstance(constant, CodeType) and constant.co_name != "__annotate__":
            yield from _iter_code_objects(constant)


def _iter_rebound_names(bodies: dict[CodeType, list[dis.Instruction]]) -> Iterator[str]:
    """Yield the variables that are assigned in any body, or are local to a nested one."""
    for index, (body, instructions) in enumerate(bodies.items()):
        yield from body.co_varnames if index else ()
        for instruction in instructions:
            if instruction.opname == "STORE_FAST_STORE_FAST":
                yield from instruction.argval
            elif instruction.opname == "STORE_FAST_LOAD_FAST":
                yield instruction.argval[0]
            elif instruction.opname in ("STORE_FAST", "STORE_DEREF"):
                yield instruction.argval
