"""What a sweep was asked, as its Dataset's coordinates and attributes."""

from typing import Any

import numpy as np

from jaxscm._core.lazy import xarray
from jaxscm.results.layout import arrays_of, dims_of
from jaxscm.results.records import to_record
from jaxscm.results.sweep_table import Layout, without_variables
from jaxscm.sweeps.columns import Column
from jaxscm.sweeps.grid import Axes, Grid


def empty_dataset(
    grid: Grid, axes: Axes, alpha: np.ndarray, layout: Layout, settings: dict[str, Any]
) -> "xarray.Dataset":
    coordinates: dict[str, Any] = {dim: np.arange(size) for dim, size in grid.sizes.items()}
    for column in grid.columns:
        shape = [grid.sizes[dim] for dim in column.dims]
        for name, (own, values) in _coordinates(column).items():
            coordinates[name] = (*column.dims, *own), values.reshape(*shape, *values.shape[1:])
    coordinates |= axes.coordinates
    if any("alpha" in variable.dims for variable in layout.values()):
        coordinates["alpha"] = alpha
    return without_variables(coordinates, _described(grid, alpha) | {"settings": settings})


def _coordinates(column: Column) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    key = column.key
    if column.labels is not None:
        return {key: ((), column.labels)}
    if key == "start":
        parts = [arrays_of(stack, ("values",), "start_") for stack in column.stacks]
        found = {
            name: (dims[1:], column.padded([x[name].values if name in x else None for x in parts]))
            for part in parts
            for name, (dims, _) in part.items()
        }
        widths = np.array([stack.Q.shape[1] for stack in column.stacks])[column.kinds]
        return {"K": ((), widths), **found}
    if all(stack is None for stack in column.stacks):
        return {}
    values = column.padded(column.stacks)
    found = {f"{key}_values": (dims_of(key, values.ndim - 1), values)}
    return found | {"M": ((), np.isfinite(values[:, 0]).sum(axis=1))} if key == "T" else found


def _described(grid: Grid, alpha: np.ndarray) -> dict[str, Any]:
    """What all points have in common."""
    scenario, start = grid.base
    swept = {column.key for column in grid.columns}
    span = float(start.alpha), float(alpha[-1])
    owners = {"scenario": scenario} if "start" in swept else {"scenario": scenario, "start": start}
    return {
        role: {name: to_record(x, span) for name, x in owner._stored().items() if name not in swept}
        for role, owner in owners.items()
    }
