"""`branch`: a fixed point along one parameter, with its stability."""

from collections.abc import Mapping

import numpy as np

from jaxscm._core.errors import AccuracyWarning, SolveError, Status, warn
from jaxscm._core.inputs import Numbers
from jaxscm._core.lazy import xarray
from jaxscm._core.precision import dtype
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import may_be_slow
from jaxscm.analysis.branch_table import as_table
from jaxscm.analysis.branch_tracer import BranchTracer, Traced, with_value
from jaxscm.analysis.full_system import FullSystem
from jaxscm.analysis.iteration import descend
from jaxscm.analysis.parameter_line import ParameterLine
from jaxscm.analysis.points import STEPS, as_system
from jaxscm.analysis.roots import for_roots, settle
from jaxscm.averages import Method, largest_variance, refine
from jaxscm.model import Scenario, State
from jaxscm.model.coverage import warn_if_too_wide
from jaxscm.model.schemes import as_request
from jaxscm.model.validation import check_types, require_plain_call


@may_be_slow
@with_default_settings
def branch(
    scenario: Scenario,
    guess: State,
    over: Mapping[str, Numbers],
    *,
    order: int | None = None,
    method: Method | str | None = None,
    resolution: int | None = None,
) -> "xarray.Dataset":
    """Follow the fixed point near `guess` along one parameter, also through folds.

    It begins at the scenario's own value of the parameter, and goes both ways. If that lies outside
    the values, it begins at the first of them.

    Args:
        scenario, guess, order, method, resolution: as for `fixed_point`.
        over: one name and its values, which rise or fall. The name is a rate such as "eta" or a
            path such as "student.beta". Arrays, as for "T", must lie on a straight line.

    Returns:
        A row for each time that the branch meets one of the values, and for each change, in their
        order along the branch. The dimension is named as the parameter is, or `place` for arrays.
        The variables are `eps_g`, the state, `stable`, the count of `growing_modes`, the largest
        `growth_rate`, `status` and `truncation_error`. `change` is "fold", "branch point", "Hopf",
        "end" or empty; such a row has the stability of the stretch after it. The attribute `ends`
        says why the branch stops on each side.

    Raises:
        ValueError: for bad input, and under `jit`, `vmap` and `grad`.
        SolveError: if there is no fixed point near the guess.

    Example:
        ```python
        import numpy as np

        import jaxscm as scm

        scenario = scm.Scenario("erf", "erf", np.eye(2))
        learned = scm.State(np.eye(2), np.eye(2))
        found = scm.analysis.branch(scenario, learned, over={"eta": np.linspace(1, 3, 11)})
        print(found.eta[found.change != ""])
        ```
    """
    require_plain_call("branch", scenario, guess, over, remedy="differentiate fixed_point")
    check_types(scenario, guess)
    line = ParameterLine.of(over)
    own = line.own_value(scenario, guess)
    anchor = line.place_of(own) if own is not None and line.holds(own) else 0.0
    system = _system_for(line, scenario, guess)
    asked = order, method, resolution
    request = as_request(system.scenario, system.start, *asked, varied=[line.path])
    anchored = with_value(line.path, system, np.asarray(line.value_at(anchor), dtype()))
    variance = largest_variance(guess.Q, anchored.scenario.T)
    settled, scheme = settle(descend, anchored, anchored.start, request, variance, STEPS, True)
    if settled.status > Status.INACCURATE:
        raise SolveError(
            f"Found no fixed point from this guess at {line.path} = {line.value_at(anchor)}, where "
            "the branch begins; give the scenario the value that the guess belongs to."
        )
    tracer = BranchTracer.of(line, system, anchor, settled.z, variance or 0.0)
    traced, used = refine(tracer.attempt, for_roots(request), scheme)
    table = as_table(line, traced, request.promise, repr(scenario))
    warn_if_too_wide(system.scenario, table["Q"].values, table.get("bias"))
    _warn_of_flaws(table, traced)
    if table["status"].any():
        cause = request.likely_cause(used, traced.worst)
        warn(f"This branch may be off by {traced.worst.worst:.1e}. {cause}", AccuracyWarning)
    return table


def _system_for(line: ParameterLine, scenario: Scenario, guess: State) -> FullSystem:
    """At a value inside the range, so that a field which is off at one end is still there."""
    places = 0.618, 0.0, 1.0
    system, *ends = (as_system(*line.problem_at(scenario, guess, x))[0] for x in places)
    if len({(x.unknowns.coordinates, x.unknowns.frozen) for x in (system, *ends)}) > 1:
        raise ValueError(
            f"At one end of the values of {line.path}, a part of the student stops learning, so "
            "it has no one fixed point there; give values above 0."
        )
    held = {f"start.{name}" for name in {"v", "bias"} - {*system.unknowns.coordinates.moving}}
    if line.path.startswith("start.") and line.path not in held:
        raise ValueError(
            f"{line.path} is only a guess; of a start, only a v or a bias that does not learn is a "
            "parameter."
        )
    return system


def _warn_of_flaws(table: "xarray.Dataset", traced: Traced) -> None:
    if "lost" in traced.ends:
        warn(
            "The branch could not be followed to the end of the values. Its rates may have a "
            "corner there, or the parameter may leave no fixed point nearby.",
            AccuracyWarning,
        )
    if np.isnan(table["growth_rate"]).any():
        warn(
            "The rates have no derivative on this branch, so its stability is not known: the "
            "student's slope jumps, and a unit has no length or lies along another.",
            AccuracyWarning,
        )
