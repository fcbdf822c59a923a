"""Conversion of trees back to objects.

A module is created by its constructor, and its saved attributes are then assigned to the result.
That restores tied weights, changed settings and running statistics, as well as the values that only
the constructor can create, such as functions. No file causes an import of user code.

Throughout, `constructed` is the value that a constructor put at the location of a tree. It is
reused where possible, because a closure that the constructor created may refer to it.
"""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

import numpy as np

from ..._common.origin import is_builtin
from ..._common.savable import Savable, get_current_key, set_state
from ..._common.tree import Children, get_subtree, iter_leaves, open_container, replace_subtrees
from ...modules import Buffer, Module, Param, State
from ...modules.construction import (
    MAPPING_TYPES,
    SEQUENCE_TYPES,
    get_saved_attributes,
    record_construction,
)
from ...modules.opaque import REDUCER_KEY, is_numeric, open_opaque
from ...modules.state import Array, Mode
from . import values
from .arrays import ArraySource, Node, are_identical
from .constructor import IncompatibleFileError, ModuleFactory
from .identity import identify_value, is_code, iter_alternatives
from .serialiser import Tree, get_saved_name

_MISSING = object()  # no constructor put a value at this location


class Deserialiser:
    """Builds objects from trees, with the built-in classes and the user's `classes`."""

    def __init__(self, source: ArraySource, classes: Iterable[object], version: int) -> None:
        self._source, self._version = source, version
        self._factory = ModuleFactory(source, version)
        self._arrays: dict[str, Array] = {}
        self._shared: dict[int, object] = {}  # keyed by the "number" of each node
        self._bound: dict[int, object] = {}  # by id, the objects that already represent a node
        self._patched_count = 0  # the number of opaque values in which a part was replaced
        self._classes = list(classes)
        self._module_classes: dict[type, None] = {}  # the user-defined classes constructed so far
        self._code = {get_saved_name(code): code for code in self._classes}

    def deserialise(self, tree: Tree, constructed: Any = _MISSING) -> Any:
        """Return the value of `tree`."""
        match tree:
            case {"same": number}:
                return self._shared[number]
            case {"made": _}:
                return self._bind(tree, self._restore_opaque(tree, constructed))
            case {"scalar": array}:
                return self.deserialise(array)[()]
            case {"dtype": name}:
                return np.dtype(name)
            case {"type": name}:
                return np.dtype(name).type
            case {"value": type_name, "fields": fields}:
                return self._decode_value(type_name, self._deserialise_items(fields))
            case {"enum": key}:
                cls = self._find_class(tree, Enum, constructed)
                return cls[key] if isinstance(key, str) else cls(self.deserialise(key))
            case {"sentinel": _, "of": name, "module": module_name}:
                defined = getattr(sys.modules.get(module_name), "__dict__", {}).get(name)
                for value in self._code.get(name), constructed, defined:
                    if values.is_sentinel(value) and get_saved_name(value) == name:
                        return value
                return self._find_code(name)
            case {"tuple": items}:
                return tuple(self._deserialise_items(items, constructed))
            case {"namedtuple": items}:
                cls = self._find_class(tree, tuple, constructed)
                return tuple.__new__(cls, self._deserialise_items(items, constructed))
            case {"objects": {"list": items}, "shape": shape}:
                elements = self._deserialise_items(items, constructed)
                return self._bind(tree, np.fromiter(elements, object).reshape(shape))
            case {"array": _}:
                return self._deserialise_array(tree, constructed)
            case {"code": name}:
                return self._find_code(name)
            case {"generator": state}:
                return self._bind(
                    tree, self._restore_generator(self.deserialise(state), constructed)
                )
            case {"param": _} | {"buffer": _} | {"state": _}:
                return self._deserialise_state(tree, constructed)
            case {"class": _}:
                return self._deserialise_object(tree, constructed)
            case dict():
                return self._deserialise_container(tree, constructed)
            case list():
                raise ValueError(f"expected a JSON object, got a list of length {len(tree)}")
        return tree

    def _deserialise_items(self, items: list[Tree], constructed: object = _MISSING) -> list[object]:
        children = _get_children(constructed)
        return [self.deserialise(item, children.get(i, _MISSING)) for i, item in enumerate(items)]

    def _deserialise_container(self, node: Node, constructed: object) -> object:
        if "frozendict" in node and "frozendict" not in MAPPING_TYPES:
            raise IncompatibleFileError("the file has a frozendict, which needs Python 3.15")
        [node_key] = node.keys() - {"number", "maxlen"}
        cls = (SEQUENCE_TYPES | MAPPING_TYPES)[node_key]
        if not issubclass(cls, list | dict | deque):  # `cls` is an immutable mapping
            return cls(self._deserialise_container({"dict": node[node_key]}, constructed))
        container: Any = deque(maxlen=node["maxlen"]) if cls is deque else cls()
        if "number" in node:  # bind the container first, because it may contain itself
            self._bind(node, container)
        if isinstance(container, dict):
            children = _get_children(constructed)
            for key_tree, tree in node[node_key]:
                key = self.deserialise(key_tree)
                container[key] = self.deserialise(tree, children.get(key, _MISSING))
        else:
            container.extend(self._deserialise_items(node[node_key], constructed))
        if (
            cls is not deque
            and self._is_reusable(constructed, cls)
            and _have_same_items(container, constructed)
        ):
            return self._bind(node, constructed)
        return container

    def _decode_value(self, type_name: str, fields: list[object]) -> object:
        try:
            return values.decode_value(type_name, fields)
        except ImportError as error:
            raise IncompatibleFileError(
                f"the file contains a {type_name}; run pip install pandas"
            ) from error

    def _deserialise_array(self, node: Node, constructed: Any) -> Array:
        name = node["array"]
        if name not in self._arrays:
            array = self._source.load_array(node, self._arrays)
            is_reusable = "view" not in node and self._is_reusable(constructed, np.ndarray)
            if is_reusable and are_identical(constructed, array):
                array = constructed
            self._arrays[name] = self._bind(node, array)
        return self._arrays[name]

    def _restore_generator(self, state: Node, constructed: Any) -> np.random.Generator:
        if state["bit_generator"] not in values.BIT_GENERATORS:
            raise ValueError(f"unknown bit generator {state['bit_generator']!r}")
        bit_generator = getattr(np.random, state["bit_generator"])()
        bit_generator.state = state
        is_reusable = self._is_reusable(constructed, np.random.Generator)
        if is_reusable and repr(constructed.bit_generator.state) == repr(bit_generator.state):
            return constructed
        return np.random.Generator(bit_generator)

    def _restore_opaque(self, node: Node, constructed: object) -> object:
        """Return `constructed`, or a copy with the saved code and numbers if they differ."""
        if constructed is _MISSING and "names" not in node:
            raise IncompatibleFileError(
                f"no constructor created {node['made']}; was the class edited?"
            )
        result, changes, nodes = constructed, {}, {}

        def open_once(value: object) -> Any:
            if id(value) not in nodes:
                nodes[id(value)] = open_opaque(value), value
            return nodes[id(value)][0]

        for path, *identity in node.get("names", ()):
            parent = open_once(get_subtree(result, path[:-1], open_once)) if path else None
            # A source edit may have removed the part.
            is_removed = path and not (parent and path[-1] in parent.children)
            if not is_removed and REDUCER_KEY not in path:
                current = get_subtree(result, path, open_once)
                saved = self._find_part(node["made"], current, *identity)
                if saved is not current:
                    result = replace_subtrees(result, {tuple(path): saved}, open_once)
        for path, tree in node.get("numbers", ()):
            current = get_subtree(result, path, open_once)
            saved = self.deserialise(tree, current)
            is_comparable = type(saved) is type(current) or (
                is_numeric(saved) and is_numeric(current)
            )
            if is_comparable and not are_identical(saved, current):
                changes[tuple(path)] = saved
        result = replace_subtrees(result, changes, open_once)
        self._patched_count += result is not constructed
        return result

    def _find_part(self, label: str, current: object, name: str, detail: str) -> object:
        """Return the value for which `identify_value` gave `name` and `detail`."""
        current_name, current_detail = identify_value(current)
        if (name, detail) == (current_name, current_detail):
            return current
        if name == identify_value(None)[0]:  # an edit may have added defaults or attributes
            return None if is_code(current) else current
        if detail.isdigit() and detail == current_detail:  # the same function, at another index
            return current
        alternatives = iter_alternatives(current, self._module_classes)
        candidates = [(identify_value(code), code) for code in (current, *self._classes)]
        candidates += [(identify_value(code), code) for code in alternatives]
        matches = [code for identity, code in candidates if identity == (name, detail)]
        matches += [code for code in self._classes if identify_value(code)[0] == name]
        original = getattr(sys.modules.get(detail), "__dict__", {}).get(name, current)
        is_beside_class = any(cls.__module__ == current_detail for cls in self._module_classes)
        # The source may have been edited or moved.
        if original is current or not is_code(original) or is_beside_class:
            matches += [code for identity, code in candidates if identity[0] == name]
        if not matches:
            found = "nothing" if current is _MISSING else current_name
            found += f" from {current_detail}, not {detail}" if found == name else ""
            raise IncompatibleFileError(
                f"{label} was saved with {name}, but its constructor now creates {found}; pass the "
                "saved function or class in `classes`, or assign that definition in the "
                "constructor"
            )
        return matches[0]

    def _deserialise_state(self, node: Node, constructed: Any) -> State:
        cls = Param if "param" in node else Buffer if "buffer" in node else State
        is_subclass = "attributes" in node and isinstance(constructed, cls)
        is_reusable = self._is_reusable(constructed, type(constructed) if is_subclass else cls)
        state = constructed if is_reusable else cls(0.0)
        if cls is State:
            x, dx, ddx = self.deserialise(node["state"], (state._x, state._dx, state._ddx))
            fields = {"x": x, "dx": dx, "ddx": ddx, "mode": Mode(*self.deserialise(node["mode"]))}
        else:
            fields = {"x": self._restore_variable_value(node[cls.__name__.lower()], state)}
            fields |= {"initial_x": self.deserialise(node["start"]), "dx": None, "ddx": None}
            fields |= {"frozen": node.get("frozen", False)}
        set_state(state, fields)
        return self._assign_attributes(node, state)

    def _restore_variable_value(self, node: Node, variable: Any) -> Array:
        """Return the saved `x`, in the variable's existing array unless it shares memory."""
        is_shared = "view" in node or node["array"] in self._arrays
        x = self.deserialise(node)
        variable.cast(x.dtype)
        if not is_shared and variable.x.shape == x.shape:
            variable.x = x
            x = self._arrays[node["array"]] = self._bind(node, variable.x)
        return x

    def _deserialise_object(self, node: Node, constructed: Any) -> object:
        cls = self._find_code(node["class"])
        if not (isinstance(cls, type) and issubclass(cls, Savable)) or issubclass(cls, State):
            raise ValueError(f"{node['class']} is not a subclass of Savable")
        if not issubclass(cls, Module):
            return self._assign_attributes(node, object.__new__(cls))
        if not is_builtin(cls):
            self._module_classes[cls] = None
        if "rebuild" not in node and self._is_reusable(constructed, cls):
            module = self._bind(node, constructed)
            module._arguments = self.deserialise(node["arguments"], module._arguments)
            return self._assign_attributes(node, module)
        module = self._factory.construct_module(cls, *self.deserialise(node["arguments"]))
        patched_count = self._patched_count
        self._assign_attributes(node, module)
        if (
            self._patched_count > patched_count
        ):  # a later `save` compares the attributes with this construction record
            record_construction(module)
        return module

    def _assign_attributes[Object: Savable](self, node: Node, obj: Object) -> Object:
        """Bind `obj` to `node`, and overwrite its attributes with the saved values."""
        self._bind(node, obj)
        if "attributes" not in node:
            return obj
        constructed, trees = get_saved_attributes(obj), dict(node["attributes"]["dict"])
        keys = {key: get_current_key(type(obj), key, self._version) for key in trees}
        for key in constructed.keys() - keys.values():
            leaves = iter_leaves(constructed[key], open_container)
            if any(isinstance(leaf, Param | Module) for _, leaf in leaves):
                raise IncompatibleFileError(
                    f"the file has no `{key}` for {type(obj).__name__}; was the class edited?"
                )
        state = {
            key: self.deserialise(tree, constructed.get(keys[key], _MISSING))
            for key, tree in trees.items()
        }
        set_state(obj, state, self._version)
        return obj

    def _is_reusable(self, constructed: object, cls: type) -> bool:
        return type(constructed) is cls and id(constructed) not in self._bound

    def _bind[Value](self, node: Node, value: Value) -> Value:
        """Record that `value` represents `node`, and return it."""
        if "number" in node:
            self._shared[node["number"]] = value
        self._bound[id(value)] = value
        return value

    def _find_code(self, name: str) -> object:
        if name in self._code:
            return self._code[name]
        if name.startswith("bprop."):
            for cls in _iter_builtin_classes():
                if get_saved_name(cls) == name:
                    return self._code.setdefault(name, cls)
            raise IncompatibleFileError(
                f"the file uses {name}, undefined in this version; upgrade bprop"
            )
        raise IncompatibleFileError(
            f"the file uses the user-defined {name}, and load never imports code; pass the "
            f"definition, as in load(path, classes=[{name}])"
        )

    def _find_class(self, node: Node, base: type, constructed: object) -> Any:
        """Find an enum or named tuple: in `classes`, from a constructor, or by its unique name."""
        name = node["of"]
        if name in self._code:
            candidates = [self._code[name]]
        elif isinstance(constructed, base) and get_saved_name(type(constructed)) == name:
            candidates = [type(constructed)]
        else:
            named = {cls for cls in _list_subclasses(base) if get_saved_name(cls) == name}
            candidates = [cls for cls in named if cls.__module__ == node["module"]]
        cls = candidates[0] if len(candidates) == 1 else self._find_code(name)
        is_subclass = isinstance(cls, type) and issubclass(cls, base)
        if not is_subclass or (base is tuple and not hasattr(cls, "_fields")):
            raise IncompatibleFileError(
                f"{name} no longer has the base class {base.__name__}; was the class edited?"
            )
        return cls


