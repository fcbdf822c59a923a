"""The tracing rule of each supported numpy function. A new function needs one table entry."""

import functools
import math
import operator
import sys
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..ops import Op
from . import arithmetic, contractions, indexing, reductions, shapes
from .arithmetic import make_logical_rule, trace_elementwise, trace_where
from .context import Rule, Value
from .promotion import apply_type_promotion
from .reductions import trace_max, trace_min, trace_sum
from .shapes import make_view_rule, trace_full_like

# Each of these ufuncs is the `Op` of the same name.
_PRIMITIVE_UFUNCS = """
add subtract multiply divide maximum minimum less less_equal equal not_equal absolute copysign sign
floor sqrt exp expm1 log log2 log10 log1p tanh sin cos arctan
""".split()  # noqa: SIM905
_VIEW_FUNCTIONS = (
    *(np.squeeze, np.expand_dims, np.swapaxes, np.moveaxis, np.flip, np.fliplr, np.flipud),
    *(np.atleast_1d, np.atleast_2d, np.broadcast_to, sliding_window_view),
)
_SPLIT_FUNCTIONS = (np.split, np.array_split, np.hsplit, np.vsplit)

# Ufuncs that decompose into several operations. `apply_type_promotion` sets their dtypes.
_COMPOSITE_UFUNCS: dict[np.ufunc, Rule] = {
    np.heaviside: lambda a, at_zero: trace_where(a == 0, at_zero, np.maximum(np.sign(a), 0)),
    np.fabs: np.abs,
    np.ceil: lambda a: -np.floor(-a) if a.dtype.kind == "f" else a,
    np.trunc: arithmetic.trace_trunc,
    np.rint: arithmetic.trace_rint,
    np.fmod: arithmetic.trace_fmod,
    np.floor_divide: lambda a, b: arithmetic.trace_divmod(a, b)[0],
    np.remainder: lambda a, b: arithmetic.trace_divmod(a, b)[1],
    np.reciprocal: lambda a: (1 / a).astype(a.dtype, copy=False),
    np.square: lambda a: a * a,
    np.power: arithmetic.trace_power,
    np.exp2: lambda a: trace_elementwise(Op.POWER, 2.0, a),
    np.hypot: arithmetic.trace_hypot,
    np.logaddexp: arithmetic.trace_logaddexp,
    np.tan: lambda a: np.sin(a) / np.cos(a),
    np.sinh: arithmetic.trace_sinh,
    np.cosh: lambda a: 1 + 2 * np.sinh(a / 2) ** 2,
    np.arcsinh: arithmetic.trace_arcsinh,
    np.arctanh: lambda a: np.copysign(np.log1p(2 * abs(a) / (1 - abs(a))) / 2, a),
}

