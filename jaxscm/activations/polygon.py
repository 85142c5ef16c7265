"""A smooth curve with knots where its detail is: a polygon whose corners are rounded.

A polygon is a straight line plus a ramp max(x − x_k, 0) at each knot, times its change of slope.
Each ramp is blurred here by a Gaussian as wide as the gaps beside its knot. So the curve has no
kink in any derivative, is straight far from its knots, and is linear in the polygon's heights.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import ndtr

from jaxscm._core.precision import full_dot

Knots = Float[np.ndarray, " knots"]

MAX_KNOTS = 1025
_SPARE = 3  # Knots beyond each end of the table.
_FIRST_PIECES = 16
_SAMPLES = 4  # In each piece.
_SHORTEST = 2.0**-24


def rounded(knots: Knots, heights: Float[Array, " knots"], x: Array) -> Array:
    slopes = jnp.diff(heights) / np.diff(knots)
    line = heights[0] + slopes[0] * (x - knots[0])
    return line + full_dot(_ramps(jnp, knots, x), jnp.diff(slopes))


def _ramps(xp: ModuleType, knots: Knots, x: Any) -> Any:
    """One for each knot but the outer two, along a last axis."""
    widths = (knots[2:] - knots[:-2]) / 2
    z = (x[..., None] - knots[1:-1]) / widths
    below = ndtr(z) if xp is np else (1 + jax.lax.erf(z / 2**0.5)) / 2
    return widths * (z * below + xp.exp(-z * z / 2) / (2 * np.pi) ** 0.5)


def following(
    curve: Callable[[np.ndarray], np.ndarray], checks: np.ndarray, tolerance: np.ndarray
) -> tuple[Knots, Knots] | None:
    """Knots and heights for a curve that bends only from 0 to 1. None if it takes too many.

    Each piece is halved until it is within the `tolerance`, which is given at the `checks`.
    """
    inner = np.linspace(0, 1, _FIRST_PIECES + 1)
    while len(inner) + 2 * _SPARE <= MAX_KNOTS:
        gaps = np.diff(inner)
        steps = np.arange(1, _SPARE + 1)
        knots = np.concatenate([-gaps[0] * steps[::-1], inner, 1 + gaps[-1] * steps])
        heights = _least_squares(knots, curve)
        u = np.union1d(_samples(inner), checks)
        blocks = np.array_split(u, len(u) // 4096 + 1)
        errors = np.concatenate([_basis(knots, x) @ heights - curve(x) for x in blocks])
        excess = np.abs(errors) / np.interp(u, checks, tolerance)
        if excess.max() <= 1:
            return knots, heights
        # A large miss spreads to its neighbours, so only the worst pieces are halved.
        worst = u[excess > max(1, excess.max() / 5)]
        pieces = np.unique(np.searchsorted(inner[1:-1], worst))
        if gaps[pieces].min() < _SHORTEST:
            return None
        inner = _graded(np.union1d(inner, inner[pieces] + gaps[pieces] / 2))
    return None


def _samples(knots: Knots) -> np.ndarray:
    places = np.arange(_SAMPLES * (len(knots) - 1) + 1) / _SAMPLES
    return np.interp(places, np.arange(len(knots)), knots)


def _basis(knots: Knots, x: np.ndarray) -> Float[np.ndarray, "points knots"]:
    """What each height adds to `rounded`."""
    ramps = np.column_stack([x - knots[0], _ramps(np, knots, x), 0 * x])
    rises = -np.diff(ramps) / np.diff(knots)  # Each goes from 0 to 1 across one piece.
    return -np.diff(np.column_stack([1 + 0 * x, rises, 0 * x]))


def _least_squares(knots: Knots, curve: Callable[[np.ndarray], np.ndarray]) -> Knots:
    """The outer two heights on each side are the curve's own, so its straight ends are exact."""
    u = _samples(knots)
    basis = _basis(knots, u)
    heights = curve(knots)
    heights[2:-2] += np.linalg.lstsq(basis[:, 2:-2], curve(u) - basis @ heights)[0]
    return heights


def _graded(knots: Knots) -> Knots:
    """Halves each piece that is over twice as long as one of its two nearest on either side."""
    while True:
        gaps = np.diff(knots)
        nearby = np.lib.stride_tricks.sliding_window_view(np.pad(gaps, 2, "edge"), 5)
        is_long = gaps > 2.5 * nearby.min(axis=1)
        if not is_long.any():
            return knots
        knots = np.union1d(knots, (knots[:-1] + gaps / 2)[is_long])
