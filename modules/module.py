"""The base class of all modules."""

import inspect
import numbers
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from .._common.savable import Savable, SavedState
from .._common.signatures import get_signature
from .._common.tree import iter_leaves, open_container
from .attributes import find_members
from .construction import ConstructionRecord, copy_containers, install_recorder
from .describe import bind_current_arguments, format_constructor_call
from .protocol import ModuleError, Usage, wrap_backward, wrap_forward
from .state import Array, Seed, Shape, State
from .variables import Buffer, Param, Variable

UNBOUNDED = (-np.inf, np.inf)

#: The result of `example()`: an instance, then an array or a shape for each input.
type Example = tuple[Module, *tuple[Shape | Array, ...]]


class Module(Savable):
    """A function with its derivative.

    A subclass defines `fprop(*inputs, out)`, which writes `out.x`, and `bprop(*inputs, out)`, which
    overwrites each input's `dx` and adds to each parameter's `dx`. It may define `bbprop`, which
    does the same for the diagonal Gauss-Newton curvature `ddx`. Its parameters, buffers and
    children are found among its attributes, including inside lists, tuples, deques and mappings.

    A subclass may also define a class method `example()`, which returns `(instance, *inputs)` with
    an array or a shape for each input. The gradient checker then uses it instead of guessing sizes.

    >>> class Square(Module):
    ...     def fprop(self, inp, out):
    ...         out.x = inp.x**2
    ...
    ...     def bprop(self, inp, out):
    ...         inp.dx = out.dx * 2 * inp.x
    >>> Square()([[1.0, 3.0]])
    array([[1., 9.]])
    """

    __slots__ = ("_arguments", "_construction", "_usage")
    _legacy_fields = tuple((name.removeprefix("_"), name) for name in __slots__)
    _saved_fields = _legacy_fields
    _arguments: tuple[tuple[object, ...], dict[str, object]]
    _construction: ConstructionRecord | None  # None if the constructor is built in
    _usage: Usage

    #: The minimum and maximum output, if known. A classifier derives its targets from them.
    output_range: tuple[float, float] | None = None
    #: Whether `fprop` and `bprop` write only to states and variables, and never to an attribute.
    #: Declare it with `class Name(Module, stateless=True)`. Subclasses do not inherit it.
    is_stateless: ClassVar[bool] = False

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        module = super().__new__(cls)
        install_recorder(cls, Module)
        arguments = args, kwargs
        if any(isinstance(value, list | tuple | dict) for value in (*args, *kwargs.values())):
            # The constructor or its caller may mutate the containers.
            arguments = copy_containers(arguments)
        object.__setattr__(module, "_arguments", arguments)
        object.__setattr__(module, "_construction", None)
        object.__setattr__(module, "_usage", Usage())
        return module

    def __init__(self) -> None:
        pass

    def __init_subclass__(cls, *, stateless: bool = False, **kwargs: Any) -> None:
        """Apply the wrappers of protocol.py to each method that is not wrapped yet."""
        super().__init_subclass__(**kwargs)
        cls.is_stateless = stateless
        for name, gradient in ("fprop", None), ("bprop", "dx"), ("bbprop", "ddx"):
            owner = next(base for base in cls.__mro__ if name in vars(base))
            if owner is cls or not issubclass(owner, Module):
                method = vars(owner)[name]
                wrapper = (
                    wrap_backward(method, name, gradient) if gradient else wrap_forward(method)
                )
                setattr(cls, name, wrapper)

    def fprop(self, *states: Any, **named: Any) -> None:
        """Compute `out.x` from the inputs' `x`. The arguments are the inputs, and then `out`."""
        raise NotImplementedError(f"{self:short} has no fprop; define fprop(self, inp, out)")

    def bprop(self, *states: Any, **named: Any) -> None:
        """Compute the inputs' and the parameters' `dx` from `out.dx`, after `fprop`."""
        raise NotImplementedError(f"{self:short} has no bprop; define bprop(self, inp, out)")

    def bbprop(self, *states: Any, **named: Any) -> None:
        """Compute the inputs' and the parameters' `ddx` from `out.ddx` and squared derivatives."""
        raise NotImplementedError(
            f"{self:short} has no bbprop; define bbprop(self, inp, out), which is bprop on ddx "
            "with each derivative squared, or use an optimiser that needs no curvature"
        )

    def check_shapes(self, *shapes: Shape) -> None:
        """Raise if these input shapes are invalid. Called before each `fprop` on new shapes."""

    def check_training_batch(self, *shapes: Shape) -> None:
        """Warn or raise if the module cannot learn from full batches with these input shapes."""

    def constrain_params(self) -> None:
        """Restore any constraint on the parameters. Called after each update of the optimiser."""

    def __call__(self, *inputs: ArrayLike) -> Array:
        """Run `fprop` on arrays, outside training, and return the output as a new array."""
        dtype = next((param.x.dtype for param in self.params()), np.float64)
        out = State()
        self.fprop(*(State(x, dtype=dtype) for x in inputs), out)
        return out.x

    @property
    def n_inputs(self) -> int | None:
        """The number of inputs that `fprop` takes, or None if it takes any number."""
        parameters = get_signature(self.fprop).parameters.values()
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
            return None
        return sum(parameter.default is parameter.empty for parameter in parameters) - 1

    def named_children(self) -> dict[str, Module]:
        """Return the direct submodules by path. A shared submodule appears once."""
        members = self._find_direct_members()
        return {path: member for path, member in members if isinstance(member, Module)}

    def named_modules(self) -> dict[str, Module]:
        """Return this module (path "") and its descendants by path, each once."""
        return {"": self} | self._find_descendants(Module)

    def named_params(self) -> dict[str, Param]:
        """Return the parameters by path, such as "layers[0].weight", in order of definition."""
        return self._find_descendants(Param)

    def named_buffers(self) -> dict[str, Buffer]:
        """Return the buffers by path, in order of definition."""
        return self._find_descendants(Buffer)

    def params(self) -> list[Param]:
        """Return the parameters in order of definition. A shared parameter appears once."""
        return list(self.named_params().values())

    def clear_dx(self) -> None:
        """Set every parameter's gradient to zero."""
        for param in self.params():
            param.dx = 0.0

    def clear_ddx(self) -> None:
        """Set every parameter's curvature to zero."""
        for param in self.params():
            param.ddx = 0.0

    def freeze(self, frozen: bool = True) -> Self:
        """Set `frozen` on every parameter and buffer, so that training does not change them."""
        for variable in self._find_descendants(Variable).values():
            variable.frozen = frozen
        return self

    def forget(self, rng: Seed = None) -> None:
        """Reinitialise every variable that is not frozen. `rng` is a seed or a generator."""
        rng = np.random.default_rng(rng)
        for _, member in self._find_direct_members():
            if not (isinstance(member, Variable) and member.frozen):
                member.forget(rng)

    def arguments(self) -> inspect.BoundArguments:
        """Return the constructor's arguments, updated from numeric attributes of the same name."""
        return bind_current_arguments(self, *self._arguments)

    def __repr__(self) -> str:
        return format_constructor_call(type(self).__name__, self.arguments())

    def __format__(self, spec: str) -> str:
        """Format as `repr` does. `f"{module:short}"` abbreviates to one line, for messages."""
        text = repr(self)
        return f"{type(self).__name__}(...)" if spec == "short" and "\n" in text else text

    def _find_direct_members(self) -> list[tuple[str, Module | Variable]]:
        """Return this module's children and variables, each under its first path."""
        members = {}
        for path, member in find_members(self, (Module, Variable)):
            members.setdefault(id(member), (path, member))
        return list(members.values())

    def _find_descendants[Member](self, cls: type[Member]) -> dict[str, Member]:
        """Return the instances of `cls` below this module, depth first, under their first paths."""
        found, visited = {}, {id(self)}

        def visit(module: Module, prefix: str) -> None:
            for path, member in find_members(module, (Module, Variable)):
                if id(member) not in visited:
                    visited.add(id(member))
                    if isinstance(member, cls):
                        found[prefix + path] = member
                    if isinstance(member, Module):
                        visit(member, f"{prefix}{path}.")

        visit(self, "")
        return found

    def _migrate_state(self, state: SavedState, version: int) -> None:
        """Freeze the buffers if every parameter is frozen. Version 2 had no frozen buffers."""
        attributes = [value for key, value in state.items() if key != "arguments"]
        leaves = [leaf for _, leaf in iter_leaves(attributes, open_container, once=True)]
        params = [leaf for leaf in leaves if isinstance(leaf, Param)]
        params += [param for leaf in leaves if isinstance(leaf, Module) for param in leaf.params()]
        if params and all(param.frozen for param in params):
            for leaf in leaves:
                if isinstance(leaf, Buffer):
                    leaf.frozen = True


