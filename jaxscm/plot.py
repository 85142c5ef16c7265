"""Plots of curves.

Each function takes one curve, a list of curves, a batch from `jax.vmap`, or a dict from labels to
curves. Matplotlib is imported on first use, and its global settings are left alone.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxscm._inputs import show
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.named import NamedActivation
from jaxscm.dynamics.curve import Curve, require_single

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["learning_curve", "overview", "student_overlaps", "teacher_overlaps"]

Curves = Curve | Sequence[Curve] | Mapping[Any, Curve]

_DASHES: tuple[Any, ...] = ("-", "--", ":", "-.")
_MOST_LABELLED = 10
_SYMBOLS = {
    "eta": r"\eta",
    "noise_std": r"\sigma",
    "weight_decay": r"\gamma",
    "drift": r"\delta",
    "eta_v": r"\eta_v",
}


def learning_curve(
    curves: Curves, *, ax: "Axes | None" = None, log: bool = True, **style: Any
) -> "Axes":
    """ε_g against α. `style` goes to `Axes.plot`.

    On the log scale, values below the rounding floor of (K+M)² · 1e-16 are left out.
    """
    labelled = _labelled(curves)
    ax = _axes(ax, r"$\epsilon_g$")
    resolved = [_above_rounding(curve) for _, curve in labelled]
    log = log and any(np.isfinite(values).any() for values in resolved)
    for (label, curve), values in zip(labelled, resolved, strict=True):
        look: dict[str, Any] = _marker(curve) | {"label": label} | style
        ax.plot(curve.alpha, values if log else curve.eps_g, **look)
    ax.set_yscale("log" if log else "linear")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)
    return ax


def student_overlaps(curves: Curves, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """Q_ik against α. Colour tells entries apart, and dashes tell curves apart."""
    return _overlaps("Q", "ik", _labelled(curves), ax, style)


def teacher_overlaps(curves: Curves, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """R_in against α. Colour tells entries apart, and dashes tell curves apart."""
    return _overlaps("R", "in", _labelled(curves), ax, style)


def overview(curves: Curves, *, ax: "Sequence[Axes] | None" = None) -> "Figure":
    """Q, R and ε_g side by side. `ax` is three axes to draw on."""
    labelled = _labelled(curves)
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")[1]
    if np.shape(np.array(ax, object)) != (3,):
        raise ValueError("ax must be three axes, such as those of plt.subplots(1, 3).")
    _overlaps("Q", "ik", labelled, ax[0], {}, name_curves=False)
    _overlaps("R", "in", labelled, ax[1], {}, name_curves=False)
    for (label, curve), dashes in zip(labelled, itertools.cycle(_DASHES), strict=False):
        learning_curve(curve, ax=ax[2], label=label, linestyle=dashes)
    figure: Any = ax[0].figure
    return figure


def _axes(ax: "Axes | None", quantity: str) -> "Axes":
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(4.6, 3.3), layout="constrained")[1]
    ax.set_xlabel(r"$\alpha$", fontsize="large")
    ax.set_ylabel(quantity, fontsize="large")
    ax.tick_params(which="both", direction="in", top=True, right=True)
    ax.margins(x=0)
    return ax


def _marker(curve: Curve) -> dict[str, Any]:
    """A line through a single point would be invisible."""
    return {"marker": "o"} if np.isfinite(np.asarray(curve.eps_g)).sum() == 1 else {}


def _above_rounding(curve: Curve) -> np.ndarray:
    values = np.asarray(curve.eps_g)
    floor = sum(curve.R.shape[1:]) ** 2 * np.finfo(values.dtype).eps / 2
    return np.where(values > floor, values, np.nan)


def _overlaps(
    symbol: str,
    indices: str,
    labelled: list[tuple[str | None, Curve]],
    ax: "Axes | None",
    style: dict[str, Any],
    name_curves: bool = True,
) -> "Axes":
    from matplotlib.lines import Line2D

    ax = _axes(ax, f"${symbol}_{{{indices}}}$")
    groups = _entry_groups(symbol, [getattr(curve, symbol).shape[1:] for _, curve in labelled])
    for (_, curve), dashes in zip(labelled, itertools.cycle(_DASHES), strict=False):
        values = np.asarray(getattr(curve, symbol))
        for colour, mask in enumerate(groups.values()):
            # Many entries become one line with gaps, which draws far faster than many lines.
            entries = values[:, mask[: values.shape[1], : values.shape[2]]].T
            y = np.pad(entries, ((0, 0), (0, 1)), constant_values=np.nan).ravel()[:-1]
            x = np.tile(np.append(curve.alpha, np.nan), len(entries))[:-1]
            look: dict[str, Any] = {"color": f"C{colour}", "linestyle": dashes} | _marker(curve)
            if len(entries) > 1:
                look |= {"linewidth": 0.7, "rasterized": len(entries) > 100}
            ax.plot(x, y, **look | style)
    keys = [Line2D([], [], color=f"C{n}", label=name) for n, name in enumerate(groups) if name]
    names = [
        Line2D([], [], color="0.3", linestyle=dashes, label=label)
        for (label, _), dashes in zip(labelled, itertools.cycle(_DASHES), strict=False)
        if label and name_curves
    ]
    if names:
        inside = ax.legend(handles=names, frameon=False)
        if keys:  # A second legend would replace it.
            ax.add_artist(inside)
    if keys:
        # Above the axes, since overlaps tend to fill them.
        place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderpad": 0}
        columns = len(keys) if len(keys) <= 4 else -(-len(keys) // -(-len(keys) // 4))
        ax.legend(handles=keys, ncols=columns, frameon=False, columnspacing=1, **place)
    return ax


def _entry_groups(symbol: str, shapes: list[tuple[int, int]]) -> dict[str, np.ndarray]:
    """Which entries share a colour: each has its own in a small network."""
    i, k = np.indices(np.max(shapes, axis=0))
    shown = i <= k if symbol == "Q" else i >= 0
    if shown.sum() <= _MOST_LABELLED:
        comma = "," if max(shown.shape) > 9 else ""
        return {
            f"${symbol}_{{{a + 1}{comma}{b + 1}}}$": (i == a) & (k == b)
            for a, b in np.argwhere(shown)
        }
    return {"$i = k$": i == k, r"$i \neq k$": i < k} if symbol == "Q" else {"": shown}


def _labelled(curves: Curves) -> list[tuple[str | None, Curve]]:
    """Curves without labels are named after whatever differs between them."""
    if isinstance(curves, Mapping):
        listed = list(curves.values())
    elif isinstance(curves, Curve) and curves.eps_g.ndim == 2:
        listed = [jax.tree.map(operator.itemgetter(n), curves) for n in range(len(curves.eps_g))]
    else:
        listed = list(curves) if isinstance(curves, Sequence) else [curves]
    if not listed:
        raise ValueError("There is nothing to plot; give at least one curve.")
    for curve in listed:
        require_single(curve)
    if isinstance(curves, Mapping):
        return list(zip(map(str, curves), listed, strict=True))
    if len(listed) == 1:
        return [(None, listed[0])]
    differing = [row for row in zip(*map(_facts, listed), strict=True) if len(set(row)) > 1]
    return [
        (_wrapped([row[n] for row in differing]) or f"curve {n + 1}", curve)
        for n, curve in enumerate(listed)
    ]


def _wrapped(facts: list[str]) -> str:
    return ",\n".join(", ".join(facts[n : n + 3]) for n in range(0, len(facts), 3))


def _facts(curve: Curve) -> list[str]:
    scenario, (K, M) = curve.scenario, curve.R.shape[1:]
    return [
        _activation_label(scenario.student),
        f"teacher {_activation_label(scenario.teacher)}",
        f"$K = {K}$",
        f"$M = {M}$",
        *(f"${symbol} = {show(getattr(scenario, name))}$" for name, symbol in _SYMBOLS.items()),
        r"small $\eta$" if scenario.small_eta else r"with $\eta^2$",
        "converged" if curve.settings.order is None else f"$N = {curve.settings.order}$",
    ]


def _activation_label(g: AbstractActivation) -> str:
    # A user's name is text: Matplotlib would read $ as a formula and hide a label after _.
    return repr(g) if isinstance(g, NamedActivation) else g.name.replace("$", r"\$").lstrip("_")
