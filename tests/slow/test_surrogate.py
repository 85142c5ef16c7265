"""A function in place of g′, against closed forms, plain quadrature and real SGD."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    ALPHA,
    DATA,
    START,
    assert_agrees_with_sgd,
    finite_difference,
    gap,
    random_problem,
    scenario,
)
from scipy import integrate, special

import jaxscm as scm
from jaxscm.activations import Slope

BOX = scm.Activation(lambda x: 1.0 * (jnp.abs(x) < 1), kinks=[-1, 1], name="box")


def bell(x):
    return jnp.exp(-x * x / 2)


@pytest.mark.parametrize("g", ["erf", "relu"])
def test_the_true_slope_gives_the_plain_rates(g):
    state, T = random_problem(0, 2, 2)
    plain = scenario(g, T=T, small_eta=False, noise_std=0.3, eta_v=0.5)
    as_function = scm.Activation(Slope(g), name="own")
    for surrogate, tolerance in ((Slope(g), 1e-6), (as_function, 1e-3 if g == "relu" else 1e-4)):
        found = scm.rates(plain.replace(surrogate=surrogate), state)
        for ours, theirs in zip(
            *map(jax.tree.leaves, (found, scm.rates(plain, state))), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, atol=tolerance)


def perceptron_rates(s, Q, R, eta):
    """For one sign unit and T = 1. Given x, the teacher's mean label is an error function."""

    def mean(f):
        def weighted(x):
            return f(x) * np.exp(-x * x / (2 * Q)) / np.sqrt(2 * np.pi * Q)

        return integrate.quad(weighted, -15, 15, points=[-1, 0, 1], epsabs=1e-12)[0]

    spread = np.sqrt(1 - R * R / Q)

    def label(x):
        return special.erf(R * x / Q / spread / 2**0.5)

    def label_times_y(x):
        m = R * x / Q
        return m * label(x) + spread * np.sqrt(2 / np.pi) * np.exp(-((m / spread) ** 2) / 2)

    dR = mean(lambda x: s(x) * (label_times_y(x) - np.sign(x) * R * x / Q))
    pull = mean(lambda x: s(x) * x * (label(x) - np.sign(x)))
    kicks = mean(lambda x: s(x) ** 2 * (2 - 2 * np.sign(x) * label(x)))
    return 2 * eta * pull + eta**2 * kicks, eta * dR


@pytest.mark.parametrize(
    ("surrogate", "small_eta"), [(bell, True), (BOX, True), (Slope("hard_tanh"), False)]
)
def test_a_sign_unit_against_quadrature(surrogate, small_eta):
    problem = scenario("sign", T=[[1]], eta=0.5, small_eta=small_eta, surrogate=surrogate)
    found = scm.rates(problem, state := scm.State([[0.8]], [[0.5]]))
    s = (lambda x: np.exp(-x * x / 2)) if surrogate is bell else (lambda x: abs(x) < 1)
    dQ, dR = perceptron_rates(s, 0.8, 0.5, eta := 1e-9 if small_eta else 0.5)
    np.testing.assert_allclose(found.R[0, 0], dR * 0.5 / eta, atol=1e-7)
    np.testing.assert_allclose(found.Q[0, 0], dQ * 0.5 / eta, atol=1e-7 if small_eta else 1e-3)
    angle = np.arccos(0.5 / 0.8**0.5)
    assert scm.generalization_error(problem, state) == pytest.approx(2 * angle / np.pi, abs=1e-7)


def test_a_perceptrons_curve_against_quadrature_and_with_noise_against_sgd():
    problem = scenario("sign", T=[[1]], eta=0.5, small_eta=False, surrogate=bell)
    start = scm.State([[0.8]], [[0.1]])
    alpha = ALPHA / 10
    curve = scm.solve(problem, start, alpha)

    def rates(_, y):
        return perceptron_rates(lambda x: np.exp(-x * x / 2), *y, eta=0.5)

    Q, R = integrate.solve_ivp(rates, (0, 10), [0.8, 0.1], t_eval=alpha, rtol=1e-8).y
    np.testing.assert_allclose([curve.Q[:, 0, 0], curve.R[:, 0, 0]], [Q, R], atol=1e-4)

    noisy = problem.replace(noise_std=0.5)
    assert_agrees_with_sgd(noisy, scm.solve(noisy, start, alpha), curve, start)


def test_the_surrogates_own_numbers_have_a_gradient():
    def error(width):
        problem = scenario("sign", "tanh", T=[[1]], surrogate=lambda x: bell(x / width))
        return scm.rates(problem, scm.State([[1]], [[0.1]])).R[0, 0]

    assert jax.grad(error)(1.0) == pytest.approx(
        finite_difference(lambda h: error(1 + h)), rel=1e-4
    )


def test_it_saves_and_loads_whole(tmp_path):
    stored = scm.load(DATA / "formats" / "curve-v2.nc")
    assert repr(stored.scenario.surrogate) == "Slope(of=swish(beta=2))"
    curve = scm.solve(stored.scenario, stored.start, stored.alpha)
    assert gap(curve, stored) < 1e-6
    scm.save(tmp_path / "curve.nc", curve)
    assert repr(scm.load(tmp_path / "curve.nc").scenario) == repr(stored.scenario)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("write 'slope:tanh'", lambda: scenario("sign", surrogate="tanh")),
        ("argument of Slope cannot be 'sign'", lambda: Slope("sign")),
        ("with a surrogate", lambda: scenario("sign", surrogate=bell).replace(surrogate=None)),
        ("declare a jump", lambda: scenario("sign", surrogate=lambda x: 1.0 * (jnp.abs(x) < 1))),
        (
            "does not support surrogate",
            lambda: scm.analysis.convergence(scenario("erf", surrogate=bell, small_eta=False)),
        ),
        (
            "student cannot be 'sign'",
            lambda: scm.sweep(scenario("erf"), START, 1, {"student": ["sign"]}),
        ),
    ],
)
def test_mistakes(message, mistake):
    with pytest.raises(ValueError, match=message):
        mistake()
