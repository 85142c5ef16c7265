"""The loop over steps. diffrax's solvers take each step, through their public `init` and `step`.

`diffeqsolve` has a loop of its own, but that one cannot pause, and calls back to the host for its
checks and its root finder. A program with a callback cannot be cached on disk, and fails where JAX
has no CPU device.

A paused run's whole position is one flat vector, so the program that begins a run also continues
it, and the result does not depend on where the pauses fall.
"""

import functools
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxscm._core.fusion import fused
from jaxscm._core.internals import while_loop
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.flow.base import Flow, Y
from jaxscm.solver.controller import ControllerState, StableController
from jaxscm.solver.multirate import Arguments, rates
from jaxscm.solver.options import Resumption
from jaxscm.solver.stepper import LoopKind
from jaxscm.solver.target import first_root

TERM = diffrax.ODETerm(rates)
# A bound on the copies of y in a `Position`: a step's stages, the waypoints, and the samples and
# errors of a slow part. The exact count is known only once the solver has been traced.
_MOST_COPIES = 96


def paused_size(flow: Flow, times: int) -> int:
    """The length of a `Resumption`'s state."""
    return times * flow.saved_size + _MOST_COPIES * (flow.size + 1)


def loop_kind(adjoint: diffrax.AbstractAdjoint | None) -> LoopKind:
    """The kind of loop that this adjoint stands for."""
    if isinstance(adjoint, diffrax.RecursiveCheckpointAdjoint):
        return "checkpointed"
    return "bounded" if isinstance(adjoint, diffrax.DirectAdjoint) else "lax"


class OutputBuffer(NamedTuple):
    filled: Int[Array, ""]
    saved: Any  # The saved part of y at each output time. Within the loop, it can only be written.


class Position(NamedTuple):
    """All that passes from one step to the next."""

    t: Scalar
    y: Y
    step_end: Scalar
    jumped: Bool[Array, ""] | None  # Whether the rates have just jumped. None if they never do.
    solver: PyTree
    controller: ControllerState
    steps: Int[Array, ""]  # Those that were rejected count too.
    is_lost: Bool[Array, ""]
    outputs: OutputBuffer
    last_step: dict[str, Array] | None  # The arguments of its interpolation, if there is a target.
    met_target: Bool[Array, ""]
    progress: PyTree


