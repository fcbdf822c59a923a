"""Training networks on cross-validation folds, and combining them into an ensemble."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...machines import Chain, Classifier, PiecewiseLinear, Regressor, RobustScale, Standardise
from ...machines.base import Examples
from ...modules import Ensemble, Euclidean, Module, ScaledLinear, Sequential, SoftmaxCE
from ...modules.state import Array
from ..best_epoch import BestEpoch
from ..history import History
from ..networks import build_mlp, require_training_memory
from ..trainer import Trainer
from .optimiser import AnnealedAdam
from .plan import Plan, Schedule
from .reading import MIN_ROWS_TO_SPLIT, ParsedTable
from .recipe import Recipe
from .splitting import assign_folds

_SCALE_DECAY_FACTOR = 4  # weight decay of the input scales, relative to that of the weights


@dataclass(frozen=True)
class Member:
    """One trained network, as an `Ensemble` of size 1, and the record of its training."""

    net: Ensemble
    schedule: Schedule
    fold: int
    history: History
    n_training: int
    n_validation: int

    @property
    def loss(self) -> float:
        """The minimum validation loss."""
        return min(self.history.validation_loss, default=0.0)


class EnsembleTrainer:
    """Trains networks on the rows in the mask `is_used`, with one encoder fitted on those rows."""

    def __init__(self, rows: ParsedTable, is_used: Array, recipe: Recipe, plan: Plan) -> None:
        self.rows, self.recipe, self.plan = rows, recipe, plan
        self.row_indices = np.flatnonzero(is_used)
        y = rows.y[self.row_indices]
        self.encoder = copy.deepcopy(rows.encoder)
        self.piecewise_encoder = PiecewiseLinear(plan.bin_count)
        self.encoder.scaler = Chain(RobustScale(), self.piecewise_encoder)
        self.encoder.fit(rows.x[self.row_indices])
        self.target_encoder = None if rows.labels else Standardise().fit(y[:, None])
        self.layer_sizes = [
            self.encoder.width,
            *recipe.hidden,
            len(rows.labels) if rows.labels else 1,
        ]
        require_training_memory(
            self.layer_sizes, len(y), plan.batch_size, itemsize=4, reserved_bytes=3 * rows.x.nbytes
        )

        self.fold_indices = np.full(len(y), -1)  # with too few rows, none is used for validation
        if len(y) >= MIN_ROWS_TO_SPLIT:
            labels = y if rows.labels else None
            self.fold_indices = assign_folds(
                rows.groups[self.row_indices], plan.fold_count, labels, recipe.seed
            )

    def train(self, schedule: Schedule, fold: int) -> Member:
        """Train one network, with the rows of `fold` as its validation set."""
        rng = np.random.default_rng([self.recipe.seed, fold])
        train_indices, validation_indices = (
            self.row_indices[self.fold_indices != fold],
            self.row_indices[self.fold_indices == fold],
        )
        batch_size = min(self.plan.batch_size, len(train_indices))
        # Pad the last batch with repeated rows, because a short batch gives a noisy gradient.
        padded_indices = np.resize(
            rng.permutation(train_indices), len(train_indices) + -len(train_indices) % batch_size
        )
        trainer = self._create_trainer(schedule, batch_size, len(padded_indices) // batch_size, rng)

        net = Ensemble(1, self.layer_sizes, self.recipe.activation)
        validator = _Validator(self.create_machine(net), self.plan)
        if len(validation_indices):
            x, y = self.rows.x[validation_indices], self.rows.y[validation_indices]
            validator.examples = validator.machine.examples(x, y, fit=True)
        x, y = self.rows.x[padded_indices], self.rows.y[padded_indices]
        history = trainer.fit(x, y, self.plan.epochs, callbacks=validator.validate_epoch)
        validator.best.restore()
        history = replace(history, validation_loss=validator.losses, best_epoch=validator.epoch)
        return Member(net, schedule, fold, history, len(train_indices), len(validation_indices))

    def join(self, members: Sequence[Member]) -> Classifier | Regressor:
        """Return a machine whose output is the mean of the outputs of `members`."""
        net = Ensemble(len(members), self.layer_sizes, self.recipe.activation)
        for index, param in enumerate(net.params()):
            param.x = np.concatenate([member.net.params()[index].x for member in members])
        machine = self.create_machine(net)
        first_row = self.row_indices[:1]  # encoding one row marks the machine as fitted
        machine.examples(self.rows.x[first_row], self.rows.y[first_row], fit=True)
        return machine

    def create_machine(self, net: Module) -> Classifier | Regressor:
        """Wrap `net` in a machine. Classes are indices, which compare faster than strings."""
        if self.rows.labels is None:
            return Regressor(
                net,
                Euclidean(),
                encoder=self.encoder,
                dtype=np.float32,
                target_encoder=self.target_encoder,
            )
        classes = range(len(self.rows.labels))
        return Classifier(net, SoftmaxCE(), encoder=self.encoder, dtype=np.float32, classes=classes)

    def _create_trainer(
        self, schedule: Schedule, batch_size: int, steps_per_epoch: int, rng: np.random.Generator
    ) -> Trainer:
        net = build_mlp(self.layer_sizes, self.recipe.activation, schedule.dropout, rng)
        first_layer, scaled_linear = net.layers[0], ScaledLinear(*self.layer_sizes[:2], rng=rng)
        assert isinstance(first_layer, Sequential)
        first_layer.layers[0] = scaled_linear
        if not schedule.has_piecewise_features:
            # If the scale and the weight are both zero, both gradients are zero.
            indices = len(self.encoder.numbers) + np.arange(len(self.piecewise_encoder.sources))
            scaled_linear.scale.x[indices] = 0
            scaled_linear.weight.x[:, indices] = 0
        # Initialise the output layer so that predictions start near the best constant.
        *_, last_weight, last_bias = net.params()
        last_weight.x *= 0.3
        if self.rows.labels:
            class_counts = np.bincount(
                self.rows.y[self.row_indices], minlength=len(self.rows.labels)
            )
            last_bias.x = np.log((class_counts + 1) / (class_counts + 1).mean())

        step_fraction = 1 / (steps_per_epoch * self.plan.epochs)
        optimiser = AnnealedAdam(
            schedule.lr,
            betas=(0.9, 0.99),
            rate_factor=self.plan.final_lr_ratio**step_fraction,
            decay_factor=schedule.final_decay_ratio**step_fraction,
        )
        machine = self.create_machine(net)
        trainer = Trainer(machine, optimiser, batch_size=batch_size, rng=rng, progress=False)
        for param in machine.params():
            memory = trainer.optimiser_state[param] = optimiser.memory(param.x)
            if param is scaled_linear.scale:
                memory["rate"][...] = schedule.scale_lr_factor
                # The optimiser multiplies the decay by the learning rate, so cancel that factor.
                decay = schedule.weight_decay / schedule.scale_lr_factor
                memory["decay"][...] = _SCALE_DECAY_FACTOR * decay
            elif param.x.ndim > 1:
                memory["decay"][...] = schedule.weight_decay
        return trainer


@dataclass
class _Validator:
    """Loads the averaged weights into `machine` after each epoch, and scores them on `examples`.

    Among epochs with similar losses the latest is selected, because averaging several networks
    cancels some of their overfitting but none of their underfitting.
    """

    machine: Classifier | Regressor
    plan: Plan
    examples: Examples | None = None
    losses: list[float] = field(default_factory=list)
    best: BestEpoch = field(default_factory=BestEpoch)
    epoch: int = 0  # the epoch at which `best` was recorded

    def validate_epoch(self, trainer: Trainer, history: History) -> str | None:
        """Update `best`. Return a reason to stop after `plan.patience` epochs with no update."""
        net = self.machine.net
        assert isinstance(net, Ensemble)
        scale, weight, *others = (state["average"] for state in trainer.optimiser_state.values())
        arrays = [weight * scale, *others]  # each layer's weights, followed by its biases
        for param, array in zip(net.weights + net.biases, arrays[0::2] + arrays[1::2], strict=True):
            param.x = array

        loss, margin = 0.0, math.inf
        if self.examples is not None:
            self.losses.append(loss := self.machine.score(self.examples).loss)
            if self.plan.patience is not None:
                margin = self.plan.tolerance * min(self.losses)
        if self.best.update(loss, self.machine, min_delta=-margin) or self.best.snapshot is None:
            self.epoch = history.epochs
        if history.epochs - self.epoch >= (self.plan.patience or math.inf):
            return f"early stopping: the validation loss has been higher since epoch {self.epoch}"
        return None
