"""The rows of a CSV export. Units and runs count from 1, and a missing value is empty."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxscm._core.lazy import xarray
from jaxscm.results import layout
from jaxscm.results.dataset import Function, table
from jaxscm.results.fluctuations import Fluctuations
from jaxscm.results.result import Result, Simulation, require_single

Rows = Iterator[Iterable[Any]]

_CELL = ["alpha", "quantity", "row", "column", "value"]


def of_function(function: Function) -> Rows:
    yield (columns := table(function))
    yield from zip(*columns.values(), strict=True)


def of_result(result: Result) -> Rows:
    require_single(result)
    return _over_time(result, layout.over_time(result))


def of_fluctuations(result: Fluctuations) -> Rows:
    require_single(result.curve)
    return _over_time(result.curve, layout.over_time(result.curve) | layout.deviations(result))


def _over_time(result: Result, arrays: dict[str, layout.LabelledArray]) -> Rows:
    quantities = {name: np.asarray(x) for name, (_, x) in arrays.items()}
    yield ["run"] * isinstance(result, Simulation) + _CELL
    times = result.alpha.tolist()
    for *run, time in np.ndindex(result.eps_g.shape):
        for name, values in quantities.items():
            for cell in _cells(values[*run, time]):
                yield [*(n + 1 for n in run), times[time], name, *cell]


def of_sweep(sweep: "xarray.Dataset") -> Rows:
    """A point is named by all coordinates that have one value there."""
    inner = {"alpha", *layout.UNIT_DIMS}
    swept = [dim for dim in sweep.dims if dim not in inner and not str(dim).endswith("_index")]
    keys = [key for key, x in sweep.coords.items() if {*x.dims} <= {*swept} and key != "alpha"]
    unlabelled = [dim for dim in swept if dim not in keys]
    counted = {dim: np.arange(sweep.sizes[dim]) + (dim == "run") for dim in unlabelled}
    sweep = sweep.assign_coords(counted)
    keys += unlabelled
    # Rows and columns keep their meaning in a Dataset that has been transposed.
    sweep = sweep.transpose("alpha", *"ciknm", ..., missing_dims="ignore")
    yield [*map(_inert, keys), *_CELL]
    for index in np.ndindex(*(sweep.sizes[dim] for dim in swept)):
        point = sweep.isel(dict(zip(swept, index, strict=True))).compute()
        place = [_inert(point[key].values[()]) for key in keys]
        for name, variable in point.data_vars.items():
            times = np.ravel(variable["alpha"]) if _has_times(variable) else [""]
            values = variable.values if "alpha" in variable.dims else variable.values[None]
            for time, value in zip(times, values, strict=True):
                yield from ([*place, _inert(time), _inert(name), *cell] for cell in _cells(value))


def _has_times(variable: "xarray.DataArray") -> bool:
    return "alpha" in variable.dims or "alpha" in variable.coords


def _cells(values: Any) -> Rows:
    """An array with more than two axes has all but its first in the columns."""
    matrix = values.reshape(len(values), -1) if np.ndim(values) > 2 else values
    for index, value in np.ndenumerate(matrix):
        row, column, *_ = *(unit + 1 for unit in index), "", ""
        is_missing = value is None or value != value
        yield row, column, "" if is_missing else _inert(value)


def _inert(label: object) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(label, str) and label.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{label}" if is_formula else label
