"""Normalisation layers, which differ in the axes over which they compute their statistics."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from .module import UNBOUNDED, Example, Layer, Module, validate_count
from .positions import apply_mask, mask_of, sum_positions
from .protocol import ModuleError
from .state import Array, Shape, State
from .variables import Buffer, Param


@dataclass
class _MaskedMean:
    """A function that computes the mean over `axes`, excluding the padding."""

    axes: tuple[int, ...]
    element_count: Array | int
    mask: Array | None = None

    def __call__(self, values: Array) -> Array:
        return apply_mask(values, self.mask).sum(axis=self.axes, keepdims=True) / self.element_count


class _Standardised:
    """z = (x - mean) / √(variance + eps), where the mean and the variance are computed from x.

    So ∂z[i]/∂x[j] = scale · (δ[i, j] - (1 + z[i] · z[j]) / n), with scale = 1 / √(variance + eps).
    """

    def __init__(self, x: Array, average: _MaskedMean, eps: float) -> None:
        self.average = average
        self.mean = average(x)
        centred = apply_mask(x - self.mean, average.mask)
        self.variance = average(centred**2)
        self.scale = 1 / np.sqrt(self.variance + eps)
        self.z = centred * self.scale

    def compute_dx(self, dz: Array) -> Array:
        z, average = self.z, self.average
        return apply_mask(self.scale * (dz - average(dz) - z * average(dz * z)), average.mask)

    def compute_ddx(self, ddz: Array) -> Array:
        z, average = self.z, self.average
        mean_terms = average(ddz) + 2 * z * average(ddz * z) + z**2 * average(ddz * z**2)
        squares = ddz + (mean_terms - 2 * ddz * (1 + z**2)) / average.element_count
        return apply_mask(self.scale**2 * squares, average.mask)


class LayerNorm(Layer, stateless=True):
    """out = weight · (inp - mean) / √(variance + eps) + bias, over each position's features

    `inp` and `out` are (batch, ..., size), and `weight` and `bias` are (size,).
    """

    output_range = UNBOUNDED
    takes_positions = True
    _saved_fields = ("eps", "weight", "bias")

    def __init__(self, size: int, eps: float = 1e-5) -> None:
        self.n_in, self.eps = validate_count("size", size), _validate_eps(eps)
        self.weight = Param(np.ones(size))
        self.bias = Param(np.zeros(size))

    def fprop(self, inp: State, out: State) -> None:
        out.saved.standardised = _Standardised(inp.x, _MaskedMean((-1,), self.n_in), self.eps)
        out.x = self.weight.x * out.saved.standardised.z + self.bias.x

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = out.saved.standardised.compute_dx(out.dx * self.weight.x)
        self.weight.dx += sum_positions(out.dx * out.saved.standardised.z)
        self.bias.dx += sum_positions(out.dx)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = out.saved.standardised.compute_ddx(out.ddx * self.weight.x**2)
        self.weight.ddx += sum_positions(out.ddx * out.saved.standardised.z**2)
        self.bias.ddx += sum_positions(out.ddx)

    @classmethod
    def example(cls) -> Example:
        return cls(4), (3, 2, 4)


class BatchNorm(Module, stateless=True):
    """out = weight · (inp - mean) / √(variance + eps) + bias, for each feature or map

    `inp` and `out` are (batch, size), (batch, time, size) or (batch, size, height, width). Training
    uses the mean and the variance of the batch, and updates the buffers `mean` and `variance` as
    exponential moving averages with the factor `momentum`. The buffers are used instead outside
    training, while they are frozen, and for a batch with one value per feature.
    """

    output_range = UNBOUNDED
    _saved_fields = ("size", "momentum", "eps", "weight", "bias", "mean", "variance")

    def __init__(self, size: int, momentum: float = 0.1, eps: float = 1e-5) -> None:
        if not 0 <= momentum <= 1:
            raise ValueError(f"BatchNorm's momentum must be from 0 to 1, not {momentum}")
        self.size = validate_count("size", size)
        self.momentum, self.eps = momentum, _validate_eps(eps)
        self.weight = Param(np.ones(size))
        self.bias = Param(np.zeros(size))
        self.mean = Buffer(np.zeros(size))
        self.variance = Buffer(np.ones(size))

    def fprop(self, inp: State, out: State) -> None:
        x, n = _move_features_last(inp.x), inp.x.size // self.size
        if inp.training and n > 1 and not self._is_frozen():
            standardised = self._standardise_batch(x, n, mask_of(inp) if x.ndim == 3 else None)
        else:
            standardised = _Rescaled(x, self.mean.x, self.variance.x + self.eps)
        out.saved.standardised = standardised
        out.x = _restore_feature_axis(self.weight.x * standardised.z + self.bias.x)

    def bprop(self, inp: State, out: State) -> None:
        dx, standardised = _move_features_last(out.dx), out.saved.standardised
        inp.dx = _restore_feature_axis(standardised.compute_dx(dx * self.weight.x))
        self.weight.dx += sum_positions(dx * standardised.z)
        self.bias.dx += sum_positions(dx)

    def bbprop(self, inp: State, out: State) -> None:
        ddx, standardised = _move_features_last(out.ddx), out.saved.standardised
        inp.ddx = _restore_feature_axis(standardised.compute_ddx(ddx * self.weight.x**2))
        self.weight.ddx += sum_positions(ddx * standardised.z**2)
        self.bias.ddx += sum_positions(ddx)

    def _is_frozen(self) -> bool:
        return self.mean.frozen or self.variance.frozen

    def check_training_batch(self, *shapes: Shape) -> None:
        if math.prod(shapes[0]) == self.size and not self._is_frozen():
            warnings.warn(
                f"{self}: training batches of shape {shapes[0]} have one value per feature, so the "
                "variance is undefined and the layer does not normalise; use a batch_size above "
                "1, or LayerNorm",
                stacklevel=2,
            )

    def _standardise_batch(self, x: Array, size: int, mask: Array | None) -> _Standardised:
        """Standardise `x`, and update the buffers with its mean and its unbiased variance."""
        n, bias_correction, momentum = size, size / (size - 1), self.momentum
        if mask is not None:
            n = np.maximum(mask.astype(x.dtype).sum(), 1)
            bias_correction = n / np.maximum(n - 1, 1)
            # The momentum is 0 if n == 1, because the variance is undefined.
            momentum = momentum * np.minimum(n - 1, 1)
        standardised = _Standardised(x, _MaskedMean(tuple(range(x.ndim - 1)), n, mask), self.eps)
        mean = standardised.mean.reshape(-1)
        variance = bias_correction * standardised.variance.reshape(-1)
        self.mean.x = self.mean.x + momentum * (mean - self.mean.x)
        self.variance.x = self.variance.x + momentum * (variance - self.variance.x)
        return standardised

    def check_shapes(self, *shapes: Shape) -> None:
        shape, size = shapes[0], self.size
        if len(shape) > 4 or shape[1 if len(shape) == 4 else -1] != size:
            raise ModuleError(
                f"{self} takes shape (batch, {size}), (batch, time, {size}) or "
                f"(batch, {size}, height, width), but got {shape}"
            )

    @classmethod
    def example(cls) -> Example:
        return cls(4), (5, 4)


class _Rescaled:
    """z = (x - mean) / √variance, where the mean and the variance are constants."""

    def __init__(self, x: Array, mean: Array, variance: Array) -> None:
        self.scale = 1 / np.sqrt(variance)
        self.z = (x - mean) * self.scale

    def compute_dx(self, dz: Array) -> Array:
        return dz * self.scale

    def compute_ddx(self, ddz: Array) -> Array:
        return ddz * self.scale**2


def _move_features_last(values: Array) -> Array:
    return values.transpose(0, 2, 3, 1) if values.ndim == 4 else values


def _restore_feature_axis(values: Array) -> Array:
    return values.transpose(0, 3, 1, 2) if values.ndim == 4 else values


def _validate_eps(eps: float) -> float:
    if not 0 < eps < np.inf:
        raise ValueError(f"eps must be finite and above 0, not {eps}")
    return eps
