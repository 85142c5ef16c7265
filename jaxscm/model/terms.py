"""A term of the model: its part of the equations, and its part of one SGD step.

Terms are chained as optax chains its transformations. The first is given the rates of plain SGD,
and each returns what it was given plus its own part. The built-in terms in `scenario.py` come
first, and then the user's.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxscm._core.inputs import as_array, unknown
from jaxscm._core.modules import Additive, as_call, assemble, path_text
from jaxscm._core.precision import Scalar, full_dot
from jaxscm._core.trials import reported_as
from jaxscm.activations.custom import ActivationLike, as_activation
from jaxscm.averages.pair import Moments
from jaxscm.model.state import PER_UNIT, State, as_extra

if TYPE_CHECKING:
    from jaxscm.model.scenario import Scenario

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Context:
    """What `Term.rates` can read. Averages are over the inputs, at the present state.

    δ_i = v_i g′(x_i) ψ drives unit i, where ψ is the loss's signal: by default the error Δ of the
    student's output. It includes any bias, dropout and feedback. z holds the fields x and then y.

    Attributes:
        scenario: the scenario, with each schedule replaced by its present value.
        state: the overlaps, the time, and in `extra` the terms' own state.
        eta: the present learning rate: one number, or one for each unit.
        eps_g: the generalisation error.
        delta: ⟨δ_i⟩, or None if the model has neither biases nor clusters.
        J: ⟨∂δ_i/∂z_a⟩, K × (K + M).
        N: ⟨δ_i δ_k⟩, K × K, as the η² term has it: with label noise, and zero with `small_eta`.
        delta_x: ⟨δ_i x_k⟩, K × K.
        delta_y: ⟨δ_i y_n⟩, K × M.
        delta_delta: `N` without the label noise that `noise_gain` stands for.
        noise_gain: what label noise of variance 1 adds to `delta_delta`. It is None with `classify`
            or another loss than the squared one, where noise does not simply add.
        slopes: ⟨g′(x_i) g′(x_k)⟩, K × K.
        hidden_error: ⟨g(x_i) ψ⟩, one for each student unit.
    """

    scenario: "Scenario"
    state: State
    eta: Scalar
    eps_g: Scalar
    delta: Float[Array, " K"] | None
    J: Float[Array, "K L"]
    N: Float[Array, "K K"]
    delta_x: Float[Array, "K K"]
    delta_y: Float[Array, "K M"]
    delta_delta: Float[Array, "K K"]
    noise_gain: Float[Array, "K K"] | None
    slopes: Float[Array, "K K"]
    hidden_error: Float[Array, " K"]
    _moments: Callable[..., Moments]
    _overlaps: tuple[Array, Array]  # The whole Q and R, where `state` holds one band of them.

    def pairs(self, f: ActivationLike, g: ActivationLike, block: Literal["Q", "R", "T"]) -> Moments:
        """The averages of any two functions, for each pair of fields in a block of the overlaps.

        They are refined, and count in a curve's error estimate, as those of the activations do.
        No bias is added to the fields.

        Args:
            f: the function of the rows' fields: a name, a JAX function or an activation. Declare
                its kinks with `Activation`.
            g: the function of the columns' fields.
            block: "Q" for f(x_i) with g(x_k), "R" for f(x_i) with g(y_n), and "T" for f(y_n) with
                g(y_m).
        """
        if self.scenario._inputs._shape_of_clouds:
            raise ValueError("pairs averages over one Gaussian cloud, so it cannot take Clusters")
        Q, R = self._overlaps
        T = self.scenario.T
        blocks = {"Q": (Q, Q, Q), "R": (Q, T, R), "T": (T, T, T)}
        if block not in blocks:
            raise unknown("block", block, blocks)
        return self._moments(as_activation(f, "f"), as_activation(g, "g"), *blocks[block])


class Weights(Additive):
    """The real weights of one run of SGD, or their change in one step.

    Attributes:
        student: the first layer, K × d.
        v: the second layer.
        teacher: the teacher's first layer, M × d.
        extra: the terms' own state, by name.
        bias: the student's biases, or None if the model has none.
    """

    student: Float[Array, "K dim"]
    v: Float[Array, " K"]
    teacher: Float[Array, "M dim"]
    extra: dict[str, Array]
    bias: Float[Array, " K"] | None


class Example(Additive):
    """What `Term.step` can read: one example, and the network that meets it.

    Attributes:
        scenario: the scenario, with each schedule replaced by its present value.
        weights: the weights before this step.
        alpha: the time.
        eta: the present learning rate: one number, or one for each unit.
        xi: the input ξ.
        label: the teacher's output or its class, with any label noise.
        mask: dropout's factor s_i for each unit, or ones.
        noise: a standard normal number, drawn anew for each example and each term.
        key: a random key, likewise.
    """

    scenario: "Scenario"
    weights: Weights
    alpha: Scalar
    eta: Scalar
    xi: Float[Array, " dim"]
    label: Scalar
    mask: Float[Array, " K"]
    noise: Scalar
    key: PRNGKeyArray
    _dim: Any = None  # If ξ and the weights are given in a subspace.

    @property
    def dim(self) -> int:
        """The input dimension d."""
        return len(self.xi) if self._dim is None else self._dim

    @property
    def x(self) -> Float[Array, " K"]:
        """The student's fields, without their biases."""
        return full_dot(self.weights.student, self.xi)

    @property
    def _biased(self) -> Float[Array, " K"]:
        return self.x if self.weights.bias is None else self.x + self.weights.bias

    @property
    def hidden(self) -> Float[Array, " K"]:
        """s_i g(x_i + b_i)."""
        return self.mask * self.scenario.student(self._biased)

    @property
    def slope(self) -> Float[Array, " K"]:
        """s_i g′(x_i + b_i), or the surrogate. On a kink it is the mean of its two sides."""
        return self.mask * self.scenario._rule().slope(self._biased)

    @property
    def output(self) -> Scalar:
        """The student's."""
        return jnp.sum(self.weights.v * self.hidden)

    @property
    def error(self) -> Scalar:
        """The label minus the student's output."""
        return self.label - self.output

    @property
    def signal(self) -> Scalar:
        """ψ of the loss, which for the squared one is the error."""
        return self.scenario.loss.signal(self.output, self.label)

    @property
    def delta(self) -> Float[Array, " K"]:
        """δ_i: the slope times the signal, times v_i or the `feedback`."""
        return self.scenario._rule().backward_weights(self.weights.v) * self.slope * self.signal


