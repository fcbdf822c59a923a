import numpy as np
import pandas as pd
import pytest

from bprop.machines import TableEncoder
from bprop.machines.encoders.table.cells import infer_table_separator
from bprop.machines.encoders.table.columns import as_columns, find_columns
from bprop.machines.encoders.table.inference import ColumnReader, is_class_target

DECIMAL_CELLS = [f"{value:.2f}" for value in np.random.default_rng(0).uniform(0, 90, 60)]


def read_column(cells, name="c", other_columns=None):
    columns = as_columns({name: cells, **(other_columns or {})})
    return ColumnReader(infer_table_separator(columns)).read(columns[0])


def fit_encoder(table):
    encoder = TableEncoder([read_column(cells, name).field for name, cells in table.items()], "y")
    return encoder.fit(encoder.parse(table))


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-2", "NA"],
        [" 1.2345e3 ", "−2.0", "?"],
        ["1,234.5", "(2)", "-"],
        ["1234,5", "2-", ""],
        ["1.234,5", "-2", "n/a"],
        ["1\u00a0234,5", "-2", "null"],
        ["$1,234.50", "-$2", "NaN"],
        ["1'234.5 kg", "-2kg", "none"],
        [1234.5, -2, None],
    ],
)
def test_common_number_formats_are_parsed(cells):
    values = read_column(cells).field.parse(as_columns({"c": cells})[0], None)
    np.testing.assert_array_equal(values, [1234.5, -2, np.nan])


def test_ambiguous_separator_is_resolved_by_other_columns_or_rejected():
    with pytest.raises(ValueError, match=r"row 2.*'1,234' may be 1234 or 1.234.*`decimal`"):
        read_column(["950", "1,234"])
    assert "to 1234" in read_column(["950", "1,234"], other_columns={"d": ["0.5", "1"]}).description
    assert "to 1234" in read_column(["950", "1.234"], other_columns={"d": ["0,5", "1"]}).description
    assert (
        "from 1.234" in read_column(["950", "1,234"], other_columns={"d": ["0,5", "1"]}).description
    )
    assert "from 1.234" in read_column(["950", "1.234"]).description


def test_ambiguous_thousands_separator_is_not_parsed_as_a_decimal_separator():
    with pytest.raises(ValueError, match=r"'1.200' may be 1.2 or 1200.*`decimal`"):
        read_column(["950", "1.200"])
    assert "from 0 to 9.5" in read_column(["9.500", "1.200", "0"]).description
    for training_cells, cell in (["0,5", "900,5"], "1.234"), (["5", "900"], "1.200"):
        with pytest.raises(ValueError, match="`decimal`"):
            fit_encoder({"c": training_cells}).transform([[cell]])


@pytest.mark.parametrize(
    "invalid_cell", ["about 5", "#DIV/0!", "inf", "1e999", "12,5", "5 kg", "<0.1"]
)
def test_error_message_identifies_the_invalid_cell(invalid_cell):
    with pytest.raises(ValueError, match=f"row 61, column 'c': '{invalid_cell}' is not a number"):
        read_column([*DECIMAL_CELLS, invalid_cell])


@pytest.mark.parametrize(
    "cells",
    [
        ["0", "1"] * 30 + ["l"],
        DECIMAL_CELLS + ["unknown"] * 100,
        [f"{i} {'kg' if i % 2 else 'lb'}" for i in range(60)],
        [str(i % 30) for i in range(120)] + ["refused"] * 10,
    ],
)
def test_numeric_column_with_invalid_cells_is_not_categorical(cells):
    with pytest.raises(ValueError, match="is not a number"):
        read_column(cells)


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("c", ["1", "2", "3+"] * 20, "3 categories"),
        ("c", ["1st", "2nd", "3rd"] * 20, "3 categories"),
        ("c", ["10-19", "20-29", "None"] * 20, "3 categories"),
        ("c", ["Yes", " yes", "YES.", "no", "NA"] * 9, "2 categories: 'no', 'Yes'; ' yes' read as"),
        ("c", list(range(101, 161)), "left out: row numbers"),
        ("year", list(range(1960, 2020)), "numbers"),
        ("CustomerID", [i * i for i in range(60)], "left out: identifiers"),
        ("paid", [i * i for i in range(60)], "numbers"),
        ("c", [f"A-{i}" for i in range(60)], "left out: identifiers"),
        ("c", [f"PC {i}" if i % 3 == 0 else str(i) for i in range(90)], "left out: identifiers"),
        ("c", [f"it was late by {i % 150} days" for i in range(200)], "left out: free text"),
        ("c", ["2024-01-31", "2024-02-01"] * 30, "left out: dates"),
        ("c", ["31.01.2024 10:30", "1 Feb 2024", "Mar 3, 2024"] * 20, "left out: dates"),
        ("start_date", [20240131, 20240201] * 30, "left out: dates"),
        ("c", [20240131, 20231201] * 30, "left out: dates"),
        ("c", [20240131, 20234567] * 30, "numbers"),
        ("c", [f"{i % 28 + 1}-Jul" for i in range(60)], "left out: dates"),
        ("c", ["2-door", "4-door"] * 30, "2 categories"),
        ("c", ["12,- €", "9,50 €"] * 30, "numbers from 9.5 to 12"),
        ("code", ["-1", "+1", "1"] * 20, "2 categories"),
        ("Zip", ["02134", "94110", "60614"] * 20, "3 categories: '02134'"),
        ("store_id", [101, 202, 303] * 20, "3 categories"),
        ("lines of code", [101, 202, 303] * 20, "numbers"),
        ("Unnamed: 0", [i * i for i in range(60)], "left out: it has no name"),
        ("c", ["1. Not married"] * 9 + ["2. Married"] * 50 + ["3. Widowed"], "3 categories"),
        ("c", ["1 Low"] * 50 + ["2 Mid"] * 9 + ["3 High"], "3 categories"),
        ("c", [f"{i % 25}. {chr(97 + i % 25)}x" for i in range(99)], "25 categories"),
        ("c", [f"it was late by {i % 25} days" for i in range(200)], "25 categories"),
        ("Reynolds number", [1000 * i * i for i in range(60)], "numbers"),
        ("c", ["EU", "NA", ""] * 20, "2 categories: 'EU', 'NA'; 20 missing"),
        ("c", ["red", "NA", "blue"] * 20, "2 categories: 'blue', 'red'; 20 missing, counting 'NA'"),
        ("c", ["7"] * 60, "left out: the same"),
        ("c", ["", "NA"] * 30, "left out: empty"),
    ],
)
def test_column_type_is_inferred(name, cells, expected):
    assert read_column(cells, name).description.startswith(expected)


