"""The activation that `from_table` fits to measurements."""

import functools
import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.inputs import Numbers, as_array, as_floats, is_traced, show, unknown
from jaxscm._core.modules import assemble
from jaxscm.activations import polygon
from jaxscm.activations.families import MAX_KNOTS, Spline
from jaxscm.activations.inspection import sample
from jaxscm.activations.named import NamedActivation, Values
from jaxscm.activations.noise import Points
from jaxscm.activations.points import MAX_POINTS

SPARE = 4  # Even knots beyond each end of the table, which carry its straight continuation.
_REACH = 8  # A corner further out has no weight in a usual average, and is not worth splitting at.
_TAILS = "flat", "linear"


class Measured(NamedActivation):
    """What `from_table` returns: a smooth curve across the table, and the points that it fits.

    Attributes:
        values: one for each of its `knots`, which `optimize` can train further. On even knots they
            are those of a `Spline`, and on others the heights of a polygon with rounded corners.
        tails: "flat" or "linear".
    """

    values: Float[Array, " knots"]
    tails: str = eqx.field(static=True)
    _name: str = eqx.field(static=True)
    _points: bytes = eqx.field(static=True)  # Not an array, which an optimiser would train.
    _placed: tuple[float, ...] | None = eqx.field(static=True)  # The knots, unless they are even.
    _sharp: tuple[float, ...] = eqx.field(static=True)  # The ends whose corner is not rounded.

    def __init__(
        self,
        values: Numbers,
        x: Numbers,
        y: Numbers,
        tails: str = "flat",
        name: str = "measured",
        knots: Numbers | None = None,
        sharp: Sequence[float] = (),
    ) -> None:
        self.values = as_array("values", values, 1)
        self.tails = as_tails(tails)
        self._name = str(name)
        self._points = as_points(x, y).tobytes()
        self._placed = None if knots is None else _as_knots(knots, len(self.values))
        self._sharp = tuple(end for end in self.x[[0, -1]].tolist() if end in sharp)
        most = MAX_KNOTS if knots is None else polygon.MAX_KNOTS
        if not 2 * SPARE + 2 <= len(self.values) <= most:
            raise ValueError(f"Measured takes {2 * SPARE + 2} to {most} values; use from_table.")

    @property
    def name(self) -> str:
        return self._name

    @property
    def x(self) -> Points:
        """The measured arguments, in ascending order."""
        return np.frombuffer(self._points).reshape(2, -1)[0]

    @property
    def y(self) -> Points:
        """The measured values."""
        return np.frombuffer(self._points).reshape(2, -1)[1]

    @property
    def residual(self) -> float:
        """The root mean square of y − g(x). It should be about as large as the noise."""
        samples = sample(self, self.x)
        return math.nan if samples is None else float(np.mean((self.y - samples[0]) ** 2) ** 0.5)

    @property
    def knots(self) -> Float[np.ndarray, " knots"]:
        """Where the `values` stand. A few lie beyond each end of the table."""
        if self._placed is not None:
            return np.array(self._placed)
        return self.x[0] + self._spacing * (np.arange(self.values.shape[-1]) - SPARE)

    @property
    def kinks(self) -> Float[np.ndarray, " kinks"]:
        return np.array([end for end in self._sharp if abs(end) < _REACH])

    @property
    def _spacing(self) -> float:
        """Of the closest two knots."""
        if self._placed is not None:
            return float(np.diff(self._placed).min())
        return float(self.x[-1] - self.x[0]) / (self.values.shape[-1] - 1 - 2 * SPARE)

    @property
    def _corner(self) -> float:
        """How widely a flat tail is rounded. A kink there would slow every average."""
        at_the_ends = np.diff(self._placed)[[0, -1]].min() if self._placed else self._spacing
        return float(at_the_ends) / 8

    @property
    def _refinements(self) -> dict[str, object]:
        """The arguments that only some fits need, which files and digests hold only if set."""
        given = {"knots": self._placed, "sharp": self._sharp}
        return {name: x for name, x in given.items() if x}

    @property
    def _detail(self) -> float:
        return self._spacing if is_traced(self.values) else math.inf

    def _ramp_at(self, end: float) -> Callable[[Values], Values]:
        return functools.partial(jnp.maximum, 0) if end in self._sharp else jax.nn.softplus

    def _apply(self, x: Values) -> Values:
        middle = float(self.x[0] + self.x[-1]) / 2
        half = float(self.x[-1] - self.x[0]) / 2
        x = x - middle
        if self.tails == "flat":
            width = self._corner
            first, last = map(self._ramp_at, self.x[[0, -1]])
            x = width * (first((x + half) / width) - last((x - half) / width)) - half
        if self._placed is not None:
            return polygon.rounded(self.knots - middle, self.values, x)
        return assemble(Spline, values=self.values, span=half + SPARE * self._spacing)._apply(x)

    def __repr__(self) -> str:
        if self.values.ndim > 1:
            return f"Measured({self.name}, values={show(self.values)})"
        return (
            f"Measured({self.name}, {len(self.x)} points on [{self.x[0]:g}, {self.x[-1]:g}], "
            f"{self.tails} tails, residual {self.residual:.2g})"
        )


def _as_knots(knots: Numbers, count: int) -> tuple[float, ...]:
    as_floats("knots", knots, 1)
    places = np.asarray(knots, float)
    if len(places) != count or not np.all(np.diff(places) > 0):
        raise ValueError("Measured takes an ascending knot for each value; use from_table.")
    return tuple(places.tolist())


def as_tails(tails: object) -> str:
    if (word := str(tails).strip().lower()) not in _TAILS:
        raise unknown("kind of tails", tails, _TAILS)
    return word


def as_points(x: object, y: object) -> Float[np.ndarray, "2 points"]:
    if is_traced((x, y)):
        raise ValueError("A table cannot be traced; differentiate the fit's values instead.")
    for role, given in (("x", x), ("y", y)):
        as_floats(role, given, 1, most=MAX_POINTS)
    first, second = np.asarray(x, float), np.asarray(y, float)
    if len(first) != len(second):
        raise ValueError(f"x has {len(first)} numbers and y has {len(second)}; give equally many.")
    if (count := len(np.unique(first))) < 4:
        raise ValueError(f"A table needs at least 4 points with different x, got {count}.")
    return np.stack([first, second])[:, np.lexsort((second, first))]
