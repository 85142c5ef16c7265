"""What our solvers share, and what a user's own needs before it can run."""

import dataclasses
import operator
from typing import Any

import diffrax
import equinox as eqx
import jax.numpy as jnp
import optimistix
from jaxtyping import Array, Float

from jaxscm._core.precision import FULL, Scalar
from jaxscm.flow.base import Y


def completed(solver: Any, rtol: Scalar, atol: Scalar, is_reversed: bool) -> Any:
    """A user's solver, with the settings filled in that it leaves to the run."""
    if isinstance(solver, diffrax.AbstractWrappedSolver):
        inner = completed(solver.solver, rtol, atol, is_reversed)
        return eqx.tree_at(operator.attrgetter("solver"), solver, inner)
    if isinstance(solver, diffrax.AbstractRungeKutta):
        solver = dataclasses.replace(solver, scan_kind="checkpointed" if is_reversed else "lax")
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        return solver
    left_open = diffrax.with_stepsize_controller_tols(diffrax.VeryChord)().rtol
    for name, value in {"rtol": rtol, "atol": atol, "norm": optimistix.max_norm}.items():
        if getattr(solver.root_finder, name) is left_open:
            solver = eqx.tree_at(operator.attrgetter(f"root_finder.{name}"), solver, value)
    return solver


def weighted(weights: Any, k: Float[Array, "stages *y"]) -> Y:
    """Σ_s weights_s k_s."""
    return jnp.tensordot(jnp.asarray(weights, k.dtype), k, 1, precision=FULL)
