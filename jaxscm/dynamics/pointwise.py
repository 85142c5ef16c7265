"""The public right-hand side and generalisation error at a single state."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float

from jaxscm.averages.accuracy import as_order, as_resolution, largest_variance
from jaxscm.averages.functions import checked_average
from jaxscm.averages.methods import Scheme
from jaxscm.dynamics import equations
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.state import State
from jaxscm.dynamics.validation import check_eta_squared_term, check_method, check_problem


def rates(
    scenario: Scenario,
    state: State,
    *,
    order: int | None = None,
    method: None = None,
    resolution: int | None = None,
) -> State:
    """dQ/dα, dR/dα and dv/dα, as a `State` whose `alpha` is 1. The options are those of `solve`."""
    valid = check_problem(scenario, state)
    check_method(method)
    check_eta_squared_term(scenario, state)
    return _evaluate(_rates, scenario, state, valid, order, resolution)


def generalization_error(
    scenario: Scenario,
    state: State,
    *,
    order: int | None = None,
    method: None = None,
    resolution: int | None = None,
) -> Float[Array, ""]:
    """ε_g = ⟨Δ²⟩/2, without the noise floor. The options are those of `solve`."""
    valid = check_problem(scenario, state)
    check_method(method)
    return _evaluate(_eps_g, scenario, state, valid, order, resolution)


def _evaluate(
    average: Callable[..., Any],
    scenario: Scenario,
    state: State,
    valid: Any,
    order: int | None,
    resolution: int | None,
) -> Any:
    return checked_average(
        average,
        (scenario, state),
        (scenario.student, scenario.teacher),
        largest_variance(state.Q, scenario.T),
        valid,
        as_order(order),
        as_resolution(resolution),
    )


def _rates(scheme: Scheme, scenario: Scenario, state: State) -> State:
    averages = equations.averages_for(scenario, scheme)
    return equations.derivatives(scenario, averages, state._symmetrized())


def _eps_g(scheme: Scheme, scenario: Scenario, state: State) -> Float[Array, ""]:
    averages = equations.averages_for(scenario, scheme)
    return equations.eps_g(scenario, averages, state._symmetrized())
