"""Whatever `save` accepts loads as equal. Anything else is refused by name, and harms no file."""

import csv
import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
from cases import DATA

import jaxscm as scm
from jaxscm.results import blocks


@pytest.fixture
def table():
    return scm.load(DATA / "formats" / "sweep-v1.nc")


def noted(**attributes):
    return lambda t: t.assign(eps_g=t.eps_g.assign_attrs(attributes))


def encoded(**encoding):
    def edit(table):
        table = table.copy()
        table.variables["eps_g"].encoding = encoding
        return table

    return edit


def along(values):
    return lambda t: t.assign(extra=("alpha", np.resize(values, t.sizes["alpha"])))


NOTES = {
    "when": datetime.datetime(2024, 3, 1, 12, tzinfo=datetime.UTC),
    "day": datetime.date(2024, 3, 1),
    "stamp": np.datetime64("2024-03-01"),
    "where": Path("a/b"),
    "nested": {"shape": (2, 3), 1: [None, True]},
    "matrix": np.eye(2),
    "one": np.array([1.5]),
    "names": np.array(["a", "b"]),
    "huge": 10**30,
    "empty": "",
    "nothing": [],
    "zero": "a\0b",
    "checksum": "mine",
    "coordinates": "polar",
    "NAME": "mine",
    "_NCProperties": 1,
    "jaxscm_literal_x": 2,
    "jaxscm_json_attributes": "mine",
}
KEPT = {
    "Dask": lambda t: t.chunk(),
    "small chunks": lambda t: t.chunk(alpha=1),
    "lazy arithmetic": lambda t: t.chunk(alpha=2).assign(root=lambda t: np.sqrt(t.eps_g)),
    "a date": lambda t: t.assign_coords(day=np.datetime64("2024-03-01")),
    "dates": along(np.array(["2024-03-01T12:00:00.5", "NaT"], "M8[ms]")),
    "durations": along(np.array([90, 1], "m8[s]")),
    "a noted date": lambda t: t.assign(at=((), np.datetime64("2024-03-01"), {"units": "UTC"})),
    "since": lambda t: t.assign_coords(alpha=t.alpha.assign_attrs(units="steps since the start")),
    "since a date": noted(units="days since 2024-03-01", calendar="noleap"),
    "seconds": noted(units="seconds"),
    "packing": noted(scale_factor=2.0, add_offset=1.0),
    "fill values": lambda t: t.assign(status=t.status.assign_attrs(_FillValue=0, missing_value=0)),
    "a type": lambda t: t.assign(status=t.status.assign_attrs(dtype="bool", _Unsigned="true")),
    "coordinates": noted(coordinates="status", bounds="Q"),
    "notes": lambda t: t.assign_attrs(NOTES),
    "notes on a variable": noted(**NOTES),
    "a lossy encoding": encoded(dtype="int16", scale_factor=0.1, _FillValue=-1),
    "a stale encoding": encoded(chunksizes=(999,) * 9),
    "flags": lambda t: t.assign(small=t.eps_g < 0.1),
    "text": along(np.array(["a", "", "=ε"])),
    "objects": along(np.array(["a", "bc"], object)),
    "bytes": along(np.array([b"a", b"bc"])),
    "complex": along(np.array([1 + 2j, np.nan])),
    "long integers": along(np.array([2**63 - 1, -(2**62) - 1])),
    "unsigned": along(np.array([255, 0], np.uint8)),
    "single": lambda t: t.assign(eps_g=t.eps_g.astype(np.float32)),
    "masked": lambda t: t.where(t.alpha > 0),
    "transposed": lambda t: t.transpose(),
    "reversed": lambda t: t.isel(alpha=slice(None, None, -1)),
    "repeated": lambda t: t.isel(alpha=[0, 0, 1]),
    "an empty axis": lambda t: t.assign(none=("plateau", np.zeros(0))),
    "a new axis": lambda t: t if "run" in t.dims else t.expand_dims(run=["a", "b"]),
    "a coordinate": lambda t: t.set_coords("eps_g"),
    "no flags": lambda t: t.assign(status=t.status.drop_attrs()),
}
REFUSED = {
    "'extra'": along(np.array([{"a": 1}, 2], object)),
    "variable 'extra'": along(np.array(["a", None], object)),
    "'extra':": along(np.array(["a\0b"])),
    "'a/b'": lambda t: t.assign({"a/b": 1}),
    "variable 7": lambda t: t.assign({7: 1}),
    "coordinate 'bins'": lambda t: t.assign_coords(bins=pd.interval_range(0, 2)),
    "coordinate 'pair'": lambda t: t.stack(pair=("i", "n")),
    "coordinate 'my label'": lambda t: t.assign_coords({"my label": 1}),
    "attribute 'model'": lambda t: t.assign_attrs(model=object()),
    "attribute 3": lambda t: t.assign_attrs({3: 1}),
    "attribute 'format_version'": lambda t: t.assign_attrs(format_version=99),
    "attribute 'format'": lambda t: t.drop_attrs(),
}


