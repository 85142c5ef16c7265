import quick_compile  # isort: split

import gc

import jax
import matplotlib
import pytest
from cases import ALPHA, DATA, START, scenario

import jaxscm as scm
from jaxscm._core import compiling

matplotlib.use("Agg")

# Each file runs in one process. If the longest start first, both processes end together.
LONGEST = (
    *("notebooks", "pages", "every_field", "any_model", "losses", "slow_terms", "long"),
    *("references", "gradients", "wider"),
    *("optimizers", "optimize", "fixed_points", "study", "jax_habits", "surrogate"),
    *("accuracy", "terms", "slope_promise", "cusps", "slope_draws", "any_average"),
    *("fluctuations", "overlap_space"),
    *("sweep", "store", "cli"),
)


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(autouse=True, scope="module")
def _programs_that_do_not_pile_up(request):
    """Those of all the long files together would fill the memory. The disk cache keeps them."""
    yield
    if request.path.stem.removeprefix("test_") in LONGEST and request.path.parent.name == "slow":
        compiling._slot.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def optimized():
    with quick_compile.optimized():
        yield


@pytest.fixture(scope="session")
def curve():
    return scm.solve(scenario("gelu", "swish"), START, ALPHA)


@pytest.fixture(scope="session")
def runs():
    return scm.load(DATA / "formats" / "simulation-v1.nc")
