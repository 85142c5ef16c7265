"""Two switches of a user's function that lie at the same point.

They are followed as one. That is right for a number that moves both alike. One that parts them
opens a piece of the function that was never evaluated, and which piece depends on the direction.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxscm._core.precision import Scalar, epsilon
from jaxscm._core.switches import MOST_STAIRS, Decide, Decisions, changes_at, next_switch

_MOST_JUMPS = 256

Moves = tuple[int, ...]  # The places of the numbers that may be differentiated.


def first_jumps(decide: Decide, first: Scalar, last: Scalar) -> Float[Array, " jumps"]:
    """The earliest points at which it may jump, however close. The rest is filled with infinity."""

    def advance(found: tuple[Scalar, Int[Array, ""], Array]) -> tuple[Scalar, Array, Array]:
        start, tries, points = found
        point = next_switch(decide, start, last, (first, last))
        may_jump = jnp.any(changes_at(decide, point) & (decide(point).may_jump > 0))
        points = points.at[points.argmax()].set(jnp.where(may_jump, point, jnp.inf))
        return point * (1 + 16 * epsilon()), tries + 1, points

    def goes_on(found: tuple[Scalar, Int[Array, ""], Array]) -> Bool[Array, ""]:
        start, tries, points = found
        return (start < last) & (tries < MOST_STAIRS) & jnp.isinf(points[-1])

    none = jnp.full(_MOST_JUMPS, jnp.inf)
    return jax.lax.while_loop(goes_on, advance, (first, jnp.zeros((), int), none))[2]


def parting(
    decide: Callable[[Sequence[Array], Scalar], Decisions],
    numbers: Sequence[Array],
    moves: Moves,
    points: Float[Array, " n"],
    with_corners: bool,
) -> tuple[Float[Array, " n"], Bool[Array, " n"]]:
    """At each point: how far the numbers have moved its switches apart, and whether they do."""
    moving = {n: numbers[n] for n in moves}
    fixed, at_rest = jax.lax.stop_gradient((numbers, moving))

    def triggers(moving: dict[int, Array], x: Scalar) -> Array:
        return decide([moving.get(n, number) for n, number in enumerate(fixed)], x).triggers

    def at(x: Scalar) -> tuple[Scalar, Bool[Array, ""]]:
        slopes = jax.jvp(lambda x: triggers(at_rest, x), [x], [jnp.ones_like(x)])[1]
        counts = changes_at(lambda x: decide(fixed, x), x) & jnp.isfinite(slopes + 1 / slopes)
        counts &= with_corners | (decide(fixed, x).may_jump > 0)
        pull_back = jax.vjp(lambda moving: triggers(moving, x), at_rest)[1]

        def motion(weights: Array) -> dict[int, Array]:
            return pull_back(jnp.where(counts, weights / slopes, 0))[0]

        # Unequal, so that no two gaps cancel, and whole, so that equal motions do.
        ranks = jnp.cumsum(counts)
        weights = jnp.where(counts, ranks, 0).astype(x.dtype) ** 3
        of_all = motion(weights)
        of_first = motion(weights.sum() * (ranks == 1))
        position = jnp.zeros_like(x)
        is_here = jnp.array(False)
        for n, number in moving.items():
            gap = of_all[n] - of_first[n]
            parts = jnp.abs(gap) > epsilon() ** 0.5 * jnp.abs(of_first[n])
            position += jnp.sum(jnp.where(parts, jnp.where(parts, gap, 0) * number, 0))
            is_here |= parts.any()
        return position, is_here

    return jax.vmap(at)(jax.lax.stop_gradient(points))
