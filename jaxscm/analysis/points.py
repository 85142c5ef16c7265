"""`fixed_point`: a state at which the overlaps stand still, and its modes."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Int

from jaxscm._core.batching import in_turn
from jaxscm._core.compiling import Jitted
from jaxscm._core.differentiation import nan_unless
from jaxscm._core.errors import AccuracyWarning, Status, warn
from jaxscm._core.inputs import Verdict, all_concrete, all_of, as_count, as_flag, concrete
from jaxscm._core.linalg import pinv, spectrum
from jaxscm._core.precision import Scalar, epsilon, full_dot
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import may_be_slow
from jaxscm.analysis.full_system import FullSystem
from jaxscm.analysis.iteration import descend
from jaxscm.analysis.problem import Matrix, Vector, require_steady_motion
from jaxscm.analysis.roots import Settled, settle, unless_failed
from jaxscm.analysis.unknowns import Unknowns
from jaxscm.averages import Method, largest_variance
from jaxscm.model import Scenario, State
from jaxscm.model.coverage import warn_if_too_wide
from jaxscm.model.schemes import as_request
from jaxscm.model.switching import as_computed
from jaxscm.model.validation import check_problem

STEPS = 200
MOST_STEPS = 100_000

_FAILURES = {
    Status.MAX_STEPS: "Found no fixed point from this guess: the rates do not vanish near it. Take "
    "the guess from a flat stretch of a curve, lower eta if that curve diverges, or raise "
    "max_steps.",
    Status.DIVERGED: "Found no fixed point from this guess, which leads to overlaps that no real "
    "vectors have or that grow without bound. Take it from a flat stretch of a curve.",
}


class Modes(eqx.Module):
    """Changes of a state, with the modes first. `modes[n]` is one of them, as a whole `State`."""

    _changes: State

    @property
    def Q(self) -> Float[Array, "modes K K"]:
        return self._changes.Q

    @property
    def R(self) -> Float[Array, "modes K M"]:
        return self._changes.R

    @property
    def v(self) -> Float[Array, "modes K"]:
        return self._changes.v

    def __len__(self) -> int:
        return self.v.shape[-2]

    @with_default_settings
    def __getitem__(self, n: Any) -> State:
        if isinstance(n, int | np.integer) and not -len(self) <= n < len(self):
            raise IndexError(f"There are {len(self)} modes, so there is no mode {n}.")
        batch = (slice(None),) * (self.v.ndim - 2)
        return jax.tree.map(lambda x: x[*batch, n], self._changes)

    def __iter__(self) -> Iterator[State]:
        return map(self.__getitem__, range(len(self)))


class FixedPoint(eqx.Module):
    """A state at which all rates vanish. If none was found, its numbers are NaN.

    Attributes:
        state, eps_g: the overlaps, at α = 0, and their generalisation error.
        eigenvalues: growth rates per unit of α, complex, the largest real part first.
        eigenvectors: real and of unit length. A complex pair has a real and an imaginary part.
        status: a `Status` code.
        truncation_error: an estimate of the error of the state, of ε_g, and of the Jacobian over η.
    """

    state: State
    eps_g: Scalar
    eigenvalues: Complex[Array, " modes"]
    eigenvectors: Modes
    status: Int[Array, ""]
    truncation_error: Scalar

    @property
    @with_default_settings
    def escape_time(self) -> Scalar:
        """The α over which the fastest mode grows e-fold; infinite if none grows."""
        return time_to_grow(self.eigenvalues.real[..., 0], self._fastest)

    @property
    @with_default_settings
    def _fastest(self) -> Scalar:
        return fastest_of_network(self.eigenvalues, self.state)

    @with_default_settings
    def perturbed(self, size: Any, mode: int = 0) -> State:
        """The state plus `size` times an eigenvector, as a start for `solve`."""
        return jax.tree.map(
            lambda x, change: x + size * change, self.state, self.eigenvectors[mode]
        )

    def __repr__(self) -> str:
        known = all_concrete((self.eigenvalues, self.eps_g, self.status))
        if known is None or np.ndim(self.status):
            return f"FixedPoint(traced or batched, R of shape {np.shape(self.state.R)})"
        values, eps_g, status = known
        K, M = self.state.R.shape
        growing = np.sum(np.isfinite(time_to_grow(values.real, self._fastest)))
        modes = f"{growing} of {len(values)} modes grow" if np.isfinite(values[0]) else "no modes"
        return (
            f"FixedPoint(K={K}, M={M}, ε_g={eps_g:.6g}, {modes}, largest eigenvalue "
            f"{np.real_if_close(values[0]):.6g}, status={Status(int(status)).name})"
        )


def fastest_of_network(eigenvalues: Complex[ArrayLike, "*batch modes"], state: State) -> Array:
    """The scale of the eigenvalues' errors. An optimiser's own modes may be far faster."""
    K, M = state.R.shape[-2:]
    own = 0 if state.delta_square is None else K
    if state.m_m is not None:
        own += state.m_m.shape[-3] * (K * (K + M) + K * (K + 1) // 2)
    return jnp.sort(jnp.abs(eigenvalues))[..., max(-1 - own, -jnp.shape(eigenvalues)[-1])]


@with_default_settings
def time_to_grow(rate: ArrayLike, fastest: ArrayLike) -> Array:
    """1/`rate`, or infinity unless that is positive by more than the error of a zero mode."""
    still = rate <= 10 * epsilon() ** 0.5 * fastest
    return jnp.where(still, jnp.inf, 1 / jnp.where(still, 1, rate))


@may_be_slow
@with_default_settings
def fixed_point(
    scenario: Scenario,
    guess: State,
    *,
    order: int | None = None,
    method: Method | str | None = None,
    resolution: int | None = None,
    max_steps: int = STEPS,
    trains_v: bool | None = None,
    throw: bool = True,
) -> FixedPoint:
    """The fixed point near `guess`, stable or not. Works under `jit`, `vmap` and `grad`.

    Args:
        scenario: the learning problem, with rates that do not change in time.
        guess: a state near the fixed point, such as one from a plateau of a curve. What a run would
            conserve keeps its value, as a second layer that does not learn or a sphere's radius.
        order, method, resolution: as for `solve`.
        max_steps: the most steps of the root finder.
        trains_v: whether `eta_v` is above 0, which adds v to the unknowns. Needed only if it is,
            and is traced under `jit` or `vmap`.
        throw: if False, a failure gives NaN, and `status` says why.

    Raises:
        ValueError: for bad input, before anything is compiled.
        SolveError: if it finds no root, or one that no real vectors have.

    Example:
        ```python
        import jaxscm as scm

        scenario = scm.Scenario("erf", "erf", [[1]], noise_std=0.3)
        point = scm.fixed_point(scenario, scm.State([[1]], [[0.9]]))
        print(point.eps_g, point.eigenvalues)
        ```
    """
    system, valid = as_system(scenario, guess, trains_v)
    request = as_request(system.scenario, system.start, order, method, resolution)
    steps = as_count("max_steps", max_steps, MOST_STEPS)
    throw = as_flag("throw", throw)
    variance = largest_variance(guess.Q, scenario.T)
    settled, _ = settle(descend, system, system.start, request, variance, steps, valid)
    point, has_jacobian = _with_modes(system, settled)
    warn_if_too_wide(scenario, point.state.Q, point.state.bias)
    known = concrete(has_jacobian)
    if known is not None and not known:
        warn(
            "The rates have no derivative at this fixed point, so its eigenvalues are NaN: the "
            "student's slope jumps, and a unit has no length or lies along another.",
            AccuracyWarning,
        )
    return unless_failed(point, point.status, _FAILURES) if throw else point


def as_system(
    scenario: Scenario, guess: State, trains_v: object = None
) -> tuple[FullSystem, Verdict]:
    valid = all_of(check_problem(scenario, guess), require_steady_motion(scenario))
    scenario, guess = as_computed(scenario, guess)
    start = scenario._with_own_state(guess)._with(alpha=jnp.zeros(()))
    if scenario._adapts and start.delta_square is None:  # `first_guess` fills it in.
        start = start._with(delta_square=jnp.zeros_like(start.v))
    unknowns, agrees = Unknowns.of(scenario, start, trains_v)
    return FullSystem(scenario, start, unknowns), all_of(valid, agrees)


def modes_of(
    system: FullSystem, z: Vector, jacobian: Matrix, known: ArrayLike
) -> tuple[Complex[Array, " modes"], Float[Array, "modes n"]]:
    """Those that a run can have. They are NaN unless the Jacobian is `known`."""

    def fixed(z: Vector) -> Float[Array, " fixed"]:
        impossible = system.unknowns.impossible(system.scenario, system.unflatten(z))
        return jnp.concatenate([system.conserved(z), impossible])

    known &= jnp.isfinite(jacobian).all()
    jacobian = jnp.where(known, jacobian / system.inertia[:, None], 0)
    basis = None
    if len(fixed(z)):
        normals = jax.jacrev(fixed)(jnp.zeros_like(z))
        basis = _at_right_angles(jax.lax.stop_gradient(normals))
        # That changes nothing, but has the derivative of the subspace's own turn.
        turned = basis - full_dot(pinv(normals, epsilon() ** 0.5), full_dot(normals, basis))
        jacobian = full_dot(basis.T, full_dot(jacobian, turned))
    distinct = jnp.diag(jnp.arange(1.0, len(jacobian) + 1))
    values, vectors = spectrum(jnp.where(known, jacobian, distinct), basis)
    return jax.lax.complex(nan_unless(known, values.real), values.imag), nan_unless(known, vectors)


def _at_right_angles(rows: Float[Array, "rows n"]) -> Float[Array, "n others"]:
    return in_turn(lambda x: jnp.linalg.qr(x.T, "complete")[0], rows)[:, len(rows) :]


@Jitted
def _with_modes(system: FullSystem, settled: Settled) -> tuple[FixedPoint, Array]:
    z, jacobian, eps_g, status, error = settled
    has_jacobian = system.has_jacobian(z, eps_g)
    values, vectors = modes_of(system, z, jacobian, has_jacobian)
    changes = jax.vmap(lambda change: jax.jvp(system.unpack, [z], [change])[1])(vectors)
    return FixedPoint(system.unpack(z), eps_g, values, Modes(changes), status, error), has_jacobian
