"""The occupancy homework: detecting office occupancy with a perceptron, a net and the time."""

import numpy as np

from bprop.datasets import Occupancy, Readings, Samples, load_occupancy
from bprop.homeworks.shared.experiment import Experiment
from bprop.homeworks.shared.report import HomeworkReport
from bprop.homeworks.shared.results import Fit, Runs, Split, best_of, curve_over
from bprop.homeworks.shared.runner import run_as_script
from bprop.machines import Classifier, Standardise
from bprop.modules import Bias, BinaryCE, Linear, Sequential, Tanh
from bprop.reports import Curve
from bprop.trainers import SGD, Converged, EarlyStopping, InverseTime, Perceptron, Trainer

NAME = "occupancy"

PERCEPTRON_EPOCHS = 50
MAX_EPOCHS = 1000
LEARNING_RATE = InverseTime(0.05, half_life=50)
MOMENTUM = 0.9
PLATEAU = Converged(tolerance=0.005, patience=20)
HIDDEN_SIZES = (1, 2, 5, 10, 20)
DECAYS = (0, 0.0001, 0.001, 0.01, 0.1)


def train_perceptron(split: Split, seed: int) -> Fit:
    x = split.train.x
    labels = split.train.labels
    trainer = Perceptron(5, encoder=Standardise(), dtype=np.float32, rng=seed)
    best_epoch_stop = EarlyStopping(
        PERCEPTRON_EPOCHS, lambda machine: machine.evaluate(x, labels).error_rate
    )
    return Fit.of(
        trainer.machine, trainer.fit(x, labels, PERCEPTRON_EPOCHS, stop=best_epoch_stop), split
    )


def build_classifier(n_in: int, hidden: int, seed: int) -> Classifier:
    rng = np.random.default_rng(seed)
    net = Sequential(Linear(n_in, hidden, rng), Tanh(hidden), Linear(hidden, 1, rng), Bias(1))
    return Classifier(net, BinaryCE(), encoder=Standardise(), dtype=np.float32)


def train_net(split: Split, seed: int, hidden: int = 5, decay: float = 0.0) -> Fit:
    machine = build_classifier(split.train.x.shape[1], hidden, seed)
    optimiser = SGD(LEARNING_RATE, MOMENTUM, decay, decay_biases=False)
    trainer = Trainer(machine, optimiser, batch_size=100, rng=seed)
    history = trainer.fit(split.train.x, split.train.labels, MAX_EPOCHS, stop=PLATEAU)
    return Fit.of(machine, history, split)


def train_full_batch(split: Split, seed: int) -> Fit:
    machine = build_classifier(5, 5, seed)
    trainer = Trainer(machine, SGD(0.01), batch_size=None)
    return Fit.of(machine, trainer.fit(split.train.x, split.train.labels, 300), split)


def answer_1a(report: HomeworkReport, experiment: Experiment, split: Split) -> Runs:
    report.question("1a", "The perceptron's accuracy")
    runs = experiment.repeat(train_perceptron, split)
    report.text(
        "The rule converges once a shuffled epoch passes without a mistake. On these rows it "
        f"{runs.convergence()}. The weights reported are those of the epoch that ended with the "
        "fewest training mistakes."
    )
    report.accuracies("machine", {"perceptron": runs}, "The perceptron's accuracy.")
    curves = {"training rows": Curve(100 * (1 - np.array(runs.fits[0].history.score)))}
    report.plot(curves, "The first seed's accuracy, from epoch to epoch.", "epoch", "correct (%)")
    return runs


def run_full_batch_test(report: HomeworkReport, experiment: Experiment, split: Split) -> None:
    report.question("2", "The net, and a test of its training code")
    runs = experiment.repeat(train_full_batch, split)
    loss_changes = np.diff([fit.history.train_loss for fit in runs.fits])
    decrease_count = report.keep("steps that lowered the error", int((loss_changes < 0).sum()))
    report.text(
        "The net has 5 inputs, H tanh units and one logistic output, which is cut at ½. With the "
        "whole training set as one batch and a small rate, 0.01, the error must fall at every "
        f"step. Over all the seeds it fell at {decrease_count} of "
        f"{report.keep('steps', loss_changes.size)} steps."
    )
    curves = {"full batch": runs.curve("train_loss")}
    report.plot(curves, "The self-test, with H = 5.", "epoch", "cross entropy (nats)")


