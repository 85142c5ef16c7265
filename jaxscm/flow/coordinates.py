"""Which parts of a `State` move, and where each of their numbers lies in an array.

The layout follows from the axes that `State` declares. A solver gets an array with a row for each
student unit, whose columns are

    [ the fields with a row per unit: Q | R | v | bias | V ] [ the terms' own state ] [ the bands ]

The bands hold their parts of Q and R, and the overlaps of any momentum, for which white inputs
count as one band. All before the bands is the head. A part that nothing changes is left out, and
so costs nothing. A root finder gets a vector of the independent numbers, which holds only one
triangle of Q.
"""

import dataclasses
import functools
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Inexact, Int

from jaxscm._core.precision import Scalar
from jaxscm.averages.quartic.base import symmetric_from_upper
from jaxscm.flow import reach
from jaxscm.model import Scenario, State, declared
from jaxscm.model.state import MOMENTUM, PER_BAND, PER_UNIT

Rows = Float[Array, "K columns"]
Vector = Float[Array, " n"]
Shape = tuple[int, ...]

_SYMMETRIC = "Q", "Q_bands", "m_m"


@dataclasses.dataclass(frozen=True)
class Coordinates:
    K: int
    M: int
    moving: tuple[str, ...]  # Among the fields with a row per unit.
    extra_size: int = 0
    bands: int = 0  # Of a spectrum.
    has_momentum: bool = False

    @classmethod
    def of(cls, scenario: Scenario, start: State, varied: Collection[str] = ()) -> "Coordinates":
        """For a run. The fields in `varied` count as on, whatever their present value."""
        moved = scenario._moved_parts(varied)
        moving = tuple(x for x in PER_UNIT if x in moved and getattr(start, x) is not None)
        if scenario._adapts:
            moving += ("delta_square",)
        extra_size = sum(x.size for x in scenario._own_state(start).values())
        K, M = start.R.shape
        extra_size += K * reach.is_in_state(scenario)
        return cls(K, M, moving, extra_size, scenario._inputs._bands, scenario._has_momentum)

    @functools.cached_property
    def _banded(self) -> tuple[str, ...]:
        """The moving fields that have a part in each band."""
        return (PER_BAND if self.bands else ()) + (MOMENTUM if self.has_momentum else ())

    @property
    def fields(self) -> tuple[str, ...]:
        """All that move."""
        return self.moving + self._banded

    @property
    def _band_count(self) -> int:
        return max(self.bands, 1)

    def _shape(self, name: str) -> Shape:
        sizes = {"c": self._band_count, "i": self.K, "k": self.K, "n": self.M}
        return tuple(sizes[dim] for dim in declared(State)[name].dims)

    def _columns(self, name: str) -> int:
        return math.prod(self._shape(name)) // self.K

    @functools.cached_property
    def _unit_columns(self) -> int:
        return sum(map(self._columns, self.moving))

    @property
    def head_columns(self) -> int:
        return self._unit_columns + math.ceil(self.extra_size / self.K)

    @property
    def head_size(self) -> int:
        return self.K * self.head_columns

    @functools.cached_property
    def band_size(self) -> int:
        """How many numbers one band holds."""
        return sum(math.prod(self._shape(name)[1:]) for name in self._banded)

    @property
    def summed_size(self) -> int:
        """How many of those, from the first on, have their sum in the head."""
        return self.K * (self.K + self.M)

    @property
    def size(self) -> int:
        return self.head_size + self._band_count * self.band_size

    def pack(self, state: State) -> Rows:
        columns = [getattr(state, name).reshape(self.K, -1) for name in self.moving]
        if self.extra_size:
            flat = ravel_pytree(state.extra)[0]
            columns.append(jnp.pad(flat, (0, -len(flat) % self.K)).reshape(self.K, -1))
        if self._banded:
            bands = jnp.concatenate([getattr(state, name) for name in self._banded], axis=-1)
            columns.append(jnp.moveaxis(bands, 0, -1).reshape(self.K, -1))
        return jnp.concatenate(columns, axis=1)

    def rest(self, state: State) -> State:
        """What `unpack` needs beside y: the parts that do not move, and the shapes of `extra`."""
        packed = dict.fromkeys(["alpha", *self.moving, *PER_BAND, *MOMENTUM])
        return state._with(**packed, extra=jax.lax.stop_gradient(state.extra))

    def unpack(self, t: Scalar, y: Rows, rest: State) -> State:
        """y may be a head alone."""
        parts: dict[str, object] = {"alpha": t, **self.unit_parts(y)}
        if self.extra_size:
            flat = y[:, self._unit_columns : self.head_columns].ravel()
            parts["extra"] = ravel_pytree(rest.extra)[1](flat[: self.extra_size])
        if y.shape[1] > self.head_columns:
            parts |= self.band_parts(y[:, self.head_columns :])
        return rest._with(**parts)

    def unit_parts(self, y: Rows) -> dict[str, Array]:
        """The moving fields that have a row per unit, by name."""
        parts = {}
        first = 0
        for name in self.moving:
            last = first + self._columns(name)
            parts[name] = y[:, first:last].reshape(self._shape(name))
            first = last
        return parts

    def band_parts(self, columns: Rows) -> dict[str, Array]:
        """The fields that have a part in each band, from the columns after the head."""
        bands = jnp.moveaxis(columns.reshape(self.K, -1, self._band_count), -1, 0)
        ends = np.cumsum([self._shape(name)[-1] for name in self._banded])
        return dict(zip(self._banded, jnp.split(bands, ends[:-1], axis=-1), strict=True))

    def labels(self, columns: int) -> Int[np.ndarray, "K columns"]:
        """Of a head or of the whole: numbers that are equal where the entries always are."""
        labels = np.arange(self.K * columns).reshape(self.K, columns)
        blocks = [labels[:, : self.K]]
        if self.has_momentum and not self.bands and columns > self.head_columns:
            blocks.append(labels[:, -self.K :])
        for block in blocks:
            block[:] = np.minimum(block, block.T)
        return labels

    def head(self, y: Float[Array, "*leading K columns"]) -> Float[Array, "*leading K head"]:
        return y[..., : self.head_columns]

    def by_band(
        self, y: Inexact[Array, "K columns"]
    ) -> tuple[Inexact[Array, " head_size"], Inexact[Array, "band_size bands"]]:
        """The head as a vector, and each band as a column. The head begins with the bands' sums."""
        bands = y[:, self.head_columns :].reshape(self.K, -1, self.bands).swapaxes(0, 1)
        return self.head(y).T.ravel(), bands.reshape(-1, self.bands)

    def by_unit(self, head: Array, bands: Array) -> tuple[Array, Array]:
        """The inverse of `by_band`: the columns of the head, and those of the bands."""
        rows = bands.reshape(-1, self.K, self.bands).swapaxes(0, 1)
        return head.reshape(-1, self.K).T, rows.reshape(self.K, -1)

    def _independent(self, name: str) -> int:
        size = math.prod(self._shape(name))
        return size // self.K * (self.K + 1) // 2 if name in _SYMMETRIC else size

    @property
    def independent_size(self) -> int:
        return sum(map(self._independent, self.fields)) + self.extra_size

    def to_independent(self, state: State) -> Vector:
        parts = []
        for name in self.fields:
            part = getattr(state, name)
            if name in _SYMMETRIC:
                part = ((part + part.mT) / 2)[..., *np.triu_indices(self.K)]
            parts.append(part.ravel())
        if self.extra_size:
            parts.append(ravel_pytree(state.extra)[0])
        return jnp.concatenate(parts)

    def from_independent(self, z: Vector, rest: State) -> State:
        *fields, extra = jnp.split(z, np.cumsum([self._independent(x) for x in self.fields]))
        parts = {}
        for name, numbers in zip(self.fields, fields, strict=True):
            if name in _SYMMETRIC:
                triangles = numbers.reshape(-1, self.K * (self.K + 1) // 2)
                numbers = jax.vmap(lambda x: symmetric_from_upper(x, self.K))(triangles)
            parts[name] = numbers.reshape(self._shape(name))
        if self.extra_size:
            parts["extra"] = ravel_pytree(rest.extra)[1](extra)
        return rest._with(**parts)
