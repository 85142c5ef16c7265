"""Sweeping the widths and the seed, which set the teacher's overlaps and the start together."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxscm._core.errors import warn
from jaxscm._core.inputs import as_count, unknown
from jaxscm.model import MAX_UNITS, Scenario, State
from jaxscm.model.state import drawn_start
from jaxscm.sweeps.columns import KEPT, Column, as_column
from jaxscm.sweeps.grid import Axes, find_structures, require_known_keys

MAX_STARTS = 100_000  # Each is built on its own, which takes about a millisecond.
_KEYS = "K", "M", "seed", "dim", "norm", "overlap"
Keys = dict[str, tuple[str, Any]]  # The dimension and the values of each.


def add_starts(
    axes: Axes, keys: Keys, build: Callable[[dict[str, Any]], tuple[Any, State]]
) -> None:
    """`build` gives T and the start from one value of each key. `axes` must hold all other keys."""
    dims = tuple(dim for dim in axes.sizes if dim in {dim for dim, _ in keys.values()})
    if (count := math.prod(axes.sizes[dim] for dim in dims)) > MAX_STARTS:
        raise ValueError(f"The sweep has {count:,} starts, past the limit of {MAX_STARTS:,}.")
    _require_few_structures(axes, keys)
    built = []
    for index in itertools.product(*(range(axes.sizes[dim]) for dim in dims)):
        chosen = {key: values[index[dims.index(dim)]] for key, (dim, values) in keys.items()}
        built.append(build({key: x for key, x in chosen.items() if x is not KEPT}))
    axes.values["start"] = dims, [start for _, start in built]
    axes.values["T"] = dims, [T for T, _ in built]
    for key, (dim, values) in keys.items():
        if dim != "point" and ((simple := all(map(np.isscalar, values))) or key == dim):
            axes.coordinates[key] = (dim,), np.array(values) if simple else np.arange(len(values))


def _require_few_structures(axes: Axes, keys: Keys) -> None:
    """Before any start is drawn, since each new shape of one compiles."""
    columns = []
    for key in keys.keys() & {"K", "M", "T"}:
        dim, values = keys[key]
        widths = [_width(key, x) for x in values]
        kinds = np.unique(widths, return_inverse=True)[1]
        columns.append(Column(key, (dim,), [], kinds, 0 * kinds, None))
    if any(np.ptp(column.kinds) for column in columns):
        columns += [as_column(key, *given) for key, given in axes.values.items()]
        find_structures(axes.sizes, columns)


def _width(key: str, value: Any) -> int:
    """0 if it is left to another key."""
    if key == "T":
        return len(value) if isinstance(value, list | tuple) or np.ndim(value) else 0
    return 0 if value is KEPT or value is None else as_count(key, value, MAX_UNITS)


def with_drawn_starts(axes: Axes, scenario: Scenario, start: Any) -> State:
    """Replaces any keys such as "K" in `axes`, and returns the start of the first point."""
    swept = [key for key in _KEYS if key in axes.values]
    if not swept and not isinstance(start, Mapping | None):
        return start
    if "start" in axes.values and swept:
        raise ValueError(f"{swept[0]} and start are both swept, and each sets the start; keep one.")
    settings = _settings(start, swept)

    def build(chosen: dict[str, Any]) -> tuple[Any, State]:
        given = settings | chosen
        T = given.pop("T", scenario.T)
        T = _widened(
            scenario.replace(T=T, teacher_v=None, teacher_bias=None).T, given.pop("M", None)
        )
        drawn = drawn_start(T, **given)
        if not isinstance(start, State):
            return T, drawn
        bias = None if start.bias is None else _same(start.bias, len(drawn.Q))
        return T, State(drawn.Q, drawn.R, drawn.v, start.alpha, bias, start.extra)

    if not swept:
        return build({})[1]
    taken = {key: axes.values.pop(key) for key in ("T", *swept) if key in axes.values}
    keys = {key: (dims[0], values) for key, (dims, values) in taken.items()}
    first = build({key: values[0] for key, (_, values) in keys.items() if values[0] is not KEPT})[1]
    require_known_keys(axes.values, scenario, first)
    add_starts(axes, keys, build)
    return axes.values["start"][1][0]


def _settings(start: object, swept: list[str]) -> dict[str, Any]:
    if isinstance(start, State):
        warn(
            f"Sweeping {swept[0]} draws random starts, which replace the given Q and R; give None "
            'as the start, or its settings, such as {"dim": 1000, "norm": 0.5}.',
            UserWarning,
        )
        return {"K": len(start.Q), "v": _same(start.v, None)}
    if not isinstance(start, Mapping | None):
        raise ValueError(f"The start must be a jaxscm.State or a dict, got {type(start).__name__}.")
    for key in (settings := dict(start or {})).keys() - {*_KEYS, "v"} | settings.keys() & {"M"}:
        raise unknown("setting of the start", key, [*(x for x in _KEYS if x != "M"), "v"])
    return settings


def _same(values: Any, count: int | None) -> Any:
    """Equal numbers serve any width."""
    if np.ptp(values):
        return values
    return values[0] if count is None else np.full(count, values[0])


def _widened(T: Any, M: object) -> Any:
    if M is None or (width := as_count("M", M, MAX_UNITS)) == len(T):
        return T
    for norms in (np.ones, lambda count: np.arange(1.0, count + 1)):
        if np.array_equal(T, T[0, 0] * np.diag(norms(len(T)))):
            return float(T[0, 0]) * np.diag(norms(width))
    raise ValueError("To sweep M, T must be isotropic or graded; for any other, sweep T itself.")
