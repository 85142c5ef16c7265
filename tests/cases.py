"""Problems that many tests share. Equal shapes mean fewer compilations."""

import json
import os
from pathlib import Path

import jax
import numpy as np

import jaxscm as scm

TESTS = Path(__file__).parent
ROOT = TESTS.parent
DATA = TESTS / "data"
# A build of the site leaves a copy of the changelog among them.
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {ROOT / "docs" / "changelog.md"})]
PEERS = ROOT.parent / "shared" / "reference" / "curves"

T = np.diag([1.0, 2.0])
START = scm.State(Q=[[0.1, 0], [0, 0.2]], R=1e-3 * np.eye(2))
ALPHA = np.linspace(0, 100, 11)


def scenario(student, teacher=None, T=T, **options):
    return scm.Scenario(student, teacher or student, T, **{"small_eta": True} | options)


def plain_erf(x):
    """erf as a user's function, which gets no closed form."""
    return jax.scipy.special.erf(x / 2**0.5)


class Nesterov(scm.Optimizer):
    time: float
    ahead: float

    def direction(self, gradient, momentum):
        return momentum + self.ahead * (gradient - momentum) / self.time


def references():
    paths = [*(DATA / "curves").glob("*.json"), *PEERS.glob("peer-*.json")]
    return {path.stem: json.loads(path.read_text()) for path in sorted(paths)}


def random_covariance(seed, size, dim=None):
    vectors = np.random.default_rng(seed).normal(size=(size, dim or size + 2))
    return vectors @ vectors.T / vectors.shape[1]


def random_problem(seed, K, M, dim=None):
    C = random_covariance(seed, K + M, dim)
    return scm.State(C[:K, :K], C[:K, K:]), C[K:, K:]


def gap(one, other):
    """The largest difference between two curves."""
    names = ("Q", "R", "v", "eps_g")
    return np.max([np.abs(np.asarray(getattr(one, n)) - getattr(other, n)).max() for n in names])


def assert_agrees_with_sgd(problem, curve, without, start=START, dim=500):
    """`without` is the curve that lacks the feature, which the runs must tell from this one."""
    runs = scm.simulate(problem, start, curve.alpha, dim=dim, runs=16)
    theory, samples = ({"Q": x.Q, "R": x.R, "v": x.v, **x.extra} for x in (curve, runs))
    for name, values in samples.items():
        error = values.std(axis=0, ddof=1) / 4
        assert np.all(abs(values.mean(axis=0) - theory[name]) <= 4 * error + 3 / dim), name
    assert abs(runs.Q.mean(axis=0) - without.Q).max() > 20 / dim
    return runs


def without_our_cache():
    """The environment for a process that must begin as a user's does."""
    return {name: x for name, x in os.environ.items() if "_CACHE_" not in name}


def finite_difference(f, h=1e-4):
    """f′(0) from the right, to second order: many states have no left side."""
    return float(4 * f(h) - f(2 * h) - 3 * f(0.0)) / (2 * h)


_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="", **__: _compiled.append((event, fun_name))
)


def every_compilation():
    return [name for event, name in _compiled if event.endswith("backend_compile_duration")]


def compilations():
    """How many solvers this process has compiled."""
    return sum(name.endswith(("integrate)", "_solve_batch)")) for name in every_compilation())
