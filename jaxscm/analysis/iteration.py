"""Two ways from a guess to a root of the rates f(z), with the Jacobian J.

`descend` minimises ‖f‖² by the method of Levenberg and Marquardt, so it finds unstable roots too.
`relax` follows the flow by implicit Euler steps (1/h − J) δz = f, whose length h grows until they
are Newton's (Kelley and Keyes 1998). It ends where a run would settle.

Each compiles the rates and their Jacobian only once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optimistix
from jaxtyping import Array, Bool, Int

from jaxscm._core.errors import RUNAWAY
from jaxscm._core.precision import Scalar, epsilon, full_dot
from jaxscm.analysis.full_system import FullSystem
from jaxscm.analysis.problem import Matrix, Point, RootProblem, Vector
from jaxscm.averages import Scheme

Steps = Int[Array, ""]
# From a guess to a point within the range of a projector, in at most so many steps.
Iteration = Callable[[Any, Scheme, Vector, Matrix, Steps], Point]


class _Pair(NamedTuple):
    """No averages exist past the overlaps of real vectors, so there the rates go on straight."""

    real: Point
    continued: Point


class _StraightSteps(optimistix.AbstractSearch):
    """Keeps a step if the rates are nearly linear along it, even if they rise.

    The rates of a plateau are small along a narrow, curved valley. Steps that must lower them
    crawl along it, hundreds where a dozen of these will do.
    """

    def init(self, y: Any, f_info_struct: object) -> Scalar:
        return jnp.ones(())

    def step(
        self, first_step: Any, y: Any, y_eval: Any, f_info: Any, f_eval_info: Any, state: Any
    ) -> Any:
        jacobian, move = f_info.jac.as_matrix(), y_eval - y
        defect = f_eval_info.residual - f_info.residual - full_dot(jacobian, move)
        q, r = jnp.linalg.qr(jnp.vstack([jacobian, jnp.eye(len(y)) * state**-0.5]))
        correction = jax.scipy.linalg.solve_triangular(r, full_dot(defect, q[: len(y)]))
        bend = jnp.where(first_step, 0.4, _bend(correction, move))
        trust = state * jnp.select([bend <= 0.3, bend <= 0.5], [6, 1], 0.25)
        return trust, bend <= 0.5, optimistix.RESULTS.successful, trust


def _bend(correction: Vector, move: Vector) -> Scalar:
    return jnp.abs(correction).max() / jnp.abs(move).max()


class _LevenbergMarquardt(optimistix.AbstractGaussNewton):
    """Ends by the residual. At a root, rounding would have every further step rejected."""

    rtol: float
    atol: float
    norm: Callable[[Any], Scalar] = optimistix.max_norm
    descent: Any = optimistix.LevenbergMarquardt(0, 0).descent
    search: Any = _StraightSteps()
    verbose: Callable[..., None] = lambda **_: None

    def terminate(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
        system, steps = args
        patience = jnp.where(system.is_root(state.aux.continued), 3, 25)
        done = (
            (system.residual(state.aux.continued) <= epsilon())
            | (state.num_steps_since_acceptance >= patience)
            | (state.num_steps > steps)
        )
        return state.terminate | (done & ~state.first_step), state.result


def descend(
    system: FullSystem, scheme: Scheme, guess: Vector, within: Matrix, steps: Steps
) -> Point:
    """Minimises the squared rates, which finds unstable roots too and minds no singular matrix."""

    def rates(y: Vector, args: object) -> tuple[Vector, _Pair]:
        z = full_dot(within, y)
        real = system.at(scheme, system.nearest_real(jax.lax.stop_gradient(z)))
        # The solver differentiates this, and so gets the Jacobian that has just been computed.
        linear = real.rates + full_dot(real.jacobian, z - real.z)
        scaled = jnp.where(jnp.isfinite(linear), 10 * linear / system.speed, 1e15)
        return scaled, _Pair(real, Point(z, linear, real.jacobian))

    solver: Any = _LevenbergMarquardt(rtol=epsilon(), atol=epsilon())
    options: Any = {"args": (system, steps), "has_aux": True, "max_steps": None, "throw": False}
    solution: Any = optimistix.least_squares(cast(Any, rates), solver, guess, **options)
    real, continued = solution.state.aux
    return jax.tree.map(lambda x, y: jnp.where(system.is_root(real), x, y), real, continued)


class _Flow(NamedTuple):
    point: Point
    duration: Scalar  # Of the next step.
    steps: Steps
    noise: Scalar  # Rises while steps are rejected at a root, which only rounding causes.


def relax(
    system: RootProblem, scheme: Scheme, guess: Vector, within: Matrix, steps: Steps
) -> Point:
    """Follows the flow to where it settles, in implicit steps that grow into those of Newton."""
    identity = jnp.eye(len(guess))
    inertia = system.inertia

    def step(flow: _Flow) -> _Flow:
        z, rates, jacobian = flow.point
        jacobian = full_dot(within, full_dot(jacobian, within)) - system.speed * (identity - within)
        # A step that is long for a growing mode would be drawn to an unstable root.
        growth = jnp.linalg.eigvals(jacobian / inertia[:, None]).real.max()
        duration = 1 / jnp.maximum(1 / flow.duration, 2 * growth)

        def change(rates: Vector) -> Vector:
            return jnp.linalg.solve(
                jnp.diag(inertia) / duration - jacobian, full_dot(within, rates)
            )

        move = change(rates)
        trial = system.at(scheme, full_dot(within, z + move))
        defect = change(trial.rates - rates - full_dot(jacobian, move))
        bent = _bend(defect, move)
        kept = (bent <= 0.3) | (flow.steps == 0)
        noise = jnp.maximum(flow.noise + jnp.where(kept, -0.25, 1), 0)
        return _Flow(
            jax.tree.map(lambda new, old: jnp.where(kept, new, old), trial, flow.point),
            duration * jnp.select([bent <= 0.1, kept], [4, 1], 0.25),
            flow.steps + 1,
            jnp.where(system.is_root(flow.point), noise, 0),
        )

    def moves(flow: _Flow) -> Bool[Array, ""]:
        bounded = system.size(flow.point.z) < RUNAWAY * system.size(guess)
        return bounded & (flow.steps <= steps) & (flow.noise < 4)

    at_rest, zero = Point(guess, 0 * guess, 0 * identity), jnp.zeros(())
    brief = 0.1 / (system.speed * jnp.abs(system.weights).sum())
    return jax.lax.while_loop(moves, step, _Flow(at_rest, brief, zero.astype(int), zero)).point
