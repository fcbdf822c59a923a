"""Build a small instance of a module class, with inputs of matching shapes."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._common.signatures import get_signature
from ..modules import Module
from ..modules.module import Example
from ..modules.state import Array, Shape
from .numerical.function_under_test import preserve_global_rng_state
from .runner import ModuleRunner

#: The sizes are distinct, because a square matrix masks a missing transpose.
BATCH_SIZE, SIZES = 3, (4, 5, 2, 6, 7, 8)
#: Values for hyperparameters, as in Dropout(p) or Clip(low, high), where a size is out of range.
FRACTIONS = (0.3, 0.7, 0.6, 0.4)
FRACTION_NAMES = re.compile(
    r"(.*_)?(p|prob|probability|rate|ratio|dropout|momentum|slope|eps|epsilon|margin|threshold"
    r"|alpha|beta|gamma|delta|lo|hi|low|high|lower|upper)|p_.*"
)


def find_module_classes(namespace: Iterable[object]) -> list[type[Module]]:
    """Return the distinct subclasses of Module in `namespace` that define an fprop."""
    classes = [item for item in namespace if isinstance(item, type) and issubclass(item, Module)]
    return [cls for cls in dict.fromkeys(classes) if cls.fprop is not Module.fprop]


def is_method_current(cls: type, method: str, dependency: str) -> bool:
    """Return whether `cls` has `method`, and no later subclass overrides `dependency`."""
    for base in cls.__mro__:
        if method in vars(base) or dependency in vars(base):
            return method in vars(base) and base is not Module
    return False


def has_own_example(build: object) -> bool:
    return isinstance(build, type) and is_method_current(build, "example", "__init__")


def make_example(
    build: Callable[..., Module], sizes: Sequence[int] = SIZES, batch: int = BATCH_SIZE
) -> Example:
    """Return `(module, *inputs)` from `build.example()` if it is current, or else from `sizes`."""
    if has_own_example(build):
        return call_example(build)
    try:
        return _reject_constant_module(*make_sized_example(build, sizes, batch))
    except ValueError:
        with contextlib.suppress(AttributeError, TypeError):  # an inherited example may be valid
            return call_example(build)
        raise


def call_example(cls: Any) -> Example:
    """Return the result of `cls.example()`, normalised to `(module, *inputs)`."""
    example = cls.example()
    if not (isinstance(example, tuple | list) and len(example) > 1):
        raise ValueError(
            f"{cls.__name__}.example() must return (instance, *inputs), not {example!r}"
        )
    module, *inputs = example
    is_packed = len(inputs) == 1 and isinstance(inputs[0], tuple | list)
    if is_packed and all(isinstance(x, tuple | np.ndarray) for x in inputs[0]):
        inputs = inputs[0]
    return module, *inputs


def make_sized_example(build: Callable[..., Module], sizes: Sequence[int], batch: int) -> Example:
    """Return the first example of `generate_sized_examples`."""
    return next(generate_sized_examples(build, sizes, batch))


def generate_sized_examples(
    build: Callable[..., Module], sizes: Sequence[int] = SIZES, batch: int = BATCH_SIZE
) -> Iterator[Example]:
    """Build a module from `sizes`, and yield it with each input shape that its fprop accepts."""
    name = getattr(build, "__name__", repr(build))
    try:
        module, used_sizes = _construct_module(build, sizes)
    except Exception as error:
        raise _make_example_error(
            name, "cannot be constructed from small example sizes", error
        ) from error
    first_error, has_example = None, False
    for widths in _generate_widths(used_sizes or sizes[:1], module.n_inputs or 2):
        try:
            _compute_output(module, [np.full((batch, width), 0.5) for width in widths])
        except Exception as error:
            first_error = first_error or error
        else:
            has_example = True
            yield module, *((batch, width) for width in widths)
    if not has_example:
        problem = "fails in fprop on inputs of shape (batch, size)"
        raise _make_example_error(f"{module:short}", problem, first_error) from first_error


def _generate_widths(sizes: Sequence[int], n_inputs: int) -> Iterator[tuple[int, ...]]:
    """Yield candidate input widths: `sizes`, then their combinations, then small constants."""
    size_products = list(itertools.product(sizes, repeat=n_inputs))
    multiples = [k * size for size in sizes[:2] for k in (2, 3, 4)]
    derived_widths = [
        sum(sizes),
        math.prod(sizes[:2]),
        sizes[0] ** 2,
        *multiples,
        2,
        3,
        5,
        6,
        8,
        9,
        1,
    ]
    equal_widths = [(width,) * n_inputs for width in derived_widths]
    one_column = [(*widths[:-1], 1) for widths in size_products]  # for a label or a gate input
    yield from dict.fromkeys([*size_products, *equal_widths, *one_column])


def ignores_last_column(module: Module, *shapes: object) -> bool:
    """Return whether the output is independent of the last column of the first input."""
    with preserve_global_rng_state():
        for seed in range(10):
            runner = ModuleRunner(module, shapes, np.random.default_rng(seed))
            first, *rest = runner.make_point()
            modified = first.copy()
            modified[:, -1] = 3 * np.abs(modified[:, -1]) * (-1) ** seed
            if not np.array_equal(
                runner.compute_output(first, *rest), runner.compute_output(modified, *rest)
            ):
                return False
    return True


def _compute_output(module: Module, inputs: Sequence[object], seed: int = 0) -> np.ndarray:
    """Return the output of a copy of `module` in training mode, as in a check."""
    with preserve_global_rng_state():
        runner = ModuleRunner(module, inputs, np.random.default_rng(seed))
        return runner.compute_output(*runner.make_point())


def _reject_constant_module(module: Module, *shapes: Shape | Array) -> Example:
    """Raise if the inferred arguments make the output constant, since any bprop would pass."""
    outputs = (_compute_output(module, shapes, seed) for seed in range(20))
    if not module.params() and all(np.array_equal(a, b) for a, b in itertools.pairwise(outputs)):
        raise _make_example_error(
            f"{module:short}", "returns the same output for all random inputs", None
        )
    return module, *shapes


def _construct_module(
    build: Callable[..., Module], sizes: Sequence[int]
) -> tuple[Module, list[int]]:
    # `Module.__new__` accepts any arguments, so the signature of the class omits those of
    # `__init__`.
    is_class = isinstance(build, type)
    parameters = list(get_signature(build.__init__ if is_class else build).parameters.values())
    arguments, used_sizes = {}, []
    size_cycle, fraction_cycle = itertools.cycle(sizes), itertools.cycle(FRACTIONS)
    for parameter in parameters[is_class:]:
        is_unannotated = parameter.annotation is parameter.empty
        if parameter.name in ("rng", "seed"):
            arguments[parameter.name] = np.random.default_rng(0) if parameter.name == "rng" else 0
        elif parameter.default is not parameter.empty or parameter.kind.name.startswith("VAR"):
            continue
        elif parameter.annotation in (float, "float") or (
            is_unannotated and FRACTION_NAMES.fullmatch(parameter.name)
        ):
            arguments[parameter.name] = next(fraction_cycle)
        else:
            used_sizes.append(next(size_cycle))
            arguments[parameter.name] = used_sizes[-1]
    return build(**arguments), used_sizes


def _make_example_error(name: str, problem: str, error: Exception | None) -> ValueError:
    cause = f" ({type(error).__name__}: {error})" if error else ""
    return ValueError(
        f"{name} {problem}{cause}; if it needs other arguments or inputs, define a class method "
        "example() that returns (instance, *inputs), with an array or a shape for each input"
    )
