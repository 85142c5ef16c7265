"""An average at one point, refined until a finer scheme agrees, or else flagged."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._differentiation import error_unless_zero
from jaxscm._errors import AccuracyWarning, warn
from jaxscm._inputs import Verdict, concrete
from jaxscm._precision import by_precision
from jaxscm.averages import accuracy
from jaxscm.averages.methods import Scheme
from jaxscm.averages.refinement import Request, Shortfall, refine


def checked_average(
    average: Callable[..., Any],
    arguments: tuple[Any, ...],
    request: Request,
    largest: float | None,
    valid: Verdict,
) -> Any:
    """`average(scheme, *arguments)`. `largest` is the largest variance, or None if it is traced."""
    activations, promised = request.activations, request.promise
    exact = request.order is None and accuracy.is_exact(activations)
    # Refining one average of a pair is cheap, so aim well below the promise.
    pair_promise = min(promised, accuracy.promised_accuracy(activations[0], activations[-1]))
    aim = pair_promise * by_precision(float64=1e-3, float32=1e-1)

    def attempt(scheme: Scheme) -> tuple[tuple[Any, Array], Shortfall | None]:
        value, errors = _with_errors(average, scheme, exact, arguments)
        if (seen := concrete(errors)) is None:
            return (value, errors), None
        pairs, eta_term = map(float, seen)
        lacks = None if pairs <= aim else pairs
        excess = None if eta_term <= promised else eta_term / promised
        return (value, errors), Shortfall(lacks, excess, largest)

    (value, errors), used = refine(attempt, request, largest)
    if (seen := concrete(errors)) is None:
        if not exact or used.scheme().with_finer_eta_term() is not None:
            message = (
                "The average has lost accuracy: declare any kinks, or raise `resolution` or the "
                "order of `method`."
            )
            value = error_unless_zero(valid & ~(errors.max() <= promised), ["", message], value)
    elif not seen.max() <= promised:
        at_fault = used.method if seen[1] > seen[0] else None
        cause = accuracy.likely_cause(activations, largest or np.nan, at_fault)
        warn(f"The average may be off by {seen.max():.1e}. {cause}", AccuracyWarning)
    return _unless_invalid(value, valid)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _with_errors(
    average: Callable[..., Any], scheme: Scheme, exact: bool, arguments: tuple[Any, ...]
) -> tuple[Any, Float[Array, " 2"]]:
    """The errors are those of the pairs' averages and of the η² term."""
    value = average(scheme, *arguments)

    def gap_to(finer: Scheme | None) -> Array:
        if finer is None:
            return jnp.zeros(())
        ours, other = (
            jax.lax.stop_gradient(value),
            average(finer, *jax.lax.stop_gradient(arguments)),
        )
        gaps = jax.tree.map(lambda x, y: jnp.abs(x - y).max(), ours, other)
        return accuracy.SAFETY * jnp.max(jnp.array(jax.tree.leaves(gaps)))

    checks = None if exact else scheme.finer(), scheme.with_finer_eta_term()
    return value, jnp.stack([gap_to(finer) for finer in checks])


def _unless_invalid(value: Any, valid: Verdict) -> Any:
    if valid is True:
        return value
    message = "Bad input: NaN, a negative rate or variance, or overlaps that no real vectors have."
    return error_unless_zero(~jnp.asarray(valid), ["", message], value)
