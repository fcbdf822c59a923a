"""Tracking the epoch with the lowest score, and its weights."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from .._common.savable import Savable
from ..machines import Machine
from ..modules.snapshot import AttributeKey, Snapshot


@dataclass
class BestEpoch(Savable):
    """The lowest accepted `score`, and a `snapshot` of the machine at that epoch."""

    _saved_fields = ("score", "snapshot")

    score: float = math.inf
    snapshot: Snapshot | None = None

    def update(
        self,
        score: float,
        machine: Machine | None,
        min_delta: float = 0.0,
        changed_attributes: Collection[AttributeKey] = (),
    ) -> bool:
        """Record `score` and return True if it improves on the best by more than `min_delta`.

        An accepted score stores the variables and the statistics of `machine`, unless it is None.
        A change in the machine's set of variables invalidates earlier scores.
        """
        variables = machine.variables() if machine else []
        if self.snapshot and self.snapshot.variables != variables:
            self.score, self.snapshot = math.inf, None
        if not score < self.score - min_delta:
            return False
        snapshot = None
        if machine is not None:
            snapshot = Snapshot(variables, modules=machine.modules())
            snapshot.discard_settings(changed_attributes)
        self.score, self.snapshot = min(score, self.score), snapshot
        return True

    def restore(self) -> None:
        """Restore the machine's variables and statistics from the best epoch's snapshot, if any."""
        if self.snapshot is not None:
            self.snapshot.restore()
