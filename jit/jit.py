"""The JIT: guard, run eagerly, trace, compile, verify, cache, and audit."""

import copy
import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._common.collector import pause_garbage_collection
from .._common.locks import get_lock
from .._common.warning import warn_caller
from ..engine import Unreplayable
from ..modules.snapshot import Snapshot
from ..modules.state import Array
from .guard_set import GuardSet
from .invocation import Invocation
from .traceable import Traceable
from .tracing import FunctionTracer, build_guards
from .verification import find_mismatch, run_on_clone

_MAX_KEYS = 32
_RETRY_CALL_COUNT = 2000  # eager calls after a fallback, before compiling is tried again
# The audit interval, as a multiple of an audit's duration. The interval doubles after each audit.
_MIN_AUDIT_INTERVAL, _MAX_AUDIT_INTERVAL = 50, 400
_WARM_UP_REASON = "the call count for these input shapes is below the compile threshold"


@dataclass
class CacheEntry:
    """A compiled function, which is valid for as long as `guards` hold."""

    tracer: FunctionTracer
    guards: GuardSet
    executable: Any
    audit_time: float = 0.0  # the `time.monotonic` deadline of the next audit
    audit_interval: int = _MIN_AUDIT_INTERVAL

    def schedule_audit(self, seconds: float) -> None:
        """Schedule the next audit, after a comparison with numpy that took `seconds`."""
        self.audit_time = time.monotonic() + self.audit_interval * seconds
        self.audit_interval = min(2 * self.audit_interval, _MAX_AUDIT_INTERVAL)


@dataclass
class _EagerState:
    """The fallback reason and the hotness counter of a key that has no cache entry."""

    reason: str = _WARM_UP_REASON
    hotness: float = 0.0
    is_fallback: bool = False
    may_retry: bool = True  # a first call may differ from later calls by lazy initialisation


