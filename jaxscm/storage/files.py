"""Saving and loading results."""

import csv
import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np

from jaxscm.dynamics.runs import Result, Simulation, require_single
from jaxscm.storage.atomic import PathLike, as_path, replacing
from jaxscm.storage.dataset import from_dataset, to_dataset

_SEAL = b"jaxscm sha256:"


def save(path: PathLike, result: Result) -> None:
    """Write a curve or a simulation as netCDF, or export it as tidy CSV if `path` ends in `.csv`.

    An existing file is replaced only once the new one is complete.
    """
    with replacing(path) as draft:
        if _is_csv(path):
            _write_csv(draft, result)
        else:
            to_dataset(result).to_netcdf(draft, engine="h5netcdf")
            _seal(draft)


def load(path: PathLike) -> Any:
    """Read the `Curve` or `Simulation` that `save` wrote as netCDF."""
    import xarray

    if _is_csv(path):
        raise ValueError(f"{path} is a CSV export, which lacks the scenario; load the .nc file.")
    damaged = f"{path} is damaged or is not netCDF; restore it from a copy or solve it again."
    data = as_path(path).read_bytes()
    if _seal_is_broken(data):
        raise ValueError(damaged)
    try:
        dataset = xarray.load_dataset(io.BytesIO(data), engine="h5netcdf")
    except Exception as error:  # What HDF5 raises depends on where the damage is.
        raise ValueError(damaged) from error
    try:
        return from_dataset(dataset)
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None
    except (KeyError, TypeError) as error:
        raise ValueError(damaged) from error


def _seal(path: Path) -> None:
    """Append a digest, which HDF5 ignores. Some damage makes HDF5 hang, so it is checked first."""
    with path.open("rb+") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
        file.write(_SEAL + digest)


def _seal_is_broken(data: bytes) -> bool:
    """A file that another program has rewritten has no seal, and relies on its inner checksum."""
    content, seal, digest = data.rpartition(_SEAL)
    return bool(seal) and digest != hashlib.sha256(content).digest()


def _is_csv(path: PathLike) -> bool:
    return as_path(path).suffix.lower() == ".csv"


def _write_csv(path: Path, result: Result) -> None:
    """One number per row. Units and runs count from 1, and no text of the user's is written."""
    require_single(result)
    quantities = {name: np.asarray(getattr(result, name)) for name in ("eps_g", "Q", "R", "v")}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        first = ["run"] if isinstance(result, Simulation) else []
        writer.writerow([*first, "alpha", "quantity", "row", "column", "value"])
        times = result.alpha.tolist()
        for *run, time in np.ndindex(result.eps_g.shape):
            for name, values in quantities.items():
                for index, value in np.ndenumerate(values[*run, time]):
                    row, column, *_ = *(unit + 1 for unit in index), "", ""
                    place = [*(n + 1 for n in run), times[time], name, row, column]
                    writer.writerow([*place, "" if np.isnan(value) else value])
