import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import every_compilation, references, scenario

import jaxscm as scm
from jaxscm import objectives
from jaxscm.activations import swish

LINEAR, ONE = scm.Scenario("linear", "linear", [[1]]), scm.State([[0.25]], [[0.1]])


def log_error(eta):
    """Exactly ln 0.525 + 10 (η² − 2η), which diverges by the end from η = 2.6 on."""
    return objectives.final_log_error(scm.solve(LINEAR.replace(eta=eta), ONE, [10]))


def test_a_swish_student_finds_its_teachers_beta_in_one_compilation():
    traces = []

    def error(student):
        traces.append(student)
        return scm.solve(scenario(student, "swish:1.7", T=[[1]]), ONE, [20]).eps_g[-1]

    best = scm.optimize(error, swish(0.7), optax.adam(0.05), steps=200)
    assert best.params.beta == pytest.approx(1.7, abs=1e-2)
    assert len(traces) == 2  # For the gradient, and for the check with finer solves.
    assert best.gain_survives
    assert best.losses.shape == best.history.beta.shape == (201,)
    assert best.params.beta == best.history.beta[best.losses.argmin()]
    assert best.loss == best.losses.min() < 1e-4 * best.losses[0]


@pytest.mark.parametrize(
    "optimizer",
    [optax.sgd(1.0), optax.chain(optax.scale(40), optax.lbfgs(scale_init_precond=False))],
)
def test_steps_that_diverge_or_turn_a_rate_negative_are_taken_back(optimizer):
    best = scm.optimize(log_error, 0.2, optimizer, steps=12)
    assert best.rejected["DIVERGED"] > 0
    assert np.isfinite(best.losses).all()
    assert best.loss == pytest.approx(
        np.log(0.525) + 10 * (best.params**2 - 2 * best.params).item()
    )
    assert best.loss < best.losses[0] - 4


def test_failures_are_heard_through_a_cond_under_vmap():
    one = jax.jit(lambda eta: jax.lax.cond(eta > 0, log_error, jnp.sin, eta))
    best = scm.optimize(lambda eta: jax.vmap(one)(eta[None]).sum(), 0.2, optax.sgd(1.0), steps=12)
    assert best.rejected["DIVERGED"] > 0
    assert best.loss < best.losses[0] - 4


def test_failures_are_heard_through_jit_and_vmap_and_raise_again_afterwards():
    worst = jax.jit(lambda eta: jax.vmap(log_error)(eta * jnp.array([1, 2])).max())
    with pytest.raises(scm.SolveError, match=r"cannot start.*dynamics diverge"):
        scm.optimize(worst, 1.9, optax.adam(0.1))
    with pytest.raises(Exception, match="The run diverged"):
        worst(1.9).block_until_ready()


def test_a_promising_point_gets_finer_averages():
    """A traced β hides that the first resolution is too low for it."""

    def error(beta, resolution=None):
        problem = scenario(swish(beta), "gelu", T=[[1]])
        return scm.solve(problem, ONE, [5], resolution=resolution).eps_g[-1]

    best = scm.optimize(error, 8.0, optax.sgd(0.1), steps=0)
    assert best.loss == pytest.approx(float(error(8.0)), abs=1e-7)
    with pytest.raises(scm.SolveError, match="lose accuracy"):
        scm.optimize(lambda beta: error(beta, 128), 8.0, optax.sgd(0.1))


def test_a_second_optimisation_with_other_numbers_compiles_nothing():
    def designed(eta, end, first):
        def error(beta):
            problem = scenario(swish(beta), "gelu", T=[[1]], eta=eta)
            return scm.solve(problem, ONE, [end]).eps_g[-1]

        best = scm.optimize(error, first, optax.adam(0.01), steps=3)
        return best, error

    designed(1.0, 5.0, 1.2)
    before = len(every_compilation())
    best, error = designed(0.7, 3.0, 1.4)
    assert every_compilation()[before:] == []
    assert best.loss == pytest.approx(float(error(float(best.params))), abs=1e-7)


