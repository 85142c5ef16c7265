"""The programs that a GPU would run are lowered for CUDA, which needs no card."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALPHA, START, scenario

import jaxscm as scm
from jaxscm._core import batching, compiling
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


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).compiler_ir()


def nested(operation):
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                yield from nested(inner.operation)


def calls_in_loops(module):
    """The targets of the custom calls in any loop, also by way of the functions that it calls."""
    functions = {x.name.value: x.operation for x in module.body if hasattr(x, "sym_name")}
    waiting = [x for x in nested(module.operation) if x.name == "stablehlo.while"]
    assert waiting
    targets = set()
    while waiting:
        for operation in nested(waiting.pop()):
            if operation.name == "stablehlo.custom_call":
                targets.add(operation.attributes["call_target_name"].value)
            if operation.name == "func.call" and operation.attributes["callee"].value in functions:
                waiting.append(functions.pop(operation.attributes["callee"].value))
    return targets


def needs_the_host(module):
    return [x for x in calls_in_loops(module) if "callback" in x or "lapack" in x]


def final_error(problem, alpha):
    return lambda eta: scm.solve(problem.replace(eta=eta), START, alpha).eps_g[-1]


def test_a_callback_in_the_step_loop_is_noticed():
    def on_the_host(alpha):
        shape = jax.ShapeDtypeStruct((), jnp.result_type(float))
        return jax.pure_callback(
            np.cos, shape, jax.lax.stop_gradient(alpha), vmap_method="expand_dims"
        )

    def noisy(eta):
        problem = scenario("erf", small_eta=False, noise_std=lambda a: on_the_host(a) ** 2)
        return final_error(problem, ALPHA)(eta)

    assert needs_the_host(for_cuda(noisy, 0.5))


@pytest.mark.parametrize("alpha", [ALPHA, LONG], ids=["short", "stiff"])
@pytest.mark.parametrize("g", ["erf", "tanh"])
def test_a_solve(g, alpha):
    assert not needs_the_host(for_cuda(final_error(scenario(g, small_eta=False), alpha), 0.5))


@pytest.mark.parametrize(
    "problem",
    [
        (scenario("erf", inputs=scm.Spectrum([1, 0.01])), START),
        (scenario("erf", T=np.eye(14)), scm.State(np.eye(14) / 2, np.eye(14) / 100)),
    ],
    ids=["banded", "krylov"],
)
def test_the_other_linear_solvers(problem):
    def last(eta):
        return scm.solve(problem[0].replace(eta=eta), problem[1], LONG).eps_g

    assert not needs_the_host(for_cuda(last, 0.5))


@pytest.mark.parametrize("numbers", [(), (4,)], ids=["forward", "reverse"])
def test_a_gradient_through_both_phases(numbers):
    def error(x):
        start = START.replace(R=START.R + jnp.broadcast_to(x, (4,)).reshape(2, 2))
        eta = 0.5 + x.sum()
        problem = scenario("erf", small_eta=False, eta=eta)
        return scm.solve(problem, start if numbers else START, LONG).eps_g[-1]

    assert not needs_the_host(for_cuda(jax.grad(error), jnp.zeros(numbers)))


@pytest.mark.parametrize("wrt", [None, "eta"])
def test_a_sweep_and_its_stiff_points(wrt, monkeypatch):
    """The CPU then runs those programs, and gets what it would have got by its own."""
    modules = {}

    def lowered_too(chosen, job, target, *others):
        count = jnp.int32(len(job.flow.start.Q))
        assert chosen.lanes
        modules[job.phases] = for_cuda(
            lambda *x: kernel._solve_batch(chosen, *x), job, target, count
        )
        return kernel.solve_batch(chosen, job, target, *others)

    monkeypatch.setattr(chunk, "solve_batch", lowered_too)
    monkeypatch.setattr(workers, "local_capacity", lambda: devices.Capacity(1, 1, False, 2**28))
    eta = np.array([1e-7, 0.1, 0.5, 1])
    problem = scm.Scenario("linear", "linear", [[1]], noise_std=0.3)
    table = scm.sweep(problem, scm.State([[0]], [[0]]), LONG, {"eta": eta}, keep="eps_g", wrt=wrt)
    assert set(modules) == {(Phase.EXPLICIT,), tuple(Phase)}
    assert not any(map(needs_the_host, modules.values()))

    def exact(eta):
        floor = eta * 0.3**2 / (2 * (2 - eta))
        return floor + (0.5 - floor) * jnp.exp(-eta * (2 - eta) * LONG)

    np.testing.assert_allclose(table.eps_g, jax.vmap(exact)(eta), atol=1e-6)
    if wrt:
        slopes = jax.vmap(jax.jacfwd(exact))(eta)
        np.testing.assert_allclose(table.d_eps_g_d_eta, slopes, rtol=1e-5)
