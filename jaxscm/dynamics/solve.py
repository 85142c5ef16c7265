"""`solve`: convert, validate, integrate, and refine until the averages are accurate."""

from typing import Any

import diffrax
import jax
import numpy as np
from jaxtyping import Array, Float

from jaxscm._inputs import (
    Verdict,
    all_of,
    as_array,
    as_count,
    as_flag,
    as_floats,
    concrete,
    require,
)
from jaxscm._modules import assemble
from jaxscm._precision import by_precision, epsilon
from jaxscm.averages import accuracy
from jaxscm.averages.methods import Scheme
from jaxscm.dynamics.curve import Curve, Settings, Status
from jaxscm.dynamics.integration import Outcome, Plan, integrate
from jaxscm.dynamics.reporting import report
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.seeds import warn_of_lost_seed
from jaxscm.dynamics.state import State
from jaxscm.dynamics.validation import (
    check_eta_squared_term,
    check_method,
    check_problem,
)

MAX_TIMES = 10**6
MAX_OUTPUT_NUMBERS = 5 * 10**7
_SOLVER = diffrax.Dopri8()
_ADJOINT = diffrax.RecursiveCheckpointAdjoint()


def solve(
    scenario: Scenario,
    start: State,
    alpha: Any,
    *,
    order: int | None = None,
    method: None = None,
    resolution: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = 100_000,
    until: Any = None,
    throw: bool = True,
    progress: bool = False,
    solver: diffrax.AbstractSolver | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
) -> Curve:
    """Integrate the learning dynamics from `start`. Works under `jit`, `vmap` and `grad`.

    Args:
        scenario: the learning problem.
        start: the first state, at the time `start.alpha`.
        alpha: the output times, ascending, in examples per input dimension.
        order: use exactly this many terms of the Hermite series, as the 2024 paper does. By
            default each pair of activations gets the most accurate fast method.
        method: how the η² term is computed. Only the default, erf's closed form, exists.
        resolution: fixes how finely the averages are computed. By default an eager call raises
            it until the curve is accurate, which a call under `jit` or `vmap` cannot do.
        rtol, atol: the integrator's tolerances: 1e-9 and rtol/100 (rtol is 1e-5 in float32).
        max_steps: the most steps to try.
        until: stop where ε_g falls to this value. `final` is the state there.
        throw: if False, a failed run returns the part that it reached, and `status` says why.
        progress: show a progress bar.
        solver, adjoint: diffrax objects; `Dopri8` and `RecursiveCheckpointAdjoint` by default.
            Forward-mode derivatives need `adjoint=diffrax.ForwardMode()`.

    Raises:
        ValueError: for bad input, before anything is compiled.
        SolveError: if the run diverges or runs out of steps.
    """
    valid = check_problem(scenario, start)
    check_method(method)
    check_eta_squared_term(scenario, start)
    alpha, times_valid = _as_times(alpha, start)
    valid = all_of(valid, times_valid)
    if until is not None:
        until = as_array("until", until, 0)
        message = "until must be above 0; give the ε_g at which to stop."
        valid = all_of(valid, require(lambda _, until: until > 0, message, until))
    order, resolution = accuracy.as_order(order), accuracy.as_resolution(resolution)
    rtol, atol = _as_tolerances(rtol, atol)
    max_steps = as_count("max_steps", max_steps, 10**8)
    throw, progress = as_flag("throw", throw), as_flag("progress", progress)
    solver, adjoint = _as_diffrax(solver, adjoint)
    # A traced rate may be swept or differentiated away from zero.
    trains_v = isinstance(scenario.eta_v, jax.core.Tracer) or bool(concrete(scenario.eta_v))
    plan = Plan(solver, adjoint, rtol, atol, max_steps, trains_v, progress)
    activations = scenario.student, scenario.teacher
    undecided = None if valid is True else valid

    def attempt(rung: int) -> accuracy.Attempt[Outcome]:
        outcome = integrate(plan, Scheme.of(rung, order), scenario, start, alpha, until, undecided)
        if resolution is not None or concrete(outcome.results["status"]) != Status.INACCURATE:
            return accuracy.Attempt(outcome)
        wanted = accuracy.first_resolution(activations, float(outcome.largest_variance), order)
        return accuracy.Attempt(outcome, float(outcome.results["truncation_error"]), wanted)

    first = resolution or _first_resolution(scenario, start, alpha, order)
    outcome, used = accuracy.refine(attempt, first, activations)
    names = type(solver).__name__, type(adjoint).__name__
    settings = Settings(order, used, rtol, atol, max_steps, *names)
    curve = assemble(
        Curve, **outcome.results, scenario=scenario, start=start, until=until, settings=settings
    )
    warn_of_lost_seed(scenario, start, curve.final)
    return report(curve, outcome.largest_variance, throw)


def _first_resolution(scenario: Scenario, start: State, alpha: Array, order: int | None) -> int:
    variance = accuracy.largest_variance(start.Q, scenario.T)
    leaves = jax.tree.leaves((scenario, start, alpha))
    traced = any(isinstance(x, jax.core.Tracer) and concrete(x) is None for x in leaves)
    if traced and variance is not None:
        variance *= 2  # There is no second try, and a student may outgrow its teacher.
    return accuracy.first_resolution((scenario.student, scenario.teacher), variance, order)


def _as_times(alpha: Any, start: State) -> tuple[Float[Array, " time"], Verdict]:
    single = not isinstance(alpha, list | tuple) and np.ndim(alpha) == 0
    times = as_floats("alpha", [alpha] if single else alpha, 1)
    if not 1 <= len(times) <= MAX_TIMES:
        raise ValueError(f"alpha must hold 1 to {MAX_TIMES:,} output times, got {len(times):,}.")
    if (numbers := len(times) * (start.Q.size + start.R.size)) > MAX_OUTPUT_NUMBERS:
        raise ValueError(
            f"The curve would hold {numbers:,} overlaps, past the limit of "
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


def _as_tolerances(rtol: Any, atol: Any) -> tuple[float, float]:
    def number(name: str, value: Any, least: float) -> float:
        known = value if type(value) is float else concrete(as_array(name, value, 0))
        if known is None or not least <= known < 1:
            raise ValueError(f"{name} must be a plain number from {least:.0e} to 1, got {value}.")
        return float(known)

    rtol = by_precision(float64=1e-9, float32=1e-5) if rtol is None else rtol
    rtol = number("rtol", rtol, 4.5 * epsilon())
    return rtol, number("atol", rtol / 100 if atol is None else atol, 1e-30)


def _as_diffrax(solver: Any, adjoint: Any) -> tuple[Any, Any]:
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver | None):
        raise ValueError("solver must be an adaptive diffrax solver, such as diffrax.Tsit5().")
    # Solving backwards in time, as BacksolveAdjoint does, is unstable for these equations.
    usable = diffrax.RecursiveCheckpointAdjoint | diffrax.ForwardMode | diffrax.DirectAdjoint
    if not isinstance(adjoint, usable | None):
        raise ValueError(
            "adjoint must be diffrax.RecursiveCheckpointAdjoint, ForwardMode or DirectAdjoint."
        )
    return solver or _SOLVER, adjoint or _ADJOINT
