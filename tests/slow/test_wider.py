"""Spectra, biases, dropout, the sphere and feedback: against SGD, closed forms and each other."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from cases import DATA, gap

import jaxscm as scm
from jaxscm.cli import main, problem
from jaxscm.cli.config import parse

PLAIN = scm.Scenario("erf", "erf", np.eye(2), eta=0.8)
START = scm.State([[0.3, 0.05], [0.05, 0.45]], [[0.12, -0.03], [0.02, 0.09]])
ALPHA = np.linspace(0, 8, 5)
TWO_BANDS = scm.Spectrum([4, 0.25], [0.2, 0.8], [1, 2])
FEATURES = {
    "inputs": {"inputs": TWO_BANDS},
    "bias": {"teacher_bias": [0.8, 0.4], "eta_bias": 0.5},
    "dropout": {"dropout": 0.3},
    "spherical": {"spherical": True},
    "feedback": {"feedback": [0.4, 1.5]},
}
FADING = scm.schedules.piecewise_linear([0, 8], [0.4, 0.1])
EVERYTHING = PLAIN.replace(noise_std=0.3, weight_decay=0.02, drift=0.03, eta_v=0.3).replace(
    **{key: x for feature in FEATURES.values() for key, x in feature.items()} | {"dropout": FADING}
)


def distance(curve, runs):
    """In standard errors of the runs' mean, beside the bias of a finite dimension."""
    pairs = ((getattr(curve, x), getattr(runs, x)) for x in ("Q", "R", "v", "bias", "eps_g"))
    return max((abs(a - b.mean(0)) / (b.std(0) / len(b) ** 0.5 + 1e-3)).max() for a, b in pairs)


def sgd(scenario, start=START, runs=16):
    return scm.simulate(scenario, start, ALPHA, dim=500, runs=runs)


@pytest.mark.parametrize("name", FEATURES)
def test_sgd_agrees_with_each_feature_and_not_without_it(name):
    runs = sgd(scenario := PLAIN.replace(**FEATURES[name]))
    assert distance(scm.solve(scenario, START, ALPHA), runs) < 3.5
    assert distance(scm.solve(PLAIN, START, ALPHA), runs) > 15


def test_everything_at_once(tmp_path):
    curve = scm.solve(EVERYTHING, START, ALPHA)
    runs = sgd(EVERYTHING, runs=128)  # So that the bands' bound below is three standard errors.
    assert distance(curve, runs) < 3.5
    assert distance(scm.solve(PLAIN, START, ALPHA), runs) > 15
    np.testing.assert_allclose(runs.final.R_bands.mean(0), curve.final.R_bands, atol=0.01)
    # Leaving out any one feature moves the rates by far more than the runs would hide.
    rates, middle = [], scm.State(curve.Q[2], curve.R[2], curve.v[2], 4.0)
    for off in [{}, {"inputs": None}, {"dropout": 0}, {"spherical": False}, {"feedback": None}]:
        rates.append(scm.rates(EVERYTHING.replace(small_eta=True, **off), middle).R)
    assert all(np.abs(x - rates[0]).max() > 0.01 for x in rates[1:])

    lengths = jnp.einsum("cii,c->i", curve.final.Q_bands, 1 / TWO_BANDS.eigenvalues)
    first = scm.solve(EVERYTHING, START, [0]).final
    expected = jnp.einsum("cii,c->i", first.Q_bands, 1 / TWO_BANDS.eigenvalues)
    np.testing.assert_allclose(lengths, expected, rtol=0, atol=1e-8)

    for result in (scm.solve(EVERYTHING, START, ALPHA[:3]), runs):
        scm.save(tmp_path / "run.nc", result)
        loaded = scm.load(tmp_path / "run.nc")
        jax.tree.map(np.testing.assert_array_equal, loaded, result)
        if result is not runs:
            rest = scm.solve(loaded.scenario, loaded.final, ALPHA[2:])
            np.testing.assert_allclose(rest.R, curve.R[2:], atol=1e-4)
    assert len(scm.plot.biases([curve, runs]).lines) == 4


