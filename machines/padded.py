"""Masks for the targets of padded sequences."""

from ..modules import Module, Padding
from ..modules.state import Array, Shape


def check_no_encoder_with_padding(net: Module, encoder: object, name: str) -> None:
    """Reject an encoder before `Padding`, since the encoder would fit and transform the padding."""
    if encoder is not None and has_padding(net):
        raise ValueError(
            f"{name}={encoder} would treat the padding as data; encode the sequences before "
            f"padding them, and pass {name}=None"
        )


def compute_padding_mask(net: Module, x: Array, shape: Shape) -> Array | None:
    """Return a mask of `shape` that is false at the padding, or None if `net` has no `Padding`."""
    first_layer = net
    while children := first_layer.named_children():
        first_layer = next(iter(children.values()))
    if not isinstance(first_layer, Padding) and not has_padding(net):
        return None
    if not isinstance(first_layer, Padding) or shape != x.shape[:2]:
        raise ValueError(
            "with a target per position, Padding must be the network's first layer, and the "
            f"targets must be aligned with x; got target shape {shape} and x shape {x.shape}"
        )
    return first_layer.compute_mask(x).reshape(shape)


def has_padding(net: Module) -> bool:
    """Return whether `net` contains a `Padding` module."""
    return any(isinstance(module, Padding) for module in net.named_modules().values())
