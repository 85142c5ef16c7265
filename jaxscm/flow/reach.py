"""An optimiser's state in units that suit the solver's tolerances.

The overlaps of m say little by themselves. A short `time` makes m · m as large as 1/time, and Adam
divides m by √V, which may be tiny. What counts is how far m will still carry the weights: m times
a reach of about η · time/√V. So the solver gets the overlaps of that vector, whose errors weigh as
those of Q and R do, and it gets the logarithm of V.

A schedule may make that reach jump, and the solver's numbers must not. So a reach that changes is
itself a part of the state, which follows the wanted one. Any reach gives the same curve.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._core.precision import Scalar, epsilon
from jaxscm.model import Scenario, State

_REACH = "_reach"  # In `extra`.
_LOG_UNIT = 20  # A logarithm over this is at most of order one.
_LEAST_ETA = 1e-3

PerUnit = Float[Array, " K"]


def follows_schedule(scenario: Scenario) -> bool:
    paths = scenario._schedules() if scenario._has_momentum else ()
    return any(path == "optimizer.time" or path.partition(".")[0] == "eta" for path in paths)


def is_in_state(scenario: Scenario) -> bool:
    return scenario._has_momentum and (scenario._adapts or follows_schedule(scenario))


def begun(scenario: Scenario, start: State) -> State:
    if not is_in_state(scenario):
        return start
    return start._with(extra=start.extra | {_REACH: _wanted(scenario, start)})


def finished(state: State) -> State:
    return state._with(extra={name: x for name, x in state.extra.items() if name != _REACH})


def scaled(scenario: Scenario, state: State) -> State:
    """As the solver gets it."""
    if state.m_m is not None:
        state = with_momentum_times(_present(scenario, state), state)
    if state.delta_square is not None:
        state = state._with(delta_square=jnp.log(state.delta_square + _least_square()) / _LOG_UNIT)
    if _REACH in state.extra:
        state = state._with(extra=state.extra | {_REACH: jnp.log(state.extra[_REACH]) / _LOG_UNIT})
    return state


def unscaled(scenario: Scenario, state: State) -> State:
    """The inverse of `scaled`."""
    if _REACH in state.extra:
        state = state._with(extra=state.extra | {_REACH: jnp.exp(_LOG_UNIT * state.extra[_REACH])})
    if state.delta_square is not None:
        square = jnp.exp(_LOG_UNIT * state.delta_square) - _least_square()
        state = state._with(delta_square=jnp.maximum(square, 0))
    if state.m_m is not None:
        state = with_momentum_times(1 / _present(scenario, state), state)
    return state


def scaled_rates(scenario: Scenario, state: State, rates: State) -> State:
    """Those of `scaled(state)`, by the chain rule."""
    if _REACH in state.extra:
        lag = _wanted(scenario, state) - state.extra[_REACH]
        rates = rates.plus(**{_REACH: lag / memory_at(scenario, state.alpha)})
    return jax.jvp(lambda state: scaled(scenario, state), [state], [rates])[1]


def relaxation(scenario: Scenario, state: State) -> State:
    """The rate at which each of the optimiser's numbers forgets its value. Zero for all others."""
    rates: dict[str, Any] = {}
    if state.m_m is not None:
        rate = 1 / memory_at(scenario, state.alpha)
        rates = {"m_student": rate, "m_teacher": rate, "m_m": 2 * rate}
        rates |= {_REACH: rate} if _REACH in state.extra else {}
    if state.delta_square is not None:
        rates["delta_square"] = 1 / scenario._at(state.alpha).optimizer._square_memory()
    parts = vars(state) | state.extra
    return state._at_rest().plus(**{x: jnp.full_like(parts[x], rate) for x, rate in rates.items()})


def memory_at(scenario: Scenario, alpha: Scalar) -> Scalar:
    return scenario._at(alpha).optimizer._memory()


def _wanted(scenario: Scenario, state: State) -> PerUnit:
    """A long memory makes the weights swing, and so carries them only as far as its root."""
    scenario, alpha = jax.lax.stop_gradient((scenario, state.alpha))
    time = memory_at(scenario, alpha)
    reach = (scenario._at(alpha).eta + _LEAST_ETA) * time / jnp.sqrt(1 + time)
    if state.delta_square is None:
        return reach * jnp.ones_like(state.v)
    return reach / jnp.sqrt(state.delta_square + _least_square())


def _present(scenario: Scenario, state: State) -> PerUnit:
    return state.extra[_REACH] if _REACH in state.extra else _wanted(scenario, state)


def _least_square() -> float:
    """Below this, V has too few digits for a relative tolerance."""
    return epsilon() ** 0.4


def with_momentum_times(factors: PerUnit, state: State) -> State:
    """With each unit's m multiplied by its factor."""
    assert state.m_student is not None and state.m_teacher is not None and state.m_m is not None
    rows = factors[None, :, None]
    return state._with(
        m_student=rows * state.m_student,
        m_teacher=rows * state.m_teacher,
        m_m=rows * rows.mT * state.m_m,
    )
