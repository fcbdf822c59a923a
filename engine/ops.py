"""The operations of the IR, and the one table of their properties."""

import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from types import NoneType, UnionType
from typing import NamedTuple

import numpy as np

from .index_maps import IndexMap


class BatchParams(NamedTuple):
    """The parameters of `Op.BATCH`."""

    table_index: int
    row_count: int


type Constant = np.ndarray | float
type Params = Constant | int | BatchParams | IndexMap | None


class OpCategory(Enum):
    """Determines the operands of an operation. Each operand is a view of another node."""

    #: A source has no operands. Its array exists before the step runs.
    SOURCE = auto()
    #: An input has no operands. A kernel copies its array from an external buffer in each step.
    INPUT = auto()
    #: The operands have the node's shape and are combined elementwise. Booleans are 0.0 and 1.0.
    ELEMENTWISE = auto()
    #: Each operand has the node's axes, followed by the axes to reduce.
    REDUCTION = auto()
    #: The first operand has the node's axes plus one axis per index. The indices follow.
    GATHER = auto()
    #: The operands are an array, a value and any indices. `Node.region` of the array is updated.
    WRITE = auto()
    #: The single operand is copied into another memory layout.
    RELAYOUT = auto()
    #: The operation occurs only as an instruction of a kernel, never as a node.
    INSTRUCTION = auto()


@dataclass(frozen=True, eq=False)
class OpProperties:
    """The static properties of one `Op` member."""

    category: OpCategory
    arity: int = 0  # the operand count; with `is_variadic`, the minimum
    _: KW_ONLY
    is_variadic: bool = False
    params_type: type | UnionType = NoneType
    cycles: float = 0.5  # estimated cost per vector
    symbol: str = ""  # the infix operator in program listings
    identity: float | None = None  # the right operand that returns the left operand unchanged
    is_commutative: bool = False
    is_comparison: bool = False
    is_additive: bool = False  # whether the result is a signed sum of the operands
    fold: Callable[[float, float], float] | None = None  # evaluates two scalar constants


_SOURCE, _INPUT, _ELEMENTWISE, _REDUCTION, _GATHER, _WRITE, _RELAYOUT, _INSTRUCTION = OpCategory


