import quick_compile  # isort: split

import matplotlib
import pytest
from cases import ALPHA, DATA, START, scenario

import jaxscm as scm

matplotlib.use("Agg")

# Each file runs in one process. If the longest start first, both processes end together.
LONGEST = (
    *("notebooks", "pages", "slow_terms", "references", "gradients", "wider", "optimize"),
    *("fixed_points", "study", "surrogate", "accuracy", "terms", "sweep", "store", "cli"),
)


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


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
