import csv
import json

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from cases import ALPHA, DATA, START, T, compilations, references, scenario
from scipy.integrate import solve_ivp

import jaxscm as scm
from jaxscm.sweeps import chunk

ERF = scenario("erf")
ETAS = [0.5, 1.0, 2.0]
ONE_UNIT = scm.Scenario("relu", "relu", [[1]]), scm.State([[0.25]], [[0.1]])


def assert_is(point, curve, atol=1e-9):
    K, M = curve.R.shape[1:]
    np.testing.assert_allclose(point.eps_g, curve.eps_g, atol=atol)
    np.testing.assert_allclose(point.Q[:, :K, :K], curve.Q, atol=atol)
    np.testing.assert_allclose(point.R[:, :K, :M], curve.R, atol=atol)
    np.testing.assert_allclose(point.v[:, :K], curve.v, atol=atol)
    assert point.status == curve.status


@pytest.fixture(scope="module")
def table():
    return scm.sweep(ERF, START, ALPHA, {"eta": ETAS, "student": ["erf", "relu"]})


def test_a_grid_has_a_labelled_dimension_for_each_key(table):
    assert table.R.dims == ("eta", "student", "alpha", "i", "n")
    assert table.status.dims == ("eta", "student")
    np.testing.assert_array_equal(table.alpha, ALPHA)
    for eta, student in [(0.5, "relu"), (2.0, "erf"), (2.0, "relu")]:
        curve = scm.solve(ERF.replace(eta=eta, student=student), START, ALPHA)
        assert_is(table.sel(eta=eta, student=student), curve)
    assert json.loads(table.attrs["scenario"])["T"] == T.tolist()


def test_the_reference_curves_in_one_sweep():
    cases = [references()[name] for name in ("gelu-learns-swish", "gelu-learns-relu")]
    first = cases[0]
    points = [case["scenario"] | {"start": scm.State(**case["start"])} for case in cases]
    alpha = np.union1d(*(case["alpha"] for case in cases))
    found = scm.sweep(scm.Scenario(**first["scenario"]), START, alpha, points)
    assert found.teacher.values.tolist() == ["swish", "relu"]
    for n, case in enumerate(cases):
        for name, expected in case["expected"].items():
            values = found[name].sel(point=n, alpha=case["alpha"])
            np.testing.assert_allclose(values, expected, atol=case["tolerance"])


def test_new_numbers_keys_and_sizes_do_not_compile_again(table):
    compiled = compilations()
    over = {"weight_decay": np.linspace(0, 0.01, 300), "start.R": [START.R, 2 * START.R]}
    found = scm.sweep(ERF, START, 2 * ALPHA, over)
    assert compilations() == compiled > 0
    start = scm.State(START.Q, found["start.R_values"][1])
    assert_is(
        found.isel(weight_decay=-1, **{"start.R": 1}),
        scm.solve(ERF.replace(weight_decay=0.01), start, 2 * ALPHA),
    )


@pytest.mark.parametrize("chunk_size", [1, 2, 1000])
def test_a_point_depends_neither_on_its_neighbours_nor_on_the_chunks(table, chunk_size):
    etas = np.random.default_rng(chunk_size).permutation([*ETAS, 0.0, 50.0])
    found = scm.sweep(ERF, START, ALPHA, {"eta": etas}, chunk_size=chunk_size)
    np.testing.assert_array_equal(found.Q.sel(eta=ETAS), table.Q.sel(student="erf"))


def test_paired_lists_and_keys_that_a_point_leaves_out():
    points = [{"eta": 2}, {"drift": 0.01, "start.v": [1, 2]}, {"eta": 0.5, "drift": 0.02}]
    found = scm.sweep(ERF, START, ALPHA, points)
    assert found.eps_g.dims == ("point", "alpha")
    assert (found.eta.values.tolist(), found.drift.values.tolist()) == (
        [2, 1, 0.5],
        [0, 0.01, 0.02],
    )
    start = scm.State(START.Q, START.R, [1, 2])
    assert_is(found.sel(point=1), scm.solve(ERF.replace(drift=0.01), start, ALPHA))
    assert_is(found.sel(point=2), scm.solve(ERF.replace(**points[2]), START, ALPHA))


