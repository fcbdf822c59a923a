"""The hyperparameters of `train_table`. The defaults were tuned with benchmarks/tables.py."""

import math
from dataclasses import dataclass, replace

from .reading import MIN_ROWS_TO_SPLIT
from .recipe import Recipe


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of one network. `lr` and `weight_decay` decrease geometrically."""

    name: str
    lr: float
    weight_decay: float
    final_decay_ratio: float  # the final weight decay, as a fraction of `weight_decay`
    dropout: float
    scale_lr_factor: float  # learning-rate multiplier of the input scales
    has_piecewise_features: bool = True


# STRONG suits a few sharp thresholds among irrelevant columns, MILD suits most tables, and SMOOTH
# suits smooth targets with little noise.
STRONG = Schedule(
    "strong", 0.01, weight_decay=2.0, final_decay_ratio=0.01, dropout=0.05, scale_lr_factor=10
)
MILD = Schedule(
    "mild", 0.004, weight_decay=0.3, final_decay_ratio=0.3, dropout=0.1, scale_lr_factor=3
)
SMOOTH = Schedule(
    "smooth",
    0.005,
    weight_decay=0.1,
    final_decay_ratio=0.3,
    dropout=0.0,
    scale_lr_factor=1,
    has_piecewise_features=False,
)


@dataclass(frozen=True)
class Plan:
    """A `Recipe` with every default resolved. Each schedule is tried on `trial_count` networks."""

    schedules: list[Schedule]
    trial_count: int
    network_count: int
    fold_count: int
    bin_count: int
    batch_size: int
    epochs: int
    patience: int | None  # None disables early stopping and selects the last epoch
    # A later epoch is preferred if its loss exceeds the minimum by at most this fraction.
    tolerance: float
    final_lr_ratio: float  # the final learning rate, as a fraction of the initial learning rate


def make_plan(recipe: Recipe, n_rows: int, n_numeric_columns: int) -> Plan:
    """Resolve the settings that `recipe` leaves at None, from the size of the table."""
    batch_size = recipe.batch_size or _clamp(16, 2 ** round(math.log2(n_rows / 48)), 256)
    steps_per_epoch = math.ceil(n_rows / batch_size)
    # A small table needs more epochs to reach enough steps; a large table needs fewer.
    epochs = _clamp(4, round(50 * math.sqrt(min(1, 5000 / n_rows))), 50)
    epochs = _clamp(epochs, 1500 // steps_per_epoch, 300)
    patience = recipe.patience
    if not (recipe.patience or recipe.epochs):
        patience = max(3, epochs // 7)

    schedules = [STRONG, MILD, SMOOTH]
    if recipe.lr is not None or recipe.weight_decay is not None:
        schedules = [MILD]
    if not MIN_ROWS_TO_SPLIT <= n_rows <= 100_000:
        schedules = [MILD]
    overrides = {name: getattr(recipe, name) for name in ("lr", "weight_decay", "dropout")}
    overrides = {name: value for name, value in overrides.items() if value is not None}

    networks = recipe.networks or (5 if n_rows <= 10_000 else 3 if n_rows <= 100_000 else 2)
    max_bins = 32 if n_rows <= 100_000 else 16
    return Plan(
        schedules=[replace(schedule, **overrides) for schedule in schedules],
        trial_count=min(networks, 2 if n_rows <= 10_000 else 1),
        network_count=networks,
        fold_count=max(networks, _clamp(5, n_rows // 2000, 50)),
        bin_count=_clamp(2, min(n_rows // 16, max(4, 768 // max(1, n_numeric_columns))), max_bins),
        batch_size=batch_size,
        epochs=recipe.epochs or epochs,
        patience=patience,
        tolerance=0.0 if recipe.patience else 0.01,
        final_lr_ratio=0.3,
    )


def _clamp(minimum: int, value: float, maximum: int) -> int:
    return int(min(max(minimum, value), maximum))
