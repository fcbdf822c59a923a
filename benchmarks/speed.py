"""Time `Trainer.fit` and other libraries: python benchmarks/speed.py [WORD ...]

Prints µs per step, the best of three runs of each. Each WORD is a regex that selects workloads.
Needs `pip install -e . --group peers`, and for FANN Debian's libfann-dev.
"""

import argparse
import functools
import re
import time

import numpy as np
import peers
import workloads
from workloads import WORKLOADS, TrainFunction, Workload

PEERS = {
    "JAX": [peers.prepare_jax, functools.partial(peers.prepare_jax, gather_first=True)],
    "FANN": [peers.prepare_fann],
    "scikit-learn": [peers.prepare_sklearn],
    "PyTorch": [peers.prepare_pytorch],
}
NUMPY_BASELINES = {
    "numpy engine": [
        lambda workload: None if workload.variant else workloads.prepare_bprop(workload, "numpy")
    ],
    "numpy by hand": [peers.prepare_numpy],
}
IMPLEMENTATIONS = {"bprop": [workloads.prepare_bprop], **PEERS, **NUMPY_BASELINES}


def time_epochs(run: TrainFunction, epochs: int) -> float:
    start = time.perf_counter()
    run(epochs)
    return time.perf_counter() - start


def calibrate_epochs(run: TrainFunction, min_seconds: float) -> int:
    """Warm up `run`, and return an epoch count for which it takes at least `min_seconds`."""
    epochs = 1
    while (elapsed := min(time_epochs(run, epochs) for _ in range(2))) < min_seconds:
        epochs = int(epochs * min(100, max(1.5, 1.3 * min_seconds / elapsed)) + 1)
    return epochs


def measure_step_times(
    runs: list[tuple[str, TrainFunction]], steps: int, min_seconds: float
) -> dict[str, float]:
    """Return the minimum microseconds per step. Runs are interleaved to equalise system load."""
    schedule = [(name, run, calibrate_epochs(run, min_seconds)) for name, run in runs]
    min_times = {name: np.inf for name, _ in runs}
    for name, run, epochs in schedule * 3:
        time.sleep(0.15)  # wait for the previous library's threads to stop spinning
        min_times[name] = min(min_times[name], time_epochs(run, epochs) / (epochs * steps) * 1e6)
    return min_times


def measure_workload(workload: Workload, min_seconds: float) -> dict[str, float]:
    runs = [
        (name, run)
        for name, factories in IMPLEMENTATIONS.items()
        for factory in factories
        if (run := factory(workload))
    ]
    return dict.fromkeys(IMPLEMENTATIONS, np.inf) | measure_step_times(
        runs, workload.steps_per_epoch, min_seconds
    )


def measure_peak_gflops() -> float:
    """Return the GFLOP/s of numpy's BLAS on large float32 matrices, on all cores."""
    matrix = np.ones((2048, 2048), np.float32)
    return 2 * 2048**3 / min(time_epochs(lambda _: matrix @ matrix, 1) for _ in range(8)) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seconds", type=float, default=0.25, help="the minimum duration of a run")
    args = parser.parse_args()
    peak = measure_peak_gflops()
    print(f"Matrix-product peak: {peak:.0f} GFLOP/s in float32\n")
    columns = ["work", "bprop", *PEERS, "ratio", "of peak", *NUMPY_BASELINES]
    print("| " + " | ".join(columns) + " |\n|" + " --- |" * len(columns))
    for workload in WORKLOADS:
        if args.words and not any(re.search(pattern, workload.name) for pattern in args.words):
            continue
        times = measure_workload(workload, args.seconds)
        bprop_time, best_peer_time = times["bprop"], min(times[name] for name in PEERS)
        cells = {name: _format_time(value) for name, value in times.items()}
        cells |= {"work": workload.name, "ratio": f"**{best_peer_time / bprop_time:.1f}×**"}
        cells["of peak"] = (
            f"{workload.flops / bprop_time / 1e3 / peak:.0%}" if workload.flops > 1e6 else ""
        )
        print("| " + " | ".join(cells[column] for column in columns) + " |", flush=True)


def _format_time(microseconds: float) -> str:
    if microseconds == np.inf:
        return ""
    return f"{microseconds:.3g}" if microseconds < 100 else f"{microseconds:.0f}"


if __name__ == "__main__":
    main()
