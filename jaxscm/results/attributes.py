"""A Dataset's attributes in a form that netCDF returns unchanged, and back.

netCDF has types for text and for flat lists of numbers, so any other value becomes JSON. Some names
are instructions to a reader, which would multiply a variable by its `scale_factor`. A user's
attribute is a note and no instruction, so such a name gets a prefix.
"""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from jaxscm._core.lazy import xarray

_AS_JSON = "jaxscm_json_attributes"  # Lists the attributes beside it that are JSON.
_LITERAL = "jaxscm_literal_"
_TYPE = "jaxscm_type"  # In JSON, the key that marks a value for which JSON has no type.
_PACKING = {"scale_factor", "add_offset", "missing_value", "_Unsigned"}
# Those of the CF conventions and xarray, of HDF5, and our own. So is any that begins with "_".
_INSTRUCTIONS = {
    *(*_PACKING, "bounds", "calendar", "coordinates", "dtype", "least_significant_digit"),
    *("CLASS", "DIMENSION_LIST", "DIMENSION_LABELS", "NAME", "REFERENCE_LIST"),
    *("checksum", _AS_JSON),
}


def as_stored(dataset: "xarray.Dataset") -> "xarray.Dataset":
    copy = dataset.copy()
    copy.attrs = _stored(copy.attrs, holds_times=False)
    for variable in copy.variables.values():
        variable.attrs = _stored(variable.attrs, holds_times=variable.dtype.kind in "mM")
    return copy


def restore(dataset: "xarray.Dataset") -> None:
    owners: list[Any] = [dataset, *dataset.variables.values()]
    for owner in owners:
        stored = owner.attrs
        for name in stored.keys() & json.loads(stored.pop(_AS_JSON, "[]")):
            stored[name] = json.loads(stored[name], object_hook=_from_marked)
        owner.attrs = {name.removeprefix(_LITERAL): x for name, x in stored.items()}


def take_literally(undecoded: "xarray.Dataset") -> None:
    """Migrates a file of release 0.1, which stored a user's instructions with no prefix."""
    for variable in undecoded.variables.values():
        names = variable.attrs.keys() & _PACKING
        if _counts_from_a_date(variable.attrs) and "calendar" not in variable.attrs:
            names.add("units")
        if np.isfinite(variable.attrs.get("_FillValue", np.nan)):
            names.add("_FillValue")
        for name in names:
            variable.attrs[_LITERAL + name] = variable.attrs.pop(name)


def _counts_from_a_date(attributes: Mapping[Any, Any]) -> bool:
    return "since" in str(attributes.get("units"))


def _stored(attributes: Mapping[Any, Any], holds_times: bool) -> dict[str, Any]:
    instructions = _INSTRUCTIONS
    if holds_times or _counts_from_a_date(attributes):
        instructions = instructions | {"units"}
    stored = {}
    in_json = []
    for name, value in attributes.items():
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"Cannot save the attribute {name!r}; give it a text as its name.")
        is_instruction = name in instructions or name.startswith(("_", _LITERAL))
        key = _LITERAL + name if is_instruction else name
        if _is_native(value):
            stored[key] = value
        else:
            stored[key] = _as_json(name, value)
            in_json.append(key)
    return stored | {_AS_JSON: json.dumps(in_json)} if in_json else stored


def _is_native(value: Any) -> bool:
    if isinstance(value, str):
        return type(value) is str and value.replace("\n", " ").isprintable()
    if isinstance(value, list):
        is_uniform = {*map(type, value)} in ({int}, {float})
        return is_uniform and _is_native(np.array(value))
    if type(value) is np.ndarray and (value.ndim != 1 or len(value) < 2):
        return False  # netCDF would return an array of one number as that number.
    is_number = type(value) in (int, float, np.ndarray) or isinstance(value, np.number)
    return is_number and np.asarray(value).dtype.kind in "iuf"


def _as_json(name: str, value: object) -> str:
    try:
        return json.dumps(_plain(value))
    except (TypeError, RecursionError):
        raise ValueError(
            f"Cannot save the attribute {name!r}, a {type(value).__name__}; give text, numbers, "
            "True or False, None, dates, paths, arrays, or lists and dicts of those."
        ) from None


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [*map(_plain, value)]
        case Mapping() if all(isinstance(key, str) and key != _TYPE for key in value):
            return {key: _plain(x) for key, x in value.items()}
        case Mapping():
            return _marked("dict", [_plain([*item]) for item in value.items()])
        case tuple():
            return _marked("tuple", _plain([*value]))
        case PurePath():
            return _marked("path", str(value))
        case datetime.datetime() if not getattr(value, "nanosecond", 0):
            return _marked("datetime", value.isoformat())
        case datetime.date() if type(value) is datetime.date:
            return _marked("date", value.isoformat())
        case _ if hasattr(value, "dtype") and not np.ma.is_masked(value):
            array = np.asarray(value)
            if array.dtype.kind in "biufUmM":
                numbers = array.astype(np.int64) if array.dtype.kind in "mM" else array
                return _marked("array", [numbers.ravel().tolist(), array.dtype.str, array.shape])
    raise TypeError


def _marked(kind: str, content: object) -> dict[str, Any]:
    return {_TYPE: kind, "value": content}


def _from_marked(found: dict[str, Any]) -> Any:
    if _TYPE not in found:
        return found
    if found[_TYPE] == "array":
        numbers, kind, shape = found["value"]
        return np.array(numbers, kind).reshape(shape)[()]
    makers: dict[str, Any] = {
        "dict": dict,
        "tuple": tuple,
        "path": Path,
        "datetime": datetime.datetime.fromisoformat,
        "date": datetime.date.fromisoformat,
    }
    return makers[found[_TYPE]](found["value"])
