"""Adapters for a function with its backward pass or derivative, and for a pair with a cache."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..._common.signatures import get_signature
from ...modules.state import Array, Seed
from ..numerical.function_under_test import Gradients
from ..report import Argument, Report
from .arguments import Arguments
from .common import Function, check_adapter
from .names import (
    get_callable_name,
    get_parameter_names,
    get_positional_parameters,
    is_output_name,
    is_upstream_name,
)
from .numpy_code import ForwardPass, NumpyAdapter
from .signatures import BackwardSignature, BackwardSlot, make_derivative_signature, read_signature


def check_function(
    f: Function,
    vjp: Function,
    /,
    *inputs: object,
    rng: Seed = 0,
    constants: Collection[Argument] = (),
    **keywords: object,
) -> Report:
    """Check a function against its hand-written backward pass.

    Inputs, outputs and gradients may be nested in containers or objects, and may be sparse or
    complex.

    Args:
        f: The forward function, called as `f(*inputs)`.
        vjp: The backward pass, called as `vjp(dy, *inputs)`, where `dy` has the structure of the
            output. It returns a gradient or None for each input. For an elementwise function or a
            loss, it may instead be the derivative, which takes only the inputs.
        *inputs: The point at which to check. The inputs are not modified.
        rng: A seed or a generator for the probes.
        constants: The indices or paths of the arrays that need no gradient.
        **keywords: Keyword arguments for `f`, and for `vjp` if it accepts them.

    Returns:
        The report of the check.

    Examples:
        >>> import numpy as np
        >>> check_function(np.sin, lambda dy, x: dy * np.cos(x), [0.5, -2.0]).verdict
        'pass'
        >>> check_function(np.cos, np.sin, [0.5, -2.0]).findings[0].kind
        'sign'
    """
    return check_adapter(FunctionAdapter(f, vjp, inputs, keywords), rng, constants)


def check_pair(
    forward: Function,
    backward: Function,
    /,
    *inputs: object,
    rng: Seed = 0,
    constants: Collection[Argument] = (),
    **keywords: object,
) -> Report:
    """Check a forward and a backward function that share a cache, as in CS231n.

    Args:
        forward: Called as `forward(*inputs)`. It returns `(*outputs, cache)`.
        backward: Called as `backward(*douts, cache)`. It returns the gradients in the order of the
            inputs, or in a dictionary by name. Ids, targets and settings need no gradient.
        *inputs: The point at which to check. The inputs are not modified.
        rng: A seed or a generator for the probes.
        constants: The indices or paths of other arrays that need no gradient.
        **keywords: Keyword arguments for `forward`.

    Returns:
        The report of the check.
    """
    return check_adapter(PairAdapter(forward, backward, inputs, keywords), rng, constants)


class FunctionAdapter(NumpyAdapter):
    """Adapts `f(*inputs)` with `vjp(dy, *inputs)` or `derivative(*inputs)`."""

    can_be_last_layer = False

    def __init__(
        self, f: Function, vjp: Function, inputs: Sequence[object], keywords: Mapping[str, object]
    ) -> None:
        super().__init__(get_callable_name(f), Arguments(inputs, keywords, get_parameter_names(f)))
        self.f, self.vjp = f, vjp
        self.signature = _infer_signature(vjp, self.arguments)
        self.takes_upstream = self.signature.count("upstream") > 0
        self.vjp_keywords = [name for name in keywords if _accepts_keyword(vjp, name)]

    def run_forward(self, values: Sequence[Array]) -> ForwardPass:
        inputs, keywords = self.arguments.build(values, self.use_original_dtype)
        return ForwardPass(inputs, keywords, self.f(*inputs, **keywords))

    def prepare_backward(self, values: Sequence[Array]) -> ForwardPass:
        if self.signature.count("output"):
            return self.run_forward(values)
        return ForwardPass(*self.arguments.build(values, self.use_original_dtype))

    def run_backward(self, run: ForwardPass, upstream: Any) -> Gradients:
        keywords = {name: run.keywords[name] for name in self.vjp_keywords}
        returned = self.signature.call(self.vjp, run, upstream, **keywords)
        items, input_count = self.arguments.split_gradients(returned), len(run.inputs)
        has_expected_count = input_count <= len(items) <= input_count + len(run.keywords)
        if self.takes_upstream and not (has_expected_count or isinstance(returned, Mapping)):
            raise ValueError(
                f"the backward pass returned {len(items)} gradients for {input_count} inputs; "
                "return one per input, with None for an input that has no gradient"
            )
        return self.arguments.match(returned)[0]


class PairAdapter(NumpyAdapter):
    """Adapts `forward(*inputs) -> (*outputs, cache)` with `backward(*upstream, cache)`."""

    def __init__(
        self,
        forward: Function,
        backward: Function,
        inputs: Sequence[object],
        keywords: Mapping[str, object],
    ) -> None:
        super().__init__(
            get_callable_name(forward), Arguments(inputs, keywords, get_parameter_names(forward))
        )
        self.user_forward, self.user_backward = forward, backward
        self.signature = BackwardSignature([])

    def prepare_check(self) -> None:
        self.use_original_dtype = True
        first_pass = self.run_forward(self.get_values())
        self.signature = read_signature(
            self.user_backward, self.arguments, first_pass, has_cache=True
        )
        self.takes_upstream = self.signature.count("upstream") > 0
        self.notes += self.signature.select_outputs(self.user_backward, first_pass)
        self.use_original_dtype = False
        super().prepare_check()

    def run_forward(self, values: Sequence[Array]) -> ForwardPass:
        inputs, keywords = self.arguments.build(values, self.use_original_dtype)
        result = self.user_forward(*inputs, **keywords)
        if not isinstance(result, tuple | list) or len(result) < 2:
            raise TypeError(
                f"{self.name} must return (out, cache), not {type(result).__name__}; for a "
                "function without a cache, use check_function"
            )
        *outputs, cache = result
        output = outputs[0] if len(outputs) == 1 else tuple(outputs)
        return ForwardPass(inputs, keywords, self.signature.filter_outputs(output), cache)

    def run_backward(self, run: ForwardPass, upstream: Any) -> Gradients:
        return self.arguments.match(self.signature.call(self.user_backward, run, upstream))[0]


def _infer_signature(vjp: Function, arguments: Arguments) -> BackwardSignature:
    """Infer whether `vjp` takes a single upstream gradient, a gradient per output, or none."""
    input_count = len(arguments.inputs)
    inputs = make_derivative_signature(input_count).slots
    parameters = get_positional_parameters(vjp)
    if not parameters:
        return BackwardSignature([BackwardSlot("upstream"), *inputs])
    parameters = [p for p in parameters if p.name not in arguments.keywords]
    required = [p.name for p in parameters if p.default is p.empty]
    if len(parameters) > input_count and (
        len(required) > input_count or required != arguments.names[:input_count]
    ):
        return BackwardSignature(
            [*[BackwardSlot("upstream")] * max(len(required) - input_count, 1), *inputs]
        )
    if is_upstream_name(parameters[0].name) and parameters[0].name not in arguments.names:
        return BackwardSignature([BackwardSlot("upstream"), *inputs][: len(parameters)])
    if input_count == 1 and is_output_name(parameters[0].name) and required != arguments.names[:1]:
        # The derivative takes the output, as in sigmoid_prime(y) = y * (1 - y).
        return BackwardSignature([BackwardSlot("output")])
    return BackwardSignature(inputs)


def _accepts_keyword(function: Function, keyword: str) -> bool:
    try:
        get_signature(function).bind_partial(**{keyword: None})
    except TypeError, ValueError:
        return False
    return True
