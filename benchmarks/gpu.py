"""Check and time the whole product on the device that JAX has, beside the CPU.

    python benchmarks/gpu.py [--short] [--batched] [--minutes 9]

It needs neither Dask nor h5netcdf. Each row runs in a new process, several at a time while they
compile, and one at a time for the warm call. The exit code is 1 if a check fails or the time runs
out. With no accelerator there is only the CPU's column, and the sweeps are smaller.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from measure import in_a_fresh_process, machine, print_table
from references import CASES, error, problem

import jaxscm as scm
from jaxscm.sweeps import devices, workers

# A call to time, and from its result: the error, and how large it may be.
Job = tuple[Callable[[], Any], Callable[[Any], tuple[float, float]]]


def curve(name: str) -> Job:
    arguments, limit = problem(name), CASES[name]["tolerance"]
    return lambda: scm.solve(*arguments), lambda found: (error(found, name), limit)


def slope(name: str) -> Job:
    (scenario, start, alpha), case = problem(name), CASES[name]

    def final(x: float) -> Any:
        changed = {"eta": x} if case["wrt"] == "eta" else {"student": scm.activations.swish(x)}
        return scm.solve(scenario.replace(**changed), start, alpha).eps_g[-1]

    at, exact = getattr(scenario.student, "beta", scenario.eta), case["expected"]["slope"]
    return lambda: jax.grad(final)(at), lambda found: (abs(found / exact - 1), case["tolerance"])


def sweep(g: str, points: int) -> Job:
    scenario = scm.Scenario(g, g, np.eye(3), 0.5)
    start, alpha = scm.State(np.diag([0.1, 0.25, 0.4]), 1e-3 * np.eye(3)), np.linspace(0, 1000, 11)
    over = {"eta": np.linspace(0.1, 0.5, points)}

    def check(table: Any) -> tuple[float, float]:
        gap = np.abs(table.eps_g[-1].values - scm.solve(scenario, start, alpha).eps_g).max()
        return np.inf if table.status.any() else gap, 1e-6 if g == "erf" else 1e-4

    return lambda: scm.sweep(scenario, start, alpha, over, keep="eps_g", progress=False), check


def simulation(runs: int, space: str) -> Job:
    """The error is in standard errors of the mean."""
    scenario, start, _ = problem("relu-eta")

    def check(found: Any) -> tuple[float, float]:
        gap = np.abs(found.Q.mean(axis=0) - scm.solve(scenario, start, [10]).Q)
        return (gap / found.Q.std(axis=0, ddof=1) * runs**0.5).max(), 5

    options = {"dim": 1000 if space == "weights" else 10_000, "space": space, "progress": False}
    return lambda: scm.simulate(scenario, start, [10], runs=runs, **options), check


def scatter(name: str) -> Job:
    arguments, case = problem(name), CASES[name]

    def check(found: Any) -> tuple[float, float]:
        expected = np.array(case["expected"]["R"]) / 1000**0.5
        return np.abs(found.std.R - expected).max() / expected.max(), case["tolerance"]

    return lambda: scm.fluctuations(*arguments, 1000, progress=False), check


def plateau() -> Job:
    """Saad and Solla's, at Q = 1/(2K − 1)."""
    scenario = scm.Scenario("erf", "erf", np.eye(3), small_eta=True)
    guess = scm.State(np.full((3, 3), 0.21), np.full((3, 3), 0.25))
    return lambda: scm.fixed_point(scenario, guess), lambda x: (abs(x.state.Q - 0.2).max(), 1e-8)


def branch() -> Job:
    """erf's learned state turns unstable at a known rate."""
    problem = scm.Scenario("erf", "erf", np.eye(2)), scm.State(np.eye(2), np.eye(2))
    return (
        lambda: scm.analysis.branch(*problem, {"eta": [1, 3]}).eta.values[1],
        lambda found: (abs(found - 2.306828), 1e-5),
    )


def critical_rate() -> Job:
    scenario = scm.Scenario("relu", "relu", [[1]])
    return lambda: scm.critical_eta(scenario), lambda found: (abs(found - 2), 1e-8)


