import os

import jaxlib
import matplotlib
import pytest

# The tests' time is nearly all compilation, which these flags halve on this version alone.
if jaxlib.__version__.startswith("0.10."):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1 "
        "--xla_llvm_disable_expensive_passes=true",
    )

from cases import ALPHA, DATA, START, scenario

import jaxscm as scm

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def curve():
    return scm.solve(scenario("gelu", "swish"), START, ALPHA)


@pytest.fixture(scope="session")
def runs():
    return scm.load(DATA / "formats" / "simulation-v1.nc")


@pytest.fixture(autouse=True, scope="session")
def _cache_of_our_own(tmp_path_factory):
    """The command keeps compiled programs there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
