"""The analyses take every model, and agree with its runs."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscm as scm
from jaxscm import analysis
from jaxscm.activations import Slope


class Shrink(scm.Term):
    rate: float

    def rates(self, rates, now):
        return rates.plus(v=-self.rate * now.state.v)


class Lagging(scm.Term):
    """A decay towards a running mean of the weights' overlaps. `size` never changes."""

    rate: float

    def init(self, start):
        return {"mean": start.R, "size": 0.01}

    def rates(self, rates, now):
        state, own = now.state, now.state.extra
        decay = own["size"] * (1 + jnp.sum(own["mean"] ** 2)) / 5
        lag = self.rate * (state.R - own["mean"])
        return rates.plus(mean=lag, R=-decay * state.R, Q=-2 * decay * state.Q)


class Fading(scm.Term):
    def rates(self, rates, now):
        return rates.plus(R=-0.1 * (now.state.alpha < 1e4) * now.state.R)


class Lopsided(scm.Term):
    def rates(self, rates, now):
        return rates.plus(R=-jnp.array([[0.01], [0.02]]) * now.state.R)


I2 = np.eye(2)
ERF = scm.Scenario("erf", "erf", I2, eta=0.5)
NOISY = ERF.replace(noise_std=0.2)
START = scm.State([[0.9, 0.05], [0.05, 0.8]], [[0.8, 0.02], [0.05, 0.7]])
BANDS = scm.Spectrum([3, 0.5], [0.2, 0.8], teacher_power=[1, 2])
ADAM = scm.optimizers.adam(1, 5)
# Each with its count of modes: 7 for Q and R, less what is conserved, and more for what else moves.
FEATURES = {
    "spectrum": ({"inputs": BANDS}, 14),
    "a band without the teacher": ({"inputs": scm.Spectrum([2, 0.1], teacher_power=[1, 0])}, 10),
    "biases": ({"teacher_bias": [0.3, 0.3], "eta_bias": 0.5}, 9),
    "dropout": ({"dropout": 0.02}, 7),
    "sphere": ({"spherical": True}, 5),
    "sphere with a spectrum": ({"spherical": True, "inputs": BANDS}, 12),
    "feedback": ({"feedback": [0.7, 0.7], "eta_v": 0.3}, 9),
    "surrogate": ({"surrogate": Slope("tanh")}, 7),
    "a term on v": ({"terms": Shrink(0.01), "eta_v": 1}, 9),
    "a term with a state": ({"terms": Lagging(0.3)}, 11),
    "adam": ({"optimizer": ADAM, "eta": 0.05}, 20),
    "momentum with a spectrum": ({"optimizer": "momentum:3", "inputs": BANDS}, 36),
    "a unit that stands still": ({"eta": [0.5, 0]}, 4),
    "only the second layer": ({"eta": 0, "eta_v": 1}, 2),
}
ORDERS = {"surrogate": "pair-series:order=32"}


def flat(state):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(state._with(alpha=None))])


def observed_rate(problem, step, method):
    """The slowest of the three exponentials that fit the late changes of a run best."""
    times = step * np.arange(33, 46)
    curve = scm.solve(problem, START, times, rtol=1e-12, method=method)
    path = np.hstack([np.reshape(x, (len(times), -1)) for x in (curve.Q, curve.R, curve.v)])
    changes = np.diff(path, axis=0).T
    left, sizes, right = np.linalg.svd(changes[:, :-1], full_matrices=False)
    kept = (sizes > 1e-4 * sizes[0]) & (np.arange(len(sizes)) < 3)
    advance = left[:, kept].T @ changes[:, 1:] @ right[kept].T / sizes[kept]
    return np.log(np.abs(np.linalg.eigvals(advance)).max()) / step


