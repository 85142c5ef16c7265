"""Saving where the disk is full or cannot lock, and files or sizes that are not what we expect."""

import itertools
import subprocess
import sys
import tracemalloc
from pathlib import Path

import dask.array  # noqa: F401  (Its import would count as memory of a save.)
import h5py
import numpy as np
import pytest
import xarray
from cases import DATA, START, scenario

import jaxscm as scm
from jaxscm._core.memory import memory_limit
from jaxscm.cli import main
from jaxscm.results import blocks, store


@pytest.fixture
def table():
    return scm.load(DATA / "formats" / "sweep-v1.nc")


FULL_DISK = """
import gc, os, resource, sys
import jaxscm as scm
scm.results.blocks.AT_ONCE = int(sys.argv[2])
result = scm.load(sys.argv[1])
scm.save("run.nc", result)
whole = open("run.nc", "rb").read()
for room in [0, 100, *range(1000, len(whole), len(whole) // 7), len(whole) - 1]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        scm.save("run.nc", result)
    except OSError as error:
        assert error.filename == "run.nc"
    else:
        sys.exit(f"saved in {room} bytes")
    gc.collect()
    assert os.listdir() == ["run.nc"] and open("run.nc", "rb").read() == whole
"""


@pytest.mark.parametrize("block", [2**20, 30])
def test_a_write_that_fails_at_any_point_is_one_error_and_keeps_the_old_file(block, tmp_path):
    pytest.importorskip("resource")
    command = [sys.executable, "-c", FULL_DISK, DATA / "formats" / "curve-v1.nc", str(block)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_hdf5_never_gets_a_path_that_it_would_lock(table, tmp_path, monkeypatch):
    opened, begin = [], h5py.File.__init__

    def watched(self, name, *others, **options):
        opened.append(name)
        begin(self, name, *others, **options)

    monkeypatch.setattr(h5py.File, "__init__", watched)
    scm.save(tmp_path / "table.nc", table)
    scm.load(tmp_path / "table.nc")
    assert opened and not any(isinstance(name, str | bytes | Path) for name in opened)


def test_attributes_that_users_add_come_back(table, tmp_path):
    notes = {"checked": True, "none": None, "one": [1], "names": ["a", "ε"], "deep": {"a": [[1]]}}
    table.attrs |= notes | {"count": 3, "where": Path("a"), "flag": np.True_}
    table.status.attrs |= notes
    scm.save(tmp_path / "table.nc", table)
    loaded = scm.load(tmp_path / "table.nc")
    assert loaded.attrs == table.attrs and loaded.attrs["checked"] is True
    assert {name: loaded.status.attrs[name] for name in notes} == notes
    with pytest.raises(ValueError, match="attribute 'model', a object"):
        scm.save(tmp_path / "table.nc", table.assign_attrs(model=object()))


def test_a_store_is_saved_a_block_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LOADED_AT_ONCE", 0)
    over, alpha = {"eta": np.linspace(0.5, 2, 20), "drift": np.zeros(50)}, np.linspace(0, 1, 501)
    table = scm.sweep(scenario("erf"), START, alpha, over, store=tmp_path / "s", chunk_size=20)
    scm.save(tmp_path / "plain.nc", table.compute())
    monkeypatch.setattr(blocks, "AT_ONCE", 50_000)
    tracemalloc.start()
    scm.save(tmp_path / "blocks.nc", table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.Q.nbytes / 2
    for name in ("plain.nc", "blocks.nc"):
        xarray.testing.assert_identical(scm.load(tmp_path / name), table)


@pytest.mark.parametrize("name", ["run.png", "RUN.PDF", "notes.md", "student.nc"])
def test_a_result_replaces_no_other_kind_of_file_and_no_input(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scm.save("student.nc", scm.activations.erf())
    Path("notes.md").write_text("Mine.")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["solve", "--student", "student.nc", "--out", name]) == 2
    assert capsys.readouterr().err.startswith("error")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_copy_in_another_netcdf_format(curve, tmp_path):
    scm.to_dataset(curve).to_netcdf(tmp_path / "classic.nc", engine="scipy")
    np.testing.assert_array_equal(scm.load(tmp_path / "classic.nc").Q, curve.Q)
    (tmp_path / "five.nc").write_bytes(b"CDF\x05" + bytes(44))
    with pytest.raises(ValueError, match="is netCDF in the format CDF-5"):
        scm.load(tmp_path / "five.nc")


@pytest.mark.parametrize(
    ("listing", "limits"),
    [
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/memory.max": "4096"}),
        ("0::/", {"memory.max": "4096"}),
        ("5:cpu:/a\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_memory_limit_is_that_of_the_control_group(listing, limits, tmp_path):
    assert memory_limit(tmp_path) > 2**28
    files = {f"sys/fs/cgroup/{name}": x for name, x in limits.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit(tmp_path) == 4096


HUGE = range(10**12)
TOO_LARGE = {
    "alpha": lambda: scm.solve(scenario("erf"), START, HUGE),
    "past int64": lambda: scm.simulate(scenario("erf"), START, range(10**30), dim=10),
    "a view": lambda: scm.Scenario("erf", "erf", np.broadcast_to(1.0, (10**6, 10**6))),
    "repeated rows": lambda: scm.State([range(10**6)] * 10**5, [[0.0]]),
    "jumps": lambda: scm.Schedule(lambda t: t, HUGE),
    "coefficients": lambda: scm.activations.HermiteSeries(HUGE),
    "a grid": lambda: scm.sweep(scenario("erf"), START, [1], {"eta": HUGE, "drift": [0]}),
    "endless": lambda: scm.sweep(scenario("erf"), START, [1], {"eta": itertools.repeat(1)}),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_size_past_a_limit_is_refused_before_it_is_expanded(name):
    with pytest.raises(ValueError, match=r"limit|must hold 1 to"):
        TOO_LARGE[name]()