def _iter_builtin_classes() -> Iterator[type]:
    """Yield the built-in savable classes. Under lazy imports, some are not defined until then."""
    yield from filter(is_builtin, _list_subclasses(Savable))
    resolved: set[str] = set()
    while names := {name for name in list(sys.modules) if name.startswith("bprop.")} - resolved:
        resolved |= names
        for module in filter(is_builtin, map(sys.modules.get, names)):
            inspect.getmembers(module)  # resolves each lazy import
    yield from filter(is_builtin, _list_subclasses(Savable))


def _list_subclasses(cls: type) -> list[type]:
    """Return `cls` and all of its subclasses that the program has defined."""
    return [cls, *(sub for child in type.__subclasses__(cls) for sub in _list_subclasses(child))]


def _get_children(constructed: Any) -> Children:
    """Return the items of a container or an object array, by key or index."""
    if isinstance(constructed, np.ndarray):
        return dict(enumerate(constructed.flat)) if constructed.dtype == object else {}
    node = open_container(constructed)
    return node.children if node else {}


def _have_same_items(left: Any, right: Any) -> bool:
    """Return whether two containers have identical objects, or equal primitives and tuples."""

    def is_same_item(first: Any, second: Any) -> bool:
        if type(first) is type(second) is tuple:
            return _have_same_items(first, second)
        is_primitive = type(first) is type(second) and isinstance(
            first, int | float | str | np.generic
        )
        return first is second or (is_primitive and repr(first) == repr(second))

    if isinstance(left, dict):
        left, right = list(left.items()), list(right.items())
    return len(left) == len(right) and all(map(is_same_item, left, right, strict=True))
