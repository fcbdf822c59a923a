"""The argument of a driver's `solve`: the data directory, the seeds and the worker pool."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from bprop.trainers import sweep

from .results import Fit, Runs, Settings, Split

type Train = Callable[..., Fit]  # called as train(split, seed, **settings)
type SplitSource = Split | Callable[[int], Split]  # one split, or a function of the seed
type Grid = Mapping[str, Sequence[object]] | Sequence[Settings]


@dataclass(frozen=True)
class Experiment:
    """The options of one `bprop homework` command, and methods that train once per seed.

    Attributes:
        data: The data directory, or None for the default locations.
        modules: A student's file, whose classes replace the built-in modules.
        seeds: The seeds over which every run is repeated.
        executor: The pool that runs the training jobs.
    """

    data: Path | None = None
    modules: Path | None = None
    seeds: range = range(5)
    executor: Executor | None = None

    def sweep(self, train: Train, rows: SplitSource, grid: Grid) -> list[Runs]:
        """Call `train(split, seed, **settings)` for each seed and each combination in `grid`.

        `rows` is the split, or a function that returns the split for a seed.
        """

        def run_trial(seed: int, **settings: object) -> Fit:
            return train(rows if isinstance(rows, Split) else rows(seed), seed, **settings)

        trials = sweep(run_trial, grid, self.seeds, executor=self.executor)
        if errors := [error for trial in trials for error in trial.errors]:
            raise errors[0]  # every mean in the report must include all seeds
        return [Runs(trial.settings, trial.values) for trial in trials]

    def repeat(self, train: Train, rows: SplitSource, **settings: object) -> Runs:
        """Call `train` for each seed, as `sweep` does, with one combination of `settings`."""
        return self.sweep(train, rows, [settings])[0]
