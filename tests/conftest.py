import matplotlib
import pytest
from cases import ALPHA, START, scenario

import jaxscm as scm

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def curve():
    return scm.solve(scenario("gelu", "swish"), START, ALPHA)
