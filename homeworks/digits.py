"""The digits homework: logistic and softmax regression, a hidden layer, and two perceptrons."""

import itertools
from functools import partial

import numpy as np

from bprop.datasets import Samples, SplitDataset, load_digits
from bprop.homeworks.shared.experiment import Experiment
from bprop.homeworks.shared.report import HomeworkReport
from bprop.homeworks.shared.results import Estimate, Fit, Runs, Split, best_of, curve_over
from bprop.homeworks.shared.runner import run_as_script
from bprop.machines import Classifier
from bprop.modules import (
    Bias,
    BinaryCE,
    Elementwise,
    Euclidean,
    Linear,
    Module,
    Sequential,
    Sigmoid,
    Softmax,
    SoftmaxCE,
    State,
    Tanh,
)
from bprop.trainers import SGD, Cosine, Perceptron, Trainer

NAME = "digits"

BATCH_SIZE = 10
EPOCHS = 50
PERCEPTRON_EPOCHS = 50
HIDDEN_SIZES = (2, 5, 10, 15)
TUNING_GRID = {"rate": [0.3, 1, 3], "decay": [0.0001, 0.001, 0.003]}  # for the nets of part 3
ACTIVATIONS = {"logistic": Sigmoid, "tanh": Tanh}
OUTPUTS = ("logistic", "tanh", "softmax")
COSTS = ("squared error", "cross entropy")


class Double(Elementwise):
    """out = 2 · inp

    This converts a tanh's input z to a logit, since (tanh z + 1) / 2 = logistic(2z).
    """

    def fprop(self, inp: State, out: State) -> None:
        out.x = 2 * inp.x

    def slope(self, inp: State, out: State) -> float:
        return 2.0


def build_output_layers(output: str, cost: str) -> tuple[list[Module], Module]:
    """Return the modules after the last Linear, and the cost. A cross entropy takes logits."""
    if cost == "squared error":
        return [Bias(10), Softmax()] if output == "softmax" else [
            ACTIVATIONS[output](10)
        ], Euclidean()
    if output == "softmax":
        return [Bias(10)], SoftmaxCE()
    return [Bias(10), Double()] if output == "tanh" else [Bias(10)], BinaryCE()


def train_net(
    split: Split,
    seed: int,
    rate: float,
    decay: float,
    hidden: int = 0,
    activation: str = "tanh",
    output: str = "softmax",
    cost: str = "cross entropy",
    track_held_out: bool = False,
) -> Fit:
    """Train one net. `track_held_out` records the held-out loss per epoch, for plots only."""
    rng = np.random.default_rng(seed)
    output_layers, cost_module = build_output_layers(output, cost)
    hidden_layers = [Linear(196, hidden, rng), ACTIVATIONS[activation](hidden)] if hidden else []
    net = Sequential(*hidden_layers, Linear(hidden or 196, 10, rng), *output_layers)
    machine = Classifier(net, cost_module, dtype=np.float32)
    optimiser = SGD(Cosine(rate, EPOCHS), weight_decay=decay, decay_biases=False)
    trainer = Trainer(machine, optimiser, batch_size=BATCH_SIZE, rng=rng)
    validation = (split.held_out.x, split.held_out.labels) if track_held_out else None
    history = trainer.fit(split.train.x, split.train.labels, EPOCHS, validation=validation)
    return Fit.of(machine, history, split)


def train_perceptron(split: Split, seed: int, outputs: int) -> Fit:
    trainer = Perceptron(196, outputs, dtype=np.float32, rng=seed)
    history = trainer.fit(split.train.x, split.train.labels, PERCEPTRON_EPOCHS)
    return Fit.of(trainer.machine, history, split)


