"""Where a student stands, and the usual teachers and starts."""

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxscm._core import inputs
from jaxscm._core.inputs import Numbers, Verdict
from jaxscm._core.modules import Additive, assemble
from jaxscm._core.precision import FULL, epsilon
from jaxscm._core.settings import with_default_settings
from jaxscm.model import fields

MAX_UNITS = 512
_MOST_WEIGHTS = 2 * 10**9


def as_extra(role: str, given: object) -> dict[str, Array]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(str.isidentifier(f"{x}") for x in given):
        raise ValueError(f"{role} must give a dict from names, of letters and digits, to numbers.")
    for name in given.keys() & {*fields.declared(State), "student", "teacher"}:
        raise ValueError(f"{role} cannot name a state {name!r}, which the model has already.")
    return {name: inputs.as_array(name, value, None) for name, value in given.items()}


class State(fields.Declared, Additive):
    """The overlaps of a student with K units and a teacher with M units, at one time.

    Example:
        ```python
        import jaxscm as scm

        print(scm.State(Q=[[0.1, 0], [0, 0.2]], R=[[1e-3, 0], [0, 1e-3]]))
        print(scm.random_start(K=3, T=scm.isotropic_teacher(2), dim=1000, key=0))
        ```
    """

    Q: Float[Array, "K K"] = fields.array(
        "ik", "Q", "Student–student overlaps, K × K.", inputs.require_symmetric
    )
    R: Float[Array, "K M"] = fields.array("in", "R", "Student–teacher overlaps, K × M.")
    v: Float[Array, " K"] = fields.array(
        "i", "v", "The student's second-layer weights; ones by default.", default=None
    )
    alpha: Float[Array, ""] = fields.array(
        "",
        r"\alpha",
        "The time, in examples per dimension.",
        inputs.require_non_negative,
        default=0.0,
    )
    bias: Float[Array, " K"] | None = fields.array(
        "i", "b", "The student's biases; zeros by default.", default=None
    )
    extra: dict[str, Array] = fields.objects("The own state of any terms, by name.", as_extra)
    Q_bands: Float[Array, "bands K K"] | None = fields.array(
        "cik", "Q", "Q's part in each band of a `Spectrum`.", inputs.require_symmetric, default=None
    )
    R_bands: Float[Array, "bands K M"] | None = fields.array(
        "cin", "R", "R's part in each band. By default a state is split for you.", default=None
    )
    m_student: Float[Array, "bands K K"] | None = fields.array(
        "cik", "m", "The momentum's overlaps m_i · w_k. White inputs have one band.", default=None
    )
    m_teacher: Float[Array, "bands K M"] | None = fields.array(
        "cin", "m", "Its overlaps m_i · w*_n. By default the momentum is zero.", default=None
    )
    m_m: Float[Array, "bands K K"] | None = fields.array(
        "cik", "m", "Its overlaps m_i · m_k.", inputs.require_symmetric, default=None
    )
    delta_square: Float[Array, " K"] | None = fields.array(
        "i",
        "V",
        "Adam's V, the running mean of δ_i². By default it starts at the present mean.",
        inputs.require_non_negative,
        default=None,
    )

    if TYPE_CHECKING:  # The arguments are converted, so they need not have the fields' types.

        def __init__(self, *arguments: object, **named: object) -> None: ...

    def _complete(self) -> None:
        inputs.require_square("Q", self.Q, MAX_UNITS)
        if self.v is None:
            object.__setattr__(self, "v", inputs.as_array("v", np.ones(len(self.Q)), 1))
        self._check_sizes("Q", i=len(self.Q), k=len(self.Q))
        if len({None if x is None else len(x) for x in (self.Q_bands, self.R_bands)}) > 1:
            raise ValueError("Q_bands and R_bands must have equally many bands; or give neither.")
        if len({None if x is None else len(x) for x in map(vars(self).get, MOMENTUM)}) > 1:
            raise ValueError(f"{', '.join(MOMENTUM)} must have equally many bands; or give none.")

    def _check_values(self) -> Verdict:
        def add_up(_: object, Q: Any, R: Any, Q_bands: Any, R_bands: Any) -> Any:
            gap = abs(Q_bands.sum(axis=0) - Q).max() + abs(R_bands.sum(axis=0) - R).max()
            return gap <= epsilon() ** 0.4 * abs(Q).max()

        if self.Q_bands is None or self.R_bands is None:
            return super()._check_values()
        self._check_sizes("R", n=self.R.shape[1])
        message = (
            "Q_bands and R_bands must add up to Q and R; to change those, leave the bands out."
        )
        sums = inputs.require(add_up, message, self.Q, self.R, self.Q_bands, self.R_bands)
        return inputs.all_of(super()._check_values(), sums)

    def _symmetrized(self) -> "State":
        """Removes rounding, and makes the gradient with respect to Q symmetric."""
        if self.m_m is None:
            return self._with(Q=symmetric(self.Q))
        return self._with(Q=symmetric(self.Q), m_m=(self.m_m + self.m_m.mT) / 2)

    def _at_rest(self) -> "State":
        """Rates that move nothing but the time."""
        return jax.tree.map(jnp.zeros_like, self)._with(alpha=jnp.ones_like(self.alpha))


