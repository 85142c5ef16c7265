"""What must hold for every problem, checked on seeded random ones."""

import jax
import numpy as np
import oracles
import pytest
from cases import ALPHA, gap, random_problem, scenario

import jaxscm as scm

SEEDS = range(4)
# A fixed resolution spares a compilation for each seed.
PAIRS = [("relu", "relu"), ("tanh", "gelu")]


def solved(pair, start, T):
    alpha = np.linspace(0, 40, 81)
    return scm.solve(scenario(*pair, T=T), start, alpha, resolution=256, rtol=1e-9)


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("seed", SEEDS)
def test_permuting_units_permutes_the_result(pair, seed):
    (start, T), i, n = random_problem(seed, 3, 2), np.array([2, 0, 1]), np.array([1, 0])
    curve = solved(pair, start, T)
    permuted = solved(pair, scm.State(start.Q[i][:, i], start.R[i][:, n]), T[n][:, n])
    np.testing.assert_allclose(permuted.Q, curve.Q[:, i][:, :, i], atol=1e-7)
    np.testing.assert_allclose(permuted.R, curve.R[:, i][:, :, n], atol=1e-7)
    np.testing.assert_allclose(permuted.eps_g, curve.eps_g, atol=1e-8)


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dim", [8, 3], ids=["generic", "singular"])
def test_covariance_stays_semidefinite_and_the_error_never_rises(pair, seed, dim):
    start, T = random_problem(seed, 3, 2, dim)
    curve = solved(pair, start, T)
    for Q, R in zip(np.asarray(curve.Q), np.asarray(curve.R), strict=True):
        assert np.array_equal(Q, Q.T)
        assert np.linalg.eigvalsh(np.block([[Q, R], [R.T, T]]))[0] > -1e-7
    assert np.diff(curve.eps_g).max() <= curve.settings.rtol
    assert curve.eps_g.min() >= 0


@pytest.mark.parametrize("g", ["relu", "gelu", "softplus", "hard_tanh"])
def test_the_learned_state_is_a_fixed_point_at_every_order(g):
    T = random_problem(0, 1, 3)[1]
    problem, learned = scenario(g, T=T), scm.State(T, T)
    for order in (*range(1, 33), None):
        change = scm.rates(problem, learned, order=order)
        assert max(np.abs(change.Q).max(), np.abs(change.R).max()) < 1e-13
        assert 0 <= scm.generalization_error(problem, learned, order=order) < 1e-14


def test_series_and_closed_forms_give_the_same_curve():
    for seed in SEEDS:
        start, T = random_problem(seed, 2, 2)
        series, exact = (
            scm.solve(scenario("erf", T=T), start, ALPHA, order=N) for N in (128, None)
        )
        assert gap(series, exact) < 1e-7


def test_rates_are_the_averages_of_the_sgd_update():
    """Every term of the model at once, against quadrature over all four fields."""
    state, T = random_problem(3, 2, 2)
    Q, R, T = np.asarray(state.Q) / 2, np.asarray(state.R) / 2, T / 2
    v, u, eta, noise, decay, drift, eta_v = np.array([0.7, -1.2]), [1.5, 0.4], 0.8, 0.3, 0.1, 0.2, 2
    g = oracles.FUNCTIONS["erf"]
    z, weights = oracles.gauss_hermite_fields(np.block([[Q, R], [R.T, T]]))
    x, y = z[:2], z[2:]
    error, gain = u @ g(y) - v @ g(x), v[:, None] * oracles.slope(g)(x)
    pull = gain * error * weights
    kicks = (gain * (error**2 + noise**2) * weights) @ gain.T

    problem = scm.Scenario("erf", "erf", T, eta, False, noise, decay, drift, eta_v, u)
    change = scm.rates(problem, scm.State(Q, R, v))
    dQ = eta * (pull @ x.T + x @ pull.T) + eta**2 * kicks - 2 * decay * Q
    np.testing.assert_allclose(change.Q, dQ, atol=1e-8)
    np.testing.assert_allclose(change.R, eta * pull @ y.T - (decay + drift) * R, atol=1e-8)
    np.testing.assert_allclose(change.v, eta_v * g(x) @ (error * weights), atol=1e-8)
    eps_g = scm.generalization_error(problem, scm.State(Q, R, v))
    assert eps_g == pytest.approx(weights @ error**2 / 2, abs=1e-8)


@pytest.mark.parametrize(("K", "M"), [(2, 3), (70, 90)], ids=["by triples", "in chunks"])
def test_small_eta_is_gradient_descent_on_the_weights(K, M):
    rng = np.random.default_rng(0)
    W, B = rng.normal(size=(K, 200)) / 200**0.5, rng.normal(size=(M, 200)) / 200**0.5
    state, T = scm.overlaps(W, B)
    problem = scenario("swish", "gelu", T=T)
    error = lambda W: scm.generalization_error(problem, scm.overlaps(W, B)[0])  # noqa: E731
    velocity, change = -jax.grad(error)(W), scm.rates(problem, state)
    np.testing.assert_allclose(change.R, velocity @ B.T, atol=1e-8)
    np.testing.assert_allclose(change.Q, velocity @ W.T + W @ velocity.T, atol=1e-8)


def test_the_eta_squared_term_of_a_wide_network_matches_single_averages():
    (state, T), K = random_problem(0, 30, 20), 30
    full, small = (scm.rates(scenario("erf", T=T, small_eta=x), state) for x in (False, True))
    C = jax.numpy.block([[state.Q, state.R], [state.R.T, T]])
    a, b = np.indices(C.shape).reshape(2, -1)
    fields = np.stack([0 * a + 29, 0 * a + 17, a, b], axis=1)
    terms = jax.vmap(lambda t: scm.i4(*["erf"] * 4, C[t[:, None], t]))(fields)
    assert (full.Q - small.Q)[29, 17] == pytest.approx(terms @ np.where((a < K) == (b < K), 1, -1))


def test_the_conversions_from_other_scalings():
    (state, T), beta, c, eta = random_problem(0, 2, 2), 1.3, 0.6, 0.4
    sharp = scm.activations.swish(beta)  # swish(βx)/β, so the weights cβ make it c·swish(βx).
    weights, series = np.full(2, c * beta), scm.methods.PairSeries(order=24)
    other = scm.Scenario(sharp, sharp, T, eta, teacher_v=weights, noise_std=0.2)
    theirs = scm.rates(other, scm.State(state.Q, state.R, weights), method=series)
    here = scm.Scenario("swish", "swish", beta**2 * T, (c * beta) ** 2 * eta, noise_std=0.2 / c)
    ours = scm.rates(here, scm.State(beta**2 * state.Q, beta**2 * state.R), method=series)
    np.testing.assert_allclose(
        [ours.Q, ours.R], beta**2 * np.array([theirs.Q, theirs.R]), atol=1e-7
    )
