"""Read and write Lush matrix files, which are unrelated to MATLAB's `.mat` files.

A binary file contains 32-bit integers (magic number, number of dimensions, sizes) and then the
elements in row-major order, all in the writer's byte order. The magic number identifies the byte
order and the dtype. An ASCII file contains `.MAT`, the number of dimensions, the sizes and the
elements.
"""

import math
import os
import struct
from array import array
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import ArrayLike

from .lines import FilePath, is_number, open_lines, quote_fields

PACKED_MAGIC = 0x1E3D4C52  # fixed point: a signed byte in units of 1/16
LONG_MAGIC = 0x1E3D4C58  # a C long, whose width depends on the platform; read-only
DTYPE_BY_MAGIC = {
    0x1E3D4C51: "f4",
    PACKED_MAGIC: "i1",
    0x1E3D4C53: "f8",
    0x1E3D4C54: "i4",
    0x1E3D4C55: "u1",
    0x1E3D4C56: "i2",
    0x1E3D4C57: "i1",
    LONG_MAGIC: "i8",
    0x1E3D4C59: "u4",
    0x1E3D4C5A: "u8",
    0x1E3D4C5B: "i8",
}
MAGIC_BY_DTYPE = {
    type_code: magic
    for magic, type_code in DTYPE_BY_MAGIC.items()
    if magic not in (PACKED_MAGIC, LONG_MAGIC)
}
DTYPE_BY_IDX_CODE = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}
BYTE_ORDERS = {"little": "<", "big": ">"}

UNSIZED = -1  # the number of dimensions of an unsized matrix, which has no sizes or elements
NDIM_RANGE = range(UNSIZED, 12)
SIZE_RANGE = range(1, 2**31)


def read_matrix(path: FilePath) -> np.ndarray:
    """Read a binary or ASCII Lush matrix, or an IDX file such as MNIST's, from `path`.

    The array has the file's dtype, in native byte order. A packed matrix is read as float32 and an
    ASCII matrix as float64. An unsized matrix has shape (0,). A malformed file raises a ValueError.
    """
    with open(path, "rb") as file:
        prefix = file.read(4)
        for name in ("little", "big"):
            if (magic := int.from_bytes(prefix, name)) in DTYPE_BY_MAGIC:
                order = BYTE_ORDERS[name]
                matrix = _read_elements(
                    file, _read_shape(file, order), order + DTYPE_BY_MAGIC[magic]
                )
                return np.asarray(matrix / np.float32(16)) if magic == PACKED_MAGIC else matrix
        if len(prefix) == 4 and prefix[:2] == b"\0\0" and prefix[2] in DTYPE_BY_IDX_CODE:
            shape = _read_integers(file, ">", prefix[3], SIZE_RANGE, "a size")
            return _read_elements(file, shape, ">" + DTYPE_BY_IDX_CODE[prefix[2]])
        if b".MAT" not in prefix + file.read(4096):
            found = f"{prefix!r}; MATLAB files and compressed files are not Lush matrices"
            raise _make_error(
                file, 0, "a Lush magic number or .MAT", found if prefix else "no data"
            )
    return _read_ascii(path)


def write_matrix(
    path: FilePath,
    matrix: ArrayLike,
    *,
    form: Literal["binary", "packed", "ascii"] = "binary",
    byteorder: Literal["little", "big"] = "little",
) -> None:
    """Write an array as a Lush matrix.

    Args:
        path: The output file. It is not modified if the other arguments are invalid.
        matrix: A numeric or boolean array with at most 11 dimensions.
        form: "binary" preserves the dtype, "ascii" writes text at full precision, and "packed"
            rounds to multiples of 1/16 between -8 and 7.9375.
        byteorder: The byte order of a binary or packed file.
    """
    matrix = np.asarray(matrix)
    if form not in ("binary", "packed", "ascii"):
        raise ValueError(f"form must be 'binary', 'packed' or 'ascii', not {form!r}")
    if byteorder not in BYTE_ORDERS:
        raise ValueError(f"byteorder must be 'little' or 'big', not {byteorder!r}")
    if matrix.dtype == bool:
        matrix = matrix.astype(np.uint8)
    if (magic := MAGIC_BY_DTYPE.get(matrix.dtype.str[1:])) is None:
        raise ValueError(
            f"a Lush matrix cannot store dtype {matrix.dtype}; cast matrix to float64 or int32"
        )
    if matrix.shape == (0,):
        header = [UNSIZED]
    elif matrix.ndim in NDIM_RANGE and all(size in SIZE_RANGE for size in matrix.shape):
        header = [matrix.ndim, *matrix.shape]
    else:
        raise ValueError(
            f"a Lush matrix cannot have shape {matrix.shape}; the limit is {NDIM_RANGE[-1]} "
            f"dimensions of sizes 1 to {SIZE_RANGE[-1]}"
        )

    if form == "ascii":
        with open(path, "w", encoding="ascii", newline="\n") as file:
            print(".MAT", *header, file=file)
            file.writelines(f"{value.item()!r}\n" for value in matrix.flat)
        return
    if form == "packed":
        magic, matrix = PACKED_MAGIC, _to_fixed_point(matrix)
    order = BYTE_ORDERS[byteorder]
    header = [magic, *header, *[1] * _count_padding_sizes(header[0])]
    elements = np.ascontiguousarray(matrix, order + DTYPE_BY_MAGIC[magic])
    with open(path, "wb") as file:
        file.write(struct.pack(f"{order}{len(header)}i", *header))
        file.write(elements.data)


