"""The equations on Saad and Solla's symmetric subspaces, at a cost that is the same at any width.

The coordinates are (Q, C, R, S, U): Q_ii, Q_ik, and a unit's overlap with its own teacher, with
the teachers of the other units, and with the spare teachers that no unit takes.

The rates of two units depend on the others only through sums over one or two of them. So the full
equations are evaluated on a sample: those two units, and two heavy ones for each further class.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float
from scipy.linalg import block_diag

from jaxscm._core.inputs import Verdict, all_of, as_count, require
from jaxscm._core.precision import Scalar, by_precision, epsilon, full_dot
from jaxscm._core.settings import with_default_settings
from jaxscm.analysis.problem import Matrix, Point, RootProblem, Vector
from jaxscm.averages import Scheme
from jaxscm.model import Scenario, State, equations, unchecked_state

# ε_g is a difference of sums over all pairs of units, so wider networks lose it to rounding.
MAX_WIDTH = 10_000


class Isotropic(NamedTuple):
    variance: Scalar  # T_nn
    weight: Scalar  # u_n


def as_width(name: str, value: object, least: int) -> int:
    return as_count(name, value, MAX_WIDTH, least)


def as_isotropic(scenario: Scenario) -> tuple[Isotropic, Verdict]:
    T, u = scenario.T, scenario.teacher_v
    message = (
        "This needs an isotropic teacher: T must be a positive multiple of the identity, and "
        "teacher_v must have equal weights that are not 0. For any other, use fixed_point."
    )
    slack = 1e3 * epsilon()

    def is_multiple(xp: ModuleType, T: Any) -> Any:
        return abs(T - T[0, 0] * xp.eye(len(T))) < slack * T[0, 0]

    valid = all_of(
        require(is_multiple, message, T),
        u is None or require(lambda _, u: abs(u - u[0]) < slack * abs(u[0]), message, u),
    )
    return Isotropic(jnp.trace(T) / len(T), jnp.ones(()) if u is None else u.mean()), valid


def widened(scenario: Scenario, M: int) -> Scenario:
    """With M teacher units. Unless it has as many, its teacher must be isotropic."""
    if len(scenario.T) == M:
        return scenario
    variance, weight = as_isotropic(scenario)[0]
    return scenario.replace(T=variance * np.eye(M), teacher_v=weight * np.ones(M))


class Classes(NamedTuple):
    """How many units there are of each kind."""

    students: Any
    paired: Any  # Teachers that belong to a student each.
    spare: Any


_TWO_UNITS = Classes(2, 2, 0)


@with_default_settings
def expand(z: Vector, counts: Classes, weight: Scalar) -> State:
    """The overlaps of a network with so many units."""
    Q, C, R, S, U = z
    i, n = np.indices((counts.students, counts.paired + counts.spare))
    R_in = jnp.where(n >= counts.paired, U, jnp.where(i == n, R, S))
    Q_ik = jnp.where(np.eye(len(i), dtype=bool), Q, C)
    return unchecked_state(Q_ik, R_in, jnp.full(len(i), weight), jnp.zeros(()))


class ReducedSystem(RootProblem):
    teacher: Isotropic  # In place of the problem's, so that no derivative breaks the symmetry.
    counts: Classes
    ties: Matrix
    sample: Classes = eqx.field(static=True)
    apart: Classes = eqx.field(static=True)  # Those of the sample that stand only for themselves.

    @classmethod
    def of(
        cls,
        scenario: Scenario,
        teacher: Isotropic,
        counts: Classes,
        ties: np.ndarray,
        most: Classes = _TWO_UNITS,
    ) -> "ReducedSystem":
        """Keeps up to `most` units of each class apart."""
        apart = Classes(*map(min, counts, most))
        sample = Classes(*(min(count, n + 2) for count, n in zip(counts, apart, strict=True)))
        problem = scenario._with(T=None, teacher_v=None)
        numbers = Classes(*(jnp.asarray(float(count)) for count in counts))
        return cls(problem, teacher, numbers, jnp.asarray(ties), sample, apart)

    @property
    def scenario(self) -> Scenario:
        return self.problem._with(T=self.teacher.variance * jnp.eye(self.shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.sample.students, self.sample.paired + self.sample.spare

    @property
    def weights(self) -> Float[Array, " L"]:
        return self._weights(0.5, 0.5)

    @property
    def stiffness(self) -> Scalar:
        return self.counts.students

    def _weights(self, share: ArrayLike, spare_share: ArrayLike) -> Float[Array, " L"]:
        """The first of the two units that stand for a class gets that share of its weight."""

        def split(count: Scalar, sample: int, apart: int, share: ArrayLike) -> Array:
            heavy = sample - apart
            shares = jnp.array([share, 1 - share]) if heavy == 2 else jnp.ones(heavy)
            return jnp.concatenate([jnp.ones(apart), (count - apart) * shares])

        parts = map(split, self.counts, self.sample, self.apart, (share, share, spare_share))
        return self.teacher.weight * jnp.concatenate([*parts])

    def summed(self, quantity: Callable, scheme: Scheme, state: State) -> Any:
        """`quantity` of the whole network.

        Of the n² pairs in a class, n are one unit taken twice. An even split makes that n²/2 and a
        one-sided split n², so the right count lies at 2/n − 1 on the line from one to the other.
        """
        averages = equations.averages_for(self.scenario, scheme)

        def weighted(share: Scalar, spare_share: Scalar) -> Array:
            v, u = jnp.split(self._weights(share, spare_share), [self.sample.students])
            return quantity(self.scenario._with(teacher_v=u), averages, state._with(v=v))

        even, *uneven = jax.vmap(weighted)(jnp.array([0.5, 1, 0.5]), jnp.array([0.5, 0.5, 1]))
        sizes = self.counts.students - self.apart.students, self.counts.spare - self.apart.spare
        return even + sum(
            (2 / jnp.maximum(n, 2) - 1) * (x - even) for n, x in zip(sizes, uneven, strict=True)
        )

    def state(self, z: Vector) -> State:
        return expand(z, self.sample, self.teacher.weight)

    def rates(self, scheme: Scheme, z: Vector) -> Vector:
        # After `summed` has extrapolated, the first spare teacher stands for exactly one teacher.
        spare = self.sample.paired if self.sample.spare else 1

        def of_first_unit(*arguments: Any) -> Vector:
            rates = equations.derivatives(*arguments)
            return jnp.stack([*rates.Q[0, :2], *rates.R[0, :2], rates.R[0, spare]])

        return self.summed(of_first_unit, scheme, self.state(z))

    def eps_g(self, scheme: Scheme, z: Vector) -> Scalar:
        error = self.summed(equations.signed_eps_g, scheme, self.state(z))
        return equations.at_least_zero(error)

    def is_real(self, z: Vector) -> Bool[Array, ""]:
        """The mean of the units and their differences are no shorter than their projections."""
        (Q, C, R, S, U), (K, paired, L), T = z, self.counts, self.teacher.variance
        projection = paired * (S + (R - S) / K) ** 2 + L * U**2
        outside = jnp.stack([C + (Q - C) / K - projection / T, Q - C - (R - S) ** 2 / T])
        return jnp.all(outside >= -by_precision(float64=1e-7, float32=1e-3) * (jnp.abs(Q) + T / K))

    def subspace(self) -> Matrix:
        return self.ties

    def merging(self, z: Vector) -> Matrix:
        equal = full_dot(tied(students=True, teachers=2), self.ties)
        equal = jnp.where(self.sample.spare, equal, tied(students=True, teachers=3))
        return jnp.where(jnp.abs(z[0] - z[1]) <= jnp.abs(z[0]) / 10, equal, self.ties)

    def merging_is_unstable(self, merged: Point) -> Bool[Array, ""]:
        """The growth rate of Q − C is known far better than the rates at a tiny Q − C are."""
        rounding = 5 * (100 + self.counts.students) * epsilon() * self.speed
        return merged.jacobian[0, 0] - merged.jacobian[1, 0] > rounding

    def rounding_error(self, point: Point, within: Matrix) -> Scalar:
        weakest = self.strengths(point, within)[1]
        cancelling = sum(self.counts) ** 2 / 8  # In ε_g and in the escape rate.
        return self.size(point.z) * jnp.minimum(epsilon() * (self.speed / weakest + cancelling), 1)

    def escape_rate(self, jacobian: Matrix) -> Scalar:
        """On a plateau, the eigenvalue of two units that each turn towards their own teacher."""
        return (jacobian[2, 2] - jacobian[2, 3] - jacobian[3, 2] + jacobian[3, 3]) / 2

    def reported(self, point: Point, eps_g: Scalar) -> Array:
        on_plateau = self.ties[2, 3] > 0
        return on_plateau * self.escape_rate(point.jacobian) * self.counts.students / self.speed


def tied(students: bool, teachers: int) -> np.ndarray:
    """The projector that makes Q = C if asked, and the first so many of R, S and U equal."""
    first = np.full((2, 2), 0.5) if students else np.eye(2)
    return block_diag(first, np.full((teachers, teachers), 1 / teachers), np.eye(3 - teachers))
