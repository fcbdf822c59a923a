"""Find the forward and backward methods of a layer object."""

from collections.abc import Callable

from ...._common import tree
from .. import names


def find_methods(layer: object) -> tuple[str, str]:
    """Return the names of the forward and the backward method."""
    method_names = [name for name in dir(layer) if callable(getattr(type(layer), name, None))]
    method_names += [
        str(name) for name, value in tree.get_attributes(layer).items() if callable(value)
    ]

    def find_first_match(*predicates: Callable[[str], bool]) -> str:
        matches = (
            sorted(filter(predicate, method_names), key=_rank_method_name)
            for predicate in predicates
        )
        return next((candidates[0] for candidates in matches if candidates), "")

    forward = find_first_match(names.is_forward_name, names.is_function_name)
    backward = find_first_match(names.is_backward_name, names.is_derivative_name)
    if not (forward and backward):
        raise TypeError(
            f"{type(layer).__name__} has no recognised method for "
            f"{'backward' if forward else 'forward'}; specify both methods, as in "
            "methods=('apply', 'pull_back')"
        )
    return forward, backward


def _rank_method_name(name: str) -> tuple[bool, int]:
    return name.startswith("_"), len(name)


def get_stored_output(layer: object, method: str) -> object:
    """Return the output that a forward method stored in `self.output` or a similar attribute."""
    for name, value in tree.get_attributes(layer).items():
        if names.is_output_name(name) and value is not None:
            return value
    raise TypeError(f"{type(layer).__name__}.{method} returns None and does not set self.output")
