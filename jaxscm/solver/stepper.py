"""Differentiating one step of an explicit Runge–Kutta solver.

A step computes the stages k_s = h f(t + c_s h, y + Σ_r a_sr k_r), and gives y + Σ_s b_s k_s. A
trial step may be so long that a stage overflows. The controller rejects it, so its derivative gets
the weight zero. But reverse mode still forms that product, and 0 × NaN spoils the whole gradient.

So diffrax takes the step, and a rule of our own differentiates the same stages. The rule sets the
derivative to zero wherever the step's error is so large that it is sure to be rejected.
"""

import dataclasses
import operator
from typing import Any, ClassVar, Literal

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from diffrax import AbstractTerm
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxscm._core.differentiation import no_tangent, split_moving
from jaxscm._core.precision import FULL, Scalar
from jaxscm._core.settings import with_default_settings
from jaxscm.flow.base import Y

MOST_SLACK = 1e-3  # How far the controller may loosen the tolerance; see `Chatter`.

Stages = Float[Array, "stages *y"]
LoopKind = Literal["lax", "checkpointed", "bounded"]  # As Equinox and diffrax name them.


def completed(solver: Any, rtol: Scalar, atol: Scalar, loop_kind: LoopKind) -> Any:
    """A user's solver, with the settings filled in that it leaves to the run."""
    if isinstance(solver, diffrax.AbstractWrappedSolver):
        inner = completed(solver.solver, rtol, atol, loop_kind)
        return eqx.tree_at(operator.attrgetter("solver"), solver, inner)
    if isinstance(solver, diffrax.AbstractRungeKutta) and solver.scan_kind is None:
        solver = dataclasses.replace(solver, scan_kind=loop_kind)
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        return solver
    left_open = diffrax.with_stepsize_controller_tols(diffrax.VeryChord)().rtol
    for name, value in {"rtol": rtol, "atol": atol, "norm": optimistix.max_norm}.items():
        if getattr(solver.root_finder, name) is left_open:
            solver = eqx.tree_at(operator.attrgetter(f"root_finder.{name}"), solver, value)
    return solver


def guarded(solver: Any, rtol: Scalar, atol: Scalar) -> diffrax.AbstractSolver:
    if not issubclass(type(solver), diffrax.AbstractERK):  # `isinstance` sees through a wrapper.
        return solver
    # Only the rule below is differentiated, so the solver's own loop can be the plainest.
    return _GuardedSteps(dataclasses.replace(solver, scan_kind="lax"), rtol, atol)


class Wrapper(diffrax.AbstractAdaptiveSolver):
    """Passes diffrax's questions on to `solver`."""

    solver: Any

    term_structure = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = property(lambda self: self.solver.interpolation_cls)

    def init(self, terms: AbstractTerm, t0: Any, t1: Any, y0: Y, args: Any) -> Any:
        return self.solver.init(terms, t0, t1, y0, args)

    def order(self, terms: AbstractTerm) -> int | None:
        return self.solver.order(terms)

    def error_order(self, terms: AbstractTerm) -> Any:
        return self.solver.error_order(terms)

    def func(self, terms: AbstractTerm, t0: Any, y0: Y, args: object) -> Any:
        return self.solver.func(terms, t0, y0, args)


class _GuardedSteps(Wrapper):
    """The steps of `solver`, with derivatives of any order and in either mode."""

    rtol: Scalar
    atol: Scalar

    def step(self, terms: AbstractTerm, t0: Any, t1: Any, y0: Y, *rest: PyTree) -> PyTree:
        args, solver_state, made_jump = rest
        y1, error, k, state = _step((t0, t1, y0, args), self, terms, solver_state, made_jump)
        return y1, error, {"y0": y0, "y1": y1, "k": k}, state, diffrax.RESULTS.successful

    def _may_be_kept(self, y0: Y, y1: Y, error: Y) -> Bool[Array, ""]:
        allowed = self.atol + MOST_SLACK + self.rtol * jnp.maximum(jnp.abs(y0), jnp.abs(y1))
        return jnp.all((jnp.abs(error) <= 2 * allowed) & (allowed < jnp.inf))


@eqx.filter_custom_jvp
def _step(
    inputs: PyTree, steps: _GuardedSteps, terms: AbstractTerm, state: Any, made_jump: ArrayLike
) -> PyTree:
    t0, t1, y0, args = inputs
    y1, error, dense, state, _ = steps.solver.step(terms, t0, t1, y0, args, state, made_jump)
    return y1, error, dense["k"], jax.tree.map(jnp.asarray, state)


@_step.def_jvp
@with_default_settings
def _step_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    inputs, steps, terms, state, _ = primals
    changes = tangents[0]
    moving, fixed = split_moving(inputs, changes)
    tableau = steps.solver.tableau

    def advance(moving: PyTree) -> tuple[Y, Stages]:
        t0, t1, y0, args = eqx.combine(moving, fixed)
        k = _stages(tableau, terms, (t0, t1, y0, args))
        return y0 + weighted(tableau.b_sol, k), k

    (y1, k), linear = jax.linearize(advance, moving)
    _, _, y0, _ = inputs
    error = weighted(tableau.b_error, k)
    usable = steps._may_be_kept(y0, y1, error)
    dy1, dk = linear(jax.tree.map(lambda d: jnp.where(usable, d, 0), changes))
    k = jnp.where(usable, k, 0)
    if state is not None:  # It saves the first stage, which is computed anew here.
        state = jnp.array(True), state[1]
    return (y1, error, k, state), (dy1, None, dk, no_tangent(state))


def _stages(tableau: diffrax.ButcherTableau, terms: AbstractTerm, inputs: PyTree) -> Stages:
    t0, t1, y0, args = inputs
    count = tableau.num_stages
    a = np.array([np.zeros(count), *(np.pad(x, (0, count - len(x))) for x in tableau.a_lower)])

    # Computing the rates again is as quick as storing their temporaries, and compiles faster.
    rates = jax.checkpoint(lambda t, y, args: terms.vf(t, y, args), prevent_cse=False)

    def stage(k: Stages, row: Any) -> tuple[Stages, None]:
        weights, c, place = row
        t = jnp.where(c == 1, t1, t0 + c * (t1 - t0))
        increment = (t1 - t0) * rates(t, y0 + weighted(weights, k), args)
        return jnp.where(jnp.expand_dims(place, range(1, k.ndim)), increment, k), None

    rows = a, np.append(0, tableau.c), np.eye(count, dtype=bool)
    return jax.lax.scan(stage, jnp.zeros((count, *y0.shape), y0.dtype), rows)[0]


def weighted(weights: Any, k: Stages) -> Y:
    """Σ_s weights_s k_s."""
    return jnp.tensordot(jnp.asarray(weights, k.dtype), k, 1, precision=FULL)
