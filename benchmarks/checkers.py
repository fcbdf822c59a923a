"""Compare gradient checkers at their default settings, on the cases in checker_cases.py.

    python benchmarks/checkers.py [--seeds N] [--no-peers]

A checker that is not installed is skipped. The other libraries' checkers receive float64 inputs and
a fixed random seed.
"""

import argparse
import importlib.util
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from checker_cases import CASES, Array

from bprop.gradcheck import check, check_function
from bprop.modules import Linear, Residual, Sequential, Tanh


def check_with_bprop(f: Callable, vjp: Callable, inputs: tuple) -> bool | None:
    """Return whether the gradient is accepted, or None if the check is inconclusive."""
    return {"pass": True, "fail": False}.get(check_function(f, vjp, *inputs).verdict)


def restrict_to_floats(
    f: Callable, vjp: Callable, inputs: tuple
) -> tuple[Callable, Callable, list[Array]]:
    """Return the case as a deterministic float64 function of its floating-point inputs."""
    float_indices = [n for n, x in enumerate(inputs) if x.dtype.kind == "f"]

    def build_arguments(values: tuple) -> list[Array]:
        np.random.seed(0)
        overrides = dict(zip(float_indices, map(np.array, values), strict=True))
        return [overrides.get(n, x) for n, x in enumerate(inputs)]

    def forward(*values: Array) -> Array:
        return np.array(f(*build_arguments(values)), float)

    def backward(dy: Array, *values: Array) -> tuple:
        gradients = vjp(np.array(dy), *build_arguments(values))
        return tuple(np.array(gradients[n], float) for n in float_indices)

    return forward, backward, [np.array(inputs[n], float) for n in float_indices]


def check_with_torch(f: Callable, vjp: Callable, inputs: tuple, fast_mode: bool = False) -> bool:
    import torch

    torch.set_num_threads(1)
    forward, backward, values = restrict_to_floats(f, vjp, inputs)

    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):  # noqa: ANN001, ANN002, ANN205
            ctx.values = [tensor.detach().numpy() for tensor in tensors]
            return torch.from_numpy(forward(*ctx.values))

        @staticmethod
        def backward(ctx, dy):  # noqa: ANN001, ANN205
            return tuple(map(torch.from_numpy, backward(dy.numpy(), *ctx.values)))

    tensors = [torch.tensor(x, requires_grad=True) for x in values]
    try:
        return torch.autograd.gradcheck(Wrapped.apply, tensors, fast_mode=fast_mode)
    except RuntimeError:
        return False


def check_with_jax(f: Callable, vjp: Callable, inputs: tuple) -> bool:
    from jax import custom_vjp, enable_x64, test_util

    forward, backward, values = restrict_to_floats(f, vjp, inputs)
    wrapped = custom_vjp(forward)
    wrapped.defvjp(lambda *x: (forward(*x), x), lambda x, dy: backward(dy, *x))
    try:
        with enable_x64(True):
            test_util.check_grads(wrapped, values, order=1, modes=["rev"])
    except AssertionError, ValueError:
        return False
    return True


def check_with_scipy(f: Callable, vjp: Callable, inputs: tuple) -> bool:
    """Accept an error of `check_grad` below 1e-4 of the gradient's norm, or below 1e-6."""
    from scipy.optimize import check_grad

    forward, backward, values = restrict_to_floats(f, vjp, inputs)
    dy = np.random.default_rng(0).normal(size=forward(*values).shape)

    def split(flat: Array) -> list[Array]:
        parts = np.split(flat, np.cumsum([x.size for x in values])[:-1])
        return [part.reshape(x.shape) for part, x in zip(parts, values, strict=True)]

    def compute_gradient(flat: Array) -> Array:
        return np.concatenate(backward(dy, *split(flat)), axis=None)

    start = np.concatenate(values, axis=None)
    if compute_gradient(start).shape != start.shape:
        return False
    error = check_grad(lambda flat: np.vdot(dy, forward(*split(flat))), compute_gradient, start)
    return bool(error <= max(1e-4 * np.linalg.norm(compute_gradient(start)), 1e-6))


