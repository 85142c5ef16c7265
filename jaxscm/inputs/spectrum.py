"""The covariance of the inputs, as bands of directions that share an eigenvalue."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxscm._core import inputs
from jaxscm._core.inputs import Numbers
from jaxscm._core.modules import as_call
from jaxscm._core.precision import Scalar
from jaxscm._core.settings import with_default_settings
from jaxscm.inputs.base import Inputs, are_weights

MAX_BANDS = 10_000
MAX_MODES = 10**7
MAX_FEATURES = 20_000
_NULL = 1e-9  # Data's directions with no variance get this part of the largest.
PerBand = Float[Array, " bands"]


class Spectrum(Inputs):
    """Gaussian inputs whose covariance has these eigenvalues. Give it to `Scenario` as `inputs`.

    Args:
        eigenvalues: λ_c, one for each of up to 10,000 bands.
        fractions: the part of all directions that lies in each band; equal by default. They are
            normalised.
        teacher_power: the relative variance of the teacher's components in each band; equal by
            default.

    Example:
        ```python
        import jaxscm as scm

        inputs = scm.Spectrum([3, 0.5], fractions=[0.2, 0.8])
        scenario = scm.Scenario("erf", "erf", [[1]], eta=0.5, inputs=inputs)
        print(scm.solve(scenario, scm.State([[0.5]], [[0.1]]), [10, 50]).eps_g)
        print(scm.Spectrum.power_law(1.5, modes=10_000))
        ```
    """

    eigenvalues: PerBand
    fractions: PerBand
    teacher_power: PerBand

    @with_default_settings
    def __init__(
        self,
        eigenvalues: Numbers,
        fractions: Numbers | None = None,
        teacher_power: Numbers | None = None,
    ) -> None:
        self.eigenvalues = inputs.as_array("eigenvalues", eigenvalues, 1)
        if not 1 <= (count := len(self.eigenvalues)) <= MAX_BANDS:
            raise ValueError(
                f"A Spectrum has 1 to {MAX_BANDS:,} bands, got {count:,}; join similar eigenvalues."
            )
        for name, given in {"fractions": fractions, "teacher_power": teacher_power}.items():
            values = inputs.as_array(name, np.ones(count) if given is None else given, 1)
            if len(values) != count:
                raise ValueError(f"{name} must have {count} numbers, as eigenvalues has.")
            setattr(self, name, values)
        self._check()
        with jax.ensure_compile_time_eval():  # Leaving a sum of 1 alone lets a file load exactly.
            total = self.fractions.sum()
            is_one = not inputs.is_traced(total) and abs(total - 1) < 1e-12
            self.fractions = self.fractions if is_one else self.fractions / total

    @classmethod
    @with_default_settings
    def power_law(
        cls, exponent: ArrayLike, modes: int, *, teacher_exponent: ArrayLike = 0.0, bands: int = 100
    ) -> "Spectrum":
        """Equally many directions for each eigenvalue λ_k ∝ k^(−`exponent`), with a mean of 1.

        Args:
            exponent: it can be differentiated, as can `teacher_exponent`.
            modes: k runs from 1 to this number.
            teacher_exponent: the teacher's power in mode k is k^(−`teacher_exponent`).
            bands: at most so many. Neighbouring modes are joined, which keeps the inputs' variance
                and the teacher's share of it. The error falls as 1/`bands`².
        """
        names = {"exponent": exponent, "teacher_exponent": teacher_exponent}
        a, b = (inputs.as_array(name, x, 0) for name, x in names.items())
        k = np.arange(1.0, inputs.as_count("modes", modes, MAX_MODES) + 1)
        with jax.ensure_compile_time_eval():
            return _joined(k**-a / jnp.mean(k**-a), k**-b, _bins(np.log(k), bands))

    @classmethod
    @with_default_settings
    def from_data(cls, data: Numbers, *, center: bool = True, bands: int = 100) -> "Spectrum":
        """The spectrum of a data matrix's covariance, at its own scale. d is its number of columns.

        Args:
            data: a row for each example, and a column for each of up to 20,000 features.
            center: subtract each feature's mean.
            bands: at most so many; similar eigenvalues are joined.
        """
        if inputs.is_traced(data):
            raise ValueError("Spectrum.from_data cannot run under jit, vmap or grad.")
        rows = np.asarray(inputs.as_floats("data", data, 2, most=10**9), float)
        if len(rows) < 2 or not 1 <= rows.shape[1] <= MAX_FEATURES:
            raise ValueError(
                f"data needs a row for each of 2 or more examples, and 1 to {MAX_FEATURES:,} "
                f"columns, got shape {rows.shape}."
            )
        largest, center = np.abs(rows).max(), inputs.as_flag("center", center)
        rows = rows - center * rows.mean(axis=0)
        values = np.linalg.svdvals(rows) ** 2 / (len(rows) - center)
        if not values[0] > (1e-14 * largest) ** 2:
            raise ValueError("data has no variance, so it has no spectrum; give rows that differ.")
        values = np.pad(values, (0, rows.shape[1] - len(values))).clip(_NULL * values[0])
        with jax.ensure_compile_time_eval():
            return _joined(values, np.ones_like(values), _bins(np.log(values[0] / values), bands))

    @property
    def _bands(self) -> int:
        return self.eigenvalues.shape[-1]

    def _largest_variance(self) -> Scalar:
        return self.eigenvalues.max()

    def _mean_variance(self) -> Scalar:
        return self._variances.sum()

    def _conditions(self) -> list[tuple[inputs.Check, Any]]:
        positive = "Each eigenvalue must be above 0; leave out directions that have no variance."
        fractions = "fractions must be 0 or more, and not all 0."
        power = "teacher_power must be 0 or more, and above 0 in a band whose fraction is."
        with jax.ensure_compile_time_eval():
            used = self.teacher_power * ((self.fractions > 0) | (self.teacher_power < 0))
        return [
            (inputs.Check(lambda _, x: (x > 0) & (x < np.inf), positive), self.eigenvalues),
            (inputs.Check(are_weights, fractions), self.fractions),
            (inputs.Check(are_weights, power), used),
        ]

    @property
    def _variances(self) -> PerBand:
        """p_c λ_c, each band's part of the inputs' mean variance."""
        return self.fractions / self.fractions.sum(axis=-1, keepdims=True) * self.eigenvalues

    @property
    def _teacher_shares(self) -> PerBand:
        """t_c, with T_c = t_c T."""
        power = self._variances * self.teacher_power
        return power / power.sum(axis=-1, keepdims=True)

    def _directions(self, dim: int, units: int) -> Int[np.ndarray, " bands"]:
        """How many of `dim` directions each band gets, by the largest remainders."""
        exact = dim * (fractions := np.asarray(self.fractions, float)) / fractions.sum()
        counts = np.floor(exact + 1e-6).astype(int)
        counts[np.argsort(counts - exact, kind="stable")[: dim - counts.sum()]] += 1
        if (counts[exact > 0] < units).any():
            least = np.ceil(dim * units / exact[exact > 0].min() - 1e-6)
            raise ValueError(
                f"dim is {dim}, but each band needs K + M = {units} directions; give a dim of "
                f"{least:,.0f} or more, or a spectrum whose smallest fraction is larger."
            )
        return counts

    def __repr__(self) -> str:
        values = inputs.concrete(self.eigenvalues)
        if values is None or values.size <= 4:
            return as_call(self)
        return f"Spectrum({values.size} bands from {values.max():.4g} to {values.min():.4g})"


def _bins(places: Float[np.ndarray, " modes"], bands: int) -> Int[np.ndarray, " modes"]:
    """Each mode's bin, for the narrowest equal bins of which at most `bands` hold a mode."""
    bands, low, high = inputs.as_count("bands", bands, MAX_BANDS), 0.0, places[-1] + 1
    for _ in range(40):
        width = (low + high) / 2
        fits = np.count_nonzero(np.diff(np.floor(places / width))) < bands
        low, high = (low, width) if fits else (width, high)
    return np.append(0, np.cumsum(np.diff(np.floor(places / high)) > 0))


def _joined(eigenvalues: Any, power: Any, bins: Int[np.ndarray, " modes"]) -> Spectrum:
    counts = np.bincount(bins)
    variance, share = (
        jax.ops.segment_sum(x, bins, len(counts)) for x in (eigenvalues, eigenvalues * power)
    )
    return Spectrum(variance / counts, counts, share / variance)
