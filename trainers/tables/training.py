"""`train_table`: training an ensemble that predicts one column of a table from the others.

Trial networks are first trained without the holdout rows. They provide the score and the column
importances, and select the schedules. The final networks are then trained on all rows.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ..._common.threads import one_thread
from ...machines import Classifier, Regressor
from ...machines.baseline import Comparison, compare_with_baseline
from ...machines.encoders.table.columns import NamedRows
from ...machines.encoders.table.inference import ColumnSummary
from ..history import History
from .ensemble import EnsembleTrainer, Member
from .importance import compute_importances
from .plan import Plan, make_plan
from .reading import ParsedTable, parse_table
from .recipe import Recipe

_MAX_LOSS_RATIO = 1.06  # a schedule is dropped if its loss exceeds the best by this factor
_LEAKAGE_THRESHOLD = 0.9  # one column with this fraction of the importance suggests leakage


@dataclass(frozen=True)
class TableFit:
    """The result of `train_table`: the trained machine and a description of its training."""

    machine: Classifier | Regressor
    history: History  # the history of the ensemble's first network
    summaries: list[ColumnSummary]  # summaries of the target and then the input columns
    notes: list[str]
    scores: Comparison | None  # holdout scores, or None without holdout rows
    importances: dict[str, float]  # importance fraction by input column, in descending order


def train_table(table: NamedRows, target: str, recipe: Recipe | None = None) -> TableFit:
    """Train a machine that predicts the column `target` from the other columns.

    `table` is a `Table`, a DataFrame, a dictionary of columns or a list of dictionaries. The
    machine's `predict` accepts the same forms, and matches columns by name. `recipe` overrides the
    settings that are otherwise chosen from the table.

    The result has the attributes `machine`, `history`, `summaries` (how each column was read),
    `notes`, `scores` (on the holdout rows) and `importances`.
    """
    recipe = recipe or Recipe()
    rows = parse_table(table, target, recipe)
    del table  # free the text, which is larger than the parsed rows
    plan = make_plan(recipe, len(rows.y), len(rows.encoder.numbers))
    with one_thread:  # these layers are too small to gain from threads
        return _train_ensemble(rows, recipe, plan)


def _train_ensemble(rows: ParsedTable, recipe: Recipe, plan: Plan) -> TableFit:
    trainer = EnsembleTrainer(rows, ~rows.is_holdout, recipe, plan)
    members = _run_trials(trainer, plan)
    schedules = list(dict.fromkeys(member.schedule for member in members))
    scored_machine = trainer.join(members)

    # An explicit `holdout` is never trained on, so the score applies to the returned model.
    trained_members = {(member.schedule, member.fold): member for member in members}
    is_retrained = recipe.holdout is None
    if is_retrained:
        trainer = EnsembleTrainer(rows, np.ones(len(rows.y), bool), recipe, plan)
        trained_members = {}
    member_keys = [(schedules[fold % len(schedules)], fold) for fold in range(plan.network_count)]
    members = [trained_members.get(key) or trainer.train(*key) for key in member_keys]
    machine = trainer.join(members)
    if not is_retrained:
        scored_machine = machine

    is_scored = rows.is_holdout if rows.is_holdout.any() else ~rows.is_holdout
    x, y = rows.x[is_scored], rows.y[is_scored]
    importances = compute_importances(scored_machine, rows.encoder.names, x, y, recipe.seed)
    scores = None
    if rows.is_holdout.any():
        scores = compare_with_baseline(scored_machine, x, y, rows.y[~is_scored], rows.labels)
    if isinstance(machine, Classifier):
        machine.classes = np.array(rows.labels, object)

    notes = [*_describe_rows(rows, members[0], is_retrained), *_describe_networks(trainer, members)]
    top_name, top_importance = next(iter(importances.items()))
    if scores and scores.is_better and len(importances) > 2 and top_importance > _LEAKAGE_THRESHOLD:
        notes.append(
            f"{top_name!r} has nearly all the importance. If it is not known before the target "
            "is, leave it out."
        )
    return TableFit(machine, members[0].history, rows.summaries, notes, scores, importances)


def _run_trials(trainer: EnsembleTrainer, plan: Plan) -> list[Member]:
    """Train each schedule on the same folds. Return the top schedules' networks, best first."""
    trials = [
        [trainer.train(schedule, fold) for fold in range(plan.trial_count)]
        for schedule in plan.schedules
    ]

    def sum_losses(members: list[Member]) -> float:
        return sum(member.loss for member in members)

    trials.sort(key=sum_losses)
    selected = [
        members
        for members in trials
        if sum_losses(members) <= _MAX_LOSS_RATIO * sum_losses(trials[0])
    ]
    return [member for members in selected for member in members]


def _describe_rows(rows: ParsedTable, first_member: Member, is_retrained: bool) -> list[str]:
    n_holdout = int(rows.is_holdout.sum())
    counts = f"Rows: {first_member.n_training} to train on, {first_member.n_validation} to validate"
    counts += " in each network" if is_retrained else f", {n_holdout} held out"
    notes = [
        counts
        + (
            f", {rows.n_missing_targets} left out for having no target."
            if rows.n_missing_targets
            else "."
        )
    ]
    if is_retrained:
        notes.append(
            f"The score is that of trial networks, with {n_holdout} held out. The model then "
            "learned from all the rows."
        )
    if n_holdout and rows.date_column is not None:
        notes.append(f"The rows are in order of {rows.date_column!r}, so the latest were held out.")
    if n_duplicates := len(rows.groups) - len(np.unique(rows.groups)):
        notes.append(
            f"{n_duplicates} rows repeat another's inputs, and stayed on its side of each split."
        )
    return notes


def _describe_networks(trainer: EnsembleTrainer, members: list[Member]) -> list[str]:
    recipe, first_member = trainer.recipe, members[0]
    shape = "-".join(map(str, trainer.layer_sizes))
    batch_size = min(trainer.plan.batch_size, first_member.n_training)
    notes = [
        f"Networks: the mean of {len(members)}, each {shape}, {recipe.activation}, batch size "
        f"{batch_size}, seed {recipe.seed}."
    ]
    for schedule, count in Counter(member.schedule for member in members).items():
        notes.append(
            f"{count} of them on the {schedule.name} schedule: dropout {schedule.dropout:g}, and "
            f"AdamW from lr {schedule.lr:g} and weight decay {schedule.weight_decay:g}."
        )
    epoch_range = _format_range([member.history.epochs for member in members])
    best_epoch_range = _format_range([member.history.best_epoch or 0 for member in members])
    return [*notes, f"Ran {epoch_range} epochs, and kept epoch {best_epoch_range}."]


def _format_range(counts: list[int]) -> str:
    return f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else str(counts[0])