def answer_2a_2b(report: HomeworkReport, labels: np.ndarray) -> tuple[float, float]:
    report.question("2a", "The error function")
    report.text(
        "Cross entropy: the mean of -t ln y - (1 - t) ln(1 - y), for target t and output y. Unlike "
        "that of the squared error, its gradient does not vanish where the output is surely wrong."
    )
    report.question("2b", "The baseline")
    constant = report.keep("C", float(labels.mean()))
    entropy = report.keep(
        "cross entropy", float(-constant * np.log(constant) - (1 - constant) * np.log(1 - constant))
    )
    report.text(
        "If a fraction p of the targets are 1, a constant output C costs -p ln C - (1 - p) ln(1 - "
        f"C). The derivative, (C - p) / (C (1 - C)), is zero at C = p. Here C = {labels.sum()} / "
        f"{len(labels)} = {constant:.4f}, and the baseline error is {entropy:.4f} nats. The "
        "squared error (t - y)² has its minimum at the same C, where it is C (1 - C) = "
        f"{report.keep('squared error', constant * (1 - constant)):.4f}."
    )
    return constant, entropy


def answer_2c_2d(report: HomeworkReport, nets: dict[str, Runs], baseline: float) -> None:
    report.question("2c", "Training error by epoch, for H = 5 and N = 100")
    report.text(
        f"Training stops once {PLATEAU.patience} epochs lower the training error by less than "
        f"{PLATEAU.tolerance:.1%}. There is a run without weight decay, as in the text, and one "
        "with the best decay of 2e. The error shown leaves out the penalty."
    )
    curves = {name: Curve(runs.fits[0].history.train_loss) for name, runs in nets.items()}
    style = {"levels": {"baseline": baseline}, "log_y": True}
    report.plot(curves, "The first seed's runs.", "epoch", "cross entropy (nats)", **style)
    for name, runs in nets.items():
        relation = "below" if runs.train_loss.mean < baseline else "not below"
        report.text(
            f"With {name}, training {runs.convergence()}. The error ends at "
            f"{report.keep(name, runs.train_loss)}, which is {relation} the baseline, "
            f"{baseline:.4f}."
        )
    report.question("2d", "The learning rate")
    report.text(
        f"It is {LEARNING_RATE.start} / (1 + epoch / {LEARNING_RATE.half_life}), on the mean "
        f"gradient of a batch, with a momentum of {MOMENTUM}."
    )


def answer_2e(
    report: HomeworkReport, nets: dict[str, Runs], perceptron: Runs, candidates: list[Runs]
) -> None:
    report.question("2e", "The net's accuracy")
    runs_by_label = {f"H = 5, {name}": runs for name, runs in nets.items()} | {
        "perceptron": perceptron
    }
    report.accuracies(
        "machine", runs_by_label, "The net's accuracy, beside the perceptron's of 1a."
    )
    without_decay, with_decay = (runs.error for runs in nets.values())
    outcomes = "beats", "ties with", "loses to"
    report.text(
        f"The net as assigned, without decay, {without_decay.choose(perceptron.error, *outcomes)} "
        f"the perceptron: their test errors are {without_decay} and {perceptron.error}. With "
        f"weight decay the net's is {with_decay}, which is {with_decay.versus(without_decay)} that "
        f"without, and it {with_decay.choose(perceptron.error, *outcomes)} the perceptron."
    )
    decay = best_of(candidates).settings["decay"]
    report.text(
        "The decay is chosen on datatest.txt, a third period that the text does not use. It "
        f"prefers {f'a decay of {decay:g}' if decay else 'no decay'}, and the first test error at "
        "the top of this page is that net's."
    )
    report.candidates(
        candidates, "The penalty ½ · decay · ‖W‖², scored on datatest.txt.", best_of(candidates)
    )


