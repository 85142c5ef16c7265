"""The learning problem: its fields, and the terms that its rates switch on.

To add a rate, write its term and declare its field here. Files, sweeps, flags, plots and fixed
points then know it, and each formula for the plain model refuses it.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core import draws
from jaxscm._core.inputs import (
    Check,
    Verdict,
    all_of,
    require_semidefinite,
    require_square,
    require_symmetric,
    unknown,
)
from jaxscm._core.linalg import orthonormal_rows
from jaxscm._core.modules import assemble, parameters, path_text
from jaxscm._core.precision import Scalar, dtype, full_dot
from jaxscm._core.rates import OFF
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.inspection import require_continuous
from jaxscm.activations.named import HermiteSeries
from jaxscm.activations.shifted import shifted
from jaxscm.activations.surrogate import as_surrogate
from jaxscm.inputs.base import WHITE, Inputs
from jaxscm.inputs.clusters import Clusters
from jaxscm.inputs.spectrum import Spectrum
from jaxscm.model import fields
from jaxscm.model.bands import with_bands
from jaxscm.model.fields import Rate
from jaxscm.model.state import MAX_UNITS, MOMENTUM, State
from jaxscm.model.terms import Context, Example, Term, Terms, Weights, as_terms, gathered
from jaxscm.rules.losses import Loss, squared
from jaxscm.rules.optimizers import Optimizer
from jaxscm.rules.rule import Rule, class_of
from jaxscm.schedules.base import AbstractSchedule
from jaxscm.schedules.custom import Schedule


class _RateTerm(Term):
    rate: Scalar

    def speed(self) -> Scalar:
        return self.rate


class LabelNoise(Term):
    """Noise ζ on each label averages out of the gradient, but adds to its square."""

    std: Scalar
    _moves = ()

    def rates(self, rates: State, now: Context) -> State:
        if now.noise_gain is None:  # For any other rule it is part of the averages.
            return rates
        return rates.plus(Q=self.std**2 * jnp.outer(now.eta, now.eta) * now.noise_gain)

    def augment(self, example: Example) -> Example:
        return example.plus(label=self.std * example.noise)

    def step(self, change: Weights, example: Example) -> Weights:
        return change


class WeightDecay(_RateTerm):
    """w_i ← w_i − γ w_i/d."""

    _moves = ()

    def rates(self, rates: State, now: Context) -> State:
        if now.state.m_student is not None:
            rates = rates.plus(m_student=-self.rate * now.state.m_student)
        return rates.plus(Q=-2 * self.rate * now.state.Q, R=-self.rate * now.state.R)

    def step(self, change: Weights, example: Example) -> Weights:
        return change.plus(student=-self.rate / example.dim * example.weights.student)


class Drift(_RateTerm):
    """The teacher is a fixed mixture of orthonormal vectors, which walk at random. That keeps T."""

    _moves = ()

    def rates(self, rates: State, now: Context) -> State:
        if now.state.m_teacher is not None:
            rates = rates.plus(m_teacher=-self.rate * now.state.m_teacher)
        return rates.plus(R=-self.rate * now.state.R)

    def init_weights(self, weights: Weights) -> dict[str, np.ndarray]:
        scaled = weights.teacher * weights.extra.get("_input_std", 1)
        left, lengths, basis = np.linalg.svd(scaled, full_matrices=False)
        return {"_mixture": left * lengths, "_basis": basis}

    def step(self, change: Weights, example: Example) -> Weights:
        own = example.weights.extra
        amount = self.rate / example.dim
        spread = jnp.sqrt(-jnp.expm1(-2 * amount) / example.dim) * own.get("_teacher_std", 1)
        basis = own["_basis"]
        kicks = draws.gaussian(example.key, own["_basis"].shape)
        move = orthonormal_rows(jnp.exp(-amount) * basis + spread * kicks) - basis
        teacher = full_dot(own["_mixture"], move) / own.get("_input_std", 1)
        return change.plus(teacher=teacher, _basis=move)


class SecondLayer(_RateTerm):
    """v_i ← v_i + η_v g(x_i) ψ/d."""

    _moves = ("v",)

    def rates(self, rates: State, now: Context) -> State:
        return rates.plus(v=self.rate * now.hidden_error)

    def step(self, change: Weights, example: Example) -> Weights:
        return change.plus(v=self.rate / example.dim * example.hidden * example.signal)


class BiasLayer(_RateTerm):
    """b_i ← b_i + η_b δ_i/d."""

    _moves = ("bias",)

    def rates(self, rates: State, now: Context) -> State:
        assert now.delta is not None
        return rates.plus(bias=self.rate * now.delta)

    def step(self, change: Weights, example: Example) -> Weights:
        return change.plus(bias=self.rate / example.dim * example.delta)


class _PartOfTheRule(Term):
    """It changes δ itself, so its part of the equations is in the averages."""

    _moves = ()

    def rates(self, rates: State, now: Context) -> State:
        return rates

    def step(self, change: Weights, example: Example) -> Weights:
        return change


class Dropout(_PartOfTheRule):
    probability: Scalar

    def augment(self, example: Example) -> Example:
        kept = jax.random.uniform(example.key, example.mask.shape) >= self.probability
        return example.plus(mask=kept / (1 - self.probability) - 1)


class Classification(_PartOfTheRule):
    def augment(self, example: Example) -> Example:
        return eqx.tree_at(lambda x: x.label, example, class_of(example.label))


class LabelFlip(_PartOfTheRule):
    probability: Scalar

    def augment(self, example: Example) -> Example:
        is_flipped = jax.random.uniform(example.key) < self.probability
        return example.plus(label=-2 * is_flipped * example.label)


_BELOW_ONE = Check(lambda _, x: x < 1, "{0} must be below 1; it is the chance to drop a unit.")
_AT_MOST_ONE = Check(lambda _, x: x <= 1, "{0} must be from 0 to 1; it is a chance.")
_ARE_CLASSES = Check(
    lambda _, labels: abs(labels) == 1,
    "The clusters' labels must be 1 or -1, for classify=True and for a loss of the margin.",
)
_FLIPS_NO_CLASS = "label_flip turns a class into the other, so it needs classify=True."


class Scenario(fields.Declared):
    """Who learns from whom, and how. Its numbers are traced, so a change seldom recompiles.

    An activation is a name, a JAX function or an object from `jaxscm.activations`. A rate is a
    number, a JAX function of α or an object from `jaxscm.schedules`.

    Example:
        ```python
        import jaxscm as scm

        scenario = scm.Scenario("relu", "relu", scm.isotropic_teacher(2), eta=0.5, noise_std=0.1)
        fading = scm.schedules.piecewise_linear([0, 100], [0.01, 0])
        print(scenario.replace(weight_decay=fading))
        ```
    """

    student: AbstractActivation = fields.activation("The student's activation g.")
    teacher: AbstractActivation = fields.activation("The teacher's activation.")
    T: Float[Array, "M M"] = fields.array(
        "nm",
        "T",
        "Teacher–teacher overlaps, M × M.",
        require_symmetric,
        require_semidefinite,
    )
    eta: Rate = fields.rate_per_unit(r"\eta", "The first layer's rate, or one for each unit.", 1.0)
    small_eta: bool = fields.flag(
        "Drop the η² term from the theory, and label noise with it.", True
    )
    noise_std: Rate = fields.rate(r"\sigma", "The label noise's standard deviation.", LabelNoise)
    weight_decay: Rate = fields.rate(r"\gamma", "The first layer's decay, without η.", WeightDecay)
    drift: Rate = fields.rate(r"\nu", "The rate of the teacher vectors' random walk.", Drift)
    eta_v: Rate = fields.rate(r"\eta_v", "The learning rate of the second layer.", SecondLayer)
    teacher_v: Float[Array, " M"] | None = fields.array(
        "n", "u", "The teacher's second-layer weights; ones by default.", default=None
    )
    teacher_bias: Float[Array, " M"] | None = fields.array(
        "n", "b^*", "The teacher's biases; zeros by default.", default=None
    )
    eta_bias: Rate = fields.rate(r"\eta_b", "The biases' learning rate.", BiasLayer, default=OFF)
    dropout: Rate = fields.rate(
        "p", "The chance that a unit is left out of a step.", Dropout, _BELOW_ONE, default=OFF
    )
    feedback: Float[Array, " K"] | None = fields.array(
        "i", "f", "Fixed weights that stand for v in the backward pass.", default=None
    )
    spherical: bool = fields.flag("Scale each student vector back to its first length.")
    inputs: Spectrum | Clusters | None = fields.distribution(
        "The inputs' spectrum or clusters; one white Gaussian by default."
    )
    surrogate: AbstractActivation | None = fields.activation(
        "What stands for g′ in the backward pass.", as_surrogate, None
    )
    terms: Terms = fields.objects("A `Term`, a list of them, or a dict from names.", as_terms)
    loss: Loss = fields.loss("What SGD descends; the squared error by default.")
    classify: bool = fields.flag("Take the label's sign, and count errors.", term=Classification)
    label_flip: Rate = fields.rate(
        "q", "The chance that a class is flipped.", LabelFlip, _AT_MOST_ONE, default=OFF
    )
    optimizer: Optimizer | None = fields.optimizer(
        "How the first layer follows its gradient; plain SGD by default."
    )

    if TYPE_CHECKING:  # The arguments are converted, so they need not have the fields' types.

        def __init__(self, *arguments: object, **named: object) -> None: ...

    def replace(self, **changes: object) -> "Scenario":
        """A copy with some arguments changed."""
        given = parameters(self)
        for name in changes.keys() - given.keys():
            raise unknown("Scenario argument", name, given)
        return Scenario(**given | changes)

    def _complete(self) -> None:
        require_square("T", self.T, MAX_UNITS)
        self._check_sizes("T", n=len(self.T))

    def _check_values(self) -> Verdict:
        self._check_structure()
        own = super()._check_values(), self._check_student()
        return all_of(*own, *(check("", x) for check, x in self._conditions()))

    def _check_structure(self) -> None:
        """What does not depend on any number."""
        self._inputs._check_teachers(self.T.shape[-1])
        if self.classify:
            return
        if callable(self.label_flip):
            raise ValueError(_FLIPS_NO_CLASS)
        if self.loss.needs_classes and (not self._inputs._is_labelled or callable(self.noise_std)):
            raise ValueError(self._needs_classes())

    def _check_theory(self) -> None:
        """Refuses what real training can do, but the equations do not cover."""
        if self.optimizer is None:
            return
        uncovered = {
            f"the term {next(iter(self.terms), '')!r}": bool(self.terms),
            "small_eta=True, which drops the mean of δ² that it divides by": (
                self.small_eta and self.optimizer._adapts
            ),
            "Clusters as inputs": self.optimizer.takes_sign and isinstance(self.inputs, Clusters),
            "both spherical=True and a Spectrum": self.spherical and self._spectrum is not None,
        }
        for other in filter(uncovered.get, uncovered):
            raise ValueError(
                f"The equations do not cover the optimizer {type(self.optimizer).__name__!r} with "
                f"{other}; leave one out, or use simulate."
            )

    def _needs_classes(self) -> str:
        return f"The loss {type(self.loss).__name__!r} needs labels of ±1; give classify=True."

    def _conditions(self) -> list[tuple[Check, Any]]:
        """Those that no single field declares. Each holds for arrays with batch axes too."""
        found = self._inputs._conditions() + self.loss._conditions()
        if self.optimizer is not None:
            found += self.optimizer._conditions()
        labels = self.inputs.labels if isinstance(self.inputs, Clusters) else None
        if labels is not None and (self.classify or self.loss.needs_classes):
            found.append((_ARE_CLASSES, labels))
        if self.classify:
            return found
        if self.label_flip is not OFF:
            found.append((Check(lambda _, x: x == 0, _FLIPS_NO_CLASS), self.label_flip))
        if self.loss.needs_classes:
            found.append((Check(lambda _, x: x == 0, self._needs_classes()), self.noise_std))
        return found

    def _check_student(self) -> Verdict:
        return self.surrogate is not None or require_continuous("student", self.student)

    @property
    def _inputs(self) -> Inputs:
        return WHITE if self.inputs is None else self.inputs

    @property
    def _spectrum(self) -> Spectrum | None:
        return self.inputs if isinstance(self.inputs, Spectrum) else None

    @property
    def _has_momentum(self) -> bool:
        return self.optimizer is not None and self.optimizer._has_momentum

    @property
    def _adapts(self) -> bool:
        """Whether the optimiser keeps a V."""
        return self.optimizer is not None and self.optimizer._adapts

    @property
    def _has_linear_steps(self) -> bool:
        """Whether they are in proportion to the gradient, and so fade as the student learns."""
        return self.optimizer is None or self.optimizer._is_linear

    def _rule(self) -> Rule:
        return Rule(
            self.student,
            self.teacher,
            self._teacher_weights(),
            self.feedback,
            self.surrogate,
            self.loss,
            self.classify,
            self.optimizer is not None and self.optimizer.takes_sign,
            self.noise_std,
            label_flip=None if self.label_flip is OFF else self.label_flip,
            dropout=None if self.dropout is OFF else self.dropout,
        )

    def _activations(self) -> tuple[AbstractActivation, ...]:
        """The first is the one whose slope drives learning, and the last gives the label."""
        backward = () if self.surrogate is None else (self._rule().backward,)
        teacher = _constant() if self._inputs._is_labelled else self.teacher
        has_means = self.teacher_bias is not None or self._inputs._shape_of_clouds
        mean = np.zeros(()) if has_means else None  # The averages set each unit's.
        return tuple(shifted(g, mean) for g in (*backward, self.student, teacher))

    def _chain(self, switched_on: bool = False) -> dict[str, Term]:
        """The built-in terms by the names of their fields, and then the user's."""
        built_in = {}
        for name, field, value in self._items():
            if not field.term or value is OFF or value is False:
                continue
            if not (switched_on and field.is_default(value)):
                built_in[name] = field.term() if value is True else field.term(value)
        return built_in | {f"terms.{name}": term for name, term in self.terms.items()}

    def _moved_parts(self, varied: Collection[str]) -> set[str]:
        """The parts of the state that SGD or a term changes. Fields in `varied` count as on."""
        moved = {"Q", "R"}
        for name, field, value in self._items():
            if field.term and field.term._moves and (name in varied or not field.is_default(value)):
                moved.update(field.term._moves)
        for term in self.terms.values():
            moved.update(term._moves)
        return moved

    def _schedules(self) -> dict[str, AbstractSchedule]:
        """By their paths, such as "eta"."""
        # Walking the whole tree would take a tenth of a small solve's time.
        found = {}
        for name, value in vars(self).items():
            if AbstractSchedule in type(value).__mro__:
                found[name] = value
            elif (name == "optimizer" or isinstance(value, tuple | dict)) and value:
                inner = jax.tree.leaves_with_path({name: value}, _is_schedule)
                found |= {path_text(path): x for path, x in inner if _is_schedule(x)}
        return found

    def _at(self, alpha: Scalar) -> Any:
        """The scenario with each schedule replaced by its value at that time."""
        now = jax.tree.map(
            lambda x: x._at(alpha) if _is_schedule(x) else x, self, is_leaf=_is_schedule
        )
        return now._with(eta=jnp.stack(now.eta)) if isinstance(now.eta, tuple) else now

    def _rates_per_unit(self) -> bool:
        return isinstance(self.eta, tuple) or getattr(self.eta, "ndim", 0) > 0

    def _has_own_timing(self) -> bool:
        """Whether a user's code may make the rates depend on α in any way."""
        return bool(self.terms) or any(isinstance(x, Schedule) for x in self._schedules().values())

    def _speeds(self, alpha: Scalar) -> tuple[Scalar, Scalar]:
        """η times the inputs' largest variance, and how fast all the terms are together."""
        now = self._at(alpha)
        speeds = (jnp.abs(term.speed()).max() for term in now._chain().values())
        return now.eta.max() * now._inputs._largest_variance(), sum(speeds, 0 * alpha)

    def _room_to_grow(self, duration: Any) -> Any:
        """How many times larger than usual Q may become in a run that does not diverge.

        Only the squared loss fades as the output grows. Under Hebb's rule, Q grows as α².
        """
        fades = type(self.loss) is squared and self._has_linear_steps
        return 1 if fades else 1 + duration**2 / 1000

    def _with_own_state(self, start: State) -> State:
        """The start, with its bands, and with any momentum or state of the terms that it lacks.

        What another optimiser has left in it is dropped.
        """
        if not self._adapts:
            start = start._with(delta_square=None)
        if not self._has_momentum:
            start = start._with(**dict.fromkeys(MOMENTUM))
        elif start.m_m is None:
            bands = max(self._inputs._bands, 1)
            with_w, with_teacher = (jnp.zeros((bands, *x.shape)) for x in (start.Q, start.R))
            start = start._with(m_student=with_w, m_teacher=with_teacher, m_m=with_w)
        if self._spectrum is not None:
            start = with_bands(self._spectrum, self.T, start)
        return start._with(extra=own) if (own := self._own_state(start)) else start

    def _own_state(self, start: State) -> dict[str, Array]:
        built_in = (field.term for field in fields.declared(Scenario).values() if field.term)
        if not self.terms and all(kind.init is Term.init for kind in built_in):
            return start.extra  # Making the terms would take a tenth of a small solve's time.
        own = gathered(self._at(start.alpha)._chain(), "init", start)
        for name in own.keys() & start.extra.keys():
            if own[name].shape != start.extra[name].shape:
                raise ValueError(f"The start's extra {name!r} must have shape {own[name].shape}.")
        return own | start.extra

    def _teacher_weights(self) -> Float[np.ndarray | Array, " M"]:
        return np.ones(len(self.T)) if self.teacher_v is None else self.teacher_v

    def _signed_weights(self, v: Float[Array, " K"]) -> Float[Array, " L"]:
        """The weights w with Δ = Σ_a w_a g_a(z_a), over student and then teacher units."""
        return jnp.concatenate([-v, self._teacher_weights()])


def _constant() -> AbstractActivation:
    return assemble(HermiteSeries, coefficients=np.ones(1, dtype()))


def _is_schedule(value: object) -> bool:
    return isinstance(value, AbstractSchedule)
