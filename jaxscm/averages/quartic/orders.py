"""Guessing the order of the pair series. Each guess is checked, so a bad one only costs time."""

import math
from collections.abc import Sequence

import numpy as np

from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.inspection import sample
from jaxscm.averages.grids import even_rule
from jaxscm.averages.hermite import projection

# Few rungs, since each is a separate compilation.
_LADDER = (12, 16, 24, 32, 48, 64, 96, 128, 192)
_TOP_WITH_KINKS = 64
_BLIND = 48  # Taken when nothing can be inspected.
_MOST_WORK = 1.1e10  # Quadruples × order³, which allows order 128 up to K + M = 12.


def first_order(
    activations: Sequence[AbstractActivation],
    variance: float | None,
    tolerance: float,
    shape: tuple[int, int],
) -> int:
    """From the series' tail when all four fields are equal, where it converges most slowly."""
    rungs = _rungs(activations, shape[0] ** 2 * sum(shape) ** 2 // 4, _LADDER[-2])
    if len(activations[0].kinks):
        return min(32, rungs[-1])
    terms = None if variance is None else _terms(activations, variance)
    if terms is None:
        return min(_BLIND if tolerance >= 1e-5 else 2 * _BLIND, rungs[-1])
    return next((rung for rung in rungs if terms[rung:].sum() < tolerance / 2), rungs[-1])


def next_order(
    activations: Sequence[AbstractActivation],
    variance: float,
    order: int,
    excess: float,
    shape: tuple[int, int],
) -> int:
    """For an error that is `excess` times too large. Doubling the order gains about 30 times."""
    # The last rung is costly, so it is tried only where it can succeed.
    rungs = _rungs(
        activations, shape[0] ** 2 * sum(shape) ** 2 // 4, _LADDER[-1 if excess < 30 else -2]
    )
    wanted = order * 2 ** math.log(excess, 30) if 1 < excess < math.inf else order + 1
    return max(order, next((rung for rung in rungs if rung >= wanted), rungs[-1]))


def _rungs(activations: Sequence[AbstractActivation], quadruples: int, top: int) -> list[int]:
    top = _TOP_WITH_KINKS if len(activations[0].kinks) else top
    return [n for n in _LADDER if n <= 24 or (n <= top and quadruples * n**3 <= _MOST_WORK)]


def _terms(activations: Sequence[AbstractActivation], variance: float) -> np.ndarray | None:
    """|F_n G_n|, for F = g′² and the worst G = g²."""
    top = 2 * _LADDER[-2]
    x = math.sqrt(variance) * even_rule(top)[0]
    samples = [values for g in activations if (values := sample(g, x)) is not None]
    if len(samples) < len(activations):
        return None
    squares = np.nan_to_num([samples[0][1], *(value for value, _ in samples)]).clip(-1e70, 1e70)
    sizes = np.abs(squares**2 @ projection(top, top).T)
    # Terms that vanish by parity do so only while the fields are equal.
    F, *G = np.maximum(sizes[:, 1:], sizes[:, :-1]) / 2**0.5
    return F * np.max(G, axis=0)
