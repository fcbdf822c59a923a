"""CPU and thread counts, and limits that stop BLAS's threads from competing with bprop's."""

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from . import cgroups

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

#: The environment variables that limit a new process's threads. The last is for Apple's
#: Accelerate, which threadpoolctl cannot detect.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_MAX_THREADS = 4
_MAX_PENDING_RESULTS_PER_THREAD = 4

_read_cpu_limit = functools.cache(cgroups.read_cpu_limit)


class _SingleThreadLimit:
    """A reference-counted context manager that limits BLAS to one thread.

    BLAS's limit is global to the process, so the first entry sets it and the last exit restores it.
    """

    def __init__(self) -> None:
        self._exit_stack = contextlib.ExitStack()
        self._reset()
        if hasattr(os, "register_at_fork"):  # the threads that hold the limit are not in a child
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.reference_count, self._lock = 0, threading.RLock()
        self._exit_stack.close()

    def __enter__(self) -> None:
        with self._lock:
            if not self.reference_count:
                self._exit_stack.enter_context(_get_blas_controller().limit(limits=1))
            self.reference_count += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self.reference_count = max(0, self.reference_count - 1)
            if not self.reference_count:
                self._exit_stack.close()


#: Within `with one_thread:`, BLAS and bprop each use a single thread.
one_thread = _SingleThreadLimit()


def limit_blas_threads(n_weights: int) -> contextlib.AbstractContextManager[None]:
    """Limit BLAS to one thread for a numpy pass between the compiled steps of a large network.

    After a call, BLAS's threads spin for about 0.1 s, on the CPUs that the engine's threads need.
    """
    return one_thread if n_weights > 20_000 else contextlib.nullcontext()


def get_cpu_count() -> int:
    """Return the number of CPUs that this process's affinity mask and cgroup quota allow."""
    return int(min(os.process_cpu_count() or 1, _read_cpu_limit()))


def get_thread_limit() -> int:
    """Return the maximum thread count. It follows BLAS's, so OMP_NUM_THREADS limits bprop too."""
    if one_thread.reference_count:
        return 1
    limits = [library.num_threads for library in _get_blas_controller().lib_controllers]
    if not limits:
        settings = [os.environ.get(name, "") for name in THREAD_VARIABLES]
        limits = [int(setting) for setting in settings if setting.isdecimal()]
    return max(1, min([_MAX_THREADS, get_cpu_count(), *limits]))


def map_on_threads[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item]
) -> Iterator[Output]:
    """Yield `function(item)` for each item, in order, computed on a pool that replaces BLAS's.

    BLAS would parallelise only the matrix products, and synchronise its threads after each one.
    """
    from concurrent.futures import ThreadPoolExecutor

    thread_count = get_thread_limit()
    if thread_count == 1:
        yield from map(function, items)
        return
    chunk_size = thread_count * _MAX_PENDING_RESULTS_PER_THREAD
    with ThreadPoolExecutor(thread_count) as pool:
        for chunk in itertools.batched(items, chunk_size, strict=False):
            with one_thread:
                results = list(pool.map(function, chunk))
            yield from results
            results.clear()


def _get_blas_controller() -> ThreadpoolController:
    return _find_blas_libraries(len(sys.modules))


@functools.lru_cache(1)
def _find_blas_libraries(loaded_module_count: int) -> ThreadpoolController:
    """Find the loaded BLAS libraries. The slow search is cached by `loaded_module_count`."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
