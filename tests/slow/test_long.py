"""Long runs, which go over to implicit steps, against explicit steps and exact laws."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import compilations, gap, plain_erf

import jaxscm as scm

T = np.eye(2)
NOISY = scm.Scenario("erf", "erf", T, eta=0.5, noise_std=0.1)
TIMES = np.geomspace(1, 1e6, 25)
EXPLICIT = {"solver": diffrax.Dopri8(), "rtol": 1e-10, "max_steps": 10**6}


def start(K, M=2, seed=0.01):
    rng = np.random.default_rng(K)
    return scm.State(np.diag(rng.uniform(0.1, 0.5, K)), seed * rng.uniform(0, 1, (K, M)))


def assert_at_rest(problem, curve):
    """At a fixed point that the root finder confirms, and in few steps."""
    assert curve.steps < 1000
    point = scm.fixed_point(problem, curve.final)
    np.testing.assert_allclose(curve.final.Q, point.state.Q, atol=1e-7)
    np.testing.assert_allclose(curve.final.R, point.state.R, atol=1e-7)


@pytest.mark.parametrize("eta", [0.5, 2.28], ids=["usual", "near the critical rate"])
def test_a_run_rests_until_a_billion(eta):
    problem = NOISY.replace(eta=eta, noise_std=0.01)
    assert_at_rest(problem, scm.solve(problem, start(2), 1e3 * TIMES))


@pytest.mark.parametrize("noise_std", [0.1, 1e-9])
def test_a_wide_student_drifts_along_its_family_of_fixed_points(noise_std, optimized):
    problem = NOISY.replace(noise_std=noise_std)
    curve = scm.solve(problem, start(4), TIMES / 10)
    assert gap(curve, scm.solve(problem, start(4), TIMES / 10, **EXPLICIT)) < 1e-6
    assert scm.solve(problem, start(4), 1e3 * TIMES).steps < 500


def test_both_layers_with_a_strong_teacher(optimized):
    problem = NOISY.replace(eta=0.2, eta_v=0.5, teacher_v=[4, 4])
    curve = scm.solve(problem, start(2), TIMES)
    assert curve.steps < 500
    early = scm.solve(problem, start(2), TIMES[:19], **EXPLICIT)
    np.testing.assert_allclose(curve.Q[:19], early.Q, atol=1e-6)
    np.testing.assert_allclose(curve.v[:19], early.v, atol=1e-6)


def test_a_short_run_compiles_no_implicit_steps():
    problem = scm.Scenario("erf", "erf", [[1.0]], eta=0.5, noise_std=0.1, weight_decay=1e-3)
    before = compilations()
    scm.solve(problem, start(3, 1), TIMES / 1e3)
    assert compilations() == before + 1
    scm.solve(problem, start(3, 1), TIMES)
    assert compilations() == before + 2

    def loops(alpha):
        program = jax.make_jaxpr(
            lambda eta: scm.solve(problem.replace(eta=eta), start(3, 1), alpha).Q
        )
        return "c128" in str(program(0.5))  # Only the implicit steps use complex numbers.

    assert loops(TIMES)
    assert not loops(TIMES / 1e3)


@pytest.mark.filterwarnings("ignore::jaxscm.SeedWarning")
def test_the_infinite_radius_at_a_kinked_unit_of_zero_norm_is_no_stiffness():
    problem = scm.Scenario("relu", "relu", T, small_eta=True)
    scm.solve(problem, start(2), [4])
    before = compilations()
    scm.solve(problem, scm.State(np.zeros((2, 2)), np.zeros((2, 2))), [4])
    assert compilations() == before


def test_a_plateau_lasts_as_long_as_its_seed_says():
    """Each factor of ten in the seed adds ln 10 escape times. Saad and Solla give that time."""
    K = 3
    problem = scm.Scenario("erf", "erf", np.eye(K), small_eta=True, eta=1.0)
    escape = np.pi / (2 * K) * (2 * K - 1) ** 0.5 * (2 * K + 1) ** 1.5

    def length(seed):
        R = 0.2 + seed * np.eye(K)
        first = scm.State(R @ R.T + 1e-7 * np.eye(K), R)
        return scm.solve(problem, first, [1e8], until=1e-3).final.alpha

    lengths = np.array([length(seed) for seed in (1e-6, 1e-8, 1e-10)])
    np.testing.assert_allclose(np.diff(lengths), 2 * np.log(10) * escape, rtol=1e-4)


def test_a_plateau_that_outlasts_the_explicit_steps_ends_in_time(optimized):
    """Near the decay at which its seed stops growing, that takes many stable steps."""
    problem = NOISY.replace(weight_decay=0.026)
    first = scm.State(0.3 * np.eye(2), 0.1 + 1e-8 * np.eye(2))
    alpha = np.linspace(0, 1e5, 25)
    exact = scm.solve(problem, first, alpha, **EXPLICIT)
    apart = np.abs(exact.R[:, 0, 0] - exact.R[:, 0, 1])
    assert apart[1] < 1e-3 < 0.03 < apart[-1]
    curve = scm.solve(problem, first, alpha)
    assert curve.steps < 500
    assert gap(curve, exact) < 1e-6


def test_equal_units_stay_equal():
    equal = scm.State(np.full((2, 2), 0.2), np.array([[0.01, 0.03]] * 2))
    curve = scm.solve(NOISY, equal, 10 * TIMES)
    assert curve.steps < 500
    np.testing.assert_array_equal(curve.R[:, 0], curve.R[:, 1])
    np.testing.assert_array_equal(curve.Q[:, 0, 0], curve.Q[:, 0, 1])


def test_a_state_at_rest_is_left_once_the_rate_is_too_high():
    problem = NOISY.replace(eta=scm.schedules.piecewise_constant([1e5], [1.0, 2.6]), noise_std=1e-6)
    curve = scm.solve(problem, start(2), [1e5, 1e6])
    after = scm.solve(NOISY.replace(eta=2.6, noise_std=1e-6), start(2), TIMES)
    assert curve.eps_g[0] < 1e-10
    assert curve.eps_g[1] == pytest.approx(float(after.eps_g[-1]), abs=1e-6)


def test_a_brief_smooth_pulse_late_in_a_long_run_is_not_stepped_over():
    def eta(alpha):
        return 0.5 + jnp.exp(-(((alpha - 612_345) / 10) ** 2))

    alpha = np.array([612_000, 612_345, 612_380, 1e6])
    curve = scm.solve(NOISY.replace(eta=eta), start(2), alpha)
    rest = scm.State(curve.Q[0], curve.R[0], alpha=alpha[0])
    near = scm.solve(NOISY.replace(eta=eta), rest, alpha[:3])
    assert near.eps_g[1] > 2 * near.eps_g[0]
    np.testing.assert_allclose(curve.Q[:3], near.Q, atol=1e-6)
    assert curve.steps < 1000


def test_the_slow_term_decides_stability_near_the_critical_rate(optimized):
    """erf as a plain function takes the series, and its closed form gives the answer."""
    exact = NOISY.replace(eta=2.2, noise_std=0.01)
    plain = exact.replace(student=plain_erf, teacher=plain_erf)
    curve = scm.solve(plain, start(2, seed=0.1), 1e3 * TIMES)
    assert curve.steps < 1000
    assert gap(curve, scm.solve(exact, start(2, seed=0.1), 1e3 * TIMES)) < 1e-4


def test_a_network_too_wide_for_a_matrix(optimized):
    K = 14
    problem = scm.Scenario("erf", "erf", np.eye(K), small_eta=True, weight_decay=1e-4)
    curve = scm.solve(problem, start(K, K, 0.03), TIMES)
    assert curve.steps < 1000
    early = scm.solve(problem, start(K, K, 0.03), TIMES[:17], **EXPLICIT)
    np.testing.assert_allclose(curve.R[:17], early.R, atol=1e-6)
    assert np.abs(scm.rates(problem, curve.final).R).max() < 1e-10


def test_a_gradient_of_a_network_too_wide_for_a_matrix(optimized):
    """The decay and the rate set the same resting point only through their ratio."""
    K = 14
    first = start(K, K, 0.03)

    def error(eta, decay, R=first.R):
        problem = scm.Scenario("erf", "erf", np.eye(K), eta, small_eta=True, weight_decay=decay)
        return scm.solve(problem, scm.State(first.Q, R), [1e4]).eps_g[-1]

    by_eta, by_decay, by_R = jax.grad(error, (0, 1, 2))(1.0, 0.01, first.R)
    difference = float(error(1.0, 0.01001) - error(1.0, 0.00999)) / 2e-5
    assert by_decay == pytest.approx(difference, rel=1e-4)
    assert by_eta == pytest.approx(-0.01 * float(by_decay), rel=1e-5)
    np.testing.assert_allclose(by_R, 0, atol=1e-7)


def test_slopes_at_a_million_in_both_modes_and_under_vmap():
    first = start(4)

    def error(eta, R=first.R, **options):
        curve = scm.solve(NOISY.replace(eta=eta), scm.State(first.Q, R), TIMES, **options)
        return curve.eps_g[-1] + curve.Q[-1, 0, 0]

    def difference(f, h):
        return float(f(h) - f(-h)) / (2 * h)

    by_eta = difference(lambda h: error(0.5 + h, rtol=1e-11), 1e-4)
    assert jax.grad(error)(0.5) == pytest.approx(by_eta, rel=1e-5)
    by_R = difference(lambda h: error(0.5, first.R + h, rtol=1e-11), 1e-5)
    slopes = jax.grad(error, (0, 1))(0.5, first.R)
    assert slopes[0] == pytest.approx(by_eta, rel=1e-5)
    assert slopes[1].sum() == pytest.approx(by_R, rel=1e-4)
    etas = jnp.array([1e-4, 0.5])
    np.testing.assert_allclose(jax.vmap(error)(etas), [*map(error, etas)], atol=1e-6)


def test_a_sweep_of_short_and_stiff_points():
    etas = [1e-4, 0.3, 1e-3, 1.0]
    table = scm.sweep(NOISY, start(2), TIMES, {"eta": etas})
    assert not table.status.any()
    assert table.steps.max() < 1500
    for n, eta in enumerate(etas):
        alone = scm.solve(NOISY.replace(eta=eta), start(2), TIMES)
        np.testing.assert_allclose(table.R[n], alone.R, atol=1e-7)