def test_features_that_do_nothing_give_the_plain_curve():
    plain = scm.solve(PLAIN, START, ALPHA)
    zeros = PLAIN.replace(dropout=0, eta_bias=0, teacher_bias=[0, 0])
    assert gap(scm.solve(zeros, scm.State(START.Q, START.R, bias=[0, 0]), ALPHA), plain) == 0
    assert PLAIN.dropout == 0 and plain.bias.shape == plain.v.shape and not plain.bias.any()
    # These are computed in full, since nothing says that they do nothing.
    idle = PLAIN.replace(inputs=scm.Spectrum([1, 1]), dropout=1e-30, feedback=[1, 1])
    assert gap(scm.solve(idle, START, ALPHA), plain) < 1e-7


def test_a_feature_that_is_off_stays_off_under_jit():
    assert len(jax.tree.leaves(PLAIN)) == 6
    assert jax.jit(lambda x: x)(PLAIN).eta_bias is PLAIN.eta_bias


@pytest.mark.parametrize(
    ("g", "options", "tolerance"),
    [
        ("erf", {}, 1e-13),
        ("relu", {}, 1e-9),
        ("tanh", {"method": "pair-series:order=16,tolerance=1"}, 1e-12),
        ("tanh", {"method": "sobol:32768"}, 2e-3),
    ],
    ids=["erf", "relu", "series", "sobol"],
)
def test_dropout_is_the_mean_over_all_masks(g, options, tolerance):
    C = np.cov(np.random.default_rng(0).normal(size=(4, 9))) / 2
    plain = scm.Scenario(g, g, C[3:, 3:], 0.7, noise_std=0.3, eta_v=0.5)
    v, p, expected = np.array([1.2, -0.6, 0.8]), 0.3, 0
    for kept in map(np.array, itertools.product([0, 1], repeat=3)):
        rates = scm.rates(plain, scm.State(C[:3, :3], C[:3, 3:], v * kept / (1 - p)), **options)
        flat = np.concatenate([rates.Q.ravel(), rates.R.ravel(), rates.v * kept / (1 - p)])
        expected += np.prod(np.where(kept, 1 - p, p)) * flat
    found = scm.rates(plain.replace(dropout=p), scm.State(C[:3, :3], C[:3, 3:], v), **options)
    flat = np.concatenate([found.Q.ravel(), found.R.ravel(), found.v])
    np.testing.assert_allclose(flat, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("g", "h"), [("relu", "relu"), ("gelu", "sign")])
def test_biases_with_kinks_and_the_eta_term_against_direct_sampling(g, h):
    """The two units have equal weights, and differ only in their biases."""
    scenario = scm.Scenario(g, h, [[1]], teacher_bias=[0.4], eta_bias=1)
    b, C = np.array([0.5, -0.3]), np.array([[0.6, 0.3], [0.3, 1]])
    state = scm.State(np.full((2, 2), 0.6), np.full((2, 1), 0.3), bias=b)
    found = scm.rates(scenario, state, method="pair-series:order=32,tolerance=0.1")
    x, y = np.random.default_rng(0).multivariate_normal([0, 0], C, 2_000_000).T
    hidden, slope = jax.jvp(lambda z: scenario.student(z), [x + b[:, None]], [np.ones((2, len(x)))])
    delta = np.asarray(slope * (scenario.teacher(y + 0.4) - hidden.sum(axis=0)))
    pull = delta @ x / len(x)
    np.testing.assert_allclose(found.bias, delta.mean(axis=1), atol=3e-3)
    np.testing.assert_allclose(found.R[:, 0], delta @ y / len(x), atol=3e-3)
    np.testing.assert_allclose(found.Q, pull + pull[:, None] + delta @ delta.T / len(x), atol=6e-3)


def linear_error(eigenvalues, shares, alpha, eta=1.0):
    """One linear unit from zero, with a small η: each mode decays by itself."""
    return jnp.exp(-2 * eta * jnp.outer(alpha, eigenvalues)) @ shares / shares.sum() / 2


