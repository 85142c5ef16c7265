"""A result or a function as a labelled `xarray.Dataset`, which is also what a stored file holds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscm._core.errors import Status
from jaxscm._core.inputs import is_traced
from jaxscm._core.lazy import xarray
from jaxscm._core.lifting import Lifted
from jaxscm._core.modules import assemble
from jaxscm._core.settings import with_default_settings
from jaxscm.activations.base import AbstractActivation
from jaxscm.averages import as_method, to_text
from jaxscm.curves.curve import Curve
from jaxscm.curves.options import Options
from jaxscm.model import Scenario, State, declared
from jaxscm.model.state import OF_OPTIMIZER
from jaxscm.results import layout
from jaxscm.results.fluctuations import Fluctuations
from jaxscm.results.records import StoredActivation, from_record, to_record
from jaxscm.results.result import Result, Simulation, SimulationSettings, require_single
from jaxscm.results.stamp import descriptions, stamped
from jaxscm.schedules.base import AbstractSchedule
from jaxscm.schedules.named import NamedSchedule

_FORMATS: dict[str, type[Result]] = {"jaxscm.curve": Curve, "jaxscm.simulation": Simulation}
_FLUCTUATIONS = "jaxscm.fluctuations"
# The records that have an attribute of their own. The attribute `scenario` holds all others.
_ATTRIBUTES = {x: x for x in ("student", "teacher", "small_eta")} | {"eta": "schedule"}
Function = AbstractActivation | AbstractSchedule


@with_default_settings
def to_dataset(result: Result | Fluctuations | Function) -> "xarray.Dataset":
    """A curve, its fluctuations, a simulation, an activation or a schedule, as a file holds it."""
    if isinstance(result, Function):
        return _of_function(result)
    if isinstance(result, Fluctuations):
        variables = _variables(result.curve) | _variables_of_scatter(result)
        return stamped(_FLUCTUATIONS, variables, _described(result.curve))
    variables = _variables(result)
    name = next(name for name, kind in _FORMATS.items() if isinstance(result, kind))
    return stamped(name, variables, _described(result))


def _variables(result: Result) -> dict[str, Any]:
    require_single(result)
    if np.any(result.status == Status.BAD_INPUT):
        raise ValueError("This curve has status BAD_INPUT and holds no result; fix the input.")
    batch = ("run",) if isinstance(result, Simulation) else ()
    of_starts = batch if result.start.alpha.ndim else ()
    arrays: dict[str, Any] = layout.over_time(result, batch) | layout.outcome(result, batch)
    arrays |= layout.problem(result.scenario) | layout.arrays_of(result.start, of_starts, "start_")
    arrays["alpha"] = ("alpha",), result.alpha
    if isinstance(result, Simulation):
        arrays["key"] = ("word",), result.key
    return _in_numpy(arrays)


def _variables_of_scatter(result: Fluctuations) -> dict[str, Any]:
    arrays: dict[str, Any] = {
        "covariance": (("alpha", "entry", "other_entry"), result.covariance),
        "entry": (("entry",), result.names),
        "other_entry": (("other_entry",), result.names),
        "scatter_status": (("alpha",), result.status),
        "dim": ((), result.dim),
    }
    return _in_numpy(layout.deviations(result) | arrays)


def _in_numpy(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: (dims, np.asarray(x)) for name, (dims, x) in arrays.items()}


def _described(result: Result) -> dict[str, Any]:
    span = (float(result.start.alpha.min()), float(result.alpha[-1]))
    settings = dataclasses.asdict(result.settings)
    if settings.get("space") == SimulationSettings.space:  # A default is left out, as for a field.
        del settings["space"]
    if isinstance(result, Curve) and result.method is not None:
        settings["method"] = to_text(result.method)
    described: dict[str, Any] = {"settings": settings}
    for name, value in result.scenario._stored().items():
        if value is not None and not hasattr(value, "shape"):
            home = described if name in _ATTRIBUTES else described.setdefault("scenario", {})
            home[_ATTRIBUTES.get(name, name)] = to_record(value, span)
    return described


def from_dataset(dataset: "xarray.Dataset") -> Result | Fluctuations | Function:
    """Raises `ValueError`, whose message continues a sentence that begins with the file's name."""
    name = dataset.attrs["format"]
    if name in ("jaxscm.activation", "jaxscm.schedule"):
        return from_record(descriptions(dataset)[name.removeprefix("jaxscm.")])
    if name == _FLUCTUATIONS:
        return _as_fluctuations(dataset)
    if name not in _FORMATS:
        raise ValueError(f"holds a {name}, which this jaxscm does not know; upgrade jaxscm.")
    return _as_result(_FORMATS[name], dataset)


