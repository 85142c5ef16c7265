"""The equations of motion on a vector z of coordinates, as a root finder needs them.

An optimiser's numbers are scaled to be of order one. m · m grows as 1/time, so z holds it times
`time`. Adam's V may be tiny, so z holds ln V and m/√V. They relax at the rates 1/time and
1/square_time, so their rates are multiplied by those times, which is the `inertia`.

What the flow conserves is pulled back to its value at the start. That changes no root which has
those values, and turns each zero mode that it would give into a quick decay. `Modes` leave it out.
"""

import abc
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxscm._core.batching import bounded_vmap, in_turn
from jaxscm._core.compiling import Jitted
from jaxscm._core.inputs import Verdict, require
from jaxscm._core.precision import Scalar, epsilon, full_dot
from jaxscm.analysis.unknowns import Unknowns
from jaxscm.averages import Scheme
from jaxscm.flow import reach
from jaxscm.model import Scenario, State, equations
from jaxscm.model.state import MOMENTUM

_LOG_UNIT = 4  # Of ln V.

Vector = Float[Array, " n"]
Matrix = Float[Array, "n n"]


class Point(NamedTuple):
    z: Vector
    rates: Vector
    jacobian: Matrix


class RootProblem(eqx.Module):
    problem: Scenario
    start: State  # It gives the parts that do not move, and the values of what is conserved.
    unknowns: Unknowns = eqx.field(static=True)

    @property
    def scenario(self) -> Scenario:
        """Of the network that is evaluated."""
        return self.problem

    @abc.abstractmethod
    def flatten(self, state: State) -> Vector:
        """Its independent numbers, as they are."""

    @abc.abstractmethod
    def unflatten(self, z: Vector) -> State: ...

    @abc.abstractmethod
    def derivatives(self, scheme: Scheme, state: State) -> State: ...

    @abc.abstractmethod
    def eps_g(self, scheme: Scheme, z: Vector) -> Scalar: ...

    @abc.abstractmethod
    def is_real(self, z: Vector) -> Bool[Array, ""]:
        """Whether any vectors have these overlaps."""

    @abc.abstractmethod
    def subspace(self) -> Matrix:
        """The projector onto the coordinates that are free to move."""

    @abc.abstractmethod
    def merging(self, z: Vector) -> Matrix:
        """The projector onto that part of the subspace where nearly equal units are equal."""

    @abc.abstractmethod
    def reported(self, point: Point, eps_g: Scalar) -> Array:
        """What a result takes from the Jacobian, scaled so that the promised accuracy applies."""

    @property
    @abc.abstractmethod
    def weights(self) -> Float[Array, " L"]:
        """Of the student's and the teacher's units."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """K and M of the network that is evaluated."""

    @property
    def speed(self) -> Scalar:
        """The rate at which a typical mode relaxes."""
        (eta, terms), weights = self.problem._speeds(jnp.zeros(())), jnp.abs(self.weights)
        forward = weights.min(initial=1, where=weights > 0)
        feedback = self.problem.feedback
        return eta * forward * (forward if feedback is None else jnp.abs(feedback).max()) + terms

    @property
    def stiffness(self) -> Scalar | float:
        """By what factor the problem's form alone lifts the fastest mode above the others."""
        return spread_of_inputs(self.problem)

    def pack(self, state: State) -> Vector:
        if (V := state.delta_square) is not None:
            state = state._with(delta_square=jnp.log(V) / _LOG_UNIT)
        if state.m_m is not None:
            state = state._with(m_m=self._memory * state.m_m)
            state = state if V is None else reach.with_momentum_times(V**-0.5, state)
        return self.flatten(state)

    def unpack(self, z: Vector) -> State:
        state = self.unflatten(z)
        if (V := state.delta_square) is not None:
            state = state._with(delta_square=(V := jnp.exp(_LOG_UNIT * V)))
        if state.m_m is not None:
            state = state._with(m_m=state.m_m / self._memory)
            state = state if V is None else reach.with_momentum_times(V**0.5, state)
        return state

    @property
    def _memory(self) -> Scalar:
        assert self.problem.optimizer is not None
        return self.problem.optimizer._memory()

    @property
    def inertia(self) -> Vector:
        """`rates` over the real rates."""
        ones = jax.tree.map(jnp.ones_like, self.start)
        times = {x: self._memory * y for x in MOMENTUM if (y := getattr(ones, x)) is not None}
        if self.problem.optimizer is not None and self.problem._adapts:
            times["delta_square"] = self.problem.optimizer._square_memory() * ones.v
        return self.flatten(ones._with(**times))

    def conserved(self, z: Vector) -> Float[Array, " conserved"]:
        return self.unknowns.conserved(self.scenario, self.unflatten(z))

    def rates(self, scheme: Scheme, z: Vector) -> Vector:
        state = self.unpack(z)
        rates = jax.jvp(self.pack, [state], [self.derivatives(scheme, state)])[1]
        wanted = self.unknowns.conserved(self.scenario, self.start)
        if len(wanted):
            values, pull = jax.vjp(self.conserved, z)
            rates -= self.speed * pull(values - wanted)[0]
        return self.inertia * rates

    def keeping(self, guess: Vector) -> Matrix:
        """The projector onto that part of the subspace which the flow from a guess cannot leave."""
        return self.subspace()

    def strengths(self, point: Point, within: Matrix) -> tuple[Scalar, Scalar]:
        """The largest and the least singular value of the Jacobian, on a projector's range."""
        values = in_turn(jnp.linalg.svdvals, full_dot(point.jacobian, within))
        return values[0], values[jnp.round(jnp.trace(within)).astype(int) - 1]

    def merging_is_unstable(self, merged: Point) -> Bool[Array, ""]:
        """Whether merged units would move apart again, so that a nearby root is the right one."""
        return jnp.asarray(False)

    def rounding_error(self, point: Point, within: Matrix) -> Scalar:
        """How far rounding can move the root. Zero if the result's eigenvalues show that."""
        return jnp.zeros(())

    def size(self, z: Vector) -> Scalar:
        return jnp.maximum(jnp.abs(z).max(), self.scenario.T.max())

    def at(self, scheme: Scheme, z: Vector) -> Point:
        def along(direction: Vector) -> tuple[Vector, Vector]:
            return jax.jvp(lambda z: self.rates(scheme, z), (z,), (direction,))

        rates, columns = bounded_vmap(along, self.work(scheme))(jnp.eye(len(z)))
        return Point(z, rates[0], columns.T)

    def work(self, scheme: Scheme) -> int:
        """Roughly how many numbers the rates hold in memory."""
        *_, student, teacher = self.scenario._activations()
        clouds = math.prod(self.problem._inputs._shape_of_clouds)
        return clouds * scheme.sizes(student, teacher, *self.shape)[1]

    def residual(self, point: Point) -> Scalar:
        """The largest rate, relative to the terms that have to cancel in it."""
        # At a corner of the rates the Jacobian is huge, and any state would pass for a root.
        most = 1e3 * self.speed * jnp.abs(self.weights).sum()
        terms = jnp.fmin(jnp.abs(point.jacobian).sum(axis=1).max(), most) * self.size(point.z)
        return jnp.abs(point.rates).max() / jnp.maximum(terms, 1e-30)

    def is_root(self, point: Point) -> Bool[Array, ""]:
        return self.residual(point) <= epsilon() ** 0.7


