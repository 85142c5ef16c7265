"""The compiled core: a flow in, its trajectory and a status out, and nothing raised.

One function, `_trajectory`, integrates dy/dt = f(t, y). It is traced for values alone,
for forward mode or for reverse mode, which differ in the adjoint and in the default solver.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxscm._core.batching import on_cpu
from jaxscm._core.differentiation import in_any_mode, in_the_faster_mode, nan_unless
from jaxscm._core.errors import RUNAWAY, Status
from jaxscm._core.inputs import Verdict
from jaxscm._core.linalg import FEW_ROWS
from jaxscm._core.precision import Scalar
from jaxscm.flow.base import Flow, Named, Y
from jaxscm.solver.choice import loop_for
from jaxscm.solver.loop import Loop, Position, first_position, run_phases
from jaxscm.solver.options import Job, Phase
from jaxscm.solver.refill import steps_in_lanes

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
    is_stiff: Bool[Array, ""]  # Whether it has stopped for an implicit phase that the job lacks.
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
    return _labelled(*run(job))


def integrate_in_lanes(jobs: Job, lanes: int) -> Trajectory:
    """Many jobs, along the leading axis of all their arrays. It allows forward mode at most."""
    runs = eqx.filter_vmap(_prepared)(jobs)
    positions = runs.first
    for loops in runs.loops:
        positions = steps_in_lanes(loops, positions, lanes)
    return eqx.filter_vmap(lambda run, last: _labelled(*_results(run, last, None)))(runs, positions)


def fits_one_kernel(job: Job) -> bool:
    is_plain = isinstance(job.stepping.solver, diffrax.AbstractERK | None) and job.until is None
    is_small = len(job.times) <= 4096 and job.flow.is_small
    # LAPACK inverts larger matrices as quickly, and separate kernels compile sooner.
    is_large_implicit = job.phases == (Phase.IMPLICIT,) and job.flow.size > FEW_ROWS
    return on_cpu() and is_plain and is_small and not (is_large_implicit or job.progress)


class _Run(NamedTuple):
    flow: Flow  # It has begun.
    times: Float[Array, " time"]
    valid: Verdict | None
    loops: list[Loop]  # One for each phase.
    first: Position


@jax.jit
def _trajectory(job: Job) -> Any:
    """The results that have derivatives, and then the others. No adjoint means values alone."""
    run = _prepared(job)
    return _results(run, *run_phases(run.loops, run.first, job.resumption))


def _prepared(job: Job) -> _Run:
    flow, t0, y0 = job.flow.begun(differentiated=job.stepping.adjoint is not None)
    times = job.times
    if job.valid is not None:  # Bad input becomes a run of length zero, so it holds up no batch.
        t0 = jnp.where(job.valid, t0, 0)
        times = jnp.where(job.valid, times, 0)
    t1 = times[-1]
    if job.until is not None:
        t1 = jnp.where(flow.measure(t0, y0) > job.until, t1, t0)
    loops = [loop_for(phase, job, flow, times, t0, t1, y0) for phase in job.phases]
    return _Run(flow, times, job.valid, loops, first_position(loops, y0))


def _results(run: _Run, last: Position, paused: Array | None) -> Any:
    flow, times, valid, loops, first = run
    out_of_steps = loops[0].is_unfinished(last)
    is_paused = out_of_steps & (last.steps < loops[0].max_steps)
    is_stiff = is_paused & last.is_stiff & (loops[-1].phase != Phase.IMPLICIT)
    for loop in loops:
        last = loop.at_target(last)

    # Unreached times hold the final state for now, which keeps NaN out of the other gradients.
    reached = times <= last.t
    filled, saved = last.outputs
    is_saved = jnp.expand_dims(reached & (jnp.arange(len(times)) < filled), range(1, saved.ndim))
    saved = jnp.where(is_saved, saved, flow.saved(last.y))
    distinct = jnp.where(is_paused, 1, jnp.sum(times < times[-1]) + 1)
    results = flow.over_time(times, saved, distinct), flow.final(last.t, last.y)

    flow, control, end, y = jax.lax.stop_gradient((flow, last.controller, last.t, last.y))
    is_accurate, errors = flow.audit(control.record.evidence(end, y))
    is_lost = last.is_lost & ~last.met_target
    causes = {
        Status.BAD_INPUT: False if valid is None else ~valid,
        Status.MAX_STEPS: out_of_steps,
        Status.DIVERGED: is_lost & _has_run_away(flow, first.y, end, y, control.stiffness.radius),
        Status.NUMERICAL_FAILURE: is_lost | flow.is_impossible(y),
        Status.INACCURATE: ~is_accurate,
    }
    status = jnp.select(list(causes.values()), list(causes), Status.SUCCESS)
    outcome = {"end": end, "status": status, "steps": last.steps, "errors": errors}
    return results, (reached, outcome | {"is_stiff": is_stiff, "paused": paused})


def _labelled(results: tuple[Named, Named], others: tuple[Array, Named]) -> Trajectory:
    over_time, final = results
    reached, outcome = others
    usable = outcome["status"] != Status.BAD_INPUT
    over_time = jax.tree.map(lambda x: nan_unless(usable & reached, x.T).T, over_time)
    final = jax.tree.map(lambda x: nan_unless(usable, x), final)
    return Trajectory(over_time, final, **outcome)


def _has_run_away(flow: Flow, y0: Y, t: Scalar, y: Y, radius: Scalar) -> Bool[Array, ""]:
    # If y blows up in finite time, the steps shrink to nothing before it passes RUNAWAY.
    has_blown_up = radius > RUNAWAY * flow.speed(t)
    is_large = jnp.abs(y).max() > jnp.where(has_blown_up, 2, RUNAWAY) * flow.scale(y0)
    return is_large & ~flow.is_impossible(y)