def test_numeric_target_is_inferred_as_categorical_or_continuous():
    rng = np.random.default_rng(0)
    assert is_class_target("y", rng.choice([-0.5, 0.5], 500))
    assert is_class_target("y", rng.integers(3, 9, 500))
    assert is_class_target("y", rng.integers(1, 27, 2000))
    assert not is_class_target("y", rng.integers(18, 60, 2000))
    assert is_class_target("diagnosis_code", rng.integers(18, 60, 2000))
    assert not is_class_target("y", rng.poisson(8, 2000))
    assert not is_class_target("y", rng.choice([0.5, 1, 1.5], 500))


def test_table_encoder_scales_imputes_and_one_hot_encodes():
    encoder = fit_encoder({"size": ["1", "3", "NA", "8"], "colour": ["red", "blue", "red", "red"]})
    frame = pd.DataFrame({"extra": 0, "Colour ": ["BLUE", "green", None], "SIZE": [8, None, 3.0]})
    with pytest.warns(UserWarning, match="'colour' .* 1 of 3 rows: 'green'"):
        encoded = encoder.transform(encoder.parse(frame))
    eight, median = (np.array([8, 3]) - 3.75) / np.std([1, 3, 3, 8])
    np.testing.assert_allclose(encoded, [[eight, 0, 1, 0], [median, 1, 0, 0], [median, 0, 0, 0]])
    np.testing.assert_array_equal(encoder.transform([["8", "blue"]]), encoded[:1])


def test_new_rows_may_change_separator_but_not_unit():
    encoder = fit_encoder({"c": ["0,5 kg", "2,5 kg"]})
    for cell in "2.5", "2,5 KG", "2,500":
        assert encoder.transform([[cell]]) == 1
    with pytest.raises(ValueError, match="'2 lb' is not in 'kg'"):
        encoder.transform([["2 lb"]])
    with pytest.raises(ValueError, match="too far"):
        encoder.transform([["1e300"]])


def test_names_differing_only_in_case_are_distinct():
    columns = as_columns({"b": [1], "B": [2]})
    assert find_columns(columns, ["B", "b"]) == columns[::-1]
    with pytest.raises(ValueError, match="no column 'B'"):
        find_columns(columns[:1], ["B", "b"])


def test_duplicate_headers_are_suffixed_and_duplicate_columns_are_dropped():
    frame = pd.DataFrame([[1, 2, 1, 3]], columns=["a", "a", "a", "b"])
    columns = as_columns(frame)
    assert [cells.name for cells in columns] == ["a", "a.1", "b"]
    assert find_columns(columns, ["a.1", "a"], may_repeat=["a"]) == columns[1::-1]
    with pytest.raises(ValueError, match="several columns are named 'a'"):
        find_columns(columns, ["a"])


@pytest.mark.parametrize(
    "training_cells", [["1", "2000"], ["0.5", "2"], ["0,5", "2"], ["5%", "7%"]]
)
@pytest.mark.parametrize("cell", ["7", "-1.5", "1.200", "1,5", "", "NA", None, 1.2, 3, True, "x"])
def test_single_row_fast_path_matches_full_parser(training_cells, cell):
    encoder = fit_encoder({"c": training_cells, "d": ["a", "b"]})

    def encode_first_row(n_rows):
        try:
            return encoder.transform([{"c": cell, "d": "B"}] * n_rows)[0].tolist()
        except ValueError as error:
            return str(error)

    assert encode_first_row(1) == encode_first_row(2)


def test_float_cells_ignore_the_decimal_separator():
    encoder = fit_encoder({"c": ["0,5", "2,5"]})
    np.testing.assert_allclose(encoder.transform({"c": [1.234, 1.5]}), [[-0.266], [0]])
