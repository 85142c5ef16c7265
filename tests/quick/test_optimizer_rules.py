"""One step of each optimiser, its rates, and how it is typed, stored and refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import DATA, Nesterov, random_problem

import jaxscm as scm
from jaxscm.cli import main
from jaxscm.optimizers import adam, momentum, sign
from jaxscm.schedules import piecewise_constant, piecewise_linear
from jaxscm.simulation.optimized import MOMENTUM_WEIGHTS, SQUARE_WEIGHTS, step_of

DIM, ETA, TIME, SQUARE_TIME = 20, 0.7, 0.5, 3.0
B1, B2 = 1 - 1 / (TIME * DIM), 1 - 1 / (SQUARE_TIME * DIM)
PLAIN = scm.Scenario("erf", "erf", [[1]], eta=0.3, noise_std=0.2)
START = scm.State([[0.5]], [[0.1]])


def late_adam():
    """Its bias correction has faded."""
    given = optax.adam(ETA / DIM, B1, B2)
    late = jnp.int32(10**6)
    return given._replace(init=lambda w: optax.tree.set(given.init(w), count=late))


IN_OPTAX = {
    "momentum": (momentum(TIME), optax.sgd(ETA * (1 - B1) / DIM, momentum=B1)),
    "adam": (adam(TIME, SQUARE_TIME), late_adam()),
    "rmsprop": (adam(0, SQUARE_TIME), optax.rmsprop(ETA / DIM, B2, eps_in_sqrt=False)),
    "sign": (sign(), optax.sign_sgd(ETA / DIM)),
    "nesterov": (Nesterov(TIME, 1 / DIM), optax.sgd(ETA * (1 - B1) / DIM, B1, nesterov=True)),
}


@pytest.mark.parametrize("name", IN_OPTAX)
def test_each_step_is_that_of_optax(name):
    ours, theirs = IN_OPTAX[name]
    zeros = np.zeros((2, DIM))
    memory = {MOMENTUM_WEIGHTS: zeros, SQUARE_WEIGHTS: zeros}
    state = theirs.init(zeros)
    for gradient in np.random.default_rng(0).normal(size=(30, 2, DIM)):
        gradient[0, 0] = 0
        step, changes = step_of(ours, -gradient, memory, gradient.shape[1])
        memory = {key: x + changes.get(key, 0) for key, x in memory.items()}
        expected, state = theirs.update(gradient, state)
        np.testing.assert_allclose(ETA / DIM * step, expected, rtol=1e-10, atol=1e-15)


def sampled_rates(scenario, vectors, step_of_gradient):
    """The mean change of Q and R in a unit of time, from the definition of one step."""
    student, teacher = np.split(vectors, 2)
    z = np.random.default_rng(1).normal(size=(200_000, vectors.shape[1]))
    x, y = z @ student.T, z @ teacher.T
    g = scenario.student
    delta = jax.vmap(jax.vmap(jax.grad(g)))(x) * (g(y) - g(x)).sum(axis=1, keepdims=True)
    step = scenario.eta * step_of_gradient(np.asarray(delta)[:, :, None] * z[:, None])
    mean = step.mean(axis=0)
    kicks = np.einsum("nid,nkd->ik", step, step) / step[:, 0].size
    return mean @ student.T + student @ mean.T + kicks, mean @ teacher.T


@pytest.mark.parametrize("name", ["sign", "rmsprop"])
def test_the_rates_are_the_mean_of_a_step(name):
    vectors = np.random.default_rng(0).normal(size=(4, 100)) / 10
    C = vectors @ vectors.T
    scenario = scm.Scenario("erf", "erf", C[2:, 2:], eta=0.5, optimizer=IN_OPTAX[name][0])
    step = {"sign": np.sign, "rmsprop": lambda h: h / np.sqrt(np.mean(h * h, axis=0))}[name]
    found = scm.rates(scenario, scm.State(C[:2, :2], C[:2, 2:]))
    dQ, dR = sampled_rates(scenario, vectors, step)
    assert np.abs(found.R).max() > 0.1
    np.testing.assert_allclose(found.Q, dQ, atol=0.015)
    np.testing.assert_allclose(found.R, dR, atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_momentum_at_rest_moves_no_weight_and_is_pulled_by_the_gradient(seed):
    start, T = random_problem(seed, 2, 2)
    plain = scm.Scenario("erf", "erf", T, eta=1.0)
    of_sgd = scm.rates(plain, start)
    found = scm.rates(plain.replace(optimizer=momentum(4)), start)
    assert not np.any(found.Q) and not np.any(found.R)
    np.testing.assert_allclose(4 * found.m_teacher[0], of_sgd.R, atol=1e-9)
    with_w = found.m_student[0]
    np.testing.assert_allclose(4 * (with_w + with_w.T) + 16 * found.m_m[0], of_sgd.Q, atol=1e-9)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("sgd", None),
        (" Momentum : 3 ", momentum(3)),
        ("momentum(time=1e-2)", momentum(0.01)),
        ("adam:0,square_time=5", adam(0, 5)),
        ("Adam(time=1, square_time=5, eps=1e-3)", adam(1, 5, 1e-3)),
        ({"name": "adam", "Time": 1, "square_time": 5}, adam(1, 5)),
        ("sign", sign()),
    ],
)
def test_an_optimizer_can_be_typed(typed, meant):
    assert PLAIN.replace(optimizer=typed) == PLAIN.replace(optimizer=meant)


class Clipped(scm.Optimizer):
    time: float

    def direction(self, gradient, momentum):
        return jnp.clip(momentum, -1, 1)


class NoGain(scm.Optimizer):
    square_time: float


def solved(start=START, **changes):
    return scm.solve(PLAIN.replace(**changes), start, [10])


def moving(**changes):
    at_rest = {"m_student": [[[0]]], "m_teacher": [[[0]]], "m_m": [[[1]]]}
    return scm.State(START.Q, START.R, **at_rest | changes)


MISTAKES = {
    "time is negative": lambda: momentum(-1),
    "time is negative or not finite": lambda: solved(optimizer=Nesterov(-1, 0.5)),
    "gives optimizer.time = -": lambda: solved(optimizer=momentum(lambda alpha: 1 - alpha)),
    "square_time must be above 0": lambda: adam(1, 0),
    "eps of adam": lambda: adam(1, 5, eps=-1),
    "jumps up from 0": lambda: solved(optimizer=momentum(piecewise_constant([5], [0, 1]))),
    "square_time": lambda: solved(optimizer="adam:1"),
    "momentum": lambda: solved(optimizer="momentun:1"),
    "lacks its name": lambda: solved(optimizer={"time": 1}),
    "optax's settings": lambda: solved(optimizer=optax.adam(1e-3)),
    "'Clipped' fails: .* weighted sum": lambda: solved(optimizer=Clipped(1)),
    "'NoGain' fails: .* define gain": lambda: solved(optimizer=NoGain(1)),
    "'adam' with small_eta": lambda: solved(optimizer=adam(1, 5), small_eta=True, noise_std=0),
    "'sign' with Clusters": lambda: solved(optimizer="sign", inputs=scm.Clusters([[1], [-1]])),
    "'momentum' with both spherical": lambda: solved(
        optimizer="momentum:1", spherical=True, inputs=scm.Spectrum([1, 2])
    ),
    "No real vectors .* momentum": lambda: solved(
        moving(m_teacher=[[[2]]]), optimizer="momentum:1"
    ),
    "not split into the bands": lambda: solved(
        moving(), optimizer="momentum:1", inputs=scm.Spectrum([1, 2])
    ),
    "equally many bands": lambda: moving(m_m=None),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named(cause):
    with pytest.raises(ValueError, match=cause):
        MISTAKES[cause]()


def test_a_saved_curve_of_adam_opens_whole():
    curve = scm.load(DATA / "formats" / "curve-v2-optimizer.nc")
    assert curve.scenario == PLAIN.replace(optimizer=adam(piecewise_linear([0, 10], [1, 2]), 5))
    assert curve.start.m_m is None
    np.testing.assert_allclose(curve.final.m_m, [[[0.008190813054288728]]], rtol=1e-12)
    np.testing.assert_allclose(curve.final.delta_square, [0.07281777703644461], rtol=1e-12)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("momentum:-1", "time is negative"), ("adam:1,square_time=0", "square_time must be above 0")],
)
def test_the_command_names_a_bad_time(flag, cause, capsys):
    assert main(["solve", "--student", "erf", "--optimizer", flag]) == 2
    assert cause in capsys.readouterr().err
