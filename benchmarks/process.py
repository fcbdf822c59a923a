"""Measure start-up time, compile time and memory use.

python benchmarks/process.py (needs `pip install -e . --group peers`; the memory figures need Linux)
"""

import itertools
import multiprocessing
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from bprop import modules as m
from bprop.machines import Classifier
from bprop.trainers import Adam, Trainer

SPAMBASE_SCRIPT = """
from bprop.datasets import load_spambase
from bprop.machines import Classifier, Standardise
from bprop.modules import NN2Layer
from bprop.trainers import SGD, Trainer
spam = load_spambase()
machine = Classifier(NN2Layer(57, 20, 2, rng=0), encoder=Standardise(), dtype="float32")
assert Trainer(machine, SGD(0.003), batch_size=1).fit(spam.x, spam.labels, 30).engine == "compiled"
"""


def build_mlp(*sizes: int) -> m.Module:
    layers = [(m.Linear(a, b), m.Bias(b), m.ReLU()) for a, b in itertools.pairwise(sizes)]
    return m.Sequential(*[*itertools.chain(*layers)][:-1])


def build_lenet() -> m.Module:
    from lenet import build_lenet5

    return build_lenet5(32, "Lush")


def build_gru() -> m.Module:
    return m.Sequential(m.GRU(4, 32), m.Select(-1), m.Linear(32, 2))


def build_cnn() -> m.Module:
    maps = [(m.Conv2D(a, b, 3, padding=1), m.ReLU()) for a, b in [(3, 32), (32, 32), (32, 64)]]
    pooled = *maps[0], *maps[1], m.MaxPool2D(), *maps[2], m.MaxPool2D()
    return m.Sequential(*pooled, m.Flatten(), m.Linear(4096, 2))


# Each case is (network factory, row shape, class count, batch size).
type Job = tuple[Callable[[], m.Module], tuple[int, ...], int, int]
JOBS: dict[str, Job] = {
    "57-20-2, batch 32": (partial(build_mlp, 57, 20, 2), (57,), 2, 32),
    "784-256-10, batch 128": (partial(build_mlp, 784, 256, 10), (784,), 10, 128),
    "300-130-60-9, batch 64": (partial(build_mlp, 300, 130, 60, 9), (300,), 9, 64),
    "LeNet-5, batch 32": (build_lenet, (1, 32, 32), 10, 32),
    "GRU over 200 steps, batch 32": (build_gru, (200, 4), 2, 32),
}


def measure_best_time(function: Callable[[], object], n_runs: int = 5) -> float:
    times = []
    for _ in range(n_runs):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def run_in_new_process(function: Callable[..., object], *args: object) -> object:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def prepare_fit(job: Job, n_rows: int, engine: str = "compiled") -> Callable[[], object]:
    net, shape, n_classes, batch_size = job
    x = np.random.default_rng(0).random((n_rows, *shape), np.float32)
    machine = Classifier(net(), m.SoftmaxCE(), dtype=np.float32, classes=range(n_classes))
    trainer = Trainer(machine, Adam(), batch_size=batch_size, engine=engine)
    return partial(trainer.fit, x, np.arange(n_rows) % n_classes, 1)


def measure_compile_time(name: str, extra_rows: int) -> float:
    """Return the seconds that a first epoch of ten steps takes, minus the time of the steps."""
    # This warm-up fit loads llvmlite.
    prepare_fit((partial(build_mlp, 3, 2), (3,), 2, 4), 4)()
    job = JOBS[name]
    first_epoch_time = measure_best_time(prepare_fit(job, 10 * job[3] + extra_rows), 1)
    # Both fits trace the step, so their difference is the time of ten steps.
    ten_step_time = measure_best_time(prepare_fit(job, 20 * job[3]), 3) - measure_best_time(
        prepare_fit(job, 10 * job[3]), 3
    )
    return first_epoch_time - max(0, ten_step_time)


def measure_peak_memory(engine: str) -> float:
    prepare_fit((build_cnn, (3, 32, 32), 2, 128), 600, engine)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_memory_after_fits(fit_counts: list[int]) -> list[float]:
    """Return the resident megabytes after each count of fits, all with different layer sizes."""
    sizes, megabytes = itertools.product(range(2, 52), range(2, 42)), []
    for fit_count, (n_in, n_hidden) in enumerate(itertools.islice(sizes, fit_counts[-1]), 1):
        prepare_fit((partial(build_mlp, n_in, n_hidden, 2), (n_in,), 2, 4), 8)()
        if fit_count in fit_counts:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes.append(round(pages * resource.getpagesize() / 2**20))
    return megabytes


def main() -> None:
    print("| a whole process | seconds |\n| --- | --- |")
    for name, code in (
        ("30 epochs of spambase", SPAMBASE_SCRIPT),
        ("`import torch`", "import torch"),
    ):
        run = partial(subprocess.run, [sys.executable, "-c", code], check=True)
        print(f"| {name} | {measure_best_time(run):.2f} |")
    print("\n| tracing and compiling | seconds | with a short last batch |\n" + "| --- " * 3 + "|")
    for name in JOBS:
        times = [
            min(run_in_new_process(measure_compile_time, name, rows) for _ in range(2))
            for rows in (0, 21)
        ]
        print(f"| {name} | {times[0]:.2f} | {times[1]:.2f} |", flush=True)
    peaks = [run_in_new_process(measure_peak_memory, engine) for engine in ("compiled", "numpy")]
    print(f"\nA CNN at batch 128 peaks at {peaks[0]:.0f} MB compiled, and {peaks[1]:.0f} in numpy.")
    fit_counts = [100, 500, 1000, 2000]
    print(
        f"After {fit_counts} fits: {run_in_new_process(measure_memory_after_fits, fit_counts)} MB."
    )


if __name__ == "__main__":
    main()
