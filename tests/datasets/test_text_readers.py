import gzip
import io
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bprop import datasets
from bprop.datasets.names import IRIS_CLASSES, MUSHROOM_SYMBOLS

SPACES = (" ", "\t", "  ")
COMMAS = (",", ", ", ",\t", "\t", ";")
HEADER = ["date", "Temperature", "Humidity", "Light", "CO2", "HumidityRatio", "Occupancy"]


@dataclass
class Case:
    """The fields of a file's lines, and the attributes that reading it must give."""

    rows: list
    expected: dict
    separators: tuple = COMMAS


def to_strings(values):
    return [str(value) for value in values]


def make_numeric_case_factory(n_features, label_strings):
    def make_case(rng):
        x, labels = rng.normal(size=(3, n_features)), rng.integers(len(label_strings), size=3)
        rows = [
            [*to_strings(row), label_strings[label]] for row, label in zip(x, labels, strict=True)
        ]
        return Case(rows, {"x": x, "labels": labels})

    return make_case


def make_mushroom_case(rng):
    x = np.array([rng.choice([*symbols, "?"], 3) for symbols in MUSHROOM_SYMBOLS.values()]).T
    labels = rng.integers(2, size=3)
    rows = [["ep"[label], *row] for row, label in zip(x, labels, strict=True)]
    return Case(rows, {"x": x, "labels": labels})


def make_occupancy_case(rng):
    case = make_numeric_case_factory(5, "01")(rng)
    seconds, quote = rng.integers(86400, size=3), rng.choice(['"', ""])
    for index, (row, second) in enumerate(zip(case.rows, seconds, strict=True)):
        timestamp = datetime(2015, 2, 4 + index) + timedelta(seconds=int(second))
        row[:0] = [f'"{index}"', quote + timestamp.isoformat(rng.choice([" ", "T"])) + quote]
    header = [f'"{name}"' for name in HEADER]
    return Case([header, *case.rows], {**case.expected, "time_of_day": seconds / 86400})


def make_digits_case(rng):
    images, labels, rows = rng.integers(9, size=(2, 14, 14)), rng.integers(10, size=2), []
    for image, label in zip(images, labels, strict=True):
        rows.append([f"train{label}-7"])
        rows += [[f".{pixel}" for pixel in line] for line in image]
        rows.append(to_strings(np.eye(10, dtype=int)[label]))
    return Case(rows, {"x": images.reshape(2, 196) / 10, "labels": labels}, SPACES)


def make_problem_case(rng):
    n_inputs, n_outputs, hidden, train_rows, test_rows = rng.integers(1, 5, size=5)
    train = rng.normal(size=(train_rows, n_inputs + n_outputs))
    test = rng.normal(size=(test_rows, n_inputs))
    rows = [[n_inputs], [hidden], train.shape, *train, test.shape, *test]
    expected = {"hidden": hidden, "x": train[:, :n_inputs], "targets": train[:, n_inputs:]}
    expected |= {"test_x": test, "test_text": [" ".join(to_strings(row)) for row in test]}
    return Case([to_strings(row) for row in rows], expected, SPACES)


CASE_FACTORIES = {
    "spambase": make_numeric_case_factory(57, "01"),
    "isolet": make_numeric_case_factory(617, [f"{index}." for index in range(1, 27)]),
    "iris": make_numeric_case_factory(4, IRIS_CLASSES),
    "mushroom": make_mushroom_case,
    "occupancy": make_occupancy_case,
    "digits": make_digits_case,
    "problem": make_problem_case,
}
for_each_format = pytest.mark.parametrize("format_name", CASE_FACTORIES)
generators = st.integers(0, 2**32).map(np.random.default_rng)


def read_file(format_name, path, rows=None, **options):
    if rows is not None:
        path.write_text("".join(" ".join(row) + "\n" for row in rows))
    return getattr(datasets, f"read_{format_name}")(path, **options)


def raises_at_line(path, line):
    return pytest.raises(ValueError, match=rf"^{re.escape(str(path))}, line {line}: expected .*\Z")


@for_each_format
@given(rng=generators, data=st.data())
def test_round_trip_ignores_separators_and_line_endings(
    format_name, sample_path, file_variants, rng, data
):
    case = CASE_FACTORIES[format_name](rng)
    sample_path.write_bytes(data.draw(file_variants(case.rows, case.separators)))
    result = read_file(format_name, sample_path)
    for name, value in case.expected.items():
        np.testing.assert_array_equal(getattr(result, name), value)


