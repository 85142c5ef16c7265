import dataclasses
import json
import shutil
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stores
import xarray
from cases import ALPHA, DATA, START, TESTS, T
from stores import ERF, UNFINISHED, sample

import jaxscm as scm
from jaxscm.results import store
from jaxscm.sweeps import columns, outputs, workers

OVER = {"eta": np.linspace(0.5, 2, 5), "drift": [0, 0.01]}


def run(folder, over=OVER, *problem, **options):
    return stores.run(folder, over, *problem, **options)


def files(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def table():
    return run(None)


@pytest.fixture
def folder(tmp_path):
    run(tmp_path / "store")
    return tmp_path / "store"


@pytest.fixture
def solved(monkeypatch):
    """The number of points in each chunk that gets solved from here on."""
    counts, solve_chunk = [], workers.solve_chunk

    def counted(task, check_wanted):
        counts.append(sum(len(problems.places) for _, problems in task.parts))
        return solve_chunk(task, check_wanted)

    monkeypatch.setattr(workers, "solve_chunk", counted)
    return counts


def test_a_finished_store_is_only_read(folder, table, solved):
    before = files(folder)
    xarray.testing.assert_identical(run(folder, chunk_size=7), table)
    xarray.testing.assert_identical(scm.load(folder), table)
    assert not solved and files(folder) == before


KILLED = """
import sys, time
import numpy as np
import jaxscm as scm
from cases import ALPHA, START, scenario
from jaxscm.sweeps import workers

solve_chunk = workers.solve_chunk
workers.solve_chunk = lambda *task: time.sleep(0.2) or solve_chunk(*task)
over = {"eta": np.linspace(0.5, 2, 200)}
scm.sweep(scenario("erf"), START, ALPHA, over, store=sys.argv[1], chunk_size=2)
"""


def test_a_killed_sweep_resumes_and_gives_the_same_numbers(tmp_path, solved):
    over = {"eta": np.linspace(0.5, 2, 200)}
    with subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], cwd=TESTS) as child:
        while len(list(tmp_path.glob("chunk-*"))) < 3 and child.poll() is None:
            time.sleep(0.02)
        child.kill()
    before = {name: x for name, x in files(tmp_path).items() if name.startswith("chunk")}
    assert 3 <= len(before) < 100
    with pytest.warns(UserWarning, match=f"lacks {200 - 2 * len(before)} of its 200 points"):
        partial = scm.load(tmp_path)
    np.testing.assert_array_equal(
        partial.status == scm.Status.PENDING, np.isnan(partial.eps_g[:, 0])
    )

    resumed = run(tmp_path, over, chunk_size=None)
    assert sum(solved) == 200 - 2 * len(before)
    assert before.items() <= files(tmp_path).items()
    xarray.testing.assert_identical(resumed, run(None, over))


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes(x ^ 1 for x in data[middle : middle + 200]) + data[middle + 200 :]


@pytest.mark.parametrize("damage", [flipped, lambda data: data[:-40], lambda _: b""])
@pytest.mark.parametrize(("name", "redone"), [("chunk-0000001.npz", [3]), ("sweep.npz", [])])
def test_damage_is_mended(folder, table, solved, damage, name, redone):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match="run the sweep again"):
        scm.load(folder)
    xarray.testing.assert_identical(run(folder), table)
    xarray.testing.assert_identical(scm.load(folder), table)
    assert solved == redone


