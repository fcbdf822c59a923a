import csv
import gzip
import io
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bprop._common import memory
from bprop.cli.main import main
from bprop.machines import load

HEADER = ["id", "size", "city", "price", "grade"]


def make_rows(n=200):
    rng = np.random.default_rng(0)
    sizes, cities = rng.uniform(20, 120, n).round(1), rng.choice(["Oslo", "São Paulo"], n)
    prices = 1e6 + 10 * sizes + 500 * (cities == "Oslo")
    grades = np.where(prices > 1e6 + 950, "high", "low")
    columns = range(n), sizes, cities, prices, grades
    rows = [list(map(str, row)) for row in zip(*columns, strict=True)]
    rows[5][1] = ""
    return rows


ROWS = make_rows()


def format_csv(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


CSV_TEXT = format_csv([HEADER, *ROWS])
FAST_OPTIONS = ["--epochs", "2", "--networks", "1", "--lr", "0.01", "--holdout", "0.2"]


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Run a command on a table, check its exit status, and return its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, text=CSV_TEXT, *options, status=0):
        Path("t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        arguments = ["t.csv", "--out", "m.npz"] if command == "train" else ["m.npz", "t.csv"]
        if command == "train" and "--target" not in options:
            arguments += ["--target", "grade"]
        assert main([command, *arguments, *options]) == status
        return capsys.readouterr()

    return run_command


def parse_output(output):
    return list(csv.reader(io.StringIO(output.out)))


def load_weights():
    return np.concatenate([param.x.ravel() for param in load("m.npz").params()])


def test_classification_with_default_options_outperforms_the_baseline(run_command):
    output = run_command("train").out
    assert re.search(
        r"id +left out: identifiers.*\nsize +numbers .*; 1 missing\ncity +2 cat", output
    )
    assert re.search(r"Importance.*\n *[\d.]+%  price\n", output)
    score, baseline = re.search(r"accuracy: ([\d.]+) \(baseline ([\d.]+)\)", output).groups()
    assert float(score) > 0.8
    assert float(baseline) < 0.6
    header, *rows = parse_output(run_command("predict", CSV_TEXT, "--probabilities"))
    assert header == ["grade", "P(high)", "P(low)"]
    assert np.mean([row[0] == expected[4] for row, expected in zip(rows, ROWS, strict=True)]) > 0.85
    assert all((float(high) > float(low)) == (label == "high") for label, high, low in rows)


def test_regression_predicts_in_target_units(run_command):
    assert (
        "target for regression"
        in run_command("train", CSV_TEXT, "--target", "price", "--ignore", "grade").out
    )
    header, *rows = parse_output(run_command("predict", "City,SIZE\noslo,50\nSão Paulo,100.0\n"))
    assert header == ["price"]
    np.testing.assert_allclose(np.array(rows, float), 1_001_000, atol=100, rtol=0)
    assert "needs a classifier" in run_command("predict", CSV_TEXT, "--probabilities", status=1).err


def serialise_with(library, write):
    pytest.importorskip(library)
    file = io.BytesIO()
    write(pd.read_csv(io.StringIO(CSV_TEXT)), file)
    return file.getvalue()


TABLE_VARIANTS = {
    "European": lambda: format_csv([HEADER, *ROWS], ";").replace(".", ","),
    "Windows": lambda: "\ufeff" + CSV_TEXT.replace(",", "\t").replace("\n", "\r\n"),
    "title": lambda: "Grade,,,,\n\n" + CSV_TEXT.replace("\n7,", "\n\n,,,,\n7,") + ",,,,\n",
    "Windows-1252": lambda: CSV_TEXT.encode("windows-1252"),
    "UTF-16": lambda: CSV_TEXT.replace(",", "\t").encode("utf-16"),
    "gzip": lambda: gzip.compress(CSV_TEXT.encode()),
    "workbook": lambda: serialise_with("openpyxl", pd.DataFrame.to_excel),
    "Parquet": lambda: serialise_with("pyarrow", pd.DataFrame.to_parquet),
    "row names": lambda: format_csv([HEADER, *([f'"r{row[0]}"', *row] for row in ROWS)]),
    "a column twice": lambda: format_csv([*row, row[1]] for row in [HEADER, *ROWS]),
    "NA": lambda: CSV_TEXT.replace(",,", ",NA,"),
    "spaces and case": lambda: CSV_TEXT.replace(",", " , ").replace("low", "LOW", 3).upper(),
    "accents": lambda: CSV_TEXT.replace("ã", "a\u0303", 9),
    "order": lambda: format_csv(row[::-1] for row in [HEADER, *ROWS]),
    "units": lambda: format_csv([HEADER, ["", "m2", "", "EUR", ""], *ROWS]),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_file_format_variants_train_identical_weights(run_command, variant):
    run_command("train", CSV_TEXT, *FAST_OPTIONS)
    expected, predictions = load_weights(), run_command("predict", CSV_TEXT, "--probabilities").out
    if variant not in ("units", "title"):  # `predict` also outputs the extra header rows
        assert (
            run_command("predict", TABLE_VARIANTS[variant](), "--probabilities").out == predictions
        )
    run_command("train", TABLE_VARIANTS[variant](), *FAST_OPTIONS)
    np.testing.assert_array_equal(load_weights(), expected)


def test_table_is_read_from_standard_input(run_command, monkeypatch, capsys):
    run_command("train", CSV_TEXT, *FAST_OPTIONS)
    expected = run_command("predict").out
    for command in (
        ["train", "-", "--target", "grade", "--out", "n", *FAST_OPTIONS],
        ["predict", "n", "-"],
    ):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CSV_TEXT.encode())))
        assert main(command) == 0
    assert capsys.readouterr().out == expected


