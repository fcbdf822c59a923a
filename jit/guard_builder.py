"""The traversal from some root objects to every value that their code can read.

An access whose receiver the bytecode shows, such as `self.rate` or `np.log`, applies to that object
alone. An object *escapes* when code uses it as a value, for example as an argument or an item.
Every attribute name with an unknown receiver applies to all escaped objects.

The traversal accepts constants, arrays, containers, the library callables of purity.py, and Python
functions, classes and instances that refer only to such values. Other values raise `Unreplayable`.
"""

import enum
import functools
import inspect
import os
import types
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np

from ..modules import Buffer, Module, Param, State
from ..modules.variables import Variable
from . import guards, purity
from .bytecode import INSPECTED, Access, Scope, summarise_code
from .guard_collector import AccessPath, GuardCollector, Names
from .guards import ABSENT, Guard, Slot

_STATE_CLASSES = (State, Variable, Param, Buffer)
# These methods of Module find their results by reflection.
_MEMBER_QUERIES = {"named_buffers", "named_children", "named_modules", "named_params", "params"}


class _NewInstance:
    """A placeholder for the instances of a class that the traced code constructs."""


@dataclass(eq=False, slots=True)
class _Owner:
    """An object with attributes: an instance, a class, a function or a Python module."""

    obj: Any
    source: AccessPath
    namespace: Mapping[str, Any]
    classes: tuple[type, ...]  # the classes in which an attribute is also looked up
    attributes: set[str]  # the names in `namespace` and in `classes`
    loaded: set[Names] = field(default_factory=set)
    has_escaped: bool = False

    def make_slot(self, name: str) -> Slot | None:
        return Slot(self.obj, name) if isinstance(self.obj, Module) else None


