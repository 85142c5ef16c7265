"""Saving and loading results."""

import csv
import hashlib
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxscm.dynamics.runs import Result, Simulation, require_single
from jaxscm.storage.atomic import PathLike, as_path, replacing
from jaxscm.storage.dataset import from_dataset, to_dataset
from jaxscm.storage.functions import Function, table

_SEAL = b"jaxscm sha256:"


def save(path: PathLike, result: Result | Function) -> None:
    """Write a curve, a simulation, an activation or a schedule as netCDF.

    A `path` that ends in `.csv` exports a table instead. An existing file is replaced only once
    the new one is complete.
    """
    with replacing(path) as draft:
        if not isinstance(result, Result | Function):
            raise ValueError(
                f"Cannot save a {type(result).__name__}; give a curve, a simulation, or an object "
                "from jaxscm.activations or jaxscm.schedules."
            )
        if not _is_csv(path):
            to_dataset(result).to_netcdf(draft, engine="h5netcdf")
            _seal(draft)
            return
        with draft.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(_rows(result))


def load(path: PathLike) -> Any:
    """Read what `save` wrote as netCDF."""
    import xarray

    if _is_csv(path):
        raise ValueError(f"{path} is a CSV export, which holds only a table; load the .nc file.")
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


def _rows(result: Result | Function) -> Iterator[Iterable[Any]]:
    """Units and runs count from 1, and no text of the user's is written."""
    if isinstance(result, Function):
        yield (columns := table(result))
        yield from zip(*columns.values(), strict=True)
        return
    require_single(result)
    quantities = {name: np.asarray(getattr(result, name)) for name in ("eps_g", "Q", "R", "v")}
    first = ["run"] if isinstance(result, Simulation) else []
    yield [*first, "alpha", "quantity", "row", "column", "value"]
    times = result.alpha.tolist()
    for *run, time in np.ndindex(result.eps_g.shape):
        for name, values in quantities.items():
            for index, value in np.ndenumerate(values[*run, time]):
                row, column, *_ = *(unit + 1 for unit in index), "", ""
                place = [*(n + 1 for n in run), times[time], name, row, column]
                yield [*place, "" if np.isnan(value) else value]
