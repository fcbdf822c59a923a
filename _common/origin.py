"""The Python module that defines a function or a class."""

from types import FunctionType, ModuleType

_CORE_PACKAGES = ("bprop.modules.", "bprop.machines.", "bprop.trainers.", "bprop._common.")


def get_module_name(obj: object) -> str:
    """Return the name of the Python module that defines `obj`, or of `obj` if it is a module."""
    if isinstance(obj, FunctionType):  # `functools.wraps` overwrites `__module__`
        return str(obj.__globals__.get("__name__"))
    return str(getattr(obj, "__name__" if isinstance(obj, ModuleType) else "__module__", None))


def is_builtin(obj: object) -> bool:
    """Return whether a function or a class is built in, as opposed to user-defined."""
    return f"{get_module_name(obj)}.".startswith(_CORE_PACKAGES)
