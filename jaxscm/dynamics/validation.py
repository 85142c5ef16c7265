"""The checks that need a scenario and a state together."""

from jaxscm._inputs import (
    Verdict,
    all_of,
    is_semidefinite,
    require,
)
from jaxscm._modules import check_once
from jaxscm.averages.methods import i4_method
from jaxscm.dynamics.scenario import Scenario, check_scenario
from jaxscm.dynamics.state import State, check_state, covariance

# The η² term costs K²(K+M)²/2 arcsines per evaluation: a second at this width.
MAX_UNITS_WITH_ETA_SQUARED = 128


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


def check_method(method: None) -> None:
    if method is not None:
        raise ValueError("method must be None: erf's closed form is the only one for the η² term.")


def check_eta_squared_term(scenario: Scenario, state: State) -> None:
    if scenario.small_eta:
        return
    if i4_method(scenario.student, scenario.teacher) is None:
        raise ValueError(
            "The η² term is available only when student and teacher are both 'erf', got "
            f"{scenario.student.name!r} and {scenario.teacher.name!r}; set small_eta=True."
        )
    if (units := sum(state.R.shape)) > MAX_UNITS_WITH_ETA_SQUARED:
        raise ValueError(
            f"K + M = {units} is past the limit of {MAX_UNITS_WITH_ETA_SQUARED} for the η² term; "
            "use fewer units or set small_eta=True."
        )
