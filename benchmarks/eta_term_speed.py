"""A warm `tanh-eta` solve against direct 4-D quadrature in NumPy, at equal error.

python benchmarks/eta_term_speed.py
"""

import functools
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path

import diffrax
import numpy as np
import numpy_quadrature
from measure import compare, fastest_within, machine, print_table

import jaxscm as scm

CASE = json.loads((Path(__file__).parents[1] / "tests/data/curves/tanh-eta.json").read_text())
TRUTH = np.concatenate([CASE["expected"]["Q"], CASE["expected"]["R"]], axis=-1)
PROBLEM = scm.Scenario(**CASE["scenario"]), scm.State(**CASE["start"]), CASE["alpha"]
NODES = range(12, 72, 4)


def ours(**options: object) -> np.ndarray:
    curve = scm.solve(*PROBLEM, **options)
    return np.concatenate([curve.Q, curve.R], axis=-1)


def our_settings() -> dict[str, functools.partial]:
    runs = {"default settings": functools.partial(ours)}
    for order, rtol in ((14, 1e-4), (16, 1e-4), (16, 1e-5), (30, 1e-6), (32, 1e-6), (32, 1e-7)):
        method = scm.methods.PairSeries(order, tolerance=1)
        solver = diffrax.Tsit5()
        runs[f"order {order}, Tsit5, rtol {rtol:g}"] = functools.partial(
            ours, method=method, resolution=order + 16, rtol=rtol, solver=solver
        )
    return runs


def fewest_evaluations(error: float) -> tuple[str, float]:
    """The cheapest integrator that leaves half of the error to the averages, on a coarse rule."""
    converged, _ = numpy_quadrature.solve(CASE, 8, "DOP853", 1e-10)
    counts = {}
    for setting in itertools.product(["RK45", "DOP853", "LSODA"], 10 ** -np.arange(3, 9, 0.5)):
        found, count = numpy_quadrature.solve(CASE, 8, *setting)
        if np.abs(found - converged).max() < error / 2:
            counts[setting] = count
    return min(counts, key=counts.get)


def rivals(error: float) -> Iterator[tuple[str, float]]:
    """The coarsest rule that meets the error, pruned and whole, each timed on a whole solve."""
    method, rtol = fewest_evaluations(error)
    for nodes in NODES:
        found, count = numpy_quadrature.solve(CASE, nodes, method, rtol)
        if np.abs(found - TRUTH).max() <= error:
            break
    else:
        raise RuntimeError(f"No rule reaches {error:g}.")
    for prune in (False, True):
        began = time.perf_counter()
        numpy_quadrature.solve(CASE, nodes, method, rtol, prune)
        rule = f"{nodes}⁴ nodes{', pruned' * prune}, {count} evaluations by {method}"
        yield rule, time.perf_counter() - began


def main() -> None:
    print(machine(), end="\n\n")
    timings, rows = compare(our_settings(), TRUTH, rounds=3), []
    default = timings["default settings"]
    print(f"Default settings: {1e3 * default.seconds:.0f} ms, error {default.error:.0e}\n")
    for error in (1e-4, 1e-6):
        name, best = fastest_within(timings, error)
        for rule, seconds in rivals(error):
            times = f"{1e3 * best.seconds:.0f} ms ({name})", f"{seconds:.1f} s ({rule})"
            rows.append([f"{error:g}", *times, f"{seconds / best.seconds:.0f}"])
    print_table(["error", "jaxscm", "NumPy", "speed-up"], rows)


if __name__ == "__main__":
    main()
