"""The closed set of library functions and classes that compiled code may use.

The tables name the objects, and membership is tested by identity. A library is never imported to
build the set: code cannot hold a function of a library that has not been imported.
"""

import builtins
import collections
import copy
import enum
import functools
import operator
import pathlib
import reprlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._common.origin import get_module_name
from .._common.tree import get_attributes
from ..modules import Module
from .bytecode import FORMAT_METHODS, CodeSummary, Scope

#: The types of immutable values that refer to nothing mutable.
CONSTANTS: tuple[type, ...] = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(np.number, np.bool_, np.str_, np.dtype, np.finfo, np.iinfo, pathlib.PurePath),
    *map(type, (np.s_, np.r_, np.c_, np.mgrid, np.ogrid)),
    getattr(builtins, "sentinel", bool),  # new in Python 3.15
    type(vars(collections.namedtuple("Pair", "first"))["first"]),
)

# The code in these packages is declared to mutate no global and to call only pure libraries.
# For speed, the traversal does not check its use of libraries, or inspect its global data.
_STATELESS_PACKAGES = {"_common", "datasets", "engine", "machines", "modules", "trainers"}

# Attributes that expose frames, memory or files, or state that no guard covers.
_UNSAFE_ATTRIBUTES = {"ctypes", "ddx", "dump", "gi_frame", "mro", "spawn", "tb_frame", "tofile"}
_SAFE_SPECIAL_NAMES = {"__call__", "__class__", "__init__", "__name__", "__qualname__"}
_ITEM_METHODS = {"__contains__", "__delitem__", "__getitem__", "__len__", "__new__", "__setitem__"}
_STRING_FORMATTERS = {"format", "format_map"}  # replacement fields can read any attribute

STORE_HOOKS = {"__delattr__", "__setattr__"}  # in a frozen dataclass, these hooks only raise
ATTRIBUTE_HOOKS = {"__getattr__", "__getattribute__", *STORE_HOOKS}
CONSTRUCTION_METHODS = {"__del__", "__init__", "__new__", "__post_init__"}
_COPY_METHODS = ("__copy__", "__deepcopy__", "__getnewargs__", "__getnewargs_ex__", "__getstate__")
_COPY_METHODS += ("__reduce__", "__reduce_ex__", "__setstate__")
# Special methods that run only if the code formats, copies, constructs or defines something.
_CONDITIONAL_METHODS = {*FORMAT_METHODS, *_COPY_METHODS, *CONSTRUCTION_METHODS}
_CONDITIONAL_METHODS |= {"__annotate__", "__annotate_func__", "__dict__", "__init_subclass__"}
_CONDITIONAL_METHODS |= {
    "__doc__",
    "__replace__",
    "__set_name__",
    "__subclasshook__",
    "__weakref__",
}
# Ordinary methods that Python calls on a mapping or an enumeration, and numpy on an array-like.
_PROTOCOL_METHODS = {"get", "keys", "_missing_"}
ARRAY_ATTRIBUTES = {"dtype", "imag", "ndim", "real", "shape", "size"}
_ARRAY_METHODS = {name for name in dir(np.ndarray) if name[0] != "_"} - _UNSAFE_ATTRIBUTES

