"""Part 3 of the Lush homework: spoken letters, with a linear machine and five two-layer nets."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bprop.datasets import Samples, SplitDataset, load_isolet
from bprop.homeworks.shared import lush_modules
from bprop.homeworks.shared.experiment import Experiment
from bprop.homeworks.shared.report import HomeworkReport
from bprop.homeworks.shared.results import Estimate, Fit, Runs, Split, best_of, curve_over
from bprop.homeworks.shared.runner import run_as_script
from bprop.machines import Classifier, Standardise
from bprop.modules import Bias, GaussianNoise, Sequential
from bprop.trainers import SGD, Cosine, Trainer

NAME = "isolet"
TAKES_MODULES = True

TRAIN_ROW_COUNT = 4000
TEST_ROW_COUNT = 1000
VALIDATION_ROW_COUNT = 800
HIDDEN_SIZES: tuple[int, ...] = (5, 10, 20, 40, 80)
BATCH_SIZE = 32
EPOCHS = 30
LINEAR_LEARNING_RATE = 0.01
NET_LEARNING_RATE = 0.2
NET_DECAY = 0.001
NOISE_STD = 0.7


def train_machine(
    modules_path: Path | None,
    split: Split,
    seed: int,
    hidden: int | None = None,
    noise: float = 0.0,
    decay: float = NET_DECAY,
) -> Fit:
    """Train a two-layer net, or a linear machine if `hidden` is None.

    The fit's `held_out` score covers the first TEST_ROW_COUNT rows, and `other` covers all rows.
    """
    classes = lush_modules.namespace(modules_path)
    if hidden is None:
        net = Sequential(classes.Linear(617, 26, rng=seed), Bias(26))
        learning_rate = LINEAR_LEARNING_RATE
    else:
        net = classes.NN2Layer(617, hidden, 26, rng=seed)
        learning_rate = NET_LEARNING_RATE
    if noise:
        net = Sequential(GaussianNoise(noise), net)
    machine = Classifier(net, classes.Euclidean(), encoder=Standardise(), dtype=np.float32)
    optimiser = SGD(Cosine(learning_rate, EPOCHS), weight_decay=decay, decay_biases=False)
    trainer = Trainer(machine, optimiser, batch_size=BATCH_SIZE, rng=seed)
    history = trainer.fit(split.train.x, split.train.labels, EPOCHS)
    full_score = machine.evaluate(split.held_out.x, split.held_out.labels)
    test_split = Split(split.train, select_first_rows(split.held_out, TEST_ROW_COUNT))
    return replace(Fit.of(machine, history, test_split), other={"whole file": full_score})


def select_first_rows(rows: Samples, row_count: int | None = None) -> Samples:
    return Samples(rows.x[:row_count].astype(np.float32), rows.labels[:row_count])


def get_full_test_error(runs: Runs) -> Estimate:
    return runs.estimate(lambda fit: fit.other["whole file"].error_rate)


def add_results_table(
    report: HomeworkReport,
    heading: str,
    runs_by_label: Mapping[str, Runs] | Mapping[int, Runs],
    caption: str,
) -> None:
    header = [
        "training loss",
        "training error",
        "test loss",
        "test error",
        "error, whole test file",
    ]
    rows = [
        (name, runs.train_loss, runs.train_error, runs.loss, runs.error, get_full_test_error(runs))
        for name, runs in runs_by_label.items()
    ]
    report.table([heading, *header], rows, caption)


def answer_3_1(
    report: HomeworkReport, experiment: Experiment, split: Split, validation: Split
) -> Runs:
    report.question("3.1", "A linear module with a Euclidean cost")
    report.text(
        "Linear has no bias, so a Bias module follows it. The learning rate starts at "
        f"{LINEAR_LEARNING_RATE}."
    )
    candidates = experiment.sweep(
        partial(train_machine, experiment.modules), validation, {"decay": [0.01, 0.1, 0.3]}
    )
    report.candidates(candidates, "The choice of the weight decay.", best_of(candidates))
    linear = experiment.repeat(
        partial(train_machine, experiment.modules), split, **best_of(candidates).settings
    )
    add_results_table(
        report, "machine", {"linear": linear}, "The linear machine's loss and error rate."
    )
    return linear


def answer_3_2(
    report: HomeworkReport, experiment: Experiment, split: Split, validation: Split, linear: Runs
) -> Runs:
    report.question("3.2", "Two-layer nets with 5, 10, 20, 40 and 80 hidden units")
    report.text(
        f"Each is an NN2Layer, with a learning rate that starts at {NET_LEARNING_RATE} and a decay "
        f"of {NET_DECAY}. The validation rows first pick a size. They then decide on a second "
        "regulariser, for all sizes: Gaussian noise added to the inputs, in training only."
    )
    train_net = partial(train_machine, experiment.modules)
    noiseless = experiment.sweep(train_net, validation, {"hidden": HIDDEN_SIZES, "noise": [0]})
    size = best_of(noiseless).settings["hidden"]
    candidates = [
        *noiseless,
        experiment.repeat(train_net, validation, hidden=size, noise=NOISE_STD),
    ]
    report.candidates(
        candidates, "The choice of a size, and of the noise's deviation.", best_of(candidates)
    )
    grid = {"hidden": HIDDEN_SIZES, "noise": [best_of(candidates).settings["noise"]]}
    nets = dict(zip(HIDDEN_SIZES, experiment.sweep(train_net, split, grid), strict=True))
    add_results_table(report, "hidden units", nets, "The loss and the error rate of each size.")
    errors = {
        "training": curve_over(HIDDEN_SIZES, (runs.train_error for runs in nets.values())),
        "test": curve_over(HIDDEN_SIZES, (runs.error for runs in nets.values())),
    }
    style = {"levels": {"5%": 5.0}, "log_x": True}
    report.plot(errors, "Error rate by size.", "hidden units", "error rate (%)", **style)
    losses = {f"{size} hidden units": runs.curve("train_loss") for size, runs in nets.items()}
    caption = "The loss met during each epoch, with any noise."
    report.plot(losses, caption, "epoch", "training loss", log_y=True)

    test_error, full_test_error = nets[size].error, get_full_test_error(nets[size])
    report.text(
        f"The validation rows pick {size} hidden units. That net's test error is {test_error}, "
        f"which is {test_error.versus(linear.error)} the linear machine's {linear.error}. On the "
        f"whole test file it is {full_test_error}, so the first {TEST_ROW_COUNT} rows are "
        f"{test_error.choose(full_test_error, 'easier than', 'about as hard as', 'harder than')} "
        "the rest."
    )
    subset_sizes = list_sizes_below_target({size: runs.error for size, runs in nets.items()})
    full_test_sizes = list_sizes_below_target(
        {size: get_full_test_error(runs) for size, runs in nets.items()}
    )
    report.text(
        f"The sizes whose mean error is below the text's 5% are {subset_sizes} on the "
        f"{TEST_ROW_COUNT} test rows, and {full_test_sizes} on the whole file."
    )
    return nets[size]


def list_sizes_below_target(errors: Mapping[int, Estimate]) -> str:
    return ", ".join(str(size) for size, error in errors.items() if error.mean < 0.05) or "none"


def report_confusions(report: HomeworkReport, isolet: SplitDataset, net: Runs) -> None:
    counts = np.sum([fit.held_out.confusion for fit in net.fits], axis=0)
    report.confusion(counts, isolet.classes, "That net on the test rows, summed over the seeds.")
    pairs = np.triu(counts + counts.T, 1)
    top_pairs = np.unravel_index(np.argsort(-pairs, None, stable=True)[:3], pairs.shape)
    descriptions = [
        f"{isolet.classes[row]} and {isolet.classes[column]} ({pairs[row, column]} times)"
        for row, column in zip(*top_pairs, strict=True)
        if pairs[row, column]
    ]
    if descriptions:
        report.text(f"The letters most often taken for each other are {', '.join(descriptions)}.")


def solve(experiment: Experiment) -> HomeworkReport:
    lush_modules.namespace(experiment.modules)  # grade the file before the slow data load
    isolet = load_isolet(experiment.data)
    split = Split(select_first_rows(isolet.train, TRAIN_ROW_COUNT), select_first_rows(isolet.test))
    validation = Split.of(
        split.train, slice(-VALIDATION_ROW_COUNT), slice(-VALIDATION_ROW_COUNT, None)
    )

    report = HomeworkReport("Recognising spoken letters", isolet, experiment.seeds)
    report.section("Part 3: ISOLET")
    lush_modules.describe(report, experiment.modules)
    report.text(
        f"The text does not say which rows to use. These are the first {TRAIN_ROW_COUNT} of the "
        f"training file and the first {TEST_ROW_COUNT} of the test file, whose speakers are "
        f"others. The error on all its {len(isolet.test.labels)} rows is shown beside each result. "
        f"Settings are chosen by the loss on the last {VALIDATION_ROW_COUNT} of the "
        f"{TRAIN_ROW_COUNT} training rows (a block, to keep a speaker's rows together), and the "
        f"winners then train anew on all {TRAIN_ROW_COUNT}."
    )
    report.text(
        "Inputs are standardised on the training rows. There are 26 outputs, with targets of ±1, "
        f"and the largest wins. Training is gradient descent on batches of {BATCH_SIZE} rows for "
        f"{EPOCHS} epochs, while the learning rate falls to zero along a cosine. The regulariser "
        "is ½ · decay · ‖W‖², and a loss is the mean Euclidean energy without it."
    )
    linear = answer_3_1(report, experiment, split, validation)
    net = answer_3_2(report, experiment, split, validation, linear)
    report_confusions(report, isolet, net)
    report.headline = {"linear_test_error": linear.error, "nn_test_error": net.error}
    report.context["network error on the whole test file"] = get_full_test_error(net)
    return report


if __name__ == "__main__":
    run_as_script(__file__)