CHECKERS = {
    "bprop.gradcheck.check_function": check_with_bprop,
    "torch.autograd.gradcheck": check_with_torch,
    "torch.autograd.gradcheck, fast_mode": partial(check_with_torch, fast_mode=True),
    "jax.test_util.check_grads": check_with_jax,
    "scipy.optimize.check_grad": check_with_scipy,
}


def benchmark_cases(checker: Callable, seeds: int) -> str:
    correct_verdicts, incorrect_verdicts = [], []
    for case in CASES:
        for seed in range(seeds):
            verdict = checker(case.f, case.vjp, case.inputs(np.random.default_rng(seed)))
            (correct_verdicts if case.culprit is None else incorrect_verdicts).append(verdict)
    inconclusive_count = (correct_verdicts + incorrect_verdicts).count(None)
    return (
        f"{incorrect_verdicts.count(False)}/{len(incorrect_verdicts)} | "
        f"{correct_verdicts.count(False)}/{len(correct_verdicts)} | {inconclusive_count}"
    )


def benchmark_dense_layer(checker: Callable) -> str:
    """Time a 617-to-80 layer, and test whether a 10% error in one element is detected."""
    rng, calls = np.random.default_rng(0), []
    inputs = rng.normal(size=(8, 617)), rng.normal(size=(80, 617)) / 25, rng.normal(size=80)

    def f(x: Array, w: Array, b: Array) -> Array:
        calls.append(1)
        return np.tanh(x @ w.T + b)

    def vjp(dy: Array, x: Array, w: Array, b: Array, factor: float = 1) -> tuple:
        dz = dy / np.cosh(x @ w.T + b) ** 2
        dw = dz.T @ x
        dw[40, 300] *= factor
        return dz @ w, dw, dz.sum(0)

    start = time.process_time()
    is_accepted = checker(f, vjp, inputs)
    cost = f"{len(calls):,} calls, {time.process_time() - start:.2g} s"
    is_detected = checker(f, partial(vjp, factor=1.1), inputs) is False
    return (
        f"{cost}{'' if is_accepted else ', rejected'} | {'detected' if is_detected else 'missed'}"
    )


def benchmark_large_module() -> str:
    module = Linear(4000, 2500, rng=0)
    tracemalloc.start()
    start, report = time.process_time(), check(module, (4, 4000))
    seconds = time.process_time() - start
    memory_ratio = tracemalloc.get_traced_memory()[1] / (
        module.weight.x.nbytes + module.weight.dx.nbytes
    )
    tracemalloc.stop()
    return (
        f"A module of 10 million parameters: {report.verdict} in {seconds:.1f} s, "
        f"with {memory_ratio:.1f} times the memory of the weights and their gradient."
    )


def benchmark_deep_networks() -> str:
    times = []
    for depth in 25, 50:
        blocks = [
            Residual(Linear(16, 16, n), Tanh(16), Linear(16, 16, 99 + n)) for n in range(depth)
        ]
        start = time.process_time()
        report = check(Sequential(*blocks), (4, 16))
        times.append(f"{depth} blocks {report.verdict} in {time.process_time() - start:.1f} s")
    return f"Residual networks of width 16, with two Linear per block: {', and '.join(times)}."


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare gradient checkers on hard cases.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(
        "| checker | bugs detected | false positives | inconclusive | dense layer | one "
        "incorrect element |"
    )
    print("| --- " * 6 + "|")
    for name, checker in CHECKERS.items():
        if checker is check_with_bprop or (
            not args.no_peers and importlib.util.find_spec(name.split(".")[0])
        ):
            cases = benchmark_cases(checker, args.seeds)
            print(f"| `{name}` | {cases} | {benchmark_dense_layer(checker)} |")
    print(f"\n{benchmark_large_module()}\n{benchmark_deep_networks()}")


if __name__ == "__main__":
    main()