def test_it_says_whether_it_has_converged():
    short, long = (scm.optimize(log_error, 0.2, optax.sgd(0.02), steps) for steps in (2, 30))
    assert (short.converged, long.converged) == (False, True)
    assert short.gradient_norm == pytest.approx(20 * (1 - float(short.params)), rel=1e-5)
    assert "not converged" in repr(short)
    assert long.refined_loss == pytest.approx(np.log(0.525) - 10, abs=1e-4)


def test_a_gain_that_comes_from_a_cut_series_does_not_survive():
    """Two terms see nothing of a cubic, so what it costs the true error goes unnoticed."""

    def error(c):
        student = scm.activations.HermiteSeries([0, c, 0, 3 * (c - 0.5)])
        problem = scenario(student, "linear", T=[[1]])
        return scm.solve(problem, scm.State([[1]], [[0.9]]), [1e-3], order=2).eps_g[-1]

    with pytest.warns(scm.OptimizationWarning, match="by finer solves"):
        best = scm.optimize(error, 0.5, optax.sgd(0.5), steps=5)
    assert best.loss < best.losses[0] < best.refined_loss
    assert not best.gain_survives


def valley(p):
    return (1 - p["x"][0]) ** 2 + p["steepness"] * (p["x"][1] - p["x"][0] ** 2) ** 2


def test_any_pytree_and_an_early_stop():
    first = {"x": [-1.0, np.float32(1)], "steepness": 2, "label": "kept"}
    best = scm.optimize(valley, first, optax.lbfgs(), steps=500, patience=5, progress=False)
    np.testing.assert_allclose(best.params["x"], 1, atol=1e-5)
    assert (best.params["steepness"], best.params["label"]) == (2, "kept")
    assert len(best.losses) < 100
    assert "loss 4 →" in repr(best)


def test_a_wall_that_no_step_avoids_ends_the_search_with_a_warning():
    with pytest.warns(scm.OptimizationWarning, match="however short.*not finite"):
        best = scm.optimize(lambda x: jnp.where(x < 0, jnp.nan, x), 1.0, optax.sgd(0.3))
    assert 0 <= best.params < 1e-8


def test_an_interruption_keeps_the_work(capsys):
    def update(gradient, count, params):
        if count == 3:
            raise KeyboardInterrupt
        return -0.25 * gradient, count + 1

    impatient = optax.GradientTransformation(lambda _: 0, update)
    with pytest.warns(scm.OptimizationWarning, match="after 3 steps: it was interrupted"):
        best = scm.optimize(jnp.square, 8.0, impatient, progress=True)
    assert best.history.tolist() == [8, 4, 2, 1]
    assert "best loss 1" in capsys.readouterr().err


def test_objectives_of_an_exponential_decay():
    alpha = np.linspace(0, 10, 201)
    curve = scm.solve(LINEAR, ONE, alpha, rtol=1e-9)
    assert objectives.final_log_error(curve) == pytest.approx(np.log(0.525) - 10, abs=1e-5)
    assert objectives.area_under_curve(curve) == pytest.approx(0.525 * (1 - np.exp(-10)), rel=3e-4)
    assert objectives.area_under_curve(curve, log=True) == pytest.approx(10 * np.log(0.525) - 50)
    times = jax.vmap(lambda target: objectives.time_to_error(curve, target))
    np.testing.assert_allclose(times(jnp.array([1e-3, 1, 1e-9])), [np.log(525), 0, np.nan], 1e-6)
    assert np.isfinite(objectives.final_log_error(scm.solve(LINEAR, ONE, 20 * alpha)))


def test_the_time_to_an_error_has_a_slope_without_jumps(curve):
    slope = jax.vmap(jax.grad(lambda target: objectives.time_to_error(curve, target)))
    left, right = (slope(curve.eps_g[1:6] * (1 + side)) for side in (1e-12, -1e-12))
    np.testing.assert_allclose(left, right, rtol=1e-4)


