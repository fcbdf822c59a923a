"""Infer the arguments of a backward pass from the names of its parameters."""

import contextlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .arguments import Arguments
from .common import Function
from .names import (
    get_callable_name,
    get_positional_parameters,
    is_cache_name,
    is_data_name,
    is_learning_rate_name,
    is_possible_target_name,
    is_upstream_name,
)
from .numpy_code import ForwardPass

LEARNING_RATE = 0.25  # passed to a backward pass that has a learning-rate parameter


@dataclass(frozen=True)
class BackwardSlot:
    """The value to pass for one parameter of a backward pass."""

    kind: Literal["upstream", "input", "keyword", "output", "cache", "rate", "default"]
    key: Any = None  # the input index, the keyword, or the default value


class _NonArrayTuple(tuple[object, ...]):
    """A tuple that raises if it is used as an array."""

    __array__ = __mul__ = __rmul__ = __add__ = None  # pyright: ignore[reportAssignmentType]


class BackwardSignature:
    """A slot for each positional parameter of a backward pass."""

    def __init__(self, slots: list[BackwardSlot]) -> None:
        self.slots = slots
        # The number of outputs that have an upstream gradient; None means all outputs.
        self.output_count: int | None = None

    def select_outputs(self, backward: Function, run: ForwardPass) -> list[str]:
        """Detect whether `backward` takes gradients for the leading outputs only. Return notes."""
        output, count = run.output, max(self.count("upstream"), 1)
        if not isinstance(output, tuple) or count >= len(output):
            return []
        if self.count("upstream") == 1:
            with contextlib.suppress(Exception):
                self.call(backward, run, _NonArrayTuple(output))
                return []  # backward takes all upstream gradients as one tuple
        self.output_count = count
        return [f"backward takes a gradient for only the first {count} of {len(output)} outputs"]

    def filter_outputs(self, output: Any) -> object:
        """Return the outputs that receive an upstream gradient."""
        if self.output_count is None:
            return output
        return output[0] if self.output_count == 1 else output[: self.output_count]

    def count(self, kind: str) -> int:
        return sum(slot.kind == kind for slot in self.slots)

    def call(
        self, backward: Function, run: ForwardPass, upstream: Any, **keywords: object
    ) -> object:
        """Call `backward`. With several upstream slots, each receives one item of `upstream`."""
        upstream_parts = list(upstream) if self.count("upstream") > 1 else [upstream]
        arguments = []
        for slot in self.slots:
            match slot.kind:
                case "upstream":
                    arguments.append(upstream_parts.pop(0))
                case "input":
                    arguments.append(run.inputs[slot.key])
                case "keyword":
                    arguments.append(run.keywords[slot.key])
                case "output":
                    arguments.append(run.output)
                case "cache":
                    arguments.append(run.cache)
                case "rate":
                    arguments.append(LEARNING_RATE)
                case "default":
                    arguments.append(slot.key)
        return backward(*arguments, **keywords)


def make_derivative_signature(count: int) -> BackwardSignature:
    """Return the signature of a derivative, which takes the same inputs as the forward pass."""
    return BackwardSignature([BackwardSlot("input", n) for n in range(count)])


def read_signature(
    backward: Function, arguments: Arguments, run: ForwardPass, has_cache: bool
) -> BackwardSignature:
    """Infer the signature of `backward`. The cache is last, unless a name identifies it."""
    inputs, keywords = arguments.names[: len(run.inputs)], run.keywords
    output_count = len(run.output) if isinstance(run.output, tuple | list) else 1
    parameters = get_positional_parameters(backward)
    if parameters is None:
        return BackwardSignature([BackwardSlot("upstream"), *[BackwardSlot("cache")] * has_cache])
    required = [
        p.name for p in parameters if p.default is p.empty and not is_learning_rate_name(p.name)
    ]
    cache_name = (
        next(filter(is_cache_name, required), required[-1]) if has_cache and required else ""
    )
    slots: list[BackwardSlot] = []
    for parameter in parameters:
        upstream_count = sum(slot.kind == "upstream" for slot in slots)
        if parameter.name == cache_name:
            slots.append(BackwardSlot("cache"))
        else:
            slots.append(
                _classify_parameter(
                    parameter, inputs, keywords, needs_upstream=upstream_count < output_count
                )
            )
    signature = BackwardSignature(slots)

    # The backward pass of a loss often takes the forward inputs again, possibly renamed.
    upstream_names = [
        p.name for p, slot in zip(parameters, slots, strict=True) if slot.kind == "upstream"
    ]
    has_target = any(is_data_name(name) or is_possible_target_name(name) for name in required)
    is_like_forward = len(required) == len(inputs) > 1 and not any(
        map(is_upstream_name, upstream_names)
    )
    if upstream_names and is_like_forward and has_target and not has_cache:
        return make_derivative_signature(len(inputs))
    if len(upstream_names) > output_count:
        raise TypeError(
            f"cannot infer the arguments {', '.join(upstream_names)} of "
            f"{get_callable_name(backward)}, because the forward pass has {output_count} "
            "output(s); give each extra parameter a default, or the name of an input of the "
            "forward pass"
        )
    return signature


def _classify_parameter(
    parameter: inspect.Parameter,
    inputs: list[str],
    keywords: Mapping[str, object],
    needs_upstream: bool,
) -> BackwardSlot:
    name, default = parameter.name, parameter.default
    if name in inputs:
        return BackwardSlot("input", inputs.index(name))
    if name in keywords:
        return BackwardSlot("keyword", name)
    if is_learning_rate_name(name) and (default is parameter.empty or name != "alpha"):
        return BackwardSlot("rate")
    if default is parameter.empty or (needs_upstream and not isinstance(default, bool | str)):
        return BackwardSlot("upstream")
    return BackwardSlot("default", default)