class Term(eqx.Module):
    """A change to the learning rule. Subclass it, and give it to `Scenario` as `terms`.

    Annotate its parameters as in a dataclass. Numbers can then be swept and differentiated by a
    path such as "terms.Shrink.rate". A schedule stands for its present value, and a name or a
    function becomes an activation. Mark anything else with `equinox.field(static=True)`.

    Only `rates` is needed to solve, and `step` to simulate. All methods are JAX functions.

    Example:
        ```python
        import jaxscm as scm


        class Shrink(scm.Term):  # Weight decay on the second layer.
            rate: float

            def rates(self, rates, now):
                return rates.plus(v=-self.rate * now.state.v)

            def step(self, change, example):
                return change.plus(v=-self.rate * example.weights.v / example.dim)


        scenario = scm.Scenario("erf", "erf", [[1]], eta_v=1, terms=[Shrink(0.01)])
        print(scm.solve(scenario, scm.State([[0.5]], [[0.1]]), [50]).v)
        ```
    """

    per_band: ClassVar[bool] = False
    """Set it to True to allow inputs with a `Spectrum`. `rates` is then also called for each band,
    with that band's Q, R and averages of δ, and must be linear in those. J stays that of the
    whole network."""

    # The parts of the state that it may change, beside Q, R and its own.
    _moves: ClassVar[tuple[str, ...]] = PER_UNIT

    def init(self, start: State) -> Mapping[str, ArrayLike]:
        """The first values of the term's own state, by name. A start's `extra` overrides them."""
        return {}

    def rates(self, rates: State, now: Context) -> State:
        """The derivatives by α of Q, R, v and `extra`: those so far, `plus` this term's part."""
        raise NotImplementedError("define rates(self, rates, now)")

    def speed(self) -> ArrayLike:
        """Roughly its fastest rate per unit of α. Give it if that is far above η."""
        return 0.0

    def step(self, change: Weights, example: Example) -> Weights:
        """The change of the weights in one SGD step: that so far, `plus` this term's part."""
        raise NotImplementedError("it has no SGD step; define step(self, change, example)")

    def augment(self, example: Example) -> Example:
        """The example, `plus` any change to its `xi` or `label`, before the gradient is taken."""
        return example

    def init_weights(self, weights: Weights) -> Mapping[str, ArrayLike]:
        """State that only SGD has, such as an average of the weights. It joins `weights.extra`."""
        return {}

    def measure(self, weights: Weights) -> Mapping[str, ArrayLike]:
        """Any state from `init` that SGD reads off the weights, in place of updating it."""
        return {}

    def __repr__(self) -> str:
        return as_call(self)