def _as_fluctuations(dataset: "xarray.Dataset") -> Fluctuations:
    stored = {"covariance": "covariance", "status": "scatter_status", "dim": "dim"}
    own = {field: jnp.asarray(dataset[name].values) for field, name in stored.items()}
    derived = ["entry", "other_entry", *(x for x in dataset if str(x).startswith("std_"))]
    curve = _as_result(Curve, dataset.drop_vars([*stored.values(), *derived]))
    return assemble(Fluctuations, curve=curve, **own)


def _as_result(kind: type[Result], dataset: "xarray.Dataset") -> Result:
    described = descriptions(dataset)
    unread = {str(name): jnp.asarray(x.values) for name, x in dataset.variables.items()}

    def read(owner: type, prefix: str = "") -> dict[str, Any]:
        """A field that the file lacks is left to its default."""
        names = [field.name for field in dataclasses.fields(owner)]
        found = {name: unread.pop(prefix + name) for name in names if prefix + name in unread}
        own = [name for name in unread if name.startswith(f"{prefix}extra_")]
        extra = {name.removeprefix(f"{prefix}extra_"): unread.pop(name) for name in own}
        return found | {"extra": extra} if "extra" in names else found

    arrays: dict[str, Any] = read(kind) | {"_loss": unread.pop("loss", None)}
    start = read(State, "start_")
    final = read(State, "final_")
    records = {name: described[key] for name, key in _ATTRIBUTES.items() if key in described}
    fields = read(Scenario) | from_record(records | described.get("scenario", {}))
    for name in [*unread, *fields.keys() - declared(Scenario).keys()]:
        raise ValueError(f"holds {name}, which this jaxscm does not know; upgrade jaxscm.")
    options = described["settings"]
    if kind is Curve:
        method = as_method(options.get("method"))
        arrays = {"until": None, "settings": Options(**options | {"method": method})} | arrays
    else:
        arrays["settings"] = SimulationSettings(**options)
    first = jax.vmap(lambda x: State(**x))(start) if start["Q"].ndim > 2 else State(**start)
    arrays = {"bias": jnp.zeros_like(arrays["v"])} | arrays
    final = dict.fromkeys(["bias", *OF_OPTIMIZER]) | final
    return assemble(
        kind, **arrays, scenario=Scenario(**fields), start=first, final=first._with(**final)
    )


def table(function: Function) -> dict[str, np.ndarray]:
    """Two columns: the arguments and the values."""
    if is_traced(function):
        raise ValueError(f"This {function.name} is traced; return it from jit, vmap or grad first.")
    if isinstance(function, AbstractActivation):
        x = np.linspace(-8, 8, 801)
        return {"x": x, "g": np.asarray(function(x), float)}
    if not isinstance(function, NamedSchedule):
        raise ValueError(
            f"The schedule {function.name!r} is your own function, and files hold no code; save "
            "jaxscm.schedules.piecewise_linear(times, schedule(times)) instead."
        )
    alpha = np.linspace(0, function._horizon(), 801)
    return {"alpha": alpha, "eta": np.asarray(function(alpha), float)}


def _of_function(function: Function) -> "xarray.Dataset":
    if isinstance(function, AbstractActivation) and holds_code(function):
        raise ValueError(
            f"The activation {function.name!r} holds your own function, and files hold no code; "
            "save jaxscm.trainable.spline(g, knots=65) instead, or export a .csv."
        )
    (argument, points), (name, values) = table(function).items()
    variables = {argument: points, name: (argument, values)}
    # An optimiser bypasses the constructor's checks, and what fails them would not load.
    from_record(record := to_record(function, (0, points[-1])))
    kind = "activation" if isinstance(function, AbstractActivation) else "schedule"
    return stamped(f"jaxscm.{kind}", variables, {kind: record})


def holds_code(function: Function) -> bool:
    def is_code(part: object) -> bool:
        return isinstance(part, Lifted | StoredActivation)

    return any(map(is_code, jax.tree.leaves(function, is_code)))
