"""The iris homework: `iris_program.py`, run on the iris data, xor and parity."""

import inspect
import itertools
import time

import numpy as np

from bprop.datasets import Dataset, Problem, load_iris
from bprop.homeworks import iris_program as program
from bprop.homeworks.shared.experiment import Experiment
from bprop.homeworks.shared.report import HomeworkReport
from bprop.homeworks.shared.results import Estimate
from bprop.homeworks.shared.runner import run_as_script
from bprop.reports import Curve, unit_diagram
from bprop.trainers import holdout, sweep

NAME = "iris"

HIDDEN_SIZE = 5


def make_iris_problem(
    iris: Dataset, train: np.ndarray | slice, test: np.ndarray | slice
) -> Problem:
    targets = np.eye(len(iris.classes))[iris.labels]
    test_text = tuple(" ".join(map(str, row)) for row in iris.x[test])
    return Problem(HIDDEN_SIZE, iris.x[train], targets[train], iris.x[test], test_text)


def make_parity_problem(bit_count: int) -> Problem:
    x = np.array(list(itertools.product([0.0, 1.0], repeat=bit_count)))
    return Problem(bit_count, x, x.sum(axis=1, keepdims=True) % 2, x[:0], ())


def solve_per_seed(experiment: Experiment, problem: Problem) -> list[program.Solution]:
    (trial,) = sweep(
        program.learn, {"problem": [problem]}, experiment.seeds, executor=experiment.executor
    )
    return trial.values


def describe_task(report: HomeworkReport, iris: Dataset, solution: program.Solution) -> None:
    report.question("Task", "A net with one hidden layer for the three species")
    report.text(
        f"The net has 4 inputs, {HIDDEN_SIZE} hidden nodes and 3 outputs, one per species. Each "
        f"node computes 1 / (1 + exp(-4 · slope · x)) with a slope of {program.SLOPE:g}. Both "
        "layers have a bias input of -1, whose weight is stored as minus the node's bias. Each "
        "input column is scaled to run from 0 to 1 over the training rows; test rows get that "
        "scaling. The text asks for C or C++; this program matches its input and output only."
    )
    drawing = unit_diagram(solution.machine.net, iris.columns, iris.classes)
    report.picture(drawing, "The first seed's net, without biases. Blue weights are positive.")


def describe_training(
    report: HomeworkReport, solutions: list[program.Solution], seconds: float
) -> Estimate:
    report.question("Training", "Batch mode, within 30 seconds")
    report.text(
        "Each step backpropagates the error of all the rows, and Adam scales it, at a rate of "
        f"{program.RATE}. A small net can stall in a local minimum, so up to {program.STARTS} "
        f"random starts get {program.EPOCHS} epochs each, on cross entropy and squared error in "
        "turn. The search ends once every training row is right; failing that, the start with the "
        f"least DIST wins. All {len(solutions)} seeds together took {seconds:.1f} seconds."
    )
    zero_error_count = sum(solution.error_rate == 0 for solution in solutions)
    report.text(
        f"For {zero_error_count} of the {len(solutions)} seeds, every training row ends up right."
    )
    curves = {"the chosen start": Curve(solutions[0].losses)}
    report.plot(curves, "The first seed's training.", "epoch", "training loss", log_y=True)
    error = Estimate(tuple(solution.error_rate for solution in solutions))
    distance = Estimate(tuple(solution.distance for solution in solutions), ".3f")
    report.table(["training error", "DIST"], [(error, distance)], "Trained on all the flowers.")
    return error


def describe_output(
    report: HomeworkReport, iris: Dataset, problem: Problem, solution: program.Solution
) -> None:
    report.question("Output", "Test rows, the confusion matrix and the distance")
    report.text(
        "This is what bprop nn prints. To show the format, every tenth training row serves as a "
        "test row: its four lengths are followed by the three raw outputs. Then come the training "
        "confusion matrix, whose rows are the true classes, and the Euclidean distance between "
        "all the training outputs and their targets."
    )
    report.code("\n".join(report.keep("printout", list(program.printout(problem, solution)))))
    report.confusion(solution.confusion, iris.classes, "The same confusion matrix.")


def run_additional_checks(report: HomeworkReport, experiment: Experiment, iris: Dataset) -> None:
    report.question("Checks", "Unseen flowers, and other problems")

    def compute_holdout_error(seed: int) -> float:
        train, test = holdout(len(iris.labels), 0.2, seed, iris.labels)
        outputs = program.learn(make_iris_problem(iris, train, test), seed).machine.outputs(
            iris.x[test]
        )
        return float(np.mean(outputs.argmax(axis=1) != iris.labels[test]))

    (trial,) = sweep(compute_holdout_error, seeds=experiment.seeds, executor=experiment.executor)
    rows = [("iris, a fifth of the rows held out", HIDDEN_SIZE, Estimate(tuple(trial.values)))]
    for name, bit_count in ("xor", 2), ("3-bit parity", 3):
        errors = tuple(
            solution.error_rate
            for solution in solve_per_seed(experiment, make_parity_problem(bit_count))
        )
        rows.append((f"{name}, training rows", bit_count, Estimate(errors)))
    report.text("The program takes every size from its input, so it also runs on other tables.")
    report.table(["problem", "hidden nodes", "error rate"], rows, "Further runs of the program.")
    report.code(inspect.getsource(program), "iris_program.py, the program")


def solve(experiment: Experiment) -> HomeworkReport:
    iris = load_iris(experiment.data)
    problem = make_iris_problem(iris, slice(None), slice(None, None, 10))
    start_time = time.perf_counter()
    solutions = solve_per_seed(experiment, problem)
    seconds = time.perf_counter() - start_time

    report = HomeworkReport("A multilayer net for irises", iris, experiment.seeds)
    describe_task(report, iris, solutions[0])
    report.headline = {"nn_train_error": describe_training(report, solutions, seconds)}
    describe_output(report, iris, problem, solutions[0])
    run_additional_checks(report, experiment, iris)
    return report


if __name__ == "__main__":
    run_as_script(__file__)
