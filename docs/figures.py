"""Draws the pictures of model.md into the working folder: `cd docs && python figures.py`."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from numpy.polynomial.hermite_e import hermeval
from scipy.special import factorial

import jaxscm as scm

ERF = scm.Scenario("erf", "erf", np.eye(2), eta=1.0)


def limit() -> Figure:
    start = scm.State(Q=[[0.3, 0], [0, 0.5]], R=[[0.1, 0], [0, 0.1]])
    alpha = np.linspace(0, 80, 161)
    curve = scm.solve(ERF, start, alpha)
    figure, axes = plt.subplots(1, 3, figsize=(10, 2.9), sharey=True, layout="constrained")
    for ax, dim in zip(axes, (30, 300, 3000), strict=True):
        runs = scm.simulate(ERF, start, alpha, dim=dim, runs=5, space="overlaps")
        ax.plot(alpha, runs.R[:, :, 0, 0].T, color="C0", linewidth=0.8)[0].set_label("real runs")
        ax.plot(alpha, curve.R[:, 0, 0], "k--", label="the equations")
        ax.set(title=f"$d$ = {dim:,}", xlabel=r"$\alpha$")
    axes[0].set_ylabel("$R_{11}$")
    axes[-1].legend(frameon=False)
    return figure


def hermite() -> Figure:
    figure, (shapes, errors) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    z = np.linspace(-3, 3, 201)
    shapes.plot(z, np.maximum(z, 0), "k", linewidth=2, label="ReLU")
    for degree in (1, 2, 6):
        coefficients = scm.hermite_coefficients("relu", degree)
        series = hermeval(z, coefficients / np.sqrt(factorial(np.arange(degree + 1))))
        shapes.plot(z, series, "--", label=f"up to degree {degree}")
    shapes.set(xlabel="$z$", ylabel="$g(z)$")
    shapes.legend(frameon=False)

    covariance = [[1, 0.9], [0.9, 1]]
    degrees = np.arange(1, 25)
    for g, label, colour in (("relu", "ReLU", "k"), ("erf", "erf", "C3"), ("gelu", "GELU", "C4")):
        sums = np.cumsum(0.9 ** np.arange(25) * scm.hermite_coefficients(g, 24) ** 2)
        gaps = np.abs(sums[1:] - scm.i2(g, g, covariance))
        errors.semilogy(degrees, gaps, ".-", color=colour, label=label)
    errors.set(xlabel="highest degree", ylabel=r"error of $I_2$ at $\rho = 0.9$")
    errors.legend(frameon=False)
    return figure


def plateau() -> Figure:
    start = scm.State(Q=[[0.1, 0], [0, 0.2]], R=1e-4 * np.eye(2))
    curve = scm.solve(ERF, start, np.linspace(0, 260, 1041))
    flat = scm.analysis.plateaus(curve).isel(plateau=-1)
    figure, (errors, overlaps, plane) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    scm.plot.learning_curve(curve, ax=errors, color="k")
    scm.plot.teacher_overlaps(curve, ax=overlaps)
    for ax in (errors, overlaps):
        ax.axvspan(flat.start_time, flat.end_time, color="0.92", zorder=0)
    errors.text((flat.start_time + flat.end_time) / 2, 2 * flat.height, "plateau", ha="center")

    for unit, style in enumerate(("-", "--")):
        plane.plot(*curve.R[:, unit].T, style, color=f"C{3 * unit}", label=f"unit {unit + 1}")
    places = {
        "start": (0, 0),
        "plateau": curve.R[np.searchsorted(curve.alpha, 60), 0],
        "$w^*_1$": (1, 0),
        "$w^*_2$": (0, 1),
    }
    for label, place in places.items():
        plane.plot(*place, "ko", markersize=4)
        plane.annotate(label, place, (7, 3), textcoords="offset points")
    plane.set(xlabel="overlap with $w^*_1$", ylabel="overlap with $w^*_2$", aspect="equal")
    plane.set(xlim=(-0.1, 1.2), ylim=(-0.1, 1.2))
    plane.legend(frameon=False)
    return figure


if __name__ == "__main__":
    for draw in (limit, hermite, plateau):
        draw().savefig(f"model-{draw.__name__}.png", dpi=110)
