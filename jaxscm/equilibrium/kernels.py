"""The averages of two units of norm 1, as functions of their overlap ρ alone.

F(ρ) = ⟨f(x) g(y)⟩ has the derivative F′ = ⟨f′(x) g′(y)⟩ (Price 1958). That is sampled once, and
kept as a Chebyshev series in θ = arcsin ρ, in which even ReLU's is smooth. Everything that follows
sees only the coefficients, so one compiled program serves all activations, and the derivatives by
an activation's parameters pass through the samples.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial.chebyshev import chebpts1, chebvander
from scipy.special import roots_legendre

from jaxscm._core.errors import AccuracyWarning, warn
from jaxscm._core.inputs import Verdict, concrete
from jaxscm._core.precision import Scalar, by_precision, epsilon, full_dot
from jaxscm.activations.base import AbstractActivation
from jaxscm.averages import Request, Scheme
from jaxscm.averages.accuracy import as_resolution
from jaxscm.averages.checked import checked_average
from jaxscm.averages.network import moments_between
from jaxscm.model import Scenario

_TERMS = 64
_NODES = chebpts1(_TERMS)  # θ over π/2.
_FIT = np.linalg.inv(chebvander(_NODES, _TERMS - 1))
# From the series of F′ to that of (F(ρ) − F(0))/θ = ∫₀¹ F′(θt) cos(θt) dt.
_POINTS, _WEIGHTS = roots_legendre(_TERMS)
_INNER = np.outer(_NODES, (_POINTS + 1) / 2)
_INTEGRATE = _FIT @ np.einsum(
    "ij,ijn->in", _WEIGHTS / 2 * np.cos(np.pi / 2 * _INNER), chebvander(_INNER, _TERMS - 1)
)
Series = Float[Array, " terms"]


class PairKernel(NamedTuple):
    slopes: Series
    rises: Series

    def slope(self, rho: Scalar) -> Scalar:
        """F′(ρ)."""
        return _summed(self.slopes, _angle(rho))

    def mean_slope(self, rho: Scalar) -> Scalar:
        """(F(ρ) − F(0))/ρ, which loses no digits when a wide network multiplies it by K."""
        theta = _angle(rho)
        return _summed(self.rises, theta) / jnp.sinc(theta / np.pi)


def _angle(rho: Scalar) -> Scalar:
    return jnp.arcsin(jnp.clip(rho, 4 * epsilon() - 1, 1 - 4 * epsilon()))


def _summed(series: Series, theta: Scalar) -> Scalar:
    return jnp.sum(series * jnp.cos(np.arange(_TERMS) * jnp.arccos(theta / (np.pi / 2))))


class Kernels(NamedTuple):
    own: PairKernel  # Of two students.
    cross: PairKernel  # Of a student and a teacher.
    alone: Scalar  # ⟨(g(x) − g*(y))²⟩/2 for independent fields.
    offset: Scalar  # (⟨g⟩ − ⟨g*⟩)²/2.


def kernels_of(scenario: Scenario, resolution: object, valid: Verdict) -> tuple[Kernels, Verdict]:
    """The verdict says whether the series have converged, if that is known only at run time."""
    pair = scenario.student, scenario.teacher
    request = Request(pair, None, as_resolution(resolution))
    own, cross, alone, offset = checked_average(_samples, pair, request, (np.ones(()),), valid)
    series = [full_dot(_FIT, samples) for samples in (own, cross)]
    tail = jnp.abs(jnp.stack(series))[:, -8:].max() / (jnp.abs(series[0]).max() + 1e-30)
    accurate = tail <= by_precision(float64=1e-7, float32=1e-4)
    if (known := concrete(accurate)) is not None and not known:
        warn(
            f"The equilibrium may be off by {concrete(tail):.0e} or more, since the activations "
            "vary too quickly; use smoother ones.",
            AccuracyWarning,
        )
    first, second = (PairKernel(x, full_dot(_INTEGRATE, x)) for x in series)
    return Kernels(first, second, alone, offset), accurate


def _samples(scheme: Scheme, f: AbstractActivation, g: AbstractActivation) -> tuple[Array, ...]:
    rho = jnp.asarray(np.append(np.sin(np.pi / 2 * _NODES), [0, 1]))[None]
    own, cross, teacher = (
        moments_between(scheme, a, b, jnp.eye(1), jnp.eye(x.size), x)
        for a, b, x in ((f, f, rho), (f, g, rho), (g, g, rho[:, -2:]))
    )
    offset, alone = (own.values[0, -2:] + teacher.values[0]) / 2 - cross.values[0, -2]
    return own.slopes[0, :-2], cross.slopes[0, :-2], alone, jnp.maximum(offset, 0)
