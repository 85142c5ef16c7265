"""The full equations, on the independent numbers of all that moves."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxscm._core.inputs import is_semidefinite
from jaxscm._core.precision import FULL, Scalar, epsilon, full_dot
from jaxscm._core.rates import OFF
from jaxscm.activations.base import AbstractActivation
from jaxscm.analysis.problem import Matrix, Point, RootProblem, Vector
from jaxscm.analysis.unknowns import squared_lengths, with_lengths
from jaxscm.averages import Scheme
from jaxscm.model import State, covariance, declared, equations
from jaxscm.model.bands import with_bands
from jaxscm.model.state import MOMENTUM, PER_BAND
from jaxscm.model.validation import is_real_in_bands

MAX_COORDINATES = 2048
# The squared angle or relative length below which two units may in truth be parallel or as long.
NEARLY = 3e-3


def require_few_coordinates(count: int, remedy: str) -> None:
    if count > MAX_COORDINATES:
        raise ValueError(
            f"This network has {count:,} independent overlaps, past the limit of "
            f"{MAX_COORDINATES:,}; {remedy}, or solve from a start of your own."
        )


class FullSystem(RootProblem):
    def __check_init__(self) -> None:
        remedy = "fewer bands" if self.unknowns.coordinates.bands else "analysis.symmetric_plateau"
        require_few_coordinates(self.count, f"use {remedy}")

    @property
    def shape(self) -> tuple[int, int]:
        return self.unknowns.coordinates.K, self.unknowns.coordinates.M

    @property
    def count(self) -> int:
        return self.unknowns.coordinates.independent_size

    @property
    def weights(self) -> Float[Array, " L"]:
        return self.scenario._signed_weights(self.start.v)

    def flatten(self, state: State) -> Vector:
        return self.unknowns.coordinates.to_independent(state)

    def unflatten(self, z: Vector) -> State:
        return self.unknowns.coordinates.from_independent(z, self.start)

    def derivatives(self, scheme: Scheme, state: State) -> State:
        averages = equations.averages_for(self.scenario, scheme)
        return equations.derivatives(self.scenario, averages, state)

    def eps_g(self, scheme: Scheme, z: Vector) -> Scalar:
        averages = equations.averages_for(self.scenario, scheme)
        return equations.eps_g(self.scenario, averages, self.unpack(z))

    def is_real(self, z: Vector) -> Bool[Array, ""]:
        state = self.unpack(z)
        is_real = is_semidefinite(jnp, covariance(state.Q, state.R, self.scenario.T))
        if (spectrum := self.scenario._spectrum) is None:
            return is_real
        T = spectrum._teacher_shares[:, None, None] * self.scenario.T
        return is_real & jnp.all(is_real_in_bands(jnp, covariance(state.Q_bands, state.R_bands, T)))

    def nearest_real(self, z: Vector) -> Vector:
        """Lengthens the units until their parts outside the teacher's span are real."""
        state = self.unpack(z)
        inverse = jnp.linalg.pinv(self.scenario.T, hermitian=True)
        values, vectors = jnp.linalg.eigh(state.Q - full_dot(state.R, full_dot(inverse, state.R.T)))
        lacking = full_dot(vectors * jnp.maximum(-values, 0), vectors.T)
        longer = state._with(Q=state.Q + lacking)
        if (spectrum := self.scenario._spectrum) is not None:
            longer = with_bands(spectrum, self.scenario.T, longer)
        if self.scenario.spherical:
            longer = with_lengths(self.scenario, longer, squared_lengths(self.scenario, self.start))
        return self.pack(longer)

    def subspace(self) -> Matrix:
        return jnp.eye(self.count)

    def merging(self, z: Vector) -> Matrix:
        """Units on one line keep the ratio of their lengths, and one of no length vanishes."""
        Q = self.unpack(z).Q
        norms = jnp.abs(jnp.diagonal(Q))
        alive = norms > NEARLY * self.size(z) / len(Q)
        parallel = ((1 - NEARLY) * jnp.outer(norms, norms) <= Q * Q) & alive & alive[:, None]
        leader = jnp.argmax(parallel, axis=1)
        ratio = Q[np.arange(len(Q)), leader] / jnp.where(alive, norms[leader], 1)
        ratio = jnp.where(jnp.square(jnp.abs(ratio) - 1) <= NEARLY, jnp.sign(ratio), ratio)
        line = (leader[:, None] == leader) * jnp.outer(alive * ratio, alive * ratio)
        total = jnp.sum((leader[:, None] == leader) * alive * ratio**2, axis=1, keepdims=True)
        return self._mixing(line / jnp.where(total > 0, total, 1))

    def keeping(self, guess: Vector) -> Matrix:
        """Equal units stay equal, unless dropout or a term may part them."""
        scenario = self.scenario
        if scenario.terms or (scenario.dropout is not OFF and not scenario.small_eta):
            return self.subspace()
        state = self.unpack(guess)
        rates = jnp.broadcast_to(jnp.asarray(scenario.eta), state.v.shape)
        own = [x for x in (state.bias, scenario.feedback) if x is not None]
        rows = jnp.column_stack([state.Q, state.R, state.v, rates, *own])
        equal = jnp.all(rows[:, None] == rows, axis=-1)
        return self._mixing(equal / equal.sum(axis=1, keepdims=True))

    def _mixing(self, mixture: Float[Array, "K K"]) -> Matrix:
        """What becomes of the coordinates if each unit is replaced by a mixture of them."""

        def mixed(z: Vector) -> Vector:
            state = self.unflatten(z)
            changes = {}
            for name in ("Q", "R", *PER_BAND, *MOMENTUM):
                if (overlaps := getattr(state, name)) is None:
                    continue
                changes[name] = jnp.matmul(mixture, overlaps, precision=FULL)
                if declared(State)[name].dims[-1] == "k":
                    changes[name] = full_dot(changes[name], mixture.T)
            return self.flatten(state._with(**changes))

        return jax.vmap(mixed, out_axes=1)(self.subspace())

    def reported(self, point: Point, eps_g: Scalar) -> Array:
        return jnp.where(self.has_jacobian(point.z, eps_g), point.jacobian / self.speed, 0)

    def has_jacobian(self, z: Vector, eps_g: Scalar) -> Bool[Array, ""]:
        """False where a corner of the activation makes the rates move with a square root."""
        scenario = self.scenario
        tiny = epsilon() ** 0.6
        state = self.unpack(z)
        norms = jnp.diagonal(state.Q)
        backward = scenario._rule().backward
        own = [_corners(g, state) for g in (scenario.student, backward)]
        on_corner = jnp.any(jnp.abs(jnp.hstack(own)) <= tiny, axis=1)
        vanishes = jnp.any(on_corner & (norms <= tiny * self.size(z)))
        if scenario.small_eta or not len(backward.kinks):
            return ~vanishes
        places = own[1] / jnp.sqrt(norms)[:, None]  # In standard deviations of each field.
        mirrored = jnp.sign(state.Q)[..., None, None] * places[:, None]
        meet = jnp.any(jnp.abs(places[:, None, :, None] - mirrored) <= tiny, axis=(2, 3))
        parallel = jnp.triu((1 - tiny) * jnp.outer(norms, norms) <= state.Q**2, 1)
        has_error = eps_g + jnp.asarray(scenario.noise_std) ** 2 > tiny
        return ~(vanishes | (has_error & jnp.any(parallel & meet)))


def _corners(g: AbstractActivation, state: State) -> Float[Array, "K kinks"]:
    """The fields at which each unit's slope jumps, and NaN at a kink where it does not."""
    bias = jnp.zeros_like(state.v) if state.bias is None else state.bias
    if not len(g.kinks):
        return jnp.zeros((len(bias), 0))
    return jnp.where(jnp.abs(g._turns()) > epsilon() ** 0.5, g.kinks - bias[:, None], jnp.nan)
