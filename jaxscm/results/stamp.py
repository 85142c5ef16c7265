"""What every stored dataset carries: its format, a version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxscm._core.lazy import xarray
from jaxscm._version import __version__
from jaxscm.results.blocks import blocks

FORMAT_VERSION = 2  # The one that is written. All earlier ones are read too.

# The attributes that hold JSON, in the order in which the checksum reads them.
_DESCRIPTIONS = (
    *("student", "teacher", "small_eta", "settings", "schedule", "activation"),
    *("scenario", "start", "optimization"),
)


def header(name: str) -> dict[str, Any]:
    return {"format": name, "format_version": FORMAT_VERSION, "jaxscm_version": __version__}


def stamped(name: str, variables: dict[str, Any], described: dict[str, Any]) -> "xarray.Dataset":
    attributes = header(name) | {key: json.dumps(value) for key, value in described.items()}
    dataset = xarray.Dataset(variables, attrs=attributes)
    return dataset.assign_attrs(checksum=checksum(dataset))


def require_readable(attributes: Mapping[Any, Any]) -> None:
    if attributes["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"has format version {attributes['format_version']}, newer than this jaxscm reads "
            f"({FORMAT_VERSION}); upgrade jaxscm."
        )


def require_ours(attributes: Mapping[Any, Any]) -> None:
    """Each error of this module continues a sentence that begins with the file's name."""
    if not str(attributes.get("format")).startswith("jaxscm."):
        raise ValueError("is not a jaxscm result; open other netCDF files with xarray.")
    require_readable(attributes)


def unchanged(dataset: "xarray.Dataset") -> "xarray.Dataset":
    # Release 0.1 digested dates in the unit that they had, which a file does not record.
    has_dates = any(x.dtype.kind == "M" for x in dataset.variables.values())
    for unit in ("ns", "us", "ms", "s") if has_dates else ("ns",):
        if dataset.attrs["checksum"] == checksum(dataset, unit):
            return dataset
    raise ValueError("is damaged or was edited: its checksum differs; compute it again.")


def descriptions(dataset: "xarray.Dataset") -> dict[str, Any]:
    attributes = dataset.attrs
    if "checksum" not in attributes:
        raise ValueError("is damaged or was edited: it has no checksum; compute it again.")
    return {key: json.loads(attributes[key]) for key in _DESCRIPTIONS if key in attributes}


def checksum(dataset: "xarray.Dataset", unit_of_dates: str = "ns") -> str:
    """A digest of the content alone, which survives a copy through xarray but not an edit."""
    described = (str(dataset.attrs[key]) for key in _DESCRIPTIONS if key in dataset.attrs)
    digest = hashlib.sha256("\n".join(described).encode())
    for name in sorted(map(str, dataset.variables)):
        variable = dataset.variables[name]
        if variable.dtype.kind in "OSTU":
            digest.update(json.dumps([name, variable.values.tolist()], default=str).encode())
            continue
        digest.update(f"{name}{variable.shape}".encode())
        for block in blocks(variable):
            values = variable[block].values
            if values.dtype.kind == "M":
                values = values.astype(f"datetime64[{unit_of_dates}]")
            numbers = np.asarray(values.real, "<f8")
            digest.update(np.where(np.isnan(numbers), np.nan, numbers).astype("<f8").tobytes())
    return digest.hexdigest()