@pytest.mark.parametrize("name", FEATURES)
def test_a_fixed_point_is_where_a_run_ends_and_has_its_rate(name):
    changes, modes = FEATURES[name]
    problem = NOISY.replace(**changes)
    # The series for the η² term promises only 1e-4, so both get the same one.
    curve = scm.solve(problem, START, [2e4], method=ORDERS.get(name))
    point = scm.fixed_point(problem, curve.final, method=curve.method)
    gap = np.abs(flat(point.state) - flat(curve.final)).max()
    rate = float(point.eigenvalues[0].real)
    observed = observed_rate(problem, 0.3 / -rate, curve.method)
    print(f"FIGURE {name}: gap {gap:.1e}, rate off by {abs(observed / rate - 1):.1e}")
    assert gap < 1e-6 and observed == pytest.approx(rate, rel=0.01)
    assert len(point.eigenvalues) == modes
    rough = scm.fixed_point(problem, START, method=curve.method)
    np.testing.assert_allclose(flat(rough.state), flat(point.state), atol=1e-9)
    back = scm.solve(problem, point.perturbed(1e-4), [1 / -rate], rtol=1e-11, method=curve.method)
    left = np.abs(flat(back.final) - flat(point.state)).max()
    assert left == pytest.approx(1e-4 / np.e * np.abs(flat(point.eigenvectors[0])).max(), rel=0.05)


def test_overlaps_that_no_vectors_can_have_give_no_modes():
    """Two equal teachers are one of twice the weight, and a band with no directions is none."""
    twice = NOISY.replace(T=np.ones((2, 2)), inputs=scm.Spectrum([1, 1e-3], [1, 0]))
    once = NOISY.replace(T=[[1]], teacher_v=[2])
    one = scm.fixed_point(once, scm.State([[1, 0.8], [0.8, 1]], [[0.9], [0.9]]))
    other = scm.fixed_point(twice, scm.State(one.state.Q, np.tile(one.state.R, 2)))
    np.testing.assert_allclose(one.eigenvalues, other.eigenvalues, atol=1e-9)


def test_derivatives_where_what_is_conserved_moves_with_the_parameter():
    def summary(x):
        inputs = scm.Spectrum(jnp.array([3 + x[0], 0.5]), [0.2, 0.8])
        guess = scm.State(START.Q + x[1] * I2, START.R)
        point = scm.fixed_point(NOISY.replace(inputs=inputs, spherical=True), guess)
        return jnp.stack([point.eps_g, point.state.Q[0, 0], point.eigenvalues[0].real])

    expected = np.array([(summary(h) - summary(-h)) / 2e-5 for h in 1e-5 * I2]).T
    np.testing.assert_allclose(jax.jit(jax.jacrev(summary))(jnp.zeros(2)), expected, rtol=1e-5)


def test_a_batch_of_fixed_points_of_a_term():
    def floor(rate):
        return scm.fixed_point(NOISY.replace(terms=Shrink(rate), eta_v=1), START, trains_v=True)

    batch = jax.vmap(floor)(jnp.array([0.01, 0.02]))
    np.testing.assert_allclose(batch.eigenvectors[0].v[1], floor(0.02).eigenvectors[0].v, atol=1e-9)


def test_a_search_with_a_spectrum_finds_the_white_points_at_the_scaled_rate():
    """Dividing each band's equations by its eigenvalue and summing gives the white ones."""
    problem = ERF.replace(eta=0.75, inputs=scm.Spectrum([3, 1]))
    points = analysis.find_fixed_points(problem, guesses=60)
    np.testing.assert_allclose([x.eps_g for x in points], [0.041106, 0.034628, 0], atol=5e-7)


@pytest.mark.parametrize("g", ["erf", "relu", "tanh"])
@pytest.mark.parametrize("T", [I2, np.diag([1, 2])])
def test_a_spectrum_divides_the_critical_rate_by_its_mean(g, T):
    white = scm.Scenario(g, g, T)
    data = np.random.default_rng(0).normal(size=(30, 50)) * np.geomspace(3, 0.1, 50)
    spectra = (
        scm.Spectrum([1]),
        scm.Spectrum([4, 0.3], [1, 3], [0, 1]),
        scm.Spectrum.from_data(data),
    )
    for inputs in (*spectra, scm.Spectrum.power_law(1.5, 10_000, teacher_exponent=1)):
        mean = float(inputs.eigenvalues @ inputs.fractions)
        found = scm.critical_eta(white.replace(inputs=inputs))
        assert mean * float(found) == pytest.approx(float(scm.critical_eta(white)), rel=1e-10)


