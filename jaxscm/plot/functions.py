"""Activations and schedules."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxscm._core.inputs import Numbers, as_floats, is_traced
from jaxscm._core.settings import with_default_settings
from jaxscm.activations.custom import as_activation
from jaxscm.activations.measured import Measured
from jaxscm.plot.axes import Axes, styled_axes, with_legend
from jaxscm.plot.labels import function_label
from jaxscm.schedules.base import AbstractSchedule
from jaxscm.schedules.custom import Schedule, as_rate
from jaxscm.schedules.named import NamedSchedule


@with_default_settings
def activation(
    functions: Any, x: Numbers | None = None, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """g(x) for one activation, a list, or a dict from labels. `x` runs from −4 to 4 by default.

    A measured activation is drawn over its points, and a little beyond them.
    """
    labelled = _with_labels(functions, as_activation)
    ends = [end for _, g in labelled if isinstance(g, Measured) for end in g.x[[0, -1]]]
    ends = ends or [-3.2, 3.2]
    spare = np.ptp(ends) / 8  # So that the tails show.
    x = (
        np.linspace(min(ends) - spare, max(ends) + spare, 401)
        if x is None
        else as_floats("x", x, 1)
    )
    return _draw(labelled, x, styled_axes(ax, "$g(x)$", "$x$"), style)


@with_default_settings
def schedule(
    functions: Any, alpha: Numbers | None = None, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """η(α) for one schedule or constant, a list, or a dict from labels.

    Built-in schedules suggest their own times; anything else needs `alpha`.
    """
    labelled = _with_labels(functions, _as_schedule)
    if alpha is None:
        ends = [eta._horizon() for _, eta in labelled if isinstance(eta, NamedSchedule)]
        if not ends:
            raise ValueError("Give the times to draw, such as alpha=np.linspace(0, 100, 401).")
        alpha = np.linspace(0, max(ends), 1001)
    alpha = as_floats("alpha", alpha, 1)
    # Points on both sides of each jump draw it upright.
    jumps = np.concatenate([eta._switches(alpha.min(), alpha.max()) for _, eta in labelled])
    jumps = jumps[(jumps > alpha.min()) & (jumps < alpha.max())]
    alpha = np.sort(np.concatenate([alpha, jumps * (1 - 1e-6), jumps * (1 + 1e-6)]))
    ax = _draw(labelled, alpha, styled_axes(ax, r"$\eta$"), style)
    ax.update_datalim([(alpha[0], 0)])
    ax.autoscale_view()
    return ax


def _as_schedule(eta: object) -> AbstractSchedule:
    if isinstance(rate := as_rate("eta", eta), AbstractSchedule):
        return rate
    return Schedule(lambda _: rate, name=f"constant {rate:.3g}")


def _with_labels(functions: Any, convert: Callable[[Any], Any]) -> list[tuple[str | None, Any]]:
    if is_traced(list(functions.values()) if isinstance(functions, Mapping) else functions):
        raise ValueError("This function is traced; return it from jit, vmap or grad first.")
    if isinstance(functions, Mapping | list | tuple) and not functions:
        raise ValueError("There is nothing to plot; give at least one function.")
    if isinstance(functions, Mapping):
        return [(str(label), convert(function)) for label, function in functions.items()]
    if isinstance(functions, list | tuple):
        return [(function_label(function), function) for function in map(convert, functions)]
    return [(None, convert(functions))]


def _draw(labelled: list[tuple[Any, Any]], points: np.ndarray, ax: Axes, style: Any) -> Axes:
    for label, function in labelled:
        [line] = ax.plot(points, function(points), **{"label": label} | style)
        if isinstance(function, Measured):
            shown = (function.x >= points.min()) & (function.x <= points.max())
            dots: dict[str, Any] = {"color": line.get_color(), "alpha": 0.4, "linewidths": 0}
            ax.scatter(function.x[shown], function.y[shown], 10, **dots)
    return with_legend(ax)
