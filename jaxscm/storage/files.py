"""Saving and loading curves."""

import csv
import hashlib
import io
from pathlib import Path

import numpy as np

from jaxscm.dynamics.curve import Curve, require_single
from jaxscm.storage.atomic import PathLike, as_path, replacing
from jaxscm.storage.dataset import from_dataset, to_dataset

_SEAL = b"jaxscm sha256:"


def save(path: PathLike, curve: Curve) -> None:
    """Write a curve as netCDF, or export it as tidy CSV if `path` ends in `.csv`.

    An existing file is replaced only once the new one is complete.
    """
    with replacing(path) as draft:
        if _is_csv(path):
            _write_csv(draft, curve)
        else:
            to_dataset(curve).to_netcdf(draft, engine="h5netcdf")
            _seal(draft)


def load(path: PathLike) -> Curve:
    """Read a curve that `save` wrote as netCDF."""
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


def _write_csv(path: Path, curve: Curve) -> None:
    """One number per row. Units count from 1, and no text of the user's is written."""
    require_single(curve)
    quantities = {name: np.asarray(getattr(curve, name)) for name in ("eps_g", "Q", "R", "v")}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["alpha", "quantity", "row", "column", "value"])
        for time, alpha in enumerate(curve.alpha.tolist()):
            for name, values in quantities.items():
                for index, value in np.ndenumerate(values[time]):
                    row, column, *_ = *(unit + 1 for unit in index), "", ""
                    writer.writerow([alpha, name, row, column, "" if np.isnan(value) else value])
