"""`jaxscm solve` and `examples`."""

import sys
import time
from typing import Annotated, Any

import numpy as np
from typer import Argument, Exit

import jaxscm
from jaxscm._core.inputs import show
from jaxscm.averages import to_text
from jaxscm.cli import config, flags, output, problem
from jaxscm.curves.options import TYPED
from jaxscm.methods import Lattice

# From this many units on, a run takes long enough to show progress even in a log file.
_WIDE = 32

SOLVER: flags.Flags = {
    "dim": (int, "Start from random weights in this dimension: 10000."),
    "seed": (int, "Of a random start: 0."),
    "until": (float, "Stop at this ε_g."),
    **TYPED,
}


@flags.taking(flags.PROBLEM | SOLVER)
def solve(
    file: flags.File = None,
    example: flags.Example = None,
    out: flags.Out = None,
    plot: flags.Plot = None,
    progress: flags.Progress = None,
    throw: flags.Throw = True,
    **settings: Any,
) -> None:
    """Solve one learning curve. Flags override the file or the example."""
    config = problem.override(flags.single(file, example), flags.given(settings))
    run = problem.build(config)
    flags.check_outputs(file, out, plot, config)
    if progress is None:
        progress = sys.stderr.isatty() or sum(run.start.R.shape) >= _WIDE
    began = time.perf_counter()
    curve = jaxscm.solve(*run[:3], **run.options, throw=throw, progress=progress)
    output.print_lines(_summary(curve, time.perf_counter() - began))
    output.save(out, curve)
    output.draw(plot, [curve])
    if curve.status > jaxscm.Status.INACCURATE:
        raise Exit(1)


def examples(name: Annotated[str | None, Argument(help="Print this one's TOML.")] = None) -> None:
    """List the built-in examples, or print one to start a file of your own from."""
    if name is not None:
        print(config.example_text(name), end="")
        return
    for known, text in config.example_texts().items():
        print(f"{known:24}{text.splitlines()[0].removeprefix('# ')}")


def _method(curve: jaxscm.Curve) -> dict[str, str]:
    if curve.method is None:
        return {"eta^2": "left out"}
    return {"averages" if isinstance(curve.method, Lattice) else "eta^2": to_text(curve.method)}


def _summary(curve: jaxscm.Curve, seconds: float) -> dict[str, str]:
    return {
        "scenario": output.scenario_line(curve),
        **_method(curve),
        **{
            x: output.first_and_last(curve, np.asarray(getattr(curve, x)))
            for x in output.measures(curve)
        },
        "final Q": show(curve.final.Q),
        "final R": show(curve.final.R),
        **({} if curve.final.bias is None else {"final b": show(curve.final.bias)}),
        "status": f"{jaxscm.Status(int(curve.status)).name} at alpha = {show(curve.final.alpha)}, "
        f"{curve.steps} steps, truncation error {curve.truncation_error:.1e}, {seconds:.1f} s",
    }
