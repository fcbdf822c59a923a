"""The parts of a machine, and the hooks through which a subclass defines its targets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._common.savable import Savable
from ..modules import Buffer, Euclidean, Module, Param
from ..modules.state import Array, Shape, validate_dtype
from ..modules.variables import Variable
from .encoders import Encoder

#: Rows of numbers or other encoder input; a tuple of such arrays for several inputs.
type Inputs = ArrayLike | tuple[ArrayLike, ...]


@dataclass(frozen=True)
class Examples:
    """Rows that are ready for the network: validated, encoded, and of the machine's dtype."""

    inputs: tuple[Array, ...]
    targets: Array
    label_indices: Array | None = None  # for a classifier, each label's index in `classes`

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: slice) -> Examples:
        label_indices = None if self.label_indices is None else self.label_indices[rows]
        return Examples(tuple(x[rows] for x in self.inputs), self.targets[rows], label_indices)


class BaseMachine(Savable):
    """A network, a cost and an encoder. `Machine` documents the arguments."""

    _saved_fields = ("net", "cost", "encoder", "dtype", "n_inputs", "row_shapes")

    #: For each input, the shape of a row as callers pass it. None until the first fit.
    row_shapes: tuple[Shape, ...] | None = None

    def __init__(
        self,
        net: Module,
        cost: Module | None = None,
        *,
        encoder: Encoder | None = None,
        dtype: DTypeLike = np.float64,
    ) -> None:
        self.net, self.cost = net, Euclidean() if cost is None else cost
        for name, module in ("net", self.net), ("cost", self.cost):
            if not isinstance(module, Module):
                raise TypeError(f"{name} must be a module, such as Euclidean(), not {module!r}")
        if not isinstance(encoder, Encoder | None):
            raise TypeError(f"encoder must be an Encoder, such as Standardise(), not {encoder!r}")
        self.encoder = encoder
        self.dtype = validate_dtype(dtype)
        self.n_inputs = net.n_inputs
        self.row_shapes = None
        for variable in self.variables():
            variable.cast(self.dtype)

    def params(self) -> list[Param]:
        """Return the network's parameters, followed by the cost's."""
        return list(dict.fromkeys(self.net.params() + self.cost.params()))

    def buffers(self) -> list[Buffer]:
        """Return the network's buffers, followed by the cost's."""
        buffers = [*self.net.named_buffers().values(), *self.cost.named_buffers().values()]
        return list(dict.fromkeys(buffers))

    def variables(self) -> list[Variable]:
        """Return the parameters, followed by the buffers."""
        return [*self.params(), *self.buffers()]

    def modules(self) -> list[Module]:
        """Return the network, the cost and every module in them."""
        modules = [*self.net.named_modules().values(), *self.cost.named_modules().values()]
        return list({id(module): module for module in modules}.values())

    @property
    def n_weights(self) -> int:
        """The total number of elements in the parameters."""
        return sum(param.x.size for param in self.params())

    def _has_fitted_targets(self) -> bool:
        """Return whether `_fit_targets` has run."""
        raise NotImplementedError

    def _fit_targets(self, x: Inputs, y: Array) -> None:
        """Fit the classes, or the shape and scale of the targets, unless already fitted."""
        raise NotImplementedError

    def _make_examples(self, inputs: tuple[Array, ...], y: Array, first_row: int) -> Examples:
        """Validate and encode `y`. Error messages count its rows from `first_row`."""
        raise NotImplementedError

    def _make_target_encoder(self, y: Array) -> Callable[[Array], Array] | None:
        """Return a traceable function that encodes arrays like `y`, or None if unsupported.

        The function returns NaN for an invalid element.
        """
        return None

    def _combine_scores(
        self, batches: Iterator[tuple[Examples, Array, float]], row_count: int
    ) -> Any:
        """Return the score of batches of (examples, outputs, summed energy)."""
        raise NotImplementedError
