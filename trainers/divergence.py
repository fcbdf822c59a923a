"""The checks on the result of training: divergence, and counters that float32 cannot hold."""

from collections.abc import Iterable, Sequence

import numpy as np

from .._common.warning import warn_caller
from ..modules import Buffer, Module
from ..modules.state import Array

#: The divergence threshold of the loss, as a multiple of the data's squared maximum magnitude.
LOSS_LIMIT = 1e20
FLOAT32_INTEGER_LIMIT = 2**24


def has_diverged(loss: float, arrays: Iterable[Array], batches: Iterable[Sequence[Array]]) -> bool:
    """Return whether `loss` exceeds the scaled `LOSS_LIMIT`, or any of `arrays` is not finite.

    `arrays` are the weights and the optimiser's state. `batches` is read only for a large loss.
    """
    if not all(np.isfinite(array).all() for array in arrays):
        return True
    if abs(loss) < LOSS_LIMIT:
        return False
    scale = max(float(np.abs(array).max()) for batch in batches for array in batch)
    return not abs(loss) < LOSS_LIMIT * scale * scale


def format_advice(learning_rate: float | None) -> str:
    """Return the usual remedies for divergence, as the end of an error message."""
    advice = "scale the inputs and targets (encoder=Standardise())"
    if learning_rate is None:
        return advice
    rates = f"lr={learning_rate / 10:g} instead of {learning_rate:g}"
    return f"try a lower learning rate ({rates}), or {advice}"


def find_counters(modules: Iterable[Module], dtype: np.dtype) -> list[tuple[str, Buffer]]:
    """Return the float32 buffers of user-defined modules that may be counters, with their names."""
    return [
        (f"{type(module).__name__}.{path}", buffer)
        for module in modules
        if dtype == np.float32 and not module.is_stateless
        for path, buffer in module.named_buffers().items()
        if "." not in path and (buffer.x == np.rint(buffer.x)).all() and not _is_saturated(buffer)
    ]


def warn_of_saturated_counters(counters: list[tuple[str, Buffer]]) -> bool:
    """Warn about and remove the `counters` too large to increment. Return whether any was."""
    saturated = [(name, buffer) for name, buffer in counters if _is_saturated(buffer)]
    for name, buffer in saturated:
        counters.remove((name, buffer))
        warn_caller(
            f"the Buffer {name} has reached {FLOAT32_INTEGER_LIMIT:,}, above which float32 cannot "
            "represent every integer, so increments may be lost to rounding; use dtype=np.float64"
        )
    return bool(saturated)


def _is_saturated(buffer: Buffer) -> bool:
    return bool((np.abs(buffer.x) >= FLOAT32_INTEGER_LIMIT).any())
