"""What JAX users ordinarily do works, or gets a message of ours that names the remedy."""

import cloudpickle
import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import jaxscm as scm

START = scm.State([[0.3]], [[0.1]])


def one(student, teacher="erf", T=1.0, **options):
    return scm.Scenario(student, teacher, [[T]], **{"small_eta": True} | options)


def unsafe_log(x, c):
    return jnp.where(x > 0, c * jnp.log1p(x), -c * jnp.log1p(-x))


# Each is NaN or overflows on its way, and stands beside a form that does not.
UNSAFE = {
    "log": (unsafe_log, lambda x, c: c * jnp.sign(x) * jnp.log1p(abs(x))),
    "power": (
        lambda x, c: jnp.where(x > 0, x ** (2 * c), 0),
        lambda x, c: jnp.where(x > 0, jnp.where(x > 0, x, 1) ** (2 * c), 0),
    ),
    "root of zero": (
        lambda x, c: jnp.sqrt(c * jnp.maximum(x, 0) ** 4),
        lambda x, c: jnp.sqrt(c) * jnp.maximum(x, 0) ** 2,
    ),
    "overflow": (
        lambda x, c: jnp.where(x > 0, x, c * jnp.expm1(100 * x) / 100),
        lambda x, c: jnp.where(x > 0, x, c * jnp.expm1(100 * jnp.minimum(x, 0)) / 100),
    ),
}


@pytest.mark.parametrize("size", [0.6, 1.0])
@pytest.mark.parametrize("name", UNSAFE)
def test_nan_in_an_unused_branch_spoils_no_gradient(name, size, request):
    if (name, size) == ("overflow", 0.6):
        reason = "At x = 7.08 each operation's slope is finite, but their product overflows."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))

    def slopes(g):
        def mean(c, std):
            """Of g g′, as far out as the averages look."""
            activation = scm.Activation(lambda x: g(x, c), kinks=[0])
            x = std * np.linspace(-20, 20, 40)
            value, slope = jax.jvp(activation, [x], [jnp.ones_like(x)])
            return jnp.mean(value * slope * jnp.exp(x / 20))

        def rate(c, Q):
            problem = one(scm.Activation(lambda x: g(x, c), kinks=[0]))
            return scm.rates(problem, scm.State([[Q]], [[0.1]]), resolution=256).R[0, 0]

        return jax.jit(jax.grad(rate if name == "log" else mean, (0, 1)))(1.5, size)

    unsafe, safe = map(slopes, UNSAFE[name])
    np.testing.assert_allclose(unsafe, safe, rtol=1e-9, equal_nan=False)


def test_a_slope_that_overflows_is_right():
    naive = scm.Activation(lambda x: 1 / (1 + jnp.exp(-x)))
    assert jax.grad(lambda x: naive(x))(-800.0) == 0


def test_a_value_that_overflows_is_named():
    def naive(x):
        return jnp.log1p(jnp.exp(50 * x)) / 50

    with pytest.raises(
        scm.SolveError, match=r"'naive' is NaN or infinite near x = 14\.\d.*overflow"
    ):
        scm.solve(one(naive, T=9.0), scm.State([[9.0]], [[0.1]]), [1])
    with pytest.warns(scm.AccuracyWarning, match="'naive' is NaN or infinite"):
        scm.i2(naive, "erf", [[9, 1], [1, 9]])


@jax.custom_vjp
def squash(x, c):
    return jnp.tanh(c * x)


def squash_backward(given, back):
    slope = back / jnp.cosh(given[0] * given[1]) ** 2
    return slope * given[1], slope * given[0]


squash.defvjp(lambda x, c: (squash(x, c), (x, c)), squash_backward)