def answer_single_layer_items(
    report: HomeworkReport, experiment: Experiment, split: Split, part: int, output: str, cost: str
) -> tuple[Runs, Runs]:
    """Answer items (a) to (c) of part 1 or 2. Return the test runs and the validation runs."""
    report.question(f"{part}a", "The learning rate, and when to stop")
    train_single_layer = partial(train_net, output=output, cost=cost)
    candidates = experiment.sweep(
        train_single_layer, split.validation, {"rate": [0.1, 0.3, 1, 3, 10], "decay": [0, 0.0001]}
    )
    runs = experiment.repeat(
        train_single_layer, split, track_held_out=True, **best_of(candidates).settings
    )
    report.text(
        f"The rate starts at {runs.settings['rate']:g} and falls to zero along a cosine over "
        f"{EPOCHS} epochs, so training stops when the weights have come to rest. That rate, with a "
        f"weight decay of {runs.settings['decay']:g}, had the lowest validation loss."
    )
    report.candidates(candidates, "The starting rates and the decays tried.", best_of(candidates))

    report.question(f"{part}b", "Error by epoch")
    curves = {"training": runs.curve("train_loss")}
    report.plot(curves, f"The mean {cost} met during each epoch.", "epoch", cost)

    report.question(f"{part}c", "Accuracy on the test set")
    report.text(f"The most active output is the right one for {runs.accuracy} of the test images.")
    report.accuracies("net", {f"{output}, {cost}": runs}, "Accuracy after training.")
    return runs, best_of(candidates)


def answer_1d(report: HomeworkReport, runs: Runs, validation_runs: Runs) -> None:
    report.question("1d", "Training error against test error")
    curves = {"training": runs.curve("train_loss"), "test": runs.curve("validation_loss")}
    caption = "The test error is measured after each epoch, with the weights frozen."
    report.plot(curves, caption, "epoch", "squared error")
    final_loss = runs.estimate(lambda fit: fit.history.validation_loss[-1], ".4f")
    min_loss = runs.estimate(lambda fit: min(fit.history.validation_loss), ".4f")
    trend = "rose again" if min_loss.is_below(final_loss) else "did not clearly rise again"
    report.text(
        f"The test error ends at {report.keep('test', final_loss)}, which is "
        f"{final_loss.versus(runs.train_loss)} the training error, "
        f"{report.keep('training', runs.train_loss)}. From its lowest value, "
        f"{report.keep('lowest test', min_loss)}, it {trend}."
    )
    validation_loss = validation_runs.loss
    overfits = (
        "overfits"
        if validation_runs.train_loss.is_below(validation_loss)
        else "does not clearly overfit"
    )
    report.text(
        f"In 1a, images held out from the training file had an error of {validation_loss}, which "
        f"is {validation_loss.versus(validation_runs.train_loss)} that of the images trained on, "
        f"{validation_runs.train_loss}: the net {overfits}. The test file's images are "
        f"{final_loss.choose(validation_loss, 'easier than', 'about as hard as', 'harder than')} "
        "those held out."
    )


def answer_2d(report: HomeworkReport, logistic: Runs, softmax: Runs) -> None:
    report.question("2d", "The two nets compared")
    runs_by_label = {"logistic, squared error": logistic, "softmax, cross entropy": softmax}
    report.accuracies(
        "net", runs_by_label, "The errors are in different units, so accuracy is compared."
    )
    difference = report.keep("gap", abs(softmax.accuracy.mean - logistic.accuracy.mean))
    report.text(
        f"The softmax net's test accuracy is {softmax.accuracy.versus(logistic.accuracy)} the "
        f"logistic net's, and the gap of {100 * difference:.1f} points is "
        f"{'small' if difference < 0.02 else 'large'}. Both draw linear boundaries between the "
        "digits. The softmax makes the outputs compete, while each logistic unit must tell its "
        "digit from all the others on its own."
    )