def test_a_chunk_from_elsewhere_is_never_mixed_in(folder, table, tmp_path):
    run(tmp_path / "other", problem=ERF.replace(weight_decay=0.1))
    shutil.copy(tmp_path / "other" / "chunk-0000000.npz", folder)
    shutil.copy(folder / "chunk-0000001.npz", folder / "chunk-0000002.npz")
    xarray.testing.assert_identical(run(folder), table)


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("scenario", {"problem": ERF.replace(T=1.001 * T)}),
        ("scenario", {"problem": ERF.replace(small_eta=False)}),
        ("start", {"start": scm.State(START.Q, (1 + 1e-15) * START.R)}),
        ("alpha", {"alpha": ALPHA + 1}),
        ("over", {"over": dict(reversed(OVER.items()))}),
        ("over", {"over": OVER | {"drift": [0, 0.02]}}),
        ("rtol", {"rtol": 1e-6}),
        ("order", {"order": 9}),
        ("until", {"until": 0.01}),
        ("keep or wrt", {"keep": "Q"}),
        ("keep or wrt", {"wrt": "eta"}),
    ],
)
def test_a_store_for_other_settings_is_refused_and_left_alone(folder, named, change):
    for _ in ("with its manifest", "without"):
        before = files(folder)
        with pytest.raises(ValueError, match=f"other settings: it differs in {named}\\."):
            run(folder, **change)
        assert files(folder) == before
        (folder / "sweep.npz").unlink(missing_ok=True)


def test_a_function_is_known_by_what_it_computes(tmp_path, solved):
    def with_student(fn):
        return run(tmp_path, {"eta": [1]}, ERF.replace(student=fn), resolution=64)

    with_student(lambda x: jnp.tanh(0.5 * x))
    with_student(lambda y: jnp.tanh(0.5 * y))
    assert solved == [1]
    for other in (lambda x: jnp.tanh(0.6 * x), lambda x: jnp.sin(0.5 * x)):
        with pytest.raises(ValueError, match="differs in scenario"):
            with_student(other)


def test_what_is_no_store_is_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path, message in [(tmp_path, "holds other files"), (notes, "is a file")]:
        with pytest.raises(ValueError, match=message):
            run(path)
    with pytest.raises(ValueError, match="holds no sweep"):
        scm.load(tmp_path)
    with pytest.raises(ValueError, match="negative"):
        run(tmp_path / "new", {"eta": [-1]})
    assert list(files(tmp_path)) == ["notes.txt"]


