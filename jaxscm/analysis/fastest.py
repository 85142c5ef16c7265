"""The constant η that reaches a target error soonest.

Rates are tried on a geometric grid, outwards from a guess, until the best has worse ones on both
sides. A golden-section search then closes in. A run that misses the target is ranked by its last
error, which leads into a range of rates that is narrower than the grid, as noise can make it.
"""

import dataclasses
import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from jaxscm._core.errors import AccuracyWarning, Status, warn
from jaxscm.curves.solve import solve
from jaxscm.model import Scenario, State
from jaxscm.objectives import time_to_error

_RATIO = 0.75
_LEAST_TRIES = 16  # Below the guess, while no rate has reached the target.
_MOST_TRIES = 64  # On each side, which is a factor of 1e8.
_PRECISION = 0.02
_GOLDEN = (3 - 5**0.5) / 2


class _Outcome(NamedTuple):
    """The least is the best."""

    time: float  # Infinite if the run did not reach the target.
    error: float  # At its last time. Infinite if it did not get there.
    unknown_from: float  # The α at which it ran out of steps, or infinity.


@dataclasses.dataclass
class _Scan:
    scenario: Scenario
    start: State
    last: float
    target: float
    options: dict[str, Any]
    outcomes: dict[float, _Outcome] = dataclasses.field(default_factory=dict)

    @property
    def best(self) -> float:
        return min(self.outcomes, key=self.outcomes.__getitem__)

    @property
    def soonest(self) -> float:
        return min((x.time for x in self.outcomes.values()), default=math.inf)

    def attempt(self, eta: float) -> None:
        end = min(self.last, 1.001 * self.soonest + 1e-9)  # A slower run is of no interest.
        problem = self.scenario.replace(eta=eta), self.start, [end]
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
            curve = solve(*problem, until=self.target, throw=False, **self.options)
        found = np.array([time_to_error(curve), curve.eps_g[-1]], float)
        time, error = np.where(np.isnan(found), np.inf, found).tolist()
        unknown_from = float(curve.final.alpha) if curve.status == Status.MAX_STEPS else math.inf
        self.outcomes[eta] = _Outcome(time, error, unknown_from)

    def neighbours(self) -> tuple[float, float]:
        """The rates beside the best, or the best itself at an end of the scan."""
        best = self.best
        below = max((eta for eta in self.outcomes if eta < best), default=best)
        above = min((eta for eta in self.outcomes if eta > best), default=best)
        return below, above


def fastest_eta(
    scenario: Scenario, start: State, last: float, target: float, guess: float, options: dict
) -> tuple[float, Status]:
    """NaN if no rate gets there by the time `last`. `guess` is about the largest stable rate."""
    scan = _Scan(scenario, start, last, target, options)
    top = 0.95 * guess
    for n in range(_MOST_TRIES):
        eta = top * _RATIO**n
        scan.attempt(eta)
        if scan.soonest == start.alpha:
            return eta, Status.SUCCESS
        has_a_lead = n >= _LEAST_TRIES and scan.outcomes[scan.best].error < math.inf
        if (scan.soonest < math.inf or has_a_lead) and eta < scan.best / 2:
            break
    for n in range(1, _MOST_TRIES):
        if scan.best < max(scan.outcomes):
            break
        scan.attempt(top / _RATIO**n)

    below, above = scan.neighbours()
    if scan.best in (below, above):
        if scan.soonest < math.inf:
            warn(f"There is no best_eta: the time still falls at {scan.best:.3g}.", UserWarning)
        return math.nan, Status.SUCCESS
    while above > below * (1 + 2 * _PRECISION):
        scan.attempt(scan.best + _GOLDEN * max(below - scan.best, above - scan.best, key=abs))
        below, above = scan.neighbours()
    # A run that has used up its steps might have been the best.
    is_open = any(scan.outcomes[x].unknown_from < min(scan.soonest, last) for x in (below, above))
    status = Status.MAX_STEPS if is_open else Status.SUCCESS
    return (scan.best if scan.soonest < math.inf else math.nan), status
