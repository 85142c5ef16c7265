"""`branches`: every site-symmetric state at each α, with its stability."""

import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.compiling import Jitted
from jaxscm._core.errors import SolveError
from jaxscm._core.inputs import Numbers, as_floats
from jaxscm._core.lazy import xarray
from jaxscm._core.precision import Scalar, epsilon
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import may_be_slow
from jaxscm.equilibrium import following
from jaxscm.equilibrium.ansatz import Ansatz, Site
from jaxscm.equilibrium.critical import searched
from jaxscm.equilibrium.following import Path, pick
from jaxscm.equilibrium.hessian import is_minimum
from jaxscm.model import Scenario
from jaxscm.model.validation import require_plain_call
from jaxscm.results.equilibrium import as_dataset, variables_of

MAX_ALPHAS = 10_000
_ALWAYS = "symmetric", "specialized", "antispecialized"
_specialized_path = Jitted(following.specialized_path)


@may_be_slow
@with_default_settings
def branches(
    scenario: Scenario, alpha: Numbers, K: float | None = None, *, resolution: int | None = None
) -> "xarray.Dataset":
    """The stationary site-symmetric states at each α. A branch is NaN where it does not exist.

    The other arguments are those of `transitions`. It cannot be traced.

    Returns:
        Over `branch` and `alpha`: `R`, `S`, `C`, `eps_g` and `free_energy`, the last two also
        `_per_unit`. `stable` marks a minimum among all states, and `lowest` the best of those.
        The branches are "symmetric", "specialized" with R > S and "antispecialized" with R < S.
        Past a fold, a branch turns back as "barrier" or "antispecialized barrier". The numbers of
        `transitions` stand beside them.

    Example:
        ```python
        import numpy as np

        import jaxscm as scm

        scenario = scm.Scenario("erf", "erf", scm.isotropic_teacher(5))
        table = scm.equilibrium.branches(scenario, np.linspace(0, 80, 161))
        print(table.eps_g.sel(alpha=50).to_series())
        scm.plot.equilibrium(table)
        ```
    """
    require_plain_call("branches", scenario, alpha, remedy="differentiate transitions or minimize")
    alpha = np.atleast_1d(as_floats("alpha", alpha, None, most=MAX_ALPHAS))
    if alpha.ndim > 1 or not alpha.size or alpha.min() < 0:
        raise ValueError("alpha must be a list of numbers that are 0 or more.")
    ansatz, found, points = searched(scenario, K, resolution, throw=True)
    if alpha.max() * ansatz.scale > (most := min(1e7, 1e-3 / epsilon())):
        raise ValueError(f"alpha is past the limit of {most / ansatz.scale:.1e} for this pair.")
    # At α = 0 the student is blind, which a tiny α shows to rounding.
    betas = 1 / np.maximum(alpha, epsilon() / float(ansatz.scale))
    rows = {"symmetric": _in_blocks(_symmetric, ansatz, found.symmetric, betas)}
    other = _specialized_path(ansatz, found.symmetric, jnp.asarray(-1.0))
    for side, path in (("", found.specialized), ("antispecialized", other)):
        for name, sites in _named(side, _monotonic_parts(ansatz, path)):
            rows[name] = _along(ansatz, sites, betas)
    if np.isnan(rows["symmetric"]).any():
        raise SolveError("The search lost the symmetric branch; try equilibrium.minimize.")
    rows = dict.fromkeys(_ALWAYS, np.full_like(rows["symmetric"], np.nan)) | rows
    R, S, C, error, entropy, stable = np.moveaxis(np.stack([*rows.values()]), -1, 0)
    free, offset = alpha * error - entropy, float(ansatz.kernels.offset)
    best = np.min(free, axis=0, where=stable > 0, initial=np.inf)
    lowest = (stable > 0) & (free <= best + epsilon() ** 0.8 * (1 + alpha))
    with np.errstate(invalid="ignore"):  # The totals of an infinite network.
        error = error + (offset * (points.K - 1) if offset > epsilon() ** 0.7 else 0)
        per_unit = {"eps_g": error, "free_energy": np.where(alpha > 0, alpha * error, 0) - entropy}
        values = {"R": R, "S": S, "C": C} | {name: points.K * x for name, x in per_unit.items()}
    values |= {f"{name}_per_unit": x for name, x in per_unit.items()}
    values |= {"stable": stable > 0, "lowest": lowest}
    variables = {name: (("branch", "alpha"), x) for name, x in values.items()} | variables_of(
        points
    )
    return as_dataset("branches", variables, scenario, {"branch": [*rows], "alpha": alpha})