MOMENTUM = "m_student", "m_teacher", "m_m"
OF_OPTIMIZER = *MOMENTUM, "delta_square"
_OF_NETWORK = {name: x for name, x in fields.declared(State).items() if name not in OF_OPTIMIZER}
# Its fields whose first axis runs over the student's units, and over the bands of the inputs.
PER_UNIT = tuple(name for name, x in _OF_NETWORK.items() if x.dims[:1] == ("i",))
PER_BAND = tuple(name for name, x in _OF_NETWORK.items() if x.dims[:1] == ("c",))
# What a curve holds at each of its times, under the same names.
EVOLVING = tuple(x for x in _OF_NETWORK if x not in ("alpha", *PER_BAND))


def unchecked_state(Q: Any, R: Any, v: Any, alpha: Any, **others: Any) -> State:
    unset: dict[str, Any] = dict.fromkeys(fields.declared(State)) | {"extra": {}}
    return assemble(State, **unset | {"Q": Q, "R": R, "v": v, "alpha": alpha} | others)


def covariance(Q: Any, R: Any, T: Any, xp: ModuleType = jnp) -> Float[Array, "L L"]:
    """C = [[Q, R], [Rᵀ, T]]."""
    rows = xp.concatenate([Q, R], axis=-1), xp.concatenate([R.mT, T], axis=-1)
    return xp.concatenate(rows, axis=-2)


def with_momentum(C: Any, state: State, xp: ModuleType = jnp) -> Float[Array, "bands n n"]:
    """The overlaps of (w, w*, m) in each band, given those of (w, w*)."""
    with_m = xp.concatenate([state.m_student, state.m_teacher], axis=-1)
    return covariance(C, with_m.mT, state.m_m, xp)


def student_blocks(C: Any, K: int) -> tuple[Any, Any]:
    """Q and R from C, or from its first K rows. It may have leading axes."""
    return C[..., :K, :K], C[..., :K, K:]