def assert_comes_back(edited, path):
    before = edited.copy(deep=True)
    scm.save(path, edited)
    xarray.testing.assert_identical(scm.load(path), edited.compute())
    xarray.testing.assert_identical(edited, before)
    assert edited.chunksizes == before.chunksizes


@pytest.mark.parametrize("name", KEPT)
def test_an_edited_sweep_comes_back(name, table, tmp_path):
    assert_comes_back(edited := KEPT[name](table), tmp_path / "a.nc")
    by_xarray = xarray.load_dataset(tmp_path / "a.nc", decode_timedelta=False)
    xarray.testing.assert_equal(by_xarray.eps_g, edited.eps_g)


@pytest.mark.parametrize("seed", range(12))
def test_any_few_edits_come_back_whether_the_sweep_is_small_or_large(
    seed, table, tmp_path, monkeypatch
):
    random = np.random.default_rng(seed)
    table = table[["eps_g", "Q", "status"]]
    if seed % 2:
        monkeypatch.setattr(blocks, "AT_ONCE", table.eps_g.size // 2)
    for name in random.choice([*KEPT], 5, replace=False):
        table = KEPT[name](table)
    assert_comes_back(table, tmp_path / "a.nc")


@pytest.mark.parametrize("chunks", [None, {"point": 300}, {"alpha": 1}, {}])
def test_a_sweep_of_millions_of_numbers_comes_back(chunks, table, tmp_path):
    numbers = np.random.default_rng(0).random((1100, 1000))
    large = xarray.Dataset({"eps_g": (("point", "alpha"), numbers)}, attrs=table.attrs)
    large = noted(scale_factor=2.0)(large.assign_coords(day=np.datetime64("2024-03-01")))
    large = large.assign(small=large.eps_g < 0.5).assign_coords(twice=2 * large.eps_g.variable)
    assert_comes_back(large if chunks is None else large.chunk(chunks), tmp_path / "a.nc")


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_stored_is_named_and_the_old_file_stays(message, table, tmp_path):
    scm.save(path := tmp_path / "a.nc", table)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"Cannot save .*{message}"):
        scm.save(path, REFUSED[message](table))
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_a_sweep_may_be_saved_over_the_file_that_it_is_read_from(table, tmp_path):
    scm.save(path := tmp_path / "a.nc", table)
    with xarray.open_dataset(path, chunks={}) as opened:
        scm.save(path, opened)
    xarray.testing.assert_equal(scm.load(path), table)


def test_notes_that_version_2_stored_as_instructions_open(table):
    found = scm.load(DATA / "edited" / "notes-v2.nc")
    np.testing.assert_array_equal(found.eps_g, table.eps_g)
    assert found.eps_g.attrs == {"scale_factor": 2} and found.day == np.datetime64("2024-03-01")
    assert found.alpha.attrs == {"units": "examples since the start"}


def test_a_file_that_got_no_numbers_from_dask_is_still_refused():
    with pytest.raises(ValueError, match="checksum differs"):
        scm.load(DATA / "edited" / "dask-v2.nc")


@pytest.mark.parametrize("name", ["Dask", "transposed", "a date", "text", "dates"])
def test_an_edit_moves_no_number_in_a_csv(name, table, tmp_path):
    def cells(table):
        scm.save(tmp_path / "a.csv", table.isel(alpha=[1]))
        rows = csv.DictReader((tmp_path / "a.csv").read_text("utf-8").splitlines())
        kept = (row for row in rows if row["quantity"] != "extra")
        return {frozenset(x for x in row.items() if x[0] != "day") for row in kept}

    assert cells(KEPT[name](table)) == cells(table)


def test_text_in_a_csv_is_no_formula(table, tmp_path):
    scm.save(tmp_path / "a.csv", table[["status"]].assign(note="=1+1"))
    assert ",'=1+1\n" in (tmp_path / "a.csv").read_text()


def test_what_the_analyses_make_of_a_sweep_is_saved(table, tmp_path):
    for read in (scm.analysis.plateaus, scm.analysis.specialization):
        assert_comes_back(read(table), tmp_path / "a.nc")
