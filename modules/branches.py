"""Containers with parallel branches, and the modules that combine their outputs.

To share weights, use one instance several times: `Parallel(tower, tower, join=Euclidean())`.
"""

from collections.abc import Iterator

import numpy as np

from .activations import Identity, Tanh
from .linear import Linear
from .module import UNBOUNDED, Example, Module
from .positions import make_subscript, mask_of, merge_masks, validate_axis
from .protocol import ModuleError
from .sequential import Sequential, validate_children
from .state import Array, Shape, State


def _check_equal_shapes(self: Module, *shapes: Shape) -> None:
    if len(set(shapes)) > 1:
        raise ModuleError(f"{self} requires inputs of equal shape, but got {shapes}")


class Add(Module, stateless=True):
    """out = first + second + ...

    It takes any number of inputs. They and `out` have the same shape, (batch, ...).
    """

    output_range = UNBOUNDED
    check_shapes = _check_equal_shapes

    def fprop(self, *states: State) -> None:
        first, *others, out = states
        out.x = sum((inp.x for inp in others), first.x)
        merge_masks(states[:-1], out)

    def bprop(self, *states: State) -> None:
        for inp in states[:-1]:
            inp.dx = states[-1].dx

    def bbprop(self, *states: State) -> None:
        for inp in states[:-1]:
            inp.ddx = states[-1].ddx

    @classmethod
    def example(cls) -> Example:
        return cls(), (3, 4), (3, 4)


class Multiply(Module, stateless=True):
    """out = first · second · ..., for each element

    It takes any number of inputs. They and `out` have the same shape, (batch, ...).
    """

    output_range = UNBOUNDED
    check_shapes = _check_equal_shapes

    def fprop(self, *states: State) -> None:
        *inputs, out = states
        out.x = _multiply_factors(inputs[0].x, inputs[1:])
        merge_masks(inputs, out)

    def bprop(self, *states: State) -> None:
        *inputs, out = states
        for i, inp in enumerate(inputs):
            inp.dx = _multiply_factors(out.dx, inputs[:i] + inputs[i + 1 :])

    def bbprop(self, *states: State) -> None:
        *inputs, out = states
        for i, inp in enumerate(inputs):
            others = inputs[:i] + inputs[i + 1 :]
            inp.ddx = _multiply_factors(out.ddx, others + others)

    @classmethod
    def example(cls) -> Example:
        return cls(), (3, 4), (3, 4)


def _multiply_factors(product: Array, factors: list[State]) -> Array:
    for factor in factors:
        product = product * factor.x
    return product


class Join(Module, stateless=True):
    """out = [first, second, ...], concatenated along `axis`

    The inputs are (batch, ...), and must agree in every other axis. For shape (batch, time, n),
    axis 1 concatenates in time, and axis -1 concatenates the features.
    """

    output_range = UNBOUNDED
    _saved_fields = ("axis",)

    def __init__(self, axis: int = 1) -> None:
        self.axis = validate_axis(self, axis)

    def fprop(self, *states: State) -> None:
        *inputs, out = states
        out.x = np.concatenate([inp.x for inp in inputs], axis=self.axis)
        if self.axis % out.x.ndim != 1:
            merge_masks(inputs, out)
        elif any(mask_of(inp) is not None for inp in inputs):
            raise ModuleError(
                f"{self} would concatenate padded sequences along the time axis; to concatenate "
                "their features, pass axis=-1"
            )

    def bprop(self, *states: State) -> None:
        for inp, part in self._split_gradient(states[-1].dx, states[:-1]):
            inp.dx = part

    def bbprop(self, *states: State) -> None:
        for inp, part in self._split_gradient(states[-1].ddx, states[:-1]):
            inp.ddx = part

    def _split_gradient(
        self, gradient: Array, inputs: tuple[State, ...]
    ) -> Iterator[tuple[State, Array]]:
        start = 0
        for inp in inputs:
            end = start + inp.x.shape[self.axis]
            yield inp, gradient[make_subscript(self.axis % gradient.ndim, slice(start, end))]
            start = end

    @classmethod
    def example(cls) -> Example:
        return cls(), (3, 4), (3, 2)