@pytest.mark.parametrize("optimizer", [None, "momentum:3"])
def test_the_full_equations_of_a_spectrum_turn_unstable_at_that_rate(optimizer):
    T = np.diag([1.0, 2.0])
    problem = ERF.replace(T=T, inputs=scm.Spectrum([4, 0.3], [1, 3], [1, 2]), optimizer=optimizer)
    critical = float(scm.critical_eta(problem))
    below, above = (
        scm.fixed_point(problem.replace(eta=x * critical), scm.State(T, T)).eigenvalues[0].real
        for x in (1 - 1e-5, 1 + 1e-5)
    )
    assert below < 0 < above


def test_feedback_only_rescales_the_critical_rate_and_a_sphere_keeps_it():
    assert float(scm.critical_eta(ERF.replace(feedback=[4, 4]))) == pytest.approx(
        2.306828 / 4, 1e-5
    )
    assert float(scm.critical_eta(ERF.replace(spherical=True))) == pytest.approx(2.306828, 1e-5)


def settles_specialized(problem, eta):
    start = scm.State(I2, [[0.9, 0.02], [0.01, 0.95]])
    with warnings.catch_warnings(action="ignore"):  # A run whose norms grow for ever loses digits.
        early, late = scm.solve(problem.replace(eta=eta), start, [1e8, 1e9], throw=False).R
    return bool(np.abs(late[0] - late[1]).max() > 1e-3 > np.abs(late - early).max())


@pytest.mark.parametrize(
    "changes",
    [
        {"noise_std": 0.5},
        {"weight_decay": 0.05},  # A small η does not specialise against so much of it.
        {"drift": 0.02},
        {"noise_std": 0.2, "spherical": True},
        {"noise_std": 0.2, "optimizer": ADAM},
    ],
    ids=str,
)
def test_the_critical_rate_is_where_runs_stop_specialising(changes):
    problem = ERF.replace(**changes)
    critical = float(scm.critical_eta(problem))
    assert settles_specialized(problem, 0.98 * critical)
    assert not settles_specialized(problem, 1.02 * critical)


def test_the_series_grows_until_the_critical_rate_is_found(optimized):
    """With 32 terms, the search would stop at a lower bound."""
    problem = scm.Scenario("tanh", "tanh", I2, drift=0.04)
    critical = float(scm.critical_eta(problem))
    start = scm.State(I2, 0.9 * I2)
    runs = (scm.solve(problem.replace(eta=x * critical), start, [3000]) for x in (0.97, 1.03))
    below, above = (np.ptp(run.final.R) for run in runs)
    assert above < 0.01 and below > 0.1


def test_a_disturbance_may_leave_no_critical_rate_or_an_infinite_one():
    with pytest.raises(scm.SolveError, match="specialise at no rate"):
        scm.critical_eta(ERF.replace(drift=0.1))
    # The least decay stops the norms from diverging, but they outgrow the digits before the end.
    with pytest.warns(scm.AccuracyWarning, match="critical rate is at least that"):
        assert 10 < scm.critical_eta(ERF.replace(weight_decay=1e-4)) < np.inf
    one = scm.Scenario("linear", "linear", [[1]], noise_std=0.3)
    assert float(scm.critical_eta(one)) == pytest.approx(2, rel=1e-4)
    assert scm.critical_eta(one.replace(student="erf", teacher="erf", spherical=True)) == np.inf


def test_the_largest_rate_and_compare_keep_the_radius_of_the_start():
    problem = NOISY.replace(spherical=True)
    short = scm.State(START.Q / 2, START.R / 2**0.5)
    table = scm.compare(["erf"], problem, short, np.linspace(0, 200, 21), target=0.05)
    critical = table.critical_eta.item()
    assert abs(critical / scm.critical_eta(problem) - 1) > 0.05
    rate = float(analysis.largest_eta(problem, short))
    assert 0.9 * critical < rate <= critical
    below, above = (
        scm.solve(problem.replace(eta=x * critical), short, [1e5]) for x in (0.99, 1.01)
    )
    assert np.ptp(above.final.R[0]) < 1e-3 < np.ptp(below.final.R[0])


