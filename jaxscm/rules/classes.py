"""Labels of ±1, which need no grid: only their chances at each point.

A teacher's class is the sign of clean + ζ. Take lines through the teacher's own fields, with the
coordinate τ along them. On each, the sign changes at a few thresholds. Given the line and the
student's fields, τ is Gaussian with some mean m and spread s, so the chance of +1 is a sum of terms
Φ((m − threshold)/s). If the class is the sign of one linear form, a single line stands for all.

As a student learns, s shrinks to π ε_g, and the chance becomes a step. The panels follow it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from jaxscm._core.elementary import diagonal, normal_cdf
from jaxscm._core.precision import Scalar, epsilon, full_dot
from jaxscm.averages.crossings import crossings
from jaxscm.averages.grids import normal_density
from jaxscm.averages.lines import STEP, Lines, Points, Whitened, whitened
from jaxscm.inputs.base import Fields, TeacherFields
from jaxscm.rules.labels import (
    Frame,
    Labels,
    Outcomes,
    student_mean,
    turned,
    weighted_sum,
)
from jaxscm.rules.plan import Integrand
from jaxscm.rules.rule import PerUnit, Rule

_ITERATIONS = 12


def chance_of_plus(rule: Rule, label: Scalar) -> Scalar:
    """For a cluster whose own label is ±1."""
    # Weaker noise than this never changes the sign.
    return _flipped(rule, normal_cdf(label / jnp.maximum(rule.noise_std, 0.01)))


class _Classes(Labels):
    def values(self, rule: Rule, fields: Fields, variables: Array) -> Array:
        return jnp.array([1.0, -1.0]).reshape(2, *[1] * (variables.ndim - 1))


class ClusterClasses(_Classes):
    def outcomes(
        self, rule: Rule, fields: Fields, frame: Frame, variables: Array, own: Any
    ) -> Outcomes:
        assert fields.teacher.label is not None
        plus = chance_of_plus(rule, fields.teacher.label)
        chances = jnp.stack([plus, 1 - plus])[:, None, None]
        return Outcomes(self.values(rule, fields, variables), chances)


class _Thresholds(NamedTuple):
    first: Float[Array, "*blocks #lines"]  # 1 if the class is +1 before all of them, and else 0.
    places: Float[Array, "*blocks slots #lines"]
    rises: Float[Array, "*blocks slots #lines"]

    def in_each_block(self, integrand: Integrand, resolution: int) -> "_Thresholds":
        """For those of a single line, which stands for all."""
        blocks = integrand.ruling(resolution).lattice().blocks(integrand.lines_at_once(resolution))
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (blocks, *x.shape)), self)


class TeacherClasses(_Classes):
    """The variable after x is m. The teacher's lines take the first coordinates of ω."""

    rows: Float[Array, "coordinates M"]  # Give τ, and then those coordinates, from y.
    thresholds: _Thresholds

    def __init__(
        self, integrand: Integrand, rule: Rule, teacher: TeacherFields, resolution: int
    ) -> None:
        self.integrand = integrand
        if integrand.is_linear:
            self.rows, found = _of_linear_form(integrand, rule, teacher)
            self.thresholds = found.in_each_block(integrand, resolution)
        else:
            self.rows, self.thresholds = _along_lines(integrand, rule, teacher, resolution)

    def frame(self, rule: Rule, fields: Fields, v: PerUnit) -> Frame:
        K = len(v)
        rows = jnp.pad(self.rows, ((0, 0), (K, 0)))
        with_x = full_dot(fields.R, self.rows.T)
        with_tau = with_x[:, :1]
        with_line = with_x[:, 1:]

        # Given the teacher's line, what is left of x, and then τ.
        left = fields.Q - full_dot(with_line, with_line.T)
        covariance = jnp.block([[left, with_tau], [with_tau.T, jnp.ones((1, 1))]])
        forms = jnp.vstack([jnp.eye(K, rows.shape[1]) - full_dot(with_line, rows[1:]), rows[:1]])
        least = np.append(self.integrand.least_variances(K), 16 * epsilon())
        root, own_rows = whitened(covariance, forms, least)

        mean = jnp.append(student_mean(fields), 0)
        own = Whitened(root[:, :K], own_rows[:K])
        _, axes, of_x, _ = turned(mean, own, self._direction(rule, fields, v, own))
        axes = jnp.hstack([axes[:, :1], jnp.pad(with_line, ((0, 1), (0, 0))), axes[:, 1:]])
        rows = jnp.vstack([of_x[:1], rows[1:], of_x[1:], own_rows[K:]])
        return Frame(mean, axes, rows, spread=root[K, K])

    def of_lines(self) -> _Thresholds:
        return self.thresholds

    def steps(self, frame: Frame, lines: Lines, own: _Thresholds) -> Points:
        assert frame.spread is not None
        levels = own.places[:, None] + frame.spread * STEP[:, None]
        return lines.part(np.s_[-1:]).reaching(levels.reshape(-1, levels.shape[-1]))

    def outcomes(
        self, rule: Rule, fields: Fields, frame: Frame, variables: Array, own: _Thresholds
    ) -> Outcomes:
        assert frame.spread is not None
        margins = (variables[-1] - own.places[:, None]) / frame.spread
        rises = own.rises[:, None]
        plus = _flipped(rule, own.first + weighted_sum(rises, normal_cdf(margins)))
        pull = _kept(rule) * weighted_sum(rises, normal_density(margins))
        square = plus - _kept(rule) * weighted_sum(rises, margins * normal_density(margins))
        moments = [plus, 1 - plus], [pull, -pull], [square, 1 - square]
        return Outcomes(self.values(rule, fields, variables), *map(jnp.stack, moments))


