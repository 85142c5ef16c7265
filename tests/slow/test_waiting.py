"""What compiles, what is shown meanwhile, and Ctrl-C. Nothing here is timed."""

import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import optax
import pytest
from cases import ALPHA, START, TESTS, compilations, every_compilation, scenario, without_our_cache

import jaxscm as scm
from jaxscm._core import compiling, waiting
from jaxscm.solver import driver

ERF = scenario("erf")


def python(program, *arguments):
    return subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        cwd=TESTS,
        env=without_our_cache(),
        capture_output=True,
        text=True,
    )


def test_everyday_edits_compile_nothing():
    driver._uses.clear()
    scm.solve(ERF, START, ALPHA), scm.solve(ERF, START, ALPHA, until=0.1)
    other = scm.State([[0.3, 0.1], [0.1, 0.2]], [[0.1, 0], [0, 0.05]], alpha=1)
    before = every_compilation()
    for times in (1, 2, 57, 401):
        assert scm.solve(ERF, START, np.linspace(5, 50, times)).Q.shape == (times, 2, 2)
    loose, tight = (int(scm.solve(ERF, START, ALPHA, rtol=x).steps) for x in (1e-4, 1e-10))
    assert loose < tight
    scm.solve(ERF, START, [1, 2], atol=1e-7, until=0.03)
    scm.solve(ERF.replace(eta=2, T=[[1, 0.2], [0.2, 1]], drift=1e-3), other, [3])
    assert every_compilation() == before


def test_edits_to_a_sweep_compile_nothing():
    scm.sweep(ERF, START, ALPHA, {"eta": [1, 2]})
    before = compilations()
    table = scm.sweep(ERF, START, np.arange(14), {"eta": [1, 2, 3]}, rtol=1e-7)
    assert compilations() == before
    np.testing.assert_allclose(table.Q[0], scm.solve(ERF, START, np.arange(14)).Q, atol=1e-6)


def test_padding_and_repeated_times_change_no_value():
    dense = scm.solve(ERF, START, np.arange(101))
    for _ in range(driver._USES_WORTH_COMPILING + 1):  # Both ways to cut.
        sparse = scm.solve(ERF, START, [0, 0, 40, 40, 100, 100])
        for name in ("alpha", "Q", "eps_g"):
            expected = np.asarray(getattr(dense, name))[[0, 0, 40, 40, 100, 100]]
            np.testing.assert_allclose(getattr(sparse, name), expected, atol=1e-15)


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (ERF, {}),
        (ERF, {"max_steps": 20, "throw": False}),
        (scm.Scenario("tanh", "tanh", np.eye(2), 0.5), {}),
    ],
    ids=["plain", "out of steps", "slow term"],
)
def test_pauses_change_no_digit(problem, options, monkeypatch):
    whole = scm.solve(problem, START, ALPHA, **options)
    monkeypatch.setattr(driver, "_WORK_OF_FIRST_SLICE", 0)
    monkeypatch.setattr(driver, "_SECONDS_PER_SLICE", 0)
    sliced = scm.solve(problem, START, ALPHA, **options)
    assert whole.steps >= 20
    jax.tree.map(np.testing.assert_array_equal, sliced, whole)


def test_pauses_in_a_sweep_change_no_digit(monkeypatch):
    def run():
        over = {"eta": [0.1, 1, 2]}
        return scm.sweep(scenario("softplus"), START, ALPHA, over, until=0.01, chunk_size=3)

    whole = run()
    monkeypatch.setattr(driver, "_WORK_OF_FIRST_SLICE", 0)
    monkeypatch.setattr(driver, "_SECONDS_PER_SLICE", 0)
    assert len(set(whole.steps.values)) == 3
    assert run().identical(whole)


@pytest.fixture
def terminal(monkeypatch, capsys):
    """Gives what a call writes, on a terminal that shows every wait."""
    monkeypatch.setattr(waiting, "_PATIENCE", 1e-9)
    monkeypatch.setattr(waiting, "_TICK", 1e-3)

    def written(run, isatty=True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: isatty, raising=False)
        run()
        return capsys.readouterr().err

    return written


def test_a_terminal_is_told_what_happens_and_a_pipe_is_not(terminal, monkeypatch):
    monkeypatch.setattr(driver, "_WORK_OF_FIRST_SLICE", 0)
    monkeypatch.setattr(driver, "_SECONDS_PER_SLICE", 0)
    problem = scenario("linear", T=[[1.5]], teacher_v=[2]), scm.State([[0.1]], [[0]]), [300]
    shown = terminal(lambda: scm.solve(*problem, max_steps=9999))
    for words in ("solve", "tracing", "compiling", "resolution 32", " of 300"):
        assert words in shown
    assert terminal(lambda: scm.solve(*problem, max_steps=9999), isatty=False) == ""
    assert terminal(lambda: scm.solve(*problem, max_steps=9999, progress=False)) == ""
    assert "compiling" in terminal(lambda: scm.sweep(*problem, {"eta": [1]}, max_steps=9999))