def linear_curve(spectrum, alpha, eta=1.0):
    scenario = scm.Scenario("linear", "linear", [[1]], eta, small_eta=True, inputs=spectrum)
    return scm.solve(scenario, scm.State([[0]], [[0]]), alpha)


def test_a_stiff_power_law_in_few_bands_meets_the_sum_over_all_its_modes():
    k, alpha = np.arange(1.0, 10_001), np.geomspace(1e-4, 1e5, 28)
    spectrum = scm.Spectrum.power_law(1.0, 10_000, teacher_exponent=0.3)
    curve, modes = linear_curve(spectrum, alpha), 1 / k / np.mean(1 / k)
    assert len(spectrum.eigenvalues) == 100 and curve.steps < 1000
    binned = linear_error(spectrum.eigenvalues, spectrum._teacher_shares, alpha)
    np.testing.assert_allclose(curve.eps_g, binned, rtol=0, atol=1e-7)
    np.testing.assert_allclose(curve.eps_g, linear_error(modes, modes / k**0.3, alpha), atol=2e-5)


def test_steps_stay_long_once_the_series_for_the_eta_term_sees_only_rounding():
    scenario, alpha = PLAIN.replace(inputs=scm.Spectrum.power_law(1.0, 10_000)), [1, 100, 1e5]
    curve = scm.solve(scenario.replace(eta=0.2), START, alpha, method="pair-series:order=24")
    assert curve.steps < 1000 and curve.eps_g[-1] < 1e-13
    assert gap(curve, scm.solve(scenario.replace(eta=0.2), START, alpha)) < 1e-4


def test_gradients_through_the_stiff_solver_in_reverse_mode():
    def exact(spectrum, alpha, eta):
        return linear_error(spectrum.eigenvalues, spectrum._teacher_shares, alpha, eta)

    def loss(error, exponent, eta):
        return error(scm.Spectrum.power_law(exponent, 1000, bands=20), np.array([30.0]), eta)[0]

    found = jax.grad(loss, (1, 2))(lambda *x: linear_curve(*x).eps_g, 1.3, 0.7)
    np.testing.assert_allclose(found, jax.grad(loss, (1, 2))(exact, 1.3, 0.7), rtol=1e-5)


def test_a_run_continues_from_its_bands_and_keeps_a_tiny_seed():
    idle = PLAIN.replace(inputs=scm.Spectrum([1, 1]), dropout=1e-30, feedback=[1, 1])
    banded, alpha = idle.replace(inputs=TWO_BANDS), np.linspace(0, 60, 7)
    whole, first = scm.solve(banded, START, alpha), scm.solve(banded, START, alpha[:3])
    np.testing.assert_allclose(scm.solve(banded, first.final, alpha[3:]).R, whole.R[3:], atol=1e-7)
    tiny, late = scm.saad_solla_start(2, 2, key=0, overlap=1e-11), np.linspace(0, 1000, 101)
    assert gap(scm.solve(idle, tiny, late), scm.solve(PLAIN, tiny, late)) < 2e-2


def test_the_spectrum_of_data():
    random = np.random.default_rng(0)
    basis = np.linalg.qr(random.normal(size=(40, 40)))[0]
    data = 5 + random.normal(size=(30, 40)) * np.geomspace(3, 0.1, 40) @ basis
    exact, found = np.linalg.eigvalsh(np.cov(data.T))[::-1], scm.Spectrum.from_data(data)
    np.testing.assert_allclose(found.eigenvalues[:-1], exact[:29], rtol=1e-9)
    assert found.fractions[-1] == pytest.approx(11 / 40)  # The directions that no example has.
    few = scm.Spectrum.from_data(data, bands=8)
    assert len(few.eigenvalues) <= 8 and few.fractions @ few.eigenvalues == pytest.approx(
        exact.mean()
    )


