import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import scenario

import jaxscm as scm
from jaxscm._core.linalg import spectrum
from jaxscm.analysis import find_fixed_points, symmetric_plateau

I2 = np.eye(2)
ERF = scm.Scenario("erf", "erf", I2, eta=1.5)
SPLIT = scm.State([[0.6, 0.3], [0.3, 0.6]], np.full((2, 2), 0.45))
EQUAL = scm.State(np.full((2, 2), 0.4), np.full((2, 2), 0.42))


def moved(state, change, size):
    return scm.State(
        state.Q + size * change.Q, state.R + size * change.R, state.v + size * change.v
    )


def flat(state):
    return np.concatenate([np.ravel(x) for x in (state.Q, state.R, state.v)])


@pytest.mark.parametrize(
    ("problem", "guess", "expected"),
    [
        (ERF, EQUAL, (0.395812, 0.395812, 0.427137, 0.041106, 0.139575)),
        (ERF, SPLIT, (0.604588, 0.269659, 0.453778, 0.034628, 0.076364)),
        (scenario("relu", T=I2), SPLIT, (0.717756, 0.382977, 0.524579, 0.073613, 0.239237)),
    ],
)
def test_known_plateaus(problem, guess, expected):
    point = scm.fixed_point(problem, guess)
    found = *point.state.Q[0], point.state.R[1, 0], point.eps_g, point.eigenvalues[0]
    np.testing.assert_allclose(found, expected, rtol=0, atol=5e-7)
    assert point.eigenvalues.shape == (7,)
    assert np.all(np.diff(point.eigenvalues.real) <= 0)
    assert f"ε_g={float(point.eps_g):.6g}" in repr(point)


@pytest.mark.parametrize("key", range(4))
def test_the_degenerate_plateau_of_erf_to_all_digits_from_a_curve(key):
    problem = scenario("erf", T=np.eye(3))
    guess = scm.solve(problem, scm.saad_solla_start(3, 3, key=key), [100]).final
    point = scm.fixed_point(problem, guess)
    np.testing.assert_allclose(point.state.Q, 0.2, rtol=0, atol=1e-14)
    assert point.eps_g == pytest.approx(0.020296588657, abs=5e-13)
    assert point.escape_time == pytest.approx(21.68356492, abs=5e-9)


@pytest.mark.parametrize("trained", [False, True])
def test_eigenvectors_are_the_modes_of_the_rates(trained):
    problem = ERF.replace(eta_v=0.1 * trained, weight_decay=0.01, noise_std=0.1)
    point = scm.fixed_point(problem, SPLIT)
    values, modes = np.asarray(point.eigenvalues), point.eigenvectors
    assert len(modes) == len(values) == 7 + 2 * trained
    assert np.abs(flat(scm.rates(problem, point.state))).max() < 1e-14
    for n, (value, mode) in enumerate(zip(values, modes, strict=True)):
        ahead, back = (scm.rates(problem, moved(point.state, mode, h)) for h in (1e-7, -1e-7))
        image = (flat(ahead) - flat(back)) / 2e-7
        if value.imag:  # The pair spans a plane, on which J² − 2 Re(λ) J + |λ|² vanishes.
            plane = np.array([flat(mode), flat(modes[n + int(np.sign(value.imag))])]).T
            weights = np.linalg.lstsq(plane, image)[0]
            np.testing.assert_allclose(plane @ weights, image, atol=1e-7)
            assert weights[0] == pytest.approx(value.real, abs=1e-7)
        else:
            np.testing.assert_allclose(image, value.real * flat(mode), atol=1e-7)
    assert trained or values.imag.any()


@pytest.mark.parametrize("g", ["tanh", "relu"])
def test_two_seeds_leave_the_plateau_as_the_eigenvalue_says(g):
    problem = scenario(g, T=I2)
    point = scm.fixed_point(problem, symmetric_plateau(problem).state)
    early, late = (
        scm.solve(problem, point.perturbed(size), [1000], until=point.eps_g / 2).final.alpha
        for size in (1e-4, 1e-6)
    )
    assert late - early == pytest.approx(np.log(100) / float(point.eigenvalues[0].real), rel=1e-5)


