"""What is known of a rule's averages along lines before a run. `planning.py` finds it out."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxscm._core.batching import on_cpu
from jaxscm._core.precision import epsilon
from jaxscm.averages.accuracy import MAX_RESOLUTION
from jaxscm.averages.lines import Ruling

USUAL_RESOLUTION = 64
_MOST_WORK = 2**28  # About two seconds of one core.
_MOST_LINES = 2**19  # Finding a lattice of more would fill the memory.
_HIGHEST_RESOLUTION = 2**15
_FEW_KINKS = 4  # Their vertices grow with the square.
_FEW_NODES = 2**15
_LEAST_LINES = 32  # In a block. Fewer would not fill a CPU's vectors.


@dataclass(frozen=True)
class Integrand:
    """The shape of one average."""

    students: int
    others: int  # The coordinates that the label adds.
    is_noisy: bool  # Whether ζ is among its variables.
    is_linear: bool  # Whether the label depends on Σ_n u_n y_n + ζ alone.
    kinks: int  # Of the activations together, if it bends or jumps where they do.
    thresholds: int  # How often the teacher's sign may change along a line.
    roots: int  # How often the output may pass one level there, if it has any that matter.
    may_jump: bool  # Whether an activation itself may, at a kink.
    has_sharp_bends: bool = False  # Whether it jumps at those levels.
    is_smoothed: bool = False  # Whether ζ is averaged in closed form instead; see `noise.py`.
    folds: tuple[int, int] = (0, 0)  # Turning points of g and of g* that count as kinks.
    has_sectors: bool = False  # Whether `averages/sectors.py` places all of its nodes.
    is_even: bool = False  # Whether it stays the same when all fields change their signs.
    crowding: float = 1  # As in `Ruling`.
    gives_slopes: bool = True  # Whether J is taken from it.

    @property
    def dim(self) -> int:
        return self.students + self.others

    @property
    def has_kinks(self) -> bool:
        return self.kinks > 0

    @property
    def has_vertices(self) -> bool:
        """Whether the lines are placed by `averages/vertices.py`, as six digits need."""
        is_plane = self.students == self.others == 1 and not self.thresholds
        return is_plane and (self.has_kinks or any(self.folds)) and self.kinks <= _FEW_KINKS

    @property
    def has_marks(self) -> bool:
        """Whether panels follow the scale of each unit. Classes let Q grow without bound."""
        is_cheap = self.students == 1 or self.dim == 2
        return is_cheap and bool(self.thresholds or not self.others)

    def ruling(self, resolution: int) -> Ruling:
        return Ruling(
            resolution,
            self.dim,
            is_smooth=not (self.has_kinks or self.thresholds or self.roots),
            is_fine=self.students == 1,
            is_even=self.is_even,
            has_steps=bool(self.thresholds),
            has_folds=any(self.folds),
            crowding=self.crowding,
        )

    def thresholds_at(self, resolution: int) -> int:
        """More than one is a guess. Each doubling adds another, so that a missed one shows."""
        if self.thresholds <= 1:
            return self.thresholds
        return self.thresholds + resolution.bit_length() - 5

    def nodes_of_a_line(self, resolution: int) -> int:
        """Roughly."""
        ruling = self.ruling(resolution)
        kinks = self.students * (self.has_kinks + 7 * self.has_marks)
        pieces = (
            ruling.panels
            + 5 * self.thresholds_at(resolution)
            + (6 if self.is_smoothed else 2) * self.roots
            + kinks
        )
        return pieces * ruling.nodes if ruling.has_lines else 1

    def lines_at_once(self, resolution: int) -> int:
        """A CPU is fastest within its cache, and a GPU when it is full."""
        return max((2**13 if on_cpu() else 2**20) // self.nodes_of_a_line(resolution), _LEAST_LINES)

    def work(self, resolution: int) -> int:
        """Roughly how many numbers it computes."""
        nodes = self.nodes_of_a_line(resolution)
        if self.has_sectors:
            return 8 * nodes
        if self.has_vertices:
            return (2 + self.kinks // 2 + sum(self.folds) ** 2) * nodes**2
        return self.students * self.ruling(resolution).count * nodes // (1 + self.is_even)

    def least_variances(self, count: int) -> Float[np.ndarray, " count"]:
        """For `whitened`. A lattice errs alike along a narrow axis, and J divides by its width.

        With a single coordinate across the lines, the nodes are symmetric and do not.
        """
        may_be_narrow = self.dim <= 2 or not self.gives_slopes
        return np.full(count, 16 * epsilon() if may_be_narrow else epsilon() ** (2 / 3))


@dataclass(frozen=True)
class LinePlan:
    learning: Integrand | None  # Of the rates and the loss. None if pairs give those.
    testing: Integrand  # Of ε_g.
    bends: tuple[int, ...]  # For `Bends.of`.
    digest: str  # Of a user's loss.
    turns: int = 0  # How often sign(g′) may change, if the rule takes it.

    @property
    def is_small(self) -> bool:
        """Whether launching its operations would take longer than they do."""
        if self.learning is None or self.digest:  # A user's loss may call a library.
            return False
        return (
            self.learning.dim <= 2
            and self.learning.students == 1
            and self.work(USUAL_RESOLUTION) <= _FEW_NODES
        )

    def work(self, resolution: int) -> int:
        """Of the costlier average. ε_g is needed less often than the rates, and counts half."""
        of_testing = self.testing.work(resolution)
        if self.learning is None:
            return of_testing
        return max(self.learning.work(resolution), of_testing // 2)

    @property
    def highest_resolution(self) -> int:
        """Few fields have few lines at the usual limit, and may go past it."""
        resolution = MAX_RESOLUTION
        while (
            self.learning is not None
            and resolution < _HIGHEST_RESOLUTION
            and self.learning.ruling(2 * resolution).count <= _MOST_LINES
        ):
            resolution *= 2
        return resolution

    def affordable(self, resolution: int) -> int:
        """This one, or the highest that we would choose without being asked."""
        while resolution > USUAL_RESOLUTION and self.work(resolution) > _MOST_WORK:
            resolution //= 2
        return resolution