#: The rules, keyed by function since names are ambiguous: `np.linalg.trace` is not `np.trace`.
RULES: dict[Callable[..., Value], Rule] = {
    # Elementwise
    **{
        getattr(np, name): functools.partial(trace_elementwise, Op[name.upper()])
        for name in _PRIMITIVE_UFUNCS
    },
    **{
        ufunc: functools.partial(apply_type_promotion, ufunc, rule)
        for ufunc, rule in _COMPOSITE_UFUNCS.items()
    },
    np.divmod: lambda a, b: (a // b, a % b),
    np.logical_and: make_logical_rule(np.minimum),
    np.logical_or: make_logical_rule(np.maximum),
    np.logical_xor: make_logical_rule(np.not_equal),
    np.logical_not: make_logical_rule(lambda a: a == 0),
    np.bitwise_and: make_logical_rule(np.minimum, is_bitwise=True),
    np.bitwise_or: make_logical_rule(np.maximum, is_bitwise=True),
    np.bitwise_xor: make_logical_rule(np.not_equal, is_bitwise=True),
    np.invert: make_logical_rule(lambda a: a == 0, is_bitwise=True),
    np.greater: lambda a, b: trace_elementwise(Op.LESS, b, a),
    np.greater_equal: lambda a, b: trace_elementwise(Op.LESS_EQUAL, b, a),
    np.isnan: lambda a: a != a,
    np.isinf: lambda a: abs(a) == math.inf,
    np.isfinite: lambda a: abs(a) < math.inf,
    np.astype: arithmetic.trace_astype,
    np.where: trace_where,
    np.clip: arithmetic.trace_clip,
    np.negative: lambda a: trace_elementwise(Op.NEGATIVE, a),
    np.positive: lambda a: a.wrap_result(a.view),
    np.round: lambda a: a.wrap_result(a.view) if a.dtype.kind == "i" else np.rint(a),
    # Reductions and contractions
    np.sum: trace_sum,
    np.add.reduce: lambda a, axis=0, **kwargs: trace_sum(a, axis, **kwargs),
    np.max: trace_max,
    np.amax: trace_max,
    np.min: trace_min,
    np.amin: trace_min,
    np.argmax: reductions.trace_argmax,
    np.argmin: lambda a, *args, **kwargs: reductions.trace_argmax(-1.0 * a, *args, **kwargs),
    np.any: lambda a, *args, **kwargs: trace_max(a != 0, *args, **kwargs),
    np.all: lambda a, *args, **kwargs: ~trace_max(a == 0, *args, **kwargs),
    np.mean: reductions.trace_mean,
    np.var: reductions.trace_var,
    np.std: lambda *args, **kwargs: np.sqrt(reductions.trace_var(*args, **kwargs)),
    np.linalg.norm: reductions.trace_norm,
    np.trace: lambda a: trace_sum(np.diagonal(a), -1),
    np.linalg.trace: lambda a, *, offset=0: trace_sum(shapes.trace_diagonal(a, offset, -2, -1), -1),
    np.prod: reductions.trace_prod,
    np.cumsum: reductions.trace_cumsum,
    np.matmul: contractions.trace_matmul,
    np.linalg.matmul: contractions.trace_matmul,
    np.dot: contractions.trace_dot,
    np.tensordot: contractions.trace_tensordot,
    np.linalg.tensordot: contractions.trace_tensordot,
    np.einsum: contractions.trace_einsum,
    np.vdot: lambda a, b: contractions.trace_matmul(np.ravel(a), np.ravel(b)),
    np.outer: lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    np.linalg.outer: lambda a, b: a[:, None] * b,
    # Indexing
    operator.getitem: indexing.trace_getitem,
    operator.setitem: indexing.trace_setitem,
    np.copyto: lambda dst, src: dst.__setitem__(..., src),
    np.add.at: indexing.trace_add_at,
    np.take: indexing.trace_take,
    np.take_along_axis: indexing.trace_take_along_axis,
    np.put_along_axis: indexing.trace_put_along_axis,
    # Shape manipulation
    **{function: make_view_rule(function) for function in _VIEW_FUNCTIONS},
    **{function: make_view_rule(function, returns_list=True) for function in _SPLIT_FUNCTIONS},
    np.transpose: shapes.trace_transpose,
    np.reshape: shapes.trace_reshape,
    np.ravel: lambda a: a.reshape(-1),
    np.concatenate: shapes.trace_concatenate,
    np.append: lambda a, values, axis=None: shapes.trace_concatenate([a, values], axis),
    np.stack: shapes.trace_stack,
    np.hstack: shapes.trace_hstack,
    np.vstack: lambda arrays: shapes.trace_concatenate([np.atleast_2d(a) for a in arrays]),
    np.column_stack: shapes.trace_column_stack,
    np.tile: shapes.trace_tile,
    np.repeat: shapes.trace_repeat,
    np.roll: shapes.trace_roll,
    np.delete: shapes.trace_delete,
    np.pad: shapes.trace_pad,
    np.diagonal: shapes.trace_diagonal,
    np.linalg.diagonal: lambda a, *, offset=0: shapes.trace_diagonal(a, offset, -2, -1),
    np.diag: shapes.trace_diag,
    np.diagflat: lambda a, k=0: shapes.trace_diag(a.flatten(), k),
    np.tril: shapes.make_triangle_rule(np.tril),
    np.triu: shapes.make_triangle_rule(np.triu),
    # Array creation and metadata
    np.copy: lambda a, order="K": a.wrap_view(a.view),
    np.full_like: trace_full_like,
    np.ones_like: lambda a, *args, **kwargs: trace_full_like(a, 1, *args, **kwargs),
    np.zeros_like: lambda a, *args, **kwargs: trace_full_like(a, 0, *args, **kwargs),
    np.empty_like: lambda a, *args, **kwargs: trace_full_like(a, 0, *args, **kwargs),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}

#: Ufuncs by module and name, for modules that are optional or private and so are not imported here.
EXTERNAL_RULES: dict[tuple[str, str], Rule] = {
    ("scipy.special", "erf"): functools.partial(trace_elementwise, Op.ERF),
    ("scipy.special", "erfc"): functools.partial(trace_elementwise, Op.ERFC),
    ("scipy.special", "exp2"): np.exp2,
    ("scipy.special", "expm1"): np.expm1,
    ("scipy.special", "log1p"): np.log1p,
    ("scipy.special", "round"): np.rint,
    ("scipy.special", "expit"): lambda a: 1 / (1 + np.exp(-a)),
    ("scipy.special", "log_expit"): lambda a: -np.logaddexp(0, -a),
    ("scipy.special", "ndtr"): lambda a: 0.5 * trace_elementwise(Op.ERFC, a * -math.sqrt(0.5)),
    ("numpy._core.umath", "clip"): arithmetic.trace_clip,  # `ndarray.clip` with traced bounds
}


def find_rule(function: Callable[..., Value]) -> Rule | None:
    """Return the tracing rule of `function`, or None if it is not supported."""
    if rule := RULES.get(function):
        return rule
    for (module_name, name), rule in EXTERNAL_RULES.items():
        if getattr(sys.modules.get(module_name), name, None) is function:
            return functools.partial(apply_type_promotion, function, rule)
    return None
