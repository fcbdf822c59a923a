"""Kernels: loop nests over arrays in memory. They are hashable, so equal kernels compile once.

A `Kernel` holds the strides of its operands, and a `KernelCall` adds their addresses.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ..index_maps import Shape
from ..ops import Op

#: The base index of an array in the memory arena. Any other base index refers to the frame.
ARENA = -1
#: The frame is an array of pointers: to the step's row indices and random samples, to the call
#: table, and to the work queue of the threads. From `EXTERNAL_BUFFERS` on follow the data tables,
#: and then the variables of a single-step program.
ROW_INDICES, RANDOM_SAMPLES, CALL_TABLE, WORK_QUEUE, EXTERNAL_BUFFERS = range(5)


class Operand(NamedTuple):
    """An array that a kernel reads or writes."""

    strides: tuple[int, ...]  # byte stride of each loop axis
    indexed_axes: tuple[tuple[int, int], ...] = ()  # (size, stride) of each indexed axis
    is_padded: bool = True  # whether a store may write all lanes of the last vector
    base_index: int = ARENA


class Instruction(NamedTuple):
    """One instruction of a kernel's body. `args` are the indices of earlier instructions.

    LOAD reads the operand at the indices in `args`. WRITE and ADD_AT update the operand, and their
    `args` are a value and any indices. The operand of CHECK_FINITE is the flag to set.
    """

    op: Op
    args: tuple[int, ...] = ()
    operand_index: int = -1


class KernelKind(Enum):
    #: A map kernel runs the body for each element.
    MAP = auto()
    #: A copy kernel copies operand 0 to operand 1. Operand 2, if any, holds the row indices.
    COPY = auto()
    #: A reduction kernel reduces the product of `factor_count` operands, then runs the body.
    SUM = auto()
    MAX = auto()


class Kernel(NamedTuple):
    """A loop nest over `shape` and then `reduction_shape`, vectorised along `vector_axis`."""

    kind: KernelKind
    shape: Shape
    vector_axis: int
    operands: tuple[Operand, ...]
    body: tuple[Instruction, ...] = ()
    reduction_shape: Shape = ()
    factor_count: int = 0


@dataclass(eq=False, slots=True)
class Allocation:
    """A byte range, for the lifetime of one array and its in-place updates."""

    start: int
    size: int
    base_index: int = ARENA


class KernelCall(NamedTuple):
    kernel: Kernel
    allocations: tuple[Allocation | None, ...]  # per operand; None for the step's inputs
    offsets: tuple[int, ...]  # per operand, in bytes from its base pointer
    cycles: float
