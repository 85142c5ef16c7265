"""Each public function honours each field of the scenario, or refuses it by name.

A field is honoured if another value of it gives another result. The only exceptions are listed
here, each with its reason. A function that takes every field gets many at once, so that changing a
number compiles nothing.
"""

import functools
import inspect
import warnings

import jax
import numpy as np
import pytest

import jaxscm as scm
from jaxscm import analysis, comparison, equilibrium
from jaxscm.activations import Mixture, Slope, swish
from jaxscm.analysis.stability import critical_for
from jaxscm.curves.solve import solved
from jaxscm.model import declared


class Growth(scm.Term):
    rate: float
    per_band = True

    def rates(self, rates, now):
        return rates.plus(R=self.rate * now.state.R, Q=2 * self.rate * now.state.Q)

    def step(self, change, example):
        return change.plus(student=self.rate / example.dim * example.weights.student)


VALUES = {
    "student": (swish(1.0), swish(1.2)),
    "teacher": (swish(1.0), swish(1.2)),
    "T": (np.eye(2), 1.2 * np.eye(2)),
    "eta": (0.2, 0.3),
    "small_eta": (False, True),
    "noise_std": (0.1, 0.2),
    "weight_decay": (0.002, 0.004),
    "drift": (0.002, 0.004),
    "eta_v": (0.1, 0.2),
    "teacher_v": ([1.0, 1.0], [0.9, 0.9]),
    "teacher_bias": ([0.1, 0.1], [0.2, 0.2]),
    "eta_bias": (0.1, 0.2),
    "dropout": (0.1, 0.2),
    "feedback": ([1.1, 1.1], [1.2, 1.2]),
    "spherical": (False, True),
    "inputs": (scm.Spectrum([0.8]), scm.Spectrum([0.9])),
    "surrogate": (Slope(Mixture(["erf"], [1.1])), Slope(Mixture(["erf"], [1.2]))),
    "terms": (Growth(-0.001), Growth(-0.002)),
}
# `test_losses.py` and `test_optimizers.py` take the functions that support these to them.
OF_THE_RULE = {"loss", "classify", "label_flip", "optimizer"}
PLAIN = scm.Scenario("erf", "erf", np.eye(2), eta=0.2, teacher_v=[1, 1])
EVERYTHING = scm.Scenario(**{name: x for name, (x, _) in VALUES.items()}).replace(small_eta=True)
ADAM = scm.optimizers.adam(1, 5)
START = scm.State([[0.9, 0.05], [0.05, 0.8]], [[0.8, 0.02], [0.05, 0.7]])


def like_the_teacher(problem):
    return scm.State(START.Q, START.R, problem.teacher_v)


def critical_of_compare(problem):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = comparison._critical(problem, like_the_teacher(problem), {})
    if np.isnan(found):
        raise ValueError(caught[0].message)
    return found


TAKE_EVERYTHING = {
    "solve": lambda s: scm.solve(s, START, [0.2]).final,
    "rates": lambda s: scm.rates(s, START),
    "generalization_error": lambda s: scm.generalization_error(s, START),
    "sweep": lambda s: scm.sweep(s, START, [0.2], {"start.alpha": [0]}).R.values,
    "simulate": lambda s: scm.simulate(s, START, [1], dim=20, runs=1, test_examples=1).final,
}
ANALYSES = {
    "fixed_point": lambda s: scm.fixed_point(s, START).eigenvalues,
    "find_fixed_points": lambda s: analysis.find_fixed_points(s, guesses=[START])[0].eigenvalues,
    "branch": lambda s: analysis.branch(s, START, {"T": [s.T, 1.01 * s.T]}).growth_rate.values,
    "symmetric_plateau": lambda s: analysis.symmetric_plateau(s).Q,
    "asymptote": lambda s: analysis.asymptote(s.replace(drift=s.drift + 0.001)).Q,
    "critical_eta": scm.critical_eta,
    "convergence": lambda s: analysis.convergence(s).critical_eta,
    "largest_eta": lambda s: analysis.largest_eta(s, like_the_teacher(s)),
    "critical_eta of compare": critical_of_compare,
    "transitions": lambda s: equilibrium.transitions(s).critical,
    "branches": lambda s: equilibrium.branches(s, [5]).eps_g.values[0],
    "minimize": lambda s: equilibrium.minimize(s, START, 5).R,
    "sample": lambda s: equilibrium.sample(s, START, 5, dim=10, samples=1, warmup=0).eps_g.values,
}
OF_THE_PLAIN_RULE = "convergence", "transitions", "branches", "minimize", "sample"
# These hand the scenario on, and so honour what `solve` does.
BUILT_ON_SOLVE = {
    "sensitivity": lambda s: scm.sensitivity(s, START, [0.2], "start.R"),
    "functional_derivative": lambda s: scm.functional_derivative(s, START, [0.2], spacing=1),
    "compare": lambda s: scm.compare([s.student], s, START, np.linspace(0, 0.2, 10)),
}

