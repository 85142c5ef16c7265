"""A map of one number per point of a sweep."""

from typing import Any, NamedTuple

import numpy as np

from jaxscm._core.errors import Status
from jaxscm._core.inputs import unknown
from jaxscm._core.lazy import xarray
from jaxscm.plot.axes import Axes, styled_axes
from jaxscm.plot.labels import parameter_label, plain_text
from jaxscm.plot.traces import FLAWS, flaw_marker

_LABELS = {"final_error": r"final $\epsilon_g$", "time_to_error": r"$\alpha$ at the target"}
_FAILURES = {
    code: look
    for code, look in FLAWS.items()
    if Status.DIVERGED <= code <= Status.NUMERICAL_FAILURE
}
_FLOOR = 1e-15  # Below this, ε_g is rounding.
_MOST_TICKS = 30


class _Map(NamedTuple):
    places: list[np.ndarray]
    values: np.ndarray
    status: np.ndarray
    label: str


def phase_diagram(
    table: "xarray.Dataset",
    quantity: str | None = None,
    *,
    x: str | None = None,
    y: str | None = None,
    log: bool | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """One variable of a sweep over two of its dimensions, or as a line over one.

    Failed points get a colour of their own, and a yellow triangle marks an inaccurate one.

    Args:
        table: a sweep, or what `analysis.plateaus` or `analysis.specialization` make of one.
        quantity: a variable with one number per point. By default it is final_error, for which
            ε_g at the last α stands in, or else an analysis's plateau_count or time.
        x, y: dimensions, or coordinates along them; by default those longer than 1, in order.
        log: a logarithmic scale; by default for errors and times.
        style: passed on to `pcolormesh`, or to `plot` for a line.
    """
    if not isinstance(table, xarray.Dataset):
        raise ValueError(f"Expected the Dataset that sweep returns, got {type(table).__name__}.")
    quantity = quantity or _usual_quantity(table)
    values, status, names = _chosen(table, quantity, [x, y])
    log = quantity in _LABELS if log is None else log
    shown = np.where(status.values <= Status.INACCURATE, values.values, np.nan)
    shown = np.maximum(shown, _FLOOR) if quantity == "final_error" and log else shown
    label = _LABELS.get(quantity, plain_text(quantity))
    titles = [parameter_label(name) for name in names]
    ax = styled_axes(ax, (*titles, label)[1], titles[0])
    places = [
        _places(ax, axis, table[name].values) for axis, name in zip("xy", names, strict=False)
    ]
    draw = _line if len(names) == 1 else _mesh
    order = np.ix_(*map(np.argsort, places))
    draw(ax, _Map([*map(np.sort, places)], shown[order], status.values[order], label), log, style)
    return ax


def _usual_quantity(table: "xarray.Dataset") -> str:
    if "final_error" in table or "eps_g" in table:
        return "final_error"
    return next((name for name in ("plateau_count", "time") if name in table), "final_error")


def _chosen(
    table: "xarray.Dataset", quantity: str, given: list[str | None]
) -> tuple["xarray.DataArray", "xarray.DataArray", list[str]]:
    if "status" not in table:
        raise ValueError(
            "This Dataset has no status, by which failed points are marked; keep it, as in "
            f"table[[{quantity!r}, 'status']]."
        )
    if quantity == "final_error" and quantity not in table and "eps_g" in table:
        values = table["eps_g"].isel(alpha=-1, missing_dims="ignore")
    elif quantity in table:
        values = table[quantity]
    else:
        raise unknown("variable", quantity, map(str, table.data_vars))
    axes = [*map(str, table.dims), *(str(k) for k, x in table.coords.items() if x.ndim == 1)]
    for name in filter(None, given):
        if name not in axes:
            raise unknown("axis", name, axes)
    taken = [table[name].dims[0] for name in given if name]
    free = [str(dim) for dim, size in values.sizes.items() if size > 1 and dim not in taken]
    names = [name or free.pop(0) for name in given if name or free]
    dims = [table[name].dims[0] for name in names]
    if free or not names or len({*dims}) < len(dims) or not {*dims} <= {*values.dims}:
        raise ValueError(
            f"A phase diagram takes one or two dimensions and {quantity} has {dict(values.sizes)}; "
            "choose among the others with table.sel or table.isel."
        )
    values = values.squeeze([dim for dim in values.dims if dim not in dims])
    status = table["status"].squeeze([dim for dim in table["status"].dims if dim not in dims])
    return values.transpose(*dims), status.broadcast_like(values).transpose(*dims), names


def _places(ax: Axes, axis: str, labels: np.ndarray) -> np.ndarray:
    """Names stand side by side, and numbers with equal ratios get a logarithmic axis."""
    numbers = labels.dtype.kind == "f" and np.isfinite(labels).all()
    if not numbers or len({*labels}) < len(labels):
        places = np.arange(len(labels), dtype=float)
        each = slice(None, None, -(-len(labels) // _MOST_TICKS))
        getattr(ax, f"set_{axis}ticks")(places[each], [plain_text(str(x)) for x in labels[each]])
        return places
    if len(labels) > 2 and labels.min() > 0 and np.ptp(np.diff(np.log(np.sort(labels)))) < 1e-6:
        getattr(ax, f"set_{axis}scale")("log")
    return labels


def _edges(places: np.ndarray, log: bool) -> np.ndarray:
    x = np.log(places) if log else places
    x = np.r_[2 * x[0] - x[1], x, 2 * x[-1] - x[-2]] if len(x) > 1 else x + np.arange(-1, 2)
    middles = (x[1:] + x[:-1]) / 2
    return np.exp(middles) if log else middles


def _mesh(ax: Axes, drawn: _Map, log: bool, style: dict[str, Any]) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    places, values, status, label = drawn
    scales = ax.get_xscale(), ax.get_yscale()
    x, y = (_edges(each, scale == "log") for each, scale in zip(places, scales, strict=True))
    look: Any = {"norm": "log" if log and (values > 0).any() else None, "rasterized": True}
    ax.figure.colorbar(ax.pcolormesh(x, y, values.T, **look | style), ax=ax, label=label)
    handles: list[Any] = []
    for code, (name, color) in _FAILURES.items():
        if (status == code).any():
            failed = np.where(status == code, 1, np.nan).T
            ax.pcolormesh(x, y, failed, cmap=ListedColormap([color]), rasterized=True)
            handles.append(Patch(color=color, label=name))
    if len((rough := np.nonzero(status == Status.INACCURATE))[0]):
        size = {"markersize": np.clip(200 / max(status.shape), 3.5, 8), "markeredgewidth": 0.7}
        marker = flaw_marker(Status.INACCURATE) | size
        handles += ax.plot(places[0][rough[0]], places[1][rough[1]], **marker)
    if handles:
        above: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
        ax.legend(handles=handles, ncols=3, frameon=False, **above)


def _line(ax: Axes, drawn: _Map, log: bool, style: dict[str, Any]) -> None:
    [x], values, status, _ = drawn
    rough = status == Status.INACCURATE
    ax.plot(x, values, **dict[str, Any](marker=".") | style)
    ax.set_yscale("log" if log and (values > 0).any() else "linear")
    edges = _edges(x, ax.get_xscale() == "log")
    ax.set_xlim(edges[0], edges[-1])
    for code, (name, color) in _FAILURES.items():
        if (status == code).any():
            band: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "fill": True}
            ax.stairs(status == code, edges, color=color, alpha=0.4, label=name, **band)
    if rough.any():
        heights = np.where(np.isnan(values), ax.get_ylim()[0], values)
        ax.plot(x[rough], heights[rough], **flaw_marker(Status.INACCURATE))
    if status.any():
        ax.legend(frameon=False)
