"""The plane of two fields, the Hermite coefficients of a product on it, and two planes' coupling.

Two correlated fields x and y are combinations of two independent standard normal coordinates u and
v. A product f(x) g(y) then has the coefficients ⟨f g h_p(u) h_q(v)⟩. All that one plane knows of
another is the 2 × 2 covariance A of their coordinates.
"""

import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.differentiation import clip_rounding
from jaxscm._core.precision import Scalar, epsilon, full_dot
from jaxscm.activations.base import AbstractActivation
from jaxscm.averages.grids import Mesh, even_rule, reach, split_plane, split_rule
from jaxscm.averages.hermite import project_by_recurrence, projection, weighted_basis

Matrix = Float[Array, "2 2"]
Coefficients = Float[Array, "order order"]
Part = Literal[0, 1]  # Of `_value_and_slope`.


class Plane(NamedTuple):
    """x = σ_x (c u + s v) and y = σ_y (c u − s v), for independent standard normal u and v.

    Exchanging x and y only mirrors v, so errors cancel between equal units as the averages do.
    """

    std: Float[Array, " 2"]
    c: Scalar
    s: Scalar
    axes: Matrix  # Takes (x, y) to (u, v).


def plane(std: Float[Array, " 2"], covariance: Scalar, shrinkage: float | None = None) -> Plane:
    """Each field gets a trace of noise of its own, so that equal fields still span a plane."""
    shrinkage = epsilon() ** (2 / 3) if shrinkage is None else shrinkage
    rho = clip_rounding(covariance / (std[0] * std[1]), -1, 1)
    c, s = (jnp.sqrt(((1 + r) * (1 - shrinkage) + shrinkage) / 2) for r in (rho, -rho))
    axes = jnp.array([[1, 1], [1, -1]]) / jnp.stack([c, s])[:, None] / std
    return Plane(std, c, s, axes * (1 - shrinkage) ** 0.5 / 2)


def coupling(first: Matrix, covariances: Matrix, second: Matrix) -> Matrix:
    """The covariance of two planes' coordinates, from their axes and that of their fields."""
    return product(product(first, covariances), second.T)


def product(a: Matrix, b: Matrix) -> Matrix:
    """a @ b, in a form that XLA fuses."""
    return a[:, :1] * b[:1] + a[:, 1:] * b[1:]


class Alignment(NamedTuple):
    """A coupling as first @ diag(strengths) @ second.T, with two rotations."""

    first: Matrix
    strengths: Float[Array, " 2"]  # Ordered by size; the second may be negative.
    second: Matrix


def align(A: Matrix) -> Alignment:
    """The singular value decomposition. It is not differentiable, so it passes on no gradient.

    A is a rotation plus a reflection, each times a length. `first` turns by the mean of their two
    angles. No angle is computed, since a CPU does not vectorise the trigonometric functions.
    """
    (a, b), (c, d) = jax.lax.stop_gradient(A)
    turned, turn = _length_and_rotation(a + d, c - b)
    mirrored, mirror = _length_and_rotation(a - d, c + b)
    cos, sin = product(mirror, turn)[:, 0]
    halved = jnp.where(cos > 0, 1 + cos, sin), jnp.where(cos > 0, sin, 1 - cos)
    first = _length_and_rotation(*halved)[1]
    # Only a trial step or rounding puts a correlation past 1.
    strengths = jnp.clip(jnp.stack([turned + mirrored, turned - mirrored]) / 2, -1, 1)
    return Alignment(first, strengths, product(first, turn.T))


def _length_and_rotation(x: Scalar, y: Scalar) -> tuple[Scalar, Matrix]:
    """The vector's length, and the rotation that takes (1, 0) to its direction."""
    length = jnp.sqrt(x * x + y * y)
    usable = length > jnp.finfo(length.dtype).tiny ** 0.4  # Or else the squares underflow.
    cos, sin = jnp.where(usable, x / length, 1), jnp.where(usable, y / length, 0)
    return length, jnp.array([[cos, -sin], [sin, cos]])


def expand_product(
    f: AbstractActivation,
    g: AbstractActivation,
    part: Part,
    std: Float[Array, " 2"],
    covariance: Scalar,
    order: int,
    mesh: Mesh,
) -> tuple[Matrix, Coefficients]:
    """The axes of some coordinates (u, v), and ⟨f g h_p(u) h_q(v)⟩ or the same of f′ g′."""
    if len(g.kinks) and not len(f.kinks):
        axes, coefficients = expand_product(g, f, part, std[::-1], covariance, order, mesh)
        return axes[:, ::-1], coefficients
    rule = _both_kinked if len(g.kinks) else _first_kinked if len(f.kinks) else _smooth
    return rule(f, g, part, plane(std, covariance), order, mesh)


