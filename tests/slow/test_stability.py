"""The neighbourhood of the learned state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import random_covariance

import jaxscm as scm
from jaxscm.analysis import convergence


def same(g, T, **options):
    return scm.Scenario(g, g, np.eye(T) if isinstance(T, int) else T, **options)


@pytest.mark.parametrize(
    ("g", "known"),
    [
        ("erf", {1: np.pi * (5 / 3) ** 0.5, 2: 2.306828, 3: 1.620675, 5: 1.016448, 10: 0.525824}),
        ("relu", {1: 2, 2: 3 - 3**0.5, 3: 0.961929}),
        ("tanh", {1: 2.719709, 2: 1.650446, 3: 1.193580}),
        ("gelu", {1: 2.100909, 2: 1.377114, 3: 1.047485}),
        ("linear", {1: 2, 2: 1, 3: 2 / 3}),
    ],
)
def test_known_critical_rates(g, known):
    for K, eta in known.items():
        ways = scm.critical_eta(same(g, K)), scm.critical_eta(same(g, 1), K)
        np.testing.assert_allclose([*ways, convergence(same(g, K)).critical_eta], eta, 0, 5e-7)


def test_equation_9_is_the_wide_limit():
    ratios = [
        scm.saad_solla.max_eta(K) / scm.critical_eta(same("erf", 1), K) for K in (3, 10, 10**4)
    ]
    np.testing.assert_allclose(ratios[:2], [1.12, 1.03], atol=5e-3)
    assert ratios[2] == pytest.approx(1, abs=1e-4)


def test_figure_2_and_both_optimal_rates():
    symmetric, full = (convergence(same("erf", 3), symmetric=x) for x in (True, False))
    expected = [-0.043635, -0.085481, -0.764745, -0.831738]
    np.testing.assert_allclose(symmetric.eigenvalues(1), expected, rtol=0, atol=5e-7)
    assert full.eigenvalues([[0.5, 1]]).shape == (1, 2, 15)
    for modes in (symmetric, full):
        np.testing.assert_allclose(
            [modes.crossover_eta, modes.optimal_eta], [0.9168, 1.2804], 0, 5e-5
        )
    assert "optimal_eta=1.28038" in repr(full)


@pytest.mark.parametrize("g", ["tanh", "gelu", "relu"])
def test_the_error_falls_below_the_critical_rate_and_grows_above_it(g):
    problem, start = same(g, 2), scm.State(1.0002 * np.eye(2), np.eye(2))
    critical, modes = scm.critical_eta(problem), convergence(problem)
    for factor in (0.98, 1.02):
        curve = scm.solve(problem.replace(eta=factor * critical), start, [0, 30, 60])
        assert (curve.eps_g[2] < curve.eps_g[0]) == (factor < 1)
        rate = np.log(curve.eps_g[1] / curve.eps_g[2]) / 30
        np.testing.assert_allclose(rate, modes.decay_rate(factor * critical), rtol=0.2)


@pytest.mark.parametrize("eta", [0.4, 1.3])
def test_the_decay_rate_is_that_of_a_run_on_both_sides_of_the_crossover(eta):
    problem, start = same("erf", 3, eta=eta), scm.random_start(3, np.eye(3), dim=20, key=0)
    early, late = (scm.solve(problem, start, [5000], until=x).final.alpha for x in (1e-9, 1e-10))
    np.testing.assert_allclose(
        np.log(10) / (late - early), convergence(problem).decay_rate(eta), 0.03
    )


@pytest.mark.parametrize("g", ["erf", "relu"])
@pytest.mark.parametrize("T", [np.diag([1.0, 2.0]), random_covariance(1, 2)])
def test_eigenvalues_are_those_of_the_full_equations(g, T):
    problem = same(g, T, eta=0.3, teacher_v=[1.2, -0.7])
    full = scm.fixed_point(problem, scm.State(T, T, v=problem.teacher_v)).eigenvalues
    modes = convergence(problem)
    np.testing.assert_allclose(modes.eigenvalues(0.3), full, rtol=0, atol=1e-6)
    assert modes.eigenvalues(modes.critical_eta)[0] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("g", ["gelu", "elu", "square", "linear"])
def test_the_optimum_is_the_best_of_a_scan_and_the_symmetric_modes_are_among_all(g):
    modes, symmetric = (convergence(same(g, 4), symmetric=x) for x in (False, True))
    rates = np.linspace(0, modes.critical_eta, 401)
    assert modes.decay_rate(modes.optimal_eta) >= modes.decay_rate(rates).max() - 1e-12
    gaps = np.abs(symmetric.eigenvalues(0.1)[:, None] - modes.eigenvalues(0.1))
    assert gaps.min(axis=1).max() < 1e-12


def test_derivatives_against_finite_differences():
    def by_beta(beta):
        modes = convergence(same(scm.activations.swish(beta), 3))
        return jnp.stack([modes.critical_eta, modes.optimal_eta, modes.decay_rate(0.3)])

    def by_overlap(x):
        return scm.critical_eta(same("erf", jnp.array([[1, x], [x, 2]])))

    for f, x in ((by_beta, 1.3), (by_overlap, 0.3)):
        expected = (f(x + 1e-3) - f(x - 1e-3)) / 2e-3
        np.testing.assert_allclose(jax.jit(jax.jacrev(f))(x), expected, rtol=1e-4)


def test_a_traced_teacher_loses_no_digits():
    assert jax.jit(scm.critical_eta)(same("gelu", 2)) == pytest.approx(1.377114, abs=5e-7)


def test_an_undeclared_corner_is_flagged():
    with pytest.warns(scm.AccuracyWarning, match="kink near x = 0.7"):
        scm.critical_eta(same(lambda x: jnp.minimum(x, 0.7), 2))
    assert scm.critical_eta(scm.Scenario(jnp.tanh, "tanh", [[1]])) == pytest.approx(2.719709)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"small_eta": True}, "small_eta"),
        ({"T": np.ones((2, 2))}, "not independent"),
        ({"teacher_v": [1, 0]}, "not independent"),
        ({"T": scm.graded_teacher(40)}, "past the limit"),
    ],
)
def test_a_scenario_with_no_learned_state_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        scm.critical_eta(same("erf", 2).replace(**changes))


def test_traced_noise_is_refused_at_run_time():
    with pytest.raises(Exception, match="no perfectly learned state"):
        jax.jit(lambda noise: scm.critical_eta(same("erf", 2, noise_std=noise)))(0.1)
