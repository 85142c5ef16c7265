import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray
from cases import DATA

import jaxscm as scm


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def legend(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def varied(curve, **changes):
    return dataclasses.replace(curve, scenario=curve.scenario.replace(**changes))


def test_learning_curve_draws_on_the_given_axes(curve):
    _, ax = plt.subplots()
    assert scm.plot.learning_curve(curve, ax=ax, color="k", label="mine") is ax
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), np.c_[curve.alpha, curve.eps_g])
    assert (ax.get_yscale(), ax.get_xlabel(), ax.get_ylabel()) == (
        "log",
        r"$\alpha$",
        r"$\epsilon_g$",
    )
    assert (ax.lines[0].get_color(), legend(ax)) == ("k", ["mine"])


def test_curves_are_labelled_by_what_differs(curve):
    other = varied(curve, student=scm.Activation(jnp.tanh, name=r"_$\oops$"), eta=0.5)
    labels = legend(scm.plot.learning_curve([curve, other]))
    assert labels == [r"gelu, $\eta = 1$", r"\$\oops\$, $\eta = 0.5$"]
    assert legend(scm.plot.learning_curve({"a": curve, 2: other})) == ["a", "2"]


def test_a_batch_is_drawn_curve_by_curve(curve):
    batch = jax.tree.map(lambda *x: jnp.stack(x), curve, varied(curve, drift=0.1))
    assert legend(scm.plot.learning_curve(batch)) == [r"$\nu = 0$", r"$\nu = 0.1$"]


def test_rounding_noise_is_left_out_of_a_log_plot(curve):
    noisy = dataclasses.replace(curve, eps_g=curve.eps_g.at[-2:].set(jnp.array([1e-16, 0])))
    assert np.isnan(scm.plot.learning_curve(noisy).lines[0].get_ydata()).sum() == 2
    learned = dataclasses.replace(curve, eps_g=0 * curve.eps_g)
    assert scm.plot.learning_curve(learned).get_yscale() == "linear"


def test_overview_labels_each_overlap(curve):
    Q, R, _ = scm.plot.overview(curve).axes
    assert legend(Q) == ["$Q_{11}$", "$Q_{12}$", "$Q_{22}$"]
    assert legend(R) == ["$R_{11}$", "$R_{12}$", "$R_{21}$", "$R_{22}$"]
    np.testing.assert_array_equal(R.lines[1].get_ydata(), curve.R[:, 0, 1])


def test_wide_and_narrow_networks_share_a_plot(curve):
    wide = dataclasses.replace(curve, Q=jnp.ones((11, 20, 20)), R=jnp.ones((11, 20, 2)))
    ax = scm.plot.student_overlaps([curve, wide])
    assert legend(ax) == ["$i = k$", r"$i \neq k$"]
    assert [text.get_text() for text in ax.artists[0].get_texts()] == ["$K = 2$", "$K = 20$"]
    drawn = [np.isfinite(line.get_ydata()).sum() // 11 for line in ax.lines]
    assert drawn == [2, 1, 20, 190]


def test_bad_input_opens_no_figure(curve):
    with pytest.raises(ValueError, match="nothing to plot"):
        scm.plot.teacher_overlaps([])
    with pytest.raises(ValueError, match="Expected a Curve"):
        scm.plot.overview(curve.eps_g)
    assert not plt.get_fignums()


def test_the_runs_of_an_optimizer_are_not_called_sgd(curve, runs):
    scenario = runs.scenario.replace(optimizer="sign")
    ax = scm.plot.learning_curve([dataclasses.replace(x, scenario=scenario) for x in (curve, runs)])
    assert legend(ax) == ["theory", "runs at $d = 200$"]


def test_a_simulation_is_its_mean_in_a_band_of_one_standard_deviation(curve, runs):
    ax = scm.plot.learning_curve([dataclasses.replace(curve, scenario=runs.scenario), runs])
    assert legend(ax) == ["theory", "SGD at $d = 200$"]
    mean, spread = runs.eps_g.mean(axis=0), runs.eps_g.std(axis=0, ddof=1)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), mean)
    outline = ax.collections[0].get_paths()[0].vertices
    edges = np.unique(outline[outline[:, 0] == 4, 1])
    np.testing.assert_allclose(edges, [mean[4] - spread[4], mean[4] + spread[4]])
    Q, R, _ = scm.plot.overview(runs).axes
    assert (len(Q.collections), len(R.collections)) == (3, 4)


def test_activations_and_schedules():
    ax = scm.plot.activation(["relu", scm.trainable.spline("gelu"), scm.activations.swish(2)])
    assert legend(ax) == ["relu", "Spline", "swish(beta=2)"]
    x, y = ax.lines[0].get_data()
    np.testing.assert_array_equal(y, np.maximum(x, 0))

    ax = scm.plot.schedule([scm.schedules.piecewise_constant([40], [1, 0.2]), 0.5])
    assert legend(ax)[1] == "constant 0.5"
    alpha, eta = ax.lines[0].get_data()
    assert alpha[eta == 0.2].min() - alpha[eta == 1].max() < 1e-3
    assert ax.get_ylim()[0] <= 0


