import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from bprop.datasets import read_matrix, write_matrix

# Each entry pairs the last byte of a magic number with the struct code of its element type.
STRUCT_CODES = {0x51: "f", 0x53: "d", 0x54: "i", 0x55: "B", 0x56: "h", 0x57: "b", 0x59: "I"}
STRUCT_CODES |= {0x5A: "Q", 0x5B: "q"}
shapes = hnp.array_shapes(min_dims=0, max_dims=4, max_side=3)
byteorders = st.sampled_from(["little", "big"])


def make_header(magic_byte, *integers, order="<"):
    return struct.pack(f"{order}{1 + len(integers)}i", 0x1E3D4C00 + magic_byte, *integers)


@pytest.mark.parametrize(("byteorder", "order"), [("little", "<"), ("big", ">")])
@pytest.mark.parametrize(("magic_byte", "code"), STRUCT_CODES.items())
def test_binary_layout_matches_the_format(sample_path, byteorder, order, magic_byte, code):
    content = make_header(magic_byte, 2, 2, 3, 1, order=order) + struct.pack(
        f"{order}6{code}", *range(6)
    )
    matrix = np.arange(6, dtype=code).reshape(2, 3)
    write_matrix(sample_path, np.asfortranarray(matrix), byteorder=byteorder)
    assert sample_path.read_bytes() == content
    sample_path.write_bytes(content + b"trailing text")
    np.testing.assert_array_equal(read_matrix(sample_path), matrix, strict=True)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (make_header(0x52, 1, 2, 1, 1, order=">") + b"\xf0\x08", [-1, 0.5]),
        (make_header(0x58, 1, 1, 1, 1) + struct.pack("<q", -(2**40)), [-(2**40)]),
        (make_header(0x55, 0) + b"\x07", 7),
        (make_header(0x51, -1), []),
        (b"\0\0\x0b\x02" + struct.pack(">2i2h", 1, 2, 300, -1), [[300, -1]]),
        (b".MAT 2 2 2\n+1.0 2 3\n\n4\nthe end", [[1, 2], [3, 4]]),
    ],
    ids=["packed", "long", "scalar", "unsized", "idx", "ascii"],
)
def test_read_matrix_decodes_each_format_variant(sample_path, content, expected):
    sample_path.write_bytes(content)
    assert read_matrix(sample_path).tolist() == expected


@given(
    hnp.arrays(st.sampled_from([*STRUCT_CODES.values(), ">f8"]), shapes | st.just((0,))), byteorders
)
def test_binary_round_trip_preserves_the_matrix(sample_path, matrix, byteorder):
    write_matrix(sample_path, matrix, byteorder=byteorder)
    native = matrix.astype(matrix.dtype.newbyteorder("="))
    np.testing.assert_array_equal(read_matrix(sample_path), native, strict=True)


@given(hnp.arrays("f8", shapes, elements=st.floats(-8, 7.9375)), byteorders)
def test_packed_format_quantises_to_multiples_of_one_sixteenth(sample_path, matrix, byteorder):
    write_matrix(sample_path, matrix, form="packed", byteorder=byteorder)
    np.testing.assert_array_equal(read_matrix(sample_path), np.round(matrix * 16) / 16)


@given(matrix=hnp.arrays(st.sampled_from("fdi"), shapes), data=st.data())
def test_ascii_round_trip_ignores_white_space_and_line_endings(
    sample_path, file_variants, matrix, data
):
    write_matrix(sample_path, matrix, form="ascii")
    sample_path.write_bytes(
        data.draw(file_variants(map(str.split, sample_path.read_text().splitlines())))
    )
    np.testing.assert_array_equal(read_matrix(sample_path), matrix.astype(float), strict=True)


@given(shapes, st.sampled_from(["binary", "packed", "ascii"]), st.data())
def test_truncated_file_raises(sample_path, shape, form, data):
    write_matrix(sample_path, np.ones(shape, np.int16), form=form)
    content = sample_path.read_bytes().removesuffix(b"\n")
    sample_path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(ValueError, match=r"sample.txt, (byte|line) \d+: expected .*\Z"):
        read_matrix(sample_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_header(0x53, 2, 30000, 30000, 1) + bytes(8), "7200000000 bytes"),
        (make_header(0x53, 11, *[2**31 - 1] * 11), "truncated"),
        (make_header(0x53, 2**31 - 1), "number of dimensions"),
        (make_header(0x53, 1, 0, 1, 1), "byte 8: expected a size"),
        (make_header(0x55, 1, 1, 2, 1) + bytes(2), "padding"),
        (b"\0\0\x08\x01\x7f\xff\xff\xff", "truncated"),
        (b".MAT 2 30000 30000\n1\n", "line 1: expected 900000000 numbers"),
        (b".MAT 1 2\n1\n2\n3\n", "line 4: .* found more"),
        (b".MAT 1 2\n1\n2,5\n", "line 3: .* found '2,5'"),
        (b"MATLAB 5.0 MAT-file", "MATLAB"),
    ],
)
def test_malformed_file_raises_before_allocating(sample_path, content, message):
    sample_path.write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            read_matrix(sample_path)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        ([1j], {}, "complex128"),
        (np.zeros((0, 3)), {}, r"shape \(0, 3\)"),
        (np.zeros([1] * 12), {}, "11 dimensions"),
        ([8.0], {"form": "packed"}, "not 8.0"),
        ([np.nan], {"form": "packed"}, "not nan"),
        ([1], {"form": "text"}, "'text'"),
        ([1], {"byteorder": ">"}, "'>'"),
    ],
)
def test_invalid_write_leaves_the_existing_file_unchanged(sample_path, matrix, options, message):
    sample_path.write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        write_matrix(sample_path, matrix, **options)
    assert sample_path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("pattern", "shape", "total"),
    [
        ("lush/dig.pat", (480, 256), -83512),
        ("lush/dig.des", (480, 10), -3840),
        ("lush/sample-image.mat", (28, 28), 26280),
        ("lush/perceptron/patterns.mat", (10, 35), 83),
        ("lush/perceptron/desired.mat", (10, 10), -80),
        ("lush/sla/patterns.mat", (6, 16), -6),
        ("lush/sla/desired.mat", (6, 1), 0),
        ("eblearn/2.mat", (3, 32, 32), 0.068266),
        ("eblearn/*net044.mat", (2518,), 1.080901),
        ("eblearn/mnist_classes.mat", (10, 2), 525),
        ("eblearn/table_6_16_connect_60.mat", (60, 2), 645),
        ("eblearn/table_8_24_connect_96.mat", (96, 2), 1440),
    ],
)
def test_read_matrix_reads_files_from_lush_and_eblearn(real_data_directory, pattern, shape, total):
    (path,) = (real_data_directory / "lush-matrices").glob(pattern)
    matrix = read_matrix(path)
    assert matrix.shape == shape
    assert matrix.sum(dtype=float) == pytest.approx(total, abs=1e-6)
