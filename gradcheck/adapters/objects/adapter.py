"""A layer object, as a function of its inputs and of the arrays that it stores.

The layer does not declare its parameters, so they are inferred from a trial run. An array that the
forward pass computes from the input is a cache or a state. Every other array is paired with a
gradient: an attribute with a matching name, a return value of backward, or an in-place update.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...._common import tree
from ...._common.tree import Path
from ....modules.state import Array, Seed
from ...numerical.arrays import perturb_array
from ...numerical.function_under_test import Gradients, seed_global_generators
from ...report import Argument, Report, format_arguments
from .. import names
from ..arguments import Arguments, convert_gradient, convert_like, make_leaf
from ..common import (
    check_adapter,
    find_first_difference,
    is_inexact,
    promote_to_double,
    sample_upstream,
)
from ..numpy_code import ForwardPass, NumpyAdapter
from ..signatures import (
    LEARNING_RATE,
    BackwardSignature,
    BackwardSlot,
    make_derivative_signature,
    read_signature,
)
from .methods import find_methods, get_stored_output
from .pairing import GradientSource, pair_gradients
from .stored_arrays import (
    StoredArray,
    clear_cache_lists,
    copy_with_values,
    find_stored_arrays,
    get_value,
    make_private_copy,
)


def check_object(
    layer: object,
    /,
    *inputs: object,
    gradients: Mapping[str, str] | None = None,
    methods: tuple[str, str] | None = None,
    rng: Seed = 0,
    constants: Collection[Argument] = (),
    **keywords: object,
) -> Report:
    """Check an object whose `backward(dout)` computes the gradients of its `forward(*inputs)`.

    The methods, the parameters and their gradients are found by common naming conventions, such as
    `fprop`, `dW`, `W.grad` and `grads["W"]`.

    Args:
        layer: The object, or a class that takes no arguments. It is not modified.
        *inputs: The positional arguments of the forward method.
        gradients: Maps the path of every parameter to the path of its gradient,
            as in `{"W": "dW"}`. By default the pairs are inferred.
        methods: The names of the forward and the backward method. By default they are inferred.
        rng: A seed or a generator for the probes.
        constants: The indices or paths of the arrays that need no gradient.
        **keywords: Keyword arguments for the forward method.

    Returns:
        The report of the check.

    Raises:
        TypeError: If the methods or the arguments of the backward method cannot be inferred.
        ValueError: If `gradients` contains a path that the layer does not have.
    """
    if isinstance(layer, type):  # a class may define the passes as static methods
        layer = layer()
    adapter = ObjectAdapter(layer, inputs, keywords, methods or find_methods(layer), gradients)
    report = check_adapter(adapter, rng, constants)
    if report.findings and adapter.uses_updated_parameters():
        report = _attribute_to_early_update(report, adapter.updated_names)
    return report


class ObjectAdapter(NumpyAdapter):
    """Adapts a layer object. The leaves are its arguments, followed by its stored arrays."""

    def __init__(
        self,
        layer: object,
        inputs: Sequence[object],
        keywords: Mapping[str, object],
        methods: tuple[str, str],
        gradients: Mapping[str, str] | None,
    ) -> None:
        self.forward_name, self.backward_name = methods
        parameters = names.get_parameter_names(getattr(layer, self.forward_name))
        super().__init__(type(layer).__name__, Arguments(inputs, keywords, parameters))
        self.layer = make_private_copy(layer)
        self.gradients = gradients
        self.signature = BackwardSignature([])
        backward_parameters = names.get_parameter_names(getattr(layer, self.backward_name))
        self.has_cache = any(map(names.is_cache_name, backward_parameters))
        self.stored_arrays: dict[Path, StoredArray] = {}  # the leaves that the layer stores
        self.gradient_buffers: dict[Path, StoredArray] = {}  # zeroed before each layer call
        self.sources: dict[int, GradientSource] = {}  # keyed by leaf index
        self.updated_names: list[str] = []  # the parameters that backward modifies
        self.learning_rate = LEARNING_RATE  # the learning rate of in-place updates

    def run_forward(self, values: Sequence[Array]) -> ForwardPass:
        stored_values = values[len(self.arguments.leaves) :]
        changes = {
            path: (stored, _make_zeros_like(stored))
            for path, stored in self.gradient_buffers.items()
        }
        for (path, stored), value in zip(self.stored_arrays.items(), stored_values, strict=True):
            changes[path] = stored, convert_like(stored.original, value, self.use_original_dtype)
        return self._call_forward(copy_with_values(self.layer, changes), values)

    def run_backward(self, run: ForwardPass, upstream: Any) -> Gradients:
        updated_leaves = {n: s.path for n, s in self.sources.items() if s.kind == "update"}
        before = {
            n: np.array(get_value(run.layer, path), float) for n, path in updated_leaves.items()
        }
        gradients, returned = self._call_backward(run, upstream)
        gradients += [None] * len(self.stored_arrays)
        for n, source in self.sources.items():
            if source.kind == "returned":
                gradients[n] = convert_gradient(None, returned.get(source.path))
            elif source.kind == "attribute":
                paths = source.path, *source.extra_paths
                terms = [convert_gradient(None, get_value(run.layer, path)) for path in paths]
                terms = [term for term in terms if term is not None]
                gradients[n] = sum(terms[1:], terms[0]) if terms else None
            else:
                gradients[n] = (before[n] - get_value(run.layer, source.path)) / self.learning_rate
        return gradients

    def can_repeat_backward(self) -> bool:
        return not self.updated_names

    def prepare_check(self) -> None:
        self.use_original_dtype = True  # the trial runs use the user's dtypes
        state_paths = self._inspect_forward()
        self._read_signature()
        self._inspect_backward(state_paths)
        self.use_original_dtype = False
        super().prepare_check()
        self._calibrate_updates()

    def uses_updated_parameters(self) -> bool:
        """Return whether backward computes the input gradients from already updated parameters.

        The update is proportional to the upstream gradient, so such gradients are not linear in it.
        """
        return bool(self.updated_names) and not self._is_linear(range(len(self.arguments.leaves)))

    def _call_forward(self, layer: object, values: Sequence[Array]) -> ForwardPass:
        inputs, keywords = self.arguments.build(values, self.use_original_dtype)
        output, cache = getattr(layer, self.forward_name)(*inputs, **keywords), None
        if output is None:
            output = get_stored_output(layer, self.forward_name)
        elif self.has_cache and isinstance(output, tuple):
            *outputs, cache = output
            output = outputs[0] if len(outputs) == 1 else tuple(outputs)
        return ForwardPass(inputs, keywords, self.signature.filter_outputs(output), cache, layer)

    def _call_backward(
        self, run: ForwardPass, upstream: Any
    ) -> tuple[list[Array | None], dict[Path, object]]:
        backward = getattr(run.layer, self.backward_name)
        return self.arguments.match(self.signature.call(backward, run, upstream))

    def _run_first_pass(self, values: Sequence[Array]) -> ForwardPass:
        seed_global_generators(0)
        return self._call_forward(copy_with_values(self.layer, {}), values)

    def _inspect_forward(self) -> set[Path]:
        """Initialise lazily created parameters, and return the paths of input-dependent arrays."""
        values, rng = self.get_values(), np.random.default_rng(0)
        used_layer = self._run_first_pass(values).layer
        after = find_stored_arrays(used_layer)
        other_values = [
            perturb_array(x, rng) if is_inexact(x.dtype) else np.flip(x) for x in values
        ]
        try:
            after_other_inputs = find_stored_arrays(self._run_first_pass(other_values).layer)
        except Exception:  # the perturbed inputs are outside the domain
            after_other_inputs = after
        state_paths = {
            path for path in after if not _has_same_value(after[path], after_other_inputs.get(path))
        }

        before = find_stored_arrays(self.layer)
        created_paths = [
            p for p, k in after.items() if p not in before and p not in state_paths and k.value.ndim
        ]
        if created_paths:
            after_second_call = find_stored_arrays(self._call_forward(used_layer, values).layer)
            remaining = [path for path in created_paths if path in after_second_call]
            if any(after_second_call[path].original is after[path].original for path in remaining):
                initialised_layer = self._run_first_pass(values).layer
                self.layer = clear_cache_lists(initialised_layer, self.layer, [*state_paths])
        return state_paths

    def _read_signature(self) -> None:
        run = self._run_first_pass(self.get_values())
        backward = getattr(run.layer, self.backward_name)
        self.signature = read_signature(backward, self.arguments, run, self.has_cache)
        is_derivative = names.is_derivative_name(self.backward_name)
        if is_derivative and self.signature.count("upstream") == len(run.inputs) == 1:
            first_name = names.get_parameter_names(backward)[0]
            if len(self.signature.slots) == 1 and not names.is_upstream_name(first_name):
                kind = "output" if names.is_output_name(first_name) else "input"
                self.signature = BackwardSignature([BackwardSlot(kind, 0)])
        elif self.signature.slots == make_derivative_signature(1).slots and not is_derivative:
            self.signature = BackwardSignature([BackwardSlot("upstream")])
            self.output = run.output
            if not self._takes_upstream_gradient():
                self.signature = make_derivative_signature(1)
        self.takes_upstream = self.signature.count("upstream") > 0
        self.notes += self.signature.select_outputs(backward, run)

    def _takes_upstream_gradient(self) -> bool:
        """Return whether x in backward(self, x) is an upstream gradient, not the forward input."""
        with contextlib.suppress(Exception):
            return self._is_linear(range(len(self.arguments.leaves)))
        return False

    def _inspect_backward(self, state_paths: set[Path]) -> None:
        """Find the leaves that the layer stores, and the sources of their gradients."""
        stored = find_stored_arrays(self.layer)
        run = self._run_first_pass(self.get_values())
        self.output = run.output
        after_forward = find_stored_arrays(run.layer)
        upstream = sample_upstream(self.get_output_arrays(), np.random.default_rng(0))
        gradients, returned = self._call_backward(run, self.unflatten_upstream(upstream))
        after = find_stored_arrays(run.layer)
        written = {
            path: k for path, k in after.items() if not _has_same_value(k, after_forward.get(path))
        }

        rebuilt = [
            p
            for p in stored
            if p not in state_paths and not _has_same_value(stored[p], after_forward.get(p))
        ]
        state_paths |= {path for path in rebuilt if not self._is_read(path, stored[path])}
        candidates = {path: k for path, k in stored.items() if path not in state_paths}
        pairs = pair_gradients(candidates, run.layer, written, returned, self.gradients)

        for path in [path for path, source in pairs.items() if source.kind == "update"]:
            if not self._is_read(path, stored[path]):  # the array may be optimiser state
                del pairs[path]

        attribute_sources = [source for source in pairs.values() if source.kind == "attribute"]
        gradient_paths = {
            path for source in attribute_sources for path in (source.path, *source.extra_paths)
        }
        for path, item in stored.items():
            if gradient_paths & set(item.paths):
                self.gradient_buffers[path] = item
            elif path in pairs or is_inexact(item.value.dtype):
                self._add_leaf(path, item, pairs.get(path), is_state=path in state_paths)
        self.updated_names = [stored[path].name for path in pairs if path in written]
        self._find_stored_input_gradients(gradients, list(written))

    def _find_stored_input_gradients(self, returned: Gradients, written: list[Path]) -> None:
        """Find input gradients that backward stores, as in self.dx, instead of returning them."""
        for n, leaf in enumerate(self.arguments.leaves):
            local_names = [leaf.local_name, "x", "input", "inputs"] if n == 0 else [leaf.local_name]
            for local_name in local_names if returned[n] is None else ():
                if path := names.find_gradient_path(written, (local_name,)):
                    self.sources.setdefault(n, GradientSource("attribute", path))

    def _add_leaf(
        self, path: Path, stored: StoredArray, source: GradientSource | None, is_state: bool
    ) -> None:
        if source:
            self.sources[len(self.leaves)] = source
        local_name = names.get_last_name(path)
        if is_state:
            role = "state"
        elif source or stored.value.ndim or names.is_weight_name(local_name):
            role = "parameter"
        else:
            role = "setting"
        value = stored.value if is_inexact(stored.value.dtype) else promote_to_double(stored.value)
        self.leaves.append(make_leaf(stored.name, value, role, local_name))
        self.stored_arrays[path] = stored

    def _is_read(self, path: Path, stored: StoredArray) -> bool:
        """Return whether the forward pass reads an array before it assigns to it."""
        if not is_inexact(stored.value.dtype):
            return False
        layer_with_nan = copy_with_values(self.layer, {path: (stored, stored.value * np.nan)})
        try:
            self.output = self._call_forward(layer_with_nan, self.get_values()).output
        except Exception:
            return True
        return any(np.isnan(y).any() for y in self.get_output_arrays())

    def _calibrate_updates(self) -> None:
        """Determine the learning rate, so that gradient-descent updates yield the gradients."""
        if not self.updated_names:
            return
        self.notes.append(
            f"backward modifies {format_arguments(self.updated_names)}; each call starts from a "
            "copy"
        )
        updated_leaves = [n for n, source in self.sources.items() if source.kind == "update"]
        if (
            updated_leaves
            and not self._is_linear(updated_leaves)
            and not self.uses_updated_parameters()
        ):
            self.sources = {n: s for n, s in self.sources.items() if n not in updated_leaves}
            self.notes.append(
                "the update is not a gradient-descent step, so no gradient is derived from it"
            )
        elif updated_leaves and not self.signature.count("rate"):
            attributes = tree.get_attributes(self.layer)
            rates = [v for k, v in attributes.items() if names.is_learning_rate_name(k) and v]
            if len(rates) == 1 and isinstance(rates[0], int | float):
                self.learning_rate = rates[0]
            else:
                self.learning_rate *= abs(self.estimate_gradient_ratio(updated_leaves[0])) or 1.0
            self.notes.append(
                f"the update is assumed to be {self.learning_rate:.4g} times the gradient"
            )

    def _is_linear(self, input_indices: Sequence[int]) -> bool:
        """Return whether the given leaves' gradients are linear in the upstream gradient."""
        seed_global_generators(0)
        upstream = sample_upstream(self.forward(self.get_values()), np.random.default_rng(0))
        results = []
        for factor in 1, -8:
            seed_global_generators(0)
            gradients = self.backward([factor * u for u in upstream], self.get_values())
            selected = [gradients[n] for n in input_indices]
            results.append([None if g is None else g / factor for g in selected])
        tolerance = 1e-4 if self.use_original_dtype else 1e-6
        return find_first_difference(*results, tolerance=tolerance) is None


def _has_same_value(stored: StoredArray, other: StoredArray | None) -> bool:
    return other is not None and np.array_equal(stored.value, other.value, equal_nan=True)


def _make_zeros_like(stored: StoredArray) -> object:
    return convert_like(
        stored.original, np.zeros_like(promote_to_double(stored.value)), use_original_dtype=False
    )


def _attribute_to_early_update(report: Report, updated: list[str]) -> Report:
    hint = (
        f"backward updates {format_arguments(updated)} first, and computes the gradient from the "
        "new values; the update must come last"
    )
    findings = [
        finding if finding.argument in updated else replace(finding, kind="early update", hint=hint)
        for finding in report.findings
    ]
    return replace(report, findings=tuple(findings))
