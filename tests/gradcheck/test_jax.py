import numpy as np
import pytest

from bprop.gradcheck import check_jax

jax = pytest.importorskip("jax")
jnp = jax.numpy


def get_failed_arguments(report):
    return [finding.argument for finding in report.findings]


def test_a_custom_vjp_is_checked_in_float64(rng):
    def make_gathered_square(factor):
        f = jax.custom_vjp(lambda x, ids: x[ids] ** 2)
        f.defvjp(
            lambda x, ids: (f(x, ids), (x, ids)),
            lambda residuals, dy: (
                factor * residuals[0] * (0 * residuals[0]).at[residuals[1]].add(dy),
                None,
            ),
        )
        return f

    x, ids, x64 = jax.numpy.asarray(rng.normal(size=4)), np.array([0, 3, 3]), jax.config.x64_enabled
    report = check_jax(make_gathered_square(2), x, ids)
    assert report and report.agreement < 1e-8
    assert get_failed_arguments(check_jax(make_gathered_square(1), x, ids)) == [0]
    assert jax.config.x64_enabled == x64


def make_affine(factor):
    f = jax.custom_vjp(lambda p, x: p["layers"][0] * x + p["bias"])
    f.defvjp(
        lambda p, x: (f(p, x), (p, x)),
        lambda residuals, g: (
            {"layers": [factor * g * residuals[1]], "bias": g.sum()},
            g * residuals[0]["layers"][0],
        ),
    )
    return f


def test_every_floating_point_leaf_of_a_pytree_is_checked():
    inputs = {"layers": [jnp.ones(3, jnp.bfloat16)], "bias": 0.5}, jnp.arange(3.0)
    report = check_jax(make_affine(1), *inputs)
    assert report and len(report.checked) == 3
    assert get_failed_arguments(check_jax(make_affine(-7), *inputs)) == ["input 0['layers'][0]"]


def test_parameters_of_a_pytree_callable_are_checked():
    params = {"layers": [jnp.ones(3)], "bias": jnp.zeros(())}
    report = check_jax(jax.tree_util.Partial(make_affine(2), params), jnp.arange(3.0))
    assert len(report.checked) == 3 and len(report.findings) == 1


def test_prng_keys_and_static_floats_are_excluded():
    def f(x, key, *, rate):
        return x * jax.random.bernoulli(key, float(rate), x.shape) * x

    for key in jax.random.key(0), jax.random.PRNGKey(0):
        report = check_jax(f, jnp.arange(6.0), key, rate=0.7)
        assert report and "rate" in report.notes[0]


def test_complex_gradients_follow_the_jax_convention():
    z = jnp.array([1 + 2j, 0.3 - 1j])
    assert check_jax(lambda z: (jnp.exp(z), jnp.abs(z)), z)


def make_sine(tangent):
    f = jax.custom_jvp(jnp.sin)
    f.defjvp(lambda xs, ts: (f(xs[0]), tangent(xs[0], ts[0])))
    return f


def test_a_custom_jvp_is_checked_in_forward_mode():
    def wrap_in_while_loop(f):
        return lambda x: jax.lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x)
        )

    x = jnp.array([0.3, 1.0])
    assert check_jax(wrap_in_while_loop(make_sine(lambda x, t: t * jnp.cos(x))), x)
    assert (
        check_jax(wrap_in_while_loop(make_sine(lambda x, t: -2 * t * jnp.cos(x))), x).verdict
        == "fail"
    )
    assert check_jax(make_sine(lambda x, t: t**3 * jnp.cos(x)), x).verdict == "fail"


def test_order_2_detects_an_incorrect_second_derivative():
    x, detached_sine = (
        jnp.array([0.3, 1.0]),
        make_sine(lambda x, t: t * jax.lax.stop_gradient(jnp.cos(x))),
    )
    assert check_jax(jnp.tanh, x, order=2) and check_jax(detached_sine, x)
    assert check_jax(detached_sine, x, order=2).verdict == "fail"


def test_a_float32_only_scan_passes():
    def f(x):
        return jax.lax.scan(lambda h, row: (jnp.tanh(h + row), h), jnp.zeros(2, "f4"), x)

    assert check_jax(f, jnp.linspace(-1, 1, 6).reshape(3, 2))


def test_a_sparse_input_passes(rng):
    from jax.experimental import sparse

    matrix = sparse.BCOO.fromdense(np.diag([1.0, 2.0, 3.0]))
    report = check_jax(lambda matrix, x: jnp.tanh(matrix @ x), matrix, rng.normal(size=3))
    assert report, report
