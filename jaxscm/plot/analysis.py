"""Derivatives of a curve, the course of an optimisation, and the modes of the learned state."""

from typing import Any

import numpy as np

from jaxscm._core.inputs import Numbers, as_floats
from jaxscm._core.settings import with_default_settings
from jaxscm.analysis.stability import Convergence
from jaxscm.design.derivatives import FunctionalDerivative, Sensitivity
from jaxscm.plot.axes import MOST_LABELLED, Axes, styled_axes, with_legend
from jaxscm.plot.curves import mark_flaws
from jaxscm.plot.labels import parameter_label
from jaxscm.plot.traces import Trace
from jaxscm.results.optimization import Optimization
from jaxscm.results.result import require_single, rounding_floor


@with_default_settings
def sensitivity(
    result: Sensitivity, *, ax: Axes | None = None, relative: bool = False, **style: Any
) -> Axes:
    """dε_g/dθ against α. `relative` divides by ε_g, which keeps the late times visible."""
    _require(result, Sensitivity, "sensitivity")
    require_single(result.curve)
    eps_g = np.asarray(result.curve.eps_g)
    scale = np.where(eps_g > 100 * rounding_floor(result.curve), eps_g, np.nan) if relative else 1
    lines = {
        parameter_label(path, index): np.asarray(slopes)[:, *index] / scale
        for path, slopes in result.slopes.items()
        for index in np.ndindex(slopes.shape[1:])
    }
    theta = next(iter(lines)) if len(lines) == 1 else r"$\theta$"
    ax = styled_axes(
        ax, (r"$d\ln\epsilon_g\,/\,d$" if relative else r"$d\epsilon_g\,/\,d$") + theta
    )
    _zero_line(ax)
    if (status := np.ravel(result.curve.status)).any():
        values = np.stack([*lines.values()], axis=-1)[None]
        mark_flaws(ax, [Trace(None, np.asarray(result.alpha), values, status, 0)])
    if len(lines) <= MOST_LABELLED:
        for label, values in lines.items():
            named: dict[str, Any] = {"label": label if len(lines) > 1 else None}
            ax.plot(result.alpha, values, **named | style)
        return with_legend(ax)
    for n, (path, slopes) in enumerate(result.slopes.items()):  # One colour for each parameter.
        columns = (np.asarray(slopes).reshape(len(eps_g), -1).T / scale).T
        look: dict[str, Any] = {"color": f"C{n}", "linewidth": 0.7} | style
        ax.plot(result.alpha, columns, **look)[0].set_label(parameter_label(path))
    return with_legend(ax)


@with_default_settings
def functional_derivative(
    result: FunctionalDerivative, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """∂ε_g/∂g(x) against x. Where it is below zero, raising g lowers the error."""
    _require(result, FunctionalDerivative, "functional_derivative")
    g = "g^*" if result.of == "teacher" else "g"
    ax = styled_axes(ax, rf"$\partial\epsilon_g\,/\,\partial {g}(x)$", "$x$")
    _zero_line(ax)
    look: dict[str, Any] = {"marker": "o", "markersize": 2.5} | style
    [line] = ax.plot(result.x, result.values, **look)
    ax.fill_between(result.x, result.values, color=line.get_color(), alpha=0.15, linewidth=0)
    return with_legend(ax)


@with_default_settings
def losses(result: Optimization, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The loss against the step, on a log scale if it is positive and falls tenfold."""
    _require(result, Optimization, "optimize")
    ax, values = styled_axes(ax, "loss", "step"), np.asarray(result.losses)
    ax.plot(values, **dict[str, Any](marker="o" if len(values) == 1 else None) | style)
    ax.set_yscale("log" if 0 < 10 * values.min() < values.max() else "linear")
    ax.locator_params(axis="x", integer=True)
    return with_legend(ax)


def _zero_line(ax: Axes) -> None:
    ax.axhline(0, color="0.75", linewidth=0.8, zorder=0)


def _require(result: object, kind: type, maker: str) -> None:
    if not isinstance(result, kind):
        raise ValueError(f"Expected what jaxscm.{maker} returns, got {type(result).__name__}.")


@with_default_settings
def eigenvalues(
    convergence: Convergence, *, eta: Numbers | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """The slow eigenvalues of the learned state, and the exponent of ε_g, against η.

    `eta` runs to just past the critical rate by default. `style` goes to the eigenvalues' lines.
    """
    if not isinstance(convergence, Convergence):
        raise ValueError(f"Expected what analysis.convergence returns, got {convergence!r:.60}.")
    critical, optimal = float(convergence.critical_eta), float(convergence.optimal_eta)
    eta = np.linspace(0, 1.06 * critical, 213) if eta is None else as_floats("eta", eta, 1)
    ax = styled_axes(ax, r"$\lambda$", r"$\eta$")
    ax.axhline(0, color="0.8", linewidth=0.8)
    look: dict[str, Any] = {"color": "C0", "linewidth": 1, "label": "eigenvalues"} | style
    for line in ax.plot(eta, convergence.eigenvalues(eta), **look)[1:]:
        line.set_label("_")
    ax.plot(eta, -convergence.decay_rate(eta), "--", color="C1", label=r"exponent of $\epsilon_g$")
    fastest = float(convergence.decay_rate(optimal))
    ax.plot(optimal, -fastest, "o", color="C1", label=rf"optimal $\eta$ = {optimal:.4g}")
    ax.plot(critical, 0, "s", color="C3", label=rf"critical $\eta$ = {critical:.4g}")
    ax.set_ylim(-1.5 * fastest, fastest)
    return with_legend(ax)
