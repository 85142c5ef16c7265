"""`asymptote` gives a state that attracts, at any width."""

import jax
import numpy as np
import pytest
from cases import scenario
from scipy.integrate import solve_ivp

import jaxscm as scm
from jaxscm.analysis import asymptote, attraction
from jaxscm.analysis.isotropy import as_uniform
from jaxscm.analysis.orbits import Classes, pattern
from jaxscm.analysis.reduced_system import ReducedSystem
from jaxscm.model.schemes import as_request

ERF = scenario("erf", T=[[1.0]])


def erf_rates(_, y, K, M):
    """Saad and Solla's closed forms for T = I, without the η² term."""
    Q, R = y[: K * K].reshape(K, K), y[K * K :].reshape(K, M)
    C = np.block([[(Q + Q.T) / 2, R], [R.T, np.eye(M)]])
    d = 1 + np.diag(C)
    w = 2 / np.pi * np.repeat([-1, 1], [K, M]) / np.sqrt(d[:K, None] * d - C[:K] ** 2)
    pull = w @ C - ((w * C[:K]).sum(axis=1) / d[:K])[:, None] * C[:K]
    return np.r_[(pull[:, :K] + pull[:, :K].T).ravel(), pull[:, K:].ravel()]


@pytest.mark.parametrize("M", [3, 4])
def test_a_symmetric_saddle_is_left_as_a_run_leaves_it(M):
    R = 0.9 * np.eye(2, M) + 0.02 * np.random.default_rng(0).normal(size=(2, M))
    start = np.r_[np.eye(2).ravel(), R.ravel()]
    run = solve_ivp(erf_rates, (0, 1e7), start, "LSODA", args=(2, M), rtol=1e-10, atol=1e-12)
    found = asymptote(ERF, 2, M)
    np.testing.assert_allclose(np.sort(found.state.R, None), np.sort(run.y[4:, -1]), atol=1e-6)
    assert found.status == 0 and pytest.approx(float(found.state.R[:, 2:].mean())) == found.U


def test_a_saddle_that_cannot_be_left_is_a_failure():
    traced = jax.jit(lambda eta: asymptote(ERF.replace(eta=eta), 2, 3, throw=False))(1.0)
    assert traced.status == scm.Status.MAX_STEPS and np.isnan(traced.R)
    finite = ERF.replace(small_eta=False)
    critical = float(scm.critical_eta(finite, 100))
    assert asymptote(finite.replace(eta=0.99 * critical), 100).eps_g < 1e-10
    with pytest.raises(scm.SolveError, match="a mode grows"):
        asymptote(finite.replace(eta=1.01 * critical), 100)


def test_past_the_critical_rate_it_is_not_the_learned_state():
    problem = scm.Scenario("erf", "erf", np.eye(2), eta=2.4)
    run = scm.solve(problem, scm.State(np.eye(2), [[0.9, 0.02], [0.01, 0.95]]), [2e4])
    found = asymptote(problem)
    assert found.eps_g == pytest.approx(float(run.eps_g[-1]), abs=1e-6) and found.eps_g > 1e-3


@pytest.mark.parametrize(("K", "M"), [(2, 2), (3, 4), (5, 8), (8, 14)])
def test_a_few_patterns_have_every_growth_rate_of_the_full_equations(K, M):
    """At a symmetric state that need not be a root, against the Jacobian of the closed forms."""
    z = np.array([0.9, 0.05, 0.6, 0.03, 0.08])
    counts = Classes(K, K, M - K)
    y = z[np.r_[pattern("students", counts).ravel(), 2 + pattern("teachers", counts).ravel()]]
    columns = [erf_rates(0, y + h, K, M) - erf_rates(0, y - h, K, M) for h in 1e-6 * np.eye(len(y))]
    expected = np.linalg.eigvals(np.array(columns) / 2e-6)

    arguments = as_uniform(ERF)[0], counts, np.eye(5), z
    system, _ = ReducedSystem.of(*arguments, attraction.APART)
    scheme = as_request(ERF, system.start, None, None, None).first_scheme(1.0)
    kept = ReducedSystem.of(*arguments)[0].at(scheme, z).jacobian
    across = jax.jit(attraction.across_the_symmetry)(system, scheme, z)
    breaking = np.linalg.eigvals(across)
    found = np.r_[breaking, np.linalg.eigvals(kept[: 4 + (M > K), : 4 + (M > K)]), 0]
    assert np.abs(expected[:, None] - found).min(axis=1).max() < 1e-6
    assert np.abs(expected[:, None] - breaking).min(axis=0).max() < 1e-6
