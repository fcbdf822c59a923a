"""Import a module that depends on the side effects of its imports."""

import contextlib
import importlib
import sys
from types import ModuleType


def import_eagerly(name: str) -> ModuleType:
    """Import the module `name` and its dependencies now, even under `-X lazy_imports=all`."""
    with contextlib.ExitStack() as stack:
        if sys.version_info >= (3, 15):
            stack.callback(sys.set_lazy_imports, sys.get_lazy_imports())
            sys.set_lazy_imports("normal")
        return importlib.import_module(name)
