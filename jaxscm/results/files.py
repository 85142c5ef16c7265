"""Saving and loading results."""

import csv
from collections.abc import Callable
from typing import Any

from jaxscm._core.errors import warn
from jaxscm._core.filenames import PathLike, as_path
from jaxscm._core.lazy import xarray
from jaxscm._core.settings import with_default_settings
from jaxscm.results import equilibrium, exports, netcdf, optimization, sweep_table
from jaxscm.results.atomic import replacing, writable
from jaxscm.results.dataset import Function, from_dataset, to_dataset
from jaxscm.results.equilibrium import Equilibrium
from jaxscm.results.fluctuations import Fluctuations
from jaxscm.results.optimization import Optimization
from jaxscm.results.result import Result
from jaxscm.results.store import open_store

_FIGURES = ".png", ".pdf", ".svg", ".eps", ".jpg", ".jpeg", ".gif", ".tif", ".tiff", ".webp"
_TEXTS = ".tsv", ".txt", ".json", ".toml", ".xls", ".xlsx", ".npy", ".npz", ".mat", ".pkl", ".zarr"


@with_default_settings
def save(
    path: PathLike,
    result: "Result | Fluctuations | Function | Equilibrium | Optimization | xarray.Dataset",
) -> None:
    """Write a result of `solve`, `simulate`, `sweep`, `optimize` or `equilibrium` as netCDF.

    It takes `Fluctuations`, an activation or a schedule too.

    A `path` that ends in `.csv` exports a table instead. An existing file is replaced only once
    the new one is complete, and has been read back as equal.

    Example:
        ```python
        import jaxscm as scm

        scenario = scm.Scenario("erf", "erf", scm.graded_teacher(2), eta=0.5)
        start = scm.random_start(2, scenario.T, dim=1000, key=0)
        scm.save("run.nc", scm.solve(scenario, start, [0, 100]))
        print(scm.load("run.nc"))
        ```
    """
    check_destination(path)
    with replacing(path) as draft:
        as_dataset, as_rows = _converters(result)
        if not _is_csv(path):
            netcdf.write(as_dataset(result), draft)
            return
        with draft.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(as_rows(result))


def check_destination(path: PathLike) -> None:
    """Refuses to write netCDF where another kind of file was surely meant."""
    target, suffix = writable(path), as_path(path).suffix.lower()
    if suffix in (".nc", ".csv"):
        return
    remedy = "end its name in .nc, or in .csv for a table"
    if suffix in _FIGURES:
        raise ValueError(f"{path} is a figure's name, and a result is data; {remedy}.")
    if target.exists() and target.stat().st_size:
        with target.open("rb") as file:
            if not file.read(4).startswith(netcdf.SIGNATURES):
                raise ValueError(f"{path} is another kind of file, and would be lost; {remedy}.")
    if suffix in _TEXTS:
        warn(f"{path} is written as netCDF, despite its name; {remedy}.", UserWarning)


def _converters(result: object) -> tuple[Callable[[Any], Any], Callable[[Any], exports.Rows]]:
    if isinstance(result, Result):
        return to_dataset, exports.of_result
    if isinstance(result, Fluctuations):
        return to_dataset, exports.of_fluctuations
    if isinstance(result, Function):
        return to_dataset, exports.of_function
    if isinstance(result, Optimization):
        return optimization.to_dataset, optimization.as_rows
    if isinstance(result, Equilibrium):
        table = equilibrium.of_point(result)
        return lambda _: sweep_table.for_file(table), lambda _: exports.of_sweep(table)
    if sweep_table.is_sweep(result) or equilibrium.is_equilibrium(result):
        return sweep_table.for_file, exports.of_sweep
    if isinstance(result, xarray.Dataset):
        raise ValueError(
            "Cannot save this Dataset, whose attribute 'format' is not a sweep's. If it comes from "
            "a sweep, save result.assign_attrs(sweep.attrs); otherwise use its own to_netcdf."
        )
    raise ValueError(
        f"Cannot save a {type(result).__name__}; give a result of jaxscm, such as a curve or a "
        "sweep's Dataset, or an object from jaxscm.activations or jaxscm.schedules."
    )


@with_default_settings
def load(path: PathLike) -> Any:
    """Read what `save` wrote as netCDF, or open the store of a sweep."""
    if as_path(path).is_dir():
        return open_store(as_path(path))
    if _is_csv(path):
        raise ValueError(f"{path} is a CSV export, which holds only a table; load the .nc file.")
    try:
        dataset = netcdf.read(as_path(path))
        if equilibrium.is_equilibrium(dataset):
            return equilibrium.restored(sweep_table.from_file(dataset))
        if dataset.attrs["format"] == optimization.FORMAT:
            return optimization.from_dataset(dataset)
        read = sweep_table.from_file if sweep_table.is_sweep(dataset) else from_dataset
        return read(dataset)
    except ValueError as error:
        raise ValueError(f"{path} {error}") from error.__cause__
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged; restore it from a copy or solve it again.") from error


def _is_csv(path: PathLike) -> bool:
    return as_path(path).suffix.lower() == ".csv"
