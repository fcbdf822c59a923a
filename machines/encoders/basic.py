"""The `Encoder` base class, and the encoders for arrays of numbers or symbols.

A machine fits its encoder once, on its first training set, and saves the encoder with its weights.
"""

from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from ..._common.savable import Savable
from ...modules.state import Array
from ..rows import as_floats, as_rows, is_missing, iter_row_slices


class Encoder(Savable):
    """The base class of encoders, which transform raw rows into a network's input.

    A subclass defines `encode`, and also `learn` if it needs statistics of the training rows.
    Callers use `fit(x)` on rows of shape (n, ...), and then `transform(x)`.
    """

    columns: tuple[int, ...] | None = None  # the shape of one training row; None until fitted
    takes_numbers = False  # whether a machine rejects non-numeric cells before encoding
    _saved_fields = ("columns", "takes_numbers")
    #: Whether `encode` modifies nothing, so that threads may call it concurrently. Declare it with
    #: `class Name(Encoder, stateless=True)`. Subclasses do not inherit it.
    is_stateless: ClassVar[bool] = False

    def __init_subclass__(cls, *, stateless: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.is_stateless = stateless

    def learn(self, rows: Array) -> None:
        """Compute and store statistics of the training `rows`. The default does nothing."""

    def encode(self, rows: Array) -> Array:
        """Return the encoding of `rows`. It must treat rows independently and not modify them."""
        raise NotImplementedError

    def as_rows(self, x: object) -> Array:
        """Convert `x` to an array with one row per sample."""
        return as_rows(x)

    @property
    def fitted(self) -> bool:
        """Whether `fit` has been called."""
        return self.columns is not None

    def fit(self, x: object) -> Self:
        """Learn the statistics of the rows `x`, and return this encoder."""
        rows = self.as_rows(x)
        if not len(rows):
            raise ValueError(f"{self} cannot be fitted: x has no rows")
        self.learn(rows)
        self.columns = rows.shape[1:]
        return self

    def transform(self, x: object) -> Array:
        """Return the encoding of `x`, whose rows must have the shape of those given to `fit`."""
        rows = self.as_rows(x)
        if not self.fitted:
            raise ValueError(f"{self} is not fitted; call fit(x), or train the machine, first")
        if rows.shape[1:] != self.columns:
            raise ValueError(
                f"{self} was fitted on rows of shape {self.columns} but got {rows.shape[1:]}"
            )
        return self.encode(rows)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Scaler(Encoder):
    """(x - offset) / scale, column by column

    The base class of affine encoders. A subclass sets `offset` and `scale` in `learn`. The input
    and the output have shape (n, columns).
    """

    takes_numbers = True
    offset: Array
    scale: Array
    _saved_fields = ("offset", "scale")

    def encode(self, rows: Array) -> Array:
        return (rows.astype(float, copy=False) - self.offset) / self.scale

    def inverse(self, encoded: Array) -> Array:
        """Return the raw rows whose encoding is `encoded`."""
        return encoded * self.scale + self.offset


class MinMax(Scaler, stateless=True):
    """Map each column's training minimum to 0 and its maximum to 1. A constant column maps to 0.

    The input and the output have shape (n, columns).
    """

    def learn(self, rows: Array) -> None:
        self.offset, high = _compute_column_range(rows)
        self.scale = np.where(high > self.offset, high - self.offset, 1.0)


class Standardise(Scaler, stateless=True):
    """Give each column mean 0 and standard deviation 1 on the training rows.

    A constant column maps to 0. The input and the output have shape (n, columns).

    >>> Standardise().fit([[1.0], [3.0]]).transform([[2.0], [5.0]]).tolist()
    [[0.0], [3.0]]
    """

    def learn(self, rows: Array) -> None:
        low, high = _compute_column_range(rows)
        span = np.where(high > low, high - low, 1.0)  # scaling to [0, 1] prevents overflow

        def compute_moment(power: int, centre: Array | float) -> Array:
            chunks = (
                (rows[chunk].astype(float) - low) / span - centre for chunk in iter_row_slices(rows)
            )
            return np.sum([(chunk**power).sum(axis=0) for chunk in chunks], axis=0) / len(rows)

        centre = compute_moment(1, 0.0)
        self.offset = low + span * centre
        self.scale = np.where(high > low, span * np.sqrt(compute_moment(2, centre)), 1.0)


class Log(Encoder, stateless=True):
    """log(x + shift), which compresses counts and other long-tailed columns

    Every value must exceed `-shift`. The input and the output have shape (n, columns).
    """

    takes_numbers = True
    _saved_fields = ("shift",)

    def __init__(self, shift: float = 1.0) -> None:
        self.shift = shift

    def encode(self, rows: Array) -> Array:
        shifted = as_floats(rows, float) + self.shift
        if (shifted <= 0).any():
            column = np.argwhere(shifted <= 0)[0][1]
            raise ValueError(
                f"{self} requires values above {-self.shift}, but column {column} has the minimum "
                f"{np.min(shifted[:, column]) - self.shift:g}"
            )
        return np.log(shifted)

    def __repr__(self) -> str:
        return f"Log({self.shift})"


class OneHot(Encoder, stateless=True):
    """One 0/1 column per symbol of each input column. A missing or unseen symbol gives all zeros.

    `symbols` lists each column's symbols; by default they are those of the training rows. None, NaN
    and the values in `missing` are never symbols.

    An input of shape (n, columns) gives an output of shape (n, total number of symbols).
    """

    _saved_fields = (("given", "declared_symbols"), "missing", "symbols")

    def __init__(
        self,
        symbols: Iterable[Iterable[Hashable]] | None = None,
        missing: Iterable[Hashable] = ("?", ""),
    ) -> None:
        self.declared_symbols = None if symbols is None else [list(column) for column in symbols]
        self.missing = (missing,) if isinstance(missing, str) else tuple(missing)
        self.symbols: list[list[Hashable]] = []

    def learn(self, rows: Array) -> None:
        if rows.ndim != 2 or (
            self.declared_symbols is not None and len(self.declared_symbols) != rows.shape[1]
        ):
            expected = (
                "any number of" if self.declared_symbols is None else len(self.declared_symbols)
            )
            raise ValueError(
                f"OneHot expects a 2-D array with {expected} columns, not shape {rows.shape}"
            )
        candidates = self.declared_symbols or (
            sorted(set(column.tolist()), key=str) for column in rows.T
        )
        self.symbols = [
            [symbol for symbol in column if self._is_symbol(symbol)] for column in candidates
        ]

    def encode(self, rows: Array) -> Array:
        blocks = []
        for column, symbols in zip(rows.T, self.symbols, strict=True):
            index_by_symbol = {symbol: index for index, symbol in enumerate(symbols)}
            codes = np.array([index_by_symbol.get(cell, -1) for cell in column.tolist()])
            blocks.append(codes[:, None] == np.arange(len(symbols)))
        return np.hstack(blocks).astype(float)

    def _is_symbol(self, cell: Hashable) -> bool:
        return not is_missing(cell) and cell not in self.missing


class Chain(Encoder, stateless=True):
    """Several encoders applied in sequence, as in `Chain(Log(0.1), Standardise())`."""

    _saved_fields = ("encoders",)

    def __init__(self, *encoders: Encoder) -> None:
        if not encoders or not all(isinstance(encoder, Encoder) for encoder in encoders):
            raise TypeError(f"Chain takes one or more encoders, as in Chain(a, b), not {encoders}")
        self.encoders = list(encoders)
        self.takes_numbers = encoders[0].takes_numbers

    def learn(self, rows: Array) -> None:
        for encoder in self.encoders[:-1]:
            rows = encoder.fit(rows).transform(rows)
        self.encoders[-1].fit(rows)

    def encode(self, rows: Array) -> Array:
        for encoder in self.encoders:
            rows = encoder.transform(rows)
        return rows

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self.encoders))})"


def _compute_column_range(rows: Array) -> tuple[Array, Array]:
    """Return each column's minimum and maximum. Raise ValueError unless every value is finite."""
    chunks = (
        as_floats(rows[chunk], float, first_row=chunk.start) for chunk in iter_row_slices(rows)
    )
    lows, highs = zip(*((chunk.min(axis=0), chunk.max(axis=0)) for chunk in chunks), strict=True)
    return np.min(lows, axis=0), np.max(highs, axis=0)