def _monotonic_parts(ansatz: Ansatz, path: Path) -> list[Site]:
    """The stretches between folds, from Δ = 0 outwards. Each may end where α has passed ∞."""
    sites, rises, exist = jax.device_get(path)
    rising, parts = np.append(rises[1], rises[1:]) > 0, list[list[Site]]()
    for n, (inner, outer) in enumerate(
        itertools.pairwise(pick(sites, n) for n in range(len(exist)))
    ):
        if not (exist[n : n + 2].any() and math.isfinite(inner.beta + outer.beta)):
            continue
        if not parts or parts[-1][-1] is not inner:
            parts.append([inner])
        if rising[n] != rising[n + 1] and exist[n : n + 2].all():
            parts[-1].append(turn := jax.device_get(following.fold(ansatz, inner, outer)))
            parts.append([turn])
        parts[-1].append(outer)
    return [jax.tree.map(lambda *x: np.stack(x), *part) for part in parts]


def _named(side: str, parts: list[Site]) -> Iterator[tuple[str, Site]]:
    """A part on which α grows with |Δ| is a branch. Any further ones are numbered inwards."""
    counts = dict[str, int]()
    for sites in reversed(parts):
        name = (
            side or "specialized" if sites.beta[-1] < sites.beta[0] else f"{side} barrier".strip()
        )
        counts[name] = counts.get(name, 0) + 1
        yield name if counts[name] == 1 else f"{name} {counts[name]}", sites


def _along(ansatz: Ansatz, sites: Site, betas: np.ndarray) -> np.ndarray:
    sites = pick(sites, np.argsort(sites.beta))
    inside = (sites.beta[0] < betas) & (betas <= sites.beta[-1])
    above = np.searchsorted(sites.beta, betas[inside])
    rows = np.full((len(betas), 6), np.nan)
    if inside.any():
        cells = betas[inside], pick(sites, above - 1), pick(sites, above)
        rows[inside] = _in_blocks(_specialized, ansatz, None, cells)
    return rows


def _in_blocks(function: Jitted, ansatz: Ansatz, shared: object, items: object) -> np.ndarray:
    """Blocks of one size share a program."""
    count, items = len(jax.tree.leaves(items)[0]), jax.tree.map(np.asarray, items)
    blocks = np.minimum(np.arange(-(-count // 8) * 8), count - 1).reshape(-1, 8)
    found = (function(ansatz, shared, jax.tree.map(lambda x, n=n: x[n], items)) for n in blocks)
    return np.concatenate([*found])[:count]


@Jitted
def _symmetric(ansatz: Ansatz, path: Site, betas: Float[Array, " n"]) -> Float[Array, "n 6"]:
    return jax.lax.map(lambda x: _described(ansatz, following.symmetric_at(ansatz, path, x)), betas)


@Jitted
def _specialized(ansatz: Ansatz, _: None, cells: tuple[Array, Site, Site]) -> Float[Array, "n 6"]:
    def within(cell: tuple[Scalar, Site, Site]) -> Float[Array, " 6"]:
        site = following.bisected(ansatz, cell[1], cell[2], lambda x: x.beta >= cell[0])
        return jnp.where(ansatz.exists(site), _described(ansatz, site), jnp.nan)

    return jax.lax.map(within, cells)


def _described(ansatz: Ansatz, site: Site) -> Float[Array, " 6"]:
    """R, S, C, the error and the entropy per unit, and whether it is stable."""
    overlaps = ansatz.overlaps(site.sums, site.delta)[:3]
    return jnp.stack(
        [*overlaps, ansatz.error(site), ansatz.entropy(site), is_minimum(ansatz, site)]
    )
