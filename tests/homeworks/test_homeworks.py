import html
import inspect
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from bprop import modules
from bprop.cli.main import main
from bprop.datasets import Samples, load_spambase
from bprop.gradcheck import assert_gradients
from bprop.homeworks import digits, iris, spambase
from bprop.homeworks.shared import lush_modules
from bprop.homeworks.shared.experiment import Experiment
from bprop.homeworks.shared.report import HomeworkReport
from bprop.homeworks.shared.results import Estimate, Split
from bprop.modules import Sequential
from bprop.modules.module import validate_count

QUESTIONS = {
    "spambase": "1.1 1.2 1.3a 1.3b 1.4 1.5 1.6 2.1 2.2",
    "isolet": "3.1 3.2",
    "occupancy": "1a 2 2a 2b 2c 2d 2e 2f 3a 3b",
    "mushroom": "a b c",
    "digits": "1a 1b 1c 1d 2a 2b 2c 2d 3a 3b 3c 3d 3+ 4a 4b",
    "iris": "Task Training Output Checks",
}
# Each limit is several standard errors above the mean, so rounding changes cannot exceed it.
MAX_ERRORS = {
    "spambase": {"linear_test_error": 0.08, "nn_test_error": 0.07},
    "isolet": {"linear_test_error": 0.08, "nn_test_error": 0.04},
    "occupancy": {"nn_test_error": 0.02},
    "mushroom": {"nn_test_error": 0.001},
    "digits": {"linear_test_error": 0.155, "nn_test_error": 0.14},
    "iris": {"nn_train_error": 0.02},
}
# `test_findings.py` checks that synthetic data reverse these conclusions.
FINDINGS = {
    "spambase": ["only with the logarithms", "is better than as given", "hidden: no clear effect"],
    "isolet": ["rows are easier than the rest", "lower than the linear machine"],
    "occupancy": ["without decay, loses to the perceptron", "holds better within its own week"],
    "mushroom": ["step = 0.01 does not converge within the cap of 30", "; odor = "],
    "digits": ["the table ranks nothing", "harder than those held out"],
    "iris": ["seeds, every training row ends up right"],
}
DOWNLOADED = ("isolet", "occupancy", "digits")
REAL_DATA = os.environ.get("BPROP_DATA")
requires_data = pytest.mark.skipif(not REAL_DATA, reason="BPROP_DATA does not name the real data")


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    """Send downloads to a bound local port that does not listen, and use an empty cache."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("BPROP_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def offline_run(offline, tmp_path_factory):
    """The output directory and process of `bprop homework all`, without data or network."""
    directory = tmp_path_factory.mktemp("shipped")
    command = [sys.executable, "-m", "bprop.cli", "homework", "all"]
    environment = os.environ | {"BPROP_DATA": ""}
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    return directory / "out", process


@pytest.fixture(scope="module")
def read_report(request, tmp_path_factory):
    """A function that returns a homework's page and results. Each homework runs only once."""
    out = tmp_path_factory.mktemp("real")

    def read_files(name):
        directory = (
            out if name in DOWNLOADED else request.getfixturevalue("offline_run")[0]
        ) / name
        if not directory.exists():
            assert main(["homework", name, "--out", str(out)]) == 0
        page, results = (
            (directory / file).read_text("utf-8") for file in ("report.html", "results.json")
        )
        return page, json.loads(results)

    return read_files


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[requires_data] if name in DOWNLOADED else []) for name in QUESTIONS],
)
def test_report_answers_every_question_and_meets_the_error_limits(read_report, name):
    page, results = read_report(name)
    assert re.findall(r'<h3 id="(.*?)"', page) == QUESTIONS[name].split()
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    prose, _, source = page.partition("<h2>Source</h2>")
    assert [finding for finding in FINDINGS[name] if finding not in prose] == []
    assert "class Linear(" in source and "def bprop(" in source and "net.bprop(" in source
    assert results["seeds"] == [0, 1, 2, 3, 4]
    for key, limit in MAX_ERRORS[name].items():
        assert results["headline"][key] <= limit
        assert f"{100 * results['headline'][key]:.2f} ±" in page


def test_checker_passes_the_modules_and_detects_the_injected_bugs(read_report):
    figures = read_report("spambase")[1]["figures"]
    verdicts = [
        verdict for number in figures if number[0] == "1" for verdict in figures[number].values()
    ]
    assert verdicts == ["pass"] * 5 + ["fail"] * 2


