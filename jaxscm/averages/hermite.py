"""The Hermite series of Citton, Richert and Biehl (2024), Eq. (3), and its coefficients.

In the orthonormal basis h_n = He_n/√n!, two standard normal variables with the correlation ρ have
⟨h_m(x) h_n(y)⟩ = ρⁿ δ_mn (Mehler's formula). So with a_n = ⟨f(σ_x z) h_n(z)⟩, and b_n likewise for
g, an average over two fields is the power series ⟨f g⟩ = Σ_n ρⁿ a_n b_n. Each field then needs
one-dimensional integrals alone, once for all the pairs that it is in.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxscm._core.batching import in_one_kernel
from jaxscm._core.precision import FULL, Scalar, dtype
from jaxscm._core.settings import with_default_settings
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.shifted import Shifted
from jaxscm.averages.closed_forms import mean_and_slopes
from jaxscm.averages.grids import Mesh, even_rule, normal_density, reach, split_rule
from jaxscm.averages.pair import BiasedMoments, Moments, standard_deviation

# Up to this many rows, XLA's inlined matrix-vector products beat one call to its matrix library.
_FEW_ROWS = 4
Terms = Float[Array, " terms"]


class Expansion(NamedTuple):
    std: Float[Array, "*units"]  # σ
    values: Float[Array, "*units n"]  # a_n = ⟨g(σz) h_n(z)⟩
    slopes: Float[Array, "*units n"]  # d_n = ⟨g′(σz) h_n(z)⟩


def expand(
    g: AbstractActivation,
    std: Float[Array, " units"],
    count: int,
    mesh: Mesh,
    by_parts: bool = True,
) -> Expansion:
    """The first `count` coefficients of g and of g′ at each σ.

    With `by_parts`, a_n = σ d_{n−1}/√n. That halves the work and, unlike the way from a to d,
    does not divide by σ. Coefficients that have a closed form use it either way.
    """
    if (exact := mean_and_slopes(g, std[:, None], count)) is not None:
        return _from_slopes(std, *exact)
    if len(g.kinks):
        value, slope, z, weights = _samples_around_kinks(g, std, mesh)
        project = functools.partial(project_by_recurrence, z, weights, count)
    else:
        z, weights = map(jnp.asarray, even_rule(*mesh))
        value, slope = g._value_and_slope(std[:, None] * z)
        project = functools.partial(_project_by_matrix, projection(count, *mesh))
    slopes = project(slope)
    if not by_parts:
        return Expansion(std, project(value), slopes)
    return _from_slopes(std, jnp.sum(weights * value, axis=-1, keepdims=True), slopes)


def _from_slopes(
    std: Float[Array, " units"], mean: Float[Array, "units 1"], slopes: Float[Array, "units n"]
) -> Expansion:
    higher = std[:, None] * slopes[:, :-1] * np.arange(1, slopes.shape[1]) ** -0.5
    return Expansion(std, jnp.concatenate([mean, higher], axis=-1), slopes)


@functools.lru_cache(maxsize=8)
def projection(count: int, resolution: int, detail: int = 0) -> Float[np.ndarray, "count nodes"]:
    """The matrix that takes samples on `even_rule` to coefficients."""
    z, weights = even_rule(resolution, detail)
    rows = [np.zeros_like(z), weights]
    for n in range(1, count):
        rows.append((z * rows[-1] - math.sqrt(n - 1) * rows[-2]) / math.sqrt(n))
    return np.array(rows[1:])


def _project_by_matrix(
    matrix: Float[np.ndarray, "count nodes"], samples: Float[Array, "units nodes"]
) -> Float[Array, "units count"]:
    if len(samples) <= _FEW_ROWS:
        return jnp.stack([jnp.dot(row, matrix.T, precision=FULL) for row in samples])
    return jnp.dot(samples, matrix.T, precision=FULL)


def _samples_around_kinks(
    g: AbstractActivation, std: Float[Array, " units"], mesh: Mesh
) -> tuple[Array, Array, Array, Array]:
    """g, g′, z and weights on a rule split at the kinks, which move as σ does."""
    end = reach(mesh.resolution)
    kinks = jnp.clip(g.kinks / std[:, None], -2 * end, 2 * end)
    # Gauss–Legendre needs π/2 times as many nodes as the even rule to resolve the same wave.
    nodes = math.ceil(len(even_rule(*mesh)[0]) * math.pi / 2)
    z, weights = (x.reshape(len(std), -1) for x in split_rule(kinks, nodes, end))
    value, slope = g._value_and_slope(std[:, None] * z)
    # Each kink is one more node, which carries the delta function of a jump in g.
    at_kinks = jnp.zeros_like(kinks), g._jumps() / std[:, None], kinks, normal_density(kinks)
    value, slope, z, weights = (
        jnp.concatenate(parts, axis=-1)
        for parts in zip((value, slope, z, weights), at_kinks, strict=True)
    )
    return value, slope, z, weights


def project_by_recurrence(
    z: Float[Array, "units nodes"],
    weights: Float[Array, "units nodes"],
    count: int,
    samples: Float[Array, "units nodes"],
) -> Float[Array, "units count"]:
    return _recurrence(z, weights * samples, count, lambda terms: terms.sum(axis=-1)).T


def weighted_basis(
    z: Float[Array, " nodes"], weights: Float[Array, " nodes"], count: int
) -> Float[Array, "count nodes"]:
    """Like `projection`, for nodes that move."""
    return _recurrence(z, weights, count, lambda terms: terms)


def _recurrence(z: Array, factor: Array, count: int, keep: Callable[[Array], Array]) -> Array:
    """keep(factor · h_n(z)) for each n."""

    def step(last_two: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], Array]:
        previous, current = last_two
        following = (z * current - jnp.sqrt(n) * previous) * jax.lax.rsqrt(n + 1)
        return (current, following), keep(current)

    return jax.lax.scan(step, (jnp.zeros_like(z), factor), jnp.arange(count, dtype=dtype()))[1]


@dataclass(frozen=True)
class Series:
    """With a_n, d_n the coefficients of f, f′ and b_n, e_n those of g, g′:

    ⟨f g⟩   = Σ_{n ≤ N} ρⁿ a_n b_n
    ⟨f′ g′⟩ = Σ_{n < N} ρⁿ d_n e_n
    ⟨f″ g⟩  = Σ_{n < N} ρⁿ √(n+1) d_{n+1} b_n / σ_x
    """

    terms: int
    mesh: Mesh
    by_parts: bool
    order: Any = field(default=None, compare=False)  # N, if less than `terms`. May be traced.

    def prepare(self, g: AbstractActivation, variance: Float[Array, " units"]) -> Expansion:
        std = standard_deviation(g, variance)
        return expand(g, std, self.terms + 1, self.mesh, self.by_parts)

    def moments(
        self, f: object, g: object, x: Expansion, y: Expansion, covariance: Scalar
    ) -> Moments | BiasedMoments:
        # The learned state has ρ = 1, so clipping right there would put a corner into the rates.
        bound = 1 + 1 / self.terms
        rho = jnp.clip(covariance / (x.std * y.std), -bound, bound)
        n = np.arange(self.terms)
        ours: list[Any] = [x.values[1:], x.slopes[:-1], np.sqrt(n + 1) * x.slopes[1:]]
        theirs = [y.values[1:], y.slopes[:-1], y.values[:-1]]
        if isinstance(f, Shifted):
            ours, theirs = [*ours, x.slopes[:-1]], [*theirs, y.values[:-1]]
        if self.order is not None:
            ours = [terms * (n < self.order) for terms in ours]
        summed = _by_horner if in_one_kernel.value else _by_folding
        values, slopes, curvature, *mixed = summed(ours, theirs, rho)
        moments = Moments(x.values[0] * y.values[0] + rho * values, slopes, curvature / x.std)
        return BiasedMoments(*moments, *mixed) if mixed else moments

    def size(self, f: AbstractActivation, g: AbstractActivation) -> int:
        return self.terms


def _by_horner(a: list[Terms], b: list[Terms], rho: Scalar) -> list[Scalar]:
    """Σ_n a_n b_n ρⁿ for each pair of series."""

    def step(totals: list[Scalar], terms: Any) -> tuple[list[Scalar], None]:
        return [total * rho + x * y for total, x, y in zip(totals, *terms, strict=True)], None

    return jax.lax.scan(step, [jnp.zeros_like(rho)] * len(a), (a, b), reverse=True, unroll=4)[0]


def _by_folding(a: list[Terms], b: list[Terms], rho: Scalar) -> list[Scalar]:
    return [power_series(x * y, rho) for x, y in zip(a, b, strict=True)]


@jax.custom_jvp
@jax.jit
def power_series(terms: Float[Array, " n"], rho: Scalar) -> Scalar:
    """Σ terms[n] ρⁿ, by folding the upper half onto the lower one again and again.

    The program has log n steps where Horner's rule has n, and unlike `rho ** arange(n)` its
    gradient is finite at ρ = 0.
    """
    folds = max(0, (len(terms) - 1).bit_length() - 2)
    left = -(-len(terms) // 2**folds)  # At most 4 terms are left for Horner's rule.
    terms = jnp.pad(terms, (0, left * 2**folds - len(terms)))
    for fold in reversed(range(folds)):
        half = left * 2**fold
        terms = terms[:half] + rho**half * terms[half:]
    return functools.reduce(lambda total, term: term + rho * total, reversed(jnp.unstack(terms)))


@power_series.defjvp
@with_default_settings
def _power_series_jvp(primals: PyTree, tangents: PyTree) -> tuple[Scalar, Scalar]:
    """One more series, which compiles far faster than the derivative of each fold."""
    (terms, rho), (d_terms, d_rho) = primals, tangents
    by_rho = jnp.pad(np.arange(1, len(terms)) * terms[1:], (0, 1))
    return power_series(terms, rho), power_series(d_terms + d_rho * by_rho, rho)