Terms = collections.OrderedDict[str, Term]  # JAX would sort the keys of a plain dict.


def as_terms(role: str, given: object) -> Terms:
    """From one term, a list of them, or a dict from names."""
    if isinstance(given, Mapping):
        named = list(given.items())
    else:
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        named = [(type(term).__name__, term) for term in listed]
    terms = Terms()
    for name, term in named:
        if not isinstance(term, Term):
            raise ValueError(f"{role} must hold instances of a jaxscm.Term, got {term!r:.60}.")
        if name in terms or not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(
                f"The term {name!r} needs a name of its own, of letters and digits; give {role} as "
                "a dict from names to terms."
            )
        terms[name] = _with_arrays(name, term)
    return terms


def _with_arrays(name: str, term: Term) -> Term:
    def converted(field: dataclasses.Field) -> Any:
        value = getattr(term, field.name)
        role = f"{field.name} of the term {name!r}"
        if value is None or field.metadata.get("static") or isinstance(value, eqx.Module):
            return value
        if isinstance(value, str) or callable(value):
            with blaming(name, f"its parameter {field.name}"):
                return as_activation(value)
        return as_array(role, value, None)

    return assemble(type(term), **{x.name: converted(x) for x in dataclasses.fields(term)})


def blaming(name: str, place: str) -> contextlib.AbstractContextManager[None]:
    return reported_as(f"The term {name.removeprefix('terms.')!r} fails in {place}")


def applied(name: str, term: Term, method: str, given: Tree, *others: object) -> Tree:
    """One link of a chain: the term's `method`, whose result must have the form of `given`."""
    with blaming(name, method):
        result = getattr(term, method)(given, *others)
        if len({jax.tree.structure(result), jax.tree.structure(given)}) > 1:
            raise TypeError("it must return its first argument, or that argument's plus(...)")
        leaves = jax.tree.leaves_with_path(given), jax.tree.leaves(result)
        for (path, old), new in zip(*leaves, strict=True):
            if jnp.shape(new) != jnp.shape(old):
                raise TypeError(
                    f"{path_text(path)} must have shape {old.shape}, got {jnp.shape(new)}"
                )
    return result


def gathered(terms: Mapping[str, Term], method: str, argument: object) -> dict[str, Array]:
    """The arrays that each term's `init`, `init_weights` or `measure` gives, in one dict."""
    found: dict[str, Array] = {}
    for name, term in terms.items():
        with blaming(name, method):
            own = as_extra(method, getattr(term, method)(argument))
            for key in own.keys() & found.keys():
                raise ValueError(f"another term has a state named {key!r} too; rename one")
        found |= own
    return found
