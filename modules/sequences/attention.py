"""Multi-head self-attention."""

import math

import numpy as np

from ..linear import Bias, Linear
from ..module import UNBOUNDED, Example, Module, validate_count
from ..positions import mask_of
from ..sequential import Sequential
from ..state import Array, Seed, Shape, State
from .shapes import check_sequences


class DotProductAttention(Module, stateless=True):
    """out = softmax(q · kᵀ / √d) · v, for each head's d features of inp = [q, k, v]

    `inp` is (batch, time, 3 size) and `out` is (batch, time, size).
    """

    output_range = UNBOUNDED
    _saved_fields = ("heads", "causal")

    def __init__(self, heads: int = 1, causal: bool = False) -> None:
        self.heads, self.causal = heads, causal

    def fprop(self, inp: State, out: State) -> None:
        q, k, v = map(self._split_heads, np.split(inp.x, 3, axis=2))
        scores = self._mask_scores(q @ _transpose(k) / math.sqrt(q.shape[-1]), mask_of(inp))
        exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
        p = exponentials / exponentials.sum(axis=-1, keepdims=True)
        out.x = _join_heads(p @ v)
        out.saved.operands = q, k, v, p

    def bprop(self, inp: State, out: State) -> None:
        q, k, v, p = out.saved.operands
        dx = self._split_heads(out.dx)
        d_p = dx @ _transpose(v)
        d_scores = p * (d_p - (d_p * p).sum(axis=-1, keepdims=True)) / math.sqrt(q.shape[-1])
        d_q, d_k, d_v = d_scores @ k, _transpose(d_scores) @ q, _transpose(p) @ dx
        inp.dx = np.concatenate([_join_heads(part) for part in (d_q, d_k, d_v)], axis=2)

    def bbprop(self, inp: State, out: State) -> None:
        """The derivative of out[t] by the score of position s is p[t, s] · (v[s] - out[t])."""
        q, k, v, p = out.saved.operands
        ddx, y, d = self._split_heads(out.ddx), p @ v, q.shape[-1]
        weighted_squares = (ddx * y**2).sum(axis=-1, keepdims=True)
        cross_term = 2 * (ddx * y) @ _transpose(v)
        dd_scores = p**2 * (ddx @ _transpose(v**2) - cross_term + weighted_squares)
        mixed = np.einsum("bhts,bhsij->bhtij", p, v[..., None] * k[..., None, :], optimize=True)
        out_by_q = mixed - y[..., None] * (p @ k)[..., None, :]
        dd_q = np.einsum("bhti,bhtij->bhtj", ddx, out_by_q**2) / d
        dd_k, dd_v = _transpose(dd_scores) @ q**2 / d, _transpose(p**2) @ ddx
        inp.ddx = np.concatenate([_join_heads(part) for part in (dd_q, dd_k, dd_v)], axis=2)

    def _mask_scores(self, scores: Array, mask: Array | None) -> Array:
        """Set `scores` (batch, heads, queries, keys) to -inf for future and padded keys."""
        time = scores.shape[-1]
        if self.causal:
            scores = np.where(np.tri(time, dtype=bool), scores, -np.inf)
        if mask is not None:
            # The diagonal stays unmasked, so that no softmax row is fully masked.
            diagonal = np.eye(time, dtype=bool)
            scores = np.where(mask[:, None, None, :, 0] | diagonal, scores, -np.inf)
        return scores

    def _split_heads(self, x: Array) -> Array:
        """Reshape (batch, time, size) to (batch, heads, time, d)."""
        batch, time, size = x.shape
        return x.reshape(batch, time, self.heads, size // self.heads).transpose(0, 2, 1, 3)

    @classmethod
    def example(cls) -> Example:
        return cls(heads=2), (3, 5, 12)


def _join_heads(x: Array) -> Array:
    batch, heads, time, d = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, time, heads * d)


def _transpose(matrices: Array) -> Array:
    return matrices.transpose(0, 1, 3, 2)


class Attention(Sequential, stateless=True):
    """out = W₂ · softmax(q · kᵀ / √d) · v + bias₂, where [q, k, v] = W₁ · inp + bias₁

    `inp` and `out` are (batch, time, size). Each head uses d = size / heads of the features. With
    `causal`, a position attends only to itself and to earlier positions. The parameters are W₁,
    bias₁, W₂ and bias₂, as in PyTorch's `MultiheadAttention`.
    """

    _saved_fields = ("n_in",)

    def __init__(self, size: int, heads: int = 1, causal: bool = False, rng: Seed = None) -> None:
        self.n_in, rng = validate_count("size", size), np.random.default_rng(rng)
        if size % validate_count("heads", heads):
            raise ValueError(f"Attention's size={size} is not divisible by heads={heads}")
        super().__init__(
            Linear(size, 3 * size, rng),
            Bias(3 * size),
            DotProductAttention(heads, causal),
            Linear(size, size, rng),
            Bias(size),
        )

    def check_shapes(self, *shapes: Shape) -> None:
        check_sequences(self, shapes[0], self.n_in)

    @classmethod
    def example(cls) -> Example:
        return cls(4, heads=2, causal=True, rng=0), (3, 5, 4)
