"""The figures of Saad and Solla (1995), and figures for what its text claims."""

from typing import TYPE_CHECKING, Any

import numpy as np

import jaxscm
from jaxscm import analysis, saad_solla
from jaxscm.cli.figures import panels
from jaxscm.plot.axes import styled_axes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ANNEALING_EXPONENTS = np.linspace(0.05, 1, 20)


def erf(M: int = 1, **options: Any) -> jaxscm.Scenario:
    return jaxscm.Scenario("erf", "erf", jaxscm.isotropic_teacher(M), **options)


def figure_1() -> "Figure":
    """Three units learn three, from overlaps of 1e-12."""
    figure, ((a, b), (c, d)) = panels(2, rows=2)
    figure.set_figwidth(9)
    start, alpha = jaxscm.saad_solla_start(3, 3, key=0), np.linspace(0, 8000, 1601)
    rates = 0.1, 0.3, 0.5, 0.7
    curves = {rf"$\eta$ = {eta}": jaxscm.solve(erf(3, eta=eta), start, alpha) for eta in rates}
    slowest = next(iter(curves.values()))
    jaxscm.plot.student_overlaps(slowest, ax=a)
    jaxscm.plot.teacher_overlaps(slowest, ax=b)
    for ax, shown in ((c, slowest), (d, curves)):
        jaxscm.plot.learning_curve(shown, ax=ax, log=False).set_ylim(0, 0.08)
        ax.axhline(saad_solla.plateau_error(3), color="0.5", linestyle=":", label="Eq. 7")
        ax.legend(frameon=False)
    _letter(a, b, c, d)
    return figure


def figure_2() -> "Figure":
    """The two largest eigenvalues of the learned state, for K = M = 3."""
    figure, ax = panels(1)
    figure.set_size_inches(5.4, 4)
    modes = analysis.convergence(erf(3), symmetric=True)
    jaxscm.plot.eigenvalues(modes, ax=ax)
    crossover = float(modes.crossover_eta)
    label = rf"$\lambda_1 = 2\lambda_2$ at $\eta$ = {crossover:.4g}"
    ax.plot(crossover, -modes.decay_rate(crossover), "^", color="C2", label=label)
    ax.legend(frameon=False, loc="upper left")
    return figure


def asymptote_shift(K: int, M: int, eta: float) -> float:
    """How far a finite η lifts the final ε_g."""
    ends = (analysis.asymptote(erf(eta=eta, small_eta=small), K, M) for small in (True, False))
    return float(np.diff([end.eps_g for end in ends])[0])


def asymptotes() -> "Figure":
    """The final error for K < M, against Eq. 12, and its shift with η."""
    figure, (a, b) = panels(2)
    styled_axes(a, r"$\epsilon_g^* / L$", "$K$").set_xscale("log")
    styled_axes(b, r"$(\epsilon_g^*(\eta) - \epsilon_g^*) / L$, for $K$ = 10", r"$\eta$")
    widths, rates = np.unique(np.geomspace(4, 1000, 16).astype(int)), np.linspace(0.01, 0.3, 15)
    for L, marker in zip((1, 2, 3), "os^", strict=True):
        look = {
            "marker": marker,
            "markersize": 4,
            "fillstyle": "none",
            "label": f"$L = M - K$ = {L}",
        }
        errors = [analysis.asymptote(erf(small_eta=True), K, K + L).eps_g / L for K in widths]
        a.plot(widths, errors, linestyle="", **look)
        b.plot(rates, [asymptote_shift(10, 10 + L, eta) / L for eta in rates], **look)
    a.plot(widths, [saad_solla.asymptote_error(K, K + 1) for K in widths], "k", label="Eq. 12")
    a.legend(frameon=False)
    a.margins(x=0.03)
    _letter(a, b)
    return figure


def annealed_excess(alpha: np.ndarray) -> np.ndarray:
    """ε_g − ε_g* for each exponent z, with K = 3, M = 4 and η = 0.5/(1 + α)^z.

    Each run begins where the constant rate has settled.
    """
    problem = erf(4, eta=0.5)
    best = analysis.asymptote(problem.replace(small_eta=True), 3).eps_g
    start = analysis.asymptote(problem, 3).state
    annealed = problem.replace(eta=jaxscm.schedules.power_law(0.5))
    table = jaxscm.sweep(annealed, start, alpha, {"eta.z": ANNEALING_EXPONENTS}, throw=True)
    return table.eps_g.values - float(best)


def annealing() -> "Figure":
    """Which exponent z of η = η0/(α − α0)^z is the fastest depends on how long one waits."""
    figure, (a, b) = panels(2)
    alpha, exponents = np.geomspace(1, 1e5, 51), ANNEALING_EXPONENTS
    excess = annealed_excess(alpha)
    styled_axes(a, r"$\epsilon_g - \epsilon_g^*$", r"$\alpha - \alpha_0$")
    for z, errors in zip(exponents[4::5], excess[4::5], strict=True):
        a.loglog(alpha, errors, label=f"$z$ = {z:g}")
    styled_axes(b, r"$\epsilon_g - \epsilon_g^*$", "$z$")
    for n, shade in zip((20, 30, 40, 50), ("0.7", "0.5", "0.3", "0"), strict=True):
        label = rf"$\alpha - \alpha_0 = 10^{np.log10(alpha[n]):.0f}$"
        b.semilogy(exponents, excess[:, n], color=shade, label=label)
        b.plot(exponents[excess[:, n].argmin()], excess[:, n].min(), "o", color=shade)
    for ax in (a, b):
        ax.legend(frameon=False, loc="lower left", fontsize="small")
    _letter(a, b)
    return figure


def graded_curve() -> jaxscm.Curve:
    problem = erf(eta=0.1).replace(T=jaxscm.graded_teacher(3))
    return jaxscm.solve(problem, jaxscm.saad_solla_start(3, 3, key=0), np.linspace(0, 2500, 1601))


def graded_teacher() -> "Figure":
    """With T_nn = n, the units leave the plateau one after another."""
    figure, (a, b) = panels(2)
    figure.set_figwidth(9)
    curve = graded_curve()
    jaxscm.plot.teacher_overlaps(curve, ax=a)
    jaxscm.plot.learning_curve(curve, ax=b, log=False, color="k").set_ylim(0, 0.1)
    units = analysis.specialization(curve).sortby("time")
    for time, n in zip(units.time.values, units.teacher_unit.values.astype(int), strict=True):
        label = f"$T_{{nn}}$ = {n + 1} is taken"
        b.axvline(time, color=f"C{n}", linestyle=(":", "--", "-.")[n], label=label)
    b.legend(frameon=False)
    _letter(a, b)
    return figure


def _letter(*axes: Any) -> None:
    for ax, letter in zip(axes, "abcd", strict=False):
        ax.set_title(f"({letter})", loc="left", x=-0.14)
