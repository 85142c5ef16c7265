"""What every stored dataset carries: its format, a version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxscm._core.lazy import xarray
from jaxscm._version import __version__
from jaxscm.results.netcdf import blocks

FORMAT_VERSION = 2  # The one that is written. All earlier ones are read too.

# The attributes that hold JSON, in the order in which the checksum reads them.
_DESCRIPTIONS = (
    *("student", "teacher", "small_eta", "settings", "schedule", "activation"),
    *("scenario", "start"),
)


def header(name: str) -> dict[str, Any]:
    return {"format": name, "format_version": FORMAT_VERSION, "jaxscm_version": __version__}


def stamped(name: str, variables: dict[str, Any], described: dict[str, Any]) -> "xarray.Dataset":
    attributes = header(name) | {key: json.dumps(value) for key, value in described.items()}
    return with_checksum(xarray.Dataset(variables, attrs=attributes))


def with_checksum(dataset: "xarray.Dataset") -> "xarray.Dataset":
    return dataset.assign_attrs(checksum=_checksum(dataset))


def require_readable(attributes: Mapping[Any, Any]) -> None:
    if attributes["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"has format version {attributes['format_version']}, newer than this jaxscm reads "
            f"({FORMAT_VERSION}); upgrade jaxscm."
        )


def require_unchanged(dataset: "xarray.Dataset") -> None:
    if dataset.attrs["checksum"] != _checksum(dataset):
        raise ValueError("is damaged or was edited: its checksum differs; compute it again.")


def descriptions(dataset: "xarray.Dataset") -> dict[str, Any]:
    """Raises `ValueError`, whose message continues a sentence that begins with the file's name."""
    require_readable(attributes := dataset.attrs)
    require_unchanged(dataset)
    return {key: json.loads(attributes[key]) for key in _DESCRIPTIONS if key in attributes}


def _checksum(dataset: "xarray.Dataset") -> str:
    """A digest of the content alone, which survives a copy through xarray but not an edit."""
    described = (str(dataset.attrs[key]) for key in _DESCRIPTIONS if key in dataset.attrs)
    digest = hashlib.sha256("\n".join(described).encode())
    for name in sorted(map(str, dataset.variables)):
        if dataset[name].dtype.kind in "OTU":
            digest.update(json.dumps([name, dataset[name].values.tolist()]).encode())
            continue
        digest.update(f"{name}{dataset[name].shape}".encode())
        for index in blocks(dataset[name].shape):
            values = np.asarray(dataset.variables[name][index].values, "<f8")
            digest.update(np.where(np.isnan(values), np.nan, values).astype("<f8").tobytes())
    return digest.hexdigest()
