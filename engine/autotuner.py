"""Autotuning of the steps per call and of the thread count. Neither affects any result.

Worker threads help only while they have idle cores that share a cache, which varies over time. The
faster thread count is used, and the other one is periodically measured again.
"""

_CYCLES_PER_CALL = 1.5e8  # Python handles KeyboardInterrupt only between calls
_CYCLES_PER_TRIAL = 6e6
_TRIAL_INTERVAL = 25  # time between trials, as a multiple of a trial's duration
_ALWAYS_PARALLEL_CYCLES = 200_000  # threads are always faster above this cost per parallel call


class ThreadAutotuner:
    """Chooses between one thread and all threads, from the measured time per step."""

    def __init__(self, cycles_per_step: float, parallel_call_count: int, thread_limit: int) -> None:
        self._cycles_per_step = cycles_per_step
        self._trial_steps = max(1, _CYCLES_PER_TRIAL / cycles_per_step)
        self._steps_since_trial, self._is_warm = 0, False
        self.thread_count = thread_limit
        self._seconds_per_step = {self.thread_count: 0.0}  # by thread count; 0 until measured
        if cycles_per_step < _ALWAYS_PARALLEL_CYCLES * parallel_call_count:
            self._seconds_per_step[1] = 0.0

    def plan_next_call(self) -> float:
        """Choose `thread_count` for the next call, and return its number of steps."""
        fastest_first = sorted(self._seconds_per_step, key=self._seconds_per_step.__getitem__)
        self.thread_count = fastest_first[0]
        if self._steps_since_trial > _TRIAL_INTERVAL * self._trial_steps:
            self.thread_count, self._steps_since_trial = fastest_first[-1], 0
        is_untried = not self._seconds_per_step[self.thread_count]
        is_trial = len(fastest_first) > 1 and (is_untried or not self._steps_since_trial)
        return self._trial_steps if is_trial else _CYCLES_PER_CALL / self._cycles_per_step

    def record_call(self, steps: int, seconds: float) -> None:
        """Record a call's duration. The first call is ignored, since page faults slow it."""
        self._seconds_per_step[self.thread_count] = seconds / steps if self._is_warm else 0.0
        self._steps_since_trial += steps
        self._is_warm = True
