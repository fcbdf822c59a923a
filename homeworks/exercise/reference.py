"""Reference passes: the solution's outputs and gradients on random values."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..._common.signatures import get_signature
from ..._common.tree import TreeNode, format_path, iter_leaves, open_container
from ...gradcheck.examples import make_example
from ...gradcheck.runner import is_shape
from ...modules import Module, State
from ...modules.attributes import get_module_attributes
from ...modules.state import Array, Shape

type Arrays = dict[str, Array]
type InputSpec = Shape | Array  # an input as `example()` specifies it

LARGE_SCALE = 1000.0  # inputs of this magnitude overflow exp
SMALL_SCALE = 0.001  # inputs of this magnitude expose a missing epsilon
SAMPLE_COUNT = 500  # the number of samples that estimate a random output's mean and deviation


@dataclass(frozen=True)
class ReferencePass:
    """The values that one fprop and one bprop start from, and the solution's results."""

    training: bool
    scale: float  # the magnitude of the first input: LARGE_SCALE, SMALL_SCALE or 1
    values: Arrays  # the inputs, followed by the parameters
    buffers: Arrays  # the state from earlier passes, such as a running mean
    output: Array  # the mean, if the output is random
    output_std: Array | None  # None if the output is deterministic
    output_gradient: Array
    initial_gradients: Arrays  # each dx before bprop
    gradients: Arrays | None  # each dx after bprop; with None, the gradient checker marks bprop

    @property
    def is_random(self) -> bool:
        return self.output_std is not None


@dataclass(frozen=True)
class PassSequence:
    """Consecutive passes of one instance, and its constructor arguments if they are known."""

    arguments: tuple[tuple[object, ...], dict[str, object]] | None
    passes: list[ReferencePass]
    is_seeded: bool = False  # whether `arguments` determine the initial weights


@dataclass(frozen=True)
class Simplification:
    """A special case of the passes. A failing submission that passes this case reveals its bug."""

    zero_initial_gradients: bool = False
    unit_output_gradient: bool = False
    batch_size: int | None = None
    normalised_target: bool = False  # each row of the last input sums to 1
    # The constant values are keyed by input or parameter name.
    constants: Mapping[str, float] = field(default_factory=dict)
    omitted_argument: str = ""  # a constructor argument that takes its default value
    minimal: bool = False  # use the smallest sizes and one decimal, for an example in a hint


def generate_sequence(
    cls: type[Module], seed: int, simplification: Simplification | None = None
) -> PassSequence:
    """Run an example instance of `cls` in training and evaluation mode, and record its passes."""
    rng = np.random.default_rng(seed)
    options = simplification or Simplification()
    module, input_specs = _build_example(cls, rng, options.minimal)
    bound = module.arguments()
    is_seeded = "rng" in bound.signature.parameters
    if is_seeded:
        bound.arguments["rng"] = 0
    if options.omitted_argument:
        del bound.arguments[options.omitted_argument]
        module = cls(*bound.args, **bound.kwargs)
    arguments = copy.deepcopy((bound.args, bound.kwargs))

    generator = _PassGenerator(module, input_specs, rng, options)
    passes: list[ReferencePass] = []
    for training, batch_size, scale in _plan_passes(input_specs[0]):
        if simplification and scale != 1:
            continue
        if training and passes and passes[0].is_random:
            continue  # a random output costs SAMPLE_COUNT calls, so it gets only one training pass
        if reference := generator.generate_pass(training, options.batch_size or batch_size, scale):
            passes.append(reference)
    return PassSequence(arguments, passes, is_seeded)


def get_state_names(module: Module, input_count: int) -> list[str]:
    """Return the parameter names of `module.fprop`: the inputs, followed by the output."""
    names = list(get_signature(module.fprop).parameters)
    if module.n_inputs == input_count and len(names) > input_count:
        return names[: input_count + 1]
    return [f"states[{index}]" for index in [*range(input_count), -1]]