def test_a_sweep_switches_features_on_from_zero(tmp_path):
    base, over = PLAIN.replace(small_eta=True), {"dropout": [0, 0.2], "eta_bias": [0, 0.5]}
    table = scm.sweep(base.replace(teacher_bias=[0.5, 0]), START, ALPHA, over, wrt="dropout")
    point = base.replace(teacher_bias=[0.5, 0], dropout=0.2, eta_bias=0.5)
    curve, nearby = (scm.solve(point.replace(dropout=p), START, ALPHA) for p in (0.2, 0.20001))
    np.testing.assert_allclose(table.bias[1, 1], curve.bias, atol=1e-7)
    slope = (nearby.eps_g - curve.eps_g) / 1e-5
    np.testing.assert_allclose(table.d_eps_g_d_dropout[1, 1], slope, atol=1e-4)
    scm.save(tmp_path / "table.nc", table)
    xarray.testing.assert_identical(scm.load(tmp_path / "table.nc"), table)


TOML = """
[scenario]
student = "erf"
eta = 0.8
inputs = {eigenvalues = [4, 0.25], fractions = [0.2, 0.8], teacher_power = [1, 2]}
[start]
Q = [[0.3, 0.05], [0.05, 0.45]]
R = [[0.12, -0.03], [0.02, 0.09]]
[solve]
alpha = [0, 2, 4, 6, 8]
"""


def test_every_feature_can_be_typed():
    flags = {"inputs": "power_law(exponent=1.5, modes=50)", "dropout": "0.1", "bias": [1, 2]}
    text = TOML.replace("[start]", "spherical = true\nfeedback = [1, 2]\neta_bias = 1\n[start]")
    scenario, start, *_ = problem.build(parse(text) | flags)
    assert repr(scenario.inputs) == repr(scm.Spectrum.power_law(1.5, 50))
    assert "eta_bias=1, dropout=0.1, feedback=[1, 2], spherical=True" in repr(scenario)
    assert start.bias.tolist() == [1, 2]


def test_spectra_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = scm.solve(PLAIN.replace(inputs=TWO_BANDS), START, ALPHA)
    (tmp_path / "a.toml").write_text(TOML)
    assert main(["solve", "a.toml", "--out", "a.nc"]) == 0
    assert gap(scm.load("a.nc"), expected) == 0
    assert main(["simulate", "a.toml", "--inputs", "[2, 1]", "--dim", "20", "--out", "b.nc"]) == 0
    assert scm.load("b.nc").scenario.inputs.eigenvalues.tolist() == [2, 1]
    (tmp_path / "a.toml").write_text(f"{TOML}[over]\ninputs.eigenvalues = [[4, 0.25], [1, 1]]")
    assert main(["sweep", "a.toml", "--out", "c.nc"]) == 0
    np.testing.assert_allclose(scm.load("c.nc").R[0], expected.R, atol=1e-8)


def test_bands_that_no_vectors_have_are_also_found_under_jit():
    @jax.jit
    def error(power):
        inputs = scm.Spectrum([1, 1], teacher_power=jnp.stack([power, 1]))
        return scm.generalization_error(PLAIN.replace(inputs=inputs), BANDED)

    assert error(1.0) > 0
    with pytest.raises(Exception, match="overlaps that no real vectors have"):
        error(0.0).block_until_ready()


def test_the_stored_sample_opens():
    curve = scm.load(DATA / "formats" / "curve-v2-wider.nc")
    assert repr(curve.scenario) == repr(EVERYTHING) and curve.final.R_bands.shape == (2, 2, 2)
    assert curve.bias[-1].all()


class Shrink(scm.Term):
    def rates(self, rates, now):
        return rates.plus(Q=-0.2 * now.state.Q, R=-0.1 * now.state.R)


class BandedShrink(Shrink):
    per_band = True


def test_a_term_that_says_so_acts_on_each_band():
    banded = PLAIN.replace(inputs=TWO_BANDS, small_eta=True)
    found, expected = (
        scm.rates(banded.replace(**x), START)
        for x in ({"terms": BandedShrink()}, {"weight_decay": 0.1})
    )
    np.testing.assert_allclose(found.Q_bands, expected.Q_bands, atol=1e-14)


