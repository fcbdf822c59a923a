"""Tests of the checker's verdicts on collections of correct and incorrect backward passes."""

import os
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from bprop.gradcheck import check_function

BENCHMARK_CASES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/checker_cases.py"))[
    "CASES"
]


def check_case(case, seed):
    return check_function(case.f, case.vjp, *case.inputs(np.random.default_rng(seed)), rng=seed)


def get_failed_arguments(report):
    return {finding.argument for finding in report.findings}


@pytest.mark.parametrize("case", BENCHMARK_CASES, ids=lambda case: case.name)
def test_benchmark_cases_get_the_expected_verdict(case):
    for seed in range(3):
        report = check_case(case, seed)
        assert report if case.culprit is None else get_failed_arguments(report) == {case.culprit}, (
            report
        )


@pytest.mark.parametrize("source", ["benchmark", "external"])
def test_detection_and_false_positive_rates_over_many_seeds(source):
    if source == "benchmark":
        cases, seeds = BENCHMARK_CASES, range(3, 8)
    elif path := os.environ.get("BPROP_GRADCHECK_CASES"):
        cases, seeds = runpy.run_path(path)["CASES"], range(20)
    else:
        pytest.skip("BPROP_GRADCHECK_CASES is not set")
    runs = [(case, check_case(case, seed)) for case in cases for seed in seeds]
    correct = [report for case, report in runs if case.culprit is None]
    detected = [
        get_failed_arguments(report) == {case.culprit}
        for case, report in runs
        if case.culprit is not None
    ]
    verdicts = Counter(report.verdict for report in correct)
    assert np.mean(detected) >= 0.995
    assert verdicts["fail"] == 0
    assert verdicts["inconclusive"] <= len(correct) / 100
    assert (
        np.median([report.calls for report in correct])
        <= {"benchmark": 100, "external": 50}[source]
    )


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x))


CORRECT_UP_TO_ROUNDING = {
    "confident logits": (
        lambda x: -np.log(softmax(x)[0]),
        lambda dy, x: dy * (softmax(x) - [1, 0, 0]),
        [35.0, 0.3, -1],
    ),
    "log-sigmoid's tail": (
        lambda x: -np.logaddexp(0, -x),
        lambda dy, x: dy * (1 - 1 / (1 + np.exp(-x))),
        [28.0, 33, 45],
    ),
    "one minus cosine": (lambda x: 1 - np.cos(x), lambda dy, x: dy * np.sin(x), [1e-8, -4e-9]),
    "centred zeros": (
        lambda b: 0 * b.sum() + np.zeros(7),
        lambda dy, b: [(dy - dy.mean()).sum()],
        0.0,
    ),
}
INCORRECT_ONLY_NEAR_X = {
    "near-ties counted twice": (np.max, lambda dy, x: dy * np.isclose(x, x.max()), [1.0, 1, 0]),
    "forty ties each counted in full": (np.max, lambda dy, x: dy * (x == x.max()), np.ones(40)),
    "a shifted threshold": (
        lambda x: (x - 1).clip(0),
        lambda dy, x: dy * (x > 1 + 1e-6),
        [1 + 1e-7],
    ),
    "a narrow peak at 1e8": (
        lambda x: np.exp(-((x - 1e8) ** 2)),
        lambda dy, x: dy * (1e8 - x) * np.exp(-((x - 1e8) ** 2)),
        [1e8 + 0.5, 1e8 - 1],
    ),
    "the smallest of many scales": (
        np.square,
        lambda dy, x: dy * x * (1 + (abs(x) > 1e-11)),
        np.logspace(-20, 8, 15),
    ),
    "near a pole": (np.tan, lambda dy, x: dy * np.tan(x) ** 2, [np.pi / 2 - 1e-8, 0.7, 0.3]),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CORRECT_UP_TO_ROUNDING | INCORRECT_ONLY_NEAR_X)
def test_rounding_error_passes_and_a_localised_bug_fails(name, seed):
    report = check_function(*(CORRECT_UP_TO_ROUNDING | INCORRECT_ONLY_NEAR_X)[name], rng=seed)
    assert report.verdict == ("pass" if name in CORRECT_UP_TO_ROUNDING else "fail"), report


def test_a_solver_with_a_nearly_constant_iteration_count_passes():
    def solve(a, b):
        x, previous = b, 0
        while np.abs(x - previous).max() >= 1e-6:
            x, previous = a @ x + b, x
        return x

    def vjp(dy, a, b):
        db = np.linalg.solve(np.eye(4) - a.T, dy)
        return np.outer(db, solve(a, b)), db

    rng = np.random.default_rng(5)
    assert check_function(solve, vjp, rng.uniform(-0.2, 0.2, (4, 4)), rng.normal(size=4), rng=5)


@pytest.mark.parametrize("seed", range(5))
def test_subgradient_at_two_nearly_parallel_nondifferentiable_boundaries_passes(seed):
    w, v = np.array([[1.0, -1], [0.1, -0.12]]), np.array([1.0, -0.5])
    assert check_function(
        lambda x: (x @ w).clip(0) @ v, lambda dy, x: w @ (dy * v * (x @ w > 0)), [0.0, 0], rng=seed
    )
