"""The examples that stand for all others: the nodes of `averages/lines.py`, placed for a rule.

A line is split at the activations' kinks, wherever the output passes a bend of the loss, and around
each step in the chances of the classes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.precision import epsilon, full_dot
from jaxscm.activations.quick import quick
from jaxscm.averages.crossings import crossings
from jaxscm.averages.lines import OFFSET, Lines, Points, Ruling
from jaxscm.averages.sectors import centres_of_mass
from jaxscm.averages.vertices import vertices
from jaxscm.inputs.base import Fields
from jaxscm.rules.bends import Bends
from jaxscm.rules.labels import Frame, Labels, Outcomes, weighted_sum
from jaxscm.rules.noise import SmoothedNoise
from jaxscm.rules.residuals import OfOutputAndLabel
from jaxscm.rules.rule import PerUnit, Rule

Sums = TypeVar("Sums")
PerNode = Float[Array, "nodes lines"]

# Edges of panels at fixed values of a student unit's field, which serve however large Q grows.
_MARKS = np.array([-21, -7, -2.3, OFFSET, 2.3, 7, 21])
_ROUNDED = 4.5  # How far noise rounds a bend, over its standard deviation.


class Block(NamedTuple):
    """Some lines with their nodes."""

    x: Float[Array, "K nodes lines"]
    hidden: Float[Array, "K nodes lines"]
    output: PerNode
    outcomes: Outcomes
    u: PerNode
    omega: Float[Array, "across lines"]
    weights: PerNode
    noise: SmoothedNoise | None  # If the labels lack it so far.

    def weighted(self, function: OfOutputAndLabel) -> PerNode:
        """The nodes' weights times its mean over the label."""
        labels, chances, *_ = self.outcomes
        if self.noise is not None:
            return self.weights * self.noise.mean(function, labels[0] - self.output)
        return self.weights * weighted_sum(chances, function(self.output, labels))


