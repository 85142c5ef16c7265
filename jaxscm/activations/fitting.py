"""`from_table`: fitting an activation to measurements, such as a device's transfer curve.

Learning depends on the slope, and a curve through noisy points has far too steep a one. So the
points are first smoothed by a cubic spline. That has a kink at every knot, so it is then redrawn as
a curve that has none. Both steps begin with even spacing, which is cheapest to evaluate. If that
misses the points by more than their noise, they place their knots where the detail is.
"""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxscm._core.errors import AccuracyWarning, warn
from jaxscm._core.filenames import PathLike, as_path
from jaxscm._core.inputs import Numbers, as_floats
from jaxscm._core.settings import with_default_settings
from jaxscm.activations import polygon
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.families import MAX_KNOTS, Spline
from jaxscm.activations.inspection import narrow_bump, sample
from jaxscm.activations.measured import SPARE, Measured, as_points, as_tails
from jaxscm.activations.noise import Noise, Points
from jaxscm.activations.points import read_points
from jaxscm.activations.smoothing import Cubic, evenly_smoothed, within_the_noise

_EVEN_KNOTS = 17, 25, 33, 49, 65, 89, MAX_KNOTS - 2 * SPARE
_CORNER = 20  # A sharp corner slows every run, so a rounded one may miss by so much more.
_SCATTERS = 6  # Noise alone does not put a mean so many standard errors off.


@with_default_settings
def from_table(
    x: Numbers | PathLike,
    y: Numbers | None = None,
    *,
    tails: str = "flat",
    smoothing: float | None = None,
    columns: Sequence[int | str] | None = None,
    name: str | None = None,
) -> Measured:
    """A smooth activation that is fitted to 4 to 100,000 noisy points, in any order.

    Args:
        x, y: the arguments and the values; or as `x` alone, the path of a CSV file. Points that
            a NumPy mask hides are left out.
        tails: beyond the table, "flat" keeps the last value and "linear" the last slope.
        smoothing: the length in x over which points are averaged, or 0 to pass through them all.
            By default the fit follows the points as closely as their noise allows.
        columns: the file's columns for x and y, by name or counted from 0, if it has more than two.
        name: its label in plots and files; by default the file's.

    Example:
        ```python
        import numpy as np

        import jaxscm as scm

        x = np.linspace(-4, 4, 200)
        device = scm.activations.from_table(x, np.tanh(x) + np.random.normal(0, 0.01, 200))
        print(device, device.residual)
        ```
    """
    tails = as_tails(tails)
    if isinstance(x, str | os.PathLike) and y is None:
        name = name or as_path(x).stem
        x, y = read_points(as_path(x), columns)
    elif y is None or columns is not None:
        raise ValueError("from_table takes x and y, or the path of a file and any columns.")
    if smoothing is not None:
        smoothing = float(as_floats("smoothing", smoothing, 0))
        if smoothing < 0:
            raise ValueError(f"smoothing is a length in x, so 0 or more, got {smoothing:g}.")
    x, y = as_points(*_unmasked(x, y))
    return _fitted(x, y, smoothing, tails, name or "measured")


def _unmasked(x: Any, y: Any) -> tuple[Any, Any]:
    if not (np.ma.is_masked(x) or np.ma.is_masked(y)) or np.shape(x) != np.shape(y):
        return x, y
    kept = ~(np.ma.getmaskarray(x) | np.ma.getmaskarray(y))
    return np.asarray(x)[kept], np.asarray(y)[kept]


