"""The result of `fluctuations`."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxscm._core.differentiation import nan_unless
from jaxscm._core.errors import Status
from jaxscm._core.inputs import all_concrete
from jaxscm._core.settings import with_default_settings
from jaxscm.averages.quartic.base import symmetric_from_upper
from jaxscm.curves.curve import Curve


class Deviations(NamedTuple):
    """Standard deviations over runs, in the shapes of a curve's own arrays."""

    Q: Float[Array, "time K K"]
    R: Float[Array, "time K M"]
    v: Float[Array, "time K"]
    bias: Float[Array, "time K"]
    eps_g: Float[Array, " time"]


def entries(Q: Array, R: Array, v: Array, bias: Array, eps_g: Array) -> Float[Array, " n"]:
    """Those of one time, in the order of `Fluctuations.covariance`."""
    return jnp.hstack([Q[np.triu_indices(len(Q))], R.ravel(), v, bias, eps_g])


class Fluctuations(eqx.Module):
    """How real runs in the dimension `dim` scatter about a curve.

    Attributes:
        curve: the curve itself, as `solve` gives it.
        std: the standard deviations `Q`, `R`, `v`, `bias` and `eps_g` at each time.
        covariance: a matrix for each time, whose rows and columns are listed in `names`.
        names: Q_ik for i ≤ k, then R, v, the biases and ε_g, as in "R[0, 1]".
        status: a `Status` code for each time. From the first that is `TOO_SCATTERED` on, `std`
            and `covariance` hold NaN.
        dim: the input dimension d.
    """

    curve: Curve
    covariance: Float[Array, "time n n"]
    status: Int[Array, " time"]
    dim: Float[Array, ""]

    @property
    @with_default_settings
    def std(self) -> Deviations:
        K, M = self.curve.R.shape[-2:]
        variances = jnp.diagonal(self.covariance, axis1=-2, axis2=-1)
        # The root of zero would spoil the gradients of all other entries.
        is_positive = variances > 0
        roots = jnp.where(is_positive, jnp.sqrt(jnp.where(is_positive, variances, 1)), 0)
        roots = nan_unless(~jnp.isnan(variances), roots)
        ends = np.cumsum([K * (K + 1) // 2, K * M, K, K])
        Q, R, v, bias, eps_g = jnp.split(roots, ends, axis=-1)
        R = R.reshape(self.curve.R.shape)
        return Deviations(symmetric_from_upper(Q, K), R, v, bias, eps_g[..., 0])

    @property
    def names(self) -> list[str]:
        K, M = self.curve.R.shape[-2:]
        return [
            *(f"Q[{i}, {k}]" for i in range(K) for k in range(i, K)),
            *(f"R[{i}, {n}]" for i in range(K) for n in range(M)),
            *(f"{name}[{i}]" for name in ("v", "bias") for i in range(K)),
            "eps_g",
        ]

    def __repr__(self) -> str:
        known = all_concrete((self.curve.alpha, self.covariance, self.status, self.dim))
        if known is None or np.ndim(self.status) != 1:
            return f"Fluctuations(traced or batched, R of shape {np.shape(self.curve.R)})"
        alpha, covariance, status, dim = known
        scenario = self.curve.scenario
        K, M = self.curve.R.shape[1:]
        largest = np.sqrt(np.nanmax(covariance[:, -1, -1], initial=0))
        return (
            f"Fluctuations({scenario.student!r} learns {scenario.teacher!r}, K={K}, M={M}, "
            f"d={dim:.0f}, {len(alpha)} times from α={alpha[0]:g} to {alpha[-1]:g}, std of ε_g up "
            f"to {largest:.3g}, status={worst_status(alpha, status)})"
        )


def worst_status(alpha: np.ndarray, status: np.ndarray) -> str:
    """With the first time that has it."""
    first = int(status.argmax())
    name = Status(int(status[first])).name
    return f"{name} from α = {alpha[first]:g}" if status[first] else name
