"""The names and dimensions of a result's arrays, the same for a curve, a simulation and a sweep.

They follow from the fields of `State` and `Scenario`. Each entry of a state's `extra` is a variable
of its own, such as `extra_activity`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jaxtyping import Array

from jaxscm.model import EVOLVING, Scenario, State, declared
from jaxscm.model.fields import Dims, axes_of
from jaxscm.results.fluctuations import Fluctuations
from jaxscm.results.result import Result

FIELDS = declared(Scenario) | declared(State)
UNIT_DIMS = {dim for field in FIELDS.values() for dim in field.dims}
# One number for each curve, where its kind of result has it.
_NUMBERS = "status", "steps", "truncation_error", "until"


class LabelledArray(NamedTuple):
    dims: Dims
    values: Array


def dims_of(path: str, ndim: int) -> Dims:
    """Of the array that a key or a path names, such as "T", "start.R" or "eta.values"."""
    field = FIELDS.get(path.removeprefix("start."))
    return field.dims[:ndim] if field and len(field.dims) >= ndim else axes_of(path, ndim)


def arrays_of(
    owner: State | Result, leading: Dims = (), prefix: str = ""
) -> dict[str, LabelledArray]:
    """What a state holds, or a result at each of its times. `leading` names any further axes."""

    def named() -> Iterator[tuple[str, Array]]:
        state = owner if isinstance(owner, State) else owner.final
        for name in declared(State) if owner is state else EVOLVING:
            if getattr(state, name) is None:
                continue
            if isinstance(value := getattr(owner, name), dict):
                yield from ((f"{name}_{key}", x) for key, x in value.items())
            else:
                yield name, value

    return {
        prefix + name: LabelledArray((*leading, *dims_of(name, x.ndim - len(leading))), x)
        for name, x in named()
    }


def over_time(result: Result, batch: Dims = ()) -> dict[str, LabelledArray]:
    leading = *batch, "alpha"
    measures = {"eps_g": result.eps_g, "loss": result._loss}
    known = {name: LabelledArray(leading, x) for name, x in measures.items() if x is not None}
    return known | arrays_of(result, leading)


def deviations(result: Fluctuations) -> dict[str, LabelledArray]:
    """Of all that its curve has over time, but for the loss."""
    of_curve = over_time(result.curve)
    return {
        f"std_{name}": LabelledArray(of_curve[name].dims, values)
        for name, values in result.std._asdict().items()
        if name in of_curve
    }


def outcome(result: Result, batch: Dims = ()) -> dict[str, LabelledArray]:
    """How each run ended, and where."""
    numbers = {name: getattr(result, name, None) for name in _NUMBERS}
    known = {name: LabelledArray(batch, x) for name, x in numbers.items() if x is not None}
    return known | arrays_of(result.final, batch, "final_")


def problem(scenario: Scenario) -> dict[str, LabelledArray]:
    """The fields that are arrays. The others are stored as records."""
    arrays = {name: x for name, x in scenario._stored().items() if hasattr(x, "shape")}
    return {name: LabelledArray(dims_of(name, x.ndim), x) for name, x in arrays.items()}
