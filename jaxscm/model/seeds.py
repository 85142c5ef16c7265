"""Warning when rounding, and not the start, decides when a plateau ends.

Two units that the scenario treats alike part only as fast as their first difference grows. Soon
after the start all overlaps are of order one, so a difference near the rounding error is lost.
"""

import operator
from typing import Any

import jax
import numpy as np

from jaxscm._core.errors import SeedWarning, warn
from jaxscm._core.inputs import all_concrete, concrete
from jaxscm._core.modules import cached_by_value
from jaxscm._core.precision import epsilon
from jaxscm.inputs.clusters import Clusters
from jaxscm.model.scenario import Scenario
from jaxscm.model.state import State, covariance


def warn_of_lost_seed(scenario: Scenario, start: State, final: State) -> None:
    suspect = _may_lose_seed((start.Q, start.R, start.v, scenario.T))
    if suspect and (message := _lost_seed(scenario, start, final)):
        warn(message, SeedWarning)


@cached_by_value
def _may_lose_seed(start: tuple[Any, ...]) -> bool:
    values = all_concrete(start)
    return values is not None and _are_suspect(*(x[None] for x in values))[0]


def _are_suspect(Q: Any, R: Any, v: Any, T: Any) -> np.ndarray:
    """A quick test for two alike units, which rules out most points of a batch of NumPy arrays."""
    scale = np.max([np.abs(x).reshape(len(R), -1).max(axis=1) for x in (Q, T)], 0)
    suspect = np.zeros(len(R), bool)
    for rows in (R, R.mT):  # Units that are alike have the same projection on any direction.
        projections = np.sort(rows @ np.cos(np.arange(rows.shape[-1])), axis=-1)
        within = 100 * rows.shape[-1] * epsilon() * (scale + np.abs(v).max(axis=1))
        suspect |= (np.diff(projections) < within[:, None]).any(axis=1)
    return suspect


def first_lost_seed(scenarios: Scenario, starts: State, finals: State) -> str | None:
    """The warning for NumPy arrays with a leading axis."""
    for n in np.flatnonzero(_are_suspect(starts.Q, np.asarray(starts.R), starts.v, scenarios.T)):
        point = jax.tree.map(operator.itemgetter(n), (scenarios, starts, finals))
        message = _lost_seed(*point)
        if message:
            return message
    return None


def _lost_seed(scenario: Scenario, start: State, final: State) -> str | None:
    before = overlaps_and_weights(scenario, start)
    K = len(start.Q)
    if before is None or K == 1:
        return None
    scale = np.abs(before).max()
    smallest = 50 * epsilon() * scale
    a, b = _similar_pairs(before, K, smallest)
    if not len(a):
        return None
    seeds = _differences(before, a, b)
    if not (seeds < smallest).any():
        return None
    # Exactly equal units stay equal, which is the right answer unless rounding parts them. So do
    # units that a continued run has already drawn together.
    lost = (seeds > 0) & (concrete(start.alpha) == 0)
    after = overlaps_and_weights(scenario, final)
    if after is not None:
        # A lattice parts equal units by its own error, of which the audit takes care.
        parted = epsilon() ** 0.4 if scenario._rule().is_plain else 1e-3
        lost |= _differences(after, a, b) > parted * scale
    for pair in np.flatnonzero(lost & (seeds < smallest))[:1]:
        role, first = ("student", 0) if a[pair] < K else ("teacher", K)
        return (
            f"The start tells {role} units {a[pair] - first + 1} and {b[pair] - first + 1} apart "
            f"by only {seeds[pair]:.1e}, so rounding decides the length of the plateau; make "
            f"that difference at least {100 * smallest:.0e}."
        )
    return None


def overlaps_and_weights(scenario: Scenario, state: State) -> np.ndarray | None:
    """C, with a further column for each field that has a number for each unit. None if traced."""
    K, M = state.R.shape
    scenario = scenario._with(teacher_v=scenario._teacher_weights())
    if isinstance(scenario.eta, tuple):  # Schedules, which are taken to differ.
        scenario = scenario._with(eta=np.arange(K))
    places = {("i",): (0, M), ("n",): (K, 0)}  # The zeros before and after such a field's numbers.
    found = [
        (places[field.dims], value)
        for _, field, value in scenario._items() + state._items()
        if field.dims in places and getattr(value, "ndim", 0) == 1
    ]
    if isinstance(scenario.inputs, Clusters):  # The centres tell the teacher's units apart.
        found += [((K, 0), center) for center in scenario.inputs.centers]
    known = all_concrete([state.Q, state.R, scenario.T, *(value for _, value in found)])
    if known is None:
        return None
    Q, R, T, *numbers = known
    columns = (np.pad(x, place) for (place, _), x in zip(found, numbers, strict=True))
    return np.column_stack([covariance(Q, R, T, np), *columns])


def _similar_pairs(units: np.ndarray, K: int, within: float) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of student units, and of teacher units, that have the same norm."""
    norms = units.diagonal()
    index = np.arange(len(units))
    same_network = (index < K) == (index[:, None] < K)
    similar = (np.abs(norms - norms[:, None]) < within) & same_network & (index[:, None] < index)
    a, b = np.nonzero(similar)
    return a, b


def _differences(units: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The largest change in any overlap or weight when units a and b are exchanged."""
    largest = np.abs(units[a, a] - units[b, b])
    for column in range(units.shape[1]):
        change = np.abs(units[a, column] - units[b, column])
        largest = np.maximum(largest, change * ((a != column) & (b != column)))
    return largest
