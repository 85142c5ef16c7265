"""The fixed points of the symmetric subspaces: the plateau, and the state after it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxscm._core.compiling import Jitted
from jaxscm._core.errors import SolveError, Status
from jaxscm._core.inputs import Verdict, all_of, as_flag, concrete, require, show
from jaxscm._core.precision import Scalar
from jaxscm._core.rates import OFF
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import may_be_slow
from jaxscm.analysis.attraction import APART, symmetric_point_repels
from jaxscm.analysis.isotropy import as_uniform, as_width, may_be_uniform, widened
from jaxscm.analysis.iteration import relax
from jaxscm.analysis.orbits import Classes, Orbits, tied
from jaxscm.analysis.points import time_to_grow
from jaxscm.analysis.problem import require_steady_motion
from jaxscm.analysis.reduced_system import TWO_UNITS, ReducedSystem, takes_any_width
from jaxscm.analysis.roots import Settled, failed_if, settle, unless_failed
from jaxscm.analysis.settling import RELAXING_STEPS, attractor
from jaxscm.analysis.specialized import MOST_UNITS_IN_FULL, require_few_units
from jaxscm.averages import Method, Scheme, largest_variance
from jaxscm.model import MAX_UNITS, Scenario, State
from jaxscm.model.coverage import warn_if_too_wide
from jaxscm.model.schemes import as_request
from jaxscm.model.switching import without_zeros
from jaxscm.model.validation import check_scenario_type

_OUTCOME = "eps_g", "status", "truncation_error"
_SPECIALIZED = np.array([1.0, 0, 1, 0, 0])  # Q, C, R, S and U, over T.
_FAILURES = {
    Status.DIVERGED: "The student does not settle: its norms grow without bound, or "
    "leave what real vectors can have. Lower eta, or use small_eta=True.",
    Status.MAX_STEPS: "The student does not settle: it keeps moving, as it does when the "
    "activation cannot match the teacher's output at any finite norm, or when eta is too large. Or "
    "it has met a saddle, which only a call outside jit and vmap can leave.",
}
_TOO_WIDE = (
    "The student does not settle in the symmetric state, in which a mode grows, and past K + M = "
    f"{MOST_UNITS_IN_FULL} it is not followed further. Lower eta, or use solve."
)


class _SymmetricPoint(eqx.Module):
    Q: Scalar
    C: Scalar
    R: Scalar
    v: Scalar
    bias: Scalar
    eps_g: Scalar
    status: Int[Array, ""]
    truncation_error: Scalar
    K: int = eqx.field(static=True)
    M: int = eqx.field(static=True)
    _sample: State
    _orbits: Orbits | None = eqx.field(static=True)  # None if the sample is the whole network.

    @property
    @with_default_settings
    def state(self) -> State:
        """All overlaps, as a start for `solve` or a guess for `fixed_point`."""
        if self._orbits is None:
            return self._sample
        if max(self.K, self.M) > MAX_UNITS:
            raise ValueError(f"A State has at most {MAX_UNITS} units; use Q, C and R instead.")
        numbers = self._orbits.gather(self._sample)
        return self._orbits.spread(numbers, _counts(self.K, self.M), self._sample)

    def _described(self, *names: str) -> str:
        listed = ", ".join(f"{name}={show(getattr(self, name))}" for name in names)
        status = concrete(self.status)
        outcome = "" if status is None or status.ndim else f", status={Status(int(status)).name}"
        return f"{type(self).__name__}(K={self.K}, M={self.M}, {listed}{outcome})"


class Plateau(_SymmetricPoint):
    """Units that are all alike and see all teachers alike: Q_ii = Q, Q_ik = C, R_in = R.

    `v` and `bias` are those of each unit.
    `escape_time` is the α over which specialisation grows e-fold, and infinite if it does not.
    `eps_g`, `status` and `truncation_error` are those of a `FixedPoint`.
    """

    escape_time: Scalar

    def __repr__(self) -> str:
        return self._described("Q", "C", "R", "eps_g", "escape_time")


class Asymptote(_SymmetricPoint):
    """Unit i has taken teacher i: Q_ii = Q, Q_ik = C, R_ii = R, with a `v` and a `bias`.

    R_in is S for a teacher that another unit has taken, and U for the rest, or NaN if K ≥ M.
    Where the units differ, as for K > M, the numbers are means over the first min(K, M) of them,
    and `state` holds all.
    `eps_g`, `status` and `truncation_error` are those of a `FixedPoint`.
    """

    S: Scalar
    U: Scalar

    def __repr__(self) -> str:
        return self._described("Q", "C", "R", "S", "U", "eps_g")


@may_be_slow
@with_default_settings
def symmetric_plateau(
    scenario: Scenario,
    K: int | None = None,
    M: int | None = None,
    *,
    identical: bool = False,
    order: int | None = None,
    method: Method | str | None = None,
    resolution: int | None = None,
    trains_v: bool | None = None,
    throw: bool = True,
) -> Plateau:
    """Where a student settles before it specialises. Works under `jit`, `vmap` and `grad`.

    Args:
        scenario: with steady rates, and with nothing that tells its units apart. A second layer,
            biases or lengths that do not learn are the teacher's.
        K, M: the widths, from 2 to 10,000. M defaults to the width of T, or to K if T is 1 × 1,
            and K defaults to M. Beyond that, only the common norm is read from T. With clusters,
            a term, classes, sign descent or another loss than the squared one, K + M is at most 24.
        identical: keep all units equal, Q = C, even if that is unstable.
        order, method, resolution, trains_v, throw: as for `fixed_point`.
    """
    K, M = _as_widths(scenario, K, M)
    identical = as_flag("identical", identical)
    throw = as_flag("throw", throw)
    scenario, valid = _checked(scenario)
    if identical and scenario.dropout is not OFF and not scenario.small_eta:
        raise ValueError("dropout parts identical units; leave identical out, or set small_eta.")
    counts, most = Classes(K, 2, M - 2), TWO_UNITS
    if not takes_any_width(scenario):
        require_few_units(K + M)
        counts = most = _counts(K, M)
    uniform, is_uniform = as_uniform(scenario)
    overlap = 0.1 / (K * M) ** 0.5
    guess = np.array([0.5, 0.5 * identical, overlap, overlap, overlap])
    system, agrees = ReducedSystem.of(uniform, counts, tied(identical, 3), guess, most, trains_v)
    accuracy = {"order": order, "method": method, "resolution": resolution}
    settled, _ = _settle(system, all_of(valid, is_uniform, agrees), accuracy)
    settled = _reported(settled, throw)
    escape_rate = _escape_rate(system, settled.jacobian)
    escape_time = time_to_grow(escape_rate, system.speed / system.stiffness)
    return Plateau(**_common(system, settled), K=K, M=M, escape_time=escape_time)


@may_be_slow
@with_default_settings
def asymptote(
    scenario: Scenario,
    K: int | None = None,
    M: int | None = None,
    *,
    order: int | None = None,
    method: Method | str | None = None,
    resolution: int | None = None,
    trains_v: bool | None = None,
    throw: bool = True,
) -> Asymptote:
    """Where a student settles if each unit starts as one of the teacher's.

    The arguments are those of `symmetric_plateau`, but the units may differ. The state attracts in
    every direction. If it is symmetric and only Q and R move, any width will do. Otherwise the full
    equations are solved, for K + M up to 24. Under `jit` and `vmap`, a saddle is a failure.
    """
    K, M = _as_widths(scenario, K, M, least=1)
    throw = as_flag("throw", throw)
    accuracy = {"order": order, "method": method, "resolution": resolution}
    scenario, valid = _checked(scenario)

    def in_full() -> Asymptote:
        require_few_units(K + M)
        return _without_symmetry(widened(scenario, K, M), K, trains_v, accuracy, throw)

    if not (1 < K <= M and takes_any_width(scenario) and may_be_uniform(scenario)):
        return in_full()
    ties = np.eye(5)
    if K == M:  # There is no U, so it follows S.
        ties[3:, 3:] = 0.5
    uniform, is_uniform = as_uniform(scenario)
    arguments = uniform, _counts(K, M), ties, _SPECIALIZED
    system, agrees = ReducedSystem.of(*arguments, trains_v=trains_v)
    if system.orbits.size > 5 or scenario.spherical:
        return in_full()
    settled, scheme = _settle(system, all_of(valid, is_uniform, agrees), accuracy)
    finer, _ = ReducedSystem.of(*arguments, APART, trains_v)
    is_saddle = symmetric_point_repels(*jax.lax.stop_gradient((finer, scheme, settled)))
    if concrete(is_saddle):
        if K + M <= MOST_UNITS_IN_FULL:
            return in_full()
        if throw:
            raise SolveError(_TOO_WIDE)
    settled = failed_if(is_saddle, Status.MAX_STEPS, settled)
    settled = _reported(settled, throw)
    U = settled.z[4] if M > K else jnp.asarray(np.nan)
    return Asymptote(**_common(system, settled), K=K, M=M, S=settled.z[3], U=U)


def _without_symmetry(
    scenario: Scenario, K: int, trains_v: object, accuracy: dict[str, Any], throw: bool
) -> Asymptote:
    settled, state = attractor(scenario, K, trains_v, accuracy)
    settled = _reported(settled, throw)
    warn_if_too_wide(scenario, state.Q, state.bias)
    M = len(scenario.T)
    paired = min(K, M)
    Q = state.Q[:paired, :paired]
    R = state.R[:paired, :paired]
    means = {"Q": jnp.trace(Q) / paired, "R": jnp.trace(R) / paired}
    for name, overlaps in (("C", Q), ("S", R)):
        means[name] = (overlaps.sum() - jnp.trace(overlaps)) / (paired**2 - paired or np.nan)
    means["U"] = state.R[:, K:].mean() if M > K else jnp.asarray(np.nan)
    means["v"] = state.v[:paired].mean()
    means["bias"] = jnp.zeros(()) if state.bias is None else state.bias[:paired].mean()
    outcome = {name: getattr(settled, name) for name in _OUTCOME}
    return Asymptote(**means, **outcome, K=K, M=M, _sample=state, _orbits=None)


def _checked(scenario: Scenario) -> tuple[Scenario, Verdict]:
    valid = all_of(scenario._check(), require_steady_motion(scenario))
    scenario = without_zeros(scenario)
    if scenario.eta_bias is not OFF and scenario.teacher_bias is None:
        scenario = scenario._with(teacher_bias=np.zeros(len(scenario.T)))
    return scenario, valid


def _counts(K: int, M: int) -> Classes:
    return Classes(K, min(K, M), max(M - K, 0))


def _as_widths(scenario: Scenario, K: object, M: object, least: int = 2) -> tuple[int, int]:
    check_scenario_type(scenario)
    if M is None and (len(scenario.T) > 1 or K is None):
        M = len(scenario.T)
    if M == 1 < least and K is None:
        raise ValueError("T has one unit, and a symmetric subspace needs two or more; give K.")
    M = None if M is None else as_width("M", M, least)
    K = as_width("K", M if K is None else K, least)
    return K, M or K


def _settle(system: ReducedSystem, valid: Verdict, accuracy: dict) -> tuple[Settled, Scheme]:
    scenario, start = system.scenario, system.start
    request = as_request(scenario, start, **accuracy)
    variance = largest_variance(scenario.T)
    if scenario.terms or scenario._inputs._shape_of_clouds:
        gap = _asymmetry(*jax.lax.stop_gradient((system, request.first_scheme(variance))))
        culprits = "The terms" if scenario.terms else "The clusters of the inputs"
        message = f"{culprits} tell the units apart, so no state is symmetric; use fixed_point."
        valid = all_of(valid, require(lambda _, gap: gap <= 10 * request.promise, message, gap))
    settled, scheme = settle(relax, system, start, request, variance, RELAXING_STEPS, valid)
    warn_if_too_wide(scenario, settled.z[0][None, None], start.bias)
    return settled, scheme


_asymmetry = Jitted(ReducedSystem.asymmetry)
_escape_rate = Jitted(ReducedSystem.escape_rate)


def _reported(settled: Settled, throw: bool) -> Settled:
    return unless_failed(settled, settled.status, _FAILURES) if throw else settled


def _common(system: ReducedSystem, settled: Settled) -> dict[str, Any]:
    state = system.unpack(settled.z)
    bias = jnp.zeros(()) if state.bias is None else state.bias[0]
    numbers = dict(zip("QCR", settled.z[:3], strict=True), v=state.v[0], bias=bias)
    outcome = {name: getattr(settled, name) for name in _OUTCOME}
    return numbers | outcome | {"_sample": state, "_orbits": system.orbits}
