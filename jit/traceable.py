"""The interface of a function that the JIT can compile."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from ..modules.state import Array
from ..modules.variables import Variable
from .guards import Guard


class Traceable:
    """A function object that a `Jit` can compile, such as a training step or a forward pass.

    A subclass must access modules, variables and arrays only through its attributes, because the
    JIT traces a clone with copies of those attributes.
    """

    #: The methods of `roots` that the function calls.
    methods: ClassVar[tuple[str, ...]]
    #: The objects whose code the function runs. The first root's lock serialises eager calls.
    roots: tuple[object, ...]
    #: The float type that the function computes in.
    dtype: np.dtype
    #: The variables that the function may read and write.
    variables: list[Variable]
    #: The states that the function reuses between calls, keyed by batch size.
    states: dict[int, Any]
    #: Set only while a single call is traced. It makes the compiled call fail, and modify nothing,
    #: unless the given array is finite. Inputs and outputs are always checked.
    require_finite: Callable[[Array], None] | None = None

    def __call__(
        self, inputs: Sequence[Array], learning_rate: float, rng: np.random.Generator | None
    ) -> list[Array]:
        """Compute the outputs. Only the first output may be a scalar."""
        raise NotImplementedError

    def list_arrays(self) -> list[Array]:
        """Return the arrays that persist between calls, starting with the variables' values."""
        return [variable.x for variable in self.variables]

    def replace_arrays(self, arrays: Sequence[Array]) -> None:
        """Use `arrays` in place of `list_arrays()`. The JIT calls this only on a clone."""
        for variable, array in zip(self.variables, arrays, strict=False):
            variable._x = array

    def list_array_groups(self) -> list[str]:
        """Return a label for each of `list_arrays()`. Equal labels are verified jointly."""
        return [f"variable {index}" for index in range(len(self.variables))]

    def list_finite_arrays(self) -> list[Array]:
        """Return the subset of `list_arrays()` that a compiled call must not make non-finite."""
        return []

    def list_setup_guards(self) -> Iterable[Guard]:
        """Return guards on the values from which this object's attributes were derived."""
        return []

    def validate_eager_call(self) -> None:
        """Raise `Unreplayable` if the eager call that has just run cannot be compiled."""

    def finish_compiled_call(self) -> None:
        """Invalidate the values, such as gradients, that only an eager call stores."""
