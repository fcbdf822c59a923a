"""Time bprop's estimators against scikit-learn's estimators.

    python benchmarks/estimators.py [fit] [predict] [--write]

`--write` also writes the results between the marker comments in docs/estimators.md.
"""

import argparse
import os
import re
import timeit
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from sklearn import neural_network
from sklearn.datasets import load_diabetes
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler, scale
from threadpoolctl import threadpool_info

from bprop import datasets, estimators

LIBRARIES = neural_network, estimators
SEEDS = range(5)
EQUAL_EPOCHS = 40


def split_rows(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    return train_test_split(x, y, test_size=0.25, random_state=0)


def load_problems() -> dict[str, tuple[str, list[np.ndarray]]]:
    """Return each data set's estimator class name and [x_train, x_test, y_train, y_test]."""
    spam, occupancy = datasets.load_spambase(), datasets.load_occupancy().test
    problems = {"spambase": ("MLPClassifier", split_rows(spam.x, spam.labels))}
    for name, load in ("ISOLET", datasets.load_isolet), ("digits", datasets.load_digits):
        train, test = (data := load()).train, data.test
        problems[name] = "MLPClassifier", [train.x, test.x, train.labels, test.labels]
    problems["occupancy's CO₂"] = (
        "MLPRegressor",
        split_rows(np.delete(occupancy.x, 3, 1), scale(occupancy.x[:, 3])),
    )
    x, y = load_diabetes(return_X_y=True)
    problems["diabetes"] = "MLPRegressor", split_rows(x, scale(y))
    for _, arrays in problems.values():
        arrays[:2] = map(StandardScaler().fit(arrays[0]).transform, arrays[:2])
    return problems


def time_call(function: partial) -> float:
    return timeit.timeit(function, number=1)


def time_fit() -> list[list[str]]:
    header = "set|rows|scikit-learn|bprop|ratio|scikit-learn's score|bprop's gain|float32|float64"
    rows = [header.split("|")]
    for name, (class_name, (x, x_test, y, y_test)) in load_problems().items():
        classes = [getattr(library, class_name) for library in LIBRARIES]
        results = np.zeros((len(SEEDS), 2, 2))
        for dtype in "float32", "float64":  # loading the engine is not part of a fit
            classes[1](max_iter=1, dtype=dtype, engine="compiled").fit(x, y)
        for seed in SEEDS:
            for i, cls in enumerate(classes):
                model = cls(random_state=seed)
                results[seed, i] = time_call(partial(model.fit, x, y)), model.score(x_test, y_test)
        (sklearn_time, sklearn_score), (bprop_time, bprop_score) = results.mean(axis=0)
        row = [
            name,
            f"{len(x)}",
            f"{sklearn_time:.2f} s",
            f"{bprop_time:.2f} s",
            f"{sklearn_time / bprop_time:.1f}×",
        ]
        error = np.diff(results[:, :, 1]).std(ddof=1) / len(SEEDS) ** 0.5
        row += [f"{sklearn_score:.4f}", f"{bprop_score - sklearn_score:+.4f} ± {error:.4f}"]
        fixed_epoch_settings = {
            "max_iter": EQUAL_EPOCHS,
            "n_iter_no_change": np.inf,
            "tol": 0,
            "random_state": 0,
        }
        for dtype in "float32", "float64":
            data = x.astype(dtype), y.astype(dtype) if class_name == "MLPRegressor" else y
            sklearn_time, bprop_time = (
                min(time_call(partial(model.fit, *data)) for _ in range(3))
                for model in (
                    classes[0](**fixed_epoch_settings),
                    classes[1](**fixed_epoch_settings, dtype=dtype),
                )
            )
            row.append(f"{sklearn_time / bprop_time:.1f}×")
        rows.append(row)
    return rows


def time_predict() -> list[list[str]]:
    spam = datasets.load_spambase()
    x = StandardScaler().fit_transform(spam.x)
    large_x = np.resize(x, (1_000_000, x.shape[1]))
    rows = [["`predict`, 57-100-1", "one row", "a million rows", "memory for a million"]]
    for class_name in "MLPClassifier", "MLPRegressor":
        for name, library in zip(("scikit-learn", "bprop"), LIBRARIES, strict=True):
            model = getattr(library, class_name)(max_iter=5, random_state=0).fit(x, spam.labels)
            single_row_time = (
                min(timeit.repeat(partial(model.predict, x[:1]), number=500, repeat=7)) / 500
            )
            large_batch_time = min(time_call(partial(model.predict, large_x)) for _ in range(3))
            tracemalloc.start()
            model.predict(large_x)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            figures = [
                f"{single_row_time * 1e6:.0f} µs",
                f"{large_batch_time:.2f} s",
                f"{peak / 1e6:.0f} MB",
            ]
            rows.append([f"{name} `{class_name}`", *figures])
    return rows


PARTS = {
    "fit": (time_fit, "estimators.md"),
    "predict": (time_predict, "estimators.md"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown PART {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    warnings.simplefilter("ignore", ConvergenceWarning)
    for name, (measure, page) in PARTS.items():
        if name not in args.parts:
            continue
        header, *rows = measure()
        text = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
        thread_count = max(
            pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"
        )
        text += f"\nBLAS threads: {thread_count}. Load average: {os.getloadavg()[0]:.1f}.\n"
        print(text, flush=True)
        if args.write:
            path = Path(__file__).parents[1] / "docs" / page
            marker_pattern = rf"(?s)(<!-- benchmark: {name} -->\n).*?(<!-- end of benchmark -->)"
            path.write_text(
                re.sub(marker_pattern, rf"\1\n{text}\n\2", path.read_text("utf-8")), "utf-8"
            )


if __name__ == "__main__":
    main()