def symmetric(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    return (matrix + matrix.T) / 2


def is_unreal(Q: Float[Array, "K K"]) -> Bool[Array, ""]:
    """Whether some |Q_ik| is past √(Q_ii Q_kk) by more than any tolerance explains."""
    norms = jnp.maximum(jnp.diagonal(Q), 0)
    return jnp.any(jnp.square(Q) > jnp.outer(norms, norms) + 0.02 * (norms.max() ** 2 + 1e-3))


def isotropic_teacher(M: int) -> Float[Array, "M M"]:
    """The identity matrix: orthonormal teacher vectors."""
    return inputs.as_array("T", np.eye(inputs.as_count("M", M, MAX_UNITS)), 2)


def graded_teacher(M: int) -> Float[Array, "M M"]:
    """diag(1, 2, …, M): orthogonal teacher vectors of growing length."""
    return inputs.as_array("T", np.diag(np.arange(inputs.as_count("M", M, MAX_UNITS)) + 1), 2)


@with_default_settings
def saad_solla_start(
    K: int, M: int, *, key: PRNGKeyArray | int, overlap: ArrayLike = 1e-12
) -> State:
    """Saad and Solla's start: Q_ii uniform on [0, 0.5], all other overlaps on [0, `overlap`]."""
    K = inputs.as_count("K", K, MAX_UNITS)
    M = inputs.as_count("M", M, MAX_UNITS)
    overlap = inputs.as_array("overlap", overlap, 0)
    inputs.require_non_negative("overlap", overlap)
    with jax.ensure_compile_time_eval():
        draws = jax.random.uniform(inputs.as_key(key), (K, K + M))
        above = overlap * jnp.triu(draws[:, :K], 1)
        Q = jnp.diag(0.5 * jnp.diagonal(draws)) + above + above.T
        return State(Q, overlap * draws[:, K:])


@with_default_settings
def random_start(
    K: int,
    T: Numbers,
    *,
    dim: int,
    key: PRNGKeyArray | int,
    norm: ArrayLike = 1.0,
    v: Numbers | None = None,
) -> State:
    """The overlaps of K vectors in `dim` dimensions with entries from N(0, `norm`²/`dim`).

    Q is then about `norm`² times the identity, and R is of order 1/√`dim`. The overlaps are drawn
    from their exact distribution, so the cost does not depend on `dim`. `v` is the second layer:
    one number for all units or one for each, and ones by default.
    """
    K = inputs.as_count("K", K, MAX_UNITS)
    T = inputs.as_array("T", T, 2)
    norm = inputs.as_array("norm", norm, 0)
    inputs.require_square("T", T, MAX_UNITS)
    inputs.require_covariance("T", T)
    inputs.require_non_negative("norm", norm)
    M = len(T)
    dim = inputs.as_count("dim", dim, 10**24, least=K + M)
    with jax.ensure_compile_time_eval():
        normal_key, chi_key = jax.random.split(inputs.as_key(key))
        # Bartlett's decomposition: outside the teacher's span, unit i needs only i + 1 coordinates.
        draws = jax.random.normal(normal_key, (K, M + K))
        lengths = jnp.sqrt(jax.random.chisquare(chi_key, float(dim - M) - jnp.arange(K)))
        outside = jnp.tril(draws[:, M:], -1) + jnp.diag(lengths)
        student = jnp.hstack([draws[:, :M], outside]) * norm / float(dim) ** 0.5
        eigenvalues, vectors = jnp.linalg.eigh(T)
        root = jnp.dot(vectors * jnp.sqrt(jnp.maximum(eigenvalues, 0)), vectors.T, precision=FULL)
        return overlaps(student, jnp.pad(root, ((0, 0), (0, K))), v=_for_each(v, K))[0]


def drawn_start(
    T: Array, K: Any = None, seed: Any = 0, v: Numbers | None = None, **settings: Any
) -> State:
    """The start of a sweep or a file. `settings` holds `overlap`, or else `dim` and `norm`."""
    K = len(T) if K is None else K
    key = inputs.as_seed("seed", seed)
    if "overlap" not in settings:
        return random_start(K, T, key=key, v=v, **{"dim": 10_000} | settings)
    for name in settings.keys() - {"overlap"}:
        raise ValueError(f"overlap and {name} contradict each other; keep one.")
    start = saad_solla_start(K, len(T), key=key, **settings)
    return State(start.Q, start.R, _for_each(v, len(start.Q)))


def _for_each(v: Numbers | None, K: int) -> Any:
    weights = None if v is None else inputs.as_floats("v", v, None)
    return weights if weights is None or weights.ndim else weights * np.ones(K)


@with_default_settings
def overlaps(
    student: Numbers, teacher: Numbers, *, v: ArrayLike | None = None
) -> tuple[State, Float[Array, "M M"]]:
    """The `State` and the T of given weight matrices, K × d and M × d, with a row per unit."""
    W = inputs.as_floats("student", student, 2, most=_MOST_WEIGHTS)
    B = inputs.as_floats("teacher", teacher, 2, most=_MOST_WEIGHTS)
    if W.shape[1] != B.shape[1] or not 0 < min(len(W), len(B)) <= max(len(W), len(B)) <= MAX_UNITS:
        raise ValueError(
            f"student and teacher must be K × d and M × d, with 1 to {MAX_UNITS} rows, got "
            f"{W.shape} and {B.shape}; transpose them if the units are columns."
        )
    with jax.ensure_compile_time_eval():
        Q, R, T = (jnp.dot(a, b.T, precision=FULL) for a, b in ((W, W), (W, B), (B, B)))
        return State(symmetric(Q), R, v), symmetric(T)