def test_narrower_networks_are_padded_with_nan():
    narrow = scm.State([[0.3]], [[0.1]])
    over = {("T", "start"): [([[2]], narrow), (T, START)], "eta": [1, 2]}
    found = scm.sweep(ERF, START, ALPHA, over).sel(eta=2)
    assert found.K.values.tolist() == found.M.values.tolist() == [1, 2]
    assert_is(found.isel(T_start=0), scm.solve(ERF.replace(T=[[2]], eta=2), narrow, ALPHA))
    assert_is(found.isel(T_start=1), scm.solve(ERF.replace(eta=2), START, ALPHA))
    assert np.isnan(found.R[0, :, 1]).all() and np.isnan(found.R[0, :, :, 1]).all()


def test_starts_from_vmap_and_with_their_own_times():
    starts = jax.vmap(lambda x: scm.State(START.Q, x * START.R, alpha=x))(jnp.array([1.0, 5.0]))
    found = scm.sweep(ERF, START, ALPHA + 5, {"start": starts})
    assert found.start_alpha.values.tolist() == [1, 5]
    assert_is(
        found.sel(start=1), scm.solve(ERF, scm.State(START.Q, 5 * START.R, alpha=5), ALPHA + 5)
    )


def test_parameters_of_activations_and_schedules():
    schedule = scm.schedules.piecewise_constant([30], [1, 0.5])
    problem = scenario("leaky_relu", eta=schedule)
    over = {"student.slope": [0.0, 0.3], "eta.times": [[20], [60]]}
    found = scm.sweep(problem, START, ALPHA, over).sel({"student.slope": 0.3, "eta.times": 1})
    later = scm.schedules.piecewise_constant([60], [1, 0.5])
    assert_is(found, scm.solve(problem.replace(student="leaky_relu:0.3", eta=later), START, ALPHA))


def test_functions_of_one_name_are_told_apart_and_share_a_program():
    students = [lambda x, a=a: a * x for a in (1.0, 2.0)]
    compiled = compilations()
    found = scm.sweep(scenario("linear", T=[[1]]), ONE_UNIT[1], [1], {"student": students})
    assert found.student.values.tolist() == ["custom", "custom 2"]
    assert compilations() == compiled + 1
    exact = [1 / a + (0.1 - 1 / a) * np.exp(-a * a) for a in (1, 2)]
    np.testing.assert_allclose(found.R.squeeze(), exact, atol=1e-8)


def test_one_relu_unit_learns_settles_and_diverges():
    alpha = np.linspace(0, 200, 11)
    found = scm.sweep(*ONE_UNIT, alpha, {"eta": [1.9, 2.1, 2.3, 3, 100]})
    assert found.status.values.tolist() == [0, 0] + [scm.Status.DIVERGED] * 3
    assert found.eps_g[0, -1] < 1e-9
    assert found.eps_g[1, -1].item() == pytest.approx(0.042, abs=5e-4)
    assert (found.steps[2:] <= 500).all()
    np.testing.assert_array_equal(np.isnan(found.eps_g), found.final_alpha.values[:, None] < alpha)


def test_running_out_of_steps_is_a_status_or_on_request_an_error():
    with pytest.raises(
        scm.SolveError, match=r"1 of 2 points, first at eta = 2.0, as MAX_S"
    ) as caught:
        scm.sweep(ERF, START, ALPHA, {"eta": [0.01, 2]}, max_steps=30, throw=True)
    assert caught.value.curve.status.values.tolist() == [0, scm.Status.MAX_STEPS]


def test_an_impossible_combination_costs_no_other_point(table):
    over = {"T": [T, 1e-9 * T], "eta": [1.0]}
    with pytest.warns(UserWarning, match="BAD_INPUT for 1 of 2 .* not positive semidefinite"):
        found = scm.sweep(ERF, START, ALPHA, over)
    assert found.status.values.ravel().tolist() == [0, scm.Status.BAD_INPUT]
    assert np.isnan(found.eps_g[1]).all()
    np.testing.assert_array_equal(found.Q[0, 0], table.Q.sel(eta=1, student="erf"))


def test_a_point_that_needs_finer_averages_gets_them_alone():
    problem, start = scenario("erf", "tanh", [[1]]), ONE_UNIT[1]
    over = {"T": [[[0.5]], [[0.5]], [[9.0]]]}
    with pytest.warns(scm.AccuracyWarning, match="INACCURATE for 1 of 3"):
        scm.sweep(problem, start, ALPHA, over, resolution=64)
    found = scm.sweep(problem, start, ALPHA, over)
    assert not found.status.any()
    alone = scm.sweep(problem, start, ALPHA, {"T": over["T"][:1]})
    np.testing.assert_array_equal(found.Q[0], alone.Q[0])
    assert_is(found.isel(T=2), scm.solve(problem.replace(T=[[9.0]]), start, ALPHA), atol=1e-6)


