"""Where no derivative exists it is NaN, and all others are still right."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import finite_difference, scenario

import jaxscm as scm
from jaxscm.activations import Mixture
from jaxscm.schedules import piecewise_constant, piecewise_linear

ONE = scm.State([[0.25]], [[0.1]])


def test_identical_units_have_no_slope_only_where_they_part():
    def errors(p, **options):
        parting, norm, eta = p
        start = scm.State(Q=norm - parting * (1 - jnp.eye(2)), R=[[0.2], [0.2]])
        return scm.solve(scm.Scenario("relu", "relu", [[1]], eta), start, [0, 2], **options).eps_g

    point = np.array([0, 0.5, 0.5])
    with pytest.warns(scm.DerivativeWarning, match="identical or opposed"):
        first, last = jax.jacfwd(errors)(point)
    assert np.isfinite(first).all()
    assert np.isnan(last[0])
    for n in (1, 2):
        expected = finite_difference(lambda h, n=n: errors(point + h * np.eye(3)[n], rtol=1e-12)[1])
        assert last[n] == pytest.approx(expected, rel=1e-5)

    with pytest.warns(scm.DerivativeWarning):
        backwards = jax.jacrev(errors)(point)
    assert np.isnan(backwards[1, 0])
    np.testing.assert_allclose(backwards[:, 2], [first[2], last[2]], rtol=1e-6)


def test_a_kinked_unit_of_no_length():
    def error(Q, eta):
        return scm.solve(scenario("relu", T=[[1]], eta=eta), scm.State([[Q]], [[0]]), [1]).eps_g[0]

    with pytest.warns(scm.DerivativeWarning, match="no length"):
        by_Q, by_eta = jax.grad(error, (0, 1))(0.0, 1.0)
    assert np.isnan(by_Q)
    assert by_eta == pytest.approx(float(error(0.0, 1.01) - error(0.0, 0.99)) / 0.02, rel=1e-3)


def test_parallel_fields_at_one_state():
    problem = scm.Scenario("relu", "relu", [[1]])

    def error(rho):
        return scm.generalization_error(problem, scm.State([[1]], [[rho]]))

    def parted(c):
        return scm.rates(problem, scm.State(0.5 - c * (1 - jnp.eye(2)), [[0.2], [0.2]])).Q[0, 1]

    assert jax.grad(error)(1.0) == pytest.approx(-0.5)
    assert jax.hessian(error)(0.6) == pytest.approx(-1 / (2 * np.pi * 0.8))
    missing = [
        (jax.hessian(error), 1.0),
        (jax.grad(parted), 0.0),
        (jax.hessian(lambda rho: scm.i2("relu", "relu", [[1, rho], [rho, 1]])), -1.0),
    ]
    for derivative, point in missing:
        with pytest.warns(scm.DerivativeWarning):
            assert np.isnan(derivative(point))


def overlaps(eta, alpha, **fields):
    """Without a decay, R = 1 − 0.9 exp(−∫η)."""
    return scm.solve(scenario("linear", T=[[1]], eta=eta, **fields), ONE, alpha).R[:, 0, 0]


SWITCHED = {
    "named": lambda time, first: piecewise_constant([time], [first, 0.2]),
    "own": lambda time, first: lambda alpha: jnp.where(alpha < time, first, 0.2),
}


@pytest.mark.parametrize("kind", SWITCHED)
def test_a_jump_at_an_output_time_spoils_only_that_slope_at_that_time(kind):
    alpha = np.array([1.0, 2.0, 3.0])
    with pytest.warns(scm.DerivativeWarning, match="exactly at an output time"):
        found = jax.jacrev(lambda p: overlaps(SWITCHED[kind](*p), alpha))(np.array([2, 0.7]))
    left = 0.9 * np.exp([-0.7, -1.4, -1.6])
    expected = left[:, None] * [[0, 1], [np.nan, 2], [0.5, 2]]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-9)


def test_a_jump_that_does_not_move_takes_no_slope_away():
    found = jax.grad(lambda first: overlaps(SWITCHED["named"](2.0, first), [1, 2, 3])[1])(0.7)
    assert found == pytest.approx(1.8 * np.exp(-1.4), rel=1e-5)


def test_a_mere_corner_at_an_output_time_has_its_slope():
    found = jax.grad(lambda time: overlaps(piecewise_linear([0, time], [1, 0]), [2.0])[0])(2.0)
    assert found == pytest.approx(0.45 * np.exp(-1), rel=1e-5)


def test_two_jumps_at_one_time_can_move_only_together():
    def both(p):
        decay = piecewise_constant([p[0] + p[1]], [0, 0.3])
        return overlaps(piecewise_constant([p[0]], [0.7, 0.2]), [1, 3], weight_decay=decay)

    with pytest.warns(scm.DerivativeWarning, match="at the same time"):
        before, (together, apart) = jax.jacfwd(both)(np.array([2.0, 0]))
    assert before.tolist() == [0, 0]
    assert np.isnan(apart)
    ends = [both(np.array([2 + h, 0]))[1] for h in (1e-2, -1e-2)]
    assert together == pytest.approx(float(ends[0] - ends[1]) / 2e-2, rel=1e-3)


def test_two_jumps_of_one_function_can_move_only_together():
    """So early in a long run that another switch lies between the same two of its samples."""

    def found(p):
        def rate(alpha):
            first = jnp.where(alpha < 0.5, p[2], 0.7)
            return jnp.where(alpha < p[0], first, 0.2) * (alpha < p[0] + p[1])

        return overlaps(rate, [1, 3, 4000])[:2]

    point = np.array([2.0, 0, 0.7])
    left = 0.9 * np.exp([-0.7, -1.4])
    expected = left[:, None] * [[0, 0, 0.5], [0.7, np.nan, 0.5]]
    with pytest.warns(scm.DerivativeWarning, match="Two jumps of one schedule"):
        np.testing.assert_allclose(jax.jacrev(found)(point), expected, rtol=1e-5, atol=1e-9)


def test_a_jump_is_followed_where_it_meets_a_corner():
    def found(p):
        return overlaps(lambda alpha: jnp.minimum(alpha, p[0]) * (alpha < p[1]) / 4, [3])[0]

    expected = 0.9 * np.exp(-0.5) * np.array([0, 0.5])
    np.testing.assert_allclose(jax.grad(found)(np.array([2.0, 2])), expected, 1e-5, 1e-9)


def corner(at, height=1.0):
    return lambda x: height * jnp.abs(x - at)


TWO_KINKS = {
    "plain": lambda a, b, c: scm.Activation(lambda x: corner(a, c)(x) + corner(b)(x), [0.3]),
    "traced": lambda a, b, c: scm.Activation(lambda x: corner(a, c)(x) + corner(b)(x), [a, b]),
    "mixed": lambda a, b, c: Mixture([scm.Activation(corner(x), [x]) for x in (a, b)], [c, 1]),
}


@pytest.mark.parametrize("kind", TWO_KINKS)
def test_two_kinks_at_one_point_can_move_only_together(kind):
    def mean_slope(p):
        g = TWO_KINKS[kind](p[0], p[0] + p[1], p[2])
        return scm.i3(g, "linear", [[1, 0, 0], [0, 1, 1], [0, 1, 1]])

    with pytest.warns(scm.DerivativeWarning, match="Two kinks"):
        found = jax.jacfwd(mean_slope)(np.array([0.3, 0, 1]))
    density = np.exp(-(0.3**2) / 2) / np.sqrt(2 * np.pi)
    np.testing.assert_allclose(found, [-4 * density, np.nan, -math.erf(0.3 / 2**0.5)], rtol=1e-5)


def test_a_shared_kink_that_stays_put_takes_no_slope_away():
    def mean_slope(left):
        leaky = scm.Activation(lambda x: jnp.maximum(x, left * x), [0])
        return scm.i3(Mixture(["relu", leaky]), "linear", [[1, 0, 0], [0, 1, 1], [0, 1, 1]])

    assert jax.grad(mean_slope)(0.3) == pytest.approx(0.25, rel=1e-5)


def test_the_time_at_which_the_error_only_grazes_its_target():
    """ε_g = 0.525 exp ∫(η² − 2η) is lowest where η = 1 + α passes 2."""

    def outcome(until):
        problem = scm.Scenario("linear", "linear", [[1]], piecewise_linear([0, 2], [1, 3]))
        curve = scm.solve(problem, ONE, [0.5, 2], until=until)
        return jnp.array([curve.eps_g[0], curve.final.alpha])

    lowest = 0.525 * np.exp(-2 / 3)
    with pytest.warns(scm.DerivativeWarning, match="barely reaches"):
        np.testing.assert_array_equal(jax.jacrev(outcome)(lowest * (1 + 1e-6)), [0, np.nan])
    time = outcome(1.01 * lowest)[1]
    expected = 1 / (1.01 * lowest * (time**2 - 1))
    assert jax.jacrev(outcome)(1.01 * lowest)[1] == pytest.approx(float(expected), rel=1e-5)


def test_a_sweep_gives_such_a_slope_its_status():
    problem = scenario("linear", T=[[1]], eta=piecewise_constant([2], [0.7, 0.2]))
    over = {"eta.times": [[1.5], [2]]}
    with pytest.warns(scm.DerivativeWarning, match="1 of 2 points"):
        table = scm.sweep(problem, ONE, [1, 2, 3], over, wrt="eta", keep="eps_g")
    assert table["slope_status_eta.times"].values.ravel().tolist() == [0, scm.Status.NO_DERIVATIVE]
    assert not table["slope_status_eta.values"].any()
    assert np.isnan(table["d_eps_g_d_eta.times"]).sum() == 1
    assert (table["slope_error_eta.values"] < 1e-5).all()
