"""Sweeps against compiled and vectorised rivals on the same cores, on a CPU or a GPU.

    python benchmarks/sweeps.py [speed] [single] [growth] [memory]

jaxscm runs with default settings, and is timed as users call it, from the checks to the finished
Dataset. Each rival runs the fastest of its settings that keeps every curve within 1e-6, in a warm
process per core, and computes the overlaps alone.
On a GPU, 65,536 curves are timed as well.
"""

import functools
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import sweep_rivals as rivals

ERROR, CURVES = 1e-6, 1024
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# The rivals' processes import this file too, and must not take the GPU.
if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import jax
    from measure import compare, fastest_within, machine, peak_memory, print_table

    import jaxscm as scm


def erf_sweep(curves: int) -> Callable[..., Any]:
    scenario, start = scm.Scenario("erf", "erf", np.eye(3)), scm.State(*rivals.ERF_START)
    over = {"eta": np.linspace(0.1, 0.5, curves)}
    return functools.partial(scm.sweep, scenario, start, rivals.ERF_ALPHA, over, progress=False)


def gelu_sweep(curves: int) -> Callable[..., Any]:
    scenario = scm.Scenario("gelu", "swish", rivals.GELU_T, small_eta=True)
    starts = [scm.State(Q, R) for Q, R in rivals.gelu_starts(curves)]
    over = {"start": starts}
    return functools.partial(
        scm.sweep, scenario, starts[0], rivals.GELU_ALPHA, over, progress=False
    )


def overlaps(sweep: Callable[..., Any], **options: Any) -> np.ndarray:
    table = sweep(**options)
    assert not table.status.any()
    return table.R.values


def timed(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def loosest(runs: dict[Any, Callable[[], np.ndarray]], truth: np.ndarray) -> Any:
    return next(name for name, run in runs.items() if np.abs(run() - truth).max() <= ERROR)


def race(name: str, sweep: Callable[..., Any], rival: rivals.Rival, pool: Any) -> list[list[str]]:
    def theirs(setting: Any, every: int = 1) -> np.ndarray:
        solve = functools.partial(rival.solve, setting)
        return np.array(pool.map(solve, rival.points(CURVES)[::every], chunksize=4))

    compiling = timed(sweep) - timed(sweep)
    truth = overlaps(sweep, rtol=1e-12, resolution=96)
    assert np.abs(theirs(rival.exact, 32) - truth[::32]).max() < ERROR / 100
    # The rival's settings are ranked on a sample. The first that holds for all curves is timed.
    tries = {setting: functools.partial(theirs, setting, 32) for setting in rival.settings}
    sampled = compare(tries, truth[::32], rounds=1)
    ranked = sorted((x.seconds, name) for name, x in sampled.items() if x.error <= ERROR)
    setting = loosest({name: functools.partial(theirs, name) for _, name in ranked}, truth)
    runs = {
        "rival": functools.partial(theirs, setting),
        "defaults": functools.partial(overlaps, sweep),
    }
    timings = compare(runs, truth, rounds=1)
    return [
        [
            name,
            f"{rival.name}, {setting}" if side == "rival" else "jaxscm",
            f"{error:.0e}",
            f"{CURVES / seconds:,.0f}",
            f"{timings['rival'].seconds / seconds:.3g}",
            f"{compiling:.1f} s" if side == "defaults" else "",
        ]
        for side, (error, seconds, _) in timings.items()
    ]


def speed() -> None:
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(CORES, rivals.warm_up) as pool:
        rows = race("peer-erf-three", erf_sweep(CURVES), rivals.ERF, pool)
        rows += race("gelu-learns-swish", gelu_sweep(CURVES), rivals.GELU, pool)
    print_table(["case", "solver", "error", "curves per second", "ratio", "compilation"], rows)


def single() -> None:
    erf = scm.Scenario("erf", "erf", np.eye(3))
    gelu = scm.Scenario("gelu", "swish", rivals.GELU_T, small_eta=True)
    start = rivals.gelu_starts(1)[0]
    rows = [
        one_curve(f"erf, η = {eta}", (erf.replace(eta=eta), rivals.ERF_START), rivals.ERF, eta)
        for eta in (0.1, 0.3, 0.5)
    ]
    rows.append(one_curve("GELU learns swish", (gelu, start), rivals.GELU, start))
    print_table(["one curve", "error", "jaxscm", "rival", "speed-up", "first call"], rows)


def one_curve(name: str, problem: tuple, rival: rivals.Rival, point: Any) -> list[str]:
    scenario = problem[0]
    start = scm.State(*problem[1])
    runs = {setting: functools.partial(rival.solve, setting, point) for setting in rival.settings}
    runs["ours"] = lambda: np.asarray(scm.solve(scenario, start, rival.alpha).R)
    timings = compare(runs, rival.solve(rival.exact, point), rounds=20)
    ours = timings.pop("ours")
    setting, theirs = fastest_within(timings, ERROR)
    times = f"{1e3 * ours.seconds:.2f} ms", f"{1e3 * theirs.seconds:.2f} ms, {setting}"
    ratio = theirs.seconds / ours.seconds
    return [name, f"{ours.error:.0e}", *times, f"{ratio:.3g}", f"{ours.first_call:.1f} s"]


def growth() -> None:
    sizes = (1024, 10_240) if jax.default_backend() == "cpu" else (1024, 10_240, 65_536)
    rows = []
    for name, case in (("peer-erf-three", erf_sweep), ("gelu-learns-swish", gelu_sweep)):
        sweeps = {size: case(size) for size in sizes}
        first = {size: timed(sweep) for size, sweep in sweeps.items()}
        best = dict.fromkeys(sizes, math.inf)
        for size in 3 * sizes:
            best[size] = min(best[size], timed(sweeps[size]))
        for size, seconds in best.items():
            times = f"{first[size]:.1f} s", f"{seconds:.2f} s", f"{seconds / best[sizes[0]]:.1f}"
            rows.append([name, f"{size:,}", *times, f"{size / seconds:,.0f}"])
    print_table(["case", "curves", "first call", "warm", "ratio", "curves per second"], rows)


def memory() -> None:
    def peak(curves: int) -> list[str]:
        command = [sys.executable, __file__, "stored", str(curves)]
        quiet = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        return subprocess.check_output(command, text=True, env=quiet).strip().split("|")

    print_table(["curves in a store", "on disk", "peak memory"], map(peak, (10_000, 100_000)))


def stored(curves: int) -> None:
    scenario = scm.Scenario("gelu", "swish", rivals.GELU_T, small_eta=True)
    start, over = scm.State(*rivals.gelu_starts(1)[0]), {"eta": np.linspace(0.5, 1, curves)}
    with tempfile.TemporaryDirectory() as folder:
        scm.sweep(scenario, start, np.arange(101), over, store=folder, progress=False)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
    print(f"{curves:,}|{size / 1e6:,.0f} MB|{peak_memory() / 1e6:,.0f} MB")


def main() -> None:
    if sys.argv[1:2] == ["stored"]:
        return stored(int(sys.argv[2]))
    parts = {part.__name__: part for part in (speed, single, growth, memory)}
    print(f"{machine()}, {CORES} cores", end="\n\n")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