class Layer(Module):
    """The base class of modules with one input of shape (batch, n_in).

    A subclass sets `n_in`. An input of another width then raises a `ModuleError`.
    """

    n_in: int
    #: Whether the layer also accepts (batch, ..., n_in), and acts on each position separately.
    takes_positions = False
    _saved_fields = ("n_in",)

    def check_shapes(self, *shapes: Shape) -> None:
        shape = shapes[0]
        if len(shape) > 2 and self.takes_positions:
            if shape[-1] != self.n_in:
                raise ModuleError(
                    f"{self} takes shape (batch, ..., {self.n_in}) but got {shape}; match n_in to "
                    "the last axis, or insert a Flatten before the module"
                )
        elif len(shape) != 2:
            raise ModuleError(
                f"{self} takes shape (batch, {self.n_in}) but got {shape}; insert a Flatten layer"
            )
        elif shape[1] != self.n_in:
            advice = "is the label column still in x?" if shape[1] == self.n_in + 1 else None
            raise ModuleError(
                f"{self} got {shape[1]} features: shape {shape} instead of "
                f"{(shape[0], self.n_in)}; {advice or 'match n_in to the width of the input'}"
            )


def validate_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an `int`, or raise a `ValueError` that names the parameter `name`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


count = validate_count  # released handouts import this name
