"""The checks that need a scenario and a state together."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxscm._inputs import Verdict, all_of, as_floats, is_semidefinite, require
from jaxscm._modules import check_once
from jaxscm.averages.accuracy import as_order, as_resolution
from jaxscm.averages.quartic.choice import as_method, choose
from jaxscm.averages.quartic.term import quadruples
from jaxscm.averages.refinement import Request
from jaxscm.dynamics.scenario import Scenario, check_scenario
from jaxscm.dynamics.state import State, check_state, covariance
from jaxscm.schedules.base import AbstractSchedule

MAX_TIMES = 10**6
MAX_OUTPUT_NUMBERS = 5 * 10**7


def check_problem(scenario: Scenario, state: State) -> Verdict:
    """Includes the constructors' checks of values, which an optimiser or `vmap` bypasses."""
    if not isinstance(scenario, Scenario):
        raise ValueError(f"The scenario must be a jaxscm.Scenario, got {type(scenario).__name__}.")
    if not isinstance(state, State):
        raise ValueError(f"The state must be a jaxscm.State, got {type(state).__name__}.")
    if state.Q.ndim != 2 or scenario.T.ndim != 2:
        raise ValueError("The scenario or the state has a batch axis; map over it with jax.vmap.")
    if state.R.shape[1] != len(scenario.T):
        raise ValueError(
            f"R must have a column for each of T's {len(scenario.T)} units, got {state.R.shape}."
        )
    return all_of(
        check_once(check_scenario, scenario),
        check_once(check_state, state),
        require(
            lambda xp, Q, R, T: is_semidefinite(xp, covariance(Q, R, T, xp)),
            "[[Q, R], [Rᵀ, T]] is not positive semidefinite, so no real vectors have these "
            "overlaps; reduce R or the off-diagonal of Q, or raise the diagonal of Q.",
            state.Q,
            state.R,
            scenario.T,
        ),
    )


def check_schedule(scenario: Scenario, first: Any, last: Any) -> Verdict:
    return scenario.eta._check(first, last) if isinstance(scenario.eta, AbstractSchedule) else True


def as_times(alpha: Any, start: State, copies: int = 1) -> tuple[Float[Array, " time"], Verdict]:
    single = not isinstance(alpha, list | tuple) and np.ndim(alpha) == 0
    times = as_floats("alpha", [alpha] if single else alpha, 1)
    if not 1 <= len(times) <= MAX_TIMES:
        raise ValueError(f"alpha must hold 1 to {MAX_TIMES:,} output times, got {len(times):,}.")
    if (numbers := copies * len(times) * (start.Q.size + start.R.size)) > MAX_OUTPUT_NUMBERS:
        raise ValueError(
            f"The result would hold {numbers:,} overlaps, past the limit of "
            f"{MAX_OUTPUT_NUMBERS:,}; ask for fewer times in alpha."
        )
    return times, all_of(
        require(
            lambda _, t: (t >= 0) & (t < np.inf),
            "alpha has a negative time; times count examples, so give 0 or more.",
            times,
        ),
        require(lambda _, t: t[1:] >= t[:-1], "alpha is not sorted; give ascending times.", times),
        require(
            lambda _, t, t0: t[0] >= t0,
            "alpha begins before start.alpha; give later times, or a start with alpha=0.",
            times,
            start.alpha,
        ),
    )


def as_request(
    scenario: Scenario, state: State, order: Any, method: Any, resolution: Any, eta_term: bool
) -> Request:
    activations, (K, M), method = (
        (scenario.student, scenario.teacher),
        state.R.shape,
        as_method(method),
    )
    chosen = choose(method, activations[:1], activations[1:], K + M) if eta_term else None
    order, resolution = as_order(order), as_resolution(resolution)
    return Request(activations, order, resolution, chosen, quadruples(K, K + M))
