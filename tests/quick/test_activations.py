import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import START, references, scenario
from oracles import FUNCTIONS
from scipy import special

import jaxscm as scm

X = np.linspace(-4, 4, 33)
C = [[1, 0.3], [0.3, 2]]


def activation(g):
    return scenario("erf", g).teacher


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values(name):
    np.testing.assert_allclose(activation(name)(X), FUNCTIONS[name](X), atol=1e-14)


@pytest.mark.parametrize(
    ("spelling", "shown"),
    [
        ("ReLU", "relu"),
        (" SiLU ", "swish(beta=1)"),
        ("Leaky-ReLU", "leaky_relu(slope=0.01)"),
        ("HardTanh", "hard_tanh"),
        ("swish: Beta = 1.3", "swish(beta=1.3)"),
        (scm.activations.tanh, "tanh"),
        (scm.activations.elu(alpha=2), "elu(alpha=2)"),
    ],
)
def test_spellings(spelling, shown):
    assert repr(activation(spelling)) == shown


def test_slope_at_a_kink_is_the_mean_of_its_sides():
    points = {"relu": 0.0, "leaky_relu:0.2": 0.0, "elu:3": 0.0, "hard_tanh": 1.0, "linear": 0.0}
    slopes = [jax.grad(activation(name))(x) for name, x in points.items()]
    np.testing.assert_allclose(slopes, [0.5, 0.6, 2, 0.5, 1])


def test_a_closed_over_parameter_gets_its_true_gradient():
    case = references()["slope-beta-swish"]

    def final_error(beta):
        problem = scenario(lambda x: x * jax.nn.sigmoid(beta * x), "gelu")
        return scm.solve(problem, START, case["alpha"]).eps_g[-1]

    assert jax.grad(final_error)(1.3) == pytest.approx(case["expected"]["slope"], rel=1e-7)


@pytest.mark.parametrize("wrap", [float, np.array, jnp.array])
def test_changing_a_closed_over_value_changes_the_result_but_not_the_program(wrap):
    settings = {}

    def g(x):
        return x * jax.nn.sigmoid(settings["beta"] * x)

    made = []
    for beta in (0.9, 1.0):
        settings["beta"] = wrap(beta)
        made.append(scenario(g, "gelu"))
        expected = scm.generalization_error(scenario(f"swish:{beta}", "gelu"), START)
        assert scm.generalization_error(made[-1], START) == pytest.approx(
            float(expected), abs=1e-12
        )
    assert jax.tree.structure(made[0]) == jax.tree.structure(made[1])


def test_an_activation_keeps_the_values_it_was_made_with():
    weights = np.array([1.0, 2.0])
    g = scm.Activation(lambda x: jnp.tanh(weights * x).sum())
    weights[:] = 0
    assert g(1) == pytest.approx(np.tanh(1) + np.tanh(2))


def test_values_hidden_in_an_inner_program_tell_functions_apart():
    def hidden(weights):
        return scm.Activation(jax.jit(lambda x: jnp.tanh(weights * x).sum()))

    one, other = hidden(np.array([1.0, 0.5])), hidden(np.array([1.0, 0.25]))
    evaluate = jax.jit(lambda g: g(1.0))
    assert evaluate(one) - evaluate(other) == pytest.approx(np.tanh(0.5) - np.tanh(0.25))


def test_an_equinox_module_is_differentiable():
    class Scaled(eqx.Module):
        gain: jax.Array

        def __call__(self, x):
            return self.gain * x

    gradient = jax.grad(lambda g: scm.i2(g, "linear", C))(Scaled(jnp.array(2.0)))
    assert gradient.gain == pytest.approx(C[0][1])


def test_a_declared_kink_can_be_moved_and_differentiated():
    def mean(shift):
        g = scm.Activation(lambda x: jnp.maximum(x - shift, 0), kinks=[shift])
        return scm.hermite_coefficients(g, 0)[0]

    assert jax.grad(mean)(0.7) == pytest.approx(-special.ndtr(-0.7), abs=1e-9)


@pytest.mark.parametrize("student", ["relu", "tanh"])
def test_a_declared_jump_in_the_teacher(student):
    step = scm.Activation(lambda x: jnp.where(x > 0, 1, -1), kinks=0)
    ours, named = (scm.rates(scenario(student, g), START) for g in (step, "sign"))
    np.testing.assert_allclose(ours.R, named.R, atol=1e-12)
