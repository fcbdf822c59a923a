"""Choosing a reduction's register tile: the block of results whose accumulators are in registers.

Each loaded value serves a whole row or column of the tile, so a larger tile needs fewer loads per
multiplication. It also takes longer to compile, especially if it leaves a remainder.
"""

import itertools
import math

from ..index_maps import memoise
from ..optimise.kernels import Kernel

_L1_CACHE_VECTORS = 500  # a tile that reads more vectors than this limit overflows the L1 cache


@memoise
def choose_register_tile(
    kernel: Kernel, inner_axis: int, lanes: int, register_count: int, cycles_per_line: float
) -> list[int]:
    """Return the tile's size along each result axis; along the vector axis, in vectors.

    `inner_axis` is the result's contiguous axis.
    """
    factors, n_axes = kernel.operands[: kernel.factor_count], len(kernel.shape)
    sizes = [*kernel.shape, *kernel.reduction_shape]
    sizes[kernel.vector_axis] = -(-sizes[kernel.vector_axis] // lanes)
    counts, reduction_length = sizes[:n_axes], math.prod(sizes[n_axes:])
    is_horizontal = kernel.vector_axis >= n_axes

    # Tile the inner axis and, for each factor, the longest axis along which it is broadcast.
    axes = {inner_axis} if n_axes else set()
    for factor in factors:
        broadcast_axes = [axis for axis in range(n_axes) if not factor.strides[axis]]
        axes |= set(sorted(broadcast_axes, key=lambda axis: (counts[axis], axis))[-1:])
    if len(axes) == 1:
        axes |= set([axis for axis in range(n_axes) if axis not in axes][-1:])

    def estimate_cost(tile: list[int]) -> float:
        tiles = [-(-count // size) for count, size in zip(counts, tile, strict=True)]
        loads_per_tile, loads, stall_cycles = [], 0, 0.0
        for factor in factors:
            is_strided = [bool(stride) for stride in factor.strides[:n_axes]]
            loads_per_tile.append(math.prod(itertools.compress(tile, is_strided)))
            count = math.prod(
                axis_count if strided else tile_count
                for axis_count, tile_count, strided in zip(counts, tiles, is_strided, strict=True)
            )
            exceeds_l1_cache = (
                factor.strides[kernel.vector_axis]
                and loads_per_tile[-1] * reduction_length > _L1_CACHE_VECTORS
            )
            loads += count
            stall_cycles += count * (0.6 if exceeds_l1_cache else 0.125)
        accumulator_count = math.prod(tile)
        resident_loads = min(loads_per_tile) if len(factors) > 1 else 0
        if accumulator_count + resident_loads + 2 > register_count:
            return math.inf
        cycles = reduction_length * (max(math.prod(counts), loads) / 2 + stall_cycles)
        cycles += math.prod(tiles) * (25 if is_horizontal else 8)
        remainder_count = sum(count % size > 0 for count, size in zip(counts, tile, strict=True))
        line_count = (3 + 1.5 * len(kernel.body)) * accumulator_count + 4 * sum(loads_per_tile)
        return cycles + cycles_per_line * line_count * 1.7**remainder_count

    max_sizes = [min(counts[axis], 16) if axis in axes else 1 for axis in range(n_axes)]
    if is_horizontal and n_axes:
        max_sizes[inner_axis] = min(max_sizes[inner_axis], lanes)
    candidates: list[list[int]] = [[]]
    for limit in max_sizes:
        candidates = [
            [*tile, size]
            for tile in candidates
            for size in range(1, min(limit, register_count // math.prod(tile)) + 1)
        ]
    return min(candidates, key=estimate_cost)
