"""Naming conventions for gradients, targets, learning rates, and forward and backward methods."""

import functools
import inspect
import re
from collections.abc import Callable, Hashable

import numpy as np

from ..._common.signatures import get_signature
from ..._common.tree import Path, format_path
from ..report import Argument, format_argument


def _compile_name_matcher(pattern: str) -> Callable[[Hashable], bool]:
    """Return a predicate that matches a name to `pattern`, ignoring case and underscores."""
    compiled = re.compile(pattern, re.IGNORECASE)
    return lambda name: bool(compiled.fullmatch(str(name).replace("_", "")))


_PREFIX = r"(d|g|grads?|gradients?|delta|nabla|d(l|e|j|c|loss|cost)d)"
_SUFFIX = r"(grads?|gradients?|delta)"

is_forward_name = _compile_name_matcher(
    r"(forward|fwd)(pass|prop|propagat(e|ion)|step)?|fprop|feedforward"
)
is_backward_name = _compile_name_matcher(
    r"(backwards?|bwd|back)(pass|prop|propagat(e|ion)|step)?|bprop"
)
is_function_name = _compile_name_matcher(r"call|fn?|func|function|activat(e|ion)|loss|cost|value")
is_derivative_name = _compile_name_matcher(r"grad|gradient|deriv|derivative|prime|df|delta")
is_upstream_name = _compile_name_matcher(r"d(y|z|a|out|output|l|loss)|g|.*(grad|upstream).*")
is_output_name = _compile_name_matcher(r"outputs?|out|y|a|activations?")
is_cache_name = _compile_name_matcher(r"caches?|ctx|memo")
is_learning_rate_name = _compile_name_matcher(r"lr|(learn|learning|l)rate|rate|eta|alpha|stepsize")
is_data_name = _compile_name_matcher(
    r".*(targets?|labels?|mask|truth)|y(true|real|onehot)|(running|moving).*"
)
is_weight_name = _compile_name_matcher(r"w\d*|b\d*|weight|bias")
is_possible_target_name = _compile_name_matcher(r"t|y|actual|expected")
has_gradient_affix = _compile_name_matcher(f"{_PREFIX}.*|.*{_SUFFIX}")
_is_prediction_name = _compile_name_matcher(r".*(pred|hat|logit|prob).*|p")
_is_parameter_container = _compile_name_matcher(r"params?|parameters?|data|values?")
_is_gradient_container = _compile_name_matcher(
    r"grads?|gradients?|d(params?|parameters?)|derivatives?"
)


@functools.lru_cache(maxsize=2**16)
def is_gradient_name(gradient: Hashable, name: Hashable) -> bool:
    """Return whether `gradient` is derived from `name`, as dW, grad_W and W_grad are from W."""
    stem = re.escape(str(name).replace("_", ""))
    return _compile_name_matcher(f"{_PREFIX}{stem}|{stem}{_SUFFIX}")(gradient)


def is_gradient_path(gradient: Path, path: Path, requires_marker: bool = True) -> bool:
    """Return whether the path `gradient` names the gradient of the array at `path`.

    Examples are grads['W'] for params['W'], W.grad for W.data, and layers[0].dW for layers[0].W.
    With `requires_marker`, `gradient` must contain a gradient affix or container name.
    """
    gradient_keys = [
        key for key in gradient if not (_is_gradient_container(key) or _is_parameter_container(key))
    ]
    parameter_keys = [key for key in path if not _is_parameter_container(key)]
    if len(gradient_keys) != len(parameter_keys) or gradient == path:
        return False
    differing = [(a, b) for a, b in zip(gradient_keys, parameter_keys, strict=True) if a != b]
    if differing:
        return len(differing) == 1 and is_gradient_name(*differing[0])
    return not requires_marker or any(map(_is_gradient_container, gradient))


def find_gradient_path(
    gradients: list[Path], path: Path, requires_marker: bool = True
) -> Path | None:
    """Return the path in `gradients` that matches `path`, preferring a case-sensitive match."""
    matches = [
        gradient for gradient in gradients if is_gradient_path(gradient, path, requires_marker)
    ]
    return max(matches, key=lambda match: str(path[-1]) in str(match[-1]), default=None)


def format_leaf_name(path: Path) -> Argument:
    """Return the name in a report for a path that starts with an input index or a keyword."""
    first, rest = path[0], path[1:]
    if isinstance(first, int):
        return f"{format_argument(first)}{format_path(rest)}" if rest else first
    return f"{first}{format_path(rest)}"


def resolve_parameter_name(path: Path, names: list[str]) -> Path:
    """Return `path` with its leading input index replaced by the parameter name in `names`."""
    first = path[0]
    if isinstance(first, int):
        first = names[first] if first < len(names) else ""
    return (first, *path[1:])


def get_last_name(path: Path) -> str:
    return next((key for key in reversed(path) if isinstance(key, str)), "")


def get_local_name(path: Path, names: list[str]) -> str:
    """Return the name of a leaf in the user's code: the last string key of its path."""
    local_name = get_last_name(resolve_parameter_name(path, names))
    return (
        "target"
        if is_possible_target_name(local_name) and any(map(_is_prediction_name, names))
        else local_name
    )


def get_positional_parameters(function: object) -> list[inspect.Parameter] | None:
    """Return the positional parameters of `function`, or None if their number is unknown."""
    if isinstance(function, np.ufunc):
        kind = inspect.Parameter.POSITIONAL_ONLY
        return [inspect.Parameter(f"x{n}", kind) for n in range(function.nin)]
    try:
        parameters = get_signature(function).parameters.values()  # pyright: ignore[reportArgumentType]
    except TypeError, ValueError:
        return None
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return None
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def get_parameter_names(function: object) -> list[str]:
    return [parameter.name for parameter in get_positional_parameters(function) or []]


def get_callable_name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
