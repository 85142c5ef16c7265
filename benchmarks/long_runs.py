"""Long runs with default settings, beside the compiled script of `baseline.py`.

    python benchmarks/long_runs.py [race] [steps] [series] [slope]

The script gets its fastest tolerance that is right to 1e-6.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from baseline import solve_overlaps
from measure import compare, fastest_within, first_and_warm, machine, peak_memory, print_table
from references import CASES, problem

import jaxscm as scm

ERROR = 1e-6
RTOLS = (1e-6, 3e-7, 1e-7, 3e-8, 1e-8, 3e-9, 1e-9)


def overlaps(scenario: scm.Scenario, start: scm.State, alpha: Any) -> np.ndarray:
    curve = scm.solve(scenario, start, alpha)
    return np.concatenate([curve.Q, curve.R], axis=2)


def script(name: str, rtol: float) -> Callable[[], np.ndarray]:
    case = CASES[name]
    eta = case["scenario"]["eta"]
    rate = eta if isinstance(eta, dict) else {"eta0": eta, "tau": 1e300}
    start = np.array(case["start"]["Q"]), np.array(case["start"]["R"])
    others = np.array(case["alpha"]), rtol, case["scenario"]["noise_std"], rate["tau"]
    return lambda: np.concatenate(solve_overlaps(*start, rate["eta0"], *others), axis=2)


def race() -> None:
    rows = []
    ratios = []
    for name in ("long-annealing", "long-four-learn-two", "long-six"):
        scenario, start, alpha = problem(name)
        truth = np.concatenate([CASES[name]["expected"][x] for x in "QR"], axis=2)
        runs = {f"{rtol:g}": script(name, rtol) for rtol in RTOLS}
        runs["ours"] = functools.partial(overlaps, scenario, start, np.array(alpha))
        timings = compare(runs, truth, rounds=30)
        ours = timings.pop("ours")
        rtol, theirs = fastest_within(timings, ERROR)
        ratios.append(theirs.seconds / ours.seconds)
        steps = scm.solve(scenario, start, alpha).steps
        times = f"{1e3 * ours.seconds:.1f} ms", f"{1e3 * theirs.seconds:.1f} ms, rtol {rtol}"
        last = f"{ratios[-1]:.2f}", f"{ours.first_call:.1f} s"
        rows.append([f"`{name}`", str(steps), f"{ours.error:.0e}", *times, *last])
    print_table(["case", "steps", "error", "jaxscm", "script", "speed-up", "first call"], rows)
    print(f"Geometric mean: {np.exp(np.log(ratios).mean()):.2f}\n")


def steps() -> None:
    noisy = scm.Scenario("erf", "erf", np.eye(2), eta=0.5, noise_std=0.1)
    runs = {
        "K = 4, to 1e6": (noisy, 4, 1e6),
        "K = 8, to 1e6": (noisy, 8, 1e6),
        "K = 2, to 1e7": (noisy, 2, 1e7),
        "K = 2, to 1e9": (noisy, 2, 1e9),
        "both layers, to 1e6": (noisy.replace(eta=0.2, eta_v=0.5, teacher_v=[4, 4]), 2, 1e6),
    }
    rows = []
    for name, (scenario, K, end) in runs.items():
        start = scm.random_start(K, scenario.T, dim=1000, key=0)
        solve = functools.partial(scm.solve, scenario, start, np.geomspace(1, end, 25))
        curve, first, warm = first_and_warm(solve)
        times = f"{1e3 * warm:.0f} ms", f"{first:.1f} s"
        rows.append([name, str(curve.steps), *times, f"{peak_memory() / 1e6:.0f} MB"])
    print_table(["erf, M = 2", "steps", "warm", "first call", "peak memory so far"], rows)


def series() -> None:
    scenario, start, alpha = problem("long-tanh-three-learn-two")
    alpha = np.array(alpha)

    def up_to(end: float) -> np.ndarray:
        return np.asarray(scm.solve(scenario, start, alpha[alpha <= end]).eps_g[0])

    print_ratio({f"tanh to {end:g}": functools.partial(up_to, end) for end in (1e3, 1e6)})


def slope() -> None:
    for name in ("long-four-learn-two", "long-six"):
        scenario, start, alpha = problem(name)

        def error(eta: Any, given: Any = (scenario, start, alpha), **options: Any) -> Any:
            return scm.solve(given[0].replace(eta=eta), *given[1:], **options).eps_g[-1]

        eta = float(scenario.eta)
        above, below = (error(eta * factor, rtol=1e-11) for factor in (1.0001, 0.9999))
        off = jax.grad(error)(eta) * 2e-4 * eta / (above - below) - 1
        print(f"`{name}`: the slope in η is {abs(off):.0e} from finite differences.\n")
        for prefix, wrapped in (("", lambda f: f), ("under jit, ", jax.jit)):
            both = {f"{prefix}solve": wrapped(error), f"{prefix}slope": wrapped(jax.grad(error))}
            print_ratio({key: functools.partial(f, eta) for key, f in both.items()})


def print_ratio(runs: dict[str, Callable[[], Any]]) -> None:
    """Of each time to the first."""
    waited = {name: lambda run=run: np.asarray(run()) for name, run in runs.items()}
    timings = compare(waited, np.zeros(()), rounds=5)
    unit = next(iter(timings.values())).seconds
    rows = (
        [name, f"{1e3 * x.seconds:.1f} ms", f"{x.seconds / unit:.2f}", f"{x.first_call:.1f} s"]
        for name, x in timings.items()
    )
    print_table(["run", "warm", "ratio", "first call"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (race, steps, series, slope)}
    print(machine(), end="\n\n")
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