def answer_part_3(report: HomeworkReport, experiment: Experiment, split: Split) -> Runs:
    report.question("3a", "Nets with 2, 5, 10 and 15 hidden units")
    report.text(
        "They follow the text's suggestion: tanh hidden units, softmax outputs and cross entropy. "
        "The schedule is that of part 1, and each size gets its own starting rate and decay."
    )
    candidates = experiment.sweep(
        train_net, split.validation, {"hidden": HIDDEN_SIZES} | TUNING_GRID
    )
    best_by_size = [
        best_of(runs for runs in candidates if runs.settings["hidden"] == size)
        for size in HIDDEN_SIZES
    ]
    report.candidates(
        best_by_size,
        f"The best for each size, of rates {TUNING_GRID['rate']} and decays "
        f"{TUNING_GRID['decay']}.",
    )
    runs_by_size = experiment.sweep(train_net, split, [runs.settings for runs in best_by_size])
    nets = dict(zip(HIDDEN_SIZES, runs_by_size, strict=True))
    report.accuracies("hidden units", nets, "Accuracy after training.")

    report.question("3b", "Training error by epoch")
    curves = {f"{size} hidden units": runs.curve("train_loss") for size, runs in nets.items()}
    report.plot(curves, "The mean cross entropy met during each epoch.", "epoch", "cross entropy")

    for item, name, rows, accuracies in (
        ("3c", "training", split.train, [runs.train_accuracy for runs in runs_by_size]),
        ("3d", "test", split.held_out, [runs.accuracy for runs in runs_by_size]),
    ):
        report.question(item, f"Accuracy on the {name} set")
        curves = {name: curve_over(HIDDEN_SIZES, accuracies, scale=len(rows.x))}
        axes = "hidden units", f"images correct, of {len(rows.x)}"
        report.plot(curves, f"The {name} images classified correctly.", *axes)
        report.text(
            f"With {HIDDEN_SIZES[-1]} hidden units, {accuracies[-1]} are correct. That is "
            f"{accuracies[-1].versus(accuracies[-2])} the {accuracies[-2]} with "
            f"{HIDDEN_SIZES[-2]}, and {accuracies[-1].versus(accuracies[0])} the {accuracies[0]} "
            f"with {HIDDEN_SIZES[0]}."
        )
    return runs_by_size[-1]


def compare_combinations(report: HomeworkReport, experiment: Experiment, split: Split) -> None:
    report.question("3+", "All 12 combinations")
    report.text(
        f"Each has {HIDDEN_SIZES[-1]} hidden units, and is tuned as in 3a. To show how much "
        "depends on the tuning, each is also trained with the rate and the decay that came second. "
        "Cross entropy is taken per unit for logistic outputs, and per unit on (y + 1) / 2 for "
        "tanh outputs."
    )
    train_widest = partial(train_net, hidden=HIDDEN_SIZES[-1])
    best_runs, second_best_runs = {}, {}
    for combination in itertools.product(ACTIVATIONS, OUTPUTS, COSTS):
        activation, output, cost = combination
        grid = {"activation": [activation], "output": [output], "cost": [cost]} | TUNING_GRID
        candidates = sorted(
            experiment.sweep(train_widest, split.validation, grid), key=lambda runs: runs.loss.mean
        )
        best_runs[combination], second_best_runs[combination] = experiment.sweep(
            train_widest, split, [runs.settings for runs in candidates[:2]]
        )
    rows = [
        (
            *runs.settings.values(),
            runs.train_accuracy,
            runs.accuracy,
            second_best_runs[combination].accuracy,
        )
        for combination, runs in best_runs.items()
    ]
    header = ["hidden", "output", "error", "rate", "decay", "training correct", "test correct"]
    caption = "Every choice of hidden units, outputs and error function."
    report.table([*header, "test, second tuning"], rows, caption)

    accuracies = {", ".join(combination): runs.accuracy for combination, runs in best_runs.items()}
    noise = max(
        abs(best_runs[combination].accuracy.mean - second_best_runs[combination].accuracy.mean)
        for combination in best_runs
    )
    report.text(describe_ranking(accuracies, report.keep("tuning noise", noise)))


