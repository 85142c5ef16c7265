"""Whole curves with other losses, classes and clusters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import references
from scipy.integrate import solve_ivp

import jaxscm as scm
from jaxscm.cli import main

CASES = references()
ALPHA = np.linspace(0, 20, 11)
START = scm.State([[0.5]], [[0.1]])
LINEAR = scm.Scenario("linear", "linear", [[1]], classify=True)


def reference(name):
    case = CASES[name]
    return scm.Scenario(**case["scenario"]), scm.State(**case["start"]), np.array(case["alpha"])


def assert_like_sgd(scenario, start, alpha, expected, dim=400):
    runs = scm.simulate(scenario, start, alpha, dim=dim, runs=16)
    for name, theory in expected.items():
        values = getattr(runs, name)
        error = values.std(axis=0, ddof=1) / 4
        assert np.all(abs(values.mean(axis=0) - np.array(theory)) <= 4 * error + 2 / dim), name


def measures(curve):
    return {name: getattr(curve, name) for name in ("Q", "R", "v", "bias", "eps_g", "loss")}


def central(f, x, h=1e-3):
    return float(8 * (f(x + h) - f(x - h)) - f(x + 2 * h) + f(x - 2 * h)) / (12 * h)


def in_length_and_angle(rule, y):
    """The classic equations, from the averages of ψ along the student, across it, and of ψ²."""
    length, angle = y
    sin, cos, density = np.sin(angle), np.cos(angle), (2 * np.pi) ** -0.5
    wrong = (angle - sin * cos) / np.pi
    along, across, square = {
        "hebb": (2 * density * cos, 2 * density * sin, 1),
        "perceptron": (density * (cos - 1), density * sin, angle / np.pi),
        "adatron": (-length * wrong, length * sin**2 / np.pi, length**2 * wrong),
    }[rule]
    return along + square / (2 * length), -across / length + square * cos / (2 * sin * length**2)


@pytest.mark.parametrize(
    ("rule", "law"),
    [("hebb", (2e6 * np.pi) ** -0.5), ("perceptron", 0.27807e-2), ("adatron", 1.5e-6)],
)
def test_a_classic_rule_follows_its_equations_to_its_law(rule, law):
    alpha = np.append(0, np.geomspace(0.1, 1e6, 50))
    curve = scm.solve(LINEAR.replace(loss=rule), START, alpha)
    first = [0.5**0.5, np.arccos(0.1 / 0.5**0.5)]
    length, angle = solve_ivp(
        lambda _, y: in_length_and_angle(rule, y),
        *([0, 1e6], first, "LSODA", alpha),
        rtol=1e-12,
        atol=1e-16,
    ).y
    np.testing.assert_allclose(curve.eps_g, angle / np.pi, rtol=0, atol=1e-6)
    np.testing.assert_allclose(curve.Q[:, 0, 0], length**2, rtol=1e-7, atol=1e-6)
    assert curve.eps_g[-1] == pytest.approx(law, rel=0.02)


def test_the_rate_of_errors_is_right_however_far_the_weights_shrink():
    """AdaTron has no scale. With flips its angle settles, and its length decays for ever."""
    scenario = LINEAR.replace(loss="adatron", label_flip=0.1)
    curve = scm.solve(scenario, START, [100, 200, 2000])
    assert curve.Q[-1, 0, 0] < 1e-100
    np.testing.assert_allclose(curve.eps_g, curve.eps_g[0], rtol=0, atol=1e-6)
    tiny = scm.solve(scenario, scm.State(1e-30 * START.Q, 1e-15 * START.R), ALPHA)
    np.testing.assert_allclose(tiny.eps_g, scm.solve(scenario, START, ALPHA).eps_g, atol=1e-6)
    with pytest.raises(scm.SolveError, match="about to underflow"):
        scm.solve(scenario, START, [5000])


def test_a_student_may_start_from_nothing():
    curve = scm.solve(LINEAR.replace(loss="hebb"), scm.State([[0]], [[0]]), ALPHA)
    angle = np.arctan2(1, (2 * ALPHA / np.pi) ** 0.5)
    np.testing.assert_allclose(curve.eps_g, angle / np.pi, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "name", [x for x, case in CASES.items() if case["group"] == "losses" and "wrt" not in case]
)
def test_sgd_follows_a_reference_curve(name):
    assert_like_sgd(*reference(name), CASES[name]["expected"])


def test_hebbs_weights_may_grow_past_the_usual_runaway():
    runs = scm.simulate(LINEAR.replace(loss="hebb"), START, [3000], dim=10, runs=2)
    assert runs.Q.min() > 5e6


FADING = scm.schedules.piecewise_linear([0, 20], [0.5, 0])
MIXTURES = {
    "hinge": LINEAR.replace(
        loss="hinge", inputs=scm.Spectrum([2, 0.3]), noise_std=FADING, drift=0.02, eta_bias=0.3
    ),
    "absolute": scm.Scenario("erf", "erf", [[1]], 0.3, loss="absolute", eta_v=0.1, spherical=True),
    "squared": LINEAR.replace(inputs=scm.Clusters([[1], [-0.3]], [1, 2], [0.6, 1]), eta=0.3),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_loss_combines_with_the_rest_as_in_sgd(name):
    scenario = MIXTURES[name]
    assert_like_sgd(scenario, START, ALPHA, measures(scm.solve(scenario, START, ALPHA)))


class Margin(scm.Loss):
    """The hinge loss with any margin, written with a comparison."""

    margin: float
    needs_classes = True

    def value(self, output, label):
        return jnp.where(label * output < self.margin, self.margin - label * output, 0)


def test_a_users_loss_is_like_a_built_in_one(tmp_path):
    own = LINEAR.replace(loss=Margin(1.0))
    curve = scm.solve(own, START, ALPHA)
    built_in = scm.solve(LINEAR.replace(loss="hinge"), START, ALPHA)
    for name, found in measures(curve).items():
        np.testing.assert_allclose(found, getattr(built_in, name), atol=1e-7)
    assert_like_sgd(own, START, ALPHA, measures(curve))

    def error(margin, **options):
        return scm.solve(own.replace(loss=Margin(margin)), START, ALPHA, **options).eps_g[-1]

    expected = central(lambda x: error(x, rtol=1e-11), 1.0)
    assert jax.grad(error)(1.0) == pytest.approx(expected, rel=1e-5)

    over = {"loss.margin": [1.0, 2.0], "label_flip": [0, 0.2]}
    table = scm.sweep(own, START, ALPHA, over, store=tmp_path / "store")
    np.testing.assert_allclose(table["loss"][0, 0], curve.loss, atol=1e-7)
    assert table.eps_g[0, 0, -1] < table.eps_g[0, 1, -1] != table.eps_g[1, 1, -1]
    assert scm.load(tmp_path / "store").equals(table)

    scm.save(tmp_path / "curve.nc", curve)
    loaded = scm.load(tmp_path / "curve.nc")
    np.testing.assert_array_equal(loaded.loss, curve.loss)
    assert loaded.scenario.loss.parameters == {"margin": 1.0}
    with pytest.raises(ValueError, match="'Margin' is your own code"):
        scm.solve(loaded.scenario, START, ALPHA)


def test_a_loss_that_reads_a_changed_variable_is_a_new_loss(tmp_path):
    class Scaled(scm.Loss):
        def value(self, output, label):
            return -scale * label * output

    def results():
        scenario = LINEAR.replace(loss=Scaled())
        runs = scm.simulate(scenario, START, [1], dim=100, runs=1)
        return scm.rates(scenario, START).R[0, 0], runs.R[0, 0, 0, 0] - 0.1

    scale = 1.0
    first = np.array(results())
    scm.sweep(LINEAR.replace(loss=Scaled()), START, [1], {"eta": [1]}, store=tmp_path / "store")
    scale = 2.0
    np.testing.assert_allclose(results(), 2 * first, rtol=1e-9)
    with pytest.raises(ValueError, match="the code of the loss"):
        scm.sweep(LINEAR.replace(loss=Scaled()), START, [1], {"eta": [1]}, store=tmp_path / "store")


def test_a_slope_passes_the_kinks_and_steps_that_it_moves():
    """At a bias of zero, ReLU's kink and the loss's bend lie on the label's step."""
    scenario = scm.Scenario("relu", "erf", [[1]], loss="hinge", classify=True, eta_bias=0.2)

    def loss(bias, **options):
        return scm.solve(scenario, scm.State([[0.5]], [[0.1]], bias=[bias]), [5], **options).loss[0]

    assert jax.grad(loss)(0.0) == pytest.approx(central(lambda x: loss(x, rtol=1e-11), 0), rel=1e-5)


