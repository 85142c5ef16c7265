"""Where functions of one variable change their sign, so that a quadrature can be split there."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxscm._core.precision import epsilon, minuscule
from jaxscm.averages.grids import ascending
from jaxscm.averages.lines import Points

Switches = Callable[[Points], Float[Array, "functions points lines"]]


class Crossings(NamedTuple):
    """A slot that is not needed holds the last point of the search, and has no rise."""

    places: Float[Array, "slots lines"]
    rises: Float[Array, "slots lines"]  # 1 where a function turns positive, and −1 where it stops.


def crossings(
    switches: Switches,
    grid: Float[np.ndarray, " points"],
    kinks: Points,
    slots: int,
    iterations: int,
) -> Crossings:
    """On each line the first few between the ends of the `grid`, with their derivatives.

    Two between the same neighbours are missed. A function may jump or be flat beside one of the
    `kinks`, so each of those gets a tiny cell of its own, and a crossing there moves with it.
    """
    tiny = epsilon() ** 0.6
    lines = kinks.shape[1]
    edges = jnp.broadcast_to(grid[:, None], (len(grid), lines))
    if len(kinks):
        beside = jnp.clip(jnp.vstack([kinks - tiny, kinks + tiny]), grid[0], grid[-1])
        edges = ascending(jnp.vstack([edges, beside]), axis=0)
    values = jax.lax.stop_gradient(switches(edges))
    changes = (values[:, 1:] > 0) != (values[:, :-1] > 0)
    found, index = _first(changes.reshape(-1, lines), slots)
    which, cell = jnp.divmod(index, len(edges) - 1)
    low, high = _ends(edges, cell)
    before, after = _ends(values.reshape(-1, lines), which * len(edges) + cell)
    rises = jnp.where(found, jnp.where(after > 0, 1.0, -1.0), 0)
    is_smooth = found & (high - low > 3 * tiny)
    known = jnp.where(found, (low + high) / 2, grid[-1])

    def rising(u: Points) -> Points:
        own = jnp.where(which == np.arange(len(values))[:, None, None], switches(u), 0).sum(axis=0)
        return jnp.where(is_smooth, rises * own, u - known)

    def solve(function: Callable[[Points], Points], guess: Points) -> Points:
        found = _newton(function, low, guess, high, iterations)
        return jnp.where(is_smooth, found, known)

    secant = low + (high - low) * before / jnp.where(found, before - after, 1)
    guess = jax.lax.stop_gradient(jnp.where(jnp.isfinite(secant), secant, known))
    return Crossings(jax.lax.custom_root(rising, guess, solve, _divided), rises)


def _first(flags: Bool[Array, "cells lines"], count: int) -> tuple[Array, Array]:
    """For each of the first `count` that are set: whether it exists, and its index or 0."""
    cells, lines = flags.shape
    places = jnp.where(flags, np.arange(cells, dtype=np.int32)[:, None], cells)

    def following(last: Array, _: None) -> tuple[Array, Array]:
        found = jnp.where(places > last, places, cells).min(axis=0)
        return found, found

    index = jax.lax.scan(following, jnp.full(lines, -1, np.int32), length=count)[1]
    return index < cells, jnp.where(index < cells, index, 0)


def _ends(values: Points, cell: Int[Array, "slots lines"]) -> list[Points]:
    """The values at both ends of these cells."""
    return [jnp.take_along_axis(values, cell + n, 0, mode="promise_in_bounds") for n in (0, 1)]


def _newton(
    rising: Callable[[Points], Points], low: Points, guess: Points, high: Points, iterations: int
) -> Points:
    """A step that would leave the bracket halves it instead."""

    def improve(_: int, bracket: tuple[Points, ...]) -> tuple[Points, ...]:
        low, u, high = bracket
        value, slope = jax.jvp(rising, [u], [jnp.ones_like(u)])
        low = jnp.where(value < 0, u, low)
        high = jnp.where(value < 0, high, u)
        step = u - value / slope
        return low, jnp.where((low <= step) & (step <= high), step, (low + high) / 2), high

    return jax.lax.fori_loop(0, iterations, improve, (low, guess, high))[1]


def _divided(linear: Callable[[Points], Points], change: Points) -> Points:
    slope = linear(jnp.ones_like(change))
    is_flat = jnp.abs(slope) < minuscule()
    return change * jnp.where(is_flat, 0, 1 / jnp.where(is_flat, 1, slope))
