"""Parts 1 and 2 of the Lush homework: the modules, and a linear and a two-layer spam filter."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from bprop.datasets import Dataset, load_spambase
from bprop.homeworks.shared import lush_modules
from bprop.homeworks.shared.experiment import Experiment, Grid, Train
from bprop.homeworks.shared.report import HomeworkReport
from bprop.homeworks.shared.results import Estimate, Fit, Runs, Split
from bprop.homeworks.shared.runner import run_as_script
from bprop.machines import Chain, Classifier, Log, Standardise
from bprop.modules import Bias, Sequential
from bprop.reports import Curve
from bprop.trainers import SGD, Converged, EarlyStopping, InverseTime, Trainer

NAME = "spambase"
TAKES_MODULES = True

ROW_COUNT = 2000
VALIDATION_SPLIT_COUNT = 3
TARGET_ERROR = 0.10  # item 2.1 requires a lower test error
ENCODERS = {"as given": Standardise(), "logarithms": Chain(Log(0.1), Standardise())}
LINEAR_LEARNING_RATE = InverseTime(0.001, half_life=2)
LINEAR_EPOCHS = 30
NET_LEARNING_RATE = InverseTime(0.02, half_life=10)
MAX_EPOCHS = 60
STOPPING_CRITERIA = {
    "5 epochs": {"epochs": 5},
    "plateau": {"epochs": MAX_EPOCHS, "stop": Converged(tolerance=0.02, patience=5)},
    "early": {"epochs": MAX_EPOCHS, "stop": EarlyStopping(patience=10), "validation": 0.15},
}


def make_random_split(spam: Dataset, seed: int) -> Split:
    order = np.random.default_rng(seed).permutation(len(spam.labels))
    return Split.of(spam, order[:ROW_COUNT], order[ROW_COUNT : 2 * ROW_COUNT])


def train_linear(
    modules_path: Path | None, split: Split, seed: int, inputs: str, decay: float
) -> Fit:
    classes = lush_modules.namespace(modules_path)
    net = Sequential(classes.Linear(57, 2, rng=seed), Bias(2))
    machine = Classifier(net, classes.Euclidean(), encoder=ENCODERS[inputs], dtype=np.float32)
    optimiser = SGD(LINEAR_LEARNING_RATE, weight_decay=decay, decay_biases=False)
    trainer = Trainer(machine, optimiser, batch_size=1, rng=seed)
    return Fit.of(machine, trainer.fit(split.train.x, split.train.labels, LINEAR_EPOCHS), split)


def train_net(
    modules_path: Path | None, split: Split, seed: int, hidden: int, stopping: str, decay: float
) -> Fit:
    classes = lush_modules.namespace(modules_path)
    net = classes.NN2Layer(57, hidden, 2, rng=seed)
    machine = Classifier(net, classes.Euclidean(), encoder=ENCODERS["logarithms"], dtype=np.float32)
    optimiser = SGD(NET_LEARNING_RATE, weight_decay=decay, decay_biases=False)
    trainer = Trainer(machine, optimiser, batch_size=1, rng=seed)
    history = trainer.fit(split.train.x, split.train.labels, **STOPPING_CRITERIA[stopping])
    return Fit.of(machine, history, split)


def describe_effects(candidates: list[Runs]) -> list[str]:
    """Describe each setting's effect on the validation error, averaged over the other settings."""
    phrases = []
    for name in candidates[0].settings:
        groups = defaultdict(list)
        for runs in candidates:
            groups[runs.settings[name]].append(runs.error.values)
        errors = {
            value: Estimate(tuple(np.array(group).mean(axis=0))) for value, group in groups.items()
        }
        best, *_, worst = sorted(errors, key=lambda value: errors[value].mean)
        if errors[best].is_below(errors[worst]):
            effect = f"{best} ({errors[best]}) is better than {worst} ({errors[worst]})"
        else:
            effect = f"no clear effect; the errors run from {errors[best]} to {errors[worst]}"
        phrases.append(f"{name}: {effect}.")
    return phrases


def select_and_train(
    report: HomeworkReport,
    experiment: Experiment,
    train: Train,
    make_split: Callable[[int], Split],
    grid: Grid,
) -> Runs:
    """Select settings from `grid` by validation loss, and retrain on all training rows.

    Selection is per seed, because one seed's validation rows overlap another seed's test rows.
    """
    sweeps = [
        experiment.sweep(
            train,
            lambda seed, index=index: make_split(seed).validation(
                VALIDATION_SPLIT_COUNT * seed + index
            ),
            grid,
        )
        for index in range(VALIDATION_SPLIT_COUNT)
    ]
    candidates = [
        Runs(repeats[0].settings, [fit for runs in repeats for fit in runs.fits])
        for repeats in zip(*sweeps, strict=True)
    ]
    report.candidates(
        candidates,
        f"The settings tried. Each seed holds out {VALIDATION_SPLIT_COUNT} random fifths of its "
        "training rows, one at a time; the spread is over all these runs.",
    )
    report.text("What each setting does to the validation error, averaged over the other ones:")
    report.items(report.keep("effects", describe_effects(candidates)))
    losses = np.array([[runs.loss.values for runs in sweep] for sweep in sweeps])
    best_indices = losses.mean(axis=0).argmin(axis=0)
    settings_by_seed = {
        seed: candidates[index].settings
        for seed, index in zip(experiment.seeds, best_indices, strict=True)
    }
    final_runs = experiment.repeat(
        lambda split, seed: train(split, seed, **settings_by_seed[seed]), make_split
    )
    report.table(
        ["seed", *candidates[0].settings, "epochs"],
        [
            (seed, *settings_by_seed[seed].values(), fit.history.epochs)
            for seed, fit in zip(experiment.seeds, final_runs.fits, strict=True)
        ],
        f"Each seed's choice, by its own validation loss. It then trained anew on all {ROW_COUNT} "
        "rows.",
    )
    return final_runs