def compare_weeks(
    report: HomeworkReport, experiment: Experiment, data: Occupancy, without_decay: Runs
) -> None:
    """Compare the error without decay on held-out rows of the training week and the test week."""
    same_week = experiment.repeat(train_net, Split(data.train, data.test).validation).error
    if same_week.is_below(without_decay.error):
        finding = "So what it learns holds better within its own week than in the test week."
    else:
        finding = "So the change of week does it no harm."
    report.text(
        "With a random fifth of the training week held out, the net without decay errs on "
        f"{report.keep('error within the week', same_week)} of those rows. That is "
        f"{same_week.versus(without_decay.error)} its error in the test week. {finding}"
    )
    train_x, test_x = (rows.x[rows.labels == 0] for rows in (data.train, data.test))
    shifts = (test_x.mean(axis=0) - train_x.mean(axis=0)) / np.maximum(train_x.std(axis=0), 1e-12)
    columns = data.columns, train_x.mean(axis=0), test_x.mean(axis=0), shifts
    rows = [
        (name, f"{train_mean:.4g}", f"{test_mean:.4g}", f"{shift:+.2f}")
        for name, train_mean, test_mean, shift in zip(*columns, strict=True)
    ]
    header = ["sensor", "training week", "test week", "shift, in standard deviations"]
    report.table(header, rows, "The sensors' means in the empty room.")


def answer_2f(report: HomeworkReport, experiment: Experiment, split: Split, decay: float) -> None:
    report.question("2f", "Accuracy as a function of H")
    report.text(
        "Each size has the schedule of 2d, since the starting weights are scaled by fan-in, and "
        "stops by the rule of 2c, which looks at the training error only."
    )
    for name, value in ("no decay", 0), (f"decay {decay:g}", decay):
        runs_by_size = experiment.sweep(
            train_net, split, {"hidden": HIDDEN_SIZES, "decay": [value]}
        )
        report.accuracies(
            "H", dict(zip(HIDDEN_SIZES, runs_by_size, strict=True)), f"Each size, with {name}."
        )
        curves = {
            "training": curve_over(HIDDEN_SIZES, (runs.train_accuracy for runs in runs_by_size)),
            "test": curve_over(HIDDEN_SIZES, (runs.accuracy for runs in runs_by_size)),
        }
        axes = "hidden units, H", "correct (%)"
        report.plot(curves, f"Accuracy by size, with {name}.", *axes, bounds=(0, 100), log_x=True)
        report.text(
            f"With {name}, from H = {HIDDEN_SIZES[0]} to {HIDDEN_SIZES[-1]}, "
            f"{describe_change(runs_by_size[0], runs_by_size[-1])}."
        )


def describe_change(old: Runs, new: Runs) -> str:
    pairs = {
        "training": (old.train_accuracy, new.train_accuracy),
        "test": (old.accuracy, new.accuracy),
    }
    verbs = "falls", "is about the same", "rises"
    return " and ".join(
        f"the {name} accuracy {after.choose(before, *verbs)} "
        f"({before.mean:.2%} to {after.mean:.2%})"
        for name, (before, after) in pairs.items()
    )


def add_time_features(rows: Readings) -> Samples:
    angle = 2 * np.pi * rows.time_of_day
    return Samples(np.column_stack([rows.x, np.sin(angle), np.cos(angle)]), rows.labels)


