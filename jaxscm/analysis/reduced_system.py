"""The equations on Saad and Solla's symmetric subspaces, in the numbers of `orbits.py`.

With the squared loss, the rates of two units depend on the others only through sums over one or two
of them. So the full equations are evaluated on a sample: those two units, and two heavy ones for
each further class. That costs the same at any width. For any other rule, the sample is the network.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxscm._core.inputs import Verdict
from jaxscm._core.linalg import spectrum
from jaxscm._core.precision import Scalar, by_precision, epsilon, full_dot
from jaxscm.analysis.full_system import require_few_coordinates
from jaxscm.analysis.isotropy import of_width
from jaxscm.analysis.orbits import Classes, Orbits, pattern, tied
from jaxscm.analysis.problem import Matrix, Point, RootProblem, Vector, first_guess
from jaxscm.analysis.unknowns import Unknowns, teacher_lengths, with_lengths
from jaxscm.averages import Scheme
from jaxscm.model import Scenario, State, equations, unchecked_state
from jaxscm.model.validation import check_shapes

TWO_UNITS = Classes(2, 2, 0)


def takes_any_width(scenario: Scenario) -> bool:
    has_clusters = bool(scenario._inputs._shape_of_clouds)
    return scenario._rule().is_plain and not (scenario.terms or has_clusters)


class ReducedSystem(RootProblem):
    """Its `problem` is uniform, so that no derivative breaks the symmetry."""

    counts: Classes
    ties: Matrix
    orbits: Orbits = eqx.field(static=True)
    apart: Classes = eqx.field(static=True)  # Those of the sample that stand only for themselves.

    @classmethod
    def of(
        cls,
        uniform: Scenario,
        counts: Classes,
        ties: np.ndarray,
        guess: np.ndarray,
        most: Classes = TWO_UNITS,
        trains_v: object = None,
    ) -> tuple["ReducedSystem", Verdict]:
        """`guess` is Q, C, R, S and U over T. Up to `most` units of each class are kept apart."""
        apart = Classes(*map(min, counts, most))
        sample = Classes(*(min(count, n + 2) for count, n in zip(counts, apart, strict=True)))
        scenario = of_width(uniform, sample.students, sample.paired + sample.spare)
        start = _like_the_teacher(scenario, uniform.T * guess, sample)
        unknowns, valid = Unknowns.of(scenario, start, trains_v)
        unknowns.require_free_units()
        orbits = Orbits.of(start, unknowns.coordinates, sample)
        require_few_coordinates(orbits.size, "use fewer bands")
        numbers = Classes(*(jnp.asarray(float(count)) for count in counts))
        projector = jnp.asarray(orbits.projector(ties))
        return cls(uniform, start, unknowns, numbers, projector, orbits, apart), valid

    @property
    def sample(self) -> Classes:
        return self.orbits.sample

    @property
    def scenario(self) -> Scenario:
        return of_width(self.problem, *self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return self.sample.students, self.sample.paired + self.sample.spare

    @property
    def weights(self) -> Float[Array, " L"]:
        return self.problem._teacher_weights() * self._multiplicities(0.5, 0.5)

    @property
    def stiffness(self) -> Scalar:
        return self.counts.students * super().stiffness

    def flatten(self, state: State) -> Vector:
        return self.orbits.gather(state)

    def unflatten(self, z: Vector) -> State:
        return self.orbits.spread(z, self.sample, self.start)

    def _multiplicities(self, share: ArrayLike, spare_share: ArrayLike) -> Float[Array, " L"]:
        """The first of the two units that stand for a class gets that share of it."""

        def split(count: Scalar, sample: int, apart: int, share: ArrayLike) -> Array:
            heavy = sample - apart
            shares = jnp.array([share, 1 - share]) if heavy == 2 else jnp.ones(heavy)
            return jnp.concatenate([jnp.ones(apart), (count - apart) * shares])

        parts = map(split, self.counts, self.sample, self.apart, (share, share, spare_share))
        return jnp.concatenate([*parts])

    def summed(self, quantity: Callable, scheme: Scheme, state: State) -> Any:
        """`quantity` of the whole network.

        Of the n² pairs in a class, n are one unit taken twice. An even split makes that n²/2 and a
        one-sided split n², so the right count lies at 2/n − 1 on the line from one to the other.
        """
        scenario = self.scenario
        averages = equations.averages_for(scenario, scheme)
        if self.sample == self.apart:
            return quantity(scenario, averages, state)

        def weighted(share: Scalar, spare_share: Scalar) -> Array:
            ours, theirs = jnp.split(self._multiplicities(share, spare_share), [len(state.v)])
            heavy = scenario._with(teacher_v=theirs * self.problem._teacher_weights())
            return quantity(heavy, averages, state._with(v=ours * state.v))

        def extrapolated(splits: Array) -> Array:
            even, *uneven = splits
            counts, apart = self.counts, self.apart
            sizes = counts.students - apart.students, counts.spare - apart.spare
            parts = zip(sizes, uneven, strict=True)
            return even + sum((2 / jnp.maximum(n, 2) - 1) * (x - even) for n, x in parts)

        splits = jax.vmap(weighted)(jnp.array([0.5, 1, 0.5]), jnp.array([0.5, 0.5, 1]))
        return jax.tree.map(extrapolated, splits)

    def derivatives(self, scheme: Scheme, state: State) -> State:
        # After `summed` has extrapolated, the first spare teacher stands for exactly one teacher.
        return self.summed(equations.derivatives, scheme, state)

    def eps_g(self, scheme: Scheme, z: Vector) -> Scalar:
        error = self.summed(equations.signed_eps_g, scheme, self.unpack(z))
        return equations.at_least_zero(error)

    def asymmetry(self, scheme: Scheme) -> Scalar:
        """How far the start and its rates are from symmetric, relative to their size."""

        def of(state: State) -> Scalar:
            z = self.flatten(state)
            gaps = jax.tree.map(jnp.subtract, state, self.orbits.spread(z, self.sample, state))
            return jnp.abs(ravel_pytree(gaps)[0]).max() / jnp.abs(z).max()

        state = self.unpack(first_guess(self, scheme, self.start))
        own = state._with(extra=self.start.extra)
        return jnp.fmax(of(own), of(self.derivatives(scheme, state)))

    def is_real(self, z: Vector) -> Bool[Array, ""]:
        """The mean of the units and their differences are no shorter than their projections."""
        (Q, C, R, S, U), (K, paired, L), T = z[:5], self.counts, self.problem.T
        projection = paired * (S + (R - S) / K) ** 2 + L * U**2
        outside = jnp.stack([C + (Q - C) / K - projection / T, Q - C - (R - S) ** 2 / T])
        return jnp.all(outside >= -by_precision(float64=1e-7, float32=1e-3) * (jnp.abs(Q) + T / K))

    def residual(self, point: Point) -> Scalar:
        """A lattice has no symmetry, so rates that are tied differ by its error."""
        if not self.scenario._rule().is_plain:
            point = point._replace(rates=full_dot(self.ties, point.rates))
        return super().residual(point)

    def subspace(self) -> Matrix:
        return self.ties

    def merging(self, z: Vector) -> Matrix:
        equal = self.orbits.projector(tied(students=True, teachers=2 if self.sample.spare else 3))
        are_close = jnp.abs(z[0] - z[1]) <= jnp.abs(z[0]) / 10
        return jnp.where(are_close, full_dot(equal, self.ties), self.ties)

    def merging_is_unstable(self, merged: Point) -> Bool[Array, ""]:
        """The growth rate of Q − C is known far better than the rates at a tiny Q − C are."""
        rounding = 5 * (100 + self.counts.students) * epsilon() * self.speed
        first = self.orbits.contrasts("students")
        jacobian = merged.jacobian / self.inertia[:, None]
        return _growth((jacobian[first + 1] - jacobian[first])[:, first + 1]) > rounding

    def rounding_error(self, point: Point, within: Matrix) -> Scalar:
        weakest = self.strengths(point, within)[1]
        cancelling = sum(self.counts) ** 2 / 8  # In ε_g and in the escape rate.
        return self.size(point.z) * jnp.minimum(epsilon() * (self.speed / weakest + cancelling), 1)

    def escape_rate(self, jacobian: Matrix) -> Scalar:
        """On a plateau, the eigenvalue of two units that each turn towards their own teacher."""
        own = self.orbits.contrasts("teachers")
        jacobian = jacobian / self.inertia[:, None]
        rows = jacobian[own] - jacobian[own + 1]
        return _growth((rows[:, own] - rows[:, own + 1]) / 2)

    def reported(self, point: Point, eps_g: Scalar) -> Array:
        on_plateau = self.ties[2, 3] > 0
        return on_plateau * self.escape_rate(point.jacobian) * self.counts.students / self.speed


def _growth(matrix: Matrix) -> Scalar:
    if len(matrix) == 1:
        return matrix[0, 0]
    is_finite = jnp.isfinite(matrix).all()
    return jnp.where(is_finite, spectrum(jnp.where(is_finite, matrix, 0))[0][0].real, jnp.nan)


def _like_the_teacher(scenario: Scenario, overlaps: Float[Array, " 5"], sample: Classes) -> State:
    """A state with the teacher's second layer and biases, and on a sphere with its lengths."""
    ones = jnp.ones(sample.students)
    Q, R = overlaps[pattern("students", sample)], overlaps[2 + pattern("teachers", sample)]
    state = unchecked_state(Q, R, scenario._teacher_weights()[0] * ones, jnp.zeros(()))
    if scenario.teacher_bias is not None:
        state = state._with(bias=scenario.teacher_bias[0] * ones)
    check_shapes(scenario, state)
    if scenario.spherical:
        state = with_lengths(scenario, state, teacher_lengths(scenario)[0])
    return scenario._with_own_state(state)