# By module, the callables whose results depend only on their arguments. "*" stands for the exports
# of a module that contains only mathematics, except _IMPURE_EXPORTS.
_PURE_CALLABLES = {
    "builtins": """abs all any bin bool bytes callable chr complex dict divmod enumerate filter
        float format frozendict frozenset hash int isinstance issubclass iter len list map max min
        next object ord pow range repr reversed round set slice sorted str sum super tuple type
        zip""",
    "collections": "OrderedDict defaultdict deque",
    "copy": "copy deepcopy",
    "functools": "partial reduce",
    "types": "SimpleNamespace",
    "numpy": """all allclose amax amin angle any append apply_along_axis apply_over_axes arange
        argmax argmin argpartition argsort argwhere around array array_equal array_equiv array_split
        asanyarray asarray asarray_chkfinite ascontiguousarray asfortranarray asmatrix astype
        atleast_1d atleast_2d atleast_3d average bartlett base_repr binary_repr bincount blackman
        block broadcast broadcast_arrays broadcast_shapes broadcast_to can_cast choose clip
        column_stack common_type compress concatenate convolve copy copyto corrcoef correlate
        count_nonzero cov cross cumprod cumsum cumulative_prod cumulative_sum delete diag
        diag_indices diag_indices_from diagflat diagonal diff digitize dot dsplit dstack dtype
        ediff1d einsum einsum_path empty empty_like errstate expand_dims extract eye fill_diagonal
        finfo fix flatnonzero flip fliplr flipud fromfunction fromiter full full_like geomspace
        gradient hamming hanning histogram histogram2d histogram_bin_edges histogramdd hsplit hstack
        i0 identity iinfo imag indices inner insert interp intersect1d isclose iscomplex
        iscomplexobj isdtype isfortran isin isneginf isposinf isreal isrealobj isscalar issubdtype
        iterable ix_ kaiser kron lexsort linspace logspace mask_indices matrix matrix_transpose max
        may_share_memory mean median meshgrid min min_scalar_type minmax moveaxis nan_to_num
        nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanpercentile
        nanprod nanquantile nanstd nansum nanvar ndarray ndenumerate ndim ndindex nditer nonzero
        ones ones_like outer packbits pad partition percentile piecewise place poly poly1d polyadd
        polyder polydiv polyfit polyint polymul polysub polyval prod promote_types ptp put
        put_along_axis putmask quantile ravel ravel_multi_index real real_if_close repeat require
        reshape resize result_type roll rollaxis roots rot90 round searchsorted select setdiff1d
        setxor1d shape shares_memory sinc size sort split squeeze stack std sum swapaxes take
        take_along_axis tensordot tile top_k trace transpose trapezoid tri tril tril_indices
        tril_indices_from trim_zeros triu triu_indices triu_indices_from union1d unique unique_all
        unique_counts unique_inverse unique_values unpackbits unravel_index unstack unwrap vander
        var vdot vsplit vstack where zeros zeros_like""",
    "numpy.lib.stride_tricks": "as_strided sliding_window_view",
} | dict.fromkeys(
    """cmath collections.abc itertools math math.integer numbers operator numpy.exceptions numpy.fft
    numpy.linalg numpy.polynomial numpy.polynomial.chebyshev numpy.polynomial.hermite
    numpy.polynomial.hermite_e numpy.polynomial.laguerre numpy.polynomial.legendre
    numpy.polynomial.polynomial scipy.linalg scipy.ndimage scipy.signal scipy.signal.windows
    scipy.special""".split(),  # noqa: SIM905
    "*",
)
_IMPURE_EXPORTS = {"attrgetter", "methodcaller", "errstate", "geterr", "seterr"}
_IMPURE_EXPORTS |= {"clarkson_woodruff_transform", "set_default_printstyle"}

# Base classes and metaclasses whose instances have no state besides their items and attributes.
_TRANSPARENT_CLASSES = {
    "abc": "ABC ABCMeta",
    "argparse": "Namespace _AttributeHolder",
    "builtins": "dict float frozendict frozenset int list object set str tuple type",
    "collections": "OrderedDict deque",
    "enum": "Enum EnumType Flag IntEnum IntFlag ReprEnum StrEnum",
    "pathlib": "PurePath PurePosixPath PureWindowsPath",
    "types": "SimpleNamespace",
    "typing": "Generic Protocol _ProtocolMeta",
}
_FILE_SYSTEM_CLASSES = (pathlib.Path, type(pathlib.Path()))  # these classes add I/O to PurePath
_IMMUTABLE_TYPE_FLAG = 1 << 8

