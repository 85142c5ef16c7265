"""A curve as a labelled `xarray.Dataset`, which is also the layout of a stored file."""

import dataclasses
import hashlib
import json
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxscm._modules import assemble
from jaxscm._version import __version__
from jaxscm.activations.records import from_record, to_record
from jaxscm.dynamics.curve import Curve, Settings, Status, require_single
from jaxscm.dynamics.scenario import RATES, Scenario
from jaxscm.dynamics.state import State

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1

# i and k index student units, n and m teacher units.
_STATE: dict[str, tuple[str, ...]] = {"Q": ("i", "k"), "R": ("i", "n"), "v": ("i",), "alpha": ()}
_RESULTS: dict[str, tuple[str, ...]] = {
    **{name: ("alpha", *dims) for name, dims in _STATE.items()},
    "eps_g": ("alpha",),
    "status": (),
    "truncation_error": (),
    "steps": (),
}
_SCENARIO: dict[str, tuple[str, ...]] = {
    "T": ("n", "m"),
    "teacher_v": ("n",),
    **dict.fromkeys(RATES, ()),
}
_DESCRIPTIONS = ("student", "teacher", "small_eta", "settings")


def to_dataset(curve: Curve) -> "xarray.Dataset":
    """The curve with its scenario, start and settings. docs/files.md lists the variables."""
    import xarray

    require_single(curve)
    if int(curve.status) == Status.BAD_INPUT:
        raise ValueError("This curve has status BAD_INPUT and holds no result; fix the input.")
    scenario = curve.scenario
    parts = [
        ("", curve, _RESULTS | {"until": ()}),
        ("", scenario, _SCENARIO),
        ("start_", curve.start, _STATE),
        ("final_", curve.final, _STATE),
    ]
    variables = {
        prefix + name: (dims, np.asarray(value))
        for prefix, owner, layout in parts
        for name, dims in layout.items()
        if (value := getattr(owner, name)) is not None
    }
    described = (
        to_record(scenario.student),
        to_record(scenario.teacher),
        scenario.small_eta,
        dataclasses.asdict(curve.settings),
    )
    attributes = {
        "format": "jaxscm.curve",
        "format_version": FORMAT_VERSION,
        "jaxscm_version": __version__,
        **dict(zip(_DESCRIPTIONS, map(json.dumps, described), strict=True)),
    }
    dataset = xarray.Dataset(variables, attrs=attributes)
    dataset.attrs["checksum"] = _checksum(dataset)
    return dataset


def from_dataset(dataset: "xarray.Dataset") -> Curve:
    """Raises `ValueError`, whose message continues a sentence that begins with the file's name."""
    attributes = dataset.attrs
    if attributes.get("format") != "jaxscm.curve":
        raise ValueError("is not a jaxscm curve; open other netCDF files with xarray.")
    if attributes["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"has format version {attributes['format_version']}, newer than this jaxscm reads "
            f"({FORMAT_VERSION}); upgrade jaxscm."
        )
    if attributes["checksum"] != _checksum(dataset):
        raise ValueError("is damaged or was edited: its checksum differs; solve it again.")

    def read(names: Any, prefix: str = "") -> dict[str, Any]:
        stored = {name: dataset.get(prefix + name) for name in names}
        return {name: None if x is None else jnp.asarray(x.values) for name, x in stored.items()}

    student, teacher, small_eta, settings = (json.loads(attributes[key]) for key in _DESCRIPTIONS)
    activations = from_record(student), from_record(teacher)
    return assemble(
        Curve,
        **read([*_RESULTS, "until"]),
        scenario=Scenario(*activations, small_eta=small_eta, **read(_SCENARIO)),
        start=State(**read(_STATE, "start_")),
        final=assemble(State, **read(_STATE, "final_")),
        settings=Settings(**settings),
    )


def _checksum(dataset: "xarray.Dataset") -> str:
    """A digest of the content alone, which survives a copy through xarray but not an edit."""
    digest = hashlib.sha256("\n".join(dataset.attrs[key] for key in _DESCRIPTIONS).encode())
    for name in sorted(map(str, dataset.variables)):
        values = np.asarray(dataset[name], "<f8")
        digest.update(f"{name}{values.shape}".encode())
        digest.update(np.where(np.isnan(values), np.nan, values).astype("<f8").tobytes())
    return digest.hexdigest()