@Jitted
def first_guess(system: RootProblem, scheme: Scheme, state: State) -> Vector:
    """Adam's V begins at its mean, unless the state has one above 0."""
    scenario = system.scenario
    if scenario._adapts:
        averages = equations.averages_for(scenario, scheme)
        mean = jnp.diagonal(equations.context(scenario, averages, state).N)
        given = 0 * mean if state.delta_square is None else state.delta_square
        V = jnp.where(given > 0, given, jnp.maximum(mean, epsilon() ** 0.5))
        state = state._with(delta_square=V)
    return system.pack(state)


def spread_of_inputs(scenario: Scenario) -> Scalar | float:
    """The quickest band's pace over the slowest's."""
    spectrum = scenario._spectrum
    return 1.0 if spectrum is None else spectrum.eigenvalues.max() / spectrum.eigenvalues.min()


def require_steady_motion(scenario: Scenario) -> Verdict:
    for path in scenario._schedules():
        field = path.partition(".")[0]
        example = "'momentum:3'" if field == "optimizer" else 0.1
        raise ValueError(
            f"{path} is a schedule, and only a constant rate has fixed points; give a number, "
            f"as in scenario.replace({field}={example})."
        )
    message = "eta is 0, so nothing moves and every state is fixed; for η → 0, use small_eta=True."
    with jax.ensure_compile_time_eval():
        speeds = scenario._speeds(jnp.zeros(()))
    return require(lambda _, eta, terms: eta + terms > 0, message, *speeds)
