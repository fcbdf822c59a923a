"""Execute a user's Python file as a module, to access the classes that it defines."""

import hashlib
import os
import sys
import types
from pathlib import Path


def run_file(path: str | os.PathLike[str], source: bytes | None = None) -> types.ModuleType:
    """Execute the file at `path` in this process, as an import would, and return the module.

    Its `if __name__ == "__main__":` block does not run. An unchanged file runs only once, and has
    the same module name in every process, so instances of its classes can be pickled.
    If `source` is not None, it is executed instead of the file's contents.
    """
    path = Path(path).resolve()
    source = path.read_bytes() if source is None else source
    digest = hashlib.sha256(bytes(path) + source).hexdigest()
    name = f"submission_{digest[:12]}"
    if name not in sys.modules:
        # importlib would write a __pycache__, whose timestamps miss an edit within a second.
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
