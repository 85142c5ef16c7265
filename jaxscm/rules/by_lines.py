"""The averages of any loss, from the rule for one example at each node of a `Quadrature`.

δ may jump, so autodiff would give a wrong J. It comes from Stein's lemma instead: for standard
normal coordinates e = W z, J = ⟨δ eᵀ⟩ W.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._core.batching import looped_vmap
from jaxscm._core.precision import FULL, Scalar, full_dot
from jaxscm.averages import Scheme
from jaxscm.inputs.base import Fields, TeacherFields
from jaxscm.rules.bends import Bends
from jaxscm.rules.classes import ClusterClasses, TeacherClasses
from jaxscm.rules.labels import Labels, RealLabels, turns_of, weighted_sum
from jaxscm.rules.nodes import Block, PerNode, Quadrature, Sums, quickly
from jaxscm.rules.plan import Integrand, LinePlan
from jaxscm.rules.residuals import OfOutputAndLabel
from jaxscm.rules.rule import Drive, PerUnit, Rule, RuleAverages
from jaxscm.rules.signs import sign_of_weights


class LineAverages(RuleAverages):
    bends: Bends
    turns: Float[Array, " turns"]  # Where g′ changes its sign, if the rule takes that.
    clean: Labels
    noisy: Labels | None  # None if they change with time, or are not needed.

    def __init__(self, rule: Rule, teacher: TeacherFields, scheme: Scheme) -> None:
        plan: LinePlan = scheme.lines
        self.scheme = scheme
        self.bends = Bends.of(rule.bending, plan.bends)
        self.turns = turns_of(rule.backward, plan.turns)
        self.clean = _labels(plan.testing, rule, teacher, scheme)
        self.noisy = None
        if plan.learning is not None and not callable(rule.noise_std):
            self.noisy = _labels(plan.learning, rule, teacher, scheme)

    def for_learning(self, rule: Rule, fields: Fields, v: PerUnit) -> Quadrature:
        scheme = self.scheme
        labels = self.noisy or _labels(scheme.lines.learning, rule, fields.teacher, scheme)
        return Quadrature.of(rule, labels, self.bends, fields, v, scheme.resolution, self.turns)

    def drive(self, rule: Rule, fields: Fields, v: PerUnit, slow: Array | None) -> Drive:
        f = rule.backward_weights(v)
        if rule.dropout is None:
            return _drive(self.for_learning(rule, fields, v), f)

        # The loss is not linear in the masks, so each has an average of its own.
        def masked(mask: PerUnit) -> Drive:
            found = _drive(self.for_learning(rule, fields, mask * v), mask * f)
            return found._replace(hidden=mask * found.hidden)

        return over_masks(masked, rule.dropout, len(v))

    def eps_g(self, rule: Rule, fields: Fields, v: PerUnit) -> Scalar:
        rule = rule._replace(noise_std=0.0, label_flip=None)
        at_zero = Bends(jnp.zeros(1), jnp.zeros(1))  # Where the output's class changes.
        nodes = Quadrature.of(rule, self.clean, at_zero, fields, v, self.scheme.resolution)
        return _mean(nodes, rule.error)

    def loss(self, rule: Rule, fields: Fields, v: PerUnit) -> Scalar:
        return _mean(self.for_learning(rule, fields, v), rule.cost)


def over_masks(function: Callable[[PerUnit], Sums], dropout: Scalar, K: int) -> Sums:
    """Its mean over all of dropout's masks."""

    def weighted(is_on: PerUnit) -> Sums:
        chance = jnp.prod(jnp.where(is_on, 1 - dropout, dropout))
        return jax.tree.map(lambda x: chance * x, function(is_on / (1 - dropout)))

    patterns = jnp.array([*itertools.product([0.0, 1.0], repeat=K)])
    return jax.tree.map(lambda x: x.sum(axis=0), looped_vmap(weighted)(patterns))


def _labels(integrand: Integrand, rule: Rule, teacher: TeacherFields, scheme: Scheme) -> Labels:
    if not rule.classify:
        return RealLabels(integrand, rule)
    if teacher.label is None:
        return TeacherClasses(integrand, quickly(rule), teacher, scheme.resolution)
    return ClusterClasses(integrand)


def _mean(nodes: Quadrature, function: OfOutputAndLabel) -> Scalar:
    return nodes.total(lambda block: _summed(block.weighted(function)))


def _drive(nodes: Quadrature, f: PerUnit) -> Drive:
    """`f` stands for v in the backward pass."""
    rule = nodes.rule

    def followed(x: Array) -> Array:
        """A factor of δ, as the first layer takes it."""
        return jnp.sign(x) if rule.takes_sign else x

    def signal(output: Array, label: Array) -> Array:
        return followed(rule.signal(output, label))

    def sums(block: Block) -> tuple[Array, ...]:
        labels, _, pulls, _ = block.outcomes
        slopes = rule.backward._value_and_slope(block.x)[1]
        mean = block.weighted(rule.signal)
        push = block.weighted(signal) if rule.takes_sign else mean
        square = block.weighted(lambda *example: signal(*example) ** 2)
        moments = [push * block.u]
        if pulls is not None:
            moments.append(block.weights * weighted_sum(pulls, signal(block.output, labels)))

        def of_unit(slope: PerNode, hidden: PerNode) -> tuple[Array, ...]:
            delta = _summed(slope * mean)
            slope = followed(slope)
            of_lines = jnp.sum(slope * push, axis=0)
            by_u, *by_nu = (_summed(slope * moment) for moment in moments)
            return (
                delta if rule.takes_sign else of_lines.sum(),
                jnp.hstack([by_u, full_dot(block.omega, of_lines), *by_nu]),
                _inner(followed(slopes), slope * square),
                _inner(followed(slopes), slope * block.weights),
                _summed(hidden * mean),
            )

        # In a loop, XLA stores what the units share, and vectorises what each does with it.
        return looped_vmap(of_unit)(slopes, block.hidden)

    delta, by_coordinate, *products, hidden = nodes.total(sums)
    delta_delta, slopes = ((x + x.T) / 2 for x in products)
    backward = sign_of_weights(f) if rule.takes_sign else f
    J = backward[:, None] * full_dot(by_coordinate, nodes.frame.rows)
    gain = jnp.outer(backward, backward)
    if rule.takes_sign:  # A square has no jump at zero.
        gain = jnp.where(jnp.eye(len(f)), jnp.sign(f) ** 2, gain)
    return Drive(
        delta=None if nodes.fields.mean is None else f * delta,
        J=J,
        delta_z=full_dot(J, nodes.fields.C),
        delta_delta=gain * delta_delta,
        noise_gain=gain * slopes if rule.is_plain else None,
        slopes=slopes,
        hidden=hidden,
    )


def _summed(terms: PerNode) -> Scalar:
    """Along each line first, which a CPU can do for many lines at once."""
    return terms.sum(axis=0).sum()


def _inner(each: Float[Array, "K nodes lines"], factor: PerNode) -> PerUnit:
    if len(each) == 1:  # Then there is no loop, and a contraction would go one node at a time.
        return _summed(each[0] * factor)[None]
    return jnp.tensordot(each, factor, 2, precision=FULL)
