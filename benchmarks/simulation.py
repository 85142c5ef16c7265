"""The simulator's speed against NumPy loops.

python benchmarks/simulation.py
"""

import functools

import numpy as np
from measure import compare, machine, print_table

import jaxscm as scm

SCENARIO = scm.Scenario("tanh", "tanh", np.eye(2), eta=0.6)
START = scm.State([[0.3, 0.05], [0.05, 0.45]], [[0.12, -0.03], [0.02, 0.09]])
RUNS, DIM, END = 16, 1000, 4


def start_weights(rng: np.random.Generator) -> np.ndarray:
    root = np.linalg.cholesky(np.block([[START.Q, START.R], [START.R.T, SCENARIO.T]]))
    return root @ np.linalg.qr(rng.normal(size=(RUNS, DIM, 4)))[0].swapaxes(1, 2)


def run_by_run() -> np.ndarray:
    rng, rate = np.random.default_rng(0), float(SCENARIO.eta) / DIM
    weights = start_weights(rng)
    for W in weights:
        for _ in range(END * DIM):
            xi = rng.standard_normal(DIM)
            g = np.tanh(W @ xi)
            W[:2] += np.outer(rate * (1 - g[:2] ** 2) * (g[2] + g[3] - g[0] - g[1]), xi)
    return np.mean(weights[:, :2] @ weights[:, 2:].swapaxes(1, 2), axis=0)


def all_runs_at_once() -> np.ndarray:
    rng, rate = np.random.default_rng(0), float(SCENARIO.eta) / DIM
    W, signs = start_weights(rng), np.array([[-1.0, -1, 1, 1]])
    for _ in range(END * DIM):
        xi = rng.standard_normal((RUNS, DIM))
        g = np.tanh(W @ xi[..., None])
        W[:, :2] += rate * (1 - g[:, :2] ** 2) * (signs @ g) * xi[:, None]
    return np.mean(W[:, :2] @ W[:, 2:].swapaxes(1, 2), axis=0)


def ours(inputs: str) -> np.ndarray:
    """The NumPy loops measure no test error, so this measures next to none."""
    runs = scm.simulate(SCENARIO, START, [END], dim=DIM, runs=RUNS, inputs=inputs, test_examples=1)
    return np.mean(runs.R[:, -1], axis=0)


def speed() -> None:
    contenders = {
        "NumPy, run by run": run_by_run,
        "NumPy, all runs at once": all_runs_at_once,
        "jaxscm": functools.partial(ours, "gaussian"),
        "jaxscm, ±1 inputs": functools.partial(ours, "binary"),
    }
    timings = compare(contenders, np.asarray(scm.solve(SCENARIO, START, [END]).R[-1]), rounds=3)
    rows = (
        [
            name,
            f"{1e6 * timing.seconds / (RUNS * END * DIM):.1f} µs",
            f"{timing.seconds / timings['jaxscm'].seconds:.1f}",
            f"{timing.error:.3f}",
        ]
        for name, timing in timings.items()
    )
    print_table(["SGD", "per example", "relative to jaxscm", "mean R from theory"], rows)


if __name__ == "__main__":
    print(machine(), end="\n\n")
    speed()