class Op(Enum):
    """An operation. An elementwise operation computes the numpy function of the same name."""

    CONSTANT = OpProperties(_SOURCE, params_type=np.ndarray | float)
    VARIABLE = OpProperties(_SOURCE, params_type=int)  # persists between steps
    LEARNING_RATE = OpProperties(_SOURCE)  # set by the driver for each epoch or call
    BLOCK_STEP = OpProperties(_SOURCE)  # the step's index in a block of optimise/lookahead.py
    NONFINITE_FLAG = OpProperties(_SOURCE)  # set by CHECK_FINITE and read by the driver
    EMPTY = OpProperties(_SOURCE)  # uninitialised; later writes cover every element
    STALE = OpProperties(_SOURCE, params_type=int)  # see tracing/stale_values.py
    BATCH = OpProperties(_INPUT, params_type=BatchParams)  # rows of a data table
    RANDOM = OpProperties(_INPUT, params_type=int)  # samples that the host has generated

    SUM = OpProperties(_REDUCTION, 1, is_variadic=True)  # two operands are contracted
    MAX = OpProperties(_REDUCTION, 1)
    GATHER = OpProperties(_GATHER, 2, is_variadic=True)
    WRITE = OpProperties(_WRITE, 2, is_variadic=True, params_type=IndexMap, symbol="=")
    ADD_AT = OpProperties(_WRITE, 2, is_variadic=True, params_type=IndexMap, symbol="+=")
    TRANSPOSE = OpProperties(_RELAYOUT, 1)

    LOAD = OpProperties(_INSTRUCTION, is_variadic=True)  # reads a kernel operand, at any indices
    ACCUMULATOR = OpProperties(_INSTRUCTION)  # the result of the kernel's reduction

    #: Returns operand 0, and sets operand 1, the NONFINITE_FLAG, if operand 0 is NaN or infinite.
    #: A further operand is not read; it is listed so that it is fused into the same loop.
    CHECK_FINITE = OpProperties(_ELEMENTWISE, 2, is_variadic=True)
    COPY = OpProperties(_ELEMENTWISE, 1, is_additive=True)
    NEGATIVE = OpProperties(_ELEMENTWISE, 1, is_additive=True)
    ADD = OpProperties(
        _ELEMENTWISE,
        2,
        symbol="+",
        identity=0,
        is_commutative=True,
        is_additive=True,
        fold=operator.add,
    )
    SUBTRACT = OpProperties(
        _ELEMENTWISE, 2, symbol="-", identity=0, is_additive=True, fold=operator.sub
    )
    MULTIPLY = OpProperties(
        _ELEMENTWISE, 2, symbol="*", identity=1, is_commutative=True, fold=operator.mul
    )
    DIVIDE = OpProperties(_ELEMENTWISE, 2, symbol="/", identity=1, cycles=3)
    FMOD = OpProperties(_ELEMENTWISE, 2, cycles=8)
    POWER = OpProperties(_ELEMENTWISE, 2, cycles=30)
    MAXIMUM = OpProperties(_ELEMENTWISE, 2)
    MINIMUM = OpProperties(_ELEMENTWISE, 2)
    COPYSIGN = OpProperties(_ELEMENTWISE, 2)
    LESS = OpProperties(_ELEMENTWISE, 2, symbol="<", is_comparison=True)
    LESS_EQUAL = OpProperties(_ELEMENTWISE, 2, is_comparison=True)
    EQUAL = OpProperties(_ELEMENTWISE, 2, symbol="==", is_comparison=True)
    NOT_EQUAL = OpProperties(_ELEMENTWISE, 2, is_comparison=True)
    WHERE = OpProperties(_ELEMENTWISE, 3)
    ABSOLUTE = OpProperties(_ELEMENTWISE, 1)
    SIGN = OpProperties(_ELEMENTWISE, 1)
    RINT = OpProperties(_ELEMENTWISE, 1)
    FLOOR = OpProperties(_ELEMENTWISE, 1)
    SQRT = OpProperties(_ELEMENTWISE, 1, cycles=5)
    EXP = OpProperties(_ELEMENTWISE, 1, cycles=8)
    EXPM1 = OpProperties(_ELEMENTWISE, 1, cycles=12)
    LOG = OpProperties(_ELEMENTWISE, 1, cycles=12)
    LOG2 = OpProperties(_ELEMENTWISE, 1, cycles=14)
    LOG10 = OpProperties(_ELEMENTWISE, 1, cycles=14)
    LOG1P = OpProperties(_ELEMENTWISE, 1, cycles=16)
    TANH = OpProperties(_ELEMENTWISE, 1, cycles=8)
    SIN = OpProperties(_ELEMENTWISE, 1, cycles=12)
    COS = OpProperties(_ELEMENTWISE, 1, cycles=12)
    ARCTAN = OpProperties(_ELEMENTWISE, 1, cycles=14)
    ERF = OpProperties(_ELEMENTWISE, 1, cycles=25)
    ERFC = OpProperties(_ELEMENTWISE, 1, cycles=25)

    def __init__(self, properties: OpProperties) -> None:
        # The properties are cached as attributes, because `value` is too slow to read per node.
        self.properties = properties
        self.is_source = properties.category is _SOURCE
        self.is_input = properties.category is _INPUT
        self.is_elementwise = properties.category is _ELEMENTWISE
        self.is_reduction = properties.category is _REDUCTION
        self.is_write = properties.category is _WRITE

    __hash__ = object.__hash__  # `Enum.__hash__` is a Python function

    def __repr__(self) -> str:
        return f"Op.{self.name}"
