"""`branch`, against known rates, closed forms, `fixed_point` and runs."""

import csv

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxscm as scm
from jaxscm.analysis import branch
from jaxscm.analysis.continuation import Continuation, Local, Stability

I2 = np.eye(2)
ERF = scm.Scenario("erf", "erf", I2, eta=1.5)
LEARNED = scm.State(I2, I2)
SPLIT = scm.State([[0.6, 0.3], [0.3, 0.6]], np.full((2, 2), 0.45))
EQUAL = scm.State(np.full((2, 2), 0.4), np.full((2, 2), 0.42))
RATES = {"eta": np.arange(2, 31) / 10}


def changes(table):
    return table.where(table.change != "", drop=True)


@pytest.fixture(scope="module")
def learned():
    return branch(ERF, LEARNED, RATES)


@pytest.fixture(scope="module")
def folded():
    problem = ERF.replace(T=np.eye(3), eta=0.5, weight_decay=0.001)
    guess = scm.State(np.eye(3), 0.9 * np.eye(3))
    return problem, branch(problem, guess, {"weight_decay": np.linspace(0.001, 0.05, 50)})


@pytest.mark.parametrize("values", [RATES["eta"], [3, 0.1], [2, 2.5]])
def test_the_critical_rate_of_erf(values):
    table = branch(ERF, LEARNED, {"eta": values})
    found = changes(table)
    assert found.change.item() == "branch point"
    assert found.eta.item() == pytest.approx(2.306828, abs=1e-6)
    plain = table.sel(eta=table.change == "")
    np.testing.assert_array_equal(plain.eta, values)
    np.testing.assert_array_equal(plain.stable, np.less(values, 2.306828))
    assert not table.status.any() and "branch point at 2.30682" in table.changes


@pytest.mark.parametrize("begins_at", [0.9, 2.0])
@pytest.mark.parametrize(
    ("identical", "expected"),
    [
        (True, (0.395812, 0.395812, 0.427137, 0.041106, 0.139575)),
        (False, (0.604588, 0.269659, 0.453778, 0.034628, 0.076364)),
    ],
)
def test_it_passes_through_each_known_plateau(begins_at, identical, expected):
    problem = ERF.replace(eta=begins_at)
    guess = scm.analysis.symmetric_plateau(problem, identical=identical).state
    row = branch(problem, guess, RATES).sel(eta=1.5)
    found = *row.Q[0], row.R[1, 0], row.eps_g, row.growth_rate
    np.testing.assert_allclose(found, expected, rtol=0, atol=5e-7)
    assert not row.stable


def test_a_linear_unit_follows_its_closed_form_to_infinity():
    problem = scm.Scenario("linear", "linear", [[1]], noise_std=0.5)
    table = branch(problem, scm.State([[1]], [[0.9]]), {"eta": np.linspace(0.3, 3, 10)})
    np.testing.assert_allclose(table.eps_g, 0.125 * table.eta / (2 - table.eta), rtol=1e-9)
    assert table.eta.max() == pytest.approx(1.8) and table.ends.endswith("grow without bound")


def test_a_fold_is_passed_and_runs_fall_off_it(folded):
    problem, table = folded
    fold = changes(table).isel(weight_decay=0)
    assert fold.change == "fold" and fold.weight_decay == table.weight_decay.max()
    twice = table.sel(weight_decay=table.weight_decay.values[10])
    assert twice.stable.values.tolist() == [True, False]
    start = scm.State(np.eye(3), 0.9 * np.eye(3))
    for factor in (0.999, 1.001):
        decay = factor * fold.weight_decay.item()
        R = scm.solve(problem.replace(weight_decay=decay), start, [1e6]).final.R
        assert (np.ptp(R) > 0.01) == (factor < 1)


def test_each_row_is_a_fixed_point_with_that_stability(folded):
    problem, table = folded
    for row in (table.isel(weight_decay=n) for n in np.flatnonzero(table.change == "")[::7]):
        here = problem.replace(weight_decay=row.weight_decay.item())
        point = scm.fixed_point(here, scm.State(row.Q.values, row.R.values))
        np.testing.assert_allclose(point.state.R, row.R, atol=1e-9)
        assert np.sum(point.eigenvalues.real > 0) == row.growing_modes


def test_it_ends_where_it_joins_the_plateau_which_turns_stable_there():
    problem = ERF.replace(eta=0.5, weight_decay=0.001)
    over = {"weight_decay": np.linspace(0, 0.05, 11)}
    specialized, split, plateau = (branch(problem, x, over) for x in (LEARNED, SPLIT, EQUAL))
    assert split.change[-1] == "end"  # Its units have become equal.
    assert np.abs(changes(plateau).weight_decay / split.weight_decay[-1].item() - 1).min() < 1e-3
    assert specialized.ends.endswith("more symmetric state") and specialized.stable.all()
    joint = specialized.weight_decay[-1].item()
    assert joint == pytest.approx(changes(plateau).weight_decay[-1].item(), rel=1e-5)


def test_a_branch_that_meets_no_value_gives_its_beginning_and_its_ends():
    problem = ERF.replace(drift=0.03)
    table = branch(problem, scm.State(I2, 0.9 * I2), {"eta": [0.1, 3]})
    assert table.change.values.tolist() == ["branch point", "", "branch point"]
    assert table.eta[1] == pytest.approx(1.5)
    assert table.eta[2] == pytest.approx(float(scm.critical_eta(problem)), rel=1e-5)


