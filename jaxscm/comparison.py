"""`compare`: the figures by which activations are judged on one task, as a table."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxscm._core.errors import SolveError, warn
from jaxscm._core.inputs import Numbers, as_positive, unknown
from jaxscm._core.lazy import xarray
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import waiting
from jaxscm.activations.custom import ActivationLike
from jaxscm.analysis.fastest import fastest_eta
from jaxscm.analysis.specialized import pace
from jaxscm.analysis.stability import critical_for
from jaxscm.averages.quartic.choice import PairSeries
from jaxscm.curves.curve import Curve
from jaxscm.curves.solve import solve
from jaxscm.model import Scenario, State
from jaxscm.model.validation import as_times, check_problem, require_plain_call
from jaxscm.objectives import time_to_error
from jaxscm.results.reading import plateaus
from jaxscm.results.sweep_table import STATUS_FLAGS, without_variables
from jaxscm.sweeps.columns import as_column, as_list

MAX_ACTIVATIONS = 1000
_ROLES = {"student": ["student"], "both": ["student", "teacher"]}


@with_default_settings
def compare(
    activations: Sequence[ActivationLike] | Mapping[str, ActivationLike],
    scenario: Scenario,
    start: State,
    alpha: Numbers,
    *,
    target: float = 1e-4,
    of: str = "student",
    progress: bool | None = None,
    **options: Any,
) -> "xarray.Dataset":
    """Try each activation on one task. A figure that does not exist is NaN.

    Args:
        activations: a list, or a dict from labels.
        scenario, start, alpha, options: as for `solve`, with a constant η and many times.
        target: the ε_g that the best η reaches soonest, within the last α.
        of: whose activation each one becomes: the "student"'s, or that of "both" networks.
        progress: show a progress bar; by default on a terminal and in a notebook.

    Returns:
        Along `activation`: at the scenario's η, the `plateau_height` and `plateau_length` of the
        longest plateau, and the `final_error`. Then `critical_eta`, and `best_eta` with its
        `time_to_target`. `status` is the worst of the runs that gave these figures.

    Example:
        ```python
        import numpy as np

        import jaxscm as scm

        task = scm.Scenario("erf", "erf", scm.isotropic_teacher(2), eta=0.5)
        start = scm.random_start(2, task.T, dim=1000, key=0, norm=0.5)
        table = scm.compare(["erf", "relu"], task, start, np.arange(1000), of="both")
        print(table.to_dataframe())
        ```
    """
    require_plain_call("compare", scenario, start)
    check_problem(scenario, start)
    if not isinstance(of, str) or of not in _ROLES:
        raise unknown("value of `of`", of, _ROLES)
    if scenario.small_eta or scenario._rates_per_unit() or callable(scenario.eta):
        raise ValueError("compare varies η, so give one number as eta, and small_eta=False.")
    for name in options.keys() & {"until", "throw"}:
        raise ValueError(f"compare sets {name} itself; leave it out.")
    if len(times := np.asarray(as_times(alpha, start)[0])) < 10:
        raise ValueError("compare reads plateaus off the curve, so give alpha many times.")
    target, labelled = as_positive("target", target), _labelled(activations)
    problems = [scenario.replace(**dict.fromkeys(_ROLES[of], g)) for g in labelled.values()]
    rows = []
    with waiting("compare", progress, len(problems), unit=" activations") as shown:
        for label, problem in zip(labelled, problems, strict=True):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                rows.append(_row(problem, start, times, target, options))
            for message, category in dict.fromkeys((f"{x.message}", x.category) for x in caught):
                warn(f"{label}: {message}", category)
            shown.done += 1
    settings = {"settings": {"target": target, "of": of, "scenario": repr(scenario)}}
    table = without_variables({"activation": [*labelled]}, settings)
    table = table.assign({name: ("activation", [row[name] for row in rows]) for name in rows[0]})
    table["status"].attrs.update(STATUS_FLAGS)
    return table


def _labelled(activations: Any) -> dict[str, Any]:
    is_labelled = isinstance(activations, Mapping)
    listed = as_list("activations", [*activations.values()] if is_labelled else activations)
    if len(listed) > MAX_ACTIVATIONS:
        raise ValueError(f"compare takes at most {MAX_ACTIVATIONS:,} activations; use sweep.")
    labels: Any = activations if is_labelled else as_column("student", (), listed).labels
    return dict(zip(map(str, labels), listed, strict=True))


def _row(
    scenario: Scenario, start: State, alpha: np.ndarray, target: float, options: dict[str, Any]
) -> dict[str, Any]:
    curve = solve(scenario, start, alpha, throw=False, **options)
    flat = plateaus(curve)
    lengths = (flat["end_time"] - flat["start_time"]).values
    length, height = max(zip(lengths, flat["height"].values, strict=True), default=[np.nan] * 2)
    critical = _critical(scenario, start, options)
    guess = critical if 0 < critical < np.inf else _usual_limit(scenario, start)
    scanning = options | {"method": _scanning(curve)}
    eta, scanned = fastest_eta(scenario, start, float(alpha[-1]), target, guess, scanning)
    time = np.nan
    status = max(int(scanned), int(curve.status))
    if eta > 0:
        problem = scenario.replace(eta=eta), start, alpha[-1:]
        best = solve(*problem, until=target, throw=False, **options)
        time = float(time_to_error(best))
        status = max(status, int(best.status))
    if time == start.alpha:  # The start is at the target already, so no rate is best.
        eta = np.nan
    return {
        "plateau_height": height,
        "plateau_length": length,
        "final_error": float(curve.eps_g[-1]),
        "critical_eta": critical,
        "best_eta": eta,
        "time_to_target": time,
        "status": status,
    }


def _critical(scenario: Scenario, start: State, options: dict[str, Any]) -> float:
    try:
        found, _ = critical_for(scenario, start, options.get("method"), options.get("resolution"))
    except (SolveError, ValueError) as error:
        warn(f"There is no critical_eta. {error}", UserWarning)
        return np.nan
    return float(found)


def _usual_limit(scenario: Scenario, start: State) -> float:
    """Roughly where learning becomes unstable. The student may have no slope, or v may be 0."""
    speed = len(start.Q) * float(pace(scenario, start))
    return 4 / speed if speed > 0 else 1.0


def _scanning(curve: Curve) -> Any:
    """The same order for all rates, since a run near divergence would compile ever higher ones."""
    method = curve.method
    return dataclasses.replace(method, tolerance=1e-2) if isinstance(method, PairSeries) else method
