"""The iris homework's program, `bprop nn`: one hidden layer of sigmoids, trained in batch mode."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from bprop.datasets import Problem
from bprop.machines import MinMax, Regressor
from bprop.modules import Cost, Euclidean, Linear, Sequential, Sigmoid, State
from bprop.trainers import Adam, Trainer

SLOPE = 1.0
RATE = 0.03
STARTS = 12
EPOCHS = 1500
# The assignment allows 30 seconds. The budget applies to an estimate of the running time, so the
# result does not depend on a clock.
TIME_BUDGET_SECONDS = 10
EPSILON = 1e-12


class CrossEntropy(Cost):
    """energy = -Σ target · log(out + EPSILON) + (1 - target) · log(1 - out + EPSILON)"""

    def fprop(self, out: State, target: State, energy: State) -> None:
        terms = target.x * np.log(out.x + EPSILON) + (1 - target.x) * np.log(1 - out.x + EPSILON)
        energy.x = -terms.sum(axis=1, keepdims=True)

    def bprop(self, out: State, target: State, energy: State) -> None:
        p_one = out.x + EPSILON
        p_zero = 1 - out.x + EPSILON
        out.dx = energy.dx * ((1 - target.x) / p_zero - target.x / p_one)
        target.dx = energy.dx * np.log(p_zero / p_one)


# Restarts alternate between the costs. Squared error reaches fewer local minima on xor and parity,
# but unlike cross entropy its gradient vanishes for an output that saturates at the wrong value.
COSTS = (CrossEntropy, Euclidean)


@dataclass(frozen=True)
class Solution:
    """The trained machine, its loss by epoch, and its scores on the training rows."""

    machine: Regressor
    losses: list[float]
    confusion: np.ndarray
    distance: float

    @property
    def error_rate(self) -> float:
        return float(1 - self.confusion.trace() / self.confusion.sum())


def build_network(n_in: int, hidden: int, n_out: int, rng: np.random.Generator) -> Sequential:
    """Build the net. A Sigmoid's bias is the negated weight of the assignment's -1 input."""
    layers = []
    for fan_in, size in (n_in, hidden), (hidden, n_out):
        linear = Linear(fan_in, size, rng)
        sigmoid = Sigmoid(size, gain=4 * SLOPE)
        # The unit then outputs ½ if every input is ½.
        sigmoid.bias.x = -linear.weight.x.sum(axis=1) / 2
        layers += [linear, sigmoid]
    return Sequential(*layers)


def learn(problem: Problem, seed: int = 0) -> Solution:
    """Restart until every output is within 0.25 of its target. Return the lowest-distance run."""
    x = problem.x
    targets = problem.targets
    rng = np.random.default_rng(seed)
    if (invalid_indices := np.argwhere((targets < 0) | (targets > 1))).size:
        row, column = invalid_indices[0]
        raise ValueError(
            f"training row {row + 1} has the target {targets[row, column]:g}, outside the "
            "sigmoid's range of 0 to 1; encode each class as a column of 0 and 1"
        )
    restart_count, epochs = _plan_restarts(problem)
    best = None
    # The change in a unit's weighted sum per step grows with its fan-in.
    learning_rate = RATE / max(1, problem.hidden / 10, x.shape[1] / 10)
    for cost in itertools.islice(itertools.cycle(COSTS), restart_count):
        net = build_network(x.shape[1], problem.hidden, targets.shape[1], rng)
        machine = Regressor(net, cost(), encoder=MinMax())
        optimiser = Adam(partial(_compute_learning_rate, learning_rate, epochs), betas=(0.9, 0.99))
        # On the course's data, importing the compiled engine takes more time than compiling saves.
        trainer = Trainer(machine, optimiser, batch_size=None, engine="numpy", progress=False)
        losses = trainer.fit(x, targets, epochs).train_loss
        outputs = machine.outputs(x)
        distance = float(np.linalg.norm(outputs - targets))
        if best is None or distance < best.distance:
            best = Solution(machine, losses, compute_confusion_matrix(outputs, targets), distance)
        if (np.abs(outputs - targets) < 0.25).all():
            break
    assert best is not None
    return best


def _compute_learning_rate(learning_rate: float, epochs: int, epoch: int) -> float:
    """Return `learning_rate`, with a linear decay to zero over the last 10% of `epochs`."""
    return learning_rate * min(1, 10 * (1 - epoch / epochs))


def _plan_restarts(problem: Problem) -> tuple[int, int]:
    """Return the number of restarts, and the epochs per restart, that fit the time budget."""
    row_count, n_in = problem.x.shape
    n_out = problem.targets.shape[1]
    weight_count = problem.hidden * (n_in + n_out)
    unit_count = n_in + problem.hidden + n_out
    seconds_per_epoch = (
        1e-4 + weight_count * 2e-8 + row_count * (weight_count * 2e-10 + unit_count * 2e-8)
    )
    epochs = int(TIME_BUDGET_SECONDS / seconds_per_epoch)
    if epochs < 20:
        raise ValueError(
            f"full-batch training with {row_count} rows and hidden={problem.hidden} would exceed "
            "the 30-second time limit; reduce either count, or use `bprop train`"
        )
    return max(1, min(STARTS, epochs // EPOCHS)), min(EPOCHS, epochs)


def compute_confusion_matrix(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the counts by true class (rows) and predicted class (columns).

    With one-hot `targets`, the prediction is the argmax. Otherwise each output is a binary
    prediction with a threshold of ½, and one 2 by 2 matrix counts all of them.
    """
    size = targets.shape[1]
    if size > 1 and ((targets > 0.5).sum(axis=1) == 1).all():
        actual = targets.argmax(axis=1)
        predicted = outputs.argmax(axis=1)
    else:
        size = 2
        actual = targets > 0.5
        predicted = outputs > 0.5
    return np.bincount((actual * size + predicted).ravel(), minlength=size**2).reshape(size, size)


def printout(problem: Problem, solution: Solution, threshold: bool = False) -> Iterator[str]:
    """Yield the output lines that the assignment specifies."""
    yield "BEGIN TESTING"
    outputs = solution.machine.outputs(problem.test_x) if problem.test_text else []
    for input_text, row in zip(problem.test_text, outputs, strict=True):
        formatted = (str(int(value > 0.5)) if threshold else f"{value:.4f}" for value in row)
        yield " ".join([input_text, *formatted])
    for counts in solution.confusion:
        yield " ".join(map(str, counts))
    yield f"DIST: {solution.distance:.4f}"