def test_an_interrupted_compilation_is_kept(monkeypatch):
    may_finish, traces, in_background = threading.Event(), [], compiling.in_background

    def interrupted(program):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(compiling, "first_finished", interrupted)
    monkeypatch.setattr(
        compiling,
        "in_background",
        lambda compile, options: in_background(lambda: may_finish.wait() and compile(options)),
    )
    double = compiling.Jitted(lambda x: traces.append(x) or 2 * x)
    with pytest.raises(KeyboardInterrupt):
        double(1.0)
    may_finish.set()
    assert double(4.0) == 8
    assert len(traces) == 1


ENDLESS = """
import signal, sys, threading
import diffrax
import numpy as np
import jaxscm as scm

signal.signal(signal.SIGINT, signal.default_int_handler)
problem = scm.Scenario("linear", "linear", np.eye(40), small_eta=True)
start = scm.State(np.eye(40), np.zeros((40, 40)))
options = {"max_steps": 10**8, "solver": diffrax.Tsit5()}  # The default would soon be done.
if sys.argv[1] == "simulate":
    problem, start = problem.replace(T=[[1]]), scm.State([[1]], [[0]])
    scm.simulate(problem, start, [1], dim=10, runs=1000, space="overlaps")
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    scm.simulate(problem, start, [1e8], dim=10, runs=1000, space="overlaps")
if sys.argv[1] == "solve":
    scm.solve(problem, start, [1], **options)
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    scm.solve(problem, start, [1e8], **options)

write = scm.results.store.Store.write
def written(*chunk):
    write(*chunk)
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
scm.results.store.Store.write = written
scm.sweep(problem, start, [1e8], {"eta": [1e-8, 1]}, store=sys.argv[2], chunk_size=1, **options)
"""


@pytest.mark.parametrize("call", ["solve", "sweep", "simulate"])
def test_ctrl_c_ends_a_run_that_would_take_days(call, tmp_path):
    command = [sys.executable, "-c", ENDLESS, call, tmp_path / "store"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert ended.returncode == -signal.SIGINT, ended.stderr
    if call == "sweep":
        with pytest.warns(UserWarning):
            assert scm.load(tmp_path / "store").status.values.tolist() == [0, scm.Status.PENDING]


CACHED = """
import sys, jax, jaxscm as scm
from jaxscm.solver import driver
assert jax.config.jax_compilation_cache_dir is None
hits, traced = [], []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
integrate = driver.integrate
driver.integrate = lambda *arguments: traced.append(True) or integrate(*arguments)
scm.enable_disk_cache(sys.argv[1])
eta = float(sys.argv[2])
problem = scm.Scenario("linear", "linear", [[1]], eta), scm.State([[0.1]], [[0]])
curve = scm.solve(*problem, [9], until=0.1)
print(any(hits), any(traced), curve.final.alpha)
"""


def test_the_disk_cache_serves_a_new_process_and_replaces_a_cut_entry(tmp_path):
    first = python(CACHED, tmp_path, 1)
    for entry in tmp_path.glob("jaxscm-compiled/*-*"):
        entry.write_bytes(entry.read_bytes()[:-100])
    runs = first, python(CACHED, tmp_path, 1), python(CACHED, tmp_path, 0.5)
    assert [run.stderr for run in runs] == [""] * 3
    hits, traced, times = zip(*(run.stdout.split() for run in runs), strict=True)
    assert (hits, traced) == (("False", "False", "True"), ("True", "True", "False"))
    np.testing.assert_allclose(np.array(times, float), np.log(5.5) / [1, 1, 0.75], rtol=1e-8)


def test_no_program_calls_the_host_unless_it_fails(monkeypatch):
    texts, compile = [], compiling.compile_in_background

    def watched(lowered, *options):
        texts.append(lowered.as_text())
        return compile(lowered, *options)

    monkeypatch.setattr(compiling, "compile_in_background", watched)
    monkeypatch.setattr("jaxscm._core.programs.compile_in_background", watched)
    problem, start = scenario("linear", T=[[1]]), scm.State([[0.1]], [[0]])
    scm.sweep(problem, start, [50], {"eta": [1]}, until=1e-3, wrt="eta", max_steps=999)

    def loss(eta):
        return scm.solve(problem.replace(eta=eta), start, [1]).eps_g[-1]

    scm.optimize(lambda etas: jax.vmap(loss)(etas).sum(), np.ones(2), optax.sgd(0.1), 1)
    assert len(texts) == 3  # The sweep, the gradient, and the check with finer solves.
    assert not any("callback" in text for text in texts)


DEVICE = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import jaxscm as scm
from jaxscm.sweeps import chunk

second, used, solve_batch = jax.devices("cpu")[1], set(), chunk.solve_batch
chunk.solve_batch = lambda *x: used.add(x[4]) or solve_batch(*x)
problem = scm.Scenario("linear", "linear", [[1]]), scm.State([[0.1]], [[0]]), [1]
scm.solve(*problem)
with jax.default_device(second):
    scm.sweep(*problem, {"eta": [0.1, 0.2, 0.3, 0.4]}, chunk_size=1)
    for result in scm.solve(*problem), scm.simulate(*problem, dim=10, runs=2):
        used |= result.Q.devices() | result.final.Q.devices()
assert used == {second}, used
"""


def test_the_default_device_is_honoured():
    ended = python(DEVICE)
    assert ended.returncode == 0, ended.stderr
