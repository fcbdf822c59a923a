"""The result types of the readers and loaders."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Samples:
    """The rows of one file, in file order.

    Attributes:
        x: The features, of shape (rows, features).
        labels: The class index of each row, counted from 0.
    """

    x: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class Readings(Samples):
    """`Samples` with timestamps.

    Attributes:
        time: The `datetime64` timestamp of each row.
    """

    time: np.ndarray

    @property
    def time_of_day(self) -> np.ndarray:
        """The time of each row as a fraction of the day: 0 at midnight, 0.5 at noon."""
        return (self.time - self.time.astype("datetime64[D]")) / np.timedelta64(1, "D")


@dataclass(frozen=True, eq=False, kw_only=True)
class Description:
    """The metadata of a data set.

    Attributes:
        columns: The names of the features.
        classes: The names of the classes, indexed by label.
        credit: The attribution that must accompany any copy of the data.
        source: A description of where the files were read from.
    """

    columns: tuple[str, ...]
    classes: tuple[str, ...]
    credit: str
    source: str


@dataclass(frozen=True, eq=False)
class Dataset(Description, Samples):
    """A data set without a predefined split.

    It has the `x` and `labels` of `Samples`, and the metadata `columns`, `classes`, `credit` and
    `source`.
    """


@dataclass(frozen=True, eq=False)
class Mushrooms(Dataset):
    """The mushroom `Dataset`, in which `x` contains single letters.

    Attributes:
        symbols: The valid letters of each column, except "?", which denotes a missing value.
    """

    symbols: tuple[tuple[str, ...], ...]


@dataclass(frozen=True, eq=False)
class SplitDataset(Description):
    """A data set with a predefined split, and `columns`, `classes`, `credit` and `source`.

    Attributes:
        train: The training rows.
        test: The test rows.
    """

    train: Samples
    test: Samples


@dataclass(frozen=True, eq=False)
class Occupancy(Description):
    """The occupancy data set, with `columns`, `classes`, `credit` and `source`.

    Attributes:
        train: The rows of `datatraining.txt`.
        validation: The rows of `datatest.txt`, which the assignment does not use.
        test: The rows of `datatest2.txt`.
    """

    train: Readings
    validation: Readings
    test: Readings


@dataclass(frozen=True, eq=False)
class Problem:
    """The parsed input of the iris program.

    Attributes:
        hidden: The number of hidden nodes.
        x: The training inputs, of shape (rows, inputs).
        targets: The training targets, of shape (rows, outputs).
        test_x: The test inputs, of shape (test rows, inputs).
        test_text: The original text of each test row.
    """

    hidden: int
    x: np.ndarray
    targets: np.ndarray
    test_x: np.ndarray
    test_text: tuple[str, ...]
