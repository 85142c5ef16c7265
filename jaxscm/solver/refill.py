"""Advancing many runs side by side, when some need far more steps than others.

Under plain `vmap`, every run waits for the slowest. Here a fixed number of lanes take steps
together. Once a few of their runs have ended, those lanes are given runs that have yet to begin.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxscm._core.fusion import fused
from jaxscm.solver.loop import Loop, Position
from jaxscm.solver.stiffness import STEPS_PER_ITERATION

_IDLE_SHARE = 1 / 8  # Refilling copies every lane, so it waits until so many are idle.


def steps_in_lanes(loops: Loop, first: Position, lanes: int) -> Position:
    """Like `Loop.steps` for each run, along the leading axis of all arrays."""
    numbers, rest = eqx.partition(loops, eqx.is_array)

    def one_round(positions: Position) -> Position:
        # Where too few runs are left, some that have ended fill the lanes and stay as they are.
        chosen = jnp.argsort(~_going_on(loops, positions), stable=True)[:lanes]
        in_lanes, before = jax.tree.map(lambda x: x[chosen], (numbers, positions))
        after = fused(_until_some_end, eqx.combine(in_lanes, rest), before)
        return jax.tree.map(lambda x, new: x.at[chosen].set(new), positions, after)

    return jax.lax.while_loop(lambda x: _going_on(loops, x).any(), one_round, first)


def _going_on(loops: Loop, positions: Position) -> Bool[Array, " runs"]:
    return eqx.filter_vmap(lambda loop, x: loop.goes_on(x, loop.max_steps))(loops, positions)


def _until_some_end(loops: Loop, first: Position) -> Position:
    least = jnp.maximum(_going_on(loops, first).sum() - _IDLE_SHARE * len(first.t), 0)

    def one_step(_: Array, positions: Position) -> Position:
        return eqx.filter_vmap(_step_unless_ended)(loops, positions)

    # All lanes pay for the power iteration of any, so new runs join in step with the others.
    return jax.lax.while_loop(
        lambda positions: _going_on(loops, positions).sum() > least,
        lambda positions: jax.lax.fori_loop(0, STEPS_PER_ITERATION, one_step, positions),
        first,
    )


def _step_unless_ended(loop: Loop, old: Position) -> Position:
    goes_on = loop.goes_on(old, loop.max_steps)
    new = loop.step(old, goes_on)

    def chosen(one: Any, other: Any) -> Array:
        return jnp.where(goes_on, one, other)

    # Choosing between all outputs would be costly, so the step itself has left them alone.
    return jax.tree.map(chosen, new, old)._replace(outputs=new.outputs)