def test_a_custom_vjp_serves_as_activation_and_schedule():
    def final(g, c):
        problem = one(lambda x: g(x, c), eta=lambda t: g(t + 1, c))
        return scm.solve(problem, START, [1]).eps_g[-1]

    found, expected = (
        jax.value_and_grad(final, 1)(g, 0.8) for g in (squash, lambda x, c: jnp.tanh(c * x))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_a_custom_vjp_has_every_derivative():
    g = scm.Activation(lambda x: squash(x, 1.0))
    third = [jax.jacfwd(jax.jacfwd(jax.jacfwd(f)))(0.3) for f in (lambda x: g(x), jnp.tanh)]
    assert third[0] == pytest.approx(float(third[1]), rel=1e-12)


def test_a_term_with_a_custom_vjp_is_told_the_remedy():
    class Squashed(scm.Term):
        def rates(self, rates, now):
            return rates.plus(v=squash(now.state.v, jnp.ones(1)))

    with pytest.raises(ValueError, match=r"'Squashed'.*use custom_jvp"):
        scm.solve(one("erf", terms=Squashed()), START, [1])


@pytest.mark.parametrize("g", [jax.nn.relu, jax.nn.softplus, jax.nn.silu, jax.nn.relu6])
def test_a_scenario_passes_through_cloudpickle(g):
    problem = one(scm.Activation(g, kinks=[0, 6]))
    assert cloudpickle.loads(cloudpickle.dumps(problem)).student(0.3) == pytest.approx(
        float(g(0.3))
    )


def many(p):
    problem = one("erf", T=p[0], eta=p[1], weight_decay=p[2], drift=p[3])
    return scm.solve(problem, START, [2]).eps_g[-1]


POINT = jnp.array([1.0, 0.8, 0.1, 0.05])


def test_second_derivatives_and_forward_mode_for_many_numbers():
    gradient, direction = jax.jit(jax.grad(many)), jnp.array([1.0, -2, 0.5, 1])
    expected = (gradient(POINT + 1e-4 * direction) - gradient(POINT - 1e-4 * direction)) / 2e-4
    np.testing.assert_allclose(jax.hessian(jax.jit(many))(POINT) @ direction, expected, atol=1e-7)
    np.testing.assert_allclose(jax.jacfwd(many)(POINT), gradient(POINT), rtol=1e-7)
    with pytest.raises(ValueError, match=r"adjoint=diffrax.ForwardMode\(\)"):
        jax.jacfwd(jax.jit(many))(POINT)


STRICT = {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_debug_nans": True,
}
TWO = scm.Scenario("tanh", "tanh", np.eye(2), eta=0.5), scm.State(np.eye(2) / 3, np.eye(2) / 9)


CALLS = {
    "solve": lambda: (
        scm.solve(one("erf", eta=lambda t: 1 / (1 + t)), START, [0, 9], until=0.05).final.Q
    ),
    "grad of jit": lambda: jax.grad(jax.jit(many))(POINT),
    "sweep": lambda: scm.sweep(one("erf"), START, [1], {"eta": [0.5, 1]}).eps_g,
    "simulate": lambda: scm.simulate(*TWO, [1], dim=20, runs=2).eps_g,
    "fixed_point": lambda: scm.fixed_point(one("erf", weight_decay=0.1), START).escape_time,
    "convergence": lambda: scm.analysis.convergence(TWO[0]).optimal_eta,
    "functions": lambda: scm.trainable.normalized(scm.trainable.spline("gelu"))(jnp.ones((2, 3))),
    "start": lambda: scm.random_start(2, scm.graded_teacher(2), dim=100, key=0).Q,
}


@pytest.mark.parametrize("name", CALLS)
def test_strict_settings_change_nothing(name):
    before = {key: jax.config.values[key] for key in STRICT}
    try:
        for key, value in STRICT.items():
            jax.config.update(key, value)
        found = np.asarray(CALLS[name]())
    finally:
        for key, value in before.items():
            jax.config.update(key, value)
    np.testing.assert_array_equal(found, CALLS[name]())


def shown(x):
    """Its text, and all its public properties."""
    kind = type(x)
    names = [name for name in dir(kind) if isinstance(getattr(kind, name), property)]
    return repr(x), *(getattr(x, name) for name in names if name[0] != "_")


def curve():
    return scm.solve(one("erf", noise_std=0.1), scm.State([[0.3]], [[0.1]]), np.arange(4))


def settled():
    point = scm.fixed_point(one("erf", weight_decay=0.1), START)
    return *shown(point), point.perturbed(0.1)


def final_error(eta):
    return scm.objectives.final_log_error(scm.solve(one("erf", eta=eta), START, [2]))


ONES = jnp.ones(())
USES = {
    "solve": lambda: shown(curve()),
    "a derivative": lambda: jax.vjp(final_error, ONES)[1](ONES),
    "sweep": CALLS["sweep"],
    "simulate": lambda: shown(scm.simulate(*TWO, [1], dim=20, runs=2)),
    "fixed_point": settled,
    "convergence": lambda: shown(scm.analysis.convergence(TWO[0])),
    "teachers": lambda: (scm.graded_teacher(2), scm.saad_solla_start(2, 2, key=0)),
    "spectra": lambda: shown(scm.Spectrum([1, 2])),
    "schedules": lambda: shown(scm.schedules.piecewise_linear([0, 1], [1, 2])),
    "tables": lambda: shown(scm.activations.from_table(np.arange(5), np.arange(5) ** 2)),
    "optimize": lambda: shown(scm.optimize(lambda x: x * x, 0.5, optax.sgd(0.1), 2)),
    "plots": lambda: (
        (
            scm.plot.overview({"a": curve()}),
            scm.plot.activation("relu"),
            scm.plot.schedule(0.5, [0, 1]),
        )
        and plt.close("all")
    ),
}


@pytest.mark.parametrize("name", USES)
def test_it_works_without_jit_and_with_transfers_forbidden(name):
    for setting in (jax.transfer_guard("disallow_explicit"), jax.disable_jit()):
        with setting:
            found = USES[name]()
        jax.tree.map(np.testing.assert_array_equal, found, USES[name]())


@pytest.mark.parametrize("inner", [diffrax.Tsit5(), diffrax.Kvaerno3()])
def test_a_wrapped_solver_works(inner):
    found = scm.solve(one("erf"), START, [1], solver=diffrax.HalfSolver(inner))
    np.testing.assert_allclose(found.R, scm.solve(one("erf"), START, [1]).R, atol=1e-7)