_ERRSTATE_WRAPPER = np.errstate()(len).__code__
_REPR_WRAPPER = reprlib.recursive_repr()(repr).__code__  # wraps the `__repr__` of a dataclass
_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    classmethod: ("__func__",),
    enum.property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
    staticmethod: ("__func__",),
}


def is_external(obj: object) -> bool:
    """Return whether a function, class or module belongs to Python, numpy or SciPy.

    Such code is not traversed, so it causes a fallback unless it is in the closed set.
    """
    return _is_external_module(get_module_name(obj))


@functools.cache
def _is_external_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package in ("numpy", "scipy") or package in sys.stdlib_module_names


def is_declared_stateless(obj: object) -> bool:
    """Return whether a function, class or module is in a package of _STATELESS_PACKAGES."""
    if isinstance(obj, types.FunctionType):
        spec = obj.__globals__.get("__spec__")
    else:
        spec = getattr(sys.modules.get(get_module_name(obj)), "__spec__", None)
    root, _, name = getattr(spec, "name", "").partition(".")
    return root == "bprop" and name.partition(".")[0] in _STATELESS_PACKAGES


def is_helper(value: object) -> bool:
    """Return whether a global of stateless code is a function or class that must be traversed."""
    if isinstance(value, type) and issubclass(value, BaseException):
        return False
    is_code = isinstance(value, type | types.FunctionType | types.ModuleType)
    return is_code and (not is_external(value) or unwrap(value) is not None)


def is_constant(value: object) -> bool:
    """Return whether `value` is immutable, and has no method that reads anything mutable."""
    cls = type(value)
    return issubclass(cls, CONSTANTS) and not issubclass(cls, pathlib.Path) and is_external(cls)


def is_pure(obj: object) -> bool:
    """Return whether `obj` is a library callable whose result depends only on its arguments."""
    return _is_listed(obj, _PURE_CALLABLES) or (
        isinstance(obj, types.FunctionType) and obj.__code__ in _list_generated_methods()
    )


def is_transparent(cls: type) -> bool:
    """Return whether guards on items and attributes cover all state of the library class `cls`."""
    return (
        cls is type
        or _is_listed(cls, _TRANSPARENT_CLASSES)
        or (issubclass(cls, BaseException) and is_pure(cls))
    )


def has_traversable_members(cls: type) -> bool:
    """Return whether the members of `cls` are checked individually, when code accesses them."""
    # An immutable type is implemented in C.
    is_immutable = bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)
    return cls in _FILE_SYSTEM_CLASSES or not (is_immutable or is_external(cls))


def is_frozen_dataclass(cls: type) -> bool:
    return getattr(vars(cls).get("__dataclass_params__"), "frozen", False)


def is_namespace(obj: object) -> bool:
    """Return whether comparing or formatting `obj` reads all of its attributes."""
    namespace_class = getattr(sys.modules.get("argparse"), "Namespace", types.SimpleNamespace)
    return isinstance(obj, types.SimpleNamespace | namespace_class)


def list_implicit_names(function: object) -> tuple[str, ...]:
    """Return the conditional special methods that a pure `function` calls on its arguments."""
    if function in (str, repr, format, np.str_, operator.mod):
        return FORMAT_METHODS
    if function in (copy.copy, copy.deepcopy):
        return _COPY_METHODS
    if function in (operator.eq, operator.ne, operator.contains, np.array_equal):
        return ("__eq__",)
    return ("__class__",) if function is type else ()


def list_implicit_members(cls: type, ufunc_names: set[str]) -> list[str]:
    """Return the members of `cls` that Python or numpy may call although no code names them."""
    if cls in _FILE_SYSTEM_CLASSES:
        return []
    skipped = (
        _CONDITIONAL_METHODS | STORE_HOOKS if is_frozen_dataclass(cls) else _CONDITIONAL_METHODS
    )
    named = _PROTOCOL_METHODS
    if not issubclass(cls, Module):
        named = _ARRAY_METHODS.union(named, ufunc_names)
    return [
        name
        for name, member in vars(cls).items()
        if name in named or (name not in skipped and name[:2] == "__" == name[-2:])
        if callable(member) or hasattr(type(member), "__get__") or name.startswith("__array")
    ]


