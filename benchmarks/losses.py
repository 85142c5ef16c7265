"""Other losses, classes and clusters: beside the squared loss, beside SGD, and by width.

python benchmarks/losses.py [single] [sgd] [growth] [corners]

The last part takes over an hour, and runs only if it is named.
"""

import functools
import sys
import time
import warnings

import numpy as np
from measure import compare, first_and_warm, in_a_fresh_process, machine, peak_memory, print_table
from references import error, problem

import jaxscm as scm

ALPHA = np.linspace(0, 20, 11)


def first_call(name: str) -> float:
    return first_and_warm(lambda: scm.solve(*problem(name)))[1]


def last_error(function: object, *arguments: object, **options: object) -> np.ndarray:
    return np.asarray(function(*arguments, **options).eps_g)[..., -1].mean()


def single_rows() -> list[list[str]]:
    """Each beside the same run with the squared loss and tanh."""
    names = "rule-hebb", "rule-perceptron", "rule-adatron", "logistic-flips", "clusters-uneven"
    problems = {f"`{name}`": problem(name) for name in names}
    start = problem("rule-hebb")[1]
    tanh = scm.Scenario("tanh", "tanh", [[1]])
    relu = scm.Scenario("relu", "relu", [[1]])
    gelu = scm.Scenario("gelu", "gelu", [[1]])
    others = {
        "tanh, hinge": tanh.replace(loss="hinge", classify=True),
        "tanh, hinge, label noise": tanh.replace(loss="hinge", classify=True, noise_std=0.3),
        "tanh, absolute": tanh.replace(loss="absolute", eta=0.3),
        "tanh, Huber": tanh.replace(loss="huber:0.3"),
        "tanh, Huber, label noise": tanh.replace(loss="huber:0.3", noise_std=0.3),
        "ReLU, hinge": relu.replace(loss="hinge", classify=True),
        "ReLU, absolute": relu.replace(loss="absolute", eta=0.3),
        "ReLU, Huber": relu.replace(loss="huber:0.3"),
        "gelu, hinge": gelu.replace(loss="hinge", classify=True),
        "gelu, absolute": gelu.replace(loss="absolute", eta=0.3),
        "gelu, Huber": gelu.replace(loss="huber:0.3"),
        "elu, Huber": scm.Scenario("elu", "elu", [[1]], loss="huber:0.3"),
    }
    problems |= {name: (scenario, start, ALPHA) for name, scenario in others.items()}
    rows = []
    for name, (scenario, start, alpha) in problems.items():
        plain = tanh.replace(eta=scenario.eta, noise_std=scenario.noise_std)
        runs = {
            "ours": functools.partial(last_error, scm.solve, scenario, start, alpha),
            "plain": functools.partial(last_error, scm.solve, plain, start, alpha),
        }
        ours, theirs = (x.seconds for x in compare(runs, 0, rounds=3).values())
        rows.append(
            [name, f"{1e3 * ours:.1f} ms", f"{1e3 * theirs:.1f} ms", f"{ours / theirs:.1f}"]
        )
    return rows


def beside_sgd(name: str) -> list[str]:
    runs = {
        "solve": functools.partial(last_error, scm.solve, *problem(name)),
        "simulate": functools.partial(last_error, scm.simulate, *problem(name), dim=1000, runs=8),
    }
    ours, sgd = (x.seconds for x in compare(runs, 0, rounds=1).values())
    first, plain = (in_a_fresh_process(first_call, x) for x in (name, "tanh-eta"))
    return [
        f"`{name}`",
        f"{error(scm.solve(*problem(name)), name):.0e}",
        *(f"{1e3 * ours:.0f} ms", f"{1e3 * sgd:.0f} ms", f"{sgd / ours:.1f}"),
        *(f"{first:.1f} s", f"{first / plain:.1f}"),
    ]


def of_width(K: int, M: int) -> list[str]:
    scenario = scm.Scenario("erf", "erf", np.eye(M), loss="logistic", classify=True)
    start = scm.random_start(K, scenario.T, dim=12, key=0, norm=0.6)
    curve, first, warm = first_and_warm(lambda: scm.solve(scenario, start, ALPHA, progress=False))
    return [
        f"{K}, {M}",
        str(curve.settings.resolution),
        f"{curve.truncation_error:.0e}",
        f"{first:.0f} s",
        f"{warm:.2g} s",
        f"{peak_memory() / 1e9:.2f} GB",
    ]


def with_corners(g: str, loss: str, K: int, M: int | None) -> list[str]:
    """One call, with all its tries. No M stands for the XOR mixture."""
    signs = np.resize([1.0, -1.0], K)
    if M is None:
        scenario = problem("clusters-xor")[0].replace(student=g, loss=loss, classify=True)
        R = np.array([[7, 1], [-1, 6], [-8, 2], [2, -6], [4, 3], [-2, 4]])[:K] / 20
        start = scm.State(R @ R.T + 0.25 * np.eye(K), R, 0.6 * signs)
    else:
        classify = loss in ("logistic", "hinge")
        scenario = scm.Scenario(g, g, np.eye(M), eta=0.5, loss=loss, classify=classify)
        start = scm.random_start(K, scenario.T, dim=12, key=0, norm=0.6)
        if classify and g == "relu":  # Its classes need weights of both signs.
            scenario = scenario.replace(teacher_v=np.resize(signs, M))
            start = scm.State(start.Q, start.R, signs)
    warnings.simplefilter("ignore", scm.AccuracyWarning)  # The status says as much.
    began = time.perf_counter()
    curve = scm.solve(scenario, start, ALPHA, progress=False)
    return [
        f"{g}, {loss}, K = {K}, " + ("XOR" if M is None else f"M = {M}"),
        scm.Status(int(curve.status)).name,
        str(curve.settings.resolution),
        f"{curve.truncation_error:.0e}",
        f"{time.perf_counter() - began:.0f} s",
        f"{peak_memory() / 1e9:.2f} GB",
    ]


CORNERS = [
    ("erf", "hinge", 3, 3),
    ("tanh", "huber:0.3", 3, 3),
    ("tanh", "absolute", 3, 3),
    ("gelu", "logistic", 6, None),
    ("relu", "logistic", 4, None),
    ("relu", "logistic", 6, None),
    ("relu", "huber:0.3", 2, 2),
    ("relu", "logistic", 3, 3),
    ("relu", "hinge", 3, 3),
    ("relu", "huber:0.3", 3, 3),
    ("relu", "absolute", 2, 2),
    ("relu", "absolute", 1, 2),
    ("erf", "hinge", 1, 5),
    ("tanh", "huber:0.3", 1, 5),
]

if __name__ == "__main__":
    parts = sys.argv[1:] or ["single", "sgd", "growth"]
    print(machine())
    if "single" in parts:
        print_table(["one unit", "warm", "squared loss and tanh", "ratio"], single_rows())
    if "sgd" in parts:
        header = ["case", "error", "warm", "SGD", "speed-up", "first call", "over `tanh-eta`'s"]
        names = "rule-perceptron", "logistic-committee", "clusters-xor", "huber-tanh"
        print_table(header, map(beside_sgd, names))
    if "growth" in parts:
        shapes = (1, 1), (2, 1), (2, 2), (3, 2), (3, 3)
        header = ["K, M", "resolution", "estimated error", "first call", "warm", "memory"]
        print_table(header, (in_a_fresh_process(of_width, *x) for x in shapes))
    if "corners" in parts:
        header = ["case", "status", "resolution", "estimated error", "first call", "memory"]
        print_table(header, (in_a_fresh_process(with_corners, *x) for x in CORNERS))
