"""Whether a fixed point attracts: the fastest growth among all its modes.

At a symmetric point that needs no full Jacobian. Permuting the units leaves the equations as they
are, so each mode keeps the symmetry, or changes sign when two units are exchanged. Exchanging any
other two gives a mode with the same rate. So a dozen patterns on four students and two spare
teachers stand for all modes, at any width.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxscm._core.batching import bounded_vmap, in_turn
from jaxscm._core.compiling import Jitted
from jaxscm._core.precision import Scalar, by_precision, epsilon, full_dot
from jaxscm.analysis.full_system import FullSystem
from jaxscm.analysis.orbits import Classes
from jaxscm.analysis.problem import Matrix, RootProblem, Vector
from jaxscm.analysis.reduced_system import ReducedSystem
from jaxscm.analysis.roots import Settled
from jaxscm.averages import Scheme
from jaxscm.model import equations

APART = Classes(4, 4, 2)  # The units that the patterns tell from the others.
Rows = Float[np.ndarray, "K L"]  # Q and R side by side.


@Jitted
def repels(system: FullSystem, settled: Settled) -> Bool[Array, ""]:
    """False too at a corner of the rates, which has no modes, so that only a run can tell."""
    # A student with spare units learns along a family, whose zero modes the root's error lifts.
    has_learned = settled.eps_g < epsilon() ** 0.6
    lifted = by_precision(float64=3e-5, float32=1e-3) * jnp.abs(settled.jacobian).max()
    growth = _growth(settled.jacobian / system.inertia[:, None])
    grows = growth > (_negligible(system, settled) + has_learned * lifted) / system.stiffness
    return grows & system.has_jacobian(settled.z, settled.eps_g)


@Jitted
def symmetric_point_repels(
    system: ReducedSystem, scheme: Scheme, settled: Settled
) -> Bool[Array, ""]:
    """`system` must keep the units of `APART` apart, and each student must have its own teacher."""
    across = across_the_symmetry(system, scheme, settled.z)
    within = full_dot(system.ties, full_dot(settled.jacobian, system.ties))
    return jnp.maximum(_growth(across), _growth(within)) > _negligible(system, settled)


def across_the_symmetry(system: ReducedSystem, scheme: Scheme, z: Vector) -> Matrix:
    """A matrix with the eigenvalues of all modes that break it."""
    state = system.unpack(z)
    K = len(state.Q)
    patterns = np.array(_patterns(system.sample))
    # A heavy unit stands for many, so only the rates of the others are those of the real network.
    weights = patterns * _among_single_units(system.sample)
    weights /= np.square(weights).sum(axis=(1, 2), keepdims=True)

    def rates(change: Rows) -> Array:
        moved = state.plus(Q=change[:, :K], R=change[:, K:])
        return system.summed(_rows_of_rates, scheme, moved)

    def response(pattern: Rows) -> Array:
        change = jax.jvp(rates, [jnp.zeros_like(pattern)], [pattern])[1]
        return jnp.sum(weights * change, axis=(1, 2))

    return bounded_vmap(response, 3 * system.work(scheme))(jnp.asarray(patterns))


def _rows_of_rates(*arguments: Any) -> Array:
    rates = equations.derivatives(*arguments)
    return jnp.hstack([rates.Q, rates.R])


def _growth(jacobian: Matrix) -> Scalar:
    usable = jnp.where(jnp.isfinite(jacobian).all(), jacobian, 0)
    return in_turn(jnp.linalg.eigvals, usable).real.max()


def _negligible(system: RootProblem, settled: Settled) -> Scalar:
    """What the error of the root and of the averages can make of a zero mode."""
    return 10 * system.speed * (epsilon() ** 0.5 + settled.truncation_error)


def _among_single_units(sample: Classes) -> Rows:
    students = np.arange(sample.students) < APART.students
    spare = np.arange(sample.spare) < APART.spare
    return np.outer(students, np.concatenate([students, students, spare]))


def _patterns(sample: Classes) -> list[Rows]:
    """Orthogonal changes of Q and R that break the symmetry, and span their own responses."""
    K, _, L = sample
    first = _exchange(K, 0)
    second = _exchange(K, 2)
    others = 1.0 * (np.arange(K) >= 2)
    spare = _exchange(L, 0)
    turn = np.outer(first, 1 - others) - np.outer(1 - others, first)

    def mirrored(part: np.ndarray) -> np.ndarray:
        return part + part.T

    in_Q = [np.diag(first), mirrored(np.outer(first, others)), mirrored(np.outer(first, second))]
    in_paired = [np.diag(first), turn, np.outer(first, others), np.outer(others, first)]
    in_paired += [np.outer(first, second), np.outer(second, first)]
    in_spare = [np.outer(first, np.ones(L)), np.outer(np.ones(K), spare), np.outer(first, spare)]
    blocks = (in_Q, (0, K + L)), (in_paired, (K, L)), (in_spare, (2 * K, 0))
    return [np.pad(x, ((0, 0), zeros)) for parts, zeros in blocks for x in parts if x.any()]


def _exchange(count: int, first: int) -> np.ndarray:
    """1 and −1 on two neighbouring units, or zeros if there are not that many."""
    units = np.arange(count)
    return (first + 1 < count) * (1.0 * (units == first) - (units == first + 1))
