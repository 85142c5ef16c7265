"""Sweeps on several devices, and on a cluster of processes."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import distributed
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from cases import ALPHA, DATA, START, TESTS, scenario

import jaxscm as scm
from jaxscm.sweeps import workers

DEVICES = """
import sys
import jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
if sys.argv[1] == "gpu":  # The same programs, on CPU devices.
    jax.default_backend = lambda: "gpu"
import jaxscm as scm
from cases import ALPHA, DATA, START, scenario
from jaxscm._core import compiling

used, compile = set(), compiling.compile_in_background

def watched(lowered, one_kernel):
    text = lowered.as_text()
    assert "callback" not in text
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    program = compile(lowered, one_kernel)
    used.update(program.result().output_shardings.final.Q.device_set)
    return program

compiling.compile_in_background = watched
over = {"eta": [0.2, 0.4, 0.6, 0.8, 1.0, 1.2, 30, 0.1]}
table = scm.sweep(scenario("relu", small_eta=False), START, ALPHA, over, chunk_size=3)
assert len(used) == 2, used
scm.save(sys.argv[2], table)
"""


@pytest.mark.parametrize(
    ("kind", "float64", "atol"), [("cpu", 1, 1e-12), ("gpu", 1, 1e-8), ("gpu", 0, 1e-2)]
)
def test_several_devices_with_full_precision_and_no_call_to_the_host(kind, float64, atol, tmp_path):
    command = [sys.executable, "-c", DEVICES, kind, tmp_path / "table.nc"]
    environment = os.environ | {"JAX_ENABLE_X64": str(float64)}
    subprocess.run(command, cwd=TESTS, env=environment, check=True)
    found = scm.load(tmp_path / "table.nc")
    assert found.Q.dtype == ("float64" if float64 else "float32")
    expected = scm.sweep(scenario("relu", small_eta=False), START, ALPHA, {"eta": found.eta})
    assert found.status.values.tolist() == [0] * 6 + [scm.Status.DIVERGED, 0]
    np.testing.assert_allclose(found.Q, expected.Q, atol=atol)


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": True}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_cluster_loses_a_worker_midway_and_nothing_else(client, tmp_path):
    over, problem = {"eta": np.linspace(0.5, 2, 400)}, scenario("erf")
    victim, finished_before = min(client.run(os.getpid).values()), []

    def kill():
        deadline = time.monotonic() + 300
        while len(list(tmp_path.glob("chunk-*"))) < 20 and time.monotonic() < deadline:
            time.sleep(0.005)
        os.kill(victim, getattr(signal, "SIGKILL", signal.SIGTERM))
        finished_before.append(len(list(tmp_path.glob("chunk-*"))))

    (killer := threading.Thread(target=kill)).start()
    found = scm.sweep(problem, START, ALPHA, over, client=client, store=tmp_path, chunk_size=2)
    killer.join()
    assert 20 <= finished_before[0] < 200
    xarray.testing.assert_identical(found, scm.sweep(problem, START, ALPHA, over))
    client.wait_for_workers(2, timeout=120)
    assert victim not in client.run(os.getpid).values()


def test_a_closure_goes_to_the_workers_as_it_was_given(client):
    slope, shape = [2.0], [lambda x: x]
    problem = scenario(lambda x: slope[0] * shape[0](x), "linear", T=[[1]])
    arguments = problem, scm.State([[0.25]], [[0.1]]), [1], {"eta": [1]}
    slope[0] = 3.0
    found = scm.sweep(*arguments, client=client)
    assert found.R.item() == pytest.approx(0.5 - 0.4 * np.exp(-4), abs=1e-8)
    shape[0] = jnp.tanh
    with pytest.raises(ValueError, match="computes something else than when it was given"):
        scm.sweep(*arguments, client=client)


@pytest.fixture
def empty_cluster():
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    # These workers are threads of the test's own process, and would pause for its memory.
    local |= {"protocol": "tcp://", "memory_limit": None}
    with (
        distributed.LocalCluster(n_workers=0, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield cluster, client


def test_a_sweep_that_a_cluster_holds_is_saved(empty_cluster, tmp_path, monkeypatch):
    empty_cluster[0].scale(1)
    monkeypatch.setattr("jaxscm.results.blocks.AT_ONCE", 100)
    table = scm.load(DATA / "formats" / "sweep-v1.nc")
    scm.save(tmp_path / "a.nc", table.chunk(eta=1).persist())
    assert scm.load(tmp_path / "a.nc").identical(table)


def test_a_cluster_that_fills_up_later_is_waited_for_and_used(empty_cluster, monkeypatch):
    (cluster, client), solve_chunk, busy = empty_cluster, workers.solve_chunk, []

    def slowly(task):
        busy.append(distributed.get_worker().address)
        if len(busy) == 1:
            threading.Thread(target=cluster.scale, args=[3]).start()
        time.sleep(0.1)
        return solve_chunk(task)

    def warn_and_add_a_worker(*message, warn=workers.warn):
        warn(*message)
        cluster.scale(1)

    monkeypatch.setattr(workers, "_PATIENCE", 0.1)
    monkeypatch.setattr(workers, "solve_chunk", slowly)
    monkeypatch.setattr(workers, "warn", warn_and_add_a_worker)
    with pytest.warns(UserWarning, match="no worker"):
        found = scm.sweep(scenario("erf"), START, ALPHA, {"eta": np.ones(40)}, client=client)
    assert len(busy) == 40 and len(set(busy)) == 3 and not found.status.any()


class Fatal:
    """Ends the worker that unpickles it."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_chunk_that_keeps_killing_its_worker_says_what_to_do(client, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    monkeypatch.setattr(workers, "_packed", lambda _: (True, pickle.dumps(Fatal())))
    with pytest.raises(distributed.KilledWorker) as caught:
        scm.sweep(scenario("erf"), START, ALPHA, {"eta": [1]}, client=client)
    assert "allowed-failures" in caught.value.__notes__[0]
