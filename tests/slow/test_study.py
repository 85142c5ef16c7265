"""A study's steps: widths and seeds, critical rates by search, rates per unit, and `compare`."""

import warnings

import numpy as np
import pytest
from cases import ALPHA, START, gap, scenario

import jaxscm as scm
from jaxscm import analysis
from jaxscm.cli import main
from jaxscm.schedules import piecewise_constant

ERF = scm.Scenario("erf", "erf", np.eye(2))


def test_python_and_a_file_draw_the_same_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = "[scenario]\nstudent = 'erf'\nT = 'graded'\nsmall_eta = true\n[solve]\nalpha = [9]\n"
    over = "[start]\nK = 2\nnorm = 0.5\nv = 0.7\n[over]\nM = [1, 2]\nseed = [3, 4]"
    (tmp_path / "a.toml").write_text(settings + over)
    assert main(["sweep", "a.toml", "--out", "a.nc"]) == 0
    start = {"K": 2, "norm": 0.5, "v": 0.7}
    table = scm.sweep(scenario("erf"), start, [9], {"M": [1, 2], "seed": [3, 4]})
    assert table.equals(scm.load("a.nc"))
    drawn = scm.random_start(2, scm.graded_teacher(2), dim=10_000, key=4, norm=0.5, v=[0.7, 0.7])
    curve = scm.solve(scenario("erf"), drawn, [9])
    np.testing.assert_allclose(table.R.sel(M=2, seed=4), curve.R, atol=1e-9)
    with pytest.warns(UserWarning, match="Sweeping K draws random starts"):
        assert scm.sweep(scenario("erf"), START, [9], {"K": [2]}).K.values.tolist() == [2]
    with pytest.raises(ValueError, match="T must be isotropic or graded"):
        scm.sweep(scenario("erf", T=[[1, 0.5], [0.5, 1]]), None, [9], {"M": [3]})


def end_of(problem, start, eta, **options):
    with warnings.catch_warnings(action="ignore"):
        return scm.solve(problem.replace(eta=eta), start, [2e4], throw=False, **options)


def near_the_teacher(K, M):
    vectors = np.eye(K, K + M) * (np.arange(K) < M)[:, None]
    vectors += np.random.default_rng(1).uniform(0, 0.05, vectors.shape)
    return scm.overlaps(vectors, np.eye(M, K + M))[0]


@pytest.mark.parametrize(
    ("student", "teacher", "K", "M"), [("erf", "erf", 3, 2), ("relu", "leaky_relu:0.3", 2, 2)]
)
def test_a_critical_rate_is_bracketed_by_solves(student, teacher, K, M):
    problem = scm.Scenario(student, teacher, np.eye(M))
    rate, start = scm.critical_eta(problem, K, M), near_the_teacher(K, M)
    below, above = (end_of(problem, start, x * rate) for x in (0.98, 1.02))

    def is_specialized(curve):
        R = np.asarray(curve.final.R)[: min(K, M)]
        has_copied = K <= M or curve.eps_g[-1] < 1e-5
        return curve.status <= 1 and np.abs(R[0] - R[1]).max() > 0.01 and has_copied

    assert is_specialized(below) and not is_specialized(above)


def test_the_critical_rate_of_a_narrow_student_whose_mode_is_nearly_flat():
    """One unit leans equally to the two teachers that the other shares, until that is unstable."""
    rate = scm.critical_eta(problem := ERF.replace(T=np.eye(3)), 2, 3)
    start = scm.State([[6.6, -0.35], [-0.35, 5.7]], [[2.2, 0.35, 0.33], [-0.2, 1.45, 1.47]])
    for factor in (0.98, 1.02):
        R = scm.solve(problem.replace(eta=factor * rate), start, [3e4, 1e5]).R
        early, late = np.abs(R[:, 0, 1] - R[:, 0, 2])
        assert late < early / 2 if factor < 1 else late > 2 * early


def test_a_state_that_outgrows_the_series_gives_a_lower_bound(optimized):
    with pytest.warns(scm.AccuracyWarning, match="critical rate is at least that"):
        rate = scm.critical_eta(ERF.replace(student="tanh"))
    runs = scm.simulate(ERF.replace(student="tanh", eta=rate), START, [200], dim=400, runs=2)
    assert (np.abs(runs.R[:, 0, 0] - runs.R[:, 0, 1]) > 0.5).all()  # It still specialises.


def test_the_largest_rate_from_a_start_can_be_lower(optimized):
    relu = scm.Scenario("relu", "relu", np.eye(2))
    rate = analysis.largest_eta(relu, start := scm.State(np.diag([0.1, 0.2]), 1e-3 * np.eye(2)))
    assert rate < 0.996 * scm.critical_eta(relu)
    below, above = (end_of(relu, start, x * rate) for x in (0.98, 1.02))
    assert below.eps_g[-1] < 1e-9 and not above.eps_g[-1] < 1e-3
    with pytest.raises(scm.SolveError, match="no learning rate reaches"):
        analysis.largest_eta(relu, scm.State(np.ones((2, 2)), np.full((2, 2), 0.1)))


def test_the_asymptote_of_a_wider_student():
    noisy = ERF.replace(eta=0.5, noise_std=0.2, weight_decay=1e-3)
    found, curve = analysis.asymptote(noisy, 3), end_of(noisy, near_the_teacher(3, 2), 0.5)
    assert found.eps_g == pytest.approx(float(curve.eps_g[-1]), rel=1e-6)
    assert pytest.approx(float(curve.final.R[0, 0]), rel=1e-5) == found.R
    assert found.state.R.shape == (3, 2)