def test_objectives_of_a_simulation_are_one_for_each_run(runs):
    assert objectives.area_under_curve(runs).shape == runs.status.shape
    assert objectives.time_to_error(runs, 100).tolist() == [0] * len(runs.status)


def test_the_functional_derivative_integrates_to_the_reference_slope():
    case = references()["slope-beta-swish"]
    problem = scm.Scenario(**case["scenario"])
    result = scm.functional_derivative(problem, scm.State(**case["start"]), case["alpha"])
    change = jax.jacfwd(lambda beta: swish(beta)(result.x))(1.3)
    slope = np.trapezoid(result.values * change, result.x)
    assert slope == pytest.approx(case["expected"]["slope"], rel=1e-5)


def test_scaling_a_shared_activation_imitates_a_larger_rate():
    """With g → cg, ln ε_g gains 2 ln c and η a factor c², which the functional derivative knows."""
    problem, options = scm.Scenario("erf", "erf", [[1]], eta=0.8), {"spacing": 0.25}
    result = scm.functional_derivative(
        problem, ONE, [5], of="both", objective=objectives.final_log_error, **options
    )
    by_eta = scm.sensitivity(problem, ONE, [5])
    expected = 2 + 2 * 0.8 * by_eta["eta"][-1] / by_eta.curve.eps_g[-1]
    slope = np.trapezoid(result.values * problem.student(result.x), result.x)
    assert slope == pytest.approx(float(expected), rel=1e-3)


ADAM = optax.adam(0.05)
OPTIMIZERS = {
    **{
        name: functools.partial(getattr(optax, name), 0.05)
        for name in """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad
        fromage lamb lars lion novograd optimistic_gradient_descent radam rmsprop rprop sgd sign_sgd
        sm3 yogi""".split()  # noqa: SIM905
    },
    "polyak_sgd": optax.polyak_sgd,
    "lookahead": lambda: optax.lookahead(ADAM, 3, 0.5),
    "lookahead in a chain": lambda: optax.chain(optax.clip(1), optax.lookahead(ADAM, 3, 0.5)),
    "lookahead before a state": lambda: optax.chain(optax.lookahead(ADAM, 3, 0.5), optax.ema(0.1)),
    "lookahead after a state": lambda: optax.chain(optax.trace(0.5), optax.lookahead(ADAM, 3, 0.5)),
    "MultiSteps": lambda: optax.MultiSteps(ADAM, 2),
    "sam": lambda: optax.contrib.sam(ADAM, optax.sgd(0.01)),
    "opaque sam": lambda: optax.contrib.sam(ADAM, optax.sgd(0.01), opaque_mode=True),
}


def bowl(p):
    return (p["a"] - 1) ** 2 + jnp.sum((p["b"] - p["n"]) ** 2)


MIXED = {"a": 0.3, "b": np.array([0.5, 1.0, 1.5]), "n": 2}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optaxs_own_list_descends(name):
    result = scm.optimize(bowl, MIXED, OPTIMIZERS[name](), steps=4)
    assert result.loss == pytest.approx(float(bowl(result.params))) and result.loss < bowl(MIXED)


def test_a_link_that_changes_nothing_leaves_lookahead_as_it_is():
    plain = OPTIMIZERS["lookahead"]()
    one, other = (
        scm.optimize(bowl, MIXED, x, 7) for x in (plain, optax.chain(optax.clip(99), plain))
    )
    np.testing.assert_array_equal(one.losses, other.losses)


def test_optimisers_that_make_no_sense_here_are_refused_by_name():
    with pytest.raises(ValueError, match="sophia needs second derivatives"):
        scm.optimize(bowl, MIXED, optax.contrib.sophia(0.05))
    with pytest.raises(ValueError, match="dpsgd needs a gradient for each example"):
        scm.optimize(bowl, MIXED, optax.contrib.dpsgd(0.05, 1.0, 0.1, 0))
