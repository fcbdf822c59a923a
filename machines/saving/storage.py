"""The saved file: one `.npz` archive with a JSON header and plain arrays, and no pickle.

The entry "header" is UTF-8 JSON: {"format": "bprop", "version": 3, "contents": {name: tree}}. The
trees are those of serialiser.py, and refer to the other entries.
"""

import contextlib
import json
import math
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.npyio import NpzFile

from ..._common.savable import STATE_VERSION
from ...modules.state import Shape
from .arrays import ArraySource, get_allocation_limit
from .constructor import IncompatibleFileError
from .deserialiser import Deserialiser
from .serialiser import Serialiser

_FOREIGN_FILE_MESSAGE = "it is an .npz file, but not a saved bprop machine"
_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, MemoryError),
    *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError),
)


def resolve_output_path(path: str | os.PathLike[str]) -> Path:
    """Return the file that saving to `path` would replace. Raise if it cannot be a regular file."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"cannot save {path}: the path is a directory; specify a file")
    if target.exists() and not target.is_file():  # the rename would replace it with a file
        raise OSError(f"cannot save {path}: the path is a device or a pipe; specify a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no directory {target.parent}")
    return target


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file, which is renamed to `path` when the block completes."""
    target = resolve_output_path(path)
    temporary_path = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        with temporary_path.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_objects(path: str | os.PathLike[str], **contents: object) -> None:
    """Save objects by name. If the process is killed, `path` has its old or its new contents."""
    serialiser = Serialiser()
    trees = serialiser.serialise_contents(contents)
    entries: dict[str, Any] = serialiser.arrays.build_entries()
    header = json.dumps({"format": "bprop", "version": STATE_VERSION, "contents": trees})
    with replace_atomically(path) as file:
        np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **entries)


def read_objects(
    path: str | os.PathLike[str], names: list[str], classes: Iterable[object]
) -> list[Any]:
    """Load the objects `names`, which must be the file's first objects, in their saved order."""
    classes = list(classes) if isinstance(classes, Iterable) else [classes]
    if invalid := [code for code in classes if not hasattr(code, "__name__")]:
        raise TypeError(f"classes must contain classes and functions, not {invalid[0]!r}")
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{path} is not a saved bprop machine (not an .npz file)")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as npz:
                source = _validate_archive(npz, os.fstat(file.fileno()).st_size)
                header = _read_header(npz)
                if missing := [name for name in names if name not in header["contents"]]:
                    raise IncompatibleFileError(f"the file contains no {missing[0]}")
                deserialiser = Deserialiser(source, classes, header["version"])
                return [deserialiser.deserialise(header["contents"][name]) for name in names]
        except IncompatibleFileError as error:
            raise ValueError(f"cannot load {path}: {error}") from error.__cause__
        except _CORRUPTION_ERRORS as error:
            raise ValueError(
                f"cannot load {path}: the file is truncated or corrupt ({error})"
            ) from error


def _validate_archive(npz: NpzFile, file_size: int) -> ArraySource:
    """Check the sizes and checksums of the entries, without loading any array."""
    archive = npz.zip
    assert archive is not None
    byte_count = sum(entry.file_size for entry in archive.infolist())
    if byte_count > get_allocation_limit(file_size):
        raise IncompatibleFileError(
            f"the file's {file_size:,} bytes decompress to {byte_count:,}, more memory than the "
            f"allocation limit of {get_allocation_limit(file_size):,} bytes"
        )
    # numpy reads only the length that an array's header states, so it may not verify the checksum.
    if damaged_name := archive.testzip():
        raise ValueError(f"{damaged_name} fails its checksum")
    if "header.npy" not in archive.namelist():
        raise IncompatibleFileError(_FOREIGN_FILE_MESSAGE)
    shapes = [_read_shape(archive, entry) for entry in archive.infolist()]
    # The minimum prevents compression from raising the allocation limit.
    return ArraySource(npz.__getitem__, shapes, min(byte_count, 4 * file_size))


def _read_shape(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Shape:
    with archive.open(entry) as stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    if math.prod(shape) * max(1, dtype.itemsize) > entry.file_size:
        raise ValueError(
            f"{entry.filename} declares shape {shape}, which requires more memory than the "
            f"{entry.file_size:,} bytes stored"
        )
    return shape


def _read_header(npz: NpzFile) -> dict[str, Any]:
    data = npz["header"].tobytes()
    if not data.startswith(b'{"format": "bprop"'):
        raise IncompatibleFileError(_FOREIGN_FILE_MESSAGE)
    header = json.loads(data)
    if header["version"] not in range(1, STATE_VERSION + 1):
        raise IncompatibleFileError(
            f"the file has format version {header['version']}, and this bprop reads versions up to "
            f"{STATE_VERSION}; upgrade bprop"
        )
    return header
