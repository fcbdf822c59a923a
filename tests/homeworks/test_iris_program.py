import io
import itertools
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from bprop.cli.main import main
from bprop.datasets import Problem
from bprop.gradcheck import assert_gradients
from bprop.homeworks import iris_program

XOR = "2\n2\n4 3\n0 0 0\n0 10 1\n10 0 1\n10 10 0\n2 2\n0.0 1e1\n10 10\n"


@pytest.fixture
def run_nn(monkeypatch, capsys):
    def run_nn(text, *options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        exit_code = main(["nn", *options])
        printed = capsys.readouterr()
        return exit_code, printed.out.splitlines(), printed.err

    return run_nn


def test_xor_output_has_the_assignment_format(run_nn):
    exit_code, lines, errors = run_nn(XOR, "--threshold")
    assert (exit_code, errors) == (0, "")
    assert lines[:-1] == ["BEGIN TESTING", "0.0 1e1 1", "10 10 0", "2 0", "0 2"]
    assert lines[-1].startswith("DIST: ")


@pytest.mark.parametrize("hidden", [2, 3, 200])
def test_parity_is_learned_and_distance_matches_the_outputs(run_nn, hidden):
    rows = [" ".join(bits) for bits in itertools.product("01", repeat=3)]
    targets = [row.count("1") % 2 for row in rows]
    train = [f"{row} {target}" for row, target in zip(rows, targets, strict=True)]
    _, lines, _ = run_nn("\n".join([f"3 {hidden} 8 4", *train, "8 3", *rows]))
    outputs = np.array([float(line.split()[3]) for line in lines[1:9]])
    assert outputs.round().tolist() == targets and lines[9:11] == ["4 0", "0 4"]
    assert float(lines[11][5:]) == pytest.approx(np.linalg.norm(outputs - targets), abs=3e-4)


def test_bom_tabs_and_crlf_do_not_change_the_output(run_nn):
    assert run_nn("\ufeff" + XOR.replace(" ", "\t").replace("\n", " \r\n\r\n")) == run_nn(XOR)


def test_empty_test_matrix_is_accepted(run_nn):
    assert run_nn("1 1 2 2\n0 0\n1 1\n0 1\n")[1][:3] == ["BEGIN TESTING", "1 0", "0 1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (XOR[:20], "line 5"),
        (XOR.replace("10 0 1", "10 0 2"), "row 3 has the target 2"),
        ("", "inputs"),
    ],
)
def test_invalid_input_prints_a_one_line_error(run_nn, text, message):
    exit_code, lines, errors = run_nn(text)
    assert (exit_code, lines, errors.count("\n")) == (1, [], 1) and message in errors


def test_problem_that_exceeds_the_time_limit_is_rejected():
    with pytest.raises(ValueError, match="30-second time limit"):
        iris_program.learn(
            Problem(10_000, np.zeros((10**5, 4)), np.zeros((10**5, 1)), np.zeros((0, 4)), ())
        )


def test_confusion_matrix_has_a_row_per_true_class():
    outputs = np.array([[0.1, 0.3, 0.2], [0.9, 0.6, 0.0]])
    assert iris_program.compute_confusion_matrix(outputs, np.eye(3)[[0, 0]]).tolist() == [
        [1, 1, 0],
        [0, 0, 0],
        [0, 0, 0],
    ]
    assert iris_program.compute_confusion_matrix(
        outputs, np.array([[1, 1, 0], [1, 1, 0]])
    ).tolist() == [
        [2, 0],
        [2, 2],
    ]


def test_cross_entropy_passes_the_gradient_check():
    assert_gradients(
        iris_program.CrossEntropy(), *np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 4)), rng=0
    )


@pytest.mark.skipif(not os.environ.get("BPROP_DATA"), reason="BPROP_DATA is not set")
def test_course_file_produces_the_expected_output(run_nn):
    directory = Path(os.environ["BPROP_DATA"], "iris", "heckendorn-2016")
    if not directory.exists():
        pytest.skip("the data directory lacks the course's iris files")
    _, lines, _ = run_nn((directory / "irisTest.txt").read_text(), "--threshold")
    expected = (directory / "irisTestExpected.txt").read_text().splitlines()[:20]
    assert [line.split() for line in lines[1:21]] == [line.split() for line in expected]
    assert len(lines) == 1 + 30 + 3 + 1
