"""The result of `optimize`, and its form in a file.

Parameters may be any pytree, and a file holds no code. So dicts, lists, tuples and the built-in
activations and schedules come back as they were, and any other class as a dict of its numbers.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.lazy import xarray
from jaxscm._core.modules import path_text
from jaxscm._core.settings import with_default_settings
from jaxscm.results.dataset import Function, holds_code
from jaxscm.results.records import from_record, to_record
from jaxscm.results.stamp import descriptions, stamped

FORMAT = "jaxscm.optimization"
_NUMBERS: dict[str, Callable[[Any], Any]] = {
    "loss": float,
    "gradient_norm": float,
    "converged": bool,
    "refined_loss": float,
    "gain_survives": bool,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Optimization:
    """What `optimize` found.

    Attributes:
        params, loss: the best parameters that were met, and their loss.
        losses: the loss at the start and after each step.
        history: the parameters at the same points, with a leading axis on each trained leaf.
        rejected: how many trial points were refused, by the name of their `Status`, or as
            "NOT_FINITE" for a loss or a gradient that is NaN or infinite.
        gradient_norm, converged: the gradient's length at `params`, and whether that is nil.
        refined_loss: the loss of `params` once more, from solves that are finer in every way.
        gain_survives: whether those solves keep at least half of the gain over the start.
    """

    params: Any
    loss: float
    losses: Float[Array, " steps+1"]
    history: Any
    rejected: dict[str, int]
    gradient_norm: float
    converged: bool
    refined_loss: float
    gain_survives: bool

    @with_default_settings
    def __repr__(self) -> str:
        facts = [
            f"loss {self.losses[0]:.6g} → {self.loss:.6g} in {len(self.losses) - 1} steps",
            "converged" if self.converged else "not converged",
            f"gradient_norm={self.gradient_norm:.2g}",
        ]
        if not self.gain_survives:
            facts.append(f"but {self.refined_loss:.6g} with finer solves")
        if self.rejected:
            facts.append(f"{sum(self.rejected.values())} trials rejected")
        return f"Optimization({', '.join(facts)}, params={self.params!r})"


def to_dataset(result: Optimization) -> "xarray.Dataset":
    variables: dict[str, Any] = {"losses": (("step",), np.asarray(result.losses))}
    variables |= {name: ((), float(getattr(result, name))) for name in _NUMBERS}

    def stored(best: Array, history: Array) -> dict[str, Any]:
        number = sum(name.startswith("params_") for name in variables)
        dims = tuple(f"params_{number}_axis_{axis}" for axis in range(np.ndim(best)))
        variables[f"params_{number}"] = dims, np.asarray(best)
        variables[f"history_{number}"] = ("step", *dims), np.asarray(history)
        return {"trained": number}

    tree = _outline(result.params, result.history, stored)
    return stamped(
        FORMAT, variables, {"optimization": {"params": tree, "rejected": result.rejected}}
    )


def _outline(best: Any, history: Any, stored: Callable[[Array, Array], dict]) -> dict[str, Any]:
    def each(bests: Any, histories: Any) -> list[dict[str, Any]]:
        return [_outline(*both, stored) for both in zip(bests, histories, strict=True)]

    if eqx.is_inexact_array(best):
        return stored(best, history)
    if type(best) in (list, tuple):
        return {type(best).__name__: each(best, history)}
    if type(best) is dict:
        keys = [key if isinstance(key, int | str) else str(key) for key in best]
        return {"keys": keys, "values": each(best.values(), map(history.get, best))}
    if best is None or jax.tree_util.all_leaves([best]):
        return {"fixed": to_record(best, (0, 1))}
    paths, leaves = zip(*jax.tree.leaves_with_path(best) or [((), None)], strict=True)
    values = each(leaves, jax.tree.leaves(history) or [None])
    if isinstance(best, Function) and not holds_code(best):
        return {"function": to_record(best, (0, 1)), "values": values}
    return {"keys": [*map(path_text, paths)], "values": values}


def from_dataset(dataset: "xarray.Dataset") -> Optimization:
    described = descriptions(dataset)["optimization"]

    def rebuilt(outline: dict[str, Any], prefix: str) -> Any:
        def each(key: str) -> list[Any]:
            return [rebuilt(part, prefix) for part in outline[key]]

        match outline:
            case {"trained": number}:
                return jnp.asarray(dataset[f"{prefix}_{number}"].values)
            case {"list": _}:
                return each("list")
            case {"tuple": _}:
                return tuple(each("tuple"))
            case {"keys": keys}:
                return dict(zip(keys, each("values"), strict=True))
            case {"function": record}:
                leaves, structure = jax.tree.flatten(from_record(record))
                return jax.tree.unflatten(structure, each("values")[: len(leaves)])
        return outline["fixed"]

    return Optimization(
        params=rebuilt(described["params"], "params"),
        history=rebuilt(described["params"], "history"),
        losses=jnp.asarray(dataset["losses"].values),
        rejected=described["rejected"],
        **{name: kind(dataset[name]) for name, kind in _NUMBERS.items()},
    )


def as_rows(result: Optimization) -> Iterator[list[Any]]:
    """For a CSV export: the loss and each trained number, by step."""
    columns = {"loss": np.asarray(result.losses)}
    for path, leaf in jax.tree.leaves_with_path(eqx.filter(result.history, eqx.is_inexact_array)):
        for index in np.ndindex(leaf.shape[1:]):
            name = f"params{jax.tree_util.keystr(path)}{list(index) or ''}"
            columns[name] = np.asarray(leaf)[:, *index]
    yield ["step", *columns]
    for step, row in enumerate(zip(*columns.values(), strict=True)):
        yield [step, *map(float, row)]