@pytest.mark.parametrize("student", ["relu", "hard_tanh"], ids=["by sectors", "by lines"])
def test_a_slope_moves_the_vertices_of_a_plane(student):
    def loss(c, **options):
        scenario = scm.Scenario(student, "relu", [[1]], loss=scm.losses.huber(c))
        return scm.solve(scenario, scm.State([[0.5]], [[0.1]]), [5], **options).loss[0]

    expected = central(lambda c: loss(c, rtol=1e-11), 0.3)
    assert jax.grad(loss)(0.3) == pytest.approx(expected, rel=1e-5)


def test_a_slope_moves_the_folds_of_a_plane():
    def drift(beta):
        scenario = scm.Scenario("gelu", scm.activations.swish(beta), [[1]], loss="absolute")
        return scm.rates(scenario, scm.State([[0.8]], [[0.7]])).R[0, 0]

    assert jax.grad(drift)(2.5) == pytest.approx(central(drift, 2.5, h=0.02), abs=2e-6)


def test_a_slope_by_the_clusters():
    scenario, start, alpha = reference("clusters-uneven")
    given = scenario.inputs

    def error(change):
        moved = scm.Clusters(given.centers + change, given.weights, given.std, given.labels)
        return scm.solve(scenario.replace(inputs=moved), start, alpha, rtol=1e-11).eps_g[-1]

    slopes = scm.sensitivity(scenario, start, alpha, "inputs.centers")["inputs.centers"]
    assert slopes[-1].sum() == pytest.approx(central(error, 0), rel=1e-5)


