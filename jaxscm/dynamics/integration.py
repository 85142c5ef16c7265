"""The compiled core of `solve`: arrays in, arrays and a status out, and nothing raised."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jaxtyping import Array, Bool, Float

from jaxscm._batching import bounded_vmap
from jaxscm._precision import epsilon
from jaxscm.averages import accuracy
from jaxscm.averages.methods import Scheme
from jaxscm.averages.network import NetworkAverages
from jaxscm.dynamics import equations
from jaxscm.dynamics.controller import Rows, StableController, stable_reach
from jaxscm.dynamics.curve import Status
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.state import State, unchecked_state

Scalar = Float[Array, ""]

RUNAWAY = 1e6
# Fractions of the run at which the averages are checked, so that the check does not depend on
# the output times. Spaced geometrically, because the early transient is short.
_PROBES = np.concatenate([[0], np.geomspace(1e-4, 0.5, 10)])


@dataclass(frozen=True)
class Plan:
    """The options that change the compiled program."""

    solver: diffrax.AbstractSolver
    adjoint: diffrax.AbstractAdjoint
    rtol: float
    atol: float
    max_steps: int
    trains_v: bool
    progress: bool


class Outcome(NamedTuple):
    results: dict[str, Any]  # The computed fields of a Curve.
    largest_variance: Scalar


class _System(NamedTuple):
    """The equations on a single array [Q | R | v], since diffrax pays for each leaf."""

    scenario: Scenario
    averages: NetworkAverages
    fixed_v: Float[Array, " K"] | None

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
    return system.pack(equations.derivatives(system.scenario, system.averages, system.unpack(t, y)))


@functools.partial(jax.jit, static_argnums=0)
def integrate(
    plan: Plan,
    scheme: Scheme,
    scenario: Scenario,
    start: State,
    alpha: Float[Array, " time"],
    until: Scalar | None,
    valid: Bool[Array, ""] | None,
) -> Outcome:
    start = start._symmetrized()
    averages = equations.averages_for(scenario, scheme)
    system = _System(scenario, averages, None if plan.trains_v else start.v)
    t0, y0, asked = start.alpha, system.pack(start), alpha
    if valid is not None:  # Bad input becomes a run of length zero, so it holds up no batch.
        t0, alpha = jnp.where(valid, t0, 0), jnp.where(valid, alpha, 0)
    t1 = alpha[-1] if until is None else jnp.where(system.eps_g(t0, y0) > until, alpha[-1], t0)

    probes = jax.lax.stop_gradient(t0 + (t1 - t0) * _PROBES)
    times = jnp.concatenate([alpha, probes])
    by_time = jnp.argsort(times)
    solution = _run(plan, system, t0, t1, y0, jnp.minimum(times[by_time], t1), until)
    (saved_t, final_t), (saved_y, final_y) = solution.ts, solution.ys
    final_t, final_y = final_t[0], final_y[0]

    # Unreached times hold the final state until the very end, which keeps NaN out of gradients.
    as_given = jnp.argsort(by_time)
    reached = jnp.isfinite(saved_t)[as_given] & (times <= t1)
    ys = jnp.where(reached[:, None, None], saved_y[as_given], final_y)
    n = len(alpha)
    states = jax.vmap(system.unpack)(alpha, ys[:n])
    eps_g = bounded_vmap(system.eps_g, averages.size(len(y0)))(alpha, ys[:n])
    probed = jnp.append(probes, final_t), jnp.concatenate([ys[n:], final_y[None]])
    errors = _errors(scheme, *jax.lax.stop_gradient((system, *probed)))
    slack = jax.lax.stop_gradient(solution.controller_state.chatter.slack)
    error, unresolved = (jnp.maximum(error, slack) for error in errors)

    status = jnp.select(
        [
            False if valid is None else ~valid,
            solution.result == diffrax.RESULTS.max_steps_reached,
            (solution.result != diffrax.RESULTS.successful) & ~_stopped_at_until(solution),
            ~(unresolved <= allowed_error(scenario, final_t - t0)),
        ],
        [Status.BAD_INPUT, Status.MAX_STEPS, Status.DIVERGED, Status.INACCURATE],
        Status.SUCCESS,
    )
    usable = status != Status.BAD_INPUT

    def where_reached(values: Array) -> Array:
        return jnp.where(usable & reached[:n], values.T, jnp.nan).T

    final = system.unpack(final_t, final_y)
    results = {
        "alpha": asked,
        "Q": where_reached(states.Q),
        "R": where_reached(states.R),
        "v": where_reached(states.v),
        "eps_g": where_reached(eps_g),
        "final": jax.tree.map(lambda x: jnp.where(usable, x, jnp.nan), final),
        "status": status,
        "truncation_error": error,
        "steps": solution.stats["num_steps"],
    }
    largest = jnp.maximum(probed[1][:, :, : len(y0)].max(), scenario.T.max())
    return Outcome(results, jax.lax.stop_gradient(largest))


def allowed_error(scenario: Scenario, span: Scalar) -> Scalar:
    """The error of the averages that still leaves the curve within its promised accuracy.

    An error in the rates piles up for as long as the run lasts, or until the slowest mode relaxes.
    """
    pile_up = jnp.clip(jnp.maximum(scenario.eta, scenario.eta_v) * span, 1, 100)
    return accuracy.promised_accuracy(scenario.student, scenario.teacher) / pile_up


def _run(
    plan: Plan,
    system: _System,
    t0: Scalar,
    t1: Scalar,
    y0: Rows,
    times: Float[Array, " n"],
    until: Scalar | None,
) -> Any:
    scenario = system.scenario
    scale = jnp.maximum(jnp.maximum(jnp.abs(y0).max(), scenario.T.max()), 1)
    fastest = len(y0) * (scenario.eta + scenario.eta_v) + scenario.weight_decay + scenario.drift
    first_step = jnp.where(t1 > t0, jnp.fmin(0.02 / fastest, t1 - t0), 0)
    largest, first_step = jax.lax.stop_gradient((RUNAWAY * scale, first_step))
    event = None
    if until is not None:
        newton: Any = optimistix.Newton(rtol=epsilon() ** 0.6, atol=epsilon() ** 0.6)
        event = diffrax.Event(lambda t, y, args, **_: args.eps_g(t, y) / until - 1, newton)
    return diffrax.diffeqsolve(
        diffrax.ODETerm(_field),
        plan.solver,
        t0,
        t1,
        first_step,
        y0,
        system,
        saveat=diffrax.SaveAt(
            subs=(diffrax.SubSaveAt(ts=times), diffrax.SubSaveAt(t1=True)), controller_state=True
        ),
        stepsize_controller=StableController(
            rtol=plan.rtol,
            atol=plan.atol,
            norm=optimistix.max_norm,  # Not the mean: in a wide network, few entries may move.
            largest=largest,
            field=_field,
            reach=stable_reach(type(plan.solver)),
        ),
        adjoint=plan.adjoint,
        event=event,
        max_steps=plan.max_steps,
        throw=False,
        progress_meter=diffrax.TqdmProgressMeter() if plan.progress else diffrax.NoProgressMeter(),
    )


def _stopped_at_until(solution: diffrax.Solution) -> Bool[Array, ""]:
    """True also if rounding in a tiny ε_g kept the root finder from its last digits."""
    return jnp.asarray(False if solution.event_mask is None else solution.event_mask)


def _errors(
    scheme: Scheme, system: _System, times: Float[Array, " n"], ys: Float[Array, "n K columns"]
) -> tuple[Scalar, Scalar]:
    """The error of the averages, and the part of it that `order` did not ask for."""
    scenario = system.scenario
    if scheme.order is None and accuracy.is_exact((scenario.student, scenario.teacher)):
        return jnp.zeros(()), jnp.zeros(())

    def gap_to(other: Scheme) -> Scalar:
        reference = equations.averages_for(scenario, other)

        def at(t: Scalar, y: Rows) -> Scalar:
            return equations.disagreement(scenario, system.averages, reference, system.unpack(t, y))

        return bounded_vmap(at, reference.size(ys.shape[1]))(times, ys).max()

    unresolved = accuracy.SAFETY * gap_to(scheme.finer())
    if scheme.order is None:
        return unresolved, unresolved
    return accuracy.SAFETY * gap_to(scheme.untruncated().finer()), unresolved