def test_distinct_columns_with_a_duplicate_name_are_both_used(run_command):
    table = CSV_TEXT.replace("city", "size")
    assert re.search(
        r"size +numbers.*\nsize\.1 +2 categories", run_command("train", table, *FAST_OPTIONS).out
    )
    assert len(parse_output(run_command("predict", table))) == 201


def test_training_options_are_applied(run_command):
    options = (
        "--epochs 60 --hidden 3 2 --batch-size 500 --lr 0.5 --holdout 0.5 --numeric id --networks 2"
    )
    output = run_command("train", CSV_TEXT, *options.split()).out
    assert "Ran 60 epochs, and kept epoch 60" in output
    assert "100 held out" in output
    machine = load("m.npz")
    assert [len(weight.x) for weight in machine.net.weights] == [2 * 3, 2 * 2, 2 * 2]
    assert machine.encoder.names == HEADER[:4]
    first = load_weights()
    run_command("train", CSV_TEXT, *options.split(), "--seed", "1")
    assert (load_weights() != first).any()


def test_task_and_keep_case_options_are_applied(run_command):
    table = "x,grade\n" + "".join(f"{i},{i % 3}\n" for i in range(30))
    assert "classification" in run_command("train", table, "--epochs", "1").out
    assert "RMSE" in run_command("train", table, "--epochs", "1", "--task", "regression").out
    run_command(
        "train", CSV_TEXT.replace("high", "a").replace("low", "A"), "--epochs", "1", "--keep-case"
    )
    assert load("m.npz").classes.tolist() == ["A", "a"]


def test_holdout_rows_do_not_affect_the_weights(run_command):
    """Changing a row changes the weights only if it is a training or validation row."""
    table = [[size, str(i % 2)] for i, (_, size, *_) in enumerate(ROWS[10:22])]
    options = "--epochs", "3", "--holdout", "0.5", "--networks", "1"
    run_command("train", format_csv([["size", "grade"], *table]), *options)
    expected, changed_count = load_weights(), 0
    for row in table:
        rows = [["9999", row[1]] if other is row else other for other in table]
        output = run_command("train", format_csv([["size", "grade"], *rows]), *options).out
        changed_count += (load_weights() != expected).any()
    assert f"Rows: {changed_count} to train on, 0 to validate, 6 held out" in output


def test_labels_are_escaped_in_html_and_csv(run_command):
    table = CSV_TEXT.replace("high", "=1+1").replace("low", "<b>").replace("grade", "@grade")
    run_command("train", table, "--target", "@grade", "--report", "--epochs", "20")
    page = Path("m.html").read_text("utf-8")
    assert "<b>" not in page
    assert "&lt;b&gt;" in page
    assert "Confusion matrix" in page
    assert "Importance" in page
    assert {row[0] for row in parse_output(run_command("predict", table))} == {
        "'@grade",
        "'=1+1",
        "<b>",
    }