@dataclass
class Jit:
    """Replaces calls of a `Traceable` by machine code, wherever that gives the same results.

    The caller identifies the shapes of a call by a key. The caller tries `run_compiled`, then
    `run_eager` if the result is None. A key is compiled after `threshold` eager calls,
    except that the first `immediate_count` compilations are immediate.
    """

    threshold: float
    immediate_count: float = 0
    #: Why the latest call ran in numpy and was not compiled, or "" if it was compiled.
    fallback_reason: str = _WARM_UP_REASON
    #: Whether `fallback_reason` is caused by the function rather than by the call count.
    is_fallback: bool = False
    _cache: dict[Hashable, CacheEntry] = field(default_factory=dict)
    _eager_states: dict[Hashable, _EagerState] = field(default_factory=dict)
    _audit_failure: str = ""  # set by a failed audit, which disables further compilation

    def get_entry(self, key: Hashable) -> CacheEntry | None:
        """Return the entry for `key` if its guards hold; otherwise evict the entry."""
        entry = self._cache.get(key)
        if entry is None or entry.guards.is_valid():
            return entry
        self._cache.pop(key, None)
        paths = [guard.path for guard in entry.guards.find_failures() if guard.path]
        change = f"`{paths[0]}`" if paths else "a setting"
        reason = (
            f"{change} changed, so the function is compiled again after {self.threshold:g} calls"
        )
        self._eager_states[key] = _EagerState(reason)
        return None

    def run_compiled(
        self,
        key: Hashable,
        inputs: Sequence[Array],
        learning_rate: float = 0.0,
        rng: np.random.Generator | None = None,
    ) -> list[Any] | None:
        """Return the outputs; or None, with nothing modified, if the call must run eagerly."""
        entry = self.get_entry(key)
        if entry is None:
            return None
        is_audit_due = time.monotonic() >= entry.audit_time
        if is_audit_due and not self.audit(entry, Invocation(inputs, learning_rate, rng)):
            return None
        self.fallback_reason = ""
        return entry.executable(inputs, learning_rate, rng)

    def run_eager(
        self,
        key: Hashable,
        function: Traceable,
        call: Invocation,
        weight: float = 1,
        start: Snapshot | None = None,
    ) -> list[Array]:
        """Run `function` in numpy and return its outputs. Compile `function` if `key` is hot.

        The call counts as `weight` calls; 0 disables compilation, and infinity forces it. `start`
        is a snapshot of the function's arrays, if the caller has one.
        """
        with get_lock(function.roots[0]):
            state = self._eager_states.setdefault(key, _EagerState())
            has_failed_check = key in self._cache
            guards = self._build_guards(function, state) if self._is_due(key, weight) else None
            if guards is None:
                outputs = function(call.inputs, call.learning_rate, call.rng)
            else:
                values = start.values if start else [a.copy() for a in function.list_arrays()]
                repeated_call = replace(call, rng=copy.deepcopy(call.rng))
                start_time = time.monotonic()
                outputs = function(call.inputs, call.learning_rate, call.rng)
                seconds = time.monotonic() - start_time
                self._compile(key, function, guards, repeated_call, values, outputs, seconds)
            is_eager = key not in self._cache
            self.is_fallback = is_eager and (state.is_fallback or bool(self._audit_failure))
            self.fallback_reason = self._audit_failure or state.reason if is_eager else ""
            if has_failed_check and weight:
                self.fallback_reason = "the compiled call failed a range or finiteness check"
            for table in self._cache, self._eager_states:
                for oldest_key in list(table)[:-_MAX_KEYS]:
                    table.pop(oldest_key, None)
        return outputs

    def audit(self, entry: CacheEntry, call: Invocation) -> bool:
        """Compare compiled and eager results for `call`. On a mismatch, fall back and warn."""
        start_time, tracer = time.monotonic(), entry.tracer
        with get_lock(tracer.function.roots[0]):
            start = [array.copy() for array in tracer.function.list_arrays()]
            actual = replace(call, rng=copy.deepcopy(call.rng)).evaluate(entry.executable, start)
            if actual is None:  # the caller repeats this call in numpy
                return True
            try:
                expected, modified = run_on_clone(tracer, call, start, tracer.function.dtype)
                mismatch = modified[0] if modified else ""
                mismatch = mismatch or find_mismatch(tracer, call, start, expected, actual)
            except Exception as error:
                mismatch = f"numpy raised {type(error).__name__}: {error}"
        entry.schedule_audit(time.monotonic() - start_time)
        if mismatch:
            self._cache.clear()
            self._audit_failure = (
                f"an audit found that the compiled code no longer agrees with numpy ({mismatch})"
            )
            self.fallback_reason = self._audit_failure
            warn_caller(
                f"{self._audit_failure}; falling back to numpy; results computed since the last "
                "code change may be incorrect"
            )
        return not mismatch

    def clear_cache(self) -> None:
        """Discard all compiled code."""
        self._cache.clear()

    def clear_fallbacks(self) -> None:
        """Clear the recorded fallbacks, so that compilation is retried for those keys."""
        self._eager_states.clear()

    def _is_due(self, key: Hashable, weight: float) -> bool:
        state = self._eager_states[key]
        if key in self._cache or self._audit_failure or not weight:
            return False
        is_immediate = (self.immediate_count > 0 or weight == math.inf) and not state.is_fallback
        is_hot = state.hotness >= self.threshold
        state.hotness += 1 if state.is_fallback else weight
        return is_immediate or is_hot

    def _build_guards(self, function: Traceable, state: _EagerState) -> GuardSet | None:
        try:
            guards = build_guards(function)
        except Unreplayable as reason:
            self._fall_back(state, str(reason))
            return None
        function.variables = [v for v in function.variables if guards.can_reach(v)]
        return guards

    def _compile(
        self,
        key: Hashable,
        function: Traceable,
        guards: GuardSet,
        call: Invocation,
        start: Sequence[Array],
        outputs: list[Array],
        eager_seconds: float,
    ) -> None:
        """Compile and verify a call that has just run eagerly from the values `start`."""
        state, is_mutating = self._eager_states[key], not guards.is_valid()
        if not all(np.isfinite(a).all() for a in (*outputs, *function.list_finite_arrays())):
            return  # no reference result for verification
        try:
            function.validate_eager_call()
            with pause_garbage_collection():
                tracer = FunctionTracer(function, guards)
                executable = call.compile(tracer)
            function.states.clear()  # free the eager states' memory for the workspace
            verification_start = time.monotonic()
            expected = [*outputs, *tracer.scratch.read_outputs(), *function.list_arrays()]
            actual = replace(call, rng=copy.deepcopy(call.rng)).evaluate(executable, start)
            if actual is None:
                raise Unreplayable("the compiled call failed a range or finiteness check")
            if mismatch := find_mismatch(tracer, call, start, expected, actual):
                raise Unreplayable(f"a compiled call differed from numpy's in {mismatch}")
        except Unreplayable as reason:
            if is_mutating and state.may_retry:
                state.reason, state.may_retry = str(reason), False
            else:
                self._fall_back(state, str(reason))
            return
        self.immediate_count -= 1
        scratch_keys, setup_guards = tracer.scratch.attributes, function.list_setup_guards()
        guards.replace_guards(
            [], [g for g in setup_guards if not (g.slot and g.slot.key in scratch_keys)]
        )
        entry = CacheEntry(tracer, guards, executable)
        entry.schedule_audit(eager_seconds + time.monotonic() - verification_start)
        self._cache[key] = entry

    def _fall_back(self, state: _EagerState, reason: str) -> None:
        state.reason, state.is_fallback = reason, True
        state.hotness = self.threshold - _RETRY_CALL_COUNT
