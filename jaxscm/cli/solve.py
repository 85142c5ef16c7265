"""`jaxscm solve` and `jaxscm examples`."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Context, Exit, Option

import jaxscm
from jaxscm._inputs import show
from jaxscm.cli import config, figures, problem
from jaxscm.storage.atomic import writable

_LISTS = ("T", "teacher_v", "Q", "R", "v", "alpha")
# From this many units on, a run takes long enough to show progress even in a log file.
_WIDE = 32


def solve(
    context: Context,
    file: Annotated[Path | None, Argument(help="A TOML file of settings.")] = None,
    example: Annotated[
        str | None, Option(help="A built-in example: see `jaxscm examples`.")
    ] = None,
    out: Annotated[Path | None, Option(help="Save the curve as netCDF, or as .csv.")] = None,
    plot: Annotated[Path | None, Option(help="Draw Q, R and ε_g to .png, .pdf or .svg.")] = None,
    student: Annotated[str | None, Option(help="An activation: relu, swish:1.3, ...")] = None,
    teacher: Annotated[str | None, Option(help="The student's by default.")] = None,
    T: Annotated[str | None, Option("--T", help="isotropic (default), graded or a matrix.")] = None,
    M: Annotated[int | None, Option("--M", help="Teacher units: K, or 2.")] = None,
    eta: Annotated[float | None, Option(help="Learning rate: 1.")] = None,
    small_eta: Annotated[bool | None, Option(help="Drop the η² term.")] = None,
    noise_std: Annotated[float | None, Option(help="Label noise: 0.")] = None,
    weight_decay: Annotated[float | None, Option(help="Weight decay: 0.")] = None,
    drift: Annotated[float | None, Option(help="Teacher drift: 0.")] = None,
    eta_v: Annotated[float | None, Option(help="Second-layer rate: 0.")] = None,
    teacher_v: Annotated[str | None, Option(help="Teacher's output weights.")] = None,
    Q: Annotated[str | None, Option("--Q", help="Start, such as [[0.1,0],[0,0.2]].")] = None,
    R: Annotated[str | None, Option("--R", help="Start, K × M.")] = None,
    v: Annotated[str | None, Option(help="Student's output weights.")] = None,
    K: Annotated[int | None, Option("--K", help="Student units: M.")] = None,
    dim: Annotated[int | None, Option(help="Random weights in this dimension: 10000.")] = None,
    norm: Annotated[float | None, Option(help="Their length: 1.")] = None,
    overlap: Annotated[float | None, Option(help="Saad and Solla's start, R up to this.")] = None,
    seed: Annotated[int | None, Option(help="Of a random start: 0.")] = None,
    alpha: Annotated[str | None, Option(help="Output times, such as [0,10,20].")] = None,
    alpha_max: Annotated[float | None, Option(help="The last time: 100.")] = None,
    points: Annotated[int | None, Option(help="Number of output times: 401.")] = None,
    until: Annotated[float | None, Option(help="Stop at this ε_g.")] = None,
    order: Annotated[int | None, Option(help="Terms of the Hermite series.")] = None,
    resolution: Annotated[int | None, Option(help="Fix how finely to average.")] = None,
    rtol: Annotated[float | None, Option(help="Relative tolerance: 1e-9.")] = None,
    atol: Annotated[float | None, Option(help="Absolute tolerance: rtol/100.")] = None,
    max_steps: Annotated[int | None, Option(help="Step limit: 100000.")] = None,
    progress: Annotated[bool | None, Option(help="Show a progress bar.")] = None,
    throw: Annotated[bool, Option(help="With --no-throw, keep a failed run's part.")] = True,
) -> None:
    """Solve one learning curve. Flags override the file or the example."""
    run = problem.build(problem.override(_base(file, example), _flags(context.params)))
    _check_outputs(file, out, plot)
    if progress is None:
        progress = sys.stderr.isatty() or sum(run.start.R.shape) >= _WIDE
    if progress:
        print("Compiling and solving ...", file=sys.stderr)
    began = time.perf_counter()
    curve = jaxscm.solve(*run[:3], **run.options, throw=throw, progress=progress)
    print(_summary(curve, time.perf_counter() - began))
    if out is not None:
        jaxscm.save(out, curve)
        print(f"saved     {out}")
    if plot is not None:
        figure, axes = figures.panels(3)
        jaxscm.plot.overview(curve, ax=axes)
        figures.write(figure, plot)
        print(f"drew      {plot}")
    if int(curve.status) in (jaxscm.Status.DIVERGED, jaxscm.Status.MAX_STEPS):
        raise Exit(1)


def examples(name: Annotated[str | None, Argument(help="Print this one's TOML.")] = None) -> None:
    """List the built-in examples, or print one to start a file of your own from."""
    if name is not None:
        print(config.example_text(name), end="")
        return
    for known, text in config.example_texts().items():
        print(f"{known:24}{text.splitlines()[0].removeprefix('# ')}")


def _base(file: Path | None, example: str | None) -> config.Config:
    if file is not None and example is not None:
        raise ValueError("Both a file and --example are given; keep one.")
    if file is not None:
        return config.read_file(file)
    return {} if example is None else config.parse(config.example_text(example))


def _flags(parameters: dict[str, Any]) -> config.Config:
    keys = (key for section in config.SECTIONS.values() for key in section)
    given = {key: parameters[key] for key in keys if parameters[key] is not None}
    for key in given.keys() & _LISTS:
        text = given[key].strip()
        if not (key == "T" and text.isalpha()):
            try:
                given[key] = json.loads(text if text.startswith("[") else f"[{text}]")
            except (ValueError, RecursionError):
                raise ValueError(
                    f"Cannot read {key} from {text[:60]!r}; write a list as [0.5, 1] and a matrix "
                    "as [[1, 0], [0, 2]], in quotes."
                ) from None
    return given


def _check_outputs(file: Path | None, out: Path | None, plot: Path | None) -> None:
    """Before the work is done, not after."""
    if plot is not None:
        figures.check_format(plot)
    paths = [writable(path) for path in (out, plot) if path is not None]
    paths += [] if file is None else [file.resolve()]
    if len(set(paths)) < len(paths):
        raise ValueError("The input, --out and --plot must be different files; rename one.")


def _summary(curve: jaxscm.Curve, seconds: float) -> str:
    (K, M), scenario = curve.R.shape[1:], curve.scenario
    reached = np.flatnonzero(np.isfinite(np.asarray(curve.eps_g)))
    eps_g, alpha = np.asarray(curve.eps_g), np.asarray(curve.alpha)
    errors = [f"{eps_g[n]:.6g} at alpha = {alpha[n]:g}" for n in (*reached[:1], *reached[-1:])]
    rate = f"eta = {show(scenario.eta)}" + (" without the eta^2 term" if scenario.small_eta else "")
    lines = {
        "scenario": f"{scenario.student!r} (K = {K}) learns {scenario.teacher!r} (M = {M}), {rate}",
        "eps_g": ", ".join(dict.fromkeys(errors)) or "no output time was reached",
        "final Q": show(curve.final.Q),
        "final R": show(curve.final.R),
        "status": f"{jaxscm.Status(int(curve.status)).name} at alpha = {show(curve.final.alpha)}, "
        f"{curve.steps} steps, truncation error {curve.truncation_error:.1e}, {seconds:.1f} s",
    }
    return "\n".join(f"{label:10}{text}" for label, text in lines.items())
