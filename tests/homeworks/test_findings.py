"""Each report computes its conclusions, so synthetic data can reverse the conclusions.

`test_homeworks.py` checks the same sentences on the real data.
"""

import html
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from bprop.datasets import (
    Occupancy,
    Readings,
    Samples,
    SplitDataset,
    load_iris,
    load_mushroom,
    load_spambase,
)
from bprop.homeworks import digits, iris, iris_program, isolet, mushroom, occupancy, spambase
from bprop.homeworks.shared.experiment import Experiment
from bprop.homeworks.shared.results import Estimate

METADATA = {"credit": "synthetic.", "source": "this test"}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def render_text(monkeypatch):
    """A function that runs `driver` on `data` with `constants` patched, and returns the text."""

    def render_text(driver, data, **constants):
        for name, value in {f"load_{driver.NAME}": lambda _: data, **constants}.items():
            monkeypatch.setattr(driver, name, value)
        with ThreadPoolExecutor(1) as executor:
            page = driver.solve(Experiment(seeds=range(3), executor=executor)).html()
        return html.unescape("\n".join(re.findall(r"<(?:p|li|figcaption)>(.*?)</", page)))

    return render_text


def sample_clusters(rng, centres, n_rows, noise):
    labels = np.arange(n_rows) % len(centres)
    return Samples(centres[labels] + noise * rng.normal(size=(n_rows, centres.shape[1])), labels)


def test_spambase_report_detects_that_logarithms_increase_the_error(render_text, rng):
    x = np.zeros((1200, 57))
    x[:, :4] = rng.uniform(0, 100, (1200, 4)) * (rng.random((1200, 4)) < 0.85)
    spam = replace(load_spambase(), x=x, labels=(x[:, :4].sum(axis=1) > 170).astype(int))
    text = render_text(spambase, spam, ROW_COUNT=600, VALIDATION_SPLIT_COUNT=1)
    assert re.search(r"inputs: as given \(.*\) is better than logarithms", text)
    assert "needs no logarithms" in text and "only with the logarithms" not in text
    assert "That is lower than the linear machine's" not in text


def test_isolet_report_detects_a_higher_error_on_the_first_test_rows(render_text, rng):
    centres = rng.normal(size=(26, 617))
    train, test = sample_clusters(rng, centres, 390, 0.3), sample_clusters(rng, centres, 260, 0.3)
    test.labels[:13] = 25  # mislabel 13 of the first 52 rows
    letters = {"columns": (), "classes": tuple("ABCDEFGHIJKLMNOPQRSTUVWXYZ")}
    data = SplitDataset(train, test, **letters, **METADATA)
    sizes = {
        "TRAIN_ROW_COUNT": 390,
        "TEST_ROW_COUNT": 52,
        "VALIDATION_ROW_COUNT": 78,
        "HIDDEN_SIZES": (20, 40),
    }
    text = render_text(isolet, data, **sizes)
    assert "rows are harder than the rest" in text
    assert "5% are none on the 52 test rows" in text
    assert "lower than the linear machine's" not in text
    assert "taken for each other are A and Z" in text


def make_occupancy_data(rng, sample_sensors):
    """Return three data sets for a room that is occupied from 08:00 to 20:00."""
    parts = []
    for _ in range(3):
        minutes = rng.integers(0, 1440, 600)
        labels = ((minutes >= 480) & (minutes < 1200)).astype(int)
        time = np.datetime64("2020-01-01") + minutes.astype("timedelta64[m]")
        parts.append(Readings(sample_sensors(labels), labels, time))
    return Occupancy(*parts, columns=tuple("abcde"), classes=("empty", "occupied"), **METADATA)


def test_occupancy_report_detects_error_reduction_from_the_network_and_time_features(
    render_text, rng
):
    reliability = iter([0.8, 0.8, 0.9])

    def sample_sensors(labels):
        """Encode the label as the XNOR of two signs, with the least noise in the last data set."""
        x = rng.normal(0, 0.1, (len(labels), 5))
        signs = rng.choice([-1, 1], len(labels))
        has_equal_signs = np.where(rng.random(len(labels)) < next(reliability), labels, 1 - labels)
        x[:, 0] += signs
        x[:, 1] += signs * (2 * has_equal_signs - 1)
        return x

    text = render_text(
        occupancy, make_occupancy_data(rng, sample_sensors), MAX_EPOCHS=100, HIDDEN_SIZES=(1, 5)
    )
    assert "without decay, beats the perceptron" in text
    assert "time of day helps the net" in text and "little left" not in text
    assert "the change of week does it no harm" in text
    assert re.search(r"With no decay, from H = 1 to 5, .* the test accuracy rises", text)


def test_occupancy_report_detects_perceptron_convergence(render_text, rng):
    data = make_occupancy_data(
        rng, lambda labels: rng.normal(0, 0.1, (600, 5)) + np.outer(labels, np.eye(5)[3] * 9)
    )
    text = render_text(occupancy, data, MAX_EPOCHS=30, HIDDEN_SIZES=(1, 5))
    assert "On these rows it converges in" in text
    assert "With no decay, training does not converge within the cap of 30 epochs" in text
    assert "It prefers no decay" in text and "single sensor, which is d," in text


def test_mushroom_report_detects_a_single_noisy_informative_attribute(render_text, rng):
    real = load_mushroom()
    x = np.column_stack([rng.choice(symbols[:2], 1200) for symbols in real.symbols])
    labels = (x[:, -1] == real.symbols[-1][0]) ^ (rng.random(1200) < 0.1)
    text = render_text(mushroom, replace(real, x=x, labels=labels.astype(int)), MAX_EPOCHS=5)
    assert re.search(r"habitat = \w leads", text)
    assert "which is higher than that with all 125" in text
    assert "does not converge within the cap of 5 epochs" in text and "converges in" not in text


def test_digits_report_detects_a_test_error_below_the_training_error(render_text, rng):
    centres = rng.random((10, 196))
    train, test = (
        sample_clusters(rng, centres, 200, 0.4),
        sample_clusters(rng, 3 * centres - 1, 100, 0),
    )
    data = SplitDataset(train, test, columns=(), classes=tuple("0123456789"), **METADATA)
    text = render_text(digits, data, EPOCHS=20, TUNING_GRID={"rate": [0.1, 0.3], "decay": [0.001]})
    assert "which is lower than the training error" in text
    assert "images are easier than those held out" in text
    assert "does not converge" not in text and "commonest mistake" not in text
    assert "That is about the same as the 100.00 ± 0.00% with 10" in text


def test_networks_are_ranked_only_if_the_difference_exceeds_tuning_noise():
    accuracies = {"a": Estimate((0.80, 0.801)), "b": Estimate((0.85, 0.851))}
    assert "(b) is better than (a)" in digits.describe_ranking(accuracies, noise=0.02)
    assert "ranks nothing" in digits.describe_ranking(accuracies, noise=0.03)


def test_iris_report_detects_that_random_labels_are_not_learned(render_text, rng, monkeypatch):
    monkeypatch.setattr(iris_program, "STARTS", 1)
    monkeypatch.setattr(iris_program, "EPOCHS", 100)
    dataset = load_iris()
    text = render_text(iris, replace(dataset, labels=rng.permutation(dataset.labels)))
    assert "For 0 of the 3 seeds, every training row ends up right" in text
