"""One loader for each homework's data set.

`data`, or else the environment variable BPROP_DATA, names a directory with one subdirectory per
data set. It takes precedence over the shipped or downloaded copy. Rows are in file order.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from . import catalogue, names, uci
from .digits import read_digits
from .lines import FilePath
from .locate import locate_files
from .lush import read_matrix
from .records import Dataset, Mushrooms, Occupancy, Samples, SplitDataset


def load_spambase(data: FilePath | None = None) -> Dataset:
    """Load spambase: 4601 e-mails with 57 features each.

    The spam rows come first, so shuffle the rows before splitting them.

    Args:
        data: A directory to search first, by default the one that `BPROP_DATA` names. If it does
            not contain the data set, the copy shipped with bprop is read.
    """
    (samples,), metadata = _load_splits(catalogue.SPAMBASE, uci.read_spambase, data)
    return Dataset(
        samples.x,
        samples.labels,
        columns=names.SPAMBASE_COLUMNS,
        classes=names.SPAMBASE_CLASSES,
        **metadata,
    )


def load_iris(data: FilePath | None = None) -> Dataset:
    """Load iris: 150 flowers with four lengths each, sorted by species.

    Args:
        data: A directory to search first, by default the one that `BPROP_DATA` names. If it does
            not contain the data set, the copy shipped with bprop is read.
    """
    (samples,), metadata = _load_splits(catalogue.IRIS, uci.read_iris, data)
    return Dataset(
        samples.x,
        samples.labels,
        columns=names.IRIS_COLUMNS,
        classes=names.IRIS_CLASSES,
        **metadata,
    )


def load_mushroom(data: FilePath | None = None) -> Mushrooms:
    """Load mushroom: 8124 rows of 22 categorical features, in an order that is not random.

    Args:
        data: A directory to search first, by default the one that `BPROP_DATA` names. If it does
            not contain the data set, the copy shipped with bprop is read.
    """
    (samples,), metadata = _load_splits(catalogue.MUSHROOM, uci.read_mushroom, data)
    return Mushrooms(
        samples.x,
        samples.labels,
        symbols=tuple(map(tuple, names.MUSHROOM_SYMBOLS.values())),
        columns=tuple(names.MUSHROOM_SYMBOLS),
        classes=names.MUSHROOM_CLASSES,
        **metadata,
    )


def load_occupancy(data: FilePath | None = None) -> Occupancy:
    """Load occupancy: 8143, 2665 and 9752 minutes of five sensor readings in one office.

    Args:
        data: A directory to search first, by default the one that `BPROP_DATA` names. If it does
            not contain the data set, the files are downloaded and cached.
    """
    splits, metadata = _load_splits(catalogue.OCCUPANCY, uci.read_occupancy, data)
    return Occupancy(
        *splits, columns=names.OCCUPANCY_COLUMNS, classes=names.OCCUPANCY_CLASSES, **metadata
    )


def load_isolet(data: FilePath | None = None) -> SplitDataset:
    """Load ISOLET: 6238 training and 1559 test recordings of letters, with 617 features each.

    The files may be text or Lush matrices.

    Args:
        data: A directory to search first, by default the one that `BPROP_DATA` names. If it does
            not contain the data set, the files are downloaded and cached.
    """
    splits, metadata = _load_splits(catalogue.ISOLET, _read_isolet_split, data)
    return SplitDataset(
        *splits, columns=names.ISOLET_COLUMNS, classes=names.ISOLET_CLASSES, **metadata
    )


def load_digits(data: FilePath | None = None) -> SplitDataset:
    """Load the digits: 2500 training and 2500 test images of 196 pixels each, sorted by digit.

    Args:
        data: A directory to search first, by default the one that `BPROP_DATA` names. If it does
            not contain the data set, the files are downloaded and cached.
    """
    splits, metadata = _load_splits(catalogue.DIGITS, read_digits, data)
    return SplitDataset(
        *splits, columns=names.DIGIT_COLUMNS, classes=names.DIGIT_CLASSES, **metadata
    )


def _load_splits[Split: Samples](
    manifest: catalogue.DatasetManifest,
    read_file: Callable[[Path, int], Split],
    data: FilePath | None,
) -> tuple[list[Split], dict[str, str]]:
    paths, source = locate_files(manifest, data)
    splits = [
        read_file(path, file.row_count) for path, file in zip(paths, manifest.files, strict=True)
    ]
    return splits, {"credit": manifest.credit, "source": source}


def _read_isolet_split(path: Path, min_rows: int) -> Samples:
    if ".mat" not in path.suffixes:
        return uci.read_isolet(path, min_rows)
    x, n_features = read_matrix(path), len(names.ISOLET_COLUMNS)
    if x.shape[1:] != (n_features,) or len(x) < min_rows:
        raise ValueError(f"{path}: expected shape ({min_rows}, {n_features}), found {x.shape}")
    if not np.isfinite(x).all():
        row, column = np.argwhere(~np.isfinite(x))[0]
        location = f"{path}, row {row + 1}, column {column + 1}"
        raise ValueError(f"{location}: expected a finite number, found {x[row, column]}")

    labels_path = path.with_name(f"{path.stem}-labels.mat")
    labels = read_matrix(labels_path).ravel()
    if len(labels) != len(x):
        raise ValueError(f"{labels_path}: expected {len(x)} labels, found {len(labels)}")
    if (invalid_rows := np.flatnonzero(~np.isin(labels, range(len(names.ISOLET_CLASSES))))).size:
        location = f"{labels_path}, row {invalid_rows[0] + 1}"
        raise ValueError(f"{location}: expected a label (0 to 25), found {labels[invalid_rows[0]]}")
    return Samples(x.astype(np.float64, copy=False), labels.astype(np.int64))
