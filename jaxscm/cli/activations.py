"""`jaxscm activations`."""

import warnings
from typing import Annotated

import numpy as np
from tqdm import tqdm
from typer import Argument, Option

import jaxscm
from jaxscm._core.inputs import as_progress
from jaxscm.activations.custom import as_student
from jaxscm.activations.named import BY_NAME
from jaxscm.analysis.isotropy import as_width
from jaxscm.cli.output import print_table
from jaxscm.cli.problem import from_text

# An alias, a family with no default member, and a function that cannot learn.
_LEFT_OUT = ("silu", "HermiteSeries", "sign")
_HEADER = "plateau eps_g", "Q", "C", "eta * escape time", "critical eta", "optimal eta"


def activations(
    names: Annotated[
        list[str] | None, Argument(help="Such as swish:2 or device.csv; by default all named ones.")
    ] = None,
    K: Annotated[int, Option("--K", "--k", help="The width of student and teacher.")] = 3,
) -> None:
    """Tabulate the small-eta plateau and the learning rates of activations, for K = M and T = I."""
    K = as_width("K", K, 2)
    names = names or [x for x in BY_NAME if x not in _LEFT_OUT]
    students = [as_student(from_text("student", x)) for x in names]
    bar = tqdm(students, unit=" activations", leave=False, disable=not as_progress(None))
    print_table(("activation", *_HEADER), [_row(jaxscm.Scenario(g, g, [[1]]), K) for g in bar])


def _row(scenario: jaxscm.Scenario, K: int) -> list[str]:
    name = repr(scenario.student)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        flat = jaxscm.analysis.symmetric_plateau(scenario.replace(small_eta=True), K, throw=False)
    plateau = [f"{x:#.5g}" for x in map(float, (flat.eps_g, flat.Q, flat.C, flat.escape_time))]
    if not flat.eps_g > 100 * K**2 * np.finfo(flat.eps_g.dtype).eps:  # It has learned, or failed.
        plateau, caught = ["none", "", "", ""], []
    for warning in caught:
        warnings.warn(f"{name}: {warning.message}", warning.category, stacklevel=1)
    modes = jaxscm.analysis.convergence(scenario, K, symmetric=K > 32)
    return [name, *plateau, f"{modes.critical_eta:#.5g}", f"{modes.optimal_eta:#.5g}"]
