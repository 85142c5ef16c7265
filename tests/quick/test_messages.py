"""A warning points at the user's line, and advice works when it is followed."""

import dataclasses
import warnings

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from cases import ALPHA, DATA, START, every_compilation, scenario

import jaxscm as scm
from jaxscm._core.background import in_background
from jaxscm._core.errors import warn
from jaxscm.averages import Errors
from jaxscm.cli import main
from jaxscm.cli.config import parse
from jaxscm.curves.options import Options
from jaxscm.curves.reporting import reported

ERF = scenario("erf")
FINITE = scm.Scenario("erf", "erf", np.eye(2))


def bump(x, centre=0.3, width=0.01):
    return x + jnp.exp(-0.5 * ((x - centre) / width) ** 2)


def looping(alpha):
    return jnp.sort(jnp.array([alpha, 1.0]))[0]


WARNINGS = {
    "a constructor": lambda: scm.Activation(bump),
    "a field": lambda: scm.Scenario(bump, "erf", [[1]]),
    "a method": lambda: scm.rates(ERF.replace(eta=looping), START),
    "jit": lambda: jax.eval_shape(lambda: scm.Scenario(bump, "erf", [[1]])),
    "a derivative rule": lambda: jax.grad(lambda c: scm.Schedule(lambda t: looping(c * t))(1))(1.0),
    "a thread": lambda: in_background(warn, "Look.", UserWarning).result(),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_a_warning_points_at_the_users_line(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        WARNINGS[name]()
    line = WARNINGS[name].__code__.co_firstlineno
    assert {(x.filename, x.lineno) for x in caught} == {(__file__, line)}


@pytest.mark.parametrize(
    ("centre", "width", "T"), [(0.3, 3e-4, 1), (3.37, 0.04, 25), (9, 0.02, 25)]
)
def test_a_bump_that_is_narrow_for_its_field_is_found(centre, width, T):
    def g(x):
        return bump(x, centre, width)

    with pytest.warns(scm.AccuracyWarning, match=f"narrow bump near x = {centre:.0f}"):
        scm.generalization_error(scm.Scenario("linear", g, [[T]]), scm.State([[1]], [[0]]))


BATCH = jax.tree.map(lambda x: jnp.stack([x, x]), START)
UNTRACEABLE = {
    "simulate": lambda start: scm.simulate(ERF, start, [1], dim=20),
    "sweep": lambda start: scm.sweep(ERF, start, [1], {"eta": [1]}),
    "compare": lambda start: scm.compare(["erf"], FINITE, start, ALPHA),
    "largest_eta": lambda start: scm.analysis.largest_eta(FINITE, start),
    "find_fixed_points": lambda start: scm.analysis.find_fixed_points(ERF, guesses=[start]),
    "functional_derivative": lambda start: scm.functional_derivative(ERF, start, [1]),
    "sample": lambda start: scm.equilibrium.sample(ERF, start, 1, dim=20),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_refuses_vmap_does_not_advise_it(name):
    with pytest.raises(ValueError, match=f"{name} cannot run under"):
        jax.vmap(UNTRACEABLE[name])(BATCH)
    if name == "simulate":  # It takes a start for each run.
        assert UNTRACEABLE[name](BATCH).status.shape == (2,)
        return
    with pytest.raises(ValueError, match=r"batch axis; call it for each jax\.tree\.map"):
        UNTRACEABLE[name](BATCH)


def test_only_a_field_is_advised_to_be_batched():
    with pytest.raises(ValueError, match=r"to batch, use jax\.vmap"):
        ERF.replace(drift=[0, 1])
    for call in (
        lambda: scm.simulate(ERF, START, [[1, 2]], dim=20),
        lambda: scm.activations.from_table(np.eye(5), np.eye(5)),
        lambda: scm.sweep(ERF, START, [1], {"drift": [[0, 1]]}),
    ):
        with pytest.raises(ValueError, match=r"got shape \([^)]*\)\.$"):
            call()


@pytest.mark.parametrize("changes", [{"dropout": 0.1}, {"inputs": scm.Spectrum([1])}])
def test_no_analysis_advises_another_that_refuses_too(changes):
    with pytest.raises(ValueError, match=r"or use analysis.branch over eta\.$"):
        scm.analysis.convergence(FINITE.replace(**changes))
    with pytest.raises(ValueError, match=r"use analysis.branch over eta\.$"):
        scm.critical_eta(FINITE.replace(eta=[1, 2], **changes))


def test_i4_does_not_advise_the_sampling_that_it_refuses():
    with pytest.warns(scm.AccuracyWarning, match=r"order above 8 \(at most 192\)\.$"):
        scm.i4(*["tanh"] * 4, 4 + np.eye(4), method="pair-series:order=8")


def test_a_width_that_is_not_the_teachers_asks_for_M():
    three = FINITE.replace(T=np.eye(3))
    with pytest.raises(ValueError, match="M is ambiguous; give M=3 for this teacher, or M=2"):
        scm.critical_eta(three, K=2)
    with pytest.raises(ValueError, match="convergence needs K = M; give a T of one unit"):
        scm.analysis.convergence(three, K=2)
    one = FINITE.replace(T=[[1]])
    found = scm.critical_eta(three, 2, 2), scm.critical_eta(one, 2), scm.critical_eta(FINITE, 2)
    np.testing.assert_allclose(found, 2.306828, atol=1e-6)


TOML = {
    "small_eta = True": ("true or false, in small letters", "small_eta = true"),
    "spherical = no": ("true or false, in small letters", "spherical = false"),
    "teacher = relu": ("straight quotes", 'teacher = "relu"'),
    "teacher = “relu”": ("straight quotes", 'teacher = "relu"'),
    "eta = .5": ("digit before its point", "eta = 0.5"),
    "teacher_v = None": ("leave its key out", ""),
}


@pytest.mark.parametrize("line", TOML)
def test_advice_on_toml_is_valid_toml(line):
    advice, followed = TOML[line]
    with pytest.raises(ValueError, match=f"line 2.*{advice}"):
        parse(f"[scenario]\n{line}\n")
    assert len(parse(f"[scenario]\n{followed}\n")) == bool(followed)


@pytest.mark.parametrize(
    "solver", [diffrax.KenCarp4(), diffrax.HalfSolver(diffrax.Sil3()), diffrax.ImplicitEuler()]
)
def test_a_solver_that_does_not_suit_is_refused_by_name(solver):
    with pytest.raises(
        ValueError, match=r"solver (KenCarp4|Sil3|ImplicitEuler) is .* use diffrax\.Tsit5"
    ):
        scm.solve(ERF, START, ALPHA, solver=solver)


@pytest.mark.parametrize(("extrapolation", "told"), [(2e-6, ": its .* is 2.0e-06"), (np.nan, "")])
def test_a_warning_gives_the_error_that_caused_it(extrapolation, told, curve):
    request = Options().request(curve.scenario, curve.start)
    errors = Errors(*np.array([0, 0, 0, 1, extrapolation, 0, 0]))
    flagged = dataclasses.replace(curve, status=np.array(scm.Status.INACCURATE))
    with pytest.warns(scm.AccuracyWarning, match=rf"more than 1e-06{told}\. "):
        reported(flagged, errors, request, request.first_scheme(1.0), True)


def test_a_name_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("~draft.nc", "~/home.nc"):
        scm.save(name, scm.activations.swish(1.3))
        assert scm.load(name) == scm.activations.swish(1.3)
    (tmp_path / "~table.csv").write_bytes((DATA / "device.csv").read_bytes())
    assert scm.activations.from_table("~table.csv").name == "~table"
    scm.sweep(ERF, START, ALPHA, {"eta": [1.0]}, store="~store")
    assert main(["solve", "--student", "~draft.nc", "--out", "~draft.nc"]) == 2
    assert {x.name for x in tmp_path.iterdir()} == {"~draft.nc", "home.nc", "~table.csv", "~store"}


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"K": range(1, 41), "M": range(1, 41)}, "over 1,000 compilations"),
        ({"K": range(1, 31), "M": range(1, 31), "student": ["erf", "relu"]}, "over 1,000"),
        ({"K": range(1, 600)}, "K must be a whole number from 1 to 512"),
        ({"K": range(1, 500), "etta": [1]}, "Did you mean 'eta'"),
    ],
)
def test_a_sweep_past_a_limit_draws_no_more_than_one_start(over, message, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        "jaxscm.sweeps.starts.drawn_start", lambda *_, **__: drawn.append(1) or START
    )
    with pytest.raises(ValueError, match=message):
        scm.sweep(FINITE, None, [1], over)
    assert len(drawn) <= 1


