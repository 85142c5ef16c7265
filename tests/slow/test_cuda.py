"""The programs that a GPU would run are lowered for CUDA, which needs no card."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALPHA, START, scenario

import jaxscm as scm
from jaxscm._core import batching, compiling
from jaxscm.simulation import ensemble
from jaxscm.solver.options import Phase
from jaxscm.sweeps import chunk, devices, kernel, workers

LONG = np.array([1e3, 1e7])


@pytest.fixture(autouse=True, scope="module")
def _traced_as_for_a_gpu():
    """A trace depends on the platform, so none may be shared with other tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "platform", lambda: "gpu")
        jax.clear_caches()
        yield
    compiling._slot.cache_clear()
    jax.clear_caches()


def assert_stays_on_the_card(function, *arguments):
    """Without a card, a callback cannot even be lowered. So the runs have `throw=False`."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    targets = re.findall(r"custom_call @(\w+)", lowered.as_text())
    assert "stablehlo.while" in lowered.as_text()
    assert not [name for name in targets if "callback" in name or "lapack" in name]
    return lowered.as_text()


def final_error(problem, alpha, start=START):
    return lambda eta: scm.solve(problem.replace(eta=eta), start, alpha, throw=False).eps_g[-1]


def test_a_callback_in_the_step_loop_is_noticed():
    def with_a_bar(eta):
        return scm.solve(scenario("erf", eta=eta), START, ALPHA, throw=False, progress=True).eps_g

    with pytest.raises((AssertionError, ValueError), match=r"callback|lowering platform"):
        assert_stays_on_the_card(with_a_bar, 0.5)


@pytest.mark.parametrize("alpha", [ALPHA, LONG], ids=["short", "stiff"])
@pytest.mark.parametrize("g", ["erf", "tanh"])
def test_a_solve(g, alpha):
    text = assert_stays_on_the_card(final_error(scenario(g, small_eta=False), alpha), 0.5)
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products or g == "erf"
    assert all("HIGHEST" in line for line in products)  # A card rounds the others in float32.


def test_the_linear_solvers_for_bands_and_for_wide_networks():
    banded = scenario("erf", inputs=scm.Spectrum([1, 0.01]))
    assert_stays_on_the_card(final_error(banded, LONG), 0.5)
    wide = scm.State(np.eye(14) / 2, np.eye(14) / 100)
    assert_stays_on_the_card(final_error(scenario("erf", T=np.eye(14)), LONG, wide), 0.5)


def test_another_loss_on_clusters():
    inputs = scm.Clusters([[1, 0], [0, -1]])
    problem = scenario("relu", loss="hinge", classify=True, inputs=inputs)
    text = assert_stays_on_the_card(final_error(problem, ALPHA), 0.5)
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)


def test_adam_with_a_short_time():
    problem = scenario("erf", small_eta=False, optimizer=scm.optimizers.adam(1e-3, 5))
    text = assert_stays_on_the_card(final_error(problem, ALPHA), 0.1)
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)


def test_fluctuations():
    def std(eta):
        problem = scenario("erf", small_eta=False, eta=eta)
        return scm.fluctuations(problem, START, ALPHA, 1000, throw=False).std.eps_g

    text = assert_stays_on_the_card(std, 0.5)
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)


def test_runs_in_overlap_space(monkeypatch):
    """The CPU then runs that program."""
    lowered = []

    def lowered_too(training, *arguments):
        program = functools.partial(ensemble._train_group, training)
        lowered.append(assert_stays_on_the_card(program, *arguments))
        return jax.jit(program)(*arguments)

    monkeypatch.setattr(ensemble, "_train_in_lanes", lowered_too)
    problem = scenario("erf", small_eta=False)
    runs = scm.simulate(problem, START, [1], dim=10_000, space="overlaps")
    assert lowered
    assert np.abs(runs.R - scm.solve(problem, START, [1]).R).max() < 0.03


def test_gradients_through_both_phases():
    def error(eta, R):
        return final_error(scenario("erf", small_eta=False), LONG, scm.State(START.Q, R))(eta)

    assert_stays_on_the_card(jax.grad(lambda eta: error(eta, START.R)), 0.5)  # Forward mode.
    assert_stays_on_the_card(jax.grad(error, (0, 1)), 0.5, START.R)


@pytest.mark.parametrize("wrt", [None, "eta"])
def test_a_sweep_and_its_stiff_points(wrt, monkeypatch):
    """The CPU then runs those programs. One linear unit has a closed form."""
    lowered = set()

    def lowered_too(chosen, job, target, *others):
        assert chosen.lanes
        program = functools.partial(kernel._solve_batch, chosen)
        assert_stays_on_the_card(program, job, target, jnp.int32(1))
        lowered.add(job.phases)
        return kernel.solve_batch(chosen, job, target, *others)

    monkeypatch.setattr(chunk, "solve_batch", lowered_too)
    monkeypatch.setattr(workers, "local_capacity", lambda: devices.Capacity(1, 1, False, 2**28))
    eta = np.array([1e-7, 0.1, 0.5, 1])
    problem = scm.Scenario("linear", "linear", [[1]], noise_std=0.3)
    table = scm.sweep(problem, scm.State([[0]], [[0]]), LONG, {"eta": eta}, keep="eps_g", wrt=wrt)
    assert lowered == {(Phase.EXPLICIT,), tuple(Phase)}

    def exact(eta):
        floor = eta * 0.3**2 / (2 * (2 - eta))
        return floor + (0.5 - floor) * jnp.exp(-eta * (2 - eta) * LONG)

    np.testing.assert_allclose(table.eps_g, jax.vmap(exact)(eta), atol=1e-6)
    if wrt:
        slopes = jax.vmap(jax.jacfwd(exact))(eta)
        np.testing.assert_allclose(table.d_eps_g_d_eta, slopes, rtol=1e-5)
