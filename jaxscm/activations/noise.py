"""The noise of measured points, judged without a fit, and where a fit misses them by more.

The fourth divided difference of five neighbours is blind to a cubic, so what it shows is noise. A
median over many neighbours is blind to a sharp step too, which spoils only a few of them.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view

Points = Float[np.ndarray, " points"]

_NEIGHBOURS = 41
_LONE = 30  # In standard deviations.
_FEWEST_MEANS = 400
_MEDIAN_OVER_STD = 0.6745  # Of the size of a normal number.


class Noise(NamedTuple):
    std: Points  # At each point.
    rounding: float  # Unlike noise, it does not average out.

    @classmethod
    def of(cls, x: Points, y: Points) -> "Noise":
        """x must ascend."""
        from scipy.ndimage import median_filter

        # Stretching x a little parts repeated values, whose difference then shows their noise.
        u = (x - x[0]) / np.ptp(x) + np.linspace(0, 1e-9, len(x))
        sizes = _roughness(u, y) * _persistence(u, y)
        # A local median may be far too low by chance.
        local = np.maximum(median_filter(sizes, _NEIGHBOURS, mode="mirror"), np.median(sizes))
        spare = len(x) - len(local)
        std = np.pad(local, (spare // 2, spare - spare // 2), mode="edge")
        return cls(std, _rounding(y))

    def missed(
        self, residuals: Points, scatters: float, slack: float
    ) -> Bool[np.ndarray, " points"]:
        """The points of each stretch whose mean is off by so many standard errors and `slack`.

        Only the shortest such stretches are given, which say best where the detail is.
        """
        from scipy.ndimage import median_filter

        # Real noise has heavier tails than a normal one, so a lone miss must be large to count.
        typical = median_filter(residuals, 3, mode="mirror")
        residuals = np.where(np.abs(residuals - typical) < _LONE * self.std, typical, residuals)
        sums = np.append(0, np.cumsum(residuals))
        variances = np.append(0, np.cumsum(self.std**2))
        length = 1
        while length <= len(residuals):
            allowed = scatters * np.sqrt(variances[length:] - variances[:-length])
            is_missed = np.abs(sums[length:] - sums[:-length]) > allowed + length * (
                slack + self.rounding
            )
            if is_missed.any():
                counts = np.cumsum(np.pad(is_missed, (length, length - 1)))
                return counts[length:] > counts[:-length]
            length *= 2
        return np.zeros(len(residuals), bool)


def _roughness(u: Points, y: Points) -> Points:
    """Its median is the standard deviation of independent noise."""
    places = sliding_window_view(u, min(len(u), 5))
    gaps = places[:, :, None] - places[:, None, :] + np.eye(places.shape[1])
    weights = 1 / gaps.prod(axis=-1)
    differences = (weights * sliding_window_view(y, places.shape[1])).sum(axis=-1)
    return np.abs(differences) / np.linalg.norm(weights, axis=-1) / _MEDIAN_OVER_STD


def _persistence(u: Points, y: Points) -> float:
    """How much larger the noise is in a long mean, as an instrument's filter makes it.

    Averaging pairs shrinks independent noise by √2, while a smooth curve's roughness grows 16-fold.
    """
    factor = 1.0
    while len(u) >= _FEWEST_MEANS:
        before = np.median(_roughness(u, y))
        u, y = (z[: len(z) // 2 * 2].reshape(-1, 2).mean(axis=1) for z in (u, y))
        after = np.median(_roughness(u, y))
        if not 0 < after < 4 * before:
            break
        factor *= 2**0.5 * after / before
    return max(factor, 1.0)


def _rounding(y: Points) -> float:
    """The last digit, if values repeat as rounded ones do. Differences then show no noise."""
    repeated = np.unique(y[1:][np.diff(y) == 0])
    if len(repeated) < 4:
        return 0.0
    return min(float(np.diff(np.unique(y)).min()), float(np.ptp(y)) / 100)
