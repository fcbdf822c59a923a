"""Guards. A guard records one value that traced code reads, and detects a change of that value."""

import builtins
import contextlib
import functools
import keyword
import random
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, MappingProxyType
from typing import Any

import numpy as np

from .._common.tree import iter_leaves
from ..modules import Module
from ..modules.snapshot import open_attribute
from ..modules.variables import Variable

#: The value of a variable, attribute or key that does not exist.
ABSENT = object()
MUTABLE_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, list, set, deque)
_FROZENDICT = getattr(builtins, "frozendict", tuple)  # new in Python 3.15
CONTAINERS: tuple[Any, ...] = (*MUTABLE_CONTAINERS, tuple, frozenset, _FROZENDICT)
ARRAYS = (np.ndarray, np.memmap)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MAX_COPIED_BYTES = 4096  # a larger array is guarded by a checksum
_MAX_INLINED_ITEMS = 64
_CHECKSUM_CHUNK_SIZE = 1 << 14


@dataclass(frozen=True, eq=False, slots=True)
class Slot:
    """The attribute `name` of `module`."""

    module: Module
    name: str

    @property
    def key(self) -> tuple[int, str]:
        return id(self.module), self.name


@dataclass(eq=False, slots=True)
class Guard:
    """Fails if `read()` is no longer the initial object, or with `by_value` no longer equals it.

    `restore(expected)` writes the initial value back, to undo a side effect of tracing.
    """

    read: Callable[[], object]
    restore: Callable[[object], object] | None = None
    by_value: bool = False
    path: str = ""  # the access path, such as "Dropout.rate"
    location: str = ""  # the user code that reads the value, such as "layers.py, line 12"
    slot: Slot | None = None  # the module attribute that contains the value
    expected: Any = None
    #: A faster form of the check: a Python expression with `{}` fields, then their operands.
    condition: tuple[Any, ...] | None = None

    def __post_init__(self) -> None:
        self.expected = self.read()

    def has_changed(self) -> bool:
        return self.read() != self.expected if self.by_value else self.read() is not self.expected


def guard_item[Key](mapping: Mapping[Key, object], key: Key) -> Guard:
    """Guard the identity of `mapping[key]`, or the absence of `key`."""

    def restore_value(value: object) -> None:
        if isinstance(mapping, dict) and value is ABSENT:
            del mapping[key]
        elif isinstance(mapping, dict):
            mapping[key] = value

    guard = Guard(functools.partial(mapping.get, key, ABSENT), restore_value)
    if guard.expected is ABSENT:
        guard.condition = "{} not in {}", key, mapping
    elif type(mapping) in (dict, MappingProxyType):
        guard.condition = "{}[{}] is {}", mapping, key, guard.expected
    return guard


def guard_attribute(owner: object, name: str) -> Guard:
    """Guard the identity of an attribute that is not in a `__dict__`, such as a slot."""

    def restore_value(value: object) -> None:
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)

    guard = Guard(functools.partial(getattr, owner, name, ABSENT), restore_value)
    if guard.expected is not ABSENT and name.isidentifier() and not keyword.iskeyword(name):
        guard.condition = f"{{}}.{name} is {{}}", owner, guard.expected
    return guard


def guard_cell(cell: CellType) -> Guard:
    """Guard the identity of a variable of an enclosing function."""

    def read_value() -> object:
        with contextlib.suppress(ValueError):  # the variable is unbound
            return cell.cell_contents
        return ABSENT

    guard = Guard(read_value, functools.partial(setattr, cell, "cell_contents"))
    if guard.expected is not ABSENT:
        guard.condition = "{}.cell_contents is {}", cell, guard.expected
    return guard


def guard_identities(list_objects: Callable[[], list[object]]) -> Guard:
    """Guard the identities of the objects that `list_objects` returns."""
    # The default argument keeps the objects alive, so that their ids are not reused.
    return Guard(lambda _=list_objects(): [*map(id, list_objects())], by_value=True)  # noqa: B008


def guard_container(container: Any, base: Any) -> Guard:
    """Guard the elements of `container`, using only the methods of its built-in class `base`."""
    is_mapping = issubclass(base, dict)
    elements = list(base.items(container) if is_mapping else base.__iter__(container))

    def read_value() -> object:
        values = base.values(container) if is_mapping else ()
        return [*map(id, base.__iter__(container)), *map(id, values)]

    def restore_value(_: object) -> None:
        base.clear(container)
        (base.extend if base in (list, deque) else base.update)(container, elements)

    guard = Guard(read_value, restore_value, by_value=True)
    if type(container) is list and len(elements) <= _MAX_INLINED_ITEMS:
        checks = "".join(f" and {{0}}[{i}] is {{{i + 1}}}" for i in range(len(elements)))
        guard.condition = f"len({{0}}) == {len(elements)}{checks}", container, *elements
    return guard


def guard_array(array: np.ndarray) -> Guard:
    """Guard the shape, the dtype and the elements of `array`."""
    if array.nbytes > _MAX_COPIED_BYTES:
        return Guard(lambda: (_compute_checksum(array), array.shape, array.dtype), by_value=True)

    def restore_value(expected: Any) -> None:
        data, shape, dtype = expected
        if (shape, dtype) == (array.shape, array.dtype) and array.flags.writeable:
            array[...] = np.frombuffer(data, dtype).reshape(shape)

    guard = Guard(lambda: (array.tobytes(), array.shape, array.dtype), restore_value, by_value=True)
    template = "{0}.tobytes() == {1} and {0}.shape == {2} and {0}.dtype is {3}"
    guard.condition = template, array, *guard.expected
    return guard


def guard_generator(generator: Any) -> Guard:
    """Guard the state of a random generator whose class is in GENERATORS."""

    def read_value() -> object:
        if isinstance(generator, random.Random):
            return generator.getstate()
        if isinstance(generator, np.random.Generator):
            return _make_comparable(generator.bit_generator.state)
        return _make_comparable(generator.get_state(legacy=False))

    return Guard(read_value, by_value=True)


def _compute_checksum(array: np.ndarray) -> int:
    if array.flags.c_contiguous:
        return zlib.crc32(array.reshape(-1).view(np.uint8).data)
    checksum = 0
    for start in range(0, array.size, _CHECKSUM_CHUNK_SIZE):
        checksum = zlib.crc32(array.flat[start : start + _CHECKSUM_CHUNK_SIZE].tobytes(), checksum)
    return checksum


def _make_comparable(state: object) -> object:
    if isinstance(state, dict):
        return [_make_comparable(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def guard_members(module: Module) -> Iterator[Guard]:
    """Guard the attributes of `module` that hold children or variables."""
    for name, value in getattr(module, "__dict__", {}).items():
        leaves = iter_leaves(value, open_attribute)
        if any(isinstance(leaf, Module | Variable) for _, leaf in leaves):
            guards = [guard_item(vars(module), name)]
            if type(value) in MUTABLE_CONTAINERS:
                guards.append(guard_container(value, type(value)))
            for guard in guards:
                guard.path, guard.slot = f"{type(module).__name__}.{name}", Slot(module, name)
                yield guard
