"""Design the activation with which K = 2 units best learn a ReLU teacher with M = 3."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from common import best_rate, flags, with_error

import jaxscm as scm

START = scm.State(Q=[[0.3, 0.05], [0.05, 0.45]], R=[[0.12, -0.03, 0.05], [0.02, 0.09, -0.04]])
ALPHA = np.linspace(0, 50, 101)
RATES = np.geomspace(0.003, 10, 36)
EXACT = ["relu", "leaky_relu", "linear"]
NAMED = [*EXACT, "elu", "gelu", "swish", "mish", "softplus", "square"]
NAMED += ["erf", "tanh", "sigmoid", "hard_tanh", "sin"]
# One program then serves every rate of a scan. The table shows how accurate each result is.
SERIES = {"method": scm.methods.PairSeries(order=24, tolerance=0.1), "resolution": 128}


def run(student: object, eta: float, throw: bool = True) -> scm.Curve:
    scenario = scm.Scenario(student, "relu", scm.isotropic_teacher(3), eta)
    options = {} if isinstance(student, str) and student in EXACT else SERIES
    return scm.solve(scenario, START, ALPHA, rtol=1e-6, max_steps=500, throw=throw, **options)


def at_its_best(name: str) -> scm.Curve:
    return run(name, best_rate(lambda eta: run(name, eta, throw=False), RATES))


def designed(steps: int) -> scm.Curve:
    def loss(params: tuple[scm.activations.Spline, float]) -> float:
        return scm.objectives.final_log_error(run(params[0], jnp.exp(params[1])))

    first = scm.trainable.spline("gelu"), np.log(0.3)
    student, log_eta = scm.optimize(loss, first, optax.lbfgs(), steps, patience=5).params
    return run(student, jnp.exp(log_eta))


def draw(curves: dict[str, scm.Curve], runs: dict[str, scm.Simulation]) -> plt.Figure:
    figure, (shapes, errors, finals) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    for n, name in enumerate(runs):
        scm.plot.activation({name: curves[name].scenario.student}, ax=shapes, color=f"C{n}")
        scm.plot.learning_curve(curves[name], ax=errors, color=f"C{n}")
        scm.plot.learning_curve(runs[name], ax=errors, color=f"C{n}")
    errors.set_title("theory (lines) and SGD (circles)", fontsize="medium")
    colours = [f"C{list(runs).index(name)}" if name in runs else "0.7" for name in curves]
    finals.barh(list(curves), [curve.eps_g[-1] for curve in curves.values()], color=colours)
    finals.set_xlabel(r"$\epsilon_g(50)$ at the best $\eta$", fontsize="large")
    finals.invert_yaxis()
    return figure


def main() -> None:
    parser = flags(__doc__, steps=50, dim=4000)
    parser.add_argument("--rivals", nargs="+", default=NAMED, choices=NAMED, metavar="NAME")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    best = designed(arguments.steps)
    scm.save(arguments.out / "designed-activation.nc", best.scenario.student)
    named = sorted(map(at_its_best, arguments.rivals), key=lambda curve: curve.eps_g[-1])
    curves = {"designed": best} | {curve.scenario.student.name: curve for curve in named}
    runs = {
        name: scm.simulate(curves[name].scenario, START, ALPHA[::5], dim=arguments.dim, runs=16)
        for name in [*list(curves)[:2], *({"relu"} & set(list(curves)[2:]))]
    }

    print("| student | best η | ε_g(50) | ratio | truncation error | SGD |\n" + "| --- " * 6 + "|")
    for name, curve in curves.items():
        error = curve.eps_g[-1]
        sgd = with_error(np.asarray(runs[name].eps_g[:, -1]), 4) if name in runs else ""
        print(
            f"| {name} | {curve.scenario.eta:.3g} | {error:.4f} | {error / best.eps_g[-1]:.2f} "
            f"| {curve.truncation_error:.0e} | {sgd} |"
        )
    draw(curves, runs).savefig(arguments.out / "designed-activation.png", dpi=90)


if __name__ == "__main__":
    main()
