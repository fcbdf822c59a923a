"""Conversion of objects to a tree of JSON values and arrays. docs/file-format.md lists the nodes.

The serialiser rejects whatever `load` would not reproduce. It runs no constructor: it checks opaque
attributes against the record described in modules/construction.py.
"""

import functools
import inspect
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ..._common.origin import is_builtin
from ..._common.savable import Savable, get_schema, get_state
from ..._common.tree import Attribute, Path, format_path
from ...modules import Buffer, Module, Param, State
from ...modules.construction import (
    ARGUMENTS,
    MAPPING_TYPES,
    SEQUENCE_TYPES,
    ModuleGraph,
    get_saved_attributes,
    is_named_tuple,
)
from ...modules.opaque import PRIMITIVE_TYPES, REDUCER_KEY, is_stored
from . import values
from .arrays import ArrayWriter, Node, is_storable
from .identity import identify_value

type Tree = Node | bool | int | float | str | None

_NODE_KEYS = {cls: key for key, cls in (SEQUENCE_TYPES | MAPPING_TYPES).items()}
_ADVICE = (
    "a file stores numbers, strings, dates, enums, arrays, lists, dictionaries, numpy Generators, "
    "states, modules and encoders; a module's other attributes must be set by its constructor and "
    "remain unchanged"
)


def get_saved_name(code: Any) -> str:
    """Return the name of a class or function in a file. It omits the Python module's path."""
    name = getattr(code, "__dict__", {}).get("_saved_name", code.__name__)
    return f"bprop.{name}" if is_builtin(code) else name


@dataclass(eq=False)
class _Origin:
    """A module whose constructor `load` will run, which creates the values nested in the module."""

    module: Module

    @functools.cached_property
    def graph(self) -> ModuleGraph:
        return ModuleGraph(self.module)


class _Location(NamedTuple):
    """The location of a value: a label for error messages, and a path relative to `origin`."""

    label: str
    origin: _Origin | None = None
    path: Path = ()

    def get_child(self, key: Hashable) -> _Location:
        return _Location(self.label + format_path((key,)), self.origin, (*self.path, key))

    def get_recorded(self) -> int | tuple[str, list[str]] | None:
        """Return the recorded value that the origin's constructor assigned to this location."""
        record = self.origin and self.origin.module._construction
        return record.get(format_path(self.path)) if record else None

    def create_error(self, value: object, reason: str) -> ValueError:
        return ValueError(
            f"cannot save {self.label}, which is a {type(value).__name__}: {reason}; {_ADVICE}"
        )


