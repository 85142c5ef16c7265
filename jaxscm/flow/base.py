"""The seam between a model and the solver: dy/dt = f(t, y) for one array y.

A flow owns the layout of y, its rates, the scale on which its errors count, and the form of its
Jacobian. A new one defines `begun`, `rates` and `measure`. All else has a default that suits a
small system with exact rates, and numbers of order one.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxscm._core.batching import bounded_vmap
from jaxscm._core.precision import Scalar, epsilon
from jaxscm._core.tangents import Watch
from jaxscm.flow.jacobians import DenseJacobian, Jacobian, KrylovJacobian, Twins
from jaxscm.schedules.base import AbstractSchedule

Y = Float[Array, "*y"]  # One array, since a solver pays for each leaf.
Slow = Float[Array, "*slow"]
Named = dict[str, PyTree]  # Arrays in built-in containers, which a trace on disk can hold.
SlowNear = Callable[[Float[Array, "*saved"]], Slow]  # The slow part, from the saved part of y.

MOST_DENSE = 256  # Past so many unknowns, a matrix costs more to invert than GMRES does.


class SlopeEvidence(NamedTuple):
    """The same for the slope in one direction."""

    watch: Watch
    size: Scalar  # The largest entry that the slope of y has had.
    slow_errors: Float[Array, " causes"] | None  # Relative to the slope.


class Evidence(NamedTuple):
    """What the solver has seen of a run, from which the flow judges the error of its own rates."""

    times: Float[Array, " waypoints"]  # Spread evenly along the path, up to its end.
    states: Float[Array, "waypoints *y"]
    slack: Scalar  # A roughness of the rates, for which the tolerance had to be loosened.
    # The largest effect of each error in a slow part: first its extrapolation's, then its own.
    slow_errors: Float[Array, " causes"] | None
    slow_tails: Float[Array, " causes"] | None  # The same, as a part of the measure.
    rebound: Scalar | float  # The rounding in a `depth`, as its later rise has magnified it.
    slopes: SlopeEvidence | None  # If they are watched. The states then have their tangents.


class Flow(eqx.Module):
    """Its leaves are the numbers of the problem, by which a run can be differentiated."""

    # Equinox makes a module of each bound method, which a small solve has no time for.
    __getattribute__ = object.__getattribute__

    # The equations.

    @abc.abstractmethod
    def begun(self, differentiated: bool) -> tuple[Self, Scalar, Y]:
        """The flow with all that a run computes only once, and the run's first t and y.

        The solver calls the methods that take a y only on this result. Implicit steps need the
        slope of a slow part, so for them the flow counts as `differentiated`.
        """

    @abc.abstractmethod
    def rates(self, t: Scalar, y: Y, slow: Slow | None) -> Y:
        """f(t, y), given the slow part if the flow has one."""

    @abc.abstractmethod
    def measure(self, t: Scalar, y: Y) -> Scalar:
        """The positive number that a run lowers, such as ε_g. Errors are kept small beside it."""

    def goal(self, t: Scalar, y: Y) -> Scalar:
        """What `until` is a value of."""
        return self.measure(t, y)

    def rough_rates(self, t: Scalar, y: Y, slow: Slow | None) -> Y:
        """Enough for the Jacobian's largest features, and perhaps quicker to differentiate."""
        return self.rates(t, y, slow)

    def jacobian(self, t: Scalar, y: Y, slow: SlowNear | None) -> Jacobian:
        def rates(y: Y) -> Y:
            return self.rates(t, y, None if slow is None else slow(self.saved(y)))

        return self.jacobian_of(rates, t, y)

    def jacobian_of(self, rates: Callable[[Y], Y], t: Scalar, y: Y) -> Jacobian:
        def product(direction: Y) -> Y:
            return jax.jvp(rates, [y], [direction])[1]

        twins = self.twins(y)
        if len(twins.kept) > MOST_DENSE:
            return KrylovJacobian(jax.linearize(rates, y)[1], self.relaxation(t, y))
        columns = bounded_vmap(product, 4 * self.size)(twins.directions())
        return DenseJacobian(columns.reshape(len(columns), -1)[:, twins.kept], twins)

    def twins(self, y: Y) -> Twins:
        """Of y, or of its saved part."""
        return Twins.of(np.arange(y.size).reshape(y.shape))

    def speed(self, t: Scalar) -> Scalar:
        """The order of magnitude of the fastest rate of relaxation."""
        return jnp.ones(())

    def fastest_rate(self, t: Scalar) -> Scalar:
        """The same with room for how that rate may rise, from a flow that has not begun."""
        return self.speed(t)

    def known_stiffness(self, t: Scalar) -> Scalar | None:
        """A rate of relaxation that a parameter sets, however high. None if there is none."""
        return None

    def relaxation(self, t: Scalar, y: Y) -> Y | float:
        """The same for each entry of y. It is zero for those that have none."""
        return 0.0

    @property
    def schedules(self) -> list[AbstractSchedule]:
        """The functions of time at whose jumps a step must end."""
        return []

    @property
    def is_autonomous(self) -> bool:
        """Whether the rates are sure not to depend on t."""
        return False

    def is_driven(self) -> Bool[Array, ""]:
        """Of an autonomous flow: whether anything may move y once the measure is zero."""
        return jnp.array(True)

    @property
    def may_hide_features(self) -> bool:
        """Whether the rates may hold a pulse or a jump in time that is not declared."""
        return False

    @property
    def may_swing(self) -> bool:
        """Whether the Jacobian may have eigenvalues far from the real axis."""
        return False

    @property
    def may_chatter(self) -> bool:
        """Whether the rates may jump as y changes, so that a run could get stuck there."""
        return False

    # A slow part costs far more than the rest of the rates, and changes far more slowly.

    def blank_slow(self) -> Slow | None:
        """Zeros in the shape of the slow part, or None if there is none."""
        return None

    def slow(self, t: Scalar, y: Y) -> tuple[Slow, Float[Array, "guesses *slow"]]:
        """The slow part, and signed guesses at how far it is off. y may be its saved part alone."""
        raise NotImplementedError

    def rough_slow(self, t: Scalar, y: Y) -> Slow:
        """Enough for two digits of its slope."""
        return self.slow(t, y)[0]

    def slow_tolerance(self, rtol: Scalar) -> Scalar:
        """The error that the slow part may add to y between two of its samples."""
        return rtol

    def slow_time(self, t: Scalar, y: Y) -> Scalar:
        """A time so short that the slow part changes by little but rounding."""
        return 0.3 / self.speed(t)

    @property
    def slow_lag(self) -> float:
        """How many times slower than the fastest are the modes on which the slow part acts."""
        return 1

    # The scale of errors.

    def scale(self, y: Y) -> Scalar:
        """The size of the largest numbers, and at least 1."""
        return jnp.maximum(jnp.abs(y).max(), 1)

    def unit(self, y: Y) -> Scalar | float:
        """That of `atol`. It is below 1 where the ratios of small entries matter."""
        return 1

    def room_to_grow(self, duration: Scalar) -> Scalar | float:
        """How many times larger than usual y may become in a run that does not diverge."""
        return 1

    def amplification(self, y: Y, duration: Scalar) -> Scalar:
        """By how much a relative error is worse than usual, in a run that begins at y."""
        return jnp.ones(())

    def rounding(self, y: Y) -> Scalar:
        """The noise in the measure, and in what is computed from it."""
        return 8 * epsilon() * self.scale(y)

    def relative_error(self, t: Scalar, y: Y, error: Y, floor: Scalar) -> Scalar:
        """The largest part that `error` is of a small quantity which decides the run's future.

        Each such quantity counts as at least `floor`.
        """
        return jnp.max(jnp.abs(error) / (jnp.abs(y) + floor))

    def seeds(self, y: Y) -> Float[Array, " seeds"]:
        """The sizes of quantities that may be tiny, and grow until they decide the run's future.

        Each is a norm of something linear in y, so it also measures an error of y.
        """
        return jnp.abs(y).ravel()

    @property
    def may_rebound(self) -> bool:
        """Whether the measure may fall by many decades, and then rise by as many.

        Its relative error at the bottom then decides when it rises.
        """
        return False

    def depth(self, t: Scalar, y: Y) -> Scalar:
        """The size of the measure, also where rounding has made it negative."""
        return jnp.abs(self.measure(t, y))

    def is_impossible(self, y: Y) -> Bool[Array, ""]:
        """Whether only numerical error can have led to this y."""
        return jnp.array(False)

    @property
    def is_exact(self) -> bool:
        """Whether `audit` needs no waypoints but the last."""
        return True

    def audit(self, evidence: Evidence) -> tuple[Bool[Array, ""], Named]:
        """Whether the rates were accurate enough along a run, and their errors by cause.

        The relative error of a slope that is watched has the name "slope".
        """
        return jnp.array(True), {}

    # The results.

    def saved(self, y: Y) -> Float[Array, "*saved"]:
        """The part of y that is kept at each output time."""
        return y

    def over_time(
        self, t: Float[Array, " n"], saved: Float[Array, "n *saved"], distinct: Int[Array, ""]
    ) -> Named:
        """The results at the output times. All times after the first `distinct` are repeats."""
        return {"y": saved, "measure": jax.vmap(self.measure)(t, saved)}

    def final(self, t: Scalar, y: Y) -> Named:
        """The state at which a run has ended."""
        return {"t": t, "y": y}

    # The cost, which is known before anything is compiled.

    @property
    def size(self) -> int:
        """How many numbers y holds."""
        first: Any = jax.eval_shape(lambda flow: flow.begun(False)[2], self)
        return math.prod(first.shape)

    @property
    def saved_size(self) -> int:
        return self.size

    @property
    def work(self) -> int:
        """Roughly how many numbers one evaluation of the rates computes."""
        return self.size

    @property
    def implicit_cost(self) -> int:
        """Roughly how many explicit steps cost as much as an implicit one."""
        is_slow = self.blank_slow() is not None
        return self.saved_size if is_slow else min(self.saved_size, MOST_DENSE)

    @property
    def is_small(self) -> bool:
        """Whether the rates are few elementary operations, which a CPU can run as one kernel."""
        return False
