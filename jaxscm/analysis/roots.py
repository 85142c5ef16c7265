"""Finding a root of the rates f(z, θ), its error, and how it moves with the scenario's numbers θ.

An iteration from `iteration.py` gets near the root. Where units coincide the root is multiple, so
it is sought again with those units merged. By the implicit function theorem it then moves by
−(∂f/∂z)⁻¹ δf, both for a change of θ and for an error of the averages. If the latter is too large,
the averages are refined.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Int, PyTree

from jaxscm._core.batching import in_turn
from jaxscm._core.compiling import Jitted, jitted
from jaxscm._core.differentiation import nan_unless, no_tangent, split_moving, spoiled_unless
from jaxscm._core.errors import (
    RUNAWAY,
    AccuracyWarning,
    SolveError,
    Status,
    raise_at_run_time,
    warn,
)
from jaxscm._core.inputs import Verdict, all_concrete, concrete
from jaxscm._core.linalg import pinv
from jaxscm._core.precision import Scalar, by_precision, epsilon, full_dot
from jaxscm._core.settings import with_default_settings
from jaxscm.analysis.iteration import Iteration, Steps
from jaxscm.analysis.problem import Matrix, Point, RootProblem, Vector, first_guess
from jaxscm.averages import Errors, Request, Scheme, refine
from jaxscm.averages.accuracy import estimate_errors, pairs_may_err
from jaxscm.model import State

Result = TypeVar("Result")

_TOO_FLAT = (
    "Around it the rates vanish to rounding, as they do for units that are nearly linear; use "
    "fewer units or a finite eta."
)


class Root(NamedTuple):
    point: Point
    merging: Matrix  # Keeps its equal units equal.
    status: Int[Array, ""]


class Settled(NamedTuple):
    """The first three are NaN if there is no root."""

    z: Vector
    jacobian: Matrix
    eps_g: Scalar
    status: Int[Array, ""]
    truncation_error: Scalar


def settle(
    iterate: Iteration,
    system: RootProblem,
    guess: State,
    request: Request,
    variance: float | None,
    steps: int,
    valid: Verdict,
) -> tuple[Settled, Scheme]:
    """Also the scheme that it has used."""
    request = for_roots(request)

    def attempt(scheme: Scheme) -> tuple[tuple[Settled, Errors, Scalar], Errors | None]:
        z = first_guess(system, scheme, guess)
        root = locate(iterate, system, scheme, z, jnp.asarray(steps))
        fixed = jax.lax.stop_gradient((system, scheme, root))
        errors, rounding = errors_of(*fixed, variance or 0.0)
        settled = _judged(system, scheme, root, errors, rounding, jnp.asarray(valid))
        status = concrete(settled.status)
        refinable = (
            status is not None and status <= Status.INACCURATE and rounding <= request.promise
        )
        return (settled, errors, rounding), errors if refinable else None

    traced = all_concrete((system, guess)) is None
    (settled, errors, rounding), used = refine(
        attempt, request, request.first_scheme(variance, traced)
    )
    if concrete(settled.status) == Status.INACCURATE:
        cause = _TOO_FLAT if rounding > request.promise else request.likely_cause(used, errors)
        worst = max(float(errors.worst), float(rounding))
        warn(f"This fixed point may be off by {worst:.1e}. {cause}", AccuracyWarning)
    return settled, used


def for_roots(request: Request) -> Request:
    """Refining pairs is cheap, so a root aims well below their promise."""
    return replace(request, pair_share=by_precision(float64=1e-2, float32=1))


@jax.jit
def failed_if(fails: Bool[Array, ""], status: int, settled: Settled) -> Settled:
    """Bad input stays that."""
    fails &= settled.status != Status.BAD_INPUT
    numbers = settled.z, settled.jacobian, settled.eps_g, settled.truncation_error
    z, jacobian, eps_g, error = (nan_unless(~fails, x) for x in numbers)
    return Settled(z, jacobian, eps_g, jnp.where(fails, status, settled.status), error)


@Jitted
def errors_of(
    system: RootProblem, scheme: Scheme, root: Root, variance: float
) -> tuple[Errors, Scalar]:
    """The errors that come from the averages, and the one that comes from rounding."""
    z, shifts = root.point.z, response(system, root)
    pairs_only = scheme.without_eta_term()
    eps_g = system.eps_g(pairs_only, z)

    def gap(point: Point, finer: Scheme) -> Scalar:
        other = system.at(finer, z)
        shift = full_dot(shifts, other.rates - point.rates)
        gaps = (
            shift,
            system.eps_g(finer.without_eta_term(), z + shift) - eps_g,
            system.reported(other, eps_g) - system.reported(point, eps_g),
        )
        return jnp.max(jnp.array([jnp.abs(x).max() for x in gaps]))

    def in_pairs(finer: Scheme) -> Scalar:
        point = root.point if scheme.eta_term is None else system.at(pairs_only, z)
        return gap(point, finer.without_eta_term())

    inexact = pairs_may_err(scheme, system.scenario._activations())
    in_eta_term, largest = functools.partial(gap, root.point), z.max(initial=variance)
    errors = estimate_errors(scheme, in_pairs if inexact else None, in_eta_term, largest)
    return errors, system.rounding_error(root.point, root.merging)


@jax.jit
def _judged(
    system: RootProblem, scheme: Scheme, root: Root, errors: Errors, rounding: Scalar, valid: Array
) -> Settled:
    accurate = jnp.maximum(errors.worst, rounding) <= scheme.promise
    status = jnp.select(
        [~valid, root.status != Status.SUCCESS, ~accurate],
        [Status.BAD_INPUT, root.status, Status.INACCURATE],
        Status.SUCCESS,
    )
    error = jnp.maximum(errors.truncation, rounding)
    z, _, jacobian = root.point
    eps_g = system.eps_g(scheme.without_eta_term(), z)
    z, jacobian, eps_g, error = (
        nan_unless(status <= Status.INACCURATE, x) for x in (z, jacobian, eps_g, error)
    )
    return Settled(z, jacobian, eps_g, status, error)


def unless_failed(result: Result, status: Array, failures: Mapping[Status, str]) -> Result:
    """Raises the message for `status`: at once if it is known, and otherwise at run time."""
    if (known := concrete(status)) is None:
        return raise_at_run_time(status, result, failures)
    if Status(int(known)) in failures:
        raise SolveError(failures[Status(int(known))])
    return result


@jitted(static=1)
def locate(
    iterate: Iteration, system: RootProblem, scheme: Scheme, guess: Vector, steps: Steps
) -> Root:
    return _locate(system, scheme, jax.lax.stop_gradient(guess), steps, iterate=iterate)


@eqx.filter_custom_jvp
def _locate(
    system: RootProblem, scheme: Scheme, guess: Vector, steps: Steps, *, iterate: Iteration
) -> Root:
    return in_turn(functools.partial(_search, iterate), system, scheme, guess, steps)


def _search(
    iterate: Iteration, system: RootProblem, scheme: Scheme, guess: Vector, steps: Steps
) -> Root:
    """Where units coincide a root may be multiple, and an iteration gets few of its digits.

    So it is found again with those units merged. That is the same root if it is degenerate and has
    the same ε_g, and the better one if the first search stalled.
    """
    first = system.keeping(guess)

    def stage(z: Vector, merges: Array) -> tuple[Vector, Any]:
        within = jnp.where(merges, system.merging(z), first)
        searches = ~merges | jnp.any(within != first)
        point = iterate(system, scheme, full_dot(within, z), within, jnp.where(searches, steps, 0))
        return point.z, (point, within, system.eps_g(scheme.without_eta_term(), point.z))

    points, projectors, eps_g = jax.lax.scan(stage, guess, jnp.array([False, True]))[1]
    is_root, is_real = jax.vmap(system.is_root)(points), jax.vmap(system.is_real)(points.z)
    merged, residual = jax.tree.map(lambda x: x[1], points), jax.vmap(system.residual)(points)
    rounding = epsilon() * jnp.abs(system.weights).sum() ** 2 * system.size(merged.z)
    same = ~_is_regular(system, merged) & (jnp.ptp(eps_g) <= 1e3 * rounding)
    stalled = residual[0] > jnp.maximum(10 * epsilon(), 100 * residual[1])
    better = (same & ~system.merging_is_unstable(merged)) | stalled | ~is_root[0] | ~is_real[0]
    chosen = (is_root[1] & better).astype(int)
    point, merging = jax.tree.map(lambda x: x[chosen], (points, projectors))
    bounded = system.size(point.z) < RUNAWAY * system.size(guess)
    status = jnp.select(
        [~bounded, ~is_root[chosen], ~is_real[chosen]],
        [Status.DIVERGED, Status.MAX_STEPS, Status.DIVERGED],
        Status.SUCCESS,
    )
    return Root(point, merging, status)


@_locate.def_jvp
@with_default_settings
def _locate_jvp(primals: PyTree, tangents: PyTree, *, iterate: Iteration) -> tuple[Root, Root]:
    """The implicit function theorem. A parameter that leaves no root nearby gets NaN."""
    system, scheme = primals[:2]
    root = _locate(*primals, iterate=iterate)
    z, _, jacobian = root.point
    moving, fixed = split_moving(system, tangents[0])
    (numbers, unravel), change = ravel_pytree(moving), ravel_pytree(tangents[0])[0]

    def varied(numbers: Array) -> RootProblem:
        return eqx.combine(unravel(numbers), fixed)

    forces = jax.jacfwd(lambda numbers: varied(numbers).rates(scheme, z))(numbers)
    slopes = full_dot(response(system, root), forces)
    unbalanced = jnp.abs(full_dot(jacobian, slopes) + forces).max(axis=0)
    balanced = unbalanced <= negligible() * (100 * jnp.abs(forces).max(axis=0) + system.speed)
    shift = full_dot(slopes, spoiled_unless(balanced, change))
    turn = jax.jvp(lambda z, n: varied(n).at(scheme, z).jacobian, (z, numbers), (shift, change))[1]
    return root, no_tangent(root)._replace(point=Point(shift, None, turn))  # type: ignore[arg-type]


def response(system: RootProblem, root: Root) -> Matrix:
    """How far the root moves for a change of the rates. At a multiple root, equal units stay so."""
    within = jnp.where(_is_regular(system, root.point), system.subspace(), root.merging)
    restricted = full_dot(root.point.jacobian, within)
    return -full_dot(within, pinv(restricted, negligible() / system.stiffness))


def _is_regular(system: RootProblem, point: Point) -> Bool[Array, ""]:
    strengths = system.strengths(point, system.subspace())
    return strengths[1] > negligible() / system.stiffness * strengths[0]


def negligible() -> float:
    """The relative size of a zero mode, which the error of the root itself lifts off zero."""
    return by_precision(float64=1e-7, float32=1e-4)
