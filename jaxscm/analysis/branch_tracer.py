"""The full equations along a parameter, as `continuation.py` needs them, and the rows found."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float
from scipy.linalg import orth

from jaxscm._core.compiling import jitted
from jaxscm._core.errors import Status
from jaxscm._core.precision import Scalar, by_precision, dtype, epsilon, full_dot
from jaxscm.analysis.continuation import Continuation, Local, Place, Stability, Station
from jaxscm.analysis.full_system import FullSystem
from jaxscm.analysis.parameter_line import ParameterLine
from jaxscm.analysis.points import fastest_of_network, modes_of
from jaxscm.analysis.problem import Point, Vector
from jaxscm.analysis.roots import Root, errors_of, negligible
from jaxscm.averages import Errors, Scheme
from jaxscm.model import State
from jaxscm.model.paths import with_numbers


def with_value(path: str, system: FullSystem, value: Any) -> FullSystem:
    scenario, start = with_numbers(system.problem, system.start, {path: value})
    return FullSystem(scenario, start, system.unknowns)


class _Found(NamedTuple):
    point: Point
    by_place: Vector  # The derivative of the rates.
    is_root: Bool[Array, ""]
    is_real: Bool[Array, ""]


@jitted(static=1)
def _evaluate(
    path: str, system: FullSystem, scheme: Scheme, z: Vector, value: Array, span: Array
) -> _Found:
    """No averages exist past the overlaps of real vectors, so there the rates go on straight."""
    here = with_value(path, system, value)
    real = here.at(scheme, here.nearest_real(z))
    point = Point(z, real.rates + full_dot(real.jacobian, z - real.z), real.jacobian)

    def rates(value: Array) -> Vector:
        return with_value(path, system, value).rates(scheme, real.z)

    by_place = jax.jvp(rates, [value], [span])[1]
    return _Found(point, by_place, here.is_root(point), here.is_real(z))


@jitted()
def _examine(
    system: FullSystem, scheme: Scheme, point: Point
) -> tuple[State, Scalar, Complex[Array, " modes"], Scalar]:
    """The state, ε_g, the eigenvalues, and the scale of their errors."""
    state = system.unpack(point.z)
    eps_g = system.eps_g(scheme.without_eta_term(), point.z)
    values, _ = modes_of(system, point.z, point.jacobian, system.has_jacobian(point.z, eps_g))
    return state, eps_g, values, fastest_of_network(values, state) / system.stiffness


class BranchRow(NamedTuple):
    station: Station
    value: Any
    state: State
    eps_g: float
    growth_rate: float
    errors: Errors | None  # At a change they mean nothing, since a mode vanishes.


class Traced(NamedTuple):
    rows: list[BranchRow]
    ends: list[str]

    @property
    def worst(self) -> Errors:
        known = [row.errors for row in self.rows if row.errors is not None]
        return Errors(*np.fmax.reduce(np.array(known, float), axis=0))


@dataclasses.dataclass
class BranchTracer:
    """Gives a `Continuation` the coordinates x, with z = `basis` x."""

    line: ParameterLine
    system: FullSystem
    anchor: float
    root: Float[np.ndarray, " n"]
    basis: Float[np.ndarray, "n free"]  # At right angles, and each as long as the root is large.
    variance: float

    @classmethod
    def of(
        cls, line: ParameterLine, system: FullSystem, anchor: float, root: Vector, variance: float
    ) -> "BranchTracer":
        ends = (with_value(line.path, system, np.asarray(x, dtype())) for x in line.values[[0, -1]])
        first, last = (np.asarray(_keeping(end, root), float) for end in ends)
        # A parameter may itself tell equal units apart.
        basis = orth(first, 0.1) if np.array_equal(first, last) else np.eye(len(root))
        size = float(system.size(root))
        return cls(line, system, anchor, np.asarray(root, float), size * basis, variance)

    def attempt(self, scheme: Scheme) -> tuple[Traced, Errors | None]:
        marks = np.union1d(self.line.places, self.anchor)
        mark = int(np.searchsorted(marks, self.anchor))
        y = np.append(np.linalg.lstsq(self.basis, self.root)[0], self.anchor)
        zero = self._zero(scheme, y)
        tracer = Continuation(
            lambda y: self._local(scheme, y),
            lambda y: self._stability(scheme, y, zero),
            marks,
            negligible() / 100 / float(self.system.stiffness),
        )
        first = tracer.first(y, mark, 1)
        ahead = tracer.follow(first)
        back = ahead._replace(stations=[])
        if ahead.end != "loop":
            back = tracer.follow(first._replace(tangent=-first.tangent))
        # A row has the stability of the stretch after it, which is before it on the way back.
        later = [x._replace(stability=x.beyond or x.stability) for x in ahead.stations]
        stations = [*back.stations[::-1], first, *later]
        values = dict(zip(self.line.places, self.line.values, strict=True))
        shown = [x for x in stations if x.change or x.y[-1] in values]
        if all(x.change for x in shown):  # It meets no value, so its beginning stands for them.
            shown = stations
        rows = [self._row(scheme, x, values.get(x.y[-1])) for x in shown]
        traced = Traced(rows, [back.end, ahead.end])
        return traced, traced.worst

    def _found(self, scheme: Scheme, y: Place) -> _Found:
        line = self.line
        numbers = self.basis @ y[:-1], line.value_at(y[-1]), line.values[-1] - line.values[0]
        return _evaluate(line.path, self.system, scheme, *(np.asarray(x, dtype()) for x in numbers))

    def _local(self, scheme: Scheme, y: Place) -> Local:
        point, by_place, is_root, is_real = jax.device_get(self._found(scheme, y))
        jacobian = np.column_stack([point.jacobian @ self.basis, by_place])
        return Local(point.rates.astype(float), jacobian, bool(is_root), bool(is_real))

    def _system_at(self, y: Place) -> FullSystem:
        value = np.asarray(self.line.value_at(y[-1]), dtype())
        return with_value(self.line.path, self.system, value)

    def _examined(self, scheme: Scheme, y: Place) -> Any:
        return jax.device_get(_examine(self._system_at(y), scheme, self._found(scheme, y).point))

    def _zero(self, scheme: Scheme, y: Place) -> float:
        """The relative growth rate that counts as none. A root's error lifts a family's zeros."""
        _, eps_g, values, scale = self._examined(scheme, y)
        K, M = self.system.shape
        if K > M and eps_g < epsilon() ** 0.6:
            return by_precision(float64=3e-5, float32=1e-3)
        is_on_family = np.abs(values).min() < epsilon() ** 0.5 * scale
        return epsilon() ** (0.5 if is_on_family else 0.75)

    def _stability(self, scheme: Scheme, y: Place, zero: float) -> Stability:
        *_, values, scale = self._examined(scheme, y)
        return Stability(values, int(np.sum(values.real > zero * scale)))

    def _row(self, scheme: Scheme, station: Station, value: Any) -> BranchRow:
        system, point = self._system_at(station.y), self._found(scheme, station.y).point
        state, eps_g, values, _ = jax.device_get(_examine(system, scheme, point))
        unit = self.basis / np.linalg.norm(self.basis[:, 0])
        root = Root(point, jnp.asarray(unit @ unit.T), jnp.asarray(Status.SUCCESS))
        errors = None if station.change else errors_of(system, scheme, root, self.variance)[0]
        value = self.line.value_at(station.y[-1]) if value is None else value
        return BranchRow(station, value, state, float(eps_g), float(values[0].real), errors)


_keeping = jitted()(FullSystem.keeping)