def test_the_command_counts_widths_before_it_draws(tmp_path, capsys):
    span = "{from = 2, to = 41}"
    (tmp_path / "a.toml").write_text(f"[scenario]\nstudent = 'erf'\n[over]\nK = {span}\nM = {span}")
    before = len(every_compilation())
    assert main(["sweep", str(tmp_path / "a.toml")]) == 2
    assert "over 1,000 compilations" in capsys.readouterr().err
    assert len(every_compilation()) < before + 100


def test_a_mask_is_never_dropped():
    masked = np.ma.masked_greater([0.5, 1.0, 9.0], 2)
    for call in (
        lambda: scm.solve(ERF, START, masked),
        lambda: scm.sweep(ERF, START, [1], {"eta": masked}),
        lambda: scm.Spectrum(masked),
        lambda: scm.Spectrum.from_data([masked, 2 * masked]),
    ):
        with pytest.raises(ValueError, match="has a mask"):
            call()


def test_a_phase_diagram_draws_what_the_analyses_make_of_a_sweep():
    table = scm.load(DATA / "formats" / "sweep-v1.nc")
    counts = scm.analysis.plateaus(table)
    times = scm.analysis.specialization(table)
    for found, name in ((counts, "plateau_count"), (times.isel(i=0), "time")):
        drawn = scm.plot.phase_diagram(found).collections[0].get_array()
        np.testing.assert_array_equal(drawn.filled(np.nan).T, found[name])
    assert scm.plot.phase_diagram(times.isel(student=0), "time", y="i").get_ylabel()
    with pytest.raises(ValueError, match=r"no status.*table\[\['time', 'status'\]\]"):
        scm.plot.phase_diagram(times[["time"]], "time")
    plt.close("all")