class Serialiser:
    """Builds trees, and collects the arrays and the code that they refer to."""

    def __init__(self) -> None:
        self.arrays = ArrayWriter()
        self._code: dict[str, object] = {}  # the classes and functions that the trees name
        # The nodes of shareable objects, keyed by id.
        self._nodes: dict[int, tuple[int, Node, object]] = {}
        # The labels of children, which are first visited as arguments.
        self._labels: dict[int, str] = {}
        self._incomplete: set[int] = set()  # objects that `load` creates only after their contents
        # The locations of objects that `load` restores in place.
        self._locations: dict[int, _Location] = {}
        self._references: list[tuple[object, _Location, Path, object]] = []

    def serialise_contents(self, contents: Mapping[str, object]) -> dict[str, Tree]:
        """Return a tree for each named object. Raise `ValueError` if an object would not load."""
        trees = {name: self._serialise(value, _Location(name)) for name, value in contents.items()}
        for opaque, location, path, target in self._references:
            actual = self._locations.get(id(target))
            is_supplied = not path or path[0] == ARGUMENTS
            if not is_supplied and (actual and actual[1:]) != (location.origin, path):
                reason = f"it uses `self{format_path(path)}`, which is shared with another module"
                raise location.create_error(opaque, reason)
        return trees

    def _serialise(self, value: Any, location: _Location) -> Tree:
        if type(value) in PRIMITIVE_TYPES:
            return value
        if id(value) in self._incomplete:
            raise location.create_error(value, "the module is its own constructor's argument")
        if id(value) in self._nodes:
            index, node, _ = self._nodes[id(value)]
            node["number"] = index
            return {"same": index}
        location = location._replace(label=self._labels.get(id(value), location.label))
        return (
            self._serialise_constant(value, location)
            or self._serialise_collection(value, location)
            or self._serialise_object(value, location)
            or self._serialise_code(value, location)
            or self._serialise_opaque(value, location)
        )

    def _serialise_items(self, items: Iterable[object], location: _Location) -> list[Tree]:
        return [
            self._serialise(item, location.get_child(index)) for index, item in enumerate(items)
        ]

    def _serialise_constant(self, value: Any, location: _Location) -> Node | None:
        location = _Location(location.label)
        if isinstance(value, Enum):
            is_member = value.name in type(value).__members__  # false for a union of flags
            key = self._serialise(value.name if is_member else value.value, location)
            return {"enum": key} | self._refer_to(type(value))
        if values.is_sentinel(value):
            return {"sentinel": True} | self._refer_to(value)
        if isinstance(value, np.generic):
            return {"scalar": self._serialise(np.asarray(value), location)}
        if isinstance(value, np.dtype) and value.kind not in "VT":
            return {"dtype": value.str}
        if isinstance(value, type) and value in np.sctypeDict.values():
            return {"type": np.dtype(value).char}
        if encoded := values.encode_value(value):
            return {"value": encoded[0], "fields": self._serialise_items(encoded[1], location)}
        return None

    def _serialise_collection(self, value: Any, location: _Location) -> Node | None:
        if is_named_tuple(value):
            items = self._serialise_items(value, location)
            return {"namedtuple": items} | self._refer_to(type(value))
        if type(value) in (np.ndarray, np.memmap):
            if value.dtype.kind not in "OT":
                return self.arrays.get_node(value) if is_storable(value.dtype) else None
            node = self._create_shared_node(value)
            self._incomplete.add(id(value))
            node["objects"] = {"list": self._serialise_items(value.ravel().tolist(), location)}
            self._incomplete.remove(id(value))
            node["shape"] = value.shape
            return node
        node_key = _NODE_KEYS.get(type(value))
        is_mapping = node_key in MAPPING_TYPES
        if not node_key or (is_mapping and location.origin and not all(map(_is_key, value))):
            return None
        node = self._create_shared_node(value) if isinstance(value, list | dict | deque) else {}
        if isinstance(value, deque):
            node["maxlen"] = value.maxlen
        if isinstance(value, Mapping):
            key_location = _Location(f"a key of {location.label}")
            node[node_key] = [
                [
                    self._serialise(key, key_location),
                    self._serialise(item, location.get_child(key)),
                ]
                for key, item in value.items()
            ]
        else:
            node[node_key] = self._serialise_items(value, location)
        return node

    def _serialise_object(self, value: object, location: _Location) -> Node | None:
        if isinstance(value, np.random.Generator):
            if type(value.bit_generator).__name__ not in values.BIT_GENERATORS:
                return None
            node = self._create_shared_node(value)
            state = value.bit_generator.state
            node["generator"] = self._serialise(state, _Location(location.label))
            return node
        if not isinstance(value, Savable) or isinstance(value, list | tuple | dict | set):
            return None
        node = self._create_shared_node(value)
        if isinstance(value, State):
            node |= self._serialise_state(value, location)
            if is_builtin(type(value)):
                return node
        elif isinstance(value, Module):
            node["class"] = self._register_code(type(value))
            location = self._serialise_constructor_call(value, node, location)
        else:
            node["class"] = self._register_code(type(value))
            location = _Location(location.label)
        pairs = [
            [key, self._serialise(item, location.get_child(Attribute(key)))]
            for key, item in get_saved_attributes(value).items()
        ]
        node["attributes"] = {"dict": pairs}
        return node

    def _serialise_state(self, state: State, location: _Location) -> Node:
        if not self._is_constructed_here(state, location) and not is_builtin(type(state)):
            raise location.create_error(state, "no constructor creates this state's attributes")
        fields, location = get_state(state), _Location(location.label)
        if isinstance(state, Param | Buffer):
            node_key = "param" if isinstance(state, Param) else "buffer"
            return {
                node_key: self._serialise(fields["x"], location),
                "start": self._serialise(fields["initial_x"], location),
                "frozen": bool(fields["frozen"]),
            }
        mode = fields["mode"]
        return {
            "state": self._serialise((fields["x"], fields["dx"], fields["ddx"]), location),
            "mode": self._serialise((mode.training, mode.rng, mode.dtype), location),
        }

    def _serialise_constructor_call(
        self, module: Module, node: Node, location: _Location
    ) -> _Location:
        """Add the constructor arguments to `node`, and return the attributes' parent location."""
        for path, child in module.named_children().items():
            self._labels.setdefault(id(child), f"{location.label}.{path}")
        label = f"the arguments of {location.label}"
        if self._is_constructed_here(module, location):
            arguments_location = location.get_child(ARGUMENTS)._replace(label=label)
        else:
            if location.origin and location.origin.module._construction:
                node["rebuild"] = True
            self._incomplete.add(id(module))
            arguments_location = _Location(label)
            location = _Location(location.label, _Origin(module))
        _check_constructible(module, location)
        node["arguments"] = self._serialise(module._arguments, arguments_location)
        self._incomplete.discard(id(module))
        return location

    def _is_constructed_here(self, value: Module | State, location: _Location) -> bool:
        """Return whether `load` will find an object like `value` at `location`, and restore it."""
        match location.get_recorded():
            case name, keys if name == type(value).__name__:
                if get_saved_attributes(value).keys() >= set(keys):
                    self._locations[id(value)] = location
                    return True
        return False

    def _serialise_code(self, value: Any, location: _Location) -> Node | None:
        is_code = inspect.isroutine(value) or isinstance(value, type | np.ufunc)
        owner = getattr(value, "__self__", None)  # a method's name does not identify its object
        is_named = hasattr(value, "__name__") and (owner is None or inspect.ismodule(owner))
        if not (is_code and is_named):
            return None
        # A function in an attribute is saved by name only if `load` needs it as an argument anyway.
        if location.origin and not any(value is code for code in self._code.values()):
            return None
        return {"code": self._register_code(value)}

    def _serialise_opaque(self, value: object, location: _Location) -> Node:
        """Return a node for a value that the constructor will create again."""
        checksum = location.get_recorded()
        if location.origin is None or not isinstance(checksum, int):
            raise location.create_error(value, "no constructor is known to reproduce the value")
        try:
            contents = location.origin.graph.inspect_opaque(value)
        except Exception as error:
            raise location.create_error(value, f"inspection failed ({error})") from error
        if contents.checksum != checksum:
            raise location.create_error(value, "the value has changed since construction")
        self._references += [(value, location, *reference) for reference in contents.references]
        node = self._create_shared_node(value)
        node["made"] = location.label
        # The constructor may choose the parts at random, so the file stores or identifies them.
        parts = [(path, part) for path, part in contents.parts if REDUCER_KEY not in path]
        node["numbers"] = [
            [path, self._serialise(number, _Location(location.label))]
            for path, number in parts
            if is_stored(number)
        ]
        node["names"] = [
            [path, *identify_value(part)]
            for path, part in parts
            if not (path and (is_stored(part) or type(part) in (str, tuple, dict)))
        ]
        return node

    def _create_shared_node(self, value: object) -> Node:
        """Return an empty node, which receives a "number" if `value` is visited again."""
        node: Node = {}
        self._nodes[id(value)] = len(self._nodes), node, value
        return node

    def _refer_to(self, code: object) -> Node:
        """Return a reference to an enum, named tuple or sentinel, which `load` can look up."""
        return {"of": self._register_code(code), "module": code.__module__}

    def _register_code(self, code: object) -> str:
        name = get_saved_name(code)
        if self._code.setdefault(name, code) is not code:
            raise ValueError(
                f"cannot save two different classes or functions named {name}, because a file "
                "identifies definitions by name; use unique names"
            )
        return name


def _check_constructible(module: Module, location: _Location) -> None:
    """Raise unless the recorded arguments fit the constructor, and no attribute was deleted."""
    try:
        module.arguments()
    except TypeError as error:
        raise location.create_error(module, "the constructor arguments are unknown") from error
    if isinstance(recorded := location.get_recorded(), tuple):
        deleted = [key for key in recorded[1] if key not in get_saved_attributes(module)]
    else:
        owner = next(cls for cls in type(module).__mro__ if "__init__" in vars(cls))
        declared = get_schema(owner).attribute_by_key.values() if is_builtin(owner) else ()
        deleted = [name for name in declared if not hasattr(module, name)]
    if deleted:
        raise ValueError(
            f"cannot save {location.label}.{deleted[0]}: the attribute was deleted, and the "
            "constructor would recreate the attribute; assign None instead"
        )


def _is_key(key: object) -> bool:
    """Return whether a file can store the dictionary key `key`."""
    if isinstance(key, tuple):
        return all(map(_is_key, key))
    is_object = isinstance(key, Enum | np.generic | np.dtype | State | Module)
    is_value = values.is_sentinel(key) or values.encode_value(key) is not None
    return type(key) in PRIMITIVE_TYPES or is_object or is_value