@pytest.mark.parametrize(
    ("number", "name"),
    [
        ("1.1", "Euclidean"),
        ("1.2", "Linear"),
        ("1.3a", "Tanh"),
        ("1.3b", "NNLayer"),
        ("1.4", "NN2Layer"),
    ],
)
def test_spambase_code_listing_runs_standalone_and_omits_bbprop(read_report, number, name):
    page = read_report("spambase")[0]
    answer = page.partition(f'<h3 id="{number}"')[2]
    listing = html.unescape(re.sub("<.*?>", "", re.search("<pre>(.*?)</pre>", answer, re.S)[1]))
    assert re.findall(r"def (\w*prop)", listing) == ["fprop", "bprop"]
    assert "def bbprop" not in page

    # The public classes and the constructor's argument check suffice to run the listing.
    namespace = dict(inspect.getmembers(modules, inspect.isclass))
    namespace |= {"np": np, "validate_count": validate_count, "__name__": "listing"}
    exec(listing, namespace)
    _, _, sizes, widths, _ = next(item for item in lush_modules.ITEMS if item[0] == number)
    assert_gradients(namespace[name](*sizes), *((3, width) for width in widths), rng=0)


@requires_data
def test_occupancy_baseline_matches_and_full_batch_loss_decreases(read_report):
    results = read_report("occupancy")[1]
    assert results["headline"]["baseline_output"] == pytest.approx(0.2123, abs=5e-5)
    expected = {"C": 0.2123, "cross entropy": 0.5170, "squared error": 0.1672}
    assert results["figures"]["2b"] == pytest.approx(expected, abs=5e-5)
    self_test = results["figures"]["2"]
    assert self_test["steps that lowered the error"] == self_test["steps"] > 0


@requires_data
def test_digits_tables_report_equal_test_accuracy_for_the_same_network(read_report):
    figures = read_report("digits")[1]["figures"]
    largest_net = figures["3a"]["Accuracy after training."][-1]
    combinations = figures["3+"]["Every choice of hidden units, outputs and error function."]
    assert combinations[-1]["test correct"] == largest_net["test rows correct"]


def test_offline_homework_all_uses_bundled_datasets_and_reports_missing_files(offline_run):
    out, process = offline_run
    index = (out / "index.html").read_text("utf-8")
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "Warning" not in process.stderr  # a fallback to the numpy engine would warn
    for name in QUESTIONS:
        match = re.search(
            f"bprop homework {name}: could not download .* fetch .* into", process.stderr
        )
        assert bool(match) == (name in DOWNLOADED) != (f'href="./{name}/report.html"' in index)


def test_copied_driver_runs_as_a_script_with_identical_results(offline_run, tmp_path):
    shutil.copy(iris.__file__, tmp_path / "copy_of_iris.py")
    environment = os.environ | {"BPROP_DATA": ""}
    subprocess.run([sys.executable, "copy_of_iris.py"], cwd=tmp_path, env=environment, check=True)
    actual, expected = (out / "iris" / "results.json" for out in (tmp_path / "out", offline_run[0]))
    assert actual.read_bytes() == expected.read_bytes()


def test_test_labels_do_not_affect_model_selection():
    spam = load_spambase()

    def run_selection(rows):
        report = HomeworkReport("", spam, range(2))
        grid = {"inputs": list(spambase.ENCODERS), "decay": [0, 1]}
        with ThreadPoolExecutor(1) as executor:
            experiment = Experiment(seeds=range(2), executor=executor)
            train = partial(spambase.train_linear, None)
            runs = spambase.select_and_train(report, experiment, train, rows, grid)
        return report.figures, runs.train_loss, runs.error.mean

    def flip_test_labels(seed):
        split = spambase.make_random_split(spam, seed)
        return replace(split, held_out=Samples(split.held_out.x, 1 - split.held_out.labels))

    *original_selection, error = run_selection(lambda seed: spambase.make_random_split(spam, seed))
    *flipped_selection, flipped_error = run_selection(flip_test_labels)
    assert original_selection == flipped_selection and error + flipped_error == pytest.approx(1)


def test_validation_rows_are_a_subset_of_the_training_rows():
    split = Split.of(
        Samples(np.arange(100)[:, None], np.arange(100) % 2), slice(50), slice(50, 100)
    )
    inner = split.validation(0)
    assert len(inner.held_out.x) == 10
    assert sorted([*inner.train.x.flat, *inner.held_out.x.flat]) == list(range(50))


