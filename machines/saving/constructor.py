"""Call a module's constructor during `load`, in bounded memory and without side effects."""

import contextlib
import copy
import inspect
import math
import random
import sys
import tracemalloc
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from ..._common.memory import get_memory_limit
from ..._common.origin import is_builtin
from ..._common.savable import get_state, set_state
from ..._common.tree import TreeNode, iter_leaves, open_container
from ...modules import Module, State
from ...modules.construction import iter_values, open_saved
from ...modules.opaque import get_closure
from ...modules.snapshot import Snapshot
from .arrays import ArraySource, get_allocation_limit


class IncompatibleFileError(Exception):
    """A file is intact, but cannot be loaded by this program. The message gives the reason."""


class ModuleFactory:
    """Constructs the modules of one file, within the allocation limit for that file's arrays."""

    def __init__(self, source: ArraySource, version: int) -> None:
        self._available_bytes = self._allocation_limit = get_allocation_limit(source.byte_count)
        self._axis_lengths = {length for shape in source.shapes for length in shape}
        self._version = version

    def construct_module(
        self, cls: type, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Module:
        """Return `cls(*args, **kwargs)`, or raise an `IncompatibleFileError`."""
        arguments = [*args, *kwargs.values()]
        leaves = [leaf for _, leaf in iter_leaves(arguments, _open_unless_state)]
        try:
            with contextlib.ExitStack() as stack:
                if is_builtin(cls):  # a built-in constructor modifies only its generator
                    generators = [leaf for leaf in leaves if isinstance(leaf, np.random.Generator)]
                    stack.enter_context(Snapshot(generators=generators).rollback_on_exit())
                else:  # version 3 stores containers as they were before the constructor ran
                    modified = leaves if self._version > 2 else arguments
                    stack.enter_context(_preserve_arguments(modified))
                    stack.enter_context(_preserve_globals(cls))
                if self._may_exceed_limit(leaves):
                    # The file size does not bound a user-defined constructor's temporary arrays.
                    temporary_bytes = 0 if is_builtin(cls) else get_memory_limit()
                    stack.enter_context(self._limit_memory(temporary_bytes))
                return cls(*args, **kwargs)
        except MemoryError as error:
            raise IncompatibleFileError(
                f"constructing the saved {cls.__name__} requires more memory than the allocation "
                f"limit of {self._allocation_limit:,} bytes"
            ) from error
        except Exception as error:
            raise IncompatibleFileError(
                f"{cls.__name__} rejected its saved arguments ({error}); was the class edited?"
            ) from error

    def _may_exceed_limit(self, arguments: list[object]) -> bool:
        """Return whether the integer arguments, read as sizes, could exceed the limit."""
        if any(isinstance(argument, np.ndarray) for argument in arguments):
            return True
        sizes = [max(1, int(size)) for size in arguments if isinstance(size, int | np.integer)]
        # A size may be squared.
        unverified = [size for size in sizes if size not in self._axis_lengths]
        log_bytes = sum(map(math.log, [8, *sizes, max(unverified, default=1)]))
        return log_bytes > math.log(max(1, self._available_bytes))

    @contextlib.contextmanager
    def _limit_memory(self, temporary_bytes: float) -> Iterator[None]:
        """Raise `MemoryError` at the first call or return after the block exceeds the limit.

        numpy usually allocates an array in one call and fills it in another, so the pages are
        never touched. Memory that the block retains is deducted from the limit.
        """
        with contextlib.ExitStack() as stack:
            if not tracemalloc.is_tracing():
                tracemalloc.start()
                stack.callback(tracemalloc.stop)
            limit = tracemalloc.get_traced_memory()[0] + self._available_bytes

            def check_memory(frame: FrameType, event: str, argument: object) -> None:
                if tracemalloc.get_traced_memory()[0] > limit + temporary_bytes:
                    raise MemoryError

            if sys.getprofile() is None:  # a running profiler must not be replaced
                stack.callback(sys.setprofile, None)
                sys.setprofile(check_memory)
            yield
            self._available_bytes = limit - tracemalloc.get_traced_memory()[0]
        if self._available_bytes < 0:
            raise MemoryError


def _open_unless_state(value: object) -> TreeNode | None:
    return None if isinstance(value, State) else open_container(value)


@contextlib.contextmanager
def _preserve_arguments(arguments: list[object]) -> Iterator[None]:
    """Undo the constructor's changes to `arguments`, since the saved values include the changes."""
    values = [value for _, value in iter_values(arguments, open_saved)]
    states = [(obj, get_state(obj)) for obj in values if isinstance(obj, Module | State)]
    containers = [(obj, copy.copy(obj)) for obj in values if isinstance(obj, list | dict)]
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    arrays += [obj.x for obj in values if isinstance(obj, State) and obj._x is not None]
    generators = [value for value in values if isinstance(value, np.random.Generator)]
    with Snapshot(arrays=arrays, generators=generators).rollback_on_exit():
        yield
    for obj, state in states:
        set_state(obj, state)
    for container, contents in containers:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(contents)


@contextlib.contextmanager
def _preserve_globals(cls: type) -> Iterator[None]:
    """Restore the random states that a user-defined constructor can reach, and class counters."""
    classes = [base for base in cls.__mro__[:-1] if not is_builtin(base)]
    reachable = [value for base in classes for value in list_reachable_values(base)]
    with contextlib.ExitStack() as stack:
        for value in [np.random, random, *reachable]:
            if isinstance(value, np.random.Generator):
                stack.enter_context(Snapshot(generators=[value]).rollback_on_exit())
            elif value is np.random or isinstance(value, np.random.RandomState):
                stack.callback(value.set_state, value.get_state(legacy=False))
            elif value is random or type(value) is random.Random:
                stack.callback(value.setstate, value.getstate())
        counters = [(base, *item) for base in classes for item in vars(base).items()]
        yield
    for base, name, value in counters:
        if isinstance(value, int | float) and vars(base).get(name) is not value:
            setattr(base, name, value)


def list_reachable_values(cls: type) -> list[Any]:
    """Return the attributes of `cls`, and its constructor's globals, defaults and closure."""
    values = list(vars(cls).values())
    constructor = inspect.unwrap(cls.__init__)
    if inspect.isfunction(constructor):
        values += constructor.__globals__.values()
        values += constructor.__defaults__ or ()
        values += (constructor.__kwdefaults__ or {}).values()
        values += get_closure(constructor).values()
    return values