def _of_linear_form(
    integrand: Integrand, rule: Rule, teacher: TeacherFields
) -> tuple[Array, _Thresholds]:
    u = jnp.asarray(rule.teacher_v)
    variance = full_dot(u, full_dot(teacher.T, u)) + epsilon() ** 2
    if integrand.is_noisy:
        variance += rule.noise_std**2
    row = u / jnp.sqrt(variance)
    place = jnp.zeros(()) if teacher.mean is None else -full_dot(row, teacher.mean)
    return row[None], _Thresholds(jnp.zeros(1), place.reshape(1, 1), jnp.ones((1, 1)))


def _along_lines(
    integrand: Integrand, rule: Rule, teacher: TeacherFields, resolution: int
) -> tuple[Array, _Thresholds]:
    """ζ over its size counts as a further field, after the teacher's own."""
    M = len(teacher.T)
    size = M + integrand.is_noisy
    noise = rule.noise_std if integrand.is_noisy else 0
    weights = jnp.append(rule.teacher_v, noise)[:size]
    mean = jnp.zeros(size) if teacher.mean is None else jnp.append(teacher.mean, 0)[:size]
    covariance = block_diag(teacher.T, 1.0)[:size, :size]
    own = whitened(covariance, jnp.eye(size), integrand.least_variances(size))
    # Each field moves the way of its weight, so increasing units give a single threshold.
    direction = jax.lax.stop_gradient(full_dot(own.rows, weights * diagonal(covariance)))
    _, axes, rows, _ = turned(mean, own, direction)
    ruling = integrand.ruling(resolution)
    # No node makes up for two thresholds that this misses, but it runs only once for a curve.
    grid = ruling.grid(4 * ruling.most_panels)
    slots = integrand.thresholds_at(resolution)

    def of_lines(omega: Float[Array, "across lines"]) -> _Thresholds:
        lines = Lines(mean[:, None] + full_dot(axes[:, 1:], omega[: size - 1]), axes[:, :1])

        def noisy(tau: Points) -> Float[Array, "1 points lines"]:
            y = lines.at(tau)
            return weighted_sum(weights, jnp.vstack([rule.teacher(y[:M]), y[M:]]))[None]

        kinks = lines.part(np.s_[:M]).reaching(rule.teacher.kinks)
        places, rises = crossings(noisy, grid, kinks, slots, _ITERATIONS)
        first = noisy(jnp.full((1, 1), grid[0]))[0, 0] > 0
        return _Thresholds(1.0 * first, places, rises)

    if size == 1:
        return rows, of_lines(jnp.zeros((0, 1))).in_each_block(integrand, resolution)
    most = integrand.lines_at_once(resolution)
    return rows[:, :M], ruling.lattice().map(lambda omega, _: of_lines(omega), most)


def _kept(rule: Rule) -> Any:
    """What flips leave of a label's mean."""
    return 1 if rule.label_flip is None else 1 - 2 * rule.label_flip


def _flipped(rule: Rule, chance: Array) -> Array:
    return chance if rule.label_flip is None else rule.label_flip + _kept(rule) * chance