class GuardBuilder(GuardCollector):
    """Collects the guards for a call of `methods` on `roots`; see `GuardSet`."""

    def __init__(
        self, roots: Collection[object], methods: Iterable[str], variables: Collection[Variable]
    ) -> None:
        super().__init__(variables)
        self.namespaces: list[Mapping[str, object]] = []  # namespaces guarded against new keys
        self.has_user_code = False
        self._owners: dict[int, _Owner] = {}
        self._class_namespaces: dict[type, Mapping[str, Any]] = {}
        self._traversed: set[tuple[object, _Owner | None]] = set()  # (function, receiver)
        self._stored_names: set[str] = set()
        self._probed_names: set[str] = set()
        methods = list(methods)
        # The names with unknown receivers, and their locations. Calling a module runs its fprop.
        self._free_names = {name: "" for name in ("fprop", *methods) if name in vars(Module)}
        self._numpy_function_names: set[str] = set()

        for root in roots:
            self._visit(root, AccessPath(type(root).__name__), ())
            if owner := self._owners.get(id(root)):
                for name in sorted(owner.attributes.intersection(methods)):
                    self._load(owner, (name,))
        while self._drain_queue():
            pass
        self._guard_new_attributes()
        self._exclude_from_scratch()
        if "__str__" in self._free_names:
            guard = Guard(np.get_printoptions, by_value=True)
            self._add_guard(guard, AccessPath("np.get_printoptions()", self._free_names["__str__"]))

    def _drain_queue(self) -> bool:
        """Visit the queued values and apply the free names. Return whether to iterate again."""
        while self._queue:
            self._visit(*self._queue.popleft())
        progress = self._measure_progress()
        if "base" in self._free_names:
            self._visit_array_bases()
        for owner in [owner for owner in self._owners.values() if owner.has_escaped]:
            for name in sorted(self._select_names(owner)):
                self._load(owner, (name,), self._free_names.get(name, ""))
        return bool(self._queue) or self._measure_progress() != progress

    def _measure_progress(self) -> tuple[int, int]:
        escaped_count = sum(owner.has_escaped for owner in self._owners.values())
        return len(self._free_names), escaped_count + self.has_user_code

    def _add_free_names(self, names: Iterable[str], location: str) -> None:
        for name in names:
            if not self._free_names.get(name):
                self._free_names[name] = location

    def _visit(self, value: Any, source: AccessPath, names: Names) -> None:
        """Guard what code reads by loading `names` from `value`. With no names, it escapes."""
        cls = type(value)
        if not isinstance(value, type | types.ModuleType):
            self._add_free_names(names, source.location)
        if value is ABSENT or purity.is_constant(value):
            return
        if isinstance(value, type):
            self._visit_class(value, source, names)
        elif cls is types.ModuleType:
            self._access(self._get_owner(value, source, vars(value)), names, source.location)
        elif cls is types.FunctionType and not purity.is_external(value):
            self._visit_function(value, source, None)
        elif callable(value) and not purity.has_traversable_members(cls):
            self._visit_library_callable(value, source, names)
        elif (parts := purity.unwrap(value)) is not None:
            self._queue += [(part, source, ()) for part in parts]
        elif names == (INSPECTED,) and _is_class_tuple(value):
            self._queue += [(item, source, names) for item in value]
        else:
            if self._mark_visited(value, source) or cls is tuple:
                self._visit_contents(value, source)
            if cls not in (*_STATE_CLASSES, *guards.GENERATORS, *guards.ARRAYS, *guards.CONTAINERS):
                self._access(self._get_instance_owner(value, source), names, source.location)

    def _visit_library_callable(self, value: Any, source: AccessPath, names: Names) -> None:
        if purity.is_pure(value):
            if names != (INSPECTED,):
                self._add_free_names(purity.list_implicit_names(value), source.location)
            if isinstance(value, np.ufunc):
                self._numpy_function_names.add(value.__name__)
        elif (parts := purity.unwrap(value)) is not None:
            self._mark_visited(value, source)
            self._queue += [(part, source, ()) for part in parts]
        else:
            raise source.make_error(value, "the callable is not known to be pure")

    def _visit_class(self, cls: type, source: AccessPath, names: Names) -> None:
        if purity.is_external(cls):
            if names != (INSPECTED,):
                self._visit_library_callable(cls, source, names)
            return
        if cls in _STATE_CLASSES:
            return
        classes = self._list_classes(cls, cls, source)
        if names == (INSPECTED,):
            return
        owner = self._get_owner(cls, source.restart(cls.__name__), {}, classes)
        if issubclass(cls, enum.Enum):
            self._queue += [(member, owner.source, ()) for member in cls.__members__.values()]
        elif not names and not owner.has_escaped:  # code may construct instances
            instance = self._get_owner(_NewInstance(), owner.source, {}, classes)
            self._access(instance, (), source.location)
            for name in sorted(instance.attributes & purity.CONSTRUCTION_METHODS):
                if name != "__new__" or not purity.is_declared_stateless(cls):
                    self._load(instance, (name,))
        self._access(owner, names, source.location)

    def _list_classes(self, value: object, cls: type, source: AccessPath) -> tuple[type, ...]:
        """Return the bases of `cls` whose members must be traversed, and guard their namespaces."""
        if not purity.is_transparent(type(cls)):
            raise source.make_error(value, f"the class has the metaclass {type(cls).__name__}")
        classes = []
        for base in cls.__mro__[:-1]:
            if base in self._class_namespaces or purity.has_traversable_members(base):
                classes += [] if base in _STATE_CLASSES else [base]
            elif not (purity.is_transparent(base) or purity.is_declared_stateless(cls)):
                raise source.make_error(value)
        for base in classes:
            if base not in self._class_namespaces:
                self._class_namespaces[base] = vars(base)
                self.namespaces.append(vars(base))
                if not purity.is_declared_stateless(base):
                    self._add_guard(
                        guards.guard_attribute(base, "__mro__"), AccessPath(base.__name__)
                    )
        return tuple(classes)

    def _get_owner(
        self, obj: object, source: AccessPath, namespace: Any, classes: tuple[type, ...] = ()
    ) -> _Owner:
        if id(obj) not in self._owners:
            attributes = set(namespace).union(*map(vars, classes))
            self._owners[id(obj)] = _Owner(obj, source, namespace, classes, attributes)
        return self._owners[id(obj)]

    def _get_instance_owner(self, instance: Any, source: AccessPath) -> _Owner:
        if id(instance) in self._owners:
            return self._owners[id(instance)]
        cls = type(instance)
        if isinstance(instance, Module):
            source = source.restart(cls.__name__)
        elif not source.holder and not purity.is_declared_stateless(cls):
            source = source._replace(holder=source.describe(instance))
        classes = self._list_classes(instance, cls, source)
        self.is_arithmetic &= purity.is_frozen_dataclass(cls)
        namespace = object.__getattribute__(instance, "__dict__") if cls.__dictoffset__ else {}
        owner = self._get_owner(instance, source, namespace, classes)
        owner_source = source.restart(source.path)
        if cls.__dictoffset__:
            self.namespaces.append(namespace)
            self._add_guard(guards.guard_attribute(instance, "__dict__"), owner_source)
        self._add_guard(guards.guard_attribute(instance, "__class__"), owner_source)
        # Built-in bases and attribute hooks pass the instance to code that no access names.
        hooks = owner.attributes & purity.ATTRIBUTE_HOOKS
        hooks -= purity.STORE_HOOKS if purity.is_frozen_dataclass(cls) else set()
        owner.has_escaped = bool(hooks) or isinstance(instance, (*guards.CONTAINERS, enum.Enum))
        if isinstance(instance, enum.Enum):
            self._load(owner, ("_value_",))
        return owner

    def _access(self, owner: _Owner, names: Names, location: str = "") -> None:
        """Load the chain `names` from `owner`. If `names` is empty, `owner` escapes."""
        if names and names[0] != INSPECTED:
            self._load(owner, names, location)
        elif not owner.has_escaped:
            owner.has_escaped = True
            if type(owner.obj) in (types.ModuleType, types.FunctionType):
                self.namespaces += [] if purity.is_external(owner.obj) else [owner.namespace]

    def _select_names(self, owner: _Owner) -> set[str]:
        """Return the attributes of an escaped object that code can read, by name or implicitly."""
        obj, free_names = owner.obj, self._free_names.keys()
        if type(obj) is types.ModuleType:  # `dir` includes the submodules that load on demand
            return free_names & set(dir(obj)) | {"__getattr__"} & owner.namespace.keys()
        names = free_names & owner.attributes | free_names & {"__class__"}
        if purity.is_namespace(obj) and free_names & {"__eq__", "__repr__"}:
            return names | owner.namespace.keys()
        if not (is_module := isinstance(obj, Module)):
            names |= purity.ARRAY_ATTRIBUTES & owner.namespace.keys()
        # Stateless code calls no special method of a stateless module.
        if self.has_user_code or not (is_module and purity.is_declared_stateless(type(obj))):
            for cls in owner.classes:
                names.update(purity.list_implicit_members(cls, self._numpy_function_names))
        return names & {"__class_getitem__", *free_names} if isinstance(obj, type) else names

    def _load(self, owner: _Owner, names: Names, location: str = "") -> None:
        """Guard the attribute `names[0]` of `owner` in every namespace that can supply it."""
        if names in owner.loaded:
            return
        owner.loaded.add(names)
        obj, name, rest = owner.obj, names[0], names[1:]
        source = owner.source.restart(f"{owner.source.path}.{name}", location)
        if name == "__class__" and owner.classes:
            self._queue.append((owner.classes[0], source, rest))
        if type(obj) is types.ModuleType and name not in owner.namespace:
            self._load_missing(owner, names, source)
        if name in _MEMBER_QUERIES and isinstance(obj, Module) and name not in owner.namespace:
            self._visit_members(functools.partial(_list_module_members, obj), source)
        has_method = False
        for cls in owner.classes:
            if name in (members := self._class_namespaces[cls]):
                member_source = source.restart(f"{cls.__name__}.{name}")
                member = self._read_item(members, name, member_source, cls)
                has_method |= type(member) is types.FunctionType
                is_reflective = cls is Module and (name[:2] == "__" or name in _MEMBER_QUERIES)
                is_opaque = is_reflective and purity.is_declared_stateless(member)
                if not (is_opaque or _is_bound_copy(owner.namespace.get(name), member)):
                    self._bind(member, owner, member_source, names)
        # The length of the namespace guards against the shadowing of a method.
        if name in owner.namespace or not (has_method or isinstance(obj, type | _NewInstance)):
            source = AccessPath(source.path, source.location, owner.make_slot(name), source.holder)
            value = self._read_item(owner.namespace, name, source)
            if name != "__getattr__" or not purity.is_external(obj):
                self._queue.append((value, source, rest))

    def _load_missing(self, owner: _Owner, names: Names, source: AccessPath) -> None:
        """Handle a name that a Python module does not define yet."""
        if "__getattr__" in owner.namespace and not purity.is_external(owner.obj):
            self._add_free_names(names[1:], source.location)
            self._load(owner, ("__getattr__",), source.location)
        # `hasattr` triggers the lazy import.
        elif hasattr(owner.obj, names[0]) and names[0] not in owner.namespace:
            self._queue.append((getattr(owner.obj, names[0]), source, names[1:]))

    def _bind(self, member: Any, owner: _Owner, source: AccessPath, names: Names) -> None:
        """Visit a class attribute as the descriptor protocol binds it to `owner`."""
        if isinstance(member, staticmethod) or not hasattr(type(member), "__get__"):
            self._queue.append((member, source, names[1:]))
            return
        self._add_free_names(names[1:], source.location)
        receiver = None if isinstance(owner.obj, type) else owner
        if isinstance(member, types.MemberDescriptorType):
            if (
                receiver
                and type(owner.obj) is not _NewInstance
                and member.__objclass__ is not Module
            ):
                value = self._add_guard(guards.guard_attribute(owner.obj, names[0]), source)
                self._queue.append((value, source, names[1:]))
            return
        if isinstance(member, classmethod):
            cls = owner.classes[0]
            receiver = self._get_owner(cls, source.restart(cls.__name__), {}, owner.classes)
        parts = None if callable(member) else purity.unwrap(member)
        for part in [member] if parts is None else filter(None, parts):
            if type(part) is types.FunctionType and not purity.is_external(part):
                self._visit_function(part, source, receiver)
            else:  # any other descriptor gets the instance as an argument
                self._access(receiver or owner, ())
                self._queue.append((part, source, ()))

    def _visit_function(self, function: Any, source: AccessPath, receiver: _Owner | None) -> None:
        """Traverse a Python function. `receiver` is its first argument, if that is known."""
        if (function, receiver) in self._traversed:
            return
        self._traversed.add((function, receiver))
        is_first_visit = self._mark_visited(function, source)
        is_trusted = purity.is_declared_stateless(function)
        if is_trusted and "__wrapped__" in vars(function):  # the checks around fprop and bprop
            self._bind_wrapped(function.__wrapped__, source, receiver)
            return
        code = function.__code__
        summary = summarise_code(code)
        file_name = "" if is_trusted else os.path.basename(code.co_filename)
        if not is_trusted:
            source = source.restart(function.__qualname__.rpartition("<locals>.")[2])
            for construct, line in purity.find_unsupported_constructs(summary):
                source = source.restart(source.path, f"{file_name}, line {line}")
                raise source.make_error(function, f"the function uses {construct}")
        if is_first_visit and not is_trusted:
            self.has_user_code = True
            self.is_arithmetic &= not summary.has_nonlocal_stores
            self._stored_names |= summary.stored_attributes
            self._probed_names |= summary.probed_attributes
            self._access(self._get_owner(function, source, vars(function)), ())
            self._add_guard(guards.guard_attribute(function, "__code__"), source)
            for name in "__defaults__", "__kwdefaults__":
                if defaults := getattr(function, name):
                    self._add_guard(guards.guard_attribute(function, name), source)
                    self._queue.append((defaults, source.extend(f".{name}"), ()))
        for access in summary.accesses:
            location = file_name and f"{file_name}, line {access.line}"
            if access.scope in (Scope.GLOBAL, Scope.CLOSURE):
                if is_first_visit:
                    self._load_variable(function, access, source.restart(access.names[0], location))
            elif access.scope is Scope.RECEIVER and receiver:
                self._add_free_names(access.names[1:], location)
                self._access(receiver, access.names, location)
            elif not (is_trusted and access.scope is Scope.IMPLICIT):
                self._add_free_names(access.names, location)

    def _bind_wrapped(self, function: object, source: AccessPath, receiver: _Owner | None) -> None:
        if receiver:
            self._bind(function, receiver, source, ("__wrapped__",))
        else:
            self._queue.append((function, source, ()))

    def _load_variable(self, function: Any, access: Access, source: AccessPath) -> None:
        """Guard a global, a builtin or a closure variable of `function`."""
        name, rest = access.names[0], access.names[1:]
        if access.scope is Scope.CLOSURE:
            if access.names == ("__class__", INSPECTED):  # an implicit argument of `super()`
                return
            cell = function.__closure__[function.__code__.co_freevars.index(name)]
            value = self._add_guard(guards.guard_cell(cell), source)
        elif purity.is_declared_stateless(function):
            value = function.__globals__.get(name, ABSENT)
            if value is ABSENT or value is np or value is State:
                return
            if not purity.is_helper(value := self._read_item(function.__globals__, name, source)):
                return
        elif (value := self._read_item(function.__globals__, name, source)) is ABSENT:
            value = self._read_item(function.__builtins__, name, source)
        self._queue.append((value, source, rest))

    def _guard_new_attributes(self) -> None:
        """Guard the absence of the attributes that code may assign."""
        for owner in self._owners.values():
            namespaces = [] if type(owner.obj) is _NewInstance else [owner.namespace]
            if owner.classes and not purity.is_declared_stateless(owner.classes[0]):
                namespaces.append(self._class_namespaces[owner.classes[0]])
            for namespace in namespaces if owner.namespace is not vars(np) else ():
                for name in sorted(self._stored_names - namespace.keys()):
                    slot = owner.make_slot(name) if namespace is owner.namespace else None
                    source = AccessPath(f"{owner.source.path}.{name}", slot=slot)
                    self._read_item(namespace, name, source)

    def _exclude_from_scratch(self) -> None:
        """Reject scratch attributes whose old values are observable although tracing masks them."""
        for slot, error in self._view_errors:
            if slot is None or slot.name not in self._stored_names - self._probed_names:
                raise error
            self.deferred_errors.append((slot, error))
        for guard in self.guards:
            if guard.slot and guard.slot.name in self._probed_names:
                guard.slot = None
        for guard in self._state_generators:
            if guard.slot and guard.slot.name not in self._stored_names:
                guard.slot = None


def _list_module_members(module: Module) -> list[object]:
    queries = Module.named_modules, Module.named_params, Module.named_buffers
    return [member for query in queries for member in query(module).values()]


def _is_class_tuple(value: object) -> TypeGuard[tuple[type, ...]]:
    return type(value) is tuple and all(isinstance(item, type) for item in value)


def _is_bound_copy(attribute: object, member: object) -> bool:
    """Return whether an instance attribute is a copy of the method `member`, as in a clone."""
    if type(attribute) is not types.MethodType or type(member) is not types.FunctionType:
        return False
    function: Any = inspect.unwrap(attribute.__func__)
    return getattr(function, "__code__", None) is getattr(
        inspect.unwrap(member), "__code__", ABSENT
    )
