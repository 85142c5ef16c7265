"""What a command prints, saves and draws. A figure opens no window, and harms no existing file."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import jaxscm
from jaxscm._core.inputs import show
from jaxscm.plot.labels import Drawn
from jaxscm.results.atomic import replacing
from jaxscm.results.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".pdf", ".svg", ".eps", ".jpg", ".jpeg")


def scenario_line(result: Result) -> str:
    (K, M), scenario = result.R.shape[-2:], result.scenario
    eta = show(scenario.eta)
    teacher = "labelled clusters" if scenario._inputs._is_labelled else repr(scenario.teacher)
    line = f"{scenario.student!r} (K = {K}) learns {teacher} (M = {M}), eta = {eta}"
    if scenario.classify or type(scenario.loss) is not jaxscm.losses.squared:
        line += f", {scenario.loss!r} loss"
    return line if scenario.optimizer is None else f"{line}, {scenario.optimizer!r}"


def measures(result: Result) -> list[str]:
    return ["eps_g"] if result.scenario._rule().is_plain else ["eps_g", "loss"]


def first_and_last(result: Result, eps_g: np.ndarray, spread: np.ndarray | None = None) -> str:
    def at(n: int) -> str:
        value = f"{eps_g[n]:.6g}" if spread is None else f"{eps_g[n]:.4g} +- {spread[n]:.2g}"
        return f"{value} at alpha = {float(result.alpha[n]):g}"

    reached = np.flatnonzero(np.isfinite(eps_g))
    shown = dict.fromkeys(map(at, (*reached[:1], *reached[-1:])))
    return ", ".join(shown) or "no output time was reached"


def print_lines(lines: dict[str, str]) -> None:
    for label, text in lines.items():
        print(f"{label:10}{text}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, with its columns lined up."""
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    for row in table:
        print(f"| {' | '.join(map(str.ljust, row, widths))} |")


def save(path: Path | None, result: Any) -> None:
    if path is not None:
        jaxscm.save(path, result)
        print_lines({"saved": str(path)})


def draw(path: Path | None, results: list[Drawn]) -> None:
    if path is not None:
        figure, axes = panels(3)
        jaxscm.plot.overview(results, ax=axes)
        write(figure, path)
        print_lines({"drew": str(path)})


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"Cannot draw to {path}; end its name in one of {', '.join(_FORMATS)}.")


def panels(count: int, rows: int = 1) -> tuple["Figure", Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1.4 + 3.2 * count, 3.4 * rows), layout="constrained")
    return figure, figure.subplots(rows, count)


def write(figure: "Figure", path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, dpi=160)
