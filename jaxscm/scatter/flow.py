"""The flow of a network together with the scatter of real runs about it.

Let z hold the independent numbers of the network's state, f their rates and F = ∂f/∂z. To first
order in 1/d, runs have the covariance S/d, and the curvature of f moves their mean by m/d:

    dS/dα = F S + S Fᵀ + Cov(kick)          dm/dα = F m + ½ Σ_ab S_ab ∂²f/∂z_a∂z_b

m is what the equation for S leaves out. So the run ends where m/d is no longer small beside the
standard deviation. A rough copy of S, from half as many nodes, shows the error of the averages.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxscm._core.batching import bounded_vmap
from jaxscm._core.elementary import diagonal
from jaxscm._core.precision import Scalar, epsilon, full_dot
from jaxscm.averages import Scheme
from jaxscm.averages.quartic.base import symmetric_from_upper
from jaxscm.flow import reach
from jaxscm.flow.base import Evidence, Named, Slow, SlowNear
from jaxscm.flow.coordinates import Rows, Vector
from jaxscm.flow.jacobians import Jacobian, Twins
from jaxscm.flow.network import NetworkFlow
from jaxscm.model import State, equations, kicks
from jaxscm.rules.by_lines import LineAverages
from jaxscm.rules.rule import RuleAverages

Matrix = Float[Array, "n n"]

# The solver sees m and the rough copy's distance so much smaller, so that they shorten no step.
_SHRINKAGE = 1e-3
QUIET = 0.05  # An entry's scatter counts as at least this part of the largest.


class Spread(NamedTuple):
    S: Matrix
    m: Vector
    rough: Matrix  # Its distance from S.

    def flattened(self) -> Float[Array, " numbers"]:
        upper = np.triu_indices(len(self.m))
        return jnp.hstack([self.S[upper], _SHRINKAGE * self.m, _SHRINKAGE * self.rough[upper]])

    def columns(self, rows: int) -> Rows:
        flat = self.flattened()
        return jnp.pad(flat, (0, -len(flat) % rows)).reshape(rows, -1)

    @classmethod
    def of(cls, columns: Rows, n: int) -> "Spread":
        pairs = n * (n + 1) // 2
        S, m, rough, _ = jnp.split(columns.ravel(), np.cumsum([pairs, n, pairs]))
        S, rough = (symmetric_from_upper(x, n) for x in (S, rough))
        return cls(S, m / _SHRINKAGE, rough / _SHRINKAGE)

    def part(self, kept: Int[np.ndarray, " kept"]) -> "Spread":
        block = np.ix_(kept, kept)
        return Spread(self.S[block], self.m[kept], self.rough[block])

    def moved_by(self, F: Matrix) -> "Spread":
        """The part of its rates that is linear in it."""
        return Spread(_both_sides(F, self.S), full_dot(F, self.m), _both_sides(F, self.rough))


def _both_sides(F: Matrix, S: Matrix) -> Matrix:
    product = full_dot(F, S)
    return product + product.T


def as_goal(distortion: Any) -> Any:
    """A run ends where its goal falls, and the distortion rises."""
    return 1 / (1 + distortion)


class ScatterFlow(NetworkFlow):
    """Its columns are those of the network, and then those of a `Spread`."""

    dim: Scalar
    for_kicks: Scheme
    # These are None until it has begun.
    coarse: RuleAverages
    kick_averages: tuple[LineAverages, LineAverages]  # The second is rough.

    def begun(self, differentiated: bool) -> tuple[Self, Scalar, Rows]:
        # F is a derivative in any case.
        flow, t, y = super().begun(True)
        coarse = flow.averages.rough()
        if equations.learns_by_lines(flow.scheme):
            coarse = equations.averages_for(flow.scenario, flow.scheme.halved())
        schemes = self.for_kicks, self.for_kicks.halved()
        for_kicks = tuple(kicks.averages_for(flow.scenario, x) for x in schemes)
        n = self.unknowns
        none = Spread(jnp.zeros((n, n)), jnp.zeros(n), jnp.zeros((n, n)))
        return flow.changed(coarse=coarse, kick_averages=for_kicks), t, self._joined(y, none)

    # The layout.

    @property
    def _columns(self) -> int:
        return self.coordinates.size // self.coordinates.K

    @property
    def _own_twins(self) -> Twins:
        return Twins.of(self.coordinates.labels(self._columns))

    @property
    def unknowns(self) -> int:
        """The length of z."""
        return len(self._own_twins.kept)

    @property
    def _in_head(self) -> Int[np.ndarray, " head"]:
        """The entries of z that a curve holds."""
        return np.flatnonzero(self._own_twins.kept % self._columns < self.coordinates.head_columns)

    def _as_vector(self, own: Rows) -> Vector:
        return own.ravel()[self._own_twins.kept]

    def _split(self, y: Rows) -> tuple[Vector, Spread]:
        own, rest = jnp.split(y, [self._columns], axis=1)
        return self._as_vector(own), Spread.of(rest, self.unknowns)

    def _joined(self, own: Rows, spread: Spread) -> Rows:
        return jnp.hstack([own, spread.columns(len(own))])

    def _as_rows(self, z: Vector) -> Rows:
        return z[self._own_twins.kinds]

    def state(self, t: Scalar, y: Rows) -> State:
        return super().state(t, y[:, : self._columns])

    def twins(self, y: Rows) -> Twins:
        labels = self._own_twins.kinds
        others = labels.size + np.arange(y.size - labels.size)
        return Twins.of(np.hstack([labels, others.reshape(len(y), -1)]))

    def saved(self, y: Rows) -> Rows:
        return self._joined(self.coordinates.head(y), self._split(y)[1].part(self._in_head))

    def from_saved(self, saved: Rows) -> tuple[Vector, Spread, Callable[[Scalar, Vector], State]]:
        """The head's part of z and of the spread, and the way from such a z to its state."""
        head, rest = jnp.split(saved, [self.coordinates.head_columns], axis=1)
        twins = Twins.of(self.coordinates.labels(head.shape[1]))

        def state(t: Scalar, z: Vector) -> State:
            return self.state(t, z[twins.kinds])

        return head.ravel()[twins.kept], Spread.of(rest, len(twins.kept)), state

    # The equations.

    def _network(self, averages: RuleAverages) -> NetworkFlow:
        flow = NetworkFlow.of(self.scenario, self.start, self.scheme, self.coordinates)
        return flow.changed(averages=averages)

    def _f(self, t: Scalar, z: Vector) -> Vector:
        network = self._network(self.averages)
        own = self._as_rows(z)
        slow = None if network.blank_slow() is None else network.slow(t, own).value
        return self._as_vector(network.rates(t, own, slow))

    def _rough_f(self, t: Scalar, z: Vector) -> Vector:
        return self._as_vector(self._network(self.coarse).rates(t, self._as_rows(z), None))

    def _linearized(self, f: Callable[..., Vector], t: Scalar, z: Vector) -> tuple[Vector, Matrix]:
        def along(direction: Vector) -> tuple[Vector, Vector]:
            return jax.jvp(lambda z: f(t, z), [z], [direction])

        values, columns = bounded_vmap(along, self._network(self.averages).work)(jnp.eye(len(z)))
        return values[0], _where_finite(columns.T)

    def rates(self, t: Scalar, y: Rows, slow: Slow | None) -> Rows:
        z, spread = self._split(y)
        f, F = self._linearized(self._f, t, z)
        dS = _both_sides(F, spread.S) + self._diffusion(t, z, self.kick_averages[0])
        # The checks need no derivatives.
        flow, given = jax.lax.stop_gradient((self, (t, z, spread, F, dS)))
        return self._joined(self._as_rows(f), flow._with_checks(*given)._replace(S=dS))

    def _with_checks(self, t: Scalar, z: Vector, spread: Spread, F: Matrix, dS: Matrix) -> Spread:
        rough_F, curvature = slope_and_curvature(
            lambda z: self._rough_f(t, z), z, spread.S, self.work_of_pairs
        )
        dm = full_dot(F, spread.m) + _where_finite(curvature)
        if not equations.learns_by_lines(self.scheme):  # Pairs give F to far better than 1%.
            rough_F = F
        rough = _both_sides(_where_finite(rough_F), spread.S + spread.rough)
        return Spread(dS, dm, rough + self._diffusion(t, z, self.kick_averages[1]) - dS)

    def _diffusion(self, t: Scalar, z: Vector, averages: LineAverages) -> Matrix:
        """The covariance of the kick to z."""
        state = self.state(t, self._as_rows(z))
        present = self.scenario._at(t)
        blank, as_impulse = ravel_pytree(kicks.blank_impulse(present, state))

        def kick(impulse: Array) -> Vector:
            change = kicks.kick(present, state, as_impulse(impulse))
            scaled = jax.jvp(lambda x: reach.scaled(self.scenario, x), [state], [change])[1]
            return self._as_vector(self.coordinates.pack(scaled))

        by_impulse = jax.vmap(kick)(jnp.eye(len(blank)))
        covariance = kicks.impulse_covariance(present, averages, state)
        return full_dot(by_impulse.T, full_dot(covariance, by_impulse))

    def goal(self, t: Scalar, y: Rows) -> Scalar:
        S, m, _ = jax.lax.stop_gradient(self._split(y)[1].part(self._in_head))
        std = jnp.sqrt(jnp.maximum(diagonal(S), 0))
        floor = QUIET * std.max() + jax.lax.stop_gradient(self.rounding(y)) ** 0.5
        return as_goal(jnp.max(jnp.abs(m) / (std + floor)) / jnp.sqrt(self.dim))

    def measure(self, t: Scalar, y: Rows) -> Scalar:
        return self._network(self.averages).measure(t, y[:, : self._columns])

    # What the solver needs to know of the Jacobian.

    def _frozen(self, f: Callable[..., Vector], t: Scalar, y: Rows) -> Callable[[Rows], Rows]:
        """Its product with a change. The effect of z on the spread moves no eigenvalue."""
        F = self._linearized(f, t, jax.lax.stop_gradient(self._split(y)[0]))[1]

        def product(change: Rows) -> Rows:
            z, spread = self._split(change)
            return self._joined(self._as_rows(full_dot(F, z)), spread.moved_by(F))

        return product

    def rough_rates(self, t: Scalar, y: Rows, slow: Slow | None) -> Rows:
        return self._frozen(self._rough_f, t, y)(y)

    def jacobian(self, t: Scalar, y: Rows, slow: SlowNear | None) -> Jacobian:
        return self.jacobian_of(self._frozen(self._f, t, y), t, y)

    def known_stiffness(self, t: Scalar) -> Scalar | None:
        rate = super().known_stiffness(t)
        return None if rate is None else 2 * rate

    def relaxation(self, t: Scalar, y: Rows) -> Rows:
        own = super().relaxation(t, y)
        rates = self._as_vector(own)
        pairs = rates[:, None] + rates
        return self._joined(own, Spread(pairs, rates / _SHRINKAGE, pairs / _SHRINKAGE))

    def blank_slow(self) -> None:
        return None

    # The scale of errors.

    def scale(self, y: Rows) -> Scalar:
        return super().scale(y[:, : self._columns])

    def unit(self, y: Rows) -> Scalar:
        """S is as small as η, and falls with ε_g."""
        most = super().unit(y)
        return jnp.clip(self._split(y)[1].S.max(), epsilon() ** 0.6 * most, most)

    def room_to_grow(self, duration: Scalar) -> Scalar:
        return self.dim * super().room_to_grow(duration) ** 2

    @property
    def is_exact(self) -> bool:
        """The rough copy is judged at the output times."""
        return True

    def audit(self, evidence: Evidence) -> tuple[Bool[Array, ""], Named]:
        return jnp.array(True), {}

    # The results, and the cost.

    def over_time(
        self, t: Float[Array, " n"], saved: Float[Array, "n K saved"], distinct: Int[Array, ""]
    ) -> Named:
        return {"saved": saved}

    def final(self, t: Scalar, y: Rows) -> Named:
        return {}

    def _size_of_spread(self, n: int) -> int:
        K = self.coordinates.K
        return K * math.ceil(n * (n + 2) / K)

    @property
    def size(self) -> int:
        return self.coordinates.size + self._size_of_spread(self.unknowns)

    @property
    def saved_size(self) -> int:
        return self.coordinates.head_size + self._size_of_spread(len(self._in_head))

    @property
    def implicit_cost(self) -> int:
        """Its Jacobian comes with the rates."""
        return 10

    @property
    def work_of_pairs(self) -> int:
        """Without the η² term."""
        return self._sizes[0]

    @property
    def work(self) -> int:
        clouds = math.prod(self.scenario._inputs._shape_of_clouds)
        of_kicks = clouds * self.for_kicks.lines.work(self.for_kicks.resolution)
        return self.unknowns * (super().work + of_kicks + self.unknowns**2)

    @property
    def is_small(self) -> bool:
        return False


def slope_and_curvature(
    f: Callable[[Vector], Array], z: Vector, S: Matrix, work: int
) -> tuple[Float[Array, "*f n"], Float[Array, "*f"]]:
    """∂f/∂z, and ½ Σ_ab S_ab ∂²f/∂z_a∂z_b. One value of f computes `work` numbers."""

    def along(axis: Vector, row: Vector) -> tuple[Array, Array]:
        return jax.jvp(lambda z: jax.jvp(f, [z], [axis])[1], [z], [row])

    slopes, curvatures = bounded_vmap(along, 3 * work)(jnp.eye(len(z)), S)
    return slopes.T, curvatures.sum(axis=0) / 2


def _where_finite(derivatives: Array) -> Array:
    """Those at a kinked unit of zero norm are not, but there S is zero too."""
    return jnp.where(jnp.isfinite(derivatives), derivatives, 0)
