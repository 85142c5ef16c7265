"""The compiled core: a flow in, its trajectory and a status out, and nothing raised.

One function, `_trajectory`, integrates dy/dt = f(t, y). It is traced for values alone,
for forward mode or for reverse mode, which differ in the adjoint and in the default solver.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxscm._core.batching import on_cpu
from jaxscm._core.differentiation import in_any_mode, in_the_faster_mode, nan_unless
from jaxscm._core.errors import RUNAWAY, Status
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.flow.base import Flow, Named, Y
from jaxscm.solver.controller import StableController, stable_reach
from jaxscm.solver.jumps import Jumps
from jaxscm.solver.loop import Loop, loop_kind
from jaxscm.solver.multirate import Arguments, History, Multirate, first_interval
from jaxscm.solver.options import Job
from jaxscm.solver.radau import Radau5
from jaxscm.solver.stabilized import Stabilized6
from jaxscm.solver.stepper import completed, guarded
from jaxscm.solver.target import WatchingTarget

# Where the rates may hold a feature that no search finds, no step may be too long.
_LEAST_STEPS = 100
# Reverse mode keeps this many steps, if they fit in so many numbers, and recomputes the others.
_CHECKPOINTS = 400
_CHECKPOINT_NUMBERS = 2**25
_STATES_PER_CHECKPOINT = 20  # Most of them are the waypoints.


class Trajectory(NamedTuple):
    over_time: Named  # NaN at the times that the run did not reach.
    final: Named
    end: Scalar  # The last time reached. It has no derivative.
    status: Int[Array, ""]
    steps: Int[Array, ""]
    errors: Named  # From the flow's `audit`.
    paused: Float[Array, " n"] | None  # For the next `Resumption`, if the job had one.


def integrate(job: Job, forward: bool = False) -> Trajectory:
    """`forward` says that it is known to be differentiated in forward mode."""

    def using(adjoint: diffrax.AbstractAdjoint | None) -> Callable[[Job], Any]:
        return lambda job: _trajectory(job.with_adjoint(adjoint))

    run: Callable[[Job], Any]
    if job.stepping.adjoint or job.resumption:
        run = _trajectory
    elif forward:
        run = in_any_mode(using(diffrax.ForwardMode()))
    else:
        fitting = _CHECKPOINT_NUMBERS // (_STATES_PER_CHECKPOINT * job.flow.size)
        reverse = diffrax.RecursiveCheckpointAdjoint(max(8, min(_CHECKPOINTS, fitting)))
        run = in_the_faster_mode(using(None), using(diffrax.ForwardMode()), using(reverse))
    (over_time, final), (reached, outcome) = run(job)
    usable = outcome["status"] != Status.BAD_INPUT
    over_time = jax.tree.map(lambda x: nan_unless(usable & reached, x.T).T, over_time)
    final = jax.tree.map(lambda x: nan_unless(usable, x), final)
    return Trajectory(over_time, final, **outcome)


def fits_one_kernel(job: Job) -> bool:
    is_plain = isinstance(job.stepping.solver, diffrax.AbstractERK | None) and job.until is None
    is_small = len(job.times) <= 4096 and job.flow.is_small
    return on_cpu() and is_plain and is_small and not job.progress


@jax.jit
def _trajectory(job: Job) -> Any:
    """The results that have derivatives, and then the others. No adjoint means values alone."""
    flow, t0, y0 = job.flow.begun(differentiated=job.stepping.adjoint is not None)
    times = job.times
    if job.valid is not None:  # Bad input becomes a run of length zero, so it holds up no batch.
        t0 = jnp.where(job.valid, t0, 0)
        times = jnp.where(job.valid, times, 0)
    t1 = times[-1]
    if job.until is not None:
        t1 = jnp.where(flow.measure(t0, y0) > job.until, t1, t0)

    loop = _loop(job, flow, times, t0, t1, y0)
    last, paused = loop.run(y0, job.resumption)
    end, final_y = loop.end(last)
    out_of_steps = loop.goes_on(last)
    is_paused = out_of_steps & (last.steps < job.stepping.max_steps)

    # Unreached times hold the final state for now, which keeps NaN out of the other gradients.
    reached = times <= end
    filled, saved = last.outputs
    is_saved = jnp.expand_dims(reached & (jnp.arange(len(times)) < filled), range(1, saved.ndim))
    saved = jnp.where(is_saved, saved, flow.saved(final_y))
    distinct = jnp.where(is_paused, 1, jnp.sum(times < times[-1]) + 1)
    results = flow.over_time(times, saved, distinct), flow.final(end, final_y)

    flow, control, end, y = jax.lax.stop_gradient((flow, last.controller, end, final_y))
    is_accurate, errors = flow.audit(control.record.evidence(end, y))
    is_lost = last.is_lost & ~last.met_target
    causes = {
        Status.BAD_INPUT: False if job.valid is None else ~job.valid,
        Status.MAX_STEPS: out_of_steps,
        Status.DIVERGED: is_lost & _has_run_away(flow, y0, end, y, control.stiffness.radius),
        Status.NUMERICAL_FAILURE: is_lost | flow.is_impossible(y),
        Status.INACCURATE: ~is_accurate,
    }
    status = jnp.select(list(causes.values()), list(causes), Status.SUCCESS)
    outcome = {"end": end, "status": status, "steps": last.steps, "errors": errors}
    return results, (reached, outcome | {"paused": paused})


def _has_run_away(flow: Flow, y0: Y, t: Scalar, y: Y, radius: Scalar) -> Bool[Array, ""]:
    # If y blows up in finite time, the steps shrink to nothing before it passes RUNAWAY.
    has_blown_up = radius > RUNAWAY * flow.speed(t)
    is_large = jnp.abs(y).max() > jnp.where(has_blown_up, 2, RUNAWAY) * flow.scale(y0)
    return is_large & ~flow.is_impossible(y)


def _loop(job: Job, flow: Flow, times: Array, t0: Scalar, t1: Scalar, y0: Y) -> Loop:
    """`flow` has begun, and `times` are safe to use."""
    adjoint = job.stepping.adjoint
    blank = flow.blank_slow()
    field = Arguments(
        flow,
        jumps=Jumps.of(flow.schedules, t0, t1) if flow.schedules else None,
        history=None if blank is None else History.empty(blank),
        differentiated=adjoint is not None,
    )
    solver, controller = _solver_and_controller(job, field, t0, t1, y0)
    # The last time may be repeated as padding. Its value is the final state, and needs no saving.
    to_save = jnp.minimum(times, t1) if adjoint else jnp.where(times < t1, times, jnp.inf)
    meter = diffrax.TqdmProgressMeter() if job.progress else diffrax.NoProgressMeter()
    max_steps = job.stepping.max_steps
    return Loop(solver, controller, field, t0, t1, to_save, job.until, meter, adjoint, max_steps)


def _solver_and_controller(
    job: Job, field: Arguments, t0: Scalar, t1: Scalar, y0: Y
) -> tuple[diffrax.AbstractSolver, StableController]:
    flow = field.flow
    rtol = job.stepping.rtol
    atol = job.stepping.atol
    step_rtol = jnp.maximum(rtol / flow.amplification(y0), jnp.minimum(rtol, 50 * epsilon()))
    slow_tolerance = jax.lax.stop_gradient(flow.slow_tolerance(rtol))

    method: Any
    if job.stepping.solver is not None:
        method = completed(job.stepping.solver, step_rtol, atol, loop_kind(job.stepping.adjoint))
    elif flow.is_stiff:
        method = Radau5(step_rtol, atol)
    elif field.differentiated:
        # The error control does not see derivatives, so they get shorter, more exact steps.
        method = diffrax.Dopri8()
    else:
        method = Stabilized6()

    solver = guarded(method, rtol, atol)
    if job.until is not None:
        solver = WatchingTarget(solver, job.until)
    longest = (t1 - t0) / _LEAST_STEPS if flow.may_hide_features else None
    first_step = jnp.fmin(0.02 / flow.speed(t0), t1 - t0 if longest is None else longest)
    if field.history is not None:
        solver = Multirate(solver, slow_tolerance)
        # At a start with a tiny norm, the derivative of the first sample is mostly rounding.
        caution = 300 if field.differentiated else 1
        first_step = jnp.fmin(first_step, first_interval(slow_tolerance, field, t0) / caution)

    kind: type = type(method)
    controller = StableController(
        rtol=step_rtol,
        atol=atol,
        beginning=jax.lax.stop_gradient(t0),
        first_step=jax.lax.stop_gradient(jnp.where(t1 > t0, first_step, 0)),
        largest=jax.lax.stop_gradient(RUNAWAY * flow.scale(y0)),
        longest=jax.lax.stop_gradient(longest),
        slow_tolerance=slow_tolerance,
        reach=None if kind is Radau5 else stable_reach(kind),
        has_resolvent=kind is Radau5,
        controls_tail=kind is Stabilized6,
    )
    return solver, controller