def _count_padding_sizes(ndim: int) -> int:
    """Return the number of 1s that pad a binary header of one or two sizes to three sizes."""
    return 3 - ndim if ndim in (1, 2) else 0


def _to_fixed_point(matrix: np.ndarray) -> np.ndarray:
    is_out_of_range = ~((matrix >= -8) & (matrix <= 127 / 16))
    if is_out_of_range.any():
        raise ValueError(
            f"form='packed' requires values from -8 to 7.9375, not {matrix[is_out_of_range][0]}; "
            "use form='binary'"
        )
    return np.rint(matrix * 16.0)


def _read_shape(file: BinaryIO, order: str) -> tuple[int, ...]:
    (ndim,) = _read_integers(file, order, 1, NDIM_RANGE, "the number of dimensions")
    if ndim == UNSIZED:
        return (0,)
    shape = _read_integers(file, order, ndim, SIZE_RANGE, "a size")
    _read_integers(file, order, _count_padding_sizes(ndim), range(1, 2), "a padding size")
    return shape


def _read_integers(
    file: BinaryIO, order: str, count: int, allowed: range, description: str
) -> tuple[int, ...]:
    values = []
    for _ in range(count):
        offset, word = file.tell(), file.read(4)
        if len(word) < 4:
            raise _make_error(file, offset, description, "the end of the file")
        values += struct.unpack(f"{order}i", word)
        if values[-1] not in allowed:
            raise _make_error(
                file, offset, f"{description} ({allowed[0]} to {allowed[-1]})", str(values[-1])
            )
    return tuple(values)


def _read_elements(file: BinaryIO, shape: tuple[int, ...], type_code: str) -> np.ndarray:
    dtype, count = np.dtype(type_code), math.prod(shape)
    required_bytes, remaining_bytes = (
        count * dtype.itemsize,
        os.fstat(file.fileno()).st_size - file.tell(),
    )
    if required_bytes > remaining_bytes:
        expected = f"{required_bytes} bytes of {dtype.name} for shape {shape}"
        raise _make_error(file, file.tell(), expected, f"{remaining_bytes}; is the file truncated?")
    matrix = np.fromfile(file, dtype, count).reshape(shape)
    return matrix if dtype.isnative else matrix.byteswap(inplace=True).view(dtype.newbyteorder())


def _read_ascii(path: FilePath) -> np.ndarray:
    with open_lines(path) as lines:
        if (prefix := lines.take_fields(1, ".MAT")) != [".MAT"]:
            raise lines.make_error(".MAT", quote_fields(*prefix))
        ndim = lines.take_integer(NDIM_RANGE, "the number of dimensions")
        sizes = tuple(lines.take_integer(SIZE_RANGE, "a size") for _ in range(ndim))
        shape = (0,) if ndim == UNSIZED else sizes
        count = math.prod(shape)
        expected = f"{count} numbers for shape {shape}"
        if count > (size := os.path.getsize(path)):
            raise lines.make_error(expected, f"a file of only {size} bytes")

        values = array("d")
        for fields in lines:
            remaining_count = count - len(values)
            values.fromlist(lines.parse_floats(fields[:remaining_count], finite_only=False))
            if len(fields) > remaining_count:
                # Lush ignores trailing text, but a trailing number means that the shape is wrong.
                if is_number(fields[remaining_count]):
                    raise lines.make_error(expected, "more")
                break
        if len(values) < count:
            raise lines.make_error(expected, f"the end of the file after {len(values)}")
    return np.asarray(values).reshape(shape)


def _make_error(file: BinaryIO, offset: int, expected: str, found: str) -> ValueError:
    return ValueError(f"{file.name}, byte {offset}: expected {expected}, found {found}")
