"""The sequence of passes that rewrite the IR."""

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..graph import Trace
from ..verifier import verify_trace
from . import lookahead
from .layout import Layout, choose_layout
from .rollback import add_rollback
from .simplify import simplify_trace
from .transposes import insert_transposes

#: The functions of a program. "full" and "last" are the steps for a full batch and for the short
#: last batch of an epoch. "before" and "after" enclose a block of lookahead.py. In a single-step
#: program, "after" commits the updates, and "rollback" reverts them.
type Section = Literal["full", "last", "before", "after", "rollback"]


class CompileOptions(NamedTuple):
    """The execution mode of a program."""

    is_single_step: bool = False  # one step per call, on variables in the caller's arrays
    is_last_batch_rare: bool = False  # whether the short last batch is a small fraction of an epoch
    table_count: int = 0


class OptimisedTraces(NamedTuple):
    """The result of the passes."""

    traces: dict[Section, Trace]
    frequencies: dict[Section, float]  # estimated executions per step
    layout: Layout


def run_passes(inputs: Sequence[Trace], options: CompileOptions, lanes: int) -> OptimisedTraces:
    """Optimise the trace of a full batch and, if there is a second input, of a short last batch."""
    traces: dict[Section, Trace] = dict(zip(("full", "last"), inputs, strict=False))
    _verify_traces(traces, "tracing")

    may_look_ahead = len(traces) == 1 and not options.is_single_step
    if may_look_ahead and (block := lookahead.apply_lookahead(traces["full"], lanes)):
        traces["full"], traces["before"], traces["after"] = block
        _verify_traces(traces, "apply_lookahead")

    traces = {section: simplify_trace(trace) for section, trace in traces.items()}
    _verify_traces(traces, "simplify_trace")

    if options.is_single_step and traces["full"].finite_variables:
        traces["full"], traces["rollback"] = add_rollback(traces["full"])
        _verify_traces(traces, "add_rollback")

    frequencies: dict[Section, float] = {
        section: _estimate_frequency(section, options) for section in traces
    }
    weighted_traces = [(trace, frequencies[section]) for section, trace in traces.items()]
    layout = choose_layout(weighted_traces, lanes, has_external_variables=options.is_single_step)
    traces = {section: insert_transposes(trace, layout) for section, trace in traces.items()}
    _verify_traces(traces, "insert_transposes")
    return OptimisedTraces(traces, frequencies, layout)


def _estimate_frequency(section: Section, options: CompileOptions) -> float:
    match section:
        case "before" | "after":
            return 1 / lookahead.BLOCK_LENGTH
        case "last" if options.is_last_batch_rare:
            return 0.1
        case "rollback":
            return 1e-6
        case _:
            return 1


def _verify_traces(traces: dict[Section, Trace], pass_name: str) -> None:
    if os.environ.get("BPROP_VERIFY_IR") == "1":
        for trace in traces.values():
            verify_trace(trace, pass_name)
