"""Plots of curves, simulations and sweeps, of activations and schedules, of gradients and modes.

A plot of curves takes one result, a list of them, a batch from `jax.vmap`, a dict from labels to
results, or a sweep. A simulation is drawn as its runs' mean, in a band of one standard deviation.
`Fluctuations` are drawn as their curve in the predicted band, and any runs then get error bars.
Matplotlib is imported on first use, and its global settings are left alone.
"""

from jaxscm.plot.analysis import eigenvalues, functional_derivative, losses, sensitivity
from jaxscm.plot.bifurcations import bifurcation
from jaxscm.plot.curves import (
    biases,
    learning_curve,
    loss_curve,
    overview,
    student_overlaps,
    teacher_overlaps,
)
from jaxscm.plot.functions import activation, schedule
from jaxscm.plot.phases import equilibrium
from jaxscm.plot.sweeps import phase_diagram

__all__ = [
    "activation",
    "biases",
    "bifurcation",
    "eigenvalues",
    "equilibrium",
    "functional_derivative",
    "learning_curve",
    "loss_curve",
    "losses",
    "overview",
    "phase_diagram",
    "schedule",
    "sensitivity",
    "student_overlaps",
    "teacher_overlaps",
]
