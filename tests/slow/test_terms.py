"""A user's terms, against exact solutions, the built-in terms and real SGD."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from cases import (
    ALPHA,
    DATA,
    ROOT,
    START,
    assert_agrees_with_sgd,
    compilations,
    finite_difference,
    gap,
    scenario,
)

import jaxscm as scm
from jaxscm.schedules import piecewise_constant

TUTORIAL = (ROOT / "docs" / "extending.md").read_text("utf-8")
[SOURCE] = (
    x for x in re.findall(r"^```python\n(.*?)^```", TUTORIAL, re.S | re.M) if "class Scaling" in x
)
exec(SOURCE)  # Defines Scaling.

PLAIN = scenario("erf", small_eta=False, eta=0.8)
SCALED = PLAIN.replace(terms=Scaling(0.3, 0.2))
SHORT = ALPHA / 4


def term(rates=None, **methods):
    methods |= {} if rates is None else {"rates": lambda self, r, now: rates(r, now)}
    return type("Mine", (scm.Term,), methods)()


@pytest.fixture(scope="module")
def scaled():
    return scm.solve(SCALED, START, SHORT)


def test_the_tutorial_is_short_and_public():
    assert len(SOURCE.splitlines()) < 40
    assert not re.search(r"\._|from jaxscm", SOURCE)


def test_the_tutorial_agrees_with_sgd(scaled, tmp_path):
    runs = assert_agrees_with_sgd(SCALED, scaled, scm.solve(PLAIN, START, SHORT))
    scm.save(tmp_path / "runs.nc", runs)
    loaded = scm.load(tmp_path / "runs.nc")
    np.testing.assert_array_equal(loaded.extra["activity"], runs.extra["activity"])
    assert loaded.final.extra["activity"].shape == (16, 2)


def test_a_run_continues_with_the_state_of_its_terms(scaled):
    half = scm.solve(SCALED, START, SHORT[:6])
    rest = scm.solve(SCALED, half.final, SHORT[5:])
    np.testing.assert_allclose(rest.extra["activity"], scaled.extra["activity"][5:], atol=1e-7)
    np.testing.assert_allclose(rest.Q, scaled.Q[5:], atol=1e-7)


def test_a_curve_saves_loads_and_exports(scaled, tmp_path):
    scm.save(path := tmp_path / "curve.nc", scaled)
    for loaded in (scm.load(path), scm.load(DATA / "formats" / "curve-v2-term.nc")):
        assert gap(loaded, scaled) < 1e-6
        np.testing.assert_allclose(loaded.extra["activity"], scaled.extra["activity"], atol=1e-6)
        assert loaded.scenario.terms["Scaling"].parameters["kappa"] == 0.3
        with pytest.raises(ValueError, match=r"'Scaling' is your own code.*replace"):
            scm.solve(loaded.scenario, START, SHORT)
    xarray.testing.assert_identical(scm.to_dataset(scm.load(path)), scm.to_dataset(scaled))
    assert scm.to_dataset(scaled).attrs["format_version"] == 2
    scm.save(tmp_path / "curve.csv", scaled)
    assert (tmp_path / "curve.csv").read_text().count("extra_activity") == 2 * len(SHORT)


def test_its_numbers_are_swept(scaled, tmp_path):
    over = {"terms.Scaling.target": [0.1, 0.2]}
    table = scm.sweep(SCALED, START, SHORT, over, store=tmp_path)
    np.testing.assert_allclose(table.extra_activity[1], scaled.extra["activity"], atol=1e-7)
    np.testing.assert_allclose(table.Q[1], scaled.Q, atol=1e-7)
    assert table.Q[0, -1, 0, 0] < table.Q[1, -1, 0, 0]

    exec(SOURCE.replace("/ self.tau,", "* self.tau,"), rewritten := {})
    with pytest.raises(ValueError, match="differs in the code of the terms"):
        other = PLAIN.replace(terms=rewritten["Scaling"](0.3, 0.2))
        scm.sweep(other, START, SHORT, over, store=tmp_path)


def test_the_terms_themselves_are_swept(scaled):
    table = scm.sweep(PLAIN, START, SHORT, {"terms": [None, Scaling(0.3, 0.2)]})
    assert table.terms[0] == "none" and table.terms[1].item().startswith("Scaling(kappa=0.3")
    assert np.isnan(table.extra_activity[0]).all()
    np.testing.assert_allclose(table.Q, [scm.solve(PLAIN, START, SHORT).Q, scaled.Q], atol=1e-7)


def test_its_numbers_are_differentiated():
    def error(numbers):
        return scm.solve(PLAIN.replace(terms=Scaling(*numbers)), START, SHORT).eps_g[-1]

    at = np.array([0.3, 0.2, 5])
    expected = [finite_difference(lambda h, e=e: error(at + h * e)) for e in np.eye(3)]
    np.testing.assert_allclose(jax.grad(error)(at), expected, rtol=1e-4)
    slopes = scm.sensitivity(SCALED, START, SHORT, "terms").slopes
    names = [f"terms.Scaling.{name}" for name in ("kappa", "target", "tau")]
    np.testing.assert_allclose([slopes[name][-1] for name in names], expected, rtol=1e-4)


def test_it_runs_under_jit_and_vmap(scaled):
    def activity(target):
        return scm.solve(PLAIN.replace(terms=Scaling(0.3, target)), START, SHORT).extra["activity"]

    batch = jax.jit(jax.vmap(activity))(jnp.array([0.1, 0.2]))
    np.testing.assert_allclose(batch[1], scaled.extra["activity"], atol=1e-7)


def test_it_runs_beside_a_slow_eta_term():
    plain = scenario("tanh", small_eta=False, eta=0.5)
    problem = plain.replace(terms=Scaling(0.3, 0.2, h="relu"))
    curve = scm.solve(problem, START, SHORT)
    assert_agrees_with_sgd(problem, curve, scm.solve(plain, START, SHORT))


class Decay(scm.Term):
    rate: float

    def rates(self, rates, now):
        return rates.plus(Q=-2 * self.rate * now.state.Q, R=-self.rate * now.state.R)


def test_a_users_term_equals_the_built_in_one_also_with_a_schedule():
    rate = piecewise_constant([7], [0.1, 0.01])
    ours, theirs = (PLAIN.replace(**x) for x in ({"weight_decay": rate}, {"terms": Decay(rate)}))
    assert gap(*(scm.solve(x, START, SHORT, rtol=1e-9) for x in (ours, theirs))) < 1e-8


def test_each_term_is_given_what_those_before_it_returned():
    double, plain = term(lambda r, now: r.plus(Q=r.Q, R=r.R)), scm.rates(PLAIN, START).R
    for terms, decays in (([double, Decay(1)], 1), ({"z": Decay(1), "a": double}, 2)):
        found = scm.rates(PLAIN.replace(terms=terms), START).R
        np.testing.assert_allclose(found, 2 * plain - decays * START.R, atol=1e-15)


def test_pairs_of_any_functions_are_exact():
    def averages(rates, now):
        return rates.plus(
            a=now.pairs(jnp.sin, lambda x: jnp.cos(2 * x), "R").curvature,
            b=now.pairs("relu", "sign", "Q").values,
            c=now.pairs("sin", "sin", "T").slopes,
        )

    own = term(averages, init=lambda *_: dict.fromkeys("abc", np.zeros((2, 2))))
    state = scm.State([[1, 0.3], [0.3, 2]], [[0.2, 0.5], [-0.4, 0.1]])
    found, Q = scm.rates(PLAIN.replace(terms=own), state).extra, np.asarray(state.Q)
    np.testing.assert_allclose(found["a"], 0, atol=1e-9)  # An odd function with an even one.
    np.testing.assert_allclose(found["b"], Q / np.sqrt(2 * np.pi * np.diag(Q)), atol=1e-7)
    T = np.asarray(PLAIN.T)
    cosines = np.exp(-np.add.outer(np.diag(T), np.diag(T)) / 2) * np.cosh(T)
    np.testing.assert_allclose(found["c"], cosines, atol=1e-9)


def test_a_rough_function_in_a_term_is_flagged():
    problem = PLAIN.replace(terms=Scaling(0.3, 0.2, h=lambda x: jnp.abs(x - 0.5)))
    with pytest.warns(scm.AccuracyWarning, match="If a term averages a function with kinks"):
        assert scm.solve(problem, START, SHORT, resolution=128).status == scm.Status.INACCURATE


def test_a_changed_variable_is_not_served_from_an_old_program():
    shrink = term(
        lambda rates, now: rates.plus(v=-rate * now.state.v),
        step=lambda self, change, x: change.plus(v=-rate * x.weights.v / x.dim),
    )
    problem = PLAIN.replace(terms=shrink)
    for rate in (1.0, 2.0):
        np.testing.assert_array_equal(scm.rates(problem, START).v, [-rate, -rate])
        runs = scm.simulate(problem, START, [1], dim=20, runs=2)
        np.testing.assert_allclose(runs.v, (1 - rate / 20) ** 20)


class Average(scm.Term):
    """Polyak's average of the weights, and its overlaps with the teacher."""

    rate: float

    def init(self, start):
        return {"mean_R": start.R}

    def rates(self, rates, now):
        return rates.plus(mean_R=self.rate * (now.state.R - now.state.extra["mean_R"]))

    def init_weights(self, weights):
        return {"mean": weights.student}

    def step(self, change, example):
        lag = example.weights.student - example.weights.extra["mean"]
        return change.plus(mean=self.rate / example.dim * lag)

    def measure(self, weights):
        return {"mean_R": weights.extra["mean"] @ weights.teacher.T}