def _smooth(
    f: AbstractActivation, g: AbstractActivation, part: Part, fields: Plane, order: int, mesh: Mesh
) -> tuple[Matrix, Coefficients]:
    z, basis = _even_basis(order, mesh)
    u, v = fields.c * z[:, None], fields.s * z
    samples = _sample(f, part, fields.std[0] * (u + v)) * _sample(g, part, fields.std[1] * (u - v))
    return fields.axes, full_dot(full_dot(samples, basis.T).T, basis.T).T


def expand_square(
    f: AbstractActivation, part: Part, std: Scalar, order: int, mesh: Mesh
) -> tuple[Matrix, Coefficients]:
    """The same for a smooth f of one field twice, whose plane is a line along u.

    Two points across it keep the trace of noise, which must cancel against that of other planes.
    """
    fields = plane(jnp.stack([std, std]), std * std)
    _, c, s, _ = jax.lax.stop_gradient(fields)
    z, basis = _even_basis(order, mesh)
    samples = _sample(f, part, std * (c * z + s * np.array([[1], [-1]])))
    along = full_dot(samples[0] * samples[1], basis.T)
    return fields.axes, jnp.pad(along[:, None], ((0, 0), (0, order - 1)))


def _first_kinked(
    f: AbstractActivation, g: AbstractActivation, part: Part, fields: Plane, order: int, mesh: Mesh
) -> tuple[Matrix, Coefficients]:
    """u lies along the first field, so only its rule needs splitting."""
    (x, y), c, s = fields.std, fields.c, fields.s
    v, v_basis = _even_basis(order, mesh)
    u, weights = (part.ravel() for part in _split_rule(mesh, f.kinks / x))
    inner = _sample(g, part, y * ((c * c - s * s) * u[:, None] + 2 * c * s * v))
    u_basis = weighted_basis(u, weights * _sample(f, part, x * u), order)
    axes = product(jnp.array([[c, s], [s, -c]]), fields.axes)
    return axes, full_dot(u_basis, full_dot(inner, v_basis.T))


def _both_kinked(
    f: AbstractActivation, g: AbstractActivation, part: Part, fields: Plane, order: int, mesh: Mesh
) -> tuple[Matrix, Coefficients]:
    # The inner rule must cross the kinks steeply, so at ρ < 0 the two axes change places.
    opposed = fields.s > fields.c
    x, y = fields.std[0], jnp.where(opposed, -1, 1) * fields.std[1]
    c, s = jnp.where(opposed, fields.s, fields.c), jnp.where(opposed, fields.c, fields.s)
    rule = functools.partial(_split_rule, mesh)
    u, u_weights, v, v_weights = split_plane(f.kinks / x, g.kinks / y, c, s, rule)
    shift = s * v[:, None]
    samples = _sample(f, part, x * (c * u + shift)) * _sample(g, part, y * (c * u - shift))
    along = project_by_recurrence(u, u_weights, order, samples)
    across = _exact_for_constants(weighted_basis(v, v_weights, order))
    return jnp.where(opposed, fields.axes[::-1], fields.axes), full_dot(across, along).T


def nodes(f: AbstractActivation, g: AbstractActivation, mesh: Mesh) -> int:
    """Roughly how many numbers one pair holds in memory."""
    m, n = len(f.kinks), len(g.kinks)
    return (m * n + 1) * (m + n + 1) * len(even_rule(*mesh)[0]) ** 2


def _sample(g: AbstractActivation, part: Part, x: Array) -> Array:
    return g._value_and_slope(x)[part]


def _split_rule(mesh: Mesh, breaks: Float[Array, "*batch breaks"]) -> tuple[Array, Array]:
    return split_rule(
        breaks, math.ceil(0.65 * len(even_rule(*mesh)[0])), 0.9 * reach(mesh.resolution)
    )


def _even_basis(order: int, mesh: Mesh) -> tuple[np.ndarray, Array]:
    return even_rule(*mesh)[0], _exact_for_constants(projection(order, *mesh))


def _exact_for_constants(basis: Float[np.ndarray | Array, "order nodes"]) -> Array:
    """The same basis, but with coefficients of degree ≥ 1 that are exactly zero for a constant.

    When the two fields coincide, the plane's second axis is set by rounding noise. The samples are
    then constant along it, so this keeps the noise from reaching the result.
    """
    mean = basis[0] / basis[0].sum()
    unit = np.arange(len(basis))[:, None] == 0
    return basis - (basis.sum(axis=1, keepdims=True) - unit) * mean