@for_each_format
@given(
    rng=generators,
    invalid_field=st.sampled_from(["oops", "nan", "-inf", "1e999", "1_0", "\x1b[2J"]),
)
def test_invalid_last_field_raises_with_its_line_number(
    format_name, sample_path, rng, invalid_field
):
    rows = CASE_FACTORIES[format_name](rng).rows
    line = rng.integers(len(rows))
    rows[line][-1] = invalid_field
    with raises_at_line(sample_path, line + 2) as caught:
        read_file(format_name, sample_path, [[], *rows])
    assert str(caught.value).isprintable()


@for_each_format
@given(rng=generators, is_longer=st.booleans())
def test_incorrect_field_count_raises_with_its_line_number(
    format_name, sample_path, rng, is_longer
):
    rows = CASE_FACTORIES[format_name](rng).rows
    rows[-1] = [*rows[-1], "1"] if is_longer or len(rows[-1]) == 1 else rows[-1][:-1]
    with raises_at_line(sample_path, len(rows)):
        read_file(format_name, sample_path, rows)


@for_each_format
@given(rng=generators)
def test_file_truncated_between_lines_raises(format_name, sample_path, rng):
    case = CASE_FACTORIES[format_name](rng)
    options = {} if format_name == "problem" else {"min_rows": len(case.expected["x"])}
    row_count = rng.integers(len(case.rows))
    with raises_at_line(sample_path, max(row_count, 1)):
        read_file(format_name, sample_path, case.rows[:row_count], **options)


@for_each_format
@given(content=st.binary(max_size=12))
def test_arbitrary_bytes_raise_a_one_line_error(format_name, sample_path, content):
    sample_path.write_bytes(content)
    with raises_at_line(sample_path, r"\d+"):
        read_file(format_name, sample_path)


@pytest.mark.parametrize(
    ("format_name", "line", "field", "value", "message"),
    [
        ("spambase", 1, 3, "nan", "a finite number such as 0.5, found 'nan'"),
        ("spambase", 1, -1, "2", r"a label \(0 to 1\), found '2'"),
        ("isolet", 0, -1, "0.", r"\(1 to 26\), found '0.'"),
        ("isolet", 2, -1, "2", "a full stop"),
        ("mushroom", 1, 5, "z", r"odor \(one of a, l,"),
        ("occupancy", 0, 1, "Humidity", "the header"),
        ("occupancy", 1, 1, "2/4/2015 17:51", "a timestamp such as"),
        ("digits", 15, 0, "2", "one-hot targets"),
        ("problem", 1, 0, "1000000000", "hidden nodes"),
        ("problem", 2, 0, "99999999999999", "training rows"),
        ("problem", 2, 1, "1", "training columns"),
    ],
)
def test_error_message_states_the_expected_value(
    sample_path, format_name, line, field, value, message
):
    rows = CASE_FACTORIES[format_name](np.random.default_rng(0)).rows
    rows[line][field] = value
    with raises_at_line(sample_path, line + 1) as caught:
        read_file(format_name, sample_path, rows)
    caught.match(message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"5,1;3,5;1,4;0,2;Iris-setosa", "5 values .* found 9 .* comma inside a number"),
        (b"5.1,,1.4,0.2,Iris-setosa", "5 values .* found 4 .* empty cell"),
        ("5.1,3.5,1.4,0.2,Iris-setosa".encode("utf-16"), "UTF-8"),
    ],
)
def test_ambiguous_file_raises(sample_path, content, message):
    sample_path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        datasets.read_iris(sample_path)


def test_corrupt_gzip_file_raises_with_its_path(tmp_path):
    path = tmp_path / "iris.data.gz"
    compressed = gzip.compress(b"1,2,3,4,Iris-setosa\n" * 50)
    for content in (compressed[:-12], b"plain text", compressed[:10] + b"\xff" * 20):
        path.write_bytes(content)
        with raises_at_line(path, r"\d+") as caught:
            datasets.read_iris(path)
        caught.match("gzip")


def test_read_problem_accepts_a_single_line_stream():
    stream = io.BytesIO(b"2 3 2 3 0 0 0 0 1 1 1 2 1.50 0")
    result = datasets.read_problem(stream)
    assert result.targets.tolist() == [[0], [1]]
    assert result.test_text == ("1.50 0",)
    assert not stream.closed


def test_read_problem_accepts_zero_test_rows():
    assert datasets.read_problem(io.BytesIO(b"1 1\n1 2\n0 1\n0 1")).test_x.shape == (0, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1\n1\n9999999 99999\n0 1\n", "line 4: expected 99999 numbers"),
        (b"1\n1\n1 2\n0 1\n1 2\n0 1\n", "line 5: expected 1 test columns"),
        (b"1\n1\n1 2\n0 1\n1 1\n0\n1\n", "line 7: expected the end of the input"),
    ],
)
def test_read_problem_raises_if_the_sizes_do_not_match_the_rows(content, message):
    with pytest.raises(ValueError, match=message):
        datasets.read_problem(io.BytesIO(content))
