"""The means and the mean products of what one example pushes the network by.

The rates need only the means. The scatter of real runs needs the products too, and those hold up to
four factors of δ. So they are averaged over all fields at once, whatever the loss.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.lanes import stored
from jaxscm._core.precision import full_dot
from jaxscm.averages.quartic.base import symmetric_from_upper
from jaxscm.inputs.base import Fields
from jaxscm.rules.by_lines import LineAverages
from jaxscm.rules.labels import weighted_sum
from jaxscm.rules.nodes import Block, PerNode, Quadrature
from jaxscm.rules.rule import PerUnit, Rule


class Push(NamedTuple):
    """Of one example. z holds the L fields less their means, and e their normal coordinates."""

    delta: PerUnit
    hidden: PerUnit  # s g ψ
    delta_e: Float[Array, "K E"]
    delta_delta: Float[Array, "K K"]

    @classmethod
    def of(cls, numbers: Float[Array, " n"], K: int) -> "Push":
        """From the order in which `Pushes` holds them."""
        pairs = K * (K + 1) // 2
        delta, hidden, delta_e, upper = jnp.split(numbers, [K, 2 * K, len(numbers) - pairs])
        return cls(delta, hidden, delta_e.reshape(-1, K).T, symmetric_from_upper(upper, K))


class Pushes(NamedTuple):
    """Within one cloud, and for one mask of dropout."""

    mean: Float[Array, " n"]
    products: Float[Array, "n n"]
    rows: Float[Array, "E L"]  # The covariance of any variable with e is that with z, times these.


class _Factors(NamedTuple):
    """Some numbers of a `Push`: each is its value here times ψ^power ν^degree."""

    values: Float[Array, "n nodes lines"]
    power: int
    degree: int = 0  # ν is the coordinate that a class leaves to a closed form.


def pushes(averages: LineAverages, rule: Rule, fields: Fields, v: PerUnit, mask: PerUnit) -> Pushes:
    nodes = averages.for_learning(rule, fields, mask * v)
    gain = mask * rule.backward_weights(v)
    sums = nodes.total(functools.partial(_sums, nodes, gain, mask))
    return Pushes(sums[0, 1:], sums[1:, 1:], nodes.frame.rows)


def _sums(nodes: Quadrature, gain: PerUnit, mask: PerUnit, block: Block) -> Float[Array, "n n"]:
    """Of the products of (1, push) with itself."""
    slopes = stored(gain[:, None, None] * nodes.rule.backward._value_and_slope(block.x)[1])
    u = jnp.broadcast_to(block.u, block.output.shape)
    e = jnp.vstack([u[None], jnp.broadcast_to(block.omega[:, None], (len(block.omega), *u.shape))])
    with_e = (e[:, None] * slopes).reshape(-1, *u.shape)
    i, k = np.triu_indices(len(slopes))
    groups = [
        _Factors(jnp.ones_like(u)[None], 0),
        _Factors(jnp.vstack([slopes, mask[:, None, None] * block.hidden, with_e]), 1),
        *([] if block.outcomes.pulls is None else [_Factors(slopes, 1, 1)]),
        _Factors(slopes[i] * slopes[k], 2),
    ]
    labels, *by_degree = block.outcomes
    signals = stored(nodes.rule.signal(block.output, labels))

    @functools.cache
    def weights(power: int, degree: int) -> PerNode:
        return stored(block.weights * weighted_sum(by_degree[degree], signals**power))

    @functools.cache
    def between(first: int, second: int) -> Array:
        if second < first:
            return between(second, first).T
        one, other = groups[first], groups[second]
        weighted = weights(one.power + other.power, one.degree + other.degree) * one.values
        return full_dot(_flat(weighted), _flat(other.values).T)

    indices = range(len(groups))
    return jnp.block([[between(first, second) for second in indices] for first in indices])


def _flat(values: Float[Array, "n nodes lines"]) -> Float[Array, "n points"]:
    return values.reshape(len(values), -1)
