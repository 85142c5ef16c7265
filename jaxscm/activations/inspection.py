"""Looking at an activation's graph for what the averages cannot handle."""

import math

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import Chebyshev

from jaxscm._core.errors import RUNAWAY, AccuracyWarning, warn
from jaxscm._core.inputs import Verdict, all_concrete, concrete, require
from jaxscm._core.modules import cached_by_value
from jaxscm._core.precision import by_precision, dtype, epsilon
from jaxscm._core.settings import with_default_settings
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.named import HermiteSeries
from jaxscm.activations.shifted import Shifted

_BLOCK = 4096
_SPACING = 0.004
_BUMP = 25  # A feature within so many points of the grid can lie between the nodes of an average.
_SHIFTS = 16  # Copies of the grid, for a bump that is narrower than its spacing.
_FINITE = "define it on the whole real line, in a form that cannot overflow, as jax.nn.softplus is."
# Shifted so that no point falls on a round number, where kinks tend to be.
GRID = _SPACING * (np.arange(-2000, 2000) + 0.382)


@jax.jit
def _evaluate(g: AbstractActivation, x: Float[Array, " n"]) -> tuple[Array, Array]:
    return g._value_and_slope(x)


def _sample_known(g: AbstractActivation, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    samples = sample(g, x)
    assert samples is not None
    return samples


@with_default_settings
def sample(g: AbstractActivation, x: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """g and g′ at x, or None if g's parameters are traced."""
    if (known := all_concrete(g)) is None:
        return None
    # In blocks of one length, so that each function is compiled once.
    blocks = np.resize(x.astype(dtype()), (-(-x.size // _BLOCK), _BLOCK))
    with jax.ensure_compile_time_eval():
        found = [_evaluate(known, block) for block in blocks]
    value, slope = (np.ravel(part)[: x.size].reshape(x.shape) for part in zip(*found, strict=True))
    return value.astype(float), slope.astype(float)


def check_function(g: AbstractActivation, switches: np.ndarray) -> None:
    """Refuse a function that is not finite, or that its derivative does not describe.

    `switches` holds a point in each cell of the grid at which it may jump, or infinity.
    """
    value, slope = _sample_known(g, GRID)
    if not (finite := np.isfinite(value) & np.isfinite(slope)).all():
        x = min(GRID[~finite], key=abs)
        raise ValueError(
            f"The activation {g.name!r} is NaN or infinite near x = {x:.2f}; {_FINITE}"
        )
    unexplained = np.abs(np.diff(value) - _SPACING * (slope[1:] + slope[:-1]) / 2)
    noise = by_precision(float64=1e-5, float32=1e-3) * (np.abs(value[1:]) + 1)
    steepest = np.maximum(np.abs(slope[1:]), np.abs(slope[:-1]))
    suspect = unexplained > _SPACING * (np.abs(np.diff(slope)) + 0.1 * steepest) + noise
    defect = unexplained * suspect
    if (found := np.isfinite(switches)).any():  # A pulse can lie between two points of the grid.
        gap = 16 * epsilon() * (1 + np.abs(switches[found]))
        sides, _ = _sample_known(g, switches[found] + np.outer([-1, 1], gap))
        defect[found] += np.ptp(sides, axis=0) * (np.ptp(sides, axis=0) > noise[found])
    if (x := _worst_undeclared(g, defect)) is not None:
        raise ValueError(
            f"The activation {g.name!r} jumps, or disagrees with its own derivative, near "
            f"x = {x:.2f}; declare a jump with Activation(fn, kinks=[...])."
        )
    if message := narrow_bump(g, 1.0):
        warn(message, AccuracyWarning)


def missed_bump(g: AbstractActivation, std: float) -> str | None:
    """For a wide field, since g was searched on the scale 1 when it was made."""
    known = all_concrete(g) if 2 <= std < RUNAWAY**0.5 else None
    scale = 2.0 ** math.floor(math.log2(max(std, 1)))  # Powers of two keep the searches few.
    return None if known is None else narrow_bump(known, scale)


@cached_by_value
def narrow_bump(g: AbstractActivation, std: float) -> str | None:
    """The warning, if g has a feature that the averages over a field of this size can miss."""
    shifts = _SPACING * np.arange(_SHIFTS)[:, None] / _SHIFTS
    values, _ = _sample_known(g, std * (GRID + shifts))
    with np.errstate(all="ignore"):  # An overflow is reported by the run that meets it.
        heights = np.nan_to_num([*map(_narrow_bumps, values)]).max(axis=0)
    x = _worst_undeclared(g, heights, 3 * _BUMP, std)
    if x is None:
        return None
    return (
        f"The activation {g.name!r} has a narrow bump near x = {x:.2f}, which the averages can "
        "miss; declare its edges with Activation(fn, kinks=[...])."
    )


def _narrow_bumps(value: np.ndarray) -> np.ndarray:
    """How far each point is off a cubic that fits the points around it closely."""
    offsets = np.array([-3, -2, -1, 1, 2, 3])
    around = np.stack([np.roll(value, -_BUMP * n) for n in offsets])
    cubic = np.linalg.pinv(powers := np.vander(offsets, 4)) @ around
    height, misfit = np.abs(value - cubic[-1]), np.abs(powers @ cubic - around).max(axis=0)
    noise = by_precision(float64=1e-5, float32=1e-3) * (np.abs(value) + 1)
    return np.pad((height * (height > 100 * misfit + noise))[3 * _BUMP : -3 * _BUMP - 1], 3 * _BUMP)


def not_finite(g: AbstractActivation, reach: float) -> str | None:
    """Where g first fails to be finite within this distance of zero, and the remedy."""
    x = np.outer(np.geomspace(1e-3, max(reach, 1), 2048), [1, -1]).ravel()
    if (samples := sample(g, x)) is None or (finite := np.isfinite(samples).all(axis=0)).all():
        return None
    return f"{g.name!r} is NaN or infinite near x = {x[finite.argmin()]:.3g}; {_FINITE}"


def require_continuous(role: str, g: AbstractActivation) -> Verdict:
    if not len(g.kinks):
        return True
    with jax.ensure_compile_time_eval():
        jumps = g._jumps()
    message = (
        f"{role} cannot be {g.name!r}: gradient descent does not see its jump, so it serves only "
        "as a teacher, or as a student with a surrogate such as 'slope:hard_tanh'."
    )
    return require(lambda _, jumps: jumps == 0, message, jumps)


def may_have_corner(g: AbstractActivation) -> bool:
    """Whether g′ jumps, and not only a higher derivative. True also if that cannot be seen."""
    if not len(g.kinks):
        return False
    if (kinks := concrete(g.kinks)) is None:
        return True
    gap = by_precision(float64=1e-9, float32=1e-5)
    samples = sample(g, np.concatenate([kinks - gap, kinks + gap]))
    return samples is None or bool(np.ptp(samples[1].reshape(2, -1), axis=0).max() > 1e3 * gap)


@cached_by_value
def is_polynomial(g: AbstractActivation, degree: int) -> bool:
    """Of at most this degree. False also if that cannot be seen."""
    while isinstance(g, Shifted):
        g = g.of
    if isinstance(g, HermiteSeries):
        return len(g.coefficients) <= degree + 1
    samples = sample(g, GRID)
    if samples is None or not np.isfinite(samples[0]).all():
        return False
    values = samples[0]
    fitted = Chebyshev.fit(GRID, values, degree)(GRID)
    return bool(np.abs(fitted - values).max() <= 1e3 * epsilon() * np.abs(values).max())


def undeclared_kink(g: AbstractActivation) -> float | None:
    """Roughly where g′ or g″ jumps most without a declared kink, if anywhere."""
    if (samples := sample(g, GRID)) is None:
        return None
    # A kink is a spike in the third difference of g′, where a smooth function varies slowly.
    bend = np.abs(np.pad(np.diff(samples[1], 3), 1))
    nearby = np.maximum(np.roll(bend, 6), np.roll(bend, -6))
    noise = by_precision(float64=1e-9, float32=1e-4) * (1 + np.abs(samples[1][1:]))
    return _worst_undeclared(g, bend * (bend > 30 * nearby + noise))


def _worst_undeclared(
    g: AbstractActivation, defect: np.ndarray, cells: int = 3, scale: float = 1.0
) -> float | None:
    middles = scale * (GRID[:-1] + _SPACING / 2)
    distance = np.abs(middles[:, None] - np.asarray(concrete(g.kinks)))
    defect = np.where((distance < cells * scale * _SPACING).any(axis=1), 0, defect)
    return round(float(middles[defect.argmax()]), 2) + 0.0 if defect.any() else None
