"""An average at one point, refined until a finer scheme agrees, or else flagged."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxscm._core.compiling import jitted
from jaxscm._core.errors import AccuracyWarning, Status, raise_at_run_time, warn
from jaxscm._core.inputs import Verdict, all_concrete, concrete
from jaxscm._core.modes import judging_slopes
from jaxscm._core.precision import Scalar, by_precision
from jaxscm._core.tangents import LEAST_SLOPE, Watch
from jaxscm._core.waiting import waiting
from jaxscm.averages.accuracy import Errors, estimate_errors, largest_variance, pairs_may_err
from jaxscm.averages.detail import with_detail_errors
from jaxscm.averages.methods import Scheme
from jaxscm.averages.refinement import Request, refine


def checked_average(
    average: Callable, arguments: tuple, request: Request, covariances: tuple, valid: Verdict
) -> Any:
    """`average(scheme, *arguments)`, over fields whose variances are among the `covariances`."""
    largest = largest_variance(*covariances)
    # Refining one average of a pair is cheap, so aim well below the promise.
    request = replace(request, pair_share=by_precision(float64=1e-3, float32=1e-1))
    first = request.first_scheme(largest)
    fields = request.activations, covariances
    inexact = pairs_may_err(first, request.activations)

    def attempt(scheme: Scheme) -> tuple[tuple[Any, Errors], Errors]:
        value, errors = _with_errors(average, inexact, scheme, arguments, fields)
        return (value, errors), errors

    with waiting("averages"):
        (value, errors), used = refine(attempt, request, first)
    accurate: Verdict = True
    if (worst := concrete(errors.worst)) is None:
        if inexact or used.with_finer_eta_term() is not None:
            accurate = errors.worst <= request.promise
    elif not worst <= request.promise:
        errors = all_concrete(errors) or errors
        cause = request.likely_cause(used, errors)
        what = f"The average may be off by {worst:.1e}"
        if errors.spoil_only_slopes(request.promise):
            what = f"The average's slopes may be off by {float(errors.slope):.1e} of their size"
        warn(f"{what}. {cause}", AccuracyWarning)
    if valid is True and accurate is True:
        return value
    status = jnp.where(valid, jnp.where(accurate, 0, Status.INACCURATE), Status.BAD_INPUT)
    return raise_at_run_time(status, value)


@jitted(static=2)
def _with_errors(
    average: Callable[..., Any], inexact: bool, scheme: Scheme, arguments: tuple, fields: tuple
) -> tuple[Any, Errors]:
    judge = judging_slopes(functools.partial(_errors, average, inexact))
    value = average(scheme, *arguments)
    return value, judge((scheme, arguments, fields, jax.lax.stop_gradient(value)))


def _errors(
    average: Callable[..., Any], inexact: bool, given: tuple, watch: Watch | None
) -> Errors:
    scheme, arguments, (activations, covariances), known = given
    variance = jnp.max(jnp.stack([jnp.max(x) for x in covariances]))
    value = ravel_pytree(known if watch is None else average(scheme, *arguments))[0]

    def estimate(size_of: Callable[[Array], Scalar]) -> Errors:
        def gap_to(finer: Scheme) -> Scalar:
            return size_of(ravel_pytree(average(finer, *arguments))[0] - value)

        return estimate_errors(scheme, gap_to if inexact else None, gap_to, variance, False)

    errors = estimate(lambda gap: jnp.abs(gap).max())
    if watch is not None:
        size = jnp.abs(watch.tangent(value)).max() + LEAST_SLOPE
        of_slope = estimate(lambda gap: jnp.abs(watch.tangent(gap)).max() / size)
        if inexact:
            variances = [variance] * len(activations)
            of_slope = with_detail_errors(of_slope, activations, variances, scheme, watch, size)
        errors = errors.joined(of_slope)
    return Errors(*(jnp.asarray(x, value.dtype) for x in jax.lax.stop_gradient(errors)))
