"""ln ε_g of a real run without its wiggles, each of which would count as a change."""

import itertools
import math

import numpy as np
from jaxtyping import Float

Series = Float[np.ndarray, " time"]


def noise_level(height: Series, dim: int) -> float:
    """The standard deviation of the wiggles."""
    from scipy.stats import median_abs_deviation

    between_times = median_abs_deviation(np.diff(height, 2), scale="normal") / math.sqrt(6)
    # Close times hide the slow wiggles. They are about those of a sum of d squares.
    return math.hypot(between_times, math.sqrt(2 / dim))


def denoised(alpha: Series, height: Series, least_turn: float) -> Series:
    """The closest curve that turns only where this one does by `least_turn`.

    Unlike a moving average, it does not round the sharp end of a plateau.
    """
    from scipy.signal import find_peaks

    turns = [find_peaks(sign * height, prominence=least_turn)[0] for sign in (1, -1)]
    ends = np.unique([0, *turns[0], *turns[1], len(height)])
    pieces = [_monotone(alpha[a:b], height[a:b]) for a, b in itertools.pairwise(ends)]
    return np.interp(alpha, *np.hstack(pieces))


def _monotone(alpha: Series, height: Series) -> Float[np.ndarray, "2 steps"]:
    """The middle and the height of each step of the closest monotone staircase."""
    from scipy.optimize import isotonic_regression

    fits = [isotonic_regression(height, increasing=rises) for rises in (False, True)]
    best = min(fits, key=lambda fit: np.sum((fit.x - height) ** 2))
    firsts = best.blocks[:-1]
    return np.stack([np.add.reduceat(alpha, firsts) / best.weights, best.x[firsts]])