def test_a_rate_for_each_unit_agrees_with_sgd(tmp_path):
    start, alpha = scm.State([[0.3, 0], [0, 0.4]], [[0.1, 0], [0, 0.1]]), np.linspace(0, 10, 6)
    problem = ERF.replace(eta=[0.3, 1.6], noise_std=0.5)
    curve, runs = (
        scm.solve(problem, start, alpha),
        scm.simulate(problem, start, alpha, dim=1000, runs=32),
    )
    np.testing.assert_allclose(runs.Q.mean(axis=0), curve.Q, atol=0.02)
    np.testing.assert_allclose(runs.R.mean(axis=0), curve.R, atol=0.015)
    same = scm.solve(problem.replace(eta=[1, 1]), start, alpha)
    assert (
        gap(same, curve) > 0.2
        and gap(same, scm.solve(problem.replace(eta=1), start, alpha)) < 1e-12
    )
    scm.save(tmp_path / "a.nc", curve)
    assert scm.load(tmp_path / "a.nc").scenario.eta.tolist() == [0.3, 1.6]
    with pytest.raises(ValueError, match="an eta for each unit"):
        scm.critical_eta(problem)
    with pytest.raises(ValueError, match="eta must have a number for each of Q's 2 units"):
        scm.solve(ERF.replace(eta=[1, 2, 3]), start, alpha)


def test_rates_per_unit_as_schedules_and_in_a_sweep(tmp_path):
    frozen = scenario("erf", eta=[piecewise_constant([50], [1, 0]), 0.5])
    curve = scm.solve(frozen, START, ALPHA)
    assert np.ptp(curve.R[5:, 0], axis=0).max() < 1e-12 < np.ptp(curve.R[5:, 1], axis=0).max()
    scm.save(tmp_path / "a.nc", curve)
    assert repr(scm.load(tmp_path / "a.nc").scenario) == repr(frozen)
    table = scm.sweep(scenario("erf"), START, ALPHA, {"eta": [[1, 0.5], [2, 1]]})
    np.testing.assert_allclose(table.R[0, :6], curve.R[:6], atol=1e-7)
    assert table.eta_values.dims == ("eta", "i")


ONE, NEAR, TIMES = ERF.replace(T=[[1]]), scm.State([[0.5]], [[0.2]]), np.linspace(0, 1000, 101)


def assert_is_fastest(problem, target, rates):
    row = scm.compare(["erf"], problem, NEAR, TIMES, target=target).isel(activation=0)
    runs = (
        scm.solve(problem.replace(eta=x), NEAR, [1000], until=target, throw=False) for x in rates
    )
    times = np.array([scm.objectives.time_to_error(run) for run in runs])
    assert 0 < np.nanargmin(times) < len(rates) - 1 and row.status == 0
    assert row.time_to_target == pytest.approx(np.nanmin(times), rel=0.02)
    return row


def test_compare_finds_a_best_rate_far_from_the_white_one():
    row = assert_is_fastest(ONE.replace(inputs=scm.Spectrum([0.15, 0.05])), 1e-4, np.arange(5, 40))
    assert row.critical_eta == pytest.approx(10 * float(scm.critical_eta(ONE)))
    for feedback in (0.01, 1e4):
        problem = ONE.replace(feedback=[feedback], eta=1 / feedback)
        row = assert_is_fastest(problem, 1e-4, np.arange(1, 4, 0.1) / feedback)
        assert feedback * row.critical_eta == pytest.approx(np.pi * (5 / 3) ** 0.5, rel=1e-5)


def test_compare_finds_the_few_rates_that_noise_leaves():
    noisy = ONE.replace(noise_std=0.3)
    rates = np.geomspace(0.01, 0.3, 120)
    least = min(scm.solve(noisy.replace(eta=x), NEAR, [1000]).eps_g.item() for x in rates)
    assert_is_fastest(noisy, 1.01 * least, rates)
    for target, time in ((0.9 * least, np.nan), (1.0, 0)):
        row = scm.compare(["erf"], noisy, NEAR, TIMES, target=target)
        np.testing.assert_equal([row.best_eta.item(), row.time_to_target.item()], [np.nan, time])


def test_compare_gives_what_the_single_calls_give(tmp_path):
    task, alpha = ERF.replace(eta=0.5), np.linspace(0, 1000, 501)
    table = scm.compare({"a": "erf", "b": "linear"}, task, START, alpha, of="both", target=1e-4)
    row, curve = table.sel(activation="a"), scm.solve(task, START, alpha)
    flat = analysis.plateaus(curve).isel(plateau=-1)
    assert (
        row.plateau_height == flat.height and row.plateau_length == flat.end_time - flat.start_time
    )
    assert row.final_error == curve.eps_g[-1] and row.critical_eta == pytest.approx(2.306828)
    rates = {"eta": np.linspace(0.5, 2.2, 86)}
    times = scm.sweep(task, START, [1000], rates, until=1e-4, keep="time_to_error").time_to_error
    assert row.time_to_target == pytest.approx(times.min().item(), rel=2e-3)
    assert row.best_eta == pytest.approx(times.idxmin().item(), rel=0.03)
    assert np.isnan(table.plateau_height.sel(activation="b")) and not table.status.any()
    scm.save(tmp_path / "a.nc", table)
    assert scm.load(tmp_path / "a.nc").identical(table)
