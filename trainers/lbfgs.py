"""L-BFGS, by SciPy, on the flat vector of all trained parameters."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from ..modules import Param
from ..modules.state import Array
from .optimisers import Optimiser, validate_range


@dataclass(eq=False)
class LBFGS(Optimiser):
    """A full-batch quasi-Newton method. One iteration counts as an epoch.

    It stores the last `corrections` updates, within one fit only. It stops once no element of the
    gradient exceeds `tolerance`, or the loss decreases by at most `least_fall` · max(1, loss). The
    line search requires a deterministic loss, so dropout and noise are disabled.
    """

    _saved_fields = ("corrections", "tolerance", "weight_decay", "decay_biases", "least_fall")

    corrections: int = 10
    tolerance: float = 1e-7
    weight_decay: float = 0.0
    _: KW_ONLY
    decay_biases: bool = True
    least_fall: float = 0.0
    minimises: ClassVar[bool] = True

    def check(self) -> None:
        super().check()
        validate_range(self, "corrections", minimum=1)
        validate_range(self, "tolerance")
        validate_range(self, "least_fall")

    def minimise(
        self,
        params: list[Param],
        loss: Callable[[], float],
        iterations: int,
        after: Callable[[float], bool],
    ) -> str:
        from scipy.optimize import OptimizeResult, minimize

        split_indices = np.cumsum([param.x.size for param in params])[:-1]
        accepted = np.concatenate([param.x.ravel() for param in params], dtype=float)
        energy = 0.0

        def assign_weights(flat: Array) -> float:
            """Assign `flat` to the parameters, and return the L2 penalty."""
            for param, values in zip(params, np.split(flat, split_indices), strict=True):
                param.x = values.reshape(param.x.shape)
            return sum(self.get_weight_decay(p.x) / 2 * float(np.vdot(p.x, p.x)) for p in params)

        def compute_objective(flat: Array) -> tuple[float, Array]:
            nonlocal energy
            penalty = assign_weights(flat)
            energy = loss()
            gradients = [self.add_decay_gradient(param.x, param.dx).ravel() for param in params]
            return energy + penalty, np.concatenate(gradients, dtype=float)

        def accept_iteration(intermediate_result: OptimizeResult) -> None:
            # The line search's last evaluation is at the accepted point, so `energy` is current.
            if np.isfinite(energy):
                accepted[:] = intermediate_result.x
            if after(energy):
                raise StopIteration

        options = {"maxcor": self.corrections, "gtol": self.tolerance, "ftol": self.least_fall}
        options |= {"maxiter": iterations, "maxfun": 100 * iterations}
        try:
            result = minimize(
                compute_objective,
                accepted,
                jac=True,
                method="L-BFGS-B",
                callback=accept_iteration,
                options=options,
            )
        finally:
            assign_weights(accepted)
        if not np.isfinite(energy):
            after(energy)
        reached_limit = result.nit >= iterations
        return "" if reached_limit else "converged: L-BFGS can lower the loss no further"
