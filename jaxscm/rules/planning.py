"""Deciding before a run how a rule is averaged along lines.

The cost grows steeply with the number of coordinates, so each that can be proved idle is left out.
A number that is traced or swept proves nothing.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxscm._core.inputs import all_concrete, concrete, is_traced
from jaxscm._core.modules import cached_by_value
from jaxscm._core.precision import epsilon
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.inspection import sample
from jaxscm.activations.named import TwoSlopes, linear
from jaxscm.inputs.base import Inputs
from jaxscm.rules.bends import checked_loss, survey
from jaxscm.rules.plan import USUAL_RESOLUTION, Integrand, LinePlan
from jaxscm.rules.residuals import Form, form_of
from jaxscm.rules.rule import Rule
from jaxscm.rules.symmetry import is_symmetric

_ROUNDING_NOISE = 0.15  # From here on, noise leaves no bend that a lattice would notice.
_MOST_TURNS = 7
_WIDEST_TURN = 10
_POINTS = np.sinh(np.linspace(-7, 7, 4096))  # At which an activation is looked at.


def count_kinks(rule: Rule, inputs: Inputs) -> int:
    teacher = () if inputs._is_labelled else (rule.teacher,)
    backward = () if rule.surrogate is None else (rule.backward,)
    return sum(len(g.kinks) for g in (rule.student, *backward, *teacher))


class Planner(NamedTuple):
    rule: Rule
    inputs: Inputs
    K: int
    has_biases: bool
    varied: Collection[str]  # These fields may have any value.

    def for_errors(self) -> LinePlan:
        """Where pairs give the rates."""
        return LinePlan(None, self._testing(), (), "")

    def for_all(self) -> LinePlan:
        digest = checked_loss(self.rule.loss)
        bends, has_jump = survey(self.rule.bending, digest)
        learning = self._learning(digest, bends, has_jump)
        testing = self._matched(self._testing(), learning)
        return LinePlan(learning, testing, bends, digest, self._sign_changes())

    def for_pushes(self) -> LinePlan:
        """For `pushes.py`. Its high powers of ψ have no closed forms, and need only two digits."""
        digest = checked_loss(self.rule.loss)
        bends, has_jump = survey(self.rule.loss, digest)
        found = self._integrand(self._has_noise, bool(bends))
        is_even = self._is_even(found, digest)
        found = replace(found, has_sharp_bends=has_jump, is_even=is_even, gives_slopes=False)
        if not found.ruling(USUAL_RESOLUTION).has_lines:
            # Points are cheap beside a second try, and the tails of δ⁴ need many.
            found = replace(found, crowding=2 if found.dim <= 5 else 16)
        return LinePlan(found, found, bends, digest)

    @property
    def _has_noise(self) -> bool:
        return "noise_std" in self.varied or not _is_zero(self.rule.noise_std)

    def _is_even(self, integrand: Integrand, digest: str) -> bool:
        # On a flat piece the output may tie with a level, and a tie is broken towards one side.
        may_be_even = not (self.has_biases or self.inputs._shape_of_clouds or integrand.has_kinks)
        return may_be_even and is_symmetric(self.rule, digest, self.varied)

    def _is_known(self, field: str) -> bool:
        return not (field in self.varied or is_traced(getattr(self.rule, field)))

    def _turns(self, field: str) -> int:
        """Other parameters may make an activation turn."""
        return max(_count_turns(getattr(self.rule, field)), 0 if self._is_known(field) else 1)

    def _sign_changes(self) -> int:
        """Of g′, away from its kinks, for a rule that takes its sign."""
        if not self.rule.takes_sign:
            return 0
        field = "student" if self.rule.surrogate is None else "surrogate"
        may_change = not (self._is_known(field) or isinstance(self.rule.backward, TwoSlopes))
        return max(_count_sign_changes(self.rule.backward), may_change)

    def _folds(self, field: str) -> int:
        """One with kinks is taken to turn at those."""
        return 0 if len(getattr(self.rule, field).kinks) else self._turns(field)

    def _learning(self, digest: str, bends: tuple[int, ...], has_jump: bool) -> Integrand:
        rule = self.rule

        def form() -> Form:
            """It costs a compilation."""
            is_fixed = not digest or self._is_known("loss")
            return form_of(rule.bending, digest, bends) if is_fixed else Form()

        turns = self._sign_changes()
        found = self._integrand(self._has_noise and not rule.is_plain, bool(bends), turns)
        found = replace(found, has_sharp_bends=has_jump)
        may_smooth = found.is_noisy and bends and not (rule.classify or found.is_linear)
        if may_smooth and form().has_parabolas:
            is_round = self._is_known("noise_std") and _is_at_least(rule.noise_std, _ROUNDING_NOISE)
            found = replace(self._integrand(False, not is_round, turns), is_smoothed=True)
        if found.has_sharp_bends and not (rule.classify or self.inputs._is_labelled):
            folded = replace(found, folds=(self._folds("student"), self._folds("teacher")))
            found = folded if folded.has_vertices else found
        if self._is_linear_in_sectors(found) and form().is_of_residual:
            found = replace(found, has_sectors=True)
        return replace(found, is_even=self._is_even(found, digest))

    def _testing(self) -> Integrand:
        found = self._integrand(False, self.rule.classify)
        if self.rule.classify:  # The count of errors jumps only where the output or the label does.
            return replace(found, kinks=0)
        return replace(found, has_sectors=self._is_linear_in_sectors(found))

    def _matched(self, testing: Integrand, learning: Integrand) -> Integrand:
        """With so many lines that ε_g is about as accurate as the run, at the same resolution."""
        is_sparse = learning.ruling(USUAL_RESOLUTION).is_sparse
        if not self.rule.classify:
            is_easier = is_sparse and (learning.roots or learning.has_kinks)
            return replace(testing, is_even=learning.is_even, crowding=1 / 4 if is_easier else 1)
        # Kinked units build the border between the classes from planes, some along the lines.
        is_harder = self.inputs._is_labelled and learning.has_kinks and not learning.roots
        return replace(testing, crowding=8 if is_harder and is_sparse else 1)

    def _integrand(self, is_noisy: bool, has_bends: bool, turns: int = 0) -> Integrand:
        rule, inputs, K, *_ = self
        has_teacher = not inputs._is_labelled
        has_thresholds = rule.classify and has_teacher
        is_linear = has_teacher and isinstance(rule.teacher, linear)
        is_known = self._is_known("teacher") and self._is_known("teacher_v")
        if has_thresholds and is_known and not is_noisy:
            is_linear = is_linear or _has_linear_sign((rule.teacher, rule.teacher_v))
        if has_teacher:
            others = (1 if is_linear else len(rule.teacher_v) + is_noisy) - rule.classify
        else:
            others = int(is_noisy and not rule.classify)
        thresholds = int(has_thresholds)
        if has_thresholds and not is_linear:
            thresholds += self._turns("teacher")
        kinks = count_kinks(rule, inputs) + turns
        may_jump = kinks > 0 and (_may_jump(rule.student) or _may_jump(rule.teacher))
        roots = self._turns("student") + 1 + (K > 1) + (K > 3) if has_bends else 0
        if roots and not rule.classify:  # The label may jump or turn back past a level.
            roots += may_jump + (self._turns("teacher") if has_teacher and not is_linear else 0)
        return Integrand(K, others, is_noisy, is_linear, kinks, thresholds, roots, may_jump)

    def _is_linear_in_sectors(self, integrand: Integrand) -> bool:
        """Whether the output and the label are, in those of a plane."""
        rule = self.rule
        has_two_slopes = isinstance(rule.student, TwoSlopes) and rule.surrogate is None
        has_such_labels = self.inputs._is_labelled or isinstance(rule.teacher, TwoSlopes)
        return integrand.has_vertices and has_two_slopes and has_such_labels


def _is_at_least(rate: Any, least: float) -> bool:
    known = None if callable(rate) else concrete(rate)
    return known is not None and bool(known >= least)


def _is_zero(rate: Any) -> bool:
    return not (callable(rate) or is_traced(rate) or concrete(rate))


@cached_by_value
def _count_turns(g: AbstractActivation) -> int:
    """How often it turns from rising to falling or back. 1 if that cannot be seen."""
    samples = sample(g, _POINTS)
    if samples is None:
        return 1
    with np.errstate(invalid="ignore"):  # Far out it may overflow.
        rises = np.diff(samples[0])  # Unlike its slope, these show a jump.
        signs = np.sign(rises[np.abs(rises) > 64 * epsilon() * (1 + np.abs(samples[0][1:]))])
    return min(int(np.count_nonzero(np.diff(signs))), _MOST_TURNS)


@cached_by_value
def _count_sign_changes(g: AbstractActivation) -> int:
    """Of its slope, between two neighbouring points with no kink between them."""
    known = all_concrete(g)
    if known is None:
        return int(not isinstance(g, TwoSlopes))
    with jax.ensure_compile_time_eval():
        kinks = np.asarray(known.kinks)
    samples = sample(known, _POINTS)
    assert samples is not None
    is_positive = samples[1] > 0
    # Far out, a slope that fades is rounded to zero.
    is_near = np.abs(_POINTS[1:]) < _WIDEST_TURN
    is_smooth = np.diff(np.searchsorted(np.sort(kinks), _POINTS)) == 0
    return min(int(np.sum(np.diff(is_positive) & is_near & is_smooth)), _MOST_TURNS)


@cached_by_value
def _may_jump(g: AbstractActivation) -> bool:
    if is_traced(g):
        return len(g.kinks) > 0
    with jax.ensure_compile_time_eval():
        return bool(np.any(g._jumps()))


@cached_by_value
def _has_linear_sign(teacher: tuple[AbstractActivation, Any]) -> bool:
    """Whether clean is positive just where Σ_n u_n y_n is, however near to zero that comes.

    It holds for one unit that keeps the sign, and for two odd, increasing ones of equal weight.
    """
    g, u = teacher
    if len(u) > 2 or not np.any(u):
        return False
    along = np.asarray(u, float) / np.linalg.norm(u)
    distances = np.append(_POINTS, epsilon() ** 0.5 * np.resize([-1, 1], 64))

    def clean(width: float) -> np.ndarray:
        y = np.random.default_rng(0).uniform(-width, width, (len(distances), len(u)))
        samples = sample(g, y + np.outer(distances - y @ along, along))
        assert samples is not None
        return samples[0] @ np.asarray(u)

    # Far out, two units that saturate cancel to rounding.
    holds_far_out = np.all(clean(50) * np.sign(distances) > -(epsilon() ** 0.75))
    return bool(holds_far_out and np.array_equal(clean(2) > 0, distances > 0))