@pytest.mark.parametrize("key", range(3))
def test_a_spare_relu_unit_gives_zero_modes_and_no_failure(key):
    problem = scenario("relu", T=I2)
    guess = scm.solve(problem, scm.random_start(3, I2, dim=100, key=key, norm=0.5), [50]).final
    point = scm.fixed_point(problem, guess)
    assert point.eps_g < 1e-14
    np.testing.assert_allclose(point.state.R.sum(axis=0), 1, atol=1e-12)
    assert np.sum(np.abs(point.eigenvalues) < 1e-7) == 3
    assert point.escape_time == np.inf


def test_a_singular_teacher_and_a_result_that_starts_a_run():
    problem = ERF.replace(T=np.ones((2, 2)), eta=0.5)
    point = scm.fixed_point(problem, scm.State([[1, 0.8], [0.8, 1]], np.full((2, 2), 0.9)))
    np.testing.assert_allclose(flat(point.state), 1, atol=1e-12)
    assert scm.solve(problem, point.state, [0, 10]).eps_g.max() < 1e-13


def summary(problem, guess):
    point = scm.fixed_point(problem, guess)
    return jnp.stack([point.eps_g, point.state.Q[0, 1], point.eigenvalues[0].real])


def test_derivatives_against_finite_differences():
    def f(x):
        T = jnp.array([[1 + x[1], x[2]], [x[2], 1]])
        return summary(ERF.replace(eta=1.5 + x[0], T=T, noise_std=0.1 + x[3]), SPLIT)

    steps = 1e-6 * np.eye(4)
    expected = np.array([(f(h) - f(-h)) / 2e-6 for h in steps]).T
    np.testing.assert_allclose(jax.jacrev(f)(jnp.zeros(4)), expected, rtol=1e-5, atol=1e-8)


def test_a_second_derivative_in_a_compiled_batch():
    def height(eta):
        return scm.fixed_point(ERF.replace(eta=eta), SPLIT).eps_g

    curvature = jax.jit(jax.vmap(jax.grad(jax.grad(height))))(jnp.array([1.4, 1.5]))
    expected = (height(1.501) - 2 * height(1.5) + height(1.499)) / 1e-6
    assert curvature[1] == pytest.approx(float(expected), rel=1e-4)