def find_buffers(module: Module) -> Arrays:
    """Return, by path and without copying, the arrays of `Buffer`s and of other attributes."""
    buffers = {f"self.{path}.x": buffer.x for path, buffer in module.named_buffers().items()}
    for module_path, child in module.named_modules().items():
        prefix = f"self.{module_path}" if module_path else "self"
        for name, attribute in get_module_attributes(child).items():
            for path, leaf in iter_leaves(attribute, _open_attribute):
                if isinstance(leaf, np.ndarray):
                    buffers[f"{prefix}.{name}{format_path(path)}"] = leaf
    return buffers


def run_all_methods(module: Module, inputs: Sequence[Array]) -> None:
    """Run fprop in evaluation mode, and then fprop and bprop in training mode."""
    module.fprop(*(State(x, rng=0) for x in inputs), State())
    states = [*(State(x, training=True, rng=0) for x in inputs), State()]
    module.fprop(*states)
    states[-1].dx = 1.0
    module.bprop(*states)


def estimate_output_statistics(module: Module, inputs: Sequence[State]) -> tuple[Array, Array]:
    """Return the mean and the standard deviation of `SAMPLE_COUNT` outputs of `module`."""
    out = State()
    outputs = []
    for _ in range(SAMPLE_COUNT):
        module.fprop(*inputs, out)
        outputs.append(out.x.copy())
    samples = np.array(outputs)
    return samples.mean(axis=0), samples.std(axis=0)


def _open_attribute(value: object) -> TreeNode | None:
    return None if isinstance(value, State | Module) else open_container(value)


def _plan_passes(first_input: InputSpec) -> list[tuple[bool, int, float]]:
    """Return `(training, batch_size, scale)` for each pass of a sequence."""
    batch_size = first_input[0] if is_shape(first_input) else len(first_input)
    return [
        (True, batch_size, 1.0),
        # This pass detects a value cached from the previous pass.
        (True, batch_size, 1.0),
        (True, batch_size + 5, 1.0),  # this pass detects a cached shape
        (True, 1, 1.0),
        (True, batch_size, SMALL_SCALE),
        (False, batch_size, 1.0),
        (False, 1, 1.0),
        (True, batch_size, LARGE_SCALE),
    ]


def _build_example(
    cls: type[Module], rng: np.random.Generator, minimal: bool
) -> tuple[Module, list[InputSpec]]:
    # All axes have different lengths, so an incorrect transpose or broadcast changes a shape.
    batch_size, *sizes = rng.permutation(np.arange(2, 9)).tolist()
    try:
        module, *inputs = make_example(cls, (2, 3, 1) if minimal else sizes, batch_size)
    except ValueError:  # the constructor rejects these sizes
        module, *inputs = make_example(cls)
    specs = (inp.x if isinstance(inp, State) else inp for inp in inputs)
    return module, [_ensure_batch_axis(spec) for spec in specs]


def _ensure_batch_axis(spec: InputSpec) -> InputSpec:
    if is_shape(spec):
        return spec if len(spec) > 1 else (1, *spec)
    return np.atleast_2d(spec)


