"""Design the schedule η(α) with the lowest ε_g at α = 150, for erf with K = M = 3."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from common import best_rate, flags, with_error

import jaxscm as scm

START = scm.State(Q=np.diag([0.1, 0.25, 0.4]), R=0.05 * np.eye(3))
ALPHA = np.linspace(0, 150, 301)
# The best rate changes quickly only at the two ends.
KNOTS = np.r_[0:5:1, 5:135:5, 135:151:1]


def run(eta: object, throw: bool = True) -> scm.Curve:
    scenario = scm.Scenario("erf", "erf", scm.isotropic_teacher(3), eta)
    return scm.solve(scenario, START, ALPHA, throw=throw)


def schedule(log_values: np.ndarray) -> scm.schedules.piecewise_linear:
    return scm.schedules.piecewise_linear(KNOTS, jnp.exp(log_values))


def draw(curves: dict[str, scm.Curve], runs: dict[str, scm.Simulation]) -> plt.Figure:
    figure, (rates, errors) = plt.subplots(1, 2, figsize=(8.4, 3.4), layout="constrained")
    scm.plot.schedule({name: curve.scenario.eta for name, curve in curves.items()}, ax=rates)
    for n, name in enumerate(curves):
        scm.plot.learning_curve(curves[name], ax=errors, color=f"C{n}")
        scm.plot.learning_curve(runs[name], ax=errors, color=f"C{n}")
    errors.set_title("theory (lines) and SGD (circles)", fontsize="medium")
    return figure


def main() -> None:
    arguments = flags(__doc__, steps=200, dim=4000).parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    constant = best_rate(lambda eta: run(eta, throw=False), np.linspace(0.2, 2.4, 23))
    best = scm.optimize(
        lambda log_values: scm.objectives.final_log_error(run(schedule(log_values))),
        np.full(len(KNOTS), np.log(constant)),
        optax.lbfgs(),
        arguments.steps,
        patience=10,
    )
    scm.save(arguments.out / "designed-schedule.nc", schedule(best.params))
    curves = {"designed": run(schedule(best.params)), f"constant {constant:.3f}": run(constant)}
    runs = {
        name: scm.simulate(curve.scenario, START, ALPHA[::15], dim=arguments.dim, runs=16)
        for name, curve in curves.items()
    }

    print("| η | ε_g(150) | ratio | ln ε_g | ln ε_g of SGD |\n" + "| --- " * 5 + "|")
    for name, curve in curves.items():
        error, sgd = curve.eps_g[-1], with_error(np.log(runs[name].eps_g[:, -1]), 2)
        ratio = error / curves["designed"].eps_g[-1]
        print(f"| {name} | {error:.2e} | {ratio:.2f} | {np.log(error):.2f} | {sgd} |")
    draw(curves, runs).savefig(arguments.out / "designed-schedule.png", dpi=90)


if __name__ == "__main__":
    main()
