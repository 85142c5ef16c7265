"""Error against time for one warm solve, beside two rivals, all in one run.

    python benchmarks/error_vs_time.py [plot.png]

jaxscm is timed as users call it: validation, ε_g, the error estimate and the copy to the host are
included. The rivals compute the overlaps alone. At each error, each side runs its fastest setting.
"""

import functools
import sys
from collections.abc import Callable

import diffrax
import numpy as np
from baseline import solve_erf
from matplotlib.figure import Figure
from measure import Timing, compare, fastest_within, machine, print_table
from numpy_series import make_solver
from scipy.special import expit, ndtr

import jaxscm as scm

Runs = dict[str, Callable[[], np.ndarray]]
ERRORS = (1e-6, 1e-7, 1e-8)


def our_runs(scenario: scm.Scenario, start: scm.State, alpha: np.ndarray, with_Q: bool) -> Runs:
    def run(**options: object) -> np.ndarray:
        curve = scm.solve(scenario, start, alpha, **options)
        return np.concatenate([curve.Q, curve.R], axis=2) if with_Q else np.asarray(curve.R)

    runs: Runs = {"default": run}
    for solver, rtols in ((None, (1e-6, 1e-7, 1e-8)), (diffrax.Tsit5(), (1e-5, 1e-6, 1e-7))):
        for rtol in rtols:
            name = f"{'Tsit5' if solver else 'Stabilized6'}, rtol {rtol:.0e}"
            runs[name] = functools.partial(run, solver=solver, rtol=rtol)
    return runs


def gelu_learns_swish() -> tuple[Runs, Runs, np.ndarray]:
    Q, R, T, alpha = (
        np.diag([0.1, 0.2]),
        1e-3 * np.eye(2),
        np.diag([1.0, 2]),
        np.arange(0, 101, 10.0),
    )

    def series(order: int, method: str, rtol: float) -> Callable[[], np.ndarray]:
        solve = make_solver(lambda x: x * ndtr(x), lambda x: x * expit(x), T, order)
        return functools.partial(solve, Q, R, alpha, method, rtol)

    settings = [(28, 1e-6), (28, 3e-7), (32, 1e-7), (36, 3e-8), (40, 1e-8), (40, 1e-9), (48, 1e-10)]
    rivals = {
        f"{method}, N = {order}, rtol {rtol:.0e}": series(order, method, rtol)
        for method in ("LSODA", "RK45", "DOP853")
        for order, rtol in settings
    }
    ours = our_runs(scm.Scenario("gelu", "swish", T, small_eta=True), scm.State(Q, R), alpha, True)
    return ours, rivals, series(100, "DOP853", 1e-13)()


def erf_three() -> tuple[Runs, Runs, np.ndarray]:
    Q, R, alpha = np.diag([0.1, 0.25, 0.4]), 1e-3 * np.eye(3), np.linspace(0, 3000, 31)
    rivals = {
        f"rtol {rtol:.0e}": functools.partial(solve_erf, Q, R, 0.1, alpha, rtol)
        for rtol in (1e-7, 1e-8, 1e-9, 1e-10, 1e-11)
    }
    ours = our_runs(scm.Scenario("erf", "erf", np.eye(3), eta=0.1), scm.State(Q, R), alpha, False)
    return ours, rivals, solve_erf(Q, R, 0.1, alpha, 1e-13)


def report(ours: dict[str, Timing], theirs: dict[str, Timing], rival: str) -> None:
    def cell(name: str, timing: Timing) -> str:
        return f"{1e3 * timing.seconds:.1f} ms ({name})"

    rows = []
    for error in ERRORS:
        us, them = fastest_within(ours, error), fastest_within(theirs, error)
        rows.append(
            [f"{error:.0e}", cell(*us), cell(*them), f"{them[1].seconds / us[1].seconds:.3g}"]
        )
    error, seconds, first_call = ours["default"]
    print(f"Defaults: error {error:.0e} in {1e3 * seconds:.1f} ms; first call {first_call:.1f} s\n")
    print_table(["error at most", "jaxscm", rival, "speed-up"], rows)


def main() -> None:
    print(machine(), end="\n\n")
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    cases = (gelu_learns_swish, "NumPy + SciPy series"), (erf_three, "Numba + LSODA")
    for ax, (case, rival) in zip(figure.subplots(1, 2), cases, strict=True):
        our_settings, their_settings, truth = case()
        timings = compare(our_settings | their_settings, truth)
        ours, theirs = ({name: timings[name] for name in x} for x in (our_settings, their_settings))
        print(f"## {case.__name__}\n")
        report(ours, theirs, rival)
        for label, side in (("jaxscm", ours), (rival, theirs)):
            errors, seconds, _ = np.array(list(side.values())).T
            ax.loglog(1e3 * seconds, errors, "o", label=label)
        ax.set(xlabel="time (ms)", ylabel="largest error", title=case.__name__.replace("_", " "))
        ax.set_xlim(0.5, 300)
        ax.legend()
    for path in sys.argv[1:]:
        figure.savefig(path, dpi=120)


if __name__ == "__main__":
    main()
