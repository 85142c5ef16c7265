"""The checks that need a scenario and a state together."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxscm._core import inputs
from jaxscm._core.inputs import Verdict
from jaxscm._core.modules import cached_by_value
from jaxscm._core.precision import Scalar, by_precision, epsilon
from jaxscm._core.rates import OFF
from jaxscm.model.fields import declared
from jaxscm.model.scenario import Scenario
from jaxscm.model.state import MOMENTUM, State, covariance, with_momentum
from jaxscm.model.switching import without_zero_bias
from jaxscm.schedules.base import AbstractSchedule

MAX_TIMES = 10**6
MAX_OUTPUT_NUMBERS = 5 * 10**7
MAX_BAND_NUMBERS = 10**6
_PLAIN_MODEL = "student", "teacher", "T", "eta", "small_eta", "teacher_v"
_WITHIN_THE_SPAN = {
    *("noise_std", "weight_decay", "eta_v", "eta_bias", "dropout", "classify", "label_flip")
}
_HAS_LENGTH = inputs.Check(
    lambda _, Q: Q.diagonal(0, -2, -1) > 0,
    "A unit with Q_ii = 0 has no direction, so it cannot be on a sphere; give it a length.",
)


def is_real_in_bands(xp: ModuleType, C: Any) -> Any:
    """A small band may carry an error that is small only beside the whole."""
    slack = epsilon() ** 0.5 * abs(C).max(axis=(-3, -2, -1), keepdims=True)
    if xp is np or C.shape[-1] > 8:
        return inputs.is_semidefinite(xp, C + slack * xp.eye(C.shape[-1]))
    # Elimination takes all bands at once, where their eigenvalues would cost ten times the rates.
    slack += by_precision(float64=1e-6, float32=1e-3) * abs(C) + 1e-30
    C = C + slack * xp.eye(C.shape[-1])
    is_real = True
    while C.shape[-1]:
        is_real &= C[..., 0, 0] > 0
        C = C[..., 1:, 1:] - C[..., 1:, :1] * C[..., :1, 1:] / C[..., :1, :1]
    return is_real


_IS_REAL_IN_BANDS = inputs.Check(
    is_real_in_bands,
    "No real vectors have the overlaps of the state's bands with this teacher and these inputs; "
    "give a state without Q_bands and R_bands.",
)


def _is_real_with_momentum(xp: ModuleType, G: Any) -> Any:
    """A short time makes m long, and leaves its overlaps fewer digits than those of the weights."""
    lengths = abs(G.diagonal(0, -2, -1)).sum(axis=-2, keepdims=True)[..., None] + 1
    return is_real_in_bands(xp, G / xp.sqrt(lengths * lengths.mT) + 1e-3 * xp.eye(G.shape[-1]))


_IS_REAL_WITH_MOMENTUM = inputs.Check(
    _is_real_with_momentum,
    "No real vectors have the overlaps of the state's momentum with this student and this teacher; "
    f"give a state without {', '.join(MOMENTUM)}.",
)


def check_scenario_type(scenario: Scenario) -> None:
    if not isinstance(scenario, Scenario):
        raise ValueError(f"The scenario must be a jaxscm.Scenario, got {type(scenario).__name__}.")
    if scenario.T.ndim != 2:
        raise ValueError("The scenario has a batch axis; map over it with jax.vmap.")


def check_types(scenario: Scenario, state: State) -> None:
    check_scenario_type(scenario)
    if not isinstance(state, State):
        raise ValueError(f"The state must be a jaxscm.State, got {type(state).__name__}.")
    if state.Q.ndim != 2:
        raise ValueError("The state has a batch axis; map over it with jax.vmap.")


def require_plain_call(
    name: str, scenario: object, *others: object, remedy: str = "use a loop"
) -> None:
    """For a function that works outside `jit`, `vmap` and `grad` only, and so takes no batch."""
    if inputs.is_traced((scenario, others)) or not inputs.is_top_level():
        raise ValueError(f"{name} cannot run under jit, vmap or grad; {remedy}.")
    for given in (scenario, *others):
        is_batch = isinstance(given, Scenario) and given.T.ndim != 2
        if is_batch or (isinstance(given, State) and given.Q.ndim != 2):
            raise ValueError(
                f"{name} takes one {type(given).__name__}, and this one has a batch axis; call it "
                "for each jax.tree.map(lambda x: x[i], batch) in turn."
            )


def check_shapes(scenario: Scenario, state: State) -> None:
    for owner in (scenario, state):
        owner._check_sizes("T", n=len(scenario.T))
    scenario._check_sizes("Q", i=len(state.Q))
    scenario._check_structure()
    count = scenario._inputs._bands
    if state.Q_bands is not None and len(state.Q_bands) != count:
        raise ValueError(
            f"The state has {len(state.Q_bands)} bands and the inputs have {count or 'none'}; "
            "keep the same inputs, or give a state without Q_bands and R_bands."
        )
    if state.m_m is not None and scenario._has_momentum:
        _check_bands_of_momentum(state, count)
    numbers = count * (state.Q.size + state.R.size)
    if numbers > MAX_BAND_NUMBERS:
        raise ValueError(
            f"The bands would hold {numbers:,} overlaps, past the limit of {MAX_BAND_NUMBERS:,}; "
            "use fewer bands."
        )
    for name in (name for name, term in scenario.terms.items() if count and not term.per_band):
        raise ValueError(
            f"The term {name!r} does not say how it acts on inputs with a spectrum; set per_band = "
            "True in its class if its rates are linear in Q, R and the averages of δ."
        )


def _check_bands_of_momentum(state: State, count: int) -> None:
    assert state.m_m is not None
    if len(state.m_m) != max(count, 1) or (count and state.Q_bands is None):
        raise ValueError(
            "The state's momentum is not split into the bands of these inputs; keep the same "
            f"inputs, or give a state without {', '.join(MOMENTUM)}."
        )


def _conditions(scenario: Scenario, state: State) -> Iterator[tuple[inputs.Check, Any]]:
    """Those of the wider model. The arrays may have batch axes."""
    if scenario.spherical:
        yield _HAS_LENGTH, state.Q
    has_momentum = state.m_m is not None and scenario._has_momentum
    if scenario._spectrum is not None and state.Q_bands is not None:
        T = scenario._spectrum._teacher_shares[..., None, None] * scenario.T[..., None, :, :]
        C = covariance(state.Q_bands, state.R_bands, T)
        yield _IS_REAL_IN_BANDS, C
    elif has_momentum:
        C = covariance(state.Q, state.R, scenario.T)[..., None, :, :]
    if has_momentum:
        yield _IS_REAL_WITH_MOMENTUM, with_momentum(C, state)


def check_problem(scenario: Scenario, state: State) -> Verdict:
    """Includes the constructors' checks of values, which an optimiser or `vmap` bypasses."""
    check_types(scenario, state)
    check_shapes(scenario, state)
    overlaps = state.Q, state.R, scenario.T
    own = scenario._check(), state._check(), _check_overlaps(overlaps)
    return inputs.all_of(*own, *(check("", x) for check, x in _conditions(scenario, state)))


