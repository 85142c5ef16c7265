"""Following a curve of roots f(x, s) = 0 through its folds, by pseudo-arclength continuation.

A step goes along the tangent, and Newton's method returns to the curve at right angles to it. A
step that would pass one of the `marks` of s ends on it instead. Where the number of growing modes
or the direction of s differs between two points, the stretch between them is bisected.

Every linear system is solved by least squares, so that a family of roots is no obstacle.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from jaxscm._core.precision import by_precision, epsilon

Place = Float[np.ndarray, " n+1"]  # x, which is of order one, and then s, from 0 to 1.

_LONGEST_IN_S = 0.02
_LONGEST = 0.1  # Relative to the size of x.
_LEAST_COSINE = 0.98  # Between two tangents in a row.
_LARGEST = 1e3  # Of x.
_MOST_STEPS = 2000  # Beside those that end on a mark.
_NEWTON_STEPS = 8


class Local(NamedTuple):
    f: Float[np.ndarray, " n"]
    jacobian: Float[np.ndarray, "n n+1"]
    is_root: bool
    is_real: bool


class Stability(NamedTuple):
    eigenvalues: Complex[np.ndarray, " modes"]  # By falling real part.
    growing: int


class Station(NamedTuple):
    y: Place
    tangent: Place
    stability: Stability
    mark: int | None = None  # The one that it lies on.
    change: str = ""
    beyond: Stability | None = None  # After a change. `stability` is then that before it.

    @property
    def rises(self) -> bool:
        return bool(self.tangent[-1] > 0)

    @property
    def signature(self) -> tuple[int, bool]:
        return self.stability.growing, self.rises


class Stretch(NamedTuple):
    stations: list[Station]  # Those on a mark or at a change, without the first.
    end: str  # "range", "loop", "mirror", "boundary", "infinity" or "lost".


@dataclasses.dataclass
class Continuation:
    evaluate: Callable[[Place], Local]
    examine: Callable[[Place], Stability]
    marks: Float[np.ndarray, " marks"]  # Ascending, from 0 to 1.
    negligible: float  # The relative size of a singular value that counts as zero.
    _unreal: Place | None = None  # The last place met whose overlaps no vectors have.

    def first(self, y: Place, mark: int, direction: int) -> Station:
        along = direction * np.eye(len(y))[-1]
        return Station(y, self._tangent(self.evaluate(y), along), self.examine(y), mark)

    def follow(self, first: Station) -> Stretch:
        last, kept, length = first, list[Station](), _LONGEST / 4
        for _ in range(_MOST_STEPS + len(self.marks)):
            if last.mark == (len(self.marks) - 1 if last.rises else 0):
                return Stretch(kept, "range")
            size = max(np.abs(last.y[:-1]).max(), 1)
            if size > _LARGEST:
                return Stretch(kept, "infinity")
            length = min(length, _LONGEST * size, _LONGEST_IN_S / (abs(last.tangent[-1]) + 1e-300))
            stations = self._step(last, length)
            if stations is None:
                length /= 2
                if length < _finest() * size:
                    return self._ended(kept, last)
                continue
            for station in stations:
                if station.mark == first.mark and _distance(station, first) < _apart():
                    return Stretch([*kept, station], "loop")
                kept += [station] * bool(station.mark is not None or station.change)
                if _meets_its_mirror_image(station, last):
                    return Stretch(kept, "mirror")
            last = stations[-1]
            length *= 1.5
        return Stretch(kept, "lost")

    def _ended(self, kept: list[Station], last: Station) -> Stretch:
        if self._unreal is None or np.linalg.norm(self._unreal - last.y) > 10 * _apart():
            return Stretch(kept, "lost")
        if kept and kept[-1].change and _distance(kept[-1], last) < 100 * _apart():
            last = kept.pop()  # It is the change that ends it.
        return Stretch([*kept, last._replace(change="end", mark=None, beyond=None)], "boundary")

    def _step(self, last: Station, length: float) -> list[Station] | None:
        """Any changes on the way, and then the next station. None if the step was too long."""
        s, slope = last.y[-1], last.tangent[-1]
        ahead = np.flatnonzero((self.marks - s) * slope > 0)
        mark = int(ahead[0 if last.rises else -1]) if len(ahead) else None
        if mark is not None and abs(self.marks[mark] - s) <= 1.2 * length * abs(slope):
            guess = last.y + (self.marks[mark] - s) / slope * last.tangent
            guess[-1] = self.marks[mark]
            new = self._corrected(guess, last.tangent, mark)
        else:
            guess = last.y + length * last.tangent
            new = self._corrected(guess, last.tangent)
        # A long way back may have led to another curve.
        if new is None or np.linalg.norm(new.y - guess) > 0.1 * length + _finest():
            return None
        if new.tangent @ last.tangent < _LEAST_COSINE:
            return None
        stations = [*_joined(self._between(last, new)), new]
        for pair in itertools.pairwise([last, *stations]):
            low, high = sorted(x.y[-1] for x in pair)
            if np.any((self.marks > low) & (self.marks < high)):
                return None
        return stations

    def _corrected(self, y: Place, along: Place, mark: int | None = None) -> Station | None:
        normal = along if mark is None else np.eye(len(y))[-1]
        for _ in range(_NEWTON_STEPS):
            local = self.evaluate(y)
            if not local.is_real:
                self._unreal = y
            if not (np.isfinite(local.f).all() and np.isfinite(local.jacobian).all()):
                return None
            move = self._across(local, normal, local.f)
            if local.is_root and np.abs(move).max() <= epsilon() ** 0.6 * np.abs(y).max():
                break
            y = y - move
            if mark is not None:
                y[-1] = self.marks[mark]
        if not (local.is_root and local.is_real):
            return None
        return Station(y, self._tangent(local, along), self.examine(y), mark)

    def _across(self, local: Local, normal: Place, f: Float[np.ndarray, " n"]) -> Place:
        """The shortest move at right angles to `normal` that changes the rates by f."""
        jacobian = local.jacobian - np.outer(local.jacobian @ normal, normal)
        return np.linalg.lstsq(jacobian, f, rcond=self.negligible)[0]

    def _tangent(self, local: Local, along: Place) -> Place:
        tangent = along - self._across(local, along, local.jacobian @ along)
        return tangent / np.linalg.norm(tangent)

    def _between(self, a: Station, b: Station) -> list[tuple[Station, Station]]:
        """Close pairs of stations, with a change between the two of each."""
        if a.signature == b.signature:
            return []
        middle = None
        if (distance := _distance(a, b)) > _finest():
            middle = self._corrected((a.y + b.y) / 2, (b.y - a.y) / distance)
        if middle is None or _distance(a, middle) > 0.9 * distance:
            return [(a, b)]
        return self._between(a, middle) + self._between(middle, b)


def _joined(pairs: list[tuple[Station, Station]]) -> list[Station]:
    """At a fold, s turns and a mode begins to grow, which rounding may set slightly apart."""
    events: list[tuple[Station, Station]] = []
    for a, b in pairs:
        if events and _distance(events[-1][1], a) < _apart():
            a = events.pop()[0]
        events.append((a, b))
    return [
        Station((a.y + b.y) / 2, b.tangent, a.stability, None, _kind(a, b), b.stability)
        for a, b in events
        if a.signature != b.signature
    ]


def _kind(a: Station, b: Station) -> str:
    fewer, more = sorted(x.stability.growing for x in (a, b))
    if a.rises != b.rises:
        return "fold" if more - fewer == 1 else "branch point"
    values = a.stability.eigenvalues
    swings = abs(values[fewer].imag) > epsilon() ** 0.3 * np.abs(values).max()
    return "Hopf" if swings else "branch point"


def _meets_its_mirror_image(station: Station, last: Station) -> bool:
    """At a pitchfork s turns and no mode changes. What follows has only two units exchanged."""
    is_level = station.beyond is not None and station.beyond.growing == station.stability.growing
    return is_level and station.rises != last.rises


def _distance(a: Station, b: Station) -> float:
    return float(np.linalg.norm(a.y - b.y))


def _finest() -> float:
    return by_precision(float64=1e-8, float32=1e-4)


def _apart() -> float:
    return by_precision(float64=1e-4, float32=3e-3)
