"""Checking that a scenario has a learned state, and picking the cheapest way to linearise there."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.differentiation import error_unless_zero
from jaxscm._core.errors import AccuracyWarning, warn
from jaxscm._core.inputs import (
    Verdict,
    all_concrete,
    all_of,
    concrete,
    is_traced,
    least_eigenvalue,
    require,
)
from jaxscm._core.precision import by_precision, epsilon
from jaxscm.activations.base import AbstractActivation
from jaxscm.analysis import learned
from jaxscm.analysis.isotropy import as_isotropic, as_width
from jaxscm.analysis.learned import Linearization, SlopeMoments
from jaxscm.averages import accuracy, as_method
from jaxscm.averages.checked import checked_average
from jaxscm.averages.quartic.choice import Sobol, TooWide
from jaxscm.model import Scenario, unchecked_state
from jaxscm.model.coverage import warn_if_too_wide
from jaxscm.model.schemes import as_request
from jaxscm.model.switching import without_zeros
from jaxscm.model.validation import additions, check_scenario_type, require_only
from jaxscm.rules.optimizers import momentum

MAX_UNITS = 32
# These add modes, but only rescale or shift the critical one; see `learned.py`.
_KEEP_THE_FORMULA = "eta_v", "optimizer", "inputs"
DISTURBANCES = "noise_std", "weight_decay", "drift"


def linearize(
    scenario: Scenario, K: int | None, symmetric: bool | None, method: Any, resolution: int | None
) -> Linearization:
    """`symmetric=None` asks only for the critical mode, which shares the teacher's symmetry."""
    check_scenario_type(scenario)
    scenario = without_zeros(scenario)
    method, resolution = as_method(method), accuracy.as_resolution(resolution)
    name = "critical_eta" if symmetric is None else "convergence"
    supported = _KEEP_THE_FORMULA if symmetric is None else ()
    require_one_rate(scenario, name)
    valid = all_of(
        scenario._check(),
        require_only(scenario, name, supported, "use analysis.branch over eta"),
        _require_a_learned_state(scenario),
    )
    warn_if_too_wide(scenario, scenario.T)
    g, T, u = scenario.student, scenario.T, scenario.teacher_v
    width = as_width("K", len(T) if K is None else K, 1)
    if K is not None or symmetric or (symmetric is None and _is_known_isotropic(scenario)):
        teacher, isotropic = as_isotropic(scenario)
        moments, accurate = _moments(g, teacher.variance[None], scenario)
        if symmetric is False or width == 1:
            _require_narrow(width)
            alike = jnp.tile(moments, (width, 1, 1)), jnp.full(width, teacher.weight)
            linear = learned.of_orthogonal_teachers(*alike)
        else:
            linear = learned.of_symmetric_modes(moments[0], teacher.weight, float(width))
        return _unless_invalid(linear, all_of(valid, isotropic), accurate)
    _require_narrow(width)
    moments, accurate = _moments(g, jnp.diagonal(T), scenario)
    orthogonal = learned.of_orthogonal_teachers(moments, jnp.asarray(scenario._teacher_weights()))
    off_diagonal = 1 - np.eye(width)
    # A derivative with respect to T needs its neighbours, which are not diagonal.
    if width == 1 or not (is_traced(T) or np.any(np.asarray(T) * off_diagonal)):
        return _unless_invalid(orthogonal, valid, accurate)
    try:
        request = as_request(scenario, unchecked_state(T, T, u, 0), None, method, resolution)
    except TooWide:
        request = None
    if request is None or isinstance(request.method, Sobol):
        raise ValueError(
            f"For {width} teachers that may overlap, the η² term would be sampled, which is too "
            "rough here; give no method and fewer teachers, or a diagonal T that is not traced."
        )
    request = dataclasses.replace(request, may_sample=False)
    general = checked_average(learned.of_any_teacher, (scenario,), request, (T,), valid)
    is_diagonal = accurate & ~jnp.any(T * off_diagonal)

    def exact_if_diagonal(value: Array, exact: Array) -> Array:
        return value + jax.lax.stop_gradient(jnp.where(is_diagonal, exact - value, 0))

    return jax.tree.map(exact_if_diagonal, general, orthogonal)


