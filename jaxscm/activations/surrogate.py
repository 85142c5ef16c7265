"""A function that stands for g′ in the backward pass.

The averages read the slope of an activation. So a surrogate s enters them as an activation whose
slope is s, and whose values are never used.
"""

import numpy as np
from jaxtyping import Float

from jaxscm._core.text import split_call
from jaxscm.activations.base import AbstractActivation, Derived
from jaxscm.activations.custom import ActivationLike, as_activation, as_student
from jaxscm.activations.named import Values


class Slope(Derived):
    """The derivative of the activation `of`, for use as a scenario's `surrogate`.

    `Slope("hard_tanh")` is the straight-through estimator. As text, it is "slope:hard_tanh".

    Example:
        ```python
        import jaxscm as scm

        surrogate = scm.activations.Slope("hard_tanh")
        scenario = scm.Scenario("sign", "sign", [[1]], small_eta=True, surrogate=surrogate)
        print(scm.rates(scenario, scm.State([[1]], [[0.5]])))
        ```
    """

    name = "Slope"

    def __init__(self, of: ActivationLike) -> None:
        self.of = as_student(of, "The argument of Slope")

    def _apply(self, x: Values) -> Values:
        return self.of._value_and_slope(x)[1]


class _Antiderivative(Derived):
    def _apply(self, x: Values) -> Values:
        """A stand-in that is as smooth as the slope, which guides the choice of resolution."""
        return self.of._apply(x)

    def _value_and_slope(self, x: Values) -> tuple[Values, Values]:
        return self._apply(x), self.of._apply(x)

    def _jumps(self) -> Float[np.ndarray, " kinks"]:
        return np.zeros(len(self.kinks))


def antiderivative(surrogate: AbstractActivation) -> AbstractActivation:
    return surrogate.of if isinstance(surrogate, Slope) else _Antiderivative(surrogate)


def as_surrogate(given: ActivationLike, role: str) -> AbstractActivation:
    if not isinstance(given, str):
        return as_activation(given, role)
    name, activation = split_call(given)
    # A bare name could mean the function, or its derivative.
    if name.lower() != "slope" or activation is None:
        raise ValueError(
            f"{role} stands for g′ itself, so write 'slope:{given}' for the derivative of that "
            "activation; any other surrogate must be a function or a saved activation."
        )
    return Slope(activation)
