"""The results of `jaxscm.equilibrium`, and their Datasets."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxscm._core.errors import Status
from jaxscm._core.inputs import all_concrete, show
from jaxscm._core.lazy import xarray
from jaxscm._core.modules import parameters
from jaxscm._core.precision import Scalar
from jaxscm._core.settings import with_default_settings
from jaxscm.model import Scenario, State, unchecked_state
from jaxscm.results.layout import dims_of
from jaxscm.results.records import to_record
from jaxscm.results.stamp import header
from jaxscm.results.sweep_table import STATUS_FLAGS

FORMAT = "jaxscm.equilibrium"


class Transitions(eqx.Module):
    """Values of α. One that is never reached is infinite, and all are NaN if the search failed.

    Attributes:
        spinodal: a specialised minimum first exists.
        critical: it becomes the lowest.
        unstable: the symmetric state stops being a minimum.
        first_order: whether the lowest state jumps. If not, the three coincide.
        status: a `Status` code.
        K: the width of both networks.
    """

    spinodal: Scalar
    critical: Scalar
    unstable: Scalar
    first_order: Bool[Array, ""]
    status: Int[Array, ""]
    K: float = eqx.field(static=True)

    @property
    @with_default_settings
    def exists(self) -> Bool[Array, ""]:
        """Whether the units specialise at any α."""
        return jnp.isfinite(self.critical)

    @with_default_settings
    def __repr__(self) -> str:
        if all_concrete(self) is None or np.ndim(self.status):
            return f"Transitions(K={self.K:g}, traced or batched)"
        if self.status > Status.INACCURATE:
            told = "the search failed"
        elif self.spinodal == math.inf:
            told = "no transition: the units never specialise"
        else:
            names = "spinodal", "critical", "unstable", "first_order"
            told = ", ".join(f"{name}={show(getattr(self, name))}" for name in names)
        return f"Transitions(K={self.K:g}, {told})"


class Minimum(eqx.Module):
    """A local minimum of the free energy. Its numbers are NaN if the search failed.

    Attributes:
        Q, R, v: the overlaps and the second layer.
        alpha: βP/d.
        eps_g, free_energy: of the whole network.
        status: a `Status` code.
    """

    Q: Float[Array, "K K"]
    R: Float[Array, "K M"]
    v: Float[Array, " K"]
    alpha: Scalar
    eps_g: Scalar
    free_energy: Scalar
    status: Int[Array, ""]

    @property
    @with_default_settings
    def state(self) -> State:
        """As a start for another search, or for `solve`."""
        return unchecked_state(self.Q, self.R, self.v, jnp.zeros_like(self.alpha))

    def __repr__(self) -> str:
        names = "alpha", "eps_g", "free_energy", "R"
        return f"Minimum({', '.join(f'{name}={show(getattr(self, name))}' for name in names)})"


Equilibrium = Transitions | Minimum
_KINDS: dict[str, Any] = {"transitions": Transitions, "minimum": Minimum}


def is_equilibrium(value: Any) -> bool:
    return hasattr(value, "data_vars") and value.attrs.get("format") == FORMAT


def as_dataset(
    kind: str, variables: Mapping[str, Any], scenario: Scenario | None, coordinates: Any = None
) -> "xarray.Dataset":
    attributes = header(FORMAT) | {"kind": kind}
    if scenario is not None:
        problem = {
            name: getattr(scenario, name) for name in ("student", "teacher", "T", "teacher_v")
        }
        attributes["scenario"] = json.dumps(to_record(problem, (0, 1)))
    dataset = xarray.Dataset(variables, coordinates, attributes)
    if "status" in dataset:
        dataset["status"].attrs.update(STATUS_FLAGS)
    return dataset


def variables_of(point: Equilibrium) -> dict[str, Any]:
    if all_concrete(point) is None or np.ndim(point.status):
        raise ValueError("This result is traced or batched; give one that a plain call returned.")
    arrays = {name: np.asarray(x) for name, x in parameters(point).items()}
    return {name: (dims_of(name, x.ndim), x) for name, x in arrays.items()}


def of_point(point: Equilibrium) -> "xarray.Dataset":
    return as_dataset(type(point).__name__.lower(), variables_of(point), None)


def restored(dataset: "xarray.Dataset") -> "Equilibrium | xarray.Dataset":
    if (kind := _KINDS.get(str(dataset.attrs.get("kind")))) is None:
        return dataset
    names = (field.name for field in dataclasses.fields(kind))
    return kind(
        **{x: float(dataset[x]) if x == "K" else jnp.asarray(dataset[x].values) for x in names}
    )
