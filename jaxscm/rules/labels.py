"""The label of an example, as the averages along lines see it.

Each kind of label says which variables must be integrated beside the student's fields x, where a
line must be split for it, and which values it can take at a point. `classes.py` has those of ±1.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from jaxscm._core.precision import Scalar, full_dot
from jaxscm.activations.base import AbstractActivation
from jaxscm.averages.crossings import crossings
from jaxscm.averages.lines import (
    Lines,
    Points,
    Whitened,
    basis_along,
    direction_across,
    direction_along,
    whitened,
)
from jaxscm.inputs.base import Fields
from jaxscm.rules.plan import Integrand
from jaxscm.rules.rule import PerUnit, Rule

_PROBES = np.array([[-1.2], [0], [1.2]])  # In standard deviations, for a rough mean of g′.
_SEARCH = np.sinh(np.linspace(-3, 3.1, 64))  # For the turns of an activation.

Folds = tuple[Float[Array, " of_student"], Float[Array, " of_teacher"]]


class Frame(NamedTuple):
    """The variables are mean + axes · (u, ω), and the first K of them are x."""

    mean: Float[Array, " n"]
    axes: Float[Array, "n dim"]
    rows: Float[Array, "coordinates L"]  # Give the coordinates from the fields, and last any ν.
    spread: Scalar | None = None  # Of a variable ν that is averaged in closed form.


class Outcomes(NamedTuple):
    """Each has a first axis for the values that the label can take, and broadcasts to the nodes."""

    labels: Array
    chances: Array
    pulls: Array | None = None  # The mean of ν times the indicator of each value.
    squares: Array | None = None  # The same of ν².


class Labels(eqx.Module):
    integrand: Integrand = eqx.field(static=True)

    __getattribute__ = object.__getattribute__

    def frame(self, rule: Rule, fields: Fields, v: PerUnit) -> Frame:
        """By default it holds x alone."""
        forms = jnp.eye(len(v), len(v) + len(rule.teacher_v))
        own = whitened(fields.Q, forms, self.integrand.least_variances(len(v)))
        return turned(student_mean(fields), own, self._direction(rule, fields, v, own))

    def _direction(self, rule: Rule, fields: Fields, v: PerUnit, own: Whitened) -> Array:
        """Across the student's kinks, and across the levels of its output."""
        meets_levels = len(v) > 1 and self.integrand.roots
        is_kinked = len(rule.student.kinks) or len(rule.backward.kinks)
        if meets_levels and not (is_kinked or (rule.takes_sign and self.integrand.has_kinks)):
            return direction_along(_signed(own.root[: len(v)], v))
        across_kinks = rising(own, v, np.s_[: len(v)])
        if not meets_levels:
            return across_kinks
        # In one cloud some units may be idle, and then the output rises along the others.
        std = jnp.sqrt(jnp.sum(own.root[: len(v)] ** 2, axis=1))
        x = jax.lax.stop_gradient(student_mean(fields) + std * _PROBES)
        slopes = rule.backward._value_and_slope(x)[1].mean(axis=0)
        gradient = full_dot(v * slopes, own.root[: len(v)])
        votes = 1 if self.integrand.has_kinks else 3
        return direction_across(jnp.stack([*[gradient] * votes, across_kinks]))

    def of_lines(self) -> Any:
        """Arrays with a first axis for the lattice's blocks. Below, `own` is one block's part."""
        return None

    def teacher_variables(self) -> slice:
        """Those that the label takes through the teacher's activation, and so has its kinks in."""
        return slice(0, 0)

    def folds(self) -> Folds:
        """Where g and g* turn, if that counts as a kink; see `averages/vertices.py`."""
        return jnp.zeros(0), jnp.zeros(0)

    def steps(self, frame: Frame, lines: Lines, own: Any) -> Points:
        """Edges of panels, for where the chances change fast."""
        return lines.origins[:0]

    @abc.abstractmethod
    def values(self, rule: Rule, fields: Fields, variables: Array) -> Array:
        """The `labels` of `outcomes`."""

    def outcomes(
        self, rule: Rule, fields: Fields, frame: Frame, variables: Array, own: Any
    ) -> Outcomes:
        """By default the variables leave no doubt."""
        return Outcomes(self.values(rule, fields, variables), jnp.ones((1, 1, 1)))


