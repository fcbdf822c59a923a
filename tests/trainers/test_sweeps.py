import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import InterpreterPoolExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from bprop.machines import Regressor
from bprop.modules import Linear
from bprop.trainers import SGD, DivergenceError, Trainer, best, local_pool, sweep


@pytest.fixture
def thread_pool():
    with ThreadPoolExecutor(2) as executor:
        yield executor


def get_blas_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def run_loss_sweep(executor):
    """Run a sweep whose runs share a network, and in which one learning rate diverges."""
    x, net = np.random.default_rng(0).normal(size=(64, 3)), Linear(3, 1, rng=0)

    def train_model(optimiser, seed):
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        assert {pool["num_threads"] for pool in pools} == {1}
        trainer = Trainer(Regressor(net), optimiser, batch_size=8, rng=seed)
        return trainer.fit(x, x.sum(axis=1), epochs=4).train_loss[-1]

    grid = {"optimiser": [SGD(1e3), SGD(0.01), SGD(0.1)]}
    with pytest.warns(UserWarning, match="2 of 6 runs failed.*diverged"):
        trials = sweep(train_model, grid, seeds=[3, 4], executor=executor)
    assert [type(error) for error in trials[0].errors] == [DivergenceError] * 2
    assert best(trials) is trials[2]
    return [trial.values for trial in trials]


def test_results_do_not_depend_on_the_executor(thread_pool):
    expected = run_loss_sweep(thread_pool)
    assert len({*expected[1], *expected[2]}) == 4
    assert run_loss_sweep(None) == expected
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert run_loss_sweep(processes) == expected


def test_dask_cluster_produces_identical_sweep_results(thread_pool):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert run_loss_sweep(client.get_executor()) == run_loss_sweep(thread_pool)


def test_interpreter_pool_is_rejected_with_the_cause():
    with InterpreterPoolExecutor(1) as pool:
        with pytest.raises(ValueError, match="numpy cannot be imported in a subinterpreter"):
            sweep(lambda seed: seed, executor=pool)
        # If numpy adds subinterpreter support, this test fails and the check can be removed.
        with pytest.raises(ImportError, match="subinterpreters"):
            pool.submit(exec, "import numpy", {}).result()


def test_local_pool_starts_at_most_one_worker_per_available_cpu(monkeypatch):
    monkeypatch.setattr("bprop.trainers.sweeps.get_cpu_count", lambda: 1)
    (trial,) = sweep(lambda seed: (time.sleep(0.2), os.getpid())[1], seeds=6)
    assert len(set(trial.values)) == 1


def test_blas_thread_limit_is_restored(thread_pool):
    import scipy.linalg  # noqa: F401

    before = get_blas_thread_counts()
    sweep(lambda seed: seed, seeds=8, executor=thread_pool)
    assert get_blas_thread_counts() == before


def test_trials_are_returned_in_grid_order(thread_pool):
    trials = sweep(
        lambda a, b, seed: a + b + seed, {"a": [10, 20], "b": (0, 5)}, 3, executor=thread_pool
    )
    assert [trial.mean() for trial in trials] == [11, 16, 21, 26]
    assert (trials[1].settings, trials[1].spread()) == ({"a": 10, "b": 5}, 1)
    explicit_trials = sweep(lambda seed, a=0: a, [{"a": 2}, {}], executor=thread_pool)
    assert [trial.values for trial in explicit_trials] == [[2], [0]]


def test_best_excludes_a_trial_with_a_failed_run(thread_pool):
    with pytest.warns(UserWarning, match="1 of 4"):
        trials = sweep(lambda a, seed: -1 / (a + seed), {"a": [0, 9]}, 2, executor=thread_pool)
    assert trials[0].values == [-1] and math.isnan(trials[0].mean())
    assert best(trials) is trials[1]


def test_error_is_raised_if_every_run_fails(thread_pool):
    with pytest.raises(TypeError, match="seed"):
        sweep(lambda: 0, seeds=2, executor=thread_pool)


def test_completed_runs_are_preserved_when_a_worker_is_killed():
    with local_pool(1) as pool, pytest.warns(UserWarning, match="1 of 3"):
        (trial,) = sweep(lambda seed: seed if seed < 2 else os._exit(1), seeds=3, executor=pool)
    assert trial.values == [0, 1]


@pytest.mark.parametrize(
    ("grid", "seeds", "message"),
    [
        ({"lr": 0.1}, 1, r"\[0.1\]"),
        ({"kind": "tanh"}, 1, r"\['tanh'\]"),
        ({"lr": []}, 1, "empty"),
        ({"seed": [1]}, 1, "seeds="),
        (None, 0, "at least 1"),
    ],
)
def test_invalid_grid_raises(grid, seeds, message):
    with pytest.raises(ValueError, match=message):
        sweep(print, grid, seeds)


SCRIPT = """
import numpy as np
from bprop.modules import Module
from bprop.trainers import sweep

class Double(Module):
    def fprop(self, inp, out):
        out.x = 2 * inp.x

print("top")
(trial,) = sweep(lambda seed: (Double(), Double()([seed]).item()), seeds=[1, 2])
print([(type(module) is Double, value) for module, value in trial.values])
"""


@pytest.mark.parametrize("argument", ["script.py", "-"], ids=["no guard", "no file, as a notebook"])
def test_script_without_a_main_guard_can_sweep_a_lambda_and_a_custom_module(tmp_path, argument):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, argument]
    process = subprocess.run(command, input=SCRIPT, cwd=tmp_path, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("top\n[(True, 2.0), (True, 4.0)]\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.usefixtures("ctrl_c")
def test_sigint_terminates_the_workers():
    script = (
        "import os, time; from bprop.trainers import sweep\n"
        "sweep(lambda seed: (seed or print(os.getpid(), flush=True), time.sleep(99)), seeds=500)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        worker = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].count("Traceback") == 1
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
