"""What a gradient costs: beside a solve, on its first call, and in memory.

    python benchmarks/gradients.py [ratios] [first-calls] [memory] [design]

Run it on a CPU or a GPU. First calls and memory are measured in a fresh process each.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from measure import compare, in_a_fresh_process, machine, peak_memory, print_table
from references import CASES, problem

import jaxscm as scm
from jaxscm.activations import HermiteSeries, Spline
from jaxscm.schedules import piecewise_linear

START = scm.State(Q=[[0.3, 0.05], [0.05, 0.45]], R=[[0.12, -0.03], [0.02, 0.09]])
T, END, COUNT = np.eye(2), 40, 32


def problems() -> dict[str, tuple[Callable[[Any], scm.Scenario], Any, dict[str, Any]]]:
    """Each is a scenario as a function of 32 numbers, those numbers, and options of `solve`."""
    times, rates = np.linspace(0, END, COUNT), np.full(COUNT, 0.6)
    values = scm.trainable.spline("gelu", COUNT).values
    series = {"method": scm.methods.PairSeries(32)}
    return {
        "a schedule, erf": (
            lambda p: scm.Scenario("erf", "erf", T, piecewise_linear(times, p)),
            rates,
            {},
        ),
        "a schedule, tanh": (
            lambda p: scm.Scenario("tanh", "tanh", T, piecewise_linear(times, p)),
            rates,
            series,
        ),
        "Hermite coefficients, small η": (
            lambda p: scm.Scenario(HermiteSeries(p), "swish", T, small_eta=True),
            scm.trainable.hermite("gelu", COUNT - 1).coefficients,
            {},
        ),
        "a spline, small η": (
            lambda p: scm.Scenario(Spline(p), "swish", T, small_eta=True),
            values,
            {},
        ),
        "a spline, η = 0.5": (lambda p: scm.Scenario(Spline(p), "swish", T, 0.5), values, series),
    }


def ratio(name: str) -> list[str]:
    scenario, numbers, options = problems()[name]
    error = jax.jit(lambda p: scm.solve(scenario(p), START, [END], **options).eps_g[-1])
    gradient = jax.jit(jax.grad(error))
    runs = {
        "solve": lambda: np.asarray(error(numbers)),
        "grad": lambda: np.asarray(gradient(numbers)),
    }
    solve, grad = compare(runs, np.zeros(()), rounds=1 if options else 7).values()
    times = (f"{1e3 * timing.seconds:,.1f} ms" for timing in (solve, grad))
    return [name, *times, f"{grad.seconds / solve.seconds:.1f}", f"{grad.first_call:.0f} s"]


def first_call(name: str) -> list[str]:
    (scenario, start, _), case = problem(name), CASES[name]

    def error(x: float) -> Any:
        changed = {"eta": x} if case["wrt"] == "eta" else {"student": scm.activations.swish(x)}
        return scm.solve(scenario.replace(**changed), start, case["alpha"]).eps_g[-1]

    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        slope = float(jax.grad(error)(getattr(scenario.student, "beta", scenario.eta)))
        seconds.append(time.perf_counter() - began)
    off = abs(slope / case["expected"]["slope"] - 1)
    return [name, f"{off:.0e}", f"{seconds[0]:.1f} s", f"{1e3 * seconds[1]:,.0f} ms"]


def memory() -> list[list[str]]:
    """Reverse mode for erf with K = M = 16, whose steps grow in proportion to α."""
    scenario = scm.Scenario("erf", "erf", np.eye(16), small_eta=True)
    start = scm.random_start(16, scenario.T, dim=1000, key=0)

    def error(start: scm.State, end: float) -> tuple[Any, Any]:
        curve = scm.solve(scenario, start, [end])
        return curve.eps_g[-1], curve.steps

    gradient, rows = jax.jit(jax.grad(error, has_aux=True)), []
    for end in (500.0, 5000.0):
        _, steps = jax.block_until_ready(gradient(start, end))
        peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", peak_memory())
        rows.append([f"{end:,.0f}", f"{steps:,}", f"{peak / 1e6:,.0f} MB"])
    return rows


def design(how: str) -> list[str]:
    """The spline with the η² term and default settings, and then again with other numbers."""
    scenario, values, _ = problems()["a spline, η = 0.5"]

    def seconds(eta: float, first: Any) -> str:
        def error(p: Any) -> Any:
            return scm.solve(scenario(p).replace(eta=eta), START, [END]).eps_g[-1]

        began = time.perf_counter()
        if how == "optimize":
            scm.optimize(error, first, optax.adam(1e-3), steps=10, progress=False)
        else:
            jax.block_until_ready(jax.grad(error)(first))
        return f"{time.perf_counter() - began:.1f} s"

    return [f"`{how}`", seconds(0.5, values), seconds(0.45, 1.01 * values)]


def main() -> None:
    parts = sys.argv[1:] or ["first-calls", "memory", "design", "ratios"]
    # This process touches JAX last, since it would then hold a GPU's memory.
    print(in_a_fresh_process(machine), end="\n\n")
    if "first-calls" in parts:
        names = [name for name, case in CASES.items() if case["group"] == "gradient"]
        rows = (in_a_fresh_process(first_call, name) for name in names)
        print_table(["case", "relative error", "first gradient", "warm"], rows)
    if "memory" in parts:
        print_table(["α", "steps", "peak memory"], in_a_fresh_process(memory))
    if "design" in parts:
        rows = (in_a_fresh_process(design, how) for how in ("jax.grad", "optimize"))
        print_table(["a spline, by", "first call", "with other numbers"], rows)
    if "ratios" in parts:
        header = [f"{COUNT} parameters of", "solve", "gradient", "ratio", "first gradient"]
        print_table(header, map(ratio, problems()))


if __name__ == "__main__":
    main()
