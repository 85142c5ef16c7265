"""Critical learning rates that have no formula, found by following the equations.

In general, the state that a specialised student settles in depends on η. It is found at a small η,
and followed as a fixed point while η rises. It is lost where a mode begins to grow, where it ends
in a fold or merges with a more symmetric state, or where its norms go to infinity. The largest η
that reaches it from a given start is then bisected.
"""

import bisect
import dataclasses
import math
import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.errors import RUNAWAY, AccuracyWarning, SolveError, Status, warn
from jaxscm._core.inputs import is_semidefinite
from jaxscm._core.precision import by_precision
from jaxscm.analysis.linearizing import is_disturbed
from jaxscm.analysis.points import FixedPoint, fixed_point
from jaxscm.analysis.problem import spread_of_inputs
from jaxscm.analysis.specialized import LONG, end_of_run, pace, require_few_units
from jaxscm.averages import as_method
from jaxscm.averages.quartic.choice import ClosedForm, PairSeries
from jaxscm.curves.solve import solve
from jaxscm.model import Scenario, State, covariance
from jaxscm.model.schemes import as_request
from jaxscm.model.state import OF_OPTIMIZER, PER_BAND
from jaxscm.model.switching import as_computed

_PRECISION = 2e-3  # Of the largest rate from a start, relatively.
_LONGEST_STEP = 0.4  # Of η, relatively.
_LONGEST_MOVE = 0.3  # From one fixed point to the next, as a part of the norms.
# A relative error of the states that asks for finer averages, and one that ends the search.
_FINE, _ROUGH = 2e-3, 2e-2
_FARTHEST = 1e5  # How far η is followed, over the first.
# The first rates that are tried, times K · `pace`. The plain model is lost between 1 and 2.
_FIRST_RATES = 0.1, 0.2, 0.3, *np.geomspace(0.4, 4, 21).tolist()
_LOWER_RATES = 0.1, 0.01  # Noise, or a loss with steep sides, may need less.


class Followed(NamedTuple):
    """The stable states met so far, by rising η."""

    etas: list[float]
    points: list[FixedPoint]
    end: Literal["lost", "endless", "too large"] = "lost"

    @property
    def critical(self) -> float:
        return math.inf if self.end == "endless" else self.etas[-1]

    @property
    def before_the_end(self) -> FixedPoint:
        """At the end a mode vanishes, which magnifies the state's error but not the rate's."""
        return self.points[max(bisect.bisect(self.etas, 0.95 * self.etas[-1]) - 1, 0)]