class Parallel(Module, stateless=True):
    """out = join(first branch(first input), second branch(second input), ...)

    Each input is (batch, ...), with the shape that its branch takes. `join` is any module with one
    input per branch, and defaults to `Join()`.
    """

    _saved_fields = ("branches", "join", "output_range")

    def __init__(self, *branches: Module, join: Module | None = None) -> None:
        self.branches = validate_children(self, branches)
        self.join = Join() if join is None else join
        self.output_range = self.join.output_range

    def fprop(self, *states: State) -> None:
        *inputs, out = states
        results = out.saved.setdefault("hidden", [State() for _ in self.branches])
        for branch, inp, result in zip(self.branches, inputs, results, strict=True):
            branch.fprop(inp, result)
        self.join.fprop(*results, out)

    def bprop(self, *states: State) -> None:
        *inputs, out = states
        self.join.bprop(*out.saved.hidden, out)
        for branch, inp, result in zip(self.branches, inputs, out.saved.hidden, strict=True):
            branch.bprop(inp, result)

    def bbprop(self, *states: State) -> None:
        *inputs, out = states
        self.join.bbprop(*out.saved.hidden, out)
        for branch, inp, result in zip(self.branches, inputs, out.saved.hidden, strict=True):
            branch.bbprop(inp, result)

    def check_shapes(self, *shapes: Shape) -> None:
        if len(shapes) != self.n_inputs:
            raise ModuleError(f"{self:short} takes {self.n_inputs} inputs, not {len(shapes)}")

    @property
    def n_inputs(self) -> int:
        return len(self.branches)

    @classmethod
    def example(cls) -> Example:
        return cls(Linear(4, 2, rng=0), Tanh(5)), (3, 4), (3, 5)


class Fork(Module, stateless=True):
    """out = join(first branch(inp), second branch(inp), ...)

    `inp` is (batch, ...). Every branch receives the same input, so their gradients are summed.
    `join` is any module with one input per branch.
    """

    _saved_fields = ("parallel", "output_range")

    def __init__(self, *branches: Module, join: Module) -> None:
        self.parallel = Parallel(*validate_children(self, branches), join=join)
        self.output_range = join.output_range

    def fprop(self, inp: State, out: State) -> None:
        self.parallel.fprop(*[inp] * self.parallel.n_inputs, out)

    def bprop(self, inp: State, out: State) -> None:
        self.parallel.bprop(*[inp] * self.parallel.n_inputs, out)

    def bbprop(self, inp: State, out: State) -> None:
        self.parallel.bbprop(*[inp] * self.parallel.n_inputs, out)

    @classmethod
    def example(cls) -> Example:
        return cls(Linear(4, 4, rng=0), Tanh(4), join=Add()), (3, 4)


class Sum(Fork, stateless=True):
    """out = first branch(inp) + second branch(inp) + ...

    `inp` is (batch, ...). Every branch must produce the same shape, which is the shape of `out`.
    """

    def __init__(self, *branches: Module) -> None:
        super().__init__(*branches, join=Add())

    @classmethod
    def example(cls) -> Example:
        return cls(Linear(4, 4, rng=0), Tanh(4)), (3, 4)


class Concat(Fork, stateless=True):
    """out = [first branch(inp), second branch(inp), ...], concatenated along `axis`

    `inp` is (batch, ...). The branches' outputs must agree in every other axis.
    """

    def __init__(self, *branches: Module, axis: int = 1) -> None:
        super().__init__(*branches, join=Join(axis))

    @classmethod
    def example(cls) -> Example:
        return cls(Linear(4, 2, rng=0), Tanh(4)), (3, 4)


class Residual(Sum, stateless=True):
    """out = inp + last(... first(inp))

    `inp` and `out` have the same shape, (batch, ...). The layers run in sequence, and their result
    must have that shape too.
    """

    def __init__(self, *layers: Module) -> None:
        super().__init__(Identity(), Sequential(*layers))
