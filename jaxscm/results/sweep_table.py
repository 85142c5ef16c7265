"""The result of a sweep: variables with a row for each point, and the Dataset that they make."""

import abc
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from jaxscm._core.errors import Status
from jaxscm._core.lazy import xarray
from jaxscm._core.memory import memory_limit
from jaxscm.results import attributes
from jaxscm.results.stamp import FORMAT_VERSION, header

FORMAT = "jaxscm.sweep"
STATUS_FLAGS = {
    "flag_values": [*map(int, Status)],
    "flag_meanings": " ".join(status.name for status in Status),
}


class Variable(NamedTuple):
    """One point's part of it."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str


Layout = dict[str, Variable]


def widest(layouts: Iterable[Layout]) -> Layout:
    merged: Layout = {}
    for layout in layouts:
        for name, variable in layout.items():
            shape = map(max, variable.shape, merged.get(name, variable).shape)
            merged[name] = variable._replace(shape=tuple(shape))
    return merged


def bytes_per_point(layout: Layout) -> int:
    return sum(math.prod(shape) * np.dtype(kind).itemsize for _, shape, kind in layout.values())


def is_status(name: str) -> bool:
    return name == "status" or name.startswith("slope_status_")


def filler(name: str, status: Status) -> Any:
    return status if is_status(name) else 0 if name == "steps" else np.nan


def blank(layout: Layout, points: int, status: Status) -> dict[str, np.ndarray]:
    return {
        name: np.full((points, *shape), filler(name, status), kind)
        for name, (_, shape, kind) in layout.items()
    }


def is_sweep(value: Any) -> "TypeGuard[xarray.Dataset]":
    return hasattr(value, "data_vars") and value.attrs.get("format") == FORMAT


def for_file(sweep: "xarray.Dataset") -> "xarray.Dataset":
    if sweep.attrs.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            "Cannot save a Dataset whose attribute 'format_version' is changed or gone; set it to "
            f"{FORMAT_VERSION}."
        )
    return attributes.as_stored(sweep)


def from_file(dataset: "xarray.Dataset") -> "xarray.Dataset":
    """The checksum goes, since a Dataset is there to be changed."""
    dataset.attrs.pop("checksum", None)
    attributes.restore(dataset)
    listed = str(dataset["status"].attrs.get("flag_meanings")) if "status" in dataset else None
    if str(STATUS_FLAGS["flag_meanings"]).startswith(f"{listed} "):  # An older file has fewer.
        dataset["status"].attrs.update(STATUS_FLAGS)
    return dataset.drop_encoding()


def without_variables(
    coordinates: Mapping[str, Any], described: Mapping[str, Any]
) -> "xarray.Dataset":
    in_json = {key: json.dumps(value) for key, value in described.items()}
    return xarray.Dataset(coords=coordinates, attrs=header(FORMAT) | in_json)


class Table(NamedTuple):
    template: "xarray.Dataset"  # The coordinates and the attributes.
    sizes: dict[str, int]  # Of the swept dimensions.
    layout: Layout

    @property
    def points(self) -> int:
        return math.prod(self.sizes.values())

    def shape(self, name: str) -> tuple[int, ...]:
        return *self.sizes.values(), *self.layout[name].shape

    def dataset(self, arrays: Mapping[str, Any]) -> "xarray.Dataset":
        variables = {
            name: xarray.Variable((*self.sizes, *variable.dims), arrays[name])
            for name, variable in self.layout.items()
        }
        for name in filter(is_status, variables):
            variables[name].attrs.update(STATUS_FLAGS)
        return xarray.Dataset(variables, self.template.coords, self.template.attrs)


class Chunked(abc.ABC):
    """Where a sweep's results go. Chunk n holds the points from n·`chunk_size` on."""

    table: Table
    chunk_size = 0
    done: set[int]

    def begin(self, chunk_size: int) -> None:
        self.chunk_size = self.chunk_size or chunk_size
        self._unfinished: dict[int, dict[str, np.ndarray]] = {}

    def add(self, points: np.ndarray, variables: Mapping[str, np.ndarray]) -> None:
        """A piece of work is sized for today's devices, and may be part of a chunk or several."""
        chunks, places = np.divmod(points, self.chunk_size)
        for chunk in np.unique(chunks).tolist():
            if chunk not in self._unfinished:
                count = len(self.points_of(chunk))
                self._unfinished[chunk] = blank(self.table.layout, count, Status.PENDING)
            rows, own = self._unfinished[chunk], slice(*np.searchsorted(chunks, [chunk, chunk + 1]))
            for name, values in rows.items():
                values[places[own]] = variables[name][own]
            if Status.PENDING not in rows["status"]:
                self.write(chunk, self._unfinished.pop(chunk))

    @abc.abstractmethod
    def write(self, chunk: int, variables: Mapping[str, np.ndarray]) -> None: ...

    def points_of(self, chunk: int) -> range:
        return range(self.table.points)[chunk * self.chunk_size : (chunk + 1) * self.chunk_size]

    def missing(self) -> list[int]:
        count = math.ceil(self.table.points / self.chunk_size)
        return [chunk for chunk in range(count) if chunk not in self.done]

    def is_complete(self) -> bool:
        return self.chunk_size > 0 and not self.missing()


class InMemory(Chunked):
    def __init__(self, table: Table) -> None:
        needed, allowed = table.points * bytes_per_point(table.layout), memory_limit() // 2
        if needed > allowed:
            raise ValueError(
                f"The result would take {needed / 1e9:,.1f} GB, past the limit of half this "
                f"job's memory ({allowed / 1e9:,.1f} GB); give `store`, or `keep` less."
            )
        self.table, self.done = table, set()
        self._rows = blank(table.layout, table.points, Status.PENDING)

    def write(self, chunk: int, variables: Mapping[str, np.ndarray]) -> None:
        points = self.points_of(chunk)
        for name, values in variables.items():
            self._rows[name][points.start : points.stop] = values
        self.done.add(chunk)

    def dataset(self) -> "xarray.Dataset":
        table = self.table
        return table.dataset({name: x.reshape(table.shape(name)) for name, x in self._rows.items()})
