"""Run a function for every combination of settings and seeds, in parallel."""

import contextlib
import itertools
import math
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._common.imports import import_eagerly
from .._common.threads import THREAD_VARIABLES, get_cpu_count, one_thread
from ..modules.module import count

type Settings = Mapping[str, Any]
type Grid = Mapping[str, Iterable[Any]] | Sequence[Settings]
type Metric = Callable[[Any], float]


@dataclass(frozen=True)
class Outcome:
    """The result of one run of a `sweep`.

    Attributes:
        seed: The run's seed.
        value: The function's return value, or None if it raised an exception.
        error: The exception that the run raised, or None if it succeeded.
    """

    seed: int
    value: Any = None
    error: BaseException | None = None


@dataclass(frozen=True)
class Trial:
    """The runs of a `sweep` for one combination of settings.

    Attributes:
        settings: The keyword arguments of the runs, except `seed`.
        outcomes: One `Outcome` per seed, in the order of the seeds.
    """

    settings: Settings
    outcomes: tuple[Outcome, ...] = field(repr=False)

    @property
    def values(self) -> list[Any]:
        """The return values of the runs that succeeded."""
        return [outcome.value for outcome in self.outcomes if outcome.error is None]

    @property
    def errors(self) -> list[BaseException]:
        """The exceptions of the runs that failed."""
        return [outcome.error for outcome in self.outcomes if outcome.error is not None]

    def mean(self, metric: Metric = float) -> float:
        """Return the mean of `metric(value)` over the seeds.

        The result is NaN if any run failed, because a mean of the other runs would be biased.
        """
        if self.errors:
            return math.nan
        return float(np.mean([metric(value) for value in self.values]))

    def spread(self, metric: Metric = float) -> float:
        """Return the sample standard deviation of `metric(value)` over the seeds.

        The result is NaN if any run failed, or if there is only one seed.
        """
        if self.errors or len(self.values) < 2:
            return math.nan
        return float(np.std([metric(value) for value in self.values], ddof=1))


def best(trials: Iterable[Trial], metric: Metric = float) -> Trial:
    """Return the first trial with the lowest mean, among the trials with no failed run.

    Args:
        trials: The result of `sweep`.
        metric: Converts a run's return value to the number to minimise.

    Raises:
        ValueError: Every trial has a failed run or a NaN result.
    """
    valid_trials = [trial for trial in trials if not math.isnan(trial.mean(metric))]
    if not valid_trials:
        raise ValueError("every trial has a failed run or a NaN result; see Trial.errors")
    return min(valid_trials, key=lambda trial: trial.mean(metric))


