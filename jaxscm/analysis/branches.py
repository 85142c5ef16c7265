"""`branch`: a fixed point along one parameter, with its stability."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float
from scipy.linalg import orth

from jaxscm._core.compiling import jitted
from jaxscm._core.errors import AccuracyWarning, SolveError, Status, warn
from jaxscm._core.inputs import Numbers
from jaxscm._core.lazy import xarray
from jaxscm._core.precision import Scalar, by_precision, dtype, epsilon, full_dot
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import may_be_slow
from jaxscm.analysis.continuation import Continuation, Local, Place, Stability, Station
from jaxscm.analysis.full_system import FullSystem
from jaxscm.analysis.iteration import descend
from jaxscm.analysis.parameter_line import ParameterLine
from jaxscm.analysis.points import STEPS, as_system, fastest_of_network, modes_of
from jaxscm.analysis.problem import Point, Vector
from jaxscm.analysis.roots import Root, errors_of, for_roots, negligible, settle
from jaxscm.averages import Errors, Method, Scheme, largest_variance, refine
from jaxscm.model import Scenario, State
from jaxscm.model.coverage import warn_if_too_wide
from jaxscm.model.paths import with_numbers
from jaxscm.model.schemes import as_request
from jaxscm.model.validation import check_types, require_plain_call
from jaxscm.results.layout import arrays_of, dims_of
from jaxscm.results.sweep_table import STATUS_FLAGS, without_variables

_ENDS = {
    "range": "the end of the values",
    "loop": "it closes on itself",
    "mirror": "it joins a more symmetric state",
    "boundary": "no real vectors have the overlaps beyond",
    "infinity": "its norms grow without bound",
    "lost": "it could not be followed",
}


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
    anchored = _with_value(line.path, system, np.asarray(line.value_at(anchor), dtype()))
    variance = largest_variance(guess.Q, anchored.scenario.T)
    settled, scheme = settle(descend, anchored, anchored.start, request, variance, STEPS, True)
    if settled.status > Status.INACCURATE:
        raise SolveError(
            f"Found no fixed point from this guess at {line.path} = {line.value_at(anchor)}, where "
            "the branch begins; give the scenario the value that the guess belongs to."
        )
    tracer = _Tracer.of(line, system, anchor, settled.z, variance or 0.0)
    traced, used = refine(tracer.attempt, for_roots(request), scheme)
    table = _as_table(line, traced, request.promise, repr(scenario))
    warn_if_too_wide(system.scenario, table["Q"].values, table.get("bias"))
    _warn_of_flaws(table, traced, lambda: request.likely_cause(used, traced.worst))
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


def _with_value(path: str, system: FullSystem, value: Any) -> FullSystem:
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
    here = _with_value(path, system, value)
    real = here.at(scheme, here.nearest_real(z))
    point = Point(z, real.rates + full_dot(real.jacobian, z - real.z), real.jacobian)

    def rates(value: Array) -> Vector:
        return _with_value(path, system, value).rates(scheme, real.z)

    by_place = jax.jvp(rates, [value], [span])[1]
    return _Found(point, by_place, here.is_root(point), here.is_real(z))


@jitted()
def _examine(
    system: FullSystem, scheme: Scheme, point: Point
) -> tuple[State, Scalar, Complex[Array, " modes"], Scalar]:
    """The state, ε_g, the eigenvalues, and what the root's error can make of a zero mode."""
    state = system.unpack(point.z)
    eps_g = system.eps_g(scheme.without_eta_term(), point.z)
    values, _ = modes_of(system, point.z, point.jacobian, system.has_jacobian(point.z, eps_g))
    K, M = system.shape
    on_family = (K > M) & (eps_g < epsilon() ** 0.6)
    lifted = jnp.where(on_family, by_precision(float64=3e-5, float32=1e-3), epsilon() ** 0.5)
    return state, eps_g, values, lifted * fastest_of_network(values, state) / system.stiffness


class _Row(NamedTuple):
    station: Station
    value: Any
    state: State
    eps_g: float
    growth_rate: float
    errors: Errors | None  # At a change they mean nothing, since a mode vanishes.


class _Traced(NamedTuple):
    rows: list[_Row]
    ends: list[str]

    @property
    def worst(self) -> Errors:
        known = [row.errors for row in self.rows if row.errors is not None]
        return Errors(*np.fmax.reduce(np.array(known, float), axis=0))