def test_it_ends_where_no_vectors_have_the_overlaps():
    problem = ERF.replace(eta=2.6)
    table = branch(problem, scm.analysis.asymptote(problem).state, RATES)
    assert table.change[0] == "end" and table.eta[0] == pytest.approx(2.306828, abs=1e-4)


def test_swings_that_begin_to_grow_are_a_hopf_point():
    problem = ERF.replace(eta=0.05, optimizer=scm.optimizers.adam(1, 5))
    found = changes(branch(problem, scm.State(I2, 0.9 * I2), {"optimizer.time": [1, 120]}))
    names = "Q", "R", "m_student", "m_teacher", "m_m", "delta_square"
    guess = scm.State(**{name: found[name].values[0] for name in names})
    assert found.change.item() == "Hopf"
    for factor in (0.99, 1.01):
        time = factor * found["optimizer.time"].item()
        here = problem.replace(optimizer=scm.optimizers.adam(time, 5))
        first = scm.fixed_point(here, guess).eigenvalues[0]
        assert (first.real > 0) == (factor > 1) and first.imag > 0


def test_arrays_and_what_is_off_at_one_end():
    noisy = ERF.replace(noise_std=0.2, eta=0.5)
    for name, values in {"T": np.linspace(I2, np.diag([1, 3]), 4), "dropout": [0, 0.05]}.items():
        table = branch(noisy, LEARNED, {name: values})
        end = scm.solve(noisy.replace(**{name: values[-1]}), scm.State(I2, 0.9 * I2), [1e4])
        np.testing.assert_allclose(table.R[-1], end.final.R, atol=1e-6)


def test_a_loop_of_roots_is_followed_once():
    """x² + (s − 1/2)² = 1/16, with the growth rate x."""

    def evaluate(y):
        offset = y - [0, 0.5]
        f = np.array([offset @ offset - 1 / 16])
        return Local(f, 2 * offset[None], abs(f[0]) < 1e-12, True)

    marks = np.array([0, 0.3, 0.5, 0.7499, 1])
    circle = Continuation(evaluate, lambda y: Stability(y[:1], int(y[0] > 0)), marks, 1e-9)
    stations, end = circle.follow(circle.first(np.array([0.25, 0.5]), 2, 1))
    assert end == "loop"
    assert [x.change or x.mark for x in stations] == [3, "fold", 3, 2, 1, "fold", 1, 2]
    np.testing.assert_allclose([x.y[1] for x in stations if x.change], [0.75, 0.25], atol=1e-12)


def test_it_is_saved_and_drawn(learned, folded, tmp_path):
    for table in (learned, folded[1]):
        scm.save(tmp_path / "a.nc", table)
        assert scm.load(tmp_path / "a.nc").identical(table)
    scm.save(tmp_path / "a.csv", learned)
    with open(tmp_path / "a.csv") as file:
        [row] = (x for x in csv.DictReader(file) if x["value"] == "branch point")
    assert float(row["eta"]) == pytest.approx(2.306828)

    ax = scm.plot.bifurcation({"learned": learned})
    solid, dashed, marker = ax.lines
    assert (solid.get_linestyle(), dashed.get_linestyle()) == ("-", "--")
    assert solid.get_xdata()[-1] == dashed.get_xdata()[0] == marker.get_xdata()[0]
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["learned", "stable", "unstable", "branch point"]
    assert scm.plot.bifurcation(folded[1], "R").get_xlabel() == r"$\gamma$"
    for message, arguments in {
        "both eta and weight_decay": ([learned, folded[1]],),
        "Unknown quantity": (learned, "bias"),
        "Expected what analysis.branch returns": (learned.eps_g,),
    }.items():
        with pytest.raises(ValueError, match=message):
            scm.plot.bifurcation(*arguments)
    plt.close("all")


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"eta": [1, 2], "drift": [0, 1]}, "one parameter"),
        ([1, 2], "one parameter"),
        ({"eta": 1.5}, "list of 2 to 10,000"),
        ({"eta": range(10**12)}, "list of 2 to 10,000"),
        ({"eta": [1, 3, 2]}, "all rise or all fall"),
        ({"eta": [1, 1]}, "all rise or all fall"),
        ({"eta": [1, np.nan]}, "NaN"),
        ({"eta": [-1, 1]}, "eta is negative"),
        ({"eta": [0, 1]}, "nothing moves"),
        ({"eta_v": [0, 1]}, "give values above 0"),
        ({"etta": [1, 2]}, "Unknown parameter"),
        ({"student": ["erf", "relu"]}, "must be numbers"),
        ({"spherical": [0, 1]}, "on or off"),
        ({"start.R": [0 * I2, I2 / 2]}, "only a guess"),
        ({"T": [I2, np.diag([2, 1]), 3 * I2]}, "straight line"),
    ],
)
def test_bad_input(over, message):
    with pytest.raises(ValueError, match=message):
        branch(ERF, scm.State(I2, I2 / 2), over)


def test_it_cannot_be_traced_and_needs_a_fixed_point():
    with pytest.raises(ValueError, match="differentiate fixed_point"):
        jax.grad(lambda x: branch(ERF.replace(noise_std=x), LEARNED, RATES))(0.1)
    problem = scm.Scenario("linear", "linear", [[1]], noise_std=0.5, eta=2.5)
    with pytest.raises(scm.SolveError, match="no fixed point from this guess at eta = 2"):
        branch(problem, scm.State([[1]], [[0.9]]), RATES)
