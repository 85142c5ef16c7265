"""`jaxscm reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxscm._inputs import unknown
from jaxscm.cli import citton2024, figures
from jaxscm.storage.atomic import writable

_FIGURES = {
    "citton2024-fig1": citton2024.figure_1,
    "citton2024-fig2": citton2024.figure_2,
    "citton2024-fig3": citton2024.figure_3,
}


def reproduce(
    names: Annotated[list[str] | None, Argument(help=f"Any of {', '.join(_FIGURES)}.")] = None,
    out: Annotated[Path, Option(help="The folder to draw into.")] = Path("figures"),
    suffix: Annotated[str, Option("--format", help="png, pdf or svg.")] = "png",
) -> None:
    """Draw the figures of Citton, Richert and Biehl (2024): all of them, unless some are named."""
    paths = {
        name.lower(): out / f"{name}.{suffix.lstrip('.')}".lower() for name in names or _FIGURES
    }
    for name, path in paths.items():
        if name not in _FIGURES:
            raise unknown("figure", name, _FIGURES)
        figures.check_format(path)
    out.mkdir(parents=True, exist_ok=True)
    for path in paths.values():
        writable(path)
    for name, path in paths.items():
        figures.write(_FIGURES[name](), path)
        print(f"drew {path}")
