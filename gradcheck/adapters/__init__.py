"""Adapters that present a user's code as a function of arrays and its gradient.

`common.py` contains the logic that they share. A framework is imported on first use.
"""

from collections.abc import Collection

from ...modules.state import Seed
from ..report import Argument, Report
from .common import Function


def check_torch(
    function: object,
    /,
    *inputs: object,
    order: int = 1,
    rng: Seed = 0,
    constants: Collection[Argument] = (),
    **keywords: object,
) -> Report:
    """Check the gradients of PyTorch code on the CPU.

    Tensors are found in nested arguments, and parameters in the modules that `function` calls. If
    some inputs require a gradient, only those are checked; otherwise all floating-point inputs are.
    A correct gradient must also stay the same with strided tensors, with unused outputs, and in a
    second backward pass.

    Args:
        function: A `torch.autograd.Function`, a function of tensors, or an `nn.Module`.
        *inputs: Its positional arguments. NumPy arrays are converted to tensors.
        order: 1, or 2 to check the double backward too.
        rng: A seed or a generator for the probes.
        constants: The indices or paths of the arrays that need no gradient.
        **keywords: Keyword arguments for `function`.

    Returns:
        The report of the check.
    """
    from .pytorch import adapter

    return adapter.check(function, inputs, keywords, _validate_order(order), rng, constants)


def check_jax(
    function: Function,
    /,
    *inputs: object,
    order: int = 1,
    rng: Seed = 0,
    constants: Collection[Argument] = (),
    **keywords: object,
) -> Report:
    """Check the gradients of JAX code, for every float in the pytrees of its arguments.

    Args:
        function: A `jax.custom_vjp`, a `custom_jvp`, or any function that JAX differentiates in
            reverse or forward mode.
        *inputs: Its positional arguments.
        order: 1, or 2 to check the second derivative too.
        rng: A seed or a generator for the probes.
        constants: The indices or paths of the Python floats that need no gradient.
        **keywords: Keyword arguments for `function`.

    Returns:
        The report of the check.
    """
    from . import jax

    return jax.check(function, inputs, keywords, _validate_order(order), rng, constants)


def _validate_order(order: int) -> int:
    if order not in (1, 2):
        raise ValueError(
            f"order must be 1 or 2, not {order!r}; if the function has an argument of that name, "
            "bind it with functools.partial"
        )
    return order
