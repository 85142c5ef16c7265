import csv
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from cases import ALPHA, DATA, START, references, scenario

import jaxscm as scm
from jaxscm.activations import Mixture, Spline


@pytest.fixture
def saved(curve, tmp_path):
    scm.save(tmp_path / "run.nc", curve)
    return tmp_path / "run.nc"


def assert_same(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    jax.tree.map(np.testing.assert_array_equal, one, other)


def test_a_curve_comes_back_whole(curve, saved):
    assert_same(scm.load(saved), curve)
    assert [path.name for path in saved.parent.iterdir()] == ["run.nc"]


def test_a_loaded_curve_can_be_solved_again(curve, saved):
    loaded = scm.load(saved)
    assert_same(scm.solve(loaded.scenario, loaded.start, np.asarray(loaded.alpha)), curve)


def test_every_field_survives(curve, tmp_path):
    problem = scm.Scenario("hermite:0,1,2", "elu:0.3", np.eye(2), 0.1, False, 1, 2, 3, 4, [5, 6])
    changed = dataclasses.replace(
        curve,
        scenario=problem,
        until=jnp.array(0.1),
        eps_g=curve.eps_g.at[5:].set(np.nan),
        status=jnp.array(int(scm.Status.DIVERGED)),
    )
    scm.save(tmp_path / "ü n.nc", changed)
    assert_same(scm.load(str(tmp_path / "ü n.nc")), changed)


def test_xarray_reads_the_file(curve, saved):
    dataset = xarray.load_dataset(saved)
    assert dataset.R.dims == ("alpha", "i", "n")
    assert dataset.eps_g.sel(alpha=100) == float(curve.eps_g[-1])
    assert dataset.attrs["format_version"] == 2


def test_a_curve_with_a_custom_function_loads_and_saves_again(curve, tmp_path):
    custom = scm.Activation(lambda x: jnp.abs(x - 1), kinks=[1], name="=V shape")
    scm.save(tmp_path / "a.nc", dataclasses.replace(curve, scenario=scenario(custom, "relu")))
    scm.save(tmp_path / "b.nc", scm.load(tmp_path / "a.nc"))
    loaded = scm.load(tmp_path / "b.nc")
    np.testing.assert_array_equal(loaded.eps_g, curve.eps_g)
    assert (loaded.scenario.student.name, loaded.scenario.student.kinks) == ("=V shape", [1])
    with pytest.raises(ValueError, match="supply the function again"):
        scm.solve(loaded.scenario, START, ALPHA)
    assert loaded.scenario.replace(student=custom).student(3) == 2


def test_format_version_1_still_opens():
    curve = scm.load(DATA / "formats" / "curve-v1.nc")
    np.testing.assert_allclose(
        curve.R, references()["gelu-learns-swish"]["expected"]["R"], atol=1e-6
    )
    assert (curve.scenario.student.name, repr(curve.scenario.teacher)) == (
        "gelu",
        "StoredActivation(my_swish)",
    )
    assert eqx.tree_equal(curve.start, START)
    assert (curve.final.alpha, curve.settings.rtol, curve.status) == (100, 1e-9, 0)


def test_csv_is_tidy_and_exact(curve, tmp_path):
    scm.save(tmp_path / "run.CSV", curve)
    rows = list(csv.DictReader((tmp_path / "run.CSV").read_text().splitlines()))
    assert len(rows) == 11 * (1 + 4 + 4 + 2)
    values = {tuple(row.values())[:-1]: float(row["value"]) for row in rows}
    assert values["30.0", "R", "1", "2"] == curve.R[3, 0, 1]
    assert values["100.0", "eps_g", "", ""] == curve.eps_g[-1]
    with pytest.raises(ValueError, match="CSV export"):
        scm.load(tmp_path / "run.CSV")


def test_a_failed_write_leaves_the_old_file(curve, saved, monkeypatch):
    def fail_midway(*_, **__):
        raise OSError("disk full")

    before = saved.read_bytes()
    monkeypatch.setattr(xarray.Dataset, "to_netcdf", fail_midway)
    with pytest.raises(OSError, match="disk full"):
        scm.save(saved, curve)
    with pytest.raises(ValueError, match="batch of curves"):
        scm.save(saved, jax.tree.map(lambda x: x[None], curve))
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_links_and_permissions(curve, saved):
    saved.chmod(0o640)
    (link := saved.with_name("link.nc")).symlink_to(saved)
    scm.save(link, curve)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o640


def test_bad_destinations(curve, tmp_path):
    with pytest.raises(ValueError, match="folder does not exist"):
        scm.save(tmp_path / "missing" / "run.nc", curve)
    with pytest.raises(ValueError, match="it is a folder"):
        scm.save(tmp_path, curve)
    with pytest.raises(ValueError, match="first argument must be a path"):
        scm.save(curve, tmp_path / "run.nc")


@pytest.mark.parametrize("keep", [0, 7, 2000, -100])
def test_a_truncated_file_is_refused(saved, keep):
    saved.write_bytes(saved.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"run\.nc is damaged"):
        scm.load(saved)


def test_damage_anywhere_is_refused(saved):
    """Zeros in HDF5's global heap would make it loop for ever."""
    data = saved.read_bytes()
    for start in range(0, len(data) - 300, 100):
        damaged = data[:start] + bytes(200) + data[start + 200 :]
        if damaged != data:
            saved.write_bytes(damaged)
            with pytest.raises(ValueError, match="is damaged"):
                scm.load(saved)


def test_a_copy_through_xarray_loads_unless_a_number_changed(curve, saved):
    dataset, copy = xarray.load_dataset(saved), saved.with_name("copy.nc")
    dataset.assign_attrs(note="for the paper").to_netcdf(copy, engine="h5netcdf")
    assert_same(scm.load(copy), curve)
    dataset.assign(eta=dataset.eta + 1e-15).to_netcdf(copy, engine="h5netcdf")
    with pytest.raises(ValueError, match="checksum"):
        scm.load(copy)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"format_version": 3}, "upgrade jaxscm"), ({"format": "other"}, "not a jaxscm result")],
)
def test_a_foreign_file_is_refused(curve, tmp_path, attributes, message):
    scm.to_dataset(curve).assign_attrs(attributes).to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match=message):
        scm.load(tmp_path / "a.nc")


