"""Record each module call of one pass as a tree, with its output and its output's gradient."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...modules import Module, State
from ...modules.attributes import find_members
from ...modules.state import Array

_VISIBLE_ITERATIONS = 2  # the number of calls displayed at each end of a long loop


@dataclass(eq=False)
class TracedState:
    """A state or a parameter in a `PassTrace`.

    Attributes:
        name: The path of the parameter, or of the module that wrote the state.
        x: The value.
        dx: The gradient of the energy with respect to `x`, with the shape of `x`.
        notes: Descriptions of numerical problems, such as NaN or a vanishing gradient.
    """

    name: str
    x: Array
    dx: Array
    notes: list[str] = field(default_factory=list)


@dataclass(eq=False)
class ModuleCall:
    """One `fprop` call. A container whose last child wrote its output shares that `result`."""

    module: Module
    inputs: tuple[State, ...]
    out: State
    first_input: Array  # a copy of inputs[0].x, taken when fprop returned
    children: list[ModuleCall] = field(default_factory=list)
    result: TracedState = field(init=False)

    @property
    def has_distinct_result(self) -> bool:
        return not self.children or self.children[-1].result is not self.result

    def iter_calls(self) -> Iterator[ModuleCall]:
        """Yield this call and its descendants in post-order."""
        for child in self.children:
            yield from child.iter_calls()
        yield self

    def get_visible_children(self) -> list[ModuleCall | int]:
        """Return the children, with the middle iterations of a long loop replaced by a count."""
        calls_by_module = collections.defaultdict(list)
        for child in self.children:
            calls_by_module[id(child.module)].append(child)
        hidden = set()
        for calls in calls_by_module.values():
            if len(calls) > 2 * _VISIBLE_ITERATIONS + 1 and "#" in calls[0].result.name:
                middle = calls[_VISIBLE_ITERATIONS:-_VISIBLE_ITERATIONS]
                hidden.update(call for call in middle if not call.contains_first_non_finite())
        visible: list[ModuleCall | int] = []
        for child in self.children:
            if child not in hidden:
                visible.append(child)
            elif isinstance(visible[-1], int):
                visible[-1] += 1
            else:
                visible.append(1)
        return visible

    def contains_first_non_finite(self) -> bool:
        notes = (note for call in self.iter_calls() for note in call.result.notes)
        return any("starts here" in note for note in notes)


class Recorder:
    """A recorder that hooks `fprop` and `bprop` of the copied `modules` until `remove_hooks`."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self.root_calls: list[ModuleCall] = []
        self.backward_order: list[TracedState] = []
        self._call_stack: list[ModuleCall] = []
        self._awaiting_bprop = collections.defaultdict(list)
        self._modules = list(modules)
        for module in self._modules:
            for name, hook in ("fprop", self._record_fprop), ("bprop", self._record_bprop):
                method = functools.partial(hook, module)
                vars(module)[name] = functools.wraps(getattr(module, name))(method)

    def remove_hooks(self) -> None:
        for module in self._modules:
            for name in "fprop", "bprop":
                vars(module).pop(name, None)

    def _record_fprop(self, module: Module, *states: State, **keyword_states: State) -> None:
        *inputs, out = *states, *keyword_states.values()
        call = ModuleCall(module, tuple(inputs), out, np.empty(0))
        (self._call_stack[-1].children if self._call_stack else self.root_calls).append(call)
        self._call_stack.append(call)
        type(module).fprop(module, *states, **keyword_states)
        self._call_stack.pop()

        call.first_input = inputs[0].x.copy()
        last = call.children[-1] if call.children else None
        if last and last.out is out and np.array_equal(last.result.x, out.x, equal_nan=True):
            call.result = last.result
        else:
            call.result = TracedState("", out.x.copy(), np.zeros_like(out.x))
        self._awaiting_bprop[id(module), out].append(call)

    def _record_bprop(self, module: Module, *states: State, **keyword_states: State) -> None:
        out = (*states, *keyword_states.values())[-1]
        if pending_calls := self._awaiting_bprop[id(module), out]:
            result = pending_calls.pop().result
            result.dx = out.dx.copy()
            self.backward_order.append(result)
        type(module).bprop(module, *states, **keyword_states)


def assign_result_names(call: ModuleCall, path: str) -> None:
    """Name each result after its module's path. A loop's calls are numbered, as in "cell #3"."""
    if call.has_distinct_result:
        call.result.name = path or "output"
    paths_by_module = collections.defaultdict(list)
    for name, module in find_members(call.module, (Module,)):
        paths_by_module[id(module)].append(name)
    for name, module in call.module.named_modules().items():
        paths_by_module.setdefault(id(module), [name])
    call_counts = collections.Counter(id(child.module) for child in call.children)
    call_indices: collections.Counter[int] = collections.Counter()
    for child in call.children:
        key = id(child.module)
        paths = paths_by_module[key] or [type(child.module).__name__]
        name = _format_call_name(paths, call_indices[key], call_counts[key])
        call_indices[key] += 1
        assign_result_names(child, f"{path}.{name}" if path else name)


def _format_call_name(paths: Sequence[str], call_index: int, call_count: int) -> str:
    """A module listed twice in a `Sequential` has a path per call; a loop body has one path."""
    return paths[call_index] if call_count <= len(paths) else f"{paths[0]} #{call_index + 1}"