def find_unsupported_constructs(summary: CodeSummary) -> Iterator[tuple[str, int | None]]:
    """Yield each construct whose reads are not visible in the bytecode, with its line number."""
    yield from summary.unsupported
    for access in summary.accesses:
        is_variable = access.scope in (Scope.GLOBAL, Scope.CLOSURE)
        names = [] if access.scope is Scope.IMPLICIT else [*access.names[is_variable:]]
        for name in names:
            if name in _UNSAFE_ATTRIBUTES or (name[:2] == "__" and name not in _SAFE_SPECIAL_NAMES):
                yield f"`{name}`", access.line
        if _STRING_FORMATTERS.intersection(names[access.scope is Scope.RECEIVER :][-1:]):
            yield f"`{names[-1]}` on a string that is not a literal", access.line


def unwrap(obj: Any) -> list[object] | None:
    """Return the objects that a library wrapper delegates to, or None if `obj` is not one."""
    match obj:
        case types.MethodType():
            return [obj.__self__, obj.__func__]
        case types.BuiltinMethodType() | types.MethodWrapperType() if _is_safe_method(obj):
            return None if isinstance(obj.__self__, types.ModuleType | None) else [obj.__self__]
        case types.MethodDescriptorType() | types.WrapperDescriptorType() if _is_safe_method(obj):
            return [obj.__objclass__]
        case types.FunctionType() if obj.__code__ is _ERRSTATE_WRAPPER:
            cells = dict(zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True))
            modes = get_attributes(cells["self"].cell_contents).values()
            return None if "raise" in modes or "call" in modes else [vars(obj)["__wrapped__"]]
        case types.FunctionType() if obj.__code__ is _REPR_WRAPPER:
            return [vars(obj)["__wrapped__"]]
    names = _WRAPPER_ATTRIBUTES.get(type(obj))
    return None if names is None else [getattr(obj, name) for name in names]


def _is_safe_method(method: Any) -> bool:
    name = method.__name__
    if name.startswith("__"):
        return name in _ITEM_METHODS or name in FORMAT_METHODS or name in vars(operator)
    return name not in _UNSAFE_ATTRIBUTES | _STRING_FORMATTERS


def _is_listed(obj: object, table: dict[str, str]) -> bool:
    return any(
        id(obj) in _collect_objects(module_name, names)
        for module_name, names in table.items()
        if module_name in sys.modules
    )


@functools.cache
def _collect_objects(module_name: str, names: str) -> dict[int, object]:
    """Map id to object for `names` in `module_name`, plus ufuncs, scalar types and exceptions."""
    module = sys.modules[module_name]
    exports = getattr(module, "__all__", None) or [n for n in dir(module) if n[0] != "_"]
    selected = set(exports) - _IMPURE_EXPORTS if names == "*" else names.split()
    objects = [getattr(module, name, None) for name in selected]
    if names is _PURE_CALLABLES.get(module_name) and module in (builtins, np):
        objects += [
            obj
            for obj in vars(module).values()
            if isinstance(obj, np.ufunc)
            or (isinstance(obj, type) and issubclass(obj, (np.generic, BaseException)))
        ]
    return {id(obj): obj for obj in objects if callable(obj)}


@functools.cache
def _list_generated_methods() -> set[types.CodeType]:
    """Return the code of the methods that the standard library copies into a user's class."""
    classes = [collections.namedtuple("Pair", "first"), enum.Enum, enum.Flag, enum.IntEnum]
    for name in "__ge__", "__gt__", "__le__", "__lt__":
        classes.append(functools.total_ordering(type("Ordered", (), {name: None})))
    members = (member for cls in classes for member in vars(cls).values())
    functions = (getattr(member, "__func__", member) for member in members)
    return {function.__code__ for function in functions if isinstance(function, types.FunctionType)}