def sweep(
    function: Callable[..., Any],
    grid: Grid | None = None,
    seeds: int | Iterable[int] = 1,
    *,
    executor: Executor | None = None,
) -> list[Trial]:
    """Call `function(seed=seed, **settings)` for every seed and every combination of settings.

    Each run uses one thread and its own copy of `function` and of the settings, so its result does
    not depend on the executor. If some runs raise an exception, `sweep` warns and keeps the other
    results. If all runs do, it raises the first exception.

    Args:
        function: Performs one run and returns its result.
        grid: A mapping from each setting's name to a list of its values, or a list of the
            combinations to run.
        seeds: The number of seeds, which count from 0, or the seeds themselves.
        executor: An executor of threads, processes or cluster workers. The default is a new
            `local_pool`. `InterpreterPoolExecutor` is rejected, because numpy cannot be imported
            in a subinterpreter.

    Returns:
        One `Trial` per combination of settings, in the order of `grid`.

    Examples:
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> with ThreadPoolExecutor(1) as pool:
        ...     trials = sweep(lambda seed, size: size + seed, {"size": [10, 20]}, 2, executor=pool)
        >>> [trial.values for trial in trials]
        [[10, 11], [20, 21]]
    """
    import cloudpickle  # unlike pickle, cloudpickle serialises lambdas and definitions in __main__

    # Python builds without subinterpreters lack this class.
    if isinstance(executor, getattr(futures, "InterpreterPoolExecutor", ())):
        raise ValueError(
            "executor is an InterpreterPoolExecutor, but numpy cannot be imported in a "
            "subinterpreter; omit executor to use a process pool, or pass a ThreadPoolExecutor"
        )
    combinations = _expand_grid(grid)
    seeds = list(seeds if isinstance(seeds, Iterable) else range(count("seeds", seeds)))
    if not combinations or not seeds:
        raise ValueError(
            f"the sweep is empty (grid={grid!r}, seeds={seeds}); "
            "pass at least one seed, and at least one value for every setting"
        )
    pickled_function = cloudpickle.dumps(function)
    jobs = [(cloudpickle.dumps(settings), seed) for settings in combinations for seed in seeds]
    with contextlib.ExitStack() as stack:
        if executor is not None:  # the executor's workers may be threads of this process
            stack.enter_context(_limit_to_one_thread())
        executor = executor or stack.enter_context(local_pool(most=len(jobs)))
        runs: list[Future[bytes]] = []
        # After Ctrl-C a local pool kills its workers, and loky raises on cancelled futures.
        if not type(executor).__module__.startswith("loky"):
            stack.callback(lambda: [run.cancel() for run in runs if not run.done()])
        runs.extend(executor.submit(_run_job, pickled_function, *job) for job in jobs)
        outcomes = [_get_outcome(run, seed) for run, (_, seed) in zip(runs, jobs, strict=True)]
    outcome_groups = itertools.batched(outcomes, len(seeds), strict=True)
    trials = list(map(Trial, combinations, outcome_groups, strict=True))

    failures = [(trial.settings, error) for trial in trials for error in trial.errors]
    if len(failures) == len(jobs):
        raise failures[0][1]
    if failures:
        first_failure = f"the first, with {failures[0][0]}, raised {failures[0][1]!r}"
        warnings.warn(f"{len(failures)} of {len(jobs)} runs failed; {first_failure}", stacklevel=2)
    return trials


@contextlib.contextmanager
def local_pool(most: int | None = None) -> Iterator[Executor]:
    """Create a pool with one worker process per available CPU, as a context manager.

    Pass it to several calls of `sweep` to start the workers only once. Unlike the workers of
    `ProcessPoolExecutor`, these do not run the calling script again.

    Args:
        most: The maximum number of workers.
    """
    loky = import_eagerly("loky")  # its imports register the picklers that its workers need

    max_workers = math.inf if most is None else count("most", most)
    # loky's count also respects LOKY_MAX_CPU_COUNT and Windows's limit on the size of a pool.
    worker_count = min(get_cpu_count(), loky.cpu_count(), max_workers)
    pool = loky.ProcessPoolExecutor(
        worker_count, initializer=_detach_from_terminal, env=dict.fromkeys(THREAD_VARIABLES, "1")
    )
    try:
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()


def _detach_from_terminal() -> None:
    """Make a worker ignore SIGINT and disable its progress bars; the parent handles both."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stderr.isatty = lambda: False


def _expand_grid(grid: Grid | None) -> list[Settings]:
    if isinstance(grid, Mapping):
        for name, values in grid.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise ValueError(f"grid[{name!r}] must be a list of values, such as [{values!r}]")
        grid = [dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values())]
    combinations: list[Settings] = [{}] if grid is None else [dict(settings) for settings in grid]
    if any("seed" in settings for settings in combinations):
        raise ValueError('grid cannot contain the setting "seed"; pass seeds= instead')
    return combinations


def _run_job(pickled_function: bytes, pickled_settings: bytes, seed: int) -> bytes:
    """Perform one run in a worker, and return its pickled `Outcome`."""
    import cloudpickle

    try:
        function = pickle.loads(pickled_function)
        settings = pickle.loads(pickled_settings)
        with _limit_to_one_thread():
            return cloudpickle.dumps(Outcome(seed, function(seed=seed, **settings)))
    except Exception as error:
        error.add_note(f"In the run with seed {seed}:\n{traceback.format_exc()}")
        return cloudpickle.dumps(Outcome(seed, error=error))


def _limit_to_one_thread() -> contextlib.AbstractContextManager[Any]:
    # SciPy has its own BLAS, which must be loaded before the limit is set.
    import_eagerly("scipy.linalg")
    return one_thread


def _get_outcome(future: Future[bytes], seed: int) -> Outcome:
    try:
        return pickle.loads(future.result())
    except Exception as error:  # the worker was killed, or the result cannot be pickled
        return Outcome(seed, error=error)
