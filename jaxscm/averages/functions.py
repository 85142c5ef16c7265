"""The public averages on a single covariance matrix."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxscm._core import inputs
from jaxscm._core.cusps import marked, marks
from jaxscm._core.differentiation import clip_rounding
from jaxscm._core.errors import AccuracyWarning, warn
from jaxscm._core.inputs import Numbers
from jaxscm._core.precision import Scalar, epsilon
from jaxscm._core.settings import with_default_settings
from jaxscm.activations import Activation, Measured
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.custom import ActivationLike, as_activation, as_student
from jaxscm.activations.inspection import missed_bump
from jaxscm.averages import accuracy, cusps
from jaxscm.averages.checked import checked_average
from jaxscm.averages.hermite import expand
from jaxscm.averages.methods import Scheme
from jaxscm.averages.pair import i3_of_pair
from jaxscm.averages.quartic.choice import Method, Sobol, as_method, choose
from jaxscm.averages.refinement import Request

# One set of coefficients is cheap, so it gets a fine grid at once.
_COEFFICIENT_GRID = 1024


@with_default_settings
def hermite_coefficients(
    g: ActivationLike, order: int, variance: ArrayLike = 1.0, *, resolution: int | None = None
) -> Float[Array, " order+1"]:
    """a_n = ⟨g(σz) He_n(z)⟩/√n! for n = 0 … `order`, with z standard normal and σ² = `variance`."""
    g = as_activation(g, "g")
    order = inputs.as_count("order", order, accuracy.MAX_ORDER, least=0)
    variance = inputs.as_array("variance", variance, 0)
    valid = inputs.require_non_negative("variance", variance)
    largest = accuracy.largest_variance(variance)
    grid = accuracy.as_resolution(resolution) or _COEFFICIENT_GRID
    request = Request((g,), order, grid)
    _warn_of_bumps((g,), largest)
    padded = checked_average(_coefficients, (g, variance), request, (variance,), valid)
    return padded[: order + 1]


@with_default_settings
def i2(
    g1: ActivationLike,
    g2: ActivationLike,
    C: Numbers,
    *,
    order: int | None = None,
    resolution: int | None = None,
) -> Scalar:
    """I2 = ⟨g1(z1) g2(z2)⟩ for Gaussian z with the 2 × 2 covariance C.

    `order=N` gives the terms n = 0 … N of the series Σ ρⁿ a_n b_n.

    Example:
        ```python
        import jaxscm as scm

        print(scm.i2("tanh", "relu", [[1, 0.5], [0.5, 2]]))
        ```
    """
    pair = as_activation(g1, "g1"), as_activation(g2, "g2")
    return _on_covariance(_i2, _pair_request(pair, order, resolution), _as_covariance(C, 2))


@with_default_settings
def i3(
    g1: ActivationLike,
    g3: ActivationLike,
    C: Numbers,
    *,
    order: int | None = None,
    resolution: int | None = None,
) -> Scalar:
    """I3 = ⟨g1′(z1) z2 g3(z3)⟩ for Gaussian z with the 3 × 3 covariance C.

    `order=N` gives the terms n = 0 … N − 1 of Eq. (3) in Citton, Richert and Biehl (2024).
    """
    pair = as_student(g1, "g1"), as_activation(g3, "g3")
    return _on_covariance(_i3, _pair_request(pair, order, resolution), _as_covariance(C, 3))


@with_default_settings
def i4(
    g1: ActivationLike,
    g2: ActivationLike,
    g3: ActivationLike,
    g4: ActivationLike,
    C: Numbers,
    *,
    method: Method | str | None = None,
    resolution: int | None = None,
) -> Scalar:
    """I4 = ⟨g1′(z1) g2′(z2) g3(z3) g4(z4)⟩ for Gaussian z with the 4 × 4 covariance C.

    `method` is `ClosedForm` or `PairSeries`; by default the first, where it exists.
    """
    students = as_student(g1, "g1"), as_student(g2, "g2")
    others = as_activation(g3, "g3"), as_activation(g4, "g4")
    if isinstance(method := as_method(method), Sobol):
        raise ValueError("Sobol samples a whole network; for one I4, use PairSeries.")
    chosen = choose(method, students, others, 4)
    resolution = accuracy.as_resolution(resolution)
    request = Request((*students, *others), None, resolution, chosen, may_sample=False)
    return _on_covariance(_i4, request, _as_covariance(C, 4))


def _as_covariance(C: Numbers, size: int) -> Float[Array, "size size"]:
    C = inputs.as_array("C", C, 2)
    if C.shape != (size, size):
        raise ValueError(f"C must be {size} × {size}, got shape {C.shape}.")
    return C


def _pair_request(
    pair: tuple[AbstractActivation, ...], order: int | None, resolution: int | None
) -> Request:
    return Request(pair, accuracy.as_order(order), accuracy.as_resolution(resolution))


def _on_covariance(average: Callable[..., Scalar], request: Request, C: Array) -> Scalar:
    valid, largest = inputs.require_covariance("C", C), accuracy.largest_variance(C)
    _warn_of_bumps(request.activations, largest)
    value = checked_average(average, (*request.activations, C), request, (C,), valid)
    kinds = cusps.OF_ONE_AVERAGE if any(len(g.kinks) for g in request.activations) else []
    return marked(value, marks(kinds, (request.activations, C), may_call_host=True))


def _warn_of_bumps(activations: tuple[AbstractActivation, ...], variance: float | None) -> None:
    for g in activations:
        is_own = isinstance(g, Activation | Measured)
        if is_own and variance is not None and (message := missed_bump(g, variance**0.5)):
            warn(message, AccuracyWarning)


def _coefficients(scheme: Scheme, g: AbstractActivation, variance: Scalar) -> Array:
    std = jnp.sqrt(clip_rounding(variance[None], epsilon() ** 2, jnp.inf))
    values = expand(g, std, scheme.room + 1, scheme.mesh, by_parts=False).values[0]
    return values * (np.arange(scheme.room + 1) <= scheme.order)


def _outer_pair(scheme: Scheme, f: AbstractActivation, g: AbstractActivation, C: Array) -> Any:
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


def _i4(scheme: Scheme, *arguments: Any) -> Scalar:
    *g, C = arguments
    C = (C + C.T) / 2
    slopes = _outer_pair(scheme, g[0], g[1], C[:2, :2]).slopes
    term: Any = scheme.eta_term
    return term.single(g, C, slopes * _outer_pair(scheme, g[2], g[3], C[2:, 2:]).values)