def optimization() -> Job:
    """One linear unit learns fastest at η = 1."""
    import optax

    def loss(eta: Any) -> Any:
        scenario = scm.Scenario("linear", "linear", [[1]], eta)
        return jax.numpy.log(scm.solve(scenario, scm.State([[0.1]], [[0]]), [2]).eps_g[-1])

    return (
        lambda: scm.optimize(loss, 0.5, optax.sgd(0.2), 12, progress=False).params,
        lambda found: (abs(found - 1), 1e-5),
    )


def jobs(short: bool, on_cpu: bool) -> dict[str, tuple[Any, ...]]:
    erf, tanh = (8, 2) if short else (1024, 32) if on_cpu else (1_000_000, 10_000)
    listed: dict[str, tuple[Any, ...]] = {
        "sweep, erf": (sweep, "erf", erf),
        "`simulate`": (simulation, 16, "weights"),
        "`critical_eta`": (critical_rate,),
        "`optimize`": (optimization,),
        "`graded-erf`": (curve, "graded-erf"),
    }
    if short:
        return listed
    curves = "gelu-learns-swish", "hard-tanh", "relu-eta", "tanh-eta", "wide-tanh-four", "long-six"
    curves += ("rule-perceptron", "logistic-committee", "huber-tanh", "clusters-xor")
    curves += ("momentum-erf", "adam-erf-spectrum", "sign-linear-spectrum")
    slopes = "slope-beta-swish", "slope-eta-erf-late", "slope-eta-tanh"
    listed = {"sweep, tanh with the η² term": (sweep, "tanh", tanh), **listed}
    listed["`simulate`, 512 runs in overlap space"] = simulation, 512, "overlaps"
    listed["`fluctuations`"] = scatter, "scatter-erf"
    listed["`branch`"] = (branch,)
    listed |= {f"`{name}`": (curve, name) for name in curves}
    return listed | {f"`{name}`": (slope, name) for name in slopes} | {"`fixed_point`": (plateau,)}


def prepare(turn: Any, batched: bool) -> None:
    global _turn
    _turn = turn
    if batched:
        capacity = devices.Capacity(batches=1, devices=1, is_cpu=False, memory=2**28)
        workers.local_capacity = lambda: capacity


def measured(platform: str, make: Callable[..., Job], *arguments: Any) -> tuple[bool, str]:
    jax.config.update("jax_platforms", platform)
    run, check = make(*arguments)
    began = time.perf_counter()
    found, limit = check(jax.block_until_ready(run()))
    first = time.perf_counter() - began
    with _turn:
        began = time.perf_counter()
        jax.block_until_ready(run())
        warm = time.perf_counter() - began
    speed = f"{60 * arguments[1] / warm:,.0f} a minute" if make is sweep else f"{warm:.3g} s"
    verdict = "" if found <= limit else f", **past {limit:g}**"
    return bool(found <= limit), f"{speed} (first {first:.0f} s), off by {found:.0e}{verdict}"


def backend() -> str:
    return "cpu" if jax.default_backend() == "cpu" else jax.devices()[0].client.platform_version


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="a few small cases")
    parser.add_argument("--batched", action="store_true", help="sweep on a CPU as on a GPU")
    parser.add_argument("--minutes", type=float, default=9, help="when to give up")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share one card.
    print(in_a_fresh_process(machine), end="\n\n")
    # The card's processes get no CPU device, so a call back to the host would fail.
    found = in_a_fresh_process(backend).lower()
    platforms = [*(name for name in ("cuda", "rocm", "tpu") if name in found), "cpu"]

    spawn, passed = multiprocessing.get_context("spawn"), []
    size = min(max((os.cpu_count() or 1) // 3, 1), 5)
    with spawn.Pool(size, prepare, [spawn.Lock(), options.batched], maxtasksperchild=1) as pool:
        pending = {
            name: [
                pool.apply_async(measured, (x, *jobs(options.short, x == "cpu")[name]))
                for x in platforms
            ]
            for name in jobs(options.short, True)
        }

        def cell(result: Any) -> str:
            try:
                is_right, text = result.get(max(deadline - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                is_right, text = False, "**out of time**"
            except Exception as failure:
                is_right, text = False, f"**{type(failure).__name__}**: {str(failure)[:80]!r}"
            passed.append(is_right)
            return text

        rows = ([name, *map(cell, results)] for name, results in pending.items())
        print_table(["warm", *platforms], rows)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