def test_predict_matches_columns_and_counts_unseen_labels(run_command):
    run_command("train", CSV_TEXT, "--epochs", "1", "--ignore", "price")
    output = run_command("predict", "note,city,size\na,Rome,1\nb,rome,2\n,,\nd,Oslo,3\n")
    assert len(parse_output(output)) == 5
    assert "unseen (or too rare) in training in 2 of 4 rows: 'Rome'" in output.err
    assert "1 of 4 rows have every feature missing; the first is row 4" in output.err
    assert parse_output(run_command("predict", "city,size\n")) == [["grade"]]
    output = run_command("predict", "city,area\nOslo,3\n", status=1)
    assert "no column 'size'" in output.err
    assert not output.out


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CSV_TEXT, "--target mark", "no column 'mark'; its header row has 'id', 'size'"),
        (CSV_TEXT.replace(",,", ",big,"), "", "row 7, column 'size': 'big' is not a number"),
        (format_csv([HEADER, ["-", "m2", "-", "EUR", "-"], *ROWS]), "", "row 2.*row of units"),
        (CSV_TEXT + "Total,1,,2,high\n", "", "row 202.*row of totals"),
        ("x,grade\n" + "1,0\n2,1\n" * 9 + "27,9\n", "", "row 20.*sum of the rows above"),
        (CSV_TEXT + CSV_TEXT, "", "line 202 repeats the header"),
        (CSV_TEXT.replace("city", "grade"), "", "several columns are named 'grade'"),
        (CSV_TEXT, "--target grade --target price", "--target is given twice"),
        (format_csv(ROWS), "--target high", "no header row"),
        (CSV_TEXT.replace("low", "high"), "", "2 to 1000 classes"),
        (format_csv([HEADER, *ROWS[:6]]), "", "only 6 rows.*set --holdout to 0"),
        (format_csv([HEADER]), "", "no rows"),
        (CSV_TEXT, "--task regression", "row 2, column 'grade'"),
        (CSV_TEXT, "--ignore size city price", "no feature column.* in --numeric or --categorical"),
        (CSV_TEXT, "--hidden 0", "at least 1"),
        (CSV_TEXT, "--lr 1e30", "diverged; try a lower --lr"),
        (CSV_TEXT, "--hidden 1000000,1000000", r"would need about [\d,.]+ GB"),
        (CSV_TEXT, "--out t.csv", "same file"),
        (CSV_TEXT, "--report nowhere/r.html", "no directory nowhere"),
    ],
    ids=lambda value: value[-25:],
)
def test_invalid_input_reports_the_cause_and_writes_no_file(run_command, text, options, message):
    assert re.search(message, run_command("train", text, *options.split(), status=1).err)
    assert [path.name for path in Path().iterdir()] == ["t.csv"]
    assert Path("t.csv").read_text("utf-8") == text


@pytest.mark.parametrize("option", ["--out", "--report"])
def test_output_overwrites_only_a_file_of_the_same_type(run_command, option):
    Path("new.csv").write_text(CSV_TEXT, "utf-8")
    with zipfile.ZipFile("book.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "<workbook/>")
    for path in Path("new.csv"), Path("book.xlsx"):
        before = path.read_bytes()
        assert (
            "exists and is not" in run_command("train", CSV_TEXT, option, path.name, status=1).err
        )
        assert path.read_bytes() == before
    for _ in range(2):
        run_command("train", CSV_TEXT, option, "again", "--epochs", "1")


def test_table_over_the_memory_limit_is_rejected(run_command, monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: len(CSV_TEXT))
    assert "reading t.csv would need about" in run_command("train", status=1).err


def test_train_and_predict_run_without_scikit_learn(tmp_path):
    (tmp_path / "t.csv").write_text(CSV_TEXT, "utf-8")
    code = (
        "import sys; sys.modules['sklearn'] = None; from bprop.cli.main import main; "
        "main('train t.csv --target grade --out m --epochs 1'.split()); "
        "sys.exit(main('predict m t.csv'.split()))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True
    )
    assert process.stdout.splitlines()[-201] == b"grade"
