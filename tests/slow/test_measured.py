"""Activations from tables."""

import jax
import numpy as np
import pytest
from cases import DATA, gap

import jaxscm as scm
from jaxscm.activations import from_table
from jaxscm.cli import main, problem
from jaxscm.cli.config import parse

X = np.linspace(-4, 4, 200)
SAMPLE = DATA / "device.csv"
START = scm.State([[0.3, 0.05], [0.05, 0.45]], [[0.12, -0.03], [0.02, 0.09]])


def noisy_tanh(seed=0, **options):
    return from_table(X, np.tanh(X) + np.random.default_rng(seed).normal(0, 0.01, 200), **options)


def mean_square_slope(g):
    z, weights = np.polynomial.hermite_e.hermegauss(150)
    return weights @ jax.jvp(lambda x: g(x), [z], [np.ones(150)])[1] ** 2 / weights.sum()


def test_a_noisy_tanh_learns_as_tanh_does():
    tanh = scm.Scenario("tanh", "tanh", np.eye(2), eta=0.5)
    alpha = np.linspace(0, 200, 101)
    expected = scm.solve(tanh, START, alpha)
    for g in map(noisy_tanh, range(10)):
        assert g.residual == pytest.approx(0.01, rel=0.2)
        assert mean_square_slope(g) / mean_square_slope(tanh.student) == pytest.approx(1, abs=0.02)
        found = scm.solve(tanh.replace(student=g, teacher=g), START, alpha)
        np.testing.assert_allclose(found.eps_g, expected.eps_g, rtol=0, atol=1e-2)


def test_tails_an_offset_range_and_few_points():
    x, far = np.linspace(1, 3, 50), np.array([-5, 2.2, 9])
    flat, linear = (from_table(x, 2 * x, tails=tails) for tails in ("flat", "linear"))
    np.testing.assert_allclose(flat(far), [2, 4.4, 6], atol=1e-6)
    np.testing.assert_allclose(linear(far), 2 * far, atol=1e-6)
    assert "linear tails" in repr(linear)
    assert from_table([0, 1, 2, 3], [0, 1, 4, 9], tails="linear").residual < 1e-3
    assert noisy_tanh(smoothing=1.0).residual > 0.05 > 0.01 > noisy_tanh(smoothing=0.03).residual


def test_a_field_beyond_the_table_and_a_stray_point_give_warnings():
    g = from_table(X / 2, np.tanh(X / 2), tails="linear")
    narrow = scm.Scenario(g, "erf", [[1]], small_eta=True)
    start = scm.State([[0.1]], [[0.1]])
    scm.solve(narrow, start, [0.1])
    with pytest.warns(scm.AccuracyWarning, match="beyond the table .* -2 to 2, .* linear tails"):
        scm.solve(narrow.replace(T=[[3]]), start, [50])
    with pytest.warns(UserWarning, match="at x = 4 is .* off the fit"):
        from_table([*X, 4], [*np.tanh(X), 0.1])


def test_the_order_and_repeats_of_points_and_a_mask_change_nothing():
    x, y = np.loadtxt(SAMPLE, delimiter=",", skiprows=1).T
    expected = from_table(SAMPLE).values
    hidden = np.arange(len(x) + 2) >= len(x)
    wrong_x, wrong_y = np.append(x, [np.nan, 0.3]), np.append(y, [0, 9])
    for points in (
        (x[::-1], y[::-1]),
        (np.tile(x, 2), np.tile(y, 2)),
        (np.ma.masked_invalid(wrong_x), np.ma.array(wrong_y, mask=wrong_y == 9)),
        (wrong_x.tolist(), np.ma.array(wrong_y, mask=hidden)),
    ):
        np.testing.assert_allclose(from_table(*points).values, expected, atol=1e-9)
    with pytest.raises(ValueError, match="at least 4 points"):
        from_table([0, 1, 2, 2], [0, 1, 1, 3])


def steep(x):
    return np.tanh(20 * x)


def softplus(x):
    return np.logaddexp(0, x)


WIDE = np.linspace(-100, 100, 2001)
DETAILED = {
    "wide": (np.tanh, WIDE, {}),
    "steep": (steep, WIDE / 20, {}),
    "through every point": (steep, WIDE / 20, {"smoothing": 0}),
    "a short length": (np.tanh, WIDE, {"smoothing": 0.01}),
    "rising": (softplus, WIDE, {}),
    "a steep end": (softplus, np.linspace(-4, 4, 81), {}),
    "two steps": (lambda x: steep(x - 1) + steep(x + 2), np.linspace(-9, 5, 3001), {}),
    "uneven": (np.tanh, np.random.default_rng(0).uniform(-50, 50, 3000), {"tails": "linear"}),
}


def slope_error(g, f, x):
    z = np.linspace(max(x.min(), -5), min(x.max(), 5), 4001)
    found, expected = (np.exp(-z * z / 2) @ np.gradient(h(z), z) ** 2 for h in (g, f))
    return abs(found / expected - 1)