class Kicks(scm.Term):
    """Independent noise on each weight, as in Langevin dynamics."""

    size: float

    def rates(self, rates, now):
        return rates.plus(Q=self.size**2 * jnp.eye(len(rates.Q)))

    def step(self, change, example):
        noise = jax.random.normal(example.key, change.student.shape)
        return change.plus(student=self.size / example.dim * noise)


def test_whole_vectors_and_random_numbers_in_sgd():
    problem = PLAIN.replace(terms={"mean": Average(0.2), "a": Kicks(0.1), "b": Kicks(0.1)})
    curve = scm.solve(problem, START, SHORT)
    assert_agrees_with_sgd(problem, curve, scm.solve(PLAIN, START, SHORT))


class Counted(scm.Term):
    flag: bool = True


def solving(*terms, start=START):
    return lambda: scm.solve(PLAIN.replace(terms=terms), start, SHORT)


def simulating(*terms):
    return lambda: scm.simulate(PLAIN.replace(terms=terms), START, SHORT, dim=20)


def keep(rates, now):
    return rates


MISTAKES = {
    r"'Mine' fails in rates: Q must have shape \(2, 2\), got \(2,\)": solving(
        term(lambda r, now: r.plus(Q=now.state.v))
    ),
    r"'Mine' fails in rates: R must have shape \(2, 2\), got \(2,\)": solving(
        term(lambda r, now: eqx.tree_at(lambda r: r.R, r, r.v))
    ),
    "'Mine' fails in rates: its dQ/dα is not symmetric": solving(
        term(lambda r, now: r.plus(Q=now.state.v[:, None] * now.state.Q))
    ),
    "'Mine' fails in rates: its dQ/dα is not symmetric; add": solving(
        term(lambda r, now: r.plus(Q=now.pairs("tanh", "tanh", "Q").curvature))
    ),
    "'Mine' fails in rates: it must return its first": solving(term(lambda r, now: (r.Q, r.R))),
    "'Mine' fails in rates: it must return rates.plus": solving(
        term(lambda r, now: scm.State(r.Q, r.R))
    ),
    "'Mine' fails in rates: Unknown array 'q'": solving(term(lambda r, now: r.plus(q=r.Q))),
    "'Mine' fails in rates: Unknown block": solving(
        term(lambda r, now: now.pairs("erf", "erf", 1))
    ),
    "'Mine' fails in rates: define rates": solving(term()),
    "'Mine' fails in init: init cannot name a state 'Q'": solving(
        term(keep, init=lambda *_: {"Q": 0})
    ),
    "'Mine' fails in init: another term has a state named 'activity'": solving(
        Scaling(1, 1), term(keep, init=lambda *_: {"activity": 0})
    ),
    r"extra 'activity' must have shape \(2,\)": solving(
        Scaling(1, 1), start=scm.State(START.Q, START.R, extra={"activity": 1})
    ),
    "'Decay' fails in step: it has no SGD step": simulating(Decay(1)),
    r"'Mine' fails in step: student must have shape \(2, 20\)": simulating(
        term(step=lambda self, change, example: change.plus(student=example.xi))
    ),
    "'Decay' needs a name of its own": solving(Decay(1), Decay(2)),
    "terms must hold instances of a jaxscm.Term": solving(Decay),
    "rate of the term 'Decay' contains NaN": solving(Decay(np.nan)),
    "flag of the term 'Counted' must be numbers": solving(Counted()),
    "'Scaling' fails in its parameter h: Unknown activation": solving(Scaling(1, 1, h="tahn")),
    "gives terms.Decay.rate = -1": solving(Decay(scm.Schedule(lambda alpha: -1.0))),
    "convergence does not support the term 'Scaling'": lambda: scm.analysis.convergence(SCALED),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_one_line_that_names_the_term(message):
    before = compilations()
    with pytest.raises(ValueError, match=message) as caught:
        MISTAKES[message]()
    assert "\n" not in str(caught.value) and compilations() == before


def test_an_asymmetry_is_found_while_the_term_is_off_or_traced():
    class Lopsided(scm.Term):
        rate: float

        def rates(self, rates, now):
            return rates.plus(Q=self.rate * now.delta_x)

    def error(rate):
        return scm.solve(PLAIN.replace(terms=Lopsided(rate)), START, SHORT).eps_g

    for run in (error, jax.jit(error)):
        with pytest.raises(ValueError, match=r"'Lopsided'.*not symmetric"):
            run(0.0)
