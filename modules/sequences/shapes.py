"""Shape validation for the layers that take sequences."""

from ..module import Module
from ..protocol import ModuleError
from ..state import Shape


def check_sequences(module: Module, shape: Shape, n_in: int | None = None) -> None:
    """Raise unless the shape is (batch, time, n_in), with at least one time step."""
    if len(shape) == 3 and shape[1] > 0 and n_in in (None, shape[2]):
        return
    advice = "match its size to the width of its input"
    if len(shape) == 2:
        advice = "for one number per step pass x[:, :, None], and for ids put an Embedding first"
    elif shape[1] == 0:
        advice = "a sequence needs at least one step"
    raise ModuleError(
        f"{module:short} takes shape (batch, time, {n_in or 'n'}) but got {shape}; {advice}"
    )