@pytest.mark.parametrize("name", DETAILED)
def test_exact_points_are_met_wherever_the_detail_is(name):
    f, x, options = DETAILED[name]
    g = from_table(x, f(x), **options)
    np.testing.assert_allclose(g(x), f(x), rtol=0, atol=1e-3)
    assert slope_error(g, f, x) < 2e-3 and len(g.knots) == len(g.values) < 200


@pytest.mark.parametrize("seed", range(4))
def test_noisy_points_are_met_within_their_noise_and_no_closer(seed):
    random = np.random.default_rng(seed)
    gain, centre, noise = random.uniform([3, -1, 0.002], [15, 1, 0.01])
    x = np.repeat(np.linspace(-20, 20, 4001), 1 + seed % 2)

    def f(x):
        return np.tanh(gain * (x - centre))

    g = from_table(x, f(x) + random.normal(0, noise, len(x)))
    assert np.abs(g(x) - f(x)).max() < 3 * noise and slope_error(g, f, x) < 0.03
    assert g.residual == pytest.approx(noise, rel=0.05)


def test_noise_that_is_rounded_filtered_or_heavy_is_not_followed():
    from scipy.signal import lfilter

    x, random = np.linspace(-4, 4, 4000), np.random.default_rng(0)
    filtered = lfilter([0.002], [1, -0.7], random.normal(size=4000))
    heavy = 0.003 * random.standard_t(3, 4000)
    for y in (np.tanh(x).round(2), np.tanh(x) + filtered, np.tanh(x) + heavy):
        assert slope_error(from_table(x, y), np.tanh, x) < 0.01


def test_more_detail_than_knots_is_refused_and_the_advice_works():
    x = np.linspace(-4, 4, 3000)
    y = np.tanh(x) + np.random.default_rng(0).normal(0, 0.01, 3000)
    with pytest.raises(ValueError, match=r"more detail than 1,025 knots.*such as 0.08"):
        from_table(x, y, smoothing=0)
    assert slope_error(from_table(x, y, smoothing=0.08), np.tanh, x) < 0.01


def test_placed_knots_learn_as_the_function_does_and_are_saved(tmp_path):
    g = from_table(WIDE, np.tanh(WIDE))
    tanh = scm.Scenario("tanh", "tanh", np.eye(2), eta=0.5)
    curves = (scm.solve(x, START, [50]) for x in (tanh, tanh.replace(student=g, teacher=g)))
    assert gap(*curves) < 1e-3
    scm.save(tmp_path / "g.nc", g)
    assert scm.load(tmp_path / "g.nc") == g
    [slope] = jax.tree.leaves(jax.grad(lambda g: g(0.7))(g))
    assert slope @ g.values == pytest.approx(float(g(0.7)))


def test_a_sharp_corner_is_a_kink_that_the_averages_know():
    g = scm.load(DATA / "formats" / "activation-v2-refined.nc")  # Of softplus(4x)/4 up to x = 4.
    z = np.linspace(-12, 12, 240_001)
    values = softplus(4 * np.minimum(z, 4)) / 4
    expected = np.average(z * values, weights=np.exp(-z * z / 4))
    assert g.kinks.tolist() == [4]
    assert scm.i2(g, "linear", [[2, 2], [2, 2]]) == pytest.approx(expected, abs=1e-4)


def test_it_saves_plots_and_has_derivatives(tmp_path):
    g = from_table(SAMPLE, columns=["x", 1], tails="linear")
    scm.save(tmp_path / "g.nc", g)
    assert scm.load(tmp_path / "g.nc") == g and g.name == "device"
    np.testing.assert_array_equal(scm.load(DATA / "formats" / "activation-v2-measured.nc").y, g.y)
    np.testing.assert_array_equal(scm.plot.activation(g).collections[0].get_offsets().T, [g.x, g.y])
    # g is linear in its values, which are all that an optimiser sees.
    [slope] = jax.tree.leaves(jax.grad(lambda g: g(0.7))(g))
    assert slope @ g.values == pytest.approx(float(g(0.7)))


def test_it_can_be_typed(tmp_path, capsys):
    student = f"{{table = '{SAMPLE}', smoothing = 0.3}}"
    text = f"[scenario]\nstudent = {student}\nteacher = '{SAMPLE}:linear'"
    scenario = problem.build(parse(text)).scenario
    assert scenario.student == from_table(SAMPLE, smoothing=0.3)
    assert scenario.teacher == from_table(SAMPLE, tails="linear")
    assert main(["solve", "--student", str(SAMPLE), "--out", str(SAMPLE)]) == 2
    flags = ["--small-eta", "--alpha", "1", "--out", str(tmp_path / "a.nc")]
    assert main(["solve", "--student", str(SAMPLE), *flags]) == 0
    assert "flat tails, residual 0.0" in capsys.readouterr().out
    curve = scm.load(tmp_path / "a.nc")
    assert gap(scm.solve(curve.scenario, curve.start, curve.alpha), curve) == 0