def test_a_simulation_in_format_version_1_opens_and_comes_back_whole(runs, tmp_path):
    assert runs.R.shape == (3, 11, 2, 2)
    assert (runs.settings.dim, runs.settings.inputs, runs.key.tolist()) == (200, "binary", [0, 7])
    assert repr(runs.scenario.eta) == "piecewise_constant(times=[5], values=[0.8, 0.2])"
    np.testing.assert_allclose(runs.Q[:, 0] - runs.start.Q, 0, atol=1e-14)
    scm.save(tmp_path / "runs.nc", runs)
    assert_same(scm.load(tmp_path / "runs.nc"), runs)
    assert scm.to_dataset(runs).eps_g.dims == ("run", "alpha")


def test_a_simulation_exports_a_column_of_runs(runs, tmp_path):
    scm.save(tmp_path / "runs.csv", runs)
    rows = list(csv.DictReader((tmp_path / "runs.csv").read_text().splitlines()))
    values = {tuple(row.values())[:-1]: float(row["value"]) for row in rows}
    assert len(values) == 3 * 11 * 11
    assert values["3", "4.0", "R", "1", "2"] == runs.R[2, 4, 0, 1]


def test_a_method_and_a_custom_schedule_in_format_version_1_still_open(tmp_path):
    scm.save(tmp_path / "again.nc", scm.load(DATA / "formats" / "curve-v1-schedule.nc"))
    curve = scm.load(tmp_path / "again.nc")
    assert curve.method == scm.methods.PairSeries(order=32, tolerance=1e-4)
    assert (curve.scenario.eta.name, curve.scenario.eta.jumps.tolist()) == ("constant", [50])
    np.testing.assert_allclose(curve.Q, references()["tanh-eta"]["expected"]["Q"], atol=1e-4)
    with pytest.raises(ValueError, match=r"scenario.replace\(eta=...\)"):
        scm.solve(curve.scenario, curve.start, curve.alpha)


DESIGNED = {
    "activation": Mixture(["elu:0.5", Spline([0, 0.25, 1, 3], span=3), "hermite:0,1"], [1, 2, -1]),
    "schedule": scm.schedules.piecewise_linear([0, 10, 40], [0.5, 1.25, 0.1]),
}


@pytest.mark.parametrize("kind", DESIGNED)
def test_a_function_comes_back_whole_now_and_from_format_version_1(kind, tmp_path):
    scm.save(tmp_path / "f.nc", DESIGNED[kind])
    for path in (tmp_path / "f.nc", DATA / "formats" / f"{kind}-v1.nc"):
        assert_same(scm.load(path), DESIGNED[kind])
    scm.save(tmp_path / "f.csv", DESIGNED[kind])
    points, values = np.loadtxt(tmp_path / "f.csv", delimiter=",", skiprows=1).T
    np.testing.assert_array_equal(values, DESIGNED[kind](points))


def test_a_curve_keeps_its_designed_activation(curve, tmp_path):
    changed = dataclasses.replace(curve, scenario=scenario(DESIGNED["activation"]))
    scm.save(tmp_path / "run.nc", changed)
    assert_same(scm.load(tmp_path / "run.nc"), changed)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Mixture(["relu", jnp.arctan]), "files hold no code"),
        (scm.Schedule(jnp.cos), "files hold no code"),
        (jnp.tanh, "Cannot save a"),
        (jax.tree.map(jnp.negative, DESIGNED["schedule"]), "not ascending"),
    ],
)
def test_a_function_that_would_not_load_is_not_saved(function, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        scm.save(tmp_path / "f.nc", function)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", sorted(DATA.glob("formats/*.nc")), ids=lambda path: path.name)
def test_every_sample_opens_and_saves_again(path, tmp_path):
    scm.save(copy := tmp_path / "copy.nc", scm.load(path))
    old, new = (xarray.load_dataset(x, engine="h5netcdf") for x in (path, copy))
    xarray.testing.assert_allclose(old, new, rtol=1e-12)
    assert f"-v{old.attrs['format_version']}" in path.name
