"""A lookup table that maps integer ids to vectors."""

import numpy as np

from .module import UNBOUNDED, Example, Module, validate_count
from .protocol import ModuleError
from .state import Seed, State
from .variables import Param

_MAX_FLOAT32_INTEGER = 2**24  # float32 represents every integer up to 2**24 exactly


class Embedding(Module, stateless=True):
    """out = weight[inp]

    `inp` is (batch, ...), `weight` is (n_ids, size) and `out` is (batch, ..., size). `inp` contains
    ids, which are integers from 0 to n_ids - 1 and have no gradient. The initial weights are
    standard normal.
    """

    output_range = UNBOUNDED
    _saved_fields = ("n_ids", "weight")

    def __init__(self, n_ids: int, size: int, rng: Seed = None) -> None:
        self.n_ids = validate_count("n_ids", n_ids)
        self.weight = Param(np.zeros((n_ids, validate_count("size", size))))
        self.forget(rng)

    def fprop(self, inp: State, out: State) -> None:
        ids = inp.x
        if ids.dtype == np.float32 and self.n_ids > _MAX_FLOAT32_INTEGER:
            raise ModuleError(
                f"{self}: n_ids={self.n_ids} exceeds {_MAX_FLOAT32_INTEGER:,}, above which float32 "
                "cannot represent every integer; use dtype=np.float64"
            )
        # A compiled step cannot branch on the data, but it does bounds-check every index.
        is_id = (ids >= 0) & (ids < self.n_ids) & (ids == np.floor(ids))
        out.saved.rows = np.where(is_id, ids, self.n_ids).astype(int)
        try:
            out.x = np.take(self.weight.x, out.saved.rows, axis=0)
        except IndexError:
            raise ModuleError(
                f"{self} got the id {ids[~is_id][0]:.10g}, but takes integers from 0 to "
                f"{self.n_ids - 1}; ids must not be scaled, and padded ids require a preceding "
                "Padding layer"
            ) from None

    def bprop(self, inp: State, out: State) -> None:
        inp.dx = 0.0
        np.add.at(self.weight.dx, out.saved.rows, out.dx)

    def bbprop(self, inp: State, out: State) -> None:
        inp.ddx = 0.0
        np.add.at(self.weight.ddx, out.saved.rows, out.ddx)

    def forget(self, rng: Seed = None) -> None:
        if not self.weight.frozen:  # each output reads one row, so the fan-in is 1
            self.weight.x = np.random.default_rng(rng).standard_normal(self.weight.x.shape)

    @classmethod
    def example(cls) -> Example:
        return cls(5, 4, rng=0), np.array([[0, 3], [3, 4], [1, 1]])