def solving(start=START, **changes):
    return scm.solve(PLAIN.replace(**changes), start, ALPHA)


BANDED = scm.State(START.Q, START.R, Q_bands=[START.Q / 2] * 2, R_bands=[START.R / 2] * 2)
BAD = {
    "eigenvalue must be above 0": lambda: scm.Spectrum([1, 0]),
    "fractions must have 2 numbers": lambda: scm.Spectrum([1, 2], [1]),
    "fractions must be 0 or more, and not all 0": lambda: scm.Spectrum([1, 2], [0, 0]),
    "teacher_power must be 0 or more": lambda: scm.Spectrum([1, 2], [1, 0], [0, 1]),
    "1 to 10,000 bands": lambda: scm.Spectrum(np.ones(10_001)),
    "no variance": lambda: scm.Spectrum.from_data(np.ones((5, 3))),
    "must be a jaxscm.Spectrum": lambda: PLAIN.replace(inputs="binary"),
    "dropout must be below 1": lambda: PLAIN.replace(dropout=1),
    "dropout is negative": lambda: PLAIN.replace(dropout=-0.1),
    "schedule dropout must be below 1": lambda: solving(dropout=lambda t: t / 5),
    "teacher_bias must have a number for each": lambda: PLAIN.replace(teacher_bias=[1]),
    "bias must have a number for each": lambda: scm.State(START.Q, START.R, bias=[1]),
    "feedback must have a number for each": lambda: solving(feedback=[1, 2, 3]),
    "cannot be on a sphere": lambda: solving(scm.State([[0]], [[0, 0]]), spherical=True),
    "give a dim of 20 or more": lambda: scm.simulate(EVERYTHING, START, [1], dim=12),
    "has 2 bands and the inputs have none": lambda: solving(BANDED),
    "must add up": lambda: scm.State(START.Q, START.R, Q_bands=[START.Q], R_bands=[START.Q]),
    "No real vectors": lambda: solving(BANDED, inputs=scm.Spectrum([1, 1], teacher_power=[0, 1])),
    "'Shrink' does not say how": lambda: solving(inputs=TWO_BANDS, terms=Shrink()),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message) as caught:
        BAD[message]()
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", FEATURES)
def test_convergence_refuses_each_feature_by_name(name):
    with pytest.raises(ValueError, match=f"does not support (teacher_)?{name}"):
        scm.analysis.convergence(PLAIN.replace(**FEATURES[name]))


class Batches(scm.Term):
    """Holds each step back, and applies the mean of every `size` of them."""

    size: float

    def init_weights(self, weights):
        return {"held": jnp.zeros_like(weights.student), "seen": 0.0}

    def step(self, change, example):
        own = example.weights.extra
        released = ((own["seen"] + 1) % self.size == 0) * (own["held"] + change.student)
        student = released / self.size - change.student
        return change.plus(student=student, held=change.student - released, seen=1.0)


def test_the_recipe_for_mini_batches():
    noisy = PLAIN.replace(eta=3, noise_std=0.5)
    runs = sgd(noisy.replace(terms=Batches(4)))
    assert distance(scm.solve(noisy.replace(eta=3 / 4), START, ALPHA), runs) < 3.5


def test_the_recipe_for_several_tasks():
    T, start = [[1, 0.5], [0.5, 1]], scm.State(START.Q, [[0.1, 0.05], [0.02, 0.01]])
    first, second = (PLAIN.replace(T=T, teacher_v=u) for u in ([1, 0], [0, 1]))
    curve = scm.solve(second, scm.solve(first, start, ALPHA).final, 8 + ALPHA)
    ends = sgd(first, start).final
    runs = [
        scm.simulate(second, jax.tree.map(lambda x: x[n], ends), 8 + ALPHA, dim=500, runs=1, key=n)  # noqa: B023
        for n in range(16)
    ]
    np.testing.assert_allclose(np.mean([x.R[0] for x in runs], axis=0), curve.R, atol=0.015)
    assert scm.generalization_error(first, curve.final) > 3 * curve.eps_g[-1]
