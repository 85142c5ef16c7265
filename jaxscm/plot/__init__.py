"""Plots of curves and simulations.

Each function takes one result, a list of them, a batch of curves from `jax.vmap`, or a dict from
labels to results. A simulation is drawn as its runs' mean, in a band of one standard deviation.
Matplotlib is imported on first use, and its global settings are left alone.
"""

from jaxscm.plot.curves import learning_curve, overview, student_overlaps, teacher_overlaps

__all__ = ["learning_curve", "overview", "student_overlaps", "teacher_overlaps"]
