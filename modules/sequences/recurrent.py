"""Backpropagation through time, for any cell."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..branches import Join
from ..module import Example, Module, validate_count
from ..positions import apply_mask, mask_of, set_mask
from ..protocol import ModuleError
from ..sequential import NNLayer, Sequential, validate_children
from ..state import Shape, State
from .shapes import check_sequences


class _TimeStep(NamedTuple):
    """The states of one call of the cell."""

    inp: State
    before: State
    after: State


class Recurrent(Module, stateless=True):
    """out[t] = cell(inp[t], out[t - 1]), with an initial state of zeros

    `inp` is (batch, time, n) and `out` is (batch, time, n_hidden). `cell` is any module that maps
    an input of shape (batch, n) and a state of shape (batch, n_hidden) to the next state. At padded
    positions, the state is carried over unchanged.
    """

    _saved_fields = ("cell", "n_hidden", "output_range")

    def __init__(self, cell: Module, n_hidden: int) -> None:
        [self.cell] = validate_children(self, (cell,))
        self.n_hidden = validate_count("n_hidden", n_hidden)
        self.output_range = cell.output_range
        if cell.n_inputs not in (2, None):
            raise ValueError(
                f"a cell takes two inputs, as in fprop(self, inp, state, out), but {cell:short} "
                f"takes {cell.n_inputs}; to concatenate the two, begin the cell with a Join()"
            )

    def fprop(self, inp: State, out: State) -> None:
        mask, states = mask_of(inp), []
        state = np.zeros_like(inp.x, shape=(len(inp.x), self.n_hidden))
        for t, step in enumerate(self._prepare_time_steps(inp, out)):
            step.inp.x = inp.x[:, t]
            step.before.x = state
            self.cell.fprop(*step)
            self._check_next_state(step)
            state = step.after.x if mask is None else np.where(mask[:, t], step.after.x, state)
            states.append(state)
        out.x = np.stack(states, axis=1)

    def bprop(self, inp: State, out: State) -> None:
        self._run_backward(inp, out, self.cell.bprop, "dx")

    def bbprop(self, inp: State, out: State) -> None:
        self._run_backward(inp, out, self.cell.bbprop, "ddx")

    def _run_backward(
        self, inp: State, out: State, cell_method: Callable[..., None], gradient_name: str
    ) -> None:
        """Propagate the gradient `gradient_name` ("dx" or "ddx") from the last step to the first.

        Each state receives the sum of the gradients from its output and from the next time step.
        """
        mask, steps, output_gradients = mask_of(inp), out.saved.steps, getattr(out, gradient_name)
        carried_gradient = 0.0
        for t in reversed(range(len(steps))):
            step_mask = None if mask is None else mask[:, t]
            total = output_gradients[:, t] + carried_gradient
            setattr(steps[t].after, gradient_name, apply_mask(total, step_mask))
            cell_method(*steps[t])
            carried_gradient = getattr(steps[t].before, gradient_name)
            if step_mask is not None:
                carried_gradient = np.where(step_mask, carried_gradient, total)
        setattr(
            inp,
            gradient_name,
            np.stack([getattr(step.inp, gradient_name) for step in steps], axis=1),
        )

    def _prepare_time_steps(self, inp: State, out: State) -> list[_TimeStep]:
        """Return the states of each time step, in `inp`'s mode. They are cached per input shape."""
        if "steps" not in out.saved:
            out.saved.steps = [_TimeStep(State(), State(), State()) for _ in range(inp.x.shape[1])]
        unpadded = State()
        unpadded.enter(inp.mode)
        set_mask(unpadded, None)
        for step in out.saved.steps:
            step.inp.enter(unpadded.mode)
            step.before.enter(unpadded.mode)
        return out.saved.steps

    def _check_next_state(self, step: _TimeStep) -> None:
        if step.after.x.shape != step.before.x.shape:
            raise ModuleError(
                f"{self:short} has states of shape {step.before.x.shape}, but its cell "
                f"{self.cell:short} produced {step.after.x.shape}; match n_hidden to that shape"
            )

    def check_shapes(self, *shapes: Shape) -> None:
        check_sequences(self, shapes[0])

    @classmethod
    def example(cls) -> Example:
        return cls(Sequential(Join(), NNLayer(4 + 2, 2, rng=0)), 2), (3, 5, 4)
