"""The η² term without a closed form in wide networks, with default settings.

    python benchmarks/eta_term_width.py [sgd] [growth]

Each row has a fresh process, whose peak memory includes the compiler's.
"""

import sys

import numpy as np
from measure import first_and_warm, in_a_fresh_process, machine, peak_memory, print_table
from references import error, plain_erf, problem

import jaxscm as scm


def beside_sgd(name: str) -> list[str]:
    arguments = problem(name)
    curve, first, warm = first_and_warm(lambda: scm.solve(*arguments))
    memory = f"{peak_memory() / 1e9:.2f} GB"
    sgd = first_and_warm(lambda: scm.simulate(*arguments, dim=1000, runs=1))[2]
    times = f"{first:.0f} s", f"{warm:.2f} s", f"{sgd:.2f} s"
    return [name, str(curve.method.order), f"{error(curve, name):.0e}", *times, memory]


def growth(K: int) -> list[str]:
    """erf as a plain function, with η = 1.6/K up to α = 25 K. Its closed form is the truth."""
    exact = scm.Scenario("erf", "erf", np.eye(K), 1.6 / K)
    start = scm.random_start(K, exact.T, dim=1000, key=0, norm=0.5)
    scenario, alpha = (
        exact.replace(student=plain_erf, teacher=plain_erf),
        np.linspace(0, 25 * K, 11),
    )
    curve, first, warm = first_and_warm(lambda: scm.solve(scenario, start, alpha))
    memory, truth = f"{peak_memory() / 1e9:.2f} GB", scm.solve(exact, start, alpha)
    off = max(np.abs(getattr(curve, x) - getattr(truth, x)).max() for x in ("Q", "R", "eps_g"))
    return [
        str(K),
        str(curve.method.order),
        f"{off:.0e}",
        f"{first:.0f} s",
        f"{warm:.3g} s",
        memory,
    ]


def main() -> None:
    parts, header = sys.argv[1:] or ["sgd", "growth"], ["order", "error", "first call", "warm"]
    print(in_a_fresh_process(machine), end="\n\n")
    if "sgd" in parts:
        names = "wide-tanh-four", "wide-erf-eight", "wide-sin-twelve"
        rows = (in_a_fresh_process(beside_sgd, name) for name in names)
        print_table(["case", *header, "one run of SGD, d = 1,000", "peak memory"], rows)
    if "growth" in parts:
        rows = (in_a_fresh_process(growth, K) for K in (2, 4, 8, 16, 32))
        print_table(["K = M", *header, "peak memory"], rows)


if __name__ == "__main__":
    main()
