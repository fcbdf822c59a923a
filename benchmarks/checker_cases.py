"""Hard cases for a gradient checker: correct backward passes, each with its typical bugs.

`case.vjp(dy, *inputs)` is correct if `case.culprit` is None, and otherwise incorrect for that input
only. At a kink, any subgradient is correct. If f rounds or truncates an iteration, the gradient of
the exact function is correct.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import cos, exp, log, sign, sin, sqrt, tanh, where

Array = np.ndarray
type Sampler = Callable[[np.random.Generator], Array]


@dataclass(frozen=True)
class Case:
    name: str
    f: Callable
    vjp: Callable
    inputs: Callable[[np.random.Generator], tuple]
    culprit: int | None


CASES: list[Case] = []


def add_case(
    name: str, f: Callable, samplers: list[Sampler], correct_vjp: Callable, **bugs: Callable
) -> None:
    """Register the correct case, and a case per bug (an incorrect gradient of the first input)."""

    def sample_inputs(rng: np.random.Generator) -> tuple:
        return tuple(sampler(rng) for sampler in samplers)

    def vjp(dy: Array, *x: Array) -> tuple:
        return correct_vjp(dy, *x) if len(samplers) > 1 else (correct_vjp(dy, *x),)

    def make_incorrect_vjp(bug: Callable) -> Callable:
        return lambda dy, *x: (bug(dy, *x), *vjp(dy, *x)[1:])

    CASES.append(Case(name, f, vjp, sample_inputs, None))
    CASES.extend(
        Case(f"{name}: {bug_name}", f, make_incorrect_vjp(bug), sample_inputs, 0)
        for bug_name, bug in bugs.items()
    )


def add_elementwise(
    name: str, f: Callable, sampler: Sampler, derivative: Callable, **bugs: Callable
) -> None:
    """Register cases for an elementwise function, or for its sum, from its derivatives."""

    def make_vjp(derivative: Callable) -> Callable:
        return lambda dy, x: dy * derivative(x)

    add_case(
        name,
        f,
        [sampler],
        make_vjp(derivative),
        **{bug_name: make_vjp(bug) for bug_name, bug in bugs.items()},
    )


def make_normal(*shape: int, scale: float = 1, mean: float = 0) -> Sampler:
    return lambda rng: rng.normal(mean, scale, shape)


def make_uniform(low: float, high: float, *shape: int) -> Sampler:
    return lambda rng: rng.uniform(low, high, shape)


def make_log_spaced(low: float, high: float, size: int) -> Sampler:
    return lambda rng: np.logspace(low, high, size) * rng.uniform(0.6, 1, size)


def insert_values(*values: float, sampler: Sampler | None = None) -> Sampler:
    return lambda rng: rng.permutation(np.append((sampler or make_normal(12))(rng), values))


def make_integers(high: int, *shape: int) -> Sampler:
    """Return a sampler of integer-valued floats, which have many ties."""
    return lambda rng: rng.integers(1, high + 1, shape).astype(float)


def logistic(x: Array) -> Array:
    return (1 + tanh(x / 2)) / 2


def softmax(x: Array) -> Array:
    return exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


def is_row_max(x: Array) -> Array:
    return x == x.max(-1, keepdims=True)


def scatter_add(size: int, ids: Array, values: Array) -> Array:
    return np.bincount(ids, values, size)


# Kinks and ties
add_elementwise(
    "abs at zero",
    np.abs,
    insert_values(0, 0, 1e-12),
    sign,
    too_steep=lambda x: sign(x) + 1.5 * (x == 0),
)
add_elementwise(
    "L1 norm of a sparse vector",
    lambda x: np.abs(x).sum(),
    insert_values(*[0] * 40),
    lambda x: where(x < 0, -1.0, 1.0),
    nan=lambda x: x / np.abs(x),
)
add_elementwise(
    "clip on its bounds",
    lambda x: x.clip(-1, 1),
    insert_values(1, -1, 1 + 1e-9, 2),
    lambda x: 1.0 * (abs(x) <= 1),
    one_sided=lambda x: 1.0 * (x >= -1),
)
add_elementwise(
    "leaky ReLU at zero",
    lambda x: where(x > 0, x, x / 5),
    insert_values(0),
    lambda x: where(x >= 0, 1, 0.2),
    zero_at_zero=lambda x: (x > 0) + (x < 0) / 5,
)
add_elementwise(
    "softplus at zero",
    lambda x: np.logaddexp(0, x),
    insert_values(0),
    logistic,
    by_pieces=lambda x: (x > 0) - sign(x) * logistic(-abs(x)),
)
add_elementwise(
    "ReLU of zeros",
    lambda x: x.clip(0),
    make_normal(3, 4, scale=0),
    lambda x: (1 + sign(x)) / 2,
    no_mask=np.ones_like,
)
add_elementwise(
    "norm of zeros",
    np.linalg.norm,
    make_normal(5, scale=0),
    lambda x: x / (np.linalg.norm(x) or 1),
    nan=lambda x: x / np.linalg.norm(x),
)
add_elementwise(
    "row maxima with ties",
    lambda x: x.max(1, keepdims=True),
    make_integers(2, 5, 6),
    lambda x: is_row_max(x) / is_row_max(x).sum(1, keepdims=True),
    counts_all=is_row_max,
    counts_none=lambda x: is_row_max(x) * (is_row_max(x).sum(1, keepdims=True) == 1),
)
add_elementwise(
    "sum of maxima with ties",
    lambda x: x.max(1).sum(),
    make_integers(2, 8, 3),
    lambda x: np.eye(3)[x.argmax(1)],
    counts_all=is_row_max,
)
add_case(
    "sort with ties",
    np.sort,
    [make_integers(3, 12)],
    lambda dy, x: dy[x.argsort().argsort()],
    not_inverted=lambda dy, x: dy[x.argsort()],
)
add_case(
    "ReLU network at zero",
    lambda x, w, v: (x @ w).clip(0) @ v,
    [make_normal(2, 3, scale=0), make_normal(3, 6), make_normal(6, 2)],
    lambda dy, x, w, v: ((dz := dy @ v.T * (x @ w > 0)) @ w.T, x.T @ dz, (x @ w).clip(0).T @ dy),
    no_mask=lambda dy, x, w, v: dy @ v.T @ w.T,
)
add_elementwise("staircase", np.floor, insert_values(1, 0), np.zeros_like)

# Low precision
for dtype in np.float32, np.float16:
    add_elementwise(
        f"tanh in {dtype.__name__}",
        lambda x, dtype=dtype: tanh(x.astype(dtype)),
        make_normal(20),
        lambda x, dtype=dtype: 1 - tanh(x.astype(dtype)) ** 2,
        unsquared=lambda x: 1 - tanh(x),
    )
add_elementwise(
    "float32 hidden in float64",
    lambda x: np.pi * sin(np.float32(x)).astype(float).sum(),
    make_normal(30),
    lambda x: np.pi * cos(x),
    short_pi=lambda x: 3.1 * cos(x),
)
add_elementwise("float32 backward only", exp, make_normal(9), lambda x: exp(np.float32(x)))
add_elementwise(
    "six decimals", lambda x: np.round(sin(x), 6), make_normal(9), cos, sign=lambda x: -cos(x)
)
add_elementwise(
    "cancellation", lambda x: (1e9 + x**2) - 1e9, make_normal(9), lambda x: 2 * x, half=lambda x: x
)
add_case(
    "float32 product",
    lambda x, w: tanh(x @ w),
    [lambda rng: rng.normal(size=(5, 7)).astype("f"), lambda rng: rng.random((7, 3), "f") / 2],
    lambda dy, x, w: ((dz := dy / np.cosh(x @ w) ** 2) @ w.T, x.T @ dz),
    linear=lambda dy, x, w: dy @ w.T,
)

# Scales
for power in -50, -8, 8:
    add_elementwise(
        f"norm at 1e{power}",
        np.linalg.norm,
        make_normal(7, scale=10.0**power),
        lambda x: x / np.linalg.norm(x),
        doubled=lambda x: 2 * x / np.linalg.norm(x),
    )
    add_elementwise(
        f"sine at 1e{power}",
        lambda x: 1 + sin(x),
        make_normal(7, scale=10.0**power),
        cos,
        zero=np.zeros_like,
        sign=lambda x: -cos(x),
    )
add_elementwise(
    "tiny output",
    lambda x: 1e-40 * x**3,
    make_normal(8),
    lambda x: 3e-40 * x**2,
    power=lambda x: 3e-40 * x**3,
)
add_elementwise(
    "large offset",
    lambda x: 1e10 + (x**2).mean(),
    make_normal(10),
    lambda x: x / 5,
    summed=lambda x: 2 * x,
)
add_elementwise(
    "mixed scales",
    np.square,
    make_log_spaced(-4, 4, 9),
    lambda x: 2 * x,
    floored=lambda x: 2 * x.clip(1e-3),
)
add_elementwise(
    "high frequency",
    lambda x: cos(1e5 * x),
    make_normal(8),
    lambda x: -1e5 * sin(1e5 * x),
    no_chain=lambda x: -sin(1e5 * x),
)
add_elementwise(
    "narrow step",
    lambda x: tanh(1e6 * (x - 1)),
    insert_values(1, 1 + 1e-6),
    lambda x: 1e6 * (1 - tanh(1e6 * (x - 1)) ** 2),
)
add_elementwise(
    "saturated logistic", logistic, make_uniform(30, 200, 9), lambda x: logistic(x) * logistic(-x)
)
add_case(
    "sharp softmax",
    softmax,
    [make_normal(4, 5, scale=60)],
    lambda dy, x: softmax(x) * (dy - (dy * softmax(x)).sum(1, keepdims=True)),
)

# Domain boundaries
add_elementwise(
    "log over 50 decades",
    log,
    make_log_spaced(-50, 0, 11),
    lambda x: 1 / x,
    padded=lambda x: 1 / (x + 1e-12),
)
add_elementwise(
    "root near zero",
    sqrt,
    make_log_spaced(-14, 1, 8),
    lambda x: 0.5 / sqrt(x),
    doubled=lambda x: 1 / sqrt(x),
)
add_elementwise(
    "power at zero",
    lambda x: x**1.5,
    insert_values(0, 0, 0, sampler=make_uniform(0, 2, 5)),
    lambda x: 1.5 * sqrt(x),
    no_factor=sqrt,
)
add_elementwise(
    "logit near both ends",
    lambda p: log(p) - np.log1p(-p),
    insert_values(1e-10, 1 - 1e-9, 1 - 1e-6, sampler=make_uniform(0, 1, 5)),
    lambda p: 1 / (p - p * p),
    clipped=lambda p: 1 / (p - p * p).clip(1e-7),
    one_term=lambda p: 1 / p,
)
add_elementwise(
    "arctanh near one",
    np.arctanh,
    lambda rng: 1 - make_log_spaced(-9, -1, 6)(rng),
    lambda x: 1 / ((1 - x) * (1 + x)),
    sign=lambda x: 1 / (1 + x * x),
)
add_elementwise(
    "nearly constant std",
    np.std,
    make_normal(9, mean=5, scale=1e-7),
    lambda x: (x - x.mean()) / (9 * x.std()),
    bessel=lambda x: (x - x.mean()) / (8 * x.std()),
)


# Solvers that stop early
def iterate(step: Callable[[Array], Array], z: Array, tolerance: float) -> Array:
    for _ in range(500):
        if not np.abs((z_next := step(z)) - z).max() > tolerance:
            break
        z = z_next
    return z


for tolerance in 1e-5, 1e-7, 1e-10:

    def solve_kepler(m: Array, tolerance: float = tolerance) -> Array:
        return iterate(lambda e: m + sin(e) / 2, m, tolerance)

    add_elementwise(
        f"Kepler's equation to {tolerance}",
        solve_kepler,
        make_normal(5),
        lambda m, solve=solve_kepler: 1 / (1 - cos(solve(m)) / 2),
        one_step=lambda m, solve=solve_kepler: 1 + cos(solve(m)) / 2,
    )
add_elementwise(
    "Newton's root",
    lambda a: iterate(lambda z: (z + a / z) / 2, a, 1e-6),
    make_uniform(1, 9, 6),
    lambda a: 0.5 / sqrt(a),
    short=lambda a: 0.499 / sqrt(a),
)

# Small, sparse or masked errors
add_elementwise(
    "GELU's constant",
    lambda x: x * logistic(1.702 * x),
    make_normal(10),
    lambda x: (s := logistic(1.702 * x)) * (1 + 1.702 * x * (1 - s)),
    short=lambda x: (s := logistic(1.702 * x)) * (1 + 1.7 * x * (1 - s)),
)
add_elementwise(
    "variance of 5000",
    np.var,
    make_normal(5000),
    lambda x: (x - x.mean()) / 2500,
    bessel=lambda x: 2 * (x - x.mean()) / 4999,
)
add_elementwise(
    "smoothed norm",
    lambda x: sqrt(x @ x + 1e-4),
    make_normal(6),
    lambda x: x / sqrt(x @ x + 1e-4),
    no_epsilon=lambda x: x / sqrt(x @ x),
)
add_case(
    "differences",
    np.diff,
    [make_normal(3000)],
    lambda dy, x: -np.diff(dy, prepend=0, append=0),
    last_element=lambda dy, x: -np.diff(dy, prepend=0, append=dy[-1]),
)
add_case(
    "product",
    np.prod,
    [make_uniform(0.5, 2, 6)],
    lambda dy, x: dy * x.prod() / x,
    ignores_dy=lambda dy, x: x.prod() / x,
    clips_dy=lambda dy, x: np.clip(dy, -5, 5) * x.prod() / x,
)
add_case(
    "small plus large",
    lambda small, large: large + sin(small) ** 2,
    [make_normal(6, scale=1e-5), make_normal(6, scale=1e6)],
    lambda dy, s, _: (dy * sin(2 * s), dy),
    half=lambda dy, s, _: dy * sin(s) * cos(s),
)
add_case(
    "bias before centring",
    lambda b, x: (x + b) - (x + b).mean(0),
    [make_normal(3), make_normal(7, 3)],
    lambda dy, b, x: ((dx := dy - dy.mean(0)).sum(0), dx),
    summed=lambda dy, b, x: dy.sum(0),
)
add_case(
    "gather",
    lambda x, ids: x[ids],
    [make_normal(4), lambda rng: rng.integers(0, 4, 9)],
    lambda dy, x, ids: (scatter_add(4, ids, dy), None),
    averaged=lambda dy, x, ids: scatter_add(4, ids, dy / np.bincount(ids)[ids]),
)
add_case(
    "solve with views",
    np.linalg.solve,
    [lambda rng: (rng.normal(size=(4, 4)) + 5 * np.eye(4)).T, lambda rng: rng.normal(size=8)[::-2]],
    lambda dy, a, b: (-np.outer(db := np.linalg.solve(a.T, dy), np.linalg.solve(a, b)), db),
    transposed=lambda dy, a, b: -np.outer(np.linalg.solve(a, b), np.linalg.solve(a.T, dy)),
)
add_case(
    "broadcast gain",
    np.multiply,
    [make_normal(3), lambda rng: np.broadcast_to(rng.random(3), (4, 3))],
    lambda dy, g, x: ((dy * x).sum(0), dy * g),
    unsummed=lambda dy, g, x: dy * x,
    averaged=lambda dy, g, x: (dy * x).mean(0),
)
add_elementwise(
    "global dropout",
    lambda x: x**2 * (np.random.rand(20) < 0.6),
    make_normal(20),
    lambda x: 2 * x * (np.random.rand(20) < 0.6),
    no_mask=lambda x: 2 * x,
)
