"""Quantities against α."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxscm._core.errors import Status
from jaxscm.plot.axes import MOST_LABELLED, Axes, Figure, styled_axes, with_legend
from jaxscm.plot.traces import Panel, Split, Trace, as_panels, flaw_marker
from jaxscm.results.layout import FIELDS

_DASHES = ("-", "--", ":", "-.")
_MARKERS = "os^D"
_MOST_MARKERS = 25
_PANELS_PER_ROW = 4
Draw = Callable[[Panel, Axes | None], Axes]


def learning_curve(
    curves: Any,
    *,
    ax: Any = None,
    log: bool = True,
    hue: str | None = None,
    col: str | None = None,
    band: str | None = None,
    **style: Any,
) -> Any:
    """ε_g against α. Returns the axes, or an array of them if there are several panels.

    On the log scale, values below the rounding floor of (K+M)² · 1e-16 are left out. Yellow
    triangles mark a curve that is inaccurate, a cross where one has failed, and a white diamond
    where a predicted band no longer holds.

    Args:
        curves: a curve, its fluctuations or a simulation; a list, a batch or a dict of them; or a
            sweep's Dataset.
        ax: the axes to draw on, one for each panel.
        hue, col, band: the dimensions of a sweep that become colours, panels, and a band from the
            least to the largest value around the median. By default "seed" is the band, and the
            others follow in order.
        style: passed on to `Axes.plot`.
    """
    draw = functools.partial(_errors, log=log, style=style)
    return _in_panels(as_panels(curves, "eps_g", Split(hue, col, band)), ax, draw)


def loss_curve(curves: Any, *, ax: Any = None, log: bool = False, **style: Any) -> Any:
    """The mean loss against α, as `learning_curve`."""
    split = Split(*(style.pop(key, None) for key in Split._fields))
    draw = functools.partial(_errors, log=log, style=style, name="loss")
    return _in_panels(as_panels(curves, "loss", split), ax, draw)


def student_overlaps(curves: Any, *, ax: Any = None, **style: Any) -> Any:
    """Q_ik against α, as `learning_curve`. Colour tells entries apart, and dashes curves."""
    return _entries("Q", curves, ax, style)


def teacher_overlaps(curves: Any, *, ax: Any = None, **style: Any) -> Any:
    """R_in against α, as `learning_curve`. Colour tells entries apart, and dashes curves."""
    return _entries("R", curves, ax, style)


def biases(curves: Any, *, ax: Any = None, **style: Any) -> Any:
    """b_i against α, as `learning_curve`. Colour tells units apart, and dashes curves."""
    return _entries("bias", curves, ax, style)


def overview(curves: Any, *, ax: Sequence[Axes] | None = None, **split: str | None) -> Figure:
    """Q, R and ε_g side by side. `ax` is three axes to draw on.

    A sweep takes `hue`, `col` and `band` as in `learning_curve`, and gets a row for each `col`.
    """
    columns = [as_panels(curves, name, Split(**split)) for name in ("Q", "R", "eps_g")]
    axes, rows = np.array(ax, object), len(columns[0])
    if ax is None:
        import matplotlib.pyplot as plt

        axes = plt.subplots(rows, 3, figsize=(11, 3.3 * rows), layout="constrained")[1]
    if axes.size != 3 * rows:
        raise ValueError(
            "ax must be three axes, such as those of plt.subplots(1, 3), for each row."
        )
    for row, Q, R, eps_g in zip(axes.reshape(-1, 3), *columns, strict=True):
        _overlaps(Q, row[0], "Q", {}, name_curves=False)
        _overlaps(R, row[1], "R", {}, name_curves=False)
        _errors(eps_g, row[2], True, {}, vary_dashes=True).set_title(eps_g.title)
    return axes.flat[0].figure


def _entries(name: str, curves: Any, ax: Any, style: dict[str, Any]) -> Any:
    split = Split(*(style.pop(key, None) for key in Split._fields))
    draw = functools.partial(_overlaps, name=name, style=style)
    return _in_panels(as_panels(curves, name, split), ax, draw)


def _in_panels(panels: list[Panel], ax: Any, draw: Draw) -> Any:
    if len(panels) == 1 and not isinstance(ax, list | tuple | np.ndarray):
        return draw(panels[0], ax)
    if ax is None:
        import matplotlib.pyplot as plt

        columns = -(-len(panels) // (rows := -(-len(panels) // _PANELS_PER_ROW)))
        size = 1 + 3.2 * columns, 3.3 * rows
        grid = plt.subplots(rows, columns, sharey=True, figsize=size, layout="constrained")[1]
        for spare in grid.flat[len(panels) :]:
            spare.remove()
        ax = grid.flat[: len(panels)]
    if (axes := np.array(ax, object).ravel()).size != len(panels):
        raise ValueError(f"ax must hold {len(panels)} axes, one for each panel.")
    for panel, each in zip(panels, axes, strict=True):
        legend = draw(panel, each).get_legend()
        is_above = legend is not None and legend.get_bbox_to_anchor().height == 0
        each.set_title(panel.title, pad=36 if is_above else None)
    return axes


def _looks(traces: list[Trace], vary_dashes: bool = True) -> Iterator[dict[str, Any]]:
    """Lines for the theory, and open markers for simulations."""
    dashes, markers = itertools.cycle(_DASHES), itertools.cycle(_MARKERS)
    for trace in traces:
        if trace.is_simulated:
            yield {"linestyle": "", "marker": next(markers), "markersize": 3.5, "fillstyle": "none"}
        else:  # A line through a single point would be invisible.
            lone = {"marker": "o"} if len(_reached(trace.values[0])) == 1 else {}
            yield lone | ({"linestyle": next(dashes)} if vary_dashes else {})


def _reached(values: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.isfinite(values).reshape(len(values), -1).any(axis=1))


def _marked(trace: Trace) -> slice:
    return slice(None, None, -(-len(trace.alpha) // _MOST_MARKERS) if trace.is_simulated else 1)


def _errors(
    panel: Panel,
    ax: Axes | None,
    log: bool,
    style: dict[str, Any],
    vary_dashes: bool = False,
    name: str = r"$\epsilon_g$",
) -> Axes:
    ax = styled_axes(ax, name)
    traces = panel.traces
    log = log and any((trace.values > trace.floor).any() for trace in traces)
    looks = zip(traces, _looks(traces, vary_dashes), _colours(panel), strict=True)
    for trace, look, colour in looks:
        (line, *edges), shown = trace.summary(), _marked(trace)
        line = np.where(line > trace.floor, line, np.nan) if log else line
        [drawn] = ax.plot(trace.alpha[shown], line[shown], **look | colour | style)
        if edges:
            # A log scale cannot show a band that reaches zero, so there it ends at the best run.
            lower = np.where(edges[0] <= 0, trace.values.min(axis=0), edges[0])
            lower = np.maximum(lower, trace.floor) if log else lower
            _spread(ax, panel, trace, lower, np.maximum(edges[1], lower), drawn.get_color())
    ax.set_yscale("log" if log else "linear")
    if log:
        traces = [x._replace(values=np.maximum(x.values, x.floor)) for x in traces]
    mark_flaws(ax, traces)
    return with_legend(ax, panel.hue)


def _colours(panel: Panel) -> Iterator[dict[str, Any]]:
    """A sweep with many values gets a scale of colours, and labels for a few."""
    count = len(panel.traces)
    for n, trace in enumerate(panel.traces):
        if not panel.hue or count <= MOST_LABELLED:
            yield {"label": trace.label}
        else:
            from matplotlib import colormaps

            is_labelled = n in np.linspace(0, count - 1, 6).round() or not _is_number(trace.label)
            colour = colormaps["viridis"](0.9 * n / (count - 1))
            yield {"label": trace.label if is_labelled else None, "color": colour}


def _is_number(label: str | None) -> bool:
    return (label or "").lstrip("-")[:1].isdigit()


def mark_flaws(ax: Axes, traces: list[Trace]) -> list[Any]:
    """Triangles along a run that is inaccurate, and a cross where one failed. Returns the keys."""
    places: dict[Status, list[tuple[float, float]]] = {}
    for trace in traces:
        for values, status in trace.outcomes():
            if status != Status.SUCCESS:
                reached, flat = _reached(values), values.reshape(len(values), -1)
                few: Any = (
                    reached[:: -(-len(reached) // 4) or 1] if status == Status.INACCURATE else []
                )
                found = [(trace.alpha[n], np.nanmax(flat[n])) for n in (*few, *reached[-1:])]
                # A run that reached no time is marked in the corner.
                places.setdefault(status, []).extend(found or [(trace.alpha[0], ax.get_ylim()[1])])
    return [ax.plot(*np.transpose(at), **flaw_marker(status))[0] for status, at in places.items()]


def _spread(
    ax: Axes, panel: Panel, trace: Trace, lower: np.ndarray, upper: np.ndarray, colour: Any
) -> None:
    """The edges have the times last."""
    edges = np.atleast_2d(np.broadcast_to(trace.alpha, lower.shape), lower, upper)
    if panel.has_bars(trace):
        times, lower, upper = (x[:, _marked(trace)].ravel() for x in edges)
        ax.vlines(times, lower, upper, color=colour, linewidth=0.9)
    else:
        times, lower, upper = map(_with_gaps, edges)
        ax.fill_between(times, lower, upper, color=colour, alpha=0.2, linewidth=0)


def _overlaps(
    panel: Panel, ax: Axes | None, name: str, style: dict, name_curves: bool = True
) -> Axes:
    field, traces = FIELDS[name], panel.traces
    ax = styled_axes(ax, f"${field.symbol}_{{{''.join(field.dims)}}}$")
    groups = _entry_groups(field.symbol, [trace.values.shape[2:] for trace in traces])
    for trace, look in zip(traces, _looks(traces), strict=True):
        summary, shown = trace.summary(), _marked(trace)
        for colour, mask in enumerate(groups.values()):
            line, *edges = (x[:, mask[*map(slice, x.shape[1:])]].T for x in summary)
            own: dict[str, Any] = look | {"color": f"C{colour}"}
            if len(line) > 1:
                own |= {"linewidth": 0.7, "rasterized": len(line) > 100}
            times = np.broadcast_to(trace.alpha, line.shape)
            ax.plot(_with_gaps(times[:, shown]), _with_gaps(line[:, shown]), **own | style)
            if edges:
                lower, upper = edges
                _spread(ax, panel, trace, lower, upper, (own | style)["color"])
    flaws = mark_flaws(ax, traces)
    _legends(ax, list(groups), panel if name_curves else Panel("", []), flaws * name_curves)
    return ax


def _with_gaps(rows: np.ndarray) -> np.ndarray:
    """Many lines as one, which draws far faster."""
    return np.pad(rows, ((0, 0), (0, 1)), constant_values=np.nan).ravel()[:-1]


def _legends(ax: Axes, entries: list[str], panel: Panel, flaws: list[Any]) -> None:
    from matplotlib.lines import Line2D

    keys = [Line2D([], [], color=f"C{n}", label=name) for n, name in enumerate(entries) if name]
    names = [
        Line2D([], [], color="0.3", label=trace.label, **look)
        for trace, look in zip(panel.traces, _looks(panel.traces), strict=True)
        if trace.label
    ]
    if names or flaws:
        inside = ax.legend(handles=names + flaws, frameon=False, title=panel.hue or None)
        if keys:  # A second legend would replace it.
            ax.add_artist(inside)
    if keys:
        # Above the axes, since overlaps tend to fill them.
        place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderpad": 0}
        columns = len(keys) if len(keys) <= 4 else -(-len(keys) // -(-len(keys) // 4))
        ax.legend(handles=keys, ncols=columns, frameon=False, columnspacing=1, **place)


def _entry_groups(symbol: str, shapes: list[tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Which entries share a colour: each has its own in a small network."""
    indices = np.indices(np.max(shapes, axis=0))
    i, k = indices[0], indices[-1]
    shown = i <= k if symbol == "Q" else i >= 0
    if shown.sum() <= MOST_LABELLED:
        comma = "," if max(shown.shape) > 9 else ""
        return {
            f"${symbol}_{{{comma.join(map(str, at + 1))}}}$": (i == at[0]) & (k == at[-1])
            for at in np.argwhere(shown)
        }
    return {"$i = k$": i == k, r"$i \neq k$": i < k} if symbol == "Q" else {"": shown}