class _PassGenerator:
    """A generator of consecutive passes for one instance of a solution class."""

    def __init__(
        self,
        module: Module,
        input_specs: list[InputSpec],
        rng: np.random.Generator,
        simplification: Simplification,
    ) -> None:
        self.module = module
        names = get_state_names(module, len(input_specs))
        self.input_specs = dict(zip(names, input_specs, strict=False))
        self.rng = rng
        self.simplification = simplification
        # The set excludes the scratch arrays that fprop adds later.
        self.buffer_names = set(find_buffers(module))

    def generate_pass(self, training: bool, batch_size: int, scale: float) -> ReferencePass | None:
        """Return the next pass, or None if it is degenerate, like a batch norm of one sample."""
        # Positive inputs are the fallback for a restricted domain, as in log.
        for positive in False, True:
            values = self._sample_values(batch_size, positive)
            if scale != 1 and not _try_rescale(next(iter(values.values())), scale):
                return None
            # A rejected pass must not change `self.module`, whatever objects hold its state.
            module = copy.deepcopy(self.module)
            try:
                with np.errstate(all="ignore"):
                    reference = self._run_pass(module, values, training)
            except Exception:
                continue
            results = [reference.output, *find_buffers(module).values()]
            if all(np.isfinite(array).all() for array in results):
                if batch_size == 1 and training and self._has_zero_input_gradient(reference):
                    return None
                self.module = module
                return replace(reference, scale=scale)
        return None

    def _sample_values(self, batch_size: int, positive: bool) -> Arrays:
        values = {}
        for name, spec in self.input_specs.items():
            if is_shape(spec):
                values[name] = self._sample_array((batch_size, *spec[1:]), positive)
            else:
                values[name] = np.array(spec, float)[np.arange(batch_size) % len(spec)]
        if self.simplification.normalised_target:
            target = values[list(self.input_specs)[-1]]
            target[...] = self.rng.dirichlet(np.ones(target.shape[-1]), target.shape[:-1])
        for path, param in self.module.named_params().items():
            values[f"self.{path}"] = self._sample_array(param.x.shape, positive, std=0.5)
        for name, constant in self.simplification.constants.items():
            values[name] = np.full_like(values[name], constant)
        return values

    def _sample_array(self, shape: Shape, positive: bool = False, std: float = 1) -> Array:
        x = self.rng.uniform(0.1, 0.9, shape) if positive else self.rng.normal(0, std, shape)
        return np.asarray(x.round(1)) if self.simplification.minimal else x

    def _run_pass(self, module: Module, values: Arrays, training: bool) -> ReferencePass:
        buffers = {
            name: array.copy()
            for name, array in find_buffers(module).items()
            if name in self.buffer_names
        }
        inputs = [State(values[name], training=training, rng=self.rng) for name in self.input_specs]
        states = dict(zip(values, [*inputs, *module.params()], strict=True))
        for name, state in states.items():
            state.x = values[name]
        is_random = _is_random(copy.deepcopy(module), inputs)
        out = State()
        module.fprop(*inputs, out)

        options = self.simplification
        out.dx = 1.0 if options.unit_output_gradient else self._sample_array(out.x.shape)
        for state in states.values():
            state.dx = 0.0 if options.zero_initial_gradients else self._sample_array(state.x.shape)
        reference = ReferencePass(
            training, 1, values, buffers, out.x, None, out.dx, _copy_gradients(states), None
        )
        if is_random:
            mean, std = estimate_output_statistics(module, inputs)
            return replace(reference, output=mean, output_std=std)
        try:
            module.bprop(*inputs, out)
        except Exception:
            if training:
                raise
            return reference  # bprop is not required to support evaluation mode
        return replace(reference, gradients=_copy_gradients(states))

    def _has_zero_input_gradient(self, reference: ReferencePass) -> bool:
        name = next(iter(self.input_specs))
        return reference.gradients is not None and np.abs(reference.gradients[name]).max() < 1e-9


def _copy_gradients(states: Mapping[str, State]) -> Arrays:
    return {name: state.dx.copy() for name, state in states.items()}


def _is_random(module: Module, inputs: Sequence[State]) -> bool:
    """Return whether fprop advances the inputs' generator, or two calls give different outputs."""
    generator = inputs[0].rng.bit_generator
    initial_state = generator.state
    first_out, second_out = State(), State()
    module.fprop(*inputs, first_out)
    module.fprop(*inputs, second_out)
    outputs_differ = not np.array_equal(first_out.x, second_out.x, equal_nan=True)
    # A buffer, such as a running mean, can change the second output deterministically.
    return generator.state != initial_state or (outputs_differ and not module.named_buffers())


def _try_rescale(x: Array, scale: float) -> bool:
    """Multiply `x` by SMALL_SCALE, or set its extremes to ±LARGE_SCALE, in place.

    Return False, without modifying `x`, if it is non-negative: it may hold ids or probabilities.
    """
    if x.min() >= 0:
        return False
    if scale == SMALL_SCALE:
        x *= SMALL_SCALE
    else:
        x.flat[x.argmin()] = -LARGE_SCALE
        x.flat[x.argmax()] = LARGE_SCALE
    return True
