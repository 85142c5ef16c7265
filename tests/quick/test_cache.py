"""The disk cache keeps to its own folder and to its size."""

import os
import subprocess
import sys

import diffrax
import jax
import pytest
from cases import START, scenario, without_our_cache

import jaxscm as scm
from jaxscm._core import disk_cache
from jaxscm._core.cache_folder import CacheFolder

HASH = "0" * 63
PROGRAM = """
import sys, jax, jaxscm as scm
scm.enable_disk_cache(sys.argv[1])
scm.enable_disk_cache(sys.argv[1])
scm.solve(scm.Scenario("linear", "linear", [[1]]), scm.State([[0.1]], [[0]]), [1])
for n in range(6):
    jax.jit(lambda x: jax.numpy.linalg.matrix_power(jax.numpy.sin(x), 99))(jax.numpy.eye(n + 2))
"""


def test_it_touches_only_its_subfolder_and_all_of_that_is_within_the_limit(tmp_path):
    theirs = ["results-cache", "checked", f"jit_f-{HASH}0-cache", f"{HASH}0-trace", "pip-cache/a"]
    (tmp_path / "pip-cache").mkdir()
    for name in theirs:
        (tmp_path / name).write_text("Mine.")
    before = {name: (tmp_path / name).stat().st_mtime_ns for name in theirs}
    environment = without_our_cache() | {"JAX_COMPILATION_CACHE_MAX_SIZE": "20000"}
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert {name: (tmp_path / name).stat().st_mtime_ns for name in theirs} == before
    assert len([*tmp_path.iterdir()]) == len(theirs) + 1
    assert sum(x.stat().st_size for x in (tmp_path / "jaxscm-compiled").iterdir()) <= 20_000


def test_the_entries_that_were_used_longest_ago_go_and_no_other_file_does(tmp_path):
    names = ["notes-cache", f"{HASH}1-trace", f"jit_f-{HASH}2-cache", f"{HASH}3-trace"]
    for age, name in enumerate(names):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (age, age))
    CacheFolder(tmp_path, 250).trim()
    assert {x.name for x in tmp_path.iterdir()} == {names[0], *names[2:]}
    CacheFolder(tmp_path, 250).remove_damaged()
    assert {x.name for x in tmp_path.iterdir()} == {names[0], names[3], "checked"}


def test_no_trace_is_kept_of_a_users_code():
    class linear(scm.activations.linear):
        pass

    def is_kept(tree):
        return None not in disk_cache._parts(jax.tree.structure(tree))

    erf = scenario("erf")
    assert is_kept((erf, START, erf.replace(student="linear")))
    assert not is_kept(erf.replace(student=linear()))
    assert not is_kept(erf.replace(student=lambda x: x))
    assert not is_kept(erf.replace(eta=lambda alpha: 1 / (1 + alpha)))
    assert None in disk_cache._parts(diffrax.Tsit5())


def test_a_trace_is_known_by_values_and_not_by_their_print():
    one, other = (scm.activations.Spline([0, 0, 1, 2], span) for span in (4, 4 + 1e-12))
    assert [*disk_cache._parts(jax.tree.structure(one))] != [
        *disk_cache._parts(jax.tree.structure(other))
    ]


def test_a_cache_that_cannot_be_made_is_an_error(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        scm.enable_disk_cache(tmp_path / "file")
    with pytest.raises(ValueError, match="folder must be a path"):
        scm.enable_disk_cache(True)
    with pytest.raises(ValueError, match="a folder on this machine"):
        scm.enable_disk_cache("gs://bucket/cache")
    assert jax.config.jax_compilation_cache_dir == before
