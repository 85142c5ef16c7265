"""Code that JAX cannot see into shares no program and no store with other code."""

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import ad, batching, mlir

import jaxscm as scm

ONE = scm.Scenario("erf", "erf", [[1.0]], small_eta=True)
START = scm.State([[0.3]], [[0.1]])
pytestmark = pytest.mark.filterwarnings("ignore:The schedule .* may jump")


def on_the_host(function, x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(function, shape, jax.lax.stop_gradient(x), vmap_method="expand_dims")


def constant(level):
    """Each has the same name, and prints alike."""

    def look_up(alpha):
        return np.full(np.shape(alpha), level)

    return lambda alpha: on_the_host(look_up, alpha)


class Level:
    def __init__(self, level):
        self.level = level

    def __call__(self, alpha):
        return np.full(np.shape(alpha), self.level)

    def __repr__(self):
        return "Level"


def by_primitive(level):
    primitive = core.Primitive("level")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: 0 * x + level, False))
    ad.defjvp(primitive, lambda change, x: 0 * change)
    batching.defvectorized(primitive)
    return lambda x: primitive.bind(x)


def in_a_rule(level):
    wrapped = jax.custom_jvp(lambda x: level * x)
    wrapped.defjvp(lambda x, dx: (wrapped(*x), constant(level)(*x) * dx[0]))
    return wrapped


HIDDEN = {
    "a function": constant,
    "an object": lambda level: lambda x: on_the_host(Level(level), x),
    "within jit": lambda level: jax.jit(constant(level)),
    "within a branch": lambda level: lambda x: jax.lax.cond(x >= 0, constant(level), jnp.abs, x),
    "a primitive": by_primitive,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_redefined_schedule_gets_its_own_program(name):
    at_one = jax.jit(lambda schedule: schedule(1.0))
    assert [at_one(scm.Schedule(HIDDEN[name](level))) for level in (0.2, 2.0)] == [0.2, 2.0]


def test_plain_functions_still_share_theirs():
    for f in (jax.nn.softplus, lambda x: jnp.interp(x, jnp.arange(3.0), jnp.ones(3))):
        assert scm.Schedule(f) == scm.Schedule(f)


def test_a_redefined_schedule_gets_its_own_curve():
    for level in (0.2, 2.0):
        found, expected = (
            scm.solve(ONE.replace(eta=eta), START, [5.0]).eps_g for eta in (constant(level), level)
        )
        np.testing.assert_allclose(found, expected, atol=1e-8)


def test_a_redefined_activation_gets_its_own_slope():
    found = [scm.i3(in_a_rule(level), "linear", np.ones((3, 3))) for level in (0.5, 2.0)]
    np.testing.assert_allclose(found, [0.5, 2.0])


def test_a_redefined_term_gets_its_own_rates_and_steps():
    look_up = None

    class Growth(scm.Term):
        def rates(self, rates, now):
            return rates.plus(v=look_up(now.state.v))

        def step(self, change, example):
            return change.plus(v=look_up(example.weights.v) / example.dim)

    problem = ONE.replace(terms=Growth())
    for level in (0.2, 2.0):
        look_up = constant(level)
        assert scm.rates(problem, START).v == pytest.approx(level)
        runs = scm.simulate(problem, START, [0.1], dim=20, runs=1, test_examples=1)
        assert runs.v.item() == pytest.approx(1 + level / 10)


def test_a_store_with_a_callback_opens_and_never_resumes(tmp_path):
    def sweep(problem):
        with pytest.warns(UserWarning, match="will open but never resume"):
            return scm.sweep(problem, START, [5.0], {"drift": [0.0]}, store=tmp_path)

    table = sweep(first := ONE.replace(eta=constant(0.2)))
    for problem in (ONE.replace(eta=constant(2.0)), first):
        with pytest.raises(ValueError, match="a callback, which cannot be compared"):
            sweep(problem)
    assert scm.load(tmp_path).equals(table)
    assert table.eps_g.item() == pytest.approx(scm.solve(ONE, START, [1.0]).eps_g.item())


def test_a_callback_can_be_sent_to_a_worker():
    schedule = scm.Schedule(constant(0.2))
    copy = cloudpickle.loads(cloudpickle.dumps(schedule))
    assert copy(1.0) == 0.2 and copy == schedule
