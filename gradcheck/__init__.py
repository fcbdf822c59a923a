"""A finite-difference checker for hand-written backward passes, with no tolerances to tune.

`numerical/` implements the method, and `adapters/` converts functions, objects, and PyTorch and JAX
code to its interface. `networks.py` does the same for a `Module`, through `runner.py`, and adds the
checks in `contract.py`. The Hypothesis strategies are in `bprop.gradcheck.strategies`.
"""

from .adapters import check_jax, check_torch
from .adapters.functions import check_function, check_pair
from .adapters.jacobians import check_jacobian
from .adapters.objects.adapter import check_object
from .curvature import check_bbprop
from .networks import assert_gradients, check
from .report import Finding, Report
from .teaching import Jacobian, jacobian, plot_jacobian, plot_steps

__all__ = [
    "Finding",
    "Jacobian",
    "Report",
    "assert_gradients",
    "check",
    "check_bbprop",
    "check_function",
    "check_jacobian",
    "check_jax",
    "check_object",
    "check_pair",
    "check_torch",
    "jacobian",
    "plot_jacobian",
    "plot_steps",
]
