"""Naming the results in a plot."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxscm._core.inputs import show
from jaxscm.activations import Measured, Slope
from jaxscm.activations.named import NamedActivation
from jaxscm.curves.curve import Curve
from jaxscm.model.fields import Field
from jaxscm.results.fluctuations import Fluctuations
from jaxscm.results.layout import FIELDS
from jaxscm.results.result import Result, Simulation, require_single
from jaxscm.schedules.named import NamedSchedule

Drawn = Result | Fluctuations
Results = Drawn | Sequence[Drawn] | Mapping[Any, Drawn]
Labelled = list[tuple[str | None, Drawn]]

_LONGEST = 60
_UNLABELLED = "student", "T", "small_eta", "teacher_v"


def without_band(drawn: Drawn) -> Result:
    return drawn.curve if isinstance(drawn, Fluctuations) else drawn


def with_labels(results: Results) -> Labelled:
    """Results without labels are named after whatever differs between them."""
    if isinstance(results, Mapping):
        listed = list(results.values())
    elif isinstance(results, Curve | Fluctuations) and without_band(results).eps_g.ndim == 2:
        listed = [jax.tree.map(operator.itemgetter(n), results) for n in range(len(results.status))]
    else:
        listed = list(results) if isinstance(results, Sequence) else [results]
    if not listed:
        raise ValueError("There is nothing to plot; give at least one curve.")
    for result in listed:
        require_single(without_band(result))
    if isinstance(results, Mapping):
        return list(zip(map(str, results), listed, strict=True))
    if len(listed) == 1:
        return [(None, listed[0])]
    facts = zip(*map(_facts, listed), strict=True)
    differing = [row for row in facts if len(set(row) - {""}) > 1]
    return [
        (_wrapped([row[n] for row in differing if row[n]]) or f"curve {n + 1}", result)
        for n, result in enumerate(listed)
    ]


def _wrapped(facts: list[str]) -> str:
    return ",\n".join(", ".join(facts[n : n + 3]) for n in range(0, len(facts), 3))


def _facts(drawn: Drawn) -> list[str]:
    """An empty fact does not apply to this kind of result."""
    result = without_band(drawn)
    scenario, (K, M) = result.scenario, result.R.shape[-2:]
    problem = [
        function_label(scenario.student),
        *(_fact(*x) for x in scenario._items() if x[0] not in _UNLABELLED),
    ]
    problem[2:2] = f"$K = {K}$", f"$M = {M}$"
    if isinstance(result, Simulation):
        settings = result.settings
        trained = "SGD" if scenario.optimizer is None else "runs"
        how = f"{settings.inputs} inputs", f"space of {settings.space}"
        return [*problem, f"{trained} at $d = {settings.dim}$", "", "", *how]
    order = result.settings.order
    theory = r"small-$\eta$ theory" if scenario.small_eta else "theory"
    return [
        *problem,
        f"{theory} at $d = {drawn.dim:.0f}$" if isinstance(drawn, Fluctuations) else theory,
        "converged" if order is None else f"$N = {order}$",
        "" if result.method is None else type(result.method).__name__,
        "",
        "",
    ]


def _fact(name: str, field: Field, value: object) -> str:
    if value is None or isinstance(value, dict):
        return plain_text(", ".join(map(repr, value.values()))) if value else f"no {name}"
    if isinstance(value, tuple):
        each = (function_label(x) if callable(x) else show(x) for x in value)
        return f"${field.symbol}$ = [{', '.join(each)}]"
    if field.kind == "flag":
        return name if value else f"not {name}"
    if field.kind in ("inputs", "loss", "optimizer"):
        text = repr(value)
        return plain_text(text if len(text) <= 2 * _LONGEST else type(value).__name__)
    if not callable(value):
        return f"${field.symbol} = {show(value)}$"
    owner = f"${field.symbol}$" if field.symbol else name
    return function_label(value) if name == "eta" else f"{owner} {function_label(value)}"


def function_label(function: Any) -> str:
    is_named = isinstance(function, NamedActivation | NamedSchedule | Slope)
    if is_named and not isinstance(function, Measured):
        return text if len(text := repr(function)) <= _LONGEST else function.name
    return plain_text(function.name)


def plain_text(name: str) -> str:
    """Matplotlib would read $ as a formula, and hide a label that begins with _."""
    return name.replace("$", r"\$").lstrip("_")


def parameter_label(path: str, index: tuple[int, ...] = ()) -> str:
    """Units count from 1, as in the other plots. Other entries keep their Python index."""
    units = "_{" + ",".join(str(n + 1) for n in index) + "}" if index else ""
    if (field := FIELDS.get(path.removeprefix("start."))) and field.symbol:
        return f"${field.symbol}{units}{'(0)' if '.' in path else ''}$"
    if path in ("K", "M"):
        return f"${path}$"
    return f"{path}{list(index)}" if index else path
