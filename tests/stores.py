"""The sweeps behind the half-finished stores in `data/formats`. Never change one."""

from unittest import mock

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALPHA, DATA, START, T, scenario

import jaxscm as scm
from jaxscm.results.store import Store

JAX_SERIES = ".".join(jax.__version__.split(".")[:2])
ERF = scenario("erf")
ANNEALED = ERF.replace(eta=scm.schedules.power_law(1, 5), weight_decay=0.01, eta_v=0.1)


class Leak(scm.Term):
    """The second layer decays as fast as a running mean of each unit's activity."""

    rate: float
    h: object = "erf"

    def init(self, start):
        return {"activity": jnp.zeros_like(start.v)}

    def rates(self, rates, now):
        activity = now.state.extra["activity"]
        present = jnp.diagonal(now.pairs(self.h, self.h, "Q").values)
        return rates.plus(v=-self.rate * activity * now.state.v, activity=present - activity)


def stepped(alpha):
    return jnp.where(alpha < 30, 1.0, 0.5)


def softsign(x):
    return x / jnp.sqrt(1 + x * x)


def run(folder, over, problem=ERF, start=START, alpha=ALPHA, **options):
    return scm.sweep(problem, start, alpha, over, store=folder, **{"chunk_size": 3} | options)


def identity_of(arguments):
    """The digests of a sweep, which is stopped before it solves anything."""
    with mock.patch.object(Store, "resumed", side_effect=InterruptedError) as resumed:
        with pytest.raises(InterruptedError):
            run("never made", **arguments)
        return resumed.call_args.args[2]


def sample(name):
    """A store knows a user's code by its trace, which differs between series of JAX."""
    folder = DATA / "formats" / name
    return folder if (folder / "sweep.npz").exists() else folder / f"jax-{JAX_SERIES}"


# The arguments of `run`, by the name of the folder. Each lacks its last two points.
UNFINISHED = {
    "store-v1-unfinished-starts": {
        "problem": ANNEALED.replace(teacher_v=[1, 2]),
        "over": {"eta.z": [0.5, 1], "start": [START, scm.State(START.Q, 2 * START.R, [1, 0.5])]},
        "keep": ["final_error", "final_Q", "v"],
    },
    "store-v1-unfinished-points": {
        "over": [{"eta": 1}, {"drift": 0.01}, {"teacher_v": [1, 2]}, {"T": 2 * T}],
        "target": 0.1,
    },
    "store-v1-unfinished-slopes": {
        "over": {"weight_decay": [0, 0.1, 0.2, 0.3]},
        "wrt": "eta",
        "keep": "eps_g",
    },
    "store-v2-unfinished-term": {
        "problem": ERF.replace(terms=Leak(0.01)),
        "over": {"terms.Leak.rate": [0, 0.01], "dropout": [0, 0.1]},
    },
    "store-v2-unfinished-spectrum": {
        "problem": ERF.replace(inputs=scm.Spectrum([4, 0.25], [0.2, 0.8], [1, 2])),
        "over": {"inputs.eigenvalues": [[4, 0.25], [2, 1]], "eta": [0.5, 1]},
    },
    "store-v2-unfinished-function": {
        "problem": ERF.replace(student=softsign, eta=stepped),
        "over": {"drift": [0, 0.01, 0.02, 0.03]},
    },
}

# Too wide for the series, so that release sampled its η² term unasked.
SAMPLED = {
    "problem": scm.Scenario("tanh", "tanh", np.eye(64) / 64),
    "start": scm.State([[0.5]], np.full((1, 64), 0.001)),
    "alpha": [0.05],
    "over": {"eta": [0.1, 0.2]},
    "keep": "eps_g",
    "chunk_size": 1,
}

MEASURED = scm.load(DATA / "formats" / "activation-v2-measured.nc")
SPLINE = scm.activations.Spline([0, 0, 1, 2], 3)
MIXTURE = scm.activations.Mixture(["relu", "swish:2"], [1, 0.5])
WIDER = ERF.replace(teacher_bias=[1, 0], eta_bias=0.1, feedback=[1, 2], spherical=True)
# Every other kind of value that a sweep can be given. `identities.json` holds their digests.
OTHERS = {
    "activations": {"over": {"student": ["elu:2", "hermite:0,1", SPLINE, MIXTURE, MEASURED]}},
    "a surrogate": {"problem": ERF.replace(surrogate="slope:tanh"), "over": {"eta": [1]}},
    "schedules": {"over": {"eta": [scm.schedules.piecewise_linear([0, 9], [1, 0]), [1, 2]]}},
    "the wider model": {"problem": WIDER, "over": {"start.bias": [[0, 1]], "small_eta": [True]}},
    "spectra": {"over": {"inputs": [None, scm.Spectrum([2, 1])]}},
    "tuples": {"over": {("T", "start"): [([[2]], scm.State([[1]], [[0]])), (T, START)]}},
    "options": {
        "problem": ERF.replace(small_eta=False),
        "over": {"eta": [1]},
        "order": 8,
        "method": "pair-series:order=16",
        "resolution": 64,
        "rtol": 1e-6,
        "atol": 1e-7,
        "max_steps": 500,
        "solver": diffrax.Tsit5(),
        "until": 0.01,
    },
}
