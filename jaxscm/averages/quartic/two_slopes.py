"""The exact covariance of g′ g′ and g g for the ReLU family, where g = p z + q |z|.

With S_i the sign of z_i, it is a sum of elementary terms and the covariance of S_1 S_2 with
|z_3| |z_4|. That one is an integral over τ from 0 to 1, where τ scales the coupling of the two
planes. By Price's theorem, for unit variances and summed over the exchanges 1 ↔ 2 and 3 ↔ 4,

    d⟨S_1 S_2 |z_3| |z_4|⟩/dτ = √(2/π) Σ ρ_13 ⟨S_2 S_3 |z_4|⟩ at z_1 = 0

Each average on the right is three arcsines of partial correlations. It is bounded, also where
fields coincide, and 24 Gauss–Legendre nodes in (1 − τ)^(1/3) integrate it to 1e-9.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from scipy.special import roots_legendre

from jaxscm._core.batching import looped_vmap
from jaxscm._core.elementary import arctan
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.averages.quartic.planes import Matrix, align, product

NODES = 24

Vector = Sequence[Array]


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
    one_sign = 2 / math.pi * ((G.c**2 - G.s**2) * arctan(rho / root) + rho[:, ::-1] * root)
    return jnp.sum(jnp.outer(F.even * F.odd[::-1], G.even * G.odd[::-1]) * one_sign)


def covariances(F: Corner, G: Corner, A: Float[Array, "pairs 2 2"]) -> Float[Array, " pairs"]:
    """All three arguments have an entry for each pair of planes."""
    elementary, factor, geometry = jax.vmap(_outside_the_integral)(F, G, A)
    return elementary + factor * looped_vmap(_integrand)(geometry).sum(axis=-1)


class _Geometry(NamedTuple):
    fields: Matrix  # z_3 and z_4 in their plane.
    gram: Matrix  # AᵀA.
    normals: Matrix  # To each of the two lines where S_1 S_2 jumps, as the second plane sees it.
    tangents: Matrix


def _outside_the_integral(F: Corner, G: Corner, A: Matrix) -> tuple[Scalar, Scalar, _Geometry]:
    odd, A = covariance_on_a_line(F, G, A), _feasible(A)
    projected = product(G.directions, A.T)  # The parts of z_3 and z_4 in the first plane.
    along, across = projected[0] * projected[1]
    with_product = 4 / math.pi * F.c * F.s * (along - across)
    # Equal fields have S_1 S_2 = 1, but c s is then the root of a rounding error and not zero.
    even = jnp.where((F.c * F.s) ** 2 > 4 * epsilon(), F.even[0] * F.even[1], 0)
    tangents = jnp.array([[F.s, -F.c], [F.s, F.c]])
    geometry = G.directions, product(A.T, A), product(F.directions, A), product(tangents, A)
    return (
        odd + even * G.odd[0] * G.odd[1] * with_product,
        even * G.even[0] * G.even[1] * (2 / math.pi) ** 2,
        _Geometry(*geometry),
    )


def _integrand(geometry: _Geometry) -> Float[Array, " nodes"]:
    """By Price's theorem, it is an average along the two lines where S_1 S_2 jumps.

    There it has three fields left: t along the line, z_3 and z_4. Stein's lemma takes
    ⟨sign(t) S_3 |z_4|⟩ to the three partial correlations of these, as arcsines.
    """
    points, weights = roots_legendre(NODES)
    x = (points + 1) / 2
    # 1 − τ = x³ crowds the nodes where nearly equal fields make the integrand turn.
    tau, weights = 1 - x**3, 1.5 * x**2 * weights
    # Vectors are pairs of arrays here, so that all of this is one loop over the nodes.
    (f3, f4), gram, normals, tangents = ([tuple(row) for row in matrix] for matrix in geometry)

    # What the first plane leaves of the second has the covariance 1 − τ² AᵀA.
    rest = [[float(m == n) - tau**2 * gram[m][n] for n in (0, 1)] for m in (0, 1)]
    volume = _root(_cross(*rest))
    angle_34 = arctan(_dot(f3, [_dot(row, f4) for row in rest]) / (_cross(f4, f3) * volume))

    def on_line(a: Vector, tangent: Vector) -> Array:
        b = tau * tangent[0], tau * tangent[1]
        left_3, left_4 = ([f[n] - tau**2 * (_dot(a, f) * a[n]) for n in (0, 1)] for f in (f3, f4))
        std_3, std_4, shared = _root(_dot(f3, left_3)), _root(_dot(f4, left_4)), _dot(f3, left_4)
        angle_t3 = arctan(_cross(left_4, b) / (std_4 * volume))
        angle_t4 = arctan(_cross(b, left_3) / (std_3 * volume))
        sign_3 = std_4 * angle_t3 + shared / std_3 * angle_t4 + _dot(b, f4) * angle_34
        sign_4 = std_3 * angle_t4 + shared / std_4 * angle_t3 + _dot(b, f3) * angle_34
        return _dot(a, f3) * sign_3 + _dot(a, f4) * sign_4

    return weights * sum(map(on_line, normals, tangents))


def _feasible(A: Matrix) -> Matrix:
    """A with no correlation past 1, and with its own derivative."""
    first, strengths, second = align(A)
    clipped = product(first * strengths, second.T)
    return A + jax.lax.stop_gradient(clipped - A)


def _dot(a: Vector, b: Vector) -> Array:
    return a[0] * b[0] + a[1] * b[1]


def _cross(a: Vector, b: Vector) -> Array:
    return a[0] * b[1] - a[1] * b[0]


def _root(x: Array) -> Array:
    return jnp.sqrt(jnp.maximum(x, epsilon() ** 2))
