"""What a user waits for.

    python benchmarks/waiting.py [edits] [sweep] [restart] [parts]

Every figure comes from a fresh process, with no disk cache unless the row says so.
"""

import collections
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import references
from measure import in_a_fresh_process, machine, print_table

import jaxscm as scm

STUDENTS = ["erf", "tanh", "relu", "gelu", "swish", "softplus", "mish"]


def seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def problem(student: Any = "gelu", times: int = 201) -> tuple[Any, Any, np.ndarray]:
    start = scm.State(Q=[[0.1, 0], [0, 0.2]], R=1e-3 * np.eye(2))
    return scm.Scenario(student, "relu", np.eye(2), 0.2), start, np.linspace(0, 200, times)


def edits() -> dict[str, float]:
    def plain(x: jax.Array) -> jax.Array:
        return x * jax.nn.sigmoid(1.7 * x)

    return {
        "the first call": seconds(lambda: scm.solve(*problem())),
        "a shorter `alpha`": seconds(lambda: scm.solve(*problem(times=51))),
        "another `rtol`": seconds(lambda: scm.solve(*problem(), rtol=1e-6)),
        "mish as the student": seconds(lambda: scm.solve(*problem("mish"))),
        "a plain function as the student": seconds(lambda: scm.solve(*problem(plain))),
    }


def comparison() -> tuple[float, int, float]:
    """Also how many points are flagged, and the others' largest estimated error."""
    over = {"student": STUDENTS, "teacher": ["relu", "tanh"], "eta": [0.1, 0.2, 0.3, 0.4, 0.6]}
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        table = scm.sweep(*problem(), over, progress=False)
    largest = float(table.truncation_error.where(table.status == 0).max())
    return time.perf_counter() - began, int((table.status != 0).sum()), largest


def first_curve(cache: Path | None) -> float:
    def run() -> Any:
        if cache is not None:
            scm.enable_disk_cache(cache)
        return scm.solve(*problem())

    return seconds(run)


def parts(name: str) -> str:
    """The seconds of tracing, lowering and compiling. A trace within another counts once."""
    small = scm.Scenario("gelu", "swish", np.diag([1.0, 2.0]), small_eta=True), *problem()[1:]
    scenario, start, alpha = references.problem("tanh-eta")
    calls = {
        "GELU learns swish, small η": lambda: scm.solve(*small),
        "`tanh-eta`": lambda: scm.solve(scenario, start, alpha),
        "its slope in η": lambda: jax.grad(
            lambda eta: scm.solve(scenario.replace(eta=eta), start, [40]).eps_g[-1]
        )(0.5),
        "its plateau, by `fixed_point`": lambda: scm.fixed_point(
            scenario, scm.State(np.full((2, 2), 0.35), np.full((2, 2), 0.4)), throw=False
        ),
    }
    spans = collections.defaultdict(list)
    jax.monitoring.register_event_time_span_listener(
        lambda event, *span, **_: spans[event.rpartition("/")[2]].append(span)
    )
    total, shown = seconds(calls[name]), []
    for event in ("jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile"):
        began, ended = np.array(sorted(spans[f"{event}_duration"])).T
        covered = np.append(0, np.maximum.accumulate(ended)[:-1])
        shown.append(f"{np.maximum(ended - np.maximum(began, covered), 0).sum():.1f}")
    return f"{total:.1f} s ({', '.join(shown)})"


def main() -> None:
    print(machine(), end="\n\n")
    chosen = sys.argv[1:] or ["edits", "sweep", "restart", "parts"]
    if "edits" in chosen:
        rows = ([name, f"{x:.2f} s"] for name, x in in_a_fresh_process(edits).items())
        print_table(["call", "time"], rows)
    if "sweep" in chosen:
        total, flagged, error = in_a_fresh_process(comparison)
        print(
            f"70 curves from cold: {total:.0f} s. Flagged: {flagged}; others within {error:.0e}.\n"
        )
    if "restart" in chosen:
        with tempfile.TemporaryDirectory() as cache:
            cold, _, warm = (in_a_fresh_process(first_curve, x) for x in (None, cache, cache))
        print(f"First curve: {cold:.1f} s, and {warm:.1f} s from disk: {cold / warm:.1f}×.\n")
    if "parts" in chosen:
        names = ["GELU learns swish, small η", "`tanh-eta`", "its slope in η"]
        names.append("its plateau, by `fixed_point`")
        rows = ([name, in_a_fresh_process(parts, name)] for name in names)
        print_table(["first call", "time (tracing, lowering, compiling)"], rows)


if __name__ == "__main__":
    main()