def test_a_lost_seed_is_reported():
    starts = [scm.State(START.Q, x * np.eye(2)) for x in (1e-3, 1e-18)]
    with pytest.warns(scm.SeedWarning, match="teacher units 1 and 2"):
        scm.sweep(scenario("erf", T=np.eye(2)), START, ALPHA, {"start": starts})


def linear_unit(eta, alpha):
    """ε_g, which obeys dε/dα = (η² − 2η) ε."""
    return 0.525 * np.exp((eta**2 - 2 * eta) * alpha)


def test_summaries_and_their_slopes_against_the_exact_curve():
    problem, eta = scm.Scenario("linear", "linear", [[1]]), np.array([0.01, 0.3, 0.8])
    keep, alpha = ["eps_g", "final_error", "final_R"], np.linspace(0, 20, 11)
    options = {"keep": keep, "target": 1e-3, "wrt": ["eta", "start.Q"], "rtol": 1e-11}
    found = scm.sweep(problem, ONE_UNIT[1], alpha, {"eta": eta}, **options)
    assert "Q" not in found
    exact = linear_unit(eta[:, None], alpha)
    np.testing.assert_allclose(found.final_error, exact[:, -1], atol=1e-9)
    np.testing.assert_allclose(found.final_R.squeeze(), 1 - 0.9 * np.exp(-20 * eta), atol=1e-8)
    slopes = (2 * eta[:, None] - 2) * alpha * exact
    np.testing.assert_allclose(found.d_eps_g_d_eta, slopes, atol=1e-7)
    assert found["d_eps_g_d_start.Q"].dims == ("eta", "alpha", "i", "k")
    np.testing.assert_allclose(found["d_eps_g_d_start.Q"].squeeze(), exact / 1.05, atol=1e-7)
    time = np.where(eta > 0.1, np.log(525) / (2 * eta - eta**2), np.nan)
    np.testing.assert_allclose(found.time_to_error, time, rtol=1e-5)
    slope = -time * (2 - 2 * eta) / (2 * eta - eta**2)
    np.testing.assert_allclose(found.d_time_to_error_d_eta, slope, rtol=1e-4)


def test_until_ends_each_run_at_its_own_time():
    def rates(_, y):
        return [2 * y[1] - 2 * y[0], 1 - y[1]]

    def target(_, y):
        return (y[0] - 2 * y[1] + 1) / 2 - 1e-3

    exact = solve_ivp(rates, (0, 9), [0.25, 0.1], events=target, rtol=1e-11, atol=1e-13).t_events[0]
    keep, eta = ["time_to_error", "final_error"], np.array([0.01, 1, 2])
    problem = scenario("linear", T=[[1]])
    found = scm.sweep(problem, ONE_UNIT[1], [50], {"eta": eta}, until=1e-3, keep=keep, wrt="eta")
    time = np.where(eta > 0.1, exact / eta, np.nan)
    np.testing.assert_allclose(found.time_to_error, time, rtol=1e-6)
    np.testing.assert_allclose(found.d_time_to_error_d_eta, -time / eta, rtol=1e-5)
    np.testing.assert_allclose(found.final_error, [0.525 * np.exp(-1), 1e-3, 1e-3], rtol=1e-6)


def test_a_batch_that_exhausts_the_device_is_split(table, monkeypatch):
    solve_batch, rooms = chunk.solve_batch, []

    def small_device(kernel, job, target, room, *others):
        rooms.append(room)
        if len(job.flow.start.Q) > 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return solve_batch(kernel, job, target, rooms[0], *others)

    monkeypatch.setattr(chunk, "solve_batch", small_device)
    found = scm.sweep(ERF, START, ALPHA, {"eta": ETAS}, chunk_size=3)
    np.testing.assert_array_equal(found.Q, table.Q.sel(student="erf"))
    assert rooms[-1] <= 2 < rooms[0]


def test_progress(capsys):
    scm.sweep(ERF, START, ALPHA, {"eta": ETAS}, progress=True)
    assert "3/3" in capsys.readouterr().err


