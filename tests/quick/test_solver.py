"""The integrator by itself, on toy flows whose solutions are known exactly."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import every_compilation
from scipy.linalg import expm

import jaxscm as scm
from jaxscm._core import internals
from jaxscm._core.cache_folder import CacheFolder
from jaxscm.flow.base import Flow
from jaxscm.flow.jacobians import DenseJacobian, Twins
from jaxscm.solver import driver
from jaxscm.solver.growth import growth_rate
from jaxscm.solver.integration import integrate_in_lanes
from jaxscm.solver.options import Job, Stepping

TIMES = np.array([0, 1e-3, 0.1, 1, 3, 10])
STEPPING = Stepping(rtol=1e-9, atol=1e-11)


class Linear(Flow):
    """dy/dt = A y, so y = exp(At) y₀."""

    A: jax.Array
    y0: jax.Array
    is_autonomous = True
    is_small = True

    def begun(self, differentiated):
        return self, jnp.zeros(()), self.y0

    def rates(self, t, y, slow):
        return jnp.sum(self.A * y, axis=1)

    def measure(self, t, y):
        return jnp.sum(y * y) / 2

    def speed(self, t):
        return jnp.abs(self.A).max()


def linear(rates, y0=(1.0, 1.0, 1.0)):
    """With these eigenvalues, and modes that are not orthogonal."""
    modes = jnp.array([[1, 0.5, 0.2], [0, 1, -0.4], [0, 0, 1]])
    A = modes @ jnp.diag(jnp.asarray(rates, float)) @ jnp.linalg.inv(modes)
    return Linear(A, jnp.asarray(y0))


def exact(flow, times=TIMES):
    return np.array([expm(t * np.asarray(flow.A)) @ flow.y0 for t in times])


def solved(flow, times=TIMES, stepping=STEPPING, **options):
    *_, last = driver.run(Job(flow, stepping, times, **options))
    return last


@pytest.mark.parametrize("seed", range(4))
def test_explicit_steps_follow_the_exponential(seed):
    flow = linear(np.random.default_rng(seed).uniform(-5, 0.3, 3))
    found = solved(flow)
    assert found.status == scm.Status.SUCCESS
    np.testing.assert_allclose(found.over_time["y"], exact(flow), rtol=1e-7, atol=1e-8)
    np.testing.assert_array_equal(found.final["y"], found.over_time["y"][-1])


def test_a_stiff_system_takes_few_implicit_steps_and_too_many_explicit_ones():
    flow = linear([-1e7, -30, -0.5])
    found = solved(flow)
    np.testing.assert_allclose(found.over_time["y"], exact(flow), atol=1e-8)
    assert found.steps < 1000
    assert found.status == scm.Status.SUCCESS
    explicit = Stepping(1e-9, 1e-11, 5000, diffrax.Tsit5())
    assert solved(flow, stepping=explicit).status == scm.Status.MAX_STEPS


def test_an_implicit_step_does_not_damp_a_tiny_growing_mode():
    flow = linear([-1e6, -1, 2], y0=(1, 1, 1e-9))
    np.testing.assert_allclose(solved(flow).over_time["y"][:, 2], 1e-9 * np.exp(2 * TIMES), 1e-3)


@pytest.mark.parametrize("rate", [1e-6, 1e-3, 1, 1e3])
def test_a_growing_mode_is_found_at_any_rate(rate):
    """The step is so long that it would damp each of them."""
    rng = np.random.default_rng(0)
    modes = np.eye(12) + 0.2 * rng.normal(size=(12, 12))
    others = np.append(-np.geomspace(1e-5, 1e3, 8), np.zeros(3))

    def found(last):
        matrix = modes @ np.diag(np.append(others, last)) @ np.linalg.inv(modes)
        return growth_of(jnp.asarray(matrix), 1e-6)

    assert found(rate) == pytest.approx(rate, rel=0.3)
    assert found(-rate) == 0


@jax.jit
def growth_of(matrix, slowest):
    jacobian = DenseJacobian(matrix.T, Twins.of(np.arange(len(matrix))))
    return growth_rate(jacobian, matrix[0], slowest, None)


def test_until_is_met_in_the_implicit_phase():
    flow = linear([-1e6, -30, -0.5])
    found = solved(flow, until=jnp.array(0.01))
    assert found.steps < 1000
    assert np.sum(exact(flow, [float(found.end)]) ** 2) / 2 == pytest.approx(0.01, rel=1e-6)


def test_runs_in_refilled_lanes_are_those_that_run_alone():
    """Their steps differ widely, and some are stiff."""
    fastest = [-1, -1e5, -40, -2, -300, -1e4, -5, -3, -100]
    flows = [linear([rate, -1, -0.2]) for rate in fastest]
    stack = jax.tree.map(lambda *x: jnp.stack(x), *flows)

    @jax.jit
    def in_lanes(stack):
        return integrate_in_lanes(jax.vmap(lambda flow: Job(flow, STEPPING, TIMES))(stack), 4)

    found = in_lanes(stack)
    assert found.steps.max() > 3 * found.steps.min()
    for n, flow in enumerate(flows):
        np.testing.assert_allclose(found.over_time["y"][n], exact(flow), atol=1e-8)
        assert found.steps[n] == pytest.approx(solved(flow).steps, abs=5)


def test_slopes_through_a_stiff_system():
    def last(rate):
        return solved(linear(jnp.array([-1e5, -30, rate]))).final["y"][2]

    assert jax.grad(last)(-0.5) == pytest.approx(10 * np.exp(-5), rel=1e-6)


def test_until_ends_the_run_where_the_measure_falls_to_it():
    found = solved(linear([-1, -1, -1]), until=jnp.array(0.01))
    assert found.end == pytest.approx(np.log(150) / 2, rel=1e-8)
    np.testing.assert_array_equal(np.isnan(found.over_time["measure"]), found.end < TIMES)


def test_growth_without_bound_is_a_divergence():
    found = solved(linear([-1, -1, 5]))
    assert found.status == scm.Status.DIVERGED
    assert found.end == pytest.approx(np.log(1e6) / 5, abs=0.2)


@pytest.mark.parametrize("rates", [[-1, -2, -3], [-1, -1, 5]], ids=["succeeds", "diverges"])
@pytest.mark.parametrize("until", [None, jnp.array(0.01)], ids=["whole", "until"])
def test_a_pause_after_any_step_changes_no_digit(rates, until, monkeypatch):
    whole = solved(linear(rates), until=until)
    steps = int(whole.steps)
    for first_slice in (2, steps - 1, steps):
        work = linear(rates).work + 20 * linear(rates).size + 1000
        monkeypatch.setattr(driver, "_WORK_OF_FIRST_SLICE", first_slice * work)
        monkeypatch.setattr(driver, "_SECONDS_PER_SLICE", 0)
        *paused, last = driver.run(Job(linear(rates), STEPPING, TIMES, until))
        assert [int(x.steps) for x in paused[:1]] == ([] if first_slice == steps else [first_slice])
        jax.tree.map(np.testing.assert_array_equal, last, whole)


def test_a_pause_in_either_phase_changes_no_digit(monkeypatch):
    flow = linear([-1e6, -30, -0.5])
    whole = solved(flow)
    monkeypatch.setattr(driver, "_WORK_OF_FIRST_SLICE", 1)
    monkeypatch.setattr(driver, "_SECONDS_PER_SLICE", 0)
    *paused, last = driver.run(Job(flow, STEPPING, TIMES))
    assert len(paused) > whole.steps - 10
    jax.tree.map(np.testing.assert_array_equal, last, whole)


class Forced(Flow):
    """dy/dt = −100 (y − W) + W′ with the slow part W = sin t, so y = sin t from y₀ = 0."""

    def begun(self, differentiated):
        return self, jnp.zeros(()), jnp.zeros(1)

    def rates(self, t, y, slow):
        return -100 * (y - slow) + jnp.cos(t)

    def measure(self, t, y):
        return 2 + y[0]

    def blank_slow(self):
        return jnp.zeros(1)

    def slow(self, t, y):
        return jnp.sin(t)[None], jnp.zeros((0, 1))

    def slow_tolerance(self, rtol):
        return jnp.array(1e-6)

    def audit(self, evidence):
        return jnp.array(True), {"extrapolation": evidence.slow_errors[0]}


def test_a_slow_part_is_followed_and_its_error_is_bounded():
    times = np.linspace(0, 10, 101)
    found = solved(Forced(), times)
    error = np.abs(found.over_time["y"][:, 0] - np.sin(times)).max()
    assert error < 1e-5
    assert error < found.errors["extrapolation"] < 100 * error


def test_the_result_needs_no_private_name_that_only_buys_speed(monkeypatch, tmp_path):
    class Untuned(Linear):  # A class of its own, so that no earlier program serves it.
        pass

    monkeypatch.setattr(internals, "TUNES_XLA", False)
    for name in ("_set_xla_metadata", "_dce_jaxpr", "decompress_executable"):
        monkeypatch.setattr(internals, name, None)
    flow = linear([-3, -1, -0.1])
    found = solved(Untuned(flow.A, flow.y0))
    np.testing.assert_allclose(found.over_time["y"], exact(flow), atol=1e-8)

    (entry := tmp_path / f"jit_f-{0:064}-cache").write_bytes(b"cannot be checked")
    CacheFolder(tmp_path, 100).remove_damaged()
    assert entry.exists()


def test_reverse_mode_goes_back_over_more_steps_than_it_keeps():
    """Under plain `grad`, the way back is compiled once, from the shapes of the way forward."""

    def last(A):
        found = solved(Linear(A, np.array([1.0, 0])), np.array([end]))
        return found.final["y"][0], found.steps

    A, end = np.array([[-1e-3, 1], [-1, 0]]), 300.0
    before = len(every_compilation())
    gradient, steps = jax.grad(last, has_aux=True)(A)
    assert steps > 1000
    assert every_compilation()[before:].count("jit(_pulled_back)") == 1
    # The corner of this exponential is the derivative of the smaller one (Van Loan 1978).
    expected = expm(end * np.block([[A.T, np.diag([1, 0])], [0 * A, A.T]]))[:2, 2:]
    np.testing.assert_allclose(gradient, expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("solver", "adjoint"),
    [
        (None, diffrax.DirectAdjoint()),
        (diffrax.Kvaerno3(), diffrax.RecursiveCheckpointAdjoint(checkpoints=5)),
    ],
    ids=["direct", "implicit"],
)
def test_slopes_at_every_time_with_a_users_solver_and_adjoint(solver, adjoint):
    stepping = Stepping(1e-8, 1e-10, 4000, solver, adjoint)

    def total(rate):
        flow = linear(jnp.array([-3, -2, rate]))
        return solved(flow, stepping=stepping).over_time["y"][:, 2].sum()

    assert jax.grad(total)(-0.5) == pytest.approx(np.sum(TIMES * np.exp(-TIMES / 2)), rel=1e-5)


def test_a_compiled_run_shows_its_own_progress(capsys):
    jax.block_until_ready(jax.jit(lambda flow: solved(flow, progress=True))(linear([-1, -2, -3])))
    jax.effects_barrier()
    assert "100" in capsys.readouterr().err
