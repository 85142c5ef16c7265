"""diffrax's loop, with two additions: it can pause and resume, and it ends exactly at `until`.

A paused run's whole state is one flat vector, so the program that begins a run also continues it,
and the result does not depend on where the pauses fall.

Nothing here calls back to the host. A program with a callback cannot be cached on disk, and fails
where JAX has no CPU device. That rules out diffrax's checks of the output times, which have been
checked before, and the derivative of its root finder.
"""

from typing import Any

import diffrax
import equinox as eqx
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxscm._core.fusion import fused
from jaxscm._core.internals import LoopState, with_output_times
from jaxscm._core.precision import Scalar
from jaxscm.flow.base import Flow
from jaxscm.solver.options import Resumption
from jaxscm.solver.target import first_root

# A bound on the copies of y that a loop holds: a step's stages, the waypoints, and the samples and
# errors of a slow part. The exact count is known only once the loop has been traced.
_MOST_COPIES = 96


def paused_size(flow: Flow, times: int) -> int:
    """The length of a `Resumption`'s state."""
    return times * (flow.saved_size + 1) + _MOST_COPIES * (flow.size + 1)


class Loop(diffrax.AbstractAdjoint):
    """Adds `end`, the last time and state, and `paused` to the solution's `stats`."""

    reverse: diffrax.AbstractAdjoint | None  # None for values and for forward mode.
    times: Float[Array, " time"]
    resumption: Resumption | None

    def loop(self, **inputs: PyTree) -> Any:
        inputs["saveat"] = with_output_times(inputs["saveat"], self.times)
        if self.reverse is None:
            state, paused = fused(_forward, inputs | {"resumption": self.resumption})
        else:
            state = self.reverse.loop(**inputs)[0]
            paused = None
        return state, {"end": _end(LoopState(state), inputs), "paused": paused}


def _forward(resumption: Resumption | None, init_state: Any, **inputs: PyTree) -> Any:
    """The last state, and the same as a vector. The controller ends the loop at a pause."""
    if resumption is None:
        return diffrax.ForwardMode().loop(init_state=init_state, **inputs)[0], None
    may_jump = inputs["args"].jumps is not None
    carried, fixed = LoopState(init_state).split(may_jump)
    fresh, unravel = ravel_pytree(carried)
    carried = unravel(jnp.where(resumption.taken, resumption.state[: len(fresh)], fresh))
    state = diffrax.ForwardMode().loop(init_state=eqx.combine(carried, fixed), **inputs)[0]
    last = LoopState(state)
    carried, _ = LoopState(last.unpaused()).split(may_jump)
    paused = jnp.pad(ravel_pytree(carried)[0], (0, len(resumption.state) - len(fresh)))
    # A pause that falls on the last step is none.
    return last.unpaused(last.t >= inputs["t1"]), paused


def _end(state: LoopState, inputs: dict[str, Any]) -> tuple[Scalar, Array]:
    """The last time and state: those at the event, if it has happened within the last step."""
    event = inputs["event"]
    if event is None:
        return state.t, state.y
    between = state.last_step(inputs["solver"])

    def y_at(t: Scalar) -> Array:
        return jnp.where(state.met_event, between.evaluate(t), state.y)

    t = first_root(lambda t: event.cond_fn(t, y_at(t), inputs["args"]), between.t0, between.t1)
    return jnp.where(state.met_event, t, state.t), y_at(t)
