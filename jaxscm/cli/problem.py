"""From the settings of a run to the arguments of `solve`."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxscm._core.errors import warn
from jaxscm._core.inputs import as_count, as_floats, called_with, unknown
from jaxscm._core.text import parsed, split_call
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.fitting import from_table
from jaxscm.cli.config import FIELDS, SECTIONS, Config
from jaxscm.inputs.clusters import Clusters
from jaxscm.inputs.spectrum import Spectrum
from jaxscm.model import MAX_UNITS, Scenario, State
from jaxscm.model.state import drawn_start, graded_teacher, isotropic_teacher
from jaxscm.model.validation import MAX_TIMES
from jaxscm.results.files import load
from jaxscm.schedules.base import AbstractSchedule
from jaxscm.schedules.named import BY_NAME

_TEACHERS = {"isotropic": isotropic_teacher, "graded": graded_teacher}
_TABLE = re.compile(r"(.+\.(?:csv|tsv|txt|dat))(?::\s*(\w+))?", re.I)
# Two ways to say the same thing. A run may use only one of them.
_RIVALS = [
    ({"Q", "R"}, {"seed", "overlap", "dim", "norm"}),
    ({"overlap"}, {"dim", "norm"}),
    ({"alpha"}, {"alpha_max", "points"}),
]


class Problem(NamedTuple):
    scenario: Scenario
    start: State
    alpha: Any
    options: dict[str, Any]


def rivals(keys: Config) -> set[str]:
    """The other ways of saying what these keys say."""
    found = {"M"} if isinstance(keys.get("T"), list) else set()
    for one, other in [*_RIVALS, ({"until"}, {"target"})]:
        found |= other if one & keys.keys() else set()
        found |= one if other & keys.keys() else set()
    return found | {"K"} if "Q" in keys else found


def override(config: Config, flags: Config) -> Config:
    """A flag or a swept value replaces its own key, and with a warning any rival of that."""
    dropped = config.keys() & rivals(flags) - flags.keys()
    for key in sorted(flags):
        lost = sorted(dropped & rivals({key: flags[key]}))
        if lost:
            names = " and ".join(lost)
            warn(f"{key} replaces the file's {names}, since a run cannot have both.", UserWarning)
    return {key: value for key, value in config.items() if key not in dropped} | flags


def build(config: Config) -> Problem:
    for one, other in _RIVALS:
        these = one & config.keys()
        those = other & config.keys()
        if these and those:
            raise ValueError(f"{min(these)} and {min(those)} contradict each other; keep one.")
    for key in config.keys() & {"K", "M"}:
        as_count(key, config[key], MAX_UNITS)
    scenario = scenario_of(config)
    options = _pick(config, *SECTIONS["solve"])
    alpha, end, points = (options.pop(key, None) for key in ("alpha", "alpha_max", "points"))
    if alpha is None:
        end = as_floats("alpha_max", 100 if end is None else end, 0)
        if end <= 0:
            raise ValueError(f"alpha_max must be above 0, got {end:g}.")
        points = as_count("points", 401 if points is None else points, MAX_TIMES, 2)
        alpha = np.linspace(0, end, points)
    return Problem(scenario, start_of(config, scenario), alpha, options)


def _pick(config: Config, *keys: str) -> Config:
    return {key: config[key] for key in keys if key in config}


def scenario_of(config: Config) -> Scenario:
    if "student" not in config:
        raise ValueError("No student is given; use --student, a TOML file or --example.")
    arguments = _pick(config, *SECTIONS["scenario"])
    M = arguments.pop("M", None)
    T = arguments.pop("T", "isotropic")
    if isinstance(T, str):
        teacher = _TEACHERS.get(T.strip().lower())
        if teacher is None:
            raise unknown("kind of T", T, _TEACHERS)
        width = as_floats("R", config["R"], 2).shape[1] if "R" in config else config.get("K", 2)
        T = teacher(width if M is None else M)
    arguments = {key: from_text(key, value) for key, value in arguments.items()}
    scenario = Scenario(T=T, **{"teacher": arguments["student"]} | arguments)
    if M not in (None, len(scenario.T)):
        raise ValueError(f"M is {M!r} but T has {len(scenario.T)} rows; leave M out or change T.")
    return scenario


def from_text(key: str, value: object) -> Any:
    """A saved activation or schedule from its path, and a rate or a schedule from its text."""
    kind = FIELDS[key].kind if key in FIELDS else None
    if kind == "activation" and (table := table_arguments(value)) is not None:
        return called_with(_from_file, table)
    if kind == "inputs":
        return _inputs(value)
    if kind == "optimizer" and isinstance(value, dict):  # Its time may be a schedule.
        return {k: _rate(k, x) if k.lower() == "time" else x for k, x in value.items()}
    if kind == "rate":
        return _rate(key, value)
    if kind == "activation" and _is_saved(value):
        return _saved(key, str(value), AbstractActivation, "an activation")
    return value


def _rate(key: str, value: object) -> Any:
    if isinstance(value, list):
        return [_rate(key, x) for x in value]
    if not isinstance(value, str):
        return value
    if _is_saved(value):
        return _saved(key, value, AbstractSchedule, "a schedule")
    try:
        return _rate(key, json.loads(value)) if value.lstrip().startswith("[") else float(value)
    except ValueError:
        like = "a number, or 'power_law(eta0=0.5, alpha0=100, tau=20)'"
        return _called(value, "schedule", BY_NAME, f"{key} from {value[:60]!r}; write {like}")


def _is_saved(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(".nc")


def _saved(key: str, path: str, wanted: type, described: str) -> Any:
    loaded = load(path.strip())
    if not isinstance(loaded, wanted):
        raise ValueError(f"{path} does not hold {described}; give {key} a file that does.")
    return loaded


def table_arguments(value: object) -> dict[str, Any] | None:
    """From "device.csv", from "device.csv:linear", or from a TOML table."""
    if isinstance(value, str) and (found := _TABLE.fullmatch(value.strip())):
        return {"table": found[1], "tails": found[2] or "flat"}
    return value if isinstance(value, dict) else None


def _from_file(
    table: str, tails: str = "flat", smoothing: Any = None, columns: Any = None, name: Any = None
) -> AbstractActivation:
    return from_table(str(table), tails=tails, smoothing=smoothing, columns=columns, name=name)


_from_file.__name__ = "a measured activation"


def _inputs(value: object) -> Any:
    """From a list of eigenvalues, a table of arguments, or the text of a call."""
    if not isinstance(value, str):
        return Spectrum(value) if isinstance(value, list) else value
    like = "'spectrum(eigenvalues=[3, 0.5])', 'power_law(exponent=1.5, modes=1000)' or "
    like += "'clusters(centers=[[1], [-1]])', or for `jaxscm simulate` also gaussian or binary"
    text = f"spectrum(eigenvalues={value})" if value.lstrip().startswith("[") else value
    makers = {"spectrum": Spectrum, "power_law": Spectrum.power_law, "clusters": Clusters}
    return _called(text, "kind of inputs", makers, f"inputs from {value[:60]!r}; write {like}")


def _called(text: str, kind: str, makers: Mapping[str, Any], unreadable: str) -> Any:
    """Each of these makers needs arguments, so a bare word is more likely a mistyped number."""
    if split_call(text).arguments is None:
        raise ValueError(f"Cannot read {unreadable}.")
    return parsed(kind, text, makers)


def start_of(config: Config, scenario: Scenario) -> State:
    if "Q" in config and "R" in config:
        start = State(config["Q"], config["R"])
        if len(start.Q) != config.get("K", len(start.Q)):
            raise ValueError(
                f"K is {config['K']!r} but Q has {len(start.Q)} rows; leave K out, or give a seed "
                "to draw a random start."
            )
    elif "Q" in config or "R" in config:
        raise ValueError("Only one of Q and R is given; give both, or neither for a random start.")
    else:
        # A random start follows the simulation, unless it has settings of its own.
        shared = ["seed"] if "overlap" in config else ["seed", "dim"]
        settings = {key: config[f"simulate.{key}"] for key in shared if f"simulate.{key}" in config}
        settings |= _pick(config, "K", "seed", "dim", "norm", "overlap")
        start = drawn_start(scenario.T, **settings)
    given = _pick(config, *(name for name in SECTIONS["start"] if name in FIELDS))
    if np.isscalar(given.get("v")):
        given["v"] = [given["v"]] * len(start.Q)
    return State(**{"Q": start.Q, "R": start.R} | given)