def test_derivatives_at_a_double_root_with_a_repeated_eigenvalue():
    guess = scm.State(np.full((3, 3), 0.21), np.full((3, 3), 0.26))

    def f(norm):
        return summary(scenario("erf", T=norm * jnp.eye(3)), guess)

    expected = (f(1 + 1e-6) - f(1 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.jacfwd(f)(1.0), expected, rtol=1e-6)


def test_a_parameter_that_destroys_the_fixed_point_has_no_derivative():
    # The units of a linear network may differ in any way, until the least decay pulls them in.
    problem = scm.Scenario("linear", "linear", [[1.0]], eta=0.3, small_eta=True)
    guess = scm.State([[0.6, -0.1], [-0.1, 0.6]], [[0.5], [0.5]])

    def norm(problem):
        return scm.fixed_point(problem, guess).state.Q[0, 0]

    slopes = jax.grad(norm)(problem)
    assert np.isnan(slopes.weight_decay)
    assert slopes.eta == pytest.approx(0, abs=1e-12)


def test_eigenvalues_have_derivatives_beside_a_defective_pair():
    def values(x):
        return spectrum(jnp.array([[2 + x, 1, 1], [0, 0, 1], [0, x, 0]]))[0].real

    assert jax.grad(lambda x: values(x)[0])(0.0) == pytest.approx(1)
    assert np.isnan(jax.jacfwd(values)(0.0)[1:]).all()


def test_no_root_is_an_error_or_a_status():
    def find(eta, throw):
        problem = scm.Scenario("relu", "relu", [[1.0]], eta=eta, noise_std=1.0)
        return scm.fixed_point(problem, scm.State([[1.0]], [[0.9]]), throw=throw)

    with pytest.raises(scm.SolveError, match="no fixed point"):
        find(3.0, True)
    batch = jax.vmap(lambda eta: find(eta, False))(jnp.array([0.5, 3.0, -1.0]))
    assert batch.status[0] == 0
    assert batch.status[1] in (scm.Status.DIVERGED, scm.Status.MAX_STEPS)
    assert batch.status[2] == scm.Status.BAD_INPUT
    assert np.isnan(batch.eps_g[1:]).all()
    assert np.isnan(batch.eigenvalues[1:]).all()


def test_a_root_that_no_vectors_have_is_refused():
    # The rates are linear, and vanish only at Q = 1 − η/(η − 2) < R².
    problem = scm.Scenario("linear", "linear", [[1.0]], eta=2.5, noise_std=0.1)
    with pytest.raises(scm.SolveError, match="no real vectors have"):
        scm.fixed_point(problem, scm.State([[1.0]], [[0.9]]))


def test_a_corner_has_no_eigenvalues():
    with pytest.warns(scm.AccuracyWarning, match="no derivative"):
        point = scm.fixed_point(scm.Scenario("relu", "relu", I2, eta=0.01), EQUAL)
    assert point.eps_g == pytest.approx(0.0885, abs=1e-3)
    assert np.isnan(point.eigenvalues).all()


def test_a_cut_series_knows_how_far_off_it_is():
    problem = scenario("relu", T=I2)
    exact, cut = (scm.fixed_point(problem, SPLIT, order=order) for order in (None, 20))
    assert 1e-4 < np.abs(flat(cut.state) - flat(exact.state)).max() < cut.truncation_error < 10


def test_the_series_for_the_eta_term_agrees_with_the_closed_form_or_warns():
    exact = scm.fixed_point(ERF, SPLIT)
    with pytest.warns(scm.AccuracyWarning, match="may be off"):
        rough = scm.fixed_point(ERF, SPLIT, method="pair-series:order=8")
    assert (
        1e-6
        < np.abs(rough.eigenvalues - exact.eigenvalues).max() / ERF.eta
        < rough.truncation_error
    )


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"eta": scm.schedules.power_law(1.0)}, {}, "constant rate"),
        ({"eta": 0}, {}, "nothing moves"),
        ({"T": np.eye(3)}, {}, "column for each"),
        ({}, {"trains_v": True}, "trains_v must say"),
        ({}, {"max_steps": 0}, "max_steps"),
    ],
)
def test_bad_input(changes, options, message):
    with pytest.raises(ValueError, match=message):
        scm.fixed_point(ERF.replace(**changes), SPLIT, **options)


def test_a_wide_network_is_refused():
    with pytest.raises(ValueError, match="past the limit"):
        find_fixed_points(ERF, K=100)


def test_a_search_lists_each_point_once():
    points = find_fixed_points(ERF, guesses=60)
    np.testing.assert_allclose([x.eps_g for x in points], [0.041106, 0.034628, 0], atol=5e-7)


def test_a_search_tells_close_plateaus_apart():
    close = scm.State([[0.28, 0.27], [0.27, 0.28]], np.full((2, 2), 0.37))
    equal, split = find_fixed_points(scenario("tanh", T=I2), guesses=[close, EQUAL, SPLIT])
    assert np.ptp(equal.state.Q) < 1e-12
    assert np.ptp(split.state.Q) == pytest.approx(1.5e-3, abs=1e-4)


def test_a_search_permutes_only_teachers_that_are_alike():
    guesses = [scm.State([[1.0]], [R]) for R in ([0.7, 0.1], [0.1, 0.7])]
    alike = scm.Scenario("square", "square", I2, small_eta=True)
    unlike = alike.replace(teacher_v=[1, 1.1])
    assert [len(find_fixed_points(x, guesses=guesses)) for x in (alike, unlike)] == [1, 2]