@cached_by_value
def _check_overlaps(overlaps: tuple[Array, Array, Array]) -> Verdict:
    message = (
        "[[Q, R], [Rᵀ, T]] is not positive semidefinite, so no real vectors have these "
        "overlaps; reduce R or the off-diagonal of Q, or raise the diagonal of Q."
    )
    return inputs.require(
        lambda xp, Q, R, T: inputs.is_semidefinite(xp, covariance(Q, R, T, xp)), message, *overlaps
    )


def are_possible(
    scenarios: Scenario, states: State, first: ArrayLike
) -> Bool[np.ndarray, " points"]:
    """`check_problem` for NumPy arrays with a leading axis, and output times from `first` on."""
    C = covariance(states.Q, np.asarray(states.R), scenarios.T, np)
    fields = scenarios._items() + states._items()
    checks = [pair for _, field, x in fields for pair in field.checks_of(x)]
    checks += scenarios._conditions()
    checks += _conditions(scenarios, states)
    possible = np.asarray(states.alpha <= first)
    for check, x in [*checks, (inputs.require_semidefinite, C)]:
        # A point that has failed is blanked, since LAPACK raises on NaN.
        values = np.where(possible.reshape(-1, *[1] * (x.ndim - 1)), x, 0)
        possible &= check.holds(np, values).reshape(len(C), -1).all(axis=1)
    return possible


def check_schedules(scenario: Scenario, first: Any, last: Any) -> Verdict:
    verdicts = []
    for path, schedule in scenario._schedules().items():
        verdicts.append(schedule._check(path, first, last))
        for check in field.checks[1:] if (field := declared(Scenario).get(path)) else ():
            with jax.ensure_compile_time_eval():
                values = _sampled(*jax.lax.stop_gradient((schedule, first, last)))
            verdicts.append(check(f"Each value of the schedule {path}", values))
        if path == "optimizer.time":
            with jax.ensure_compile_time_eval():
                sides = _beside_jumps(*jax.lax.stop_gradient((schedule, first, last)))
            verdicts.append(inputs.require(lambda _, x: ~_leaps_from_zero(x), _LEAPS, sides))
    return inputs.all_of(*verdicts)


