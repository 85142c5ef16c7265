"""Solving (σ − J) x = r for the Jacobian J of a network with bands, at a cost linear in the bands.

The state is a head, which holds the summed overlaps and all else, and the overlaps y_c of each
band. A band's rates depend on its own y_c, through a small block D_c, and on the head, through U_c.
So x_c = (σ − D_c)⁻¹ (r_c + U_c x_head), which leaves a system as small as the head: its Schur
complement. It serves only to converge iterations and to estimate errors, so it has no derivative.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from jaxscm._core.linalg import inverses
from jaxscm._core.precision import FULL, Scalar
from jaxscm.model.system import Rows, Slow, System

_MOST_WORK = 3e9  # Bands × m³, as for 100 bands and K = M = 12.


def is_worth_solving(system: System, y: Rows) -> bool:
    m = len(y) * (len(y) + len(system.scenario.T))
    return 0 < system.band_count * m**3 <= _MOST_WORK


class Resolvent(NamedTuple):
    """For several shifts σ. A band has m numbers, and the head has n; the first m are its sums."""

    shifts: Inexact[Array, " shifts"]
    blocks: Inexact[Array, "m m shifts bands"]  # (σ − D_c)⁻¹
    coupling: Inexact[Array, "m n shifts bands"]  # (σ − D_c)⁻¹ U_c
    head: Inexact[Array, "n n shifts"]  # The inverse of the Schur complement.

    @staticmethod
    @jax.jit
    def at(system: System, t: Scalar, y: Rows, slow: Slow | None, shifts: Array) -> "Resolvent":
        system, t, y, slow, shifts = jax.lax.stop_gradient((system, t, y, slow, shifts))
        head, bands = _split(system, y)
        m, n = len(bands), len(head)

        def rates(head: Array, bands: Array) -> tuple[Array, Array]:
            parts = _columns(len(y), head, bands)
            return _split(system, system.rates_by_part(t, *parts, y, slow))

        def by_head(change: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda x: rates(x, bands), [head], [change])[1]

        def by_bands(change: Array) -> Array:
            """No band sees another, so one change in all of them gives a column of each block."""
            same = jnp.broadcast_to(change[:, None], bands.shape)
            return jax.jvp(lambda x: rates(head, x)[1], [bands], [same])[1]

        H, U = jax.vmap(by_head, out_axes=1)(jnp.eye(n))
        D = jax.vmap(by_bands, out_axes=1)(jnp.eye(m))
        blocks = inverses(jnp.eye(m)[..., None, None] * shifts[:, None] - D[:, :, None])
        coupling = _product(blocks, U[:, :, None])
        # The sums' rates are the sums of the bands' rates, so their rows need no D_c.
        rows = jnp.concatenate([shifts * coupling.sum(axis=-1), H[m:, :, None] + 0 * shifts])
        return Resolvent(shifts, blocks, coupling, inverses(jnp.eye(n)[..., None] * shifts - rows))

    def solve(self, system: System, r: Inexact[Array, "shifts K columns"]) -> Array:
        K, m = r.shape[1], len(self.blocks)
        head, bands = jax.vmap(lambda x: _split(system, x), out_axes=1)(r)
        alone = _product(self.blocks, bands[:, None])[:, 0]
        sums = self.shifts * alone.sum(axis=-1) - bands.sum(axis=-1)
        head = _product(self.head, jnp.concatenate([head[:m] + sums, head[m:]])[:, None])
        bands = alone + _product(self.coupling, head[..., None])[:, 0]
        return jax.vmap(lambda *x: jnp.hstack(_columns(K, *x)), 1)(head[:, 0], bands)


def _split(system: System, y: Array) -> tuple[Array, Array]:
    """The head as a vector, and the bands as an array with the bands last."""
    columns = system.head_columns(y)
    bands = y[:, columns:].reshape(len(y), -1, system.band_count).swapaxes(0, 1)
    return y[:, :columns].T.ravel(), bands.reshape(-1, system.band_count)


def _columns(K: int, head: Array, bands: Array) -> tuple[Array, Array]:
    """The inverse of `_split`."""
    by_unit = bands.reshape(-1, K, bands.shape[-1]).swapaxes(0, 1)
    return head.reshape(-1, K).T, by_unit.reshape(K, -1)


def _product(a: Inexact[Array, "i j ..."], b: Inexact[Array, "j k ..."]) -> Array:
    if len(b) > 16:
        return jnp.einsum("ij...,jk...->ik...", a, b, precision=FULL)
    return jnp.sum(a[:, :, None] * b, axis=1)
