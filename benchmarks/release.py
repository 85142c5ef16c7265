"""This checkout beside release 0.1, with default settings. It needs the git history.

    python benchmarks/release.py [CASE ...]

Each side has a process of its own. They take turns, and the best warm time counts.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from measure import machine, print_table, process, release

# How many warm calls each side gets.
ROUNDS = {
    "tanh-eta": 15,
    "wide-tanh-four": 15,
    "spline-gradient": 2,
    "erf-sweep": 5,
    "relu-eta": 30,
    "relu-four": 3,
    "erf-sixteen": 3,
}


@functools.cache
def call(name: str) -> Callable[[], Any]:
    """jaxscm is imported only here, once the process knows which one to take."""
    import jax
    import references
    import sweep_rivals as rivals

    import jaxscm as scm

    if name == "erf-sweep":
        problem = scm.Scenario("erf", "erf", np.eye(3)), scm.State(*rivals.ERF_START)
        over = {"eta": np.linspace(0.1, 0.5, 1024)}
        return lambda: scm.sweep(*problem, rivals.ERF_ALPHA, over, progress=False).R.values
    if name == "spline-gradient":
        start = references.problem("tanh-eta")[1]

        def error(values: jax.Array) -> jax.Array:
            scenario = scm.Scenario(scm.activations.Spline(values), "swish", np.eye(2), 0.5)
            return scm.solve(scenario, start, [40]).eps_g[-1]

        return functools.partial(jax.jit(jax.grad(error)), scm.trainable.spline("gelu", 32).values)
    if name in references.CASES:
        problem = references.problem(name)
    else:
        g, K, end = ("relu", 4, 300) if name == "relu-four" else ("erf", 16, 2000)
        start = scm.random_start(K, np.eye(K), dim=1000, key=0, norm=0.5)
        problem = scm.Scenario(g, g, np.eye(K), 1.6 / K), start, np.linspace(0, end, 11)
    return lambda: scm.solve(*problem).R


def timed(name: str) -> tuple[float, np.ndarray]:
    run, began = call(name), time.perf_counter()
    result = np.asarray(run())
    return time.perf_counter() - began, result


def row(name: str, sides: list[Any]) -> list[str]:
    (first_then, then), (first_now, now) = (side.apply(timed, [name]) for side in sides)
    rounds = [[side.apply(timed, [name])[0] for side in sides] for _ in range(ROUNDS[name])]
    before, after = np.min(rounds, axis=0)
    times = (f"{1e3 * x:,.1f} ms" for x in (before, after))
    gap, first = np.abs(now - then).max(), f"{first_then:.0f} s, {first_now:.0f} s"
    return [name, *times, f"{before / after:.3g}", f"{gap:.0e}", first]


def main() -> None:
    print(machine(), end="\n\n")
    with release() as folder, process(folder) as old, process() as ours:
        header = ["case", "release", "now", "speed-up", "largest difference", "first calls"]
        print_table(header, (row(name, [old, ours]) for name in sys.argv[1:] or ROUNDS))


if __name__ == "__main__":
    main()
