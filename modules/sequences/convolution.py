"""Convolution over time: Lush's time-delay layer."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..module import UNBOUNDED, Example, Module, validate_count
from ..positions import apply_mask, mask_of, set_mask, sum_positions
from ..protocol import ModuleError
from ..state import Array, Seed, Shape, State
from ..variables import Param
from .shapes import check_sequences


class Conv1D(Module, stateless=True):
    """out[t, o] = bias[o] + Σ weight[o, i, k] · inp[stride · t + k, i]

    `inp` is (batch, time, n_in), `weight` is (n_out, n_in, size) and `out` is (batch, windows,
    n_out). `padding` is the number of zeros to add at each end, or a pair (before, after).
    `padding=(size - 1, 0)` makes the convolution causal.
    """

    output_range = UNBOUNDED
    _saved_fields = ("n_in", "size", "stride", "before", "after", "weight", "bias")

    def __init__(
        self,
        n_in: int,
        n_out: int,
        size: int,
        stride: int = 1,
        padding: int | tuple[int, int] = 0,
        rng: Seed = None,
    ) -> None:
        self.n_in, self.size = validate_count("n_in", n_in), validate_count("size", size)
        self.stride = validate_count("stride", stride)
        widths = (
            padding if isinstance(padding, tuple | list) and len(padding) == 2 else [padding] * 2
        )
        self.before, self.after = (validate_count("padding", n, minimum=0) for n in widths)
        self.weight = Param(np.zeros((validate_count("n_out", n_out), n_in, size)))
        self.bias = Param(np.zeros(n_out))
        self.forget(rng)

    def fprop(self, inp: State, out: State) -> None:
        mask = mask_of(inp)
        windows = out.saved.windows = self._extract_windows(apply_mask(inp.x, mask))
        out.x = np.tensordot(windows, self.weight.x, ((2, 3), (1, 2))) + self.bias.x
        if mask is not None:
            set_mask(out, self._compute_output_mask(mask))

    def bprop(self, inp: State, out: State) -> None:
        if inp.wants_dx:
            inp.dx = self._compute_input_gradient(out.dx, self.weight.x, inp)
        self.weight.dx += np.tensordot(out.dx, out.saved.windows, ((0, 1), (0, 1)))
        self.bias.dx += sum_positions(out.dx)

    def bbprop(self, inp: State, out: State) -> None:
        if inp.wants_dx:
            inp.ddx = self._compute_input_gradient(out.ddx, self.weight.x**2, inp)
        self.weight.ddx += np.tensordot(out.ddx, out.saved.windows**2, ((0, 1), (0, 1)))
        self.bias.ddx += sum_positions(out.ddx)

    def _extract_windows(self, x: Array) -> Array:
        """View (batch, time, n) as (batch, windows, n, size)."""
        if self.before or self.after:
            x = np.pad(x, [(0, 0), (self.before, self.after), (0, 0)])
        return sliding_window_view(x, self.size, axis=1)[:, :: self.stride]

    def _compute_input_gradient(self, gradient: Array, weight: Array, inp: State) -> Array:
        """Return, for each time step, the sum over the windows that contain it."""
        batch, time, n_in = inp.x.shape
        total = np.zeros_like(gradient, shape=(batch, self.before + time + self.after, n_in))
        span = self.stride * (gradient.shape[1] - 1) + 1
        for k in range(self.size):
            total[:, k : k + span : self.stride] += gradient @ weight[:, :, k]
        return apply_mask(total[:, self.before : self.before + time], mask_of(inp))

    def _compute_output_mask(self, mask: Array) -> Array:
        """Return a mask of the windows that each sequence would have outside a padded batch."""
        padding_length = self.before + self.after
        is_valid = np.pad(mask[:, :, 0].astype(int), [(0, 0), (padding_length, padding_length)])
        extended = sliding_window_view(is_valid, padding_length + 1, axis=1).max(axis=2)
        return sliding_window_view(extended, self.size, axis=1)[:, :: self.stride].min(axis=2) > 0

    def check_shapes(self, *shapes: Shape) -> None:
        check_sequences(self, shapes[0], self.n_in)
        if self.before + shapes[0][1] + self.after < self.size:
            raise ModuleError(
                f"{self}: size={self.size} exceeds the sequence length of input shape {shapes[0]}; "
                "reduce size or add padding"
            )

    @classmethod
    def example(cls) -> Example:
        return cls(4, 2, 3, stride=2, padding=1, rng=0), (3, 6, 4)