@dataclasses.dataclass
class _Tracer:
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
    ) -> "_Tracer":
        ends = (
            _with_value(line.path, system, np.asarray(x, dtype())) for x in line.values[[0, -1]]
        )
        first, last = (np.asarray(_keeping(end, root), float) for end in ends)
        # A parameter may itself tell equal units apart.
        basis = orth(first, 0.1) if np.array_equal(first, last) else np.eye(len(root))
        size = float(system.size(root))
        return cls(line, system, anchor, np.asarray(root, float), size * basis, variance)

    def attempt(self, scheme: Scheme) -> tuple[_Traced, Errors | None]:
        marks = np.union1d(self.line.places, self.anchor)
        mark = int(np.searchsorted(marks, self.anchor))
        tracer = Continuation(
            lambda y: self._local(scheme, y),
            lambda y: self._stability(scheme, y),
            marks,
            negligible() / 100 / float(self.system.stiffness),
        )
        y = np.append(np.linalg.lstsq(self.basis, self.root)[0], self.anchor)
        first = tracer.first(y, mark, 1)
        ahead = tracer.follow(first)
        back = ahead._replace(stations=[])
        if ahead.end != "loop":
            back = tracer.follow(first._replace(tangent=-first.tangent))
        # A row has the stability of the stretch after it, which is before it on the way back.
        later = [x._replace(stability=x.beyond or x.stability) for x in ahead.stations]
        stations = [*back.stations[::-1], first, *later]
        values = dict(zip(self.line.places, self.line.values, strict=True))
        shown = [x for x in stations if x.change or x.y[-1] in values] or [first]
        rows = [self._row(scheme, x, values.get(x.y[-1])) for x in shown]
        traced = _Traced(rows, [back.end, ahead.end])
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
        return _with_value(self.line.path, self.system, value)

    def _stability(self, scheme: Scheme, y: Place) -> Stability:
        point = self._found(scheme, y).point
        *_, values, zero = jax.device_get(_examine(self._system_at(y), scheme, point))
        return Stability(values, int(np.sum(values.real > zero)))

    def _row(self, scheme: Scheme, station: Station, value: Any) -> _Row:
        system, point = self._system_at(station.y), self._found(scheme, station.y).point
        state, eps_g, values, _ = jax.device_get(_examine(system, scheme, point))
        unit = self.basis / np.linalg.norm(self.basis[:, 0])
        root = Root(point, jnp.asarray(unit @ unit.T), jnp.asarray(Status.SUCCESS))
        errors = None if station.change else errors_of(system, scheme, root, self.variance)[0]
        value = self.line.value_at(station.y[-1]) if value is None else value
        return _Row(station, value, state, float(eps_g), float(values[0].real), errors)


_keeping = jitted()(FullSystem.keeping)


def _as_table(
    line: ParameterLine, traced: _Traced, promise: float, scenario: str
) -> "xarray.Dataset":
    rows = traced.rows
    values = np.array([row.value for row in rows])
    dim = line.path if values.ndim == 1 else "place"
    coordinates: dict[str, Any] = {dim: values}
    if values.ndim > 1:
        coordinates[dim] = [row.station.y[-1] for row in rows]
        coordinates[f"{line.path}_values"] = (dim, *dims_of(line.path, values.ndim - 1)), values
    measured = [n for n, row in enumerate(rows) if row.errors is not None]
    errors = [rows[n].errors for n in measured]

    def beside(name: str) -> np.ndarray:
        """A change takes the errors of its neighbours."""
        return np.interp(range(len(rows)), measured, [getattr(x, name) for x in errors])

    growing = np.array([row.station.stability.growing for row in rows])
    growth_rate = np.array([row.growth_rate for row in rows])
    columns = {
        "eps_g": [row.eps_g for row in rows],
        "stable": (growing == 0) & np.isfinite(growth_rate),
        "growing_modes": growing,
        "growth_rate": growth_rate,
        "change": [row.station.change for row in rows],
        "status": np.where(beside("worst") <= promise, Status.SUCCESS, Status.INACCURATE),
        "truncation_error": beside("truncation"),
    }
    states = jax.tree.map(lambda *x: np.stack(x), *(row.state._with(alpha=None) for row in rows))
    table = without_variables(coordinates, {"settings": {"scenario": scenario}})
    table = table.assign({name: (dim, x) for name, x in columns.items()})
    table = table.assign({name: tuple(x) for name, x in arrays_of(states, (dim,)).items()})
    table["status"].attrs.update(STATUS_FLAGS)
    changes = (
        f"{x} at {at:.8g}" for x, at in zip(columns["change"], table[dim].values, strict=True) if x
    )
    ends = (_ENDS[end] for end in traced.ends)
    return table.assign_attrs(changes="; ".join(changes) or "none", ends="; ".join(ends))


def _warn_of_flaws(table: "xarray.Dataset", traced: _Traced, cause: Any) -> None:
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
    if table["status"].any():
        warn(f"This branch may be off by {traced.worst.worst:.1e}. {cause()}", AccuracyWarning)
