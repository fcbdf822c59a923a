"""The constraints on the estimators' parameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from ..modules import Module
from ..trainers.networks import ACTIVATIONS


@dataclass(frozen=True)
class _Constraint:
    """A predicate on a value, and its description for error messages. `a | b` allows either."""

    description: str
    is_satisfied: Callable[[object], bool]

    def __or__(self, other: _Constraint) -> _Constraint:
        description = f"{self.description}, or {other.description}"
        return _Constraint(
            description, lambda value: self.is_satisfied(value) or other.is_satisfied(value)
        )


def _allow_strings(*names: str) -> _Constraint:
    description = " or ".join(map(repr, names))
    return _Constraint(description, lambda value: isinstance(value, str) and value in names)


def _allow_numbers(
    description: str, is_in_range: Callable[[float], bool], cls: type = Real
) -> _Constraint:
    def is_satisfied(value: object) -> bool:
        return isinstance(value, Real) and isinstance(value, cls) and is_in_range(float(value))

    return _Constraint(description, is_satisfied)


def _allow_types(description: str, *classes: type) -> _Constraint:
    return _Constraint(description, lambda value: isinstance(value, classes))


_NONE = _allow_types("None", type(None))
_BOOLEAN = _allow_types("True or False", bool, np.bool_)
_COUNT = _allow_numbers("an integer of at least 1", lambda n: n >= 1, Integral)
_POSITIVE = _allow_numbers("a number above 0", lambda x: 0 < x < math.inf)
_NON_NEGATIVE = _allow_numbers("a number of at least 0", lambda x: 0 <= x < math.inf)
_FRACTION = _allow_numbers("a number in [0, 1)", lambda x: 0 <= x < 1)
_SEED = _allow_numbers("an integer in [0, 2**32)", lambda n: 0 <= n < 2**32, Integral)
_FLOAT_TYPE = _Constraint(
    "the corresponding numpy type", lambda cls: cls in (np.float32, np.float64)
)

_CONSTRAINTS = {
    "activation": _allow_strings(*ACTIVATIONS)
    | _Constraint("a module or a module factory", callable),
    "solver": _allow_strings("adam", "sgd", "lbfgs"),
    "alpha": _NON_NEGATIVE,
    "batch_size": _allow_strings("auto") | _COUNT,
    "learning_rate": _allow_strings("constant", "invscaling", "adaptive"),
    "learning_rate_init": _POSITIVE,
    "power_t": _NON_NEGATIVE,
    "max_iter": _COUNT,
    "shuffle": _BOOLEAN,
    "random_state": _SEED | _allow_types("a RandomState", np.random.RandomState) | _NONE,
    "tol": _allow_strings("auto") | _NON_NEGATIVE,
    "verbose": _BOOLEAN | _allow_numbers("an integer of at least 0", lambda n: n >= 0, Integral),
    "warm_start": _BOOLEAN,
    "momentum": _allow_numbers("a number in [0, 1]", lambda x: 0 <= x <= 1),
    "nesterovs_momentum": _BOOLEAN,
    "early_stopping": _BOOLEAN,
    "validation_fraction": _FRACTION,
    "beta_1": _FRACTION,
    "beta_2": _FRACTION,
    "epsilon": _POSITIVE,
    "n_iter_no_change": _COUNT | _allow_numbers("infinity", lambda x: x == math.inf),
    "max_fun": _COUNT,
    "cost": _allow_types("a module", Module) | _NONE,
    "dropout": _FRACTION,
    "dtype": _allow_strings("auto", "float32", "float64") | _FLOAT_TYPE,
    "engine": _allow_strings("auto", "compiled", "numpy"),
    "class_weight": _allow_strings("balanced") | _allow_types("{label: weight}", dict) | _NONE,
    "loss": _allow_strings("squared_error", "poisson"),
}


def validate_parameters(class_name: str, parameters: Mapping[str, object]) -> None:
    """Raise `ValueError` for the first of `parameters` that violates its constraint."""
    for name, constraint in _CONSTRAINTS.items():
        if name in parameters and not constraint.is_satisfied(parameters[name]):
            raise ValueError(
                f"The {name!r} parameter of {class_name} must be {constraint.description}. "
                f"Got {parameters[name]!r} instead."
            )
