"""The mushroom homework: edible or poisonous, by a net of sigmoids on one-hot attributes."""

from dataclasses import replace

import numpy as np

from bprop.datasets import Mushrooms, Samples, load_mushroom
from bprop.homeworks.shared.experiment import Experiment
from bprop.homeworks.shared.report import HomeworkReport
from bprop.homeworks.shared.results import Fit, Runs, Split, best_of, curve_over
from bprop.homeworks.shared.runner import run_as_script
from bprop.machines import Classifier, OneHot
from bprop.modules import Euclidean, Linear, Sequential, Sigmoid
from bprop.reports import diagram, unit_diagram
from bprop.trainers import SGD, TargetReached, Trainer, holdout

NAME = "mushroom"

GRID = {"hidden": [2, 5, 20], "step": [0.01, 0.1, 1.0], "criterion": [0.01, 0.001, 0.0001]}
AXIS_LABELS = {"hidden": "hidden units", "step": "step size", "criterion": "convergence criterion"}
MAX_EPOCHS = 30


def make_encoded_split(mushrooms: Mushrooms, attribute_count: int, seed: int) -> Split:
    """One-hot encode the first `attribute_count` attributes, and hold out a random 25% of rows."""
    letters = mushrooms.x[:, :attribute_count]
    # The categories are fixed, so fitting on all rows leaks nothing from the test rows.
    one_hot = OneHot(mushrooms.symbols[:attribute_count]).fit(letters).transform(letters)
    return Split.of(
        Samples(one_hot.astype(np.uint8), mushrooms.labels), *holdout(len(one_hot), 0.25, seed)
    )


def train_net(split: Split, seed: int, hidden: int, step: float, criterion: float) -> Fit:
    rng = np.random.default_rng(seed)
    n_in = split.train.x.shape[1]
    net = Sequential(Linear(n_in, hidden, rng), Sigmoid(hidden), Linear(hidden, 2, rng), Sigmoid(2))
    machine = Classifier(net, Euclidean(), dtype=np.float32)
    trainer = Trainer(machine, SGD(step), batch_size=1, rng=rng)
    stop = TargetReached(criterion)
    history = trainer.fit(split.train.x, split.train.labels, MAX_EPOCHS, stop=stop)
    return replace(Fit.of(machine, history, split), net=net)


def answer_a(
    report: HomeworkReport, mushrooms: Mushrooms, final_runs: Runs, sixty_input_runs: Runs
) -> None:
    report.question("a", "The best network")
    hidden, step, criterion = report.keep("settings", final_runs.settings).values()
    report.text(
        f"Of the networks in (b), that with the lowest validation loss has {hidden} hidden units, "
        f"a step size of {step:g} and a criterion of {criterion:g}. On all the training rows it "
        f"{final_runs.convergence()}. Its test error is {final_runs.error}."
    )
    net = final_runs.fits[0].net
    assert net is not None
    pairs = zip(mushrooms.columns, mushrooms.symbols, strict=True)
    inputs = [f"{column} = {symbol}" for column, symbols in pairs for symbol in symbols]
    top_input = inputs[np.linalg.norm(net.params()[0].x, axis=0).argmax()]
    report.picture(
        unit_diagram(net, inputs, mushrooms.classes, most=20),
        f"The first seed's trained net, with the 20 inputs whose weights are largest; {top_input} "
        "leads. Every unit feeds all those of the next layer; blue weights are positive, orange "
        "ones negative, and darker ones larger.",
    )
    report.picture(diagram(net), "The same net as modules. Each Sigmoid holds its units' biases.")
    runs_by_label = {
        f"{len(inputs)} (all attributes)": final_runs,
        "60 (the first 11)": sixty_input_runs,
    }
    report.errors("inputs", runs_by_label, "The best settings, trained on all the training rows.")
    report.text(
        f"With exactly 60 inputs the test error is {sixty_input_runs.error}, which is "
        f"{sixty_input_runs.error.versus(final_runs.error)} that with all {len(inputs)}."
    )
    confusion = final_runs.fits[0].held_out.confusion
    report.confusion(confusion, mushrooms.classes, "The first seed's net on the test rows.")