@pytest.mark.parametrize("name", [*FEATURES][:-2])
def test_the_symmetric_plateau_is_a_fixed_point_of_the_full_equations(name):
    """With five units or more, the sample has heavy ones."""
    K, M = {"biases": (2, 2), "surrogate": (2, 2), "dropout": (5, 7)}.get(name, (5, 5))
    changes = FEATURES[name][0] | {"noise_std": 0.1}
    changes |= {"eta": changes.get("eta", 0.5) / 2}
    plateau = analysis.symmetric_plateau(ERF.replace(**changes), K, M)
    wide = {"feedback": np.full(K, 0.7)} if "feedback" in changes else {}
    full = scm.fixed_point(ERF.replace(T=np.eye(M), **changes | wide), plateau.state)
    slack = 1e-5 if K == 2 else 1e-9
    np.testing.assert_allclose(flat(full.state), flat(plateau.state), atol=slack)
    assert float(full.eps_g) == pytest.approx(float(plateau.eps_g), abs=slack)
    repeats = np.abs(full.eigenvalues - 1 / plateau.escape_time) < slack
    assert repeats.sum() == (K - 1) * (M - 1)


def test_the_plateau_of_another_loss_is_a_fixed_point_too():
    problem = ERF.replace(loss="huber:0.2", eta=1)
    plateau = analysis.symmetric_plateau(problem)
    point = scm.fixed_point(problem, plateau.state)
    np.testing.assert_allclose(flat(point.state), flat(plateau.state), atol=1e-3)
    assert float(plateau.escape_time) == pytest.approx(float(point.escape_time), rel=1e-3)


def test_a_wide_plateau_with_a_spectrum_is_the_white_one_at_the_scaled_rate():
    white = scm.Scenario("erf", "erf", [[1]], eta=1e-3)
    banded = white.replace(eta=5e-4, inputs=scm.Spectrum([3, 1]))
    one, other = (analysis.symmetric_plateau(x, 1000) for x in (white, banded))
    np.testing.assert_allclose([one.Q, one.C, one.R], [other.Q, other.C, other.R], rtol=1e-6)


@pytest.mark.parametrize("name", ["spectrum", "dropout", "a term on v", "adam"])
def test_the_asymptote_is_where_a_run_ends(name):
    problem = NOISY.replace(**FEATURES[name][0])
    end = scm.solve(problem, START, [2e4]).final
    np.testing.assert_allclose(flat(analysis.asymptote(problem).state), flat(end), atol=1e-6)


def test_the_asymptote_of_a_graded_teacher():
    problem = NOISY.replace(T=np.diag([1.0, 2.0]))
    end = scm.solve(problem, START, [2e4]).final
    np.testing.assert_allclose(flat(analysis.asymptote(problem).state), flat(end), atol=1e-6)


def plateau_of(**changes):
    return lambda: analysis.symmetric_plateau(ERF.replace(**changes))


REFUSED = {
    "'Fading' depends on α.*use solve": lambda: scm.fixed_point(ERF.replace(terms=Fading()), START),
    "feedback tells the units apart.*fixed_point": plateau_of(feedback=[1, 2]),
    "teacher_bias tells the units apart.*fixed_point": plateau_of(teacher_bias=[0, 1]),
    "eta tells the units apart.*fixed_point": plateau_of(eta=[1, 2]),
    "terms tell the units apart.*fixed_point": plateau_of(terms=Lopsided()),
    "clusters.* tell the units apart": plateau_of(inputs=scm.Clusters([[1, 0]]), small_eta=True),
    "stays where it starts.*fixed_point": plateau_of(eta=0, eta_v=1),
    "stays where it starts": lambda: analysis.find_fixed_points(ERF.replace(eta=[1, 0])),
    "dropout parts identical units": lambda: analysis.symmetric_plateau(
        ERF.replace(dropout=0.1), identical=True
    ),
    "7,007 independent overlaps.*fewer bands": lambda: scm.fixed_point(
        ERF.replace(inputs=scm.Spectrum(np.arange(1, 1001))), START
    ),
    "weight_decay is a schedule": lambda: scm.critical_eta(ERF.replace(weight_decay=jnp.exp)),
    "cannot run under jit": lambda: jax.jit(scm.critical_eta)(ERF.replace(spherical=True)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
