"""Settings that trade the speed of JAX's programs for that of compiling them. Import it before JAX.

Nearly all of a test's time is tracing and compiling. The settings are in the environment, so that
the processes which a test starts have them too.
"""

import atexit
import contextlib
import gc
import os
import shutil
import tempfile
from importlib.metadata import version

if version("jaxlib").startswith("0.10."):  # These halve the time, and later versions lack some.
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1 "
        "--xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1",
    )
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxscm-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)

import jax

import jaxscm


@contextlib.contextmanager
def optimized():
    """For work that spends longer running than compiling."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


jaxscm.simulate = optimized()(jaxscm.simulate)  # SGD always does.
gc.set_threshold(200_000, 20, 100)  # Tracing makes millions of short-lived objects.
