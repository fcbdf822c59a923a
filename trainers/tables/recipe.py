"""The settings of `train_table`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...modules.module import validate_count


@dataclass(frozen=True)
class Recipe:
    """The settings of `train_table`. A setting left at None is chosen from the table.

    - `task`: "classification" or "regression"; by default inferred from the target column.
    - `hidden`, `activation`: each network's hidden layer sizes and activation function.
    - `dropout`, `lr`, `weight_decay`: the dropout rate, and AdamW's initial learning rate and
      weight decay.
    - `batch_size`, `epochs`: the rows per step, and the maximum number of epochs.
    - `patience`: the number of epochs without improvement after which training stops.
    - `holdout`: the fraction of rows that is used for the score and never trained on. By default
      15% are scored with trial networks, and the final model trains on all rows.
    - `seed`: seeds the splits and the networks.
    - `ignore`, `numeric`, `categorical`: names of columns to exclude, or to read as that type.
    - `decimal`: the decimal separator, "." or ",".
    - `keep_case`: whether labels that differ only in letter case are distinct.
    - `networks`: the number of networks in the ensemble.
    """

    task: str | None = None
    hidden: Sequence[int] = (64, 64, 64)
    activation: str = "relu"
    dropout: float | None = None
    lr: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    patience: int | None = None
    holdout: float | None = None
    seed: int = 0
    ignore: Sequence[str] = ()
    numeric: Sequence[str] = ()
    categorical: Sequence[str] = ()
    decimal: str | None = None
    keep_case: bool = False
    networks: int | None = None

    def __post_init__(self) -> None:
        if self.task not in (None, "classification", "regression"):
            raise ValueError(f"`task` must be classification or regression, not {self.task!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'`decimal` must be "." or ",", not {self.decimal!r}')
        for size in self.hidden:
            validate_count("a hidden size", size)
        for name in "batch_size", "epochs", "patience", "networks":
            if (value := getattr(self, name)) is not None:
                validate_count(f"`{name}`", value)
        for name in "dropout", "holdout":
            if (value := getattr(self, name)) is not None and not 0 <= value < 1:
                raise ValueError(f"`{name}` must be at least 0 and below 1, not {value}")
        for name in "lr", "weight_decay", "seed":
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise ValueError(f"`{name}` must be at least 0, not {value}")
        for name in "ignore", "numeric", "categorical":
            if isinstance(value := getattr(self, name), str):
                raise TypeError(f"`{name}` takes a list of column names, as in [{value!r}]")