def answer_3a_3b(
    report: HomeworkReport, experiment: Experiment, data: Occupancy, nets: dict[str, Runs]
) -> None:
    report.question("3a", "A representation of the time of day")
    report.text(
        "Two more inputs, sin 2πt and cos 2πt, where t runs from 0 to 1 over the day. They put the "
        "day on a circle: 23:59 lies beside 00:00, and one hidden unit can cut out any stretch of "
        "hours. Neither the date nor the day of the week is used."
    )
    report.question("3b", "The net with the time of day")
    train, validation, test = map(add_time_features, (data.train, data.validation, data.test))
    candidates = experiment.sweep(train_net, Split(train, validation), {"decay": DECAYS})
    report.candidates(
        candidates, "The decay, chosen anew on datatest.txt.", select_best_nonzero_decay(candidates)
    )
    nets_with_time = train_with_and_without_decay(
        experiment, Split(train, test), select_best_nonzero_decay(candidates).settings["decay"]
    )
    runs_by_label = {f"sensors, {name}": runs for name, runs in nets.items()}
    runs_by_label |= {f"sensors and time, {name}": runs for name, runs in nets_with_time.items()}
    report.accuracies(
        "net, H = 5", runs_by_label, "The nets of 2e, and the same with the time of day."
    )
    for preposition, old, new in zip(
        ("Without", "With"), nets.values(), nets_with_time.values(), strict=True
    ):
        report.text(f"{preposition} decay, when the time is added, {describe_change(old, new)}.")
    old, new = (list(pair.values())[-1].accuracy for pair in (nets, nets_with_time))
    effect = new.choose(old, "harms", "makes no clear difference to", "helps")
    report.text(f"So the time of day {effect} the net with decay, in the test week.")
    sensor, accuracy = find_best_sensor(data)
    report.text(
        f"For scale: the best threshold on a single sensor, which is {sensor}, is right on "
        f"{report.keep('one sensor alone', accuracy):.1%} of the training rows."
    )


def find_best_sensor(data: Occupancy) -> tuple[str, float]:
    """Return the sensor whose best threshold has the highest training accuracy, and that value."""
    accuracies = {}
    for name, readings in zip(data.columns, data.train.x.T, strict=True):
        thresholds = np.quantile(readings, np.linspace(0, 1, 201))
        threshold_accuracies = np.mean(
            (readings > thresholds[:, None]) == data.train.labels, axis=1
        )
        accuracies[name] = float(max(threshold_accuracies.max(), 1 - threshold_accuracies.min()))
    return max(accuracies.items(), key=lambda item: item[1])


def select_best_nonzero_decay(candidates: list[Runs]) -> Runs:
    return best_of(runs for runs in candidates if runs.settings["decay"])


def train_with_and_without_decay(
    experiment: Experiment, split: Split, decay: float
) -> dict[str, Runs]:
    without_decay, with_decay = experiment.sweep(train_net, split, {"decay": [0, decay]})
    return {"no decay": without_decay, f"decay {decay:g}": with_decay}


def solve(experiment: Experiment) -> HomeworkReport:
    data = load_occupancy(experiment.data)
    split = Split(data.train, data.test)
    report = HomeworkReport("Is anyone in the office?", data, experiment.seeds)
    report.text(
        f"The {len(data.train.x)} training rows are datatraining.txt and the {len(data.test.x)} "
        "test rows are datatest2.txt; the text's counts include the header lines. The five "
        "sensor readings are standardised on the training rows, and no time stamp is used "
        "before part 3."
    )
    report.section("Part 1: a perceptron")
    perceptron = answer_1a(report, experiment, split)

    report.section("Part 2: a net with one hidden layer")
    run_full_batch_test(report, experiment, split)
    constant, baseline = answer_2a_2b(report, data.train.labels)
    candidates = experiment.sweep(train_net, Split(data.train, data.validation), {"decay": DECAYS})
    decay = select_best_nonzero_decay(candidates).settings["decay"]
    nets = train_with_and_without_decay(experiment, split, decay)
    answer_2c_2d(report, nets, baseline)
    answer_2e(report, nets, perceptron, candidates)
    without_decay, with_decay = nets.values()
    compare_weeks(report, experiment, data, without_decay)
    answer_2f(report, experiment, split, decay)

    report.section("Part 3: the time of day")
    answer_3a_3b(report, experiment, data, nets)
    selected = with_decay if best_of(candidates).settings["decay"] else without_decay
    report.headline = {"baseline_output": constant, "nn_test_error": selected.error}
    report.context["network test error as assigned, without weight decay"] = without_decay.error
    report.context["perceptron test error"] = perceptron.error
    return report


if __name__ == "__main__":
    run_as_script(__file__)