LEARNING = VALUES.keys() - {"student", "teacher", "T", "teacher_v", "teacher_bias"}
NO_PART_OF_THE_QUESTION = {
    # The error of a state does not depend on how it goes on.
    "generalization_error": LEARNING,
    # SGD always has its η² term.
    "simulate": {"small_eta"},
    # They vary η themselves. A second layer that learns leaves the critical mode as it is.
    "critical_eta": {"eta", "eta_v"},
    "largest_eta": {"eta", "eta_v"},
    "critical_eta of compare": {"eta", "eta_v"},
    "convergence": {"eta"},
    # It gives only the slowest mode of the learned state, which is one of R and feels neither.
    "branch": {"small_eta", "eta_bias"},
    # Equilibrium takes no steps, and its lengths are fixed anyway.
    **{x: {"eta", "small_eta", "spherical"} for x in equilibrium.__all__},
}


def differ(one, other):
    one, other = (np.hstack([*map(np.ravel, jax.tree.leaves(x))]) for x in (one, other))
    assert np.isfinite(one).all() and np.isfinite(other).all()
    return one.shape != other.shape or np.abs(one - other).max() > 1e-9


def test_no_field_and_no_function_is_missing_here():
    def takes_a_scenario(x):
        return inspect.isfunction(x) and "scenario" in inspect.signature(x).parameters

    modules = [scm, *(x for x in map(vars(scm).get, scm.__all__) if inspect.ismodule(x))]
    public = {
        x for module in modules for x in module.__all__ if takes_a_scenario(getattr(module, x))
    }
    # `test_fluctuations.py` holds that one against real runs, with each field that it covers.
    checked = {*TAKE_EVERYTHING, *ANALYSES, *BUILT_ON_SOLVE, "fluctuations"}
    assert public == checked - {"critical_eta of compare"}
    assert VALUES.keys() | OF_THE_RULE == declared(scm.Scenario).keys()


@pytest.mark.parametrize("function", TAKE_EVERYTHING)
def test_a_function_that_takes_every_field(function):
    call = TAKE_EVERYTHING[function]
    ignored = set()
    for name, values in VALUES.items():
        # Noise needs the η² term, and a flag another program. Both are cheap in the plain model.
        base = PLAIN if name in ("noise_std", "small_eta", "spherical") else EVERYTHING
        if not differ(*(call(base.replace(**{name: x})) for x in values)):
            ignored.add(name)
    assert ignored == NO_PART_OF_THE_QUESTION.get(function, set())


@pytest.mark.filterwarnings("ignore:.*critical rate is at least that")
@pytest.mark.parametrize("function", ANALYSES)
def test_an_analysis(function):
    call = ANALYSES[function]
    usual = call(PLAIN)
    # With two different activations, some would begin a long search. `test_study.py` has those.
    assert differ(usual, call(PLAIN.replace(student="relu", teacher="relu")))
    ignored = set()
    for name in VALUES.keys() - {"student", "teacher"}:
        try:
            found = call(PLAIN.replace(**{name: VALUES[name][1]}))
        except ValueError as refusal:
            assert function in OF_THE_PLAIN_RULE or (name == "small_eta" and "_eta" in function)
            assert {"terms": "'Growth'", "T": "T ="}.get(name, name) in str(refusal)
            continue
        if not differ(usual, found):
            ignored.add(name)
    assert ignored == NO_PART_OF_THE_QUESTION.get(function, set())


@pytest.mark.parametrize("function", OF_THE_PLAIN_RULE)
def test_an_analysis_of_the_plain_rule_refuses_any_other(function):
    others = {"loss": "huber:0.5", "classify": True, "inputs": scm.Clusters([[1, 0]])}
    for name, value in others.items():
        with pytest.raises(ValueError, match=f"does not support {name}"):
            ANALYSES[function](PLAIN.replace(**{name: value}))


@pytest.mark.parametrize("function", OF_THE_PLAIN_RULE)
def test_an_analysis_of_the_plain_rule_refuses_an_optimizer(function):
    for optimizer in (ADAM, "momentum:1", "sign"):
        with pytest.raises(ValueError, match=r"does not support (the )?optimizer"):
            ANALYSES[function](PLAIN.replace(optimizer=optimizer))


@pytest.mark.parametrize("function", BUILT_ON_SOLVE)
def test_a_function_that_is_built_on_solve(function, monkeypatch):
    given = EVERYTHING.replace(small_eta=False, spherical=True)
    seen = []

    def watched(function, problem, start, *others, **options):
        seen.append(problem)
        return function(PLAIN, start, *others, **options)

    for module in ("design.derivatives", "comparison", "analysis.fastest"):
        monkeypatch.setattr(f"jaxscm.{module}.solve", functools.partial(watched, scm.solve))
    monkeypatch.setattr(comparison, "critical_for", functools.partial(watched, critical_for))
    monkeypatch.setattr("jaxscm.design.derivatives.solved", functools.partial(watched, solved))
    BUILT_ON_SOLVE[function](given)
    varied = {"compare": {"eta": given.eta}, "functional_derivative": {"student": given.student}}
    assert seen[0] == given
    assert all(x.replace(**varied.get(function, {})) == given for x in seen)


def test_a_bias_of_the_start_is_honoured_or_refused_as_a_teachers_is():
    biased = scm.State(START.Q, START.R, bias=[0.1, 0.2])
    assert differ(*(scm.fixed_point(PLAIN, x).eps_g for x in (START, biased)))
    for call in (
        lambda: equilibrium.minimize(PLAIN, biased, 5),
        lambda: equilibrium.sample(PLAIN, biased, 5, dim=10),
    ):
        with pytest.raises(ValueError, match="does not support a bias"):
            call()