_LEAPS = (
    "The optimizer's time jumps up from 0, so the momentum would keep the whole size of one "
    "example's gradient, which grows with d. Let it rise gradually, or jump from 1/d."
)


@jax.jit
def _beside_jumps(schedule: AbstractSchedule, first: Scalar, last: Scalar) -> Float[Array, "n 2"]:
    return schedule(schedule._beside_switches(first, last))


def _leaps_from_zero(sides: Any) -> Any:
    return (sides[:, 0] == 0) & (sides[:, 1] > epsilon() ** 0.5)


@jax.jit
def _sampled(schedule: AbstractSchedule, first: Scalar, last: Scalar) -> Float[Array, " n"]:
    return schedule(schedule._samples(first, last))


def additions(scenario: Scenario) -> set[str]:
    """The fields beyond the plain model that are on, or traced."""
    on = {name for name, field, value in scenario._items() if not field.is_default(value)}
    return on - {*_PLAIN_MODEL}


def require_only(
    scenario: Scenario, analysis: str, supported: tuple[str, ...], remedy: str
) -> Verdict:
    """Refuses each term or other addition to the plain model that is on and is not `supported`."""
    verdicts = []
    refused = additions(scenario) - {*supported}
    for name, field, value in scenario._items():
        if name not in refused:
            continue
        about = field.help[0].lower() + field.help[1:-1].partition(";")[0]
        what = f"the term {next(iter(value))!r}" if name == "terms" else f"{name} ({about})"
        message = f"{analysis} does not support {what}; leave it out, or {remedy}."
        if not eqx.is_array(value) or field.default is None or field.default is OFF:
            raise ValueError(message)
        verdicts.append(inputs.require(lambda _, x, off=field.default: x == off, message, value))
    return inputs.all_of(*verdicts)


def beyond_the_span(scenario: Scenario) -> str | None:
    """Names what makes a step depend on more than ξ's length and its overlaps with the weights.

    A rate that is added to `Scenario` counts until it is listed here.
    """
    optimizer = scenario.optimizer
    if optimizer is not None and not optimizer._is_linear:
        return f"the optimizer {type(optimizer).__name__!r}, which treats each weight on its own"
    for name in scenario.terms:
        return f"the term {name!r}, whose step may depend on the weights' coordinates"
    for name in scenario._chain(switched_on=True).keys() - _WITHIN_THE_SPAN:
        return f"{name}, which moves the vectors in further directions"
    return None


def require_no_bias(state: State, analysis: str, remedy: str) -> None:
    if without_zero_bias(state).bias is not None:
        raise ValueError(f"{analysis} does not support a bias; leave it out, or {remedy}.")


def require_room(dim: int, units: int) -> None:
    if dim < units:
        raise ValueError(f"dim is {dim}, but K + M = {units} vectors need {units} or more.")


def require_small_result(states: int, start: State) -> None:
    numbers = states * (start.Q.size + start.R.size)
    if numbers > MAX_OUTPUT_NUMBERS:
        raise ValueError(
            f"The result would hold {numbers:,} overlaps, past the limit of "
            f"{MAX_OUTPUT_NUMBERS:,}; ask for fewer times in alpha."
        )


def as_times(
    alpha: Any, start: State | None, copies: int = 1
) -> tuple[Float[Array, " time"], Verdict]:
    count = inputs.nominal_size(alpha)
    if not 1 <= count <= MAX_TIMES:
        raise ValueError(f"alpha must hold 1 to {MAX_TIMES:,} output times, got {count:,}.")
    single = not isinstance(alpha, list | tuple) and np.ndim(alpha) == 0
    times = inputs.as_floats("alpha", [alpha] if single else alpha, 1)
    if start is not None:
        require_small_result(copies * len(times), start)
    return times, _check_times((times, np.zeros(()) if start is None else start.alpha))


@cached_by_value
def _check_times(given: tuple[Float[Array, " time"], Scalar]) -> Verdict:
    times, beginning = given
    negative = "alpha has a negative time; times count examples, so give 0 or more."
    early = "alpha begins before start.alpha; give later times, or a start with alpha=0."
    return inputs.all_of(
        inputs.require(lambda _, t: (t >= 0) & (t < np.inf), negative, times),
        inputs.require(
            lambda _, t: t[1:] >= t[:-1], "alpha is not sorted; give ascending times.", times
        ),
        inputs.require(lambda _, t, t0: t[0] >= t0, early, times, beginning),
    )


def as_error_level(name: str, value: object) -> tuple[Scalar | None, Verdict]:
    if value is None:
        return None, True
    level = inputs.as_array(name, value, 0)
    return level, inputs.require(lambda _, x: x > 0, f"{name} must be above 0; give an ε_g.", level)
