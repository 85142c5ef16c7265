"""Telling the user about a run that went wrong."""

import equinox as eqx

from jaxscm._differentiation import error_unless_zero
from jaxscm._errors import AccuracyWarning, SolveError, warn
from jaxscm._inputs import concrete
from jaxscm.averages import accuracy
from jaxscm.dynamics.curve import RUNAWAY, Curve, Status
from jaxscm.dynamics.integration import Outcome
from jaxscm.dynamics.state import is_unreal
from jaxscm.schedules.custom import Schedule

_TRACED_MESSAGES = {
    Status.INACCURATE: "The averages lost accuracy: declare any kinks, or raise `resolution` "
    "or the order of `method` (an eager solve finds both: see curve.settings).",
    Status.DIVERGED: "The run diverged: lower eta. With throw=False, curve.final.alpha says where.",
    Status.MAX_STEPS: "The run used up its steps: raise max_steps. With throw=False, "
    "curve.final.alpha says where.",
    Status.BAD_INPUT: "Bad input: NaN, a negative rate, alpha out of order, or overlaps that no "
    "real vectors have. A solve outside jit and vmap names the cause.",
}


def report(curve: Curve, outcome: Outcome, promised: float, throw: bool) -> Curve:
    """Raise or warn as `curve.status` requires; under `jit` and `vmap`, at run time."""
    status = concrete(curve.status)
    if status is None:
        return _raise_at_run_time(curve) if throw else curve
    if status == Status.SUCCESS:
        return curve
    activations = curve.scenario.student, curve.scenario.teacher
    error, pairs, eta_term = map(float, outcome.errors)
    at_fault = curve.method if eta_term > pairs else None
    cause = accuracy.likely_cause(activations, float(outcome.largest_variance), at_fault)
    if isinstance(curve.scenario.eta, Schedule):
        cause += " If eta has jumps, declare them with Schedule(fn, jumps=[...])."
    rough = curve.settings.order is None and error > promised
    if throw and status != Status.INACCURATE:
        # Averages are always rough at the norms of a runaway, which says nothing of its cause.
        relevant = rough and float(outcome.largest_variance) < RUNAWAY
        raise SolveError(_why_stopped(curve) + (f" {cause}" if relevant else ""), curve)
    if rough or status == Status.INACCURATE:
        warn(
            f"This curve may be off by more than {promised:.0e}: its truncation_error is "
            f"{error:.1e}. {cause}",
            AccuracyWarning,
        )
    return curve


def _why_stopped(curve: Curve) -> str:
    where = f"α = {concrete(curve.final.alpha):.6g}"
    if int(curve.status) == Status.MAX_STEPS:
        what = f"The run used up its {curve.settings.max_steps:,} steps at {where}; raise max_steps"
    elif is_unreal(curve.final.Q) and curve.final.Q.max() < RUNAWAY:
        what = (
            f"By {where}, numerical error has grown into overlaps that no real vectors have; let "
            "the start tell its units apart, lower rtol"
        )
    else:
        Q = concrete(curve.final.Q)
        assert Q is not None
        what = (
            f"The run diverged at {where}, where Q reaches {Q.max():.3g}; lower eta and check "
            "that the activations are finite there"
        )
    return f"{what}, or pass throw=False for the part that it reached."


def _raise_at_run_time(curve: Curve) -> Curve:
    # Only results pass through the check, so that using any of them triggers it.
    def results(curve: Curve) -> tuple[object, ...]:
        return curve.Q, curve.R, curve.v, curve.eps_g, curve.final, curve.status

    messages = [_TRACED_MESSAGES.get(status, "") for status in Status]
    checked = error_unless_zero(curve.status, messages, results(curve))
    return eqx.tree_at(results, curve, checked)
