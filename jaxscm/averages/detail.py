"""How fine the detail is that a parameter adds to an activation.

At c = 0, tanh(x) + c sin(8x) is just tanh, so a grid that suits tanh gives the right values. It
mistakes the sine for a slower wave, though, and then gives a wrong slope by c. A narrow bump can
even lie between the nodes of a grid and of a finer one. So the change of g′ is sampled far more
finely than any average does, and split into waves. Frequencies are in radians per σ of the field.
"""

import math
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.fft import dct
from jaxtyping import Array, ArrayLike, Float

from jaxscm._core.inputs import all_concrete, is_traced
from jaxscm._core.precision import Scalar
from jaxscm._core.tangents import LEAST_SLOPE, Watch, probe
from jaxscm.activations.base import AbstractActivation, Activations
from jaxscm.activations.table import ActivationTable
from jaxscm.averages.grids import Mesh, normal_density
from jaxscm.averages.methods import Scheme
from jaxscm.averages.quartic.by_planes import SeriesI4

Waves = Float[Array, "*functions frequencies"]  # The amplitude at each whole frequency.

_FREQUENCIES = 512
_MOST_DETAIL = 406  # The last rung below that.
_MOST_DETAIL_AT_KINKS = 128  # There every evaluation of the rates may sample a plane.
_REACH = 7
_NODES = np.cos(np.pi * (np.arange(_REACH * _FREQUENCIES) + 0.5) / (_REACH * _FREQUENCIES))
_KNOT_FREQUENCY = 4.7  # A spline's waves are 1e-4 of their largest at this over its spacing.
_GROWTH = 1.5  # Of the variance over a run, as a guess.
_USUAL_VARIANCE = 2


def first_detail(activations: Activations, variance: float | None, promise: float) -> int:
    """The frequency to resolve, as far as that is known before a run."""
    std = math.sqrt(max(variance or _USUAL_VARIANCE, 1))
    found = [_KNOT_FREQUENCY * std / g._detail for g in activations]
    for g in filter(is_traced, activations):
        if (known := all_concrete(g)) is not None:  # So it is traced for its slope alone.
            with jax.ensure_compile_time_eval():
                change = _waves_along(known, _direction(g, known), std * _GROWTH**0.5)
            found.append(float(_highest(np.asarray(change), promise)))
    return max(rung_for(activations, frequency) for frequency in found)


def rung_for(activations: Activations, frequency: float) -> int:
    """One of a few values, since each is a compilation. Zero if none would be enough."""
    most = _MOST_DETAIL_AT_KINKS if any(len(g.kinks) for g in activations) else _MOST_DETAIL
    if not 1 <= frequency <= most:
        return 0
    return min(math.ceil(2 ** (math.ceil(6 * math.log2(frequency) - 0.5) / 6)), most)


def _direction(g: AbstractActivation, known: AbstractActivation) -> AbstractActivation:
    def is_moving(leaf: object, value: np.ndarray) -> np.ndarray:
        return np.full(value.shape, is_traced(leaf), value.dtype)

    mask, unravel = ravel_pytree(jax.tree.map(is_moving, g, known))
    return unravel(mask * probe(len(mask)))


@jax.jit
def _waves_along(g: AbstractActivation, direction: AbstractActivation, std: Scalar) -> Waves:
    z, widths = _points(g, std)
    moving, fixed = eqx.partition(g, eqx.is_inexact_array)

    def slope(moving: AbstractActivation) -> Array:
        return eqx.combine(moving, fixed)._value_and_slope(std * z)[1]

    change = jax.jvp(slope, [moving], [eqx.filter(direction, eqx.is_inexact_array)])[1]
    return _waves(jnp.nan_to_num(change), z, widths)


def _points(g: AbstractActivation, std: Scalar) -> tuple[Float[Array, "pieces nodes"], Array]:
    """Chebyshev's nodes on each piece between the kinks, and the pieces' half widths."""
    kinks = jnp.clip(jnp.sort(jnp.asarray(g.kinks)) / std, -_REACH, _REACH)
    edges = jnp.pad(kinks, 1, constant_values=(-_REACH, _REACH))
    widths = jnp.diff(edges)[:, None] / 2
    return jax.lax.stop_gradient((edges[:-1, None] + widths * (1 + _NODES), widths))


def _waves(samples: Float[Array, "*functions pieces nodes"], z: Array, widths: Array) -> Waves:
    """A wave of frequency k takes the degrees up to k times the half width."""
    sizes = jnp.abs(dct(samples * normal_density(z))) * widths * (math.pi / 2 / len(_NODES))
    # Gauss–Legendre gives all pieces the same nodes, so there only the degree counts.
    degrees = _REACH if len(z) == 1 else 4
    sizes = sizes.max(axis=-2)[..., : degrees * _FREQUENCIES]
    return sizes.reshape(*sizes.shape[:-1], -1, degrees).max(axis=-1)


def _highest(change: Waves | np.ndarray, promise: ArrayLike) -> Scalar:
    """The frequency beyond which no wave matters, even to a slope that is nearly zero."""
    return ((change > promise * LEAST_SLOPE) * np.arange(1, _FREQUENCIES + 1)).max()


def may_add_detail(activations: Activations) -> bool:
    def has_parameters(g: AbstractActivation) -> bool:
        formulas = jax.tree.leaves(g, lambda x: isinstance(x, ActivationTable))
        return any(map(eqx.is_inexact_array, formulas))

    return any(map(has_parameters, activations))


def errors_from_detail(
    activations: Activations, variances: list[Scalar], scheme: Scheme, watch: Watch
) -> tuple[Scalar, Scalar, Scalar]:
    """Errors in the slope of the rates: from the grids, and from the order of the η² term.

    The third result is the frequency that the grids should resolve.
    """
    changes, partners = jnp.stack([*_all_waves(activations, variances, watch)]).max(axis=0)
    k = np.arange(_FREQUENCIES)
    if any(len(g.kinks) for g in activations):
        partners = jnp.maximum(partners, partners[0] / (1 + k) ** 2)

    def aliased(mesh: Mesh, band: float) -> Scalar:
        """A grid takes a wave near its own frequency for a slow one, which a partner then meets."""
        distance = np.abs(math.floor(mesh.frequency) - k) * (k < mesh.frequency)
        return jnp.max(changes * partners[distance] * (distance <= band))

    # For the pairs, this need only find what a second grid would miss too.
    in_grids = aliased(scheme.mesh, band=3)
    in_order = jnp.zeros(())
    if isinstance(term := scheme.eta_term, SeriesI4):
        band = math.sqrt(term.order) + 2
        in_grids = jnp.maximum(in_grids, aliased(term.mesh(*activations), band))
        # The terms that the series has computed say nothing of waves far past its last degree.
        in_order = jnp.max(changes * partners * (k > band + 1))
    return in_grids, in_order, _highest(changes, scheme.promise)


def _all_waves(activations: Activations, variances: list[Scalar], watch: Watch) -> Iterator[Waves]:
    """For each activation: those of the change in g′, and those of the squares that it meets."""
    for g, variance in zip(activations, variances, strict=True):
        std = jnp.sqrt(jax.lax.stop_gradient(variance) + 1e-30)
        z, widths = _points(g, std)
        value, slope = g._value_and_slope(std * z)
        squares = jnp.nan_to_num(jax.lax.stop_gradient(value * value + slope * slope))
        yield _waves(jnp.stack([watch.tangent(slope), squares]), z, widths)