def test_sensitivity_names_a_few_entries_and_groups_many(curve):
    slopes = {"eta": 2 * curve.eps_g, "start.R": curve.R, "student.beta": curve.eps_g}
    ax = scm.plot.sensitivity(scm.Sensitivity(slopes, {}, {}, curve), relative=True)
    assert legend(ax)[:3] == [r"$\eta$", "$R_{1,1}(0)$", "$R_{1,2}(0)$"]
    np.testing.assert_allclose(ax.lines[1].get_ydata(), 2)
    ax = scm.plot.sensitivity(
        scm.Sensitivity(slopes | {"T": curve.Q, "start.v": curve.v}, {}, {}, curve)
    )
    assert legend(ax) == [r"$\eta$", "$R(0)$", "student.beta", "$T$", "$v(0)$"]


def test_a_functional_derivative_and_the_losses():
    x = jnp.linspace(-1, 1, 5)
    ax = scm.plot.functional_derivative(scm.FunctionalDerivative(x, x**3, "teacher"))
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), x**3)
    assert "g^*" in ax.get_ylabel()
    for losses, scale in ((10**x, "log"), (x, "linear")):
        result = scm.Optimization(0, 0, losses, x, {}, 0.0, True, 0.0, True)
        assert scm.plot.losses(result).get_yscale() == scale


@pytest.fixture(scope="module")
def table():
    table = scm.load(DATA / "formats" / "sweep-v1.nc")
    table["status"][0, 1] = scm.Status.DIVERGED
    return table


def test_a_phase_diagram_shows_values_and_failures_apart(table):
    ax = scm.plot.phase_diagram(table, x="student")
    values, failed = (mesh.get_array() for mesh in ax.collections)
    np.testing.assert_array_equal(values.compressed(), table.eps_g.values[[0, 1, 1], [0, 0, 1], -1])
    np.testing.assert_array_equal(failed.mask, ~values.mask)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["erf", "relu"]
    assert legend(ax) == ["diverged"]


def test_a_phase_diagram_of_one_dimension_is_a_sorted_line(table):
    line = table.isel(eta=[1, 0], student=0)
    ax = scm.plot.phase_diagram(line, "steps")
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), np.c_[[1, 2], line.steps[::-1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantity": "Q"}, "one or two dimensions"),
        ({"quantity": "step"}, "Did you mean 'steps'"),
        ({"x": "etta"}, "Did you mean 'eta'"),
    ],
)
def test_a_phase_diagram_refuses_what_it_cannot_draw(table, options, message):
    with pytest.raises(ValueError, match=message):
        scm.plot.phase_diagram(table, **options)


def test_eigenvalues_cross_zero_at_the_marked_rate():
    modes = scm.analysis.convergence(scm.Scenario("relu", "relu", [[1]]))
    ax = scm.plot.eigenvalues(modes, eta=[1, 2, 3], label="modes")
    # One ReLU unit has the eigenvalues −η/2 and η²/2 − η.
    np.testing.assert_allclose(ax.lines[1].get_ydata(), [-0.5, 0, 1.5], atol=1e-12)
    assert legend(ax) == [
        "modes",
        r"exponent of $\epsilon_g$",
        r"optimal $\eta$ = 1",
        r"critical $\eta$ = 2",
    ]
    with pytest.raises(ValueError, match="convergence"):
        scm.plot.eigenvalues([1, 2])


@pytest.fixture
def seeded():
    """A sweep's Dataset in which one point is inaccurate and another has diverged."""
    alpha, dims = np.arange(5.0), ("eta", "K", "seed")
    eps_g = np.exp(-alpha * np.arange(1, 13).reshape(2, 2, 3, 1) / 10)
    status = np.zeros((2, 2, 3), int)
    status[0, 0, 1], status[1, 1, 2], eps_g[1, 1, 2, 3:] = 1, 2, np.nan
    variables = {"eps_g": ((*dims, "alpha"), eps_g), "status": (dims, status)}
    places = {"eta": [0.1, 0.2], "K": [2, 3], "seed": [0, 1, 2], "alpha": alpha}
    return xarray.Dataset(variables, places, {"format": "jaxscm.sweep"})


def test_a_sweep_by_colour_and_panel_with_a_band_over_seeds(seeded):
    left, right = scm.plot.learning_curve(seeded)
    assert [left.get_title(), right.get_title()] == ["$K$ = 2", "$K$ = 3"]
    np.testing.assert_array_equal(left.lines[1].get_ydata(), seeded.eps_g[1, 0, 1])
    band = left.collections[1].get_paths()[0].vertices
    assert band[:, 1].min() == seeded.eps_g[1, 0, 2, -1]
    names = [[x.get_text() for x in ax.get_legend().texts] for ax in (left, right)]
    assert names == [["0.1", "0.2", "inaccurate"], ["0.1", "0.2", "diverged"]]
    assert right.lines[-1].get_xydata().tolist() == [[2, seeded.eps_g[1, 1, 2, 2]]]
    assert len(scm.plot.learning_curve(seeded, hue="K", col="seed", band="eta")) == 3
    with pytest.raises(ValueError, match="take a dimension each"):
        scm.plot.learning_curve(seeded.rename(seed="drift"))


def test_a_flawed_curve_is_marked_on_every_plot(curve):
    flawed = eqx.tree_at(lambda x: x.status, curve, np.array(scm.Status.INACCURATE))
    for ax in scm.plot.overview(flawed).axes:
        assert ax.lines[-1].get_marker() == "^" and len(ax.lines[-1].get_xdata()) > 2
