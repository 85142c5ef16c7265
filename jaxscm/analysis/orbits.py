"""The few distinct numbers of a state whose units are all alike.

Overlaps between student units have two values, as Q and C are those of Q. Overlaps with the teacher
have three: R with a unit's own teacher, S with those of the other units, and U with the spare ones.
A field such as v has one. Each band repeats that, and the first five numbers are Q, C, R, S and U.
"""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.linalg import block_diag

from jaxscm.flow.coordinates import Coordinates
from jaxscm.model import State, declared

# A term's own array is "free" unless it has the shape of R.
Kind = Literal["students", "teachers", "units", "free"]
_KINDS: dict[Any, Kind] = {("i", "k"): "students", ("i", "n"): "teachers", ("i",): "units"}
_SIZES = {"students": 2, "teachers": 3, "units": 1, "free": 1}


class Classes(NamedTuple):
    """How many units there are of each kind."""

    students: Any
    paired: Any  # Teachers that belong to a student each.
    spare: Any


class Repeated(NamedTuple):
    name: str
    kind: Kind
    repeats: tuple[int, ...]  # The shape of the axes that do not run over units.
    is_extra: bool = False

    @property
    def copies(self) -> int:
        return math.prod(self.repeats)


@dataclasses.dataclass(frozen=True)
class Orbits:
    blocks: tuple[Repeated, ...]
    sample: Classes  # Of the states that it reads.

    @classmethod
    def of(cls, state: State, coordinates: Coordinates, sample: Classes) -> "Orbits":
        blocks = []
        for name in coordinates.fields:
            dims = declared(State)[name].dims
            repeats = getattr(state, name).shape[:1] if dims[0] == "c" else ()
            blocks.append(Repeated(name, _KINDS[dims[len(repeats) :]], repeats))
        for name, x in state.extra.items():
            is_like_R = x.shape == state.R.shape
            kind: Kind = "teachers" if is_like_R else "free"
            blocks.append(Repeated(name, kind, () if is_like_R else x.shape, is_extra=True))
        return cls(tuple(blocks), sample)

    @property
    def size(self) -> int:
        return sum(block.copies * _SIZES[block.kind] for block in self.blocks)

    def gather(self, state: State) -> Float[Array, " n"]:
        """As the first unit has them. With no spare teacher, S stands for U too."""
        spare = self.sample.paired if self.sample.spare else 1
        places: dict[Kind, Any] = {
            "students": np.s_[..., 0, :2],
            "teachers": np.s_[..., 0, [0, 1, spare]],
            "units": np.s_[:1],
            "free": np.s_[...],
        }
        arrays = vars(state) | state.extra
        return jnp.concatenate([arrays[x.name][places[x.kind]].ravel() for x in self.blocks])

    def spread(self, z: Float[Array, " n"], counts: Classes, rest: State) -> State:
        """A network with so many units. `rest` gives the numbers that do not move."""
        fields: dict[str, Any] = {"extra": {}}
        for name in ("v", "bias"):
            if (x := getattr(rest, name)) is not None:
                fields[name] = jnp.full(counts.students, x[0])
        for block, numbers in zip(self.blocks, self._split(z), strict=True):
            home = fields["extra"] if block.is_extra else fields
            home[block.name] = numbers[..., pattern(block.kind, counts)]
        return rest._with(**fields)

    def _split(self, z: Any) -> list[Any]:
        sizes = [block.copies * _SIZES[block.kind] for block in self.blocks]
        ends = np.cumsum(sizes)
        return [
            z[end - size : end].reshape(*block.repeats, -1)
            for block, size, end in zip(self.blocks, sizes, ends, strict=True)
        ]

    def projector(self, ties: np.ndarray) -> np.ndarray:
        """It ties the numbers of each field as `ties` does Q, C, R, S and U."""
        by_kind = {"students": ties[:2, :2], "teachers": ties[2:, 2:]}
        parts = []
        for block in self.blocks:
            part = by_kind.get(block.kind, np.eye(1))
            if block.is_extra and block.kind == "teachers":  # With K = M, it may be like Q instead.
                part = np.eye(3) if self.sample.spare else block_diag(1, np.full((2, 2), 0.5))
            parts += [part] * block.copies
        return block_diag(*parts)

    def contrasts(self, kind: Kind) -> Int[np.ndarray, " fields"]:
        """Where the first number of each field of this kind lies. The second comes after it."""
        places = zip(self.blocks, self._split(np.arange(self.size)), strict=True)
        return np.concatenate([x[..., 0].ravel() for block, x in places if block.kind == kind])


def pattern(kind: Kind, counts: Classes) -> Int[np.ndarray, "..."]:
    """Which of a field's distinct numbers each of its entries has."""
    if kind == "students":
        return 1 - np.eye(counts.students, dtype=int)
    if kind == "teachers":
        i, n = np.indices((counts.students, counts.paired + counts.spare))
        return np.where(n >= counts.paired, 2, i != n)
    return np.zeros(counts.students if kind == "units" else (), int)


def tied(students: bool, teachers: int) -> np.ndarray:
    """The projector that makes Q = C if asked, and the first so many of R, S and U equal."""
    first = np.full((2, 2), 0.5) if students else np.eye(2)
    return block_diag(first, np.full((teachers, teachers), 1 / teachers), np.eye(3 - teachers))
