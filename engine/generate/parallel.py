"""Partitioning a large kernel call among threads.

Each partition is a range of iterations of one loop. The partitions depend only on the shapes, and
any thread may run any of them, so results are independent of the thread count.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..optimise.kernels import Kernel, KernelCall, Operand

MAX_PARTITIONS = 4
_MIN_PARALLEL_CYCLES = 12_000  # below this cost per call, synchronisation overhead dominates


class Partition(NamedTuple):
    start: int  # index along the partitioned axis
    iteration_count: int
    has_remainder: bool  # whether the partition also runs the partial last tile


@dataclass
class ParallelLoop:
    """The partitioned loop. `iteration_count` and `has_remainder` name the kernel's arguments."""

    iteration_count: str
    has_remainder: str
    axis: int = -1
    size: int = 1
    tile: int = 1

    def list_partitions(self) -> list[Partition]:
        count, remainder = divmod(self.size, self.tile)
        partition_count = min(MAX_PARTITIONS, count)
        # Rounding up makes the last partition the smallest, since it also runs the partial tile.
        boundaries = [-(-count * index // partition_count) for index in range(partition_count + 1)]
        return [
            Partition(
                boundaries[i] * self.tile,
                boundaries[i + 1] - boundaries[i],
                remainder > 0 and i == partition_count - 1,
            )
            for i in range(partition_count)
        ]


def should_parallelise(call: KernelCall) -> bool:
    """Whether `call` reaches `_MIN_PARALLEL_CYCLES`, and partitions write disjoint elements."""
    if call.cycles < _MIN_PARALLEL_CYCLES:
        return False
    return not any(store.indexed_axes or 0 in store.strides for store in list_stores(call.kernel))


def list_stores(kernel: Kernel) -> list[Operand]:
    """Return the operands that the body of `kernel` writes."""
    writes = [instruction for instruction in kernel.body if instruction.op.is_write]
    return [kernel.operands[write.operand_index] for write in writes]
