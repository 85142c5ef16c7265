"""A branch as a Dataset."""

from typing import Any

import jax
import numpy as np

from jaxscm._core.errors import Status
from jaxscm._core.lazy import xarray
from jaxscm.analysis.branch_tracer import Traced
from jaxscm.analysis.parameter_line import ParameterLine
from jaxscm.results.layout import arrays_of, dims_of
from jaxscm.results.sweep_table import STATUS_FLAGS, without_variables

_ENDS = {
    "range": "the end of the values",
    "loop": "it closes on itself",
    "mirror": "it joins a more symmetric state",
    "boundary": "no real vectors have the overlaps beyond",
    "infinity": "its norms grow without bound",
    "lost": "it could not be followed",
}


def as_table(
    line: ParameterLine, traced: Traced, promise: float, scenario: str
) -> "xarray.Dataset":
    rows = traced.rows
    values = np.array([row.value for row in rows])
    dim = line.path if values.ndim == 1 else "place"
    coordinates: dict[str, Any] = {dim: values}
    if values.ndim > 1:
        coordinates[dim] = [row.station.y[-1] for row in rows]
        coordinates[f"{line.path}_values"] = (dim, *dims_of(line.path, values.ndim - 1)), values
    measured = [n for n, row in enumerate(rows) if row.errors is not None]
    errors = [rows[n].errors for n in measured]

    def beside(name: str) -> np.ndarray:
        """A change takes the errors of its neighbours."""
        return np.interp(range(len(rows)), measured, [getattr(x, name) for x in errors])

    growing = np.array([row.station.stability.growing for row in rows])
    growth_rate = np.array([row.growth_rate for row in rows])
    columns = {
        "eps_g": [row.eps_g for row in rows],
        "stable": (growing == 0) & np.isfinite(growth_rate),
        "growing_modes": growing,
        "growth_rate": growth_rate,
        "change": [row.station.change for row in rows],
        "status": np.where(beside("worst") <= promise, Status.SUCCESS, Status.INACCURATE),
        "truncation_error": beside("truncation"),
    }
    states = jax.tree.map(lambda *x: np.stack(x), *(row.state._with(alpha=None) for row in rows))
    table = without_variables(coordinates, {"settings": {"scenario": scenario}})
    table = table.assign({name: (dim, x) for name, x in columns.items()})
    table = table.assign({name: tuple(x) for name, x in arrays_of(states, (dim,)).items()})
    table["status"].attrs.update(STATUS_FLAGS)
    changes = (
        f"{x} at {at:.8g}" for x, at in zip(columns["change"], table[dim].values, strict=True) if x
    )
    ends = (_ENDS[end] for end in traced.ends)
    return table.assign_attrs(changes="; ".join(changes) or "none", ends="; ".join(ends))
