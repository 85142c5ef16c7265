"""Cubic splines through noisy points, over the interval from 0 to 1. SciPy fits them."""

import math
from typing import Any

import numpy as np

from jaxscm.activations.noise import Noise, Points

Cubic = Any  # A spline of SciPy's: `cubic(u)` gives its values, and `cubic(u, 1)` its slopes.

_BINS = 500  # Points that lie closer than this part of the table's width are averaged.
_MOST_PIECES = 2000


def evenly_smoothed(x: Points, y: Points, length: float | None) -> Cubic:
    """Equally stiff throughout, over a `length` in x or else by generalised cross-validation.

    See Craven and Wahba (1978).
    """
    from scipy.interpolate import CubicSpline, PPoly, make_smoothing_spline

    u = (x - x[0]) / np.ptp(x)
    count = _BINS if length is None else max(_BINS, np.ptp(x) / max(length, 1e-12 * np.ptp(x)))
    _, bins, counts = np.unique(np.round(u * count), return_inverse=True, return_counts=True)
    places, means = (np.bincount(bins, z) / counts for z in (u, y))
    if len(places) < 4:
        raise ValueError("Nearly all values of x lie close together; leave out the far ones.")
    if len(places) == 4 or length == 0:
        return CubicSpline(places, means, bc_type="natural")
    # SciPy seeks the stiffness between 0 and the number of points, which suits this scale.
    scale = len(places) ** 0.75
    stiffness = None if length is None else len(places) * (length / np.ptp(x)) ** 4 * scale**3
    fit = make_smoothing_spline(scale * places, means, counts / counts.mean(), stiffness)
    return PPoly.from_spline(fit.construct_fast(fit.t / scale, fit.c, fit.k))


def within_the_noise(u: Points, y: Points, noise: Noise, slack: float) -> Cubic | None:
    """By least squares, halving each piece that misses its points. None if that takes too many."""
    from scipy.interpolate import make_lsq_spline

    # With these knots it would pass through every point, so any of them give a regular problem.
    possible = np.unique(u)[2:-2]
    taken = np.zeros(len(possible), bool)
    scatters = math.sqrt(2 * math.log(len(u))) + 0.5  # Just past the largest that chance brings.
    weights = 1 / (noise.std + noise.rounding + slack)
    while taken.sum() <= _MOST_PIECES:
        knots = np.concatenate([np.repeat(u[0], 4), possible[taken], np.repeat(u[-1], 4)])
        cubic = make_lsq_spline(u, y, knots, w=weights)
        missed = noise.missed(y - cubic(u), scatters, slack)
        if not missed.any() or taken.all():
            return cubic
        edges = np.concatenate([[-1], np.flatnonzero(taken), [len(possible)]])
        pieces = np.unique(np.searchsorted(possible[taken], u[missed], "right"))
        wide = pieces[edges[pieces + 1] - edges[pieces] > 1]
        if len(wide):
            taken[(edges[wide] + edges[wide + 1]) // 2] = True
            continue
        # Those pieces are as short as they can be, so their neighbours are in the way.
        free = np.flatnonzero(~taken)
        nearest = free[np.abs(free - edges[pieces, None]).argmin(axis=1)]
        if np.abs(nearest - edges[pieces]).min() > math.log2(len(u)):
            return cubic  # What is left is the scatter among repeated values of x.
        taken[nearest] = True
    return None
