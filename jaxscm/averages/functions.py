"""The public averages on a single covariance matrix."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxscm._errors import AccuracyWarning, warn
from jaxscm._inputs import (
    Verdict,
    as_array,
    as_count,
    concrete,
    require_covariance,
    require_non_negative,
)
from jaxscm._precision import by_precision
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.conversion import ActivationLike, as_activation, as_student
from jaxscm.averages import accuracy
from jaxscm.averages.hermite import expand
from jaxscm.averages.methods import Scheme, i4_method
from jaxscm.averages.pair import Moments, Scalar, i3_of_pair

Matrix = ArrayLike | Sequence[Sequence[Any]]


def hermite_coefficients(
    g: ActivationLike, order: int, variance: ArrayLike = 1.0, *, resolution: int | None = None
) -> Float[Array, " order+1"]:
    """a_n = ⟨g(σz) He_n(z)⟩/√n! for n = 0 … `order`, with z standard normal and σ² = `variance`."""
    g = as_activation(g, "g")
    order = as_count("order", order, accuracy.MAX_ORDER, least=0)
    variance = as_array("variance", variance, 0)
    valid = require_non_negative("variance", variance)
    largest = accuracy.largest_variance(variance)
    grid = accuracy.as_resolution(resolution) or accuracy.MAX_ORDER
    padded = checked_average(_coefficients, (g, variance), [g], largest, valid, order, grid)
    return padded[: order + 1]


def i2(
    g1: ActivationLike,
    g2: ActivationLike,
    C: Matrix,
    *,
    order: int | None = None,
    resolution: int | None = None,
) -> Scalar:
    """I2 = ⟨g1(z1) g2(z2)⟩ for Gaussian z with the 2 × 2 covariance C.

    `order=N` gives the terms n = 0 … N of the series Σ ρⁿ a_n b_n.
    """
    pair = as_activation(g1, "g1"), as_activation(g2, "g2")
    return _on_covariance(_i2, pair, _as_covariance(C, 2), order, resolution)


def i3(
    g1: ActivationLike,
    g3: ActivationLike,
    C: Matrix,
    *,
    order: int | None = None,
    resolution: int | None = None,
) -> Scalar:
    """I3 = ⟨g1′(z1) z2 g3(z3)⟩ for Gaussian z with the 3 × 3 covariance C.

    `order=N` gives the terms n = 0 … N − 1 of Eq. (3) in Citton, Richert and Biehl (2024).
    """
    pair = as_student(g1, "g1"), as_activation(g3, "g3")
    return _on_covariance(_i3, pair, _as_covariance(C, 3), order, resolution)


def i4(
    g1: ActivationLike, g2: ActivationLike, g3: ActivationLike, g4: ActivationLike, C: Matrix
) -> Scalar:
    """I4 = ⟨g1′(z1) g2′(z2) g3(z3) g4(z4)⟩ for Gaussian z with the 4 × 4 covariance C. erf only."""
    method = i4_method(*map(as_activation, (g1, g2, g3, g4)))
    if method is None:
        raise ValueError("I4 is available only for erf; pass 'erf' for all four activations.")
    C = _as_covariance(C, 4)
    return _unless_invalid(method((C + C.T) / 2, 0, 1)[2, 3], require_covariance("C", C))


def checked_average(
    average: Callable[..., Any],
    arguments: tuple[Any, ...],
    activations: Sequence[AbstractActivation],
    largest: float | None,
    valid: Verdict,
    order: int | None,
    resolution: int | None,
) -> Any:
    """`average(scheme, *arguments)`, refined until a finer scheme agrees, or else flagged."""
    promised = accuracy.promised_accuracy(activations[0], activations[-1])
    exact = order is None and accuracy.is_exact(activations)

    # Refining one average is cheap, so aim well below the promise.
    aim = promised * by_precision(float64=1e-3, float32=1e-1)

    def attempt(rung: int) -> accuracy.Attempt[tuple[Any, Array]]:
        value, error = _with_error(average, Scheme.of(rung, order), exact, arguments)
        if resolution is not None or (seen := concrete(error)) is None or seen <= aim:
            return accuracy.Attempt((value, error))
        return accuracy.Attempt((value, error), float(seen), rung)

    first = resolution or accuracy.first_resolution(activations, largest, order)
    (value, error), _ = accuracy.refine(attempt, first, activations)
    if (seen := concrete(error)) is None and not exact:
        message = "The average has lost accuracy: declare any kinks, or raise `resolution`."
        value = eqx.error_if(value, valid & ~(error <= promised), message)
    elif seen is not None and not seen <= promised:
        cause = accuracy.likely_cause(activations, largest or np.nan)
        warn(f"The average may be off by {seen:.1e}. {cause}", AccuracyWarning)
    return _unless_invalid(value, valid)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _with_error(
    average: Callable[..., Any], scheme: Scheme, exact: bool, arguments: tuple[Any, ...]
) -> tuple[Any, Scalar]:
    value = average(scheme, *arguments)
    if exact:
        return value, jnp.zeros(())
    finer = average(scheme.finer(), *jax.lax.stop_gradient(arguments))
    gaps = jax.tree.map(lambda x, y: jnp.abs(x - y).max(), jax.lax.stop_gradient(value), finer)
    return value, accuracy.SAFETY * jnp.max(jnp.array(jax.tree.leaves(gaps)))


def _unless_invalid(value: Any, valid: Verdict) -> Any:
    if valid is True:
        return value
    message = "Bad input: NaN, a negative rate or variance, or overlaps that no real vectors have."
    return eqx.error_if(value, ~jnp.asarray(valid), message)


def _as_covariance(C: Matrix, size: int) -> Float[Array, "size size"]:
    C = as_array("C", C, 2)
    if C.shape != (size, size):
        raise ValueError(f"C must be {size} × {size}, got shape {C.shape}.")
    return C


def _on_covariance(
    average: Callable[..., Scalar],
    pair: tuple[AbstractActivation, AbstractActivation],
    C: Array,
    order: int | None,
    resolution: int | None,
) -> Scalar:
    valid = require_covariance("C", C)
    order, resolution = accuracy.as_order(order), accuracy.as_resolution(resolution)
    largest = accuracy.largest_variance(C)
    return checked_average(average, (*pair, C), pair, largest, valid, order, resolution)


def _coefficients(scheme: Scheme, g: AbstractActivation, variance: Scalar) -> Array:
    values = expand(g, variance[None], scheme.room + 1, scheme.resolution, by_parts=False).values[0]
    return values * (np.arange(scheme.room + 1) <= scheme.order)


def _outer_pair(scheme: Scheme, f: AbstractActivation, g: AbstractActivation, C: Array) -> Moments:
    """The moments of the first and the last field."""
    method = scheme.method(f, g)
    prepared = method.prepare(f, C[0, :1]), method.prepare(g, C[-1, -1:])
    x, y = jax.tree.map(lambda units: units[0], prepared)
    return method.moments(f, g, x, y, C[0, -1])


def _i2(scheme: Scheme, f: AbstractActivation, g: AbstractActivation, C: Array) -> Scalar:
    return _outer_pair(scheme, f, g, (C + C.T) / 2).values


def _i3(scheme: Scheme, f: AbstractActivation, g: AbstractActivation, C: Array) -> Scalar:
    C = (C + C.T) / 2
    return i3_of_pair(_outer_pair(scheme, f, g, C), C[0, 1], C[1, 2])