def over(keys, **options):
    return lambda: scm.sweep(ERF, START, ALPHA, keys, **options)


MISTAKES = {
    "over must be a dict of lists": over({}),
    "Unknown key of over 'etta'. Did you mean 'eta'": over({"etta": [1]}),
    "erf has no such parameter": over({"student.beta": [1]}),
    "values of eta must be a list": over({"eta": 0.5}),
    "values of student must be a list": over({"student": "relu"}),
    "eta has no values": over({"eta": []}),
    "value of eta is negative": over({"eta": [1, -1]}),
    "NaN or infinity": over({"drift": [0, np.nan]}),
    "Each value of eta must be a single number": over({"eta": [1, "fast"]}),
    "Did you mean 'relu'": over({"student": ["erf", "rellu"]}),
    "serves only as a teacher": over({"student": ["sign"]}),
    "small_eta must be True or False": over({"small_eta": [0, 1]}),
    "T is not positive semidefinite": over({"T": [T, -T]}),
    "At T = value 1: R must have a column": over({"T": [T, [[1]]]}),
    "teacher_v must have a number for each": over({"teacher_v": [[1, 2, 3]]}),
    "Each start must be one jaxscm.State": over({"start": [START.Q]}),
    r"start.R must have shape \(2, 2\)": over({"start.R": [[[0.1]]]}),
    "no real vectors have": over({"start.R": [np.eye(2)]}),
    "must be a tuple of 2": over({("eta", "drift"): [1, 2]}),
    "eta is swept twice": over({"eta": [1], ("eta", "drift"): [(1, 0)]}),
    "past the limit of 10,000,000": over({key: np.ones(300) for key in ("eta", "drift", "eta_v")}),
    "1,000,000,000,000 points": over({"eta": range(10**12)}),
    "give `store`, or `keep` less": lambda: scm.sweep(
        ERF, START, np.arange(10**6), {"eta": np.ones(10**6)}
    ),
    "Unknown variable 'final_eror'": over({"eta": [1]}, keep="final_eror"),
    "give `target` or `until`": over({"eta": [1]}, keep="time_to_error"),
    "give one of the two": over({"eta": [1]}, target=0.1, until=0.1),
    "keep one of them": over({"eta": [1]}, keep="Q", wrt="eta"),
    "Unknown parameter 'beta'": over({"eta": [1]}, wrt="beta"),
    "Unknown option of sweep 'rtoll'": over({"eta": [1]}, rtoll=1e-6),
    "rtol must be": over({"eta": [1]}, rtol=2),
    "sweep takes no adjoint": over({"eta": [1]}, adjoint=diffrax.ForwardMode()),
    "chunk_size must be": over({"eta": [1]}, chunk_size=0),
    "client must be a dask": over({"eta": [1]}, client="tcp://127.0.0.1:8786"),
    "cannot run under jit": lambda: jax.grad(lambda x: over({"eta": [x]})())(1.0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    compiled = compilations()
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()
    assert compilations() == compiled


def test_a_file_holds_the_sweep_or_a_part_of_it(table, tmp_path):
    for part in (table, table.sel(student="relu")[["eps_g"]]):
        scm.save(tmp_path / "sweep.nc", part)
        xarray.testing.assert_identical(scm.load(tmp_path / "sweep.nc"), part)
    edited = xarray.load_dataset(tmp_path / "sweep.nc").assign_coords(student="tanh")
    edited.to_netcdf(tmp_path / "edited.nc")
    with pytest.raises(ValueError, match="was edited"):
        scm.load(tmp_path / "edited.nc")


def test_version_1_still_opens():
    stored = scm.load(DATA / "formats" / "sweep-v1.nc")
    assert stored.attrs["format_version"] == 1
    assert_is(
        stored.sel(eta=2, student="relu"),
        scm.solve(ERF.replace(student="relu", eta=2), START, ALPHA),
        1e-7,
    )


def test_csv_has_a_column_for_each_key_and_no_formula(table, tmp_path):
    scm.save(tmp_path / "sweep.csv", table.assign_coords(student=["=1+1", "relu"]))
    with (tmp_path / "sweep.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["student"] for row in rows} == {"'=1+1", "relu"}
    place = {"eta": "2.0", "student": "relu", "alpha": "100.0", "quantity": "R", "row": "1"}
    [_, second] = (row for row in rows if place.items() <= row.items())
    assert float(second["value"]) == table.R[2, 1, -1, 0, 1]