class Quadrature(NamedTuple):
    """Of one cloud, at one state."""

    rule: Rule
    labels: Labels
    bends: Bends
    fields: Fields
    v: PerUnit
    frame: Frame
    ruling: Ruling
    turns: Float[Array, " turns"] | None  # Further kinks of the student.

    @classmethod
    def of(
        cls,
        rule: Rule,
        labels: Labels,
        bends: Bends,
        fields: Fields,
        v: PerUnit,
        resolution: int,
        turns: Array | None = None,
    ) -> "Quadrature":
        rule = quickly(rule)
        frame = labels.frame(rule, fields, v)
        ruling = labels.integrand.ruling(resolution)
        return cls(rule, labels, bends, fields, v, frame, ruling, turns)

    def total(self, sums: Callable[[Block], Sums]) -> Sums:
        """Over all lines, a block at a time."""
        integrand = self.labels.integrand
        if integrand.has_sectors:
            return sums(self._at_points(*self._in_sectors(), None))
        if integrand.has_vertices:
            return sums(self._on_lines(*self._between_vertices(), None))
        block = self._on_lines if self.ruling.has_lines else self._at_points
        most = integrand.lines_at_once(self.ruling.resolution)
        own = self.labels.of_lines()
        each = self.ruling.lattice().map(lambda *nodes: sums(block(*nodes)), most, own)
        return jax.tree.map(lambda x: x.sum(axis=0), each)

    def _in_sectors(self) -> tuple[Float[Array, "2 nodes"], Float[Array, " nodes"]]:
        def residual(variables: Float[Array, "2 n"]) -> Float[Array, " n"]:
            [label] = self.labels.values(self.rule, self.fields, variables)
            return label - self._output(variables)

        mean, axes, *_ = self.frame
        return centres_of_mass(mean, axes, residual, -self._bends().offsets, self.ruling)

    def _between_vertices(self) -> tuple[Float[Array, "1 lines"], Float[Array, " lines"]]:
        """ω and its weights, in place of the lattice's."""
        mean, axes, *_ = self.frame
        all_variables = np.arange(len(mean))
        variables = []
        levels = []
        for part, kinks in self._kinks():
            if self.labels.integrand.may_jump:  # Then each side has vertices of its own.
                kinks = jnp.append(kinks - epsilon() ** 0.6, kinks + epsilon() ** 0.6)
            variables.append(np.repeat(all_variables[part], len(kinks)))
            levels.append(jnp.tile(kinks, len(all_variables[part])))
        breaks = functools.partial(self._breaks, own=None)
        found = vertices(mean, axes, np.concatenate(variables), jnp.concatenate(levels), breaks)
        omega, weights = self.ruling.split_across(found)
        return (omega - jnp.sum(weights * omega))[None], weights  # Centred as u is.

    def _lines(self, omega: Float[Array, "across lines"]) -> Lines:
        mean, axes, *_ = self.frame
        return Lines(mean[:, None] + full_dot(axes[:, 1:], omega), axes[:, :1])

    def _on_lines(self, omega: Array, weights: Float[Array, " lines"], own: Any) -> Block:
        u, along = self.ruling.split(self._breaks(self._lines(omega), own))
        block = self._block(u, omega, weights[None] * along, own)
        # Then a constant δ has J = 0 exactly, however short the unit.
        return block._replace(u=u - jnp.sum(along * u, axis=0))

    def _at_points(self, points: Array, weights: Float[Array, " lines"], own: Any) -> Block:
        """Each counts as a line with one node."""
        return self._block(points[:1], points[1:], weights[None], own)

    def _block(self, u: PerNode, omega: Array, weights: PerNode, own: Any) -> Block:
        variables = self._lines(omega).at(u)
        x = variables[: len(self.v)]
        hidden = self.rule.student(x)
        outcomes = self.labels.outcomes(self.rule, self.fields, self.frame, variables, own)
        is_smoothed = self.labels.integrand.is_smoothed
        noise = SmoothedNoise.of(self.rule.noise_std, self.bends) if is_smoothed else None
        return Block(x, hidden, weighted_sum(self.v, hidden), outcomes, u, omega, weights, noise)

    def _output(self, variables: Array) -> Array:
        return weighted_sum(self.v, self.rule.student(variables[: len(self.v)]))

    def _breaks(self, lines: Lines, own: Any) -> Points:
        integrand = self.labels.integrand
        students = lines.part(np.s_[: len(self.v)])
        kinks = jnp.vstack([lines.part(part).reaching(levels) for part, levels in self._kinks()])
        marks = students.reaching(_MARKS if integrand.has_marks else _MARKS[:0])
        marks = jax.lax.stop_gradient(marks)
        found = [marks, jax.lax.stop_gradient(self.labels.steps(self.frame, lines, own))]
        if integrand.has_kinks:
            found.append(kinks)
        if integrand.roots:
            found.append(self._at_bends(lines, jnp.vstack([kinks, marks])))
        return jnp.vstack(found)

    def _kinks(self) -> list[tuple[slice, Array]]:
        """The variables of the student and of the teacher, each with its kinks and folds."""
        of_student = jnp.asarray(self.rule.student.kinks)
        if self.rule.surrogate is not None:
            of_student = jnp.append(of_student, self.rule.backward.kinks)
        if self.turns is not None:
            of_student = jnp.append(of_student, self.turns)
        of_teacher = jnp.asarray(self.rule.teacher.kinks)
        of_student, of_teacher = map(jnp.append, (of_student, of_teacher), self.labels.folds())
        return [(np.s_[: len(self.v)], of_student), (self.labels.teacher_variables(), of_teacher)]

    def _bends(self) -> Bends:
        if self.labels.integrand.is_smoothed:
            return self.bends.widened(_ROUNDED * self.rule.noise_std)
        return self.bends

    def _at_bends(self, lines: Lines, kinks: Points) -> Points:
        bends = self._bends()

        def past_bends(u: Points) -> Float[Array, "levels points lines"]:
            variables = lines.at(u)
            labels = self.labels.values(self.rule, self.fields, variables)
            return self._output(variables) - bends.at(labels)

        grid = self.ruling.grid(2 * self.ruling.panels)
        slots = len(jax.eval_shape(past_bends, grid[:, None])) * self.labels.integrand.roots
        return crossings(past_bends, grid, kinks, slots, self.ruling.iterations).places


def quickly(rule: Rule) -> Rule:
    return rule._replace(student=quick(rule.student), teacher=quick(rule.teacher))
