"""Choosing the resolution of the averages, and saying so when none is enough."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxscm._inputs import as_count, concrete
from jaxscm._precision import by_precision, dtype
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.inspection import sample, undeclared_kink
from jaxscm.averages.grids import even_rule
from jaxscm.averages.hermite import projection
from jaxscm.averages.methods import Scheme
from jaxscm.averages.quadrature import SplitQuadrature
from jaxscm.averages.series import Series

Result = TypeVar("Result")

# Few rungs, since each is a separate compilation.
LADDER = (32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)
MAX_RESOLUTION = 4096
MAX_ORDER = 1024
# Taken when nothing can be inspected, and the least that split quadrature starts from.
_BLIND = 128
# Doubling a series that converges like N^(-1/2), the slowest case, shows only 29% of its error.
SAFETY = 4


def as_order(order: Any) -> int | None:
    return None if order is None else as_count("order", order, MAX_ORDER)


def as_resolution(resolution: Any) -> int | None:
    return None if resolution is None else as_count("resolution", resolution, MAX_RESOLUTION, 16)


def _methods(activations: Sequence[AbstractActivation]) -> set[type]:
    pairs = itertools.combinations_with_replacement(activations, 2)
    return {type(Scheme(_BLIND).method(f, g)) for f, g in pairs}


def is_exact(activations: Sequence[AbstractActivation]) -> bool:
    return not _methods(activations) & {Series, SplitQuadrature}


def promised_accuracy(f: AbstractActivation, g: AbstractActivation) -> float:
    """The absolute error that a result may have without a warning."""
    both_kinked = isinstance(Scheme(_BLIND).method(f, g), SplitQuadrature)
    return by_precision(float64=1e-4 if both_kinked else 1e-6, float32=1e-2)


def largest_variance(*covariances: Any) -> float | None:
    """None if any of them is traced."""
    known = [value for value in map(concrete, covariances) if value is not None]
    return float(max(value.max() for value in known)) if len(known) == len(covariances) else None


def first_resolution(
    activations: Sequence[AbstractActivation], variance: float | None, order: int | None
) -> int:
    """A guess that usually needs no second try. `variance` is the largest, or None if traced."""
    methods = _methods(activations)
    least = _BLIND if order is not None or SplitQuadrature in methods else LADDER[0]
    least = max(least, next(rung for rung in LADDER if rung >= (order or 0)))
    if Series not in methods and order is None:
        return least
    leaves, structure = jax.tree.flatten(tuple(activations))
    values = [concrete(leaf) for leaf in leaves]
    if variance is None or any(value is None for value in values):
        return max(least, _BLIND)
    # Rounding the variance up makes repeated calls a cache hit.
    variance = 2 ** (math.ceil(4 * math.log2(max(variance, 0.25))) / 4)
    key = tuple((x.tobytes(), x.dtype, x.shape) for x in values if x is not None)
    return max(least, _terms_needed(structure, key, variance, dtype()))


@functools.lru_cache(maxsize=256)
def _terms_needed(structure: Any, leaves: tuple[Any, ...], variance: float, _dtype: Any) -> int:
    """The first rung at which the tail Σ n |a_n b_n| of every series in use is negligible."""
    activations = structure.unflatten(np.frombuffer(x, t).reshape(shape) for x, t, shape in leaves)
    top = LADDER[-1]
    x = math.sqrt(variance) * even_rule(top)[0]
    sizes = []
    for g in activations:
        samples = sample(g, x)
        assert samples is not None
        sizes.append(
            np.abs(projection(top + 1, top) @ np.nan_to_num(samples[0], posinf=0, neginf=0))
        )
    terms = np.zeros(top + 1)
    for (f, a), (g, b) in itertools.combinations_with_replacement(
        zip(activations, sizes, strict=True), 2
    ):
        if isinstance(Scheme(top).method(f, g), Series):
            terms = np.maximum(terms, np.arange(top + 1) * a * b)
    negligible = by_precision(float64=1e-9, float32=1e-5)
    return next(rung for rung in LADDER if rung == top or terms[rung:].sum() < negligible)


def refine(attempt: Callable[[int], tuple[Result, int | None]], resolution: int) -> Result:
    """Climb the ladder until an attempt asks for no more, or the ladder ends.

    `attempt(resolution)` returns its result, and None or the resolution it guesses it needs.
    """
    while True:
        result, wanted = attempt(resolution)
        if wanted is None or resolution >= LADDER[-1]:
            return result
        wanted = min(max(wanted, 2 * resolution), LADDER[-1])
        resolution = next(rung for rung in LADDER if rung >= wanted)


def likely_cause(activations: Sequence[AbstractActivation], variance: float) -> str:
    """Why the averages converge badly, and the remedy."""
    for g in activations:
        if (x := undeclared_kink(g)) is not None:
            return (
                f"{g.name!r} seems to have a kink near x = {x:g}: declare it with "
                "Activation(fn, kinks=[...])."
            )
    return (
        f"Squared norms reach {variance:.3g}: use smaller norms or a gentler activation, or raise "
        f"`resolution` (at most {MAX_RESOLUTION})."
    )