class Loop(eqx.Module):
    solver: Any
    controller: StableController
    field: Arguments
    t0: Scalar
    t1: Scalar
    times: Float[Array, " time"]  # To save at. Those past t1 stay empty.
    until: Scalar | None
    meter: diffrax.AbstractProgressMeter
    adjoint: diffrax.AbstractAdjoint | None
    max_steps: int = eqx.field(static=True)

    def run(self, y0: Y, resumption: Resumption | None) -> tuple[Position, Array | None]:
        """The last position. With a `resumption`, also the state for the next one."""
        first = self._beginning(y0)
        if resumption is None:
            last = fused(Loop._steps, self, first, self.max_steps)
            self.meter.close(last.progress)
            return last, None
        fresh, unravel = ravel_pytree(first)
        first = unravel(jnp.where(resumption.taken, resumption.state[: len(fresh)], fresh))
        last = fused(Loop._steps, self, first, resumption.pause_at)
        return last, jnp.pad(ravel_pytree(last)[0], (0, len(resumption.state) - len(fresh)))

    def goes_on(self, position: Position) -> Bool[Array, ""]:
        return (position.t < self.t1) & ~position.is_lost & ~position.met_target

    def end(self, last: Position) -> tuple[Scalar, Y]:
        """The last time and state: those at the target, if the last step has passed it."""
        until = self.until
        if until is None or last.last_step is None:
            return last.t, last.y
        between = self.solver.interpolation_cls(**last.last_step)

        def y_at(t: Scalar) -> Y:
            return jnp.where(last.met_target, between.evaluate(t), last.y)

        def excess(t: Scalar) -> Scalar:
            """Nearly linear in t where the measure decays, and finite where it is zero."""
            return jnp.log((self.field.flow.measure(t, y_at(t)) / until + 1) / 2)

        t = first_root(excess, between.t0, between.t1)
        return jnp.where(last.met_target, t, last.t), y_at(t)

    def _beginning(self, y0: Y) -> Position:
        step_end, controller = self.controller.beginning_at(self.field, self.t0, y0)
        step_end = jnp.minimum(step_end, self.t1)
        solver = self.solver.init(TERM, self.t0, step_end, y0, self.field)
        last_step = None
        if self.until is not None:
            first_step = TERM, self.t0, step_end, y0, self.field, solver, False
            shapes = eqx.filter_eval_shape(self.solver.step, *first_step)[2]
            last_step = {"t0": self.t0, "t1": step_end, **jax.tree.map(jnp.zeros_like, shapes)}
        no = jnp.array(False)
        zero = jnp.zeros((), int)
        saved = jnp.zeros((len(self.times), *self.field.flow.saved(y0).shape), y0.dtype)
        return Position(
            t=self.t0,
            y=y0,
            step_end=step_end,
            jumped=None if self.field.jumps is None else no,
            solver=solver,
            controller=controller,
            steps=zero,
            is_lost=no,
            outputs=OutputBuffer(zero, saved),
            last_step=last_step,
            met_target=no,
            progress=self.meter.init(),
        )

    def _steps(self, first: Position, limit: Any) -> Position:
        return while_loop(
            lambda position: self.goes_on(position) & (position.steps < limit),
            self._step,
            first,
            kind=loop_kind(self.adjoint),
            max_steps=self.max_steps,
            buffers=lambda position: position.outputs.saved,
            checkpoints=getattr(self.adjoint, "checkpoints", None),
        )

    def _step(self, old: Position) -> Position:
        jumped = False if old.jumped is None else old.jumped
        y1, error, dense, solver, _ = self.solver.step(
            TERM, old.t, old.step_end, old.y, self.field, old.solver, jumped
        )
        # A step that has met a NaN is rejected, like any other that is too long.
        error = jax.tree.map(lambda x: jnp.where(jnp.isnan(x), jnp.inf, x), error)
        order = self.solver.error_order(TERM)
        decision = self.controller.decide(
            self.field, old.t, old.step_end, old.y, y1, error, order, old.controller
        )

        if_kept = functools.partial(jax.tree.map, functools.partial(jnp.where, decision.kept))
        t = jnp.minimum(decision.start, self.t1)
        y = if_kept(y1, old.y)
        step = {"t0": old.t, "t1": old.step_end, **dense}
        met_target = old.met_target
        if self.until is not None:
            met_target = self.field.flow.measure(t, y) <= self.until
        return Position(
            t=t,
            y=y,
            step_end=self._within_the_run(t, decision.end, decision.kept),
            jumped=None if old.jumped is None else if_kept(decision.jumped, old.jumped),
            solver=if_kept(solver, old.solver),
            controller=decision.state,
            steps=old.steps + 1,
            is_lost=decision.is_lost,
            outputs=self._saved(old.outputs, self.solver.interpolation_cls(**step), decision.kept),
            last_step=None if self.until is None else step,
            met_target=met_target,
            progress=self.meter.step(old.progress, (t - self.t0) / (self.t1 - self.t0)),
        )

    def _within_the_run(self, start: Scalar, end: Scalar, kept: Bool[Array, ""]) -> Scalar:
        """A step's end that leaves no sliver before t1, which could not be interpolated."""
        is_last = end > self.t1 * (1 - 100 * epsilon())
        # A last step that was rejected must not be tried again at the same length.
        return jnp.where(is_last, jnp.where(kept, self.t1, (start + self.t1) / 2), end)

    def _saved(self, outputs: OutputBuffer, between: Any, kept: Bool[Array, ""]) -> OutputBuffer:
        """With those output times filled in that the step `between` covers."""

        def is_covered(outputs: OutputBuffer) -> Bool[Array, ""]:
            is_left = outputs.filled < len(self.times)
            return kept & is_left & (self.times[outputs.filled] <= between.t1)

        def fill(outputs: OutputBuffer) -> OutputBuffer:
            value = self.field.flow.saved(between.evaluate(self.times[outputs.filled]))
            return OutputBuffer(outputs.filled + 1, outputs.saved.at[outputs.filled].set(value))

        return while_loop(
            is_covered,
            fill,
            outputs,
            kind=loop_kind(self.adjoint),
            max_steps=len(self.times),
            buffers=lambda outputs: outputs.saved,
            checkpoints=len(self.times),
        )
