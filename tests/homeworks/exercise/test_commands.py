import csv
import json
import re
import sys
from dataclasses import replace

import pytest
from marking_in_process import find_failed_marks

from bprop import gradcheck
from bprop.cli.main import main
from bprop.homeworks.exercise.solution import read_exercise

TANH = "out.x = np.tanh(inp.x + self.bias.x)"


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_blank_file_scores_zero(tmp_path, monkeypatch, capsys):
    assert main(["exercise", str(tmp_path / "new" / "work")]) == 0
    monkeypatch.chdir(tmp_path / "new" / "work")
    assert main(["grade", "modules.py"]) == 1
    out = capsys.readouterr().out
    assert out.count("0/2  not written yet") == 23 and "Total: 0/46" in out


def test_built_in_modules_match_the_exercise_solution(tmp_path):
    names = "Euclidean, Linear, Tanh, Sigmoid, SoftmaxCE"
    (tmp_path / "modules.py").write_text(f"from bprop.modules import {names}")
    exercise = read_exercise(None)
    allowed = [
        replace(question, allowed_builtins=[question.name])
        for question in exercise.questions
        if question.name in names
    ]
    assert not find_failed_marks(tmp_path / "modules.py", replace(exercise, questions=allowed))


def test_instructions_do_not_mention_the_homework_command(tmp_path):
    main(["exercise", str(tmp_path)])
    assert "bprop homework" not in (tmp_path / "INSTRUCTIONS.md").read_text("utf-8")


def test_example_in_instructions_passes_the_checker(tmp_path):
    main(["exercise", str(tmp_path)])
    page, namespace = (tmp_path / "INSTRUCTIONS.md").read_text("utf-8"), {"__name__": "page"}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], namespace)
    assert gradcheck.check(namespace["Sine"](), (3, 4), rng=0)


@pytest.mark.parametrize(("name", "exit_code"), [("modules.py", 1), ("INSTRUCTIONS.md", 0)])
def test_exercise_never_overwrites_a_file(tmp_path, name, exit_code):
    (tmp_path / name).write_text("existing content")
    assert main(["exercise", str(tmp_path)]) == exit_code
    assert (tmp_path / name).read_text() == "existing content"


def test_exit_code_is_zero_only_for_the_maximum_score(submit, capsys):
    assert main(["grade", str(submit().parent)]) == 0
    assert "Total: 46/46" in capsys.readouterr().out
    assert main(["grade", str(submit(suffix="del Sigmoid"))]) == 1
    assert main(["grade", str(submit(suffix="del Sigmoid")), "--no-extras"]) == 0


def test_gradescope_results_declare_submitted_output_as_text(submit, tmp_path, capsys):
    message = '<b>"quoted"</b>\x1b[2J\ud800'
    path = submit({TANH: f"print({message!a}); raise KeyError({message!a})"})
    output = tmp_path / "results" / "results.json"
    assert main(["grade", str(path), "--gradescope", str(output)]) == 1
    assert "\x1b" not in capsys.readouterr().out
    results = json.loads(output.read_text())
    assert results["score"] == sum(test["score"] for test in results["tests"]) == 44
    assert results["output_format"] == results["test_output_format"] == "text"
    assert '<b>"quoted"</b>' in results["output"]
    (failed,) = (test for test in results["tests"] if test["status"] != "passed")
    assert '<b>"quoted"</b>' in failed.pop("output")
    assert failed == {
        "name": "Tanh fprop",
        "number": "3.1",
        "score": 0,
        "max_score": 2,
        "status": "failed",
    }


def test_gradescope_results_report_a_missing_file(tmp_path):
    assert main(["grade", str(tmp_path), "--gradescope", str(tmp_path / "r.json")]) == 1
    results = json.loads((tmp_path / "r.json").read_text())
    assert results["score"] == 0 and "does not exist" in results["tests"][0]["output"]


def test_csv_derives_student_names_from_directory_names(submit, tmp_path):
    submit(name="class/a/modules.py")
    submit({TANH: "out.x = inp.x"}, name="class/b/modules.py")
    submit(name="class/c/misnamed.py")
    assert main(["grade", str(tmp_path / "class/*"), "--csv", str(tmp_path / "marks.csv")]) == 1
    marks = read_rows(tmp_path / "marks.csv")
    scores = [(row["student"], row["score"], row["Tanh fprop"]) for row in marks]
    assert scores == [("a", "46", "2"), ("b", "44", "0"), ("c", "0", "0")]
    assert marks[1]["feedback"].startswith("Tanh fprop: wrong")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids these names")
def test_csv_escapes_formulas_and_control_characters(tmp_path, monkeypatch):
    names = {
        "=1+1": "'=1+1",
        "@a": "'@a",
        " +b": "' +b",
        'é, "c"\n=2': 'é, "c"\\n=2',
        "\t-": "\\t-",
    }
    monkeypatch.chdir(tmp_path)
    for name in names:
        (tmp_path / name).mkdir()
    (tmp_path / "=1+1/modules.py").touch()
    main(["grade", *names, "--csv", "marks.csv"])
    marks = read_rows(tmp_path / "marks.csv")
    assert [row["student"] for row in marks] == list(names.values())
    assert [row["file"] for row in marks] == [f"{name}/modules.py" for name in names.values()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--csv a.py b.py", "cannot overwrite a.py with marks"),
        ("a.py b.py --gradescope r.json", "takes one file"),
        ("c.py", "file c.py does not exist"),
        ("a.py --seconds 0", "time limit"),
        ("a.py --megabytes 1", "memory limit"),
        ("a.py --seed -1", "seed"),
    ],
)
def test_invalid_arguments_are_reported_and_modify_no_file(
    submit, tmp_path, monkeypatch, capsys, arguments, message
):
    original_contents = [submit(name=name).read_bytes() for name in ("a.py", "b.py")]
    monkeypatch.chdir(tmp_path)
    assert main(["grade", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == original_contents