class RealLabels(Labels):
    """clean + ζ. The variables after x are the teacher's fields, and then ζ over its size."""

    turns: Folds

    def __init__(self, integrand: Integrand, rule: Rule) -> None:
        self.integrand = integrand
        of_student, of_teacher = integrand.folds
        turns = turns_of(rule.student, of_student), turns_of(rule.teacher, of_teacher)
        self.turns = jax.lax.stop_gradient(turns)

    def folds(self) -> Folds:
        return self.turns

    def frame(self, rule: Rule, fields: Fields, v: PerUnit) -> Frame:
        K, M = fields.R.shape
        weights = jnp.append(rule.teacher_v, rule.noise_std if self.integrand.is_noisy else 0)
        if self.integrand.is_linear:
            of_label = weights[None]
            weights = jnp.ones(1)
        else:
            kept = np.array([fields.teacher.label is None] * M + [self.integrand.is_noisy])
            of_label = jnp.eye(M + 1)[kept]
            weights = weights[kept]
        forms = block_diag(jnp.eye(K), of_label)
        covariance = full_dot(forms, full_dot(block_diag(fields.C, 1.0), forms.T))
        own = whitened(covariance, forms[:, :-1], self.integrand.least_variances(len(forms)))
        teacher_mean = jnp.zeros(M) if fields.teacher.mean is None else fields.teacher.mean
        mean = full_dot(forms[:, :-1], jnp.concatenate([student_mean(fields), teacher_mean]))
        return turned(mean, own, self._across_errors(own, v, weights))

    def _across_errors(self, own: Whitened, v: PerUnit, weights: Array) -> Float[Array, " dim"]:
        """The output rises and the label falls, so that a line meets each bend only once."""
        if any(self.integrand.folds):  # With x fixed, a line can touch a bend only where g* turns.
            return jnp.array([0.0, 1.0])
        if self.integrand.has_vertices or not self.integrand.has_kinks:
            return direction_along(_signed(own.root, jnp.concatenate([v, -weights])))
        across_kinks = rising(own, v, np.s_[: len(v)])
        if not (self.integrand.roots and len(weights)):
            return across_kinks
        # As the networks become alike, the student's kinks and the bends call for different
        # directions. δ jumps at the kinks, so they count more unless it jumps at the bends too.
        share = 1 if self.integrand.has_sharp_bends else 1 / 2
        return across_kinks - share * rising(own, weights, np.s_[len(v) :])

    def teacher_variables(self) -> slice:
        first = self.integrand.students
        return slice(first, first + self.integrand.others - self.integrand.is_noisy)

    def values(self, rule: Rule, fields: Fields, variables: Array) -> Array:
        if self.integrand.is_linear:
            return variables[-1:]
        if fields.teacher.label is None:
            clean = weighted_sum(rule.teacher_v, rule.teacher(variables[self.teacher_variables()]))
        else:
            clean = jnp.broadcast_to(fields.teacher.label, variables.shape[1:])
        if not self.integrand.is_noisy:
            return clean[None]
        return clean + rule.noise_std * variables[-1:]


def turns_of(g: AbstractActivation, count: int) -> Float[Array, " count"]:
    """The first few places where its slope changes its sign."""
    if not count:
        return jnp.zeros(0)

    def slope(x: Points) -> Float[Array, "1 points lines"]:
        return g._value_and_slope(x)[1][None]

    return crossings(slope, _SEARCH, jnp.zeros((0, 1)), count, iterations=6).places[:, 0]


def student_mean(fields: Fields) -> PerUnit:
    return jnp.zeros(len(fields.Q)) if fields.mean is None else fields.mean


def rising(own: Whitened, weights: Array, variables: slice) -> Float[Array, " dim"]:
    """A direction in which a weighted sum of increasing functions of these variables rises."""
    return direction_across(_signed(own.root[variables], weights))


def _signed(normals: Float[Array, "n dim"], weights: Float[Array, " n"]) -> Float[Array, "n dim"]:
    return jnp.where(weights[:, None] < 0, -normals, normals)


def turned(mean: Float[Array, " n"], own: Whitened, direction: Float[Array, " dim"]) -> Frame:
    basis = basis_along(direction)
    return Frame(mean, full_dot(own.root, basis), full_dot(basis, own.rows))


def weighted_sum(weights: Any, terms: Array) -> Array:
    """Over the first axis. XLA fuses this sum with its terms, and vectorises it."""
    if len(terms) > 16:
        return jnp.sum(jnp.expand_dims(weights, range(1, terms.ndim)) * terms, axis=0)
    return sum((weights[n] * terms[n] for n in range(1, len(terms))), weights[0] * terms[0])