def describe_ranking(accuracies: dict[str, Estimate], noise: float) -> str:
    """Name a best and a worst net only if changing each accuracy by `noise` cannot swap them."""
    worst, *_, best = sorted(accuracies, key=lambda name: accuracies[name].mean)
    low, high = accuracies[worst], accuracies[best]
    summary = (
        f"The test accuracies run from {low.mean:.1%} to {high.mean:.1%}, and the second tuning "
        f"moves a single one by up to {100 * noise:.1f} points."
    )
    if low.is_below(high) and high.mean - low.mean > 2 * noise:
        return f"{summary} That cannot close the gap: ({best}) is better than ({worst})."
    return f"{summary} Seeds and tuning could account for that range, so the table ranks nothing."


def select_zeros_and_eights(rows: Samples) -> Samples:
    mask = np.isin(rows.labels, [0, 8])
    return Samples(rows.x[mask], rows.labels[mask])


def answer_part_4(
    report: HomeworkReport, experiment: Experiment, digits: SplitDataset, split: Split
) -> None:
    report.question("4a", "A perceptron for 8 against 0")
    binary_split = Split(
        select_zeros_and_eights(split.train), select_zeros_and_eights(split.held_out)
    )
    report.text(
        "The end of the text is garbled; it is read here as asking for two perceptrons. Each "
        "starts from zero weights, and stops after an epoch without a mistake, or else after "
        f"{PERCEPTRON_EPOCHS} epochs, with its last weights. The first has "
        f"{len(binary_split.train.x)} training and {len(binary_split.held_out.x)} test images."
    )
    binary = experiment.repeat(train_perceptron, binary_split, outputs=1)
    report.accuracies("perceptron", {"8 against 0": binary}, "One output.")
    report.text(f"It {binary.convergence()}.")

    report.question("4b", "A perceptron with ten outputs")
    report.text("Each output learns its digit against the rest, and the largest weighted sum wins.")
    multiclass = experiment.repeat(train_perceptron, split, outputs=10)
    report.accuracies("perceptron", {"ten digits": multiclass}, "Ten outputs.")
    report.text(f"It {multiclass.convergence()}.")
    counts = multiclass.fits[0].held_out.confusion
    true_digit, predicted_digit = divmod(int((counts - np.diag(counts.diagonal())).argmax()), 10)
    if true_digit != predicted_digit:
        report.text(
            f"The first seed's commonest mistake is to take a {true_digit} for a "
            f"{predicted_digit}, {counts[true_digit, predicted_digit]} times."
        )
    caption = "The first seed's perceptron on the test set. Rows are the true digits."
    report.confusion(counts, digits.classes, caption)


def solve(experiment: Experiment) -> HomeworkReport:
    digits = load_digits(experiment.data)
    split = Split(
        *(Samples(rows.x.astype(np.float32), rows.labels) for rows in (digits.train, digits.test))
    )
    report = HomeworkReport("Handprinted digits", digits, experiment.seeds)
    report.text(
        "The 196 grey levels go in as they are. Every epoch shuffles the training images; the nets "
        f"descend the mean error of batches of {BATCH_SIZE}. Settings are chosen on a fifth of the "
        "training images, and the winners then train anew on all of them. The squared error is ½ "
        "‖output - target‖², and an error shown never includes the penalty, ½ · decay · ‖W‖²."
    )
    report.section("Part 1: logistic outputs and squared error")
    logistic, validation_runs = answer_single_layer_items(
        report, experiment, split, 1, "logistic", "squared error"
    )
    answer_1d(report, logistic, validation_runs)
    report.section("Part 2: softmax outputs and cross entropy")
    softmax, _ = answer_single_layer_items(report, experiment, split, 2, "softmax", "cross entropy")
    answer_2d(report, logistic, softmax)
    report.section("Part 3: a hidden layer")
    net = answer_part_3(report, experiment, split)
    compare_combinations(report, experiment, split)
    report.section("Part 4: perceptrons")
    answer_part_4(report, experiment, digits, split)
    report.headline = {"linear_test_error": softmax.error, "nn_test_error": net.error}
    return report


if __name__ == "__main__":
    run_as_script(__file__)
