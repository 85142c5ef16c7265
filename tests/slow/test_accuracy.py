"""A curve is right, or the user is told."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALPHA, START, gap, scenario
from scipy.integrate import solve_ivp

import jaxscm as scm


@pytest.mark.filterwarnings("ignore::jaxscm.AccuracyWarning")
def test_truncation_error_is_honest_as_the_norms_grow():
    """A GELU that the library does not recognise, against the closed form."""
    gelu, statuses = scm.Activation(lambda x: jax.nn.gelu(x, approximate=False)), set()
    for norm in (1, 2, 3, 5, 8, 16):
        T = norm * np.diag([0.5, 1])
        curve = scm.solve(scenario(gelu, T=T), START, ALPHA, resolution=32)
        error = gap(curve, scm.solve(scenario("gelu", T=T), START, ALPHA))
        assert error < 20 * curve.truncation_error + 1e-8
        assert curve.truncation_error < 100 * error
        assert error < 1e-6 or curve.status == scm.Status.INACCURATE
        statuses.add(int(curve.status))
    assert statuses == {scm.Status.SUCCESS, scm.Status.INACCURATE}


def test_a_chosen_order_reports_its_error_and_does_not_warn():
    exact = scm.solve(scenario("relu"), START, ALPHA)
    assert exact.truncation_error == 0
    for order in (5, 10, 20):
        curve = scm.solve(scenario("relu"), START, ALPHA, order=order)
        assert curve.status == scm.Status.SUCCESS
        assert 0.1 < curve.truncation_error / gap(curve, exact) < 10


@pytest.mark.usefixtures("optimized")
def test_an_undeclared_kink_warns_and_declaring_it_cures_it():
    exact = scm.solve(scenario("relu"), START, ALPHA)
    with pytest.warns(scm.AccuracyWarning, match=r"kink near x = 0: declare it") as caught:
        rough = scm.solve(scenario(jax.nn.relu), START, ALPHA)
    assert caught[0].filename == __file__
    assert rough.status == scm.Status.INACCURATE
    assert rough.truncation_error > gap(rough, exact) > 1e-6
    declared = scm.solve(scenario(scm.Activation(jax.nn.relu, kinks=[0])), START, ALPHA)
    assert gap(declared, exact) < 1e-6


@pytest.mark.usefixtures("optimized")
def test_a_run_does_not_get_stuck_on_an_undeclared_kink():
    half_declared = scm.Activation(lambda x: jnp.clip(x, -1, 1), kinks=[1])
    with pytest.warns(scm.AccuracyWarning, match="kink near x = -1"):
        curve = scm.solve(scenario(half_declared), START, ALPHA / 10, resolution=64, max_steps=5000)
    assert curve.final.alpha == 10


def test_the_part_that_a_failed_run_reached_is_checked_too():
    problem = scenario("gelu", "relu", T=np.diag([50, 100]))
    start = scm.State(problem.T, problem.T)
    with pytest.warns(scm.AccuracyWarning):
        curve = scm.solve(problem, start, ALPHA, resolution=16, max_steps=3, throw=False)
    assert curve.status == scm.Status.MAX_STEPS


@pytest.mark.usefixtures("optimized")
def test_very_large_norms_warn():
    with pytest.warns(scm.AccuracyWarning, match="norms reach 400"):
        curve = scm.solve(scenario("tanh", T=200 * np.diag([1, 2])), START, ALPHA)
    assert curve.truncation_error > 1e-3


def test_an_eager_call_refines_when_the_student_outgrows_the_first_guess():
    problem = scenario("gelu", "square", T=0.25 * np.eye(2), teacher_v=[8, 8])
    start = scm.State(START.Q, 0.01 * np.eye(2))
    curve = scm.solve(problem.replace(student=lambda x: jax.nn.gelu(x, False)), start, ALPHA)
    assert curve.settings.resolution > 32
    assert gap(curve, scm.solve(problem, start, ALPHA)) < 1e-6


def test_a_traced_call_reports_what_it_lacks_even_between_output_times():
    """The norms are small at the only output time, since weight decay has shrunk them."""
    problem = scenario("tanh", T=0.1 * np.eye(2), weight_decay=0.2)

    def status(norm):
        start = scm.State(norm * jnp.diag(jnp.array([0.5, 1])), START.R)
        return scm.solve(problem, start, [100], throw=False).status

    assert jax.vmap(status)(jnp.array([0.5, 50])).tolist() == [0, scm.Status.INACCURATE]


@pytest.mark.parametrize("g", ["erf", "relu", "gelu"])
def test_the_error_falls_cleanly_to_rounding(g):
    end = {"erf": 700, "relu": 250, "gelu": 250}[g]
    # Shifted grids give a dense curve from the compiled shape.
    times = np.linspace(0, end, 220).reshape(11, 20).T
    runs = [scm.solve(scenario(g), START, alpha).eps_g for alpha in times]
    alpha, eps_g = times.T.ravel(), np.array(runs).T.ravel()
    assert eps_g.min() >= 0
    assert eps_g[-1] < 1e-14
    # The tail continues one exponential, to within a few times the rounding floor.
    fitted, tail = (eps_g < 1e-10) & (eps_g > 1e-12), eps_g < 1e-10
    line = np.polyfit(alpha[fitted], np.log(eps_g[fitted]), 1)
    np.testing.assert_allclose(eps_g[tail], np.exp(np.polyval(line, alpha[tail])), 0.05, 4e-15)


@pytest.mark.parametrize("seed", [1e-15, 1e-17, 1e-40])
def test_a_seed_lost_in_rounding_warns(seed):
    with pytest.warns(scm.SeedWarning, match="teacher units 1 and 2"):
        scm.solve(scenario("erf", T=np.eye(2)), scm.State(START.Q, seed * np.eye(2)), ALPHA)


def test_nearly_identical_students_warn():
    start = scm.State([[0.3, 0.1], [0.1, 0.1 + 0.2]], [[0.1, 0], [0.1, 0]])
    with pytest.warns(scm.SeedWarning, match="student units 1 and 2"):
        scm.solve(scenario("erf"), start, ALPHA)


def test_a_tiny_seed_is_harmless_when_the_teacher_breaks_the_symmetry():
    tiny, none = (scm.State(START.Q, seed * np.eye(2)) for seed in (1e-40, 0))
    assert gap(*(scm.solve(scenario("erf"), x, ALPHA) for x in (tiny, none))) < 1e-12


def test_an_exactly_symmetric_start_stays_so_or_warns(recwarn):
    problem, start = scenario("relu", T=np.eye(2)), scm.State(START.Q, np.zeros((2, 2)))
    R = scm.solve(problem, start, 10 * ALPHA).final.R
    warned = any(warning.category is scm.SeedWarning for warning in recwarn)
    assert warned == (np.abs(R[:, 0] - R[:, 1]).max() > 1e-6)


@pytest.mark.parametrize("T", [100.0, 3000.0])
def test_the_promise_is_relative_above_one_and_holds_for_large_values(T):
    def rates(_, y):  # For one square unit, every average is a moment.
        Q, R = y
        return eta * np.array([4 * (Q * T + 2 * R * R) - 12 * Q * Q, 6 * R * (T - Q)])

    eta, alpha = 1 / T, np.linspace(0, 8, 81)
    Q, R = solve_ivp(rates, (0, 8), [T / 2, T / 5], "DOP853", alpha, rtol=3e-14, max_step=0.01).y
    expected = (3 * (Q - T) ** 2 + 4 * (Q * T - R * R)) / 2
    curve = scm.solve(scenario("square", T=[[T]], eta=eta), scm.State([[T / 2]], [[T / 5]]), alpha)
    assert expected[0] > 1e3 and expected[-1] < 1e-3
    assert (np.abs(curve.eps_g - expected) / np.maximum(expected, 1)).max() < 1e-6