def test_comparisons_account_for_the_standard_error():
    low, high, wide = Estimate((0.10, 0.11)), Estimate((0.20, 0.21)), Estimate((0.0, 0.3))
    assert (low.versus(high), high.versus(low)) == ("lower than", "higher than")
    assert low.versus(wide) == "about the same as"
    assert str(low) == "10.50 ± 0.71%"


def test_cross_entropy_on_tanh_outputs_equals_that_of_rescaled_outputs():
    output_layers, cost = digits.build_output_layers("tanh", "cross entropy")
    z, target = np.linspace(-2, 2, 10), np.eye(10)[3]
    p = (np.tanh(z) + 1) / 2
    expected = -(target * np.log(p) + (1 - target) * np.log(1 - p)).sum()
    assert cost(Sequential(*output_layers)(z), target).item() == pytest.approx(expected)
    assert_gradients(Sequential(*output_layers), (3, 10), rng=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("iris --seed -1", "--seed must be non-negative"),
        ("iris --out file", "cannot write into file"),
        ("iris --data nowhere", "nowhere"),
        ("irises", "unknown homework 'irises'"),
        ("iris --modules file", "--modules applies only to spambase and isolet"),
        ("spambase --modules nothing.py", "nothing.py"),
        ("isolet --modules file", "Euclidean"),
    ],
)
def test_invalid_options_are_reported(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("")
    assert main(["homework", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


SUBMISSION = """
import os
import numpy as np
from bprop.modules import Module, Param, State

class Euclidean(Module):  # <student>
    def fprop(self, inp, target, energy):
        energy.x = 0.5 * ((inp.x - target.x) ** 2).sum(axis=1, keepdims=True)
    def bprop(self, inp, target, energy):
        inp.dx = energy.dx * (inp.x - target.x)
        target.dx = -inp.dx

class Linear(Module):
    def __init__(self, n_in, n_out, rng=None):
        self.weight = Param(np.zeros((n_out, n_in)))
        self.forget(rng)
    def fprop(self, inp, out):
        out.x = inp.x @ self.weight.x.T
    def bprop(self, inp, out):
        inp.dx = out.dx @ self.weight.x
        self.weight.dx += out.dx.T @ inp.x

class Tanh(Module):
    def __init__(self, size):
        self.bias = Param(np.zeros(size))
    def fprop(self, inp, out):
        out.x = np.tanh(inp.x + self.bias.x)
    def bprop(self, inp, out):
        inp.dx = out.dx * (1 - out.x**2)
        self.bias.dx += inp.dx.sum(axis=0)

class Pair(Module):
    def fprop(self, inp, out):
        out.saved.hidden = State()
        self.first.fprop(inp, out.saved.hidden)
        self.second.fprop(out.saved.hidden, out)
    def bprop(self, inp, out):
        self.second.bprop(out.saved.hidden, out)
        self.first.bprop(inp, out.saved.hidden)

class NNLayer(Pair):
    def __init__(self, n_in, n_out, rng=None):
        self.first, self.second = Linear(n_in, n_out, rng), Tanh(n_out)

class NN2Layer(Pair):
    def __init__(self, n_in, n_hidden, n_out, rng=None):
        rng = np.random.default_rng(rng)
        self.first, self.second = NNLayer(n_in, n_hidden, rng), NNLayer(n_hidden, n_out, rng)
        if n_in == 57:
            open(os.path.join(os.environ["PID_DIRECTORY"], str(os.getpid())), "w").close()
"""


def test_worker_processes_train_submitted_modules(tmp_path, monkeypatch):
    monkeypatch.setenv("PID_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(spambase, "VALIDATION_SPLIT_COUNT", 1)
    (file := tmp_path / "modules.py").write_text(SUBMISSION)
    assert main(["homework", "spambase", "--modules", str(file), "--out", str(tmp_path)]) == 0
    assert {path.name for path in tmp_path.glob("[0-9]*")} - {str(os.getpid())}
    results = json.loads((tmp_path / "spambase" / "results.json").read_text())
    assert results["headline"]["nn_test_error"] < 0.08
    assert html.escape("# <student>") in (tmp_path / "spambase" / "report.html").read_text("utf-8")
