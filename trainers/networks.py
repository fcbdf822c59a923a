"""The multilayer perceptron that the estimators and `bprop train` build."""

import copy
import inspect
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from .._common.memory import require_memory
from ..modules import Bias, Dropout, Identity, Linear, Module, ReLU, Sequential, Sigmoid, Tanh
from ..modules.state import Seed

ACTIVATIONS = {"relu": ReLU, "tanh": Tanh, "logistic": Sigmoid, "identity": Identity}
type Activation = str | Module | Callable[..., Module]


def build_mlp(
    sizes: Sequence[int], activation: Activation, dropout: float, rng: Seed
) -> Sequential:
    """Return a `Sequential` with one `Sequential` per layer: `Linear`, bias, activation, dropout.

    `activation` is a name, a module to copy, or a module factory, which is passed the layer's size
    if it requires an argument. The last layer has no activation.
    """
    rng = np.random.default_rng(rng)
    layers = []
    for n_in, n_out in itertools.pairwise(sizes[:-1]):
        module = _make_activation(activation, n_out)
        has_bias = type(module) in (Tanh, Sigmoid)
        modules = [module] if has_bias else [Bias(n_out), module]
        if dropout:
            modules.append(Dropout(dropout))
        layers.append(Sequential(Linear(n_in, n_out, rng), *modules))
    return Sequential(*layers, Sequential(Linear(sizes[-2], sizes[-1], rng), Bias(sizes[-1])))


def require_training_memory(
    sizes: Sequence[int], row_count: int, batch_size: int, itemsize: int, reserved_bytes: int = 0
) -> None:
    """Raise `MemoryError` if layer `sizes` plus `reserved_bytes` exceed the memory limit."""
    sizes = [int(size) for size in sizes]  # Python's integers cannot overflow
    weight_count = sum((n_in + 1) * n_out for n_in, n_out in itertools.pairwise(sizes))
    # Per weight: value, gradient, Adam's two moments, rollback and best-epoch snapshots, and
    # temporaries. Per unit and row of a batch: `x` and `dx` of three modules.
    element_count = 12 * weight_count + 6 * min(row_count, max(batch_size, 2048)) * sum(sizes[1:])
    element_count += row_count * (sizes[0] + sizes[-1])
    description = f"training a {'-'.join(map(str, sizes))} network on {row_count:,} rows"
    advice = "use smaller layers, or fewer rows or columns"
    require_memory(reserved_bytes + element_count * itemsize, description, advice)


def _make_activation(activation: Activation, size: int) -> Module:
    if isinstance(activation, Module):
        return copy.deepcopy(activation)
    if isinstance(activation, str) and activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; use {', '.join(ACTIVATIONS)}")
    factory = ACTIVATIONS[activation] if isinstance(activation, str) else activation
    is_class = isinstance(factory, type)
    parameters = inspect.signature(factory.__init__ if is_class else factory).parameters.values()
    n_required = sum(p.default is p.empty for p in parameters)
    needs_size = n_required > (1 if is_class else 0)  # __init__ also takes self
    module = factory(size) if needs_size else factory()  # pyright: ignore[reportCallIssue]
    if not isinstance(module, Module):
        raise TypeError(
            f"activation must be a module or a module factory, but {factory!r} returned {module!r}"
        )
    return module