def answer_b(report: HomeworkReport, candidates: list[Runs]) -> None:
    report.question("b", "Performance by hidden units, step size and convergence criterion")
    report.text(
        "A run has converged once an epoch's mean training loss is at most the criterion; it gives "
        f"up after {MAX_EPOCHS} epochs. So that the test rows choose nothing, each network is "
        "scored on a fifth of the training rows, which it did not train on. The lowest validation "
        "loss wins."
    )
    best = best_of(candidates)
    rows = [
        (
            *runs.settings.values(),
            f"{runs.n_converged} of {len(runs.fits)}",
            runs.epochs,
            runs.loss,
            runs.error,
        )
        for runs in candidates
    ]
    header = [*GRID, "seeds that converged", "epochs run", "validation loss", "validation error"]
    best_index = next(row for row, runs in enumerate(candidates) if runs is best)
    report.table(header, rows, "All the networks tried.", best_index)
    tie_count = sum(not best.error.is_below(runs.error) for runs in candidates) - 1
    report.text(
        f"By validation error, {tie_count} of the other {len(candidates) - 1} networks are not "
        "clearly worse than the winner."
    )
    for name, series_name in ("hidden", "criterion"), ("step", "hidden"), ("criterion", "step"):
        (fixed_name,) = set(GRID) - {name, series_name}
        grid_slice = [
            runs for runs in candidates if runs.settings[fixed_name] == best.settings[fixed_name]
        ]
        curves = {
            f"{series_name} = {value:g}": curve_over(
                GRID[name],
                (runs.error for runs in grid_slice if runs.settings[series_name] == value),
            )
            for value in GRID[series_name]
        }
        low, *_, high = (
            runs for runs in grid_slice if runs.settings[series_name] == best.settings[series_name]
        )
        report.text(
            f"With the other two settings at their best, {name} = {low.settings[name]:g} "
            f"{low.convergence()}, and {name} = {high.settings[name]:g} {high.convergence()}. "
            f"The first's error, {low.error}, is "
            f"{low.error.versus(high.error)} the second's, {high.error}."
        )
        caption = (
            f"Error by {AXIS_LABELS[name]}, with {fixed_name} = {best.settings[fixed_name]:g}."
        )
        report.plot(
            curves, caption, AXIS_LABELS[name], "validation error (%)", bounds=(0, 100), log_x=True
        )


def solve(experiment: Experiment) -> HomeworkReport:
    mushrooms = load_mushroom(experiment.data)
    split = make_encoded_split(mushrooms, len(mushrooms.columns), experiment.seeds[0])
    candidates = experiment.sweep(train_net, split.validation, GRID)
    final_runs = experiment.repeat(train_net, split, **best_of(candidates).settings)
    sixty_input_runs = experiment.repeat(
        train_net, make_encoded_split(mushrooms, 11, experiment.seeds[0]), **final_runs.settings
    )

    report = HomeworkReport("Edible or poisonous?", mushrooms, experiment.seeds)
    report.text(
        f"Each mushroom has a label and {len(mushrooms.columns)} attributes. The text's rule of a "
        f"bit per symbol, with all bits zero for a missing value, gives {split.train.x.shape[1]} "
        "inputs, and not the 60 that it expects. This report follows the rule, and adds a run on "
        "the first 11 attributes, which make exactly 60 bits. The rows are "
        f"shuffled once and split into {len(split.train.x)} training and "
        f"{len(split.held_out.x)} test rows."
    )
    report.text(
        "All units are standard sigmoids with random starting weights. The two outputs stand for "
        "edible and poisonous, and the larger wins. Backpropagation descends ½ ‖output - target‖², "
        "a row at a time."
    )
    answer_a(report, mushrooms, final_runs, sixty_input_runs)
    answer_b(report, candidates)
    report.question("c", "The code")
    report.text("It is attached below: this experiment, and the backpropagation that it runs.")
    report.headline = {"nn_test_error": final_runs.error}
    return report


if __name__ == "__main__":
    run_as_script(__file__)
