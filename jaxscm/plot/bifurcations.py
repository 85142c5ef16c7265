"""Branches of fixed points against their parameter."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxscm._core.inputs import unknown
from jaxscm._core.lazy import xarray
from jaxscm.plot.axes import MOST_LABELLED, Axes, styled_axes
from jaxscm.plot.labels import parameter_label, plain_text

_LINES = {"stable": "-", "unstable": "--", "stability unknown": ":"}
_MARKERS = {"fold": "o", "branch point": "s", "Hopf": "D", "end": "|"}
_QUANTITIES = {
    "eps_g": r"$\epsilon_g$",
    "growth_rate": "largest growth rate",
    **{name: parameter_label(name) for name in ("Q", "R", "v", "bias")},
}


def bifurcation(
    branches: "xarray.Dataset | Sequence[xarray.Dataset] | Mapping[Any, xarray.Dataset]",
    quantity: str = "eps_g",
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A bifurcation diagram: solid where a branch is stable, dashed where not, marked at changes.

    Args:
        branches: what `analysis.branch` returns, a list of them, or a dict from labels to them.
        quantity: "eps_g", "growth_rate", or "Q", "R", "v" or "bias" with a line for each entry.
        ax, style: the axes to draw on, and options for Matplotlib's lines.
    """
    from matplotlib.lines import Line2D

    labelled = _with_labels(branches)
    known = [name for name in _QUANTITIES if all(name in table for _, table in labelled)]
    if not isinstance(quantity, str) or quantity not in known:
        raise unknown("quantity", quantity, known)
    dim, *others = dict.fromkeys(str(table["change"].dims[0]) for _, table in labelled)
    if others:
        raise ValueError(f"These branches follow both {dim} and {others[0]}; draw each on its own.")
    ax = styled_axes(ax, _QUANTITIES[quantity], parameter_label(dim))
    ax.margins(x=0.02)
    handles = []
    drawn: set[str] = set()
    for n, (label, table) in enumerate(labelled):
        look: dict[str, Any] = {"color": f"C{n}"} | style
        drawn |= _draw(ax, table[dim].values, table, quantity, look)
        if label is not None and len(labelled) <= MOST_LABELLED:
            look["label"] = plain_text(label)
            handles.append(Line2D([], [], **look))
    for name in filter(drawn.__contains__, _LINES | _MARKERS):
        kind: Any = {"linestyle": _LINES.get(name, ""), "marker": _MARKERS.get(name)}
        handles.append(Line2D([], [], color="0.3", markerfacecolor="white", label=name, **kind))
    ax.legend(handles=handles, frameon=False, fontsize="small")
    return ax


def _with_labels(branches: Any) -> list[tuple[str | None, "xarray.Dataset"]]:
    labelled: list[tuple[str | None, Any]]
    if isinstance(branches, dict):
        labelled = [(str(label), table) for label, table in branches.items()]
    else:
        labelled = [(None, x) for x in (branches if isinstance(branches, Sequence) else [branches])]
    for _, table in labelled or [(None, branches)]:
        if not (hasattr(table, "data_vars") and "change" in table and table["change"].ndim == 1):
            raise ValueError(f"Expected what analysis.branch returns, got {type(table).__name__}.")
    return labelled


def _draw(
    ax: Axes, x: np.ndarray, table: "xarray.Dataset", quantity: str, look: dict[str, Any]
) -> set[str]:
    """Returns the kinds of line and marker that it has used."""
    y = table[quantity].transpose(*table["change"].dims, ...).values.reshape(len(x), -1)
    kinds = np.where(table["stable"], "stable", "unstable")
    kinds = np.where(np.isnan(table["growth_rate"]), "stability unknown", kinds)
    edges = [0, *np.flatnonzero(kinds[1:-1] != kinds[:-2]) + 1, len(x) - 1]
    for first, last in itertools.pairwise(edges):
        line: Any = {"linestyle": _LINES[kinds[first]], "marker": "." if len(x) == 1 else None}
        ax.plot(x[first : last + 1], y[first : last + 1], **line | look)
    changes = table["change"].values
    for change in filter(changes.__contains__, _MARKERS):
        marker: Any = {"linestyle": "", "marker": _MARKERS[change], "markerfacecolor": "white"}
        ax.plot(x[changes == change], y[changes == change], **look | marker, zorder=3)
    return {*kinds[edges[:-1]], *changes}
