"""The exact covariance of g′ g′ and g g for the ReLU family, where g = p z + q |z|.

With S_i the sign of z_i, it is a sum of elementary terms and the covariance of S_1 S_2 with
|z_3| |z_4|. That one is an integral over τ from 0 to 1, where τ scales the coupling of the two
planes. The integrand is bounded, also where fields coincide.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import roots_legendre

from jaxscm._precision import epsilon
from jaxscm._types import Scalar
from jaxscm.averages.quartic.planes import Matrix, align, product, rotation

NODES = 24


class Corner(NamedTuple):
    """Two fields along (c, ±s) in their plane, and the p and q of each."""

    c: Scalar
    s: Scalar
    odd: Float[Array, " 2"]
    even: Float[Array, " 2"]

    @property
    def directions(self) -> Matrix:
        return jnp.array([[self.c, self.s], [self.c, -self.s]])


def covariance_on_a_line(F: Corner, G: Corner, A: Matrix) -> Scalar:
    """The terms with one sign, which are all there is when z_1 and z_2 are one field.

    ⟨S_i z_3 |z_4|⟩ = (2/π) (ρ_34 arcsin ρ_i4 + ρ_i3 √(1 − ρ_i4²)), and the same with 3 ↔ 4.
    """
    rho = product(F.directions, product(A, G.directions.T))
    root = _root((1 - rho) * (1 + rho))
    one_sign = 2 / math.pi * ((G.c**2 - G.s**2) * jnp.arctan(rho / root) + rho[:, ::-1] * root)
    return jnp.sum(jnp.outer(F.even * F.odd[::-1], G.even * G.odd[::-1]) * one_sign)


def covariance(F: Corner, G: Corner, A: Matrix) -> Scalar:
    odd, A = covariance_on_a_line(F, G, A), _feasible(A)
    projected = product(G.directions, A.T)  # The parts of z_3 and z_4 in the first plane.
    along, across = projected[0] * projected[1]
    with_product = 4 / math.pi * F.c * F.s * (along - across)
    even = G.odd.prod() * with_product + G.even.prod() * _with_magnitudes(F, G, A)
    # For equal fields S_1 S_2 is constant. The root of a rounding error must not say otherwise.
    return odd + jnp.where((F.c * F.s) ** 2 > 4 * epsilon(), F.even.prod() * even, 0)


def _with_magnitudes(F: Corner, G: Corner, A: Matrix) -> Scalar:
    """By Price's theorem, the integrand is an average along the two lines where S_1 S_2 jumps.

    There it has three fields left: t along the line, z_3 and z_4. Stein's lemma takes
    ⟨sign(t) S_3 |z_4|⟩ to the three partial correlations of these, as arcsines.
    """
    points, weights = roots_legendre(NODES)
    x = (points + 1) / 2
    # 1 − τ = x³ crowds the nodes where nearly equal fields make the integrand turn.
    tau, weights = 1 - x**3, 1.5 * x**2 * weights
    f3, f4 = G.directions[..., None]

    # What the first plane leaves of the second has the covariance 1 − τ² AᵀA.
    rest = np.eye(2)[..., None] - tau**2 * product(A.T, A)[..., None]
    volume = _root(rest[0, 0] * rest[1, 1] - rest[0, 1] ** 2)
    angle_34 = jnp.arctan(_dot(f3, _dot(rest, f4[:, None])) / (2 * G.c * G.s * volume))

    def on_line(normal: Float[Array, " 2"], tangent: Float[Array, " 2"]) -> Array:
        a, b = _dot(A, normal[:, None])[:, None], tau * _dot(A, tangent[:, None])[:, None]
        left_3, left_4 = (f - tau**2 * _dot(a, f) * a for f in (f3, f4))
        std_3, std_4, shared = _root(_dot(f3, left_3)), _root(_dot(f4, left_4)), _dot(f3, left_4)
        angle_t3 = jnp.arctan(_cross(left_4, b) / (std_4 * volume))
        angle_t4 = jnp.arctan(_cross(b, left_3) / (std_3 * volume))
        sign_3 = std_4 * angle_t3 + shared / std_3 * angle_t4 + _dot(b, f4) * angle_34
        sign_4 = std_3 * angle_t4 + shared / std_4 * angle_t3 + _dot(b, f3) * angle_34
        return _dot(a, f3) * sign_3 + _dot(a, f4) * sign_4

    tangents = jnp.array([[F.s, -F.c], [F.s, F.c]])
    return (2 / math.pi) ** 2 * jnp.sum(weights * jax.vmap(on_line)(F.directions, tangents))


def _feasible(A: Matrix) -> Matrix:
    """A with no correlation past 1, and with its own derivative."""
    first, strengths, second = align(A)
    clipped = product(rotation(first) * strengths, rotation(second).T)
    return A + jax.lax.stop_gradient(clipped - A)


def _dot(a: Array, b: Array) -> Array:
    return a[0] * b[0] + a[1] * b[1]


def _cross(a: Array, b: Array) -> Array:
    return a[0] * b[1] - a[1] * b[0]


def _root(x: Array) -> Array:
    return jnp.sqrt(jnp.maximum(x, epsilon() ** 2))
