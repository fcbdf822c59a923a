"""The `repr` of a module: a constructor call with its current settings."""

import inspect
import numbers
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from .._common.signatures import get_signature

_MAX_LINE_LENGTH = 70
_MAX_DISPLAYED_ITEMS = 8


def bind_current_arguments(
    module: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> inspect.BoundArguments:
    """Bind the constructor's arguments, with current values from attributes of the same name."""
    bound = get_signature(module.__init__).bind(*args, **kwargs)
    for name, parameter in bound.signature.parameters.items():
        initial = bound.arguments.get(name, parameter.default)
        current = getattr(module, name, initial)
        are_numbers = isinstance(current, numbers.Real) and isinstance(initial, numbers.Real)
        if are_numbers and current != initial:
            bound.arguments[name] = current
        elif parameter.kind is parameter.VAR_POSITIONAL and isinstance(current, list):
            bound.arguments[name] = tuple(current)
    return bound


def format_constructor_call(class_name: str, bound: inspect.BoundArguments) -> str:
    """Return text such as "Linear(4, 2)", on several lines if it is long. `rng` is omitted."""
    items = []
    for name, value in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            items += map(_format_argument, value)
        elif parameter.kind is parameter.VAR_KEYWORD:
            items += [f"{key}={_format_argument(item)}" for key, item in value.items()]
        elif name != "rng":
            has_default = parameter.default is not parameter.empty
            is_named = has_default or parameter.kind is parameter.KEYWORD_ONLY
            items.append((f"{name}=" if is_named else "") + _format_argument(value))
    line = ", ".join(items)
    if len(line) > _MAX_LINE_LENGTH or "\n" in line:
        line = "\n" + textwrap.indent("".join(f"{item},\n" for item in items), "    ")
    return f"{class_name}({line})"


def _format_argument(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"<array of shape {value.shape}>"
    if isinstance(value, list | tuple) and len(value) > _MAX_DISPLAYED_ITEMS:
        return f"<{len(value)} items>"
    return repr(value.item() if isinstance(value, np.generic) else value)
