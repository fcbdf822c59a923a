"""Hypothesis strategies for property-based tests of a module.

```python
@given(cases(MyLayer))
def test_my_layer(case):
    assert_gradients(*case)
```

The strategies generate the cases that expose bugs: distinct sizes, batches of one and of several
rows, non-zero biases, and values at kinks and ties. A failure shrinks to the smallest sizes that
reproduce it.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from ..modules import Module
from ..modules.module import Example
from ..modules.state import Array, Shape
from .copying import copy_deep
from .examples import has_own_example, make_example, make_sized_example
from .numerical.arrays import sample_signed_values
from .runner import is_shape

seeds = st.integers(0, 2**32 - 1)
batches = st.sampled_from([2, 3, 4, 5, 1])
"""Batch sizes from 1 to 5. They shrink to 2, the smallest batch that requires a sum."""


def sizes(count: int, largest: int = 7) -> st.SearchStrategy[list[int]]:
    """Generate lists of distinct sizes, since equal sizes mask a missing transpose.

    Args:
        count: The length of each list.
        largest: The maximum size. It is raised to `count + 1` if it is smaller.
    """
    size = st.integers(1, max(largest, count + 1))
    return st.lists(size, min_size=count, max_size=count, unique=True)


def arrays(shape: Shape, low: float = -3.0, high: float = 3.0) -> st.SearchStrategy[Array]:
    """Generate float arrays: uniformly random, or from a 13-point grid, which produces ties.

    Args:
        shape: The shape of each array.
        low: The lower bound of the values.
        high: The upper bound of the values.
    """
    uniform = seeds.map(lambda seed: np.random.default_rng(seed).uniform(low, high, shape))
    grid = sorted(np.linspace(low, high, 13).tolist(), key=abs)
    return uniform | numpy_strategies.arrays(
        float, tuple(map(int, shape)), elements=st.sampled_from(grid)
    )


@st.composite
def filled(
    draw: st.DrawFn, module: Module, *inputs: object, low: float = -3.0, high: float = 3.0
) -> tuple[Any, ...]:
    """Generate `(module, *inputs)`, where the module is a copy with random non-zero parameters.

    Args:
        module: The module to copy.
        *inputs: For each input, a shape to fill with generated values, or an array to use as is.
        low: The lower bound of the generated inputs.
        high: The upper bound of the generated inputs.
    """
    module, rng = copy_deep(module), np.random.default_rng(draw(seeds))
    for param in module.params():
        param.x = sample_signed_values(rng, param.x.shape)
    return module, *(draw(arrays(x, low, high)) if is_shape(x) else x for x in inputs)


@st.composite
def cases(
    draw: st.DrawFn, build: Callable[..., Module], low: float = -3.0, high: float = 3.0
) -> tuple[Any, ...]:
    """Generate `(module, *inputs)` with varying sizes, batch sizes, parameters and inputs.

    Args:
        build: A module class, or a function from sizes to a module. A class that cannot be built
            from sizes is built by its `example()`.
        low: The lower bound of the generated inputs.
        high: The upper bound of the generated inputs.
    """
    batch, drawn_sizes = draw(batches), draw(sizes(4))
    module, *inputs = _build_example(build, drawn_sizes, batch)
    return draw(filled(module, *inputs, low=low, high=high))


def _build_example(build: Callable[..., Module], sizes: list[int], batch: int) -> Example:
    """Build a module from `sizes`, unless that fails or its example has integer inputs."""
    example_inputs = make_example(build)[1:] if has_own_example(build) else ()
    if not any(isinstance(x, np.ndarray) and x.dtype.kind in "iu" for x in example_inputs):
        with contextlib.suppress(ValueError):
            return make_sized_example(build, sizes, batch)
    module, *inputs = make_example(build)
    shapes = [x for x in inputs if is_shape(x)]
    if len(shapes) == len(inputs):
        return module, *((batch, *shape[1:]) for shape in shapes)
    return module, *inputs