def has_formula(scenario: Scenario) -> bool:
    """For the critical rate of a student that can copy the teacher. Unknown noise counts as 0."""
    optimizer = scenario.optimizer
    if scenario._inputs._shape_of_clouds or not (optimizer is None or type(optimizer) is momentum):
        return False
    bands_swing_apart = scenario._has_momentum and scenario._inputs._bands > 1
    if bands_swing_apart and len(scenario.T) > 1 and not _is_known_isotropic(scenario):
        return False
    others = additions(scenario) - {*_KEEP_THE_FORMULA, *DISTURBANCES}
    return not (others or is_disturbed(scenario))


def is_disturbed(scenario: Scenario) -> bool:
    rates = (getattr(scenario, name) for name in DISTURBANCES)
    return any(callable(x) or concrete(x) for x in rates)


def require_one_rate(scenario: Scenario, analysis: str) -> None:
    if scenario._rates_per_unit():
        raise ValueError(
            f"{analysis} varies one η for all units, and does not support an eta for each unit; "
            "use analysis.branch over eta."
        )
    if scenario.small_eta:
        raise ValueError(
            "With small_eta=True, η only rescales time and no rate is critical; use "
            "scenario.replace(small_eta=False)."
        )


def may_copy_teacher(scenario: Scenario) -> bool:
    """False if the two activations are known to differ."""
    known = all_concrete(_sampled(scenario))
    return known is None or bool(_are_close(np, *known).all())


def _sampled(scenario: Scenario) -> tuple[Array, Array]:
    x = np.linspace(-8, 8, 161) + 0.0382
    with jax.ensure_compile_time_eval():
        return scenario.student(x), scenario.teacher(x)


def _are_close(_: object, f: Any, g: Any) -> Any:
    return abs(f - g) <= epsilon() ** 0.6 * (1 + abs(g))


def _require_a_learned_state(scenario: Scenario) -> Verdict:
    ours, theirs = _sampled(scenario)
    differ = (
        f"The student {scenario.student!r} cannot learn {scenario.teacher!r} perfectly; give both "
        "the same activation, or use fixed_point."
    )
    idle = (
        "The teacher's units are not independent, since T is singular or teacher_v holds a 0; "
        "leave out the idle units, or use fixed_point."
    )
    tiny, constant = epsilon() ** 0.6, "A constant activation cannot learn anything."
    return all_of(
        require(_are_close, differ, ours, theirs),
        require(lambda _, f: f.max() > f.min(), constant, ours),
        require(lambda xp, T: least_eigenvalue(xp, T) > tiny * T.max(), idle, scenario.T),
        require(lambda _, u: u != 0, idle, scenario._teacher_weights()),
    )


def _is_known_isotropic(scenario: Scenario) -> bool:
    if is_traced((scenario.T, scenario.teacher_v)):
        return False
    T, u = map(np.asarray, (scenario.T, scenario._teacher_weights()))
    return np.array_equal(T, T[0, 0] * np.eye(len(T))) and not np.ptp(u)


def _require_narrow(width: int) -> None:
    if width > MAX_UNITS:
        raise ValueError(
            f"{width:,} units are past the limit of {MAX_UNITS} for all modes. A wider teacher "
            "must be isotropic: give K to critical_eta, and symmetric=True to convergence."
        )


def _moments(
    g: AbstractActivation, variances: Float[Array, " units"], scenario: Scenario
) -> tuple[SlopeMoments, Verdict]:
    rough, fine = (learned.slope_moments(g, variances, fine) for fine in (False, True))
    gaps = jax.lax.stop_gradient(jnp.abs(fine - rough) / jnp.abs(fine).max(axis=-1, keepdims=True))
    error, promise = gaps.max(), by_precision(float64=1e-7, float32=1e-3)
    if (known := concrete(error)) is None:
        return fine, error <= promise
    if not known <= promise:
        cause = accuracy.likely_cause([g], accuracy.largest_variance(scenario.T) or np.nan)
        warn(f"These rates may be off by {known:.1e} of their size. {cause}", AccuracyWarning)
    return fine, True


def _unless_invalid(linear: Linearization, valid: Verdict, accurate: Verdict) -> Linearization:
    if valid is True and accurate is True:
        return linear
    messages = [
        "",
        "The slope's moments lost accuracy: declare any kinks.",
        "The scenario has no perfectly learned state; a call outside jit and vmap says why.",
    ]
    return error_unless_zero(jnp.where(valid, 1 - accurate, 2), messages, linear)
