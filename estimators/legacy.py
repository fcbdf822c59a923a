"""The former paths of the classes that estimator pickles of version 2 refer to."""

import sys
from types import ModuleType

from ..modules.snapshot import Snapshot
from .monitor import StoppingState
from .network import ExposedArrays

_CLASS_BY_LEGACY_PATH = {
    ("bprop.estimators.network", "_UserList"): ExposedArrays,
    ("bprop.estimators.watch", "StoppingState"): StoppingState,
    ("bprop.machines.snapshot", "Snapshot"): Snapshot,
}


def register_legacy_paths() -> None:
    """Make each class importable by `pickle` under its former path."""
    for (module_name, class_name), cls in _CLASS_BY_LEGACY_PATH.items():
        setattr(sys.modules.setdefault(module_name, ModuleType(module_name)), class_name, cls)
