"""The contract of `fprop` and `bprop`, enforced by wrappers so that the methods stay mathematics.

`Module` applies `wrap_forward` and `wrap_backward` to the methods of each subclass.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from .._common.savable import Savable
from .._common.signatures import get_signature
from .attributes import summarise_attributes
from .state import Call, Saved, Shape, State

type Method = Callable[..., None]
type States = tuple[State, ...]


class ModuleError(ValueError):
    """A module's input or output violates the module contract. The message names the module."""


class ModuleIndexError(ModuleError, IndexError):
    """A module used an index that is out of range."""


_WRAPPED_ERROR_TYPES = {ValueError: ModuleError, IndexError: ModuleIndexError}


@dataclass(eq=False, slots=True)
class Usage(Savable):
    """A module's record of its `fprop` calls, which detects that one overwrote another's values.

    It is also the module's key in `out.calls`.
    """

    fprop_count: int = 0
    written_attribute: str = ""  # the name of an attribute that `fprop` has modified

    _saved_fields = ("fprop_count", "written_attribute")
    _legacy_fields = (("fprop_count", "count"), ("written_attribute", "keeps_on_self"))


class CheckedModule(Protocol):
    """The part of `Module` that the wrappers use."""

    _usage: Usage

    def check_shapes(self, *shapes: Shape) -> None: ...


def wrap_forward(method: Method) -> Method:
    """Wrap an `fprop`, to propagate the mode and to validate each call on new input shapes."""

    @functools.wraps(method)
    def fprop(self: CheckedModule, *states: State, **named: State) -> None:
        if named:
            states = get_signature(method).bind(self, *states, **named).args[1:]
        call = _find_previous_call(self, "fprop", states)
        inp, out = states[0], states[-1]
        if out.mode is not inp.mode:
            out.enter(inp.mode)
        self._usage.fprop_count += 1
        if call is None:
            _run_first_fprop(method, self, states)
        else:
            call.fprop_index = self._usage.fprop_count
            _run_method(method, "fprop", self, states, call)

    return fprop


def wrap_backward(method: Method, name: str, gradient_name: str) -> Method:
    """Wrap a `bprop` (`gradient_name` is "dx") or a `bbprop` ("ddx"), to require an `fprop`."""

    @functools.wraps(method)
    def bprop(self: CheckedModule, *states: State, **named: State) -> None:
        if named:
            states = get_signature(method).bind(self, *states, **named).args[1:]
        call, out, usage = _find_previous_call(self, name, states), states[-1], self._usage
        if call is None:
            raise ModuleError(
                f"{self:short}.{name} was called before fprop; fprop the same states first"
            )
        if out._dx is None and out._ddx is None:
            raise ModuleError(
                f"{self:short}.{name} needs out.{gradient_name}; assign that gradient, or "
                f"{name} the next module, first"
            )
        if usage.written_attribute and call.fprop_index != usage.fprop_count:
            raise ModuleError(
                f"{self:short} is used twice, but its fprop stores `{usage.written_attribute}` "
                f"outside its states, so the later call overwrote the value that {name} reads; "
                "store the value in out.saved, or use two instances"
            )
        if len(states) == 2 or len(set(states)) == len(states):
            _run_method(method, name, self, states, call)
            return
        # A state that is passed as several inputs receives the sum of their gradients.
        inputs = states[:-1]
        aliases = [_create_alias(state) for state in inputs]
        _run_method(method, name, self, (*aliases, out), call)
        for state in dict.fromkeys(inputs):
            pairs = zip(aliases, inputs, strict=True)
            first, *rest = (getattr(alias, gradient_name) for alias, inp in pairs if inp is state)
            setattr(state, gradient_name, sum(rest, first))

    return bprop


def _find_previous_call(module: CheckedModule, name: str, states: States) -> Call | None:
    """Return the record of `module`'s `fprop` into this output, if the input shapes match."""
    try:
        if len(states) == 2 and states[0] is not states[1]:  # fast path for one input
            shapes = [states[0].x.shape]
        elif len(states) > 2 and states[-1] not in states[:-1]:
            shapes = [state.x.shape for state in states[:-1]]
        else:
            raise ValueError
        call = states[-1].calls.get(module._usage)
    except AttributeError, ValueError:
        raise _create_argument_error(module, name, states) from None
    return call if call is not None and call.input_shapes == shapes else None


def _run_first_fprop(method: Method, module: CheckedModule, states: States) -> None:
    """Run an `fprop` into a new output state, or on new input shapes, with full validation."""
    *inputs, out = states
    shapes, usage = [state.x.shape for state in inputs], module._usage
    out.calls.pop(usage, None)
    module.check_shapes(*shapes)
    call, summaries = Call(shapes, Saved(), usage.fprop_count), summarise_attributes(module)
    out.calls[usage] = call  # a nested `super().fprop` must find this record, to share `saved`
    try:
        _run_method(method, "fprop", module, states, call)
    finally:
        out.calls.pop(usage, None)
    for name, summary in summarise_attributes(module).items():
        if name not in summaries or summaries[name] != summary:
            usage.written_attribute = name
    if out._x is None:
        raise ModuleError(f"{module:short}.fprop did not assign out.x; assign the output to out.x")
    if len(out.x) not in [shape[0] for shape in shapes]:
        raise ModuleError(
            f"{module:short}.fprop got shape {_format_shapes(shapes)} and wrote an out.x of shape "
            f"{out.x.shape}; the output needs one row per sample (a sum over features needs "
            "keepdims=True)"
        )
    out.calls[usage] = call


def _run_method(
    method: Method, name: str, module: CheckedModule, states: States, call: Call
) -> None:
    """Run `method` with `call.saved` as `out.saved`, and add the module's name to numpy errors."""
    out = states[-1]
    outer_saved = out.saved
    out.saved = call.saved
    try:
        method(module, *states)
    except (ValueError, IndexError) as error:
        if type(error) not in _WRAPPED_ERROR_TYPES:
            raise
        message = f"{module:short}.{name}, on shape {_format_shapes(call.input_shapes)}: {error}"
        raise _WRAPPED_ERROR_TYPES[type(error)](message) from error
    finally:
        call.saved = out.saved
        if outer_saved is not None:
            out.saved = outer_saved


def _create_alias(state: State) -> State:
    """Return a state that shares `state.x`, but has separate gradients."""
    alias = State()
    alias._x = state._x
    alias.mode = state.mode
    alias.wants_dx = state.wants_dx
    return alias


def _create_argument_error(module: CheckedModule, name: str, states: States) -> Exception:
    prefix = f"{module:short}.{name}"
    if len(states) < 2 or not all(isinstance(state, State) for state in states):
        types = ", ".join(type(state).__name__ for state in states)
        return TypeError(f"{prefix} takes States, the inputs and then the output, not ({types})")
    if states[-1] in states[:-1]:
        return ModuleError(f"{prefix} cannot overwrite its own input; pass a new State() as out")
    return ModuleError(
        f"{prefix} got an empty input; assign state.x, or pass the state to fprop, first"
    )


def _format_shapes(shapes: list[Shape]) -> str:
    return " and ".join(map(str, shapes))