def test_the_best_rate_against_flips_is_found():
    scenario, start, _ = reference("logistic-flips")

    def error(log_eta):
        return scm.solve(scenario.replace(eta=jnp.exp(log_eta)), start, [10]).eps_g[-1]

    best = scm.optimize(error, 0.0, optax.lbfgs(), steps=6).params
    assert error(best) < min(error(best - 0.05), error(best + 0.05))


def test_a_fixed_point_is_where_a_run_ends_and_has_its_rate():
    scenario, start, _ = reference("logistic-flips")
    curve = scm.solve(scenario, start, [150, 160, 1000], rtol=1e-11)
    point = scm.fixed_point(scenario, scm.State([[4]], [[1.9]]))
    np.testing.assert_allclose(point.state.Q, curve.final.Q, atol=1e-7)
    assert point.eps_g == pytest.approx(float(curve.eps_g[-1]), abs=1e-7)
    distance = np.abs(curve.Q[:2, 0, 0] - point.state.Q[0, 0])
    rate = float(np.log(distance[1] / distance[0])) / 10
    assert point.eigenvalues[0].real == pytest.approx(rate, rel=0.01)


def test_a_seed_that_the_lattice_makes_up_is_flagged(optimized):
    """The exact run stays on its plateau, since its two units and teachers are alike."""

    class Squared(scm.Loss):
        def value(self, output, label):
            return (label - output) ** 2 / 2

    scenario = scm.Scenario("erf", "erf", np.eye(2), loss=Squared())
    start = scm.State(0.3 * np.eye(2), np.full((2, 2), 0.1))
    assert scm.solve(scenario, start, [10], resolution=64).status == scm.Status.SUCCESS
    with pytest.warns(UserWarning) as caught:
        curve = scm.solve(scenario, start, [300], resolution=64)
    assert curve.status == scm.Status.INACCURATE
    assert any("raise `resolution`" in str(x.message) for x in caught)


def test_the_command_sweeps_losses_on_clusters(tmp_path):
    (tmp_path / "run.toml").write_text(
        """
        [scenario]
        student = "linear"
        T = [[1]]
        classify = true
        inputs = {centers = [[1], [-1]], labels = [1, -1]}
        [start]
        Q = [[0.5]]
        R = [[0.1]]
        [solve]
        alpha = [0, 1, 2]
        [over]
        loss = ["hebb"]
        label_flip = [0, 0.25]
        """
    )
    assert main(["sweep", str(tmp_path / "run.toml"), "--out", str(tmp_path / "out.nc")]) == 0
    table = scm.load(tmp_path / "out.nc").sel(loss="hebb")
    R = 0.1 + np.outer([1, 0.5], [0, 1, 2])  # Each example adds its label times the centre.
    np.testing.assert_allclose(table.R[..., 0, 0], R, atol=1e-8)
    np.testing.assert_allclose(table.mean_loss, -R * [[1], [0.5]], atol=1e-8)
    assert len(scm.plot.loss_curve(table).lines) == 2
