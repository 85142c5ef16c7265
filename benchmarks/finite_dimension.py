"""SGD in overlap space against weight space, and `fluctuations` against many real runs.

python benchmarks/finite_dimension.py [spaces] [memory] [band] [width]
"""

import functools
import sys

import numpy as np
from measure import compare, first_and_warm, in_a_fresh_process, machine, peak_memory, print_table
from simulation import SCENARIO, START

import jaxscm as scm

RUNS = 256
EXAMPLES = {"weights": 2_000, "overlaps": 200_000}  # Enough to hide the cost of a call.
ALPHA = np.linspace(0, 10, 11)


def _train(space: str, dim: int, examples: int) -> np.ndarray:
    runs = scm.simulate(SCENARIO, START, [examples / dim], dim=dim, runs=RUNS, space=space)
    return np.asarray(runs.eps_g)


def spaces() -> None:
    """Each time is that of a whole call, less that of one with no examples."""
    rows = []
    for dim in (100, 1_000, 10_000, 1_000_000):
        used = [x for x in EXAMPLES if x == "overlaps" or dim <= 10_000]
        calls = {
            (space, count): functools.partial(_train, space, dim, count)
            for space in used
            for count in (0, EXAMPLES[space])
        }
        timings = compare(calls, np.zeros(1), rounds=1)
        cost = {
            x: (timings[x, EXAMPLES[x]].seconds - timings[x, 0].seconds) / (RUNS * EXAMPLES[x])
            for x in used
        }
        shown = [f"{1e9 * cost[x]:,.1f} ns" if x in cost else "" for x in EXAMPLES]
        ratio = f"{cost['weights'] / cost['overlaps']:,.0f}" if "weights" in cost else ""
        first = timings["overlaps", 0].first_call + timings["overlaps", 200_000].first_call
        rows.append([f"{dim:,}", *shown, ratio, f"{first:.1f} s"])
    print_table(["d", "weights", "overlaps", "ratio", "overlaps, first calls"], rows)


def _peak(dim: int, examples: int) -> int:
    _train("overlaps", dim, examples)
    return peak_memory()


def memory() -> None:
    sizes = (100, 10_000), (100, 2_000_000), (10**9, 10_000), (10**9, 2_000_000)
    rows = (
        [f"{dim:,}", f"{count:,}", f"{in_a_fresh_process(_peak, dim, count) / 2**20:.0f} MiB"]
        for dim, count in sizes
    )
    print_table(["d", "examples", "peak memory"], rows)


def band() -> None:
    """At d = 1,000, for 11 times up to α = 10."""
    rows = []
    for name in ("erf", "tanh", "relu"):
        problem = SCENARIO.replace(student=name, teacher=name), START, ALPHA
        found, first, warm = first_and_warm(functools.partial(scm.fluctuations, *problem, 1000))
        real = functools.partial(scm.simulate, *problem, dim=1000, runs=1000)
        runs, _, weights = first_and_warm(real)
        gap = np.abs(runs.R.std(axis=0, ddof=1) - found.std.R).max() / found.std.R.max()
        times = (f"{x:.2f} s" for x in (first, warm, weights))
        rows.append([name, *times, f"{weights / warm:.0f}", f"{gap:.1%}"])
    print_table(["K = M = 2", "first call", "warm", "1,000 runs", "ratio", "gap in R"], rows)


def width() -> None:
    def row(name: str, K: int) -> list[str]:
        scenario = scm.Scenario(name, name, scm.graded_teacher(K), eta=0.3, noise_std=0.2)
        problem = scenario, scm.random_start(K, scenario.T, dim=100, key=0), ALPHA
        found, first, warm = first_and_warm(functools.partial(scm.fluctuations, *problem, 10_000))
        runs = scm.simulate(*problem, dim=10_000, runs=4000, space="overlaps")
        gap = np.abs(runs.R.std(axis=0, ddof=1) - found.std.R).max() / found.std.R.max()
        status = scm.Status(int(found.status.max())).name
        return [name, f"{K}", f"{first:.1f} s", f"{warm:.1f} s", status, f"{gap:.1%}"]

    rows = (row(name, K) for K in (3, 4) for name in ("erf", "tanh", "relu"))
    print_table(["activation", "K = M", "first call", "warm", "status", "gap to 4,000 runs"], rows)


if __name__ == "__main__":
    print(machine(), end="\n\n")
    for part in (spaces, memory, band, width):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
