"""The flags that describe a problem, which several commands share."""

import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxscm._core.filenames import real_path
from jaxscm.cli import config, output
from jaxscm.cli.problem import table_arguments
from jaxscm.model.fields import Field
from jaxscm.results.atomic import writable
from jaxscm.results.files import check_destination
from jaxscm.rules import losses

File = Annotated[Path | None, Argument(help="A TOML file of settings.")]
Example = Annotated[str | None, Option(help="A built-in example: see `jaxscm examples`.")]
Out = Annotated[Path | None, Option(help="Save the result as netCDF, or as .csv.")]
Plot = Annotated[Path | None, Option(help="Draw Q, R and ε_g to .png, .pdf or .svg.")]
Progress = Annotated[bool | None, Option(help="Show a progress bar.")]
Throw = Annotated[bool, Option(help="With --no-throw, keep a failed run's part.")]

Flags = dict[str, tuple[type, str]]

_HINTS = {
    "activation": "A name such as relu or swish:1.3, a saved one such as best.nc, or a table "
    "such as device.csv or device.csv:linear.",
    "rate": "A number, {:g} by default, or a schedule such as 'power_law(eta0=1, alpha0=50)'.",
    "array": "Write a list as [1,2], and a matrix as [[1,0],[0,2]].",
    "inputs": "Eigenvalues such as [3,0.5], 'spectrum(eigenvalues=[3,0.5], fractions=[1,4])', "
    "'power_law(exponent=1.5, modes=1000)' or 'clusters(centers=[[1],[-1]], labels=[1,-1])'.",
    "loss": f"The names are {', '.join(losses.BY_NAME)}; huber takes its c as in huber:0.3.",
    "optimizer": "sgd, momentum:3, 'adam(time=1, square_time=5)' or sign.",
    "teacher": "The student's by default.",
    "surrogate": "A slope such as slope:hard_tanh, or a saved activation: bump.nc.",
    "T": "Or isotropic, which is the default, or graded.",
}


def _flag(name: str, field: Field) -> tuple[type, str]:
    hint = _HINTS.get(name) or _HINTS.get(field.kind, "").format(field.default)
    return bool if field.kind == "flag" else str, f"{field.help} {hint}"


PROBLEM: Flags = {
    **{name: _flag(name, field) for name, field in config.FIELDS.items()},
    "M": (int, "Teacher units: K, or 2."),
    "K": (int, "Student units: M."),
    "norm": (float, "The length of random weights: 1."),
    "overlap": (float, "Saad and Solla's start, R up to this."),
    "alpha": (str, "Output times, such as [0,10,20]."),
    "alpha_max": (float, "The last time: 100."),
    "points": (int, "Number of output times: 401."),
}
_LISTS = {"alpha", *(name for name, field in config.FIELDS.items() if field.kind == "array")}


def taking(flags: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show Typer these flags in place of the command's `**settings`."""

    def decorate(command: Any) -> Callable[..., None]:
        *own, _ = inspect.signature(command).parameters.values()
        for name, (kind, text) in flags.items():
            # Typer would make a capital letter small.
            option = Option(*([f"--{name}"] if name.isupper() else []), help=text)
            hint = command.__annotations__[name] = Annotated[kind | None, option]
            own.append(inspect.Parameter(name, own[-1].kind, default=None, annotation=hint))
        command.__signature__ = inspect.Signature(own)
        return command

    return decorate


def base(file: Path | None, example: str | None) -> config.Config:
    if file is not None and example is not None:
        raise ValueError("Both a file and --example are given; keep one.")
    if file is not None:
        return config.read_file(file)
    return {} if example is None else config.parse(config.example_text(example))


def single(file: Path | None, example: str | None) -> config.Config:
    if (settings := base(file, example)).keys() & {"over", "points."}:
        raise ValueError(f"{file or example} describes many curves; run it with `jaxscm sweep`.")
    return settings


def given(settings: dict[str, Any]) -> config.Config:
    flags = {key: value for key, value in settings.items() if value is not None}
    for key in flags.keys() & _LISTS:
        text = flags[key].strip()
        if not (key == "T" and text.isalpha()):
            try:
                flags[key] = json.loads(text if text.startswith("[") else f"[{text}]")
            except (ValueError, RecursionError):
                raise ValueError(
                    f"Cannot read {key} from {text[:60]!r}; write a list as [0.5, 1] and a matrix "
                    "as [[1, 0], [0, 2]], in quotes."
                ) from None
    return flags


def check_outputs(
    file: Path | None,
    out: Path | None,
    plot: Path | None,
    settings: config.Config,
    *tables: Path | None,
) -> None:
    """Before the work is done, not after. `tables` are saved like `out`."""
    if plot is not None:
        output.check_format(plot)
    paths = [writable(path) for path in (out, plot, *tables) if path is not None]
    read = {real_path(x) for x in [file, *_files_in(settings)] if x is not None}
    if len(set(paths)) < len(paths) or read & set(paths):
        raise ValueError("The input and all outputs must be different files; rename one.")
    for path in filter(None, (out, *tables)):
        check_destination(path)


def _files_in(value: object) -> Iterator[str]:
    if isinstance(value, str) and value.strip().lower().endswith(".nc"):
        yield value.strip()
    elif isinstance(value, str) and (table := table_arguments(value)):
        yield table["table"]
    elif isinstance(value, dict | list):
        for x in value.values() if isinstance(value, dict) else value:
            yield from _files_in(x)
