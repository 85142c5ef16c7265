"""Curves, simulations and sweeps in the one form in which they are drawn."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxscm._core.errors import Status
from jaxscm._core.inputs import unknown
from jaxscm._core.lazy import xarray
from jaxscm.plot.labels import Drawn, parameter_label, plain_text, with_labels, without_band
from jaxscm.results.fluctuations import Fluctuations
from jaxscm.results.layout import FIELDS
from jaxscm.results.result import Simulation, rounding_floor

_MOST_CURVES, _MOST_PANELS = 2000, 24


class Prediction(NamedTuple):
    """Of the scatter about a curve."""

    std: np.ndarray
    status: Status  # The worst at any time.


class Trace(NamedTuple):
    """One quantity against α, with the runs first."""

    label: str | None
    alpha: np.ndarray
    values: np.ndarray
    status: np.ndarray
    floor: float  # Of ε_g.
    is_simulated: bool = False
    predicted: Prediction | None = None

    def summary(self) -> tuple[np.ndarray, ...]:
        """A line and the edges of any band. They end with the first run, as the rest is unfair."""
        values = self.values
        if self.predicted is not None:
            return values[0], values[0] - self.predicted.std, values[0] + self.predicted.std
        if len(values) == 1:
            return (values[0],)
        if not self.is_simulated:  # Seeds leave a plateau at their own times, which a mean blurs.
            return np.median(values, axis=0), values.min(axis=0), values.max(axis=0)
        mean, spread = values.mean(axis=0), values.std(axis=0, ddof=1)
        return mean, mean - spread, mean + spread

    def outcomes(self) -> Iterator[tuple[np.ndarray, Status]]:
        """Each run with its status, and then the part of a curve that has a band."""
        yield from zip(self.values, map(Status, self.status.tolist()), strict=True)
        if self.predicted is not None:
            yield self.values[0] + 0 * self.predicted.std, self.predicted.status


class Panel(NamedTuple):
    title: str
    traces: list[Trace]
    hue: str = ""  # What the traces' labels are values of.

    def has_bars(self, trace: Trace) -> bool:
        """A band of the runs would hide one that is predicted."""
        return trace.is_simulated and any(x.predicted is not None for x in self.traces)


class Split(NamedTuple):
    """The dimensions of a sweep that become colours, panels and a band."""

    hue: str | None = None
    col: str | None = None
    band: str | None = None


def as_panels(curves: Any, name: str, split: Split) -> list[Panel]:
    if hasattr(curves, "data_vars"):
        return _of_sweep(curves, name, split)
    if any(split):
        raise ValueError("hue, col and band name the dimensions of a sweep; give its Dataset.")
    return [Panel("", [_of_result(label, result, name) for label, result in with_labels(curves)])]


def _of_result(label: str | None, drawn: Drawn, name: str) -> Trace:
    result = without_band(drawn)
    values, simulated = np.asarray(getattr(result, name)), isinstance(result, Simulation)
    arrays = (
        np.asarray(result.alpha),
        values if simulated else values[None],
        np.ravel(result.status),
    )
    predicted = _prediction(drawn, name) if isinstance(drawn, Fluctuations) else None
    return Trace(label, *arrays, rounding_floor(result), simulated, predicted)


def _prediction(band: Fluctuations, name: str) -> Prediction:
    if name == "loss" and band.curve._loss is not None:
        raise ValueError("fluctuations has no band for this loss; plot its .curve, or simulate.")
    std = getattr(band.std, "eps_g" if name == "loss" else name)
    return Prediction(np.asarray(std), Status(int(band.status.max())))


def _of_sweep(table: "xarray.Dataset", name: str, split: Split) -> list[Panel]:
    if name == "loss" and "mean_loss" in table:
        name = "mean_loss"
    if name not in table or "status" not in table or "alpha" not in table[name].dims:
        raise ValueError(f"This Dataset has no {name} along alpha; let the sweep `keep` it.")
    hue, col, _ = _dimensions(table, split)
    own = "alpha", *(FIELDS[name].dims if name in FIELDS else ())
    if not {*own} <= {*table[name].dims}:
        raise ValueError("This Dataset lacks some units; select units from the result instead.")
    if table["status"].size > _MOST_CURVES or (col and table[col].size > _MOST_PANELS):
        raise ValueError(
            f"A figure takes {_MOST_CURVES:,} curves in {_MOST_PANELS} panels; choose among them "
            "with table.sel or table.isel."
        )
    units = table.sizes.get("i", 2) + table.sizes.get("n", 2)
    floor = units**2 * float(np.finfo(table[name].dtype).eps) / 2

    def trace(label: str | None, part: "xarray.Dataset") -> Trace:
        values = part[name].transpose(..., *own).values
        values = values.reshape(-1, *values.shape[-len(own) :])
        return Trace(label, part["alpha"].values, values, part["status"].values.ravel(), floor)

    return [
        Panel(
            f"{parameter_label(col)} = {title}" if col else "",
            [trace(*each) for each in _along(part, hue)],
            parameter_label(hue) if hue else "",
        )
        for title, part in _along(table, col)
    ]


def _dimensions(table: "xarray.Dataset", given: Split) -> Split:
    """By default the seeds make a band, the first other dimension colours and the next panels."""
    sizes = table["status"].sizes
    known = [str(k) for k, x in table.coords.items() if x.ndim == 1 and x.dims[0] in sizes]
    for name in filter(None, given):
        if name not in known:
            raise unknown("dimension", name, known)
    taken = [table[name].dims[0] for name in given if name]
    free = [str(dim) for dim, size in sizes.items() if size > 1 and dim not in taken]
    band = given.band or ("seed" if "seed" in free else None)
    free = [dim for dim in free if dim != band]
    hue, col = (name or (free.pop(0) if free else None) for name in given[:2])
    if free or len({*taken}) < len(taken):
        raise ValueError(
            f"hue, col and band take a dimension each, and this sweep has {dict(sizes)}; choose "
            "among the others with table.sel or table.isel."
        )
    return Split(hue, col, band)


def _tells_apart(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "OU" and len({*labels}) == len(labels)


def _along(table: "xarray.Dataset", name: str | None) -> list[tuple[str | None, "xarray.Dataset"]]:
    if name is None:
        return [(None, table)]
    # Keys that vary together, such as student and teacher, are named by the first that has labels.
    beside = (x for x in table.coords.values() if x.dims == (name,) and x.name != name)
    values = next((x for x in beside if _tells_apart(x.values)), table[name]).values
    labels = (f"{x:.4g}" if isinstance(x, float) else plain_text(f"{x}") for x in values)
    return [(label, table.isel({table[name].dims[0]: n})) for n, label in enumerate(labels)]


# How a run that is not to be trusted is named and coloured, in every plot.
FLAWS = {
    Status.INACCURATE: ("inaccurate", "#ffd92f"),
    Status.DIVERGED: ("diverged", "#c44e52"),
    Status.MAX_STEPS: ("out of steps", "#dd8452"),
    Status.NUMERICAL_FAILURE: ("numerical failure", "#8172b3"),
    Status.BAD_INPUT: ("bad input", "#8c8c8c"),
    Status.PENDING: ("pending", "#e5e5e5"),
    Status.TOO_SCATTERED: ("band ends", "#ffffff"),
}


def flaw_marker(status: Status) -> dict[str, Any]:
    """It has a dark edge and a bright face, so it shows on any background."""
    marker = {Status.INACCURATE: "^", Status.TOO_SCATTERED: "d"}.get(status, "X")
    name, colour = FLAWS[status]
    look = {"linestyle": "", "markersize": 8, "markeredgecolor": "k", "clip_on": False, "zorder": 5}
    return look | {"marker": marker, "color": colour, "label": name}
