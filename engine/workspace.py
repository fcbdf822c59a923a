"""A workspace: a compiled program together with the memory that one running instance needs."""

import ctypes
import functools
import threading
import time
from collections.abc import Sequence

import numpy as np

from .generate.copies import PREFETCH_DISTANCE
from .generate.driver import JOB_WORD, WORK_QUEUE_SIZE
from .graph import RandomCall
from .ops import Constant
from .optimise.allocator import BufferSlot
from .optimise.kernels import CALL_TABLE, EXTERNAL_BUFFERS, WORK_QUEUE
from .program import Program


class Workspace:
    """Owns a program's arena, frame and work queue.

    `external_buffers` are the arrays that the program accesses in place: the data tables, followed
    by the variables of a single-step program.
    """

    def __init__(
        self,
        program: Program,
        constants: Sequence[Constant],
        external_buffers: Sequence[np.ndarray],
    ) -> None:
        self.format_listing = functools.partial(program.format_listing, constants)
        self.program, self.dtype = program, program.dtype
        storage = np.zeros(program.arena_size + 64, np.uint8)
        self._arena = storage[-storage.ctypes.data % 64 :]  # aligned to a cache line
        supplied_constants = zip(program.constant_slots, constants, strict=True)
        for slot, value in (*supplied_constants, *program.internal_constants):
            if slot is not None:
                self.get_view(slot)[...] = value
        self._work_queue = np.zeros(WORK_QUEUE_SIZE, np.int64)
        self._row_indices = np.zeros(0, np.uint32)
        self.frame = np.zeros(EXTERNAL_BUFFERS + len(external_buffers), np.int64)
        self.frame[CALL_TABLE] = program.call_table.ctypes.data
        self.frame[WORK_QUEUE] = self._work_queue.ctypes.data
        # These references keep the arrays alive while the frame holds their addresses.
        self._external_buffers = list(external_buffers)
        for index, array in enumerate(external_buffers):
            self.bind_buffer(index, array)
        self.addresses = [ctypes.c_void_p(a.ctypes.data) for a in (self._arena, self.frame)]

    def bind_buffer(self, index: int, array: np.ndarray) -> None:
        """Replace the external buffer at `index` with `array`."""
        if not self.can_bind(index, array):
            raise ValueError(
                f"external buffer {index} must be a C-contiguous {self.dtype} array of shape "
                f"{self._external_buffers[index].shape}, not {array.dtype} of shape {array.shape}"
            )
        self._external_buffers[index] = array
        self.frame[EXTERNAL_BUFFERS + index] = array.ctypes.data

    def can_bind(self, index: int, array: np.ndarray) -> bool:
        """Whether the program can use `array` in place as the external buffer at `index`."""
        is_compatible = (
            array.dtype == self.dtype and array.flags.c_contiguous and array.flags.aligned
        )
        return is_compatible and array.shape == self._external_buffers[index].shape

    def get_view(self, slot: BufferSlot) -> np.ndarray:
        """Return a view of the arena at `slot`."""
        return np.ndarray(slot.shape, self.dtype, self._arena, slot.allocation.start, slot.strides)

    def store_row_indices(self, rows: np.ndarray) -> int:
        """Copy the indices `rows` to a buffer, and return its address.

        The buffer is padded, because a block of steps or a prefetch reads past the last index.
        """
        size = rows.size + self.program.block_length + PREFETCH_DISTANCE
        if len(self._row_indices) < size:
            self._row_indices = np.zeros(size, np.uint32)
        self._row_indices[: rows.size].reshape(rows.shape)[...] = rows
        return self._row_indices.ctypes.data

    def run_program(self, thread_count: int, *args: int) -> float:
        """Run the program on `thread_count` threads."""
        starts = [256 * index // thread_count for index in range(1, thread_count)]
        workers = [threading.Thread(target=self._run_worker, args=[start]) for start in starts]
        self._work_queue[:] = 0
        try:
            for worker in workers:
                worker.start()
            return self.program.run(*self.addresses, *args)
        finally:
            self._work_queue[JOB_WORD] = -1  # stops the workers, also after KeyboardInterrupt
            for worker in workers:
                if worker.ident:
                    worker.join()

    def generate_samples(self, rng: np.random.Generator, calls: Sequence[RandomCall]) -> np.ndarray:
        """Make the `calls` on `rng`, and return the samples as one array of the program's dtype."""
        max_uniform = 1 - float(np.finfo(self.dtype).epsneg)  # keeps log(1 - u) finite
        samples = []
        for method, size, dtype in calls:
            sample = getattr(rng, method)(size, dtype)
            is_rounded = method == "random" and dtype != self.dtype
            samples.append(np.minimum(sample, max_uniform, out=sample) if is_rounded else sample)
        if len(samples) == 1:
            return samples[0].astype(self.dtype, copy=False)
        return np.concatenate([[], *samples], dtype=self.dtype)

    def _run_worker(self, start: int) -> None:
        while self.program.run_worker(*self.addresses, start) >= 0:
            time.sleep(0)
