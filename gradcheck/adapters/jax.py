"""The adapter for JAX functions of pytrees."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._common import tree
from ..._common.tree import Path, TreeNode
from ...modules.state import Array, Seed
from .. import copying
from ..numerical.function_under_test import Gradients
from ..report import Argument, Finding, Report, format_arguments
from .common import (
    Adapter,
    Function,
    Leaf,
    are_modes_consistent,
    check_adapter,
    get_epsilon,
    is_inexact,
    make_upstream_leaves,
    merge_second_order,
    promote_to_double,
    sample_upstream,
)
from .names import format_leaf_name, get_callable_name, get_local_name, get_parameter_names

PureFunction = Callable[[list[jax.Array]], list[jax.Array]]  # maps the leaves to the outputs
FUNCTION_KEY = "function"  # the key of the function, which may be a pytree of parameters


def check(
    function: Function,
    inputs: Sequence[object],
    keywords: Mapping[str, object],
    order: int,
    rng: Seed,
    constants: Collection[Argument],
) -> Report:
    adapter = JaxAdapter(function, inputs, keywords)
    report = check_adapter(adapter, rng, constants)
    if order == 1 or not report:
        return report
    adapter.differentiate()
    return merge_second_order(report, check_adapter(adapter, rng, constants))


class JaxAdapter(Adapter):
    """The leaves are the floats in the arguments, and in the function if it is a pytree."""

    def __init__(
        self, function: Function, inputs: Sequence[object], keywords: Mapping[str, object]
    ) -> None:
        super().__init__()
        self.name = get_callable_name(function)
        self.pytree = {**dict(enumerate(inputs)), **keywords}
        self.input_count, self.keywords = len(inputs), list(keywords)
        self.function = function
        if not jax.tree_util.all_leaves([function]):
            self.pytree[FUNCTION_KEY] = function
        self.originals: dict[Path, Any] = {}
        self.leaves = []
        names = get_parameter_names(function)
        for path, original in tree.iter_leaves(self.pytree, _open_pytree):
            if _is_float(original):
                array = np.asarray(original)
                role = "parameter" if path[0] == FUNCTION_KEY else "input"
                local_name = get_local_name(path, names)
                leaf = Leaf(
                    format_leaf_name(path),
                    promote_to_double(array),
                    role,
                    local_name,
                    get_epsilon(array.dtype),
                )
                self.originals[path] = original
                self.leaves.append(leaf)
        self.dtypes = [np.asarray(original).dtype for original in self.originals.values()]
        self.pure_function: PureFunction = self._call
        self.forward_mode = False  # if true, the gradient is assembled from JVPs
        self.no_gradient_indices: set[int] = set()
        self._compiled: dict[object, Function] = {}

    def forward(self, values: Sequence[Array]) -> list[Array]:
        outputs = self._call_jitted("forward", lambda xs, _: self.pure_function(xs), values, [])
        return [y.astype(np.float32) if y.dtype.kind == "V" else y for y in outputs]

    def backward(self, upstream: Sequence[Array], values: Sequence[Array]) -> Gradients:
        # JAX defines a complex gradient as the conjugate of ∂/∂a + i ∂/∂b.
        gradients = self._call_jitted(
            "backward", self._compute_vjp, values, [u.conj() for u in upstream]
        )
        return [
            None if n in self.no_gradient_indices else analytic.conj()
            for n, analytic in enumerate(gradients)
        ]

    def prepare_check(self) -> None:
        if self.pure_function == self._call:
            self._exclude_static_floats()
        try:
            self._choose_mode()
        except Exception:  # a scan with a float32 initial carry, for example, rejects float64
            self.use_original_dtype = True
            self._choose_mode()
        # A custom_vjp returns None for a scalar setting, which JAX converts to zero.
        upstream = sample_upstream(self.forward(self.get_values()), np.random.default_rng(0))
        gradients = self.backward(upstream, self.get_values())
        for n, (original, analytic) in enumerate(
            zip(self.originals.values(), gradients, strict=False)
        ):
            if isinstance(original, float) and analytic is not None and not analytic.any():
                self.no_gradient_indices.add(n)

    def run_extra_checks(self, rng: np.random.Generator) -> Report:
        """Check that forward mode, if the function supports it, agrees with reverse mode."""
        values = self.get_values()
        upstream = sample_upstream(self.forward(values), rng)
        gradients = self.backward(upstream, values)
        tangents = sample_upstream(values, rng)
        try:
            output_tangents = self._call_jitted("jvp", self._compute_jvp, values, tangents)
        except Exception:  # a custom_vjp has no forward mode
            return Report("")
        if are_modes_consistent(upstream, output_tangents, gradients, tangents):
            return Report("")
        hint = "the forward mode disagrees with the gradient; is the jvp linear in its tangents?"
        return Report("", (Finding(self.leaves[0].name, "forward mode", hint),))

    def differentiate(self) -> None:
        """Replace the function by its backward pass, a function of the leaves and the upstream."""
        upstream = sample_upstream(self.forward(self.get_values()), np.random.default_rng(0))
        first_order, leaf_count = self.pure_function, len(self.leaves)
        self.leaves += make_upstream_leaves(upstream)
        self.dtypes += [np.dtype("c8" if np.iscomplexobj(u) else "f4") for u in upstream]
        self.pure_function = lambda xs: self._compute_gradient(
            first_order, xs[:leaf_count], xs[leaf_count:]
        )
        self._compiled.clear()

    def _call(self, xs: list[jax.Array]) -> list[jax.Array]:
        changes = dict(zip(self.originals, xs, strict=True))
        pytree = tree.replace_subtrees(self.pytree, changes, _open_pytree)
        inputs = [pytree[n] for n in range(self.input_count)]
        function: Any = pytree.get(FUNCTION_KEY, self.function)
        outputs = function(*inputs, **{name: pytree[name] for name in self.keywords})
        return [jnp.asarray(y) for _, y in tree.iter_leaves(outputs, _open_pytree) if _is_float(y)]

    def _compute_vjp(self, xs: list[jax.Array], upstream: list[jax.Array]) -> list[jax.Array]:
        return self._compute_gradient(self.pure_function, xs, upstream)

    def _compute_gradient(
        self, f: PureFunction, xs: list[jax.Array], upstream: list[jax.Array]
    ) -> list[jax.Array]:
        if not self.forward_mode:
            ys, pull_back = jax.vjp(f, xs)
            return pull_back([u.astype(y.dtype) for u, y in zip(upstream, ys, strict=True)])[0]

        def compute_weighted_sum(xs: list[jax.Array]) -> jax.Array:
            terms = [(u * y).real.sum() for u, y in zip(upstream, f(xs), strict=True)]
            return jnp.asarray(terms).sum()

        return jax.jacfwd(compute_weighted_sum)(xs)

    def _compute_jvp(self, xs: list[jax.Array], tangents: list[jax.Array]) -> list[jax.Array]:
        tangents = [t.astype(x.dtype) for t, x in zip(tangents, xs, strict=True)]
        return jax.jvp(self.pure_function, (xs,), (tangents,))[1]

    def _call_jitted(
        self,
        cache_name: str,
        function: Function,
        values: Sequence[Array],
        extra_arrays: Sequence[Array],
    ) -> list[Array]:
        """Call `function(values, extra_arrays)`, compiled with `jax.jit` if possible."""
        with jax.enable_x64(not self.use_original_dtype):
            if self.use_original_dtype:
                values = [x.astype(dtype) for x, dtype in zip(values, self.dtypes, strict=True)]
            arguments = [*map(jnp.asarray, values)], [*map(jnp.asarray, extra_arrays)]
            key = cache_name, self.use_original_dtype, self.forward_mode, len(values)
            if key not in self._compiled:
                compiled = jax.jit(lambda xs, extra_arrays: function(xs, extra_arrays))
                try:
                    compiled(*arguments)
                except Exception:  # jit rejects, for example, Python control flow on a traced value
                    compiled = function
                self._compiled[key] = compiled
            return [np.asarray(y) for y in self._compiled[key](*arguments)]

    def _choose_mode(self) -> None:
        """Select reverse mode, or forward mode if reverse mode fails, as for a while_loop."""
        upstream = [np.ones_like(promote_to_double(y)) for y in self.forward(self.get_values())]
        try:
            self.backward(upstream, self.get_values())
        except Exception as error:
            self.forward_mode = True
            try:
                self.backward(upstream, self.get_values())
            except Exception:
                self.forward_mode = False
                raise error from None
            self.notes.append(
                "checked in forward mode, because JAX has no reverse mode for this function"
            )

    def _exclude_static_floats(self) -> None:
        """Exclude the Python floats that cannot be traced, such as those in nondiff_argnums."""
        float_paths = [
            path for path, original in self.originals.items() if isinstance(original, float)
        ]
        static_paths = [path for path in float_paths if not self._can_trace(path)]
        traced_indices = [n for n, path in enumerate(self.originals) if path not in static_paths]
        self.originals = {
            path: original for path, original in self.originals.items() if path not in static_paths
        }
        self.leaves = [self.leaves[n] for n in traced_indices]
        self.dtypes = [self.dtypes[n] for n in traced_indices]
        if static_paths:
            names = format_arguments([format_leaf_name(path) for path in static_paths])
            self.notes.append(f"not checked, because JAX treats it as static: {names}")

    def _can_trace(self, float_path: Path) -> bool:
        def call_with_float(x: jax.Array) -> list[jax.Array]:
            return self._call(
                [x if path == float_path else original for path, original in self.originals.items()]
            )

        with contextlib.suppress(Exception):
            jax.vjp(call_with_float, self.originals[float_path])
            return True
        return False


def _is_float(value: object) -> bool:
    if isinstance(value, float | complex):
        return True
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and is_inexact(dtype)  # a PRNG key has no NumPy dtype


def _open_pytree(value: object) -> TreeNode | None:
    """Open one level of a pytree. Built-in containers and unregistered objects open as usual."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return None
    if value is None or isinstance(value, tuple | list | dict) or jax.tree_util.all_leaves([value]):
        return copying.open_node(value)
    pairs, structure = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    children: tree.Children = {_get_path_key(path[0]): child for path, child in pairs}
    return TreeNode(
        children, lambda children: jax.tree.unflatten(structure, list(children.values()))
    )


def _get_path_key(path_key: Any) -> str | int:
    if hasattr(path_key, "name"):
        return tree.Attribute(path_key.name)
    return path_key.idx if hasattr(path_key, "idx") else path_key.key
