"""Finding a root with averages that are fine enough, and telling the user if that failed."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxscm._differentiation import error_unless_zero, nan_unless
from jaxscm._errors import AccuracyWarning, SolveError, warn
from jaxscm._inputs import Verdict, concrete
from jaxscm._precision import by_precision, full_dot
from jaxscm._types import Scalar
from jaxscm.analysis.iteration import Iteration
from jaxscm.analysis.roots import Root, locate, response
from jaxscm.analysis.system import Matrix, Point, System, Vector
from jaxscm.averages import accuracy
from jaxscm.averages.methods import Scheme
from jaxscm.averages.refinement import Request, Shortfall, refine
from jaxscm.dynamics.curve import Status

Result = TypeVar("Result")

_TOO_FLAT = (
    "Around it the rates vanish to rounding, as they do for units that are nearly linear; use "
    "fewer units or a finite eta."
)


class Settled(NamedTuple):
    """The first three are NaN if there is no root."""

    z: Vector
    jacobian: Matrix
    eps_g: Scalar
    status: Int[Array, ""]
    truncation_error: Scalar


def settle(
    iterate: Iteration,
    system: System,
    guess: Vector,
    request: Request,
    variance: float | None,
    steps: int,
    valid: Verdict,
) -> Settled:
    pair_promise = min(request.promise, accuracy.promised_accuracy(*request.activations))
    aim = pair_promise * by_precision(float64=1e-2, float32=1)  # Refining pairs is cheap.

    def attempt(scheme: Scheme) -> tuple[tuple[Settled, Array], Shortfall | None]:
        root = locate(iterate, system, scheme, guess, jnp.asarray(steps))
        errors = _errors(*jax.lax.stop_gradient((system, scheme, root)))
        settled = _judged(system, scheme, root, errors, request.promise, jnp.asarray(valid))
        status, seen, z = map(concrete, (settled.status, errors, settled.z))
        if status is None or seen is None or z is None or status > Status.INACCURATE:
            return (settled, errors), None
        _, pairs, eta_term, blur = map(float, seen)
        if blur > request.promise:
            return (settled, errors), None
        excess = None if eta_term <= request.promise else eta_term / request.promise
        largest = max(float(z.max()), variance or 0)
        return (settled, errors), Shortfall(None if pairs <= aim else pairs, excess, largest)

    traced = any(concrete(leaf) is None for leaf in jax.tree.leaves((system, guess)))
    (settled, errors), used = refine(attempt, request, variance, traced)
    if concrete(settled.status) == Status.INACCURATE:
        z: Any = concrete(settled.z)
        _, pairs, eta_term, blur = map(float, errors)
        at_fault = used.method if eta_term > pairs else None
        cause = accuracy.likely_cause(request.activations, max(z.max(), variance or 0), at_fault)
        cause = _TOO_FLAT if blur > request.promise else cause
        warn(f"This fixed point may be off by {errors[1:].max():.1e}. {cause}", AccuracyWarning)
    return settled


@jax.jit
def _errors(system: System, scheme: Scheme, root: Root) -> Float[Array, " 4"]:
    """The error of the result, and its parts from the pairs, the η² term and rounding."""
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
        return accuracy.SAFETY * jnp.max(jnp.array([jnp.abs(x).max() for x in gaps]))

    pairs = cut = eta_term = jnp.zeros(())
    activations = system.scenario.student, system.scenario.teacher
    if scheme.order is not None or not accuracy.is_exact(activations):
        point = root.point if scheme.eta_term is None else system.at(pairs_only, z)
        pairs = gap(point, pairs_only.finer())
        if scheme.order is not None:
            cut = gap(point, pairs_only.untruncated().finer())
    if (finer := scheme.with_finer_eta_term()) is not None:
        eta_term = gap(root.point, finer)
    parts = jnp.stack([pairs, eta_term, system.blur(root.point, root.merging)])
    return jnp.append(parts.max(initial=cut), parts)


@jax.jit
def _judged(
    system: System, scheme: Scheme, root: Root, errors: Array, promise: float, valid: Array
) -> Settled:
    status = jnp.select(
        [~valid, root.status != Status.SUCCESS, ~(errors[1:].max() <= promise)],
        [Status.BAD_INPUT, root.status, Status.INACCURATE],
        Status.SUCCESS,
    )
    z, _, jacobian = root.point
    eps_g = system.eps_g(scheme.without_eta_term(), z)
    z, jacobian, eps_g, error = (
        nan_unless(status <= Status.INACCURATE, x) for x in (z, jacobian, eps_g, errors[0])
    )
    return Settled(z, jacobian, eps_g, status, error)


def unless_failed(result: Result, status: Array, failures: Mapping[Status, str]) -> Result:
    """Raises the message for `status`: at once if it is known, and otherwise at run time."""
    if (known := concrete(status)) is None:
        messages = {
            Status.INACCURATE: "The fixed point lost accuracy: declare any kinks, or raise "
            "`resolution` or the order of `method`.",
            Status.BAD_INPUT: "Bad input; the same call outside jit and vmap names the cause.",
            **failures,
        }
        return error_unless_zero(status, [messages.get(code, "") for code in Status], result)
    if Status(int(known)) in failures:
        raise SolveError(failures[Status(int(known))])
    return result