def answer_2_1(report: HomeworkReport, experiment: Experiment, spam: Dataset) -> Runs:
    report.question("2.1", "A linear module with a Euclidean cost")
    report.text(
        f"Linear has no bias, so a Bias module follows it. Training takes {LINEAR_EPOCHS} epochs, "
        f"at a learning rate of {LINEAR_LEARNING_RATE.start} / (1 + epoch / "
        f"{LINEAR_LEARNING_RATE.half_life}). The inputs are frequencies and counts. They are tried "
        "both as given and as log(x + 0.1), and standardised either way."
    )
    grid = {"inputs": list(ENCODERS), "decay": [0, 0.01, 0.1]}
    train = partial(train_linear, experiment.modules)
    linear = select_and_train(report, experiment, train, partial(make_random_split, spam), grid)
    by_inputs = experiment.sweep(train, partial(make_random_split, spam), grid | {"decay": [0]})
    runs_by_label = {f"{runs.settings['inputs']}, no decay": runs for runs in by_inputs}
    caption = "The linear machine's loss and error rate; and, to compare, with each kind of input."
    report.errors("machine", {"as chosen": linear} | runs_by_label, caption)
    relation = "below" if linear.error.mean < TARGET_ERROR else "not below"
    raw_error, log_error = (runs.error for runs in by_inputs)
    report.text(
        f"The test error is {linear.error}, which is {relation} the {TARGET_ERROR:.0%} that the "
        f"text asks for. With the inputs as given it is {raw_error}, which is "
        f"{raw_error.versus(log_error)} the {log_error} with their logarithms. "
        f"{describe_log_effect(raw_error, log_error)}"
    )
    report.context["linear test error, with the inputs as given"] = raw_error
    return linear


def describe_log_effect(raw_error: Estimate, log_error: Estimate) -> str:
    if raw_error.mean < TARGET_ERROR:
        return f"So it needs no logarithms to get below {TARGET_ERROR:.0%}."
    if log_error.mean < TARGET_ERROR:
        return f"So it gets below {TARGET_ERROR:.0%} only with the logarithms."
    return f"Without decay, neither gets below {TARGET_ERROR:.0%}."


def answer_2_2(report: HomeworkReport, experiment: Experiment, spam: Dataset, linear: Runs) -> Runs:
    report.question("2.2", "A two-layer net with a Euclidean cost")
    report.text(
        "The net is an NN2Layer on the logarithms, and the learning rate is "
        f"{NET_LEARNING_RATE.start} / (1 + epoch / {NET_LEARNING_RATE.half_life}). The size of the "
        "hidden layer, the regulariser and the stopping criterion vary together. No run exceeds "
        f"{MAX_EPOCHS} epochs, and the three criteria are:"
    )
    report.items(
        [
            "5 epochs: a fixed, short run.",
            "plateau: stop once 5 epochs lower the training loss by less than 2%.",
            "early: set 15% of the training rows aside, stop once their loss has not improved for "
            "10 epochs, and go back to the best weights.",
        ]
    )
    grid = {"hidden": [5, 20, 40], "stopping": list(STOPPING_CRITERIA), "decay": [0, 0.003, 0.01]}
    train = partial(train_net, experiment.modules)
    net = select_and_train(report, experiment, train, partial(make_random_split, spam), grid)
    runs_by_machine = {"two-layer net": net, "linear (2.1)": linear}
    report.errors("machine", runs_by_machine, "The loss and the error rate of the chosen nets.")
    report.text(
        f"The net's test error is {net.error}, where the text expects about 7%. That is "
        f"{net.error.versus(linear.error)} the linear machine's {linear.error}."
    )
    curves = {
        name: Curve(runs.fits[0].history.train_loss) for name, runs in runs_by_machine.items()
    }
    report.plot(curves, "The first seed's training runs.", "epoch", "training loss")
    confusion = net.fits[0].held_out.confusion
    report.confusion(confusion, spam.classes, "The first seed's net on its test rows.")
    return net


def solve(experiment: Experiment) -> HomeworkReport:
    spam = load_spambase(experiment.data)
    report = HomeworkReport("Modules, and a spam filter", spam, experiment.seeds)
    lush_modules.part_1(report, experiment.modules, experiment.seeds[0])

    report.section("Part 2: spambase")
    report.text(
        f"Each seed shuffles the file's {len(spam.labels)} rows and takes {ROW_COUNT} to train on "
        f"and {ROW_COUNT} others to test on. Scaling uses the training rows only, and the test "
        "rows choose nothing. There are two outputs, with targets of ±1, and the larger wins. "
        "Training is stochastic gradient descent, a row at a time. The regulariser is ½ · decay · "
        "‖W‖², and a loss is the mean Euclidean energy without it."
    )
    linear = answer_2_1(report, experiment, spam)
    net = answer_2_2(report, experiment, spam, linear)
    report.headline = {"linear_test_error": linear.error, "nn_test_error": net.error}
    return report


if __name__ == "__main__":
    run_as_script(__file__)