def test_a_large_result_reads_only_the_chunks_that_are_used(folder, table, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_LOADED_AT_ONCE", 0)
    lazy, opened, read = scm.load(folder), [], store._read_archive
    monkeypatch.setattr(
        store, "_read_archive", lambda path, *x: opened.append(path.name) or read(path, *x)
    )
    assert "eps_g" in repr(lazy) and not opened
    np.testing.assert_array_equal(lazy.R[2, 1, -1], table.R[2, 1, -1])
    assert opened == ["chunk-0000001.npz"]
    pointwise = {key: xarray.DataArray([0, 1, 1], dims="picked") for key in ("eta", "drift")}
    for index in (
        {"eta": [4, 0, 0], "alpha": slice(None, None, -3), "i": 1},
        {"eta": slice(0), "drift": -1},
        pointwise,
    ):
        xarray.testing.assert_identical(lazy.isel(index).load(), table.isel(index))
    xarray.testing.assert_allclose(lazy.chunk(eta=2).mean("eta").compute(), table.mean("eta"))
    scm.save(tmp_path / "whole.nc", lazy)
    xarray.testing.assert_identical(scm.load(tmp_path / "whole.nc"), table)


def test_version_1_opens_and_resumes(tmp_path, solved):
    folder = shutil.copytree(DATA / "formats" / "store-v1", tmp_path / "store")
    stored = scm.load(folder)
    xarray.testing.assert_identical(stored, scm.load(DATA / "formats" / "sweep-v1.nc"))
    (folder / "chunk-0000001.npz").unlink()
    resumed = run(folder, {"eta": [1, 2], "student": ["erf", "relu"]})
    xarray.testing.assert_allclose(
        resumed[["Q", "R", "status"]], stored[["Q", "R", "status"]], atol=1e-7
    )
    assert solved == [1]


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_store_that_a_release_left_half_finished_resumes(name, tmp_path, solved):
    folder = shutil.copytree(sample(name), tmp_path / "store")
    resumed = stores.run(folder, **UNFINISHED[name]).drop_vars("steps")
    assert solved == [2]
    # A store keeps the variables that it began with.
    newer = ["slope_error_eta", "slope_status_eta"] * ("slopes" in name)
    fresh = stores.run(None, **UNFINISHED[name]).drop_vars(["steps", *newer])
    xarray.testing.assert_allclose(resumed, fresh, atol=1e-6)


def test_a_store_that_a_release_began_by_sampling_resumes(tmp_path, solved):
    folder = shutil.copytree(sample("store-v2-unfinished-sampled"), tmp_path / "store")
    with pytest.raises(ValueError, match="past the limit of 64"):
        stores.run(tmp_path / "new", **stores.SAMPLED)
    resumed = stores.run(folder, **stores.SAMPLED)
    assert solved == [1]
    fresh = stores.run(None, **stores.SAMPLED, method="sobol")
    np.testing.assert_allclose(resumed.eps_g, fresh.eps_g, atol=1e-6)


@pytest.mark.parametrize("name", stores.OTHERS)
def test_every_kind_of_value_keeps_its_digest(name):
    expected = json.loads((DATA / "formats" / "identities.json").read_text())
    assert stores.identity_of(stores.OTHERS[name]) == expected[name]


def test_a_renamed_private_class_with_a_new_field_changes_no_digest(monkeypatch):
    arguments = UNFINISHED["store-v2-unfinished-function"]
    before = stores.identity_of(arguments)
    for module, kind in ((columns, columns.Column), (outputs, outputs.Outputs)):
        changed = dataclasses.make_dataclass("Other", [("new", int, 1)], bases=(kind,), frozen=True)
        monkeypatch.setattr(module, kind.__name__, changed)
    assert stores.identity_of(arguments) == before


def test_a_newer_version_is_refused(folder):
    about, arrays = store._read_archive(folder / "sweep.npz")
    store._write_archive(folder / "sweep.npz", about | {"format_version": 99}, arrays)
    for attempt in (scm.load, run):
        with pytest.raises(ValueError, match="upgrade jaxscm"):
            attempt(folder)


@pytest.mark.parametrize(("size", "pieces"), [(1, [1] * 7), (2, [1, 2, 2, 2]), (100, [7])])
def test_a_resumed_store_takes_todays_batch_size(size, pieces, folder, table, solved):
    for chunk in (0, 2, 3):
        (folder / f"chunk-{chunk:07}.npz").unlink()
    xarray.testing.assert_identical(run(folder, chunk_size=size), table)
    assert sorted(solved) == pieces
    xarray.testing.assert_identical(scm.load(folder), table)


def test_a_function_is_known_by_what_it_computes_alone(tmp_path, solved):
    def first(t):
        return jax.jit(lambda t: jnp.where(t < 30, 1.0, 0.5))(t)

    def renamed(time):
        @jax.jit
        def helper(x):
            return jnp.where(x < 30, 1.0, 0.5)

        return helper(time)

    run(tmp_path, {"drift": [0]}, ERF.replace(eta=first))
    with np.printoptions(precision=2):
        run(tmp_path, {"drift": [0]}, ERF.replace(eta=renamed))
    assert solved == [1]


@pytest.mark.parametrize("place", ["terminal", "pipe"])
def test_a_store_of_version_1_with_a_function_opens_and_is_not_resumed(place, tmp_path):
    folder = shutil.copytree(DATA / "formats" / f"store-v1-{place}", tmp_path / "store")
    before = files(folder)
    problem = ERF.replace(eta=stores.stepped)
    expected = run(None, {"drift": [0, 0.01]}, problem)
    with pytest.warns(UserWarning, match="lacks 1 of its 2 points"):
        np.testing.assert_allclose(scm.load(folder).R[0], expected.R[0], atol=1e-7)
    with pytest.raises(ValueError, match=r"differs in scenario.*open this one with jaxscm.load"):
        run(folder, {"drift": [0, 0.01]}, problem)
    assert files(folder) == before