@dataclasses.dataclass
class Search:
    scenario: Scenario
    start: State
    options: dict[str, Any]  # Of the averages.
    finer: list[dict[str, Any]]  # Those to try next.
    may_have_zero_modes: bool = True  # Until a state is met whose modes all clearly decay.

    @classmethod
    def of(cls, scenario: Scenario, start: State, method: Any, resolution: Any) -> "Search":
        require_few_units(units := sum(start.R.shape))
        request = as_request(*as_computed(scenario, start), None, as_method(method), resolution)
        if not isinstance(chosen := request.method, PairSeries):
            return cls(scenario, start, {"method": chosen, "resolution": resolution}, [])
        # One program serves all rates, or each step towards divergence would compile another.
        orders = [chosen.order] if chosen.order else _orders_for(units)
        variances = 1.5 * float(scenario.T.max()) * 2 ** np.arange(len(orders))
        first, *finer = (
            {
                "method": dataclasses.replace(chosen, order=order),
                "resolution": request.first_scheme(float(variance)).resolution,
            }
            for order, variance in zip(orders, variances, strict=True)
        )
        return cls(scenario, start, first, finer)

    def follow(self) -> Followed:
        eta, first = self._first()
        found = self._onward(Followed([eta], [first]))
        while self.finer and self._error(found.before_the_end) > _FINE:
            self.options = self.finer.pop(0)
            found = self._onward(self._while_within(found, _FINE))
        if found.end != "too large" and self._error(found.before_the_end) <= _ROUGH:
            return found
        found = self._while_within(found, _ROUGH)
        warn(
            f"At eta = {found.critical:.4g} the asymptotic state is still stable, with ε_g risen "
            f"from {first.eps_g:.1e} to {found.points[-1].eps_g:.1e}, but its norms outgrow the "
            "averages. The critical rate is at least that.",
            AccuracyWarning,
        )
        return found

    def _onward(self, found: Followed) -> Followed:
        etas, points = list(found.etas), list(found.points)
        is_exact = isinstance(self.options["method"], ClosedForm)
        largest = (1e5 if is_exact else 10) * self._size(points[0])
        step = _LONGEST_STEP
        streak = 0
        while step > by_precision(float64=1e-6, float32=3e-3):
            eta = etas[-1] * (1 + step)
            point = self._point(eta, points[-1].state, 50)
            if not (self._continues(points[-1], point) and self._is_stable(eta, point)):
                step, streak = step / 2, 0
                continue
            streak += 1
            step = min(2 * step, _LONGEST_STEP) if streak % 4 == 0 else step
            etas.append(eta)
            points.append(point)
            # Norms that go to infinity at a finite rate make the steps tiny.
            if self._size(point) > largest and is_exact and step < 0.02:
                break
            if self._size(point) > largest or len(etas) > 500:
                return Followed(etas, points, "too large")
            if eta > _FARTHEST * etas[0]:
                return Followed(etas, points, "endless")
        return Followed(etas, points)

    def _first(self) -> tuple[float, FixedPoint]:
        """A rate at which the student settles, and its state there.

        Decay, drift or a term may outweigh a small η, so that the units specialise only in a range
        of rates. Then the one with the least symmetry, and of those the least error, is taken.
        """
        scenario = self.scenario
        unit = 1 / float(len(self.start.Q) * pace(scenario, self.start))
        may_erode = scenario.terms or scenario.weight_decay or scenario.drift
        best: tuple[Any, float, FixedPoint] | None = None
        for eta in (unit * x for x in (_FIRST_RATES if may_erode else _LOWER_RATES)):
            point = self._settled(eta)
            if point is None:
                if best is None:
                    continue
                break
            rank = _alike(point.state.R).sum(), float(point.eps_g)
            if best is None or rank < best[0]:
                best = rank, eta, point
            elif _is_specialized(best[2].state):
                break
            if not may_erode:
                break
        if best is None:
            raise SolveError(
                f"The student settles at no rate, such as eta = {unit / 10:.3g}: its "
                "norms keep growing, as they do when it cannot match the teacher's output."
            )
        if is_disturbed(scenario) and not _is_specialized(best[2].state):
            raise SolveError(
                "With this much noise, decay or drift, the student's units specialise at no rate "
                "that was tried; analysis.asymptote gives the state that they settle in."
            )
        return best[1:]

    def _settled(self, eta: float) -> FixedPoint | None:
        guess = self.start
        for length in (0.1, 1, 10):  # A run can linger at a saddle that is nearly flat.
            guess = end_of_run(self._at(eta), guess, length, **self.options)
            C = covariance(guess.Q, guess.R, self.scenario.T, np)
            if not (np.abs(C).max() < RUNAWAY / 10 and is_semidefinite(np, C)):
                return None
            if self._is_stable(eta, point := self._point(eta, guess, 200)):
                return point
        return None

    def largest_converging(self, start: State, critical: float, found: Followed | None) -> float:
        """`found` is None if the student can copy the teacher."""

        def converges(eta: float) -> bool:
            floor, end = 0.0, start.alpha + LONG / (eta * speed)
            if found is not None:
                nearest = found.points[np.abs(np.array(found.etas) - eta).argmin()]
                point = self._point(eta, nearest.state, 50)
                if _merges(nearest.state, point.state):
                    return False
                floor = float(point.eps_g)
            with warnings.catch_warnings(action="ignore"):
                curve = solve(self._at(eta), start, [end], until=zero, throw=False, **self.options)
            has_stopped = curve.status <= Status.INACCURATE and curve.final.alpha < end
            return bool(has_stopped or curve.eps_g[-1] <= 1.02 * floor + zero)

        speed = float(pace(self.scenario, start))
        zero = by_precision(float64=1e-6, float32=1e-4) * speed * float(self.scenario.T.max())
        highest = critical if found is None else found.etas[-1]
        high = low = 0.995 * highest  # Closer than that, a run converges too slowly to tell.
        while not converges(low):
            high, low = low, 0.7 * low
            if low < (highest if found is None else min(highest, 20 * found.etas[0])) / 50:
                raise SolveError(
                    "From this start no learning rate reaches the asymptotic state; let the start "
                    "tell its units apart, and give it some overlap with the teacher."
                )
        if low == high:
            return critical
        while high > low * (1 + _PRECISION):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if converges(middle) else (low, middle)
        return low

    def _at(self, eta: float) -> Scenario:
        return self.scenario.replace(eta=eta)

    def _point(self, eta: float, guess: State, steps: int) -> FixedPoint:
        with warnings.catch_warnings(action="ignore"):
            return fixed_point(self._at(eta), guess, max_steps=steps, throw=False, **self.options)

    def _size(self, point: FixedPoint) -> float:
        return float(max(point.state.Q.max(), self.scenario.T.max()))

    def _continues(self, last: FixedPoint, point: FixedPoint) -> bool:
        if point.status > Status.INACCURATE:
            return False
        size, before, after = self._size(last), last.state, point.state
        in_Q = np.abs(after.Q - before.Q).max() / size
        in_R = np.abs(after.R - before.R).max() / (size * self.scenario.T.max()) ** 0.5
        return bool(max(in_Q, in_R) <= _LONGEST_MOVE and not _merges(before, after))

    def _is_stable(self, eta: float, point: FixedPoint) -> bool:
        if point.status > Status.INACCURATE:
            return False
        if np.isfinite(values := np.asarray(point.eigenvalues)).all():
            # A family of fixed points has zero modes, which the root's own error lifts a little.
            lifted = by_precision(float64=3e-5, float32=1e-3) * float(point._fastest)
            lifted /= float(spread_of_inputs(self.scenario))
            self.may_have_zero_modes &= bool(values[0].real > -lifted)
            return bool(values[0].real <= lifted * self.may_have_zero_modes)
        # At a corner of the rates there are no modes, so see whether a nudged run comes back.
        Q = point.state.Q
        longer = Q + 1e-3 * self._size(point) * np.eye(len(Q))
        nudged = point.state._with(Q=longer, **dict.fromkeys(PER_BAND + OF_OPTIMIZER))
        end = end_of_run(self._at(eta), nudged, **self.options)
        return bool(np.abs(end.Q - Q).max() <= 0.05 * self._size(point))

    def _error(self, point: FixedPoint) -> float:
        return float(point.truncation_error) / self._size(point)

    def _while_within(self, found: Followed, error: float) -> Followed:
        """Up to the last state that the averages give so well."""
        good = (n for n, point in enumerate(found.points) if self._error(point) <= error)
        count = 1 + max(good, default=0)
        return Followed(found.etas[:count], found.points[:count])


def _orders_for(units: int) -> list[int]:
    return [32, 64, 128] if units <= 4 else [32, 64] if units <= 8 else [16, 32]


def _merges(before: State, after: State) -> bool:
    return bool((_alike(after.R) & ~_alike(before.R)).any())


def _is_specialized(state: State) -> bool:
    """Whether any unit sees the teacher, and any two differ in that if they could."""
    R = np.asarray(state.R)
    sees_teacher = np.abs(R).max() > 1e-6 * np.sqrt(state.Q.max())
    differ = min(R.shape) == 1 or np.ptp(R, axis=0).max() > 1e-4 * np.abs(R).max()
    return bool(sees_teacher and differ)


def _alike(R: Float[Array, "K M"]) -> np.ndarray:
    """Which units see the teacher alike or not at all, and which teachers are seen alike."""
    rows, columns = np.vstack([R, 0 * R[0]]), np.asarray(R).T
    gaps = [np.abs(x[:, None] - x).max(axis=-1).ravel() for x in (rows, columns)]
    return np.concatenate(gaps) <= 1e-4 * np.abs(R).max()
