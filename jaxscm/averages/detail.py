"""How fine the detail is that a parameter adds to an activation.

At c = 0, tanh(x) + c sin(8x) is just tanh, so a grid that suits tanh gives the right values. It
mistakes the sine for a slower wave, though, and then gives a wrong slope by c. A narrow bump can
even lie between the nodes of a grid and of a finer one. So the change of g′ is sampled far more
finely than any average does, and split into waves. Frequencies are in radians per σ of the field.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.fft import dct
from jaxtyping import Array, Float

from jaxscm._core.inputs import all_concrete, is_traced
from jaxscm._core.precision import Scalar
from jaxscm._core.tangents import LEAST_SLOPE, SLOPE_MARGIN, Watch, probe
from jaxscm.activations.base import AbstractActivation, Activations
from jaxscm.activations.table import ActivationTable
from jaxscm.averages.accuracy import Errors
from jaxscm.averages.grids import Mesh, normal_density
from jaxscm.averages.methods import Scheme
from jaxscm.averages.quartic.by_planes import SeriesI4

_FREQUENCIES = 512
_RUNGS = 0, 12, 16, 20, 25, 32, 45, 64, 90, 128, 180, 256, 400  # Each is a compilation.
_MOST_AT_KINKS = 128  # There every evaluation of the rates may sample a plane.
_REACH = 7
_NODES = np.cos(np.pi * (np.arange(_REACH * _FREQUENCIES) + 0.5) / (_REACH * _FREQUENCIES))
_KNOT_FREQUENCY = 4.3  # A spline's waves are 1e-3 of their largest at this over its spacing.
_GROWTH = 1.5  # Of the variance over a run, as a guess.
_USUAL_VARIANCE = 2
_PILED_UP = 3  # The error of a slope over that of the rates, whose estimate is a bound.


class Waves(NamedTuple):
    """Amplitudes at each whole frequency: of the change in g′, and of the squares that it meets."""

    changes: Float[Any, " frequencies"]
    partners: Float[Any, " frequencies"]

    def aliased(self, activations: Activations, schemes: list[Scheme]) -> Float[Any, " schemes"]:
        """A grid takes a wave near its own frequency for a slow one, which a partner then meets."""

        def on(meshes: list[Mesh], band: float) -> Any:
            own = np.array([[math.floor(mesh.frequency)] for mesh in meshes])
            distances = np.maximum(own - np.arange(_FREQUENCIES), 0)
            return self.partners[distances] * (distances <= band)

        # For the pairs, this need only find what a second grid would miss too.
        weights = on([scheme.mesh for scheme in schemes], band=3)
        terms = [x.eta_term for x in schemes if isinstance(x.eta_term, SeriesI4)]
        if terms:
            weights += on([x.mesh(*activations) for x in terms], math.sqrt(terms[0].order) + 2)
        return _PILED_UP * (self.changes * weights).max(axis=1)

    def beyond_order(self, scheme: Scheme) -> Scalar | float:
        """The terms that the η² series has computed say nothing of waves far past its last."""
        if not isinstance(term := scheme.eta_term, SeriesI4):
            return 0.0
        return _PILED_UP * (self.changes * self.partners)[math.isqrt(term.order) + 4 :].max()

    def needed_detail(self, activations: Activations, scheme: Scheme, size: Any) -> Any:
        """The first rung that serves a slope of this size with room to spare, or 0 if none does."""
        is_kinked = any(len(g.kinks) for g in activations)
        rungs = np.array([x for x in _RUNGS if x <= _MOST_AT_KINKS or not is_kinked])
        errors = self.aliased(activations, [scheme.with_detail(int(x)) for x in rungs])
        serves = errors <= 0.1 * SLOPE_MARGIN * scheme.promise * size
        return (rungs * (np.arange(len(rungs)) == serves.argmax())).sum()


def first_detail(activations: Activations, variance: float | None, scheme: Scheme) -> int:
    """The frequency to resolve, as far as that is known before a run."""
    std = math.sqrt(max(variance or _USUAL_VARIANCE, 1))
    of_knots = _KNOT_FREQUENCY * std / min(g._detail for g in activations)
    detail = next((rung for rung in _RUNGS if rung >= of_knots), _RUNGS[-1])
    known = all_concrete(activations)
    if known is None or not is_traced(activations):
        return detail
    # Their values are known, so they are traced for their slopes alone.
    mask = [np.full(x.size, is_traced(x)) for x in jax.tree.leaves(activations)]
    direction = np.concatenate(mask) * probe(sum(map(len, mask)))
    with jax.ensure_compile_time_eval():
        waves = jax.device_get(_waves_along(known, direction, _GROWTH * std**2))
    return max(detail, int(waves.needed_detail(known, scheme, 10 * LEAST_SLOPE)))


@jax.jit
def _waves_along(activations: Activations, direction: Array, variance: Scalar) -> Waves:
    unravel = ravel_pytree(activations)[1]
    moving, fixed = eqx.partition(activations, eqx.is_inexact_array)
    changes = eqx.filter(unravel(direction), eqx.is_inexact_array)

    def samples(n: int, x: Array) -> tuple[Array, Array, Array]:
        def at(moving: Activations) -> tuple[Array, Array]:
            return eqx.combine(moving, fixed)[n]._value_and_slope(x)

        (value, slope), (_, change) = jax.jvp(at, [moving], [changes])
        return value, slope, jnp.nan_to_num(change)

    return _waves(activations, [variance] * len(activations), samples)


def with_detail_errors(
    errors: Errors,
    activations: Activations,
    variances: list[Scalar],
    scheme: Scheme,
    watch: Watch,
    size: Scalar,
) -> Errors:
    """Those of the slope that is watched, which has this `size`."""
    formulas = jax.tree.leaves(activations, lambda x: isinstance(x, ActivationTable))
    if not any(map(eqx.is_inexact_array, formulas)):
        return errors

    def samples(n: int, x: Array) -> tuple[Array, Array, Array]:
        value, slope = activations[n]._value_and_slope(x)
        return value, slope, watch.tangent(slope)

    waves = _waves(activations, variances, samples)
    return errors._replace(
        eta_term=jnp.maximum(errors.eta_term, waves.beyond_order(scheme) / size),
        aliasing=waves.aliased(activations, [scheme])[0] / size,
        detail=waves.needed_detail(activations, scheme, size),
    )


def _waves(activations: Activations, variances: list[Scalar], samples: Callable) -> Waves:
    """The largest over all activations. `samples` gives g, g′ and the change of g′."""
    found = []
    for n, (g, variance) in enumerate(zip(activations, variances, strict=True)):
        std = jnp.sqrt(jax.lax.stop_gradient(variance) + 1e-30)
        z, widths = _points(g, std)
        value, slope, change = jax.lax.stop_gradient(samples(n, std * z))
        squares = jnp.nan_to_num(value * value + slope * slope)
        found.append(_amplitudes(jnp.stack([change, squares]) * normal_density(z), widths))
    changes, partners = jnp.stack(found).max(axis=0)
    if any(len(g.kinks) for g in activations):  # The pieces do not show the kinks themselves.
        partners = jnp.maximum(partners, partners[0] / (1 + np.arange(_FREQUENCIES)) ** 2)
    return Waves(changes, partners)


def _points(g: AbstractActivation, std: Scalar) -> tuple[Float[Array, "pieces nodes"], Array]:
    """Chebyshev's nodes on each piece between the kinks, and the pieces' half widths."""
    kinks = jnp.clip(jnp.sort(jnp.asarray(g.kinks)) / std, -_REACH, _REACH)
    edges = jnp.pad(kinks, 1, constant_values=(-_REACH, _REACH))
    widths = jnp.diff(edges)[:, None] / 2
    return jax.lax.stop_gradient((edges[:-1, None] + widths * (1 + _NODES), widths))


def _amplitudes(samples: Float[Array, "n pieces nodes"], widths: Array) -> Float[Array, "n k"]:
    """A wave of frequency k takes the Chebyshev degrees up to k times the half width."""
    sizes = jnp.abs(dct(samples)) * widths * (math.pi / 2 / len(_NODES))
    # Gauss–Legendre gives all pieces the same nodes, so there only the degree counts.
    degrees = _REACH if len(widths) == 1 else 4
    sizes = sizes.max(axis=1)[:, : degrees * _FREQUENCIES]
    return sizes.reshape(len(sizes), _FREQUENCIES, degrees).max(axis=-1)