def _fitted(x: Points, y: Points, smoothing: float | None, tails: str, name: str) -> Measured:
    """With knots of even spacing if those are close enough to the points, or to `smoothing`."""
    u = (x - x[0]) / np.ptp(x)
    cubic = evenly_smoothed(x, y, smoothing)
    residuals = y - cubic(u)
    exact = _as_good_as_exact(x, y)
    values = _on_even_knots(cubic, np.std(residuals) / 20 + 2e-5 * np.ptp(y))
    even = _values_of(Measured(values, x, y, "linear"), x)
    judged = _without_copies(x, y, ~_strays(name, x, y, residuals))
    if smoothing is None:
        noise = Noise.of(x[judged], y[judged])
        scatter = np.interp(u, u[judged], noise.std) + noise.rounding
        is_close = not noise.missed((y - even)[judged], _SCATTERS, exact).any()
        cubic = cubic if is_close else within_the_noise(u[judged], y[judged], noise, exact / 10)
    else:
        scatter = np.full(len(x), np.median(np.abs(residuals)))
        is_close = bool(np.all(np.abs(even - cubic(u)) <= scatter + exact))

    knots = None
    if not is_close:
        found = None if cubic is None else _on_placed_knots(cubic, u, (scatter + exact) / 4)
        if found is None:
            raise ValueError(
                f"The points of {name!r} hold more detail than {polygon.MAX_KNOTS:,} knots can "
                f"follow. If that is noise, set `smoothing` to a length in x, such as "
                f"{max(np.ptp(x) / 100, 4 * (smoothing or 0)):.2g}; or else give a narrower range."
            )
        places, values = found
        knots = x[0] + np.ptp(x) * places
    fit = Measured(values, x, y, tails, name, knots)
    if tails == "flat":
        fit = _with_sharp_corners(fit, cubic, 3 * scatter[[0, -1]] + _CORNER * exact)
    if knots is not None and (message := narrow_bump(fit, 1.0)):
        warn(message, AccuracyWarning)
    return fit


def _without_copies(x: Points, y: Points, kept: np.ndarray) -> Int[np.ndarray, " judged"]:
    """The points by which noise is judged, by ascending x.

    A row that is listed twice would pass for a point without noise. So would other repeats of one
    x while they are sorted by y, so those are shuffled.
    """
    is_new = np.append(True, (np.diff(x) != 0) | (np.diff(y) != 0))
    order = np.lexsort((np.random.default_rng(0).random(len(x)), x))
    return order[(kept & is_new)[order]]


def _as_good_as_exact(x: Points, y: Points) -> float:
    """A miss that does not count. Far values may dwarf those that a field of order one sees."""
    near = y[np.abs(x) <= 5]
    height = max(np.ptp(near) if len(near) > 1 else 0, np.ptp(y) / 100)
    return 1e-4 * (height or 1.0) + 1e-12 * np.abs(y).max()


def _continued(cubic: Cubic, u: np.ndarray) -> np.ndarray:
    """Straight on beyond the table."""
    inside = u.clip(0, 1)
    return cubic(inside) + (u - inside) * cubic(inside, 1)


def _on_even_knots(cubic: Cubic, tolerance: float) -> np.ndarray:
    """The fewest values of a `Spline` that follow it, or else the most."""
    for count in _EVEN_KNOTS:
        u = np.arange(-SPARE, count + SPARE) / (count - 1)
        values = _continued(cubic, u)
        inside = u.clip(0, 1)
        between = (inside[1:] + inside[:-1]) / 2
        drawn = Spline(values, span=np.ptp(u) / 2)
        if np.std(_values_of(drawn, between - 0.5) - cubic(between)) <= tolerance:
            break
    return values


def _on_placed_knots(
    cubic: Cubic, u: Points, tolerance: Points
) -> tuple[np.ndarray, np.ndarray] | None:
    return polygon.following(lambda u: _continued(cubic, u), u, tolerance)


def _with_sharp_corners(fit: Measured, cubic: Cubic, allowed: np.ndarray) -> Measured:
    """Rounding the corner to a flat tail cuts ln 2 times its width off the table's end."""
    slopes = np.abs(cubic([0, 1], 1)) / np.ptp(fit.x)
    sharp = fit.x[[0, -1]][math.log(2) * fit._corner * slopes > allowed]
    return Measured(fit.values, fit.x, fit.y, "flat", fit.name, fit._placed, sharp.tolist())


def _values_of(g: AbstractActivation, x: np.ndarray) -> np.ndarray:
    samples = sample(g, x)
    assert samples is not None
    return samples[0]


def _strays(name: str, x: Points, y: Points, residuals: Points) -> Bool[np.ndarray, " points"]:
    """Such as typing errors. They are far off the fit, and unlike a step, off both neighbours."""
    from scipy.ndimage import median_filter

    sizes = np.abs(residuals)
    is_far = sizes > max(12 * np.median(sizes), 0.05 * np.ptp(y))
    is_stray = is_far & (np.abs(y - median_filter(y, 3, mode="mirror")) > sizes / 2)
    if is_stray.any():
        worst = np.argmax(sizes * is_stray)
        warn(
            f"The point of {name!r} at x = {x[worst]:g} is {sizes[worst]:.2g} off the fit, far "
            "more than the others; check it.",
            UserWarning,
        )
    return is_stray & (len(np.unique(x[~is_stray])) >= 4)
