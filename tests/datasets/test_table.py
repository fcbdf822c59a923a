import datetime
import gzip
import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bprop.datasets import read_table


def read_columns(data, expected=("b",)):
    table = read_table(io.BytesIO(data.encode() if isinstance(data, str) else data), expected)
    return {name: cells.tolist() for name, cells in table.items()}, table.lines.tolist()


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("a,b\n1,x\n2,y", [2, 3]),
        ('\ufeff"a";"b"\r\n1;x\r\n2;y\r\n', [2, 3]),
        ("a\tb\r1\tx\n2\ty\r\n\t\n", [2, 3]),
        ("a|b\n1|x\n\n \t \n2|y\n|\n|\n", [2, 5]),
        ("Sales, 2024, by region\n\na;b\n1;x\n2;y\n", [4, 5]),
        ("B,\n,\na , b\n1,x\n2,y\n", [4, 5]),
        ("b\na,b\n1,x\n2,y\n", [3, 4]),
        ("sep=;\na;b\n1;x\n2;y\n", [3, 4]),
        ('"a", "b"\n1, "x"\n2, "y"\n', [2, 3]),
        (gzip.compress(b"a,b\n1,x\n2,y\n", mtime=0), [2, 3]),
    ],
)
def test_parsed_columns_are_independent_of_delimiter_title_rows_and_line_endings(text, lines):
    assert read_columns(text) == ({"a": ["1", "2"], "b": ["x", "y"]}, lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "windows-1252", "utf-16"])
@given(word=st.text("aé€ßñ–“Œ½", min_size=1, max_size=4).map("x{}x".format))
def test_excel_encodings_are_decoded(encoding, word):
    assert read_columns(f"a,b\r\n{word},é\r\n".encode(encoding))[0] == {"a": [word], "b": ["é"]}


@pytest.mark.parametrize("expected", [(), ["weight, kg"], ["b"]])
@pytest.mark.parametrize("separator", ";\t|")
def test_commas_inside_cells_are_not_detected_as_the_separator(separator, expected):
    text = "length, cm;weight, kg;b\n1,5;2,5;x\n3,5;4,5;y\n".replace(";", separator)
    assert list(read_columns(text, expected)[0]) == ["length, cm", "weight, kg", "b"]


@pytest.mark.parametrize(
    "text",
    [
        '"","a","b"\n"r1",1.5,"x"\n"r2",2,"y"\n',
        '"a","b"\n"r1",1.5,"x"\n"r2",2,"y"\n',
        '"a" "b"\n"r1" 1.5 "x"\n"r2" 2 "y"\n',
        "a\tb\nr1\t1.5\tx\nr2\t2\ty\n",
        "a,b\nr1,1.5,x\nr2,2,y\n",
    ],
)
def test_r_row_names_are_parsed_as_an_unnamed_column(text):
    assert read_columns(text)[0] == {"": ["r1", "r2"], "a": ["1.5", "2"], "b": ["x", "y"]}


def test_trailing_separator_does_not_shift_the_columns():
    assert read_columns("a,b\n1.5,x,\n2,y,\n")[0] == {
        "a": ["1.5", "2"],
        "b": ["x", "y"],
        "": ["", ""],
    }


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_cell_text_is_preserved(newline):
    text = 'a,b\n#1,"two\n\nlines"\n\'x,007\n,\ny\',"say ""b"""\n'
    columns, lines = read_columns(text.replace("\n", newline))
    assert columns == {"a": ["#1", "'x", "", "y'"], "b": ["two\n\nlines", "007", "", 'say "b"']}
    assert lines == [2, 5, 6, 7]


def test_single_column_preserves_blank_rows_and_decimal_commas():
    assert read_columns("b\n1,5\n\n2,5\n\n") == ({"b": ["1,5", "", "2,5"]}, [2, 3, 4])


def test_expected_names_select_the_workbook_sheet_and_header_row():
    openpyxl = pytest.importorskip("openpyxl")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes", "for the reader"])
    sheet = workbook.create_sheet()
    day = datetime.date(2024, 1, 31)
    for row in ["Title"], [], ["a", "b", "c"], [3, "007", day], [0.5, None, True]:
        sheet.append(row)
    workbook.save(file := io.BytesIO())
    cells = {"a": ["3", "0.5"], "b": ["007", ""], "c": ["2024-01-31", "True"]}
    assert read_columns(file.getvalue()) == (cells, [4, 5])


def test_parquet_converts_non_float_columns_to_text():
    pytest.importorskip("pyarrow")
    days = pd.to_datetime(["2024-01-31", None]).tz_localize("Europe/Oslo")
    frame = pd.DataFrame({"a": [0.5, 2], "b": pd.Categorical(["x", None]), "c": [3, 4], "d": days})
    columns, _ = read_columns(frame.set_axis(["r1", "r2"]).to_parquet())
    first, second = columns.pop("d")
    assert (first[:10], second) == ("2024-01-31", "")
    assert columns == {"a": [0.5, 2], "b": ["x", ""], "c": ["3", "4"], "": ["r1", "r2"]}


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("0,1,2\n0.5,1.5,0\n-1,2,1\n1,0,2\n", "2"),
        ("country,2019,2020\nPeru,2000,2010\nChad,2100,2030\n", "2020"),
        ("400,450,500\n0.1,0.2,0.3\n0.2,0.1,0.4\n", "500"),
        ("red,blue,b\nred,,1\n,blue,2\n", "b"),
        ("spam,size\nspam,1\nham,2\n", "spam"),
    ],
)
def test_header_that_resembles_data_is_accepted(text, name):
    assert list(read_columns(text, [name])[0]) == text.splitlines()[0].split(",")


IRIS = "5.1,3.5,setosa\n7,3.2,versicolor\n4.9,3,setosa\n6.4,3.2,versicolor\n"


@pytest.mark.parametrize("name", ["setosa", "versicolor", "5.1", "3.2", "species"])
def test_table_without_a_header_raises(name):
    with pytest.raises(ValueError, match="no header row"):
        read_columns(IRIS * 2, [name])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n" + "1,2\n" * 50 + "1,2,3\n", "line 52 .* more cells"),
        ("a,b\n1,2,5\n2,3,5\n", "line 2 .* more cells"),
        ("title\na,b\n1,2\n\n3\n4,5\n", "line 5 .* fewer cells"),
        ("a,b\n" + "1,2\n" * 30_000 + '3,"x"y\n4,5\n', "line 30002 .* quote"),
        ('a,b\n1,2\n3,"x\n4,5\n6,7\n', "line 3 .* quote"),
        ("a,b\n1,2\na,b\n3,4\n", "line 3 repeats the header"),
        ("a,b\n1,2\n".encode("utf-16-le"), "neither text nor"),
        (gzip.compress(b"a,b\n1,2\n")[:-9], "corrupt gzip"),
        (b"PK\x03\x04 and no more", "cannot be read as a workbook"),
        (b"PAR1\0\0\0\0\0\0\0\0\0\0\0\0", "cannot be read as Parquet"),
        (b"PAR1\0\0\0\0\0\0\0\0PAR1", "cannot be read as Parquet"),
        ("\n \n", "is empty"),
        ("", "is empty"),
    ],
    ids=range(13),
)
def test_malformed_table_raises_instead_of_dropping_rows(text, message):
    with pytest.raises(ValueError, match=message):
        read_columns(text)
