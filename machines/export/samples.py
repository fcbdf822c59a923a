"""Synthetic rows on which an exported graph is verified against its machine."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...modules import Dropout, Elementwise, GaussianNoise, Layer, Module
from ...modules.state import Array, Shape
from ..encoders import Encoder, OneHot, PiecewiseLinear, RobustScale, Scaler
from .encoding import list_stages

N_ROWS = 4


def infer_row_shape(net: Module, encoder: Encoder | None) -> Shape | None:
    """Return the row shape if the encoder or the first layer determines it; otherwise None."""
    if encoder is not None:
        return encoder.columns
    for module in net.named_modules().values():
        if isinstance(module, Layer):
            return (module.n_in,) if hasattr(module, "n_in") else None
        if not (
            module.named_children() or isinstance(module, Elementwise | Dropout | GaussianNoise)
        ):
            break
    return None


def iter_candidate_batches(
    shapes: Sequence[Shape], encoder: Encoder | None
) -> Iterator[list[Array]]:
    """Yield candidate batches, each with one array per input.

    Several distributions are needed: an embedding accepts only ids, and `Log` no negative values.
    """
    rng = np.random.default_rng(0)
    normal_samples = [rng.standard_normal((N_ROWS, *shape)) for shape in shapes]
    if encoder is not None and all(shape == encoder.columns for shape in shapes):
        yield [_map_to_training_range(list_stages(encoder)[0], z) for z in normal_samples]
    yield normal_samples
    yield [abs(z) for z in normal_samples]
    yield [(z > 0).astype(float) for z in normal_samples]
    yield [np.zeros_like(z) for z in normal_samples]
    yield [1e6 + z for z in normal_samples]


def _map_to_training_range(encoder: Encoder, z: Array) -> Array:
    """Map the standard normal samples `z` to the range of the encoder's training rows."""
    if isinstance(encoder, Scaler):
        return encoder.inverse(z)
    if isinstance(encoder, RobustScale):
        return encoder.median + encoder.spread * z
    rows = z.copy()
    if isinstance(encoder, PiecewiseLinear):
        rows[:, encoder.sources] = encoder.starts + encoder.lengths * z[:, encoder.sources]
    if isinstance(encoder, OneHot):
        for column, symbols in enumerate(encoder.symbols):
            rows[:, column] = np.resize(np.array(symbols, float), len(rows))
    return rows
