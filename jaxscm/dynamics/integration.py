"""The compiled core of `solve`: arrays in, arrays and a status out, and nothing raised."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix
from jaxtyping import Array, Bool, Float, Int

from jaxscm._batching import bounded_vmap
from jaxscm._differentiation import in_the_faster_mode, nan_unless
from jaxscm._precision import epsilon
from jaxscm._types import Scalar
from jaxscm.activations.custom import Activation
from jaxscm.averages.methods import Scheme
from jaxscm.averages.network import NetworkAverages
from jaxscm.dynamics import equations, probing
from jaxscm.dynamics.controller import ControllerState, Rows, StableController, stable_reach
from jaxscm.dynamics.curve import RUNAWAY, Status
from jaxscm.dynamics.direct import ONE_KERNEL_OPTIONS, Direct
from jaxscm.dynamics.jumps import Jumps
from jaxscm.dynamics.options import Plan
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.stabilized import Stabilized6
from jaxscm.dynamics.state import State, is_unreal, unchecked_state
from jaxscm.dynamics.stepper import guarded
from jaxscm.schedules.base import AbstractSchedule
from jaxscm.schedules.custom import Schedule

# A user's schedule may hold a feature that it does not declare, so no step may be too long.
_LEAST_STEPS = 100
# Reverse mode keeps this many steps, if they fit in so many numbers, and recomputes the others.
_CHECKPOINTS, _CHECKPOINT_NUMBERS = 400, 2**25


class Outcome(NamedTuple):
    results: dict[str, Any]  # The computed fields of a Curve.
    errors: probing.Errors
    largest_variance: Scalar


class _Run(NamedTuple):
    """What has no derivative."""

    reached: Bool[Array, " time"]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    errors: probing.Errors
    largest_variance: Scalar


class _System(NamedTuple):
    """The equations on a single array [Q | R | v], since diffrax pays for each leaf."""

    scenario: Scenario
    averages: NetworkAverages
    fixed_v: Float[Array, " K"] | None
    jumps: Jumps | None = None

    def pack(self, state: State) -> Rows:
        trained = [state.v[:, None]] if self.fixed_v is None else []
        return jnp.concatenate([state.Q, state.R, *trained], axis=1)

    def unpack(self, t: Any, y: Rows) -> State:
        K, M = len(y), len(self.scenario.T)
        v = y[:, -1] if self.fixed_v is None else self.fixed_v
        return unchecked_state(y[:, :K], y[:, K : K + M], v, t)

    def eps_g(self, t: Any, y: Rows) -> Scalar:
        return equations.eps_g(self.scenario, self.averages, self.unpack(t, y))


@jax.jit  # diffrax traces this many times over; jit makes all but the first a cache hit.
def _field(t: Any, y: Rows, system: _System) -> Rows:
    t = t if system.jumps is None else system.jumps.inside(t)
    return system.pack(equations.derivatives(system.scenario, system.averages, system.unpack(t, y)))


def _rough_field(t: Any, y: Rows, system: _System) -> Rows:
    """Enough to find the fastest mode, and much quicker to differentiate."""
    return _field(t, y, system._replace(averages=system.averages.rough()))


def _integrate(
    plan: Plan,
    scheme: Scheme,
    scenario: Scenario,
    start: State,
    alpha: Float[Array, " time"],
    until: Scalar | None,
    promise: float,
    valid: Bool[Array, ""] | None,
) -> Outcome:
    def using(adjoint: diffrax.AbstractAdjoint | None, differentiated: bool = True) -> Any:
        chosen = replace(plan.with_solver(differentiated), adjoint=adjoint)
        return lambda inputs: _trajectory(chosen, *inputs)

    if plan.direct:
        trajectory = using(None, differentiated=False)
    elif plan.adjoint is None:
        forward, reverse = diffrax.ForwardMode(), _checkpointed(start)
        trajectory = in_the_faster_mode(using(None, False), using(forward), using(reverse))
    else:
        trajectory = using(plan.adjoint)
    (over_time, final), run = trajectory((scheme, scenario, start, alpha, until, valid))
    inaccurate = ~(jnp.maximum(run.errors.from_pairs, run.errors.from_eta_term) <= promise)
    status = jnp.where((run.status == Status.SUCCESS) & inaccurate, Status.INACCURATE, run.status)
    usable = status != Status.BAD_INPUT
    results = {
        **{name: nan_unless(usable & run.reached, x.T).T for name, x in over_time.items()},
        "alpha": alpha,
        "final": jax.tree.map(lambda x: nan_unless(usable, x), final),
        "status": status,
        "truncation_error": run.errors.truncation,
        "steps": run.steps,
    }
    return Outcome(results, run.errors, run.largest_variance)


integrate = jax.jit(_integrate, static_argnums=0)
_integrate_in_one_kernel = jax.jit(
    _integrate, static_argnums=0, compiler_options=ONE_KERNEL_OPTIONS
)


def integrate_directly(
    plan: Plan, scheme: Scheme, scenario: Scenario, start: State, alpha: Array, *rest: Any
) -> Outcome:
    """The same as `integrate` but faster, for a call outside `jit`, `vmap` and `grad`."""
    plan = plan.compiled_directly(scenario, scheme, len(start.Q), len(alpha), until=rest[0])
    run = _integrate_in_one_kernel if plan.one_kernel else integrate
    return run(plan, scheme, scenario, start, alpha, *rest)


def _checkpointed(start: State) -> diffrax.AbstractAdjoint:
    numbers = 20 * (start.Q.size + start.R.size)  # Most of them are the trail's.
    return diffrax.RecursiveCheckpointAdjoint(
        max(8, min(_CHECKPOINTS, _CHECKPOINT_NUMBERS // numbers))
    )


@functools.partial(jax.jit, static_argnums=0)
def _trajectory(
    plan: Plan,
    scheme: Scheme,
    scenario: Scenario,
    start: State,
    alpha: Float[Array, " time"],
    until: Scalar | None,
    valid: Bool[Array, ""] | None,
) -> tuple[tuple[dict[str, Array], State], _Run]:
    start = start._symmetrized()
    averages = equations.averages_for(scenario, replace(scheme, looped=plan.one_kernel))
    system = _System(scenario, averages, None if plan.trains_v else start.v)
    t0, y0 = start.alpha, system.pack(start)
    if valid is not None:  # Bad input becomes a run of length zero, so it holds up no batch.
        t0, alpha = jnp.where(valid, t0, 0), jnp.where(valid, alpha, 0)
    t1 = alpha[-1] if until is None else jnp.where(system.eps_g(t0, y0) > until, alpha[-1], t0)
    if isinstance(scenario.eta, AbstractSchedule):
        system = system._replace(jumps=Jumps.of(scenario.eta._stops, t0, t1))

    probed = probing.is_needed(scenario, scheme)
    solution = _run(plan, system, t0, t1, y0, jnp.minimum(alpha, t1), until, probed)
    (saved_t, final_t), (saved_y, final_y) = solution.ts, solution.ys
    final_t, final_y = final_t[0], final_y[0]

    # Unreached times hold the final state for now, which keeps NaN out of the other gradients.
    reached = jnp.isfinite(saved_t) & (alpha <= t1)
    ys = jnp.where(reached[:, None, None], saved_y, final_y)
    states = jax.vmap(system.unpack)(alpha, ys)
    eps_g = bounded_vmap(system.eps_g, averages.sizes(len(y0))[0])(alpha, ys)
    errors, largest = _errors(
        *jax.lax.stop_gradient((system, solution.controller_state, final_t, final_y))
    )

    final = system.unpack(final_t, final_y)
    status = jnp.select(
        [
            False if valid is None else ~valid,
            solution.result == diffrax.RESULTS.max_steps_reached,
            (solution.result != diffrax.RESULTS.successful) & ~_stopped_at_until(solution),
            scheme.order is None and is_unreal(final.Q),
        ],
        [Status.BAD_INPUT, Status.MAX_STEPS, Status.DIVERGED, Status.DIVERGED],
        Status.SUCCESS,
    )
    over_time = {"Q": states.Q, "R": states.R, "v": states.v, "eps_g": eps_g}
    return (over_time, final), _Run(reached, status, solution.stats["num_steps"], errors, largest)


def _errors(
    system: _System, control: ControllerState, t: Scalar, y: Rows
) -> tuple[probing.Errors, Scalar]:
    """The errors along the run that ended at (t, y), and the largest variance that it met."""
    if control.trail is None:
        errors, Q = probing.Errors(*[control.chatter.slack] * 3), system.unpack(t, y).Q
    else:
        states = jax.vmap(system.unpack)(*control.trail.ending(t, y))
        errors = probing.errors(system.scenario, system.averages, states, control.chatter.slack)
        Q = states.Q
    return errors, jnp.maximum(Q.max(), system.scenario.T.max())


def _run(
    plan: Plan,
    system: _System,
    t0: Scalar,
    t1: Scalar,
    y0: Rows,
    times: Float[Array, " n"],
    until: Scalar | None,
    keeps_trail: bool,
) -> Any:
    scenario = system.scenario
    scale = jnp.maximum(jnp.maximum(jnp.abs(y0).max(), scenario.T.max()), 1)
    eta = scenario._eta_at(t0)
    fastest = len(y0) * (eta + scenario.eta_v) + scenario.weight_decay + scenario.drift
    longest = (t1 - t0) / _LEAST_STEPS if isinstance(scenario.eta, Schedule) else None
    first_step = jnp.fmin(0.02 / jnp.abs(fastest), t1 - t0 if longest is None else longest)
    first_step = jnp.where(t1 > t0, first_step, 0)
    largest, longest, first_step = jax.lax.stop_gradient((RUNAWAY * scale, longest, first_step))
    assert plan.solver is not None
    jumps = system.jumps if system.jumps is not None and len(system.jumps.stops) else None
    event = None
    if until is not None:
        newton: Any = optimistix.Newton(rtol=epsilon() ** 0.6, atol=epsilon() ** 0.6)
        event = diffrax.Event(lambda t, y, args, **_: args.eps_g(t, y) / until - 1, newton)
    return diffrax.diffeqsolve(
        diffrax.ODETerm(_field),
        guarded(plan.solver, plan.rtol, plan.atol),
        t0,
        t1,
        None,  # The controller knows the first step.
        y0,
        system,
        saveat=diffrax.SaveAt(
            subs=(diffrax.SubSaveAt(ts=times), diffrax.SubSaveAt(t1=True)), controller_state=True
        ),
        stepsize_controller=StableController(
            rtol=plan.rtol,
            atol=plan.atol,
            norm=optimistix.max_norm,  # Not the mean: in a wide network, few entries may move.
            beginning=jax.lax.stop_gradient(t0),
            first_step=first_step,
            largest=largest,
            longest=longest,
            jumps=jumps,
            field=_rough_field,
            eps_g=_System.eps_g if isinstance(plan.solver, Stabilized6) else None,
            may_chatter=_may_chatter(scenario),
            keeps_trail=keeps_trail,
            unbatched=plan.one_kernel,
            reach=stable_reach(type(plan.solver)),
        ),
        adjoint=plan.adjoint or Direct(times, plan.one_kernel),
        event=event,
        max_steps=plan.max_steps,
        throw=False,
        progress_meter=diffrax.TqdmProgressMeter() if plan.progress else diffrax.NoProgressMeter(),
    )


def _may_chatter(scenario: Scenario) -> bool:
    """Steps are also rejected at a schedule's undeclared jumps, but no run gets stuck on those."""
    custom = any(isinstance(g, Activation) for g in (scenario.student, scenario.teacher))
    return custom or not isinstance(scenario.eta, Schedule)


def _stopped_at_until(solution: diffrax.Solution) -> Bool[Array, ""]:
    """True also if rounding in a tiny ε_g kept the root finder from its last digits."""
    return jnp.asarray(False if solution.event_mask is None else solution.event_mask)
