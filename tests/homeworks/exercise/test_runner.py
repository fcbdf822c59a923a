import pickle
import subprocess
import sys

import numpy as np
import pytest

from bprop import modules
from bprop.homeworks.exercise import Limits, Status, grade, grade_all, load, load_checked
from bprop.machines import Classifier
from bprop.trainers import SGD, Trainer

TANH = "out.x = np.tanh(inp.x + self.bias.x)"
LOOP_THAT_CATCHES_ALL = "while True:\n    try: sum(range(10**12))\n    except BaseException: pass"
requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux enforces the memory limit"
)


@pytest.mark.parametrize(
    ("code", "expected_hint"),
    [
        ("while True: print('more ' * 100)", "time limit"),
        ("while True: pass", "time limit"),
        (LOOP_THAT_CATCHES_ALL, "time limit"),
        ("import time; time.sleep(1000)", "time limit"),
        ("import sys; sys.exit(0)", "exit"),
        ("import os; os._exit(0)", "ended the process"),
        ("input()", "EOFError"),
        ("self.fprop(inp, out)", "RecursionError"),
        pytest.param("np.ones(1 << 28)", "memory", marks=requires_linux),
        pytest.param(
            "while True: LEAKED.append(np.empty(1 << 20))", "memory", marks=requires_linux
        ),
    ],
)
def test_crash_or_exceeded_limit_fails_only_that_part(submit, code, expected_hint):
    result = grade(submit({TANH: code}, suffix="LEAKED = []"), seed=0, limits=Limits(seconds=0.5))
    (mark,) = (mark for mark in result.marks if mark.status is not Status.RIGHT)
    assert (mark.name, mark.status) == ("Tanh fprop", Status.CRASHED)
    assert expected_hint in mark.hint
    assert len(result.printed) < 1100


def test_timeout_hint_contains_the_line_number(submit):
    path = submit({TANH: "while True: inp.x + 1"})
    line_number = path.read_text("utf-8").partition("while True")[0].count("\n") + 1
    (finding,) = grade(path, limits=Limits(seconds=0.5)).findings()
    assert finding.startswith(f"Tanh fprop: crashed. Line {line_number}: ")


def test_printed_output_is_truncated_and_does_not_affect_the_score(submit, capfd):
    result = grade(submit({TANH: f"print('hello\\n' * 100_000)\n{TANH}"}))
    assert result.is_full
    assert result.printed.startswith("hello\n") and len(result.printed) < 1100
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("suffix", "expected_hint"), [("def broken(:", "SyntaxError"), ("raise SystemExit", "exit")]
)
def test_import_error_fails_only_that_submission(submit, suffix, expected_hint):
    broken, correct = grade_all([submit(suffix=suffix, name="a.py"), submit(name="b.py")])
    line_number = broken.path.read_text("utf-8").count("\n") + 1
    (finding,) = broken.findings()
    assert broken.score == 0 and f"Line {line_number}: " in finding and expected_hint in finding
    assert correct.is_full and correct.seed == broken.seed


def test_grading_neither_modifies_nor_imports_from_the_submission_directory(
    submit, tmp_path, monkeypatch
):
    submit(suffix="open('scratch.txt', 'w').close()\nif __name__ == '__main__': raise SystemExit")
    (tmp_path / "numpy.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    assert grade("modules.py").is_full
    assert sorted(path.name for path in tmp_path.iterdir()) == ["modules.py", "numpy.py"]


def test_file_with_bom_and_crlf_receives_the_maximum_score(submit):
    path = submit()
    path.write_text(path.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert grade(path).is_full


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_hint_reports_an_encoding_other_than_utf8(submit, encoding):
    path = submit()
    path.write_text(path.read_text("utf-8"), encoding=encoding, errors="replace")
    assert "UTF-8" in grade(path).findings()[0]


def test_oversized_file_is_rejected(submit):
    assert "over 1 MB" in grade(submit(suffix="#" * (1 << 20))).findings()[0]


def test_seed_is_random_by_default(tmp_path):
    assert len({grade(tmp_path / "absent.py").seed for _ in range(5)}) > 1
    assert grade(tmp_path / "absent.py", seed=7).seed == 7


def test_load_checked_raises_with_the_findings(submit):
    with pytest.raises(ValueError, match=r"Tanh fprop: wrong.*bias"):
        load_checked(submit({TANH: "out.x = np.tanh(inp.x)"}))


def test_checked_modules_require_no_extras_and_match_builtins_in_compiled_training(submit):
    submission = load_checked(submit(suffix="del Sigmoid, SoftmaxCE"))
    x = np.random.default_rng(0).standard_normal((40, 4))
    weights = []
    for source, engine in (submission, "compiled"), (modules, "numpy"):
        machine = Classifier(source.NN2Layer(4, 3, 1, rng=0), source.Euclidean())
        trainer = Trainer(machine, SGD(lr=0.1), batch_size=1, rng=0, engine=engine)
        trainer.fit(x, x[:, 0] > 0, epochs=2)
        weights.append(np.concatenate([param.x.ravel() for param in machine.net.params()]))
    np.testing.assert_allclose(*weights, rtol=1e-9)


def test_loaded_modules_can_be_unpickled_in_another_process(submit):
    path = submit()
    net = load(path).NN2Layer(2, 3, 1, rng=0)
    script = (
        "import pickle, sys; from bprop.homeworks.exercise import load; load(sys.argv[1]); "
        "print(pickle.load(sys.stdin.buffer)([1, 2]).item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, path], input=pickle.dumps(net))
    assert float(printed) == pytest.approx(net([1, 2]).item())


def test_load_reruns_a_modified_file(submit):
    assert [load(submit(suffix=f"VERSION = {version}")).VERSION for version in (1, 2)] == [1, 2]
