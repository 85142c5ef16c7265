"""Slopes that need more than their curves do, against the equations for one unit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import plain_erf, scenario
from scipy.integrate import solve_ivp
from scipy.special import erf

import jaxscm as scm

START = scm.State([[0.5]], [[0.2]])
ONE = scm.State([[0.25]], [[0.1]])


def normal_rule(points):
    z = np.linspace(-8, 8, points)
    return z, np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()


def by_quadrature(change, of, small_eta):
    """dε_g(5)/dc for tanh that learns erf, where `of` gains c × `change`. By a complex step."""
    c = 1e-20j
    (fine, fine_weights), (rough, rough_weights) = normal_rule(1600), normal_rule(64)
    weights = np.outer(fine_weights, rough_weights)

    def fields(Q, R):
        if of == "teacher":
            y = fine[:, None]
            x = R * y + np.sqrt(Q - R * R) * rough
            return x, y, erf(y / 2**0.5) + c * change(y)[0] - np.tanh(x), np.cosh(x) ** -2
        x = np.sqrt(Q) * fine[:, None]
        y = R / Q * x + np.sqrt(1 - R * R / Q) * rough
        label = erf(y.real / 2**0.5) + 1j * y.imag * np.exp(-(y.real**2) / 2) * (2 / np.pi) ** 0.5
        value, slope = change(x.real)
        return x, y, label - np.tanh(x) - c * value, np.cosh(x) ** -2 + c * slope

    def rates(_, s):
        x, y, error, slope = fields(*s[:2] + c * s[2:])
        kick = slope * error
        both = np.sum(weights * [2 * kick * x + kick**2 * (not small_eta), kick * y], axis=(1, 2))
        return [*both.real, *both.imag / c.imag]

    end = solve_ivp(rates, (0, 5), [0.5, 0.2, 0, 0], "DOP853", rtol=1e-8, atol=1e-11).y[:, -1]
    error = np.sum(weights * fields(*end[:2] + c * end[2:])[2] ** 2) / 2
    return error.real, error.imag / c.imag


def wave(k):
    return lambda x, xp=np: (xp.sin(k * x), k * xp.cos(k * x))


def bump(x, xp=np):
    height = xp.exp(-(((x - 0.3) / 0.02) ** 2) / 2)
    return height, -height * (x - 0.3) / 0.02**2


def changed(change, of, small_eta, **options):
    def error(c):
        functions = {"student": "tanh", "teacher": "erf"}
        plain = jnp.tanh if of == "student" else plain_erf
        functions[of] = lambda x: plain(x) + c * change(x, jnp)[0]
        problem = scm.Scenario(**functions, T=[[1]], small_eta=small_eta)
        curve = scm.solve(problem, START, [5], **options)
        return curve.eps_g[-1], curve.status

    return jax.grad(error, has_aux=True)


@pytest.mark.parametrize(
    ("change", "of", "small_eta"),
    [(wave(8), "student", False), (wave(20), "student", True), (bump, "teacher", True)],
    ids=["a wave", "a fast wave", "a bump in the teacher"],
)
def test_a_parameter_that_adds_detail_refines_the_averages(change, of, small_eta):
    error, expected = by_quadrature(change, of, small_eta)
    promise = 1e-5 if small_eta else 1e-3
    found, _ = changed(change, of, small_eta)(0.0)
    assert found == pytest.approx(expected, rel=promise, abs=promise * 1e-3 * error)


def test_where_the_grids_are_fixed_such_a_slope_is_flagged():
    """Neither the grid of the run nor that of its check would show the bump."""
    _, status = jax.jit(changed(bump, "student", True, throw=False))(0.0)
    assert status == scm.Status.INACCURATE


def test_a_kink_that_only_the_slope_has_is_named():
    with pytest.warns(scm.AccuracyWarning, match="slopes may be off.*declare any kinks"):
        changed(lambda x, xp: [xp.abs(x - 0.3)], "student", True)(0.0)


def test_each_slope_has_its_own_error_and_status():
    """Too short a series spoils the slope by η, and not that by a noise which is zero."""
    problem = scm.Scenario("erf", "erf", [[1]], eta=2.0)
    wrt = ["eta", "noise_std"]
    exact = scm.sensitivity(problem, START, [2, 10], wrt)
    assert exact.errors["eta"] < 1e-5
    assert exact.status["eta"] == scm.Status.SUCCESS

    options = {"method": "pair-series:order=12,tolerance=1e-4"}
    with pytest.warns(scm.AccuracyWarning):
        rough = scm.sensitivity(problem, START, [2, 10], wrt, **options)
    missed = abs(rough["eta"][-1] / exact["eta"][-1] - 1)
    assert 1e-3 < missed < rough.errors["eta"] < 10 * missed
    assert [int(rough.status[x]) for x in wrt] == [scm.Status.INACCURATE, scm.Status.SUCCESS]


def test_a_slope_is_followed_through_implicit_steps_while_the_run_rests():
    """The slope y of R by the size of a swinging decay has y′ = −y − (1 + cos ωα)."""
    omega = 2e-3

    def overlap(c):
        def decay(alpha):
            return c * (1 + jnp.cos(omega * alpha))

        problem = scenario("linear", T=[[1]], weight_decay=decay)
        curve = scm.solve(problem, scm.State([[1]], [[1]]), alpha)
        return curve.R[:, 0, 0], curve.steps

    alpha = np.linspace(1e3, 3e5, 7)
    slopes, steps = jax.jacfwd(overlap, has_aux=True)(0.0)
    swing = (np.cos(omega * alpha) + omega * np.sin(omega * alpha)) / (1 + omega**2)
    np.testing.assert_allclose(slopes, -1 - swing, atol=2e-5)
    assert steps < 10_000


def log_error_of_one_unit(g, eta, end=None):
    """Or, with no `end`, the time at which ε_g is 1e-10. It follows a = R − 1 and b² = Q − R²."""
    (y, y_weights), (u, u_weights) = normal_rule(121), normal_rule(41)
    y = y[:, None]
    weights = np.outer(y_weights, u_weights)
    value, slope = {
        "erf": (lambda x: erf(x / 2**0.5), lambda x: (2 / np.pi) ** 0.5 * np.exp(-x * x / 2)),
        "tanh": (np.tanh, lambda x: np.cosh(x) ** -2),
    }.get(g, (lambda x: x, np.ones_like))

    def smooth(a, b):
        x = (1 + a) * y + b * u
        error = value(y) - value(x)
        kick = slope(x) * error
        return np.sum(weights * [kick * y, 2 * b * kick * u, kick**2, error**2 / 2], axis=(1, 2))

    def relu(a, b):
        angle = np.arctan2(b, 1 + a)
        lag = (angle - np.sin(angle) * np.cos(angle)) / (2 * np.pi)
        error = (a * a + b * b) / 4 + ((1 + a) * angle - b) / (2 * np.pi)
        return -a / 2 - lag, b * np.sin(angle) ** 2 / np.pi - b * b, 2 * error - lag, error

    def averages(s):
        return (relu if g == "relu" else smooth)(s[0], np.sqrt(s[1]))

    def rates(_, s):
        along, across, kicks, _ = averages(s)
        return eta * along, eta * across + eta**2 * kicks

    def target(_, s):
        return np.log(averages(s)[-1] / 1e-10)

    target.terminal = end is None
    run = solve_ivp(
        rates, [0, end or 1e3], [-0.9, 0.24], "DOP853", rtol=1e-9, atol=1e-18, events=target
    )
    return run.t[-1] if end is None else np.log(averages(run.y[:, -1])[-1])


@pytest.mark.parametrize("g", ["linear", "erf", "relu", "tanh"])
def test_the_slope_of_the_logarithm_of_a_tiny_error(g):
    def log_error(eta):
        return scm.objectives.final_log_error(scm.solve(scm.Scenario(g, g, [[1]], eta), ONE, [end]))

    end = log_error_of_one_unit(g, 0.5)
    ends = [log_error_of_one_unit(g, 0.5 + h, end) for h in (1e-3, -1e-3)]
    expected = end * (2 * 0.5 - 2) if g == "linear" else (ends[0] - ends[1]) / 2e-3
    assert jax.grad(log_error)(0.5) == pytest.approx(expected, rel=1e-3 if g == "tanh" else 5e-5)


def test_the_slope_of_the_rates_is_refined_too():
    def rate(c):
        problem = scm.Scenario(lambda x: jnp.tanh(x) + c * jnp.sin(8 * x), "linear", [[1]])
        return scm.rates(problem, scm.State([[0.5]], [[0]])).Q[0, 0]

    def directly(c):
        """With R = 0, the teacher's output only adds its variance to the squared error."""
        z, weights = normal_rule(801)
        x = 0.5**0.5 * z
        value = np.tanh(x) + c * np.sin(8 * x)
        slope = np.cosh(x) ** -2 + 8 * c * np.cos(8 * x)
        return weights @ (-2 * slope * value * x + slope**2 * (1 + value**2))

    assert jax.grad(rate)(0.0) == pytest.approx(directly(1e-20j).imag / 1e-20, rel=1e-3)
