"""Solving (σ − J) x = r for the Jacobian J of a network with bands, at a cost linear in the bands.

The state is a head, which holds the summed overlaps and all else, and the overlaps y_c of each
band. A band's rates depend on its own y_c, through a small block D_c, and on the head, through U_c.
So x_c = (σ − D_c)⁻¹ (r_c + U_c x_head), which leaves a system as small as the head: its Schur
complement.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from jaxscm._core.linalg import inverses
from jaxscm._core.precision import FULL
from jaxscm.flow.coordinates import Coordinates, Rows


class BandedResolvent(eqx.Module):
    """For several shifts σ. A band has m numbers, and the head has n; the first m are its sums."""

    coordinates: Coordinates = eqx.field(static=True)
    shifts: Inexact[Array, " shifts"]
    blocks: Inexact[Array, "m m shifts bands"]  # (σ − D_c)⁻¹
    coupling: Inexact[Array, "m n shifts bands"]  # (σ − D_c)⁻¹ U_c
    head: Inexact[Array, "n n shifts"]  # The inverse of the Schur complement.

    @classmethod
    def of(
        cls, rates: Callable[[Rows, Rows], Rows], coordinates: Coordinates, y: Rows, shifts: Array
    ) -> "BandedResolvent":
        """At y. `rates` takes the columns of the head, and those of the bands."""
        head, bands = coordinates.by_band(y)
        m = len(bands)
        n = len(head)

        def split_rates(head: Array, bands: Array) -> tuple[Array, Array]:
            return coordinates.by_band(rates(*coordinates.by_unit(head, bands)))

        def by_head(change: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda x: split_rates(x, bands), [head], [change])[1]

        def by_bands(change: Array) -> Array:
            """No band sees another, so one change in all of them gives a column of each block."""
            same = jnp.broadcast_to(change[:, None], bands.shape)
            return jax.jvp(lambda x: split_rates(head, x)[1], [bands], [same])[1]

        H, U = jax.vmap(by_head, out_axes=1)(jnp.eye(n))
        D = jax.vmap(by_bands, out_axes=1)(jnp.eye(m))
        blocks = inverses(jnp.eye(m)[..., None, None] * shifts[:, None] - D[:, :, None])
        coupling = _product(blocks, U[:, :, None])
        # The sums' rates are the sums of the bands' rates, so their rows need no D_c.
        rows = jnp.concatenate([shifts * coupling.sum(axis=-1), H[m:, :, None] + 0 * shifts])
        complement = jnp.eye(n)[..., None] * shifts - rows
        return cls(coordinates, shifts, blocks, coupling, inverses(complement))

    def solve(self, r: Inexact[Array, "shifts K columns"]) -> Inexact[Array, "shifts K columns"]:
        m = len(self.blocks)
        head, bands = jax.vmap(self.coordinates.by_band, out_axes=1)(r)
        alone = _product(self.blocks, bands[:, None])[:, 0]
        sums = self.shifts * alone.sum(axis=-1) - bands.sum(axis=-1)
        head = _product(self.head, jnp.concatenate([head[:m] + sums, head[m:]])[:, None])
        bands = alone + _product(self.coupling, head[..., None])[:, 0]
        columns = jax.vmap(self.coordinates.by_unit, in_axes=1)(head[:, 0], bands)
        return jnp.concatenate(columns, axis=-1)


def _product(a: Inexact[Array, "i j ..."], b: Inexact[Array, "j k ..."]) -> Array:
    if len(b) > 16:
        return jnp.einsum("ij...,jk...->ik...", a, b, precision=FULL)
    return jnp.sum(a[:, :, None] * b, axis=1)
